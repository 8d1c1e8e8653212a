"""The diagonal preconditioners: division by the diagonal, by the sizes of the rows or by the lengths of the columns."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.emit.ir import Expr
from ust_dist.errors import InputError
from ust_dist.linalg.operator import LinearOperator
from ust_dist.linalg.summands import magnitude_of
from ust_dist.linalg.vector import Vector
from ust_dist.linalg.workspace import Workspace
from ust_dist.solvers.equilibration import Equilibration, equilibrate
from ust_dist.solvers.inspection import diagonal_signs, vector_extremes
from ust_dist.solvers.preconditioners.base import Scaling, refuse_rows
from ust_dist.solvers.weighted_rows import equilibrate_least_squares, pinned_column_lengths
from ust_dist.tensor.types import Array


def inverse_diagonal(matrix: LinearOperator, user: str) -> Vector:
    """Collective. The reciprocals of the diagonal. `user` names who asks, for the errors."""
    require_nonzero_diagonal(matrix, user)
    return pseudoinverse_diagonal(matrix)


def require_nonzero_diagonal(matrix: LinearOperator, user: str) -> None:
    """Collective. Raises an error that names the `user` if the diagonal is unknown or has a zero."""
    if (signs := diagonal_signs(matrix)) is None:
        raise InputError(f"{user} divides by the diagonal. Give that to matrix_free, or use no preconditioner.")
    if 0 in signs:
        problem = f"{user} divides by the diagonal, which is zero"
        refuse_rows(matrix, np.asarray(matrix.diagonal()) == 0, problem, 'Use `precond="schur"` or `"ilu"`.')


def pseudoinverse_diagonal(matrix: LinearOperator) -> Vector:
    """Collective. The reciprocals of a known diagonal, with 0 where the diagonal is 0."""
    diagonal = matrix.diagonal_vector()
    assert diagonal is not None
    with raise_on_all_ranks(matrix.worker.comm):
        return diagonal.mapped(_reciprocal, diagonal.dtype)


def _reciprocal(value: Any) -> Any:
    return value if value == 0 else 1 / value


class DiagonalScaling(Scaling):
    """Multiplies by a factor for each row, or with `axis=1` for each column."""

    def __init__(self, matrix: LinearOperator, factors: Array | Vector, axis: int = 0) -> None:
        super().__init__(matrix)
        self._axis = axis
        with raise_on_all_ranks(matrix.worker.comm):
            self._vector = factors if isinstance(factors, Vector) else matrix.vector(factors, axis)
        if axis:
            self.least_factor = vector_extremes(self._vector)[0]

    def with_positive_pivots(self) -> LinearOperator:
        with raise_on_all_ranks(self.worker.comm):
            magnitudes = self._vector.mapped(abs, np.finfo(self._vector.dtype).dtype)
        return DiagonalScaling(self, magnitudes, self._axis)

    def fused(self, workspace: Workspace) -> Callable[[Expr], Expr]:
        factor = workspace.adopt("inverse_diagonal", self._vector)
        return lambda value: factor * value


class RowScaling(DiagonalScaling):
    """Division by the rows' sizes, which stands for no preconditioner where those are uneven or extreme.

    A multiplier's row is also divided by the size of its equilibrated column, which estimates the Schur complement.
    """

    def __init__(self, matrix: LinearOperator, equilibration: Equilibration) -> None:
        weights = np.ones(len(matrix.layouts[0].local)) if equilibration.weights is None else equilibration.weights
        factors = weights / equilibration.light
        multipliers = equilibration.multipliers
        if multipliers is not None and (columns := matrix.entry_sums(magnitude_of, factors, axis=1)) is not None:
            factors = factors / np.where(multipliers & (columns > 0), columns, 1)
        super().__init__(matrix, factors.astype(np.finfo(matrix.dtype).dtype))


class ColumnScaling(DiagonalScaling):
    """Division by the columns' lengths, which is Jacobi's preconditioner for the normal equations.

    A column that is empty, or whose length is out of range, stays as it is.
    """

    def __init__(self, matrix: LinearOperator, lengths: Array | None) -> None:
        if lengths is None:
            raise InputError(
                'Jacobi for least squares needs the columns\' lengths, which an operator lacks. Use `precond="none"`.'
            )
        limits = np.finfo(matrix.dtype)
        usable = (lengths > limits.tiny) & (lengths < 1 / limits.tiny)
        super().__init__(matrix, (1 / np.where(usable, lengths, 1)).astype(limits.dtype), axis=1)


def no_preconditioner(matrix: LinearOperator, least_squares: bool) -> Scaling:
    """Collective. The identity, unless the matrix is scaled so badly that no method would work without a scaling."""
    if least_squares and (lengths := pinned_column_lengths(matrix)) is not None:
        return ColumnScaling(matrix, lengths)
    equilibration = equilibrate_least_squares(matrix, scaled_columns=False) if least_squares else equilibrate(matrix)
    limits = np.finfo(matrix.dtype)
    extreme = not limits.tiny**0.25 < equilibration.light < limits.max**0.25
    if least_squares and extreme:  # one factor for all columns keeps the solution of least norm
        factors = np.full(len(matrix.layouts[1].local), 1 / equilibration.light, limits.dtype)
        return DiagonalScaling(matrix, factors, axis=1)
    if not least_squares and (extreme or equilibration.weights is not None):
        return RowScaling(matrix, equilibration)
    return Scaling(matrix)
