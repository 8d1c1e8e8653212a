"""Elements with straight edges, whose geometry the kernels compute, against NumPy and mathematics."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ust_dist as ud
from tests.emulator import EmulatedGpu
from tests.sem.cases import jumbled
from tests.sem.test_kernels import only, reference
from tests.solvers.problems import noise
from ust_dist.linalg import records


def shaken(counts, size=1.0, origin=0.0, deform=None):
    """A box whose corners are moved at random, so that no element is affine."""
    box = ud.sem.box(counts)
    points = box.points + np.random.default_rng(0).uniform(-0.2, 0.2, box.points.shape) / counts
    return jumbled(ud.sem.Mesh(origin + size * points, box.hexahedra, deform))


def partly_constant(x, y, z):
    return 2 + np.maximum(x - 0.75, 0)


def geometries(H):
    return {each.group.form.geometry for shard in H._operator.shards for each in shard.groups}


def stiffness_times(H, order, h1, x):
    """The product without a mass term or boundary, from nothing but the places of the nodes."""
    _, weights, D = ud.sem.gll(order)
    nodes = H._operator.numbering.nodes(np.arange(sum(g.group.count for s in H._operator.shards for g in s.groups)))
    places = H.coordinates().gather()[nodes]
    moved = places - places[:, :1, :1, :1]
    along = ("im,ekjmx->ekjix", "jm,ekmix->ekjix", "km,emjix->ekjix")
    jacobian = np.stack([np.einsum(each, D, moved) for each in along], -1)
    inverse = np.linalg.inv(jacobian)
    mass = np.linalg.det(jacobian) * np.einsum("k,j,i->kji", weights, weights, weights)
    metric = np.einsum("...ax,...bx,...->ab...", inverse, inverse, mass)
    G = metric[[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]]
    product = np.zeros(x.shape)
    np.add.at(product, nodes, reference(D, h1(*np.moveaxis(places, -1, 0)), G, x[nodes]))
    return product


@pytest.mark.parametrize(
    ("family", "order", "dtype", "fields"),
    [
        pytest.param("lanes", 4, "f8", (), marks=pytest.mark.optimised),
        ("lanes", 3, "f4", (3,)),
        ("k_step", 3, "f8", (3,)),
        ("cube", 4, "f4", ()),
        pytest.param("k_step_padded", 7, "f4", (), marks=pytest.mark.slow),
        pytest.param("matrix_core", 3, "f8", (), marks=pytest.mark.slow),
    ],
)
def test_each_variant_with_constant_and_variable_h1(monkeypatch, family, order, dtype, fields):
    only(monkeypatch, family)
    device = "cpu" if family == "lanes" else EmulatedGpu("hip")
    H = ud.sem.helmholtz(shaken((3, 3, 2)), order, partly_constant, 0, dirichlet=False, dtype=dtype, device=device)
    assert geometries(H) == {"trilinear", "trilinear_h1"}
    x = noise((H.shape[0], *fields)).astype(dtype)
    wanted = stiffness_times(H, order, partly_constant, x)
    assert_allclose(H @ x, wanted, atol=100 * np.finfo(dtype).eps * abs(wanted).max())


@pytest.mark.parametrize(("size", "origin"), [(1, 1e6), (1e-12, 0), (1e12, 0)])
def test_single_precision_far_from_the_origin_and_in_any_unit(size, origin):
    H = ud.sem.helmholtz(shaken((2, 2, 2), size, origin), 3, 1, 0, dirichlet=False, dtype="f4", device="cpu")
    assert geometries(H) == {"trilinear"}
    x = noise((H.shape[0], 3)).astype("f4")
    wanted = stiffness_times(H, 3, lambda x, y, z: 1, x)
    assert_allclose(H @ x, wanted, atol=1e-6 * abs(wanted).max())


def test_the_matrix_the_diagonal_and_the_tuner_beside_curved_elements(monkeypatch, tmp_path):
    monkeypatch.setattr(records, "cache_folder", lambda: tmp_path)
    mesh = shaken((3, 1, 1), deform=lambda x, y, z: (x, y, z + 1e-9 * np.maximum(0.2 - x, 0) ** 2))
    H = ud.sem.helmholtz(mesh, 3, partly_constant, 0, dirichlet=False, device="cpu")
    assert geometries(H) == {"stored", "trilinear", "trilinear_h1"}
    identity = np.eye(H.shape[0])
    dense = stiffness_times(H, 3, partly_constant, identity)
    assert_allclose(H.assemble() @ identity, dense, atol=1e-13)
    assert_allclose(H._operator.diagonal(), dense.diagonal())
    assert all(None not in each["seconds"].values() for each in H.tune())


def test_a_linear_solution_is_exact():
    def linear(x, y, z):
        return x - 2 * y + 3 * z

    H = ud.sem.helmholtz(shaken((3, 2, 2)), 4, 2, 0, shards=3, device="cpu")
    assert abs(ud.solve(H, H.rhs(0, linear), rtol=1e-13).x - H.interpolate(linear)).max() < 1e-11
