"""What the tests of the Boeing, MATLAB, PETSc and Binsparse readers share."""

import csv

import numpy as np
import pytest

import ust_dist as ud
from ust_dist.readers import text
from ust_dist.readers.hints import Hints


def dense(source):
    entries = source.read()
    assert entries.values.dtype == source.dtype
    array = np.zeros(source.shape, source.dtype)
    array[entries.coords] = entries.values
    return array


def random_matrix(rng, dtype=float, shape=None):
    shape = tuple(rng.integers(1, 12, 2)) if shape is None else shape
    values = rng.normal(size=shape) * 50
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.normal(size=shape)
    return (values * (rng.random(shape) < 0.4)).astype(dtype)


def check_real_files(data, reader, count):
    """The reader recognises `count` of the listed files, and reads each as the list says."""
    with (data / "expected.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    own = [row for row in rows if reader.recognises(text.TextFile(data / row["file"]).head)]
    assert len(own) == count
    for row in own:
        hints = Hints(variable="sparse_random" if "sparse_random" in row["note"] else None)
        entries = reader.read(data / row["file"], hints).read()
        product = np.zeros(entries.shape[0], complex)
        np.add.at(product, entries.coords[0], entries.values * (entries.coords[1] + 1))
        assert row["shape"] in ("", "x".join(map(str, entries.shape))), row["file"]
        assert row["nonzeros"] in ("", str(np.count_nonzero(entries.values))), row["file"]
        assert not row["probe"] or np.linalg.norm(product) == pytest.approx(float(row["probe"]), 1e-11), row["file"]


def check_mutations(reader, path, seed, count, alphabet=range(256)):
    """Each mutated file is refused by name, or gives entries within its shape. Returns how many were refused."""
    rng, sound, refused = np.random.default_rng(seed), path.read_bytes(), 0
    for _ in range(count):
        place, new = rng.integers(len(sound)), bytes(rng.choice(alphabet, rng.integers(1, 4)).tolist())
        rests = [new + sound[place + len(new) :]] * 3 + [new + sound[place:], sound[place + len(new) :], b""]
        path.write_bytes(mutated := sound[:place] + rests[rng.integers(len(rests))])
        assert reader.recognises(mutated[:4096]) in (True, False)
        try:
            entries = reader.read(path, Hints()).read()
        except ud.Error as error:
            assert path.name in str(error)
            refused += 1
        else:
            assert all(((axis >= 0) & (axis < n)).all() for axis, n in zip(entries.coords, entries.shape, strict=True))
    return refused
