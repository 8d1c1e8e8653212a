"""Makes a rank's part of a tensor from a source, and gives it new values from one. All is collective."""

import logging
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from ust_dist import timing
from ust_dist.comm.base import Comm
from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.devices.base import Gpu
from ust_dist.errors import InputError
from ust_dist.linalg.csr.building import shard_of_entries, shard_of_source
from ust_dist.linalg.csr.unsorted import presorted
from ust_dist.linalg.forms import Forms
from ust_dist.linalg.gpu_updating import GpuRows
from ust_dist.linalg.local_shards import LocalShards
from ust_dist.linalg.matrix import Matrix, TensorInfo
from ust_dist.linalg.tuned_formats import in_tuned_formats
from ust_dist.linalg.worker import Worker, WorkerSettings
from ust_dist.readers.source import MemorySource
from ust_dist.shards.budget import Budget
from ust_dist.shards.cuts import assign_shards, even_bounds
from ust_dist.shards.opening import LocalEntries, LocalRows, SourceWithHints, open_on_all_ranks, own_rows, without_hints
from ust_dist.shards.origin import Origin
from ust_dist.shards.outputs import files_among
from ust_dist.shards.pool import EntryPool
from ust_dist.shards.request import CutRequest, Destination, partition_to_store
from ust_dist.shards.shard import NO_GHOSTS, Block, Cut, Shard, cut_dimensions
from ust_dist.shards.sources import is_store, open_source
from ust_dist.shards.store import Store
from ust_dist.shards.store_parts import StorePart, deal_out
from ust_dist.shards.visibility import wait_for_inputs
from ust_dist.tensor.grouping import offsets
from ust_dist.tensor.interop import cupy_sparse
from ust_dist.tensor.storage import Storage
from ust_dist.tensor.types import DType, promote, wide
from ust_dist.tensor.wording import dimensions

log = logging.getLogger("ust_dist")


def device_kind(comm: Comm, device: str) -> str:
    """The kind of device that the ranks find for a user's choice, such as "auto"."""
    return Worker.open(comm, WorkerSettings(device)).device.kind


def load(
    comm: Comm, given: object, request: CutRequest, settings: WorkerSettings, budget: Budget | None = None
) -> Matrix:
    """Loads a store, or cuts any source in memory."""
    comm.record_call(f"distribute({request}, {settings})")
    with timing.section(timing.LOADING, calls=1):
        worker = Worker.open(comm, settings)
        host = worker if worker.device.kind == "cpu" else _host_worker(comm)
        if matrix := _load_as_stored(worker, given, request):
            return matrix
        source = open_on_all_ranks(comm, _presorted(host, given))
        store = source if isinstance(source, Store) else None
        request = request.over(store.manifest) if store else request
        build = partial(shard_of_entries, host)
        budget = budget or Budget.of(comm, None)
        partition, first_shard, tasks = request.partition(comm, source, worker.device.kind, budget, build)
        shards = (task.build() for task in tasks)
        cut = partition.cut
        if isinstance(source, MemorySource) and cut.by == "rows" and not partition.across:
            numbers = range(*first_shard[comm.rank : comm.rank + 2])
            shards = (shard_of_source(worker, number, source, cut, partition.recipe) for number in numbers)
        origin = Origin.of(store, partition) if store else None
        return _loaded(LocalShards(worker, cut, first_shard, shards), origin)


def _load_as_stored(worker: Worker, given: object, request: CutRequest) -> Matrix | None:
    """None unless the source is a store whose shards are what is asked for. Only rank 0 reads its manifest."""
    comm = worker.comm
    source, hints = without_hints(given)
    paths = files_among(source)
    if not comm.all(paths):
        return None
    comm.record_call(f"reading a file with {hints}")
    wait_for_inputs(comm, paths)
    with raise_on_all_ranks(comm):
        store = open_source(source, hints) if comm.rank == 0 and is_store(paths[0]) else None
    part = deal_out(comm, store if isinstance(store, Store) and not request.changes(store.manifest) else None)
    if part is None:
        return None
    return _loaded(_read_part(worker, part, Path(source)), replace(part.origin, path=Path(source).absolute()))


def _read_part(worker: Worker, part: StorePart, path: Path) -> LocalShards:
    shards = (in_tuned_formats(worker.device.target, shard) for shard in part.shards(path))
    return LocalShards(worker, part.cut, part.first_shard, shards)


def write_partition(
    comm: Comm, given: object, destination: Destination, request: CutRequest, budget: Budget | None = None
) -> None:
    """Cuts a source into a store. The CPUs pack it, whatever the target is."""
    host = _host_worker(comm)
    partition_to_store(comm, _presorted(host, given), destination, request, partial(shard_of_entries, host), budget)


def _host_worker(comm: Comm) -> Worker:
    """A worker on this rank's CPU cores, for entries that are on the host and need not fit a GPU as they are."""
    return Worker.open(comm, WorkerSettings("cpu"), announce=False)


def _presorted(worker: Worker, given: object) -> object:
    source, hints = without_hints(given)
    with raise_on_all_ranks(worker.comm):
        return SourceWithHints(presorted(worker, source, hints.duplicates), hints)


def reload(comm: Comm, info: TensorInfo) -> Matrix:
    """Loads a tensor from its store again, on other workers, with the values that it had."""
    assert info.origin is not None
    with timing.section(timing.LOADING, calls=1):
        wait_for_inputs(comm, [info.origin.path])
        matrix = _from_origin(Worker.open(comm, info.settings), info.origin)
        for function in info.rewrites:
            matrix.apply(function)
        return matrix


def _from_origin(worker: Worker, origin: Origin) -> Matrix:
    comm = worker.comm
    with raise_on_all_ranks(comm):
        store = origin.open() if comm.rank == 0 or origin.recut else None
    if store and origin.recut:
        first_shard = assign_shards([1] * origin.recut.cut.shards, comm.size)
        shards = origin.shards(store, range(*first_shard[comm.rank : comm.rank + 2]))
        return _loaded(LocalShards(worker, origin.recut.cut, first_shard, shards), origin)
    part = deal_out(comm, store)
    assert part is not None
    return _loaded(_read_part(worker, part, origin.path), origin)


def _loaded(local: LocalShards, origin: Origin | None = None) -> Matrix:
    timing.add_bytes(timing.LOADING, local.nbytes)
    return Matrix(Forms(local), origin)


def load_whole(worker: Worker, storage: Storage) -> Matrix:
    """Makes one shard that is `storage` itself."""
    if not storage.shape:
        raise InputError("A tensor without dimensions cannot be multiplied.")
    rows, columns = ((0, 1 if d is None else storage.shape[d]) for d in cut_dimensions(len(storage.shape)))
    cut = Cut("rows", storage.shape, storage.dtype, (rows, columns))
    blocks = (Block((False, False), storage),) if storage.nnz else ()
    return Matrix(Forms(LocalShards(worker, cut, (0, 1), [Shard(0, cut.owned(0), (NO_GHOSTS, NO_GHOSTS), blocks)])))


def load_local_rows(
    comm: Comm, given: LocalRows, own_columns: int | None, request: CutRequest, settings: WorkerSettings
) -> Matrix:
    """Makes a shard of each rank's own rows."""
    comm.record_call(f"from_local_rows({request}, {settings}, duplicates={given.duplicates})")
    with timing.section(timing.LOADING, calls=1):
        worker = Worker.open(comm, settings)
        host = worker if worker.device.kind == "cpu" else _host_worker(comm)
        with raise_on_all_ranks(comm):
            rows = presorted(host, given.rows, given.duplicates)
        entries, bounds = own_rows(comm, rows, given.duplicates)
        shape = entries.shape
        column_bounds = _column_bounds(comm, own_columns, bounds, shape)
        recipe = request.recipe(2, worker.device.kind)
        with raise_on_all_ranks(comm):
            recipe.check(shape, rows_stay=True)
        cut = Cut("rows", shape, entries.values.dtype, (bounds, column_bounds))
        recipe = recipe.for_cut(cut)
        shards = (shard_of_source(worker, number, MemorySource(entries), cut, recipe) for number in [comm.rank])
        return _loaded(LocalShards(worker, cut, tuple(range(comm.size + 1)), shards))


def _column_bounds(
    comm: Comm, own_columns: int | None, row_bounds: tuple[int, ...], shape: tuple[int, ...]
) -> tuple[int, ...]:
    """Where each rank's share of an operand starts."""
    counts: list[object] = comm.allgather(own_columns)
    if all(count is None for count in counts):
        if comm.rank == 0 and comm.size > 1 and set(np.diff(row_bounds)) == {shape[1]}:
            log.warning(
                "Every rank gave a square block, so the matrix is %s. If it should be square, give each rank's rows "
                "with all their columns.",
                dimensions(shape),
            )
        return row_bounds if shape[0] == shape[1] else even_bounds(shape[1], comm.size)
    whole = [int(count) for count in counts if isinstance(count, Integral) and not isinstance(count, bool)]
    if len(whole) < comm.size or min(whole) < 0:
        raise InputError(f"own_columns must be a whole number from 0 on every rank, but the ranks gave {counts}.")
    if sum(whole) != shape[1]:
        raise InputError(f"The ranks' own_columns, {whole}, must add up to the matrix's {shape[1]:,} columns.")
    return tuple(offsets(whole).tolist())


def update(matrix: Matrix, given: object, budget: Budget | None = None) -> None:
    """Takes new values from a source, from each rank's entries, or from each rank's rows."""
    comm = matrix.worker.comm
    comm.record_call(f"update_values of {matrix.name}")
    cut = matrix.local.cut
    with timing.section(timing.LOADING, calls=1):
        if isinstance(matrix.worker.device, Gpu) and matrix.update_on_gpu(_rows_on_gpu(matrix, given)):
            return
        if isinstance(given, LocalRows):
            entries, bounds = own_rows(comm, given.rows, given.duplicates)
            if bounds != cut.bounds[0]:
                raise InputError(
                    f"The ranks gave {np.diff(bounds).tolist()} rows, but hold {np.diff(cut.bounds[0]).tolist()}."
                )
            check_update(cut, entries.shape, entries.values.dtype)
            order = matrix.local.order
            if cut.by == "rows" and (order is None or order.within_ranks):
                matrix.update([entries])
                return
            given = LocalEntries(entries)  # a sum has taken its other operand's cut
        source = open_on_all_ranks(comm, given)
        check_update(cut, source.shape, source.dtype)
        order = matrix.local.order
        places = order.places if order and _has_moved_rows(matrix) else None
        pool = EntryPool(comm, source, budget or Budget.of(comm, None))
        matrix.update(pool.route(replace(cut, dtype=source.dtype), matrix.info.first_shard, places))


def _rows_on_gpu(matrix: Matrix, given: object) -> GpuRows | None:
    """This rank's new rows, if they are CSR on its GPU and of a shape and type that fit. Not collective."""
    cut, worker = matrix.info.cut, matrix.worker
    rows: Any = given.rows if isinstance(given, LocalRows) else given if worker.comm.size == 1 else None
    order = matrix.forms.order
    if worker.comm.size > 1 and (cut.by != "rows" or (order and not order.within_ranks)):
        return None
    if not cupy_sparse.recognises(rows) or rows.format != "csr" or len(cut.shape) != 2:
        return None
    if rows.shape != (len(matrix.layouts[0].local), cut.shape[1]) or promote(rows.dtype, cut.dtype) != cut.dtype:
        return None
    try:
        return GpuRows(*(worker.device.adopt(each, each.dtype) for each in (rows.indptr, rows.indices, rows.data)))
    except InputError:  # they are on another GPU
        return None


def _has_moved_rows(matrix: Matrix) -> bool:
    return matrix.worker.comm.any(not all(shard.keeps_rows for shard in matrix.local.shards_without_values))


def check_update(cut: Cut, shape: tuple[int, ...], dtype: DType) -> None:
    """Refuses new values of this shape and type, unless the tensor can hold them. Not collective."""
    if shape != cut.shape:
        raise InputError(f"The tensor is {dimensions(cut.shape)}, but the new values are {dimensions(shape)}.")
    if promote(dtype, cut.dtype) != cut.dtype:
        cure = f"Make the tensor again from values of the type {promote(dtype, cut.dtype)}, which holds both."
        if wide(dtype).kind == wide(cut.dtype).kind != "i":
            cure += f" If rounding does no harm, you can convert the new values to {cut.dtype} instead."
        raise InputError(f"The tensor's values are {cut.dtype}, which cannot hold {dtype}. {cure}")
