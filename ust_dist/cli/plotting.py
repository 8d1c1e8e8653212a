"""Draws a tensor's pattern, and a store's cut, load and halos. Importing this module needs matplotlib."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

from ust_dist.readers.source import Source
from ust_dist.shards.cuts import imbalance
from ust_dist.shards.manifest import Manifest
from ust_dist.shards.shard import Cut
from ust_dist.tensor.bins import BinCounts
from ust_dist.tensor.wording import counted, dimensions

BINS = 400
# Without the palest blues, so that a single entry stands out from an empty bin.
_DENSITY = ListedColormap(colormaps["Blues"](np.linspace(0.4, 1, 256)))
_BOUNDARY = "#d62728"
_LOWER = "#3b75af"
_UPPER = "#ef8636"
_LABELS = 24
"""About as many as fit along one side."""


def count_pattern(source: Source) -> BinCounts:
    """Counts a source's entries in a grid of bins, holding one shard or chunk at a time."""
    pattern = BinCounts.empty(source.shape, BINS)
    for chunk in source.share(0, 1):
        pattern.add(chunk.coords)
    return pattern


def draw(name: str, pattern: BinCounts, manifest: Manifest | None) -> Figure:
    figure = Figure(figsize=(13 if manifest else 8.5, 7.5), dpi=130, layout="constrained")
    title = f"{name}: {dimensions(pattern.shape)}, {pattern.counts.sum():,} entries"
    if manifest is None:
        _draw_pattern(figure, figure.add_subplot(), pattern)
    else:
        panels = figure.subplot_mosaic([["pattern", "load"], ["pattern", "halo"]], width_ratios=[1.6, 1])
        _draw_pattern(figure, panels["pattern"], pattern)
        _draw_boundaries(panels["pattern"], manifest.cut, pattern.extents)
        _draw_load(panels["load"], manifest)
        _draw_halo(panels["halo"], manifest)
        title += f", {counted(manifest.cut.shards, 'shard')} by {manifest.cut.by}"
    figure.suptitle(title, parse_math=False)
    return figure


def _draw_pattern(figure: Figure, axes: Axes, pattern: BinCounts) -> None:
    counts = pattern.counts
    down, across = pattern.steps
    ndim = len(pattern.shape)
    image = axes.imshow(
        np.ma.masked_array(counts, counts == 0),
        cmap=_DENSITY,
        norm=LogNorm(1, max(2, counts.max())),
        extent=(0, counts.shape[1] * across, counts.shape[0] * down, 0),
        aspect="auto",
        interpolation="nearest",
    )
    axes.set(xlim=(0, pattern.extents[1]), ylim=(pattern.extents[0], 0))
    axes.set_xlabel({1: "index", 2: "column"}.get(ndim, f"dimension {ndim - 1} (those between are summed over)"))
    axes.set_ylabel({1: "", 2: "row"}.get(ndim, "dimension 0 (batch)"))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(EngFormatter(sep=""))
    if ndim == 1:
        axes.set_yticks([])
    label = f"entries in a bin of {dimensions(pattern.steps if ndim > 1 else (across,))}"
    bar = figure.colorbar(image, ax=axes, location="bottom", shrink=0.6, aspect=40, pad=0.02, label=label)
    bar.ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    bar.ax.xaxis.set_minor_formatter(EngFormatter(sep="") if counts.max() < 10 else NullFormatter())


def _draw_boundaries(axes: Axes, cut: Cut, extents: tuple[int, int]) -> None:
    """Draws the cut. In a grid, a shard holds one band of rows and every `across`-th stripe of columns."""
    across = cut.shards if len(cut.shape) == 1 else cut.across
    if across < cut.shards or cut.shards == 1:
        bounds = cut.bounds[0][::across]
        firsts = range(0, cut.shards, across)
        names = [f"{first}" if across == 1 else f"{first}-{first + across - 1}" for first in firsts]
        axes.hlines(bounds[1:-1], 0, extents[1], _BOUNDARY, **_stroke(len(bounds)))
        side = axes.secondary_yaxis("right")
        side.set_ticks(*_labels(bounds, names, 1.5 * _LABELS))
        side.set_ylabel("shard" if across == 1 else "shards")
        side.tick_params(colors=_BOUNDARY, labelsize=8, length=2)
    if across > 1:
        bounds = cut.bounds[1]
        axes.vlines(bounds[1:-1], 0, extents[0], _BOUNDARY, **_stroke(len(bounds)))
        top = axes.secondary_xaxis("top")
        banded = across < cut.shards
        sign = "+" if banded else ""
        top.set_ticks(*_labels(bounds, [f"{sign}{n % across}" for n in range(cut.shards)], _LABELS))
        top.set_xlabel("shard, counted from the first of its band of rows" if banded else "shard")
        top.tick_params(colors=_BOUNDARY, labelsize=8, length=2)


def _stroke(lines: int) -> dict[str, Any]:
    """The style of so many lines. Many are faint, or they would hide the pattern."""
    return {"linewidth": 0.9 if lines < 40 else 0.5, "alpha": float(np.clip(40 / lines, 0.02, 0.8))}


def _labels(bounds: Sequence[int], names: Sequence[str], most: float) -> tuple[list[float], list[str]]:
    """The middles and names of the stretches, but for those that would overlap."""
    places: list[float] = []
    kept = []
    for (start, stop), name in zip(pairwise(bounds), names, strict=True):
        if stop > start and (not places or (start + stop) / 2 - places[-1] >= bounds[-1] / most):
            places.append((start + stop) / 2)
            kept.append(name)
    return places, kept


def _draw_load(axes: Axes, manifest: Manifest) -> None:
    own = [sum(block.nnz for block in shard.blocks if not any(block.ghost)) for shard in manifest.shards]
    totals = [shard.nnz for shard in manifest.shards]
    mean = manifest.nnz / len(own)
    if len(manifest.cut.shape) == 1:  # only the one sum of a vector's shard is a ghost
        own = totals
    axes.axhline(mean, color="black", linewidth=0.8, linestyle="--", label="mean")
    _draw_bars(axes, {"own block": own, "ghost blocks": np.subtract(totals, own).tolist()})
    axes.set(title=f"Load: the largest is {imbalance(totals):.2f} times the mean", ylabel="entries")


def _draw_halo(axes: Axes, manifest: Manifest) -> None:
    rows, columns = ([shard.ghosts[axis].length for shard in manifest.shards] for axis in (0, 1))
    _draw_bars(axes, {"operand rows fetched": columns, "partial results sent": rows})
    total = sum(rows) + sum(columns)
    axes.set(title=f"Halo: {total:,} rows move in a product" if total else "No halo", ylabel="rows")


def _draw_bars(axes: Axes, series: dict[str, list[int]]) -> None:
    count = len(next(iter(series.values())))
    base = np.zeros(count)
    for (label, values), colour in zip(series.items(), (_LOWER, _UPPER), strict=True):
        if any(values) and count <= 64:
            axes.bar(np.arange(count), values, bottom=base, color=colour, label=label)
        elif any(values):  # bars this thin would flicker with the pixels
            axes.stairs(base + values, np.arange(count + 1) - 0.5, baseline=base, fill=True, color=colour, label=label)
        base = base + values
    axes.set(xlim=(-0.6, count - 0.4), ylim=(0, max(1, base.max()) * 1.18), xlabel="shard")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    if base.any():
        axes.legend(loc="upper center", ncols=3, fontsize=8, frameon=False)
