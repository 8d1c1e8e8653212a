"""Matrices and vectors in PETSc's binary files.

All is big-endian. A matrix has a class id, the rows, the columns and the entries; each row's length; the columns; the
values. A dense matrix has -1 for its entries, and then only values, row by row. A vector has a class id and its length.
"""

import io
import math
from collections.abc import Generator, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ust_dist import progress
from ust_dist.errors import InputError
from ust_dist.readers import pointers
from ust_dist.readers.access import damage_error, open_input
from ust_dist.readers.hints import NO_HINTS, Hints
from ust_dist.readers.source import RankRunner, Source, filled_rows, run_serially
from ust_dist.readers.symmetry import SymmetryExpander
from ust_dist.tensor.entries import SIZE_LIMIT, Entries
from ust_dist.tensor.grouping import offsets
from ust_dist.tensor.types import Array, DType
from ust_dist.tensor.wording import dimensions

_MAT = 1211216
_VEC = 1211214
_CLASS_IDS = range(1211213, 1211226)
_DENSE = -1
_SAMPLED_VALUES = 2**14
_SCALARS = {4: {"real": "float32"}, 8: {"real": "float64", "complex": "complex64"}, 16: {"complex": "complex128"}}


def recognises(head: bytes) -> bool:
    return _index_bytes(head) is not None


def read(path: Path, hints: Hints, run_on_ranks: RankRunner = run_serially) -> Source:
    """Returns the matrix at the start of the file."""
    hints.allow(path, "a PETSc binary file", "field", "symmetry")
    if hints.field not in (None, "real", "complex"):
        raise InputError(f'{path}: PETSc\'s values are never {hints.field}. Give `field="real"` or `field="complex"`.')
    stored = Petsc(path, hints)
    if len(stored.shape) == 1:
        raise InputError(f"{path} starts with a PETSc Vec, not a Mat. Write the matrix first, or alone.")
    if hints.symmetry == "general":
        return stored
    block = run_on_ranks(lambda rank, ranks: None if rank else _half_block_size(stored))[0]
    if hints.symmetry:
        return _SymmetricSource(stored, hints.symmetry, block or 1)
    if block:
        raise InputError(
            f"{path} holds only an upper triangle, which is how PETSc writes a symmetric (SBAIJ) matrix. If it was "
            'one, give `symmetry="symmetric"` or `symmetry="hermitian"`; if it is triangular, `symmetry="general"`.'
        )
    return stored


def read_operand(path: Path) -> Source:
    """Returns the vector that follows the first matrix, as a right-hand side does, or else the first object."""
    first = Petsc(path, NO_HINTS)
    if len(first.shape) == 1:
        return first
    return Petsc(path, NO_HINTS, first.end) if first.following == _VEC else read(path, NO_HINTS)


def _half_block_size(stored: Source) -> int | None:
    """Returns the block size if the matrix is upper triangular but for whole diagonal blocks, and otherwise None."""
    size = 1
    balance = 0
    beyond = False
    for chunk in stored.chunks(range(stored.shape[0] if stored.shape[0] == stored.shape[1] else 0)):
        row, column = chunk.coords
        size = max(size, int((row - column).max()) + 1)
        inside = row // size == column // size
        if stored.shape[0] % size or (row > column)[~inside].any():
            return None
        balance += int(np.sign(row - column)[inside].sum())
        beyond |= not inside.all()
    return size if beyond and not balance else None


def _index_bytes(head: bytes) -> int | None:
    return next((size for size in (4, 8) if len(head) >= size and int.from_bytes(head[:size]) in (_MAT, _VEC)), None)


def _seem_complex64(values: Array) -> bool:
    """Whether these float64 are more plausible as pairs of float32. A double's low bits are either zero or noise."""
    high, low = (half.astype(np.uint32) for half in np.divmod(np.unique(values[values != 0]).view(np.uint64), 2**32))
    with np.errstate(all="ignore"):
        if low.any():  # the imaginary parts must be of a size with the real ones
            telling = np.unique(low[low % 2**29 != 0])
            ratio = abs(telling.view(np.float32)) / abs(high.view(np.float32)).max()
            plausible = (ratio > 1e-8) & (ratio < 1e4)
        else:  # the real parts must use all the bits of a float32, as doubles that are counts do too
            telling = high
            plausible = (high % 8 != 0) & (values != np.rint(values.clip(-1e9, 1e9))).any()
        short = all(np.float32(f"{part:.3g}") == part for part in np.append(high[:4], low[:4]).view(np.float32))
    # Values that differ only by rounding are one piece of evidence.
    return len(telling) > 0 and bool(plausible.mean() > 0.7) and (short or len(np.unique(telling >> 24)) > 4)


def _seem_float128(values: Array) -> bool:
    """Whether these complex128 are more plausible as quadruples, whose first half looks like a double from 1 to 8."""
    real = abs(values.real[values != 0])
    imaginary = abs(np.unique(values.imag[values.imag != 0]))
    if len(imaginary):
        return bool(((imaginary > 1e-100) & (imaginary < 1e100)).mean() < 0.6)
    return bool(((real >= 1) & (real < 8)).all() and not (real % 2**-30).any() and (real % 0.25).any())


class Petsc(Source):
    """The Mat or Vec at the byte `start` of a PETSc binary file.

    It holds the pointers, and reads the rest as it is needed.
    """

    seeks_rows = True

    def __init__(self, path: Path, hints: Hints, start: int = 0) -> None:
        self.path = path
        self._start = start
        self.duplicates = hints.duplicates
        with open_input(path) as file:
            self._index = np.dtype(f">i{_index_bytes(file.read(8)) or 4}")
            self._bytes = file.seek(0, io.SEEK_END)
            self._read_header(file)
            self._choose_type(file, hints.field)
            self._starts = self._pointers(file)
            self.end = self._values_at + self._count * self.dtype.itemsize
            self.following = self._class_at(file, self.end)

    def chunks(self, rows: range) -> Iterator[Entries]:
        row = max(rows.start, 0)
        stop = min(rows.stop, self.shape[0])
        with open_input(self.path) as file:
            while row < stop:
                following = int(np.searchsorted(self._starts, self._starts[row] + pointers.STEP, side="right")) - 1
                following = min(max(following, row + 1), stop)
                entries = self._whole_rows(file, range(row, following))
                yield from (entries.take(slice(span.start, span.stop)) for span in pointers.pieces(range(len(entries))))
                row = following

    def share(self, rank: int, ranks: int) -> Generator[Entries, None, None]:
        """Yields one rank's whole rows, with about as many entries for every rank."""
        start, stop = np.searchsorted(self._starts, [self._count * part // ranks for part in (rank, rank + 1)]).tolist()
        for chunk in self.chunks(range(start, stop)):
            yield chunk
            progress.report("Reading", int(chunk.coords[0][-1]) + 1 - start, stop - start, self.path.name)

    def row_counts(self, rows: range) -> tuple[Array, Array]:
        return filled_rows(self._starts, rows)

    def _array(self, file: BinaryIO, offset: int, dtype: DType, span: range) -> Array:
        file.seek(offset + span.start * dtype.itemsize)
        data = file.read(len(span) * dtype.itemsize)
        if len(data) < len(span) * dtype.itemsize:
            raise damage_error(self.path, "the file is truncated")
        return np.frombuffer(data, dtype)

    def _integers(self, file: BinaryIO, span: range) -> Array:
        return self._array(file, self._start, self._index, span).astype(np.int64)

    def _values(self, file: BinaryIO, span: range) -> Array:
        return self._array(file, self._values_at, self.dtype.newbyteorder(">"), span).astype(self.dtype)

    def _class_at(self, file: BinaryIO, byte: int) -> int:
        file.seek(byte)
        return int.from_bytes(file.read(self._index.itemsize))

    def _read_header(self, file: BinaryIO) -> None:
        length = 2 if self._class_at(file, self._start) == _VEC else 4
        _, *numbers = self._integers(file, range(length)).tolist()
        self.shape = tuple(numbers[:2])
        self._dense = numbers[2:] in ([], [_DENSE])
        self._count: int = math.prod(self.shape) if self._dense else numbers[2]
        declared = f"{dimensions(self.shape)} with {self._count:,} entries"
        if not all(0 <= number < SIZE_LIMIT for number in (*self.shape, self._count)):
            raise damage_error(self.path, f"the header declares {declared}")
        length += 0 if self._dense else self.shape[0] + self._count
        self._values_at: int = self._start + self._index.itemsize * length
        if max(self._values_at + min(_SCALARS) * self._count, self.shape[0]) > self._bytes:
            raise damage_error(self.path, f"the file is truncated: {self._bytes:,} bytes cannot hold {declared}")

    def _choose_type(self, file: BinaryIO, field: str | None) -> None:
        """Finds the size of the values from where they end, and their type from how they look.

        The narrowest size that fits is right: a wider one fits only by taking in the objects that follow.
        """
        self.dtype = np.dtype(complex if field == "complex" else float)
        ends = {size: self._values_at + size * self._count for size in _SCALARS}
        sizes = [size for size, end in ends.items() if end == self._bytes or self._class_at(file, end) in _CLASS_IDS]
        if not self._count or (field and not sizes and ends[self.dtype.itemsize] <= self._bytes):
            return
        either = '`field="real"` or `field="complex"`'
        if not sizes:
            cause = f"{self._count:,} values of 4, 8 or 16 bytes end neither with the file nor at another PETSc object"
            cure = "" if field or ends[8] > self._bytes else f" If data of your own follows doubles, give {either}."
            raise InputError(f"{self.path}: {cause}, so it may be truncated. Copy or write the file again.{cure}")
        names = _SCALARS[sizes[0]]
        if field and field not in names:
            cause = f"its values take {sizes[0]} bytes each, and no supported {field} type has that size"
            raise InputError(f"{self.path}: {cause}. Leave out `field=` to read them as {next(iter(names.values()))}.")
        self.dtype = np.dtype(names[field or next(iter(names))])
        if field:
            return
        self.remark = f"PETSc records no scalar type, so its {sizes[0]}-byte values are taken as {self.dtype}."
        sample = self._values(file, range(min(self._count, _SAMPLED_VALUES)))
        if self.dtype == np.float64 and _seem_complex64(sample):
            raise InputError(f"{self.path}: its values look more like complex64 than float64. Give {either}.")
        if self.dtype == np.complex128 and _seem_float128(sample):
            cure = 'Write it again with -binary_write_double. If they are complex128, give `field="complex"`.'
            raise InputError(f"{self.path}: its values look like __float128, which is not read. {cure}")

    def _pointers(self, file: BinaryIO) -> Array:
        if self._dense:
            return np.arange(self.shape[0] + 1) * math.prod(self.shape[1:])
        lengths = self._integers(file, range(4, 4 + self.shape[0]))
        count = self._count
        if (bad := pointers.first_outside(lengths, count + 1)) is not None:
            raise damage_error(self.path, f"row {bad:,} has the length {lengths[bad]:,}, of {count:,} entries in all")
        if lengths.sum() != count:
            raise damage_error(self.path, f"the rows hold {lengths.sum():,} entries, but the header declares {count:,}")
        return offsets(lengths)

    def _whole_rows(self, file: BinaryIO, rows: range) -> Entries:
        """Returns the canonical entries of some rows.

        Scripts write rows out of order or with repeats, and a source that seeks rows must yield neither.
        """
        starts = self._starts[rows.start : rows.stop + 1]
        skipped = 4 + self.shape[0]
        span = range(starts[0], starts[-1])
        row = np.repeat(np.arange(rows.start, rows.stop), np.diff(starts))
        if self._dense:
            coords = (row, np.arange(span.start, span.stop) - self._starts[row])[: len(self.shape)]
            return Entries(coords, self._values(file, span), self.shape, is_canonical=True)
        column = self._integers(file, range(skipped + span.start, skipped + span.stop))
        if (bad := pointers.first_outside(column, self.shape[1])) is not None:
            whole = f"the {dimensions(self.shape)} matrix, counting from 0"
            raise damage_error(self.path, f"column {column[bad]:,} of row {row[bad]:,} is outside {whole}")
        return Entries((row, column), self._values(file, span), self.shape).canonical(self.duplicates)


class _SymmetricSource(Source):
    """The whole of a matrix of which one triangle is stored, with whole diagonal blocks."""

    def __init__(self, stored: Petsc, symmetry: str, block: int) -> None:
        self.stored = stored
        self.symmetry = symmetry
        self.block = block
        self.shape = stored.shape
        self.dtype = stored.dtype
        self.remark = stored.remark
        if self.shape[0] != self.shape[1]:
            cause = f"a {symmetry} matrix is square, but this one is {dimensions(self.shape)}"
            raise InputError(f"{stored.path}: {cause}. Leave out `symmetry=`.")

    def chunks(self, rows: range) -> Iterator[Entries]:
        expander = SymmetryExpander(self.symmetry, "`symmetry=` says")
        for chunk in self.stored.share(0, 1):
            row, column = chunk.coords
            both_stored = (row != column) & (row // self.block == column // self.block)
            half = chunk.take(~both_stored)
            yield chunk.take(both_stored).in_rows(rows)
            yield expander.expand(half, partial(self._entry_error, half)).in_rows(rows)

    def _entry_error(self, chunk: Entries, place: int, message: str) -> InputError:
        return InputError(f"{self.stored.path}, row {chunk.coords[0][place]:,}: {message}")
