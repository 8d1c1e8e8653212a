"""Recognises what users give: types, paths, and the collections of other libraries, which it does not import."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ust_dist.errors import InputError
from ust_dist.shards.opening import SourceWithHints
from ust_dist.tensor.storage import Storage
from ust_dist.tensor.types import DType, value_type

if TYPE_CHECKING:
    from ust_dist.frames.encoding import Columns


def _is(x: Any, module: str, *names: str) -> bool:
    return isinstance(x, tuple(getattr(sys.modules.get(module), name, ()) for name in names))


def is_dask_array(x: Any) -> bool:
    return _is(x, "dask.array", "Array")


def is_dask_frame(x: Any) -> bool:
    return _is(x, "dask.dataframe", "DataFrame", "Series")


def is_pandas_frame(x: Any) -> bool:
    return _is(x, "pandas", "DataFrame", "Series")


@dataclass(frozen=True)
class FrameSource:
    """A dataframe, and how its rows become entries."""

    frame: Any
    columns: "Columns"


def _already_distributed(source: Any) -> str:
    """Returns the message for a DistTensor or a matrix-free operator that is given where entries are read."""
    if hasattr(source, "assemble"):
        return "The operator holds no entries. Its assemble() gives them, and assemble(store) writes a store."
    if not hasattr(source, "nnz"):
        return "A matrix-free operator holds no entries, and these are needed here. Give a sparse matrix."
    return "The entries of a DistTensor stay on its workers. To read them as a source, give it to save or to_scipy."


def named_type(given: Any) -> DType:
    """The type of values that a user's `dtype` stands for."""
    try:
        return value_type(given)
    except TypeError:
        raise InputError(f"{given!r} is not a type of numbers. Give one such as 'float32'.") from None


def store_path(store: Any) -> Path:
    if not isinstance(store, str | os.PathLike):
        raise InputError(f"A store is named by a path, not by {store!r}.")
    return Path(store)


def plain_source(source: Any, remote: bool = False) -> Any:
    """A source that the layers below know, and that workers with another working folder find."""
    if isinstance(source, SourceWithHints):
        return SourceWithHints(plain_source(source.source, remote), source.hints)
    if is_dask_frame(source) or is_pandas_frame(source):
        raise InputError("A dataframe becomes a tensor through from_dataframe, which is told its columns.")
    if hasattr(source, "_view"):
        raise InputError(_already_distributed(source))
    if remote and isinstance(source, str | os.PathLike) and not os.fspath(source).startswith("gallery:"):
        return os.path.abspath(source)
    storage = getattr(source, "_storage", None)
    return storage if isinstance(storage, Storage) else source
