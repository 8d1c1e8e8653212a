"""Interpolation between the nodes of two polynomial orders on the same elements."""

from collections.abc import Callable

import numpy as np

from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.devices.base import DeviceArray
from ust_dist.elements.numbering import Numbering
from ust_dist.elements.quadrature import gll
from ust_dist.emit.frontend import KernelCall
from ust_dist.emit.multigrid import orders
from ust_dist.emit.product import Operation
from ust_dist.linalg.block import bind_scaling
from ust_dist.linalg.halo import GhostAccumulate, GhostUpdate, Halo
from ust_dist.linalg.layout import Layout
from ust_dist.linalg.plan import Action, Plan
from ust_dist.linalg.vector import Vector
from ust_dist.linalg.worker import Worker
from ust_dist.tensor.types import Array, DType
from ust_dist.threads import spans

_POINTS_AT_ONCE = 1 << 18


def interpolation_matrix(fine_order: int, coarse_order: int) -> Array:
    """The Lagrange polynomials of the coarse points, as columns of their values at the fine points."""
    fine = gll(fine_order)[0]
    coarse = gll(coarse_order)[0]
    columns = []
    for number, point in enumerate(coarse):
        others = np.delete(coarse, number)
        columns.append(((fine[:, None] - others) / (point - others)).prod(axis=1))
    return np.column_stack(columns)


def _offsets_in_own_runs(numbering: Numbering) -> Array:
    """For each point, the place of its node among those that its element owns, or -1 if an earlier one owns it."""
    count = len(numbering.corners)
    points = numbering.side**3
    offsets = np.empty((count, points), np.int16)
    for span in spans(range(count), _POINTS_AT_ONCE // points):
        elements = np.arange(span.start, span.stop)
        nodes = numbering.nodes(elements).reshape(-1, points)
        offsets[elements] = np.maximum(nodes - numbering.first_node[elements, None], -1)
    return offsets


class OrderTransfer:
    """The interpolation from a coarse numbering's nodes to a fine one's, and its transpose.

    The polynomials are continuous, so a fine node needs only the element that owns it. A halo gives each element a copy
    of its coarse nodes. Run backwards, it adds their copies in the order of the elements, whatever the workers.
    """

    def __init__(self, worker: Worker, fine: Numbering, coarse: Numbering, coarse_layout: Layout) -> None:
        """Collective."""
        self._worker = worker
        self._elements = len(fine.corners)
        self._matrix = interpolation_matrix(fine.side - 1, coarse.side - 1)
        with raise_on_all_ranks(worker.comm):
            first = worker.device.upload(fine.first_node - fine.first_node[0])
            self._nodes = orders.OwnedNodes(first, worker.device.upload(_offsets_in_own_runs(fine)))
            copied = coarse.nodes(np.arange(self._elements)).ravel()
        self._halo = Halo(worker, coarse_layout, [copied])

    def bind_prolongation(self, coarse: Vector, fine: Vector) -> Action:
        """Collective. Binds fine += P coarse."""
        with raise_on_all_ranks(self._worker.comm):
            update = GhostUpdate(self._halo, fine.dtype, fine.columns)
            slices = self._new_slices(fine)
            across = self._bind_across(self._matrix, fine, update.ghosts, slices)
            within = self._bind_within(orders.prolong_slices, fine, slices, fine.array)
            plan = Plan(*update.start, *update.finish, across, within)
        plan.set("x", coarse.address)
        return plan

    def bind_restriction(self, fine: Vector, coarse: Vector) -> Action:
        """Collective. Binds coarse = P^T fine."""
        worker = self._worker
        operation = Operation(fine.dtype, many_columns=fine.columns > 1)
        with raise_on_all_ranks(worker.comm):
            accumulate = GhostAccumulate(self._halo, operation, fine.columns)
            slices = self._new_slices(fine)
            within = self._bind_within(orders.restrict_slices, fine, fine.array, slices)
            across = self._bind_across(self._matrix.T, fine, slices, accumulate.ghosts)
            clear = bind_scaling(worker, operation, coarse.array, coarse.shape[0] * coarse.columns, beta=0)
            plan = Plan(within, across, *accumulate.start, *clear, *accumulate.finish)
        plan.set("y", coarse.address)
        return plan

    def _new_slices(self, like: Vector) -> DeviceArray:
        """Room for elements that have the fine number of slices, each with the coarse number of points."""
        fine, coarse = self._matrix.shape
        return self._worker.device.empty((self._elements * fine * coarse**2, like.columns), like.dtype)

    def _upload(self, matrix: Array, dtype: DType) -> orders.Interpolation:
        weights = self._worker.device.upload(np.ascontiguousarray(matrix, np.finfo(dtype).dtype))
        return orders.Interpolation(weights, range(matrix.shape[0]), range(matrix.shape[1]))

    def _bind_across(self, matrix: Array, like: Vector, source: DeviceArray, target: DeviceArray) -> Action:
        count = self._elements * len(matrix)
        width = self._matrix.shape[1] ** 2 * like.columns
        call = orders.across_slices(count, self._upload(matrix, like.dtype), width, source, target)
        return self._worker.bind_call(call, count, count * width)

    def _bind_within(
        self, kernel: Callable[..., KernelCall], like: Vector, source: DeviceArray, target: DeviceArray
    ) -> Action:
        side = len(self._matrix)
        count = self._elements * side * like.columns
        fields = like.columns if like.columns > 1 else None
        call = kernel(count, self._upload(self._matrix, like.dtype), self._nodes, fields, source, target)
        return self._worker.bind_call(call, count, count * side**2)
