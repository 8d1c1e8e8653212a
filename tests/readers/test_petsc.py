import numpy as np
import pytest
import scipy.sparse as sp

import ust_dist as ud
from tests.readers.binary_cases import check_mutations, check_real_files, dense, random_matrix
from ust_dist.readers import petsc, pointers
from ust_dist.readers.hints import Hints
from ust_dist.tensor.entries import Entries

MAT, VEC = 1211216, 1211214
MATRIX = np.array([[1.0, 0, 2], [3, 4, 0]])


def packed(integers, values, index="i4"):
    values = np.asarray(values)
    return np.array(integers, f">{index}").tobytes() + values.astype(values.dtype.newbyteorder(">")).tobytes()


def aij(matrix, index="i4"):
    rows = sp.csr_array(matrix)
    return packed([MAT, *rows.shape, rows.nnz, *np.diff(rows.indptr), *rows.indices], rows.data, index)


@pytest.fixture
def opened(tmp_path):
    def run(content, **hints):
        (path := tmp_path / "A.dat").write_bytes(content)
        assert petsc.recognises(content)
        return petsc.read(path, Hints(**hints))

    return run


def test_the_real_files(data):
    check_real_files(data, petsc, 6)


def test_twins_of_other_widths_are_equal(data):
    names = ("ns-real-int32-float32", "ns-real-int64-float64")
    np.testing.assert_array_equal(*(dense(petsc.read(data / "files" / "petsc" / name, Hints())) for name in names))


@pytest.mark.seeds(3)
@pytest.mark.parametrize("index", ["i4", "i8"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_round_trip_whatever_follows(opened, dtype, index, seed):
    matrix = random_matrix(np.random.default_rng(seed), dtype, (7, 9))
    following = [b"", packed([VEC, 7], matrix[:, 0], index), aij(matrix.T, index)][seed % 3]
    source = opened(aij(matrix, index) + following, field="complex" if dtype == "complex64" else None)
    np.testing.assert_array_equal(dense(source), matrix, strict=True)
    assert (f"taken as {dtype}" in source.remark) == (dtype != "complex64")


def test_a_vector_that_doubles_the_length_is_not_taken_for_values(opened):
    np.testing.assert_array_equal(dense(opened(aij(MATRIX) + packed([VEC, 3], np.ones(3)))), MATRIX, strict=True)


@pytest.mark.seeds(4)
def test_rows_and_shares_are_read_alone(opened, monkeypatch, seed):
    monkeypatch.setattr(pointers, "STEP", 4)
    matrix = random_matrix(np.random.default_rng(seed), shape=(12 + seed, 13))
    matrix[[0, 5, 6, -1]] = 0
    source = opened(packed([MAT, *matrix.shape, -1], matrix) if seed % 2 else aij(matrix))
    whole = source.read()
    np.testing.assert_array_equal(dense(source), matrix)
    np.testing.assert_array_equal(
        source.row_counts(range(whole.shape[0])), np.unique(whole.coords[0], return_counts=True)
    )
    for rows in (range(0), range(4, 4), range(2, 7), range(3, 9), range(11, len(matrix))):
        np.testing.assert_array_equal(source.read(rows).coords, whole.in_rows(rows).coords)
    for ranks in (1, 3, 40):
        shares = [list(source.share(rank, ranks)) for rank in range(ranks)]
        chunks = [chunk for share in shares for chunk in share]
        np.testing.assert_array_equal(Entries.concatenate(chunks, source.shape, source.dtype).values, whole.values)
        assert max(map(len, chunks)) <= 4
        assert max(sum(map(len, share)) for share in shares) <= len(whole) / ranks + 13


@pytest.mark.parametrize("shape", [(0, 0), (3, 0), (2, 5)])
def test_a_matrix_without_entries(opened, shape):
    source = opened(aij(np.zeros(shape)))
    assert (source.shape, len(source.read()), list(source.share(1, 2))) == (shape, 0, [])


def test_unsorted_and_repeated_columns_are_put_right(opened):
    [chunk] = opened(packed([MAT, 1, 3, 3, 3, 2, 0, 2], [1.0, 2, 4])).chunks(range(1))
    assert (chunk.coords[1].tolist(), chunk.values.tolist()) == ([0, 2], [2, 5])


@pytest.mark.parametrize("step", [40, 2**20])
@pytest.mark.parametrize("block", [1, 2, 3])
def test_half_of_a_symmetric_matrix_is_refused_until_the_symmetry_is_given(opened, monkeypatch, block, step):
    monkeypatch.setattr(pointers, "STEP", step)
    node = np.arange(12) // block
    whole = np.add.outer(np.arange(1.0, 13), np.arange(1.0, 13)) * (abs(node[:, None] - node) < 2)
    half = whole * (node[:, None] <= node)
    with pytest.raises(ud.Error, match=r'SBAIJ.*`symmetry="symmetric"`.*`symmetry="general"`'):
        opened(aij(half))
    np.testing.assert_array_equal(dense(opened(aij(half), symmetry="symmetric")), whole)
    np.testing.assert_array_equal(dense(opened(aij(half), symmetry="general")), half)
    for full in (whole, whole * (node[:, None] == node)):
        np.testing.assert_array_equal(dense(opened(aij(full))), full)
    with pytest.raises(ud.Error, match="both triangles"):
        dense(opened(aij(whole), symmetry="symmetric"))


def test_identity_rows_at_both_ends_do_not_hide_a_symmetric_matrix(opened):
    half = sp.eye_array(5000, format="lil")
    half[2500, 2501] = -1
    with pytest.raises(ud.Error, match="SBAIJ"):
        opened(aij(half))


def quadruples(values):
    """IEEE binary128, from the sign, exponent and fraction of each double."""
    words = np.float64(values).view(np.uint64).tolist()
    wide = (word >> 63 << 127 | ((word >> 52) % 2**11 + 15360) << 112 | word % 2**52 << 60 for word in words)
    return b"".join(number.to_bytes(16) for number in wide)


RANDOM = np.random.default_rng(0).normal(size=(2, 40))
VALUE_SETS = {
    "stencil": np.resize([4.0, -1], 40),
    "scaled stencil": np.resize([4.0, -1], 40) * 65**2,
    "decimals": np.resize([0.1, 2.3, -1 / 3], 40),
    "random": RANDOM[0],
    "assembled": np.resize([2.6, -0.3], 40) * (1 + 1e-15 * RANDOM[0]),
    "widened": RANDOM[0].astype(np.float32).astype(float),
    "counts": np.rint(RANDOM[0] * 1e6),
    "many scales": RANDOM[0] * 10 ** (9 * RANDOM[1]),
}


@pytest.mark.parametrize("name", VALUE_SETS)
def test_the_scalar_type_is_right_or_refused(opened, name):
    real = VALUE_SETS[name]
    for values in (real, real + 0j, real + 1j * real[::-1]):
        np.testing.assert_array_equal(dense(opened(aij(values[None]))), values[None], strict=True)
    with pytest.raises(ud.Error, match="__float128"):
        opened(aij(real[None])[: -real.nbytes] + quadruples(real))


@pytest.mark.parametrize("values", [RANDOM[0] + 1j * RANDOM[1], RANDOM[0] + 0j, np.resize([4 + 0.3j, -1], 40)])
def test_single_precision_complex_values_are_not_taken_for_doubles(opened, values):
    values = values[None].astype(np.complex64)
    with pytest.raises(ud.Error, match=r'complex64.*`field="complex"`'):
        opened(aij(values))
    np.testing.assert_array_equal(dense(opened(aij(values), field="complex")), values, strict=True)


def test_unknown_data_after_the_values_needs_the_field(opened):
    with pytest.raises(ud.Error, match=r"`field=.real.` or `field=.complex.`"):
        opened(aij(MATRIX) + b"extra")
    np.testing.assert_array_equal(dense(opened(aij(MATRIX) + b"extra", field="real")), MATRIX)


@pytest.mark.parametrize(
    ("content", "hints", "message"),
    [
        (aij(MATRIX)[:10], {}, "truncated"),
        (aij(MATRIX)[:-3], {}, "truncated"),
        (aij(MATRIX)[:-3], {"field": "real"}, "truncated"),
        (packed([MAT, 2**60, 2**60, 2**61], [1.0], "i8"), {}, "cannot hold"),
        (packed([MAT, -2, 2, 0], []), {}, "declares -2 x 2"),
        (packed([MAT, 2, 2, 1, 2, -1, 0], [1.0]), {}, "row 0 has the length 2"),
        (packed([MAT, 2, 2, 2, 1, 0, 0, 1], [1.0, 2]), {}, "hold 1 entries.*declares 2"),
        (packed([MAT, 1, 2, 1, 1, 2], [1.0]), {}, "column 2 of row 0 is outside"),
        (packed([MAT, 1, 2, 1, 1, -1], [1.0]), {}, "column -1 of row 0 is outside"),
        (packed([VEC, 1], [1.0]), {}, "Vec, not a Mat"),
        (aij(MATRIX + 0j), {"field": "real"}, "16 bytes"),
        (aij(MATRIX), {"field": "pattern"}, "never pattern"),
        (aij(MATRIX), {"symmetry": "symmetric"}, "square"),
        (aij(MATRIX), {"index_base": 1}, "does not apply"),
    ],
    ids=range(14),
)
def test_unsound_files_are_refused(opened, content, hints, message):
    with pytest.raises(ud.Error, match=rf"A\.dat.*{message}"):
        dense(opened(content, **hints))


@pytest.mark.seeds(2)
def test_mutated_files_give_a_result_or_an_error(tmp_path, seed):
    (path := tmp_path / "A.dat").write_bytes(aij(MATRIX, ("i4", "i8")[seed % 2]))
    assert check_mutations(petsc, path, seed, 150) > 30
