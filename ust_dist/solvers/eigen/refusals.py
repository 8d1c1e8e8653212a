"""Refuses the matrices that eigsh cannot take, each with its cause. Every function is collective."""

from itertools import islice

import numpy as np

from ust_dist.errors import InputError
from ust_dist.linalg.operator import LinearOperator
from ust_dist.linalg.vector import Vector
from ust_dist.solvers.eigen import operators
from ust_dist.solvers.inspection import is_hermitian
from ust_dist.solvers.preconditioners.base import refuse_rows
from ust_dist.solvers.preconditioners.spectrum import lanczos
from ust_dist.tensor.types import Array

_INDEFINITE_MASS = "M is indefinite, but eigsh needs x . M x >= 0 for all x, as a mass matrix has"
_CURE = "Check its signs, and that A and M are not swapped."
_MOST_LANCZOS_STEPS = 300
_PROVEN = 1e-8
"""If CG's residual has fallen so far with no negative pivot, no eigenvalue is negative."""


def _unbounded(sign: int) -> tuple[str, str]:
    """The cause and the cure, if the Rayleigh quotient has no bound at the end that is asked for."""
    if sign < 0:
        return (
            "The largest eigenvalues are infinite, since A is not negative where M vanishes",
            "Give all unknowns a mass.",
        )
    return (
        "The smallest eigenvalues cannot be told from infinite ones, since A is not positive where M vanishes",
        "For Lagrange multipliers, eliminate the constraints or impose them by penalties.",
    )


def unbounded_error(sign: int) -> InputError:
    cause, cure = _unbounded(sign)
    return InputError(f"{cause}, or M is indefinite. {cure}")


def require_stiffness(matrix: LinearOperator, has_mass: Array, sign: int) -> None:
    """A massless unknown that is coupled to others needs a diagonal entry of this sign."""
    if (diagonal := matrix.diagonal_vector()) is not None:
        is_coupled = operators.probe_rows(matrix, matrix, has_mass.astype(float), "The matrix").lengths > 0
        cause, cure = _unbounded(sign)
        refuse_rows(matrix, ~has_mass & is_coupled & (sign * diagonal.download().real <= 0), f"{cause},", cure)


def mass_diagonal(mass: LinearOperator, matrix: LinearOperator) -> Array:
    """For a function whose diagonal is not known, the lengths of the rows stand in."""
    lengths = operators.probe_rows(mass, matrix, None, "M").lengths
    if (vector := mass.diagonal_vector()) is None:
        return lengths
    diagonal: Array = matrix.to_layout(vector, 0).download().real.astype(float)
    refuse_rows(matrix, diagonal < 0, f"{_INDEFINITE_MASS}. Its diagonal is negative", _CURE)
    return diagonal


def require_hermitian(matrix: LinearOperator, name: str) -> None:
    if not is_hermitian(matrix):
        kind = "Hermitian" if matrix.dtype.kind == "c" else "symmetric"
        raise InputError(
            f"{name} is not {kind}, which eigsh needs. If boundary conditions have replaced rows but not their "
            "columns, zero those columns too, or remove both with select in Python. For singular values, use svd."
        )


def require_semidefinite(mass: LinearOperator, inverse_diagonal: Vector) -> None:
    """Factorises the tridiagonal matrix of Lanczos's method, which is shifted so that a singular M passes."""
    shift = float(np.finfo(mass.dtype).eps) ** 0.5
    pivot = residual = 1.0
    coupling = 0.0
    for alpha, beta in islice(lanczos(mass, inverse_diagonal, hermitian=True), _MOST_LANCZOS_STEPS):
        pivot = alpha + shift - coupling**2 / pivot
        if not pivot > 0:
            raise InputError(f"{_INDEFINITE_MASS}. {_CURE}")
        coupling = beta
        residual *= beta / pivot
        if residual < _PROVEN:
            return
