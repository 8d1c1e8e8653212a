"""Operators that are given by a function."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np

from ust_dist.api import algebra, operands, operator_products
from ust_dist.api.array import DistArray
from ust_dist.api.dist_tensor import DistTensor
from ust_dist.api.distributing import distribute
from ust_dist.api.function_operator import FunctionOperator, UserFunctions
from ust_dist.api.handle import TensorView
from ust_dist.api.kinds import is_dask_array
from ust_dist.api.operator import DistOperator
from ust_dist.api.tensor import Tensor
from ust_dist.errors import InputError
from ust_dist.linalg import operations
from ust_dist.tensor.types import inexact
from ust_dist.tensor.wording import dimensions


class MatrixFree(DistOperator):
    """A linear operator without stored entries, which multiplies and solves as a DistTensor does.

    It is made by `matrix_free` or `sem.helmholtz`, and not by calling the class. `A @ x` is `A.matmul(x)`, and is
    collective. Its properties are not.
    """

    @property
    def H(self) -> Self:
        """The adjoint, which is the conjugate transpose. Its products need the `adjoint` of `matrix_free`."""
        raise NotImplementedError

    @property
    def T(self) -> Self:
        """The transpose of a real operator, which is its adjoint.

        Raises:
            Error: If the operator is complex.
        """
        if self.dtype.kind == "c":
            raise InputError("A complex operator has H, its adjoint, but no plain transpose.")
        return self.H

    def scatter(self, x: Any, *, axis: int | None = None, missing: Any = None) -> DistArray:
        """Copies a whole dense array to the workers, divided as an operand or a result is.

        Collective. A frame is aligned on its index. A DistArray of another tensor is aligned on its labels, or else
        moved to these shards.

        Args:
            x: A NumPy or GPU array, which is the same on every rank, or a Dask array, a frame or a DistArray.
            axis: The dimension that the rows of `x` stand for: in a matrix, 1 for an operand and 0 for a result. None
                takes an operand's, or a result's if only that fits.
            missing: The number that stands in for a label that `x` lacks, or `"raise"`. None means 0.

        Returns:
            A new array on the workers.

        Raises:
            Error: If the rows of `x` fit no dimension, or its labels have none in common with one.
        """
        return operands.scatter(self._view, x, axis, missing)

    def from_local(self, part: Any) -> DistArray:
        """Makes a distributed array from a copy of each rank's own rows.

        Collective.

        Args:
            part: This rank's rows of an operand or of a result, as a NumPy or GPU array.

        Returns:
            A new array on the ranks.

        Raises:
            Error: If the parts fit neither division or differ in their columns, or on a Dask client outside `run`.
        """
        return operands.from_local(self._view, part)

    def matmul(self, x: Any, *, out: Any = None, alpha: complex = 1, beta: complex = 0) -> Any:
        """Computes `alpha * A x + beta * out`.

        Collective.

        Args:
            x: A NumPy or GPU array, a DistArray, a Dask array or a frame.
            out: An array of the result's kind and shape, which is overwritten. None makes a new one. A Dask array or a
                frame takes no `out`.
            alpha: The factor of the product.
            beta: The factor of what `out` holds. With 0, `out` is not read.

        Returns:
            The product, of the same kind as `x`, or `out` if that is given.

        Raises:
            Error: If the shapes, types or labels do not fit, or the operator's function returns an array that does not.
        """
        return operator_products.multiply(self, x, out, alpha, beta)

    def aslinearoperator(self) -> Any:
        """Wraps the operator for SciPy's solvers.

        Not collective, but its products are, so every rank must run the same solver.

        Returns:
            A `scipy.sparse.linalg.LinearOperator` on whole NumPy arrays.

        Raises:
            Error: If the operator has batches.
        """
        return self._scipy_operator(self.H)

    def __repr__(self) -> str:
        name = "MatrixFree" if isinstance(self, _FunctionMatrixFree) else type(self).__name__
        return f"<{name} {dimensions(self.shape)}, {self.dtype}>"


class _FunctionMatrixFree(MatrixFree):
    """An operator whose products call the user's functions."""

    def __init__(self, view: TensorView, functions: UserFunctions) -> None:
        super().__init__(view, functions.dtype)
        self._functions = functions

    @property
    def H(self) -> Self:
        own = self._functions
        adjoint = replace(own, forward=own.adjoint, adjoint=own.forward, conjugate_diagonal=not own.conjugate_diagonal)
        return type(self)(self._view.transpose(conjugate=True), adjoint)

    def _local_operator(self) -> FunctionOperator:
        return FunctionOperator(self._view, self._functions)


def matrix_free(
    function: Callable[[DistArray], Any],
    like: DistTensor | MatrixFree | DistArray | int | tuple[int, int],
    *,
    dtype: Any = None,
    adjoint: Callable[[DistArray], Any] | None = None,
    diagonal: Any = None,
    engine: Any = None,
    device: str | None = None,
) -> MatrixFree:
    """Makes a linear operator from a function that multiplies by it.

    Collective.

    Args:
        function: It runs on every worker, and takes a DistArray, which may have columns. It returns the product as a
            DistArray, as the worker's own rows, or as the whole array.
        like: A DistTensor or an operator, whose shape, workers and division this one takes. Or a DistArray, for a
            square operator on arrays with its rows and labels. Or a size or a shape, which is divided evenly.
        dtype: The operator's type, which is made floating-point. None takes that of the tensor or array that `like`
            stems from, or float64 for a size.
        adjoint: The function that multiplies by the conjugate transpose. With None, `lsqr`, `svd` and products with `T`
            and `H` are refused.
        diagonal: The operator's diagonal, as a vector. With None, `jacobi` is refused.
        engine: The workers, as in `distribute`, if `like` is a size or a shape. None means this process.
        device: The device, as in `distribute`, if `like` is a size or a shape. None means `"auto"`.

    Returns:
        The operator.

    Raises:
        Error: If a function cannot be called, the diagonal does not fit, or `engine` or `device` is given with a `like`
            that has its own.
    """
    if not callable(function) or not (adjoint is None or callable(adjoint)):
        raise InputError("matrix_free takes a function of a DistArray, and perhaps another as its adjoint.")
    if isinstance(like, DistOperator):
        if engine is not None or device is not None or len(like.shape) < 2:
            raise InputError("An operator that is like a matrix takes its workers and device. Leave those out.")
        view = like._view
    elif isinstance(like, DistArray):
        if engine is not None or device is not None:
            raise InputError("An operator that is like a DistArray takes its workers and device. Leave those out.")
        if like.ndim > 2:
            raise InputError(f"An operator is like a vector or a block of them, not like the shape {like.shape}.")
        view = algebra.square_matrix(operations.square_like, like)
    else:
        shape = (like, like) if isinstance(like, Integral) else like
        if not isinstance(shape, tuple) or len(shape) != 2:
            raise InputError(
                f"An operator is like a DistTensor or a DistArray, or has a size or a shape of two, not {like!r}."
            )
        empty = Tensor.from_coo(np.empty((2, 0), int), np.empty(0), shape)
        view = distribute(empty, engine=engine, device=device or "auto")._view
    if diagonal is not None:
        diagonal = _own_diagonal(view, diagonal)
    types = [view.handle.cut.dtype if dtype is None else np.dtype(dtype)]
    types += [np.dtype(np.complex64)] if diagonal is not None and diagonal.dtype.kind == "c" else []
    return _FunctionMatrixFree(view, UserFunctions(function, adjoint, inexact(*types), diagonal))


def _own_diagonal(view: TensorView, given: Any) -> DistArray:
    """A copy of the user's diagonal, divided as the rows are."""
    if view.handle.is_collection(given) and not is_dask_array(given):
        given = operands.to_distarray(view, given, 0, "The diagonal", "raise", absent_advice="Add the rows.")
    if view.shape[-1] != view.shape[-2] or np.shape(given) != view.shape[:-1]:
        raise InputError(f"A diagonal of shape {np.shape(given)} does not fit {dimensions(view.shape)}.")
    diagonal = given.copy() if isinstance(given, DistArray) else operands.scatter(view, given, 0, None)
    view.handle.require_fit(diagonal, view.sides[0])
    return diagonal
