"""Builds a preconditioner from its name. The modules that need SciPy are imported only when they are used."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ust_dist.errors import InputError
from ust_dist.linalg.high_order import HighOrderOperator
from ust_dist.linalg.operator import LinearOperator
from ust_dist.linalg.vector import Vector
from ust_dist.solvers.equilibration import equilibrate, natural_factors, second_field
from ust_dist.solvers.inspection import column_lengths, diagonal_signs, on_any_rank
from ust_dist.solvers.preconditioners.base import PreconditionerOperator, RowScaledPreconditioner, Scaling, refuse_rows
from ust_dist.solvers.preconditioners.chebyshev import Chebyshev
from ust_dist.solvers.preconditioners.choice import PreconditionerChoice
from ust_dist.solvers.preconditioners.jacobi import (
    ColumnScaling,
    DiagonalScaling,
    inverse_diagonal,
    no_preconditioner,
    require_nonzero_diagonal,
)
from ust_dist.solvers.preconditioners.nodes import find_node_size
from ust_dist.solvers.reduced import ReducedOperator
from ust_dist.solvers.weighted_rows import has_columns_in_mixed_units
from ust_dist.tensor.types import Array


class Hints(NamedTuple):
    """The vectors that the user has given about the matrix."""

    near_null: Vector | None = None
    fields: Vector | None = None


def cheapest(matrix: LinearOperator, least_squares: bool) -> PreconditionerChoice:
    """Collective. The scaling with which `auto` starts.

    Scaling columns gives up the solution of least norm, so that is done only where it must be.
    """
    if least_squares:
        return PreconditionerChoice("jacobi" if has_columns_in_mixed_units(matrix) else "none")
    signs = diagonal_signs(matrix)
    if signs is None or 0 in signs:
        return PreconditionerChoice("none")
    # A multiplier's diagonal entry says nothing about its unit, and `none` works that out where rows are uneven.
    equilibration = equilibrate(matrix)
    uneven_saddle = equilibration.weights is not None and equilibration.multipliers is not None
    return PreconditionerChoice("none" if uneven_saddle else "jacobi")


def build(
    choice: PreconditionerChoice,
    matrix: LinearOperator,
    hints: Hints,
    *,
    least_squares: bool = False,
    lasting: bool = False,
    previous: LinearOperator | None = None,
) -> PreconditionerOperator:
    """Collective. Builds the chosen preconditioner.

    A `lasting` preconditioner stays valid when the matrix gets new values. It can then be given as `previous`, so that
    the new preconditioner reuses its set-up.
    """
    if least_squares and choice.name not in ("auto", "none", "jacobi"):
        raise InputError(f"Least squares take the preconditioner none or jacobi, not {choice.name}.")
    if least_squares and (choice.block_size or choice.near_null or choice.fields):
        raise InputError("Least squares have no use for coordinates, block_size, near_null or fields. Leave them out.")
    if choice.name == "auto":
        choice = cheapest(matrix, least_squares)
    if lasting and choice.name in ("chebyshev", "amg"):
        matrix = matrix.frozen()
    built: PreconditionerOperator
    if choice.name == "none":
        built = no_preconditioner(matrix, least_squares)
    elif choice.name == "jacobi" and least_squares:
        built = ColumnScaling(matrix, column_lengths(matrix))
    elif choice.name == "jacobi":
        built = DiagonalScaling(matrix, inverse_diagonal(matrix, "Jacobi"))
    else:
        built = _in_natural_units(choice, matrix, hints, lasting, previous)
    built.name = str(choice)
    built.prefers_gmres = choice.name in ("lu", "schur")
    built.varies = lasting or not isinstance(built, Scaling)
    return built


def _in_natural_units(
    choice: PreconditionerChoice, matrix: LinearOperator, hints: Hints, lasting: bool, previous: LinearOperator | None
) -> PreconditionerOperator:
    """Builds a preconditioner from the matrix's entries, with mixed units undone and boundary values eliminated."""
    equilibration = equilibrate(matrix)
    if not equilibration.finite and (sizes := matrix.row_sizes()) is not None:
        refuse_rows(matrix, ~np.isfinite(sizes), "The matrix holds an infinity or NaN", "Check its values.")
    second = _second_field(matrix, hints.fields) if choice.name == "schur" else None
    as_written = matrix
    factors = natural_factors(matrix, equilibration)
    if factors is not None or (equilibration.boundary is not None and matrix.known_rows() is None):
        matrix = ReducedOperator(matrix, factors, equilibration.boundary)
    if choice.name == "amg" and diagonal_signs(matrix) is not None:
        require_nonzero_diagonal(matrix, "AMG")
    if isinstance(previous, RowScaledPreconditioner):
        previous = previous.inner
    built = previous.renewed(matrix) if isinstance(previous, PreconditionerOperator) else None
    if built is None:
        if choice.name == "amg" and choice.coarsening != "classical" and not (choice.block_size or hints.near_null):
            choice = replace(choice, block_size=find_node_size(as_written))
        built = _from_entries(choice, matrix, hints.near_null, second, lasting)
    built.is_negative = diagonal_signs(matrix) == {-1}
    return built if factors is None else RowScaledPreconditioner(built, matrix.vector(factors))


def _second_field(matrix: LinearOperator, fields: Vector | None) -> Array:
    if fields is not None:
        numbers = matrix.to_layout(fields, 0).download().ravel()
        marks: Array = numbers == 1
        if on_any_rank(matrix, ~marks & (numbers != 0)) or not (
            on_any_rank(matrix, marks) and on_any_rank(matrix, ~marks)
        ):
            raise InputError("fields must be 0 for the rows of the first field and 1 for the second's, and have both.")
        return marks
    if (found := second_field(matrix)) is not None:
        return found
    matrix.entries("The Schur preconditioner")  # which refuses an operator that has none
    raise InputError(
        "The Schur preconditioner finds no zero block, since the diagonal has one sign throughout. Mark the rows of "
        'the second field with `fields=`, or use `precond="amg"`.'
    )


def _from_entries(
    choice: PreconditionerChoice, matrix: LinearOperator, near_null: Vector | None, second: Array | None, lasting: bool
) -> PreconditionerOperator:
    if choice.name == "chebyshev":
        return Chebyshev(matrix, choice.degree or 3)
    if choice.name == "block_jacobi":
        from ust_dist.solvers.preconditioners.block_jacobi import BlockJacobi

        return BlockJacobi(matrix, choice.block_size or 6)
    if choice.name == "ilu":
        from ust_dist.solvers.preconditioners.ilu import Ilu

        return Ilu(matrix)
    if choice.name in ("schwarz", "lu"):
        from ust_dist.solvers.preconditioners.schwarz import direct_solve, overlapping_schwarz

        if choice.name == "lu":
            return direct_solve(matrix, choice.most_fill)
        return overlapping_schwarz(matrix, choice.overlap or 2, exact=choice.subdomain == "lu")
    from ust_dist.solvers.multigrid.amg import Amg, AmgOptions
    from ust_dist.solvers.multigrid.orders import PMultigrid
    from ust_dist.solvers.schur import Schur

    options = AmgOptions(choice.coarsening, choice.smoother, choice.degree, choice.block_size, near_null)
    if second is not None:
        return Schur(matrix, second, options)
    needs_entries = choice.smoother == "ilu" or near_null is not None or (choice.block_size or 1) > 1
    if isinstance(matrix, HighOrderOperator) and not needs_entries:
        return PMultigrid(matrix, options)
    return Amg(matrix, options, renewable=lasting)
