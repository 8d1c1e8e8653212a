"""The kernel IR: typed expressions, which Python's operators build, and a handful of statements."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Union

import numpy as np

from ust_dist.tensor.types import DType

INDEX = np.dtype(np.int64)
BOOL = np.dtype(bool)
WORD = np.dtype(np.uint64)

ExprLike = Union["Expr", int, float]


@dataclass(frozen=True)
class Expr:
    """A typed expression. Python's operators build larger ones."""

    dtype: DType

    def __add__(self, other: ExprLike) -> Expr:
        return binary("+", self, other)

    def __radd__(self, other: ExprLike) -> Expr:
        return binary("+", other, self)

    def __sub__(self, other: ExprLike) -> Expr:
        return binary("-", self, other)

    def __rsub__(self, other: ExprLike) -> Expr:
        return binary("-", other, self)

    def __mul__(self, other: ExprLike) -> Expr:
        return binary("*", self, other)

    def __rmul__(self, other: ExprLike) -> Expr:
        return binary("*", other, self)

    def __truediv__(self, other: ExprLike) -> Expr:
        return binary("/", self, other)

    def __rtruediv__(self, other: ExprLike) -> Expr:
        return binary("/", other, self)

    def __floordiv__(self, other: ExprLike) -> Expr:
        """Integer division, for indices that are not negative."""
        return binary("/", self, other)

    def __mod__(self, other: ExprLike) -> Expr:
        return binary("%", self, other)

    def __lt__(self, other: ExprLike) -> Expr:
        return binary("<", self, other)

    def __le__(self, other: ExprLike) -> Expr:
        return binary("<=", self, other)

    def __gt__(self, other: ExprLike) -> Expr:
        return binary(">", self, other)

    def __ge__(self, other: ExprLike) -> Expr:
        return binary(">=", self, other)

    def __and__(self, other: Expr) -> Expr:
        return Binary(BOOL, "&&", self, other)

    def __or__(self, other: Expr) -> Expr:
        return Binary(BOOL, "||", self, other)

    def equals(self, other: ExprLike) -> Expr:
        return binary("==", self, other)

    def differs(self, other: ExprLike) -> Expr:
        return binary("!=", self, other)

    def conj(self) -> Expr:
        return Call(self.dtype, "conj", (self,)) if self.dtype.kind == "c" else self

    @property
    def real(self) -> Expr:
        return Call(np.finfo(self.dtype).dtype, "re", (self,)) if self.dtype.kind == "c" else self

    @property
    def imag(self) -> Expr:
        return Call(self.real.dtype, "im", (self,)) if self.dtype.kind == "c" else Const(self.dtype, 0)

    def abs2(self) -> Expr:
        """The squared magnitude."""
        return Call(self.real.dtype, "abs2", (self,)) if self.dtype.kind == "c" else self * self


@dataclass(frozen=True, eq=False)
class Const(Expr):
    """A number. Kernels are cached by their expressions, so 0.0 differs from -0.0 here, and NaN equals NaN."""

    value: Any

    def _key(self) -> tuple[object, ...]:
        parts = (self.value.real, self.value.imag)
        return self.dtype, *((None if part != part else part, math.copysign(1, part)) for part in parts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Const) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


@dataclass(frozen=True)
class Var(Expr):
    """A named scalar: a parameter, a loop index or a local variable."""

    name: str


@dataclass(frozen=True)
class Binary(Expr):
    """A C operator with its two operands."""

    operator: str
    left: Expr
    right: Expr


@dataclass(frozen=True)
class Cast(Expr):
    """A value converted to another type."""

    value: Expr


@dataclass(frozen=True)
class Select(Expr):
    """One of two values, chosen by a condition."""

    condition: Expr
    then: Expr
    otherwise: Expr


@dataclass(frozen=True)
class Call(Expr):
    """A function of the maths library, a part of a complex number, or a helper of the prelude."""

    function: str
    arguments: tuple[Expr, ...]


@dataclass(frozen=True)
class Lane(Expr):
    """This thread's number among the lanes that share a task."""


@dataclass(frozen=True)
class Shuffle(Expr):
    """The value that the lane `distance` further up holds. All lanes of a group of `width` must ask together."""

    value: Expr
    distance: int
    width: int


@dataclass(frozen=True)
class Buffer:
    """An array. A streamed one is read or written once per launch, so it should not displace others from the cache."""

    name: str
    dtype: DType
    space: Literal["global", "shared", "local"] = "global"
    streamed: bool = False
    used: int = 0
    """In a table of codes' values, how many elements a code can reach."""

    def __getitem__(self, index: ExprLike) -> Load:
        return Load(self.dtype, self, lift(index))


@dataclass(frozen=True)
class Load(Expr):
    """An element of an array."""

    buffer: Buffer
    index: Expr


@dataclass(frozen=True)
class Declare:
    """The declaration of a local variable, with its first value."""

    variable: Var
    value: Expr
    constant: bool


@dataclass(frozen=True)
class Allocate:
    """The declaration of a local array of a fixed length."""

    buffer: Buffer
    length: int


@dataclass(frozen=True)
class Assign:
    """An assignment to a variable or to an element of an array."""

    target: Var | Load
    value: Expr


@dataclass(frozen=True)
class Atomic:
    """An indivisible update of `target` to `new`, which is an expression of its `old` value."""

    target: Load
    old: Var
    new: Expr


@dataclass(frozen=True)
class Prefetch:
    """A hint to fetch an element into the cache. The element may lie past the end of its array."""

    element: Load


@dataclass(frozen=True)
class MatrixCore:
    """A 16 x 4 by 4 x 16 product that is added to a wavefront's `acc`, of four elements a lane.

    All lanes ask together.
    """

    acc: Buffer
    left: Expr
    right: Expr


@dataclass(frozen=True)
class Barrier:
    """A wait for all threads of a GPU block."""


@dataclass(frozen=True)
class Fence:
    """A wait until other CPU threads can see this thread's stores to streamed buffers."""


@dataclass(frozen=True)
class Comment:
    """A comment in the generated source."""

    text: str


@dataclass(frozen=True)
class Phase:
    """The start of a part of a CPU kernel that becomes its own function, so that it cannot slow another's loops.

    It stands at the top of a body, and only the kernel's parameters carry over. All threads run the parts in turn.
    """

    name: str


Role = Literal["parallel", "uneven", "no_wait", "lanes", "serial", "unrolled"]
PARALLEL_ROLES = ("parallel", "uneven", "no_wait")


@dataclass(frozen=True)
class Loop:
    """A counted loop, whose `role` says how its iterations run.

    Iterations of a parallel loop are tasks for threads or lane groups; those of a lanes loop, vector elements. An
    uneven loop is a parallel one whose tasks go to CPU threads as those become free. After a no_wait loop, threads go
    on without waiting for each other. A later parallel loop of the same length gives each thread the same tasks.
    """

    variable: Var
    start: Expr
    stop: Expr
    step: int
    role: Role
    unroll: int
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class If:
    """A branch that runs one of two lists of statements."""

    condition: Expr
    then: tuple[Statement, ...]
    otherwise: tuple[Statement, ...] = ()


@dataclass(frozen=True)
class While:
    """A loop that runs as long as its condition holds."""

    condition: Expr
    body: tuple[Statement, ...]


Statement = (
    Declare | Allocate | Assign | Atomic | Prefetch | MatrixCore | Barrier | Fence | Comment | Phase | Loop | If | While
)


@dataclass(frozen=True, eq=False)
class Kernel:
    """A whole kernel: its name, its parameters and its statements."""

    name: str
    description: tuple[str, ...]
    parameters: tuple[Var | Buffer, ...]
    arrays: tuple[str, ...]
    """The names of all its arrays, shared and local ones too."""
    written: frozenset[str]
    body: tuple[Statement, ...]
    block: int
    lanes: int


def lift(value: ExprLike, dtype: DType = INDEX) -> Expr:
    return value if isinstance(value, Expr) else Const(dtype, value)


def cast(value: ExprLike, dtype: DType) -> Expr:
    if not isinstance(value, Expr):
        return Const(dtype, value)
    if value.dtype.kind == "c" and dtype.kind not in "cb":
        raise TypeError(f"a cast from {value.dtype} to {dtype} would discard the imaginary part")
    return value if value.dtype == dtype else Cast(dtype, value)


def select(condition: Expr, then: ExprLike, otherwise: ExprLike) -> Expr:
    dtype = np.result_type(*(side.dtype for side in (then, otherwise) if isinstance(side, Expr)))
    return Select(dtype, condition, cast(then, dtype), cast(otherwise, dtype))


def minimum(left: Expr, right: ExprLike) -> Expr:
    return select(left < right, left, right)


def maximum(left: Expr, right: ExprLike) -> Expr:
    """The larger of two values, or `right` if either is NaN."""
    return select(left > right, left, right)


def binary(operator: str, left: ExprLike, right: ExprLike) -> Expr:
    """Returns `left operator right`.

    Types are promoted as NumPy's are, except that a real factor of a complex number stays real.
    """
    dtype = np.result_type(*(side.dtype for side in (left, right) if isinstance(side, Expr)))
    if dtype.kind in "iu" and (folded := _fold_constants(operator, lift(left), lift(right))) is not None:
        return folded
    if dtype.kind == "c" and operator in ("*", "/"):
        if operator == "*" and lift(left).dtype.kind != "c":
            left, right = right, left
        if lift(right).dtype.kind != "c":
            return Binary(dtype, operator, cast(left, dtype), cast(right, np.finfo(dtype).dtype))
    result = dtype if operator in ("+", "-", "*", "/", "%", ">>") else BOOL
    return Binary(result, operator, cast(left, dtype), cast(right, dtype))


def rewrite(expr: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    """Replaces each outermost part of an expression for which the rule gives something."""
    if (replacement := rule(expr)) is not None:
        return replacement
    if isinstance(expr, Call):
        return replace(expr, arguments=tuple(rewrite(argument, rule) for argument in expr.arguments))
    parts = {each.name: getattr(expr, each.name) for each in fields(expr)}
    new: dict[str, Any] = {name: rewrite(part, rule) for name, part in parts.items() if isinstance(part, Expr)}
    return replace(expr, **new)


def substitute(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    """Puts values in the place of some variables."""
    return rewrite(expr, lambda part: values.get(part) if isinstance(part, Var) else None)


def _fold_constants(operator: str, left: Expr, right: Expr) -> Expr | None:
    """Simplifies index arithmetic that a person would not write down, such as i * 1. Returns None if there is none."""
    match operator, left, right:
        case "+", Const(value=a), Const(value=b):
            return Const(left.dtype, a + b)
        case "*", Const(value=a), Const(value=b):
            return Const(left.dtype, a * b)
        case ("+" | "-", _, Const(value=0)) | ("*" | "/", _, Const(value=1)):
            return left
        case ("+", Const(value=0), _) | ("*", Const(value=1), _):
            return right
        case ("*", Const(value=0), _) | ("*", _, Const(value=0)) | ("%", _, Const(value=1)):
            return Const(INDEX, 0)
    return None
