"""Sums two distant rows of blocks in step, so that a CPU core reads two streams from memory.

Each row's terms are added in the same order as when it is summed alone.
"""

from collections.abc import Callable

from ust_dist.emit import ir
from ust_dist.emit.ir import INDEX, Buffer, Expr
from ust_dist.emit.terms import Terms
from ust_dist.emit.walk import LevelPlace, LoopStyle


class _Stream:
    """One of the two rows of blocks, with its sums."""

    def __init__(self, terms: Terms, item: Expr, prefetch: int) -> None:
        walk = terms.walk
        self._terms = terms
        self._prefetch = prefetch
        self.place = walk.enter(item)
        self._first = terms.b.index("first", walk.first(1, item))
        self.length = terms.b.index("length", walk.first(1, item + 1) - self._first)
        self.acc = terms.sums(walk.nest.tile_size, "lanes")

    def add_block(self, step: Expr) -> None:
        terms = self._terms
        walk = terms.walk
        position = terms.b.index("p1", self._first + step)
        slots = walk.fixed_slots(1)

        def visit(place: LevelPlace) -> None:
            with terms.of(place) as term:
                terms.add(self.acc[walk.tile_number(place)], term(0))

        if self._prefetch:
            walk.prefetch(position * slots, slots, self._prefetch)
        walk.descend(walk.child(self.place, position), visit, LoopStyle(walk.nest.overhanging, vectorise=True))


def sum_in_pairs(terms: Terms, task: Expr, prefetch: int, finish: Callable[[LevelPlace, Buffer], None]) -> None:
    """Pairs the first half of a task's items with its second half. An odd one is paired with itself."""
    b = terms.b
    start = b.index("start", b.array("task_start", INDEX)[task])
    stop = b.index("stop", b.array("task_stop", INDEX)[task])
    half = b.index("half", (stop - start + 1) // 2)
    with b.loop("item", start, start + half) as item:
        partner = b.index("partner", ir.select(item + half < stop, item + half, item))
        one, other = (_Stream(terms, each, prefetch) for each in (item, partner))
        common = b.index("common", ir.minimum(one.length, other.length))
        with b.loop("step", 0, common) as step:
            for row in (one, other):
                row.add_block(step)
        for row in (one, other):
            with b.loop("step", common, row.length) as step:
                row.add_block(step)
        finish(one.place, one.acc)
        with b.when(partner > item):
            finish(other.place, other.acc)
