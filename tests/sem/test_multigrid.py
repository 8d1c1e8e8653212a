"""Multigrid over polynomial orders: its answers, its iterations, and when `auto` takes it."""

import logging

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.linalg import spsolve

import ust_dist as ud
from tests.sem.cases import bend, exact, h1, h2, jumbled, source
from ust_dist.solvers import forecasts

BENT = ud.sem.box((3, 2, 2), deform=bend)


def bottom(x, y, z):
    return z < 1e-9


def direct(H, b):
    return spsolve(H.assemble().to_scipy().tocsc(), b.gather())


def test_the_transfers_interpolate_polynomials_and_are_transposes(device):
    def polynomials(x, y, z):
        return x * y * z, x * x - z, 1 + y * y * z

    H = ud.sem.helmholtz(jumbled(ud.sem.box((3, 2, 1))), 4, device=device, shards=8, checked=True)
    fine = H._operator
    coarse, transfer = fine.coarsened(2)
    low = np.column_stack(polynomials(*coarse.points))
    high = fine.vector(np.ones((H.shape[0], 3)))
    operand = coarse.vector(low)
    transfer.bind_prolongation(operand, high)()
    interpolated = np.column_stack(polynomials(*fine.points))
    assert_allclose(high.download(), 1 + interpolated, atol=1e-14)

    residual = np.random.default_rng(0).random(interpolated.shape)
    restricted = coarse.vector(np.full(low.shape, np.nan))
    transfer.bind_restriction(fine.vector(residual), restricted)()
    assert_allclose(restricted.download().T @ low, residual.T @ interpolated, rtol=1e-13)


def test_the_cycle_is_symmetric_and_positive_definite():
    H = ud.sem.helmholtz(jumbled(ud.sem.box((2, 2, 1), deform=bend)), 4, h1, 0, dirichlet=bottom, device="cpu")
    M = ud.preconditioner(H, "amg") @ np.eye(H.shape[0])
    assert_allclose(M, M.T, atol=1e-13 * M.max())
    root = np.linalg.cholesky(M)
    eigenvalues = np.linalg.eigvalsh(root.T @ (H @ root))
    assert eigenvalues[0] > 0.3 and eigenvalues[-1] < 3


def test_a_solve_on_every_device_with_empty_shards(device):
    H = ud.sem.helmholtz(ud.sem.box((3, 1, 1), deform=bend), 2, h1, 0, dirichlet=bottom, device=device, shards=4)
    b = H.rhs(source, exact)
    found = ud.solve(H, b, precond="amg", rtol=1e-11)
    assert found.method == "cg" and found.iterations <= 20
    assert_allclose(found.x.gather(), direct(H, b), atol=1e-9)


@pytest.mark.parametrize(("order", "side", "error"), [(1, 9, 0.05), (4, 8, 1e-6), (7, 3, 1e-7)])
def test_the_iterations_hardly_grow_with_the_order_or_the_mesh(order, side, error):
    H = ud.sem.helmholtz(ud.sem.box((side,) * 3, deform=bend), order, h1, h2, device="cpu")
    found = ud.solve(H, H.rhs(source, exact), precond="amg", rtol=1e-9)
    assert found.iterations <= 13 and abs(found.x - H.interpolate(exact)).max() < error


def test_a_coefficient_that_jumps_is_averaged_for_the_lower_orders():
    H = ud.sem.helmholtz(ud.sem.box((4, 4, 4)), 4, lambda x, y, z: np.where(z > 0.5, 1e3, 1), 0, device="cpu")
    b = H.rhs(1)
    found = ud.solve(H, b, precond="amg", rtol=1e-10)
    assert found.iterations <= 14
    assert_allclose(found.x.gather(), direct(H, b), atol=1e-11)


def test_without_a_dirichlet_boundary_the_constant_is_removed():
    def wave(x, y, z):
        return np.cos(np.pi * x) * np.cos(np.pi * z)

    H = ud.sem.helmholtz(ud.sem.box((8, 7, 8)), 4, h2=0, dirichlet=False, device="cpu")
    b = H.rhs(lambda *at: 2 * np.pi**2 * wave(*at))
    found = ud.solve(H, b, precond="amg", rtol=1e-10)
    assert found.iterations <= 14 and abs(found.x - H.interpolate(wave)).max() < 1e-7
    with pytest.raises(ud.Error, match="singular"):
        ud.solve(H, b + 1e-5, precond="amg")


def test_the_advice_after_a_failure_works():
    H = ud.sem.helmholtz(BENT, 4, h2=0, dirichlet=False, device="cpu")
    f = H.interpolate(lambda x, y, z: 1 + x)
    with pytest.raises(ud.NotConverged, match=r"weighted mean, H.mass\(\) @ f / H.mass\(\).sum\(\)"):
        ud.solve(H, H.rhs(f), precond="amg")
    b = H.rhs(f - H.mass() @ f / H.mass().sum())
    with pytest.raises(ud.NotConverged, match='precond="amg"'):
        ud.solve(H, b, precond="jacobi", maxiter=20)
    assert ud.solve(H, b, precond="amg", maxiter=20).converged


def test_complex_columns():
    H = ud.sem.helmholtz(BENT, 2, h1, h2, device="cpu", shards=2)
    b = H.rhs(lambda x, y, z: (x + 1j * y, 0, 1j * z), boundary=1)
    found = ud.solve(H, b, precond="amg", rtol=1e-11)
    assert found.iterations <= 15
    assert_allclose(found.x.gather(), direct(H, b), atol=1e-9)


def test_single_precision():
    H = ud.sem.helmholtz(BENT, 4, h1, h2, dtype="f4", device="cpu")
    found = ud.solve(H, H.rhs(source, exact), precond="amg", rtol=1e-5)
    assert found.x.dtype == "f4" and found.iterations <= 8 and abs(found.x - H.interpolate(exact)).max() < 1e-3


def test_an_indefinite_operator_goes_on_by_minres():
    H = ud.sem.helmholtz(BENT, 4, 1, -40, device="cpu")
    b = H.rhs(source)
    found = ud.solve(H, b, precond="amg", rtol=1e-11)
    assert found.method == "minres" and found.iterations <= 40
    assert_allclose(found.x.gather(), direct(H, b), atol=1e-8)


def test_an_order_that_cannot_follow_the_curves_is_left_out(caplog):
    """An element that spans over half a pipe is inverted once its edges are straight."""
    mesh = ud.sem.box(
        (2, 1, 2), (1, 0, 0), (2, 1.1 * np.pi, 1), deform=lambda r, t, z: (r * np.cos(t), r * np.sin(t), z)
    )
    H = ud.sem.helmholtz(mesh, 4, device="cpu")
    b = H.rhs(1)
    with caplog.at_level(logging.INFO, "ust_dist"):
        found = ud.solve(H, b, precond="amg", rtol=1e-11)
    assert "orders 4, 2, with" in caplog.text
    assert_allclose(found.x.gather(), direct(H, b), atol=1e-9)


@pytest.mark.parametrize(("side", "mass", "chosen"), [(3, 0, "jacobi"), (10, 0, "amg"), (10, 1e4, "jacobi")])
def test_auto_takes_multigrid_only_for_wide_diffusion(side, mass, chosen):
    def quadratic(x, y, z):
        return x * x - y * z

    H = ud.sem.helmholtz(ud.sem.box((side,) * 3), 7, h2=mass, device="cpu")
    found = ud.solve(H, H.rhs(lambda *at: mass * quadratic(*at) - 2, quadratic))
    assert found.precond == chosen and abs(found.x - H.interpolate(quadratic)).max() < 1e-5
    assert chosen == "jacobi" or found.iterations <= 25


def test_a_checkpoint_resumes_in_the_stage_of_multigrid(tmp_path, monkeypatch):
    monkeypatch.setattr(forecasts, "worth_of_p_multigrid", lambda *sizes: 20)  # so that a small problem gets there

    def solve(shards, **options):
        H = ud.sem.helmholtz(ud.sem.box((8, 8, 8), deform=bend), 4, h2=0, shards=shards, device="cpu")
        return ud.solve(H, H.rhs(1), check=False, rtol=1e-10, **options)

    whole = solve(2)
    stop = whole.iterations - 4
    assert solve(2, maxiter=stop - 2, checkpoint=tmp_path).precond == "amg"
    resumed = solve(2, maxiter=stop, checkpoint=tmp_path)
    assert_array_equal(resumed.x.gather(), solve(2, maxiter=stop).x.gather())
    moved = solve(3, checkpoint=tmp_path)
    assert (moved.resumed_from, moved.precond, moved.converged) == (stop, "amg", True)
    assert_allclose(moved.x.gather(), whole.x.gather(), atol=1e-10)
