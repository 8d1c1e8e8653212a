"""The product alpha * A x + beta * out for an operator that only knows how to compute A x."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from ust_dist.api import operands, products
from ust_dist.api.array import DistArray
from ust_dist.api.handle import TensorView
from ust_dist.devices.dlpack import is_gpu_array
from ust_dist.errors import ArrayLost, InputError
from ust_dist.linalg import elementwise
from ust_dist.linalg.formula import formulate
from ust_dist.linalg.operator import LinearOperator
from ust_dist.linalg.vector import Vector
from ust_dist.tensor.types import DType, inexact


class Operator(Protocol):
    """What a product needs of a DistOperator."""

    _view: TensorView
    _dtype: DType

    def _local_operator(self) -> LinearOperator: ...


@dataclass(frozen=True)
class _Terms:
    """The factors and the types of one product."""

    alpha: complex
    beta: complex
    product: DType
    """The type of A x. It is real if A and x are, whatever the factors."""
    result: DType
    trailing: tuple[int, ...]
    """The shape of the result without its first dimension."""


def multiply(operator: Operator, x: Any, out: Any, alpha: Any, beta: Any) -> Any:
    """As `MatrixFree.matmul`."""
    handle = operator._view.handle
    if isinstance(x, DistArray) or isinstance(out, DistArray):
        products.require_distributed_out(out)
    elif not handle.is_collection(x):
        products.require_plain_out(out, on_gpu=is_gpu_array(x))
    elif out is not None or beta != 0:
        raise InputError(products.COLLECTIONS_HAVE_NO_OUT)
    attempt = _into_distarray if isinstance(out, DistArray) else _as_kind_of_operand
    with operands.borrowing(handle, x, out):
        return handle.engine.repeat_after_loss(lambda: attempt(operator, x, out, alpha, beta))


def _into_distarray(operator: Operator, x: Any, out: DistArray, alpha: Any, beta: Any) -> DistArray:
    view = operator._view
    run = view.handle.engine.run
    operand = operands.to_distarray(view, x, 1, "The operand")
    terms = _terms(operator, operand, out, alpha, beta)
    try:
        view.handle.require_fit(out, view.sides[0])
        run(_multiply_on_worker, operator, terms, operand._vector, out._vector, out._vector)
    except ArrayLost:
        if beta != 0:
            raise
        out._vector = run(_multiply_on_worker, operator, terms, operand._vector, None, None)
        out._place = view.place(0)
    return out


def _as_kind_of_operand(operator: Operator, x: Any, out: Any, alpha: Any, beta: Any) -> Any:
    """Computes a new array. It is copied into `out`, if there is one, only once nothing can fail any more."""
    view = operator._view
    handle = view.handle
    operand = operands.to_distarray(view, x, 1, "The operand")
    target = None if out is None else operands.writable_array(handle, out)
    terms = _terms(operator, operand, target, alpha, beta)
    earlier = operands.to_distarray(view, target, 0, "out")._vector if beta != 0 else None
    vector = handle.engine.run(_multiply_on_worker, operator, terms, operand._vector, earlier, None)
    result = operands.to_caller_type(handle, DistArray(vector, view.place(0))._headed(operand._heading), x)
    if target is None:
        return result
    if is_gpu_array(out):
        handle.matrix.worker.device.assign(target, result)
    else:
        target[...] = result
    return out


def _terms(operator: Operator, x: DistArray, out: Any, alpha: Any, beta: Any) -> _Terms:
    """Checks the factors and `out` by the rules of a tensor's product."""
    view = operator._view
    trailing = view.trailing(0, x.shape)
    products.check_scaling(alpha, beta, out, (view.shape[0], *trailing))
    is_complex = any(isinstance(kind, complex) for kind in products.factor_kinds(alpha, beta))
    product, result = _types(operator._dtype, x.dtype, None if out is None else out.dtype, is_complex)
    number: Callable[[Any], complex] = complex if is_complex else float
    return _Terms(number(alpha), number(beta), product, result, trailing)


@lru_cache
def _types(operator: DType, x: DType, out: DType | None, has_complex_factor: bool) -> tuple[DType, DType]:
    """Returns the type of A x and that of the result. A wider `out` widens the arithmetic."""
    natural = inexact(operator, x)
    result = formulate((natural, natural, out), (1j,) if has_complex_factor else (), products.PLAIN, 1).result
    return inexact(natural, np.finfo(result).dtype), result


def _multiply_on_worker(
    operator: Operator, terms: _Terms, x: Vector, earlier: Vector | None, out: Vector | None
) -> Vector:
    """`earlier` has what beta multiplies, and may be `out`. Without `out`, the result is a new vector."""
    local = operator._local_operator()
    matrix = operator._view.handle.matrix
    axis = operator._view.sides[0]
    call = f"a product of {local} that is divided like {matrix.name} with {x.info}"
    matrix.worker.comm.record_call(f"{call}, alpha={terms.alpha} and beta={terms.beta}")
    if out is None:
        out = matrix.empty(axis, terms.result, terms.trailing, like=x)
    if not out.columns:
        return out
    if terms.alpha == 1 and terms.beta == 0 and terms.product == out.dtype and not x.overlaps(out):
        local.apply(x, out)
        return out
    product = matrix.empty(axis, terms.product, terms.trailing, like=x)
    local.apply(x, product)
    if terms.beta == 0:
        return elementwise.apply(np.multiply, out, (terms.alpha, product), out)
    assert earlier is not None
    return elementwise.apply(_scaled_sum, out, (terms.alpha, product, terms.beta, earlier), out)


def _scaled_sum(alpha: Any, product: Any, beta: Any, earlier: Any) -> Any:
    return alpha * product + beta * earlier
