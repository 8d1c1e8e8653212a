"""Sums, sorts and moves of one rank's arrays on its device. Nothing here communicates."""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from ust_dist.devices.base import DeviceArray
from ust_dist.emit import moves
from ust_dist.emit.csr import sorting, sums
from ust_dist.emit.csr.common import Csr, Parts
from ust_dist.emit.csr.sorting import Digit, Items
from ust_dist.emit.ir import INDEX
from ust_dist.emit.tracing import Function
from ust_dist.linalg.worker import ELEMENTS_PER_THREAD, Worker
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.grouping import offsets
from ust_dist.tensor.types import Array, DType, index_type

_GPU_PART = 256
_GPU_SORTED_PART = 2048
_GPU_DIGIT_BITS = 8
_CACHED_KEYS = 1 << 16
_BUCKET_BITS = 7
_LEAST_WITH_ROOM = 1 << 16


def length(array: DeviceArray) -> int:
    return int(array.shape[0])


def total_bytes(*arrays: DeviceArray | None) -> int:
    return sum(array.nbytes for array in arrays if array is not None)


def new_values(worker: Worker, count: int, dtype: DType) -> DeviceArray:
    """An array for a tensor's values. On a CPU it may be the memory of one that has been dropped."""
    if worker.device.kind == "cpu":
        return worker.spare_values.take(count, dtype)
    return worker.device.empty((count,), dtype)


def new_with_room(worker: Worker, count: int, dtype: DType) -> DeviceArray:
    """An array to which `concatenate` can add a few more elements once, without a copy. Only ghosts need that.

    A CPU's memory costs nothing until it is written.
    """
    if worker.device.kind != "cpu" or worker.comm.size == 1 or count < _LEAST_WITH_ROOM:
        return worker.device.empty((count,), dtype)
    whole = worker.device.empty((count + count // 4,), dtype)
    array = whole[:count]
    worker.rooms[id(array)] = whole
    weakref.finalize(array, worker.rooms.pop, id(array), None).atexit = False
    return array


def full(worker: Worker, count: int, dtype: DType, value: Any) -> DeviceArray:
    array = worker.device.empty((count,), dtype)
    fill(worker, array, dtype, value)
    return array


def fill(worker: Worker, array: DeviceArray, dtype: DType, value: Any) -> None:
    if length(array):
        worker.bind_elementwise(moves.fill(dtype), {"y": array, "value": value}, length(array))()


def element(worker: Worker, array: DeviceArray, index: int) -> int:
    return int(worker.device.download(array[index : index + 1])[0])


def on_host(worker: Worker, values: DeviceArray, dtype: DType) -> Array:
    """Values on the host, in their true type. On a CPU this is the same memory."""
    return worker.device.download(values).view(dtype)


def host_entries(worker: Worker, rows: range, a: Csr, shape: tuple[int, ...], dtype: DType) -> Entries:
    """Downloads CSR that holds the given rows of a tensor, as entries with coordinates."""
    download = worker.device.download
    return Entries.from_csr_rows(rows, download(a.pos), download(a.crd), on_host(worker, a.values, dtype), shape)


@dataclass(frozen=True)
class HostSpans:
    """An array on a device that downloads a slice when the host asks for that slice."""

    worker: Worker
    array: DeviceArray
    dtype: DType

    def __len__(self) -> int:
        return length(self.array)

    def __getitem__(self, span: slice) -> Array:
        return on_host(self.worker, self.array[span], self.dtype)


def convert(
    worker: Worker, values: DeviceArray, source: DType, target: DType, function: Function | None = None
) -> DeviceArray:
    """A new array of another type, which holds a function of each value, or the value itself."""
    result = new_values(worker, length(values), target)
    if length(values):
        arguments = {"x": values, "y": result} | (function.arguments if function else {})
        worker.bind_elementwise(moves.transform(source, target, function), arguments, length(values))()
    return result


def copy(worker: Worker, source: DeviceArray) -> DeviceArray:
    result = worker.device.empty(source.shape, source.dtype)
    if length(source):
        worker.device.copy(result, source)
    return result


def take(worker: Worker, source: DeviceArray, index: DeviceArray) -> DeviceArray:
    """source[index]"""
    result = worker.device.empty(index.shape, source.dtype)
    worker.launch(sorting.take(length(index), source, index, result), length(index))
    return result


def put(worker: Worker, source: DeviceArray, index: DeviceArray, count: int) -> DeviceArray:
    """An array of `count` elements that has `source` at the places `index`, and zeros elsewhere."""
    result = worker.device.zeros((count,), source.dtype)
    worker.launch(sorting.put(length(index), source, index, result), length(index))
    return result


def shift(worker: Worker, source: DeviceArray, offset: int, dtype: DType) -> DeviceArray:
    """source + offset, as a new array of integers."""
    result = worker.device.empty(source.shape, dtype)
    worker.launch(sorting.shift(length(source), source, offset, result), length(source))
    return result


def concatenate(worker: Worker, first: DeviceArray, *others: DeviceArray) -> DeviceArray:
    """The rows of some arrays, one after the other. If the others have none, this is the first itself."""
    if not any(map(length, others)):
        return first
    parts = (first, *others)
    starts = offsets([length(part) for part in parts]).tolist()
    placed = list(zip(starts, parts, strict=False))
    whole = worker.rooms.pop(id(first), None)
    if whole is not None and length(whole) >= starts[-1]:
        result = whole[: starts[-1]]
        placed = placed[1:]  # the first part is already in place
    else:
        result = worker.device.empty((starts[-1], *first.shape[1:]), first.dtype)
    for start, part in placed:
        if length(part):
            worker.device.copy(result[start : start + length(part)], part)
    return result


def parts_of(worker: Worker, items: int) -> Parts:
    return Parts(1 + items // (ELEMENTS_PER_THREAD if worker.device.kind == "cpu" else _GPU_PART), items)


def count_differences(worker: Worker, left: DeviceArray, right: DeviceArray, compared: DeviceArray) -> int:
    """Counts the places where two arrays have different bits. Those with a negative `compared` are left out."""
    parts = parts_of(worker, length(left))
    counts = worker.device.empty((parts.number,), INDEX)
    worker.launch(sums.count_differences(parts, left, right, compared, counts), parts.number, parts.items)
    return int(worker.device.download(counts).sum())


def new_counts(worker: Worker, rows: int) -> DeviceArray:
    """An array for a count of each row, which `accumulate` then turns into the rows' starts."""
    return worker.device.empty((rows + 1,), INDEX)


def accumulate(worker: Worker, counts: DeviceArray) -> int:
    """Turns the counts of `new_counts` into row pointers by an exclusive prefix sum, and returns their total."""
    parts = parts_of(worker, length(counts) - 1)
    totals = worker.device.empty((parts.number,), INDEX)
    worker.launch(sorting.sum_parts(parts, counts, totals), parts.number, parts.items)
    starts = offsets(worker.device.download(totals))
    worker.launch(sorting.scan_parts(parts, counts, worker.device.upload(starts)), parts.number, parts.items)
    return int(starts[-1])


def _counting_threads(worker: Worker, items: int, extent: int) -> int:
    """The CPU threads that count keys. Each has a count of every key, and those must not outweigh the items."""
    return max(1, min(worker.device.threads, items // ELEMENTS_PER_THREAD, 2 * items // max(1, extent)))


def _jump_about(keys: Array, extent: int) -> bool:
    """Whether a sample shows that most keys are too far from the one before for a cache to hold their places."""
    if min(extent, len(keys)) <= _CACHED_KEYS:
        return False
    sampled = np.linspace(1, len(keys) - 1, 101).astype(np.int64)
    return bool(np.median(abs(keys[sampled].astype(np.int64) - keys[sampled - 1])) > _CACHED_KEYS // 8)


def sort_by_key(
    worker: Worker, keys: DeviceArray, extent: int, columns: DeviceArray
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    """Sorts items by keys below `extent`, stably, and leaves out those whose key is negative.

    Returns where each key starts, the items' `columns` in the new order, and the places that they had. A CPU sorts in
    one pass, after one into buckets if the keys jump about. A GPU has too many threads to give each a count of every
    key, so it takes a digit at a time.
    """
    device = worker.device
    index = index_type(length(keys))
    if device.kind == "cpu":
        parts = _counting_threads(worker, length(keys), extent)
        digits = [Digit(0, -1, extent)]
        if _jump_about(keys, extent):
            shift = extent.bit_length() - _BUCKET_BITS
            digits.insert(0, Digit(shift, -1, 1 << _BUCKET_BITS))
    else:
        parts = 1 + length(keys) // _GPU_SORTED_PART
        values = 1 << _GPU_DIGIT_BITS
        shifts = range(0, max(1, (extent - 1).bit_length()), _GPU_DIGIT_BITS)
        digits = [Digit(shift, values - 1, values) for shift in shifts]
    if worker.takes_rare_paths:
        digits.insert(0, Digit(0, 0, 1))
    items = Items(None, columns, None)
    for digit in digits:
        division = Parts(parts, length(keys))
        counts = device.zeros((parts * digit.values,), index)
        starts = new_counts(worker, digit.values)
        worker.launch(sorting.count_digits(division, keys, digit, counts), parts, division.items)
        worker.launch(sorting.total_digits(division, digit, counts, starts), digit.values)
        shape = (accumulate(worker, starts),)
        new_keys = None if digit is digits[-1] and device.kind == "cpu" else device.empty(shape, keys.dtype)
        moved = Items(new_keys, device.empty(shape, columns.dtype), device.empty(shape, index))
        worker.launch(sorting.place_digits(division, keys, digit, counts, starts, items, moved), parts, division.items)
        items = moved._replace(keys=None)
        keys = new_keys
    if keys is not None:
        starts = new_counts(worker, extent)
        worker.launch(sorting.find_starts(extent + 1, keys, length(keys), starts), extent + 1)
    return starts, items.columns, items.origins


def histogram(worker: Worker, keys: DeviceArray, extent: int) -> Array:
    """How often each key below `extent` occurs, on the host."""
    if worker.device.kind != "cpu":
        return np.diff(worker.device.download(sort_by_key(worker, keys, extent, keys)[0]))
    parts = Parts(_counting_threads(worker, length(keys), extent), length(keys))
    digit = Digit(0, -1, extent)
    counts = worker.device.zeros((parts.number * extent,), index_type(parts.items))
    totals = worker.device.empty((extent,), INDEX)
    worker.launch(sorting.count_digits(parts, keys, digit, counts), parts.number, parts.items)
    worker.launch(sorting.total_digits(parts, digit, counts, totals), extent)
    return worker.device.download(totals)


def list_rows(worker: Worker, pos: DeviceArray, rows: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
    """The starts of some rows, once they are put one after the other, and the entries that they are made of."""
    new_pos = new_counts(worker, length(rows))
    worker.launch(sorting.measure_rows(length(rows), pos, rows, new_pos), length(rows))
    total = accumulate(worker, new_pos)
    entries = worker.device.empty((total,), index_type(element(worker, pos, length(pos) - 1)))
    worker.launch(sorting.list_entries(length(rows), pos, rows, new_pos, entries), length(rows), total)
    return new_pos, entries


def close_up(worker: Worker, pos: DeviceArray, source: DeviceArray, new_pos: DeviceArray) -> DeviceArray:
    """The first elements of each row, as many as `new_pos` has room for."""
    rows = length(pos) - 1
    result = worker.device.empty((element(worker, new_pos, rows),), source.dtype)
    worker.launch(sorting.close_up(rows, pos, source, new_pos, result), rows, length(result))
    return result


def count_marked(worker: Worker, pos: DeviceArray, marks: DeviceArray, wanted: int) -> tuple[DeviceArray, int]:
    """The row pointers and the number of the entries whose mark equals `wanted`."""
    rows = length(pos) - 1
    new_pos = new_counts(worker, rows)
    worker.launch(sorting.count_kept(rows, pos, marks, wanted, new_pos), rows, length(marks))
    return new_pos, accumulate(worker, new_pos)


def keep_marked(worker: Worker, a: Csr, marks: DeviceArray, wanted: int, offset: int = 0) -> Csr:
    """The CSR of the entries whose mark equals `wanted`, with an offset added to their columns."""
    rows = length(a.pos) - 1
    pos, count = count_marked(worker, a.pos, marks, wanted)
    result = Csr(pos, worker.device.empty((count,), a.crd.dtype), worker.device.empty((count,), a.values.dtype))
    worker.launch(sorting.copy_kept(rows, a, marks, wanted, offset, result), rows, length(a.crd))
    return result
