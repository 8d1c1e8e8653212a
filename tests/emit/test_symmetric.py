"""One stored triangle gives the products of the whole matrix."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ust_dist as ud
from tests.cases import SEMIRINGS, TYPES, Case, definite, pick, random_layout
from tests.emit.test_schedules import Trial, _small_tasks  # noqa: F401
from ust_dist.emit.schedules import available
from ust_dist.linalg import block_kernels

pytestmark = pytest.mark.optimised

FORMATS = ["dia_i", "dia_j {values: dictionary}", "skew_dia_i", "csr", "coo", "bsr(2,3)", "banded_sell(4,8)", "dense"]


def symmetric(rng, size, dtype=float):
    case = Case.random(rng, (size, size), dtype)
    upper = np.triu(np.ones((size, size), bool))
    return Case(np.where(upper, case.values, case.values.T), np.where(upper, case.mask, case.mask.T))


def check_each_family(device, rng, format, size):
    dtype = pick(rng, TYPES)
    semiring = {"c": "plus_times", "b": "or_and"}.get(dtype.kind, pick(rng, ["plus_times"] * 5 + SEMIRINGS))
    case = symmetric(rng, size, dtype)
    trial = Trial(case, f"{format} {{symmetric}}", rng.random() < 0.5, rng.random() < 0.4, semiring=semiring)
    assert trial.storage.nnz == case.mask.sum() and trial.storage.stored == np.triu(case.mask).sum()
    assert_array_equal(ud.Tensor(trial.storage).to_dense(), case.values)
    schedules = available(trial.product, device.dialect)
    for family in dict.fromkeys(map(type, schedules)):
        trial.check(device, pick(rng, [each for each in schedules if type(each) is family]), rng, rng.random() < 0.3)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.one_in(2)
def test_named_formats(device, format):
    check_each_family(device, np.random.default_rng(FORMATS.index(format)), format, 37)


@pytest.mark.seeds(6)
def test_random_formats(device, seed):
    rng = np.random.default_rng(seed)
    while "structured" in (format := random_layout(rng, [2])[0]):
        pass
    check_each_family(device, rng, format, rng.integers(1, 24))


@pytest.mark.parametrize("offsets", [[0], [-2, 0, 2]])
@pytest.mark.parametrize("format", ["dia_i", "dia_j", "skew_dia_i"])
@pytest.mark.parametrize("spoilt", [np.nan, np.inf])
def test_slots_that_do_not_count_keep_the_first_element_of_x_out_of_their_rows(gpu, format, offsets, spoilt):
    """On a GPU they read it in the place of their own. A main diagonal alone has no padding to be summed again."""
    dense = sum((3 + abs(offset)) * np.eye(9, k=offset) for offset in offsets)
    x = np.arange(9.0)
    wanted = np.where(dense[:, 0] != 0, spoilt, dense @ x)
    x[0] = spoilt
    with ud.distribute(ud.Tensor.from_dense(dense), format=f"{format} {{symmetric}}", device=gpu) as A:
        assert_array_equal(A @ x, wanted)


def test_a_solve_finds_the_diagonal_once(device):
    matrix, b = definite(40), np.arange(40.0)
    found = []
    for format in ("csr", "csr {symmetric}", "dia {symmetric}"):
        with ud.distribute(matrix, shards=2, format=format, device=device) as A:
            found.append(ud.solve(A, b, maxiter=2, check=False).x)
    np.testing.assert_allclose(found[1:], [found[0]] * 2, rtol=1e-12)


@pytest.mark.parametrize("dense", [[[1, 2], [3, 1]], [[1, 2], [0, 1]], [[1, 1j], [-1j, 1]], [[1, 0, 0], [0, 1, 0]]])
def test_a_matrix_that_is_not_symmetric_is_refused(dense):
    with pytest.raises(ud.Error, match="does not equal its transpose"):
        ud.Tensor.from_dense(dense, "csr {symmetric}")


def test_apply_keeps_symmetry_only_while_it_holds():
    case = symmetric(np.random.default_rng(0), 9)
    tensor = case.tensor("dia {symmetric}")
    tensor.apply(lambda value: 2 * value)
    assert "symmetric" in str(tensor.format)
    tensor.apply(lambda value, i, j: value + i)
    assert "symmetric" not in str(tensor.format)
    assert_array_equal(tensor.to_dense(), (2 * case.values + np.arange(9)[:, None]) * case.mask)


@pytest.mark.parametrize(("format", "dtype"), [("sell(4,8)", complex), ("bsr(2,2)", np.float32), ("dcsr", np.int64)])
@pytest.mark.one_in(3)
def test_the_transposed_product_of_a_symmetric_block_is_the_plain_one(device, monkeypatch, format, dtype):
    monkeypatch.setattr(block_kernels, "LEAST_TESTED_ENTRIES", 0)
    case = symmetric(np.random.default_rng(1), 21, dtype)
    x = np.arange(21).astype(dtype)
    row, column = np.argwhere(np.triu(case.mask, 1))[0].tolist()
    with ud.distribute(case.tensor(), format=format, device=device) as A:
        for is_symmetric in (True, False):
            assert_array_equal(A.H @ x, case.values.conj().T @ x)
            assert A._view.handle.matrix.local.all_blocks[0].kernels._is_symmetric is is_symmetric
            case.values[row, column] += 1
            A.update_values(case.tensor())
