"""Dense operands, which are recognised by their content, and results as .npy, .h5 or Matrix Market files."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from ust_dist.errors import Error, InputError
from ust_dist.publish import explain_write_errors, write_atomically
from ust_dist.readers import frostt, hdf5_input, matlab, petsc
from ust_dist.readers.access import change_error
from ust_dist.readers.body import batches
from ust_dist.readers.hints import NO_HINTS
from ust_dist.readers.matrix_market import MatrixMarket
from ust_dist.readers.matrix_market.header import has_banner
from ust_dist.readers.matrix_market.writer import SUFFIXES, write_array
from ust_dist.readers.source import Source
from ust_dist.readers.tables.choice import ColumnChoice, are_plain, without_numbering
from ust_dist.readers.tables.dialects import TableDialect, find_dialect, hypre_parts
from ust_dist.readers.tables.grammar import DelimitedGrammar
from ust_dist.readers.tables.layout import TableLayout, find_layout
from ust_dist.readers.text import SHAPE_MARK, TextFile
from ust_dist.tensor.memory import require_memory
from ust_dist.tensor.types import Array, DType, carrier, value_type, wide

_DATASET = "values"
_SPARSE_NAME = re.compile(r"\.(mtx|mm|edges|edgelist|el|m?graph|metis|chaco)(\.(gz|bz2|xz|zst))?$")


def check_dense_name(path: Path, ndim: int = 0) -> None:
    if not path.name.lower().endswith((".npy", ".h5", *SUFFIXES)):
        raise InputError(f"{path}: the suffix names no dense format. Use one of .npy, .h5, {', '.join(SUFFIXES)}.")
    if ndim > 2 and path.name.lower().endswith(SUFFIXES):
        raise InputError(f"{path}: Matrix Market cannot hold an array of {ndim} dimensions. Use .npy or .h5.")


class DenseFile:
    """A file's array, of which only the header has been read. `dtype` is in this machine's byte order."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._absolute = path.absolute()
        with _open_array(self.path) as array:
            self.shape = tuple(array.shape)
            self.dtype = array.dtype.newbyteorder("=")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"path": self._absolute}

    def read(self, rows: range | None = None) -> Array:
        shape = self.shape if rows is None else (len(rows), *self.shape[1:])
        size = math.prod(max(n, 1) for n in shape) * self.dtype.itemsize
        require_memory(size, f"{self.path}, of shape {self.shape},")
        with _open_array(self.path) as array:
            if (tuple(array.shape), array.dtype.newbyteorder("=")) != (self.shape, self.dtype):
                raise change_error(self.path)
            if isinstance(array, Source):
                return _assemble_rows(array, range(shape[0]) if rows is None else rows)
            part = array[... if rows is None else slice(rows.start, rows.stop)]
            return np.array(part, self.dtype, order="C", copy=True if isinstance(part, np.memmap) else None)


def saved_type(dtype: DType) -> DType:
    """The type in which values are saved. No file knows bfloat16 or float8, so these become float32, exactly."""
    value_type(dtype)
    return dtype if carrier(dtype) == dtype else wide(dtype)


def write_dense(path: Path, array: Array) -> None:
    """Writes an array in the format that the suffix names.

    In Matrix Market a vector or scalar becomes a matrix of one column, and values are read back in 64 bits.
    """
    check_dense_name(path)
    if not takes_slices(path):
        write_array(path, array.astype(saved_type(array.dtype), copy=False))
        return
    with write_atomically(path) as draft:
        write_bytes(draft, reserve(draft, array.shape, array.dtype), [as_saved_bytes(array)])


def takes_slices(path: Path) -> bool:
    return path.name.lower().endswith((".npy", ".h5"))


def reserve(path: Path, shape: tuple[int, ...], dtype: DType) -> int:
    """Write all of a file but its values. Returns where those go, in row-major order."""
    dtype = saved_type(dtype)
    with explain_write_errors(path), path.open("w+b") as file:
        if path.name.lower().endswith(".npy"):
            description = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, description)
            return file.tell()
        import h5py

        # Through a Python file, a full disk is an ordinary OSError, and HDF5 takes no lock.
        with h5py.File(file, "w") as hdf5:
            creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            creation.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
            space = h5py.h5s.create_simple(shape)
            made = h5py.h5d.create(hdf5.id, _DATASET.encode(), h5py.h5t.py_create(dtype, logical=True), space, creation)
            return int(made.get_offset() or 0)


def as_saved_bytes(rows: Array) -> Array:
    return np.asarray(rows, saved_type(rows.dtype), order="C").reshape(-1).view(np.uint8)


def write_bytes(path: Path, start: int, pieces: list[Array]) -> None:
    """Writes the pieces one after another, from the byte `start` of a file that `reserve` has made."""
    if not path.exists():
        raise Error(f"A worker does not see {path.parent} as the others do. Write to a file system that all share.")
    with explain_write_errors(path), path.open("r+b") as file:
        file.seek(start)
        for piece in pieces:
            file.write(piece.data)
        file.flush()
        os.fsync(file.fileno())


def _check_contents(path: Path, shape: tuple[int, ...] | None, dtype: DType) -> None:
    if dtype.kind == "V" and not dtype.names and dtype.itemsize <= 2:
        raise InputError(
            f"{path} holds untyped bytes, which is what becomes of bfloat16 and float8. Save the array as float32."
        )
    if dtype.kind not in "biufc":
        raise InputError(f"{path} holds values of type {dtype}, which are not numbers. Save a numeric array.")
    if shape is None:
        raise InputError(f"{path} holds a dataset without a shape or values. Save an array.")


@contextmanager
def _open_array(path: Path) -> Iterator[Any]:
    """Yields an array that can be sliced, or a source of entries."""
    try:
        file = TextFile(path)
        name = path.name.lower()
        if file.head.startswith(hdf5_input.SIGNATURE) or name.endswith(".h5"):
            with hdf5_input.open_hdf5(path) as hdf5:
                yield _only_dataset(path, hdf5)
        elif file.head.startswith(np.lib.format.MAGIC_PREFIX):
            yield _npy(path)
        elif file.is_plain and petsc.recognises(file.head):
            yield petsc.read_operand(path)
        elif file.is_plain and matlab.recognises(file.head):
            source = matlab.read(path, NO_HINTS)
            if source.remark:
                raise InputError(f"{path} holds several matrices. Save the operand alone.")
            yield source
        elif has_banner(file, even_damaged=not name.endswith(frostt.SUFFIXES)):
            yield MatrixMarket(path)
        elif name.endswith(frostt.SUFFIXES) or SHAPE_MARK in file.tail or frostt.declares_itself(file):
            yield frostt.Frostt(path)
        else:
            yield _text_columns(file)
    except InputError as error:
        # The options that a reader recommends describe the sparse matrix, and do not reach an operand.
        cause, advice = re.subn(r"\. (?:(?!\. )[^`])*(`|from_dataframe).*", ".", str(error))
        raise InputError(f"{cause} Correct the file, or save the array as .npy.") if advice else error from None


def _npy(path: Path) -> Array:
    try:
        array: Array = np.load(path, mmap_mode="r")
    except (ValueError, TypeError, SyntaxError, OverflowError, EOFError, TokenError) as error:
        cause = f"{path} is truncated or damaged, or holds objects that are not numbers ({error})."
        raise InputError(f"{cause} Save it again with numpy.save; float8 as float32.") from error
    _check_contents(path, array.shape, array.dtype)
    return array


def _text_columns(file: TextFile) -> Array:
    """Returns a table of real numbers, without an index that pandas, R or hypre saved. One column is a vector."""
    if b"\0" in file.head:
        cure = "Give .npy, HDF5, Matrix Market, MATLAB, PETSc binary, or columns of numbers as UTF-8 text."
        raise InputError(f"{file.name} is in no dense format that is known. {cure}")
    dialect = find_dialect(file)
    parts = [TextFile(path) for path in hypre_parts(file, 1)] if re.search(r"\.\d{5}", file.path.name) else []
    layout = TableLayout(" ", 2, ("#", "value"), 1, ()) if parts else find_layout(file, least=1)
    if dialect != TableDialect() or are_plain(layout.names or ()) or _SPARSE_NAME.search(file.path.name.lower()):
        raise InputError(f"{file.name} lists a sparse matrix, by its header or name. Export it to .mtx, or give .npy.")
    places = tuple(without_numbering(layout.names, layout.usable)) or (0,)
    grammar = DelimitedGrammar(layout, ColumnChoice((), places), "real")
    found = (batch for part in parts or [file] for batch in batches(part, grammar, layout.skipped, 0, 1))
    array = np.concatenate([np.empty((0, len(places))), *(np.stack(batch.numbers, axis=1) for batch in found)])
    if not len(array):
        raise InputError(f"{file.name} is empty or holds no numbers. Copy or write it again.")
    bounds = [int(cell) for cell in layout.rows[0] if cell.isdecimal()] if layout.rows and len(array) > 2 else []
    if len(places) == 2 and bounds and bounds == [array[1, 0], array[-1, 0]] and (np.diff(array[1:, 0]) == 1).all():
        raise InputError(f"{file.name} may be a hypre vector. If so, name it like b.00000; if not, save it as .npy.")
    return array[:, 0] if len(places) == 1 else array


def _only_dataset(path: Path, file: Any) -> Any:
    import h5py

    if _DATASET in file and not isinstance(file.get(_DATASET), h5py.Group):
        names = [_DATASET]
    else:
        names = [name for name, item in hdf5_input.walk(file) if isinstance(item, h5py.Dataset)]
    if len(names) != 1:
        cause = f"{path} holds {len(names)} datasets" + (f", among them {names[:5]}" if names else "")
        raise InputError(f'{cause}. Save only one, or name the right one "{_DATASET}".')
    dataset = file[names[0]]
    hdf5_input.refuse_elsewhere(path, dataset, names[0])
    _check_contents(path, dataset.shape, dataset.dtype)
    return dataset


def _assemble_rows(source: Source, rows: range) -> Array:
    array = np.zeros((len(rows), *source.shape[1:]), source.dtype)
    for chunk in source.chunks(rows):
        places = (chunk.coords[0] - rows.start, *chunk.coords[1:])
        if isinstance(source, frostt.Frostt) or (isinstance(source, MatrixMarket) and source.header.coordinate):
            with np.errstate(all="ignore"):
                np.add.at(array, places, chunk.values)
        else:
            array[places] = chunk.values
    return array
