"""The sums and the extremes of a tensor's entries along a dimension. All is collective."""

import math
from typing import Any

import numpy as np

from ust_dist.emit.indices import ROW_SUMS
from ust_dist.emit.product import Operation
from ust_dist.emit.semirings import Algebra, Semiring, algebra
from ust_dist.emit.tracing import Function, trace
from ust_dist.linalg import elementwise, reductions
from ust_dist.linalg.contraction import contraction
from ust_dist.linalg.csr import routes
from ust_dist.linalg.forms import Forms
from ust_dist.linalg.layout import Layout
from ust_dist.linalg.matrix import Matrix
from ust_dist.linalg.operations import TensorOperand, operation
from ust_dist.linalg.vector import Vector
from ust_dist.tensor.grouping import offsets
from ust_dist.tensor.types import DType, wide

_COUNT = np.dtype(np.int64)


@operation
def along(a: TensorOperand, dimension: int, combine: np.ufunc) -> Vector:
    """Combines the entries along a dimension by np.add, np.maximum or np.minimum. An absent entry counts as 0."""
    a.record(f"the {combine.__name__} along the dimension {dimension} of {a}")
    cut = a.matrix.info.cut
    ndim = len(cut.shape)
    if dimension < ndim - 2:
        order = (*(each for each in range(ndim) if each != dimension), dimension)
        a = TensorOperand(Matrix(Forms(routes.permute(a.csr(), order))))
    elif dimension == ndim - 2:
        a = TensorOperand(a.matrix, not a.transposed, a.conjugate)
    if combine is np.add:
        return _row_sums(a, _sum_type(cut.dtype))
    least, greatest = (False, True) if cut.dtype.kind == "b" else (-np.inf, np.inf)
    bound = least if combine is np.maximum else greatest
    extremes = _row_sums(a, wide(cut.dtype), algebra(Semiring(combine, combine, bound), wide(cut.dtype)))
    counts = _row_sums(a, _COUNT, prolog=trace(_one, [cut.dtype], "count"))
    extent = a.shape[-1]
    with_zeros = _maximum_with_zeros if combine is np.maximum else _minimum_with_zeros
    return elementwise.apply(with_zeros, extremes, [extremes, counts, np.int64(extent)], None, cut.dtype)


def _sum_type(dtype: DType) -> DType:
    return _COUNT if dtype.kind in "bi" else wide(dtype)


def _one(value: Any) -> Any:
    """An int64 for a value of any type. A plain 1 would take the value's type."""
    return np.where(value == 0, np.int64(1), np.int64(1))


def _maximum_with_zeros(extreme: Any, count: Any, extent: Any) -> Any:
    return np.where(count < extent, np.maximum(extreme, False), extreme)


def _minimum_with_zeros(extreme: Any, count: Any, extent: Any) -> Any:
    return np.where(count < extent, np.minimum(extreme, False), extreme)


def _row_sums(
    a: TensorOperand, dtype: DType, addition: Algebra | None = None, prolog: Function | None = None
) -> Vector:
    local = a.matrix.local
    shapes = contraction(a.shape, a.transposed, a.shape[-1:])
    summation = Operation(dtype, ROW_SUMS.transposed() if a.transposed else ROW_SUMS, a.conjugate, addition, prolog)
    sums = a.matrix.empty(shapes.result_axis, dtype, shapes.trailing).ordered_as(local.order)
    with local.lock:
        local.plan(summation).multiply(a.matrix.empty(shapes.result_axis, dtype, (0,)), sums)  # x is not read
    return sums.in_order(sums.kept_order)


@operation
def of_all(a: TensorOperand, combine: np.ufunc) -> Any:
    """Combines all the elements of a tensor that has at least one."""
    cut = a.matrix.info.cut
    if len(cut.shape) == 2 and max(cut.shape) <= 16 * a.matrix.info.nnz:
        values = along(a, int(not a.transposed), combine)
        return reductions.total(values, None) if combine is np.add else reductions.extreme(values, None, combine)
    a.record(f"the {combine.__name__} of {a}")
    worker = a.matrix.worker
    parts = [entries.values for _, entries in a.matrix.forms.shard_entries()]
    counts = [count for own in worker.comm.allgather([len(part) for part in parts]) for count in own]
    layout = Layout(tuple(offsets(counts).tolist()), a.matrix.info.first_shard, worker.comm.rank)
    dtype = _sum_type(cut.dtype) if combine is np.add else cut.dtype
    joined = np.concatenate([np.empty(0, dtype), *parts], dtype=dtype)
    values = Vector(worker, layout, worker.device.upload(joined), dtype)
    if combine is np.add:
        total = reductions.total(values, None)
        return np.conj(total) if a.conjugate else total
    found = [reductions.extreme(values, None, combine)] if layout.extent else []
    if layout.extent < math.prod(cut.shape):
        found.append(0)
    return combine.reduce(np.array(found, cut.dtype))
