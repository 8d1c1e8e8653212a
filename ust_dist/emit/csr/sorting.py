"""Running sums, a stable counting sort, and the moves of entries and rows that go with them."""

from typing import NamedTuple

from ust_dist.emit.csr.common import Array, Csr, Parts, bisect, items_of, sort_run
from ust_dist.emit.frontend import kernel, parallel


class Digit(NamedTuple):
    """The bits of a key by which one pass sorts. They take `values` different values."""

    shift: int
    mask: int
    values: int


@kernel
def sum_parts(parts: Parts, counts: Array, totals: Array) -> None:
    """Adds up the counts of each part."""
    for part in parallel(parts.number):
        total = 0
        for item in items_of(parts, part):
            total += counts[item]
        totals[part] = total


@kernel
def scan_parts(parts: Parts, counts: Array, starts: Array) -> None:
    """Replaces each count by the sum of those before it, and puts the sum of all behind the last."""
    for part in parallel(parts.number):
        total = starts[part]
        for item in items_of(parts, part):
            count = counts[item]
            counts[item] = total
            total += count
        if part == 0:
            counts[parts.items] = starts[parts.number]


@kernel
def count_digits(parts: Parts, keys: Array, digit: Digit, counts: Array) -> None:
    """Counts how often each part has each digit. Negative keys are left out."""
    for part in parallel(parts.number):
        for item in items_of(parts, part):
            key = keys[item]
            if key >= 0:
                counts[part * digit.values + ((key >> digit.shift) & digit.mask)] += 1


@kernel
def total_digits(parts: Parts, digit: Digit, counts: Array, totals: Array) -> None:
    """Adds up each digit's counts, and leaves with each part the sum of the parts before it."""
    for value in parallel(digit.values):
        total = 0
        for part in range(parts.number):
            count = counts[part * digit.values + value]
            counts[part * digit.values + value] = total
            total += count
        totals[value] = total


class Items(NamedTuple):
    """What a sort moves: each item's key, its column, and the place that it had at first."""

    keys: Array | None
    columns: Array
    origins: Array
    """None before the first pass, when each item is still in its first place."""


@kernel
def place_digits(parts: Parts, keys: Array, digit: Digit, counts: Array, starts: Array, old: Items, new: Items) -> None:
    """Moves the items into the order of one digit, and keeps the order of those whose digits are equal."""
    for part in parallel(parts.number):
        for item in items_of(parts, part):
            key = keys[item]
            if key >= 0:
                value = (key >> digit.shift) & digit.mask
                before = counts[part * digit.values + value]
                counts[part * digit.values + value] = before + 1
                place = starts[value] + before
                new.columns[place] = old.columns[item]
                new.origins[place] = item if old.origins is None else old.origins[item]
                if new.keys is not None:
                    new.keys[place] = key


@kernel
def find_starts(count: int, keys: Array, items: int, starts: Array) -> None:
    """Finds where each number below `count` starts among sorted keys."""
    for key in parallel(count):
        starts[key] = bisect(keys, 0, items, key)


@kernel
def sort_rows(rows: int, pos: Array, crd: Array, carried: Array) -> None:
    """Sorts each row by its columns."""
    for row in parallel(rows):
        sort_run(crd, carried, pos[row], pos[row + 1])


@kernel
def sort_repeating_rows(rows: int, pos: Array, crd: Array, origins: Array, counts: Array) -> None:
    """Sorts each row stably by its columns, and counts the distinct ones."""
    for row in parallel(rows):
        sort_run(crd, origins, pos[row], pos[row + 1], may_repeat=True)
        count = 0
        for p in range(pos[row], pos[row + 1]):
            count += p == pos[row] or crd[p - 1] != crd[p]
        counts[row] = count


@kernel
def list_distinct(rows: int, pos: Array, crd: Array, new_pos: Array, entries: Array) -> None:
    """Lists the first entry of each column in each sorted row."""
    for row in parallel(rows):
        place = new_pos[row]
        for p in range(pos[row], pos[row + 1]):
            if p == pos[row] or crd[p - 1] != crd[p]:
                entries[place] = p
                place += 1


@kernel
def take(count: int, source: Array, index: Array, target: Array) -> None:
    """target = source[index]"""
    for item in parallel(count):
        target[item] = source[index[item]]


@kernel
def take_from_two(count: int, first: Array, length: int, second: Array, index: Array, target: Array) -> None:
    """target = source[index], where the source is two arrays one after the other. The first has this `length`."""
    for item in parallel(count):
        target[item] = first[index[item]] if index[item] < length else second[index[item] - length]


@kernel
def put(count: int, source: Array, index: Array, target: Array) -> None:
    """target[index] = source"""
    for item in parallel(count):
        target[index[item]] = source[item]


@kernel
def count_up(count: int, first: int, numbers: Array) -> None:
    """Counts up from `first`."""
    for item in parallel(count):
        numbers[item] = first + item


@kernel
def shift(count: int, source: Array, offset: int, target: Array) -> None:
    """target = source + offset"""
    for item in parallel(count):
        target[item] = source[item] + offset


@kernel
def measure_rows(count: int, pos: Array, rows: Array, lengths: Array) -> None:
    """Gives the lengths of some rows."""
    for item in parallel(count):
        lengths[item] = pos[rows[item] + 1] - pos[rows[item]]


@kernel
def close_up(rows: int, pos: Array, source: Array, new_pos: Array, target: Array) -> None:
    """Copies the first elements of each row: as many as `new_pos` has room for."""
    for row in parallel(rows):
        distance = pos[row] - new_pos[row]
        for place in range(new_pos[row], new_pos[row + 1]):
            target[place] = source[place + distance]


@kernel
def list_entries(count: int, pos: Array, rows: Array, new_pos: Array, entries: Array) -> None:
    """Lists the entries of some rows."""
    for item in parallel(count):
        distance = pos[rows[item]] - new_pos[item]
        for place in range(new_pos[item], new_pos[item + 1]):
            entries[place] = place + distance


@kernel
def count_kept(rows: int, pos: Array, kept: Array, wanted: int, counts: Array) -> None:
    """Counts the entries of each row whose mark is the one that is `wanted`."""
    for row in parallel(rows):
        count = 0
        for p in range(pos[row], pos[row + 1]):
            count += kept[p] == wanted
        counts[row] = count


@kernel
def copy_kept(rows: int, a: Csr, kept: Array, wanted: int, offset: int, result: Csr) -> None:
    """Copies the entries whose mark is the one that is `wanted`, and adds an offset to their columns."""
    for row in parallel(rows):
        place = result.pos[row]
        if place < result.pos[row + 1]:
            for p in range(a.pos[row], a.pos[row + 1]):
                if kept[p] == wanted:
                    result.crd[place] = a.crd[p] + offset
                    result.values[place] = a.values[p]
                    place += 1
