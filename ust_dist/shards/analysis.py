"""What a quick look at a matrix shows. Row lengths are exact; the rest comes from some windows of rows."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np

from ust_dist.tensor import dictionary
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.grouping import group_sizes, offsets
from ust_dist.tensor.symmetry import is_correctable, same_bits
from ust_dist.tensor.types import Array, Spans

WINDOW = 960
"""In rows: a multiple of every block size and slice height."""
_WINDOWS = 20
_WINDOW_ENTRIES = 1 << 15
_MIRRORS_SOUGHT = 256
_GOLDEN = 0.6180339887498949
"""Its multiples spread evenly, and keep step with no stencil."""
_MOST_VALUES = 4095


class Analysis:
    """The statistics of a matrix from which its format is chosen.

    The matrix is sorted CSR with at least one entry. Each entry of the sample stands for `weight` of them.
    """

    def __init__(self, shape: tuple[int, ...], starts: Array, columns: Spans, values: Spans) -> None:
        self.rows, self.columns = shape
        self.nnz = len(columns)
        self.lengths = np.diff(starts)
        self.value_bytes = values[:0].itemsize
        self._starts = starts
        self._columns = columns
        self._values = values
        spans, self.weight = _sampled_spans(starts)
        self.row, self.column = coordinates_in(spans, starts, columns)
        self.distance = self.column - self.row

    @classmethod
    def of(cls, entries: Entries) -> Self:
        """Analyses a matrix that is given as canonical entries."""
        row, column = entries.coords
        return cls(entries.shape, offsets(np.bincount(row, minlength=entries.shape[0])), column, entries.values)

    @cached_property
    def values(self) -> int | None:
        """How many distinct values there are, or None if many."""
        table = dictionary.find_distinct(self._values, _MOST_VALUES)
        return None if table is None else len(table)

    def count(self, which: Array) -> float:
        """The number of entries that these of the sample stand for."""
        return float(self.weight[which].sum())

    def groups(self, *keys: Array) -> tuple[Array, Array]:
        """For each distinct key, its entries in the sample, and the number of such groups that it stands for.

        The first key must be a run of rows, whose entries have one weight, and stay in their places when sorted.
        """
        sizes = group_sizes(keys)
        return sizes, self.weight[offsets(sizes)[:-1]]

    def symmetry(self, diagonals: Array | None = None, *, up_to_rounding: bool = False) -> float:
        """The share of the entries, or of those on some diagonals, whose mirror image is an entry with the same bits.

        With `up_to_rounding`, it may differ by as much as a correction holds.
        """
        if self.rows != self.columns:
            return 0
        sought = (np.arange(1, _MIRRORS_SOUGHT + 1) * _GOLDEN % 1 * self.nnz).astype(np.int64)
        rows = np.searchsorted(self._starts, sought, side="right") - 1
        listed = None if diagonals is None else set(diagonals.tolist())
        agree = is_correctable if up_to_rounding else same_bits
        found = []
        for entry, row in zip(sought.tolist(), rows.tolist(), strict=True):
            column = int(self._columns[entry : entry + 1][0])
            if listed is None or column - row in listed:
                start, stop = self._starts[column : column + 2].tolist()
                twins = start + np.flatnonzero(self._columns[start:stop] == row)
                value = self._values[entry : entry + 1]
                found.append(any(agree(value, self._values[twin : twin + 1]) for twin in twins.tolist()))
        return sum(found) / max(1, len(found))


def coordinates_in(spans: Sequence[range], starts: Array, columns: Spans) -> tuple[Array, Array]:
    """The rows and the columns of some runs of a CSR matrix's entries."""
    rows = []
    for span in spans:
        first, last = np.searchsorted(starts, [span.start, span.stop], side="right") - 1
        bounds = np.append(starts[first : last + 1], span.stop).clip(span.start, span.stop)
        rows.append(np.repeat(np.arange(first, last + 1), np.diff(bounds)))
    return np.concatenate(rows), np.concatenate([columns[span.start : span.stop] for span in spans], dtype=np.int64)


def _sampled_spans(starts: Array) -> tuple[list[range], Array]:
    """Returns the entries of some windows of rows, and the weight of each entry.

    Windows are picked evenly over the entries, so a crowded one is picked more often, and counts for that.
    """
    nnz = int(starts[-1])
    if nnz <= _WINDOWS * _WINDOW_ENTRIES // 2:
        return [range(nnz)], np.ones(nnz)
    picked = (np.arange(0.5, _WINDOWS) * (nnz / _WINDOWS)).astype(np.int64)
    windows, picks = np.unique((np.searchsorted(starts, picked, side="right") - 1) // WINDOW, return_counts=True)
    first, stops = starts.take([windows * WINDOW, (windows + 1) * WINDOW], mode="clip")
    sizes = np.minimum(stops - first, _WINDOW_ENTRIES)
    spans = [range(start, start + size) for start, size in zip(first.tolist(), sizes.tolist(), strict=True)]
    return spans, np.repeat(picks * (nnz / _WINDOWS) / sizes, sizes)
