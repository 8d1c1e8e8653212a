"""SciPy's sparse arrays and matrices, on the same memory where the layout is the same."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from ust_dist.errors import InputError
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.format import Structure
from ust_dist.tensor.interop.layouts import CompressedArrays, CooArrays, DiaArrays, ExternalArrays
from ust_dist.tensor.parser import parse
from ust_dist.tensor.storage import Storage
from ust_dist.tensor.types import Array, index_type, wide

WHAT = "a SciPy sparse matrix"


def recognises(given: Any) -> bool:
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(given))


def arrays_of(matrix: Any) -> ExternalArrays:
    """Returns the arrays of a SciPy matrix in any format.

    SciPy's own conversions trust their input, so they are used only where there are no pointers to go wrong.
    """
    shape = tuple(map(int, matrix.shape))
    if matrix.format == "dia":
        return DiaArrays(shape, matrix.offsets, matrix.data)
    if matrix.format not in ("csr", "csc", "bsr"):
        coo = matrix.tocoo(copy=False)
        return CooArrays(shape, tuple(coo.coords), coo.data, native=matrix.format == "coo")
    return wrap_compressed(matrix.format, shape, matrix.indptr, matrix.indices, matrix.data)


def wrap_compressed(name: str, shape: tuple[int, ...], indptr: Array, indices: Array, data: Array) -> ExternalArrays:
    used = slice(int(indptr[-1]) if len(indptr) else 0)  # SciPy allows spare room behind the entries
    if len(shape) == 1:
        return _CsrVector(CompressedArrays((1, *shape), indptr, indices[used], data[used]))
    return CompressedArrays(
        shape, indptr, indices[used], data[used], name == "csc", data.shape[1:3] if name == "bsr" else ()
    )


@dataclass(frozen=True)
class _CsrVector:
    """A CSR vector, which SciPy keeps as a matrix of one row."""

    matrix: CompressedArrays

    def structure(self) -> Structure:
        return parse("sparse_vector")

    def entries(self) -> Entries:
        entries = self.matrix.entries()
        return Entries(entries.coords[1:], entries.values, entries.shape[1:])

    def borrow(self) -> Storage | None:
        if (row := self.matrix.borrow()) is None:
            return None
        arrays = {name.replace("1", "0"): array for name, array in row.arrays.items()}
        return Storage(self.structure(), row.shape[1:], row.nnz, arrays)


def export(storage: Storage) -> tuple[Any, bool]:
    """The SciPy array, and whether it is on the memory of `storage`. Narrow floats become float32, exactly."""
    from scipy import sparse

    shape = storage.shape
    if not shape:
        raise InputError("SciPy has no sparse arrays without dimensions. Use to_dense.")
    if diagonals := DiaArrays.of(storage):
        (data, offsets), shared = _share_or_copy(storage, diagonals.values, diagonals.offsets)
        return sparse.dia_array((data, offsets), shape=shape), shared
    if len(shape) == 2 and (rows := CompressedArrays.of(storage)) and rows.name != "bsc":
        arrays, shared = _share_or_copy(storage, rows.values, rows.crd, rows.pos)
        return getattr(sparse, f"{rows.name}_array")(tuple(arrays), shape=shape), shared
    if (native := CooArrays.of(storage)) and native.values.ndim == 1:
        (data, *coords), shared = _share_or_copy(storage, native.values, *native.coords)
        return sparse.coo_array((data, tuple(coords)), shape=shape), shared
    return from_entries(storage.entries()), False


def from_entries(entries: Entries) -> Any:
    """A sorted copy of distinct entries: CSR for a matrix, unless that is nearly all empty rows, and otherwise COO."""
    from scipy import sparse

    shape = entries.shape
    as_csr = len(shape) == 2 and shape[0] <= max(1 << 20, 16 * len(entries))
    entries = entries if as_csr else entries.canonical()
    coords = tuple(axis.astype(index_type(max(*shape, len(entries)))) for axis in entries.coords)
    coo = sparse.coo_array((entries.values.astype(wide(entries.values.dtype)), coords), shape=shape)
    return coo.tocsr() if as_csr else coo


def _share_or_copy(storage: Storage, values: Array, *indices: Array) -> tuple[list[Array], bool]:
    """All the arrays as they are, or copies of all in types that SciPy takes without converting any."""
    needed = index_type(max(*storage.shape, values.size))
    index = indices[0].dtype
    suits = index in (needed, np.int64) and all(array.dtype == index for array in indices)
    if storage.structure.levels[0].expression.is_diagonal and values.ndim == 2:  # dia_array always narrows offsets
        needed = index_type(max(storage.shape))
        suits = index == needed
    arrays = [values, *indices]
    owned = all(any(np.may_share_memory(array, own) for own in storage.arrays.values()) for array in arrays)
    if suits and owned and wide(values.dtype) == values.dtype and all(array.flags.writeable for array in arrays):
        return [_detach_from_base(array) for array in arrays], True
    return [values.astype(wide(values.dtype)), *(array.astype(needed) for array in indices)], False


def _detach_from_base(array: Array) -> Array:
    """Returns a view of the same memory that SciPy will not copy.

    SciPy copies a view whose base has twice its elements, which an aligned array's base of bytes does.
    """
    return np.frombuffer(array.data, array.dtype).reshape(array.shape)
