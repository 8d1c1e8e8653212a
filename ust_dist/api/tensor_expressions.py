"""The part of a DistTensor that computes new tensors and sums from it."""

from collections.abc import Sequence
from typing import Any, NoReturn, Self

import numpy as np

from ust_dist.api import algebra, expressions, selection
from ust_dist.api.array import DistArray
from ust_dist.api.handle import TensorView
from ust_dist.api.operator import DistOperator
from ust_dist.errors import InputError


class TensorExpressions(DistOperator):
    """The base of DistTensor that has its arithmetic, selections and sums. None of them changes the tensor."""

    def __init__(self, view: TensorView) -> None:
        super().__init__(view, view.handle.cut.dtype)

    def __add__(self, other: Any) -> Self:
        return self._combined(other, np.add, "+")

    __radd__ = __add__

    def __sub__(self, other: Any) -> Self:
        return self._combined(other, np.subtract, "-")

    def __rsub__(self, other: Any) -> Self:
        return (-self)._combined(other, np.add, "-")

    def __mul__(self, other: Any) -> Self:
        if algebra.is_number(other):
            return type(self)(algebra.times_number(self._view, other, divide=False))
        return self._combined(other, np.multiply, "*")

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Self:
        if not algebra.is_number(other):
            raise algebra.wrong_operand(other, "/")
        return type(self)(algebra.times_number(self._view, other, divide=True))

    def __pow__(self, exponent: Any) -> NoReturn:
        raise InputError("A DistTensor has no powers. Use A * A or A @ A, or apply for a function of each entry.")

    def _combined(self, other: Any, ufunc: np.ufunc, symbol: str) -> Self:
        if isinstance(other, TensorExpressions):
            return type(self)(algebra.combine(self._view, other._view, ufunc))
        if algebra.is_number(other) and other == 0:  # Python's sum starts with that
            return self.copy()
        raise algebra.wrong_operand(other, symbol)

    def __lt__(self, number: Any) -> Self:
        return type(self)(algebra.compare(self._view, np.less, number))

    def __le__(self, number: Any) -> Self:
        return type(self)(algebra.compare(self._view, np.less_equal, number))

    def __gt__(self, number: Any) -> Self:
        return type(self)(algebra.compare(self._view, np.greater, number))

    def __ge__(self, number: Any) -> Self:
        return type(self)(algebra.compare(self._view, np.greater_equal, number))

    def __eq__(self, other: Any) -> Any:
        return type(self)(algebra.compare(self._view, np.equal, other)) if algebra.is_number(other) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        if algebra.is_number(other):
            return type(self)(algebra.compare(self._view, np.not_equal, other))
        return NotImplemented

    __hash__ = object.__hash__

    def __neg__(self) -> Self:
        return type(self)(algebra.unary(self._view, np.negative))

    def __abs__(self) -> Self:
        return type(self)(algebra.unary(self._view, np.absolute))

    def copy(self) -> Self:
        """Copies the tensor on its workers.

        Collective.

        Returns:
            A tensor with the same entries, which later changes to this one do not reach.
        """
        return self.astype(self.dtype)

    __copy__ = copy

    def astype(self, dtype: Any) -> Self:
        """Converts the values to another type.

        Collective.

        Args:
            dtype: A NumPy type or its name.

        Returns:
            A new tensor with the same pattern.

        Raises:
            Error: If that is not a type of values, or complex values would become real ones.
        """
        return type(self)(algebra.convert(self._view, dtype))

    def top_k(self, k: int) -> Self:
        """Keeps the largest stored entries of each row.

        Collective. A tie goes to the lower column, and NaN comes last.

        Args:
            k: The most entries that a row keeps.

        Returns:
            A new tensor of the same shape.

        Raises:
            Error: If `k` is not a whole number from 0, or the tensor is complex or has one dimension.
        """
        return type(self)(algebra.largest(self._view, k))

    def scale(self, *, rows: Any = None, cols: Any = None) -> Self:
        """Multiplies each row and each column by a factor.

        Collective.

        Args:
            rows: A factor for each row, as a NumPy array, a DistArray, a Dask array or a frame. None leaves the rows as
                they are.
            cols: The same for the columns.

        Returns:
            A new tensor that holds `A[i, j] * rows[i] * cols[j]`.

        Raises:
            Error: If a vector has another length than its dimension, or a frame lacks one of its labels.
        """
        return type(self)(expressions.scale(self._view, rows, cols))

    def select(self, *, rows: Any = None, cols: Any = None) -> Self:
        """Takes some of the rows and columns.

        Collective. A tensor with labels keeps their order, and takes each once. Any other takes the positions as they
        are listed.

        Args:
            rows: A mask, a slice, or a list of positions or labels. Whole numbers are positions, unless the labels are
                numbers. None takes all rows.
            cols: The same for the columns.

        Returns:
            A new tensor.

        Raises:
            Error: If a mask has the wrong length, or the tensor lacks a position or a label.
        """
        return type(self)(selection.select(self._view, rows, cols))

    def sample(self, U: Any, V: Any) -> Self:
        """Computes the product `U @ V.T` at this tensor's entries alone.

        Collective. Neither factor is conjugated, and the tensor's own values are not used.

        Args:
            U: A factor with a row for each of the tensor's rows, as a NumPy array, a DistArray, a Dask array or a
                frame.
            V: One with a row for each of the tensor's columns, and as many columns as `U`.

        Returns:
            A new tensor with the same pattern, which holds the inner product of `U[i]` and `V[j]`.

        Raises:
            Error: If the factors do not fit the tensor or each other.
        """
        return type(self)(expressions.sample(self._view, U, V))

    def mttkrp(self, factors: Sequence[Any], mode: int) -> Any:
        """Multiplies the tensor, unfolded along one dimension, by the Khatri-Rao product of the other factors.

        Collective.

        Args:
            factors: A list with a dense array for each dimension, which has a row for each coordinate. That of `mode`
                is not read, and may be None.
            mode: The dimension that the result's rows stand for.

        Returns:
            A dense array of the same kind as the first factor that is read.

        Raises:
            Error: If `mode` is not a dimension, or the factors do not fit the tensor or each other.
        """
        return expressions.mttkrp(self._view, factors, mode)

    def diagonal(self) -> DistArray:
        """Extracts the main diagonal of a matrix.

        Collective. With labels, each row gives the entry in the column that has its own label.

        Returns:
            A vector, with 0 for an absent entry.

        Raises:
            Error: If the tensor is not a matrix.
        """
        return expressions.diagonal(self._view)

    def sum(self, axis: int | None = None) -> Any:
        """Adds up the entries.

        Collective.

        Args:
            axis: The dimension that is reduced. None reduces all.

        Returns:
            A DistArray with the other dimensions, or a number if none is left.

        Raises:
            Error: If `axis` is not a dimension.
        """
        return expressions.reduce_along(self._view, axis, np.add)

    def max(self, axis: int | None = None) -> Any:
        """Finds the greatest elements, among which an absent entry counts as 0.

        Collective.

        Args:
            axis: The dimension that is reduced. None reduces all.

        Returns:
            A DistArray with the other dimensions, or a number if none is left.

        Raises:
            Error: If `axis` is not a dimension, or the tensor is complex or has no elements along it.
        """
        return expressions.reduce_along(self._view, axis, np.maximum)

    def min(self, axis: int | None = None) -> Any:
        """Finds the least elements, among which an absent entry counts as 0.

        Collective.

        Args:
            axis: The dimension that is reduced. None reduces all.

        Returns:
            A DistArray with the other dimensions, or a number if none is left.

        Raises:
            Error: If `axis` is not a dimension, or the tensor is complex or has no elements along it.
        """
        return expressions.reduce_along(self._view, axis, np.minimum)
