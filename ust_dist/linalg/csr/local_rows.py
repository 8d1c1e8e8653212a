"""A rank's rows of a CSR matrix for row-wise kernels, with columns that count own rows first and then ghosts."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.devices.base import DeviceArray
from ust_dist.emit.csr.common import Csr
from ust_dist.emit.frontend import KernelCall
from ust_dist.linalg.csr import arrays
from ust_dist.linalg.csr.ghosts import References, references
from ust_dist.linalg.csr.pattern import CsrMatrix, Distribution, Pattern
from ust_dist.linalg.halo import GhostUpdate, Halo
from ust_dist.linalg.layout import Layout
from ust_dist.linalg.plan import Action, Copy, Plan
from ust_dist.linalg.vector import Vector
from ust_dist.linalg.worker import Worker
from ust_dist.tensor.types import Array, DType


@dataclass(frozen=True)
class Ghosts:
    """The columns of other ranks that a rank's rows refer to. Every method is collective.

    An array "with ghosts" has an element for each of this rank's columns, and then one for each ghost.
    """

    layout: Layout
    halo: Halo | None
    """None on a single rank."""

    @property
    def length(self) -> int:
        """The length of an array with ghosts."""
        return len(self.layout.local) + (self.halo.shard_starts[-1] if self.halo else 0)

    def bind_update(self, array: DeviceArray) -> Action:
        """Binds the filling of the ghosts of an array that has room for them."""
        if self.halo is None:
            return Plan()
        worker = self.halo.worker
        with raise_on_all_ranks(worker.comm):
            update = GhostUpdate(self.halo, array.dtype, math.prod(array.shape[1:]))
            ghosts = array[len(self.layout.local) :].reshape(update.ghosts.shape)
            copies = [Copy(worker.device, ghosts, update.ghosts)] if ghosts.shape[0] else []
            plan = Plan(*update.start, *update.finish, *copies)
        plan.set("x", worker.device.address(array))
        return plan

    def bind_fetch(self, x: Vector) -> tuple[Action, DeviceArray]:
        """An array with ghosts, and the action that gives it the values of a vector."""
        if self.halo is None:
            return Plan(), x.array
        device = x.worker.device
        with raise_on_all_ranks(x.worker.comm):
            array = device.empty((self.length, *x.shape[1:]), x.dtype)
        copies = [Copy(device, array[: x.shape[0]], x.array)] if x.shape[0] else []
        return Plan(*copies, self.bind_update(array)), array


@dataclass(frozen=True, eq=False)
class LocalRows:
    """A matrix with the ghosts of its columns. Every method is collective.

    In a square matrix, the diagonal entry of local row i has the local column i.
    """

    matrix: CsrMatrix
    references: References

    @classmethod
    def of(cls, matrix: CsrMatrix) -> Self:
        return cls(matrix, references(matrix.pattern, 1, matrix.pattern.distribution.layouts[1]))

    @property
    def worker(self) -> Worker:
        return self.matrix.worker

    @property
    def layout(self) -> Layout:
        """The layout of the rows."""
        return self.matrix.pattern.distribution.rows

    @property
    def count(self) -> int:
        """The number of this rank's rows."""
        return len(self.layout.local)

    @property
    def ghosts(self) -> Ghosts:
        return Ghosts(self.matrix.pattern.distribution.layouts[1], self.references.halo)

    @property
    def arrays(self) -> Csr:
        return Csr(self.matrix.pattern.pos, self.references.index, self.matrix.values)

    def with_values(self, values: DeviceArray) -> Self:
        return replace(self, matrix=replace(self.matrix, values=values, dtype=values.dtype))

    def bind(self, kernel: Callable[..., KernelCall], *arguments: Any) -> Action:
        """Binds a kernel whose first two parameters are the number of the rows and their arrays."""
        with raise_on_all_ranks(self.worker.comm):
            call = kernel(self.count, self.arrays, *arguments)
            return self.worker.bind_call(call, self.count, self.matrix.pattern.entries)

    def launch(self, kernel: Callable[..., KernelCall], *arguments: Any) -> None:
        self.bind(kernel, *arguments)()

    def upload(self, values: Array) -> DeviceArray:
        with raise_on_all_ranks(self.worker.comm):
            return self.worker.device.upload(values)

    def _new(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        with raise_on_all_ranks(self.worker.comm):
            return self.worker.device.empty(shape, dtype)

    def new_values(self, dtype: DType) -> DeviceArray:
        """An array with an element for each entry."""
        return self._new((self.matrix.pattern.entries,), dtype)

    def new_for_rows(self, dtype: DType) -> DeviceArray:
        return self._new((self.count,), dtype)

    def new_ones(self) -> DeviceArray:
        """A 1 for each row, in the matrix's type."""
        with raise_on_all_ranks(self.worker.comm):
            return arrays.full(self.worker, self.count, self.matrix.dtype, 1)

    def new_with_ghosts(self, dtype: DType) -> DeviceArray:
        return self._new((self.ghosts.length,), dtype)

    def new_counts(self) -> DeviceArray:
        """An array for a count of each row, which `accumulate` or `new_matrix` turns into the rows' starts."""
        with raise_on_all_ranks(self.worker.comm):
            return arrays.new_counts(self.worker, self.count)

    def accumulate(self, counts: DeviceArray) -> int:
        with raise_on_all_ranks(self.worker.comm):
            return arrays.accumulate(self.worker, counts)

    def new_matrix(self, counts: DeviceArray, dtype: DType, columns: Layout | None = None) -> CsrMatrix:
        """A matrix with these rows, each with room for so many entries. By default it has these columns too."""
        distribution = self.matrix.pattern.distribution
        if columns is not None:
            distribution = Distribution((self.layout.extent, columns.extent), (self.layout, columns))
        shape = (self.accumulate(counts),)
        pattern = Pattern.counted(self.worker, distribution, counts, self._new(shape, distribution.index))
        return CsrMatrix(pattern, self._new(shape, dtype), dtype)

    def with_columns_among_own(self, matrix: CsrMatrix) -> Self:
        """Another matrix with these ghosts. The caller writes its local columns, unless they are its global ones."""
        index = matrix.pattern.crd
        with raise_on_all_ranks(self.worker.comm):
            if self.references.index is not self.matrix.pattern.crd:
                index = self.worker.device.empty(index.shape, self.references.index.dtype)
        return type(self)(matrix, replace(self.references, index=index))

    def with_ghosts(self, own: DeviceArray) -> DeviceArray:
        """An array with an element for each of this rank's columns, followed by its ghosts."""
        fetch, array = self.ghosts.bind_fetch(Vector(self.worker, self.ghosts.layout, own, own.dtype))
        fetch()
        return array
