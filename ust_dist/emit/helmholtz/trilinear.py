"""The geometry of an element with straight edges, computed at each point from the coefficients of its map.

The map is the sum of seven vectors times the monomials r, s, rs, t, rt, st and rst. Monomial m has the axes whose bits
are set in m. The vectors are divided by the element's size, and a last coefficient is that size times a constant h1.
"""

from collections.abc import Callable, Sequence

from ust_dist.emit.builder import Builder
from ust_dist.emit.ir import Expr

COEFFICIENTS = 22
SCALE = 21
"""The place of the coefficient that multiplies all factors."""
LINE_VALUES = 15

Triple = Sequence[Expr]


def line_values(b: Builder, coefficient: Callable[[int], Expr], axis: int, across: Sequence[Expr]) -> list[Expr]:
    """Returns what a line of points along an axis has in common. `across` are its coordinates on the next two axes.

    The tangent along the line is constant, and the other two are linear. So there are five vectors: the first tangent,
    and for each other one its value in the middle of the line and its slope.
    """
    own, first, second = (1 << (axis + step) % 3 for step in range(3))
    p, q = across

    def linear(monomial: int, other: int, x: Expr) -> list[Expr]:
        return [
            coefficient(3 * (monomial - 1) + n) + x * coefficient(3 * ((monomial | other) - 1) + n) for n in range(3)
        ]

    first_slope = [b.let("slope", each) for each in linear(own | first, second, q)]
    tangent = [each + p * slope for each, slope in zip(linear(own, second, q), first_slope, strict=True)]
    return [
        *tangent,
        *linear(first, second, q),
        *first_slope,
        *linear(second, first, p),
        *linear(own | second, first, p),
    ]


def normals_at(b: Builder, line: Sequence[Expr], axis: int, x: Expr) -> tuple[list[Triple], Expr]:
    """Returns the Jacobian's cofactors, a vector for each axis, and its determinant at the coordinate x of a line."""
    along = [b.let("tangent", each) for each in line[:3]]
    first, second = ([b.let("tangent", line[at + n] + x * line[at + 3 + n]) for n in range(3)] for at in (3, 9))
    normals = [_cross(b, first, second), _cross(b, second, along), _cross(b, along, first)]
    return [normals[(each - axis) % 3] for each in range(3)], b.let("jacobian", dot(along, normals[0]))


def fluxes_through(b: Builder, normals: Sequence[Triple], weight: Expr, gradient: Triple) -> list[Expr]:
    """Returns G times the gradient without forming G, which saves a third of the work if there is only one field."""
    in_space = [b.let("flux", weight * dot(gradient, [normal[n] for normal in normals])) for n in range(3)]
    return [dot(normal, in_space) for normal in normals]


def dot(left: Triple, right: Triple) -> Expr:
    return left[0] * right[0] + left[1] * right[1] + left[2] * right[2]


def _cross(b: Builder, left: Triple, right: Triple) -> Triple:
    return [b.let("normal", left[n - 2] * right[n - 1] - left[n - 1] * right[n - 2]) for n in range(3)]
