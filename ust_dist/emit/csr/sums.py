"""Two matrices combined entry by entry: on the union or the intersection of their patterns, or slot by slot."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ust_dist.emit.csr.common import Array, Csr, Parts, bisect, differ, items_of
from ust_dist.emit.frontend import cast, inline, kernel, parallel
from ust_dist.emit.ir import INDEX, Call
from ust_dist.emit.tracing import Function


@inline
def _paired(a: Csr, b: Csr, row: int, is_union: bool) -> Iterator[tuple[int, int, int]]:
    """Yields each column of the result with its entries of A and of B. One that is absent is -1."""
    p = a.pos[row]
    q = b.pos[row]
    a_stop = a.pos[row + 1]
    b_stop = b.pos[row + 1]
    while (p < a_stop or q < b_stop) if is_union else (p < a_stop and q < b_stop):
        in_a = q == b_stop or (p < a_stop and a.crd[p] <= b.crd[q])
        in_b = p == a_stop or (q < b_stop and b.crd[q] <= a.crd[p])
        if is_union or (in_a and in_b):
            yield a.crd[p] if in_a else b.crd[q], p if in_a else -1, q if in_b else -1
        p += in_a
        q += in_b


@kernel
def count_pairs(rows: int, a: Csr, b: Csr, is_union: bool, counts: Array) -> None:
    """Counts the entries of each row in the union or the intersection of two patterns."""
    for row in parallel(rows):
        count = 0
        for _ in _paired(a, b, row, is_union):
            count += 1
        counts[row] = count


@kernel
def find_entries(rows: int, a: Csr, b: Csr, places: Array) -> None:
    """Gives each entry of A its place in B, or -1 if B lacks it."""
    for row in parallel(rows):
        for p in range(a.pos[row], a.pos[row + 1]):
            q = bisect(b.crd, b.pos[row], b.pos[row + 1], a.crd[p])
            places[p] = q if q < b.pos[row + 1] and b.crd[q] == a.crd[p] else -1


@kernel
def find_diagonal(rows: int, first_row: int, a: Csr, result: Array) -> None:
    """Gives each row its entry on the diagonal, or 0."""
    for row in parallel(rows):
        p = bisect(a.crd, a.pos[row], a.pos[row + 1], first_row + row)
        is_there = p < a.pos[row + 1] and a.crd[p] == first_row + row
        result[row] = a.values[p] if is_there else cast(0, result.dtype)


@kernel
def list_pairs(rows: int, a: Csr, b: Csr, is_union: bool, result: Csr, from_a: Array, from_b: Array) -> None:
    """Writes the columns of that pattern, and each entry's place in A and in B. An array that is None is known."""
    for row in parallel(rows):
        place = result.pos[row]
        for column, p, q in _paired(a, b, row, is_union):
            if result.crd is not None:
                result.crd[place] = column
            if from_a is not None:
                from_a[place] = p
            if from_b is not None:
                from_b[place] = q
            place += 1


class Values(NamedTuple):
    """A value for each item: values[index[item]], or 0 where that index is negative. With no index, values[item]."""

    values: Array
    index: Array = None


@inline
def _value(source: Any, item: int) -> Any:
    if source is None:
        return cast(0, INDEX)
    if source.index is None:
        return source.values[item]
    place = source.index[item]
    return source.values[place] if place >= 0 else cast(0, source.values.dtype)


@kernel
def combine(count: int, function: Function | None, operands: tuple[Values | None, ...], result: Array) -> None:
    """result = function(operands), or with no function the one operand. An operand that is None is 0."""
    for item in parallel(count):
        values = [_value(operand, item) for operand in operands]
        result[item] = values[0] if function is None else function(*values)


@kernel
def combine_at(
    count: int, function: Function, is_first: bool, few: Values, slots: Array, many: Values, result: Array
) -> None:
    """Combines a few values with the `many` in some slots. `is_first` says whether they are the first operand."""
    for item in parallel(count):
        one = _value(few, item)
        other = _value(many, slots[item])
        result[slots[item]] = function(one, other) if is_first else function(other, one)


def _corrected(value: Any, correction: Any) -> Any:
    return Call(value.dtype, "corrected", (value, correction))


@kernel
def correct(count: int, values: Array, corrections: Array, images: Array) -> None:
    """Gives each slot the value of its mirror image."""
    for slot in parallel(count):
        images[slot] = _corrected(values[slot], corrections[slot])


@kernel
def complete_images(count: int, values: Array, given: Array, marks: Array, images: Array) -> None:
    """Copies the given images. A slot whose mark is negative has none, and gets its own value."""
    for slot in parallel(count):
        images[slot] = given[slot] if marks[slot] >= 0 else values[slot]


@kernel
def count_differences(parts: Parts, left: Array, right: Array, compared: Array, counts: Array) -> None:
    """Counts for each part the places in which two arrays have different bits, except those marked as negative."""
    for part in parallel(parts.number):
        count = 0
        for item in items_of(parts, part):
            count += compared[item] >= 0 and differ(left[item], right[item])
        counts[part] = count
