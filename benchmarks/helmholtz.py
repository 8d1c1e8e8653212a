"""The spectral-element kernel beside the read bandwidth, and the whole operator beside MKL on its assembled matrix."""

import argparse
import tempfile
from functools import partial

import families
import mkl_peer
import numpy as np
from spmv import reading
from timing import interleaved, row, table

import ust_dist as ud
from ust_dist.comm.base import SelfComm
from ust_dist.elements.geometry import geometry_of
from ust_dist.elements.numbering import Numbering
from ust_dist.elements.quadrature import cube_weights, stiffness_times
from ust_dist.linalg.worker import Worker, WorkerSettings

POINT_BYTES = 72
"""u, h1, six factors and w. The kernel itself moves 64, since it keeps h1 in the factors."""


def bend(x, y, z):
    bump = 0.08 * np.sin(np.pi * x) * np.sin(np.pi * y) * np.sin(np.pi * z)
    return x + bump + 0.1 * y * y, y - bump, z + bump


def raw_arrays(side, order):
    """D, h1, G and u on a deformed box of side³ elements."""
    mesh, (_, weights, D) = ud.sem.box((side,) * 3, deform=bend), ud.sem.gll(order)
    numbering, rng = Numbering(SelfComm(), mesh, order, True, (0, side**3)), np.random.default_rng(0)
    layers = np.arange(side**3).reshape(side, -1)
    G = np.concatenate([geometry_of(mesh, numbering, each).metric * cube_weights(weights) for each in layers], axis=1)
    return D, 1 + rng.random(G.shape[1:]), G, rng.random(G.shape[1:])


def meshes(side):
    """A mesh for each kind of geometry. The trilinear one has the corners of the curved one, and straight edges."""
    box = ud.sem.box((side,) * 3)
    straight = ud.sem.Mesh(np.column_stack(bend(*box.points.T)), box.hexahedra)
    return {"curved": ud.sem.box((side,) * 3, deform=bend), "trilinear": straight, "affine": box}


def whole_operator(mesh, order):
    """A function that multiplies by the operator on this mesh."""
    H = ud.sem.helmholtz(mesh, order, h2=0, device="cpu")
    x, y = H.interpolate(lambda x, y, z: x * y), H.interpolate(0)
    return partial(H.matmul, x, out=y)


def element_kernel(options, worker):
    D, h1, G, u = raw_arrays(options.side, options.order)
    kernel, w, (read, size) = ud.sem.ElementKernel(D, h1, G, device="cpu"), np.empty_like(u), reading(worker)
    runs = {"Element kernel": partial(kernel, u, out=w)}
    for kind, mesh in meshes(options.side).items():
        runs[f"Whole operator, {kind}"] = whole_operator(mesh, options.order)
    times = interleaved(runs | {"read": read}, 15)
    families.check(w[-99:], stiffness_times(D, h1[-99:] * G[:, -99:], u[-99:]), "the element kernel")
    bandwidth = size / times["read"] / 1e6
    print(f"{len(u):,} elements, {POINT_BYTES * u.size / 1e6:,.0f} MB. Read bandwidth: {bandwidth:.0f} GB/s\n")
    table("<Work", "ms", "ns/point", "Share of the limit at 72 bytes a point")
    for name in runs:
        share = POINT_BYTES * u.size / times[name] / 1e6 / bandwidth
        row(name, f"{times[name]:.1f}", f"{times[name] * 1e6 / u.size:.2f}", f"{share:.0%}")


def beside_mkl(options, mkl):
    H = ud.sem.helmholtz(ud.sem.box((options.assembled,) * 3, deform=bend), options.order, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        H.assemble(f"{folder}/A.ust").close()
        matrix = ud.read(f"{folder}/A.ust").to_scipy().tocsr()
    x, y = np.random.default_rng(0).random(H.shape[0]), np.empty(H.shape[0])
    xd, yd = H.scatter(x), H.scatter(y)
    times = interleaved({"ours": partial(H.matmul, xd, out=yd), "mkl": mkl_peer.product(mkl, matrix, x, y)}, 15)
    families.check(yd.gather(), y, "the assembled matrix")
    print(
        f"\n{options.assembled**3:,} elements, {matrix.nnz:,} entries: ours {times['ours']:.2f} ms, "
        f"MKL {times['mkl']:.1f} ms: {times['mkl'] / times['ours']:.1f} times"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--order", type=int, default=7)
    parser.add_argument("--side", type=int, default=26, help="the elements along an edge")
    parser.add_argument("--assembled", type=int, default=12, help="the same for the assembled matrix, or 0 for none")
    options, worker = parser.parse_args(), Worker.open(SelfComm(), WorkerSettings("cpu"))
    mkl = mkl_peer.load(worker.device.threads)
    print(worker.device.name)
    element_kernel(options, worker)
    if mkl and options.assembled:
        beside_mkl(options, mkl)


if __name__ == "__main__":
    main()
