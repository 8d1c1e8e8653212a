"""The default schedule of a product, from the device and the row lengths. No clock is involved."""

import math
from dataclasses import replace

import numpy as np

from ust_dist.emit.product import Nest, Product
from ust_dist.emit.schedules import AtomicChunks, Atomics, Chunks, Colours, Rows, Schedule, Tasks
from ust_dist.linalg.division import items, row_runs
from ust_dist.tensor.storage import Storage

_REGISTER_COLUMNS = 16
_LONG_ROW = 64
_CACHE_LINE = 64
_CACHED_BYTES = 1 << 20
_STREAMED_BYTES = 1 << 25
_RESIDENT_THREADS = 1 << 17
"""About as many threads as keep a large GPU's memory busy."""


def _power_of_two(value: float, most: int) -> int:
    """The largest power of two that is at most `value`, from 1 to `most`."""
    return min(most, 1 << (max(1, int(value)).bit_length() - 1))


def cpu_schedule(product: Product, storage: Storage, columns: int) -> Schedule:
    prefetch = 256 if storage.nbytes > _CACHED_BYTES else 0
    if not product.gathering:
        return Colours(min(columns, _REGISTER_COLUMNS), prefetch)
    schedule = _gathering_schedule(product, storage, columns, prefetch)
    return replace(schedule, streamed=_gains_from_streaming(product, storage, columns))


def _gains_from_streaming(product: Product, storage: Storage, columns: int) -> bool:
    """Whether the result is larger than the cache, and its rows are whole cache lines.

    Only real sums have vector stores. A row of blocks stores too much at once, and would wait for the memory.
    """
    dtype = product.operation.dtype
    if dtype.kind != "f" or product.gathers_blocks:
        return False
    row_bytes = columns * dtype.itemsize
    rows = math.prod(storage.shape[dimension] for dimension in product.output)
    return row_bytes % _CACHE_LINE == 0 and rows * row_bytes > _STREAMED_BYTES


def _gathering_schedule(product: Product, storage: Storage, columns: int, prefetch: int) -> Tasks:
    assert product.gathering
    together = min(columns, _REGISTER_COLUMNS)
    if product.gathers_blocks and not product.operation.many_columns and storage.nbytes > _STREAMED_BYTES:
        return Tasks(1, prefetch, paired=True)
    if product.has_slices and columns >= _REGISTER_COLUMNS:
        return Tasks(min(columns, _LONG_ROW), prefetch, by_row=True)
    if not product.can_be_tiled:  # many passes over long rows of X cost more than sums that leave the registers
        return Tasks(_LONG_ROW if columns >= _LONG_ROW and product.gathering.tile_size <= 8 else together, prefetch)
    if columns > 8:  # whole rows of X, one after another, are what the hardware fetches ahead
        return Tasks(min(columns, 2 * _REGISTER_COLUMNS), prefetch)
    return Tasks(together, prefetch, rows=4 if columns > 1 else 32 if product.structure.dictionary else 16)


def _row_lengths(product: Product, storage: Storage, nest: Nest) -> tuple[int, float, float]:
    """How many rows the threads share out, and the mean and the most slots of one."""
    if product.plain_rows:
        lengths = np.diff(row_runs(storage)["pos1"])
    elif nest.located:
        rows = items(product, storage, nest)
        mean = storage.slots / max(1, rows)
        return rows, mean, mean
    else:
        lengths = np.diff(storage.first_slots(nest.lead)) // nest.tile_size
    return len(lengths) * nest.tile_size, lengths.sum() / max(1, len(lengths)), lengths.max(initial=0)


def gpu_schedule(product: Product, storage: Storage, columns: int, warp: int) -> Schedule:
    nest = product.gathering or product.scattering
    rows, mean, longest = _row_lengths(product, storage, nest)
    skewed = longest > 8 * mean + 64
    chunked = product.plain_rows is not None and (skewed or not product.gathering)
    lanes = _power_of_two(2 * columns - 1, warp)
    if skewed and product.scatters_plain_rows:
        return AtomicChunks(1, lanes, size=256) if columns > 1 else AtomicChunks()
    if columns > 1:
        if chunked or not product.gathering:
            return Chunks(1, lanes, size=128) if chunked else Atomics(1, lanes)
        each = 4 if columns % 32 == 0 else 2 if columns % 8 == 0 else 1
        return Rows(each, lanes if each == 1 else min(warp, (columns & -columns) // each), unroll=2)
    if chunked:
        return Chunks()
    family = Rows if product.gathering else Atomics
    if product.inner_loop(nest) is None:
        return family()
    loops = [level for level in product.structure.levels if not level.single]
    idle = _RESIDENT_THREADS / max(1, rows)
    if nest.located or (loops[-1].expression in nest.tiles and nest.tile_size >= 8):
        return family(lanes=_power_of_two(min(mean / 8, idle), 4))  # neighbouring rows coalesce; lanes only add threads
    width = product.block_width(nest)
    if not product.gathering:
        return Atomics(lanes=_power_of_two(max(mean / (3 if width == 1 else 6), longest / 256), 256))
    block = int(np.prod([level.fixed_size or 1 for level in loops])) // nest.tile_size
    steps = mean / block * width
    return Rows(
        lanes=_power_of_two(max(steps / (3 if block == 1 else 6), longest / 256), warp), unroll=2 if block == 1 else 4
    )
