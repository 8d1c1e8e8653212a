"""Numbers that tell one matrix or vector from another, however it is cut, stored and computed with.

Each is a sum over the elements of their mixed bits times odd random weights, modulo 2**64. That is exact in any order.
"""

import math
from operator import add

import numpy as np

from ust_dist.emit import ir
from ust_dist.emit.indices import product_of
from ust_dist.emit.product import Operation
from ust_dist.emit.tracing import Function
from ust_dist.linalg.layout import Layout
from ust_dist.linalg.local_shards import LocalShards
from ust_dist.linalg.vector import Vector
from ust_dist.tensor.types import Array, DType, wide

_WORD = np.dtype(np.int64)
_IMAGINARY = 0x2545F4914F6CDD1D


def _weights(numbers: Array, stream: int) -> Array:
    """SplitMix64 of each number. Checkpoints depend on these."""
    z = (numbers.astype(np.uint64) * 4 + stream + 1) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    weights: Array = ((z ^ (z >> 31)) | 1).view(_WORD)
    return weights


def noise(numbers: Array, stream: int) -> Array:
    """A random value from -1 to 1 for each number, which depends only on that number and the stream."""
    return _weights(numbers, stream) * 2.0**-63


def _elements(vector: Vector) -> Array:
    own = vector.layout.times(math.prod(vector.shape[1:])).local
    return np.arange(own.start, own.stop)


def _mixing(dtype: DType) -> Function:
    """The high half is added into the low one, or the sign bits of two elements would cancel."""

    def mixed(part: ir.Expr) -> ir.Expr:
        bits = ir.cast(ir.Call(ir.WORD, "bits", (ir.cast(part, np.dtype(float)) + 0,)), _WORD)
        return bits + ir.binary(">>", bits, 32)

    value = ir.Var(wide(dtype), "argument0")
    return Function((value,), mixed(value.real) + (mixed(value.imag) * _IMAGINARY if dtype.kind == "c" else 0))


def _total(words: Vector, stream: int) -> str:
    own = int((words.in_order(None).download().ravel() * _weights(_elements(words), stream)).sum())
    return f"{words.worker.comm.allreduce(own, add) % 2**64:016x}"


def of_matrix(local: LocalShards, layouts: tuple[Layout, Layout], transposed: bool, conjugate: bool) -> str:
    """Collective. The fingerprint of a matrix, which costs about one product."""
    worker = local.worker
    rows, columns = layouts
    batched = len(local.cut.shape) > 2
    weights = _weights(np.arange(columns.local.start, columns.local.stop), 0)
    x = Vector(worker, columns, worker.device.upload(weights), _WORD)
    y = Vector.empty(worker, rows, _WORD).ordered_as(local.order)
    expression = product_of(transposed=transposed, batched=batched)
    plan = local.plan(Operation(_WORD, expression, conjugate, prolog=_mixing(local.cut.dtype)))
    plan.multiply(x.in_order(local.order), y)
    return _total(y, 1)


def of_vector(vector: Vector) -> str:
    """Collective. The fingerprint of a vector."""
    return _total(vector.like(_WORD).assign(vector, _mixing(vector.dtype)), 2)


def projections(vector: Vector) -> list[float]:
    """Collective. Sums of the elements, with random signs. Rounding moves these only a little."""
    values = vector.in_order(None).download().ravel()
    weights = _weights(_elements(vector), 3)
    components = (values.real, values.imag) if values.dtype.kind == "c" else (values.real,)
    parts = [each.astype(float) for each in components]
    own = [float(np.where(weights >> bit & 1, part, -part).sum()) for part in parts for bit in (20, 40)]
    return vector.worker.comm.allreduce(own, lambda left, right: list(map(add, left, right)))


def up_to_rounding(vector: Vector) -> list[float]:
    """Collective. Its projections, in a form that can be compared with one tolerance whatever their size."""
    sums = projections(vector)
    size = math.hypot(*sums) or 1
    return [*(each / size for each in sums), math.log(size)]
