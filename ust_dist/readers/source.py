"""What the partitioner asks of a matrix, wherever it comes from."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from ust_dist.tensor.entries import Entries, Sorter
from ust_dist.tensor.grouping import runs
from ust_dist.tensor.types import Array, DType
from ust_dist.threads import spans

_COUNTED_ROWS = 1 << 20
_MOST_PARTS = 1024

RankRunner = Callable[[Callable[[int, int], Any]], list[Any]]
"""Runs work(rank, ranks) on every rank and gives each all the results. If it fails on one, it fails on all."""


def run_serially(work: Callable[[int, int], Any]) -> list[Any]:
    return [work(0, 1)]


def filled_rows(starts: Array, rows: range) -> tuple[Array, Array]:
    """Those of some rows that hold entries, and how many each holds, from the starts of all rows."""
    lengths = np.diff(starts[rows.start : rows.stop + 1])
    filled = np.flatnonzero(lengths)
    return filled + rows.start, lengths[filled].astype(np.int64)


@dataclass(frozen=True)
class IdColumn:
    """One column of the labels of a dimension, as an Arrow array in the order of its coordinates."""

    name: str
    labels: Any
    dimension: int


class Source:
    """A tensor that can be read in chunks, any number of times."""

    shape: tuple[int, ...]
    dtype: DType
    seeks_rows = False
    """Whether a few rows cost only their own entries, so that it pays to ask shard by shard."""
    rereads_cheaply = True
    """Whether, if it seeks rows, going through it a second time costs less than setting its entries aside."""
    remark = ""
    """What was assumed in reading it, for the user to see."""
    duplicates: str | None = None
    """The rule that combines its duplicates. A reader yields them all, and leaves this to `open_source`."""
    sorter: Sorter | None = None
    """What makes a shard's entries canonical, if duplicates are not to be combined in the order given."""
    keeps_rows = False
    """Whether its rows move between shards only if a reordering is asked for."""
    has_ids = False
    """Whether its coordinates stand for labels."""

    def read_ids(self) -> list[IdColumn]:
        """Returns the labels of each dimension, if it has any."""
        return []

    def chunks(self, rows: range) -> Iterator[Entries]:
        """The entries in `rows`, in global coordinates, always in the same order."""
        raise NotImplementedError

    def share(self, rank: int, ranks: int) -> Generator[Entries, None, Any]:
        """One rank's part of the entries. The parts, in rank order, are the entries of `chunks` in their order.

        Returns what `confirm` needs to know of it. A source that cannot be split leaves all to rank 0.
        """
        if self.seeks_rows and self.shape:
            yield from self.chunks(range(self.shape[0] * rank // ranks, self.shape[0] * (rank + 1) // ranks))
        elif rank == 0:
            yield from self.chunks(range(self.shape[0] if self.shape else 1))

    def confirm(self, findings: Sequence[Any]) -> None:
        """Makes the checks that span the shares, from what each returned."""

    def row_counts(self, rows: range) -> tuple[Array, Array]:
        """Those of some rows that hold entries, rising, and how many each holds. The source must seek rows."""
        return runs(self.read(rows).coords[0])

    def row_counts_in_parts(self, rank: int = 0, ranks: int = 1) -> Iterator[tuple[Array, Array]]:
        """Yields `row_counts` for one rank's share of the rows, a bounded part at a time."""
        own = range(self.shape[0] * rank // ranks, self.shape[0] * (rank + 1) // ranks)
        return map(self.row_counts, spans(own, max(_COUNTED_ROWS, len(own) // _MOST_PARTS)))

    def count_entries(self) -> int:
        """Returns the number of entries, in which each duplicate counts."""
        if self.seeks_rows:
            return sum(int(counts.sum()) for _, counts in self.row_counts_in_parts())
        return sum(map(len, self.chunks(range(self.shape[0]))))

    def read(self, rows: range | None = None) -> Entries:
        """The canonical entries of some rows, or of all."""
        chunks = self.chunks(range(self.shape[0] if self.shape else 1) if rows is None else rows)
        return Entries.concatenate(chunks, self.shape, self.dtype).canonical(self.duplicates)


class SplittableSource(Source):
    """A source that defines `share` and `confirm`. Its chunks are the share of a lone rank."""

    def chunks(self, rows: range) -> Iterator[Entries]:
        with closing(self.share(0, 1)) as share:
            while True:
                try:
                    chunk = next(share)
                except StopIteration as end:
                    findings = end.value
                    break
                yield chunk.in_rows(rows)
        self.confirm([findings])


class MemorySource(Source):
    """A tensor whose entries are all in this process's memory."""

    seeks_rows = True

    def __init__(self, entries: Entries, duplicates: str | None = None) -> None:
        self.entries = entries.canonical(duplicates)
        self.shape = entries.shape
        self.dtype = entries.values.dtype
        self.summed_by_default = self.entries.summed_by_default

    def chunks(self, rows: range) -> Iterator[Entries]:
        span = np.searchsorted(self.entries.coords[0], [rows.start, rows.stop]) if self.shape else [None]
        yield self.entries.take(slice(*span))

    def checksum(self) -> int:
        total = xxhash.xxh3_64()
        entries = self.read()
        for array in (*entries.coords, entries.values):
            total.update(np.ascontiguousarray(array).view(np.uint8).data)
        return total.intdigest()

    def count(self, rows: range) -> int:
        """The entries in some rows."""
        return len(self.read(rows))

    def csr_rows(self, rows: range) -> tuple[Array, Array, Array]:
        """Some rows of a matrix as CSR: their starts from 0, their columns and their values."""
        return self.read(rows).csr_rows(rows)


class CsrSource(MemorySource):
    """A matrix in this process's memory that is valid, sorted CSR. Its rows are given without a copy."""

    def __init__(
        self, shape: tuple[int, ...], pos: Array, crd: Array, values: Array, summed_by_default: bool = False
    ) -> None:
        self._pos = pos
        self._crd = crd
        self._values = values
        self.shape = shape
        self.dtype = values.dtype
        self.summed_by_default = summed_by_default

    def count(self, rows: range) -> int:
        return int(self._pos[rows.stop] - self._pos[rows.start])

    def chunks(self, rows: range) -> Iterator[Entries]:
        entries = Entries.from_csr_rows(rows, *self.csr_rows(rows), self.shape)
        yield replace(entries, summed_by_default=self.summed_by_default)

    def row_counts(self, rows: range) -> tuple[Array, Array]:
        return filled_rows(self._pos, rows)

    def csr_rows(self, rows: range) -> tuple[Array, Array, Array]:
        pos = self._pos[rows.start : rows.stop + 1].astype(np.int64)
        span = slice(pos[0], pos[-1])
        return pos - pos[0], self._crd[span], self._values[span]
