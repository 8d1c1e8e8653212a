"""Reorderings that need the whole pattern on one worker."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from ust_dist import progress
from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.errors import InputError
from ust_dist.shards import reordering
from ust_dist.shards.pool import EntryPool
from ust_dist.shards.shard import Cut
from ust_dist.tensor.types import Array, index_type
from ust_dist.tensor.wording import in_bytes

log = logging.getLogger("ust_dist")


@dataclass(frozen=True)
class WholeOrder:
    """A permutation of a matrix's rows and columns that every rank has, with its inverse and its cut."""

    method: str
    cut: Cut
    order: Array
    inverse: Array

    def places(self, rows: Array) -> Array:
        return self.inverse.take(rows)

    def orders(self, first_shard: tuple[int, ...], rank: int) -> Iterator[Array]:
        bounds = self.cut.bounds[0][first_shard[rank] : first_shard[rank + 1] + 1]
        return (self.order[start:stop] for start, stop in pairwise(bounds))


def fits_one_worker(pool: EntryPool, method: str, is_asked: bool) -> bool:
    """Whether one worker has the memory for the method. If not, one that is asked for is refused. Collective."""
    budget = pool.budget
    need = reordering.BYTES_PER_ENTRY[method] * pool.total() + 64 * pool.shape[0]
    if need <= budget.size * (2 * pool.comm.size if is_asked and not budget.given else 1):
        return True
    cause = f"The reordering {method} needs {in_bytes(need)} on one worker, but the memory is {in_bytes(budget.size)}"
    if is_asked:
        more = "Raise `memory=`" if budget.given else "Partition it into a store with a larger `memory=`"
        raise InputError(f'{cause}. {more}, or give `reorder="graph"` or `reorder="none"`.')
    if pool.comm.rank == 0:
        log.warning("%s, so it is skipped.", cause)
    return False


def find_order(
    pool: EntryPool, method: str, shards: int, only_if_better: bool = False
) -> tuple[Array | None, tuple[int, ...] | None]:
    """Collective. The new order, and its bounds if the method finds those too."""
    size = pool.shape[0]
    row, column = pool.pattern(index_type(size))
    order: Array | None = None
    bounds = None
    with raise_on_all_ranks(pool.comm):
        if pool.comm.rank == 0:
            progress.report("Reordering", 0, None)
            graph = reordering.graph_of(row, column, size)
            if method == "metis":
                order, bounds = reordering.order_by_metis(graph, shards)
            else:
                order = reordering.order_by_rcm(graph)
            if only_if_better and not reordering.narrows(row, column, order):
                order = None
    return pool.comm.broadcast((order, bounds))
