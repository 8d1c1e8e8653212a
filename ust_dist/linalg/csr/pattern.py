"""One rank's rows of a tensor as sorted CSR: the pattern, which tensors may share, and the values on it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from operator import add
from typing import Protocol, Self

import numpy as np

from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.devices.base import DeviceArray
from ust_dist.emit.csr.common import Csr
from ust_dist.emit.tracing import Function, trace
from ust_dist.errors import InputError
from ust_dist.linalg.csr import arrays
from ust_dist.linalg.layout import Layout
from ust_dist.linalg.local_shards import LocalShards
from ust_dist.linalg.vector import Vector
from ust_dist.linalg.worker import Worker
from ust_dist.shards.shard import Cut
from ust_dist.tensor.entries import SIZE_LIMIT, Entries
from ust_dist.tensor.types import DType, index_type
from ust_dist.tensor.wording import dimensions


@dataclass(frozen=True)
class Distribution:
    """The shape of a tensor, and the layouts of the two axes of its cut.

    As CSR, its rows are its first dimension, and its columns are all the others in row-major order.
    """

    shape: tuple[int, ...]
    layouts: tuple[Layout, Layout]

    @classmethod
    def of(cls, shape: tuple[int, ...], rows: Layout, columns: Layout | None = None) -> Self:
        """The distribution with these rows. A square matrix divides its columns as it does its rows.

        Any other keeps the `columns` that are given, if they have as many shards, and else divides them evenly.
        """
        shards = len(rows.bounds) - 1
        if len(shape) != 2:
            single = replace(rows, bounds=(0, *[1] * shards))
            return cls(shape, (single, rows) if len(shape) == 1 else (rows, single))
        if shape[0] == shape[1]:
            return cls(shape, (rows, rows))
        fits = columns is not None and len(columns.bounds) == len(rows.bounds)
        return cls(shape, (rows, replace(rows, bounds=columns.bounds) if columns and fits else rows.even(shape[1])))

    @property
    def rows(self) -> Layout:
        return self.layouts[len(self.shape) == 1]

    def layout(self, dimension: int) -> Layout:
        """The layout of a dense array along a dimension. The cut of a batch divides only the first."""
        if len(self.shape) == 2:
            return self.layouts[dimension]
        return self.rows.even(self.shape[dimension]) if dimension else self.rows

    @property
    def width(self) -> int:
        width = math.prod(self.shape[1:])
        if width >= SIZE_LIMIT:
            raise InputError(
                f"The {dimensions(self.shape)} tensor is too large for this operation, which numbers the places in all "
                "but the first dimension together. Renumber its coordinates without gaps."
            )
        return width

    @property
    def index(self) -> DType:
        """The type of a column's number."""
        return index_type(self.width)

    def cut(self, dtype: DType) -> Cut:
        by = {1: "columns", 2: "rows"}.get(len(self.shape), "batches")
        return Cut(by, self.shape, dtype, (self.layouts[0].bounds, self.layouts[1].bounds))


class KnownPacking(Protocol):
    """Packed shards without values, which can take those of any matrix with their pattern."""

    @property
    def nbytes(self) -> int: ...

    def filled_with(self, a: "CsrMatrix") -> LocalShards | None: ...


@dataclass(eq=False)
class Pattern:
    """This rank's rows of a tensor without their values. They are in the user's order, with global columns."""

    worker: Worker
    distribution: Distribution
    pos: DeviceArray
    """Always int64, since the starts of ghost rows are appended to it."""
    crd: DeviceArray
    nnz: int
    """The number of entries on all ranks."""
    packings: list[KnownPacking] = field(default_factory=list)
    """The formats in which tensors with this pattern have been packed."""

    @classmethod
    def counted(cls, worker: Worker, distribution: Distribution, pos: DeviceArray, crd: DeviceArray) -> Self:
        """Collective. A pattern whose `nnz` is summed over the ranks."""
        return cls(worker, distribution, pos, crd, worker.comm.allreduce(arrays.length(crd), add))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.distribution.shape

    @property
    def rows(self) -> range:
        return self.distribution.rows.local

    @property
    def entries(self) -> int:
        """The number of this rank's entries."""
        return arrays.length(self.crd)

    @property
    def nbytes(self) -> int:
        return arrays.total_bytes(self.pos, self.crd) + sum(packing.nbytes for packing in self.packings)

    @property
    def arrays(self) -> Csr:
        return Csr(self.pos, self.crd)


@dataclass(frozen=True, eq=False)
class CsrMatrix:
    """A pattern with a value for each entry. Its arrays are never written, and its methods do not communicate."""

    pattern: Pattern
    values: DeviceArray
    dtype: DType
    summed_by_default: bool = False
    """Whether it comes from sums of duplicates that nobody asked for."""

    @property
    def worker(self) -> Worker:
        return self.pattern.worker

    @property
    def arrays(self) -> Csr:
        return Csr(self.pattern.pos, self.pattern.crd, self.values)

    def mapped(self, function: Function | None, dtype: DType) -> Self:
        """A copy of another type, which holds a function of each value, or the value itself."""
        values = arrays.convert(self.worker, self.values, self.dtype, dtype, function)
        return replace(self, values=values, dtype=dtype)

    def conjugate(self) -> Self:
        return self.mapped(trace(np.conj, [self.dtype], "conjugate"), self.dtype)

    def as_type(self, dtype: DType) -> Self:
        return self if dtype == self.dtype else self.mapped(None, dtype)

    def shard_arrays(self) -> Iterator[tuple[int, Csr]]:
        """Yields the number of each of this rank's shards with its rows. Their columns and values are not copied."""
        worker = self.worker
        layout = self.pattern.distribution.rows
        for number, (start, stop) in zip(layout.shards, pairwise(layout.local_bounds), strict=True):
            pos = self.pattern.pos[start : stop + 1]
            first = arrays.element(worker, pos, 0)
            span = slice(first, arrays.element(worker, pos, stop - start))
            pos = arrays.shift(worker, pos, -first, pos.dtype) if first else pos
            yield number, Csr(pos, self.pattern.crd[span], self.values[span])

    def host_entries(self, number: int, rows: Csr) -> Entries:
        """The entries of one shard on the host, from the number and the rows that `shard_arrays` yields."""
        owned = self.pattern.distribution.rows.owned(number)
        entries = arrays.host_entries(self.worker, owned, rows, self.pattern.shape, self.dtype)
        return replace(entries, summed_by_default=self.summed_by_default)


def diagonal_matrix(vector: Vector) -> CsrMatrix:
    """Collective. The matrix that has a vector on its diagonal, in the order that its rows are in."""
    worker = vector.worker
    layout = vector.layout
    own = layout.local
    with raise_on_all_ranks(worker.comm):
        pos = worker.device.upload(np.arange(len(own) + 1))
        crd = arrays.shift(worker, pos[:-1], own.start, index_type(layout.extent))
        values = arrays.copy(worker, vector.array.reshape((len(own),)))
    pattern = Pattern(worker, Distribution.of((layout.extent,) * 2, layout), pos, crd, layout.extent)
    return CsrMatrix(pattern, values, vector.dtype)
