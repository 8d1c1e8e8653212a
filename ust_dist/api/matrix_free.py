"""Operators that are given by a function."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np

from ust_dist.api import operands, operator_products
from ust_dist.api.array import DistArray
from ust_dist.api.dist_tensor import DistTensor
from ust_dist.api.distributing import distribute
from ust_dist.api.function_operator import FunctionOperator, UserFunctions
from ust_dist.api.handle import TensorHandle, TensorView
from ust_dist.api.kinds import is_dask_array
from ust_dist.api.operator import DistOperator
from ust_dist.api.tensor import Tensor
from ust_dist.errors import InputError
from ust_dist.linalg import operations
from ust_dist.tensor.types import inexact
from ust_dist.tensor.wording import dimensions


class MatrixFree(DistOperator):
    """An operator without stored entries. It multiplies and solves as a DistTensor does, collectively.

    It is made by `matrix_free` or `sem.helmholtz`.
    """

    @property
    def H(self) -> Self:
        raise NotImplementedError

    @property
    def T(self) -> Self:
        if self.dtype.kind == "c":
            raise InputError("A complex operator has H, its adjoint, but no plain transpose.")
        return self.H

    def scatter(self, x: Any, *, axis: int | None = None, missing: Any = None) -> DistArray:
        return operands.scatter(self._view, x, axis, missing)

    def from_local(self, part: Any) -> DistArray:
        return operands.from_local(self._view, part)

    def matmul(self, x: Any, *, out: Any = None, alpha: complex = 1, beta: complex = 0) -> Any:
        """alpha * A x + beta * out, as the same kind of array as x. With beta 0, `out` is not read."""
        return operator_products.multiply(self, x, out, alpha, beta)

    def aslinearoperator(self) -> Any:
        """A scipy.sparse.linalg.LinearOperator on whole NumPy arrays."""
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
    """The linear operator x -> function(x). Collective under MPI.

    The function runs on every worker. It takes a DistArray, and returns one, or the worker's rows, or the whole array.
    `like` is a DistTensor or operator, whose shape, workers and division this one takes; or a DistArray, for a square
    operator on arrays with its rows and labels; or a size or shape, which is divided evenly among the workers of
    `engine`. LSQR needs the `adjoint`, and Jacobi the `diagonal`.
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
        view = _square_view(like)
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


def _square_view(array: DistArray) -> TensorView:
    """A matrix without entries, whose rows and columns are divided and labelled as the array's rows are."""
    if array.ndim > 2:
        raise InputError(f"An operator is like a vector or a block of them, not like the shape {array.shape}.")
    place = array._place
    matrix = place.engine.run(operations.square_like, array._vector)
    return TensorView(TensorHandle(place.engine.current(), matrix, (place.labels,) * 2 if place.labels else ()))


def _own_diagonal(view: TensorView, given: Any) -> DistArray:
    """A copy of the user's diagonal, divided as the rows are."""
    if view.handle.is_collection(given) and not is_dask_array(given):
        given = operands.to_distarray(view, given, 0, "The diagonal", "raise", absent_advice="Add the rows.")
    if view.shape[-1] != view.shape[-2] or np.shape(given) != view.shape[:-1]:
        raise InputError(f"A diagonal of shape {np.shape(given)} does not fit {dimensions(view.shape)}.")
    diagonal = given.copy() if isinstance(given, DistArray) else operands.scatter(view, given, 0, None)
    view.handle.require_fit(diagonal, view.sides[0])
    return diagonal
