"""A stored tensor as a linear operator."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ust_dist.cached import cached_property
from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.emit.indices import INNER_PRODUCT, product_of
from ust_dist.emit.product import Operation
from ust_dist.emit.tracing import trace
from ust_dist.linalg import fingerprints
from ust_dist.linalg.csr.packed import internal_csr, rounded
from ust_dist.linalg.csr.pattern import CsrMatrix
from ust_dist.linalg.csr.products import as_matrix
from ust_dist.linalg.csr.routes import permute
from ust_dist.linalg.csr.scipy_rows import to_scipy
from ust_dist.linalg.layout import BatchLayout
from ust_dist.linalg.local_shards import LocalShards
from ust_dist.linalg.operator import LinearOperator
from ust_dist.linalg.product_plan import Multiplication
from ust_dist.linalg.summands import magnitude_of, one_if_nonzero
from ust_dist.linalg.vector import Vector
from ust_dist.tensor.types import Array, inexact, single

T = TypeVar("T")


class AssembledOperator(LinearOperator):
    """A matrix whose entries are stored in shards, or its transpose or adjoint. New values need a new one."""

    def __init__(self, local: LocalShards, *, transposed: bool = False, conjugate: bool = False) -> None:
        shape = local.cut.shape
        rows, columns = local.layouts
        batches = None
        if len(shape) > 2:
            each_batch = rows.times(math.prod(shape[1:-2]))
            batches = BatchLayout(each_batch.bounds, each_batch.first_shard, each_batch.rank, len(shape) - 2)
            rows, columns = (each_batch.times(extent) for extent in shape[-2:])
        layouts = (columns, rows) if transposed else (rows, columns)
        super().__init__(local.worker, layouts, inexact(local.cut.dtype), order=local.order, batches=batches)
        self.local = local
        self.lock = local.lock
        self.properties = local.properties
        self._shape = shape
        self._transposed = transposed
        self._conjugate = conjugate and self.dtype.kind == "c"

    def product(self, x: Vector, y: Vector, *, adjoint: bool = False) -> Multiplication:
        return Multiplication(self.local.plan(self._operation(x, adjoint), x.columns), x, y)

    def product_with_dot(self, x: Vector, y: Vector) -> Multiplication:
        if self.worker.device.kind != "cpu" or x.columns != 1 or self.batches:
            return self.product(x, y)
        return Multiplication(self.local.plan(self._operation(x, adjoint=False).followed_by(INNER_PRODUCT)), x, y)

    def _operation(self, x: Vector, adjoint: bool) -> Operation:
        return Operation(
            x.dtype,
            product_of(transposed=self._transposed != adjoint, batched=bool(self.batches)),
            conjugate=self._conjugate != adjoint and self.dtype.kind == "c",
            many_columns=x.columns > 1,
        )

    def diagonal(self) -> Array:
        return self._diagonal

    @cached_property
    def _diagonal(self) -> Array:
        if self.batches:
            diagonal: Array = to_scipy(self.entries("")).diagonal(self.layouts[0].local.start)
            return diagonal.astype(self.dtype)
        return self._diagonal_vector.download()

    def diagonal_vector(self) -> Vector | None:
        return super().diagonal_vector() if self.batches else self._diagonal_vector

    @cached_property
    def _diagonal_vector(self) -> Vector:
        stored = self.local.diagonal(self.dtype)
        return stored.mapped(np.conj, self.dtype) if self._conjugate else stored

    def entry_sums(self, function: Callable[[Any], Any], factors: Array | None = None, axis: int = 0) -> Array:
        return self._entry_sums(function, factors, axis).download()

    def _entry_sums(self, function: Callable[[Any], Any], factors: Array | None, axis: int) -> Vector:
        prolog = trace(lambda value: function(abs(value * np.float64(1))), [self.local.cut.dtype], "summand")
        transposed = self._transposed != bool(axis)
        expression = product_of(transposed=transposed, batched=bool(self.batches))
        operation = Operation(np.dtype(float), expression, prolog=prolog)
        with raise_on_all_ranks(self.worker.comm):
            if factors is None:
                x = Vector.empty(self.worker, self.layouts[1 - axis], operation.dtype).fill(1)
            else:
                x = self.vector(factors, 1 - axis)
            y = Vector.empty(self.worker, self.layouts[axis], x.dtype).ordered_as(self.order)
        self.local.plan(operation).multiply(x, y)
        return y

    def row_sizes(self) -> Array:
        return self.row_size_vector().download()

    def row_size_vector(self) -> Vector:
        return self._entry_sums(magnitude_of, None, 0)

    def row_count_vector(self) -> Vector:
        """The number of entries that are not zero in each of this rank's rows, on the device."""
        return self._entry_sums(one_if_nonzero, None, 0)

    def remembered(self, name: object, compute: Callable[[], T]) -> T:
        """A matrix and its transpose share their properties, so the name is qualified."""
        return super().remembered((name, self._transposed), compute)

    def entries(self, user: str) -> CsrMatrix:
        a = internal_csr(self.local)
        with raise_on_all_ranks(self.worker.comm):
            a = a.as_type(np.result_type(self.dtype, float))
            if self._conjugate:
                a = a.conjugate()
        if self.batches:
            a = as_matrix(a, diagonally=True)
        return permute(a, (1, 0)) if self._transposed else a

    def fingerprint(self) -> tuple[str, object]:
        local, cut = self.local, self.local.cut
        formats = [
            [*(str(block.storage.structure) for block in shard.blocks), *filter(None, [shard.reordering])]
            for shard in local.shards
        ]
        gathered = self.worker.comm.relay({0: formats})
        stored = [cut.by, cut.bounds, [shard for own in gathered.values() for shard in own]]
        return fingerprints.of_matrix(local, self.layouts, self._transposed, self._conjugate), stored

    def in_single_precision(self) -> "AssembledOperator":
        local = self.local
        if local.cut.dtype not in (np.float64, np.complex128):
            return self
        with raise_on_all_ranks(self.worker.comm):
            blocks = [rounded(block, single(self.dtype)) for block in local.all_blocks]
        narrow = local.with_blocks(blocks, single(self.dtype))
        return AssembledOperator(narrow, transposed=self._transposed, conjugate=self._conjugate)

    def frozen(self) -> "AssembledOperator":
        return AssembledOperator(self.local.snapshot(), transposed=self._transposed, conjugate=self._conjugate)

    def unflat(self, vector: Vector, axis: int) -> Vector:
        """The same memory in the shape that the user's arrays have. Only batches keep a single column."""
        if not self.batches:
            shape = (vector.shape[0],) if vector.columns == 1 else (vector.shape[0], vector.columns)
            return Vector(self.worker, self.layouts[axis], vector.array.reshape(shape), vector.dtype)
        layout = self.local.layouts[0]
        rows = self._shape[(axis != self._transposed) - 2]
        array = vector.array.reshape((len(layout.local), *self._shape[1:-2], rows, vector.columns))
        return Vector(self.worker, layout, array, vector.dtype)
