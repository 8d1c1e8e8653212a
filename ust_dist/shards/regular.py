"""Which entries belong to a matrix's regular part. Each selection gives a mask of canonical entries."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ust_dist.tensor.entries import Entries
from ust_dist.tensor.grouping import group
from ust_dist.tensor.symmetry import is_correctable
from ust_dist.tensor.types import Array, bits, index_type
from ust_dist.threads import for_spans, in_order

_SPAN = 1 << 17


def where(entries: Entries, test: Callable[[Array, Array], Array], step: int = 1) -> Array:
    """Returns test(rows, columns), computed on pieces that fit the cache and start at a multiple of `step` rows."""
    pieces = [entries.take(span) for _, span in entries.row_windows(step)]
    return np.concatenate(list(in_order(lambda piece: test(*piece.coords), pieces)))


@dataclass(frozen=True)
class Near:
    """The entries within `reach` of the diagonal, in the rows that have at most `longest` entries."""

    reach: int
    longest: int

    def mask(self, entries: Entries) -> Array:
        short = np.bincount(entries.coords[0]) <= self.longest
        return where(entries, lambda row, column: (abs(column - row) <= self.reach) & short[row])


@dataclass(frozen=True)
class InBlocks:
    """The entries that lie in a square block of at least `least` entries."""

    size: int
    least: int

    def mask(self, entries: Entries) -> Array:
        def crowded(row: Array, column: Array) -> Array:
            block, _ = group([row // self.size, column // self.size])
            return np.greater_equal(np.bincount(block), self.least)[block]

        return where(entries, crowded, self.size)


@dataclass(frozen=True)
class OnDiagonals:
    """The entries on some rising diagonals.

    With `in_pairs` those are upper ones, and it is the entries on them that equal their mirror images, with those.
    """

    diagonals: Array
    in_pairs: bool = False

    def mask(self, entries: Entries) -> Array:
        if self.in_pairs:
            return _in_symmetric_pairs(entries, self.diagonals)
        number = _numbering(self.diagonals)
        return where(entries, lambda row, column: number(column - row) >= 0)


@dataclass(frozen=True)
class InPairs:
    """The entries whose mirror images are entries with the same values, up to a correction.

    They lie within `reach` of the diagonal, but outside its square blocks of `size`.
    """

    size: int
    reach: int

    def mask(self, entries: Entries) -> Array:
        row, column = entries.coords
        size = entries.shape[0]
        upper = np.flatnonzero((row // self.size < column // self.size) & (column - row <= self.reach))
        places = row.astype(np.int64) * size + column
        mirrored = column[upper].astype(np.int64) * size + row[upper]
        twins = np.searchsorted(places, mirrored).clip(max=len(places) - 1)
        is_paired = (places[twins] == mirrored) & is_correctable(entries.values[upper], entries.values[twins])
        kept = np.zeros(len(entries), bool)
        kept[upper[is_paired]] = kept[twins[is_paired]] = True
        return kept


Selection = Near | InBlocks | OnDiagonals | InPairs


def _numbering(diagonals: Array) -> Callable[[Array], Array]:
    """A function from diagonals to their place in this rising list, or -1."""
    table = np.full(diagonals[-1] - diagonals[0] + 3, -1, np.int32)
    table[diagonals - diagonals[0] + 1] = np.arange(len(diagonals))
    return lambda distance: table.take(distance - (diagonals[0] - 1), mode="clip")


def _in_symmetric_pairs(entries: Entries, diagonals: Array) -> Array:
    """Marks the entries on these diagonals that equal their mirror images, and those. (i, i) mirrors itself."""
    row, column = entries.coords
    values = bits(entries.values)
    rows = entries.shape[0]
    number = _numbering(diagonals)
    kept = np.zeros(len(entries), bool)
    upper = np.full(len(diagonals) * rows, -1, index_type(len(entries)))

    def places(span: range, first: Array, second: Array) -> tuple[Array, Array]:
        first, second = first[span.start : span.stop], second[span.start : span.stop]
        diagonal = number(second - first)
        found = np.flatnonzero(diagonal >= 0)
        return found + span.start, diagonal[found] * np.int64(rows) + first[found]

    def note(span: range) -> None:
        entry, place = places(span, row, column)
        upper[place] = entry

    def pair(span: range) -> None:
        entry, place = places(span, column, row)
        twin = upper[place]
        equal = (twin >= 0) & (values[twin] == values[entry])
        kept[entry[equal]] = kept[twin[equal]] = True

    for_spans(note, len(entries), _SPAN)
    for_spans(pair, len(entries), _SPAN)
    return kept
