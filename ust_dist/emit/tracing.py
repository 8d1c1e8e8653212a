"""Turns a user's small Python function into kernel IR, by calling it with stand-ins for numbers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from ust_dist.emit import ir
from ust_dist.emit.ir import BOOL, Expr
from ust_dist.errors import InputError
from ust_dist.tensor.types import DType, value_type, wide

_MATHS = ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "floor", "ceil")
_LITERALS = (0, 1, -1)
"""The numbers that stay in a kernel's source, where the compiler can simplify with them."""
_MOST_PATHS = 64
_MOST_NODES = 20_000
ALLOWED = (
    "It may use numbers, + - * / // % **, comparisons, & | ~, `if`, min, max, abs, .real, .imag, and NumPy's where, "
    f"minimum, maximum, clip, conj, sign, isnan, isinf, isfinite, nan_to_num, logaddexp, {', '.join(_MATHS)} and "
    "SciPy's expit; not the math module, arrays, or loops on a value."
)


@dataclass(frozen=True)
class Function:
    """A user's function after tracing: an expression of its parameters and its constants.

    The constants are arguments of a kernel. Functions that differ only in their values are equal, and share kernels.
    """

    parameters: tuple[ir.Var, ...]
    body: Expr
    constants: tuple[ir.Var, ...] = ()
    values: tuple[Any, ...] = field(default=(), compare=False)

    @property
    def arguments(self) -> dict[str, Any]:
        """The value of each constant, by its name."""
        return {constant.name: value for constant, value in zip(self.constants, self.values, strict=True)}

    def __str__(self) -> str:
        """Tells functions apart in a message."""
        numbers = f" and the numbers {', '.join(map(str, self.values))}" if self.values else ""
        return f"a function with the checksum {xxh3_64_hexdigest(repr(self.body).encode())[:8]}{numbers}"

    def __call__(self, *arguments: Expr) -> Expr:
        """The body with `arguments` put in. They may be repeated, so they should be cheap."""
        given = {name: ir.cast(value, name.dtype) for name, value in zip(self.parameters, arguments, strict=True)}
        return ir.substitute(self.body, given)


def _with_constants(parameters: tuple[ir.Var, ...], body: Expr, role: str) -> Function:
    """Turns the numbers in a body into constants, so that a new value needs no new kernel."""
    constants: dict[ir.Const, ir.Var] = {}

    def named(part: Expr) -> Expr | None:
        if not isinstance(part, ir.Const) or part.value in _LITERALS:
            return None
        return constants.setdefault(part, ir.Var(part.dtype, f"{role}_constant{len(constants)}"))

    body = ir.rewrite(body, named)
    return Function(parameters, body, tuple(constants.values()), tuple(number.value for number in constants))


def trace(function: Callable[..., Any], dtypes: Sequence[DType], role: str) -> Function:
    """Turns a function of numbers of these types into kernel IR.

    A branch on a value is traced both ways, and the two results are joined by a selection.
    """
    parameters = tuple(ir.Var(wide(dtype), f"argument{number}") for number, dtype in enumerate(dtypes))
    paths = 0

    def follow(decided: dict[Expr, bool]) -> Any:
        nonlocal paths
        paths += 1
        if paths > 2 * _MOST_PATHS:
            raise TypeError(f"it branches in more than {_MOST_PATHS} ways")
        try:
            result = function(*(Traced(parameter, decided) for parameter in parameters))
        except _Branch as branch:
            ways = [follow(decided | {branch.condition: taken}) for taken in (True, False)]
            return _where(Traced(branch.condition, {}), *ways)
        if not isinstance(result, Traced | int | float | complex | np.generic):
            raise TypeError(f"it returned {type(result).__name__}, not a number")
        return result

    try:
        result = follow({})
        body = result.expr if isinstance(result, Traced) else _cast(result, _common(Traced(parameters[0], {}), result))
    except Exception as error:
        name = getattr(function, "__name__", type(function).__name__)
        raise InputError(f"The {role} ({name}) cannot be turned into a kernel: {error}. {ALLOWED}") from error
    return _with_constants(parameters, body, role)


@lru_cache(maxsize=256)
def trace_cached(function: Callable[..., Any], dtypes: tuple[DType, ...], role: str) -> Function:
    """As `trace`, for the package's own functions. A user's may read variables that change between calls."""
    return trace(function, dtypes, role)


class _Branch(BaseException):
    """The signal that a traced function has reached a branch that is not decided yet.

    It is no Exception, so that a user's `except Exception` lets it pass.
    """

    def __init__(self, condition: Expr) -> None:
        self.condition = condition


def _common(*values: Any) -> DType:
    """Returns the common type by NumPy's promotion, under which Python's numbers adapt to the other operand."""
    for value in values:
        if not isinstance(value, Traced | int | float | complex | np.generic):
            raise TypeError(f"it computes with a value of type {type(value).__name__}")
    return wide(value_type(np.result_type(*(v.expr.dtype if isinstance(v, Traced) else v for v in values))))


def _cast(value: Any, dtype: DType) -> Expr:
    if isinstance(value, Traced):
        return ir.cast(value.expr, dtype)
    with np.errstate(over="ignore"):
        return ir.Const(dtype, np.array(value, dtype).item())


def _result(expr: Expr, *operands: Any) -> Traced:
    traced = [operand for operand in operands if isinstance(operand, Traced)]
    if (size := 1 + sum(operand.size for operand in traced)) > _MOST_NODES:
        raise TypeError("the expression is too long")
    return Traced(expr, traced[0].decided, size)


def _real(dtype: DType, what: str) -> DType:
    if dtype.kind == "c":
        raise TypeError(f"{what} is not available for complex numbers")
    return dtype


def _number(dtype: DType) -> DType:
    return np.dtype(np.int32) if dtype == BOOL else dtype


def _inexact(dtype: DType) -> DType:
    return dtype if dtype.kind in "fc" else np.dtype(np.float64)


def _arithmetic(symbol: str) -> Callable[[Any, Any], Traced]:
    def apply(left: Any, right: Any) -> Traced:
        dtype = (_inexact if symbol == "/" else _number)(_common(left, right))
        return _result(ir.Binary(dtype, symbol, _cast(left, dtype), _cast(right, dtype)), left, right)

    return apply


def overflows(value: Any, dtype: DType) -> bool:
    """Whether the value is a Python integer that an integer type cannot hold."""
    return type(value) is int and dtype.kind == "i" and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def _comparison(symbol: str) -> Callable[[Any, Any], Traced]:
    def apply(left: Any, right: Any) -> Traced:
        dtype = _common(left, right) if symbol == "==" else _real(_common(left, right), symbol)
        if any(overflows(each, dtype) for each in (left, right)):
            # Every integer of the type compares with such a number as 0 does.
            left, right = (np.sign(float(each)) if type(each) is int else each * 0 for each in (left, right))
            dtype = _common(left, right)
        return _result(ir.Binary(BOOL, symbol, _cast(left, dtype), _cast(right, dtype)), left, right)

    return apply


def _logic(symbol: str, strict: bool) -> Callable[[Any, Any], Traced]:
    def apply(left: Any, right: Any) -> Traced:
        if strict and _common(left, right) != BOOL:
            raise TypeError("& and | join comparisons, not numbers")
        return _result(ir.Binary(BOOL, symbol, _cast(left, BOOL), _cast(right, BOOL)), left, right)

    return apply


def _call(function: str, typed: Callable[[DType], DType] = lambda dtype: dtype) -> Callable[..., Traced]:
    def apply(*values: Any) -> Traced:
        dtype = typed(_real(_common(*values), function))
        return _result(ir.Call(dtype, function, tuple(_cast(value, dtype) for value in values)), *values)

    return apply


def _rounding(function: str) -> Callable[[Traced], Traced]:
    """Returns the traced form of floor or ceil. An integer stays as it is, since a float may not hold it."""
    return lambda value: value if value.expr.dtype.kind in "bi" else _call(function)(value)


def _where(condition: Any, then: Any, otherwise: Any) -> Traced:
    dtype = _common(then, otherwise)
    choice = ir.Select(dtype, _cast(condition, BOOL), _cast(then, dtype), _cast(otherwise, dtype))
    return _result(choice, condition, then, otherwise)


def _not(value: Traced) -> Traced:
    return _where(value, False, True)


def _invert(value: Traced) -> Traced:
    if value.expr.dtype != BOOL:
        raise TypeError("~ negates a comparison, not a number")
    return _not(value)


def _negative(value: Traced) -> Traced:
    """Returns -value. The factor stays real, since a complex one would turn an infinity into NaN."""
    if value.expr.dtype.kind == "c":
        return _result(value.expr * -1.0, value)
    negated: Traced = value * -1
    return negated


def _absolute(value: Traced) -> Traced:
    if value.expr.dtype.kind == "c":
        return _call("hypot")(value.real, value.imag)
    result = _call("fabs")(value) if value.expr.dtype.kind == "f" else _where(value < 0, -value, value)
    result.is_absolute = True
    return result


def _may_be_negative(value: Any) -> bool:
    if isinstance(value, Traced):
        return value.expr.dtype != BOOL and not value.is_absolute
    return bool(value < 0)


def _power(base: Any, exponent: Any) -> Any:
    if type(exponent) is float and exponent == 0.5:  # as in NumPy, which differs from pow at -0 and -inf
        return _call("sqrt", _inexact)(base)
    if type(exponent) is int and 1 <= exponent <= 8:
        return base if exponent == 1 else _power(base, exponent - 1) * base
    if _common(base, exponent).kind in "bi" and not _may_be_negative(exponent):
        return _call("power", _number)(base, exponent)
    return _call("pow", _inexact)(base, exponent)


def _sign(value: Traced) -> Traced:
    if value.expr.dtype.kind == "c":
        return _where(value == 0, value, value / abs(value))
    return _where(value > 0, 1, _where(value < 0, -1, abs(value)))


def _is_infinite(value: Traced) -> Traced:
    found: Traced = (abs(value.real) == np.inf) | (abs(value.imag) == np.inf)
    return found


def _log_add_exp(left: Any, right: Any) -> Traced:
    dtype = _inexact(_real(_common(left, right), "logaddexp"))
    left, right = (_result(_cast(each, dtype), left, right) for each in (left, right))
    larger = np.maximum(left, right)
    return _where(left == right, left + math.log(2), larger + np.log1p(np.exp(-abs(left - right))))


def _nan_to_num(value: Traced, *, nan: Any = 0, posinf: Any = None, neginf: Any = None) -> Traced:
    dtype = value.expr.dtype
    if dtype.kind == "c":
        real, imag = (_nan_to_num(part, nan=nan, posinf=posinf, neginf=neginf) for part in (value.real, value.imag))
        joined: Traced = real + 1j * imag
        return joined
    if dtype.kind != "f":
        return value
    largest = float(np.finfo(dtype).max)
    finite = _where(value == np.inf, largest if posinf is None else posinf, value)
    finite = _where(value == -np.inf, -largest if neginf is None else neginf, finite)
    return _where(value != value, nan, finite)


_UFUNCS: dict[str, Callable[..., Any]] = {
    "add": _arithmetic("+"),
    "subtract": _arithmetic("-"),
    "multiply": _arithmetic("*"),
    "divide": _arithmetic("/"),
    "floor_divide": _call("floor_divide", _number),
    "remainder": _call("remainder", _number),
    "power": _power,
    "square": lambda value: value * value,
    "negative": _negative,
    "positive": lambda value: value,
    "absolute": _absolute,
    "conjugate": lambda value: _result(value.expr.conj(), value),
    "less": _comparison("<"),
    "less_equal": _comparison("<="),
    "greater": _comparison(">"),
    "greater_equal": _comparison(">="),
    "equal": _comparison("=="),
    "not_equal": lambda left, right: _not(_comparison("==")(left, right)),
    "isnan": lambda value: value != value,
    "isinf": _is_infinite,
    "isfinite": lambda value: (value == value) & _not(_is_infinite(value)),
    "sign": _sign,
    "logaddexp": _log_add_exp,
    "expit": lambda value: 1 / (1 + np.exp(-1.0 * value)),
    "bitwise_and": _logic("&&", strict=True),
    "bitwise_or": _logic("||", strict=True),
    "invert": _invert,
    "logical_and": _logic("&&", strict=False),
    "logical_or": _logic("||", strict=False),
    "logical_not": _not,
    "minimum": _call("minimum"),
    "maximum": _call("maximum"),
    **{name: _call(name, _inexact) for name in _MATHS},
    **{name: _rounding(name) for name in ("floor", "ceil")},
}

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "where": _where,
    "nan_to_num": _nan_to_num,
    "clip": lambda value, low, high: _UFUNCS["minimum"](_UFUNCS["maximum"](value, low), high),
    "real": operator.attrgetter("real"),
    "imag": operator.attrgetter("imag"),
}


def _method(ufunc: str, reflected: bool = False) -> Any:
    return lambda *operands: _UFUNCS[ufunc](*(operands[::-1] if reflected else operands))


class Traced:
    """A stand-in for a number that is known only when the kernel runs.

    `decided` holds the branches that this call takes.
    """

    def __init__(self, expr: Expr, decided: dict[Expr, bool], size: int = 1) -> None:
        self.expr = expr
        self.decided = decided
        self.size = size
        self.is_absolute = False
        """Whether `abs` gave it, so that an integer to this power is an integer."""

    __add__, __radd__ = _method("add"), _method("add", reflected=True)
    __sub__, __rsub__ = _method("subtract"), _method("subtract", reflected=True)
    __mul__, __rmul__ = _method("multiply"), _method("multiply", reflected=True)
    __truediv__, __rtruediv__ = _method("divide"), _method("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _method("floor_divide"), _method("floor_divide", reflected=True)
    __mod__, __rmod__ = _method("remainder"), _method("remainder", reflected=True)
    __pow__, __rpow__ = _method("power"), _method("power", reflected=True)
    __and__, __rand__ = _method("bitwise_and"), _method("bitwise_and", reflected=True)
    __or__, __ror__ = _method("bitwise_or"), _method("bitwise_or", reflected=True)
    __lt__, __le__, __eq__ = _method("less"), _method("less_equal"), _method("equal")
    __gt__, __ge__, __ne__ = _method("greater"), _method("greater_equal"), _method("not_equal")
    __neg__, __pos__, __invert__ = _method("negative"), _method("positive"), _method("invert")
    __abs__, conj, conjugate = _method("absolute"), _method("conjugate"), _method("conjugate")

    @property
    def real(self) -> Traced:
        return _result(self.expr.real, self)

    @property
    def imag(self) -> Traced:
        return _result(self.expr.imag, self)

    def __bool__(self) -> bool:
        condition = ir.cast(self.expr, BOOL)
        if condition not in self.decided:
            raise _Branch(condition)
        return self.decided[condition]

    def __float__(self) -> float:
        raise TypeError("it needs an actual number, as the math module, float() and indexing do")

    __complex__ = __index__ = __array__ = __float__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if ufunc.__name__ not in _UFUNCS or method != "__call__" or options:
            library = "numpy." if hasattr(np, ufunc.__name__) else ""  # SciPy has ufuncs too
            raise TypeError(f"it calls {library}{ufunc.__name__}")
        return _UFUNCS[ufunc.__name__](*(o[()] if isinstance(o, np.ndarray) and not o.ndim else o for o in operands))

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        if function.__name__ not in _FUNCTIONS:
            raise TypeError(f"it calls {function.__module__}.{function.__name__}")
        return _FUNCTIONS[function.__name__](*operands, **options)
