"""Checks the arguments of a tensor's product, and takes its operand to the workers in whatever form it has."""

import math
from numbers import Complex, Integral, Real
from typing import Any

import numpy as np

from ust_dist.api import operands
from ust_dist.api.array import DistArray
from ust_dist.api.handle import TensorHandle, TensorView
from ust_dist.api.kinds import is_dask_array
from ust_dist.devices.base import DeviceArray
from ust_dist.devices.dlpack import is_gpu_array, require_gpu_type
from ust_dist.emit.indices import product_of
from ust_dist.engines.base import interruptible
from ust_dist.errors import ArrayLost, InputError
from ust_dist.linalg.contraction import Contraction, contraction
from ust_dist.linalg.formula import Formula, ProductOptions, formulate
from ust_dist.linalg.matrix import Matrix
from ust_dist.linalg.pool import VectorInfo
from ust_dist.linalg.vector import RankRows, Vector
from ust_dist.tensor.memory import require_memory
from ust_dist.tensor.types import DType
from ust_dist.tensor.wording import dimensions

PLAIN = ProductOptions()
COLLECTIONS_HAVE_NO_OUT = "A product with a Dask array or a frame has no out, beta or accumulate. Add to its result."

_KEPT_FORMULAS = 64
_FAMILIES = ((int, Integral), (float, Real), (complex, Complex))


def multiply(
    view: TensorView,
    x: Any,
    out: Any,
    alpha: Any,
    beta: Any,
    options: ProductOptions,
    missing: Any,
    *,
    drop_empty: bool = False,
) -> Any:
    """As `DistTensor.matmul`."""
    handle = view.handle
    is_distributed = isinstance(x, DistArray)
    if drop_empty and (is_distributed or is_dask_array(x) or not handle.is_collection(x)):
        raise InputError("drop_empty is for a product with a frame, whose result says which rows it has.")
    if not is_distributed and handle.is_collection(x):
        if out is not None or beta != 0 or options.accumulate:
            raise InputError(COLLECTIONS_HAVE_NO_OUT)
        return _lazy_product(view, x, alpha, options, missing, drop_empty)
    if missing is not None:
        raise InputError(operands.MISSING_NEEDS_LABELS)
    if not is_distributed or len(view.shape) == 1:
        with operands.borrowing(handle, x, out):
            operand = x if is_distributed else operands.plain_array(handle, x)
            return _whole_product(view, operand, out, alpha, beta, options)
    require_distributed_out(out)

    shapes, formula = _formula(view, x._vector.info, None if out is None else out._vector.info, alpha, beta, options)
    beta = 1 if options.accumulate else beta
    return _distributed_product(handle, shapes, formula, x, out, alpha, beta)


def multiply_plainly(view: TensorView, x: DistArray, out: DistArray | None = None) -> DistArray:
    """A @ x, perhaps into `out`. It has no options, so a warm call skips their checks."""
    handle = view.handle
    info = x._vector.info
    target = None if out is None else out._vector.info
    key = (view.transposed, view.conjugate, info.shape, info.dtype, target and (target.shape, target.dtype))
    if (found := handle.formulas.get(key)) is None:
        found = _formula(view, info, target, 1, 0, PLAIN)
        if len(handle.formulas) < _KEPT_FORMULAS:
            handle.formulas[key] = found
    return _distributed_product(handle, found[0], found[1], x, out, 1, 0)


def _distributed_product(
    handle: TensorHandle,
    shapes: Contraction,
    formula: Formula,
    x: DistArray,
    out: DistArray | None,
    alpha: Any,
    beta: Any,
) -> DistArray:
    x = handle.fitted(x, shapes.operand_axis)
    run = handle.engine.run
    place = handle.places[shapes.result_axis]
    if out is None:
        result = DistArray(run(Matrix.multiply, handle.matrix, shapes, formula, x._vector, None, alpha, beta), place)
        return result._headed(x._heading) if x._heading else result
    try:
        if out._place is not place:
            handle.require_fit(out, shapes.result_axis)
        run(Matrix.multiply, handle.matrix, shapes, formula, x._vector, out._vector, alpha, beta)
    except ArrayLost:
        if beta != 0:
            raise
        out._vector = run(Matrix.multiply, handle.matrix, shapes, formula, x._vector, None, alpha, beta)
        out._place = place
    return out


def _whole_product(view: TensorView, x: Any, out: Any, alpha: Any, beta: Any, options: ProductOptions) -> Any:
    """A product whose result every caller gets whole. A vector's is one row, which the first shard owns."""
    handle = view.handle
    on_gpu = is_gpu_array(x)
    target: Any = out if out is None or isinstance(out, DistArray) else operands.writable_array(handle, out)
    shapes, formula = _formula(view, x, target, alpha, beta, options)
    beta = 1 if options.accumulate else beta
    require_plain_out(out, on_gpu=on_gpu)
    if on_gpu:
        require_gpu_type(formula.result)
    else:
        size = math.prod(shapes.result) * formula.result.itemsize
        require_memory(size, f"The dense {dimensions(shapes.result)} result", _memory_cure(shapes.columns))
    engine, matrix = handle.engine, handle.matrix
    operand: Vector | RankRows
    if isinstance(x, DistArray):
        x = handle.fitted(x, shapes.operand_axis)
        operand = x._vector
    else:
        operand = engine.divide(x, matrix, shapes.operand_axis)
    earlier = None
    if beta != 0:
        rows = target.reshape((1, *shapes.result)) if len(view.shape) == 1 else target
        earlier = engine.divide(rows, matrix, shapes.result_axis)
    whole = engine.take_whole(
        Matrix.multiply_rows, matrix, shapes, formula, operand, earlier, (alpha, beta), on_gpu=on_gpu
    )
    whole = whole.reshape(shapes.result)
    if out is None:
        return whole if whole.shape or on_gpu else whole[()]
    if on_gpu:
        matrix.worker.device.assign(target, whole)
    else:
        target[...] = whole
    return out


@interruptible()
def _lazy_product(view: TensorView, x: Any, alpha: Any, options: ProductOptions, missing: Any, drop_empty: bool) -> Any:
    from ust_dist.api import lazy

    def formula_for(tensor: TensorView, shape: tuple[int, ...], dtype: DType) -> tuple[Contraction, Formula]:
        return _formula(tensor, np.broadcast_to(np.zeros((), dtype), shape), None, alpha, 0, options)

    handle = view.handle
    if is_dask_array(x):
        return handle.engine.repeat_after_loss(lambda: lazy.array_product(view, x, alpha, formula_for))
    return handle.engine.repeat_after_loss(lambda: lazy.frame_product(view, x, alpha, missing, formula_for, drop_empty))


def _formula(
    view: TensorView,
    x: VectorInfo | DeviceArray,
    out: VectorInfo | DeviceArray | None,
    alpha: Any,
    beta: Any,
    options: ProductOptions,
) -> tuple[Contraction, Formula]:
    """What a product with arrays of these shapes and types computes."""
    known = view.handle.formulas
    key: tuple[object, ...] | None = None
    # Functions are traced on every call, since they may read variables that have changed.
    if options is PLAIN or options.is_cacheable:
        key = (view.transposed, view.conjugate, x.shape, x.dtype, _kind(alpha), _kind(beta), options)
        key += () if out is None else (out.shape, out.dtype)
    if (found := known.get(key)) is None:
        found = _new_formula(view, x, out, alpha, beta, options)
        if key is not None and len(known) < _KEPT_FORMULAS:
            known[key] = found
    if (dtype := found[1].operation.dtype).kind == "i":
        for factor in (alpha, beta):
            if not np.iinfo(dtype).min <= factor <= np.iinfo(dtype).max:
                raise InputError(f'The factor {factor} does not fit {dtype}. Give compute_type="float64".')
    return found


def _new_formula(
    view: TensorView, x: DeviceArray, out: DeviceArray | None, alpha: Any, beta: Any, options: ProductOptions
) -> tuple[Contraction, Formula]:
    if options.accumulate and beta != 0:
        raise InputError("accumulate=True stands for beta=1. Give only one of them.")
    shapes = contraction(view.shape, view.transposed, tuple(x.shape))
    check_scaling(alpha, beta, out, shapes.result, accumulate=options.accumulate)
    reads_out = options.accumulate or beta != 0
    if options.semiring != "plus_times" and (alpha != 1 or beta != 0):
        raise InputError("alpha and beta belong to plus_times. Other semirings fold in out with accumulate=True.")
    factors = factor_kinds(alpha, beta)
    types = (view.handle.cut.dtype, x.dtype, None if out is None else out.dtype)
    expression = product_of(transposed=view.transposed, batched=shapes.batched)
    formula = formulate(
        types, factors, options, shapes.columns, reads_out=reads_out, expression=expression, conjugate=view.conjugate
    )
    if formula.operation.algebra and alpha != 1:
        raise InputError(
            'A product of booleans cannot be scaled. Compute it in numbers, as with compute_type="float64".'
        )
    return shapes, formula


def require_distributed_out(out: Any) -> None:
    """Refuses an `out` that cannot take a result that stays on the workers."""
    if not (out is None or isinstance(out, DistArray)):
        raise InputError(f"With a DistArray operand, out must be a DistArray too, not {type(out).__name__}.")


def require_plain_out(out: Any, *, on_gpu: bool) -> None:
    """Refuses an `out` that cannot take a result that every caller gets whole."""
    if out is not None and (isinstance(out, DistArray) or is_gpu_array(out) != on_gpu):
        raise InputError("out must be of the same kind as the result: a NumPy array, a GPU array or a DistArray.")


def check_scaling(alpha: Any, beta: Any, out: Any, result: tuple[int, ...], *, accumulate: bool = False) -> None:
    """Refuses factors that are not numbers, and an `out` that is missing or lacks the shape of the result."""
    if not all(isinstance(factor, Complex) for factor in (alpha, beta)):
        raise InputError(f"alpha and beta must be numbers, not {alpha!r} and {beta!r}.")
    if out is None and (accumulate or beta != 0):
        raise InputError("beta and accumulate take in what out holds, so they need out=.")
    if out is not None and tuple(out.shape) != result:
        raise InputError(f"out has the shape {tuple(out.shape)}, but the product's is {result}.")


def factor_kinds(alpha: complex, beta: complex) -> tuple[complex, ...]:
    """Returns a Python number of the same kind for each factor that can change the type of a product."""
    return tuple(kind(1) for kind, plain in map(_kind, (alpha, beta)) if plain is None or kind is complex)


def _kind(factor: Any) -> tuple[type, int | None]:
    """All that a factor decides about a formula: its kind of number, and whether it is 0 or 1."""
    kind = float if type(factor) is np.float64 else type(factor)
    if kind is not int and kind is not float:
        kind = next((plain for plain, family in _FAMILIES if isinstance(factor, family)), kind)
        if kind not in (int, float, complex):
            return kind, None
    return kind, 0 if factor == 0 else 1 if factor == 1 else None


def _memory_cure(columns: int) -> str:
    if columns > 1:
        return "Multiply fewer columns at a time."
    return "Divide it among more machines: a DistArray as the operand gives one as the result."
