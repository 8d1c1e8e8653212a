"""The language of fused solver steps: vector updates, sums and scalar arithmetic, written as assignments.

A vector's symbol stands for each of its elements in turn. A vector may hold several systems, as its columns or its
batches, and a scalar's symbol then stands for the value that belongs to the element's system.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from ust_dist.emit import ir
from ust_dist.emit.ir import INDEX, Buffer, Expr, ExprLike, Load, Var
from ust_dist.tensor.types import DType

SCALAR = np.dtype(np.float64)
ELEMENT, ROW, SYSTEM = (Var(INDEX, name) for name in ("i", "row", "system"))
ELEMENTS = Var(INDEX, "elements")
"""How many a vector has on this rank."""

Assignments = Mapping[Any, ExprLike]
"""The targets are vectors, scalars and Vars."""


@dataclass(frozen=True)
class Sum(Expr):
    """The sum of `term` over all elements of a system, on all ranks."""

    term: Expr


def vector(name: str, dtype: DType, shared: bool = False) -> Load:
    """Returns the symbol of a vector. A `shared` one has one column, which serves all."""
    return Buffer(name, dtype)[ROW if shared else ELEMENT]


def scalar(name: str, dtype: DType = SCALAR) -> Load:
    return Buffer(name, dtype)[SYSTEM]


@dataclass(frozen=True)
class Family:
    """A set of vectors or scalars, of which one is chosen by a number that is known only when the step runs."""

    buffer: Buffer
    length: int
    vectors: bool

    def __getitem__(self, number: ExprLike) -> Load:
        index = ir.cast(number, INDEX)
        return self.buffer[index * ELEMENTS + ELEMENT if self.vectors else SYSTEM * self.length + index]


def inner(left: Expr, right: Expr) -> Sum:
    """The sum of conj(left) * right, always in double precision."""
    wide = np.result_type(left.dtype, right.dtype, SCALAR)
    return Sum(wide, ir.cast(left, wide).conj() * ir.cast(right, wide))


def dot(left: Expr, right: Expr) -> Sum:
    """The real part of `inner`."""
    whole = inner(left, right)
    return Sum(SCALAR, ir.cast(left, whole.dtype).abs2() if left == right else whole.term.real)


def sqrt(value: Expr) -> Expr:
    return ir.Call(value.dtype, "sqrt", (value,))


def nodes(expr: object) -> Iterator[Expr]:
    """Yields an expression, or those in a tuple, with all their parts. Anything else yields nothing."""
    if isinstance(expr, tuple):
        for part in expr:
            yield from nodes(part)
    elif isinstance(expr, Expr):
        yield expr
        yield from nodes(tuple(getattr(expr, field.name) for field in fields(expr)))


@dataclass(frozen=True)
class Assignment:
    """An assignment to a vector, a scalar, or a Var that names an element's value within one pass."""

    target: Load | Var
    value: Expr

    @cached_property
    def to_vector(self) -> bool:
        return isinstance(self.target, Var) or ELEMENT in nodes(self.target.index)

    @property
    def in_sweep(self) -> bool:
        return self.to_vector or isinstance(self.value, Sum)


@dataclass(frozen=True)
class StepLoop:
    """A loop in a step, which runs its body for each value of `variable` below `count`, at most `most` times."""

    variable: Var
    count: Expr
    most: int
    body: tuple["Assignment | StepLoop", ...]


StepItem = Assignment | StepLoop


def items(parts: Iterable[Assignments | StepLoop]) -> tuple[StepItem, ...]:
    found: list[StepItem] = []
    for part in parts:
        if isinstance(part, StepLoop):
            found.append(part)
        else:
            found += (Assignment(target, ir.lift(value, target.dtype)) for target, value in part.items())
    return tuple(found)


def each(variable: Var, count: Expr, most: int, *parts: Assignments | StepLoop) -> StepLoop:
    return StepLoop(variable, ir.cast(count, INDEX), most, items(parts))


def only_if(condition: Expr, *parts: Assignments) -> StepLoop:
    """Assignments that are made in the systems that meet a condition. The others do not touch their vectors."""
    return each(Var(INDEX, "once"), condition, 1, *parts)


def assignments(body: Iterable[StepItem]) -> Iterator[Assignment]:
    for item in body:
        yield from assignments(item.body) if isinstance(item, StepLoop) else [item]


@dataclass(frozen=True)
class Step:
    """A list of assignments that are fused into one pass over the vectors.

    Items are carried out in order, except that scalars change only after all vectors have. Nothing is assigned in a
    system whose scalars fail `condition`.
    """

    name: str
    body: tuple[StepItem, ...]
    condition: Expr | None = None

    @cached_property
    def slots(self) -> tuple[dict[Assignment, Expr], int]:
        """Where each sum lies among a system's real sums, and how many those are."""
        places = dict[Assignment, Expr]()
        width = 0
        for item in self.body:
            number, most = (item.variable, item.most) if isinstance(item, StepLoop) else (ir.lift(0), 1)
            for summed in (each for each in assignments([item]) if isinstance(each.value, Sum)):
                parts = 1 + (summed.value.dtype.kind == "c")
                places[summed] = number * parts + width
                width = width + parts * most
        return places, width

    @property
    def width(self) -> int:
        return self.slots[1]
