"""Kernels that find a matrix's regular part, and pack CSR into the formats whose rows can be packed independently.

Each packs a family of formats, whose levels give the expressions that it evaluates.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ust_dist.emit import ir
from ust_dist.emit.csr.common import Array, Csr, bisect, differ, sort_run
from ust_dist.emit.csr.coordinates import ravel
from ust_dist.emit.frontend import inline, kernel, local_array, parallel
from ust_dist.emit.ir import INDEX
from ust_dist.tensor.expressions import Expression
from ust_dist.tensor.format import Structure
from ust_dist.tensor.symmetry import CORRECTED_TYPES, MOST_CORRECTION

_NO_KEY = 1 << 62


class Slots(NamedTuple):
    """The values of a packed matrix, and a byte for each slot that is 1 for an entry. Both start as zeros."""

    values: Array
    present: Array


@inline
def _fill(slots: Slots, slot: int, a: Csr, p: int) -> None:
    slots.values[slot] = a.values[p]
    slots.present[slot] = 1


@kernel
def mark_near(rows: int, a: Csr, reach: int, longest: int, kept: Array) -> None:
    """Marks the entries within `reach` of the diagonal, in rows of at most `longest` entries."""
    for row in parallel(rows):
        is_short = a.pos[row + 1] - a.pos[row] <= longest
        for p in range(a.pos[row], a.pos[row + 1]):
            kept[p] = is_short and a.crd[p] - row <= reach and row - a.crd[p] <= reach


@inline
def _on_diagonals(a: Csr, row: int, diagonals: Array) -> Iterator[tuple[int, int]]:
    """Yields the entries of a row that lie on the rising diagonals, each with its diagonal's number.

    The list ends with one that is beyond all entries.
    """
    number = 0
    for p in range(a.pos[row], a.pos[row + 1]):
        while diagonals[number] < a.crd[p] - row:
            number += 1
        if diagonals[number] == a.crd[p] - row:
            yield p, number


@kernel
def mark_diagonals(rows: int, a: Csr, diagonals: Array, needs_twin: bool, kept: Array) -> None:
    """Marks the entries on some diagonals, or of those the ones whose mirror image is an entry with the same bits."""
    for row in parallel(rows):
        for p, _ in _on_diagonals(a, row, diagonals):
            is_kept = True
            if needs_twin:
                start = a.pos[a.crd[p]]
                stop = a.pos[a.crd[p] + 1]
                twin = stop - 1 - (p - a.pos[row])
                if twin < start or a.crd[twin] != row:
                    twin = bisect(a.crd, start, stop, row)
                is_kept = twin < stop and a.crd[twin] == row and not differ(a.values[twin], a.values[p])
            kept[p] = is_kept


def _correction(value: Any, image: Any) -> Any:
    """What must be added to a value's bits to give the image's. In a type without corrections, it is 0 or too much."""
    if value.dtype not in CORRECTED_TYPES:
        return ir.cast(differ(value, image), INDEX) * (MOST_CORRECTION + 1)
    value_bits, image_bits = (ir.Call(INDEX, "bits", (each,)) for each in (value, image))
    return ir.cast(ir.cast(image_bits - value_bits, np.dtype(f"i{value.dtype.itemsize}")), INDEX)


@kernel
def mark_pairs(rows: int, a: Csr, size: int, reach: int, kept: Array, corrections: Array) -> None:
    """Marks with 1 the upper entries that a correction turns into their mirror images, and those images with 2.

    They lie within `reach` of the diagonal, but outside its blocks of `size`. Both arrays start as zeros.
    """
    for row in parallel(rows):
        first = row - row % size + size
        for p in range(a.pos[row], a.pos[row + 1]):
            if a.crd[p] >= first and a.crd[p] - row <= reach:
                stop = a.pos[a.crd[p] + 1]
                twin = bisect(a.crd, a.pos[a.crd[p]], stop, row)
                if twin < stop and a.crd[twin] == row:
                    correction = _correction(a.values[p], a.values[twin])
                    if correction >= -MOST_CORRECTION and correction <= MOST_CORRECTION:
                        kept[p] = 1
                        kept[twin] = 2
                        corrections[p] = correction


@kernel
def pack_diagonals(rows: int, a: Csr, diagonals: Array, slots: Slots) -> None:
    """Packs the entries on some diagonals, each of which has a slot for every row."""
    for row in parallel(rows):
        for p, number in _on_diagonals(a, row, diagonals):
            _fill(slots, number * rows + row, a, p)


@inline
def _grouped(a: Csr, rows: int, first: int, structure: Structure) -> Iterator[tuple[int, int, int, int]]:
    """Goes through a block of rows by the rising coordinate of the second level, which must rise along each row.

    Yields each entry as that coordinate's number among the distinct ones, the coordinate, the row and the entry.
    """
    height = structure.block(0)
    key = structure.levels[1].expression
    cursors = local_array(INDEX, height)
    count = min(rows - first, height)
    for n in range(count):
        cursors[n] = a.pos[first + n]
    group = -1
    least = -_NO_KEY
    while least < _NO_KEY:
        following = _NO_KEY
        for n in range(count):
            p = cursors[n]
            stop = a.pos[first + n + 1]
            while p < stop and key.evaluate((first + n, a.crd[p])) == least:
                yield group, least, first + n, p
                p += 1
            cursors[n] = p
            if p < stop:
                following = min(following, key.evaluate((first + n, a.crd[p])))
        least = following
        group += 1


@kernel
def mark_blocks(blocks: int, rows: int, a: Csr, structure: Structure, least: int, sizes: Array, kept: Array) -> None:
    """Marks the entries in the tiles that have at least `least`. `sizes` has a zero for each entry."""
    for block in parallel(blocks):
        first = block * structure.block(0)
        for group, _, _, _ in _grouped(a, rows, first, structure):
            sizes[a.pos[first] + group] += 1
        for group, _, _, p in _grouped(a, rows, first, structure):
            kept[p] = sizes[a.pos[first] + group] >= least


@kernel
def count_tiles(blocks: int, rows: int, a: Csr, structure: Structure, counts: Array) -> None:
    """Counts the dense tiles of each block of rows."""
    for block in parallel(blocks):
        count = 0
        for group, _, _, _ in _grouped(a, rows, block * structure.block(0), structure):
            count = group + 1
        counts[block] = count


def _slot_in_tile(structure: Structure, tile: Any, row: Any, column: Any, first: Any) -> Any:
    tiles: list[Expression] = [level.expression for level in structure.levels[2:]]
    within = [column % each.operand if each.dimension else row - first for each in tiles]
    return ravel([tile, *within], [1, *(each.operand for each in tiles)])


@kernel
def pack_tiles(blocks: int, rows: int, a: Csr, structure: Structure, tiles: Csr, slots: Slots) -> None:
    """Packs a format of blocks of rows, a compressed level, and dense tiles."""
    for block in parallel(blocks):
        first = block * structure.block(0)
        for group, key, row, p in _grouped(a, rows, first, structure):
            tile = tiles.pos[block] + group
            tiles.crd[tile] = key
            _fill(slots, _slot_in_tile(structure, tile, row, a.crd[p], first), a, p)


@kernel
def sort_windows(windows: int, window: int, rows: int, pos: Array, keys: Array, order: Array) -> None:
    """Orders the rows of each window by falling length. `order` counts from the window's first row."""
    for number in parallel(windows):
        first = number * window
        stop = min(first + window, rows)
        for row in range(first, stop):
            keys[row] = (pos[row] - pos[row + 1]) * window + row - first
            order[row] = row - first
        sort_run(keys, order, first, stop)


@inline
def _row_at(stored: int, structure: Structure, order: Array) -> Any:
    if structure.sorting is None:
        return stored
    return stored - stored % structure.sorting.window + order[stored]


@kernel
def measure_slices(blocks: int, rows: int, pos: Array, structure: Structure, order: Array, widths: Array) -> None:
    """Gives each slice the length of its longest row."""
    for block in parallel(blocks):
        width = 0
        for stored in range(block * structure.block(0), min(rows, (block + 1) * structure.block(0))):
            row = _row_at(stored, structure, order)
            width = max(width, pos[row + 1] - pos[row])
        widths[block] = width


@inline
def _last_coordinate(widths: Array, block: int, rows: int, a: Csr, structure: Structure, order: Array) -> int:
    """The coordinate of the last entry that lies before a slice, or 0. `widths` has the slices' running sum."""
    height = structure.block(0)
    before = bisect(widths, 0, block, widths[block]) - 1
    coordinate = 0
    if before >= 0:
        for stored in range(before * height, min(rows, (before + 1) * height)):
            row = _row_at(stored, structure, order)
            if a.pos[row + 1] - a.pos[row] == widths[before + 1] - widths[before]:
                coordinate = structure.levels[-1].expression.evaluate((stored, a.crd[a.pos[row + 1] - 1]))
    return coordinate


@kernel
def pack_slices(blocks: int, rows: int, a: Csr, structure: Structure, order: Array, slices: Csr, slots: Slots) -> None:
    """Packs a format of slices, a slot level, the rows of a slice, and a singleton.

    Padding repeats the coordinate before it, so that it touches no new cache line.
    """
    for block in parallel(blocks):
        height = structure.block(0)
        starts = local_array(INDEX, height)
        lengths = local_array(INDEX, height)
        for n in range(height):
            lengths[n] = 0
            if block * height + n < rows:
                row = _row_at(block * height + n, structure, order)
                starts[n] = a.pos[row]
                lengths[n] = a.pos[row + 1] - a.pos[row]
        coordinate = 0
        if lengths[0] == 0:
            coordinate = _last_coordinate(slices.pos, block, rows, a, structure, order)
        for step in range(slices.pos[block + 1] - slices.pos[block]):
            for n in range(height):
                slot = (slices.pos[block] + step) * height + n
                if step < lengths[n]:
                    coordinate = structure.levels[-1].expression.evaluate((block * height + n, a.crd[starts[n] + step]))
                    _fill(slots, slot, a, starts[n] + step)
                slices.crd[slot] = coordinate


@kernel
def pack_bits(count: int, marks: Array, bits: Array) -> None:
    """Turns each eight bytes of 0 or 1 into one byte, with the first in its highest bit."""
    for byte in parallel(count):
        total = 0
        for place in range(8):
            total = 2 * total + marks[8 * byte + place]
        bits[byte] = total
