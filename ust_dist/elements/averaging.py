"""Coefficients for a lower polynomial order, as averages of their values at the points of a higher one.

A lower order has so few points that samples would misjudge a coefficient that jumps or swings within an element.
"""

from typing import NamedTuple

import numpy as np

from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.elements.fields import PointValues, real_field
from ust_dist.elements.numbering import Numbering
from ust_dist.elements.quadrature import along, gll
from ust_dist.linalg.halo import GhostUpdate, Halo
from ust_dist.linalg.layout import Layout
from ust_dist.linalg.vector import Vector
from ust_dist.linalg.worker import Worker
from ust_dist.tensor.types import Array
from ust_dist.threads import spans

_POINTS_AT_ONCE = 1 << 16


class Nodes(NamedTuple):
    """The nodes of this rank's elements."""

    worker: Worker
    layout: Layout
    numbering: Numbering
    points: Array
    """The coordinates of those that it owns."""
    ghosts: Array
    """Those that other ranks own, in rising order."""


def lowered_coefficient(given: object, name: str, fine: Nodes, order: int) -> object:
    """Collective. The coefficient for a lower order. One that is constant in each element stays as it is."""
    if isinstance(given, PointValues):
        return PointValues(given.numbers, _average(given.values, order))
    if not callable(given):
        return given
    worker = fine.worker
    with raise_on_all_ranks(worker.comm):
        values = np.empty(fine.points.shape[1])
        for span in spans(range(len(values)), _POINTS_AT_ONCE):
            values[span.start : span.stop] = real_field(given, fine.points[:, span.start : span.stop], name)
        nodal = Vector(worker, fine.layout, worker.device.upload(values), values.dtype)
    update = GhostUpdate.completed(Halo(worker, fine.layout, [fine.ghosts]), nodal)
    with raise_on_all_ranks(worker.comm):
        ghost_values = worker.device.download(update.ghosts).ravel()
        return _average_nodal_values(np.concatenate([ghost_values, values]), fine, order)


def _average_nodal_values(values: Array, fine: Nodes, order: int) -> PointValues:
    """The values are those of the ghosts, and then of this rank's own nodes."""
    numbering = fine.numbering
    start = fine.layout.local.start
    count = len(numbering.given)
    averages = np.empty((count, *[order + 1] * 3))
    for span in spans(range(count), _POINTS_AT_ONCE // numbering.side**3):
        elements = np.arange(span.start, span.stop)
        nodes = numbering.nodes(elements)
        places = nodes + (len(fine.ghosts) - start)
        places[nodes < start] = np.searchsorted(fine.ghosts, nodes[nodes < start])
        averages[elements] = _average(values[places], order)
    return PointValues(numbering.given, averages)


def _average(values: Array, order: int) -> Array:
    """Each coarse point weighs the fine ones by their quadrature weights, times its piecewise linear hat function."""
    fine, weights, _ = gll(values.shape[-1] - 1)
    coarse = gll(order)[0]
    shares = np.array([np.interp(fine, coarse, peak) for peak in np.eye(order + 1)]) * weights
    shares /= shares.sum(axis=1, keepdims=True)
    for axis in range(3):
        values = along(shares, values, axis)
    return values
