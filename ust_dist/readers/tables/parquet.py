"""Edge lists and exported tensors as a Parquet file, or a folder of them."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ust_dist import progress
from ust_dist.errors import InputError
from ust_dist.readers.access import change_error, open_input
from ust_dist.readers.body import EntryBatch
from ust_dist.readers.columns import FIELDS, values_of
from ust_dist.readers.hints import Hints
from ust_dist.readers.listing import EntryListSource, ScanResult, ShapeNote
from ust_dist.readers.source import RankRunner
from ust_dist.readers.symmetry import ErrorFactory
from ust_dist.readers.tables.choice import HINTS, ColumnChoice, are_plain, choose, describe_choice
from ust_dist.readers.tables.implied import column_order, folder_keys, implied_columns
from ust_dist.readers.tables.layout import LABELS_CURE, NULL_CURE
from ust_dist.readers.tables.parquet_writer import METADATA_KEY, column_names
from ust_dist.tensor.entries import SIZE_LIMIT
from ust_dist.tensor.format import MAX_DIMENSIONS
from ust_dist.tensor.types import VALUE_TYPES, Array, DType, promote, value_type

MAGIC = b"PAR1"
BATCH_ROWS = 2**16


@dataclass(frozen=True)
class _ParquetPart:
    """One file of a Parquet table, as its footer describes it."""

    path: Path
    schema: Any
    groups: tuple[int, ...]
    """The rows of each row group."""


def parts_of(folder: Path) -> list[Path]:
    """Returns a folder's files in the order of their numbers.

    Spark's and Dask's own files, which start with an underscore or a dot, are left out.
    """

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.")

    found = list[Path]()
    seen = set[str]()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            raise InputError(f"{parent} leads to a folder that is already part of {folder}. Remove the link.")
        seen.add(real)
        if "_delta_log" in folders:
            cure = "Load it with deltalake.DeltaTable(path).to_pandas(), and save that as Parquet."
            raise InputError(f"{parent} is a Delta table, whose files include rows that were deleted. {cure}")
        folders[:] = (name for name in folders if name[0] not in "._")
        found += (Path(parent, name) for name in names if name[0] not in "._")
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def holds_parquet(folder: Path) -> bool:
    """Whether a folder holds Parquet files. Only the first are tried, so a wrong one is not searched to its depths."""
    for _, path in zip(range(100), folder.rglob("[!._]*"), strict=False):
        if path.is_file():
            with open_input(path) as file:
                if file.read(len(MAGIC)) == MAGIC:
                    return True
    return False


class Parquet(EntryListSource):
    """A tensor in a Parquet file, or in a folder of them.

    Ranks split it by row groups. Opening reads the ids once, unless the metadata gives the shape.
    """

    def __init__(self, path: Path, hints: Hints, run_on_ranks: RankRunner) -> None:
        hints.allow(path, "a Parquet table", *HINTS)
        paths = parts_of(path) if path.is_dir() else [path]
        footers = run_on_ranks(lambda rank, ranks: list(map(_read_footer, paths[_cut(len(paths), rank, ranks)])))
        parts = [part for share in footers for part in share]
        if not parts:
            raise InputError(f"{path} is a folder without Parquet files. Give the name of a file.")
        self.path = path
        self._parts = [part for part in parts if sum(part.groups)] or parts[:1]
        first = self._parts[0]
        names = column_order(first.schema, first.path.relative_to(path))
        for part in self._parts if hints.columns is None else ():
            if sorted(column_order(part.schema, part.path.relative_to(path))) != sorted(names):
                raise InputError(f"{part.path} and {first.path} have different columns. Name the `columns=` to read.")
        shape, dtype = (None, None) if hints.columns else _read_metadata(first)
        if shape is None:
            choice = choose(str(path), names, range(len(names)), hints)
        else:
            choice = _exported_choice(len(first.schema.names), len(shape), hints, dtype)
        super().__init__(str(path), len(choice.indices), hints, Hints(shape=shape))
        self._columns = [names[place] for place in choice.places]
        keys = folder_keys(first.path.relative_to(path))
        if hints.columns is None and not are_plain(names) and keys.keys() & self._columns:
            raise InputError(
                f"{path} does not record where among {names} its folders' keys belong. Name the `columns=`."
            )
        self.dtype = self._value_type(choice, dtype)
        if shape is None:
            self._fix_shape(self._scan(run_on_ranks), f"an edge list (columns {describe_choice(choice, names)})")
            return
        if odd := [part.path for part in self._parts if _read_metadata(part) != (shape, dtype)]:
            raise InputError(
                f"{odd[0]} and {first.path} declare different tensors. Remove one, or name the `columns=`."
            )
        mirrored = self._symmetry != "general" and len(shape) == 2
        count = sum(sum(part.groups) for part in parts)
        self._fix_shape(self._scan(run_on_ranks) if mirrored else ScanResult([], count=count), "an exported tensor")

    def _value_type(self, choice: ColumnChoice, declared: DType | None) -> DType:
        def kind(part: _ParquetPart, name: str, is_index: bool) -> DType:
            return np.dtype(np.int64) if name in self._implied_columns(part) else _column_type(part, name, is_index)

        types = {kind(part, name, is_index=False) for part in self._parts for name in self._columns[self._ndim :]}
        for part in self._parts:
            for name in self._columns[: self._ndim]:
                kind(part, name, is_index=True)
        if (field := self._hints.field) or not types:
            if field and len(FIELDS[field][1]) != len(choice.values):
                cause = f'{self.path}: `field="{field}"` does not suit {len(choice.values)} columns of values.'
                raise InputError(f"{cause} Leave it out, or choose other `columns=`.")
            return FIELDS[field or "pattern"][0]
        if len(choice.values) == 2:  # a real and an imaginary part
            return declared or promote(*types, np.dtype(np.complex64))
        return declared or promote(*types)

    def _implied_columns(self, part: _ParquetPart) -> dict[str, tuple[int, int]]:
        return implied_columns(part.schema, part.path.relative_to(self.path), sum(part.groups))

    def _batches(self, rank: int, ranks: int, notes: list[ShapeNote] | None = None) -> Iterator[EntryBatch]:
        names = self._columns if notes is None else self._columns[: self._ndim]
        total = sum(sum(part.groups) for part in self._parts)
        own = _cut(total, rank, ranks)
        done = 0
        before = 0
        for part in self._parts:
            starts = np.cumsum([0, *part.groups])
            groups = [n for n, rows in enumerate(part.groups) if rows and own.start <= before + starts[n] < own.stop]
            before += int(starts[-1])
            row = int(starts[groups[0]]) if groups else 0
            implied = self._implied_columns(part)
            # If all are implied, any one column gives the number of rows.
            stored = [name for name in names if name not in implied] or part.schema.names[:1]
            for record in self._records(part, groups, stored):
                make_error = partial(_row_error, part.path, row)
                rows = np.arange(row, row + len(record))
                numbers = [
                    implied[name][0] + implied[name][1] * rows
                    if name in implied
                    else _numbers(record, name, place < self._ndim, make_error)
                    for place, name in enumerate(names)
                ]
                if len(record):
                    yield EntryBatch(numbers, make_error)
                row += len(record)
                done += len(record)
                progress.report("Reading" if notes is None else "Measuring", done, max(done, own.stop - own.start))

    def _records(self, part: _ParquetPart, groups: list[int], names: list[str]) -> Iterator[Any]:
        if not groups:
            return
        with _open_parquet(part.path) as file:
            if _describe_part(part.path, file) != part:
                raise change_error(self._name)
            for group in groups:  # given several at once, Arrow keeps the buffers of all
                yield from file.iter_batches(BATCH_ROWS, [group], names, use_threads=False)

    def _values(self, batch: EntryBatch) -> Array:
        stored = batch.numbers[self._ndim :]
        if len(stored) != 1:
            field = "complex" if stored else "pattern"
            return values_of(field, [part.astype(np.float64) for part in stored], len(batch)).astype(self.dtype)
        with np.errstate(all="ignore"):
            values = stored[0].astype(self.dtype)
            if self.dtype not in (np.float64, stored[0].dtype):
                inexact = (values.astype(stored[0].dtype) != stored[0]) & ~(np.isnan(values) & np.isnan(stored[0]))
                if inexact.any():
                    cause = f"the value {stored[0][inexact.argmax()]} is not exactly of type {self.dtype}."
                    raise batch.make_error(int(inexact.argmax()), f'{cause} Give `field="real"`.')
        return values


def _cut(count: int, rank: int, ranks: int) -> slice:
    return slice(count * rank // ranks, count * (rank + 1) // ranks)


def _row_error(path: Path, before: int, entry: int, message: str) -> InputError:
    return InputError(f"{path}, row {before + entry + 1:,}: {message}")


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    from pyarrow import parquet

    try:
        with (
            pa.OSFile(bytes(path)) as raw,
            parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True) as file,
        ):
            yield file
    except (pa.ArrowException, OSError, UnicodeError) as error:
        cause = f"{path} is not a Parquet file, or is truncated or damaged ({str(error).strip()[:200]!r})."
        raise InputError(f"{cause} Copy it again, or move it if it is no part of the table.") from error


def _read_footer(path: Path) -> _ParquetPart:
    with _open_parquet(path) as file:
        return _describe_part(path, file)


def _describe_part(path: Path, file: Any) -> _ParquetPart:
    groups = tuple(file.metadata.row_group(number).num_rows for number in range(file.num_row_groups))
    schema = file.schema_arrow
    if min(groups, default=0) < 0 or not sum(groups) == file.metadata.num_rows < SIZE_LIMIT or not schema.names:
        raise pa.ArrowInvalid("its counts of rows disagree, or it has no columns")
    return _ParquetPart(path, schema, groups)


def _exported_choice(columns: int, ndim: int, hints: Hints, dtype: DType | None) -> ColumnChoice:
    """Returns the places of the indices and values that `export` wrote. In a table with ids, the indices are last."""
    after_values = ndim + (2 if dtype is not None and dtype.kind == "c" else 1)
    indices = range(after_values, columns) or range(ndim)
    return ColumnChoice(tuple(indices), () if hints.field == "pattern" else tuple(range(ndim, after_values)))


def _read_metadata(part: _ParquetPart) -> tuple[tuple[int, ...], DType] | tuple[None, None]:
    """Returns the shape and the type that `export` recorded, if it wrote the file.

    Other programs carry metadata over to tables with other columns, where it is void.
    """
    if (recorded := (part.schema.metadata or {}).get(METADATA_KEY)) is None:
        return None, None
    try:
        record = json.loads(recorded)
        shape = tuple(record["shape"])
        dtype = VALUE_TYPES[record["dtype"]]
        if not 1 <= len(shape) <= MAX_DIMENSIONS or not all(type(n) is int and 0 <= n < SIZE_LIMIT for n in shape):
            raise ValueError(shape)
        written = column_names(len(shape), dtype, [str(name) for name in record.get("ids", ())])
    except (ValueError, KeyError, TypeError, RecursionError):
        cause = f"{part.path}: the shape and type in its metadata are damaged, or past the limits."
        raise InputError(f"{cause} Export it again, or name its `columns=`.") from None
    return (shape, dtype) if part.schema.names == written else (None, None)


def _column_type(part: _ParquetPart, name: str, is_index: bool) -> DType:
    if part.schema.names.count(name) != 1:
        cause = f"{part.path} has no single column {name!r}."
        raise InputError(f"{cause} Choose `columns=` that every part holds, or use ust_dist.from_dataframe.")
    kind = part.schema.field(name).type
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if is_index:
        if pa.types.is_integer(kind) or pa.types.is_float64(kind) or not sum(part.groups):
            return np.dtype(np.int64)
        cause = f"{part.path}: the ids in the column {name!r} are of type {kind}, not integers."
        raise InputError(f"{cause} Choose other `columns=`. {LABELS_CURE}")
    if pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return np.dtype(np.float64)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return np.dtype(np.int64) if kind == pa.uint64() else value_type(kind.to_pandas_dtype())
    cause = f"{part.path}: the values in the column {name!r} are of type {kind}, not numbers."
    raise InputError(f'{cause} Choose other `columns=`, or leave the values out with `field="pattern"`.')


def _numbers(record: Any, name: str, is_index: bool, make_error: ErrorFactory) -> Array:
    column = record.column(name)
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    if column.null_count:
        raise make_error(column.is_null().index(True).as_py(), f"the column {name!r} is null. {NULL_CURE}")
    numbers: Array = column.to_numpy(zero_copy_only=False)
    if numbers.dtype == object:  # decimals
        return numbers.astype(np.float64)
    if is_index and numbers.dtype.kind == "f":
        wrong = (numbers != np.rint(numbers)) | (np.abs(numbers) >= 2**53)
    elif numbers.dtype == np.uint64:
        wrong = numbers >= 2**63
    else:
        return numbers.astype(np.int64, copy=False) if is_index else numbers
    if wrong.any():
        cause = f"{numbers[wrong.argmax()]} in the column {name!r} is not an exact 64-bit integer."
        raise make_error(int(wrong.argmax()), f"{cause} {LABELS_CURE if is_index else 'Save the column as float64.'}")
    return numbers.astype(np.int64)
