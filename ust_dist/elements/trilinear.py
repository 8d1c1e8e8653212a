"""The maps of elements with straight edges, in the coefficients from which a kernel computes their geometry.

Coefficients have the shape (7, 3, elements): a vector for each monomial of `emit.helmholtz.trilinear`.
"""

import numpy as np

from ust_dist.tensor.types import Array

_MONOMIALS = range(1, 8)

IDLE_ROW = np.append(np.eye(7)[:, [0, 1, 3]], 0)
"""The row of a lane without an element: a cube whose factors are zero. A row of zeros would give 0 / 0."""


def coefficients_of(points: Array) -> Array:
    """Returns the coefficients of the maps through the corners of points, which are (3, elements, side, side, side).

    They are differences of corners, so they are as exact for an element far from the origin as its corners are.
    """
    last = points.shape[-1] - 1
    terms = points[..., ::last, ::last, ::last] - points[..., :1, :1, :1]
    for axis in (-1, -2, -3):
        low, high = np.moveaxis(terms, axis, 0)
        terms = np.stack([high + low, high - low], axis) / 2
    return np.moveaxis(terms.reshape(*points.shape[:2], 8)[..., 1:], -1, 0)


def tangents_of(coefficients: Array, nodes: Array) -> list[Array]:
    """Returns the derivative of the maps along each axis, as (3, elements, side, side, side)."""
    side = len(nodes)
    coordinates = [nodes.reshape(-1, *[1] * axis) for axis in range(3)]
    tangents = []
    for axis in range(3):
        slopes = np.zeros((7, side, side, side))
        for slope, monomial in zip(slopes, _MONOMIALS, strict=True):
            slope += monomial >> axis & 1
            for other in {0, 1, 2} - {axis}:
                slope *= coordinates[other] if monomial >> other & 1 else 1
        tangents.append(np.einsum("mxe,mkji->xekji", coefficients, slopes))
    return tangents


def packed(coefficients: Array, h1: Array) -> Array:
    """Returns a row for each element as the kernel takes it, with a factor for each element in it.

    The vectors are brought to about unit size, since their fourth powers could leave the range of single precision.
    """
    size = 2 ** np.round(np.log2(abs(coefficients).max(axis=(0, 1))))
    return np.column_stack([(coefficients / size).reshape(21, -1).T, size * h1])


def unpacked(rows: Array) -> tuple[Array, Array]:
    """Returns the coefficients in rows of `packed`, and the numbers that multiply their metrics."""
    return rows[:, :-1].T.reshape(7, 3, -1), rows[:, -1]
