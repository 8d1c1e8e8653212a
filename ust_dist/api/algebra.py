"""Checks the arguments of the operations that make a tensor from one or two others."""

from collections.abc import Callable
from numbers import Complex, Integral
from typing import Any

import numpy as np

from ust_dist.api.array import DistArray
from ust_dist.api.handle import TensorHandle, TensorView
from ust_dist.api.kinds import named_type
from ust_dist.api.labelling import align
from ust_dist.emit.tracing import overflows, trace
from ust_dist.errors import InputError
from ust_dist.linalg import operations, selecting
from ust_dist.linalg.formula import ProductOptions, formulate
from ust_dist.linalg.loading import check_update
from ust_dist.linalg.matrix import Matrix
from ust_dist.linalg.vector import Vector
from ust_dist.tensor.types import DType, inexact, promote, value_type, wide
from ust_dist.tensor.wording import counted, dimensions

_VERBS: dict[np.ufunc, str] = {np.add: "added", np.subtract: "subtracted", np.multiply: "multiplied entry by entry"}


def is_number(given: object) -> bool:
    return isinstance(given, Complex | np.bool_) or (isinstance(given, np.ndarray) and not given.ndim)


def _map_values(view: TensorView, function: Callable[[Any], Any] | None, compute: DType, dtype: DType) -> TensorView:
    """A copy with a function of each value, which is computed in one type and stored in another."""
    traced = function and trace(function, [compute], "function")
    with np.errstate(all="ignore"):
        keeps_zero = function is None or bool(function(compute.type(0)) == 0)
    return view.derived(view.handle.engine.run(operations.map_values, view.operand(), traced, dtype, keeps_zero))


def convert(view: TensorView, given: Any) -> TensorView:
    dtype = named_type(given)
    if view.dtype.kind == "c" and dtype.kind not in "cb":
        raise InputError(f"A tensor of {view.dtype} would lose its imaginary parts as {dtype}. Take abs of it first.")
    return _map_values(view, None, dtype, dtype)


def unary(view: TensorView, function: Callable[[Any], Any]) -> TensorView:
    """The result of np.negative or np.absolute."""
    compute = wide(view.dtype)
    if function is np.negative and compute.kind == "b":
        raise InputError("A tensor of booleans cannot be negated. Convert it with astype first.")
    natural = np.asarray(function(compute.type(0))).dtype
    return _map_values(view, function, compute, view.dtype if natural == compute or compute.kind == "b" else natural)


def times_number(view: TensorView, number: Any, divide: bool) -> TensorView:
    number = number[()] if isinstance(number, np.ndarray) else number
    if not isinstance(number, int | float | complex | np.number | np.bool_):
        raise InputError(f"A tensor cannot be scaled by a {type(number).__name__}. Convert that with float.")
    own = wide(view.dtype)
    compute = wide(value_type(np.result_type(own, number)))
    compute = inexact(compute) if divide else compute
    if overflows(number, compute):
        raise InputError(f"The factor {number} does not fit {compute}. Convert the tensor with astype first.")
    function = (lambda value: value / number) if divide else (lambda value: value * number)
    is_widened = isinstance(number, np.generic) and promote(view.dtype, number.dtype) != view.dtype
    return _map_values(view, function, compute, view.dtype if compute == own and not is_widened else compute)


def compare(view: TensorView, ufunc: np.ufunc, number: Any) -> TensorView:
    """The tensor of booleans that has the entries for which a comparison with a number holds."""
    if not is_number(number):
        raise InputError(f"A DistTensor is compared with numbers, not with the type {type(number).__name__}.")
    number = number[()] if isinstance(number, np.ndarray) else number
    function = trace(lambda value: ufunc(value, number), [view.dtype], "comparison")
    if ufunc(0, number):
        raise InputError(f"{ufunc.__name__}(0, {number}) holds, and so would for every absent entry. Ask the opposite.")
    return view.derived(view.handle.engine.run(operations.compare, view.operand(), function))


def take_values(view: TensorView, source: TensorView) -> None:
    """As `DistTensor.update_values`, from another tensor."""
    _require_same_workers(view, source)
    if [each.record.pieces for each in view.labels] != [each.record.pieces for each in source.labels]:
        raise InputError("The new values have other labels than the tensor. Use them as a new tensor.")
    check_update(view.handle.cut, source.shape, source.dtype)
    view.handle.engine.run(operations.take_values, view.handle.matrix, source.operand())


def divide_like(view: TensorView, like: TensorView) -> TensorView:
    """A copy of a square matrix whose rows are where those of another are."""
    _require_same_workers(like, view)
    return view.derived(view.handle.engine.run(operations.divide_like, view.operand(), like.handle.matrix))


def _require_same_workers(a: TensorView, b: TensorView) -> None:
    if not a.place(0).shares_workers_with(b.place(0)):
        clients = [each.handle.engine.client for each in (a, b)]
        if all(clients) and clients[0] is not clients[1]:
            raise InputError("The tensors are of different Dask clients. Give both the same client as engine=.")
        first, second = (_workers_of(each.handle) for each in (a, b))
        second = f"{second}, but not the same" if first == second else second
        raise InputError(
            f"The first tensor is on {first}, and the second on {second}. Give both the same engine= and device=."
        )


def _workers_of(handle: TensorHandle) -> str:
    engine = handle.engine
    if not engine.is_remote and engine.size == 1:
        return f"the {handle.info.device} of this process"
    return counted(engine.size, f"{handle.info.device} {'Dask worker' if engine.is_remote else 'MPI rank'}")


def combine(a: TensorView, b: TensorView, ufunc: np.ufunc) -> TensorView:
    """The sum, the difference or the entrywise product."""
    _require_same_workers(a, b)
    if len(a.shape) != len(b.shape) or (a.shape != b.shape and not (a.labels or b.labels)):
        raise InputError(
            f"A {dimensions(a.shape)} tensor and a {dimensions(b.shape)} one cannot be {_VERBS[ufunc]}. Their shapes "
            "must be equal."
        )
    dtype = promote(a.dtype, b.dtype)
    if ufunc is np.subtract and dtype.kind == "b":
        raise InputError("Tensors of booleans cannot be subtracted. Convert one with astype first.")
    function = trace(ufunc, [dtype, dtype], "function")

    def attempt() -> TensorView:
        left, right = align(a, b, [(dimension, dimension) for dimension in range(len(a.shape))])
        matrix = a.handle.engine.run(operations.combine, left.operand(), right.operand(), ufunc, function, dtype)
        if left is not a or right is not b:  # new labels, such as those of a later time, may all fall to one shard
            matrix = a.handle.engine.run(selecting.balanced, matrix)
        return left.derived(matrix)

    return a.handle.engine.repeat_after_loss(attempt)


def wrong_operand(other: object, symbol: str) -> InputError:
    """The error for an operand of +, -, * or / that is neither a DistTensor nor, where that is allowed, a number."""
    if is_number(other):
        cure = "That would fill its absent entries. To change the stored ones, use apply."
    elif symbol == "/" and hasattr(other, "nnz"):
        cure = "That would divide by its absent entries. Invert the stored ones with apply, and multiply."
    elif hasattr(other, "nnz"):
        cure = "Load it with ust_dist.distribute first."
    else:
        cure = "Use @ for a product, scale for factors of the rows or columns, or ust_dist.diag for a diagonal matrix."
    return InputError(f"A DistTensor cannot be an operand of {symbol} with the type {type(other).__name__}. {cure}")


def _count(most: Any, dtype: DType) -> int:
    if not isinstance(most, Integral) or isinstance(most, bool) or int(most) < 0:
        raise InputError(f"top_k must be a whole number from 0, not {most!r}.")
    if dtype.kind == "c":
        raise InputError("top_k compares values, and complex numbers have no order. Take abs of the tensor first.")
    return int(most)


def largest(view: TensorView, most: Any) -> TensorView:
    if len(view.shape) < 2:
        raise InputError(f"top_k needs rows, but the tensor is a vector of {dimensions(view.shape)}.")
    return view.derived(view.handle.engine.run(operations.largest, view.operand(), _count(most, view.dtype)))


def multiply(a: TensorView, b: TensorView, options: ProductOptions, most: Any) -> TensorView:
    _require_same_workers(a, b)
    ndim = len(a.shape)
    pairs = [(ndim - 1, len(b.shape) - 2), *((each, each) for each in range(len(b.shape) - 2))]
    fits = ndim >= 2 and len(b.shape) in (2, ndim)
    if not fits or (not (a.labels or b.labels) and any(a.shape[i] != b.shape[j] for i, j in pairs)):
        raise InputError(
            f"A {dimensions(a.shape)} tensor cannot be multiplied by a {dimensions(b.shape)} one. The second must be "
            "a matrix with a row for each column of the first, or a batch of as many such matrices."
        )
    formula = formulate((a.dtype, b.dtype, None), (), options, columns=1)
    types = formula.operation.dtype, formula.result
    most = None if most is None else _count(most, types[0])

    def attempt() -> TensorView:
        left, right = align(a, b, pairs)
        engine = a.handle.engine
        matrix = engine.run(
            operations.multiply, left.operand(), right.operand(), formula.operation.algebra, types, most
        )
        labels = (*left.labels[:-1], *right.labels[-1:])
        if labels and right.labels[-1].record.pieces == right.labels[-2].record.pieces:
            # Another version of Arrow may have written the same labels with other checksums.
            labels = (*labels[:-1], left.labels[-1].named(labels[-1].record.name))
        return TensorView(TensorHandle(engine.current(), matrix, labels, value_name=a.handle.value_name))

    return a.handle.engine.repeat_after_loss(attempt)


def diagonal_matrix(x: Any) -> TensorView:
    if not isinstance(x, DistArray) or x.ndim != 1:
        found = f"one of the shape {x.shape}" if isinstance(x, DistArray) else f"a {type(x).__name__}"
        raise InputError(f"diag takes a DistArray with one dimension, not {found}. Make it with a tensor's scatter.")
    return square_matrix(operations.from_diagonal, x)


def square_matrix(make: Callable[[Vector], Matrix], array: DistArray) -> TensorView:
    """The matrix that the workers make from an array. Its rows and its columns have the labels of the array's rows."""
    place = array._place
    matrix = place.engine.run(make, array._vector)
    return TensorView(TensorHandle(place.engine.current(), matrix, (place.labels,) * 2 if place.labels else ()))
