"""Divides a tensor into the tasks that a schedule's kernel expects. The division depends on the tensor alone."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from ust_dist.emit.product import Nest, Product
from ust_dist.emit.schedules import AtomicChunks, Atomics, Chunks, Colours, Rows, Schedule, Tasks
from ust_dist.emit.walk import extent_names
from ust_dist.linalg.colouring import colour_tasks
from ust_dist.tensor.grouping import offsets, runs
from ust_dist.tensor.storage import Storage
from ust_dist.tensor.types import Array

TASK_SLOTS = 1 << 12
COLOURED_TASK_SLOTS = 1 << 15
_MOST_TASKS = 1 << 12
_PAIRED_TASKS = 16
"""A task of two streams is so many times as long, or the hardware would not follow them."""
_WINDOWS_TO_ALIGN = 32
_ROW_SLOTS = 2
"""A row costs as much as so many slots."""


@dataclass(frozen=True)
class Division:
    """A block's tasks under one schedule: the kernel arguments that describe them, and their numbers."""

    arguments: dict[str, Array | int]
    tasks: tuple[int, ...]
    """For each of the schedule's kernels, how many tasks can run side by side."""
    carries: int = 0


def divide(product: Product, storage: Storage, schedule: Schedule) -> Division:
    if isinstance(schedule, Chunks):
        return _chunked(storage, schedule.size)
    if isinstance(schedule, AtomicChunks):
        chunks = _chunked(storage, schedule.size)
        arguments = {name: chunks.arguments[name] for name in ("chunk_row", "chunk_slot", "tasks")}
        return Division(arguments, chunks.tasks[:1])
    if isinstance(schedule, Colours):
        return _coloured(product, storage)
    rows = schedule.rows if isinstance(schedule, Tasks) else 1
    nest = product.scattering if isinstance(schedule, Atomics) else product.tiled(rows)
    if isinstance(schedule, Rows):
        tasks = items(product, storage, nest) * nest.tile_size
        return Division({"tasks": tasks}, (tasks,))
    least = TASK_SLOTS * (_PAIRED_TASKS if isinstance(schedule, Tasks) and schedule.paired else 1)
    bounds = _equal_runs(product, storage, nest, _task_count(product, storage, nest, least))
    return Division({"task_start": bounds[:-1], "task_stop": bounds[1:], "tasks": len(bounds) - 1}, (len(bounds) - 1,))


def items(product: Product, storage: Storage, nest: Nest) -> int:
    """How many things the nest shares out."""
    rows = math.prod(storage.shape[dimension] for dimension in product.output)
    return -(-rows // nest.tile_size) if nest.located else storage.positions(nest.lead)


def walk_sizes(product: Product, storage: Storage, nest: Nest) -> dict[str, int]:
    """The size arguments of a kernel that walks over a block's stored slots: its extents, `slots` and `tasks`."""
    extents = dict(zip(extent_names(len(storage.shape)), storage.shape, strict=True))
    return extents | {"slots": storage.slots, "tasks": items(product, storage, nest) * nest.tile_size}


def row_runs(storage: Storage) -> dict[str, Array]:
    """For a format with plain rows, the arrays that say where each row's run of slots starts."""
    if storage.structure.levels[0].unique:
        return {"pos1": storage.arrays["pos1"]}
    rows, lengths = runs(storage.arrays["crd0"])
    return {"crd0": rows, "pos1": offsets(lengths)}


def _task_count(product: Product, storage: Storage, nest: Nest, least: int) -> int:
    """The number of tasks with about `least` slots. It is a power of two, which a few threads can divide evenly."""
    count = items(product, storage, nest)
    work = storage.slots + count * nest.tile_size * _ROW_SLOTS
    return max(1, min(1 << (max(1, work // least) - 1).bit_length(), count, _MOST_TASKS))


def _equal_runs(product: Product, storage: Storage, nest: Nest, tasks: int) -> Array:
    """The bounds of `tasks` runs of items with equal work. Rows count too, so that empty ones are shared out."""
    count = items(product, storage, nest)
    if nest.located:
        return np.arange(tasks + 1) * count // tasks
    before = storage.first_slots(nest.lead) + np.arange(count + 1) * nest.tile_size * _ROW_SLOTS
    bounds: Array = np.searchsorted(before, np.arange(tasks + 1) * before[-1] // tasks).astype(np.int64)
    sorting = storage.structure.sorting
    if sorting and (window := sorting.window // nest.tile_size) and count >= _WINDOWS_TO_ALIGN * window:
        # Threads that share a window of sorted rows would write the same cache lines of y.
        bounds[:-1] = np.minimum((bounds[:-1] + window // 2) // window * window, count)
    return bounds


def _coloured(product: Product, storage: Storage) -> Division:
    nest = product.scattering
    count = _task_count(product, storage, nest, COLOURED_TASK_SLOTS)
    colours = colour_tasks(product, storage, count, partial(_equal_runs, product, storage, nest))
    start, stop = np.array([task for colour in colours for task in colour], np.int64).reshape(-1, 2).T.copy()
    arguments: dict[str, Array | int] = {"task_start": start, "task_stop": stop}
    arguments |= {"colour_start": offsets([len(colour) for colour in colours]), "colours": len(colours)}
    return Division(arguments, (round(len(start) / max(1, len(colours))),))


def _chunked(storage: Storage, size: int) -> Division:
    """The merge path through the slots and the ends of the rows, cut every `size` steps."""
    starts = row_runs(storage)
    before = starts["pos1"] + np.arange(len(starts["pos1"]))
    steps = np.append(np.arange(0, before[-1], size), before[-1])
    rows = np.searchsorted(before[1:], steps, side="right").astype(np.int64)
    _, lengths = runs(rows[1:][rows[1:] < len(before) - 1])
    chunks = len(steps) - 1
    arguments: dict[str, Array | int] = {"chunk_row": rows, "chunk_slot": steps - rows, "tasks": chunks}
    arguments |= {"run_start": offsets(lengths), "runs": len(lengths)}
    arguments |= {} if storage.structure.levels[0].unique else starts
    return Division(arguments, (chunks, len(lengths)), carries=chunks)
