"""`precond="auto"` stays with Jacobi where that is cheapest, and otherwise moves on until something works."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import ust_dist as ud
from tests.solvers.problems import laplacian, noise, staggered, upwind
from ust_dist.linalg.csr import room
from ust_dist.solvers import later_stages

ROD = laplacian(3000)
HELMHOLTZ = sp.csr_array(laplacian(60, 60) - 1.3 * sp.eye_array(3600))


def distributed(matrix):
    return ud.distribute(matrix, shards=3, device="cpu", format="csr")


@pytest.mark.parametrize(
    ("matrix", "last"),
    [
        (laplacian(20, 20, 20), "cg with jacobi"),
        (ROD, "cg with amg"),
        (upwind(150, 30), "gmres with amg"),
        (staggered(70)[0], "gmres with schur"),
        (HELMHOLTZ, "gmres with lu"),
        (sp.eye_array(500, format="csr")[np.roll(np.arange(500), 1)], "gmres with lu"),
    ],
    ids=["cube", "rod", "convection", "stokes", "helmholtz", "rotation"],
)
def test_it_ends_where_an_expert_would_start(caplog, matrix, last):
    caplog.set_level("INFO")
    x = np.sin(np.arange(matrix.shape[0]) / 50) + 0.01 * noise(matrix.shape[0])
    with distributed(matrix) as A:
        found, again = (ud.solve(A, matrix @ x, rtol=1e-11) for _ in range(2))
    assert f"{found.method} with {found.precond}" == last
    assert ("Going on by" in caplog.text) == ("jacobi" not in last) and caplog.text.count("AMG by") <= 1
    assert_allclose(found.x, x, atol=1e-5)
    assert_array_equal(again.x, found.x)


def test_a_smooth_load_that_starts_slowly_is_given_time():
    assert ud.solve("gallery:poisson3d:50", np.ones(50**3)).precond == "jacobi"


def test_each_column_is_solved_although_they_need_different_stages():
    x = np.column_stack([np.sin(np.arange(1, 3001) * 1500 * np.pi / 3001), np.ones(3000)])
    assert_allclose(ud.solve(distributed(ROD), ROD @ x, rtol=1e-12).x, x, atol=1e-5)


def test_a_checkpoint_resumes_in_its_stage_with_the_same_bits(tmp_path, caplog):
    caplog.set_level("INFO")
    b = noise(3600)
    whole = ud.solve(distributed(HELMHOLTZ), b)
    moves = [record.args[0] for record in caplog.records if record.msg == "At iteration %d: %s"]
    assert len(moves) == 2
    for maxiter in (moves[0] - 1, moves[0], moves[0] + 5, moves[1], None):
        found = ud.solve(distributed(HELMHOLTZ), b, maxiter=maxiter, checkpoint=tmp_path, check=False)
    assert found.resumed_from == moves[1] and "restarts" not in caplog.text
    assert_array_equal(found.x, whole.x)
    assert_array_equal(found.history, whole.history)


def test_without_memory_for_more_it_goes_back_to_jacobi(monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(room, "free_memory", lambda: 1000)
    found = ud.solve(distributed(ROD), ROD @ np.ones(3000), rtol=1e-12)
    assert found.precond == "jacobi" and "amg could not be built (There is too little memory)" in caplog.text
    assert_allclose(found.x, 1, atol=1e-6)


def test_a_failure_says_what_was_tried(monkeypatch):
    monkeypatch.setattr(later_stages, "MOST_FILL", 180_000)
    with pytest.raises(ud.NotConverged, match=r"with jacobi.*with amg.*lu could not be built.*`coordinates=`"):
        ud.solve(distributed(HELMHOLTZ), noise(3600), maxiter=500)


def test_a_named_method_gets_a_better_preconditioner_but_may_still_fail():
    assert ud.solve(distributed(ROD), ROD @ np.ones(3000), method="cg").precond == "amg"
    assert ud.solve(distributed(HELMHOLTZ), noise(3600), method="cg", check=False).reason == "indefinite"


def singular_rod(seed, symmetric):
    """A matrix whose null vector is not constant, and its left null vector."""
    scales = np.random.default_rng(seed).uniform(0.5, 2, 1500)
    differences = sp.diags_array([-1.0, 1], offsets=[0, 1], shape=(1499, 1500))
    right = differences @ sp.diags_array(scales)
    left_null = 1 / scales if symmetric else np.ones(1500)
    return sp.csr_array((right if symmetric else differences).T @ right), left_null / np.linalg.norm(left_null)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("symmetric", "misfit"), [(True, 1e-9), (False, 1e-7), (False, 1e-4)])
def test_a_strong_stage_does_not_blow_up_the_solution_of_a_singular_matrix(seed, symmetric, misfit):
    matrix, left_null = singular_rod(seed, symmetric)
    b = matrix @ (np.sin(np.arange(1500) / 100) + 0.1 * noise(1500))
    b += misfit * np.linalg.norm(b) * left_null
    with distributed(matrix) as A:
        found = ud.solve(A, b, check=False, maxiter=4000)
        assert found.converged == (misfit < 1e-8) and abs(found.x).max() < 100
        assert symmetric or not any(ud.solve(A, b, precond=name, check=False).converged for name in ("amg", "ilu"))
        with pytest.raises(ud.Error, match="singular to working precision"):
            ud.solve(A, b, precond="lu")


def test_a_wide_domain_gets_multigrid_after_a_short_trial_and_an_expander_does_not():
    wide = laplacian(500, 500)
    solution = ud.solve(wide, wide @ noise(250_000))
    assert (solution.precond, solution.converged) == ("amg", True)
    assert solution.iterations < 50
    edges = sp.random_array((5000, 5000), density=0.002, rng=0)
    weights = sp.csr_array(edges + edges.T)
    expander = sp.diags_array(weights.sum(axis=1) + 1e-6) - weights
    assert ud.solve(expander, expander @ noise(5000)).precond == "jacobi"
