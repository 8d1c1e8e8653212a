"""Multigrid over polynomial orders, or p-multigrid, with algebraic multigrid below the lowest order."""

import copy
import logging
from dataclasses import dataclass, replace

from ust_dist.comm.failures import can_recover_from, raise_on_all_ranks
from ust_dist.emit.ir import select
from ust_dist.errors import InputError
from ust_dist.linalg.high_order import HighOrderOperator, Transfer
from ust_dist.linalg.operator import LinearOperator
from ust_dist.linalg.plan import Action, Plan
from ust_dist.linalg.vector import Vector
from ust_dist.linalg.workspace import Workspace
from ust_dist.solvers.multigrid.amg import Amg, AmgOptions
from ust_dist.solvers.preconditioners.base import PreconditionerOperator
from ust_dist.solvers.preconditioners.chebyshev import ChebyshevSmoother
from ust_dist.solvers.preconditioners.jacobi import pseudoinverse_diagonal
from ust_dist.solvers.preconditioners.spectrum import largest_eigenvalue

log = logging.getLogger("ust_dist")

_DEGREE = 3
_SPAN = 20
"""The smoother damps the eigenvalues from the largest down to the largest divided by this number."""
_LANCZOS_STEPS = 15


@dataclass(frozen=True)
class _Level:
    """One polynomial order, with the next lower one and the interpolation from there."""

    matrix: HighOrderOperator
    smoother: ChebyshevSmoother
    coarse: HighOrderOperator
    transfer: Transfer


class PMultigrid(PreconditionerOperator):
    """One V-cycle over falling polynomial orders. Only the lowest order is assembled.

    The same smoother runs before and after each correction, so the cycle is symmetric and positive definite.
    """

    def __init__(self, matrix: HighOrderOperator, options: AmgOptions) -> None:
        """Collective. A `degree` is that of every level's smoother."""
        super().__init__(matrix)
        self._levels = list[_Level]()
        while found := _coarsen(matrix):
            inverse = pseudoinverse_diagonal(matrix)
            largest = largest_eigenvalue(matrix, inverse, hermitian=True, steps=_LANCZOS_STEPS) or 1.0
            smoother = ChebyshevSmoother(inverse, largest, _SPAN, options.degree or _DEGREE)
            self._levels.append(_Level(matrix, smoother, *found))
            matrix = found[0]
        if self.worker.comm.rank == 0:
            orders = [each.discretisation.order for each in (*(level.matrix for level in self._levels), matrix)]
            log.info("Multigrid over the polynomial orders %s, with AMG on the last", ", ".join(map(str, orders)))
        self._lowest: LinearOperator = Amg(matrix, options, renewable=False)

    def with_positive_pivots(self) -> LinearOperator:
        if self.is_negative:
            return super().with_positive_pivots()
        definite = copy.copy(self)
        definite._levels = [replace(level, smoother=level.smoother.with_positive_pivots()) for level in self._levels]
        definite._lowest = self._lowest.with_positive_pivots()
        return definite

    def bind(self, source: Vector, target: Vector) -> Action:
        return Plan(*self._cycle(0, source, target))

    def _cycle(self, depth: int, source: Vector, target: Vector) -> list[Action]:
        if depth == len(self._levels):
            return [self._lowest.product(source, target)]
        level = self._levels[depth]
        workspace = Workspace(source)
        b = workspace.adopt("b", source)
        x = workspace.adopt("x", target)
        (q,) = workspace.vectors("q")
        with raise_on_all_ranks(self.worker.comm):
            coarse_b = Vector.empty(self.worker, level.coarse.layouts[0], source.dtype, source.shape[1:])
            coarse_x = coarse_b.like(source.dtype)
        multiply = level.matrix.product(target, workspace[q])
        return [
            *level.smoother.steps(workspace, b, x, q, multiply, from_zero=True),
            workspace.fuse("defect", multiply, {q: b - q}),
            level.transfer.bind_restriction(workspace[q], coarse_b),
            _bind_clearing_of_known_rows(level.coarse, coarse_b),
            *self._cycle(depth + 1, coarse_b, coarse_x),
            level.transfer.bind_prolongation(coarse_x, target),
            *level.smoother.steps(workspace, b, x, q, multiply, from_zero=False),
        ]


def _coarsen(matrix: HighOrderOperator) -> tuple[HighOrderOperator, Transfer] | None:
    """The next level, unless the order is 1 or the next one is too low to follow the elements' curves."""
    order = matrix.discretisation.order
    if order == 1:
        return None
    try:
        return matrix.coarsened(order // 2)
    except InputError as error:
        comm = matrix.worker.comm
        if not can_recover_from(comm, error):
            raise
        if comm.rank == 0:
            log.info("Multigrid has no level of order %d: %s", order // 2, error)
        return None


def _bind_clearing_of_known_rows(matrix: LinearOperator, defect: Vector) -> Action:
    """Boundary values need no correction. Their rows are coupled to no others, so a zero defect gives none."""
    if (known := matrix.known_rows()) is None:
        return Plan()
    workspace = Workspace(defect)
    b = workspace.adopt("b", defect)
    return workspace.fuse("clear_known_rows", {b: select(workspace.constant("is_free", ~known), b, 0)})
