"""The Helmholtz operator against mathematics."""

from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ust_dist as ud
from tests.sem.cases import bend, exact, h1, h2, jumbled, solved, source
from tests.solvers.problems import METHODS, noise

BENT = ud.sem.box((3, 2, 2), deform=bend)


@pytest.mark.parametrize("order", range(1, 16))
def test_the_quadrature_and_the_derivative_are_exact_for_polynomials(order):
    points, weights, D = ud.sem.gll(order)
    powers = np.arange(2 * order)
    assert_allclose(weights @ points[:, None] ** powers, (powers % 2 == 0) * 2 / (powers + 1), atol=1e-14)
    assert_allclose(D @ (points + 2) ** order, order * (points + 2) ** (order - 1), atol=1e-13 * 3**order)
    assert (points[0], points[-1]) == (-1, 1)


def test_the_example_of_the_interface():
    def wave(x, y, z):
        return np.sin(np.pi * x) * np.sin(np.pi * y) * np.sin(np.pi * z)

    H = ud.sem.helmholtz(ud.sem.box((4, 4, 4)), order=7, h1=1.0, h2=1.0)
    u = ud.solve(H, H.rhs(lambda *at: (3 * np.pi**2 + 1) * wave(*at)), rtol=1e-12).x
    assert H.shape == (29**3,) * 2 and abs(u - H.interpolate(wave)).max() < 1e-10


def test_it_is_symmetric_and_kills_constants_and_knows_its_diagonal(device, tmp_path):
    mesh = jumbled(ud.sem.box((2, 2, 1), deform=bend))
    with ud.sem.helmholtz(mesh, 2, h1, 0, dirichlet=False, device=device, shards=2) as H:
        dense = H @ np.eye(H.shape[0])
        assert_allclose(ud.preconditioner(H, "jacobi") @ dense.diagonal().copy(), 1)
        H.assemble(tmp_path / "A.ust")
    assert_allclose(dense, dense.T, atol=1e-14)
    assert_allclose(dense.sum(axis=1), 0, atol=1e-14)
    assert_allclose(ud.read(tmp_path / "A.ust").to_dense(), dense, atol=1e-14)
    assert np.linalg.eigvalsh(dense)[1] > 1e-3


def test_the_energy_and_the_volume_of_a_quarter_pipe():
    mesh = ud.sem.box((2, 3, 1), (1, 0, 0), (2, np.pi / 2, 3), deform=lambda r, t, z: (r * np.cos(t), r * np.sin(t), z))
    H = ud.sem.helmholtz(mesh, 7, 2, 0, dirichlet=False)
    u, volume = H.interpolate(lambda x, y, z: x + 2 * y - z), 9 * np.pi / 4
    assert_allclose([H.mass().sum(), u @ (H @ u)], [volume, 2 * 6 * volume], rtol=1e-11)


def test_the_error_falls_exponentially_however_the_elements_are_turned():
    errors = [solved(order, jumbled(ud.sem.box((3, 3, 3), deform=bend)))[1] for order in (1, 4, 7, 10)]
    assert all(after < before / 200 for before, after in pairwise(errors)) and errors[-1] < 1e-10


def test_the_order_of_the_nodes_does_not_depend_on_the_shards():
    assert_allclose(solved(4, shards=1)[0], solved(4, shards=20, checked=True)[0], atol=1e-11)


def test_natural_boundaries_and_a_coefficient_for_each_element():
    """Two slabs in a row, with no flux through their sides."""
    H = ud.sem.helmholtz(ud.sem.box((2, 1, 2)), 4, [1, 3, 1, 3], 0, dirichlet=lambda x, y, z: abs(x - 0.5) > 0.499)
    u = ud.solve(H, H.rhs(0, boundary=lambda x, y, z: 4 * x), rtol=1e-13).x
    assert abs(u - H.interpolate(lambda x, y, z: np.minimum(6 * x, 2 + 2 * x))).max() < 1e-11


def test_boundary_rows_do_not_hide_the_others():
    def ends(x, y, z):
        return abs(x - 0.5) > 0.499

    thin = ud.sem.helmholtz(ud.sem.box((4, 4, 1), upper=(1, 1, 1e-3)), 4, h2=0, dirichlet=ends)
    assert abs(ud.solve(thin, thin.rhs(0, lambda x, y, z: x)).x - thin.interpolate(lambda x, y, z: x)).max() < 1e-7
    void = ud.sem.helmholtz(ud.sem.box((2, 2, 2), upper=(1e-3,) * 3), 4, [0, *[1e-9] * 7])
    assert abs(ud.solve(void, void.rhs(1, 1), precond=None).x - 1).max() < 1e-5


def test_affine_elements_keep_six_numbers_each():
    H = ud.sem.helmholtz(ud.sem.box((4, 2, 2), deform=lambda x, y, z: (x + y / 3, 7 + y, z - x)), 7, 3, device="cpu")
    assert [each.group.host["G"].size for each in H._operator.shards[0].groups] == [16 * 6]


@pytest.mark.parametrize(
    ("method", "precond"), [*((name, "auto") for name in METHODS), ("cg", "chebyshev"), ("cg", "ilu"), ("cg", "amg")]
)
def test_every_method_and_preconditioner(method, precond):
    with ud.sem.helmholtz(BENT, 4, h1, h2, shards=2, device="cpu") as H:
        found = ud.solve(H, H.rhs(source, exact), method=method, precond=precond, rtol=1e-9)
        assert abs(found.x - H.interpolate(exact)).max() < 1e-4


def test_three_fields_complex_values_and_single_precision():
    H, single = (ud.sem.helmholtz(BENT, 4, h1, h2, dtype=dtype, shards=2) for dtype in ("f8", "f4"))
    b = H.rhs(lambda *at: (source(*at), 0, 1j * source(*at)), lambda *at: (exact(*at), 0, 1j * exact(*at)))
    assert_allclose(ud.solve(H, b, rtol=1e-13).x.gather(), solved(4)[0][:, None] * [1, 0, 1j], atol=1e-11)
    u = ud.solve(single, single.rhs(source, exact), rtol=1e-5).x
    assert u.dtype == "f4" and abs(u - single.interpolate(exact)).max() < 1e-3
    assert_allclose(single @ (x := noise(H.shape[0])), H @ x, atol=1e-5, strict=True)


def test_a_checkpoint_resumes_with_the_same_bits_and_on_other_shards(tmp_path):
    def solve(shards, coefficient=h1, **options):
        H = ud.sem.helmholtz(BENT, 4, coefficient, shards=shards, device="cpu")
        return ud.solve(H, H.rhs(source, exact), check=False, **options)

    solve(2, maxiter=9, checkpoint=tmp_path)
    assert_array_equal(solve(2, maxiter=20, checkpoint=tmp_path).x.gather(), solve(2, maxiter=20).x.gather())
    with pytest.raises(ud.Error, match="another matrix"):
        solve(2, 2.5, checkpoint=tmp_path)
    resumed = solve(3, checkpoint=tmp_path)
    assert (resumed.resumed_from, resumed.converged) == (20, True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"order": 16}, "from 1 to 15"),
        ({"h1": -1}, "h1 must not be negative"),
        ({"h1": lambda x, y, z: np.where(x > 0.9, np.nan, 1)}, r"h1 is infinite or NaN at \("),
        ({"h2": 1j}, "h2 must be real"),
        ({"h2": lambda x, y, z: x[:5]}, "a number for each point"),
        ({"h1": [1, 2]}, "each of 12 elements"),
        ({"dirichlet": 0.0}, "rhs takes u itself"),
        ({"dirichlet": lambda x, y, z: z < -1}, "No boundary face passes"),
        ({"h1": lambda x, y, z: {}[0]}, "h1 raised KeyError"),
        ({"dtype": int}, "float32 or float64"),
    ],
)
def test_bad_settings(options, cause):
    with pytest.raises(ud.Error, match=cause):
        ud.sem.helmholtz(BENT, **{"order": 2, **options})


def test_a_scaled_product_keeps_single_precision_unless_out_is_wider():
    H = ud.sem.helmholtz(BENT, 2, h1, h2, dtype="f4", shards=2, device="cpu")
    x = noise((H.shape[0], 3)).astype("f4")
    product = H.assemble() @ x
    assert_allclose(H.matmul(x, alpha=np.float64(0.5)), product / 2, atol=1e-5, strict=True)
    assert_allclose(H.matmul(x, alpha=2j), 2j * product, atol=1e-5, strict=True)
    out = H.scatter(np.full(x.shape, np.nan, complex))
    assert_allclose(H.matmul(H.scatter(x), out=out).gather(), product, atol=1e-5)
    assert_allclose(H.matmul(H.scatter(x), out=out, alpha=1j, beta=-1).gather(), (1j - 1) * product, atol=1e-5)
