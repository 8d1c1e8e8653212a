"""The part of a DistArray that reduces it along an axis, or to one number."""

from typing import Any

import numpy as np

from ust_dist.api import columns
from ust_dist.api.elementwise_array import ElementwiseArray
from ust_dist.linalg import column_operations, reductions
from ust_dist.tensor.types import inexact


class ReducibleArray(ElementwiseArray):
    """The base of DistArray that has its sums, norms and extremes."""

    def norm(self, *, axis: int | None = None, keepdims: bool = False) -> Any:
        """Computes the 2-norm, which for all of a block is the Frobenius norm.

        Collective. `numpy.linalg.norm` also takes `ord=1` and `ord=inf` for vectors, rows and columns.

        Args:
            axis: None takes all elements, 0 runs down each column, and 1 along each row.
            keepdims: Whether the reduced axes stay, with the length 1.

        Returns:
            A number, or for a block a NumPy array with `axis=0` and a DistArray with `axis=1`.

        Raises:
            Error: If the array has no such axis.
        """
        return columns.reduce(self, axis, keepdims, reductions.norm, column_operations.row_norms)

    def sum(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        """Adds up the elements.

        Collective. Floats are summed in double precision, in an order that does not depend on the workers.

        Args:
            axis: None takes all elements, 0 runs down each column, and 1 along each row.
            keepdims: Whether the reduced axes stay, with the length 1.

        Returns:
            A number, or for a block a NumPy array with `axis=0` and a DistArray with `axis=1`.

        Raises:
            Error: If the array has no such axis.
        """
        return columns.reduce(self, axis, keepdims, reductions.total, column_operations.row_sums)

    def mean(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        """Computes the arithmetic mean.

        Collective.

        Args:
            axis: None takes all elements, 0 runs down each column, and 1 along each row.
            keepdims: Whether the reduced axes stay, with the length 1.

        Returns:
            A number, or for a block a NumPy array with `axis=0` and a DistArray with `axis=1`.

        Raises:
            Error: If the array has no such axis.
        """
        total = (self.astype(inexact(self.dtype)) if self.dtype.kind == "i" else self).sum(axis, keepdims=keepdims)
        return total / (self.size if axis is None else self.shape[axis])

    def var(self, axis: int | None = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
        """Computes the variance.

        Collective.

        Args:
            axis: None takes all elements, 0 runs down each column, and 1 along each row.
            ddof: The divisor is the number of elements less this.
            keepdims: Whether the reduced axes stay, with the length 1.

        Returns:
            A number, or for a block a NumPy array with `axis=0` and a DistArray with `axis=1`.

        Raises:
            Error: If the array has no such axis.
        """
        squares = abs(self - self.mean(axis, keepdims=True)) ** 2
        return squares.sum(axis, keepdims=keepdims) / ((self.size if axis is None else self.shape[axis]) - ddof)

    def std(self, axis: int | None = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
        """Computes the standard deviation.

        Collective.

        Args:
            axis: None takes all elements, 0 runs down each column, and 1 along each row.
            ddof: The divisor is the number of elements less this.
            keepdims: Whether the reduced axes stay, with the length 1.

        Returns:
            A number, or for a block a NumPy array with `axis=0` and a DistArray with `axis=1`.

        Raises:
            Error: If the array has no such axis.
        """
        return np.sqrt(self.var(axis, ddof=ddof, keepdims=keepdims))

    def min(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        """Finds the least element.

        Collective.

        Args:
            axis: None takes all elements, 0 runs down each column, and 1 along each row.
            keepdims: Whether the reduced axes stay, with the length 1.

        Returns:
            A number, or for a block a NumPy array with `axis=0` and a DistArray with `axis=1`.

        Raises:
            Error: If the array has no such axis, or is empty or complex.
        """
        return columns.reduce(self, axis, keepdims, reductions.extreme, column_operations.row_extremes, np.minimum)

    def max(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        """Finds the greatest element.

        Collective.

        Args:
            axis: None takes all elements, 0 runs down each column, and 1 along each row.
            keepdims: Whether the reduced axes stay, with the length 1.

        Returns:
            A number, or for a block a NumPy array with `axis=0` and a DistArray with `axis=1`.

        Raises:
            Error: If the array has no such axis, or is empty or complex.
        """
        return columns.reduce(self, axis, keepdims, reductions.extreme, column_operations.row_extremes, np.maximum)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        """Finds the position of the first least element.

        Collective. Positions count from 0, and are not labels.

        Args:
            axis: None takes all elements, 0 runs down each column, and 1 along each row.
            keepdims: Whether the reduced axes stay, with the length 1.

        Returns:
            A number, or for a block a NumPy array with `axis=0` and a DistArray with `axis=1`.

        Raises:
            Error: If the array has no such axis, or is empty or complex.
        """
        return self._locate(axis, keepdims, np.minimum)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        """Finds the position of the first greatest element.

        Collective. Positions count from 0, and are not labels.

        Args:
            axis: None takes all elements, 0 runs down each column, and 1 along each row.
            keepdims: Whether the reduced axes stay, with the length 1.

        Returns:
            A number, or for a block a NumPy array with `axis=0` and a DistArray with `axis=1`.

        Raises:
            Error: If the array has no such axis, or is empty or complex.
        """
        return self._locate(axis, keepdims, np.maximum)

    def _locate(self, axis: int | None, keepdims: bool, combine: np.ufunc) -> Any:
        ways = column_operations.locate_extremes, column_operations.locate_row_extremes
        return columns.reduce(self, axis, keepdims, *ways, combine)

    def any(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        """Tests whether any element is not zero.

        Collective.

        Args:
            axis: None takes all elements, 0 runs down each column, and 1 along each row.
            keepdims: Whether the reduced axes stay, with the length 1.

        Returns:
            A number, or for a block a NumPy array with `axis=0` and a DistArray with `axis=1`.

        Raises:
            Error: If the array has no such axis.
        """
        return (self != 0).sum(axis, keepdims=keepdims) > 0

    def all(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        """Tests whether no element is zero.

        Collective.

        Args:
            axis: None takes all elements, 0 runs down each column, and 1 along each row.
            keepdims: Whether the reduced axes stay, with the length 1.

        Returns:
            A number, or for a block a NumPy array with `axis=0` and a DistArray with `axis=1`.

        Raises:
            Error: If the array has no such axis.
        """
        return (self == 0).sum(axis, keepdims=keepdims) == 0
