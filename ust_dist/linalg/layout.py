"""How a dimension is divided among shards, and the shards among workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ust_dist.cached import cached_property
from ust_dist.shards.cuts import even_bounds
from ust_dist.tensor.grouping import offsets, runs
from ust_dist.tensor.types import Array


@dataclass(frozen=True)
class Layout:
    """The division of rows among shards, and of the shards among ranks, as one rank sees it.

    Shard s owns the rows bounds[s]:bounds[s + 1]. Rank r holds the shards first_shard[r]:first_shard[r + 1].
    """

    bounds: tuple[int, ...]
    first_shard: tuple[int, ...]
    rank: int

    @property
    def extent(self) -> int:
        return self.bounds[-1]

    @property
    def shards(self) -> range:
        """The numbers of this rank's shards."""
        return range(*self.first_shard[self.rank : self.rank + 2])

    def owned(self, shard: int) -> range:
        return range(*self.bounds[shard : shard + 2])

    def times(self, factor: int) -> "Layout":
        """The layout in which each row of this one stands for so many."""
        return Layout(tuple(bound * factor for bound in self.bounds), self.first_shard, self.rank)

    def even(self, extent: int) -> "Layout":
        """The layout in which the same shards divide so many rows evenly."""
        return Layout(even_bounds(extent, len(self.bounds) - 1), self.first_shard, self.rank)

    def by_owner(self, rows: Array) -> tuple[Array, dict[int, slice]]:
        """The permutation that sorts some rows by the ranks that own them, and each such rank's part of it."""
        owner = np.searchsorted(self.rank_bounds, rows, side="right") - 1
        order = np.argsort(owner, kind="stable")
        owners, counts = runs(owner[order])
        spans = zip(owners.tolist(), pairwise(offsets(counts).tolist()), strict=True)
        return order, {rank: slice(start, stop) for rank, (start, stop) in spans}

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.bounds, self.first_shard, self.rank))

    @cached_property
    def rank_bounds(self) -> tuple[int, ...]:
        return tuple(self.bounds[shard] for shard in self.first_shard)

    @cached_property
    def local(self) -> range:
        return range(*self.rank_bounds[self.rank : self.rank + 2])

    @cached_property
    def local_bounds(self) -> tuple[int, ...]:
        """The bounds of this rank's shards within its part."""
        first, last = self.first_shard[self.rank : self.rank + 2]
        return tuple(bound - self.local.start for bound in self.bounds[first : last + 1])


def layouts_of(bounds: Sequence[tuple[int, ...]], first_shard: tuple[int, ...], rank: int) -> tuple[Layout, Layout]:
    """The layouts of a cut's rows and columns. Equal ones are one object, which warm calls compare by identity."""
    rows, columns = (Layout(each, first_shard, rank) for each in bounds)
    return rows, rows if columns == rows else columns


@dataclass(frozen=True, eq=False)
class BatchLayout(Layout):
    """The layout of a tensor's batches, which are numbered through its leading `dimensions`."""

    dimensions: int
