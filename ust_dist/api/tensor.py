"""Tensor: one UST in this process."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ust_dist.api.dist_tensor import DistTensor
from ust_dist.api.format import Format, structure_of
from ust_dist.api.handle import TensorHandle, TensorView
from ust_dist.api.kinds import plain_source
from ust_dist.devices.dlpack import on_host
from ust_dist.emit.ir import INDEX
from ust_dist.engines.selection import LOCAL
from ust_dist.errors import InputError
from ust_dist.linalg.loading import load_whole
from ust_dist.linalg.rewriting import rewritten, trace_rewrite
from ust_dist.linalg.worker import Worker, WorkerSettings
from ust_dist.progress_display import shows_progress
from ust_dist.readers.hints import Hints
from ust_dist.shards.choice import pack_whole, plain_format
from ust_dist.shards.sources import open_source
from ust_dist.tensor import interop
from ust_dist.tensor.duplicates import check_rule
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.interop import cupy_sparse, pydata_sparse, scipy_sparse, torch_sparse
from ust_dist.tensor.interop.layouts import ExternalArrays
from ust_dist.tensor.interop.sharing import SharingMonitor
from ust_dist.tensor.listing import listing
from ust_dist.tensor.memory import aligned_empty
from ust_dist.tensor.packing import pack, with_values
from ust_dist.tensor.parser import parse
from ust_dist.tensor.storage import Storage
from ust_dist.tensor.types import Array, DType, value_type
from ust_dist.tensor.wording import dimensions

__all__ = ["Format", "Tensor", "read"]


def _packed(entries: Entries, format: str | Format | None, duplicates: str | None = None) -> Storage:
    check_rule(duplicates)
    entries, ndim = entries.canonical(duplicates), len(entries.shape)
    structure = None if format is None else structure_of(format, ndim)
    if structure is None and ndim != 2:
        structure = parse("csf", ndim)
    if structure is None and format is None:  # CSR, unless its row pointers would dwarf the entries
        structure = plain_format(entries) if entries.shape[0] > max(1 << 20, 16 * len(entries)) else parse("csr")
    storage = pack(entries, structure) if structure else pack_whole(entries, "cpu")[0]
    return replace(storage, summed_by_default=entries.summed_by_default)


def _copied(given: ExternalArrays, format: str | Format | None) -> Storage:
    entries = given.entries()
    native = given.structure()
    return _packed(entries, str(native) if format is None and native else format)


def _duplicate(storage: Storage) -> Storage:
    return replace(storage, arrays={name: array.copy() for name, array in storage.arrays.items()})


def _this_process() -> Worker:
    return Worker.open(LOCAL.comm, WorkerSettings("cpu", borrowed=True))


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


@dataclass
class _SharedState:
    """What a Tensor and its transposes have in common. `watch` is set while SciPy has the same arrays."""

    storage: Storage
    watch: SharingMonitor | None = None
    loaded: dict[bool, DistTensor] = field(default_factory=dict)
    """The storage ready for products, plain and transposed."""

    def follow_scipy(self) -> None:
        """Takes the present arrays of the SciPy matrix that it shares them with, if those have been replaced."""
        if self.watch and (followed := self.watch.borrow_if_replaced()):
            self.storage, self.watch = followed
            self.loaded.clear()


class Tensor:
    """A sparse tensor in this process. Make one with `read` or a `from_` method. No method is collective."""

    __array_ufunc__ = None

    def __init__(self, storage: Storage) -> None:
        if not isinstance(storage, Storage):
            raise InputError("Make a Tensor with Tensor.from_scipy, Tensor.from_dense, Tensor.from_coo or read.")
        self._shared = _SharedState(storage)
        self._transposed = False

    @property
    def _storage(self) -> Storage:
        self._shared.follow_scipy()
        return self._shared.storage.transposed() if self._transposed else self._shared.storage

    @classmethod
    def from_coo(
        cls,
        coords: ArrayLike,
        values: ArrayLike,
        shape: Any,
        format: str | Format | None = None,
        *,
        duplicates: str | None = None,
    ) -> Self:
        """From coords[ndim, n], counted from 0. Explicit zeros are kept, and `duplicates` is as in `read`."""
        axes = [on_host(axis) for axis in coords] if isinstance(coords, list | tuple) else on_host(coords)
        return cls(_packed(Entries.from_arrays(axes, on_host(values), shape), format, duplicates))

    @classmethod
    def from_scipy(cls, matrix: Any, format: str | Format | None = None) -> Self:
        """From any SciPy sparse array or matrix, by default in the same format; LIL and DOK become CSR.

        Duplicates are summed. Explicit zeros are entries, except in DIA, where they are padding. A sorted matrix
        without duplicates is not copied, so the Tensor sees later changes to its values. The matrix is never changed.
        """
        given = interop.unwrap_arrays(matrix, "scipy")
        native = given.structure()
        same = native and (format is None or structure_of(format, native.ndim) == native)
        if not (storage := given.borrow() if same else None):
            return cls(_copied(given, format))
        tensor = cls(storage)
        tensor._shared.watch = SharingMonitor(storage, matrix)
        return tensor

    @classmethod
    def from_pydata(cls, array: Any, format: str | Format | None = None) -> Self:
        """A copy of a pydata/sparse COO, GCXS or DOK array whose fill value is 0."""
        return cls(_copied(interop.unwrap_arrays(array, "pydata"), format))

    @classmethod
    def from_torch(cls, tensor: Any, format: str | Format | None = None) -> Self:
        """A copy of a sparse PyTorch tensor, by default in the same layout. Every stored value is an entry."""
        return cls(_copied(interop.unwrap_arrays(tensor, "torch"), format))

    @classmethod
    def from_cupy(cls, matrix: Any, format: str | Format | None = None) -> Self:
        """A copy, on the host, of a cupyx.scipy.sparse matrix. Entries and the format are as in `from_scipy`."""
        return cls(_copied(interop.unwrap_arrays(matrix, "cupy"), format))

    @classmethod
    def from_dense(cls, array: ArrayLike, format: str | Format | None = None) -> Self:
        """The elements that are not zero become the entries."""
        dense = np.asarray(on_host(array))
        value_type(dense.dtype)
        if not dense.ndim:
            return cls.from_coo([], dense.reshape(1), (), format)
        coords = np.nonzero(dense)
        return cls.from_coo(coords, dense[coords], dense.shape, format)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._storage.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return self._storage.dtype

    @property
    def nnz(self) -> int:
        """The entries, with explicit zeros and without padding."""
        return self._storage.nnz

    @property
    def format(self) -> Format:
        return Format(str(self._storage.structure))

    @property
    def values(self) -> Array:
        """One value per slot, padding included. Read-only."""
        return _read_only(self._storage.slot_values())

    def pos(self, level: int) -> Array | None:
        """A level's positions, or None if its kind has none. Read-only."""
        return self._level_array("pos", level)

    def crd(self, level: int) -> Array | None:
        """A level's coordinates, or None if its kind has none. Read-only."""
        return self._level_array("crd", level)

    def _level_array(self, name: str, level: int) -> Array | None:
        levels = len(self._storage.structure.levels)
        if not -levels <= level < levels:
            raise InputError(f"The format {self.format.name} has levels 0 to {levels - 1}, not {level}.")
        array = getattr(self._storage.user_arrays(level % levels), name)
        return None if array is None else _read_only(array)

    def convert(self, format: str | Format) -> Self:
        """The same entries in another format."""
        return type(self)(_packed(self._storage.entries(), format))

    def to_scipy(self) -> Any:
        """The SciPy array with the same layout (CSR, CSC, COO, BSR or DIA), on the same memory where types allow.

        Other formats give a csr_array, and so do BSR with padding and DIA with explicit zeros, whose entries would
        change. It is a coo_array instead where the tensor is no matrix, or nearly all of over a million rows are
        empty. Floats narrower than float32 become float32.
        """
        matrix, shared = scipy_sparse.export(self._storage)
        if shared and not self._shared.watch:
            self._shared.watch = SharingMonitor(self._shared.storage)
        return matrix

    def to_pydata(self) -> Any:
        """A copy for pydata/sparse: GCXS for CSR and CSC, else COO. Floats narrower than float32 become float32."""
        return pydata_sparse.export(self._storage)

    def to_torch(self) -> Any:
        """A copy on the CPU, in PyTorch's layout of the same form if there is one and no padding, else in COO."""
        return torch_sparse.export(self._storage)

    def to_cupy(self) -> Any:
        """A copy of a matrix on the current GPU, as `to_scipy` gives it. BSR becomes CSR, and integers float64."""
        return cupy_sparse.export(self._storage)

    def describe(self) -> str:
        """The storage level by level, with long arrays abbreviated. For people; its form may change."""
        return listing(self._storage)

    def to_dense(self) -> Array:
        dense = aligned_empty(self.shape, self.dtype)
        entries = self._storage.entries()
        dense.fill(0)
        dense[entries.coords] = entries.values if self.shape else entries.values.sum()
        return dense

    @property
    def T(self) -> Self:
        """The transpose of the last two dimensions, on the same arrays."""
        view = type(self)(self._storage)
        view._shared = self._shared
        view._transposed = not self._transposed
        return view

    @property
    def H(self) -> Self:
        """The conjugate transpose: `T` for real values, and a copy for complex ones."""
        if self.dtype.kind != "c":
            return self.T
        storage = _duplicate(self._storage).transposed()
        for name in {"values", "images"} & storage.arrays.keys():
            np.conjugate(storage.arrays[name], out=storage.arrays[name])
        return type(self)(storage)

    @property
    def _as_loaded(self) -> DistTensor:
        self._shared.follow_scipy()
        if (loaded := self._shared.loaded.get(self._transposed)) is None:
            loaded = DistTensor(TensorView(TensorHandle(LOCAL, load_whole(_this_process(), self._storage))))
            self._shared.loaded[self._transposed] = loaded
        return loaded

    def matmul(self, x: ArrayLike, **options: Any) -> Any:
        """The product on this process's CPU, with the options of `DistTensor.matmul`."""
        return self._as_loaded.matmul(x, **options)

    def apply(self, function: Callable[..., Any]) -> None:
        """Rewrite each entry in place, as function(value) or function(value, *indices).

        Transposes of this Tensor change with it. A SciPy matrix on the same arrays does not: they are copied first.
        """
        traced = trace_rewrite(function, self.dtype, range(self.ndim), [INDEX] * self.ndim, conjugate=False)
        storage = _duplicate(self._storage) if self._shared.watch else self._storage
        storage = with_values(storage, rewritten(_this_process(), storage.entries(), traced))
        storage = replace(storage, summed_by_default=self._storage.summed_by_default)
        self._shared.storage = storage.transposed() if self._transposed else storage
        self._shared.watch = None
        self._shared.loaded.clear()

    def __matmul__(self, x: ArrayLike) -> Any:
        return self.matmul(x)

    def __reduce__(self) -> tuple[type[Self], tuple[Storage]]:
        return type(self), (self._storage,)

    def __copy__(self) -> Self:
        return type(self)(_duplicate(self._storage))

    def __repr__(self) -> str:
        return f"<Tensor {dimensions(self.shape)}, {self.dtype}, {self.nnz:,} entries, {self.format.name}>"


@shows_progress
def read(path: str | os.PathLike[str], format: str | Format | None = None, **hints: Any) -> Tensor:
    """A matrix file, a store or `gallery:NAME:SIZE`, whole, in this process. Not collective.

    `hints` say what a file does not, or says wrongly: variable, index_base, field, symmetry, shape, entries, columns.
    With duplicates="sum", "min", "max" or "error", entries that are listed more than once are combined or refused. If
    that is left out they are summed, and `shortest_paths` refuses the sums.
    """
    return Tensor(_packed(open_source(plain_source(path), Hints.of(**hints)).read(), format))
