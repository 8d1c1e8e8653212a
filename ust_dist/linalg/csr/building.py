"""Builds the shards of a CSR matrix on its device, as shards/building.py does from entries on the host."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ust_dist.devices.compiler import has_working_compiler
from ust_dist.emit.csr import sorting
from ust_dist.emit.csr.common import Csr
from ust_dist.errors import DeviceError
from ust_dist.linalg.csr import arrays, ghosts, packers
from ust_dist.linalg.csr.arrays import HostSpans
from ust_dist.linalg.csr.packers import CsrBlock
from ust_dist.linalg.csr.pattern import CsrMatrix
from ust_dist.linalg.worker import Worker
from ust_dist.readers.source import MemorySource
from ust_dist.shards import reordering
from ust_dist.shards.analysis import coordinates_in
from ust_dist.shards.building import Recipe, build_shard
from ust_dist.shards.shard import NO_GHOSTS, Block, Cut, Shard
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.types import Array, index_type

_INSIDE = -1
_GHOST = 0


def shards_of(a: CsrMatrix, reorder: str = "auto") -> Iterator[Shard]:
    """This rank's shards, in the formats that suit them. It does not communicate."""
    cut = a.pattern.distribution.cut(a.dtype)
    recipe = Recipe(None, a.worker.device.kind, reorder).for_cut(cut)
    for number, rows in a.shard_arrays():
        if _suits_kernels(arrays.length(rows.crd), number, cut, recipe):
            yield replace(_from_rows(a.worker, number, rows, cut, recipe), summed_by_default=a.summed_by_default)
        else:
            yield build_shard(number, a.host_entries(number, rows), cut, recipe)


def shard_of_source(worker: Worker, number: int, source: MemorySource, cut: Cut, recipe: Recipe) -> Shard:
    """One shard of a matrix in memory that is cut by rows, and in which no rows move between shards."""
    rows = cut.owned(number)[0]
    if not _suits_kernels(source.count(rows), number, cut, recipe):
        return build_shard(number, source.read(rows), cut, recipe)
    try:
        shard = _from_rows(worker, number, Csr(*map(worker.device.upload, source.csr_rows(rows))), cut, recipe)
    except DeviceError:
        if has_working_compiler():  # asked only now, since that takes a trial compilation
            raise
        return build_shard(number, source.read(rows), cut, recipe)
    return replace(shard, summed_by_default=source.summed_by_default)


def shard_of_entries(worker: Worker, number: int, entries: Entries, cut: Cut, recipe: Recipe) -> Shard:
    """A shard from entries on the host, by a CPU's worker. Without a compiler, NumPy builds the same more slowly."""
    if not (cut.by == "rows" and _suits_kernels(len(entries), number, cut, recipe) and has_working_compiler()):
        return build_shard(number, entries, cut, recipe)
    rows = Csr(*map(worker.device.upload, entries.csr_rows(cut.owned(number)[0])))
    return replace(_from_rows(worker, number, rows, cut, recipe), summed_by_default=entries.summed_by_default)


def _suits_kernels(entries: int, number: int, cut: Cut, recipe: Recipe) -> bool:
    is_large = entries >= max(packers.LEAST_ENTRIES, len(cut.owned(number)[0]) // 3)
    return is_large and len(cut.shape) == 2 and recipe.structure is None


def _from_rows(worker: Worker, number: int, rows: Csr, cut: Cut, recipe: Recipe) -> Shard:
    """One shard of a cut by rows, from its rows with global columns."""
    owned = cut.owned(number)
    method = recipe.shard_method_for(cut.shape)
    is_asked = method != "auto"
    method = method if is_asked else _method_for(worker, rows, owned[0])
    own, ghost, ghost_columns = _split(worker, rows, cut, owned)
    order = _order(own, method, is_asked)
    if order is not None:
        own = _reordered(own, order, columns_too=True)
        ghost = ghost and _reordered(ghost, order, columns_too=False)
        order = (order + owned[0].start).astype(index_type(cut.shape[0]))
    blocks = [
        Block((False, is_ghost), *part)
        for is_ghost, block in ((False, own), (True, ghost))
        if block and block.nnz
        for part in packers.pack_parts(block, recipe.target)
    ]
    return Shard(number, owned, (NO_GHOSTS, ghost_columns), tuple(blocks), order, "" if order is None else method)


def _split(worker: Worker, rows: Csr, cut: Cut, owned: tuple[range, ...]) -> tuple[CsrBlock, CsrBlock | None, Array]:
    """The block of a shard's own columns, that of its ghost columns, and the list of those."""
    height, width = map(len, owned)
    if width == cut.shape[1]:
        return CsrBlock(worker, rows, (height, width), cut.dtype), None, NO_GHOSTS
    marks = ghosts.ghost_marks(worker, rows.crd, owned[1])
    own = arrays.keep_marked(worker, rows, marks, _INSIDE, offset=-owned[1].start)
    outside = arrays.keep_marked(worker, rows, marks, _GHOST)
    listed = ghosts.distinct(worker, outside.crd)
    outside = outside._replace(crd=ghosts.localise(worker, outside.crd, range(0), listed))
    ghost = CsrBlock(worker, outside, (height, len(listed)), cut.dtype)
    return CsrBlock(worker, own, (height, width), cut.dtype), ghost, listed


def _method_for(worker: Worker, rows: Csr, owned: range) -> str:
    if not reordering.may_gain(len(owned), arrays.length(rows.crd)):
        return "none"
    starts = worker.device.download(rows.pos)
    spans = [range(starts[each.start], starts[each.stop]) for each in reordering.sampled_rows(range(len(owned)))]
    row, column = coordinates_in(spans, starts, HostSpans(worker, rows.crd, rows.crd.dtype))
    return reordering.choose_shard_method(row + owned.start, column, owned)


def _order(own: CsrBlock, method: str, is_asked: bool) -> Array | None:
    worker = own.worker
    size = own.shape[0]
    if method == "none":
        return None
    if method == "degree":
        lengths = np.diff(worker.device.download(own.arrays.pos))
        return reordering.order_by_degree(lengths + arrays.histogram(worker, own.arrays.crd, size))
    row, column = own.host_entries().coords
    return reordering.order_block_by_rcm(row, column, size, is_asked=is_asked)


def _reordered(block: CsrBlock, order: Array, columns_too: bool) -> CsrBlock:
    worker = block.worker
    a = block.arrays
    pos, entries = arrays.list_rows(worker, a.pos, worker.device.upload(order))
    crd = arrays.take(worker, a.crd, entries)
    values = arrays.take(worker, a.values, entries)
    if columns_too:
        crd = arrays.take(worker, worker.device.upload(reordering.inverse(order).astype(crd.dtype)), crd)
        worker.launch(sorting.sort_rows(len(order), pos, crd, values), len(order), block.nnz)
    return replace(block, arrays=Csr(pos, crd, values))
