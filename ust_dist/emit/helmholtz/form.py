"""What an element kernel computes, and the layout of its arrays, which all variants share.

An element's points are numbered (k * side + j) * side + i, with i along the first axis. On a CPU, the geometry and the
index interleave `lanes` elements point by point.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from ust_dist.emit import ir
from ust_dist.emit.builder import Builder
from ust_dist.emit.helmholtz import trilinear
from ust_dist.emit.ir import INDEX, Expr, ExprLike, Load, cast
from ust_dist.tensor.types import DType

FACTORS = ("g11", "g22", "g33", "g12", "g13", "g23")
PAIRS = ((0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2))
"""The axes of the six geometric factors."""
_ROWS = ((0, 3, 4), (3, 1, 5), (4, 5, 2))


@dataclass(frozen=True)
class Form:
    """What an element kernel computes: its order, its types and its kind of geometry."""

    side: int
    """The points along an edge: the order plus one."""
    dtype: DType
    stored: DType
    """Of D and the geometry."""
    gpu: bool
    geometry: str = "stored"
    """G for each point, with h1 in it; "affine", G for each element; or "trilinear", each element's map.

    With "affine_h1" and "trilinear_h1", h1 is given apart for each point.
    """
    index: DType | None = None
    """If there is one, u is gathered from a vector of nodes, and w added to one. A negative entry is left out."""
    fields: int = 1
    """So many neighbouring columns of u share one reading of the geometry."""
    many_columns: bool = False
    mirrored: bool = False
    """D is minus itself turned by half a circle, as for any points that are symmetric. Only a CPU makes use of that."""

    @property
    def points(self) -> int:
        return self.side**3

    @property
    def is_affine(self) -> bool:
        return self.geometry in ("affine", "affine_h1")

    @property
    def is_trilinear(self) -> bool:
        return self.geometry in ("trilinear", "trilinear_h1")

    @property
    def has_h1(self) -> bool:
        return self.geometry in ("affine_h1", "trilinear_h1")

    @property
    def lanes(self) -> int:
        return 1 if self.gpu else 64 // self.stored.itemsize

    def __str__(self) -> str:
        formula = "w += Q^T D^T G D Q u" if self.index else "w = D^T G D u"
        index = f", {self.index} indices" if self.index else ""
        fields = f"{self.fields} of many" if self.many_columns else str(self.fields)
        order = f"order {self.side - 1}"
        if self.mirrored:
            order += ", mirrored D"
        return f"{formula}, {order}, {self.geometry} {self.stored} G{index}, {fields} x {self.dtype}"


@dataclass(frozen=True)
class Variant:
    """One way to spread an element kernel's work over threads or vector lanes."""

    family: str
    elements: int
    """To a block of threads, or to a vector."""
    prefetch: bool = False

    def __str__(self) -> str:
        prefetch = ", prefetch" if self.prefetch else ""
        return f"{self.family}(elements={self.elements}{prefetch})"


def total(terms: Sequence[Expr]) -> Expr:
    """Returns the sum of the terms, added in pairs so that no addition waits long for another."""
    half = len(terms) // 2
    return reduce(add, terms) if len(terms) < 4 else total(terms[:half]) + total(terms[half:])


def fluxes(factors: Sequence[Expr], gradient: Sequence[Expr]) -> list[Expr]:
    return [total([factors[n] * part for n, part in zip(row, gradient, strict=True)]) for row in _ROWS]


class ElementArguments:
    """An element kernel's arguments, and how they are indexed.

    An element is given as its group and its lane there, which on a GPU is 0.

    A launch takes the elements from `first` to `stop`. With an index, only those of one group may share nodes.
    """

    def __init__(self, b: Builder, form: Form) -> None:
        self.b = b
        self.form = form
        self.first = b.scalar("first")
        self.stop = b.scalar("stop")
        self.D = b.array("D", form.stored)
        self.G = b.array("G", form.stored, streamed=form.geometry == "stored")
        self.u = b.array("u", form.dtype)
        self.w = b.array("w", form.dtype)
        self.index = b.array("index", form.index, streamed=True) if form.index else None

    def tasks(self, variant: Variant) -> Expr:
        return (self.stop - self.first + (variant.elements - 1)) // variant.elements

    def place(self, group: Expr, lane: ExprLike, point: ExprLike) -> Expr:
        return (group * self.form.points + point) * self.form.lanes + lane

    def _column(self, row: Expr, field: ExprLike) -> Expr:
        if not self.form.many_columns:
            return row
        return row * self.b.scalar("columns") + self.b.scalar("first_column") + field

    def read(self, group: Expr, lane: ExprLike, point: ExprLike, field: ExprLike) -> Load:
        """Returns the value of u at a point, whatever the index's sign."""
        form = self.form
        if self.index is not None:
            return self.u[self._column(cast(self.index[self.place(group, lane, point)], INDEX), field)]
        element = ir.minimum(group * form.lanes + lane, self.stop - 1) if form.lanes > 1 else group
        return self.u[self._column(element * form.points + point, field)]

    def source(self, group: Expr, lane: ExprLike, point: ExprLike, field: ExprLike) -> Expr:
        value = self.read(group, lane, point, field)
        return value if self.index is None else ir.select(self.index[self.place(group, lane, point)] >= 0, value, 0)

    def node(self, element: Expr, point: ExprLike) -> Expr:
        """Names the row of u and w for a point on a GPU. A compiler would repeat the streamed load at each use."""
        place = self.place(element, 0, point)
        return self.b.let("node", place if self.index is None else self.index[place])

    def gather(self, node: Expr, field: ExprLike) -> Expr:
        """Returns u at a node, or 0 at a negative one. That reads the first row, so no branch lies between loads."""
        if self.index is None:
            return self.u[self._column(node, field)]
        value = self.b.let("value", self.u[self._column(cast(ir.maximum(node, 0), INDEX), field)])
        return ir.select(node >= 0, value, 0)

    def scatter(self, node: Expr, field: ExprLike, value: Expr) -> None:
        target = self.w[self._column(cast(node, INDEX), field)]
        if self.index is None:
            self.b.assign(target, value)
            return
        with self.b.when(node >= 0):
            self.b.add(target, value)

    def target(self, group: Expr, lane: ExprLike, point: ExprLike, field: ExprLike) -> Load:
        """Returns the place in w of a point, whatever the index's sign."""
        if self.index is not None:
            return self.w[self.read(group, lane, point, field).index]
        return self.w[self._column((group * self.form.lanes + lane) * self.form.points + point, field)]

    def store(self, group: Expr, lane: ExprLike, point: ExprLike, field: ExprLike, value: Expr) -> None:
        target = self.target(group, lane, point, field)
        if self.index is None:
            self.b.assign(target, value)
            return
        with self.b.when(self.index[self.place(group, lane, point)] >= 0):
            self.b.add(target, value)

    def factors(self, group: Expr, lane: ExprLike, point: ExprLike) -> list[Expr]:
        """Returns G at a point, if it is stored or affine."""
        b = self.b
        form = self.form
        if form.geometry == "stored":
            places = (
                (group * 6 + n) * form.points + point
                if form.gpu
                else ((group * form.points + point) * 6 + n) * form.lanes + lane
                for n in range(6)
            )
            return [b.let(name, cast(self.G[at], form.dtype)) for name, at in zip(FACTORS, places, strict=True)]
        weight = self._weight(group, lane, point)
        weight = b.let("weight", weight) if form.gpu or form.has_h1 else weight
        return [b.let(name, weight * self.G[(group * 6 + n) * form.lanes + lane]) for n, name in enumerate(FACTORS)]

    def _weight(self, group: Expr, lane: ExprLike, point: ExprLike) -> Expr:
        """Returns the quadrature's weight, times h1 if that is given for each point."""
        form = self.form
        weight = cast(self.b.array("weights", form.stored)[point], form.dtype)
        if form.has_h1:
            weight *= self.b.array("h1", form.stored, streamed=True)[self.place(group, lane, point)]
        return weight

    def coefficient(self, group: Expr, lane: ExprLike, number: ExprLike) -> Expr:
        """Returns a coefficient of a trilinear element."""
        return cast(self.G[(group * trilinear.COEFFICIENTS + number) * self.form.lanes + lane], self.form.dtype)

    def coordinate(self, number: ExprLike) -> Expr:
        """Returns the place of a line's point, between -1 and 1."""
        return self.b.let("coordinate", cast(self.b.array("nodes", self.form.stored)[number], self.form.dtype))

    def line_values(self, group: Expr, lane: ExprLike, axis: int, across: Sequence[Expr]) -> list[Expr]:
        """Returns what a line of a trilinear element has in common. `across` are its places on the next two axes."""
        coordinates = [self.coordinate(each) for each in across]
        return trilinear.line_values(self.b, lambda n: self.coefficient(group, lane, n), axis, coordinates)

    def trilinear_weight(self, group: Expr, lane: ExprLike, point: ExprLike, jacobian: Expr) -> Expr:
        """Returns what the product of two normals is multiplied by to give a factor."""
        scale = self.coefficient(group, lane, trilinear.SCALE)
        return self.b.let("weight", self._weight(group, lane, point) * scale / jacobian)

    def column(self, element: Expr, i: Expr, j: Expr) -> list[Expr]:
        """Names what a GPU's thread keeps for a column of points along t. That is nothing unless G is trilinear."""
        values = self.line_values(element, 0, 2, (i, j)) if self.form.is_trilinear else []
        return [self.b.let("column", each) for each in values]

    def column_factors(self, element: Expr, column: Sequence[Expr], k: Expr, point: Expr) -> list[Expr]:
        """Returns G at a point on a GPU, which lies at the height k of its column."""
        if not self.form.is_trilinear:
            return self.factors(element, 0, point)
        normals, jacobian = trilinear.normals_at(self.b, column, 2, self.coordinate(k))
        weight = self.trilinear_weight(element, 0, point, jacobian)
        products = (trilinear.dot(normals[left], normals[right]) for left, right in PAIRS)
        return [self.b.let(name, weight * each) for name, each in zip(FACTORS, products, strict=True)]
