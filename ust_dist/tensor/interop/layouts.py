"""The three layouts that other libraries use, on arrays that have not been checked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Protocol, Self

import numpy as np

from ust_dist.errors import FormatError, InputError
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.format import MAX_CONSTANT, MAX_DIMENSIONS, Structure, dimension_names
from ust_dist.tensor.grouping import sort_runs
from ust_dist.tensor.parser import parse
from ust_dist.tensor.storage import Storage
from ust_dist.tensor.types import COMPUTE_TYPES, Array


class ExternalArrays(Protocol):
    """The arrays of another library's sparse tensor, which have not been checked yet."""

    def structure(self) -> Structure | None:
        """Our format with the same layout, if there is one."""

    def entries(self) -> Entries:
        """Returns the entries, checked but perhaps out of order or repeated."""

    def borrow(self) -> Storage | None:
        """Storage on these very arrays, if kernels can run on all of them as they are."""


def _structure(ndim: int, levels: Sequence[str]) -> Structure:
    if ndim > MAX_DIMENSIONS:
        raise InputError(f"The tensor has {ndim} dimensions, and the limit is {MAX_DIMENSIONS}. Merge some.")
    return parse(f"({', '.join(dimension_names(ndim))}) -> ({', '.join(levels)})")


def _bare(structure: Structure) -> Structure:
    return replace(structure.with_plain_values(), widths=())


def _damage_error(cause: str) -> InputError:
    return InputError(f"The sparse tensor is damaged: {cause}. Build it again from its entries.")


def _borrow_if_valid(structure: Structure | None, shape: tuple[int, ...], nnz: int, **arrays: Array) -> Storage | None:
    """Returns storage on these very arrays, or None unless kernels can run on all of them as they are.

    All arrays are borrowed or none: the owner may rearrange them, and then they must still belong together.
    """
    usable = all(
        array.flags.c_contiguous
        and array.flags.aligned
        and (name == "present" or array.dtype in (COMPUTE_TYPES if name == "values" else (np.int32, np.int64)))
        for name, array in arrays.items()
    )
    if structure is None or not usable:
        return None
    storage = Storage(structure, shape, nnz, {name: np.asarray(array).reshape(-1) for name, array in arrays.items()})
    try:
        storage.validate()
    except FormatError:
        return None
    return storage


def _expand_coords(coords: Sequence[Array], values: Array) -> list[Array]:
    """Coordinates for every element of values[n, ...]: those given, then those within values[k]."""
    if values.ndim == 1:
        return list(coords)
    each = math.prod(values.shape[1:])
    inner = np.indices(values.shape[1:]).reshape(values.ndim - 1, each)
    return [np.repeat(axis, each) for axis in coords] + [np.tile(axis, len(values)) for axis in inner]


@dataclass(frozen=True)
class CooArrays:
    """The arrays of a tensor in COO. `values` is [n, *dense] and covers the dimensions that `coords` leaves out."""

    shape: tuple[int, ...]
    coords: tuple[Array, ...]
    values: Array
    native: bool = True
    """False if the owner keeps another layout, so that this one suggests no format."""

    @classmethod
    def of(cls, storage: Storage) -> Self | None:
        """The arrays of `storage`, if it is in this layout."""
        sparse = sum(not level.full for level in storage.structure.levels)
        if not sparse or "present" in storage.arrays:
            return None
        bare = _bare(storage.structure)
        shape = storage.shape
        if sparse > len(shape) or bare not in (cls._levels(len(shape), sparse), parse("sparse_vector")):
            return None
        coords = tuple(storage.arrays[f"crd{depth}"] for depth in range(sparse))
        return cls(shape, coords, storage.slot_values().reshape(len(coords[0]), *shape[sparse:]))

    @classmethod
    def copy_of(cls, storage: Storage) -> Self:
        """A copy of the entries of any storage, in row-major order."""
        entries = storage.entries().canonical()
        return cls(storage.shape, entries.coords, entries.values.copy())

    @staticmethod
    def _levels(ndim: int, sparse: int) -> Structure:
        first = "compressed" if sparse == 1 < ndim else "compressed(nonunique)"
        kinds = [first, *["singleton"] * ndim][:sparse] + ["dense"] * ndim
        return _structure(ndim, [f"{name}: {kind}" for name, kind in zip(dimension_names(ndim), kinds, strict=False)])

    def structure(self) -> Structure | None:
        return self._levels(len(self.shape), len(self.coords)) if self.native else None

    def entries(self) -> Entries:
        return Entries.from_arrays(_expand_coords(self.coords, self.values), self.values.reshape(-1), self.shape)

    def borrow(self) -> Storage | None:
        count = len(self.values)
        crds = {f"crd{depth}": axis for depth, axis in enumerate(self.coords)}
        pos = np.array([0, count], np.int32 if count < 2**31 else np.int64)
        storage = _borrow_if_valid(self.structure(), self.shape, self.values.size, pos0=pos, values=self.values, **crds)
        if storage is None:
            return None
        order, starts = sort_runs(self.coords)  # validation does not look for order or repeats among singletons
        return storage if order is None and starts.all() else None


@dataclass(frozen=True)
class CompressedArrays:
    """The arrays of a tensor in CSR, CSC, BSR or BSC.

    They are pos[*batch, major + 1], crd[*batch, n] and values[*batch, n, *block, *dense].
    """

    shape: tuple[int, ...]
    pos: Array
    crd: Array
    values: Array
    by_columns: bool = False
    block: tuple[int, ...] = ()

    @classmethod
    def of(cls, storage: Storage) -> Self | None:
        """The arrays of `storage`, if it is in this layout. Padding rules it out, since it would become entries."""
        bare = _bare(storage.structure)
        shape = storage.shape
        if "present" in storage.arrays:
            return None
        for batch, by_columns, blocked in product(range(len(shape) - 1), (False, True), (False, True)):
            block = (bare.block(batch), bare.block(batch + 1)) if blocked else ()
            if bare != cls._levels(len(shape), batch, by_columns, block):
                continue
            if 0 in shape[:batch] or any(extent % size for extent, size in zip(shape[batch:], block, strict=False)):
                return None
            level = storage.user_arrays(batch + 1)
            values = storage.slot_values().reshape(*level.crd.shape, *block, *shape[batch + 2 :])
            return cls(shape, level.pos, level.crd, values, by_columns, block)
        return None

    @staticmethod
    def _levels(ndim: int, batch: int, by_columns: bool, block: tuple[int, ...]) -> Structure | None:
        if math.prod(block) > MAX_CONSTANT or ndim > MAX_DIMENSIONS:
            return None
        names = dimension_names(ndim)
        split = list(zip(names[batch:], block, strict=False))
        outer = [f"{name} // {size}" for name, size in split] or list(names[batch : batch + 2])
        major, minor = outer[::-1] if by_columns else outer
        levels = [*(f"{name}: batch" for name in names[:batch]), f"{major}: dense", f"{minor}: compressed"]
        inner = [*(f"{name} % {size}" for name, size in split), *names[batch + 2 :]]
        return _structure(ndim, levels + [f"{expression}: dense" for expression in inner])

    @property
    def name(self) -> str:
        return ("bs" if self.block else "cs") + ("c" if self.by_columns else "r")

    def structure(self) -> Structure | None:
        return self._levels(len(self.shape), self.pos.ndim - 1, self.by_columns, self.block)

    def entries(self) -> Entries:
        batch = self.pos.ndim - 1
        block = self.block or (1, 1)
        counts = self._counts()
        parent = np.repeat(np.arange(counts.size), counts.reshape(-1))
        *batches, major = np.unravel_index(parent, counts.shape) if batch and counts.size else [parent] * (batch + 1)
        minor = self.crd.reshape(-1).astype(np.int64)
        limit = self.shape[batch + (not self.by_columns)] // block[not self.by_columns]
        if minor.size and (minor.min() < 0 or minor.max() >= limit):
            raise _damage_error(f"the index {minor[(minor < 0) | (minor >= limit)][0]:,} is outside 0 to {limit - 1:,}")
        values = self.values.reshape(len(minor), *self.values.shape[batch + 1 :])
        coords = _expand_coords([*batches, *((minor, major) if self.by_columns else (major, minor))], values)
        for axis, size in enumerate(self.block, batch):
            coords[axis] = coords[axis] * size + coords.pop(batch + 2)
        return Entries.from_arrays(coords, values.reshape(-1), self.shape)

    def _counts(self) -> Array:
        batch = self.pos.ndim - 1
        block = self.block or (1, 1)
        if self.pos.dtype.kind not in "iu" or (self.crd.size and self.crd.dtype.kind not in "iu"):
            raise _damage_error(f"its pointers and indices are {self.pos.dtype} and {self.crd.dtype}, not integers")
        if len(self.shape) < batch + 2 or 0 in block or not self.crd.ndim:
            raise _damage_error(f"the shape {self.shape} does not suit {self.name}")
        count = self.crd.shape[-1]
        major = self.shape[batch + self.by_columns] // block[self.by_columns]
        batches = self.shape[:batch]
        dense = self.shape[batch + 2 :]
        found = (self.pos.shape, self.crd.shape, self.values.shape)
        if found != (wanted := ((*batches, major + 1), (*batches, count), (*batches, count, *self.block, *dense))):
            raise _damage_error(f"its pointers, indices and values have the shapes {found}, not {wanted}")
        counts = np.diff(self.pos.astype(np.int64))
        if self.pos[..., 0].any() or (counts < 0).any() or (self.pos[..., -1] != count).any():
            raise _damage_error(f"its pointers do not rise from 0 to {count:,}")
        return counts

    def borrow(self) -> Storage | None:
        if self.pos.ndim > 1 or any(extent % size for extent, size in zip(self.shape, self.block, strict=False)):
            return None
        return _borrow_if_valid(
            self.structure(), self.shape, self.values.size, pos1=self.pos, crd1=self.crd, values=self.values
        )


@dataclass(frozen=True)
class DiaArrays:
    """The arrays of a matrix in DIA, where values[k, j] lies at (j - offsets[k], j).

    Zeros, and whatever lies outside the matrix, are no entries.
    """

    shape: tuple[int, ...]
    offsets: Array
    values: Array

    @classmethod
    def of(cls, storage: Storage) -> Self | None:
        """The arrays of `storage`, if it is in this layout. An explicit zero rules it out, since it would be lost."""
        if _bare(storage.structure) != parse("dia"):
            return None
        offsets = storage.arrays["crd0"]
        values = storage.slot_values()
        if np.count_nonzero(values != 0) != storage.nnz:
            return None
        return cls(storage.shape, offsets, values.reshape(len(offsets), storage.shape[1]))

    def structure(self) -> Structure | None:
        return parse("dia")

    def _present(self) -> Array:
        if len(self.shape) != 2 or self.values.ndim != 2 or self.offsets.shape != self.values.shape[:1]:
            raise _damage_error(
                f"it has offsets of shape {self.offsets.shape} for diagonals of shape {self.values.shape}"
            )
        if self.offsets.size and self.offsets.dtype.kind not in "iu":
            raise _damage_error(f"its offsets are {self.offsets.dtype}, not integers")
        column = np.arange(self.values.shape[1])
        offset = self.offsets.astype(np.int64)[:, None]
        inside = (column >= offset) & (column < np.minimum(offset + self.shape[0], self.shape[1]))
        present: Array = (self.values != 0) & inside
        return present

    def entries(self) -> Entries:
        present = self._present()
        diagonal, column = np.nonzero(present)
        row = column - self.offsets.astype(np.int64)[diagonal]
        return Entries.from_arrays((row, column), self.values[present], self.shape)

    def borrow(self) -> Storage | None:
        present = self._present()
        nnz = int(np.count_nonzero(present))
        if self.values.shape[1] != self.shape[1] or np.count_nonzero(self.values) != nnz:
            return None
        padding = {"present": np.packbits(present)} if nnz < present.size else {}
        pos = np.array([0, len(self.offsets)], np.int32)
        return _borrow_if_valid(
            self.structure(), self.shape, nnz, pos0=pos, crd0=self.offsets, values=self.values, **padding
        )
