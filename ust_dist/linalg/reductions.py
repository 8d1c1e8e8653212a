"""Sums, norms and extremes of vectors, which every rank gets. All are collective, and none pickles anything.

Floats are summed in double precision and in a vector's `kept_order`, so the bits do not depend on the workers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from ust_dist import timing
from ust_dist.comm.reduction import Reduction
from ust_dist.emit import moves, steps
from ust_dist.emit.ir import cast, lift
from ust_dist.emit.steps import SCALAR, Step
from ust_dist.errors import InputError, UnsupportedOperation
from ust_dist.linalg.plan import Placeholder, Plan
from ust_dist.linalg.sums import BoundStep, RowChunks
from ust_dist.linalg.vector import Vector
from ust_dist.linalg.worker import Worker
from ust_dist.tensor.grouping import offsets
from ust_dist.tensor.types import Array, DType, promote, wide

_FOLDED_ELEMENTS = (1 << 17, 1 << 10)
"""A GPU reduces a vector to so many elements in turn: as many as keep it busy, and then few enough to download."""


@dataclass(frozen=True, slots=True)
class _BoundSum:
    """The plan of a sum over the rows, and the function that gives its result once it has run."""

    plan: Plan
    call: str
    result: Callable[[], Any]


def norm(vector: Vector, axis: int | None) -> Any:
    return sum_over_rows("norm", vector, vector, axis)


def total(vector: Vector, axis: int | None) -> Any:
    if vector.dtype.kind != "i":
        return sum_over_rows("sum", None, vector, axis)
    vector.worker.comm.record_call(f"sum({vector.info}, axis={axis})")
    columns = _exact(vector, np.add) if vector.layout.extent else np.zeros(vector.columns, np.int64)
    return _over_columns(vector.info.shape, axis, np.add)(columns)


def total_as_stored(vector: Vector, axis: int | None = None) -> Any:
    """The sum in the vector's present order, which moves no rows. The caller makes that the same on every engine."""
    return total(Vector(vector.worker, vector.layout, vector.array, vector.dtype), axis)


def extreme(vector: Vector, axis: int | None, combine: np.ufunc) -> Any:
    """The least or the greatest element, as `combine` is np.minimum or np.maximum."""
    require_extreme(vector, math.prod(vector.info.shape))
    vector.worker.comm.record_call(f"{combine.__name__}({vector.info}, axis={axis})")
    return _over_columns(vector.info.shape, axis, combine)(_exact(vector, combine))


def require_extreme(vector: Vector, count: int) -> None:
    """Refuses to find the extreme of so many elements of a vector if there is none."""
    if not count or vector.dtype.kind == "c":
        raise InputError("An array that is empty or complex has no least or greatest element.")


def over_ranks(worker: Worker, values: Array, combine: np.ufunc, present: Sequence[int] | None = None) -> Array:
    """Combines a short array of every rank. Only ranks r with present[r] < present[r + 1] count, if that is given."""
    if worker.comm.size == 1:
        return values
    key = (over_ranks, values.size, values.dtype, combine, present)
    reduction: Reduction | None = worker.bindings.pop(key, None)
    if reduction is None:
        worker.make_room_for_binding()
        first = range(worker.comm.size + 1) if present is None else offsets(np.diff(present) > 0).tolist()
        reduction = Reduction(worker.comm, first, values.size, values.dtype, combine)
    reduction.contribution[...] = values
    with timing.section(timing.SUMS, calls=1, size=reduction.bytes_sent):
        reduction.run()
    result = reduction.total.copy()
    worker.bindings[key] = reduction
    return result


def _exact(vector: Vector, combine: np.ufunc) -> Array:
    """A reduction of each column that gives the same in any order. A GPU first folds the rows into a few."""
    few = vector
    if vector.worker.device.kind != "cpu":
        for most in _FOLDED_ELEMENTS:
            few = _folded(few, combine, max(1, most // max(1, vector.columns)))
    rows = few.peek().reshape(few.shape[0], vector.columns)
    own = combine.reduce(rows if len(rows) else np.zeros((1, vector.columns), vector.dtype), axis=0)
    own = own if combine is np.add else own.astype(vector.dtype)
    return over_ranks(vector.worker, own, combine, vector.layout.rank_bounds)


def _folded(vector: Vector, combine: np.ufunc, rows: int) -> Vector:
    """At most so many rows that reduce to the same as this rank's rows of a vector."""
    worker = vector.worker
    if vector.shape[0] <= rows or not vector.columns:
        return vector
    kernel = moves.fold(vector.dtype, combine.__name__)
    dtype = np.dtype(np.int64) if combine is np.add else wide(vector.dtype)
    folded = Vector.on_one_rank(worker, worker.device.empty((rows, vector.columns), dtype), dtype)
    key = (_folded, kernel, vector.type.size, folded.type.size)
    if (plan := worker.bindings.pop(key, None)) is None:
        worker.make_room_for_binding()
        arguments = {"x": Placeholder("x", key[2]), "y": Placeholder("y", key[3]), "length": key[2]}
        plan = Plan(worker.bind_elementwise(kernel, arguments, key[3]), kind=timing.VECTOR_UPDATES)
    plan.set("x", vector.address)
    plan.set("y", folded.address)
    plan.run()
    worker.bindings[key] = plan
    return folded


def _over_columns(shape: tuple[int, ...], axis: int | None, combine: np.ufunc) -> Callable[[Array], Any]:
    """The function that turns a value for each column into the result that `axis` asks for."""
    if axis not in (None, 0):
        raise UnsupportedOperation(f"This is taken over all elements or over axis 0, not over axis {axis!r}.")
    if len(shape) == 1:
        return itemgetter(0)
    return combine.reduce if axis is None else lambda columns: columns.reshape(shape[1:]).copy()


def sum_over_rows(name: str, left: Vector | None, right: Vector, axis: int | None) -> Any:
    """The "dot" or "vdot" of two vectors, or the "norm" or "sum" of one. With `axis=0` there is one for each column."""
    worker = right.worker
    same = left is right
    key = (name, axis, None if same or left is None else left.type, right.type)
    bound: _BoundSum = worker.bindings.pop(key, None) or _bind_sum(name, left, right, axis)
    worker.comm.record_call(bound.call)
    plan = bound.plan
    is_count = left is None and right.dtype.kind == "b"
    if right.order and not is_count:
        right = right.in_order(right.kept_order)
    plan.set("y", right.address)
    if left is not None and not same:
        if left.order is not right.order:
            left = left.in_order(right.order)
        plan.set("x", left.address)
    plan.run()
    result = bound.result()
    worker.bindings[key] = bound
    return result


def _bind_sum(name: str, left: Vector | None, right: Vector, axis: int | None) -> _BoundSum:
    worker = right.worker
    worker.make_room_for_binding()
    over_columns = _over_columns(right.info.shape, axis, np.add)
    y = cast(steps.vector("y", right.dtype), wide(right.dtype))
    if left is None:
        x = lift(1, SCALAR)
    elif left is right:
        x = y
    else:
        x = cast(steps.vector("x", left.dtype), wide(left.dtype))
    term = steps.dot(y, y) if name == "norm" else steps.inner(x.conj() if name == "dot" else x, y)
    dtype = _sum_type(name, right.dtype if left is None else promote(left.dtype, right.dtype))
    if right.columns:
        step = Step("total", steps.items([{steps.scalar("total", term.dtype): term}]))
        arrays = {each: Placeholder(each, right.type.size) for each in ("x", "y")}
        bound = BoundStep(step, RowChunks(worker, right.layout, right.columns, None), arrays, None, settles=False)
        size = right.type.nbytes + (0 if left is None or left is right else left.type.nbytes)
        plan = Plan(*bound.local, *bound.start, *bound.wait, kind=timing.VECTOR_UPDATES, size=size)
        totals = bound.host_totals.view(term.dtype)
    else:
        plan = Plan()
        totals = np.zeros(0, term.dtype)

    def result() -> Any:
        found = over_columns(totals)
        return (np.sqrt(found) if name == "norm" else found).astype(dtype)

    is_plain = len(right.shape) == 1 and name != "norm" and dtype == term.dtype
    shortcut = partial(itemgetter(0), totals) if is_plain else None
    return _BoundSum(plan, f"{name}({right.info}, axis={axis})", shortcut or result)


def _sum_type(name: str, dtype: DType) -> DType:
    if name == "norm":
        return np.finfo(wide(dtype)).dtype if wide(dtype).kind in "fc" else SCALAR
    return np.dtype(np.int64) if dtype.kind == "b" else wide(dtype)
