"""Tensor: one UST in this process."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from ust_dist.api.advice import with_advice
from ust_dist.api.dist_tensor import DistTensor
from ust_dist.api.format import Format, structure_of
from ust_dist.api.handle import TensorHandle, TensorView
from ust_dist.api.kinds import plain_source
from ust_dist.api.stored_tensor import StoredTensor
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
from ust_dist.tensor.interop.layouts import ExternalArrays
from ust_dist.tensor.interop.sharing import SharingMonitor
from ust_dist.tensor.packing import pack, with_values
from ust_dist.tensor.parser import parse
from ust_dist.tensor.storage import Storage
from ust_dist.tensor.types import value_type
from ust_dist.tensor.wording import dimensions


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


@with_advice
class Tensor(StoredTensor):
    """A sparse tensor in this process, in any format.

    It is made by `read` or a `from_` method, and not by calling the class. Nothing that it does is collective.

    `t @ x` is `t.matmul(x)`. Other arithmetic and indexing raise `Error`: use `distribute` or `to_scipy` for those.
    """

    __array_ufunc__ = None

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
        """Makes a tensor from the coordinates and values of its entries.

        Args:
            coords: The indices, counted from 0, with a row for each dimension and a column for each entry.
            values: A value for each entry. Explicit zeros are kept.
            shape: The extent of each dimension.
            format: A name, a format string, a `Format` or `"auto"`. None gives CSR for a matrix, unless nearly all of
                over a million rows are empty, and CSF for any other tensor.
            duplicates: The rule for an entry that is listed more than once: `"sum"`, `"min"`, `"max"` or `"error"`.
                With None it is summed, and `shortest_paths` refuses the sums.

        Returns:
            A new tensor.

        Raises:
            Error: If the arrays do not fit each other or the shape, `duplicates` refuses an entry, or the format cannot
                hold the tensor.
        """
        axes = [on_host(axis) for axis in coords] if isinstance(coords, list | tuple) else on_host(coords)
        return cls(_packed(Entries.from_arrays(axes, on_host(values), shape), format, duplicates))

    @classmethod
    def from_scipy(cls, matrix: Any, format: str | Format | None = None) -> Self:
        """Makes a tensor from a SciPy sparse array or matrix, which is never changed.

        Duplicates are summed. Explicit zeros are entries, except in DIA, where they are padding.

        Args:
            matrix: The SciPy array or matrix.
            format: A name, a format string, a `Format` or `"auto"`. None keeps the matrix's own, but LIL and DOK become
                CSR.

        Returns:
            A tensor. It shares the arrays of a sorted matrix without duplicates that keeps its format, and so sees
                later changes to the values.

        Raises:
            Error: If `matrix` is of another kind, or the format cannot hold it.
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
        """Copies a pydata/sparse array.

        Args:
            array: A COO, GCXS or DOK array whose fill value is 0.
            format: A name, a format string, a `Format` or `"auto"`. None keeps the array's layout where it has a
                format.

        Returns:
            A new tensor.

        Raises:
            Error: If `array` is of another kind or has another fill value, or the format cannot hold it.
        """
        return cls(_copied(interop.unwrap_arrays(array, "pydata"), format))

    @classmethod
    def from_torch(cls, tensor: Any, format: str | Format | None = None) -> Self:
        """Copies a sparse PyTorch tensor, of which every stored value becomes an entry.

        Args:
            tensor: The PyTorch tensor.
            format: A name, a format string, a `Format` or `"auto"`. None keeps the tensor's layout.

        Returns:
            A new tensor.

        Raises:
            Error: If `tensor` is of another kind, or the format cannot hold it.
        """
        return cls(_copied(interop.unwrap_arrays(tensor, "torch"), format))

    @classmethod
    def from_cupy(cls, matrix: Any, format: str | Format | None = None) -> Self:
        """Copies a sparse CuPy matrix to the host.

        Args:
            matrix: A `cupyx.scipy.sparse` matrix. Its entries count as in `from_scipy`.
            format: A name, a format string, a `Format` or `"auto"`. None keeps the matrix's own.

        Returns:
            A new tensor.

        Raises:
            Error: If `matrix` is of another kind, or the format cannot hold it.
        """
        return cls(_copied(interop.unwrap_arrays(matrix, "cupy"), format))

    @classmethod
    def from_dense(cls, array: ArrayLike, format: str | Format | None = None) -> Self:
        """Makes a tensor from the elements of a dense array that are not zero.

        Args:
            array: The dense array.
            format: A name, a format string, a `Format` or `"auto"`. None gives CSR for a matrix, unless nearly all of
                over a million rows are empty, and CSF for any other tensor.

        Returns:
            A new tensor.

        Raises:
            Error: If the elements are not numbers, or the format cannot hold them.
        """
        dense = np.asarray(on_host(array))
        value_type(dense.dtype)
        if not dense.ndim:
            return cls.from_coo([], dense.reshape(1), (), format)
        coords = np.nonzero(dense)
        return cls.from_coo(coords, dense[coords], dense.shape, format)

    def convert(self, format: str | Format) -> Self:
        """Stores the same entries in another format.

        Args:
            format: A name, a format string, a `Format` or `"auto"`.

        Returns:
            A new tensor.

        Raises:
            Error: If the format is invalid, or cannot hold the tensor.
        """
        return type(self)(_packed(self._storage.entries(), format))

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
        """Multiplies by a dense array, on this process's CPU.

        Args:
            x: The dense operand.
            **options: The keywords of `DistTensor.matmul`, such as `out`, `alpha`, `beta` and `semiring`.

        Returns:
            The product, of the same kind as `x`, or `out` if that is given.

        Raises:
            Error: As `DistTensor.matmul` does.
        """
        return self._as_loaded.matmul(x, **options)

    def apply(self, function: Callable[..., Any]) -> None:
        """Rewrites the value of each entry in place.

        Its transposes change with it. A SciPy matrix on the same arrays does not, since they are copied first.

        Args:
            function: It is called as `function(value)` or `function(value, *indices)`, and traced into a kernel.

        Raises:
            Error: If the function cannot be traced, or the tensor's type cannot hold its results.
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

    def __rmatmul__(self, other: Any) -> NoReturn:
        raise InputError("A Tensor stands to the left in a product with an array. For x @ A, write A.T @ x.")

    def __add__(self, *other: Any) -> NoReturn:
        raise InputError("A Tensor has no arithmetic but @. Load it with ust_dist.distribute, or use to_scipy().")

    __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = __add__
    __neg__ = __abs__ = __lt__ = __le__ = __gt__ = __ge__ = __add__

    def __getitem__(self, *index_and_values: Any) -> NoReturn:
        raise InputError("A Tensor is not indexed. Use to_scipy(), or load it with ust_dist.distribute and use select.")

    __setitem__ = __getitem__
    __iter__ = None

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError("NumPy and SciPy cannot work on a Tensor. Use to_dense() or to_scipy().")

    def __reduce__(self) -> tuple[type[Self], tuple[Storage]]:
        return type(self), (self._storage,)

    def __copy__(self) -> Self:
        return type(self)(_duplicate(self._storage))

    def __repr__(self) -> str:
        return f"<Tensor {dimensions(self.shape)}, {self.dtype}, {self.nnz:,} entries, {self.format.name}>"


@shows_progress
def read(path: str | os.PathLike[str], format: str | Format | None = None, **hints: Any) -> Tensor:
    """Reads a whole sparse tensor into this process.

    Not collective.

    Args:
        path: A file, a store or `"gallery:NAME:SIZE"`. A file is recognised by its content.
        format: A name, a format string, a `Format` or `"auto"`. None gives CSR for a matrix, unless nearly all of over
            a million rows are empty, and CSF for any other tensor.
        **hints: What a file does not say, or says wrongly: `variable`, `index_base`, `field`, `symmetry`, `shape`,
            `entries` and `columns`. `duplicates` is as in `Tensor.from_coo`, and applies to every source.

    Returns:
        The tensor, without any labels that a store has.

    Raises:
        Error: If the file is missing or damaged, could mean two matrices, or does not take a hint, or if the format
            cannot hold the tensor.
    """
    return Tensor(_packed(open_source(plain_source(path), Hints.of(**hints)).read(), format))
