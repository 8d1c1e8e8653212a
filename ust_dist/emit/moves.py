"""Kernels that go through dense arrays element by element."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np

from ust_dist.emit import ir
from ust_dist.emit.builder import Builder
from ust_dist.emit.ir import INDEX, WORD, Expr
from ust_dist.emit.tracing import Function
from ust_dist.tensor.types import DType, wide

_BLOCK = 256


@contextmanager
def _each_element(b: Builder) -> Iterator[Expr]:
    with b.loop("i", 0, b.scalar("count"), role="parallel") as i:
        yield i


@lru_cache
def scale(dtype: DType, identity: ir.Const | None) -> ir.Kernel:
    b = Builder(_BLOCK)
    beta = b.scalar("beta", dtype)
    y = b.array("y", dtype)
    with b.when(ir.select(beta.equals(1), ir.lift(False, ir.BOOL), ir.lift(True, ir.BOOL))), _each_element(b) as i:
        b.assign(y[i], identity or ir.select(beta.equals(0), beta, beta * y[i]))
    what = "the semiring's identity, unless beta is 1" if identity else "beta * y, without reading y where beta is 0"
    return b.finish("scale", f"y = {what}, in {dtype}")


@lru_cache
def fill(dtype: DType) -> ir.Kernel:
    b = Builder(_BLOCK)
    with _each_element(b) as i:
        b.assign(b.array("y", dtype)[i], b.scalar("value", dtype))
    return b.finish("fill", f"y = value, in {dtype}")


@lru_cache
def transform(source: DType | None, target: DType, function: Function | None) -> ir.Kernel:
    """Returns the kernel for y = function(x, index0, index1, ...), with as many indices as the function takes.

    With no `source`, x is y itself.
    """
    b = Builder(_BLOCK)
    y = b.array("y", target)
    with _each_element(b) as i:
        value: Expr = (y if source is None else b.array("x", source))[i]
        if function:
            b.declare(function.constants)
            indices = (b.array(f"index{n}", INDEX)[i] for n in range(len(function.parameters) - 1))
            value = function(b.let("value", ir.cast(value, function.parameters[0].dtype)), *indices)
        b.assign(y[i], value)
    operand = "y" if source is None else "x"
    return b.finish("transform", f"y = {f'f({operand})' if function else operand}, in {target}")


@lru_cache
def take(dtype: DType, many_columns: bool) -> ir.Kernel:
    b = Builder(_BLOCK)
    x = b.array("x", dtype)
    y = b.array("y", dtype)
    index = b.array("index", INDEX)
    columns = b.scalar("columns") if many_columns else 1
    with _each_element(b) as i:
        b.assign(y[i], x[index[i // columns] * columns + i % columns])
    return b.finish("take", f"y = the rows of x that index lists, in {dtype}")


@lru_cache
def take_or_zero(source: DType, target: DType, index_dtype: DType) -> ir.Kernel:
    b = Builder(_BLOCK)
    x = b.array("x", source)
    y = b.array("y", target)
    with _each_element(b) as i:
        place = b.index("place", b.array("index", index_dtype)[i])
        b.assign(y[i], ir.select(place < 0, 0, ir.cast(x[place], target)))
    return b.finish("take_or_zero", f"y = the elements of x that index lists, or 0 where it is negative, in {target}")


def _count_if(b: Builder, condition: Expr) -> None:
    with b.when(condition):
        old = ir.Var(INDEX, "old")
        b.atomically(b.array("found", INDEX)[0], old, old + b.variable("one", ir.lift(1)))


@lru_cache
def count_differences(left: DType, right: DType) -> ir.Kernel:
    b = Builder(_BLOCK)
    with _each_element(b) as i:
        _count_if(b, b.array("x", left)[i].differs(b.array("y", right)[i]))
    return b.finish("count_differences", "Adds to found the number of places in which x and y differ, on a GPU")


@lru_cache
def count_unequal_pairs(dtype: DType, index_dtype: DType) -> ir.Kernel:
    b = Builder(_BLOCK)
    x = b.array("x", dtype)
    with _each_element(b) as i:
        left, right = (b.let(f"{name}_value", x[b.array(name, index_dtype)[i]]) for name in ("left", "right"))
        _count_if(b, left.real.differs(right.real) | left.imag.differs(right.imag))
    return b.finish("count_unequal_pairs", "Adds to found how often x[left] and x[right] differ, on a GPU")


@lru_cache
def fold(dtype: DType, operation: str) -> ir.Kernel:
    """Returns the kernel in which y[i] combines x[i], x[i + count] and so on, by "add", "minimum" or "maximum"."""
    b = Builder(_BLOCK)
    x = b.array("x", dtype)
    result = np.dtype(np.int64) if operation == "add" else wide(dtype)
    count = b.scalar("count")
    with _each_element(b) as i:
        total = b.variable("total", ir.cast(x[i], result))
        with b.loop("n", 1, (b.scalar("length") - i + count - 1) // count, unroll=4) as n:
            value = b.let("value", ir.cast(x[i + n * count], result))
            if operation == "add":
                b.add(total, value)
            else:
                beyond = value < total if operation == "minimum" else value > total
                b.assign(total, ir.select(beyond | value.differs(value), value, total))
        b.assign(b.array("y", result)[i], total)
    return b.finish("fold", f"y = the {operation} of every count-th element of x, in {result}")


def split_mix(b: Builder, seed: Expr) -> Expr:
    """Emits SplitMix64 of a uint64, and returns its result."""
    word = seed.dtype

    def constant(value: int) -> Expr:
        return ir.cast(ir.lift(value - (value >> 63 << 64)), word)

    def mixed(z: Expr, shift: int) -> Expr:
        return ir.Binary(word, "^", z, ir.Binary(word, ">>", z, ir.lift(shift)))

    z = b.let("z", seed * constant(0x9E3779B97F4A7C15))
    z = b.let("z", mixed(z, 30) * constant(0xBF58476D1CE4E5B9))
    z = b.let("z", mixed(z, 27) * constant(0x94D049BB133111EB))
    return mixed(z, 31)


@lru_cache
def noise() -> ir.Kernel:
    """Returns the kernel that gives SplitMix64 of 4 (first + i) + stream + 1, as a float from -1 to 1."""
    b = Builder(_BLOCK)
    with _each_element(b) as i:
        seed = (b.scalar("first") + i) * 4 + b.scalar("stream") + 1
        odd = ir.cast(ir.Binary(WORD, "|", split_mix(b, ir.cast(seed, WORD)), ir.lift(1, WORD)), INDEX)
        b.assign(b.array("y", np.dtype(float))[i], ir.cast(odd, np.dtype(float)) * 2.0**-63)
    return b.finish("noise", "y = random numbers from -1 to 1, each of which depends on its row alone")


@lru_cache(maxsize=256)
def combine(function: Function, operands: tuple[tuple[str, DType], ...], dtype: DType) -> ir.Kernel:
    """Returns the kernel for y = function(x0, x1, ...).

    Each operand is given by its type and by how it is broadcast: "per_element", "per_row", "per_column", "scalar", or
    "in_place" if it is y itself.
    """
    b = Builder(_BLOCK)
    y = b.array("y", dtype)
    with _each_element(b) as i:
        values: list[Expr] = []
        for number, (mode, kind) in enumerate(operands):
            if mode in ("in_place", "scalar"):
                values.append(y[i] if mode == "in_place" else b.scalar(f"x{number}", kind))
                continue
            index: Expr = i
            if mode != "per_element":
                index = i // b.scalar("columns") if mode == "per_row" else i % b.scalar("columns")
            values.append(b.array(f"x{number}", kind)[index])
        b.declare(function.constants)
        b.assign(y[i], function(*values))
    return b.finish("combine", f"y = f({', '.join(f'x{n}' for n in range(len(operands)))}), in {dtype}")
