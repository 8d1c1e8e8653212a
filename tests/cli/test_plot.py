"""ust-dist info --plot: the bins, what is drawn, and the care taken of the file."""

import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.image import imread

import ust_dist as ud
from ust_dist.cli import plotting
from ust_dist.cli.commands import application
from ust_dist.cli.plotting import BINS, count_pattern
from ust_dist.shards.cuts import even_bounds
from ust_dist.shards.manifest import Manifest
from ust_dist.shards.store import Store


def plot(*arguments):
    application()(["info", *map(str, arguments)], standalone_mode=False)


def stored(folder, shape, by, shards, entries=2000):
    coords = np.unique([np.random.default_rng(d).integers(0, n, entries) for d, n in enumerate(shape)], axis=1)
    ud.partition(ud.Tensor.from_coo(coords, np.zeros(coords.shape[1]), shape), folder / "a.ust", by=by, shards=shards)
    return Store(folder / "a.ust"), coords


@pytest.mark.parametrize(
    ("shape", "by"),
    [
        ((1001, 1001), "rows"),
        ((30, 977), "columns"),
        ((900, 450), "grid"),
        ((500, 3, 4, 801), "batches"),
        ((5000,), "rows"),
        ((6_000_000_000, 6_000_000_000), "grid"),
    ],
)
def test_each_entry_falls_in_its_bin(tmp_path, shape, by):
    store, coords = stored(tmp_path, shape, by, 4)
    pattern = count_pattern(store)
    edges = [np.arange(count + 1) * step for count, step in zip(pattern.counts.shape, pattern.steps, strict=True)]
    assert max(pattern.counts.shape) <= BINS
    assert np.array_equal(pattern.counts, np.histogram2d(coords[0] * (len(shape) > 1), coords[-1], edges)[0])
    plotting.draw("a.ust", pattern, store.manifest)


def test_binning_holds_one_shard_at_a_time(tmp_path):
    store, coords = stored(tmp_path, (6_000_000_000, 1000), "rows", 16, entries=400_000)
    tracemalloc.start()
    try:
        count_pattern(store)
        assert tracemalloc.get_traced_memory()[1] < coords.nbytes
    finally:
        tracemalloc.stop()


def test_a_grids_boundaries_loads_and_halos_are_drawn(tmp_path):
    store, _ = stored(tmp_path, (300, 200), "grid", 6)
    manifest = store.manifest
    panels = {axes.get_label(): axes for axes in plotting.draw("a.ust", count_pattern(store), manifest).axes}
    level, upright = (np.array(lines.get_segments())[:, 0] for lines in panels["pattern"].collections)
    assert tuple(level[:, 1]) == manifest.cut.bounds[0][2:-1:2]
    assert tuple(upright[:, 0]) == manifest.cut.bounds[1][1:-1]
    loads, halos = (sum(bars.datavalues for bars in panels[name].containers).tolist() for name in ("load", "halo"))
    assert loads == [shard.nnz for shard in manifest.shards]
    assert halos == [sum(ghosts.length for ghosts in shard.ghosts) for shard in manifest.shards]


def test_the_labels_of_256_shards_do_not_overlap(tmp_path):
    store, _ = stored(tmp_path, (3000, 3000), "rows", 1)
    bounds = even_bounds(3000, 256)
    manifest = Manifest(replace(store.manifest.cut, bounds=(bounds, bounds)), "cpu", store.manifest.shards * 256)
    figure = plotting.draw("a.ust", count_pattern(store), manifest)
    figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in figure.axes[0].child_axes[0].get_yticklabels()]
    assert len(boxes) > 10
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_a_file_is_drawn_and_replaced_only_when_asked(cli, tmp_path):
    (tmp_path / "$a_$.mtx").write_text("%%MatrixMarket matrix coordinate real general\n2 2 1\n1 1 5\n")
    (picture := tmp_path / "a.png").write_text("mine")
    assert "--overwrite" in cli("info", "absent.mtx", "--plot", "a.png", status=2).stderr
    assert picture.read_text() == "mine"
    plot(tmp_path / "$a_$.mtx", "--plot", picture, "--overwrite")
    pixels = imread(picture)[..., :3]
    height, width, _ = pixels.shape
    assert pixels[height // 4, width // 4].min() < 0.8 < pixels[height // 4, 3 * width // 4].min()


def test_an_empty_tensor_is_drawn(tmp_path):
    ud.partition(ud.Tensor.from_dense(np.zeros((0, 5))), tmp_path / "a.ust", shards=3)
    plot(tmp_path / "a.ust", "--plot", tmp_path / "a.png")
    assert imread(tmp_path / "a.png").size


def test_a_damaged_shard_leaves_no_picture(tmp_path):
    store, _ = stored(tmp_path, (50, 50), "rows", 2)
    (store.path / "shard-0001.h5").write_bytes(b"damaged")
    with pytest.raises(ud.Error, match="shard-0001"):
        plot(store.path, "--plot", tmp_path / "a.png")
    assert [path.name for path in tmp_path.iterdir()] == ["a.ust"]


def test_refusals_come_before_the_matrix_is_opened(tmp_path, monkeypatch):
    with pytest.raises(ud.Error, match=r"End the name with \.png"):
        plot("absent.mtx", "--plot", tmp_path / "a.jpg")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ud.Error, match=r"ust-dist\[plot\]"):
        plot("absent.mtx", "--plot", tmp_path / "a.png")
