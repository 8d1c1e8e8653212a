"""Keeps an infinity or NaN in x from spreading through padding, in CPU products that multiply padding like entries.

Telling the two apart would cost a test for each slot. So the usual loops only find out whether that is needed at all.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ust_dist.emit import ir
from ust_dist.emit.builder import Builder
from ust_dist.emit.ir import INDEX, Buffer, Expr
from ust_dist.emit.terms import StoreFunction, Terms, is_nan
from ust_dist.emit.walk import LevelPlace, LoopStyle

SCAN_PARTS = 64
"""A scan of x is shared out in at most so many parts."""
_LEAST_PART = 4096
_SCAN_LANES = 32
_DETECTOR_BYTES = 256
"""The most that a NanDetector takes of the vector registers, which the sums themselves need."""


class NanDetector:
    """The sum of all the sums of a task, lane by lane, which is NaN if any of them is."""

    def __init__(self, terms: Terms, count: int) -> None:
        """`count` is the number of sums in a tile."""
        self._terms = terms
        self._count = count
        self._lanes = math.gcd(count, _DETECTOR_BYTES // terms.dtype.itemsize)
        self._totals = terms.b.allocate("watch", terms.dtype, self._lanes)
        with terms.b.loop("n", 0, self._lanes, role="lanes") as n:
            terms.b.assign(self._totals[n], 0)

    def add(self, acc: Buffer) -> None:
        b = self._terms.b
        lanes = self._lanes
        with b.loop("first", 0, self._count, lanes, "unrolled") as first, b.loop("n", 0, lanes, role="lanes") as n:
            b.add(self._totals[n], acc[first + n])

    def note(self, task: Expr) -> None:
        """Marks the task in `nonfinite` if it has seen a NaN."""
        b = self._terms.b
        seen = b.let("seen", self._terms.any_nan(self._totals, self._lanes))
        with b.when(seen):
            b.assign(b.array("nonfinite", INDEX)[task], 1)


@contextmanager
def marked_tasks(b: Builder) -> Iterator[Expr]:
    """Yields each task that a NanDetector has marked, and clears its mark."""
    marks = b.array("nonfinite", INDEX)
    b.comment("A NaN may have come from padding, so the rows that have one are summed again without that.")
    with b.loop("task", 0, b.scalar("tasks"), role="parallel") as task, b.when(marks[task] > 0):
        b.assign(marks[task], 0)
        yield task


def mend_tile(halves: Sequence[Terms], rows: LevelPlace, item: Expr, column: Expr, columns: int) -> None:
    """Sums a tile with and without its padding, and finishes the elements of y that came out NaN with it."""
    terms = halves[0]
    b = halves[0].b
    size = halves[0].walk.nest.tile_size
    padded = terms.sums(size * columns, "serial")
    exact = terms.sums(size * columns, "serial")

    def visitor(half: Terms) -> Callable[[LevelPlace], None]:
        def visit(place: LevelPlace) -> None:
            with half.of(place) as term, b.loop("k", 0, columns) as k:
                own = b.index("own", half.walk.tile_number(place) * columns + k)
                half.add(padded[own], term(column + k))
                with b.when(half.walk.is_entry(place)):
                    half.add(exact[own], term(column + k))

        return visit

    for half in halves:
        style = LoopStyle(half.walk.nest.overhanging, at_edge=True, rare=True)
        half.walk.descend(rows if half is terms else half.walk.enter(item), visitor(half), style)

    def write(finish: StoreFunction) -> None:
        with b.loop("within", 0, size) as within, b.loop("k", 0, columns) as k:
            place = terms.walk.in_tile(rows, within)
            own = within * columns + k
            with b.when(is_nan(padded[own]), *terms.walk.inside(place, terms.walk.product.output)):
                finish(terms.y[terms.output(place) + column + k], exact[own])

    terms.store(write)


def _parts(terms: Terms) -> tuple[Expr, Expr]:
    """The elements of x, and the parts in which they are scanned."""
    b = terms.b
    walk = terms.walk
    count = terms.width
    for dimension in walk.product.source:
        count = count * walk.extents[dimension]
    count = b.index("count", count)
    return count, b.index("parts", ir.minimum(count // _LEAST_PART + 1, SCAN_PARTS))


def scan_operand(terms: Terms) -> None:
    """Reads all of x in a phase of its own, and marks in `nonfinite` the parts that hold an infinity or NaN."""
    b = terms.b
    found = terms.b.array("nonfinite", INDEX)
    b.emit(ir.Phase("scan"))
    count, parts = _parts(terms)
    b.comment("Zero times x is NaN where x is not finite.")
    with b.loop("part", 0, parts, role="parallel") as part:
        start = b.index("start", count * part // parts)
        stop = b.index("stop", count * (part + 1) // parts)
        whole = b.index("whole", stop - (stop - start) % _SCAN_LANES)
        zeros = terms.sums(_SCAN_LANES, "lanes")
        with b.loop("first", start, whole, _SCAN_LANES) as first, b.loop("n", 0, _SCAN_LANES, role="lanes") as n:
            b.add(zeros[n], terms.x[first + n] * 0.0)
        total = b.variable("total", ir.lift(0, terms.dtype))
        with b.loop("n", 0, _SCAN_LANES) as n:
            b.add(total, zeros[n])
        with b.loop("n", whole, stop) as n:
            b.add(total, terms.x[n] * 0.0)
        b.assign(found[part], is_nan(total))


def count_nonfinite_parts(terms: Terms) -> Expr:
    """After `scan_operand`, how many parts it has marked."""
    b = terms.b
    marked = b.variable("marked", ir.lift(0))
    with b.loop("part", 0, _parts(terms)[1]) as part:
        b.add(marked, b.array("nonfinite", INDEX)[part])
    return marked
