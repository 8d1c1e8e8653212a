"""The kernels that choose a format and pack it, against NumPy's packing of the same matrices."""

import json
from unittest.mock import patch

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

import ust_dist as ud
from ust_dist.linalg.csr import arrays, packers
from ust_dist.shards import reordering
from ust_dist.shards.manifest import NAME
from ust_dist.tensor.parser import short_name


def gallery(name):
    return ud.read(f"gallery:{name}").to_scipy().tocsr()


def with_strays(matrix, count):
    rng = np.random.default_rng(0)
    strays = sp.coo_array((rng.random(count), rng.integers(min(matrix.shape), size=(2, count))), matrix.shape)
    return sp.csr_array(matrix + strays)


def unsymmetric(matrix):
    return sp.csr_array(matrix.multiply(np.random.default_rng(0).random((matrix.shape[0], 1))))


def banded(size):
    rng = np.random.default_rng(0)
    row = np.repeat(np.arange(size), rng.integers(2, 5, size))
    column = (row + rng.integers(-3000, 3000, len(row))).clip(0, size - 1)
    return sp.csr_array((rng.random(len(row)), (row, column)))


def shifting_diagonals(size):
    rng = np.random.default_rng(0)
    row = np.repeat(np.arange(size), 6)
    column = (row + rng.integers(size, size=(size // 64, 6)).repeat(64, axis=0).ravel()) % size
    return sp.csr_array((rng.random(len(row)), (row, column)))


def without_rows(matrix, rows):
    kept = np.ones(matrix.shape[0])
    kept[rows] = 0
    return sp.csr_array(sp.diags_array(kept) @ matrix).sorted_indices()


def with_long_rows(size):
    return sp.random_array((2, 10 * size), density=0.1, rng=0, format="csr")


MATRICES = {
    "symmetric diagonals": lambda: gallery("diffusion:14"),
    "diagonals and strays": lambda: with_strays(unsymmetric(gallery("diffusion:20")), 100),
    "nearly symmetric": lambda: with_strays(gallery("diffusion:20"), 100),
    "dictionary": lambda: gallery("hpcg:12").astype(np.float32),
    "one value": lambda: gallery("mesh:1500").astype(bool),
    "blocks": lambda: gallery("blocks:6").astype(complex)[:-1, :-2],
    "blocks and strays": lambda: with_strays(gallery("blocks:9"), 3000),
    "slices": lambda: gallery("mesh:3001"),
    "slices with empty rows": lambda: without_rows(banded(3001), [*range(20), 64, *range(200, 225), 3000]),
    "hubs": lambda: gallery("rmat:12"),
    "band": lambda: with_strays(banded(70_000), 50),
    "sliced diagonals": lambda: shifting_diagonals(6400),
    "long rows": lambda: with_long_rows(700),
}
QUICK = ("nearly symmetric", "blocks and strays", "slices with empty rows", "dictionary")


def shards_of(matrix, monkeypatch, least, **options):
    monkeypatch.setattr(packers, "LEAST_ENTRIES", least)
    A = ud.distribute(matrix, **options)
    return A, A._view.handle.matrix.local.shards


def assert_same_shards(found, wanted):
    for shard, other in zip(found, wanted, strict=True):
        assert_array_equal(shard.ghosts[1], other.ghosts[1])
        assert_array_equal(shard.order, other.order)
        for block, expected in zip(shard.blocks, other.blocks, strict=True):
            a, b = block.storage, expected.storage
            assert (block.ghost, block.reason, a.structure, a.nnz) == (
                expected.ghost,
                expected.reason,
                b.structure,
                b.nnz,
            )
            assert {name: x.dtype for name, x in a.arrays.items()} == {name: x.dtype for name, x in b.arrays.items()}
            a.validate()
            for name, array in a.arrays.items():
                assert_array_equal(array, b.arrays[name], name)


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in MATRICES])
def test_kernels_pack_as_numpy_does(name, device, monkeypatch):
    matrix = MATRICES[name]()
    for shards in (1, 3) if device.kind == "cpu" else (1,):
        options = {"device": device, "shards": shards, "checked": device.kind == "cpu"}
        _, wanted = shards_of(matrix, monkeypatch, 1 << 60, **options)
        _, found = shards_of(matrix, monkeypatch, 1000, **options)
        assert_same_shards(found, wanted)


@pytest.mark.slow
def test_those_matrices_reach_every_family_of_formats(monkeypatch):
    shards = [shards_of(make(), monkeypatch, 1000, device="cpu")[1][0] for make in MATRICES.values()]
    names = {short_name(block.storage.structure) for shard in shards for block in shard.blocks}
    families = {name.partition("(")[0].partition(" ")[0] for name in names}
    assert families >= {"csr", "dia_i", "bsr", "sell", "banded_sell", "sliced_dia"}
    assert sum(len(shard.blocks) > 1 for shard in shards) >= 3


@pytest.mark.parametrize(("name", "reorder"), [("rmat:12", "auto"), ("mesh:3000", "rcm"), ("mesh:3000", "degree")])
def test_kernels_reorder_as_numpy_does(name, reorder, monkeypatch):
    monkeypatch.setattr(reordering, "LEAST_ROWS", 1000)
    monkeypatch.setattr(reordering, "_LINE", 1)
    monkeypatch.setattr(reordering, "WINDOW", 4)
    matrix = gallery(name)
    for shards in (1, 2) if reorder == "degree" else (1,):
        _, wanted = shards_of(matrix, monkeypatch, 1 << 60, device="cpu", reorder=reorder, shards=shards)
        _, found = shards_of(matrix, monkeypatch, 1000, device="cpu", reorder=reorder, shards=shards)
        assert all(shard.order is not None for shard in found)
        assert_same_shards(found, wanted)


@pytest.mark.parametrize("layout", ["csc", "coo"])
def test_other_layouts_give_the_same_shards(layout, monkeypatch):
    matrix = MATRICES["nearly symmetric"]()
    wanted, found = (shards_of(each, monkeypatch, 1000, shards=2)[1] for each in (matrix, matrix.asformat(layout)))
    assert_same_shards(found, wanted)


def assembled(rng, count=6000, shape=(300, 50)):
    """COO in no order, with many duplicates and one long row."""
    row = np.where(rng.random(count) < 0.2, 7, rng.integers(shape[0], size=count))
    return sp.coo_array((rng.standard_normal(count), (row, rng.integers(shape[1], size=count))), shape)


def unsorted_csr(coo):
    order = np.argsort(coo.row, kind="stable")
    starts = np.searchsorted(coo.row[order], np.arange(coo.shape[0] + 1))
    return sp.csr_array((coo.data[order], coo.col[order], starts), coo.shape)


@pytest.mark.parametrize("duplicates", [None, "min"])
@pytest.mark.parametrize("given", [sp.coo_array, unsorted_csr])
@pytest.mark.parametrize("device", ["cpu"])
def test_kernels_sort_and_combine_as_numpy_does(given, duplicates, device, monkeypatch):
    monkeypatch.setattr(arrays, "_CACHED_KEYS", 64)  # so that the COO goes through buckets
    matrix = assembled(np.random.default_rng(0))
    options = {"device": device, "shards": 2, "duplicates": duplicates}
    _, wanted = shards_of(given(matrix), monkeypatch, 1 << 60, **options)
    A, found = shards_of(given(matrix), monkeypatch, 1000, checked=True, **options)
    assert_same_shards(found, wanted)
    assert [shard.summed_by_default for shard in found] == [shard.summed_by_default for shard in wanted]
    if not duplicates:
        np.testing.assert_allclose(A.to_scipy().toarray(), matrix.toarray(), atol=1e-13)


@pytest.mark.parametrize("index", [">i4", "u8", "i2"])
def test_coordinates_of_any_integer_type_are_sorted(index, monkeypatch):
    matrix = assembled(np.random.default_rng(0))
    wanted = matrix.toarray()
    matrix.coords = tuple(axis.astype(index) for axis in matrix.coords)
    A, _ = shards_of(matrix, monkeypatch, 1000, device="cpu")
    np.testing.assert_allclose(A.to_scipy().toarray(), wanted, atol=1e-13)


def test_sorting_names_a_duplicate_and_a_wrong_coordinate(monkeypatch):
    monkeypatch.setattr(packers, "LEAST_ENTRIES", 2)
    matrix = sp.coo_array(([1.0, 2.0, 3.0, 4.0], ([3, 1, 3, 0], [2, 1, 2, 0])), (5, 4))
    with pytest.raises(ud.Error, match=r"entry at \(3, 2\), counted from 0, is listed more than once"):
        ud.distribute(matrix, duplicates="error")
    matrix.coords[0][1] = 5
    with pytest.raises(ud.Error, match="Coordinate 5 is outside dimension 0"):
        ud.distribute(matrix)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_store_is_the_same_without_a_compiler(target, tmp_path, monkeypatch):
    monkeypatch.setattr(packers, "LEAST_ENTRIES", 1000)
    sp.save_npz(tmp_path / "A.npz", MATRICES["slices"]())
    with patch.object(packers, "pack_parts", wraps=packers.pack_parts) as by_kernels:
        ud.partition(tmp_path / "A.npz", tmp_path / "kernels.ust", shards=2, target=target)
        calls = by_kernels.call_count
        monkeypatch.setenv("CC", "false")
        ud.partition(tmp_path / "A.npz", tmp_path / "numpy.ust", shards=2, target=target)
    assert by_kernels.call_count == calls > 0
    first, second = (json.loads((tmp_path / name / NAME).read_text()) for name in ("kernels.ust", "numpy.ust"))
    assert first["shards"] == second["shards"]


def test_a_matrix_in_memory_is_loaded_without_a_compiler(python):
    program = "import ust_dist as ud; print(ud.distribute(ud.read('gallery:poisson2d:200').to_scipy()).nnz)"
    assert python("-c", program, env={"CC": "absent", "UST_DIST_CACHE": "empty"}).stdout == "199200\n"


def test_a_tensor_does_not_share_its_source_s_values(monkeypatch):
    matrix = with_long_rows(700)
    A, _ = shards_of(matrix, monkeypatch, 1000, device="cpu")
    wanted = matrix @ np.ones(7000)
    matrix.data[:] = 0
    np.testing.assert_allclose(A @ np.ones(7000), wanted)
