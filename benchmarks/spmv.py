"""One float64 SpMV on the CPU, beside MKL, PETSc and SciPy, and as MPI ranks, interleaved in one run."""

import argparse
import time
from contextlib import ExitStack
from functools import partial
from statistics import geometric_mean

import families
import mkl_peer
import numpy as np
import ranks_peer
from timing import interleaved, row, table

import ust_dist as ud
from ust_dist.comm.base import SelfComm
from ust_dist.emit.steps import dot
from ust_dist.linalg.layout import Layout
from ust_dist.linalg.vector import Vector
from ust_dist.linalg.worker import Worker, WorkerSettings
from ust_dist.linalg.workspace import Workspace

PEERS = {"mkl": "MKL", "petsc": "PETSc", "scipy": "SciPy"}
GROUPS = {
    "the five families": ("diffusion", "hpcg", "blocks", "mesh", "rmat"),
    "those without hpcg": ("diffusion", "blocks", "mesh", "rmat"),
    "the three on unstructured meshes": ("mesh", *families.SYSTEMS),
}


def reading(worker, count=1 << 24):
    """A function that reads four arrays far larger than the cache on all threads, and the bytes that it reads."""
    layout, dtype = Layout((0, count), (0, 1), 0), np.dtype(float)
    vectors = {name: Vector(worker, layout, worker.device.upload(np.ones(count)), dtype) for name in "abcd"}
    space = Workspace(vectors["a"])
    a, b, c, d = (space.adopt(*each) for each in vectors.items())
    return space.fuse("read", {space.scalars("total")[0]: dot(a + b, c + d)}), 4 * count * dtype.itemsize


def set_up(matrix, options):
    """The tensor, and the median ms of three set-ups."""
    times = []
    for attempt in range(3):
        began = time.perf_counter()
        A = ud.distribute(matrix, device="cpu", format=options.format)
        times.append((time.perf_counter() - began) * 1e3)
        if attempt < 2:
            A.close()
    return A, sorted(times)[1]


def measure(family, matrix, options, mkl, read, cores):
    x, y = np.random.default_rng(0).random(matrix.shape[1]), np.full(matrix.shape[0], np.nan)
    A, setup = set_up(matrix, options)
    with A, ExitStack() as stack:
        xd, yd = A.scatter(x), A.scatter(y)
        apart = {"ranks": stack.enter_context(ranks_peer.started("ours", None, cores, matrix, x))}
        if options.petsc:
            apart["petsc"] = stack.enter_context(ranks_peer.started("petsc", options.petsc, cores, matrix, x))
        runs = {"ours": partial(A.matmul, xd, out=yd), "scipy": lambda: matrix @ x, "read": read} | apart
        if mkl:
            runs["mkl"] = mkl_peer.product(mkl, matrix, x, y)
        interleaved(runs, 1, 1)
        times = interleaved(runs, options.rounds)
        for found in (yd.gather(), *[y] * bool(mkl), *(each.result() for each in apart.values())):
            families.check(found, matrix @ x, family)
        name, stored = families.formats(A)
    times["best"] = min(times[peer] for peer in PEERS if peer in times)
    return times | {"setup": setup, "format": name, "entry": stored / matrix.nnz, "moved": stored + 2 * x.nbytes}


def report(found, bytes_read):
    peers = [peer for peer in PEERS if all(peer in each for each in found.values())]
    table("<Family", "Ours, ms", *(f"{PEERS[peer]}, ms" for peer in peers), "Fastest peer / ours", "As ranks, ms")
    for family, t in found.items():
        row(family, *(f"{t[n]:.1f}" for n in ("ours", *peers)), f"{t['best'] / t['ours']:.2f}", f"{t['ranks']:.1f}")
    print()
    table(
        "<Family",
        "<Format",
        "Bytes/entry",
        "Share of read bandwidth",
        "Set-up, s",
        "In the peer's products",
        "Repaid after",
    )
    for family, t in found.items():
        share, gain = t["moved"] / t["ours"] / (bytes_read / t["read"]), t["best"] - t["ours"]
        setup = (
            f"{t['setup'] / 1e3:.1f}",
            f"{t['setup'] / t['best']:.0f}",
            f"{t['setup'] / gain:.0f}" if gain > 0 else "never",
        )
        row(family, t["format"], f"{t['entry']:.1f}", f"{share:.0%}", *setup)
    ratios = {family: t["best"] / t["ours"] for family, t in found.items()}
    print()
    for group, names in GROUPS.items():
        if set(names) <= set(ratios):
            print(f"Geometric mean of {group}: {geometric_mean(ratios[name] for name in names):.2f}")
    print(f"Read bandwidth: {', '.join(format(bytes_read / t['read'] / 1e6, '.0f') for t in found.values())} GB/s")


def chart(found, path):
    from matplotlib import pyplot, rcParams

    rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(9, 2.8), layout="constrained")
    names = {"ours": "ust-dist"} | {p: name for p, name in PEERS.items() if all(p in t for t in found.values())}
    for place, (key, name) in enumerate(names.items()):
        speeds = [t["best"] / t[key] for t in found.values()]
        bars = axes.bar(np.arange(len(found)) + (place - len(names) / 2 + 0.5) * 0.2, speeds, 0.2, label=name)
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.set_xticks(range(len(found)), list(found))
    axes.set_ylabel("SpMV speed; fastest peer = 1")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=2)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.endswith(".svg") else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    families.add_arguments(parser, "25M")
    families.add_systems(parser)
    parser.add_argument("--format", default="auto")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--petsc", metavar="PREFIX", help="an environment with petsc4py; see ranks_peer.py")
    parser.add_argument("--chart", metavar="FILE.svg")
    options = parser.parse_args()
    worker = Worker.open(SelfComm(), WorkerSettings("cpu"))
    mkl, (read, bytes_read) = mkl_peer.load(worker.device.threads), reading(worker)
    print(f"{worker.device.name}{'' if mkl else '; MKL is not installed'}\n")
    cores = worker.device.threads
    found = {name: measure(name, matrix, options, mkl, read, cores) for name, matrix in families.matrices(options)}
    report(found, bytes_read)
    if options.chart:
        chart(found, options.chart)


if __name__ == "__main__":
    main()
