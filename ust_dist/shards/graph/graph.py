"""A weighted graph whose vertices are divided among the ranks, and whose edges are read a window at a time."""

from collections.abc import Callable, Iterable, Iterator
from operator import add
from typing import NamedTuple, TypeVar

import numpy as np

from ust_dist.comm.base import Comm
from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.comm.lookup import Lookup
from ust_dist.readers.gallery.noise import uniform
from ust_dist.shards.budget import Budget
from ust_dist.tensor.entries import WINDOW, Entries
from ust_dist.tensor.grouping import count_distinct, group
from ust_dist.tensor.types import Array, index_type
from ust_dist.threads import in_order

T = TypeVar("T")

_HUB_DEGREE = 64
_HUB_FACTOR = 16
"""A hub is a vertex whose degree is above both _HUB_DEGREE and _HUB_FACTOR times the mean degree."""


class Window(NamedTuple):
    """The edges that leave a run of a rank's vertices, by rising source and target, in local numbers."""

    sources: Array
    targets: Array
    weights: Array


class Graph:
    """This rank's vertices, with their weights and their edges. Methods that send nothing are not collective.

    Local numbers count the rank's own vertices, and then its ghosts. There are no loops. Hubs lose their edges, since
    they are ghosts of most parts wherever they lie, and would make all vertices seem close to each other.
    """

    def __init__(self, comm: Comm, bounds: Array, weights: Array, edges: Iterable[Entries], budget: Budget) -> None:
        """Rank r owns the vertices bounds[r]:bounds[r + 1]. Each piece of `edges` is canonical and has whole rows."""
        self.comm = comm
        self.bounds = bounds
        self.weights = weights
        self.budget = budget
        self.size = int(bounds[-1])
        self.own = range(*bounds[comm.rank : comm.rank + 2])
        given = budget.spill_list()
        with raise_on_all_ranks(comm):
            ghosts = [np.empty(0, np.int64)]
            for piece in edges:
                piece = piece.take(piece.coords[0] != piece.coords[1])
                given.append((*(axis.astype(index_type(self.size)) for axis in piece.coords), piece.values))
                ghosts.append(count_distinct(piece.coords[1][self._is_ghost(piece.coords[1])])[0])
            listed = np.unique(np.concatenate(ghosts))
        self._ghosts = Lookup(comm, bounds, listed)
        local = budget.spill_list()
        with raise_on_all_ranks(comm):
            for sources, targets, values in given.drain():
                local.append((sources - self.own.start, self._localise(targets), values))
        self._windows = local
        self.edge_count = self._count_edges()
        self._remove_hubs()

    def windows(self) -> Iterator[Window]:
        return (Window(*arrays) for arrays in self._windows if len(arrays[0]))

    def map(self, work: Callable[[Window], T]) -> Iterator[T]:
        """The result for each window, from this process's threads."""
        return in_order(work, self.windows()) if self._windows.length > WINDOW else map(work, self.windows())

    def spans(self) -> Iterator[slice]:
        """Runs of this rank's vertices whose temporary arrays are small."""
        return (slice(start, min(len(self.own), start + WINDOW)) for start in range(0, len(self.own), WINDOW))

    def new_array(self, dtype: np.dtype) -> Array:
        """Zeros for each of this rank's vertices and ghosts."""
        return self.budget.zeros(len(self.own) + len(self._ghosts.indices), dtype)

    def update_ghosts(self, values: Array) -> None:
        values[len(self.own) :] = self._ghosts.fetch(values)

    def edges(self) -> Iterator[Entries]:
        """This rank's edges in global numbers."""
        count = len(self.own)
        for window in self.windows():
            sources, targets = (ends.astype(np.int64) + self.own.start for ends in (window.sources, window.targets))
            outside = np.flatnonzero(window.targets >= count)
            targets[outside] = self._ghosts.indices.take(window.targets.take(outside) - count)
            yield Entries((sources, targets), window.weights.astype(np.int64), (self.size, self.size))

    def is_symmetric(self) -> bool:
        """Whether every edge has its reverse, by a checksum in which the two cancel."""
        total = 0
        with raise_on_all_ranks(self.comm):
            for source, target in (edges.coords for edges in self.edges()):
                total += int((source * target * (source - target)).sum())
        return self.comm.allreduce(total, add) % 2**64 == 0

    def edges_between(self, labels: Array, count: int) -> Iterator[Entries]:
        """Not collective. This rank's terms of the graph in which the vertices with one label are merged."""
        from scipy.sparse import csr_array

        def merge(window: Window) -> Entries:
            source, target = labels.take(window.sources), labels.take(window.targets)
            crossing = np.flatnonzero(source != target)
            source = source.take(crossing)
            numbers, one_each = group([source])
            terms = window.weights.take(crossing).astype(np.int64), (numbers, target.take(crossing))
            sums = csr_array(terms, shape=(numbers.max(initial=0) + 1, count)).tocoo()
            coords = source[one_each].take(sums.row).astype(np.int64), sums.col.astype(np.int64)
            return Entries(coords, sums.data, (count, count))

        return self.map(merge)

    def _is_ghost(self, vertices: Array) -> Array:
        return (vertices < self.own.start) | (vertices >= self.own.stop)

    def _localise(self, vertices: Array) -> Array:
        local: Array = vertices - self.own.start
        outside = np.flatnonzero(self._is_ghost(vertices))
        ghosts = vertices.take(outside)
        numbers, one_each = group([ghosts])
        local[outside] = len(self.own) + np.searchsorted(self._ghosts.indices, ghosts[one_each]).take(numbers)
        return local

    def _count_edges(self) -> int:
        return self.comm.allreduce(self._windows.length, add)

    def _remove_hubs(self) -> None:
        """Drops the edges of all hubs. An edge counts towards the degrees of both of its ends."""
        with raise_on_all_ranks(self.comm):
            degrees = self.new_array(index_type(2 * self.size))
            for window in self.windows():
                for ends in (window.sources, window.targets):
                    np.add.at(degrees, ends, degrees.dtype.type(1))
        self._ghosts.add(degrees[len(self.own) :], degrees)
        self.update_ghosts(degrees)
        limit = 2 * max(_HUB_DEGREE, _HUB_FACTOR * self.edge_count // max(1, self.size))
        kept = self.budget.spill_list()
        with raise_on_all_ranks(self.comm):
            if degrees.max(initial=0) > limit:
                for window in self.windows():
                    stays = np.maximum(degrees.take(window.sources), degrees.take(window.targets)) <= limit
                    kept.append(tuple(array[stays] for array in window))
                self._windows = kept
        self.edge_count = self._count_edges()


def draw(vertices: Array, salt: int) -> Array:
    """A number in [0, 1) for each global vertex number, which is another for each salt."""
    return uniform(vertices.astype(np.int64) + (salt << 44), 0, 1)
