"""Products, copies and row sums of blocks, which are vectors with columns. The operands share a layout and an order.

Only `inner_products` sends messages. A repeated call with the same shapes binds nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from ust_dist import timing
from ust_dist.comm import tree
from ust_dist.comm.reduction import Reduction
from ust_dist.devices.base import DeviceArray
from ust_dist.emit import blocks, moves
from ust_dist.emit.blocks import Columns, InnerProducts, Tile, Tiling
from ust_dist.emit.frontend import KernelCall
from ust_dist.emit.ir import INDEX
from ust_dist.emit.tracing import trace_cached
from ust_dist.linalg.layout import Layout
from ust_dist.linalg.plan import Placeholder, Plan
from ust_dist.linalg.vector import RowOrder, Vector
from ust_dist.linalg.worker import Worker
from ust_dist.tensor.grouping import offsets
from ust_dist.tensor.types import Array, DType, promote, wide

Block = Vector | Columns
"""A whole vector, or some neighbouring columns of one."""

_TILE_ROWS = 4
_TILE_LANES = 8
_CHUNK_ROWS = 1024
_CHUNK_ROWS_PER_COLUMN = 16
"""With many columns a chunk is longer, so that its sums take far less memory than its rows."""
_NOISE_STRIDE = 0x9E3779B97F


def columns_of(block: Block, start: int = 0, stop: int | None = None) -> Columns:
    """The columns from `start` to `stop`, without a copy."""
    if isinstance(block, Vector):
        block = Columns(block, block.columns, 0, block.columns)
    return block._replace(first=block.first + start, width=(block.width if stop is None else stop) - start)


def new_block(like: Block, columns: int, dtype: DType | None = None) -> Vector:
    """A block with arbitrary values, whose rows are divided and ordered as another's."""
    vector: Vector = columns_of(like).values
    return Vector.empty(vector.worker, vector.layout, dtype or vector.dtype, (columns,)).ordered_as(vector.order)


def random_block(worker: Worker, layout: Layout, order: RowOrder | None, columns: int, seed: int) -> Vector:
    """Numbers from -1 to 1, each of which depends only on the seed, the width and its place in the user's order."""
    block = Vector.empty(worker, layout, np.dtype(float), (columns,))
    arguments = {"y": block.array, "first": seed * _NOISE_STRIDE % 2**60 + layout.local.start * columns, "stream": 0}
    worker.bind_elementwise(moves.noise(), arguments, block.type.size)()
    return block.in_order(order)


def _launch(worker: Worker, call: KernelCall, count: int, work: int, size: int) -> None:
    """As `Worker.launch`, but the binding is kept. Vectors may stand for arrays. The kernel moves `size` bytes."""
    if not count:
        return
    lengths = {name: int(np.prod(value.shape)) for name, value in call.arguments.items() if hasattr(value, "nbytes")}
    key = (call.kernel, count, work, *lengths.values())
    if (plan := worker.bindings.pop(key, None)) is None:
        worker.make_room_for_binding()
        placeholders = {name: Placeholder(name, lengths.get(name, 0)) for name in call.arguments}
        launch = worker.bind_call(replace(call, arguments=placeholders), count, work)
        plan = Plan(launch, kind=timing.VECTOR_UPDATES, size=size)
    for name, value in call.arguments.items():
        if name in lengths:
            plan.set(name, value.address if isinstance(value, Vector) else worker.device.address(value))
        else:
            plan.set(name, value)
    plan.run()
    worker.bindings[key] = plan


def _bytes(*parts: Columns) -> int:
    return sum(each.values.shape[0] * each.width * each.values.dtype.itemsize for each in parts)


def _tiling(worker: Worker, down: int, columns: int) -> Tiling:
    """On a CPU a task takes all tiles of a part of the result, which is so many tiles `down`. On a GPU it takes one."""
    on_cpu = worker.device.kind == "cpu"
    lanes = min(_TILE_LANES, 1 << (columns.bit_length() - 1)) if on_cpu else 1
    across = -(-columns // lanes)
    tile = Tile(range(_TILE_ROWS), range(lanes))
    return Tiling(tile, across, 1, down * across) if on_cpu else Tiling(tile, across, down * across, 1)


def combine(parts: Sequence[Block], weights: Array, out: Vector | None = None) -> Vector:
    """The parts side by side, times a small matrix. The result has the type of the weights, and may go to `out`."""
    operands = tuple(columns_of(each) for each in parts)
    result = out or new_block(operands[0], weights.shape[1], weights.dtype)
    worker = result.worker
    rows = result.shape[0]
    if result.columns:
        y = columns_of(result)
        tiling = _tiling(worker, 1, y.width)
        tasks = -(-rows // _TILE_ROWS) * tiling.groups
        call = blocks.combine(tasks, rows, operands, worker.device.upload(weights), tiling, y)
        _launch(worker, call, tasks, rows * sum(weights.shape), _bytes(*operands, y))
    return result


def subtract(block: Block, other: Block, weights: Array) -> Vector:
    """block - other @ weights"""
    return combine([block, other], np.vstack([np.eye(weights.shape[1]), -weights]))


@dataclass(frozen=True)
class _Summation:
    """What a block of inner products keeps for its next call: the chunks and the messages."""

    chunks: int
    chunk_start: DeviceArray
    first_chunk: DeviceArray
    places: Array
    """Where each element of the result stands among the sums of a chunk."""
    reduction: Reduction


def _summation(worker: Worker, layout: Layout, shape: tuple[int, int], tiling: Tiling, dtype: DType) -> _Summation:
    size = max(_CHUNK_ROWS, _CHUNK_ROWS_PER_COLUMN * min(shape))
    starts = [np.arange(start, stop, size) for start, stop in pairwise(layout.local_bounds)]
    chunk_start = np.concatenate([*starts, layout.local_bounds[-1:]]).astype(INDEX)
    first_chunk = offsets([len(each) for each in starts]).astype(INDEX)
    lanes = len(tiling.tile.lanes)
    down, row = np.divmod(np.arange(shape[0])[:, None], _TILE_ROWS)
    across = np.arange(shape[1]) // lanes
    lane = np.arange(shape[1]) - np.minimum(across * lanes, shape[1] - lanes)
    places = ((down * tiling.across + across) * _TILE_ROWS + row) * lanes + lane
    reduction = Reduction(worker.comm, layout.first_shard, places.size, dtype)
    upload = worker.device.upload
    return _Summation(len(chunk_start) - 1, upload(chunk_start), upload(first_chunk), places.ravel(), reduction)


def inner_products(left: Block, right: Block, *, weights: Vector | None = None, conjugate: bool = True) -> Array:
    """Collective. The small matrix left^H diag(weights) right, in double precision or in 64-bit integers.

    It is summed over fixed chunks of each shard, and then up the tree of the shards.
    """
    x = columns_of(left)
    y = columns_of(right)
    worker: Worker = x.values.worker
    layout: Layout = x.values.layout
    common = wide(promote(x.values.dtype, y.values.dtype))
    dtype = np.result_type(common, np.float64 if common.kind in "fc" else np.int64)
    shape = (x.width, y.width)
    if not all(shape):
        return np.zeros(shape, dtype)
    tiling = _tiling(worker, -(-x.width // _TILE_ROWS), y.width)
    key = (inner_products, layout, shape, dtype)
    if (kept := worker.bindings.pop(key, None)) is None:
        worker.make_room_for_binding()
        kept = _summation(worker, layout, shape, tiling, dtype)
    size = tiling.groups * tiling.each * _TILE_ROWS * len(tiling.tile.lanes)
    sums = worker.device.empty((kept.chunks * size,), dtype)
    totals = worker.device.empty((len(layout.shards) * size,), dtype)
    tasks = kept.chunks * tiling.groups
    operands = InnerProducts(x, weights, y, conjugate and x.values.dtype.kind == "c")
    call = blocks.sum_chunks(tasks, kept.chunk_start, operands, tiling, sums)
    _launch(worker, call, tasks, len(layout.local) * sum(shape), _bytes(x, y))
    count = len(layout.shards) * size
    _launch(worker, blocks.add_chunks(count, kept.first_chunk, size, sums, totals), count, kept.chunks * size, 0)
    result = _over_shards(worker.device.download(totals).reshape(-1, size)[:, kept.places], layout, kept.reduction)
    worker.bindings[key] = kept
    return result.reshape(shape)


def column_norms(block: Block, weights: Vector | None = None) -> Array:
    """Collective. The 2-norm of each column, in which each row's square may have a weight."""
    norms: Array = np.sqrt(inner_products(block, block, weights=weights).diagonal().real)
    return norms


def _over_shards(own: Array, layout: Layout, reduction: Reduction) -> Array:
    """Collective. The sum of a row for each shard, given those of this rank's shards."""
    first = layout.shards.start
    known = {range(shard, shard + 1) for shard in layout.shards}
    with np.errstate(all="ignore"):
        for node, contribution in zip(reduction.nodes, reduction.contribution, strict=True):
            for target, source in tree.additions(node, known):
                own[target - first] += own[source - first]
            contribution[...] = own[node.start - first]
    with timing.section(timing.SUMS, calls=1, size=reduction.bytes_sent):
        reduction.run()
    return reduction.total.copy()


def copy_columns(source: Block, target: Block, sources: Array | None = None, targets: Array | None = None) -> None:
    """target[:, targets] = source[:, sources], for two different vectors. None stands for all columns."""
    x = columns_of(source)
    y = columns_of(target, 0, None if targets is None else len(targets))
    worker: Worker = y.values.worker
    rows = y.values.shape[0]
    picked, placed = (None if each is None else worker.device.upload(each.astype(INDEX)) for each in (sources, targets))
    if y.width:
        _launch(worker, blocks.copy_columns(rows, x, picked, y, placed), rows, rows * y.width, 2 * _bytes(y))


def take_columns(source: Block, listed: Array | None = None) -> Vector:
    """A new block with the listed columns, or with all."""
    result = new_block(source, columns_of(source).width if listed is None else len(listed))
    copy_columns(source, result, listed)
    return result


def join_columns(parts: Sequence[Block], dtype: DType | None = None) -> Vector:
    """A new block in which the parts stand side by side."""
    starts = offsets([columns_of(each).width for each in parts]).tolist()
    result = new_block(parts[0], starts[-1], dtype)
    for part, start, stop in zip(parts, starts, starts[1:], strict=False):
        copy_columns(part, columns_of(result, start, stop))
    return result


def reduce_rows(block: Vector, term: Callable[[Any], Any], join: np.ufunc, dtype: DType) -> Vector:
    """For each row of a block that has columns, the terms of its elements joined. They are computed in `dtype`."""
    traced = trace_cached(term, (np.result_type(wide(block.dtype), dtype),), "term")
    joining = trace_cached(join, (traced.body.dtype, traced.body.dtype), "join")
    result = Vector.empty(block.worker, block.layout, dtype).ordered_as(block.order)
    rows = block.shape[0]
    call = blocks.reduce_rows(rows, columns_of(block), traced, joining, result)
    _launch(block.worker, call, rows, block.type.size, block.nbytes + result.nbytes)
    return result


def _is_greater(value: Any, best: Any) -> Any:
    return (value > best) | (np.isnan(value) & ~np.isnan(best))


def _is_less(value: Any, best: Any) -> Any:
    return (value < best) | (np.isnan(value) & ~np.isnan(best))


def locate_extremes(block: Vector, join: np.ufunc) -> Vector:
    """For each row the column of its first np.maximum or np.minimum. As in NumPy, NaN comes before all numbers."""
    precedes = trace_cached(_is_greater if join is np.maximum else _is_less, (block.dtype, block.dtype), "comparison")
    result = Vector.empty(block.worker, block.layout, INDEX).ordered_as(block.order)
    rows = block.shape[0]
    call = blocks.locate_extremes(rows, columns_of(block), precedes, result)
    _launch(block.worker, call, rows, block.type.size, block.nbytes + result.nbytes)
    return result
