"""Stores that releases have written open whole. test_store.py compares their entries and products."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ust_dist as ud
from ust_dist.shards.manifest import read_manifest

pd = pytest.importorskip("pandas")

from tests.shards.released_stores import FOLDER, LABELLED, ROWS, SHUFFLED  # noqa: E402

LABELS = {name: labels for stores in LABELLED.values() for name, labels in stores.items()}


@pytest.mark.parametrize("kept", sorted(FOLDER.glob("*.ust")), ids=lambda path: path.stem)
def test_each_is_sound_and_can_be_cut_again(cli, tmp_path, kept):
    assert cli("verify", kept).stdout and cli("info", kept).stdout
    ud.partition(kept, tmp_path / "again.ust", shards=3)
    assert_array_equal(ud.read(tmp_path / "again.ust").to_dense(), np.load(kept.with_suffix(".npy")), strict=True)


@pytest.mark.parametrize("array", ["images", "corrections", "narrow"])
def test_each_array_of_an_attribute_has_a_store(array):
    [shard] = read_manifest(FOLDER / f"{array}.ust").shards
    assert shard.blocks[0].arrays[array].length


@pytest.mark.parametrize("name", ["rcm-symmetric", "degree-sliced", "metis-banded", "graph"])
def test_a_reordered_one_is_solved_in_the_users_order(name):
    manifest = read_manifest(FOLDER / f"{name}.ust")
    assert manifest.reorder == name.split("-")[0] and all(shard.order for shard in manifest.shards)
    x = np.arange(ROWS) + 1.0
    with ud.distribute(FOLDER / f"{name}.ust", device="cpu") as A:
        assert_allclose(ud.solve(A, SHUFFLED @ x, rtol=1e-12).x, x)


@pytest.mark.parametrize("name", LABELS)
def test_labels_are_kept_and_align_with_new_ones(name):
    pytest.importorskip("distributed")
    labels = LABELS[name]
    x = pd.Series(np.arange(ROWS) + 1.0, labels)
    with ud.distribute(FOLDER / f"{name}.ust", device="cpu") as A:
        product = A @ x.iloc[::-1]
        assert list(product.index) == list(labels) and product.index.names == labels.names
        assert_array_equal(product, SHUFFLED @ x.to_numpy())
        assert_array_equal(A.select(rows=list(labels[[3, 8]])).to_scipy().toarray(), SHUFFLED[[3, 8]].toarray())
