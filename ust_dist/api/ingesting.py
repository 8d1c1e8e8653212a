"""Takes dataframes and Dask arrays to an engine's workers, as a new tensor, a store or new values."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from ust_dist.api import labelling
from ust_dist.api.exporting import column_names
from ust_dist.api.handle import TensorHandle, TensorView
from ust_dist.api.kinds import FrameSource, is_dask_frame, is_pandas_frame, named_type
from ust_dist.api.place import LabelSource
from ust_dist.engines.base import Engine
from ust_dist.errors import InputError
from ust_dist.frames import intake
from ust_dist.frames.cluster import Cluster
from ust_dist.frames.collecting import collect
from ust_dist.frames.encoding import Columns, frame_parts
from ust_dist.frames.intake import ArrayIntake, FrameIntake
from ust_dist.frames.operands import number_type
from ust_dist.frames.sparse_chunks import array_parts
from ust_dist.linalg import loading
from ust_dist.linalg.worker import WorkerSettings
from ust_dist.shards.opening import without_hints
from ust_dist.shards.request import CutRequest, Destination
from ust_dist.tensor.duplicates import check_rule
from ust_dist.tensor.types import DType

T = TypeVar("T")

_NEW_TENSOR = "Make a new tensor from the frame."


@dataclass(frozen=True)
class DaskSource:
    """A frame with its columns, or else a Dask array. Each method computes it once, or again if a worker is lost."""

    given: Any
    """An array may be in a SourceWithHints."""
    columns: Columns | None = None
    like: tuple[LabelSource, ...] = ()
    """The labels that the tensor must have. Without them, they are the frame's ids."""

    def check(self, request: CutRequest, target: str) -> None:
        """Refuses options that cannot suit the tensor, before anything is computed."""
        request.recipe(len(self.columns.ids) if self.columns else without_hints(self.given)[0].ndim, target)

    def load(
        self, engine: Engine, request: CutRequest, settings: WorkerSettings, given_as: Callable[[Any], object]
    ) -> TensorHandle:
        matrix, found = self._run(engine, intake.load, request, settings)
        if self.columns is None:
            return TensorHandle(engine.current(), matrix, given_as=given_as)
        labels = self.like or tuple(labelling.new_source(self.columns.name(d), each) for d, each in enumerate(found))
        return TensorHandle(engine.current(), matrix, labels, given_as, self.columns.value_name)

    def write(self, engine: Engine, destination: Destination, request: CutRequest) -> None:
        self._run(engine, intake.write, destination, request)

    def update(self, handle: TensorHandle) -> None:
        self._run(handle.engine, intake.update, handle.matrix)

    def _run(self, engine: Engine, function: Callable[..., T], *arguments: object) -> T:
        def attempt() -> T:
            current = engine.current()
            return current.run(function, current.comm, self._collected(Cluster(current)), *arguments)

        return engine.repeat_after_loss(attempt)

    def _collected(self, cluster: Cluster) -> ArrayIntake | FrameIntake:
        if self.columns is None:
            array, hints = without_hints(self.given)
            parts, shape, dtype = array_parts(array)
            return ArrayIntake(collect(cluster, parts), shape, dtype, hints.duplicates)
        like = [source.on_workers(cluster.engine) for source in self.like]
        return FrameIntake(collect(cluster, frame_parts(self.given, self.columns)), self.columns, like)


def update_from_dask(handle: TensorHandle, given: Any) -> None:
    """`given` is a FrameSource, or a Dask array that may be in a SourceWithHints."""
    if not isinstance(given, FrameSource):
        _, shape, dtype = array_parts(without_hints(given)[0])
        loading.check_update(handle.cut, shape, dtype)
        DaskSource(given).update(handle)
        return
    frame, columns = given.frame, given.columns
    if not (is_dask_frame(frame) or is_pandas_frame(frame)):
        raise InputError(
            "A tensor from a dataframe takes its new values as a frame with the same columns, not as a "
            f"{type(frame).__name__}."
        )
    _check_columns(frame, columns.used)
    if columns.unknown_advice:
        columns = replace(columns, unknown_advice=_NEW_TENSOR)
    DaskSource(frame, columns, handle.labels).update(handle)


def frame_source(
    frame: Any,
    ids: Sequence[Any],
    value: Any,
    like: TensorView | None,
    *,
    shared_ids: bool,
    symmetric: bool,
    nulls: str,
    unknown: str,
    duplicates: str | None,
    dtype: Any,
) -> DaskSource:
    """Checks the arguments of `from_dataframe`. `ids` are its batch, row and col."""
    if not (is_dask_frame(frame) or is_pandas_frame(frame)) or frame.ndim != 2:
        raise InputError(f"from_dataframe takes a Dask or pandas DataFrame, not a {type(frame).__name__}.")
    for name, rule in (("nulls", nulls), ("unknown", unknown)):
        if rule not in ("raise", "drop"):
            raise InputError(f'{name} must be "raise" or "drop", not {rule!r}.')
    check_rule(duplicates)
    if like:
        ids = _ids_like(like, ids, shared=shared_ids or symmetric)
    elif ids[1] is None or ids[2] is None:
        raise InputError("from_dataframe needs row= and col=, which name the columns of ids.")
    names = tuple(_names_in(frame, each) for each in (ids[1:] if ids[0] is None else ids))
    if isinstance(value, list | tuple) and len(value) > 1 and value not in list(frame.columns):
        raise InputError(f"One column of values must be named, not the columns {list(value)}. Make a tensor for each.")
    _check_columns(frame, [*(name for each in names for name in each), *([] if value is None else [value])])
    dtype = None if dtype is None else named_type(dtype)
    *batches, rows, cols = range(len(names))
    last = [(rows, cols)] if shared_ids or symmetric else [(rows,), (cols,)]
    spaces = (*((batch,) for batch in batches), *last)
    advice = "Leave their rows out with unknown='drop', or leave out like=." if unknown == "raise" else None
    columns = Columns(
        names, value, _declared_type(frame, value), spaces, nulls == "drop", duplicates, dtype, bool(symmetric), advice
    )
    labels = like.labels if like else ()
    return DaskSource(frame, columns, tuple(each.named(columns.name(d)) for d, each in enumerate(labels)))


def _declared_type(frame: Any, value: Any) -> DType:
    with suppress(InputError):  # the column's own values decide, or are refused, once they are read
        if value is not None:
            return number_type(getattr(frame, "_meta", frame)[value])
    return np.dtype(np.float64)


def _ids_like(like: TensorView, ids: Sequence[Any], *, shared: bool) -> list[Any]:
    """The columns of ids, of which those that are left out have the names that the other tensor's frame has."""
    if not like.labels:
        raise InputError("like= takes a tensor with labels, such as from_dataframe gives, but this one has none.")
    if ids[0] is not None and len(like.labels) == 2:
        raise InputError("The tensor that is given as like= has no batches. Leave out batch=.")
    if shared and like.labels[-2].record.pieces != like.labels[-1].record.pieces:
        raise InputError(
            "shared_ids and symmetric need one set of labels, but the rows and columns of like= have different ones."
        )
    names = iter(column_names(like))
    own = [None, *([next(names) for _ in each.record.columns] for each in like.labels)][-3:]
    return [default if given is None else given for given, default in zip(ids, own, strict=True)]


def _names_in(frame: Any, given: Any) -> tuple[Any, ...]:
    """A tuple is the name of one column if the frame has that."""
    is_several = isinstance(given, list) or (isinstance(given, tuple) and given not in list(frame.columns))
    if is_several and not given:
        raise InputError("A dimension's ids come from one column or several, but the list of them is empty.")
    return tuple(given) if is_several else (given,)


def _check_columns(frame: Any, wanted: Sequence[Any]) -> None:
    """Refuses a name that is not that of exactly one column."""
    names = list(frame.columns)
    for name in wanted:
        if not isinstance(name, Hashable):
            raise InputError(f"A column is given by its name alone, not by a {type(name).__name__}.")
        if names.count(name) > 1:
            raise InputError(f"The frame has {names.count(name)} columns named {name!r}. Rename all but one.")
        if name not in names:
            in_index = name is not None and name in getattr(frame, "_meta", frame).index.names
            cure = " Make the index a column with reset_index()." if in_index else ""
            raise InputError(f"The frame has 0 columns named {name!r}, among {names[:20]}.{cure}")
