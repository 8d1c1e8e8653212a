"""Decides which rows and columns each shard owns: runs of the user's, or others that have smaller halos."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

from ust_dist.errors import InputError
from ust_dist.shards import graph_cut, reordering, whole_order
from ust_dist.shards.budget import packing_bytes
from ust_dist.shards.building import Recipe
from ust_dist.shards.cuts import imbalance, weighed_dimensions
from ust_dist.shards.fitting import fit_cut
from ust_dist.shards.halo_sample import HaloSample, most_ghosts_per_row
from ust_dist.shards.pool import EntryPool
from ust_dist.shards.shard import Cut
from ust_dist.shards.whole_order import WholeOrder
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.types import Array

log = logging.getLogger("ust_dist")

_LEAST_ROWS = 10_000
_LEAST_ROWS_IN_A_SHARD = 100
_MARKEDLY = 0.7
"""Another cut must leave at most this share of the ghosts."""
_GHOSTS_PER_MOVED_ROW = 1.5
"""A product on arrays in the user's order moves two values for each such row. A ghost costs more than one of those,
since its entries lie in a slower block."""
_MOST_IMBALANCE = 1.05


class MovedRows(Protocol):
    """A cut whose shards own other rows than their bounds say."""

    @property
    def method(self) -> str: ...

    @property
    def cut(self) -> Cut: ...

    def places(self, rows: Array) -> Array:
        """Collective. For each of some rows, a number within the bounds of its shard."""

    def orders(self, first_shard: tuple[int, ...], rank: int) -> Iterator[Array]:
        """Collective, but the iterator is not. The rows that each of this rank's shards owns."""


def choose_cut(pool: EntryPool, shards: int | None, by: str | None, recipe: Recipe) -> tuple[Cut, MovedRows | None]:
    """Returns the cut, and its rows if they have moved. Collective. `by` is None if the user has left it open."""
    plain = _plain_cut(pool, shards, by or "rows", recipe)
    method = recipe.method_for(pool.shape)
    rows = pool.shape[0]
    is_large = plain.shards > 1 and rows >= max(_LEAST_ROWS, _LEAST_ROWS_IN_A_SHARD * plain.shards)
    moved: MovedRows | None = None
    if method == "graph":
        moved = _asked_graph_cut(pool, plain)
    elif method in reordering.BYTES_PER_ENTRY:
        moved = _in_whole_order(pool, method, shards, plain, recipe)
    elif method == "auto" and is_large and not pool.source.keeps_rows:
        sample = _sampled_rows(pool)
        is_mostly_empty = pool.total() < rows
        if plain.by == "rows" and not is_mostly_empty:
            cut, moved = _with_least_halos(pool, plain, sample, may_be_grid=by is None)
            if moved or cut is not plain:
                return cut, moved
        if rows >= reordering.LEAST_ROWS and reordering.choose_method(*sample.coords) == "rcm":
            moved = _in_whole_order(pool, "rcm", shards, plain, recipe)
    return moved.cut if moved else plain, moved


def find_again(pool: EntryPool, method: str, cut: Cut) -> MovedRows | None:
    """Collective. The rows of a cut that `choose_cut` has made by this method, which gives the same each time."""
    if method == "graph":
        return _asked_graph_cut(pool, cut)
    order = whole_order.find_order(pool, method, cut.shards)[0]
    return None if order is None else WholeOrder(method, cut, order, reordering.inverse(order))


def _plain_cut(pool: EntryPool, shards: int | None, by: str, recipe: Recipe) -> Cut:
    weighed = weighed_dimensions(len(pool.shape), by)
    is_alone = not shards and pool.comm.size == 1
    if is_alone and packing_bytes(pool.total(), max(pool.shape), len(pool.shape), pool.dtype) <= pool.budget.size:
        shards = 1
    if shards != 1 or pool.budget.given:
        for dimension in weighed:
            pool.count(dimension)
    return fit_cut(pool, shards, by, recipe, None)


def _sampled_rows(pool: EntryPool) -> Entries:
    return pool.in_rows(reordering.sampled_rows(range(pool.shape[0])))


def _with_least_halos(pool: EntryPool, plain: Cut, sample: Entries, may_be_grid: bool) -> tuple[Cut, MovedRows | None]:
    """The plain cut by rows, unless a grid or a cut along the graph is markedly better."""
    cost_of_moving = _GHOSTS_PER_MOVED_ROW * (1 - 1 / plain.shards)
    if most_ghosts_per_row(sample, reordering.WINDOW, plain.shards) < cost_of_moving:
        return plain, None
    halos = HaloSample(pool)
    ghosts = halos.ghosts_per_row(plain)
    if ghosts < cost_of_moving:
        return plain, None
    most_imbalance = max(_MOST_IMBALANCE, imbalance(pool.loads(plain, None).tolist()))
    if moved := graph_cut.cut_by_graph(pool, plain, graph_cut.node_size(sample)):
        left = halos.ghosts_per_row(moved.cut, moved.places)
        if (
            left <= min(_MARKEDLY * ghosts, ghosts - cost_of_moving)
            and imbalance(moved.loads.tolist()) <= most_imbalance
        ):
            _tell(pool, "along the graph", ghosts, left)
            return moved.cut, moved
    grid = replace(plain, by="grid")
    left = halos.ghosts_per_row(grid) if may_be_grid and grid.across > 1 else ghosts
    if left <= _MARKEDLY * ghosts and imbalance(pool.loads(grid, None).tolist()) <= most_imbalance:
        _tell(pool, "into a grid", ghosts, left)
        return grid, None
    return plain, None


def _tell(pool: EntryPool, how: str, before: float, after: float) -> None:
    if pool.comm.rank == 0:
        log.info("Cutting %s, which takes the halos from about %.2f to %.2f times the vector", how, before, after)


def _asked_graph_cut(pool: EntryPool, plain: Cut) -> MovedRows | None:
    if plain.by != "rows":
        raise InputError(f'The reordering graph is for a cut by rows, not by {plain.by}. Give `by="rows"`.')
    if plain.shards == 1:
        return None
    moved = graph_cut.cut_by_graph(pool, plain, graph_cut.node_size(_sampled_rows(pool)))
    if moved is None and pool.comm.rank == 0:
        log.warning("The matrix's graph has no short borders to cut along, so the rows stay in their order.")
    return moved


def _in_whole_order(pool: EntryPool, method: str, shards: int | None, plain: Cut, recipe: Recipe) -> MovedRows | None:
    is_asked = recipe.reorder != "auto"
    if not whole_order.fits_one_worker(pool, method, is_asked):
        return None
    order, bounds = whole_order.find_order(pool, method, plain.shards, only_if_better=not is_asked)
    if order is None:
        return None
    inverse = reordering.inverse(order)
    if bounds:
        return WholeOrder(method, replace(plain, bounds=(bounds, bounds)), order, inverse)
    for dimension in weighed_dimensions(2, plain.by):
        pool.count(dimension, inverse)
    return WholeOrder(method, fit_cut(pool, shards, plain.by, recipe, inverse), order, inverse)
