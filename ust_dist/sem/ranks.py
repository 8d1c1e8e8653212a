"""The rank-local functions that a Helmholtz handle runs on an engine. All are collective."""

from collections.abc import Callable
from itertools import pairwise
from numbers import Number
from operator import add, or_
from pathlib import Path
from typing import Any

import numpy as np

from ust_dist import timing
from ust_dist.comm.base import Comm
from ust_dist.comm.calls import checksum
from ust_dist.comm.failures import from_rank_0, raise_on_all_ranks
from ust_dist.elements import paraview, paraview_files, tuning
from ust_dist.elements.fields import evaluate_field
from ust_dist.elements.operator import ElementOperator
from ust_dist.elements.shard import Equation
from ust_dist.errors import ArrayLost, EngineError, InputError
from ust_dist.linalg.csr import building
from ust_dist.linalg.forms import Forms
from ust_dist.linalg.layout import Layout
from ust_dist.linalg.local_shards import LocalShards
from ust_dist.linalg.matrix import Matrix
from ust_dist.linalg.permutation import redivided
from ust_dist.linalg.vector import Vector
from ust_dist.linalg.worker import Worker, WorkerSettings
from ust_dist.shards.building import Recipe
from ust_dist.shards.cuts import assign_shards
from ust_dist.shards.outputs import Output
from ust_dist.shards.store import write_store
from ust_dist.tensor.types import Array, DType

_NOT_REPEATABLE = "cannot be rebuilt on other workers, since one of its functions now gives other values."


def build(
    comm: Comm, equation: Equation, shards: int | None, settings: WorkerSettings
) -> tuple[ElementOperator, Matrix]:
    """The operator, and a tensor without entries that is divided alike."""
    comm.record_call(f"helmholtz({equation}, shards={shards}, {settings})")
    with timing.section(timing.LOADING, calls=1):
        operator = ElementOperator(Worker.open(comm, settings), equation, shards or comm.size)
        empty = Matrix(Forms(LocalShards.empty(operator.worker, operator.layouts[0], operator.dtype)))
        return operator, empty


def rebuild_empty(comm: Comm, bounds: tuple[int, ...], dtype: DType, settings: WorkerSettings) -> Matrix:
    """The tensor that `build` gave, on other workers. Its shards have the same rows."""
    comm.record_call(f"a tensor without entries, in {len(bounds) - 1} shards")
    layout = Layout(bounds, assign_shards([1] * (len(bounds) - 1), comm.size), comm.rank)
    return Matrix(Forms(LocalShards.empty(Worker.open(comm, settings), layout, dtype)))


def rebuild(empty: Matrix, equation: Equation, wanted: int) -> ElementOperator:
    """The operator that `build` gave, with its shards on the ranks that now have those of the empty tensor.

    `wanted` is its `operator_checksum`.
    """
    empty.worker.comm.record_call(f"helmholtz({equation}) like {empty.name}")
    with timing.section(timing.LOADING, calls=1):
        operator = ElementOperator(empty.worker, equation, empty.info.cut.shards, first_shard=empty.info.first_shard)
    is_same = operator_checksum(operator) == wanted
    with raise_on_all_ranks(empty.worker.comm):
        if not is_same:
            raise EngineError(f"The operator {_NOT_REPEATABLE} Make it again.")
    return operator


def with_checksum(function: Callable[..., Vector], *arguments: Any) -> tuple[Vector, int]:
    vector = function(*arguments)
    return vector, vector_checksum(vector)


def rebuild_vector(wanted: int, function: Callable[..., Vector], *arguments: Any) -> Vector:
    """The vector that a function of this module gave. `wanted` is its `vector_checksum`."""
    vector = function(*arguments)
    is_same = vector_checksum(vector) == wanted
    with raise_on_all_ranks(vector.worker.comm):
        if not is_same:
            raise ArrayLost(f"A DistArray {_NOT_REPEATABLE} Compute the array again.")
    return vector


def vector_checksum(vector: Vector) -> int:
    """A checksum of a vector that is divided as an operator is. It does not depend on the workers."""
    layout = vector.layout
    values = vector.download()
    parts = zip(layout.shards, pairwise(layout.local_bounds), strict=True)
    own = sum((2 * number + 1) * checksum(values[start:stop]) for number, (start, stop) in parts)
    return vector.worker.comm.allreduce(own, add)


def operator_checksum(operator: ElementOperator) -> int:
    """A checksum of the operator's diagonal, which depends on the geometry, both coefficients and the boundary."""
    return vector_checksum(operator.vector(operator.diagonal()))


def _at_nodes(operator: ElementOperator, given: Any, what: str, wanted: Array) -> Array:
    """With zeros at the nodes that are not `wanted`. A rank that has none learns the shape and type from the others."""
    comm = operator.worker.comm
    comm.record_call(f"{what} as {given if isinstance(given, Number) else 'values at the nodes'}")
    if isinstance(given, Vector):
        layout = operator.layouts[0]
        if given.layout.rank_bounds != layout.rank_bounds:  # as when another tensor's array has been rebuilt
            given = redivided(given, layout.bounds, layout.first_shard)
        values = given.in_order(None).download()[wanted]
    else:
        with raise_on_all_ranks(comm):
            values = evaluate_field(given, operator.points[:, wanted], what, (0, 3)).T if wanted.any() else np.zeros(0)
    kinds = comm.allreduce({(values.shape[1:], values.dtype.kind == "c")} if len(values) else set(), or_)
    if len({columns for columns, _ in kinds}) > 1:
        raise InputError(f"{what} gives one value on some workers, and three on others.")
    dtype = np.result_type(operator.dtype, np.complex64 if any(is_complex for _, is_complex in kinds) else np.float32)
    whole = np.zeros((len(wanted), *(min(kinds)[0] if kinds else ())), dtype)
    if len(values):
        whole[wanted] = values
    return whole


def interpolate(operator: ElementOperator, function: Any) -> Vector:
    return operator.vector(_at_nodes(operator, function, "The function", np.ones(len(operator.fixed), bool)))


def rhs(operator: ElementOperator, source: Any, boundary: Any) -> Vector:
    f = _at_nodes(operator, source, "The source", ~operator.fixed)
    g = _at_nodes(operator, boundary, "boundary", operator.fixed)
    if not operator.has_boundary and not (np.isscalar(boundary) and boundary == 0):
        raise InputError("The operator has no Dirichlet faces, so it takes no boundary values.")
    if f.ndim == g.ndim and f.shape != g.shape:
        raise InputError(f"The source has {f.shape[1]} columns, but boundary has {g.shape[1]}.")
    total = f.T * operator.mass
    total = total + (operator.lift_boundary(g).T if operator.worker.comm.any(g.any()) else g.T)
    return operator.vector(np.ascontiguousarray(total.T, np.result_type(f, g)))


def coordinates(operator: ElementOperator) -> Vector:
    return operator.vector(operator.points.T.copy())


def mass(operator: ElementOperator) -> Vector:
    return operator.vector(operator.mass.astype(operator.dtype))


def assemble(operator: ElementOperator, store: Path | None, overwrite: bool) -> Matrix:
    worker = operator.worker
    worker.comm.record_call("assemble")
    entries = operator.entries("")
    with raise_on_all_ranks(worker.comm):
        entries = entries.as_type(operator.dtype)
    cut = entries.pattern.distribution.cut(operator.dtype)
    shards = building.shards_of(entries, reorder="none")
    local = LocalShards(worker, cut, operator.layouts[0].first_shard, shards)
    if store:
        write_store(worker.comm, store, local.cut, Recipe(None, worker.device.kind), local.shards, overwrite)
    return Matrix(Forms(local))


def check_export(operator: ElementOperator, output: Output) -> None:
    comm = operator.worker.comm
    from_rank_0(comm, output.check)
    from_rank_0(comm, lambda: paraview_files.check_pieces(output, comm.size))


def export(operator: ElementOperator, output: Output, vectors: dict[str, Vector]) -> None:
    operator.worker.comm.record_call(f"export of {list(vectors)} to {output.path.name}")
    fields = {name: vector.in_order(None).download() for name, vector in vectors.items()}
    paraview.export(operator, output, fields)


def tune(operator: ElementOperator, empty: Matrix, columns: int) -> list[dict[str, Any]]:
    with operator.lock:
        operator.forget_plans()
        empty.release_caches()
        return tuning.tune(operator.worker, [each.group for shard in operator.shards for each in shard.groups], columns)
