import json
import resource
import signal

import h5py
import numpy as np
import pytest

import ust_dist as ud
from tests.readers.binary_cases import check_real_files, dense, random_matrix
from ust_dist.cli.inspecting import export
from ust_dist.readers import binsparse, pointers
from ust_dist.readers.hints import Hints
from ust_dist.readers.source import MemorySource, Source
from ust_dist.tensor.entries import Entries

MATRIX = [[1, 0, 0], [0, 0, 0], [2, 0, 3]]
ARRAYS = {"pointers_to_1": [0, 1, 1, 3], "indices_1": [0, 0, 2], "values": [1.0, 2, 3]}
KEYS = {"version": "0.1", "format": "CSR", "shape": [3, 3], "number_of_stored_values": 3}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "A.bsp.h5"


def save(path, keys=(), arrays=(), types=(), group="/", string=np.bytes_):
    arrays = {name: np.asarray(array) for name, array in (ARRAYS | dict(arrays)).items() if array is not None}
    types = {name: array.dtype.name for name, array in arrays.items()} | dict(types)
    with h5py.File(path, "a") as file:
        file.require_group(group).update(arrays)
        file[group].attrs["binsparse"] = string(json.dumps({"binsparse": KEYS | {"data_types": types} | dict(keys)}))


def read(path, **hints):
    return dense(binsparse.read(path, Hints(**hints)))


def entries_of(array):
    return Entries(np.nonzero(array), array[np.nonzero(array)], array.shape)


class Chunks(Source):
    def __init__(self, entries, groups):
        self.parts = [entries.take(group) for group in groups]
        self.shape, self.dtype = entries.shape, entries.values.dtype

    def chunks(self, rows):
        return (part.in_rows(rows) for part in self.parts)


def test_the_real_files(data):
    check_real_files(data, binsparse, 4)


@pytest.mark.seeds(2)
@pytest.mark.parametrize("name", ["CSR", "CSC", "DCSR", "DCSC", "COOR", "COOC", "DMATR", "DMATC", "CVEC", "DVEC"])
def test_what_the_package_wrote_is_read(path, monkeypatch, name, seed):
    import binsparse as package

    monkeypatch.setattr(pointers, "STEP", 6)
    rng, vector = np.random.default_rng(seed), name.endswith("VEC")
    dtype = rng.choice(["float32", "float64", "complex64", "complex128", "int8", "int64", "bool"])
    matrix = random_matrix(rng, dtype, (19,) if vector else (9, 7))
    matrix[3] = 0
    stored = matrix.T if name.endswith("C") else matrix
    major, *minor = (axis.astype(np.uint16) for axis in np.nonzero(stored))
    used, values = np.unique(major), stored[np.nonzero(stored)]
    if name in ("CSR", "CSC"):
        arrays = {"pointers_to_1": np.searchsorted(major, np.arange(len(stored) + 1)), "indices_1": minor[0]}
    elif name in ("DCSR", "DCSC"):
        arrays = {"indices_0": used, "pointers_to_1": np.searchsorted(major, [*used, 99]), "indices_1": minor[0]}
    elif name.startswith("D"):
        arrays, values = {}, stored.ravel()
    else:
        arrays = {f"indices_{depth}": axis for depth, axis in enumerate([major, *minor])}
    kind = getattr(package.tensor, name + ("Vector" if vector else "Matrix"))
    package.save_binsparse(kind(matrix.shape, len(values), values=values, **arrays), path, alias=seed % 2 == 0)
    np.testing.assert_array_equal(read(path), matrix)
    assert read(path).dtype == ("int32" if dtype == "int8" else dtype)


def test_custom_levels_of_a_transposed_tensor(path):
    level = {"level_desc": "dense", "rank": 1, "level": {"level_desc": "element"}}
    custom = {"transpose": [1, 2, 0], "level": {"level_desc": "sparse", "rank": 2, "level": level}}
    keys = {"format": "custom", "custom": custom, "shape": [3, 4, 5]}
    save(path, keys, {"pointers_to_1": None, "indices_0": [3], "indices_1": [4]})
    assert read(path)[:, 3, 4].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("values", "name", "one"),
    [(np.int8([7]), "iso[int8]", 7), ([1.0, 2], "iso[complex[float64]]", 1 + 2j), (np.uint8([1]), "iso[bint8]", True)],
)
def test_one_value_for_all(path, values, name, one):
    save(path, arrays={"values": values}, types={"values": name})
    np.testing.assert_array_equal(read(path), np.array(MATRIX, bool) * one)


@pytest.mark.parametrize("side", ["lower", "upper"])
@pytest.mark.parametrize(("name", "image"), [("symmetric", 1 + 2j), ("skew_symmetric", -1 - 2j), ("hermitian", 1 - 2j)])
def test_structures(path, name, image, side):
    keys = {"structure": f"{name}_{side}", "shape": [2, 2], "number_of_stored_values": 1}
    arrays = {"pointers_to_1": [0, 0, 1], "indices_1": [0], "values": [1.0, 2]}
    save(path, keys | {"format": "CSR" if side == "lower" else "CSC"}, arrays, {"values": "complex[float64]"})
    assert (read(path) if side == "lower" else read(path).T).tolist() == [[0, image], [1 + 2j, 0]]


def test_groups_are_chosen_by_name(path):
    h5py.File(path, "w").close()
    save(path, group="a/K")
    assert binsparse.recognises(path.read_bytes())
    assert read(path).tolist() == MATRIX
    save(path, {"format": "CSC"}, group="M")
    with h5py.File(path, "a") as file:
        file["a/cycle"] = file["a"]
    for variable in (None, "K"):
        with pytest.raises(ud.Error, match=r"`variable=`.*'M', 'a/K'"):
            read(path, variable=variable)
    assert read(path, variable="/M").T.tolist() == MATRIX


@pytest.mark.parametrize(
    ("keys", "arrays", "message", "cure"),
    [
        ({"structure": "symmetric_lower"}, {"indices_1": [1, 0, 2]}, "`symmetry=.general.`", {"symmetry": "general"}),
        ({"structure": "skew_symmetric_lower"}, {}, "not zero.*`symmetry=.general.`", {"symmetry": "general"}),
        ({"shape": [3, 2]}, {}, r"indices_1\[2\] is 2.*`shape=`", {"shape": (3, 3)}),
        ({}, {"values": np.uint64([2**63, 2, 3])}, "`field=.real.`", {"field": "real"}),
    ],
)
def test_a_contradiction_is_refused_and_its_flag_overrides_it(path, keys, arrays, message, cure):
    save(path, keys, arrays)
    with pytest.raises(ud.Error, match=rf"A\.bsp\.h5.*{message}"):
        read(path)
    assert read(path, **cure)[1:].tolist() == MATRIX[1:]


@pytest.mark.parametrize(
    ("keys", "arrays", "types", "message"),
    [
        ({"version": "1.0"}, {}, {}, "version '1.0'"),
        ({"format": "ELL"}, {}, {}, "'ELL' is not one of"),
        ({"shape": [3]}, {}, {}, "does not suit"),
        ({"shape": [2**50, 3]}, {}, {}, "'pointers_to_1' has 4 numbers"),
        ({"number_of_stored_values": 2}, {}, {}, "2 stored values are declared"),
        ({"structure": "banded"}, {}, {}, "'banded' is unknown"),
        ({"fill": True}, {"fill_value": [np.inf]}, {}, "fill value is inf"),
        ({}, {"pointers_to_1": np.uint8([0, 2, 1, 3])}, {}, "fall from 2 to 1"),
        ({}, {"pointers_to_1": [1, 2, 2, 4]}, {}, "run from 1 to 4"),
        ({}, {"indices_1": [0, -1, 2]}, {}, "is -1, outside"),
        ({}, {"indices_1": [0.0, 0, 2]}, {}, "not an array of integers"),
        ({}, {"indices_1": None}, {}, "'indices_1' is missing"),
        ({}, {"values": [1.0]}, {}, "'values' has 1 numbers"),
        ({}, {}, {"values": "int64"}, "declared as int64"),
        ({}, {}, {"values": "complex[int8]"}, "unknown"),
    ],
)
def test_unsound_files_are_refused(path, keys, arrays, types, message):
    save(path, keys, arrays, types)
    with pytest.raises(ud.Error, match=rf"A\.bsp\.h5.*{message}"):
        read(path)


@pytest.mark.parametrize("kind", ["contiguous", "chunked", "external", "link"])
def test_an_array_that_the_file_does_not_hold_is_refused(path, kind):
    save(other := path.with_name("other.h5"))
    save(path, arrays={"values": None}, types={"values": "float64"})
    with h5py.File(path, "a") as file:
        options = {"chunked": {"chunks": (1,)}, "external": {"external": str(other)}}.get(kind, {})
        if kind == "link":
            file["values"] = h5py.ExternalLink(other, "values")
        else:
            file.create_dataset("values", (3,), float, **options)
    with pytest.raises(ud.Error, match=r"'values'.*(does not hold|another file|missing)"):
        read(path)


@pytest.mark.seeds(1)
def test_mutated_descriptors_and_arrays_give_a_result_or_an_error(tmp_path, seed):
    rng = np.random.default_rng(seed)
    oddities = [None, True, -1, 0, 3, 2**70, 1.5, "", "COO", "custom", [], [3], [0, 0], [[3], 3], {}, {"level": {}}]
    for number in range(40):
        key, name = rng.choice([*KEYS, "structure", "fill", "custom", "data_types"]), rng.choice(list(ARRAYS))
        keys, arrays = (
            {str(key): oddities[rng.integers(len(oddities))]},
            {str(name): rng.integers(-1, 5, len(ARRAYS[name]))},
        )
        save(path := tmp_path / f"{number}.h5", *((keys, {}) if number % 4 else ({}, arrays)))
        try:
            assert read(path).shape == (3, 3)
        except ud.Error as error:
            assert path.name in str(error)


@pytest.mark.parametrize("shape", [(20,), (9, 7), (4, 3, 5)])
@pytest.mark.parametrize("dtype", ["bool", "int64", "float16", "float64", "complex64"])
def test_what_is_written_is_read_by_the_package_and_by_us(path, dtype, shape):
    import binsparse as package

    array = random_matrix(np.random.default_rng(len(shape)), dtype, shape)
    entries = entries_of(array)
    binsparse.write(path, MemorySource(entries), len(entries))
    tensor = package.load_binsparse(path, alias=False)
    assert tensor.shape == shape
    np.testing.assert_array_equal(tensor.level.indices, entries.coords)
    np.testing.assert_array_equal(tensor.level.level.values, entries.values)
    np.testing.assert_array_equal(read(path), array.astype("float32" if dtype == "float16" else dtype), strict=True)


@pytest.mark.parametrize(("shape", "by"), [((16, 6), "grid"), ((5, 4, 3), "batches"), ((30,), "rows")])
def test_a_store_of_any_cut_is_written_sorted(path, shape, by):
    import binsparse as package

    entries = entries_of(random_matrix(np.random.default_rng(0), complex, shape))
    ud.partition(entries, path.with_name("A.ust"), shards=4, by=by)
    export(str(path.with_name("A.ust")), path)
    tensor = package.load_binsparse(path, alias=False)
    np.testing.assert_array_equal(tensor.level.indices, entries.coords)
    np.testing.assert_array_equal(tensor.level.level.values, entries.values)


@pytest.mark.parametrize(("shape", "rows"), [((0, 0), []), ((3, 4), []), ((6 * 10**9, 2), [1, 5 * 10**9])])
def test_empty_and_huge_shapes_round_trip(path, shape, rows):
    entries = Entries.from_arrays((rows, [0] * len(rows)), np.ones(len(rows)), shape)
    binsparse.write(path, Chunks(entries, [slice(1), slice(1, None)]), len(rows))
    found = binsparse.read(path, Hints()).read()
    assert (found.shape, found.coords[0].tolist()) == (shape, sorted(rows))


@pytest.mark.parametrize(("groups", "nnz"), [([[0, 1]], 1), ([[0, 1]], 3)])
def test_a_wrong_count_writes_nothing(path, groups, nnz):
    with pytest.raises(ud.Error, match="were expected"):
        binsparse.write(path, Chunks(entries_of(np.eye(2)), map(np.array, groups)), nnz)
    assert not list(path.parent.iterdir())


def test_a_full_disk_is_an_error_that_leaves_the_earlier_file(path):
    path.write_text("earlier")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, limits[1]))
    try:
        with pytest.raises(ud.Error, match="cannot be written"):
            binsparse.write(path, MemorySource(entries_of(np.ones((200, 200)))), 200**2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [file.read_text() for file in path.parent.iterdir()] == ["earlier"]
