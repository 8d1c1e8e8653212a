"""A run of elements: its geometry on the device, and how their points map to nodes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from ust_dist.comm.calls import checksum
from ust_dist.elements import trilinear
from ust_dist.elements.colouring import colour_elements
from ust_dist.elements.fields import PointValues, real_field
from ust_dist.elements.geometry import geometry_of
from ust_dist.elements.group import ElementGroup, interleave
from ust_dist.elements.mesh import Mesh, mesh_checksum
from ust_dist.elements.numbering import Numbering
from ust_dist.elements.quadrature import cube_weights, gll, stiffness_diagonal
from ust_dist.emit.helmholtz.form import Form
from ust_dist.errors import InputError
from ust_dist.linalg.worker import Worker
from ust_dist.tensor.types import Array, DType, index_type
from ust_dist.threads import spans

_POINTS_AT_ONCE = 1 << 16
_LEAST_RECOMPUTED_ORDER = 2
"""At order 1, the factors of a trilinear element are few, and faster to read than to compute."""
GEOMETRIES = ("stored", "affine", "affine_h1", "trilinear", "trilinear_h1")


@dataclass(frozen=True)
class Equation:
    """The operator -div(h1 grad u) + h2 u on a mesh, with its order and its Dirichlet boundary.

    A coefficient is a number, a function of x, y and z, or a value for each element.
    """

    mesh: Mesh
    order: int
    h1: object
    h2: object
    dirichlet: object
    dtype: DType

    def __str__(self) -> str:
        """Tells equations apart, for ranks that compare their calls. Functions are taken on trust."""
        mesh = f"{self.mesh!r} with the checksum {mesh_checksum(self.mesh):016x}"
        terms = (f"{name}={_describe(getattr(self, name))}" for name in ("order", "h1", "h2", "dirichlet", "dtype"))
        return ", ".join([mesh, *terms])


def _describe(given: object) -> str:
    if isinstance(given, np.ndarray):
        return f"an array with the checksum {checksum(given):016x}"
    return "a function" if callable(given) else str(given)


@dataclass(frozen=True)
class ShardGroup:
    """A group of elements within its shard, with the index from their points to the nodes.

    If it is `outer`, it touches ghosts, and works on copies: the `fetched` nodes.
    """

    group: ElementGroup
    elements: Array
    outer: bool
    index: Array
    """Where each point finds its node. A node on the Dirichlet boundary has the complement of its place."""


def chunks(elements: Array, side: int) -> Iterator[slice]:
    return (slice(span.start, span.stop) for span in spans(range(len(elements)), max(1, _POINTS_AT_ONCE // side**3)))


def _coefficient(given: object, name: str, points: Array, numbers: Array) -> Array:
    if isinstance(given, np.ndarray) and given.ndim == 1:
        return np.broadcast_to(given[numbers, None, None, None], points.shape[1:])
    return given.of(numbers) if isinstance(given, PointValues) else real_field(given, points, name)


class ElementShard:
    """A run of elements, with the nodes that it owns and its groups on the device.

    `sums` has a row for each own node and then each ghost: its mass, that times h2, and the stiffness's diagonal.
    """

    def __init__(self, worker: Worker, equation: Equation, numbering: Numbering, run: range) -> None:
        self._worker = worker
        self._equation = equation
        elements = np.arange(run.start, run.stop)
        self.owned = owned = range(*numbering.first_node[[run.start, run.stop]])
        nodes = numbering.nodes(elements).reshape(len(elements), numbering.side**3)
        fixed = numbering.fixed(elements).reshape(nodes.shape)
        outer = nodes.min(axis=1) < owned.start
        self.fetched = np.unique(nodes[outer])
        self.ghosts = self.fetched[self.fetched < owned.start]
        rows = nodes - owned.start
        rows[rows < 0] = len(owned) + np.searchsorted(self.ghosts, nodes[rows < 0])
        points, self.sums, kinds, arrays = self._compute_geometry(numbering, elements, rows)
        self.points = points[:, : len(owned)]
        is_fixed = np.zeros(len(self.sums), bool)
        is_fixed[rows[fixed]] = True
        self.fixed = is_fixed[: len(owned)]
        self.groups = list[ShardGroup]()
        for is_outer, (number, kind) in product((False, True), enumerate(GEOMETRIES)):
            within = np.flatnonzero(outer[kinds == number] == is_outer)
            if len(within):
                form = self._form(kind)
                chosen = np.flatnonzero(kinds == number)[within]
                order, colours = colour_elements(numbering.corners[elements[chosen]], form.lanes)
                group = self._group(form, colours, {name: array[within[order]] for name, array in arrays[kind].items()})
                chosen = chosen[order]
                place = np.searchsorted(self.fetched, nodes[chosen]) if is_outer else rows[chosen]
                index = interleave(np.where(fixed[chosen], ~place, place), form.lanes, -1, self._index)
                self.groups.append(ShardGroup(group, elements[chosen], is_outer, index))

    @property
    def _index(self) -> DType:
        return index_type(len(self.sums))

    def _compute_geometry(
        self, numbering: Numbering, elements: Array, rows: Array
    ) -> tuple[Array, Array, Array, dict[str, dict[str, Array]]]:
        """The nodes' coordinates and sums, each element's kind of geometry, and for each kind its elements' arrays."""
        equation = self._equation
        side = numbering.side
        count = len(self.owned) + len(self.ghosts)
        points = np.zeros((3, count))
        sums = np.zeros((3, count))
        kinds = np.zeros(len(elements), int)
        _, weights, D = gll(side - 1)
        parts = {kind: list[dict[str, Array]]() for kind in GEOMETRIES}
        for span in chunks(elements, side):
            shape = geometry_of(equation.mesh, numbering, elements[span])
            numbers = numbering.given[elements[span]]
            h1, h2 = (_coefficient(getattr(equation, name), name, shape.points, numbers) for name in ("h1", "h2"))
            if (negative := (h1 < 0).any(axis=(1, 2, 3))).any():
                raise InputError(f"h1 must not be negative, but it is in element {numbers[negative].min():,}.")
            factors = shape.metric * (h1 * cube_weights(weights))
            for total, values in zip(sums, (shape.mass, h2 * shape.mass, stiffness_diagonal(D, factors)), strict=True):
                np.add.at(total, rows[span].ravel(), values.ravel())
            own = numbering.nodes(elements[span]) >= numbering.first_node[elements[span], None, None, None]
            points[:, rows[span][own.reshape(len(own), -1)]] = shape.points[:, own]
            h1 = h1.reshape(len(h1), -1)
            metric = shape.metric[..., 0, 0, 0].T
            varies = (h1 != h1[:, :1]).any(axis=1)
            recomputed = shape.trilinear & (equation.order >= _LEAST_RECOMPUTED_ORDER)
            kinds[span] = np.select([shape.affine, recomputed], [1 + varies, 3 + varies])
            found = (
                {"G": factors.reshape(6, len(h1), -1).transpose(1, 0, 2)},
                {"G": metric * h1[:, :1]},
                {"G": metric, "h1": h1},
                {"G": trilinear.packed(shape.coefficients, h1[:, 0])},
                {"G": trilinear.packed(shape.coefficients, np.ones(len(h1))), "h1": h1},
            )
            for number, (kind, arrays) in enumerate(zip(GEOMETRIES, found, strict=True)):
                parts[kind].append(
                    {name: a[kinds[span] == number].astype(equation.dtype) for name, a in arrays.items()}
                )
        joined = {
            k: {name: np.concatenate([p[name] for p in own]) for name in own[0]} for k, own in parts.items() if own
        }
        return points, sums.T, kinds, joined

    def _form(self, kind: str) -> Form:
        dtype = self._equation.dtype
        return Form(self._equation.order + 1, dtype, dtype, self._worker.device.kind != "cpu", kind, self._index)

    def _group(self, form: Form, colours: list[int], arrays: dict[str, Array]) -> ElementGroup:
        nodes, weights, D = gll(form.side - 1)
        more = {} if form.geometry == "stored" else {"weights": cube_weights(weights)}
        if form.is_trilinear:
            more["nodes"] = nodes
        return ElementGroup(self._worker, form, colours, D, **arrays, **more)
