"""Gauss-Lobatto-Legendre points, and the operations on an element in plain NumPy."""

from numbers import Integral

import numpy as np
from numpy.polynomial.legendre import Legendre

from ust_dist.emit.helmholtz.form import PAIRS
from ust_dist.errors import InputError
from ust_dist.tensor.types import Array

MOST_ORDER = 15


def gll(order: int) -> tuple[Array, Array, Array]:
    """Computes the Gauss-Lobatto-Legendre rule on the interval from -1 to 1.

    Not collective.

    Args:
        order: The order of the polynomials, from 1 to 15.

    Returns:
        The `order + 1` rising points, their weights, and the matrix D that takes a polynomial's values there to those
            of its derivative.

    Raises:
        Error: If the order is not a whole number in that range.
    """
    if not isinstance(order, Integral) or not 1 <= int(order) <= MOST_ORDER:
        raise InputError(f"The order must be a whole number from 1 to {MOST_ORDER}, not {order!r}.")
    order = int(order)
    legendre = Legendre.basis(order)
    inner = legendre.deriv().roots().real
    inner -= legendre.deriv()(inner) / legendre.deriv(2)(inner)
    points = np.concatenate([[-1], (inner - inner[::-1]) / 2, [1]])
    heights = legendre(points)
    derivative = heights[:, None] / heights / (points[:, None] - points + np.diag(np.full(order + 1, np.inf)))
    return points, 2 / (order * (order + 1) * heights**2), derivative - np.diag(derivative.sum(axis=1))


def cube_weights(weights: Array) -> Array:
    cube: Array = weights[:, None, None] * weights[:, None] * weights
    return cube


def along(matrix: Array, values: Array, axis: int) -> Array:
    """The matrix applied along axis 0, 1 or 2 of elements, whose arrays end in the dimensions (2, 1, 0)."""
    applied: Array = np.einsum(("am,...kjm->...kja", "am,...kmi->...kai", "am,...mji->...aji")[axis], matrix, values)
    return applied


def stiffness_times(D: Array, factors: Array, u: Array) -> Array:
    """Returns D^T G D u for each element. `factors` is G, of shape (6, elements, side, side, side)."""
    gradient = [along(D, u, axis) for axis in range(3)]
    w = np.zeros(u.shape)
    for factor, (a, b) in zip(factors, PAIRS, strict=True):
        for left, right in {(a, b), (b, a)}:
            w += along(D.T, factor * gradient[right], left)
    return w


def stiffness_diagonal(D: Array, factors: Array) -> Array:
    own = [D.diagonal().reshape(-1, *[1] * axis) for axis in range(3)]
    terms = (
        along(D.T**2, factor, a) if a == b else 2 * own[a] * own[b] * factor
        for factor, (a, b) in zip(factors, PAIRS, strict=True)
    )
    return sum(terms, np.zeros(factors.shape[1:]))
