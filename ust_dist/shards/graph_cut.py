"""Deals the rows of a square matrix out to shards along its graph, with no rank holding the whole pattern."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ust_dist import progress
from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.comm.lookup import look_up
from ust_dist.shards.cuts import assign_shards
from ust_dist.shards.graph.coarsening import symmetrise
from ust_dist.shards.graph.graph import Graph
from ust_dist.shards.graph.multilevel import partition_graph
from ust_dist.shards.graph.refinement import part_weights
from ust_dist.shards.pool import EntryPool
from ust_dist.shards.routing import route_entries
from ust_dist.shards.shard import Cut
from ust_dist.tensor.entries import WINDOW, Entries
from ust_dist.tensor.grouping import group, offsets, runs
from ust_dist.tensor.types import Array, index_type
from ust_dist.threads import spans

_NODE_SIZES = (8, 7, 6, 5, 4, 3, 2)
_ALIKE = 0.9


def node_size(sample: Entries) -> int:
    """The most consecutive rows that belong together, as a point's displacements do, from a sample of whole rows.

    Such rows are coupled to the same nodes, though not always to all of their unknowns.
    """
    row, column = sample.coords
    if not len(row):
        return 1
    rows = np.unique(row)
    for size in _NODE_SIZES:
        of_rows, of_nodes = (row[group([each, column // size])[1]] for each in (row, row // size))
        first_rows = of_nodes // size * size
        rows_in_node = np.searchsorted(rows, first_rows + size) - np.searchsorted(rows, first_rows)
        if len(of_rows) >= _ALIKE * rows_in_node.sum():
            return size
    return 1


class GraphCut:
    """The shard of each node, which the rank that has read the node's rows knows. All is collective."""

    method = "graph"

    def __init__(self, graph: Graph, parts: Array, plain: Cut, node_size: int) -> None:
        self._comm = graph.comm
        self._budget = graph.budget
        self._node_bounds = graph.bounds
        self._parts = parts
        self._node_size = node_size
        self._rows = range(*(min(plain.shape[0], node * node_size) for node in (graph.own.start, graph.own.stop)))
        self.loads = part_weights(graph, parts, plain.shards)
        """The entries of each shard."""
        own = np.zeros(plain.shards, np.int64)
        for rows in spans(self._rows, WINDOW):
            own += np.bincount(self._own_parts(rows), minlength=plain.shards)
        self._bounds = offsets(graph.comm.allreduce(own, np.add))
        bounds = tuple(self._bounds.tolist())
        self.cut = replace(plain, bounds=(bounds, bounds))

    def places(self, rows: Array) -> Array:
        return self._bounds.take(look_up(self._comm, self._node_bounds, self._parts, rows // self._node_size))

    def orders(self, first_shard: tuple[int, ...], rank: int) -> Iterator[Array]:
        """The rising rows of each of this rank's shards. Iterating over them does not communicate."""
        size = self.cut.shape[0]
        shape = (self.cut.shards, size)
        listed = (
            Entries(
                (self._own_parts(rows).astype(np.int64), np.arange(rows.start, rows.stop)),
                np.ones(len(rows), bool),
                shape,
            )
            for rows in spans(self._rows, WINDOW)
        )
        each_a_row = Cut("rows", shape, np.dtype(bool), (tuple(range(self.cut.shards + 1)), self.cut.bounds[1]))
        found = route_entries(self._comm, listed, each_a_row, first_shard, None, self._budget, None)
        return (entries.coords[1] for entries in found)

    def _own_parts(self, rows: range) -> Array:
        return self._parts.take((np.arange(rows.start, rows.stop) - self._rows.start) // self._node_size)


def cut_by_graph(pool: EntryPool, plain: Cut, node_size: int) -> GraphCut | None:
    """Collective. A cut with as many shards as `plain`, or None if the graph has no short borders."""
    progress.report("Cutting the graph", 0, None)
    graph = _graph_of_nodes(pool, plain, node_size)
    if not graph.is_symmetric():  # as with boundary rows or upwinding
        graph = symmetrise(graph)
    parts = partition_graph(graph, plain.shards)
    return None if parts is None else GraphCut(graph, parts, plain, node_size)


def _graph_of_nodes(pool: EntryPool, plain: Cut, size: int) -> Graph:
    """Returns the graph whose vertices are runs of `size` rows, each weighted by its number of entries.

    It is read a shard of the plain cut at a time, since those fit the memory.
    """
    comm = pool.comm
    starts = -(-np.array(plain.bounds[0]) // size)
    rows = tuple(np.minimum(starts * size, plain.shape[0]).tolist())
    first_shard = assign_shards([1] * plain.shards, comm.size)
    bounds = starts[list(first_shard)]
    patterns = pool.patterns(replace(plain, bounds=(rows, rows)), first_shard)
    with raise_on_all_ranks(comm):
        weights = pool.budget.zeros(bounds[comm.rank + 1] - bounds[comm.rank], index_type(size * plain.shape[0]))

    def edges() -> Iterator[Entries]:
        for pattern in patterns:
            for _, span in pattern.row_windows(size):
                row, column = (axis[span] // size if size > 1 else axis[span] for axis in pattern.coords)
                nodes, counts = runs(row)
                weights[nodes - bounds[comm.rank]] = counts
                yield Entries((row, column), np.ones(len(row), bool), (int(bounds[-1]),) * 2, size == 1).canonical()
        np.maximum(weights, 1, out=weights)

    return Graph(comm, bounds, weights, edges(), pool.budget)
