"""The functions that a kernel may call, beside `range`, `min`, `max` and traced functions.

A kernel may use assignments, `if`, `while` and `for`. A variable lives in the block that first assigns it. Integers are
64-bit once they have a name, and `//` and `%` are for numbers that are not negative.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar

import numpy as np

from ust_dist.emit import ir
from ust_dist.tensor.types import DType

F = TypeVar("F", bound=Callable[..., Any])

INLINED: set[Callable[..., Any]] = set()


def inline(function: F) -> F:
    """Marks a function whose body is translated in the place of each call.

    It may return only as the last thing that it does. If it is a generator, the body of the calling loop takes the
    place of each `yield`.
    """
    INLINED.add(function)
    return function


@cache
def syntax_of(function: Callable[..., Any]) -> ast.FunctionDef:
    lines, first = inspect.getsourcelines(function)
    (definition,) = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1).body
    assert isinstance(definition, ast.FunctionDef)
    return definition


def parallel(count: int) -> Iterable[int]:
    """The numbers below `count`, shared out among the threads. A kernel has one such loop, with no other around it."""
    return range(count)


def lanes(count: int) -> Iterable[int]:
    """The numbers below a fixed `count`, for a loop whose iterations a CPU may run in one vector instruction."""
    return range(count)


def local_array(dtype: DType, length: int) -> Any:
    """An array of a fixed length that belongs to one thread. Its elements have no values yet."""
    return np.empty(length, dtype)


def cast(value: Any, dtype: DType) -> Any:
    return ir.cast(value, dtype)


def magnitude(value: Any) -> Any:
    """The absolute value of a real or complex number."""
    if value.dtype.kind == "c":
        return ir.Call(value.real.dtype, "hypot", (value.real, value.imag))
    return ir.Call(value.dtype, "fabs", (value,))


def bit(place: Any) -> Any:
    """A 64-bit word in which only one bit is set."""
    return ir.Binary(ir.WORD, "<<", ir.Cast(ir.WORD, ir.lift(1)), ir.lift(place))


def lowest_bit(word: Any) -> Any:
    """The place of the lowest set bit of a word that is not 0. It is for CPUs only."""
    return ir.Call(ir.INDEX, "lowest_bit", (word,))


def thread_number() -> Any:
    """The number of the thread that runs this, from 0. It is for CPUs only."""
    return ir.Call(ir.INDEX, "thread_number", ())
