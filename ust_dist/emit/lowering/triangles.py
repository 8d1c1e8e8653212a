"""The CPU's product with one triangle of dense blocks, which reads a block once for itself and for its mirror image.

A row of blocks gathers its own sums in registers, and adds the mirror images' terms to y. Colours keep threads apart.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from operator import add

from ust_dist.emit.builder import Builder
from ust_dist.emit.ir import Expr
from ust_dist.emit.schedules import Colours
from ust_dist.emit.terms import Terms
from ust_dist.emit.walk import LevelPlace, LoopStyle

_BLOCK_LEVEL = 1


def _in_lanes(b: Builder, count: int, emit: Callable[[Expr], None]) -> None:
    """Emits something for each number below `count`, in loops over lanes whose lengths are powers of two."""
    done = 0
    while done < count:
        lanes = 1 << (count - done).bit_length() - 1
        with b.loop("n", 0, lanes, role="lanes") as n:
            emit(n + done)
        done += lanes


class BlockRow:
    """The emitter of the terms of one row of blocks and of their mirror images."""

    def __init__(self, direct: Terms, mirror: Terms, rows: LevelPlace, column: Expr, schedule: Colours) -> None:
        """It takes the schedule's number of columns of X, from `column` on."""
        self.b = direct.b
        self._direct = direct
        self._mirror = mirror
        self._rows = rows
        self._column = column
        self._schedule = schedule
        self._height, self._width = (direct.walk.product.structure.block(dimension) for dimension in (0, 1))
        self._scaled = self.b.allocate("scaled_x", direct.dtype, self._height * schedule.columns)
        # With one column the lanes go along a block's row, and each has a sum of its own.
        self._lanes = self._width if schedule.columns == 1 else schedule.columns
        self._acc = direct.sums(self._height * self._lanes, "unrolled" if schedule.columns == 1 else "lanes")

    def emit(self) -> None:
        b = self.b
        direct = self._direct
        columns = self._schedule.columns
        with self._each_element() as (within, k, element):
            b.assign(self._scaled[within * columns + k], direct.scale(direct.x[element]))
        add_block = self._add_for_one_column if columns == 1 else self._add_for_columns
        direct.walk.descend(self._rows, add_block, LoopStyle(prefetch=self._schedule.prefetch, until=_BLOCK_LEVEL + 1))
        with self._each_element() as (within, k, element):
            sums = [self._acc[within * self._lanes + k + n] for n in range(self._lanes // columns)]
            direct.add_to_y(element, reduce(add, sums))

    @contextmanager
    def _each_element(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Emits loops over the rows and the columns of X, and yields both numbers with their place in x and y."""
        b = self.b
        with b.loop("within", 0, self._height, role="unrolled") as within:
            start = self._direct.output(self._direct.walk.in_tile(self._rows, within))
            with b.loop("k", 0, self._schedule.columns, role="lanes") as k:
                yield within, k, start + self._column + k

    def _starts(self, block: LevelPlace) -> tuple[Expr, Expr]:
        """A block's first slot, and its first column."""
        first = self.b.index("first", block.position * (self._height * self._width))
        return first, self.b.index("col", block.known[self._direct.walk.levels[_BLOCK_LEVEL].expression] * self._width)

    def _add_for_one_column(self, block: LevelPlace) -> None:
        b = self.b
        direct = self._direct
        first, col = self._starts(block)

        def add_column(n: Expr) -> None:
            element = (col + n) * direct.width + self._column
            slots = [first + (row * self._width) + n for row in range(self._height)]
            operand = b.let("operand", direct.x[element])
            for row, slot in enumerate(slots):
                b.add(self._acc[n + row * self._width], direct.value(slot) * operand)
            images = (self._mirror.value(slot) * self._scaled[row] for row, slot in enumerate(slots))
            b.add(direct.y[element], reduce(add, images))

        _in_lanes(b, self._width, add_column)

    def _add_for_columns(self, block: LevelPlace) -> None:
        b = self.b
        direct = self._direct
        columns = self._schedule.columns
        first, col = self._starts(block)
        with b.loop("col_within", 0, self._width, role="unrolled") as within:
            start = b.index("from", (col + within) * direct.width + self._column)
            slots = [first + (row * self._width) + within for row in range(self._height)]
            values = [direct.value(slot) for slot in slots]
            images = [self._mirror.value(slot) for slot in slots]
            with b.loop("k", 0, columns, role="lanes") as k:
                operand = b.let("operand", direct.x[start + k])
                for row, value in enumerate(values):
                    b.add(self._acc[k + row * columns], value * operand)
                terms = (image * self._scaled[k + row * columns] for row, image in enumerate(images))
                b.add(direct.y[start + k], reduce(add, terms))
