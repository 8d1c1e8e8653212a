"""From a source to each rank's shards."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from ust_dist import progress
from ust_dist.comm.base import Comm, SelfComm
from ust_dist.errors import InputError
from ust_dist.readers.source import Source
from ust_dist.shards.budget import Budget
from ust_dist.shards.building import Recipe, ShardBuilder, build_moved_shard, build_shard
from ust_dist.shards.cuts import assign_shards, weighed_dimensions
from ust_dist.shards.placement import MovedRows, choose_cut, find_again
from ust_dist.shards.pool import EntryPool
from ust_dist.shards.routing import route_entries
from ust_dist.shards.shard import Cut, Shard
from ust_dist.shards.sources import DIFFERENT_MATRICES
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.types import Array


@dataclass(frozen=True)
class Partition:
    """The cut and the packing options of a tensor. With the same source, they give the same shards again."""

    cut: Cut
    recipe: Recipe
    across: str | None = None
    """The reordering that moved rows between shards, if one did."""

    def rebuild_shards(self, source: Source, numbers: range) -> Iterator[Shard]:
        """Builds some of the shards again, in this process alone."""
        comm = SelfComm()
        budget = Budget.of(comm, None)
        moved = find_again(EntryPool(comm, source, budget), self.across, self.cut) if self.across else None
        span = (numbers.start, numbers.stop)
        places = moved.places if moved else None
        found = route_entries(comm, source.share(0, 1), self.cut, span, places, budget, source.duplicates)
        return map(ShardTask.build, _tasks(self, span, 0, found, moved, budget, build_shard))


@dataclass(frozen=True)
class ShardTask:
    """A shard that is ready to be built, once."""

    partition: Partition
    number: int
    entries: list[Entries]
    """The shard's entries, in a list that `build` empties, so that their memory is freed during packing."""
    rows: Array | None
    """The rows that it owns, if rows have moved."""
    budget: Budget
    builder: ShardBuilder

    @property
    def cut(self) -> Cut:
        return self.partition.cut

    def checksum(self) -> str:
        """A hash of the entries, the rows and the options from which the shard is built."""
        (entries,) = self.entries
        facts = (self.cut.checksum, self.partition.recipe, self.partition.across, entries.summed_by_default)
        total = xxhash.xxh3_128(repr(facts).encode())
        for array in (*entries.coords, entries.values, *([] if self.rows is None else [self.rows])):
            total.update(np.ascontiguousarray(array).view(np.uint8).data)
        return total.hexdigest()

    def build(self) -> Shard:
        recipe, across = self.partition.recipe, self.partition.across
        with self.budget.allocations():
            self.budget.tidy()
            if across and self.rows is not None:
                return build_moved_shard(
                    self.builder, self.number, self.entries.pop(), self.cut, recipe, self.rows, across
                )
            return self.builder(self.number, self.entries.pop(), self.cut, recipe)


def partition_source(
    comm: Comm,
    source: Source,
    shards: int | None,
    by: str | None,
    recipe: Recipe,
    budget: Budget,
    build: ShardBuilder = build_shard,
) -> tuple[Partition, tuple[int, ...], Iterator[ShardTask]]:
    """Cuts a source, and returns the partition, each rank's first shard, and this rank's shards.

    Collective. Iterating over the shards does not communicate.
    """
    recipe.check(source.shape)
    weighed_dimensions(len(source.shape), by or "rows")  # it refuses an impossible cut before the source is read
    pool = EntryPool(comm, source, budget)
    cut, moved = choose_cut(pool, shards, by, recipe)
    if not comm.same(cut.checksum):
        raise InputError(DIFFERENT_MATRICES)
    partition = Partition(cut, recipe, moved.method if moved else None)
    first_shard = assign_shards([1] * cut.shards, comm.size)
    budget.tidy()
    found = pool.route(cut, first_shard, moved.places if moved else None)
    return partition, first_shard, _tasks(partition, first_shard, comm.rank, found, moved, budget, build)


def _tasks(
    partition: Partition,
    first_shard: tuple[int, ...],
    rank: int,
    found: Iterator[Entries],
    moved: MovedRows | None,
    budget: Budget,
    build: ShardBuilder,
) -> Iterator[ShardTask]:
    """Returns a task for each of this rank's shards. Collective, but iterating over them does not communicate."""
    numbers = range(*first_shard[rank : rank + 2])
    orders = moved.orders(first_shard, rank) if moved else None

    def tasks() -> Iterator[ShardTask]:
        for done, number in enumerate(numbers):
            progress.report("Packing shards", done, len(numbers))
            with budget.allocations():
                budget.tidy()
                entries = [next(found)]
            yield ShardTask(partition, number, entries, next(orders) if orders else None, budget, build)
            entries.clear()
        progress.report("Packing shards", len(numbers), len(numbers))

    return tasks()
