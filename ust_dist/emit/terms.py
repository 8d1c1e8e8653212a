"""The arithmetic of a product kernel: what a slot adds to y, and how sums are formed and stored."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce

from ust_dist.emit import ir
from ust_dist.emit.ir import Buffer, Expr, ExprLike, Load
from ust_dist.emit.walk import LevelPlace, Walk

StoreFunction = Callable[[Load, Expr], None]


def is_nan(value: Expr) -> Expr:
    return (
        value.real.differs(value.real) | value.imag.differs(value.imag)
        if value.dtype.kind == "c"
        else value.differs(value)
    )


class Terms:
    """The terms of one walk over a tensor, and the sums that they go into."""

    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        self.b = walk.b
        self.operation = walk.product.operation
        self.dtype = self.operation.dtype
        self.algebra = self.operation.algebra
        self.x = self.b.array("x", self.dtype)
        self.y = self.b.array("y", self.dtype)
        self.width = self.b.scalar("columns") if self.operation.many_columns else ir.lift(1)
        for function in self.operation.functions:
            self.b.declare(function.constants)

    @property
    def has_hidden_padding(self) -> bool:
        """Whether padding is multiplied like an entry. That adds nothing, unless x holds an infinity or NaN there."""
        return "present" in self.walk.buffers and not (self.algebra or self.operation.prolog)

    def any_nan(self, acc: Buffer, count: int) -> Expr:
        """Whether one of the first sums is NaN. Opposite infinities may count too."""
        total = reduce(operator.add, (acc[n] for n in range(count)))
        return is_nan(self.b.let("total", total))

    @contextmanager
    def of(
        self, place: LevelPlace, clamp: frozenset[int] = frozenset(), exact: bool = False
    ) -> Iterator[Callable[[ExprLike], Expr]]:
        """Yields the product of the slot at `place` with a column of x. Hidden padding is skipped only if `exact`.

        A slot outside the shape is padding. In the dimensions of `clamp` it has no guard and meets x[0] instead.
        """
        b = self.b
        walk = self.walk
        slot = place.position
        entry = walk.is_entry(place) if exact or not self.has_hidden_padding else None
        with b.when(entry, walk.off_diagonal(place)):
            if self.operation.expression.is_diagonal:
                on_diagonal = walk.coordinate(place, 0).equals(walk.coordinate(place, 1))
                yield lambda column: ir.select(on_diagonal, self.value(slot), 0)
                return
            if not self.operation.expression.operands:
                yield lambda column: ir.cast(self.value(slot), self.dtype)
                return
            start = b.index("from", walk.flat(place, walk.product.source, clamp) * self.width)
            value = self.value(slot)
            multiply = self.algebra.multiply if self.algebra else Expr.__mul__
            yield lambda column: multiply(value, self.x[start + column])

    def value(self, slot: Expr) -> Expr:
        operation = self.operation
        value = self.walk.stored_value(slot)
        value = value.conj() if operation.conjugate else value
        if operation.prolog:
            value = operation.prolog(self.b.let("stored", ir.cast(value, operation.prolog.parameters[0].dtype)))
        stays_real = self.dtype.kind == "c" and value.dtype.kind != "c" and not self.algebra
        return self.b.let("value", ir.cast(value, ir.Const(self.dtype, 0).real.dtype if stays_real else self.dtype))

    def output(self, place: LevelPlace) -> Expr:
        """Where the row of y that belongs to `place` starts."""
        return self.b.index("to", self.walk.flat(place, self.walk.product.output) * self.width)

    def sums(self, count: int, role: ir.Role) -> Buffer:
        acc = self.b.allocate("acc", self.dtype, count)
        with self.b.loop("n", 0, count, role=role) as n:
            self.b.assign(acc[n], self.algebra.identity if self.algebra else 0)
        return acc

    def add(self, total: Load, term: Expr) -> None:
        self.b.assign(total, self.algebra.add(total, self.b.let("term", term)) if self.algebra else total + term)

    def add_masked(self, total: Load, term: Expr, mask: Expr | None) -> None:
        """Adds a term where the mask holds. Elsewhere the term is still computed, but even a NaN is left out."""
        if mask is None:
            self.add(total, term)
            return
        self.b.assign(total, ir.select(mask, total + self.b.let("term", term), total))

    def scale(self, term: Expr) -> Expr:
        return term if self.algebra else self.b.scalar("alpha", self.dtype) * term

    def add_to_y(self, index: Expr, term: Expr, atomic: bool = False) -> None:
        term = self.scale(term)
        if not atomic:
            self.add(self.y[index], term)
            return
        term = self.b.let("term", term)
        old = ir.Var(self.dtype, "old")
        self.b.atomically(self.y[index], old, self.algebra.add(old, term) if self.algebra else old + term)

    def add_lanes(self, total: Load, width: int) -> None:
        self.b.sum_over_lanes(total, width, self.add)

    def store(self, write: Callable[[StoreFunction], None], unless_nan: bool = False, streamed: bool = False) -> None:
        """Run `write` with a function that finishes one element of y. Where beta is 0, y is never read.

        With `unless_nan`, an element whose sum is NaN keeps the old value that beta needs, to be finished later.
        With `streamed`, a y that is not read is written past the cache.
        """
        b = self.b
        beta = self.b.scalar("beta", self.dtype)

        def overwrite(target: Load, total: Expr) -> None:
            b.assign(replace(target, buffer=replace(target.buffer, streamed=streamed)), self.scale(total))

        def fold(target: Load, total: Expr) -> None:
            new = self.algebra.add(target, total) if self.algebra else self.scale(total) + beta * target
            b.assign(target, ir.Call(self.dtype, "unless_nan", (total, new, target)) if unless_nan else new)

        with b.when(beta.equals(0)):
            write(overwrite)
        with b.otherwise():
            write(fold)

    @contextmanager
    def lane_columns(self, lanes: int, columns: int) -> Iterator[Expr]:
        """Emits the loop over the columns of X, and yields a lane's first. Each takes `columns`, `lanes` apart."""
        if not self.operation.many_columns:
            yield ir.lift(0)
            return
        with self.b.loop("column", self.b.lane, self.width, lanes * columns) as column:
            yield column
