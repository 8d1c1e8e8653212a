"""format="auto": the format in which a product costs the least, judged from structure alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from ust_dist.shards.analysis import Analysis
from ust_dist.shards.candidates import TARGETS, Candidate, CostModel, candidates
from ust_dist.shards.regular import Selection
from ust_dist.shards.triangles import triangle_of
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.expressions import Expression
from ust_dist.tensor.format import Structure
from ust_dist.tensor.grouping import sort_runs
from ust_dist.tensor.levels import Compressed, Dense
from ust_dist.tensor.packing import narrowed, pack, pack_stored
from ust_dist.tensor.parser import parse
from ust_dist.tensor.storage import Storage
from ust_dist.tensor.types import Array

Mask = TypeVar("Mask")
StoragePart = tuple[Storage, str]
"""With the reason for its format."""

_SMALL = 1000
"""With fewer entries a product is over before a format can matter, and one kernel serves all such blocks."""
_CACHED_ENTRIES = 1 << 19
_CACHED_BYTE = 0.4
"""What a byte costs, of a matrix that stays in the cache."""
_LAUNCH = 80_000
_REGISTER_VALUES = 15
_MOST_ALTERNATIVE_COST = 2


def is_mostly_empty(rows: int, filled: int | np.integer) -> bool:
    return rows > 3 * int(filled)


def plain_format(entries: Entries, order: Sequence[int] | None = None) -> Structure:
    """Returns a format of compressed levels over the dimensions in `order`, such as CSR.

    The leading levels are dense unless they are mostly empty.
    """
    *leading, last = order or range(len(entries.shape))
    filled = np.count_nonzero(sort_runs([entries.coords[dimension] for dimension in leading])[1]) if leading else 0
    rows = math.prod(entries.shape[dimension] for dimension in leading)
    kind = Compressed if is_mostly_empty(rows, filled) else Dense
    levels = [kind(Expression("", dimension)) for dimension in leading]
    return Structure(len(entries.shape), (*levels, Compressed(Expression("", last))))


def pack_whole(entries: Entries, target: str) -> StoragePart:
    """Packs canonical entries in the one format that suits them best."""
    return _choose_and_pack(entries, target, split=False)[0]


def pack_parts(entries: Entries, target: str) -> list[StoragePart]:
    """Packs canonical entries in one format or, where that costs less, as a regular part and the rest."""
    return _choose_and_pack(entries, target, split=True)


def _choose_and_pack(entries: Entries, target: str, split: bool) -> list[StoragePart]:
    fallback = plain_format(entries)
    if len(entries) < _SMALL:
        return [(pack(entries, fallback), "few entries")]
    if len(entries.shape) != 2 or not fallback.levels[0].full:
        return [(pack(entries, fallback), "batches of rows" if fallback.levels[0].full else "most rows are empty")]

    def mark(selection: Selection) -> tuple[Array, int]:
        mask = selection.mask(entries)
        return mask, int(np.count_nonzero(mask))

    chosen, kept = choose(Analysis.of(entries), target, mark, split)
    rest = None if kept is None or kept.all() else entries.take(~kept)
    if chosen.structure.only_pattern:
        storage = pack(entries if kept is None else entries.take(kept), chosen.structure)
    elif chosen.structure.symmetric:
        upper = np.less_equal(*entries.coords)
        storage = pack_stored(entries, chosen.structure, upper if kept is None else kept & upper)
    else:
        storage = pack_stored(entries, chosen.structure, kept)
    part = chosen.with_reason(storage)
    return [part] if rest is None else [part, as_rest(pack_whole(rest, target))]


@dataclass(frozen=True)
class Choice:
    """The format that has been chosen for a matrix, or for its regular part."""

    structure: Structure
    candidate: Candidate
    values: int | None
    """How many distinct values the matrix has, or None if many."""

    def with_reason(self, storage: Storage) -> StoragePart:
        """The storage with the reason for its format. Its values are narrowed now, if that is exact and worth it."""
        reason = self.candidate.reason
        if "corrections" in storage.arrays:
            reason += " up to rounding"
        if "present" in storage.arrays:
            reason += f", {storage.stored / storage.slots:.0%} full"
        if self.structure.dictionary:
            reason += "; one value" if self.values == 1 else f"; {self.values:,} distinct values"
        if storage.nnz >= _CACHED_ENTRIES and (narrow := narrowed(storage)):
            return narrow, f"{reason}; the values fit float32"
        return storage, reason


def alternatives(entries: Entries, target: str) -> Iterator[Storage]:
    """Packs canonical entries in each format that `auto` ranks near the best, unless it would need a second part."""
    if len(entries) < _SMALL or len(entries.shape) != 2 or not plain_format(entries).levels[0].full:
        return
    costs = _Costs(Analysis.of(entries), TARGETS[target])
    ranked = costs.ranked_candidates()
    for candidate in ranked:
        if costs.total(candidate) > _MOST_ALTERNATIVE_COST * costs.total(ranked[0]):
            return
        if candidate.select is None or candidate.select.mask(entries).all():
            for has_dictionary in dict.fromkeys([costs.value(candidate)[1], False]):
                storage = pack(entries, replace(parse(candidate.format), dictionary=has_dictionary))
                yield narrowed(storage) or storage


def as_rest(part: StoragePart) -> StoragePart:
    return part[0], f"the rest: {part[1]}"


def choose(
    matrix: Analysis, target: str, mark: Callable[[Selection], tuple[Mask, int]], split: bool
) -> tuple[Choice, Mask | None]:
    """Returns the cheapest format, and a mask of the entries that it holds, or None if it needs no mask.

    `mark` gives the mask of a selection, and the number of entries in it.
    """
    costs = _Costs(matrix, TARGETS[target])
    ranked = costs.ranked_candidates()
    may_halve = split and not costs.target.gpu and not costs.value(ranked[0])[1]
    if may_halve and (triangle := triangle_of(ranked[0], matrix)):
        ranked.insert(0, triangle)
    for candidate in ranked:
        kept, held = mark(candidate.select) if candidate.select else (None, matrix.nnz)
        if held == matrix.nnz or (split and held >= max(1, 0.9 * candidate.held)):  # else the sample has misled
            structure = replace(parse(candidate.format), dictionary=costs.value(candidate)[1])
            needs_mask = held < matrix.nnz or structure.only_pattern
            return Choice(structure, candidate, matrix.values), kept if needs_mask else None
    raise AssertionError("CSR is a candidate, and holds any matrix")


class _Costs:
    """The estimated costs of a product with one matrix, in bytes that it reads or could have read."""

    def __init__(self, matrix: Analysis, target: CostModel) -> None:
        self.matrix = matrix
        self.target = target
        self.size = matrix.value_bytes
        self.byte = _CACHED_BYTE if matrix.nnz < _CACHED_ENTRIES and not target.gpu else 1
        self.slot = 1 + self._value_cost(padded=True)[0]
        self.entry = self.byte * (self.size + 4) + target.gather + target.serial
        self.row = target.row + 24 * self.byte
        self.stray = self.entry + self.row / 3
        """An entry of a second part, with its share of a row there."""

    def ranked_candidates(self) -> list[Candidate]:
        """The formats that may suit the matrix, with the cheapest first."""
        return sorted(candidates(self.matrix, self.target, self.stray / self.slot), key=self.total)

    def _value_cost(self, padded: bool) -> tuple[float, bool]:
        count = self.matrix.values
        as_is = (self.byte * self.size, False)
        if count is None:
            return as_is
        if count == 1 and not padded:
            return 0, True
        lookup = self.target.lookup / (4 if count <= _REGISTER_VALUES and self.size == 8 and padded else 1)
        return min(as_is, (self.byte * (1 if count < 256 else 2) + lookup, True))

    def value(self, candidate: Candidate) -> tuple[float, bool]:
        """Returns the cost of a slot's value, and whether that is with a dictionary."""
        return self._value_cost(candidate.padded)

    def total(self, candidate: Candidate) -> float:
        own = candidate.slots * self.value(candidate)[0] + candidate.index_bytes * self.byte + candidate.work
        rest = self.matrix.nnz - candidate.held
        return own + (rest * self.entry + min(rest / 2, self.matrix.rows) * self.row + _LAUNCH if rest >= 0.5 else 0)
