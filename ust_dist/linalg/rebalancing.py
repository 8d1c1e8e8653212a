"""Spreads a tensor's entries over all ranks, some of which may have none yet. All is collective."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from ust_dist import timing
from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.linalg.csr import building
from ust_dist.linalg.csr.pattern import CsrMatrix, Distribution, Pattern
from ust_dist.linalg.forms import Forms
from ust_dist.linalg.layout import Layout, layouts_of
from ust_dist.linalg.local_shards import LocalShards
from ust_dist.linalg.matrix import Matrix
from ust_dist.linalg.permutation import redivided
from ust_dist.linalg.vector import Vector
from ust_dist.shards.building import Recipe
from ust_dist.shards.counts import Counts
from ust_dist.shards.cuts import assign_shards, balanced_bounds
from ust_dist.shards.partitioning import Partition
from ust_dist.tensor.grouping import offsets


def rebalanced(matrix: Matrix) -> Matrix:
    """The tensor with about equally many entries on each rank, or the same object if no shard would move.

    Shards move whole. If there are fewer than ranks, the tensor is cut again by rows, into one for each rank.
    """
    comm = matrix.worker.comm
    comm.record_call(f"rebalance of {matrix.name}")
    info = matrix.info
    with timing.section(timing.LOADING, calls=1):
        if info.cut.shards < comm.size:
            return _cut_again(matrix)
        entries = matrix.forms.entries
        first_shard = assign_shards(_shard_sizes(entries), comm.size)
        if first_shard == info.first_shard:
            return matrix
        if isinstance(entries, LocalShards):
            return Matrix(Forms(_with_shards_at(entries, first_shard)), info.origin, info.rewrites)
        old = entries.pattern.distribution
        layouts = layouts_of([layout.bounds for layout in old.layouts], first_shard, comm.rank)
        return Matrix(Forms(_with_rows_at(entries, Distribution(old.shape, layouts))))


def divided_like(vector: Vector, matrix: Matrix, axis: int) -> Vector:
    """A copy of a vector that is divided along an axis of a matrix, in the order in which its products take it."""
    layout = matrix.layouts[axis]
    rows = redivided(vector, layout.bounds, layout.first_shard).array
    return Vector(matrix.worker, layout, rows, vector.dtype).in_order(matrix.forms.order)


def _shard_sizes(entries: LocalShards | CsrMatrix) -> list[int]:
    if isinstance(entries, LocalShards):
        own = [shard.nnz for shard in entries.shards_without_values]
    else:
        own = [len(rows.crd) for _, rows in entries.shard_arrays()]
    return [size for sizes in entries.worker.comm.allgather(own) for size in sizes]


def _with_shards_at(local: LocalShards, first_shard: tuple[int, ...]) -> LocalShards:
    comm = local.worker.comm
    with raise_on_all_ranks(comm):
        spans = enumerate(pairwise(first_shard))
        leaving = {
            rank: [each for each in local.shards if start <= each.number < stop] for rank, (start, stop) in spans
        }
    arrived = comm.alltoall({rank: shards for rank, shards in leaving.items() if shards})
    moved = LocalShards(local.worker, local.cut, first_shard, [each for sent in arrived.values() for each in sent])
    moved.shared = local.shared = True
    return moved


def _cut_again(matrix: Matrix) -> Matrix:
    worker = matrix.worker
    comm = worker.comm
    a = matrix.forms.csr()
    rows = Layout(_balanced_rows(a), tuple(range(comm.size + 1)), comm.rank)
    a = _with_rows_at(a, Distribution.of(a.pattern.shape, rows))
    if not matrix.forms.is_packed:
        return Matrix(Forms(a))
    cut = a.pattern.distribution.cut(a.dtype)
    local = LocalShards(worker, cut, rows.first_shard, building.shards_of(a))
    partition = Partition(cut, Recipe(None, worker.device.kind).for_cut(cut))
    origin = matrix.info.origin
    return Matrix(Forms(local), origin and replace(origin, recut=partition), matrix.info.rewrites)


def _balanced_rows(a: CsrMatrix) -> tuple[int, ...]:
    """The bounds of a shard for each rank, with about equally many entries in each."""
    comm = a.worker.comm
    pattern = a.pattern
    with raise_on_all_ranks(comm):
        lengths = np.diff(a.worker.device.download(pattern.pos))
        filled = np.flatnonzero(lengths)
    counts = Counts(comm, pattern.rows.start + filled, lengths[filled], pattern.shape[0], pattern.rows)
    return balanced_bounds(counts, comm.size, None if len(pattern.shape) == 2 else 1)


def _with_rows_at(a: CsrMatrix, distribution: Distribution) -> CsrMatrix:
    """The same rows on other ranks. They move as slices, which needs far less memory than sorting their entries."""
    worker = a.worker
    comm = worker.comm
    own = a.pattern.rows
    with raise_on_all_ranks(comm):
        pos, crd, values = map(worker.device.download, (a.pattern.pos, a.pattern.crd, a.values))
        bounds = np.clip(distribution.rows.rank_bounds, own.start, own.stop) - own.start
        leaving = {
            rank: (np.diff(pos[start : stop + 1]), crd[pos[start] : pos[stop]], values[pos[start] : pos[stop]])
            for rank, (start, stop) in enumerate(pairwise(bounds.tolist()))
            if start < stop
        }
    arrived = comm.alltoall(leaving)
    with raise_on_all_ranks(comm):
        lengths, crd, values = map(np.concatenate, zip((pos[:0], crd[:0], values[:0]), *arrived.values(), strict=True))
        pos, crd, values = map(worker.device.upload, (offsets(lengths), crd, values))
    return replace(a, pattern=Pattern(worker, distribution, pos, crd, a.pattern.nnz), values=values)
