"""Where elements' points lie, and their geometric factors."""

from dataclasses import dataclass

import numpy as np

from ust_dist.elements.mesh import Mesh, deform_points, points_at
from ust_dist.elements.numbering import Numbering
from ust_dist.elements.quadrature import along, cube_weights, gll
from ust_dist.elements.trilinear import coefficients_of, tangents_of
from ust_dist.emit.helmholtz.form import PAIRS
from ust_dist.errors import InputError
from ust_dist.tensor.types import Array


@dataclass(frozen=True)
class Geometry:
    """The points, the mass and the metric of some elements.

    Each array ends in the dimensions (elements, side, side, side).
    """

    points: Array
    mass: Array
    metric: Array
    """The six factors, without the weights of the quadrature."""
    affine: Array
    """For each element, whether its metric is constant."""
    trilinear: Array
    """For each element, whether its points are those of the trilinear map through its corners. An affine one's are."""
    coefficients: Array
    """Of those maps."""


def geometry_of(mesh: Mesh, numbering: Numbering, elements: Array) -> Geometry:
    nodes, weights, D = gll(numbering.side - 1)
    points = deform_points(
        mesh, _between_corners(np.moveaxis(points_at(mesh, numbering.corners[elements]), -1, 0), nodes)
    )
    moved = points - points[..., :1, :1, :1]
    edges = [moved[..., :1, :1, -1:] / 2, moved[..., :1, -1:, :1] / 2, moved[..., -1:, :1, :1] / 2]
    flat = sum(edge * (1 + nodes).reshape(-1, *[1] * axis) for axis, edge in enumerate(edges))
    rounding = 16 * np.finfo(float).eps * abs(points).max(axis=(0, 2, 3, 4))
    affine = abs(moved - flat).max(axis=(0, 2, 3, 4)) <= rounding
    last = len(nodes) - 1
    straight = _between_corners(moved[..., ::last, ::last, ::last], nodes)
    trilinear = affine | (abs(moved - straight).max(axis=(0, 2, 3, 4)) <= rounding)
    coefficients = coefficients_of(points)
    twisted = trilinear & ~affine
    tangents = [np.broadcast_to(edge, moved.shape).copy() for edge in edges]
    for axis, exact in enumerate(tangents_of(coefficients[..., twisted], nodes)):
        tangents[axis][:, twisted] = exact
        tangents[axis][:, ~trilinear] = along(D, moved[:, ~trilinear], axis)
    normals, jacobian = _cofactors(tangents)
    if (inverted := ~(jacobian > 1e-12 * abs(jacobian).max(axis=(1, 2, 3), keepdims=True)).all(axis=(1, 2, 3))).any():
        first = np.flatnonzero(inverted)[numbering.given[elements[inverted]].argmin()]
        if mesh.deform:
            cure = "Deform the mesh less, and do not mirror it."
        elif (jacobian[first] < 0).all():
            cure = "Its corners are in mirrored order: swap its top and bottom."
        else:
            cure = "Move its corners."
        raise InputError(
            f"Element {numbering.given[elements[first]]:,} (counted from 0) is inverted: its Jacobian runs from "
            f"{jacobian[first].min():.3g} to {jacobian[first].max():.3g}. {cure}"
        )
    metric = _metric(normals, jacobian)
    return Geometry(points, jacobian * cube_weights(weights), metric, affine, trilinear, coefficients)


def trilinear_metric(coefficients: Array, nodes: Array) -> Array:
    """Returns the six factors of trilinear maps, without the weights of the quadrature."""
    return _metric(*_cofactors(tangents_of(coefficients, nodes)))


def _between_corners(corners: Array, nodes: Array) -> Array:
    for axis in range(3):
        corners = along(np.column_stack([1 - nodes, 1 + nodes]) / 2, corners, axis)
    return corners


def _cofactors(tangents: list[Array]) -> tuple[list[Array], Array]:
    """Returns the Jacobian's cofactors, a vector for each axis, and its determinant."""
    normals = [np.cross(tangents[axis - 2], tangents[axis - 1], axis=0) for axis in range(3)]
    return normals, (tangents[0] * normals[0]).sum(axis=0)


def _metric(normals: list[Array], jacobian: Array) -> Array:
    metric: Array = np.array([(normals[a] * normals[b]).sum(axis=0) for a, b in PAIRS]) / jacobian
    return metric
