"""A matrix with a symmetric pattern is stored as one triangle, and loses no bit of the other."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.linalg import spsolve

import ust_dist as ud
from tests.cases import Case, numbers, pick
from tests.emit.test_schedules import Trial, _small_tasks  # noqa: F401
from ust_dist.comm.base import SelfComm
from ust_dist.devices.cpu import Cpu
from ust_dist.emit.csr.common import Csr
from ust_dist.emit.schedules import available
from ust_dist.linalg.csr import packers
from ust_dist.linalg.worker import Worker, WorkerSettings
from ust_dist.shards import choice, triangles
from ust_dist.tensor.entries import Entries

PATTERN = "{symmetric: pattern}"


@pytest.fixture
def _small_triangles(monkeypatch):
    monkeypatch.setattr(triangles, "LEAST_ENTRIES", 0)


def nudged(matrix, rng, most=127):
    """The matrix with its lower entries moved by a few units of the last place."""
    matrix = sp.coo_array(matrix, copy=True)
    words = matrix.data.view(f"i{matrix.dtype.itemsize}")
    words += (rng.integers(-most, most + 1, matrix.nnz) * (matrix.row > matrix.col)).astype(words.dtype)
    return sp.csr_array(matrix)


def stiffness(nodes=600, size=3, dtype=float, seed=0):
    """A definite band of dense blocks that is symmetric up to rounding, but for a few entries."""
    rng = np.random.default_rng(seed)
    rows = np.arange(nodes).repeat(6)
    columns = rows + rng.integers(1, 10, len(rows))
    graph = sp.coo_array((np.ones(len(rows)), (rows, columns)), (nodes, nodes + 20)).tocsr()[:, :nodes]
    upper = sp.csr_array(sp.kron(graph + sp.eye_array(nodes), np.ones((size, size))))
    upper.data = rng.uniform(-1, -0.5, upper.nnz)
    whole = upper + upper.T
    matrix = nudged((whole + sp.diags_array(1.5 * abs(whole).sum(axis=1))).astype(dtype), rng)
    matrix.data[rng.integers(matrix.nnz, size=9)] *= 1.001
    return matrix


def stored(A):
    return [block.storage for shard in A._view.handle.matrix.local.shards for block in shard.blocks]


def assert_same(A, wanted):
    """Its entries have exactly these values, and so have its products, in which each row meets one entry."""
    assert (A.to_scipy() != wanted).nnz == 0 and A.nnz == wanted.nnz
    probe = (np.arange(wanted.shape[0]) % 300 == 7).astype(wanted.dtype)
    assert_array_equal(A @ probe, wanted @ probe)
    assert_array_equal(A.T @ probe, wanted.T @ probe)


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("format", "dtype", "semiring"),
    [
        ("bsr(3,3)", float, "plus_times"),
        ("bsr(2,4)", complex, "plus_times"),
        ("bsr(4,3)", np.float32, "plus_times"),
        ("bsr(2,2)", np.int32, "min_plus"),
        ("sell(4,8)", float, "plus_times"),
        ("dia_i", float, "plus_times"),
    ],
)
@pytest.mark.one_in(2)
def test_any_values_on_a_symmetric_pattern(device, format, dtype, semiring):
    rng = np.random.default_rng([len(format), np.dtype(dtype).num])
    for many_columns in (False, True):
        mask = np.triu(rng.random((36, 36)) < 0.2, int(format.startswith("bsr")))
        mask |= mask.T
        case = Case(numbers(rng, mask.shape, dtype) * mask, mask)
        trial = Trial(case, f"{format} {PATTERN}", rng.random() < 0.5, many_columns, semiring=semiring)
        assert trial.storage.stored == np.triu(mask).sum() and "images" in trial.storage.arrays
        assert trial.product.reads_triangle_once == (format.startswith("bsr") and semiring == "plus_times")
        schedules = available(trial.product, device.dialect)
        trial.check(device, pick(rng, schedules), rng, checked=rng.random() < 0.3)


@pytest.mark.optimised
@pytest.mark.parametrize(("size", "dtype"), [(3, "f8"), (4, "f8"), (6, "f4")])
def test_corrections_give_every_bit_of_the_lower_triangle(device, size, dtype):
    rng = np.random.default_rng(size)
    upper = sp.triu(sp.random_array((24, 24), density=0.4, rng=rng, dtype=dtype), 1)
    matrix = nudged(upper + upper.T, rng)
    with ud.distribute(matrix, format=f"bsr({size},{size}) {PATTERN}", device=device) as A:
        assert stored(A)[0].arrays["corrections"].dtype == np.int8
        columns = [A @ unit for unit in np.eye(24, dtype=dtype)]
        assert_array_equal(np.column_stack(columns), matrix.toarray())
        assert_array_equal(A.T @ np.eye(24, dtype=dtype), matrix.toarray().T)


def test_a_tensor_transposes_and_rewrites_both_triangles():
    matrix = nudged(sp.csr_array([[1.0, 2, 0], [2, 3, 4], [0, 4, 5]]), np.random.default_rng(0))
    tensor = ud.Tensor.from_scipy(matrix, f"csr {PATTERN}")
    assert_array_equal(tensor.T.to_dense(), matrix.toarray().T)
    wanted = matrix.toarray()
    for _ in range(2):  # the second time in place
        tensor.T.apply(lambda value, i, j: value + j)
        wanted = wanted + np.arange(3)[:, None] * (wanted != 0)
        assert_array_equal(tensor.to_dense(), wanted)
    assert "symmetric: pattern" in str(tensor.format)
    dense = np.array([[1, 2j], [3j, 4]])
    assert_array_equal(ud.Tensor.from_dense(dense, f"csr {PATTERN}").H.to_dense(), dense.conj().T)


def test_what_does_not_fit_is_refused():
    with pytest.raises(ud.Error, match="pattern of the matrix is not that of its transpose"):
        ud.Tensor.from_dense([[1, 2], [0, 1]], f"csr {PATTERN}")
    with pytest.raises(ud.Error, match="cannot have a dictionary"):
        ud.Format("csr {symmetric: pattern, values: dictionary}")
    storage = ud.Tensor.from_dense([[1.0, 2], [3, 1]], f"csr {PATTERN}")._storage
    with pytest.raises(ud.Error, match="2 images for 3 slots"):
        replace(storage, arrays={**storage.arrays, "images": np.ones(2)}).validate()


@pytest.mark.usefixtures("_small_triangles")
@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_kernels_and_numpy_choose_and_pack_the_same_triangle(monkeypatch, dtype):
    monkeypatch.setattr(packers, "LEAST_ENTRIES", 0)
    matrix = stiffness(dtype=dtype)
    coo = matrix.tocoo()
    entries = Entries(tuple(axis.astype(np.int64) for axis in coo.coords), coo.data, coo.shape).canonical()
    worker = Worker(SelfComm(), Cpu(2), WorkerSettings())
    arrays = Csr(matrix.indptr.astype(np.int64), matrix.indices, matrix.data)
    by_kernels = packers.pack_parts(packers.CsrBlock(worker, arrays, matrix.shape, matrix.dtype), "cpu")
    by_numpy = choice.pack_parts(entries, "cpu")
    assert by_numpy[0][1].startswith("3 by 3 blocks, symmetric up to rounding")
    assert sum(part.nbytes for part, _ in by_numpy) < 0.8 * matrix.data.nbytes
    for (one, reason), (other, other_reason) in zip(by_kernels, by_numpy, strict=True):
        assert (one.structure, one.nnz, reason) == (other.structure, other.nnz, other_reason)
        np.testing.assert_equal(dict(one.arrays), dict(other.arrays))
    assert not choice.pack_parts(entries, "cuda")[0][0].structure.symmetric


@pytest.mark.usefixtures("_small_triangles")
@pytest.mark.slow
def test_a_stored_triangle_goes_through_operations_updates_and_a_solve(device, tmp_path):
    matrix = stiffness()
    ud.partition(matrix, tmp_path / "A.ust", shards=2)
    scales = np.random.default_rng(0).uniform(1, 2, matrix.shape[0])
    with ud.distribute(tmp_path / "A.ust", device=device) as A:
        assert sum("corrections" in each.arrays for each in stored(A)) == 2
        assert_same(A, matrix)
        assert_same(A + 0.3 * A, matrix + 0.3 * matrix)
        assert_same(A + ud.diag(A.scatter(scales)), matrix + sp.diags_array(scales))
        assert_same(A.scale(rows=scales), sp.csr_array(sp.diags_array(scales) @ matrix))
        assert_allclose(ud.solve(A, scales, rtol=1e-12).x, spsolve(matrix.tocsc(), scales), rtol=1e-9)
        for factor in (2, 3):  # the second time in place
            new = sp.csr_array(sp.diags_array(factor * scales) @ matrix)
            A.update_values(new)
            assert_same(A, new)
        (A * 2).save(tmp_path / "B.ust")
    assert (ud.read(tmp_path / "B.ust").to_scipy() != 2 * new).nnz == 0
