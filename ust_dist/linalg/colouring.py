"""Colours the tasks of a CPU product that scatters, so that those of one colour write disjoint ranges of y."""

import heapq
import math
from collections.abc import Callable

import numpy as np

from ust_dist.emit.product import Product
from ust_dist.tensor.expressions import Expression, recover
from ust_dist.tensor.levels import Level
from ust_dist.tensor.storage import Storage
from ust_dist.tensor.types import Array

_BUSY_SHARE = 0.7
"""Of the tasks that could run side by side, this share at most is asked for. More would take many more colours."""

Colouring = list[list[tuple[int, int]]]
"""For each colour, where each of its tasks starts and stops."""


def colour_tasks(product: Product, storage: Storage, count: int, runs: Callable[[int], Array]) -> Colouring:
    """Colours at most `count` tasks. `runs` takes a number of tasks, and gives their bounds.

    Each colour sweeps y again. So where tasks overlap only their neighbours, as in a band, they are made as long as the
    band is wide, and two to four colours are enough.
    """
    fine = _greedy(product, storage, runs(count), 0)
    overlap = max(1, len(fine) - 1) / count
    side_by_side = 1 << max(0, int(_BUSY_SHARE / overlap).bit_length() - 1)
    if side_by_side < 2 or len(fine) <= 2:
        return fine
    colours = math.ceil(1 / (1 - side_by_side * overlap))
    return _greedy(product, storage, runs(side_by_side * colours), colours)


def _greedy(product: Product, storage: Storage, bounds: Array, least: int) -> Colouring:
    """Gives each task the colour that has been free for longest. It starts with `least` colours."""
    has_slots = np.diff(storage.first_slots(product.scattering.lead)[bounds]) > 0
    starts = bounds[:-1][has_slots]
    stops = bounds[1:][has_slots]
    if not len(starts):
        return []
    low, high = _coordinate_ranges(storage, product.scattering.lead, starts, stops)
    lowest = np.min([_flat(low, half.output, storage.shape) for half in product.halves], axis=0)
    highest = np.max([_flat(high, half.output, storage.shape) for half in product.halves], axis=0)
    colours: Colouring = [[] for _ in range(least)]
    ends = [(-1, colour) for colour in range(least)]
    for first, last, start, stop in sorted(np.column_stack([lowest, highest, starts, stops]).tolist()):
        if ends and ends[0][0] < first:
            colour = heapq.heappop(ends)[1]
        else:
            colour = len(colours)
            colours.append([])
        colours[colour].append((start, stop))
        heapq.heappush(ends, (last, colour))
    return [tasks for tasks in colours if tasks]


def _level_ranges(storage: Storage, lead: int, starts: Array, stops: Array) -> dict[Expression, tuple[Array, Array]]:
    """For each level, bounds on the coordinates under some runs of the positions of level `lead - 1`."""
    ranges = {}
    for depth, level in enumerate(storage.structure.levels):
        arrays = storage.level_arrays(depth)
        if depth >= lead:
            starts = level.first(arrays, starts).astype(np.int64)
            stops = level.first(arrays, stops).astype(np.int64)
        if type(level).coordinate is Level.coordinate and not level.sequential:  # crd holds the coordinates
            crd = arrays.crd[: stops[-1]]
            low, high = (extreme.reduceat(crd, starts).astype(np.int64) for extreme in (np.minimum, np.maximum))
        elif depth == 0 and lead and level.full:
            below = storage.positions(lead) // arrays.size
            low, high = starts // below, (stops - 1) // below
        else:
            whole = level.expression.bounds(storage.shape)
            low, high = (np.full(len(starts), end) for end in (whole.start, whole.stop - 1))
        ranges[level.expression] = low, high
    return ranges


def _coordinate_ranges(storage: Storage, lead: int, starts: Array, stops: Array) -> tuple[list[Array], list[Array]]:
    """For each dimension, bounds on the coordinates under some runs of positions, padding included."""
    ranges = _level_ranges(storage, lead, starts, stops)
    found = recover({expression: _Range(*ends) for expression, ends in ranges.items()})
    low, high = ([getattr(found[d], end) for d in range(len(storage.shape))] for end in ("low", "high"))
    if sorting := storage.structure.sorting:
        low[sorting.dimension] = low[sorting.dimension] // sorting.window * sorting.window
        high[sorting.dimension] = (high[sorting.dimension] // sorting.window + 1) * sorting.window - 1
    return low, high


class _Range:
    """Bounds on a number, with the interval arithmetic that takes levels' coordinates to dimensions'."""

    def __init__(self, low: Array, high: Array) -> None:
        self.low = low
        self.high = high

    def __add__(self, other: "_Range") -> "_Range":
        return _Range(self.low + other.low, self.high + other.high)

    def __sub__(self, other: "_Range") -> "_Range":
        return _Range(self.low - other.high, self.high - other.low)

    def __mul__(self, size: int) -> "_Range":
        return _Range(self.low * size, self.high * size)


def _flat(coords: list[Array], dimensions: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    rows = np.zeros(len(coords[0]), np.int64)
    for dimension in dimensions:
        rows = rows * shape[dimension] + coords[dimension].clip(0, shape[dimension] - 1)
    return rows
