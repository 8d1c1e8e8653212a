"""Files that list entries and need not say their shape, so that a first pass must find it."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import numpy as np

from ust_dist.errors import InputError
from ust_dist.readers.access import change_error
from ust_dist.readers.body import EntryBatch
from ust_dist.readers.bounds import coordinates
from ust_dist.readers.columns import values_of
from ust_dist.readers.hints import NO_HINTS, Hints, keyword
from ust_dist.readers.source import RankRunner, SplittableSource
from ust_dist.readers.symmetry import SymmetryExpander
from ust_dist.tensor.entries import SIZE_LIMIT, Entries
from ust_dist.tensor.types import Array
from ust_dist.tensor.wording import dimensions

ShapeNote = tuple[int, int, list[bytes]]
"""A shape that a comment declares: the byte from which lines are counted, its line, and its words."""


@dataclass
class ScanResult:
    """What a first pass over a file finds, in one rank's share or in all. Indices are as the file spells them."""

    largest: list[int]
    smallest: int = SIZE_LIMIT
    count: int = 0
    lower: int = 0
    upper: int = 0
    """Hashes of the two triangles, in which neither order nor direction counts. Taken only where needed."""
    notes: list[ShapeNote] = field(default_factory=list)
    last_entry: list[float] = field(default_factory=list)

    def merge(self, later: "ScanResult") -> "ScanResult":
        largest = list(map(max, self.largest, later.largest))
        smallest = min(self.smallest, later.smallest)
        lower = (self.lower + later.lower) % 2**64
        upper = (self.upper + later.upper) % 2**64
        notes = self.notes + later.notes
        last_entry = later.last_entry or self.last_entry
        return ScanResult(largest, smallest, self.count + later.count, lower, upper, notes, last_entry)


class EntryListSource(SplittableSource):
    """A file that lists entries, and whose shape a first pass may have to find.

    A subclass gives `_batches`. Its constructor calls `_scan`, if needed, and then `_fix_shape`.
    """

    _field = "real"

    def __init__(self, name: str, ndim: int, hints: Hints, declared: Hints = NO_HINTS) -> None:
        self._name = name
        self._ndim = ndim
        self._hints = hints
        self._known = hints.over(declared)
        self._symmetry = self._known.symmetry or "general"
        self._shares: list[ScanResult] = []
        if hints.shape is not None and len(hints.shape) != ndim:
            raise InputError(f"{name} has {ndim} indices to an entry, so `shape=` takes {ndim} numbers.")

    def _batches(self, rank: int, ranks: int, notes: list[ShapeNote] | None = None) -> Iterator[EntryBatch]:
        """Yields one rank's entries. `notes` is given in the first pass, for whatever else the format must find."""
        raise NotImplementedError

    def _values(self, batch: EntryBatch) -> Array:
        return values_of(self._field, batch.numbers[self._ndim :], len(batch))

    def share(self, rank: int, ranks: int) -> Generator[Entries, None, int]:
        expander = SymmetryExpander(self._symmetry, "`symmetry=` says", one_triangle=False)
        count = 0
        # What the first pass has seen was in bounds.
        make_error = (lambda entry, message: change_error(self._name)) if self._shares else None
        for batch in self._batches(rank, ranks):
            axes = batch.numbers[: self._ndim]
            count += len(batch)
            coords = coordinates(axes, self._base, self.shape, self._origin, make_error or batch.make_error)
            yield expander.expand(Entries(coords, self._values(batch), self.shape), batch.make_error)
        return count

    def confirm(self, findings: Sequence[int]) -> None:
        if sum(findings) != self._count:
            raise change_error(self._name)

    def _scan(self, run_on_ranks: RankRunner, compare: bool = False) -> ScanResult:
        """Makes the first pass. The triangles are compared under a symmetry, or if asked."""
        self._shares = run_on_ranks(partial(self._scan_share, compare or self._symmetry != "general"))
        return reduce(ScanResult.merge, self._shares)

    def _scan_share(self, compare: bool, rank: int, ranks: int) -> ScanResult:
        total = ScanResult([-1] * self._ndim)
        notes: list[ShapeNote] = []
        for batch in self._batches(rank, ranks, notes):
            axes = batch.numbers[: self._ndim]
            found = ScanResult([int(axis.max()) for axis in axes], min(int(axis.min()) for axis in axes), len(batch))
            found.last_entry = [column[-1] for column in batch.numbers]
            if found.smallest < 0 or max(found.largest) >= SIZE_LIMIT:
                wrong = np.any([(axis < 0) | (axis >= SIZE_LIMIT) for axis in axes], axis=0)
                cure = "Count indices from 0 or 1; ust_dist.from_dataframe takes any labels."
                raise batch.make_error(int(wrong.argmax()), f"an index is negative, or not below 2**62. {cure}")
            if compare:
                found.lower = _triangle_hash(*axes)
                found.upper = _triangle_hash(*axes[::-1])
            total = total.merge(found)
        return replace(total, notes=notes)

    def _fix_shape(self, scan: ScanResult, kind: str, base: int = 0, square: bool = True) -> None:
        """Fixes how the file is read, and refuses it if the first pass has seen what does not fit.

        `base` and `square` are assumed where neither a hint nor the header says otherwise.
        """
        hints = self._hints
        known = self._known
        count = scan.count
        if not count and known.shape is None:
            raise InputError(f"{self._name} is empty or holds no entries. If that is meant, give its `shape=`.")
        base = base if known.index_base is None else known.index_base
        extents = [largest + 1 - base for largest in scan.largest]
        shape = tuple(map(int, known.shape or ([max(extents)] * 2 if square else extents)))
        origin = "given by `shape=`" if hints.shape else "that the file declares" if known.shape else "that they span"
        self._base = base
        self.shape = shape
        self._count = count
        self._origin = f"{origin}, with indices counted from {base}"
        unused = ", though none is 0" if known.index_base is None and base < scan.smallest < SIZE_LIMIT else ""
        mirrored = ", with each entry mirrored" if self._symmetry != "general" else ""
        self.remark = (
            f"Read as {kind}{mirrored}. Its indices count from {base}{unused} (`index_base=`), "
            f"in the shape {dimensions(shape)} {origin}{'' if hints.shape else ' (`shape=`)'}."
        )
        if max(shape) >= SIZE_LIMIT:
            raise InputError(f"{self._name}: an extent must be below 2**62. ust_dist.from_dataframe takes any labels.")
        both_ways = scan.lower == scan.upper != 0
        if known.entries not in (None, count) and not (both_ways and hints.entries is None and known.entries < count):
            claim = "the header declares" if hints.entries is None else "`entries=` says"
            raise InputError(
                f"{self._name}: {claim} {known.entries:,} entries, but the file has {count:,}. "
                f"If it is truncated, copy it again; otherwise give `entries={count}`."
            )
        self.duplicates = None if hints.symmetry == "general" else known.duplicates
        if hints.symmetry not in (None, "general") and known.duplicates is None and scan.lower and scan.upper:
            if both_ways:
                cause = f"{self._name} already lists each entry in both directions, so mirroring would count it twice."
                raise InputError(f'{cause} Give `symmetry="general"`.')
            # An edge that is listed both ways may be one edge or two.
            self.duplicates = "error"
        if self._symmetry != "general" and (len(shape) != 2 or shape[0] != shape[1]):
            cause = f"{self._name}: a {self._symmetry} matrix is square, but the shape is {dimensions(shape)}."
            raise InputError(f'{cause} Give a square `shape=`, or `symmetry="general"`.')
        for rank, share in enumerate(self._shares if count else ()):
            highs = zip(share.largest, shape, strict=True)
            if share.smallest < base or any(high - base >= n for high, n in highs):
                self._raise_out_of_bounds(rank)

    def _raise_out_of_bounds(self, rank: int) -> None:
        highs = map(max, zip(*(share.largest for share in self._shares), strict=True))
        needed = [max(high + 1 - self._base, n) for high, n in zip(highs, self.shape, strict=True)]
        needed = needed if self._symmetry == "general" else [max(needed)] * 2
        for batch in self._batches(rank, len(self._shares)):
            axes = batch.numbers[: self._ndim]
            coordinates(axes, self._base, self.shape, self._origin, batch.make_error, keyword("shape", tuple(needed)))
        raise change_error(self._name)


def _triangle_hash(row: Array, column: Array) -> int:
    below = row > column
    mixed = row[below].view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + column[below].view(np.uint64)
    for _ in range(2):
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xD6E8FEB86659FD93)
    return int((mixed ^ (mixed >> np.uint64(32))).sum(dtype=np.uint64))
