"""A source's entries, each held by one rank, and their way from there to the ranks that build their shards."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from operator import add

import numpy as np

from ust_dist.comm.base import Comm
from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.readers.source import Source
from ust_dist.shards.budget import Budget
from ust_dist.shards.counts import Counts, Histogram
from ust_dist.shards.routing import Places, holders, route_entries
from ust_dist.shards.shard import Cut
from ust_dist.shards.spool import Spool, batches
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.types import Array, DType

_OWN = (0, 0)
_MOST_BINS = 1 << 20


class LocalSource(Source):
    """The entries that one rank has given, of a tensor to which all ranks give some."""

    def __init__(self, entries: Entries, duplicates: str | None = None) -> None:
        self._entries = entries
        self.shape = entries.shape
        self.dtype = entries.values.dtype
        self.duplicates = duplicates

    def share(self, rank: int, ranks: int) -> Generator[Entries, None, None]:
        yield self._entries


class EntryPool(Source):
    """A source's entries, each held by one rank until it is routed to its shard.

    Every method is collective, except those of a Source, which tell of the whole tensor.
    """

    def __init__(self, comm: Comm, source: Source, budget: Budget) -> None:
        """A source that is costly to read is read once, each rank its share, and set aside."""
        self.comm = comm
        self.source = source
        self.budget = budget
        self.shape = source.shape
        self.dtype = source.dtype
        self.duplicates = source.duplicates
        self.seeks_rows = source.seeks_rows and source.rereads_cheaply
        self._spool: Spool | None = None
        self._counts: dict[int, Counts] = {}
        if self.seeks_rows:
            return
        spool = budget.spool(self.shape, self.dtype)
        findings = []

        def share() -> Iterator[Entries]:
            findings.append((yield from source.share(comm.rank, comm.size)))

        with raise_on_all_ranks(comm):
            for chunk in share():
                spool.add(_OWN, chunk)
        found = comm.allgather(findings[0])
        with raise_on_all_ranks(comm):
            source.confirm(found)
        self._spool = spool

    def own(self, drain: bool = False) -> Iterator[Entries]:
        """This rank's entries. Not collective."""
        return self._spool.chunks(_OWN, drain) if self._spool else self.source.share(self.comm.rank, self.comm.size)

    def total(self) -> int:
        """The number of entries. Duplicates count apart."""
        if self._spool:
            return self.comm.allreduce(self._spool.count(_OWN), add)
        parts = self.source.row_counts_in_parts(self.comm.rank, self.comm.size)
        return self.comm.allreduce(sum(int(counts.sum()) for _, counts in parts), add)

    def route(self, cut: Cut, first_shard: tuple[int, ...], places: Places | None) -> Iterator[Entries]:
        """Sends all entries to their shards, and returns the canonical entries of each shard of this rank.

        Iterating over those does not communicate. Call it last.
        """
        numbers = range(*first_shard[self.comm.rank : self.comm.rank + 2])
        spool = self._spool
        sorter = self.source.sorter
        if spool and cut.shards == self.comm.size == 1:
            return (spool.canonical([_OWN], self.duplicates, sorter) for _ in numbers)
        if spool or places is not None or (cut.across > 1 and len(cut.shape) > 1):
            return route_entries(
                self.comm, self.own(drain=True), cut, first_shard, places, self.budget, self.duplicates, sorter
            )
        axis = cut.dimensions.index(0)
        return (self.source.read(cut.owned(number)[axis]) for number in numbers)

    def patterns(self, cut: Cut, first_shard: tuple[int, ...]) -> Iterator[Entries]:
        """As `route` for a cut by rows, but the entries stay here too, and those returned may lack their values."""
        if not self._spool:
            return self.route(cut, first_shard, None)
        chunks = (Entries(chunk.coords, np.ones(len(chunk), bool), self.shape) for chunk in self.own())
        return route_entries(
            self.comm, chunks, replace(cut, dtype=np.dtype(bool)), first_shard, None, self.budget, None
        )

    def count(self, dimension: int, places: Array | None = None) -> None:
        """Make `counts` known for a dimension, in new numbers if `places` gives them."""
        comm = self.comm
        limit = min(_MOST_BINS, self.budget.size // 512) if self.budget.given else _MOST_BINS
        own = Histogram(limit)
        with raise_on_all_ranks(comm):
            if self.seeks_rows and places is None and dimension == 0:
                for where, counts in self.source.row_counts_in_parts(comm.rank, comm.size):
                    own.add(where, counts)
            else:
                axes = (chunk.coords[dimension] for chunk in batches(self.own(), self.budget.batch(1)))
                held = self._spool.count(_OWN) if self._spool else 0
                own.count(axes if places is None else map(places.take, axes), self.shape[dimension], held)
        self._counts[dimension] = own.over_ranks(comm, self.shape[dimension])

    def counts(self, dimension: int) -> Counts:
        return self._counts[dimension]

    def loads(self, cut: Cut, places: Array | None) -> Array:
        """The number of entries in each shard. Duplicates count apart."""
        if cut.by != "grid":
            axis = 1 if cut.by == "columns" else 0
            dimension = axis if len(cut.shape) == 2 else 0
            return np.diff(self.counts(dimension).below(np.array(cut.bounds[axis])))
        own = np.zeros(cut.shards, np.int64)
        with raise_on_all_ranks(self.comm):
            for chunk in batches(self.own(), self.budget.batch(1)):
                own += np.bincount(holders(chunk, cut, None if places is None else places.take), minlength=cut.shards)
        total: Array = self.comm.allreduce(own, add)
        return total

    def in_rows(self, windows: list[range]) -> Entries:
        """The canonical entries of a few rows, on every rank. The windows must rise."""
        edges = np.ravel([(rows.start, rows.stop) for rows in windows])
        with raise_on_all_ranks(self.comm):
            if self.seeks_rows:
                found = [self.source.read(rows) for rows in windows[self.comm.rank :: self.comm.size]]
            else:
                found = [c.take(np.searchsorted(edges, c.coords[0], side="right") % 2 == 1) for c in self.own()]
        own = Entries.concatenate(found, self.shape, self.dtype)
        parts = self.comm.allreduce([own] if len(own) else [], add)
        return Entries.concatenate(parts, self.shape, self.dtype).canonical(self.duplicates)

    def pattern(self, index: DType) -> tuple[Array, Array]:
        """On rank 0, the rows and columns of all the entries, as numbers of the type `index`."""
        with raise_on_all_ranks(self.comm):
            parts = [np.array(chunk.coords, index) for chunk in self.own()]
        gathered = self.comm.gather(parts)
        row, column = np.concatenate([np.empty((2, 0), index), *(part for own in gathered for part in own)], axis=1)
        return row, column
