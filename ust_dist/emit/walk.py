"""Turns a format's levels into loops. Every product schedule is built from these pieces."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from ust_dist.emit import ir
from ust_dist.emit.builder import Builder
from ust_dist.emit.ir import Expr, ExprLike
from ust_dist.emit.product import TABLE, Nest, Product
from ust_dist.tensor.expressions import Expression, recover
from ust_dist.tensor.levels import Level, LevelArrays
from ust_dist.tensor.symmetry import IMAGE_ARRAYS

_CACHE_LINE = 64


@dataclass(frozen=True)
class LevelPlace:
    """A position in level `depth`, with the coordinates fixed so far. The root is above level 0."""

    depth: int = -1
    position: Expr = field(default_factory=lambda: ir.lift(0))
    known: Mapping[Expression, Expr] = field(default_factory=dict)
    mask: Expr | None = None
    """Whether the slot counts, where no branch has settled that. If it does not, it is still safe to read."""

    def with_coordinate(self, expression: Expression, value: Expr) -> "LevelPlace":
        return replace(self, known={**self.known, expression: value})


@dataclass(frozen=True)
class LoopStyle:
    """The options with which the loops below a place are written."""

    unchecked: frozenset[int] = frozenset()
    """Dimensions that may lie outside the shape and have no guard yet."""
    lanes: int = 1
    """The lanes that share the next loop."""
    unroll: int = 1
    prefetch: int = 0
    vectorise: bool = False
    """Whether the iterations of a loop over a tile write different sums."""
    at_edge: bool = False
    rare: bool = False
    """Whether the loops seldom run, so that none is worth unrolling."""
    masked: bool = False
    """Whether a format of whole diagonals gives its slots a mask, in the place of the branches around them."""
    until: int | None = None
    """How many levels to walk, if not all."""


def axis_names(ndim: int) -> list[str]:
    return [*(f"batch{dimension}" for dimension in range(ndim - 2)), "row", "col"][-ndim:]


def extent_names(ndim: int) -> list[str]:
    return [f"{name}s" if name in ("row", "col") else f"{name}_count" for name in axis_names(ndim)]


class Walk:
    """The emitter of the loops that go through the levels of a tensor."""

    def __init__(self, b: Builder, product: Product, nest: Nest, streamed: bool = False) -> None:
        self.b = b
        self.product = product
        self.nest = nest
        self.levels = product.structure.levels
        self.extents = [b.scalar(name) for name in extent_names(product.structure.ndim)]
        values = "codes" if product.structure.dictionary else "narrow" if product.structure.narrow else "values"
        self._per_slot = (values, *IMAGE_ARRAYS, f"crd{len(self.levels) - 1}")
        self.buffers = {
            name: b.array(name, dtype, streamed and name in self._per_slot) for name, dtype in product.array_types
        }

    def hold_table(self) -> None:
        """Copy a small dictionary to where a compiler can keep it in vector registers."""
        values = self.buffers["values"]
        last = self.b.scalar("distinct") - 1
        self.buffers["values"] = table = self.b.allocate("table", values.dtype, TABLE, used=self.product.table)
        with self.b.loop("code", 0, TABLE) as code:
            self.b.assign(table[code], values[ir.minimum(code, last)])

    def _name(self, expression: Expression) -> str:
        if not expression.dimensions or expression.is_diagonal:
            return "diagonal" if expression.is_diagonal else "slot"
        axis = axis_names(len(self.extents))[expression.dimension]
        return {"": axis, "//": f"{axis}_block", "%": f"{axis}_within"}[expression.operator]

    def arrays(self, depth: int) -> LevelArrays:
        expression = self.levels[depth].expression
        size: ExprLike = expression.operand
        if expression.operator in ("", "//"):
            divisor = expression.operand or 1
            size = (self.extents[expression.dimension] + (divisor - 1)) // divisor
        return LevelArrays(size, self.buffers.get(f"pos{depth}"), self.buffers.get(f"crd{depth}"))

    def first(self, depth: int, parent: Expr) -> Expr:
        return ir.cast(self.levels[depth].first(self.arrays(depth), parent), ir.INDEX)

    def enter(self, number: Expr) -> LevelPlace:
        """The place of one of the things that the nest shares out."""
        if self.nest.located and self.nest.tiles:
            return LevelPlace().with_coordinate(replace(self.nest.tiles[0], operator="//"), number)
        if self.nest.located:
            rows = [Expression("", dimension) for dimension in self.product.output]
            return self._digits(LevelPlace(), number, rows, [self.extents[row.dimension] for row in rows])
        known = self.product.structure.enter(self.nest.lead, number, self.arrays)
        named = {e: self.b.index(self._name(e), known[e]) for e in reversed(known) if e.dimensions}
        return LevelPlace(self.nest.lead - 1, number if self.nest.lead else ir.lift(0), named)

    def in_tile(self, place: LevelPlace, number: Expr) -> LevelPlace:
        return self._digits(place, number, self.nest.tiles, [tile.operand for tile in self.nest.tiles])

    def tile_number(self, place: LevelPlace) -> Expr:
        number = ir.lift(0)
        for tile in self.nest.tiles:
            number = number * tile.operand + place.known[tile]
        return number

    def _digits(
        self, place: LevelPlace, number: Expr, digits: Sequence[Expression], sizes: Sequence[ExprLike]
    ) -> LevelPlace:
        for at in reversed(range(len(digits))):
            place = place.with_coordinate(
                digits[at], self.b.index(self._name(digits[at]), number % sizes[at] if at else number)
            )
            number = number // sizes[at]
        return place

    def child(self, parent: LevelPlace, position: Expr, previous: ir.Var | None = None) -> LevelPlace:
        """The place at `position` in the level below `parent`. `previous` is a sequential level's last coordinate."""
        depth = parent.depth + 1
        level = self.levels[depth]
        place = LevelPlace(depth, position, parent.known)
        if not level.expression.dimensions:
            return place
        coordinate = level.coordinate(self.arrays(depth), parent.position, position)
        if previous:
            self.b.add(previous, ir.cast(coordinate, ir.INDEX) + 1)
        return place.with_coordinate(
            level.expression, previous or self.b.index(self._name(level.expression), coordinate)
        )

    def descend(self, place: LevelPlace, visit: Callable[[LevelPlace], None], style: LoopStyle) -> None:
        """Visit every slot under `place` that lies inside the shape."""
        if style.unchecked and self._guard(place, visit, style):
            return
        b = self.b
        depth = place.depth + 1
        if depth == (len(self.levels) if style.until is None else style.until):
            visit(place)
            return
        level = self.levels[depth]
        if level.single:
            self.descend(self.child(place, place.position), visit, style)
            return
        first = self.first(depth, place.position)
        if level.full and (tile := self._virtual_tile(place)):
            self._across_tile(place, tile, visit, style)
            return
        if level.full and (coordinate := self._locate(place, level.expression)):
            if place.mask and level.expression.dimension in self.product.source:
                coordinate = ir.select(place.mask, coordinate, 0)
            self.descend(replace(place, depth=depth, position=b.index(f"p{depth}", first + coordinate)), visit, style)
            return
        lane = b.lane if style.lanes > 1 else 0
        below = replace(style, lanes=1, unroll=1)
        if level.full:
            role = self._role(depth, style)
            name = self._name(level.expression)
            with b.loop(name, lane, self.arrays(depth).size, style.lanes, role, style.unroll) as within:
                self.descend(place.with_coordinate(level.expression, within), visit, below)
            return
        stop = b.index(f"end{depth}", self.first(depth, place.position + 1))
        if 1 < self.product.block_width(self.nest) <= style.lanes:
            self._across_blocks(place, first, stop, visit, style)
            return
        slots = self.fixed_slots(depth)
        previous = b.variable(self._name(level.expression), ir.lift(-1)) if level.sequential else None
        if style.prefetch and slots == 1:
            self.prefetch(first, 16, style.prefetch)
        with b.loop(f"p{depth}", first + lane, stop, style.lanes, unroll=style.unroll) as position:
            if style.prefetch and slots > 1:
                self.prefetch(position * slots, slots, style.prefetch)
            child = self.child(place, position, previous)
            if style.masked:
                self.descend(self._with_mask(child, style), visit, replace(below, unchecked=frozenset()))
                return
            with b.when(child.known[level.expression].differs(0) if level == self._diagonals else None):
                self.descend(child, visit, below)

    def _with_mask(self, place: LevelPlace, style: LoopStyle) -> LevelPlace:
        """Adds the mask to the place of a diagonal: its slot must lie inside the shape, and not mirror itself."""
        coords = recover(place.known)
        conditions = [self._between(d, coords[d], coords[d]) for d in sorted(style.unchecked)]
        if self._diagonals:
            conditions.append(place.known[self._diagonals.expression].differs(0))
        elif self.product.mirroring:
            conditions.append(coords[0].differs(coords[1]))
        return replace(place, mask=self.b.let("counts", reduce(operator.and_, conditions)))

    def _across_blocks(
        self, place: LevelPlace, first: Expr, stop: Expr, visit: Callable[[LevelPlace], None], style: LoopStyle
    ) -> None:
        """Shares out the blocks from `first` to `stop`, with a lane for each slot of a block's row.

        So neighbouring lanes read neighbouring values. Lanes that would not fill a row stay idle.
        """
        b = self.b
        width = self.product.block_width(self.nest)
        last = self.levels[-1].expression
        blocks = style.lanes // width
        within = b.index(self._name(last), b.lane % width)
        with (
            b.when(b.lane < blocks * width if style.lanes % width else None),
            b.loop(f"p{place.depth + 1}", first + b.lane // width, stop, blocks, unroll=style.unroll) as position,
        ):
            block = self.child(place, position).with_coordinate(last, within)
            self.descend(block, visit, replace(style, lanes=1, unroll=1))

    @property
    def _diagonals(self) -> Level | None:
        """The level at which a mirroring walk can skip the main diagonal as a whole."""
        if not self.product.mirroring or self.product.structure.sorting:
            return None
        return next((level for level in self.levels if level.expression.operator == "-" and not level.single), None)

    def is_entry(self, place: LevelPlace) -> Expr | None:
        """Whether the slot at `place` is no padding, or None if there is no padding."""
        present = self.buffers.get("present")
        slot = place.position
        return ir.Binary(ir.BOOL, "&", present[slot // 8], ir.binary(">>", 128, slot % 8)) if present else None

    def stored_value(self, slot: Expr) -> Expr:
        if self.product.structure.narrow:
            return ir.cast(self.buffers["narrow"][slot], self.buffers["values"].dtype)
        if self.product.structure.dictionary:
            slot = self.buffers["codes"][slot] if "codes" in self.buffers else ir.lift(0)
        value = self.buffers["values"][slot]
        if self.product.reads_images and "corrections" in self.buffers:
            return ir.Call(value.dtype, "corrected", (value, self.buffers["corrections"][slot]))
        return self.buffers["images"][slot] if self.product.reads_images and "images" in self.buffers else value

    def later_coordinate(self, place: LevelPlace, dimension: int, slot: Expr) -> Expr | None:
        """The coordinate that a later slot has if it is in the same row, or None unless slots store their own."""
        for depth, level in enumerate(self.levels):
            crd = self.buffers.get(f"crd{depth}")
            is_last = all(below.single for below in self.levels[depth + 1 :])
            if not (crd and is_last and level.expression.dimension == dimension and not level.sequential):
                continue
            if level.coordinate(self.arrays(depth), slot, slot) == crd[slot]:
                stored = ir.cast(crd[slot], ir.INDEX)
                later: Expr = recover(place.with_coordinate(level.expression, stored).known)[dimension]
                return later
        return None

    def off_diagonal(self, place: LevelPlace) -> Expr | None:
        """The condition that a slot must still meet to have a mirror image, or None if there is none."""
        if not self.product.mirroring or place.mask or (self._diagonals and self.nest.located):
            return None
        return self.coordinate(place, 0).differs(self.coordinate(place, 1))

    def _virtual_tile(self, place: LevelPlace) -> Expression | None:
        """The rows that a located nest takes together, until their loop has been opened."""
        return next((tile for tile in self.nest.tiles if self.nest.located and tile not in place.known), None)

    def _across_tile(
        self, place: LevelPlace, tile: Expression, visit: Callable[[LevelPlace], None], style: LoopStyle
    ) -> None:
        depth = place.depth + 1
        if style.prefetch and not self.product.mirroring:  # the mirror image is read again from the cache
            start = self._locate(place.with_coordinate(tile, ir.lift(0)), self.levels[depth].expression)
            assert start is not None
            self.prefetch(self.first(depth, place.position) + start, tile.operand, style.prefetch)
        role: ir.Role = "serial" if style.at_edge else "lanes" if style.vectorise else "unrolled"
        with self.b.loop(self._name(tile), 0, tile.operand, role=role) as within:
            self.descend(place.with_coordinate(tile, within), visit, style)

    def _locate(self, place: LevelPlace, expression: Expression) -> Expr | None:
        if expression in place.known:
            return place.known[expression]
        coords = recover(place.known)
        located: Expr | None = expression.evaluate(coords) if expression.dimension in coords else None
        return located

    def _role(self, depth: int, style: LoopStyle) -> ir.Role:
        level = self.levels[depth]
        if not level.fixed_size or style.lanes > 1 or style.rare:
            return "serial"
        innermost = all(below.single for below in self.levels[depth + 1 :])
        wide = level.fixed_size >= 4 and level.expression in self.nest.tiles
        return "lanes" if style.vectorise and innermost and wide else "unrolled"

    def fixed_slots(self, depth: int) -> int:
        """The slots under each position of a level, or 0 if that varies."""
        return math.prod(1 if level.single else level.fixed_size or 0 for level in self.levels[depth + 1 :])

    def prefetch(self, slot: Expr, count: int, distance: int) -> None:
        """Emits prefetches of the arrays of so many slots, which lie `distance` after `slot`."""
        for buffer in (self.buffers[name] for name in self._per_slot if name in self.buffers):
            for offset in range(0, count, _CACHE_LINE // buffer.dtype.itemsize):
                self.b.emit(ir.Prefetch(buffer[slot + (distance + offset)]))

    def _guard(self, place: LevelPlace, visit: Callable[[LevelPlace], None], style: LoopStyle) -> bool:
        """Check the unchecked dimensions here if that is possible, and descend. One check clears a whole block."""
        below = [level.expression for level in self.levels[place.depth + 1 :] if level.fixed_size]
        below += filter(None, [self._virtual_tile(place)])
        low = recover({e: ir.lift(0) for e in below} | dict(place.known))
        high = recover({e: ir.lift(e.operand - 1) for e in below} | dict(place.known))
        if not style.unchecked <= low.keys():
            return False
        exact = all(low[dimension] == high[dimension] for dimension in style.unchecked)
        if style.at_edge and not exact:
            return False
        with self.b.when(*(self._between(d, low[d], high[d]) for d in sorted(style.unchecked))):
            self.descend(place, visit, replace(style, unchecked=frozenset()))
        if not exact:
            with self.b.otherwise():
                self.descend(place, visit, replace(style, at_edge=True, prefetch=0))
        return True

    def _between(self, dimension: int, one: Expr, other: Expr) -> Expr:
        """Whether two corners of a block lie inside the shape. Under a sum, `one` may be the higher."""
        operators = {level.expression.operator for level in self.levels}
        extent = self.extents[dimension]
        if "+" in operators and one != other:
            return (one >= 0) & (one < extent) & (other >= 0) & (other < extent)
        return (one >= 0) & (other < extent) if operators & {"+", "-"} else other < extent

    def inside(self, place: LevelPlace, dimensions: Sequence[int]) -> list[Expr]:
        """The conditions that some coordinates lie inside the shape, for those that might not."""
        coords = recover(place.known)
        return [self._between(d, coords[d], coords[d]) for d in dimensions if d in self.nest.overhanging]

    def coordinate(self, place: LevelPlace, dimension: int, clamp: bool = False) -> Expr:
        """A dimension's coordinate as the user counts it. It must lie inside the shape, or be clamped."""
        stored: Expr = recover(place.known)[dimension]
        if place.mask and dimension in self.product.source:
            stored = ir.select(place.mask, stored, 0)
        elif clamp:
            stored = self.b.index(axis_names(len(self.extents))[dimension], stored)
            stored = ir.select(self._between(dimension, stored, stored), stored, 0)
        sorting = self.product.structure.sorting
        if not (sorting and sorting.dimension == dimension):
            return stored
        size = self.product.structure.block(dimension)
        block = place.known.get(Expression("//", dimension, size))
        if block is None or sorting.window % size or place.mask or clamp:
            return stored - stored % sorting.window + self.buffers["order"][stored]
        return block // (sorting.window // size) * sorting.window + self.buffers["order"][stored]

    def flat(self, place: LevelPlace, dimensions: Sequence[int], clamp: frozenset[int] = frozenset()) -> Expr:
        """The row of a dense array over some dimensions."""
        row = ir.lift(0)
        for dimension in dimensions:
            row = row * self.extents[dimension] + self.coordinate(place, dimension, dimension in clamp)
        return row
