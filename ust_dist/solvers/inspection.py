"""What can be found out about a matrix with a few products."""

import math
from operator import add
from typing import Any

import numpy as np

from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.emit.ir import Expr, cast, select
from ust_dist.emit.steps import SCALAR, Sum, dot, inner, sqrt
from ust_dist.linalg import reductions
from ust_dist.linalg.assembled import AssembledOperator
from ust_dist.linalg.high_order import HighOrderOperator
from ust_dist.linalg.operator import LinearOperator
from ust_dist.linalg.summands import magnitude_of, square_of
from ust_dist.linalg.vector import Vector
from ust_dist.linalg.workspace import Workspace
from ust_dist.tensor.types import Array

_SQUARE_RANGE = 1e-290, 1e290
ANNIHILATES_CONSTANTS = "annihilates constants"
"""The name under which a matrix remembers whether its rows add up to zero."""
_ROW_ROUNDINGS = 2
"""A row of n entries adds up to zero if its sum is within so many times sqrt(n) eps of its sum of magnitudes."""
_CROWDING = 1.25
"""To a scaling, an element is as wide as its order to this power in even cells, as its points crowd at its faces."""
_LEAKAGE_STEPS = 1 << 24
_CUBE_LEAKAGE = 1.5
"""The leakage of a cube with a Dirichlet boundary, times its width."""


def is_hermitian(matrix: LinearOperator) -> bool:
    """Collective. Whether u . A v = A u . v up to rounding, for random u and v. The answer is kept.

    They are scaled by the diagonal, so that a few huge entries cannot hide the rest.
    """
    if "hermitian" not in matrix.properties:
        diagonal = matrix.diagonal_vector()
        noises = [matrix.noise_vector(stream) for stream in (0, 1)]
        with raise_on_all_ranks(matrix.worker.comm):
            size = noises[0].like(SCALAR).fill(1) if diagonal is None else diagonal.mapped(_inverse_root, SCALAR)
            first, second = (each.like(matrix.dtype) for each in noises)
        workspace = Workspace(first)
        u = workspace.adopt("u", first)
        v = workspace.adopt("v", second)
        weight = workspace.adopt("weight", size)
        u_noise = workspace.adopt("u_noise", noises[0])
        v_noise = workspace.adopt("v_noise", noises[1])
        (q,) = workspace.vectors("q")
        one, other = workspace.numbers("one", "other")
        (squared,) = workspace.scalars("squared")
        multiply = [matrix.plain_product(each, workspace[q]) for each in (first, second)]
        sums = {other: inner(u, q), squared: dot(weight * q, weight * q)}
        scale = {u: weight * u_noise, v: weight * v_noise}
        workspace.fuse("probe", scale, multiply[0], {one: inner(q, v)}, multiply[1], sums)()
        (forward,) = workspace.read(one)
        (backward,) = workspace.read(other)
        slack = np.finfo(matrix.dtype).eps ** 0.75 * math.sqrt(workspace.read(squared)[0])
        matrix.properties["hermitian"] = not abs(forward - backward) > slack
        matrix.properties["symmetric"] = not abs(forward.conjugate() - backward) > slack  # u and v are real
    return bool(matrix.properties["hermitian"])


def is_symmetric(matrix: LinearOperator) -> bool:
    """Collective. Whether the matrix equals its plain transpose. The probe is that of `is_hermitian`."""
    hermitian = is_hermitian(matrix)
    return bool(matrix.properties.get("symmetric", hermitian))


def annihilates_constants(matrix: LinearOperator) -> bool:
    """Collective. Whether the entries of every row are known to add up to zero but for rounding."""
    if isinstance(matrix, HighOrderOperator):
        return matrix.known_rows() is None and not on_any_rank(matrix, matrix.reaction() != 0)
    if not isinstance(matrix, AssembledOperator) or not matrix.layouts[0].extent:
        return False
    # Counting the entries takes another kernel, which most matrices are spared.
    return matrix.remembered(
        ANNIHILATES_CONSTANTS,
        lambda: rows_add_to_zero(matrix, counted=False) and rows_add_to_zero(matrix, counted=True),
    )


def rows_add_to_zero(matrix: AssembledOperator, *, counted: bool) -> bool:
    """Collective. Unless their entries are `counted`, all rows are allowed the rounding of a full one."""
    sizes = matrix.row_size_vector()
    with raise_on_all_ranks(matrix.worker.comm):
        ones = sizes.like(matrix.dtype).fill(1)
        counts = None if counted else sizes.like(SCALAR).fill(matrix.layouts[1].extent)
    workspace = Workspace(ones)
    (total,) = workspace.vectors("row_sum")
    matrix.plain_product(ones, workspace[total])()
    size = workspace.adopt("row_size", sizes)
    count = workspace.adopt("row_count", counts or matrix.row_count_vector())
    limit = (_ROW_ROUNDINGS * float(np.finfo(matrix.dtype).eps)) ** 2 * count
    excess = select(size.equals(0) | ((total / size).abs2() <= limit), cast(0, SCALAR), 1)  # NaN is an excess too
    return not _occur(workspace, "count_row_sums", excess > 0)[0]


def leakage(matrix: AssembledOperator) -> float:
    """Collective. The mean root of each row's sum over its size. For diffusion it is about 1 over the domain's width.

    Its square estimates the least eigenvalue of the matrix over its diagonal, whether that is set by a boundary or by a
    reaction term. The mean is weighted by the rows' sizes if that makes it less, since lone vertices have no say.
    """
    sizes = matrix.row_size_vector()
    with raise_on_all_ranks(matrix.worker.comm):
        ones = sizes.like(matrix.dtype).fill(1)
    workspace = Workspace(ones)
    (total,) = workspace.vectors("row_sum")
    size = workspace.adopt("row_size", sizes)
    root = select(size > 0, sqrt(sqrt((total / size).abs2())), 0)
    means = workspace.scalars("plain", "weighted", "total_size")
    sums = {mean: Sum(SCALAR, term) for mean, term in zip(means, (root, size * root, size), strict=True)}
    workspace.fuse("leakage", matrix.plain_product(ones, workspace[total]), sums)()
    plain, weighted, total_size = (float(workspace.read(mean)[0]) for mean in means)
    return min(plain / matrix.layouts[0].extent, weighted / total_size) if total_size > 0 else 1.0


def element_leakage(matrix: HighOrderOperator) -> float:
    """Collective. As `leakage`, for elements that are taken to fill a cube. The diagonal is half of a row's size.

    It needs no kernel, which a node might be unable to compile. Its terms are whole numbers, so their order is free.
    """
    with raise_on_all_ranks(matrix.worker.comm), np.errstate(all="ignore"):
        share = np.nan_to_num(matrix.reaction() / matrix.diagonal() / 2).clip(0, 1)
        own = int((np.sqrt(share) * _LEAKAGE_STEPS).astype(np.int64).sum())
    by_reaction = matrix.worker.comm.allreduce(own, add) / _LEAKAGE_STEPS / matrix.layouts[0].extent
    elements, order = matrix.discretisation
    width = math.cbrt(elements) * order**_CROWDING
    return math.hypot(by_reaction, _CUBE_LEAKAGE / width)


def may_be_definite(matrix: LinearOperator) -> bool:
    """Collective. Whether the matrix is Hermitian, and its diagonal has one sign."""
    return diagonal_signs(matrix) in ({1}, {-1}) and is_hermitian(matrix)


def extremes(matrix: LinearOperator, values: Array) -> tuple[float, float]:
    """Collective. The least positive and the largest of all ranks' values. The largest is NaN if any value is."""
    own = values.min(initial=np.inf, where=values > 0), values.max(initial=0)
    negated_least, largest = reductions.over_ranks(matrix.worker, np.array([-own[0], own[1]], float), np.maximum)
    return -float(negated_least), float(largest)


def _inverse_root(value: Any) -> Any:
    return 1.0 if value == 0 else 1 / np.sqrt(abs(value * np.float64(1)))


def _infinity_unless_positive(value: Any) -> Any:
    return value if value > 0 else np.inf


def vector_extremes(values: Vector) -> tuple[float, float]:
    """Collective. As `extremes`, for values on the device that are not negative."""
    if not values.layout.extent:
        return np.inf, 0.0
    with raise_on_all_ranks(values.worker.comm):
        positive = values.mapped(_infinity_unless_positive, values.dtype)
    return float(reductions.extreme(positive, None, np.minimum)), float(reductions.extreme(values, None, np.maximum))


def has_pivots_below(matrix: LinearOperator, share: float, sizes: Vector) -> bool:
    """Collective. Whether some diagonal entry is known to be smaller than this share of its row's size."""
    if (diagonal := matrix.diagonal_vector()) is None:
        return False
    with raise_on_all_ranks(matrix.worker.comm):
        pivots = diagonal.mapped(abs, SCALAR)
    workspace = Workspace(sizes)
    is_weak = workspace.adopt("pivot", pivots) < share * workspace.adopt("row_size", sizes)
    return _occur(workspace, "count_weak_pivots", is_weak)[0]


def _occur(workspace: Workspace, name: str, *conditions: Expr) -> list[bool]:
    """Collective. Whether each condition holds in some row."""
    counts = workspace.scalars(*(f"count{number}" for number in range(len(conditions))))
    sums = {count: Sum(SCALAR, cast(condition, SCALAR)) for count, condition in zip(counts, conditions, strict=True)}
    workspace.fuse(name, sums)()
    return [bool(workspace.read(count)[0]) for count in counts]


def on_any_rank(matrix: LinearOperator, mask: Array) -> bool:
    """Collective. Whether any rank's mask marks something."""
    return matrix.worker.comm.any(mask.any())


def column_lengths(matrix: LinearOperator) -> Array | None:
    """Collective. The 2-norms of this rank's columns, if the entries are stored.

    Where the squares would overflow or vanish, the 1-norm stands in.
    """

    def compute() -> Array | None:
        if (squares := matrix.entry_sums(square_of, axis=1)) is None:
            return None
        in_range = (squares > _SQUARE_RANGE[0]) & (squares < _SQUARE_RANGE[1])
        sums = matrix.entry_sums(magnitude_of, axis=1) if on_any_rank(matrix, ~in_range) else None
        return np.sqrt(squares) if sums is None else np.where(in_range, np.sqrt(squares), sums)

    return matrix.remembered("column lengths", compute)


def diagonal_signs(matrix: LinearOperator) -> set[int] | None:
    """Collective. Which of -1, 0 and 1 occur, if the diagonal is known. An imaginary entry counts as both signs.

    Rows that are known to hold nothing else are left out, since they do not take part in the iteration.
    """
    return matrix.remembered("diagonal signs", lambda: _diagonal_signs(matrix))


def _diagonal_signs(matrix: LinearOperator) -> set[int] | None:
    if (vector := matrix.diagonal_vector()) is None:
        return None
    workspace = Workspace(vector)
    diagonal = workspace.adopt("diagonal", vector)
    nonzero = diagonal.real.differs(0) | diagonal.imag.differs(0)
    zero = diagonal.real.equals(0) & diagonal.imag.equals(0)
    conditions = [(diagonal.real <= 0) & nonzero, zero, (diagonal.real >= 0) & nonzero]
    if (known := matrix.known_rows()) is not None:
        takes_part = workspace.constant("takes_part", ~known)
        conditions = [takes_part & condition for condition in conditions]
    occurring = _occur(workspace, "count_signs", *conditions)
    return {sign for sign, occurs in zip((-1, 0, 1), occurring, strict=True) if occurs}
