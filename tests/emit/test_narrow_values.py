"""float64 values that float32 holds exactly are stored in half the bytes, and stay float64."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import ust_dist as ud
from tests.emit.test_triangles import assert_same, stored
from ust_dist.cli.compiling import _in_single_precision
from ust_dist.comm.base import SelfComm
from ust_dist.devices.cpu import Cpu
from ust_dist.linalg.block import DeviceBlock
from ust_dist.linalg.csr.packed import rounded
from ust_dist.linalg.worker import Worker
from ust_dist.shards import choice


@pytest.fixture
def matrix():
    single = sp.random_array((600, 600), density=0.02, rng=np.random.default_rng(0), dtype=np.float32, format="csr")
    return single.astype(float)


def test_auto_narrows_a_store_whose_operations_stay_in_double_precision(device, matrix, monkeypatch, tmp_path):
    monkeypatch.setattr(choice, "_CACHED_ENTRIES", 0)
    ud.partition(matrix, tmp_path / "A.ust")
    x = np.random.default_rng(1).random(600)
    with ud.distribute(tmp_path / "A.ust", device=device) as A:
        assert A.dtype == float and stored(A)[0].arrays["narrow"].dtype == np.float32
        assert_allclose(A @ x, matrix @ x, rtol=1e-14)
        assert_same(A + A * 0.1, matrix + matrix * 0.1)
        A.update_values(matrix * 2)
        assert stored(A)[0].structure.narrow
        A.update_values(matrix * 0.1)
        assert_same(A, matrix * 0.1)


def test_one_value_that_does_not_fit_keeps_all_wide(matrix, monkeypatch):
    monkeypatch.setattr(choice, "_CACHED_ENTRIES", 0)
    narrow = ud.Tensor.from_scipy(matrix, "csr {values: narrow}")
    assert_array_equal(narrow.values, matrix.data, strict=True)
    assert_array_equal(narrow.to_scipy().data, matrix.data, strict=True)
    for value in (0.1, 1e300, 1e-300):
        matrix.data[-1] = value
        assert "narrow" not in str(ud.Tensor.from_scipy(matrix, "auto").format)
        with pytest.raises(ud.Error, match="float32 holds exactly"):
            ud.Tensor.from_scipy(matrix, "csr {values: narrow}")


@pytest.mark.parametrize("format", ["csr", "csr {values: narrow}", "csr {values: dictionary}"])
def test_compile_plans_for_the_copy_that_multigrid_makes(matrix, format):
    """The bytes of a block decide its schedule."""
    storage = ud.Tensor.from_scipy(matrix, format)._storage
    made = rounded(DeviceBlock(Worker(SelfComm(), Cpu(1)), storage), np.dtype(np.float32)).storage
    planned = _in_single_precision(storage)
    assert (planned.structure, planned.nbytes) == (made.structure, made.nbytes)
