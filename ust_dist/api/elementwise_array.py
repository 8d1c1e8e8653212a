"""The part of a DistArray that works element by element."""

import math
from collections.abc import Callable
from numbers import Number
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from ust_dist.api.kinds import is_pandas_frame, named_type
from ust_dist.api.place import Place
from ust_dist.devices.dlpack import is_gpu_array, on_host
from ust_dist.errors import InputError, UnsupportedOperation
from ust_dist.linalg import elementwise
from ust_dist.linalg.elementwise import ElementFunction, ElementOperand
from ust_dist.linalg.permutation import redivided
from ust_dist.linalg.vector import Vector
from ust_dist.tensor.types import DType

if TYPE_CHECKING:
    from ust_dist.frames.heading import Heading

A = TypeVar("A", bound="ElementwiseArray")

_FLOATS = frozenset({float, np.float64})
_PLAIN_NUMBERS = _FLOATS | {int, complex}


def _unary(ufunc: np.ufunc) -> Callable[[A], A]:
    return lambda self: self._apply(ufunc, (self,))


def _binary(ufunc: np.ufunc) -> Callable[[A, Any], A]:
    return lambda self, other: self._apply(ufunc, (self, other))


def _reflected(ufunc: np.ufunc) -> Callable[[A, Any], A]:
    return lambda self, other: self._apply(ufunc, (other, self))


def _in_place(ufunc: np.ufunc) -> Callable[[A, Any], A]:
    return lambda self, other: self._apply(ufunc, (self, other), self)


def _arithmetic(ufunc: np.ufunc) -> tuple[Callable[[A, Any], A], ...]:
    return _binary(ufunc), _reflected(ufunc), _in_place(ufunc)


def _basic_arithmetic(ufunc: np.ufunc) -> tuple[Callable[[A, Any], A], ...]:
    """As `_arithmetic`, but the operands that a solver's loop has take the shorter way of `elementwise.operate`."""

    def method(general: Callable[[A, Any], A], is_reflected: bool, in_place: bool) -> Any:
        def operate(self: A, given: Any) -> A:
            other = given
            place = self._place
            heading = self._heading
            if type(other) is type(self) and other._place is place and other._vector.info.dtype.kind != "b":
                heading = heading or other._heading
                other = other._vector
            elif type(other) not in _FLOATS:
                return general(self, other)
            vector = place.engine.run(elementwise.operate, ufunc, self._vector, other, is_reflected, in_place)
            if in_place:
                return self
            result = type(self)(vector, place)
            return result._headed(heading, getattr(given, "_heading", None)) if heading else result

        return operate

    plain, reflected, in_place = _arithmetic(ufunc)
    return method(plain, False, False), method(reflected, True, False), method(in_place, False, True)


class ElementwiseArray:
    """The base of DistArray, which has its shape, its element-wise operations and the checks of their operands."""

    __add__, __radd__, __iadd__ = _basic_arithmetic(np.add)
    __sub__, __rsub__, __isub__ = _basic_arithmetic(np.subtract)
    __mul__, __rmul__, __imul__ = _basic_arithmetic(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _basic_arithmetic(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(np.floor_divide)
    __mod__, __rmod__, __imod__ = _arithmetic(np.remainder)
    __pow__, __rpow__, __ipow__ = _arithmetic(np.power)
    __and__, __rand__, __iand__ = _arithmetic(np.bitwise_and)
    __or__, __ror__, __ior__ = _arithmetic(np.bitwise_or)
    __lt__ = _binary(np.less)
    __le__ = _binary(np.less_equal)
    __gt__ = _binary(np.greater)
    __ge__ = _binary(np.greater_equal)
    __eq__: Any = _binary(np.equal)
    __ne__: Any = _binary(np.not_equal)
    __neg__ = _unary(np.negative)
    __abs__ = _unary(np.absolute)
    __invert__ = _unary(np.invert)
    __hash__ = object.__hash__

    _heading: "Heading | None" = None
    """The names of its columns, if they have come from a frame."""

    def __init__(self, vector: Vector, place: Place) -> None:
        self._vector = vector
        self._place = place

    def _headed(self, *headings: "Heading | None") -> Self:
        """Gives this new array the first of these headings that fits its columns, and returns it."""
        fitting = (each for each in headings if each and each.trailing == self.shape[1:])
        self._heading = next(fitting, None)
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole array."""
        return self._vector.info.shape

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements of the whole array."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> DType:
        """The NumPy type of the elements."""
        return self._vector.info.dtype

    def copy(self) -> Self:
        """Copies the array on its workers.

        Collective.

        Returns:
            A new array with the same elements and labels.
        """
        return self._apply(elementwise.identity, (self,))

    __copy__ = copy

    def astype(self, dtype: Any) -> Self:
        """Converts the elements to another type.

        Collective.

        Args:
            dtype: A NumPy type or its name. Integers of fewer than 32 bits are widened.

        Returns:
            A new array, even if the type is the same.

        Raises:
            Error: If no tensor can have values of that type.
        """
        return self._apply(elementwise.identity, (self,), dtype=named_type(dtype))

    def clip(self, min: Any = None, max: Any = None) -> Self:
        """Limits the elements to an interval.

        Collective.

        Args:
            min: The lower bound, as a number or an array. None sets no bound.
            max: The upper bound, in the same way.

        Returns:
            A new array.

        Raises:
            Error: If a bound does not fit the array's shape.
        """
        raised = self.copy() if min is None else self._apply(np.maximum, (self, min))
        return raised if max is None else raised._apply(np.minimum, (raised, max))

    @property
    def real(self) -> Self:
        """A copy of the real parts. Collective."""
        return self._apply(np.real, (self,))

    @property
    def imag(self) -> Self:
        """A copy of the imaginary parts. Collective."""
        return self._apply(np.imag, (self,))

    def conj(self) -> Self:
        """Conjugates each element.

        Collective.

        Returns:
            A new array, even if this one is real.
        """
        return self._apply(np.conjugate, (self,))

    def _apply(
        self,
        function: ElementFunction,
        operands: tuple[Any, ...],
        out: Self | None = None,
        dtype: DType | None = None,
    ) -> Self:
        """Computes an element-wise function. This array is `out`, or else one of the operands."""
        if self._place.rebalanced:
            self._follow_tensor()
        place = self._place
        sent: list[ElementOperand] = []
        for operand in operands:
            if type(operand) is type(self) and operand._place is place:
                sent.append(operand._vector)
            else:
                sent.append(operand if type(operand) in _PLAIN_NUMBERS else self._for_workers(operand))
        target = None if out is None else out._vector
        try:
            vector = place.engine.run(elementwise.apply, function, self._vector, sent, target, dtype)
        except UnsupportedOperation as error:
            raise InputError(f"{error} Call it on {place.other_forms()}.") from error.__cause__
        if out is not None:
            return out
        headings = [each._heading for each in operands if isinstance(each, ElementwiseArray) and each._heading]
        return type(self)(vector, place)._headed(*headings) if headings else type(self)(vector, place)

    def _for_workers(self, operand: Any, ndim: int | None = None) -> ElementOperand:
        """Checks an operand that is to meet this array, and returns what the workers take in its place.

        A NumPy array is divided among them if it has this array's rows, and its dimensions or `ndim`.
        """
        if isinstance(operand, ElementwiseArray):
            return self._fitted(operand)
        if getattr(operand, "shape", None) == ():  # such as a sum that CuPy has taken
            operand = on_host(operand)
        _refuse_foreign(operand, labelled=self._place.labels is not None)
        if isinstance(operand, Number):
            return operand  # type: ignore[return-value]
        array = np.asarray(operand)
        if array.size == 1 and array.ndim <= self.ndim and ndim is None:  # such as a sum with keepdims
            return array.reshape(())[()]
        if array.ndim == (ndim or self.ndim) and array.shape[0] == self.shape[0]:
            return self._place.engine.divide(array, self._vector, 0)
        return array[()]

    def _fitted(self, other: "ElementwiseArray") -> Vector:
        """Another array's vector, or its copy if another tensor has divided it at other rows."""
        other._follow_tensor()
        if other.shape[0] != self.shape[0]:
            raise InputError(f"Arrays of the shapes {self.shape} and {other.shape} have different numbers of rows.")
        if other._place.ids != self._place.ids:
            raise InputError(
                "The rows of the arrays stand for different labels. Scatter both along one axis= of one tensor. If its "
                "rows and columns are the same things, make the tensor with shared_ids=True."
            )
        if not self._place.shares_workers_with(other._place):
            raise InputError("The arrays are divided among different workers or devices. Scatter both with one tensor.")
        if self._rank_bounds() == other._rank_bounds():
            return other._vector
        layout = self._place.engine.restored(self._vector).info.layout
        return self._place.engine.run(redivided, other._vector, layout.bounds, layout.first_shard)

    def _follow_tensor(self) -> None:
        """Moves the rows to where the array's tensor now has them, if that has been rebalanced since."""
        if rebalanced := self._place.rebalanced:
            reference, axis = rebalanced
            if (tensor := reference()) and tensor.is_open:
                tensor.refit(self, axis)

    def _rank_bounds(self) -> tuple[int, ...]:
        return self._place.engine.restored(self._vector).info.rank_bounds()

    def _run(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Calls function(vector, *arguments) on the workers."""
        try:
            return self._place.engine.run(function, self._vector, *arguments)
        except UnsupportedOperation as error:
            raise InputError(f"{error} For that, use {self._place.other_forms()}.") from None

    def _derived(self, function: Callable[..., Vector], *arguments: object) -> Self:
        """As `_run`, for a function that gives a new vector with the same rows."""
        return type(self)(self._run(function, *arguments), self._place)


def _refuse_foreign(operand: Any, labelled: bool) -> None:
    """Refuses what is neither a number nor a plain NumPy array. `labelled` is said of the DistArray that it meets."""
    if hasattr(operand, "dask") or is_gpu_array(operand) or (labelled and is_pandas_frame(operand)):
        cure = " Give it to the tensor's scatter first."
    elif hasattr(operand, "nnz") or np.ma.is_masked(operand) or operand is None:
        cure = ""
    else:
        return
    kind = "GPU array" if is_gpu_array(operand) else type(operand).__name__
    raise InputError(f"A DistArray meets DistArrays, numbers and plain NumPy arrays, not a {kind}.{cure}")
