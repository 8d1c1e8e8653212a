"""Where to cut, and which worker takes which shards."""

import math
from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Protocol

import numpy as np

from ust_dist.comm.base import SelfComm
from ust_dist.errors import InputError
from ust_dist.shards.counts import Counts
from ust_dist.shards.shard import CUTS, Cut
from ust_dist.tensor.format import Structure
from ust_dist.tensor.types import DType

MAX_SHARDS = 1 << 20
_LIKELY_BLOCKS = (120, 12, 6)


class CountedTensor(Protocol):
    """What a cut needs to know of a tensor."""

    shape: tuple[int, ...]
    dtype: DType

    def counts(self, dimension: int) -> Counts: ...


def check_request(shards: int | None, by: str | None) -> None:
    if shards is not None and not (isinstance(shards, int | np.integer) and 1 <= shards <= MAX_SHARDS):
        raise InputError(f"The number of shards must be a whole number from 1 to {MAX_SHARDS:,}, not {shards!r}.")
    if by not in (None, *CUTS):
        raise InputError(f"A tensor can be cut by {', '.join(CUTS)}, but not by {by!r}.")


def weighed_dimensions(ndim: int, by: str) -> tuple[int, ...]:
    """Returns the dimensions along which a cut balances the entries."""
    if ndim == 0 or (ndim > 2 and by in ("columns", "grid")):
        cure = " Cut it by batches." if ndim else ""
        raise InputError(f"A tensor of {ndim} dimensions cannot be cut by {by}.{cure}")
    return {"columns": (1,), "grid": (0, 1)}.get(by, (0,)) if ndim == 2 else (0,)


def make_cut(source: CountedTensor, shards: int, by: str, structure: Structure | None) -> Cut:
    """Cuts a source into shards with equal numbers of entries.

    They are as equal as whole rows, columns or batches and the format's blocks allow.
    """
    shape = source.shape
    ndim = len(source.shape)
    shards = int(shards)
    weighed = weighed_dimensions(ndim, by)

    def along(dimensions: tuple[int, ...], weighed: tuple[int, ...]) -> tuple[int, ...]:
        extent = shape[dimensions[0]]
        step = None if ndim == 2 else 1  # a matrix whose format is still open may turn out to have blocks
        if structure:
            step = math.lcm(*map(structure.block, dimensions))
        if shards == 1 or not weighed:
            return even_bounds(extent, shards, step or 1)
        return balanced_bounds(reduce(add, map(source.counts, weighed)), shards, step)

    if ndim != 2:
        bounds = along((0,), (0,))
        single = (0, *[1] * shards)  # the other axis has the extent 1, which shard 0 owns
        if ndim == 1:
            return Cut("columns", shape, source.dtype, (single, bounds))
        return Cut("batches", shape, source.dtype, (bounds, single))
    by = "rows" if by == "batches" else by
    if shape[0] == shape[1]:  # cut alike, so that a result can be the next operand
        bounds = along((0, 1), weighed)
        return Cut(by, shape, source.dtype, (bounds, bounds))
    rows, columns = (along((d,), (d,) if d in weighed else ()) for d in (0, 1))
    return Cut(by, shape, source.dtype, (rows, columns))


def even_bounds(extent: int, parts: int, step: int = 1) -> tuple[int, ...]:
    units = -(-extent // step)
    return tuple(min(extent, units * part // parts * step) for part in range(parts + 1))


def balanced_bounds(counts: Counts, parts: int, step: int | None) -> tuple[int, ...]:
    """Returns the bounds of parts with about equal counts, on multiples of `step`.

    With no step, they lie on multiples of the usual block sizes if that costs under 1%.
    """
    extent = counts.extent
    if not counts.total:
        return even_bounds(extent, parts, step or 1)
    exact = counts.nearest_bounds(counts.total * (np.arange(1, parts) / parts))
    below_exact = counts.below(exact)
    for size in (step,) if step else (*_LIKELY_BLOCKS, 1):
        bounds = np.minimum((exact + size // 2) // size * size, extent)
        if np.abs(counts.below(bounds) - below_exact).max(initial=0) <= 0.005 * counts.total / parts:
            break
    return (0, *bounds.tolist(), extent)


def imbalance(loads: Sequence[int]) -> float:
    """Returns the largest load divided by the mean."""
    return max(loads) * len(loads) / sum(loads) if any(loads) else 1.0


def assign_shards(weights: Sequence[int], workers: int) -> tuple[int, ...]:
    """Assigns shards to workers with about equal loads: worker w takes those from result[w] to result[w + 1]."""
    if len(weights) <= workers:
        return tuple(min(worker, len(weights)) for worker in range(workers + 1))
    loads = Counts(SelfComm(), np.arange(len(weights)), np.array(weights, np.int64) + 1, len(weights))
    return balanced_bounds(loads, workers, 1)
