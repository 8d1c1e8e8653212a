"""The functions that cut a source into a store or load it onto workers."""

import os
from dataclasses import fields
from functools import partial
from typing import Any, cast

from ust_dist.api.dist_tensor import DistTensor
from ust_dist.api.format import Format
from ust_dist.api.handle import TensorHandle, TensorView
from ust_dist.api.kinds import FrameSource, is_dask_array, plain_source, store_path
from ust_dist.engines.base import Engine, interruptible
from ust_dist.engines.selection import open_engine
from ust_dist.errors import FormatError, InputError
from ust_dist.linalg import loading
from ust_dist.linalg.worker import WorkerSettings
from ust_dist.progress_display import shows_progress
from ust_dist.readers.hints import NO_HINTS, Hints
from ust_dist.shards.budget import parse_memory
from ust_dist.shards.opening import LocalEntries, LocalRows, SourceWithHints, without_hints
from ust_dist.shards.request import CutRequest, Destination, check_store
from ust_dist.tensor.duplicates import check_rule


def _request(
    shards: int | None, by: str | None, format: str | Format | None, reorder: str | None, memory: Any = None
) -> CutRequest:
    if not isinstance(format, str | Format | None):
        raise FormatError(f"A format is a name, a format string or a Format, not {format!r}.")
    budget = None if memory is None else parse_memory(memory)
    return CutRequest(shards, by, None if format is None else str(format), reorder, budget)


def _hinted(source: Any, hints: Hints) -> Any:
    """Hints are for a file. With new values in another kind of source, only `duplicates` applies."""
    hints = hints if isinstance(source, str | os.PathLike) else Hints(duplicates=hints.duplicates)
    return source if hints == NO_HINTS else SourceWithHints(source, hints)


def _given(source: Any, hints: Hints, workers: Engine) -> Any:
    if isinstance(source, LocalEntries):
        workers.require_local("local_entries takes each MPI rank's part. With remote workers, give the whole tensor.")
    if not isinstance(source, str | os.PathLike):
        hints.allow("The tensor", "in memory")
    return plain_source(_hinted(source, hints), workers.is_remote)


def _target(engine: Engine, device: str) -> str:
    return engine.run(loading.device_kind, engine.comm, device)


@shows_progress
@interruptible()
def partition(
    source: Any,
    store: str | os.PathLike[str],
    *,
    shards: int | None = None,
    by: str | None = None,
    format: str | Format | None = None,
    reorder: str | None = None,
    memory: str | int | None = None,
    target: str | None = None,
    overwrite: bool = False,
    engine: Any = None,
    **hints: Any,
) -> None:
    """Cuts a sparse tensor into shards, and writes them as a store.

    Collective. Each worker writes its own shards. If the source is a store, an option that is None stays as it was
    there.

    Args:
        source: The path of a file or a store, `"gallery:NAME:SIZE"`, a Tensor, a SciPy matrix or another library's
            sparse tensor, a Dask array of sparse chunks, or `local_entries`.
        store: The path to write, which all workers must see.
        shards: The number of shards. None gives one for each worker, or more if memory needs it.
        by: The cut: `"rows"`, `"columns"`, `"grid"` or `"batches"`. None cuts a matrix by rows, or as a grid if that
            has far smaller halos. A tensor with more dimensions is always cut by batches.
        format: A format's name or string, a `Format`, or `"auto"`, which chooses for each block. None means `"auto"`.
        reorder: `"auto"`, `"none"`, `"graph"`, `"rcm"`, `"metis"` or `"degree"`. None means `"auto"`.
        memory: The most that each worker may hold meanwhile, in bytes or as in `"512MB"`. None aims at half of its
            share of the node, and refuses nothing.
        target: The device that the format `"auto"` chooses for: `"cpu"`, `"cuda"` or `"hip"`. None means `"cpu"`.
        overwrite: Whether an earlier store at that path may be replaced.
        engine: The workers: an mpi4py communicator or a `distributed.Client`. None means this process.
        **hints: The keywords that describe a file, and `duplicates`, as in `read`.

    Raises:
        Error: If the source cannot be read, an option does not suit it, `memory` is too little, or the store cannot be
            written.
        Checkpointed: If a signal has stopped the job that runs it. The same call then packs only the missing shards.
    """
    workers = open_engine(engine)
    source = _given(source, Hints.of(**hints), workers)
    path = store_path(plain_source(store, workers.is_remote))
    request = _request(shards, by, format, reorder, memory)
    destination = Destination(path, target, overwrite)
    if is_dask_array(without_hints(source)[0]):
        from ust_dist.api.ingesting import DaskSource

        if memory is not None:
            raise InputError("Dask manages the memory of a Dask array's chunks. Leave out memory, and give shards.")
        workers.run(check_store, workers.comm, path, overwrite)
        DaskSource(source).check(request, target or "cpu")
        DaskSource(source).write(workers, destination, request)
    else:
        workers.run(loading.write_partition, workers.comm, source, destination, request)


@shows_progress
@interruptible()
def distribute(
    source: Any,
    *,
    engine: Any = None,
    device: str = "auto",
    shards: int | None = None,
    by: str | None = None,
    format: str | Format | None = None,
    reorder: str | None = None,
    deterministic: bool = False,
    checked: bool = False,
    keep_with_shards: bool = False,
    **hints: Any,
) -> DistTensor:
    """Loads a store onto the workers, or cuts another source in their memory.

    Collective. A store is cut again only if `shards`, `by`, `format` or `reorder` asks for it.

    Args:
        source: The path of a store, or any other source of `partition`.
        engine: The workers: an mpi4py communicator or a `distributed.Client`. None means this process.
        device: `"cpu"`, `"cuda"`, `"hip"`, a numbered GPU such as `"cuda:1"`, or `"auto"` for a GPU if there is one.
        shards: The number of shards. None keeps a store's, and otherwise gives at least one for each worker.
        by: The cut, as in `partition`. None keeps a store's, and otherwise chooses.
        format: The format, as in `partition`. None keeps a store's, and otherwise means `"auto"`.
        reorder: The reordering, as in `partition`. None keeps a store's, and otherwise means `"auto"`.
        deterministic: Whether a GPU avoids floating-point atomics, so that every run gives the same bits, as on a CPU.
        checked: Whether the kernels check every array access.
        keep_with_shards: Whether DistArrays stay in the shards' order if rows have moved between shards. Products and
            sums in a loop of your own then move only halos, but the first `local` of each array is collective.
        **hints: The keywords that describe a file, and `duplicates`, as in `read`.

    Returns:
        The tensor on the workers.

    Raises:
        Error: If the source cannot be read, an option does not suit it, or the device is absent or full.
    """
    workers = open_engine(engine)
    settings = WorkerSettings(device, deterministic, checked, keep_with_shards=bool(keep_with_shards))
    source = _given(source, Hints.of(**hints), workers)
    request = _request(shards, by, format, reorder)
    given_as = partial(_hinted, hints=Hints.of(**hints))
    if is_dask_array(without_hints(source)[0]):
        from ust_dist.api.ingesting import DaskSource

        DaskSource(source).check(request, _target(workers, device))
        return DistTensor(TensorView(DaskSource(source).load(workers, request, settings, given_as)))
    matrix = workers.run(loading.load, workers.comm, source, request, settings)
    return DistTensor(TensorView(TensorHandle(workers, matrix, given_as=given_as)))


def distribute_for(function: str, source: Any) -> DistTensor:
    """Load a source for a function that takes no hints. Advice that names one says where to give it."""
    try:
        return distribute(source)
    except InputError as error:
        if any(f"`{hint.name}=" in str(error) for hint in fields(Hints)):
            error.args = (f"{error} Such keywords go to ust_dist.distribute; give {function} the tensor it returns.",)
        raise


@shows_progress
@interruptible()
def from_dataframe(
    frame: Any,
    *,
    row: Any = None,
    col: Any = None,
    value: Any = None,
    batch: Any = None,
    shared_ids: bool = False,
    symmetric: bool = False,
    like: DistTensor | None = None,
    unknown: str = "raise",
    dtype: Any = None,
    nulls: str = "raise",
    duplicates: str | None = None,
    store: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    engine: Any = None,
    device: str = "auto",
    shards: int | None = None,
    by: str = "rows",
    format: str | Format = "auto",
    reorder: str = "auto",
    deterministic: bool = False,
) -> DistTensor:
    """Makes a tensor with an entry for each row of a dataframe, and with its sorted ids as labels.

    Not collective: it is for one process or a Dask client.

    Args:
        frame: A Dask or pandas DataFrame.
        row: The name of the column with the rows' ids, or a list of names. None is allowed only with `like`, and takes
            that tensor's.
        col: The same for the columns' ids.
        value: The name of the column of values. With None, every entry is 1.
        batch: The column or columns of a third id, which becomes the first of three dimensions. None gives a matrix,
            unless `like` has batches.
        shared_ids: Whether rows and columns get one set of labels, as a graph or a solve needs.
        symmetric: Whether each row is also entered the other way round. This implies `shared_ids`.
        like: A tensor whose labels, shape and workers the new one takes. With None, the labels are the ids that occur.
        unknown: What an id that `like` lacks leads to: `"raise"` an error, or `"drop"` its rows.
        dtype: The type of the values. None takes the column's, but int64 for integers and booleans.
        nulls: What a null or NaN in these columns leads to: `"raise"` an error, or `"drop"` its row.
        duplicates: The rule for an entry that is listed more than once: `"sum"`, `"min"`, `"max"` or `"error"`. With
            None it is summed, and `shortest_paths` refuses the sums.
        store: A path at which the tensor is written, and from which it is then loaded. With None it is only in the
            workers' memory.
        overwrite: Whether an earlier store at that path may be replaced.
        engine: A `distributed.Client`. None means this process, or the workers of `like`.
        device: `"cpu"`, `"cuda"`, `"hip"`, a numbered GPU such as `"cuda:1"`, or `"auto"` for a GPU if there is one.
        shards: The number of shards. None gives one for each worker, or more if memory needs it.
        by: The cut, as in `partition`.
        format: The format, as in `partition`.
        reorder: The reordering, as in `partition`. Rows are reordered only within their shards.
        deterministic: Whether a GPU avoids floating-point atomics, so that every run gives the same bits, as on a CPU.

    Returns:
        The tensor on the workers.

    Raises:
        Error: If a column is missing, the frame breaks one of these rules, `dtype` cannot hold a value, or the store
            cannot be written. Also on several MPI ranks, or inside `run` on several workers.
    """
    from ust_dist.api.ingesting import frame_source

    if not isinstance(like, DistTensor | None):
        raise InputError(f"like= takes a DistTensor with labels, not a {type(like).__name__}.")
    source = frame_source(
        frame,
        (batch, row, col),
        value,
        None if like is None else like._view,
        shared_ids=shared_ids,
        symmetric=symmetric,
        nulls=nulls,
        unknown=unknown,
        duplicates=duplicates,
        dtype=dtype,
    )
    if like is not None:
        engine = _engine_like(like._view.handle, engine)
        device = cast(str, like._view.handle.info.settings.device) if device == "auto" else device
    workers = open_engine(engine)
    request = _request(shards, by, format, reorder)
    target = _target(workers, device)
    source.check(request, target)
    settings = WorkerSettings(device, deterministic)
    assert source.columns
    given_as = partial(FrameSource, columns=source.columns)
    if store is None:
        return DistTensor(TensorView(source.load(workers, request, settings, given_as)))
    path = store_path(store).absolute()
    workers.run(check_store, workers.comm, path, overwrite)
    source.write(workers, Destination(path, target, overwrite), request)
    workers = open_engine(engine)
    matrix = workers.run(loading.load, workers.comm, path, CutRequest(None, None, None), settings)
    return DistTensor(TensorView(TensorHandle(workers, matrix, given_as=given_as)))


def _engine_like(handle: TensorHandle, given: Any) -> Engine:
    """The engine of a tensor, whose workers hold its labels."""
    handle.current_info()
    if given is not None and open_engine(given).client is not handle.engine.client:
        raise InputError("The tensor that is given as like= is on other workers than engine= names. Leave that out.")
    return handle.engine.current()


@shows_progress
def from_local_rows(
    rows: Any,
    *,
    engine: Any = None,
    device: str = "auto",
    format: str | Format = "auto",
    reorder: str = "auto",
    deterministic: bool = False,
    duplicates: str | None = None,
    own_columns: int | None = None,
) -> DistTensor:
    """Makes a matrix from the rows that each rank gives, which stay on that rank.

    Collective.

    Args:
        rows: This rank's rows, as a SciPy matrix or a Tensor with all the columns. They follow those of the rank
            before.
        engine: An mpi4py communicator, or the engine that `run` has passed on. None means this process.
        device: `"cpu"`, `"cuda"`, `"hip"`, a numbered GPU such as `"cuda:1"`, or `"auto"` for a GPU if there is one.
        format: The format, as in `partition`.
        reorder: The reordering, as in `partition`. It acts within each rank's rows.
        deterministic: Whether a GPU avoids floating-point atomics, so that every run gives the same bits, as on a CPU.
        duplicates: The rule for an entry that is listed more than once: `"sum"`, `"min"`, `"max"` or `"error"`. With
            None it is summed, and `shortest_paths` refuses the sums.
        own_columns: This rank's share of an operand's rows. With None, a square matrix divides its operands as it does
            its rows, and any other matrix divides them evenly.

    Returns:
        The matrix on the ranks.

    Raises:
        Error: If the ranks' parts do not fit each other, or on a Dask client outside `run`.
    """
    check_rule(duplicates)
    workers = open_engine(engine)
    request = _request(None, None, format, reorder)
    workers.require_local("from_local_rows takes each MPI rank's rows. With remote workers, use distribute.")

    def given_as(own: Any) -> LocalRows:
        return LocalRows(plain_source(own), duplicates)

    settings = WorkerSettings(device, deterministic)
    matrix = loading.load_local_rows(workers.comm, given_as(rows), own_columns, request, settings)
    return DistTensor(TensorView(TensorHandle(workers, matrix, given_as=given_as)))


def local_entries(entries: Any) -> Any:
    """Marks entries as one rank's part of a tensor, which is the sum of all the ranks' parts.

    Not collective, but the call that takes the result is. It sends the entries straight to the ranks that build their
    shards.

    Args:
        entries: A SciPy matrix, a Tensor or another sparse tensor, of the whole shape. The entries may be in any rows.

    Returns:
        A source for `partition`, `distribute` and `DistTensor.update_values` under MPI.

    Raises:
        Error: If `entries` is a dataframe, a DistTensor or an operator.
    """
    return LocalEntries(plain_source(entries))
