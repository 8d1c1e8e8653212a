"""Checkpoints of `eigsh`, `svd` and `auto` that releases have written still resume. They are never written again."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import eigvalsh, svdvals
from scipy.sparse.linalg import spsolve

from tests.solvers import released_searches as searches

RELEASED = Path(__file__).parent / "released"
RELEASES = ["6a64544"]


def resume(search, release, tmp_path, caplog):
    caplog.set_level("INFO")
    found = search(checkpoint=shutil.copytree(RELEASED / release / search.__name__, tmp_path / "copy"))
    assert f"Resuming from iteration {searches.STOPS[search]} " in caplog.text and "restarts" not in caplog.text
    return found


@pytest.mark.parametrize("release", RELEASES)
def test_eigsh_goes_on(tmp_path, caplog, release):
    values, vectors = resume(searches.eigsh, release, tmp_path, caplog)
    stiffness, mass = searches.STIFFNESS.toarray(), np.diag(searches.MASSES)
    assert_allclose(values, eigvalsh(stiffness, mass)[:2], rtol=1e-10)
    assert_allclose(stiffness @ vectors, mass @ vectors * values, atol=1e-9)
    assert_allclose(vectors.T @ mass @ vectors, np.eye(2), atol=1e-10)


@pytest.mark.parametrize("release", RELEASES)
def test_svd_goes_on(tmp_path, caplog, release):
    U, values, Vh = resume(searches.svd, release, tmp_path, caplog)
    assert_allclose(values, svdvals(searches.TALL.toarray())[:2], rtol=1e-10)
    assert_allclose(U.T @ searches.TALL @ Vh.T, np.diag(values), atol=1e-7)


@pytest.mark.parametrize("release", RELEASES)
def test_auto_goes_on_in_its_second_stage(tmp_path, caplog, release):
    resumed = resume(searches.auto, release, tmp_path, caplog)
    assert resumed.precond == "amg" and resumed.iterations < resumed.resumed_from + 20
    assert_allclose(resumed.x, spsolve(searches.LONG, searches.LOAD), rtol=1e-7)
