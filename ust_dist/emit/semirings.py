"""Semirings: the user's description, and its form as kernel IR for one type."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ust_dist.emit import ir
from ust_dist.emit.tracing import Function, trace
from ust_dist.errors import InputError
from ust_dist.tensor.types import DType


@dataclass(frozen=True)
class Semiring:
    """An addition and a multiplication of your own, for the `semiring` of a product.

    Both are small Python functions of two numbers, which the product traces into its kernel, or refuses with `Error`.
    Making one is not collective.

    Args:
        add: The addition, which must be associative and commutative.
        multiply: The multiplication, which gets the tensor's entry first.
        identity: The identity of `add`. For integers, an infinite one stands for the type's extreme.
    """

    add: Callable[[Any, Any], Any]
    """The function that combines the terms of a row."""
    multiply: Callable[[Any, Any], Any]
    """The function that makes a term from an entry and an element of the operand."""
    identity: complex
    """The result of a row without entries."""


@dataclass(frozen=True)
class Algebra:
    """A semiring other than plus-times, in one type."""

    name: str
    add: Function
    multiply: Function
    identity: ir.Const

    @property
    def absorbs(self) -> bool:
        """Whether it is known that an operand equal to the identity adds nothing, whatever the finite entry."""
        return self.name in NAMED and self.name != "max_times"

    def for_addition(self) -> "Algebra":
        """The algebra with this addition in which a product is its second factor, whatever the first."""
        parameters = self.multiply.parameters
        return replace(self, multiply=Function(parameters, parameters[1]))


NAMED = {
    "min_plus": Semiring(np.minimum, np.add, math.inf),
    "max_plus": Semiring(np.maximum, np.add, -math.inf),
    "max_times": Semiring(np.maximum, np.multiply, -math.inf),
    "max_min": Semiring(np.maximum, np.minimum, -math.inf),
    "or_and": Semiring(np.logical_or, np.logical_and, False),
}
NAMES = ("plus_times", *NAMED)


def check_semiring(semiring: object) -> None:
    if not isinstance(semiring, Semiring) and not (isinstance(semiring, str) and semiring in NAMES):
        raise InputError(f"The semiring {semiring!r} is not a Semiring or one of {', '.join(NAMES)}.")


def algebra(semiring: str | Semiring, dtype: DType) -> Algebra | None:
    """Returns a semiring traced for one type, or None for plus-times on numbers.

    On booleans plus-times is or-and, as in NumPy.
    """
    if semiring == "plus_times" and dtype != ir.BOOL:
        return None
    name = "or_and" if semiring == "plus_times" else semiring if isinstance(semiring, str) else "custom"
    if name in NAMED and dtype.kind == "c":
        raise InputError(f"{name} compares values, and complex numbers have no order.")
    given = semiring if isinstance(semiring, Semiring) else NAMED[name]
    identity = _constant(given.identity, dtype)
    add = _trace_in_type(given.add, dtype, "addition")
    multiply = _trace_in_type(given.multiply, dtype, "multiplication")
    if name in ("min_plus", "max_plus") and dtype.kind == "i":  # the extreme stands for infinity, so it absorbs
        a, b = multiply.parameters
        total = ir.select(a.equals(identity) | b.equals(identity), identity, ir.Call(dtype, "saturated_sum", (a, b)))
        multiply = replace(multiply, body=total)
    return Algebra(name, add, multiply, identity)


def operation_type(semiring: str | Semiring, dtype: DType) -> DType:
    """The type in which a semiring works on operands of `dtype`."""
    if semiring == "or_and":
        return ir.BOOL
    if isinstance(semiring, str):
        return np.dtype(np.int32) if dtype == ir.BOOL and semiring != "plus_times" else dtype
    product = trace(semiring.multiply, [dtype, dtype], "multiplication").body.dtype
    total = trace(semiring.add, [product, product], "addition").body.dtype
    return np.result_type(dtype, product, total)


def _trace_in_type(function: Callable[..., Any], dtype: DType, role: str) -> Function:
    traced = trace(function, [dtype, dtype], role)
    if not np.can_cast(traced.body.dtype, dtype, "same_kind"):
        raise InputError(f"The semiring's {role} gives {traced.body.dtype}, but the compute type is {dtype}.")
    return replace(traced, body=ir.cast(traced.body, dtype))


def _constant(value: object, dtype: DType) -> ir.Const:
    if not isinstance(value, int | float | complex | np.generic):
        raise InputError(f"The semiring's identity must be a number, not {value!r}.")
    if dtype.kind == "i" and value in (math.inf, -math.inf):
        return ir.Const(dtype, np.iinfo(dtype).max if value == math.inf else np.iinfo(dtype).min)
    try:
        held = dtype.type(value).item()
    except (OverflowError, TypeError, ValueError):
        held = None
    if held is None or (dtype.kind in "bi" and held != value):
        raise InputError(f"The semiring's identity {value!r} is not a value of {dtype}. Choose another compute_type.")
    return ir.Const(dtype, held)
