"""Evaluates index expressions on a distributed tensor, as it is packed or as CSR. All is collective.

The function gives an entry's term, from its value if it has a parameter for that, and from the operands' elements. An
operand that is None stands for the index itself.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.devices.base import DeviceArray
from ust_dist.emit.frontend import KernelCall
from ust_dist.emit.indices import COLUMNS, IndexExpression
from ust_dist.emit.lowering.entries import stored_slots
from ust_dist.emit.lowering.expressions import FIXED_COLUMNS, Evaluation, evaluation_kernel
from ust_dist.emit.product import Nest, Operation, Product
from ust_dist.emit.tracing import Function
from ust_dist.emit.walk import extent_names
from ust_dist.linalg import division
from ust_dist.linalg.block import DeviceBlock
from ust_dist.linalg.csr import arrays
from ust_dist.linalg.csr.ghosts import coordinates_along, references
from ust_dist.linalg.csr.pattern import CsrMatrix, Pattern
from ust_dist.linalg.forms import Forms
from ust_dist.linalg.halo import GhostUpdate
from ust_dist.linalg.local_shards import LocalShards
from ust_dist.linalg.vector import Vector
from ust_dist.tensor.format import Structure, dimension_names
from ust_dist.tensor.parser import parse
from ust_dist.tensor.types import DType

_BY_ROWS = Nest(1, 1, (), frozenset())


def with_terms(
    forms: Forms, expression: IndexExpression, function: Function, operands: Sequence[Vector | None], dtype: DType
) -> Forms:
    """A tensor of this type with the same pattern, whose values are the terms.

    A packed matrix gives a packed result, unless some of its entries have no slots of their own.
    """
    evaluation = _evaluation(expression, function, operands, dtype)
    local = forms.entries
    vectors = [each for each in operands if each]
    if isinstance(local, LocalShards) and len(local.cut.shape) == 2 and len(vectors) == len(operands):
        has_images = any(block.storage.structure.symmetric for block in local.all_blocks)
        if not forms.worker.comm.any(has_images):
            with local.lock:
                forms.packing(local)
                return forms.with_values(_on_packed(evaluation, local, vectors))
    if not evaluation.reads_values:
        pattern = forms.pattern()
        return Forms(CsrMatrix(pattern, _on_csr(evaluation, pattern, None, operands), dtype))
    a = forms.csr()
    return Forms(replace(a, values=_on_csr(evaluation, a.pattern, a, operands), dtype=dtype))


def row_sums(a: CsrMatrix, expression: IndexExpression, function: Function, operands: Sequence[Vector]) -> Vector:
    """The dense result, of the function's type, that has a row for each index of the tensor's first dimension."""
    dtype = function.body.dtype
    rows = _on_csr(_evaluation(expression, function, operands, dtype), a.pattern, a, operands)
    shape = (len(a.pattern.rows), *operands[0].shape[1:])
    return Vector(a.worker, a.pattern.distribution.rows, rows.reshape(shape), dtype)


def _columns(operands: Sequence[Vector | None]) -> int:
    return next((each.columns for each in operands if each), 1)


def _evaluation(
    expression: IndexExpression, function: Function, operands: Sequence[Vector | None], dtype: DType
) -> Evaluation:
    columns = _columns(operands)
    is_fixed = columns in FIXED_COLUMNS or COLUMNS not in "".join(expression.operands)
    types = tuple(each.dtype if each else None for each in operands)
    return Evaluation(expression, function, types, dtype, columns if is_fixed else None)


def _on_packed(evaluation: Evaluation, local: LocalShards, operands: Sequence[Vector]) -> LocalShards:
    axes = [evaluation.expression.dimensions(indices, 2)[0] for indices in evaluation.expression.operands]
    parts = [_shard_parts(local, axis, vector) for axis, vector in zip(axes, operands, strict=True)]
    results = []
    with raise_on_all_ranks(local.worker.comm):
        for index, shard in enumerate(local.shards_without_values):
            for stored, block in zip(shard.blocks, local.blocks[index], strict=True):
                dense = [each[index][stored.ghost[axis]] for axis, each in zip(axes, parts, strict=True)]
                results.append(_on_block(evaluation, block, dense, _columns(operands)))
    return local.with_blocks(results, evaluation.result, None if evaluation.reads_values else False)


def _shard_parts(local: LocalShards, axis: int, vector: Vector) -> list[tuple[DeviceArray, DeviceArray]]:
    """Each shard's own rows of an operand, and its ghost rows."""
    vector = vector.in_order(local.order)
    update = GhostUpdate.completed(local.halos[axis], vector)
    bounds = local.layouts[axis].local_bounds
    return [(vector.array[bounds[n] : bounds[n + 1]], ghosts) for n, ghosts in enumerate(update.shard_ghosts)]


def _on_block(evaluation: Evaluation, block: DeviceBlock, dense: Sequence[DeviceArray], columns: int) -> DeviceBlock:
    worker = block.worker
    storage = block.storage
    result = arrays.new_values(worker, storage.slots, evaluation.result)
    if storage.slots > storage.nnz:
        arrays.fill(worker, result, evaluation.result, 0)
    product, nest = stored_slots(storage, worker.device.kind, with_values=evaluation.reads_values)
    sizes = division.walk_sizes(product, storage, nest)
    arguments = {**block.arrays, **sizes}
    arguments |= {f"x{number}": array for number, array in enumerate(dense)}
    arguments |= {"result": result, "columns": columns}
    call = KernelCall(evaluation_kernel(evaluation, product, nest), arguments | evaluation.function.arguments)
    worker.launch(call, sizes["tasks"], storage.slots * columns)
    return block.with_values(result, evaluation.result)


def _on_csr(
    evaluation: Evaluation, pattern: Pattern, a: CsrMatrix | None, operands: Sequence[Vector | None]
) -> DeviceArray:
    """The rows are walked as a format in which an entry has a coordinate for each operand that needs one."""
    worker = pattern.worker
    expression = evaluation.expression
    rows = len(pattern.rows)
    columns = _columns(operands)
    stored = {"pos1": pattern.pos, "crd1": pattern.crd}
    arguments: dict[str, Any] = {"tasks": rows, "slots": pattern.entries, "columns": columns}
    letters = expression.tensor[0]
    for number, (indices, vector) in enumerate(zip(expression.operands, operands, strict=True)):
        dimension = expression.tensor.index(indices[0])
        arguments[f"first{number}"] = 0 if dimension else pattern.rows.start
        if dimension:
            stored[f"crd{len(letters)}"], arguments[f"x{number}"] = _coordinates_and_rows(pattern, dimension, vector)
            letters += indices[0]
        elif vector:
            arguments[f"x{number}"] = vector.in_order(None).array
    letters = letters.ljust(2, "_")
    walked = replace(expression, tensor=letters, result=letters if expression.keeps_pattern else expression.result)
    types = [(name, array.dtype) for name, array in stored.items()]
    if a:
        types.append(("values", a.dtype))
        stored["values"] = a.values
    product = Product(Operation(evaluation.result), _rows_of_coordinates(len(letters)), tuple(types), frozenset())
    kernel = evaluation_kernel(replace(evaluation, expression=walked), product, _BY_ROWS)
    with raise_on_all_ranks(worker.comm):
        if expression.keeps_pattern:
            result = arrays.new_values(worker, pattern.entries, evaluation.result)
        else:
            result = worker.device.empty((rows, columns), evaluation.result)
        arguments |= dict.fromkeys(extent_names(len(letters)), rows)  # the walk reads only the first
        arguments |= {**stored, **evaluation.function.arguments, "result": result}
        worker.launch(KernelCall(kernel, arguments), rows, (rows + pattern.entries) * columns)
    return result


def _coordinates_and_rows(pattern: Pattern, dimension: int, vector: Vector | None) -> tuple[DeviceArray, DeviceArray]:
    """For each entry its row of an operand, and those rows. With no operand, each entry's index and None."""
    if vector is None:
        with raise_on_all_ranks(pattern.worker.comm):
            return coordinates_along(pattern, dimension), None
    found = references(pattern, dimension, vector.layout)
    return found.index, found.with_ghosts(vector)


@cache
def _rows_of_coordinates(ndim: int) -> Structure:
    """CSR, or with more dimensions a list of coordinates for each row."""
    names = dimension_names(ndim)
    kinds = ["dense", "compressed" if ndim == 2 else "compressed(nonunique)", *["singleton"] * (ndim - 2)]
    levels = ", ".join(f"{name}: {kind}" for name, kind in zip(names, kinds, strict=True))
    return parse(f"({', '.join(names)}) -> ({levels})")
