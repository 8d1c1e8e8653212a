"""Opens what the ranks have given, together. All is collective."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ust_dist.comm.base import Comm
from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.errors import Error, InputError
from ust_dist.readers.hints import NO_HINTS, Hints
from ust_dist.readers.source import MemorySource, Source
from ust_dist.shards.outputs import files_among
from ust_dist.shards.pool import LocalSource
from ust_dist.shards.sources import DIFFERENT_MATRICES, entries_of, open_source
from ust_dist.shards.visibility import wait_for_inputs
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.grouping import offsets
from ust_dist.tensor.types import Array, promote


@dataclass(frozen=True)
class SourceWithHints:
    """A source together with the options that say how to read it."""

    source: object
    hints: Hints


@dataclass(frozen=True)
class LocalEntries:
    """The entries that one rank contributes to a tensor. They may lie in any rows."""

    entries: object


@dataclass(frozen=True)
class LocalRows:
    """One rank's consecutive rows of a matrix, and the rule that combines their duplicate entries."""

    rows: object
    duplicates: str | None


class _OtherRankError(Exception):
    """The signal that another rank has failed to open the source."""


def without_hints(given: object) -> tuple[Any, Hints]:
    """Splits what may be a SourceWithHints into the source and its hints."""
    return (given.source, given.hints) if isinstance(given, SourceWithHints) else (given, NO_HINTS)


def open_on_all_ranks(comm: Comm, given: object) -> Source:
    """Opens the tensor that all ranks have given, or the sum of their LocalEntries."""
    given, hints = without_hints(given)
    if isinstance(given, LocalSource):
        return given
    if isinstance(given, LocalEntries):
        return _open_local_entries(comm, given.entries, hints.duplicates)
    is_generated = isinstance(given, str) and given.startswith("gallery:")
    comm.record_call(f"reading {given if is_generated else 'a source'} with {hints}")
    wait_for_inputs(comm, files_among(given))
    # A rank may fail while others wait in `_run_on_ranks`, so it tells them there. Then all raise its error.
    with raise_on_all_ranks(comm), suppress(_OtherRankError):
        try:
            source = open_source(given, hints, partial(_run_on_ranks, comm))
        except (Error, MemoryError):
            comm.allgather(None)
            raise
        _run_on_ranks(comm, lambda rank, ranks: None)
    may_differ = comm.size > 1 and not isinstance(given, str | os.PathLike)  # files have been compared already
    contents = source.checksum() if may_differ and isinstance(source, MemorySource) else 0
    if not comm.same((source.shape, source.dtype, contents)):
        raise InputError(DIFFERENT_MATRICES)
    return source


def _run_on_ranks(comm: Comm, work: Callable[[int, int], Any]) -> list[Any]:
    found = comm.allgather([work(comm.rank, comm.size)])
    if None in found:
        raise _OtherRankError
    return [result for (result,) in found]


def _open_local_entries(comm: Comm, given: object, duplicates: str | None) -> Source:
    with raise_on_all_ranks(comm):
        own = entries_of(given)
    if not comm.same(own.shape):
        shapes = comm.allgather(own.shape)
        raise InputError(f"Each rank's entries must have the whole tensor's shape, but the ranks gave {shapes}.")
    return LocalSource(replace(own, values=_in_common_type(comm, own.values)), duplicates)


def _in_common_type(comm: Comm, values: Array) -> Array:
    return values.astype(promote(*comm.allreduce({values.dtype}, set.union)), copy=False)


def own_rows(comm: Comm, rows: object, duplicates: str | None) -> tuple[Entries, tuple[int, ...]]:
    """This rank's canonical entries in the whole matrix, and where each rank's rows start."""
    with raise_on_all_ranks(comm):
        own = open_source(rows, Hints(duplicates=duplicates)).read()
        if len(own.shape) != 2:
            raise InputError(f"The rows must be a matrix, but their shape is {own.shape}.")
    height, width = own.shape
    if not comm.same(width):
        widths = comm.allgather(width)
        raise InputError(f"Each rank's rows must have all the matrix's columns, but the ranks gave {widths}.")
    bounds = tuple(offsets(comm.allgather(height)).tolist())
    coords = own.coords[0] + bounds[comm.rank], own.coords[1]
    values = _in_common_type(comm, own.values)
    return replace(own, coords=coords, values=values, shape=(bounds[-1], width)), bounds
