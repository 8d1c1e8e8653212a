"""Meshes and a manufactured solution for the spectral elements' tests."""

from itertools import permutations, product

import numpy as np
from numpy import cos, exp, pi, sin

import ust_dist as ud

VTK = np.array([(0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 0), (0, 0, 1), (1, 0, 1), (1, 1, 1), (0, 1, 1)])


def bend(x, y, z):
    bump = 0.06 * sin(pi * x) * sin(pi * y) * sin(pi * z)
    return x + bump + 0.1 * y * y, y - bump, z + bump


def exact(x, y, z):
    return sin(2 * x) * cos(y) * exp(z)


def h1(x, y, z):
    return 2 + z


def h2(x, y, z):
    return 1 + x * x


def source(x, y, z):
    return (4 * h1(x, y, z) - 1 + h2(x, y, z)) * exact(x, y, z)


def jumbled(mesh, seed=0):
    """The same mesh with its points and elements in another order, and each element turned in one of the 24 ways."""
    rng, signed = np.random.default_rng(seed), product(permutations(np.eye(3, dtype=int)), product((1, -1), repeat=3))
    turns = [turn for rows, signs in signed if np.linalg.det(turn := np.array(rows) * signs) > 0]
    orders = [[VTK.tolist().index(each) for each in ((2 * VTK - 1) @ turn > 0).astype(int).tolist()] for turn in turns]
    cells = [cell[orders[n % 24]] for n, cell in enumerate(rng.permutation(mesh.hexahedra))]
    places = rng.permutation(len(mesh.points))
    return ud.sem.Mesh(mesh.points[np.argsort(places)], places[cells], mesh.deform)


def solved(order, mesh=None, precond="auto", **options):
    """The solution, and its largest error."""
    with ud.sem.helmholtz(mesh or ud.sem.box((3, 2, 2), deform=bend), order, h1, h2, **options) as H:
        u = ud.solve(H, H.rhs(source, boundary=exact), precond=precond, rtol=1e-13).x
        return u.gather(), abs(u - H.interpolate(exact)).max()


def check_convergence(engine, device):
    """The error falls exponentially with the order."""
    errors = [solved(order, engine=engine, device=device, shards=5)[1] for order in (4, 7, 10)]
    assert errors[0] > 200 * errors[1] > 200**2 * errors[2] and errors[2] < 1e-9


def check_engine(engine, device, folder):
    """A solve has the bits that one process gives, and the files that `check_files` reads are written."""
    found, wanted = (solved(4, engine=workers, device=device, shards=5)[0] for workers in (engine, None))
    np.testing.assert_array_equal(found, wanted)
    with ud.sem.helmholtz(ud.sem.box((2, 1, 1), deform=bend), 4, engine=engine, device=device) as H:  # one is idle
        x = H.rhs(lambda x, y, z: (x, y, z), boundary=1)
        assert abs(H @ x - H.assemble() @ x).max() < 1e-14
        for name in ("whole.vtu", "pieces.pvtu"):
            H.export(folder / name, place=H.coordinates())


def check_multigrid(engine, device):
    """Multigrid gives the bits of one process, also if a worker is idle."""
    for mesh, shards in ((None, 5), (ud.sem.box((2, 1, 1), deform=bend), 3)):
        found, wanted = (solved(4, mesh, "amg", engine=each, device=device, shards=shards) for each in (engine, None))
        np.testing.assert_array_equal(found[0], wanted[0])
        assert found[1] < 1e-2


def check_files(folder):
    import meshio

    whole, pieces = meshio.read(folder / "whole.vtu"), [meshio.read(each) for each in sorted(folder.glob("pieces-*"))]
    assert (folder / "pieces.pvtu").read_text().count("<Piece ") == 2 and len(whole.points) == 9 * 5 * 5
    cells = [np.concatenate([each.points[each.cells[0].data] for each in files]) for files in ([whole], pieces)]
    np.testing.assert_array_equal(*cells)
    for each in (whole, *pieces):
        np.testing.assert_array_equal(each.point_data["place"], each.points)
