"""Algebraic multigrid as a preconditioner: its choices, its V-cycle, and its renewal for new values."""

import copy
import logging
from dataclasses import dataclass
from typing import Self

import numpy as np

from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.linalg.csr.pattern import CsrMatrix
from ust_dist.linalg.operator import LinearOperator
from ust_dist.linalg.plan import Action, Plan
from ust_dist.linalg.vector import Vector
from ust_dist.linalg.workspace import Workspace
from ust_dist.solvers.inspection import is_hermitian
from ust_dist.solvers.multigrid.aggregation import first_aggregation
from ust_dist.solvers.multigrid.classical import Classical
from ust_dist.solvers.multigrid.coarsening import Coarsening, FineLevel
from ust_dist.solvers.multigrid.galerkin import Galerkin, galerkin_product
from ust_dist.solvers.multigrid.levels import Hierarchy, build_hierarchy
from ust_dist.solvers.multigrid.smoothers import SmootherChoice
from ust_dist.solvers.preconditioners.base import PreconditionerOperator, SinglePrecisionPreconditioner
from ust_dist.tensor.types import Array

log = logging.getLogger("ust_dist")

_LEAST_SHRINKING = 0.85


@dataclass(frozen=True)
class AmgOptions:
    """The user's options for multigrid. An option that is None is chosen from the matrix."""

    coarsening: str | None = None
    smoother: str | None = None
    degree: int | None = None
    node_size: int | None = None
    near_null: Vector | None = None


class Amg(PreconditionerOperator):
    """One V-cycle of algebraic multigrid. A row whose diagonal entry is zero gets no correction."""

    def __init__(self, matrix: LinearOperator, options: AmgOptions, *, renewable: bool) -> None:
        """Collective. If `renewable`, the symbolic phases of the Galerkin products are kept for `renewed`."""
        super().__init__(matrix)
        hermitian = is_hermitian(matrix)
        has_nodes = options.near_null is not None or (options.node_size or 1) > 1
        name = options.coarsening or ("aggregation" if hermitian or has_nodes else "classical")
        smoother = options.smoother or ("chebyshev" if hermitian or options.degree else "ilu")
        self._smoother = SmootherChoice(smoother, options.degree, hermitian)
        self._known_rows = _known_rows(matrix)
        self._transfers = list[Galerkin]()
        coarsening: Coarsening = Classical()
        if name == "aggregation":
            coarsening = first_aggregation(matrix, options.near_null, options.node_size or 1)

        def coarsen(level: FineLevel) -> tuple[CsrMatrix, Galerkin] | None:
            nonlocal coarsening
            for prolongator, following in coarsening.prolongators(level):
                if not 0 < prolongator.pattern.shape[1] < _LEAST_SHRINKING * level.rows.layout.extent:
                    return None
                if found := galerkin_product(level.rows.matrix, prolongator, hermitian, coarsening.width):
                    coarsening = following
                    if renewable:
                        self._transfers.append(found[1])
                    return found
            return None

        self._hierarchy = build_hierarchy(matrix, coarsen, self._smoother)
        if matrix.worker.comm.rank == 0:
            nodes = f" of nodes of {options.node_size} unknowns" if (options.node_size or 1) > 1 else ""
            parts = f"{name if name == 'aggregation' else 'classical coarsening'}{nodes}, with the smoother {smoother}"
            log.info("AMG by %s, has %s", parts, _describe(self._hierarchy))

    def renewed(self, matrix: LinearOperator) -> Self | None:
        """The same prolongators, with the coarse matrices and the smoothers of the new values."""
        known = _known_rows(matrix)
        is_alike = is_hermitian(matrix) == self._smoother.hermitian and np.array_equal(known, self._known_rows)
        if not matrix.worker.comm.all(is_alike):
            return None
        transfers = iter(self._transfers)

        def coarsen(level: FineLevel) -> tuple[CsrMatrix, Galerkin] | None:
            galerkin = next(transfers, None)
            return (galerkin.coarse_matrix(level.rows.matrix), galerkin) if galerkin else None

        renewed = copy.copy(self)
        renewed.lock = matrix.lock
        renewed._hierarchy = build_hierarchy(matrix, coarsen, self._smoother, self._hierarchy)
        return renewed

    def with_positive_pivots(self) -> LinearOperator:
        if self.is_negative:
            return super().with_positive_pivots()
        definite = copy.copy(self)
        definite._hierarchy = self._hierarchy.with_positive_pivots()
        return definite

    def in_single_precision(self) -> LinearOperator:
        """A cycle is limited by the bytes that it moves, so this one takes about two thirds of the time."""
        if not self._hierarchy.suits_single_vectors:
            return self

        def narrowed() -> LinearOperator:
            narrow = copy.copy(self)
            narrow._hierarchy = self._hierarchy.in_single_precision()
            return SinglePrecisionPreconditioner(narrow)

        return self.remembered("in single precision", narrowed)

    def bind(self, source: Vector, target: Vector) -> Action:
        return Plan(*self._cycle(0, source, target))

    def _cycle(self, depth: int, source: Vector, target: Vector) -> list[Action]:
        levels, inverse = self._hierarchy.levels, self._hierarchy.inverse
        if inverse and depth == len(levels):
            return [inverse.product(source, target)]
        level = levels[depth]
        workspace = Workspace(source)
        b = workspace.adopt("b", source)
        x = workspace.adopt("x", target)
        (q,) = workspace.vectors("q")
        multiply = level.matrix.product(target, workspace[q])
        actions = level.smoother.steps(workspace, b, x, q, multiply, from_zero=True)
        if (down := level.restriction) and (up := level.prolongator):
            with raise_on_all_ranks(workspace.worker.comm):
                coarse_b = Vector.empty(workspace.worker, down.layouts[0], b.dtype, source.shape[1:])
                coarse_x = coarse_b.like(b.dtype)
            actions += [workspace.fuse("defect", multiply, {q: b - q}), down.product(workspace[q], coarse_b)]
            actions += [*self._cycle(depth + 1, coarse_b, coarse_x), up.product(coarse_x, target, adds=True)]
        return actions + level.smoother.steps(workspace, b, x, q, multiply, from_zero=False)


def _known_rows(matrix: LinearOperator) -> Array:
    known = matrix.known_rows()
    return np.empty(0, np.int64) if known is None else np.flatnonzero(known)


def _describe(hierarchy: Hierarchy) -> str:
    levels = hierarchy.levels
    matrices = [level.matrix for level in levels] + ([hierarchy.inverse] if hierarchy.inverse else [])
    rows = ", ".join(f"{matrix.layouts[0].extent:,}" for matrix in matrices)
    complexity = sum(level.entries for level in levels) / levels[0].entries if levels and levels[0].entries else 1
    return f"levels of {rows} rows, and {complexity:.2f} times the entries, in {hierarchy.dtype}"
