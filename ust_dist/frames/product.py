"""A product as a graph: a task for each shard, then a sum for each owner that others have partial results for."""

from collections.abc import Sequence

from dask.delayed import Delayed

from ust_dist.frames.exports import ExportedShards
from ust_dist.frames.graphs import stage
from ust_dist.linalg.formula import Formula
from ust_dist.linalg.single_shard import PartialResult, SingleShard
from ust_dist.tensor.types import Array


def product(
    exported: ExportedShards,
    formula: Formula,
    alpha: complex,
    axes: tuple[int, int],
    trailing: tuple[int, ...],
    x: Sequence[Delayed],
) -> list[Delayed]:
    """Each shard's part of the result, from each shard's part of the operand. `axes` divide the two, in that order."""
    shards = exported.shards()
    out, into = axes
    calls = [
        (shard, formula, alpha, trailing, own, [x[other] for other in neighbours[into]])
        for shard, own, neighbours in zip(shards, x, exported.neighbours, strict=True)
    ]
    sums = stage(SingleShard.multiply, calls)
    pairs = [(giver, owner) for giver, neighbours in enumerate(exported.neighbours) for owner in neighbours[out]]
    partials: list[list[Delayed]] = [[] for _ in shards]
    sent = stage(_partial, [(sums[giver], owner) for giver, owner in pairs])
    for (_, owner), partial in zip(pairs, sent, strict=True):
        partials[owner].append(partial)
    return stage(_reduce, [(*each, formula, alpha) for each in zip(shards, sums, partials, strict=True)])


def _partial(sums: tuple[Array, dict[int, PartialResult]], owner: int) -> PartialResult:
    return sums[1][owner]


def _reduce(
    shard: SingleShard, sums: tuple[Array, object], partials: list[PartialResult], formula: Formula, alpha: complex
) -> Array:
    return shard.finish(formula, alpha, sums[0], partials)
