"""What a known null space changes in a solve: its preconditioner, its right-hand sides and its iterates."""

import numpy as np

from ust_dist import timing
from ust_dist.emit.ir import Expr, Load
from ust_dist.linalg.operator import LinearOperator
from ust_dist.linalg.plan import Action, Plan
from ust_dist.linalg.vector import Vector
from ust_dist.linalg.workspace import StepPart, Workspace
from ust_dist.solvers.advice import Incompatibility
from ust_dist.solvers.norms import Residuals
from ust_dist.solvers.null_space import Basis, NullSpace, Projection
from ust_dist.solvers.preconditioners.base import Scaling
from ust_dist.solvers.problem import Problem
from ust_dist.solvers.rounding import LOW_FLOOR
from ust_dist.solvers.settings import SUCCESSES
from ust_dist.tensor.types import Array


class ProjectedPreconditioner(LinearOperator):
    """A preconditioner whose results have no null component.

    For a Hermitian matrix it also removes the null component of its operand, in place. Methods precondition only
    vectors in the matrix's range, so that is mere rounding. But no iteration could reduce it, and it would add up.
    """

    def __init__(self, inner: LinearOperator, matrix: LinearOperator, basis: Basis, *, hermitian: bool) -> None:
        super().__init__(matrix.worker, matrix.layouts, matrix.dtype, order=matrix.order, batches=matrix.batches)
        self._inner = inner
        self._basis = basis
        self._hermitian = hermitian

    def product(self, x: Vector, y: Vector, *, adjoint: bool = False) -> Action:
        assert not adjoint, "no method applies a preconditioner's adjoint"
        workspace = Workspace(x, self.batches)
        r = workspace.adopt("r", x)
        z = workspace.adopt("z", y)
        inner = self._inner
        apply: StepPart = {z: inner.fused(workspace)(r)} if isinstance(inner, Scaling) else inner.product(x, y)
        q = self._basis.symbols(workspace)
        projections = [Projection(workspace, q, z)]
        if self._hermitian:
            projections.append(Projection(workspace, q, r, is_residual=True))
        measure = workspace.fuse("measure_null_parts", apply, *q.for_all(*(each.measure() for each in projections)))
        subtract = workspace.fuse("subtract_null_parts", *q.for_all(*(each.subtract() for each in projections)))
        return Plan(measure, subtract, kind=timing.PRECONDITIONER)


class SingularSystems:
    """Keeps the iterates out of the null space, and gives the methods a right-hand side that they can match.

    That needs the left null space, which is known only for a Hermitian matrix. Every method is collective, and every
    array has an element for each system.
    """

    incompatible: Array
    """The norm of the part of b that was removed, relative to b. It is 0 where the tolerance has room for that part."""
    _reported: Array
    """The same for the user: in the plain norm, unless it exceeds the tolerance only with equilibrated rows."""
    is_only_obstacle: Array
    """Marks the systems that have converged for the rest of b, and fail only because of that part."""

    def __init__(self, problem: Problem, null_space: NullSpace) -> None:
        self._problem = problem
        self._workspace = problem.workspace
        self._is_constant = not null_space.is_given
        self._eps = float(np.finfo(problem.workspace.dtype).eps)
        # The steps' scalars are no part of a checkpoint, so they get a workspace of their own.
        self._own = own = Workspace(problem.workspace[problem.x], problem.matrix.batches)
        self._chosen, self._scale = own.scalars("chosen", "scale")
        kept = None
        if problem.guess is not None and not null_space.is_given:  # the user may rely on the level of x0
            kept = self._scale * own.adopt("guess", problem.workspace[problem.guess])
        self._project_x = self._bind_projection(null_space.orthonormal, problem.x, kept)
        self._project_b: list[Action] = []
        """Orthogonally, and if the rows are uneven also at the expense of the heavy ones."""
        if problem.iterated_b is not problem.given_b:
            b = own.adopt("b", problem.workspace[problem.iterated_b])
            given = own.adopt("given_b", problem.workspace[problem.given_b])
            bases = dict.fromkeys([null_space.orthonormal, null_space.balanced])
            self._project_b = [self._bind_projection(basis, problem.iterated_b, is_residual=True) for basis in bases]
            self._take_complement = own.fuse("take_complement", {b: given - b})

    def _bind_projection(
        self, basis: Basis, target: Load, kept: Expr | None = None, *, is_residual: bool = False
    ) -> Action:
        """Gives the target the null component of `kept`. It runs twice, since a large one leaves its rounding."""
        workspace = self._own.fork()
        vector = workspace.adopt("vector", self._workspace[target])
        measured = vector if kept is None else vector - kept
        q = basis.symbols(workspace)
        projection = Projection(workspace, q, vector, is_residual=is_residual)
        measure = workspace.fuse("measure_null_part", *q.for_all(projection.measure(measured)))
        subtract = workspace.fuse("subtract_null_part", *q.for_all(projection.subtract()), when=self._chosen > 0)
        return Plan(measure, subtract, measure, subtract)

    def project(self, systems: Array) -> None:
        """Removes the null component of x in these systems."""
        self._own.write(self._chosen, systems & ~self._problem.is_zero)
        self._own.write(self._scale, self._problem.scale())
        self._project_x()

    def restore_rhs(self) -> None:
        """Lets the problem see b as it was given."""
        self._workspace[self._problem.iterated_b].assign(self._workspace[self._problem.given_b])

    def prepare(self, tolerance: Array) -> Array:
        """Follows `Problem.prepare`. Returns the tolerances for what is left of b, which are still relative to b.

        A part that the tolerance has room for is taken out of that. Otherwise the solve cannot converge, and goes on
        until it has the least-squares solution.
        """
        problem, workspace = self._problem, self._workspace
        self.incompatible = self._reported = np.zeros(workspace.systems)
        self.is_only_obstacle = ~workspace.all_systems
        if self._project_b:
            problem.multiply_x(np.zeros(workspace.systems))
            removed = self._remove_null_part(tolerance)
            fits = removed.error < tolerance
            self.incompatible = np.where(fits, 0, removed.error)
            self._reported = np.where(removed.plain > tolerance, removed.plain, self.incompatible)
            # The parts of a residual are orthogonal only in the plain norm.
            even = problem.norms.interior is None
            room = np.sqrt(abs(tolerance**2 - removed.error**2)) if even else tolerance - removed.error
            if workspace.any(~fits):
                for_the_rest = np.maximum(tolerance * problem.residuals().error, self._eps)
                room = np.where(fits, room, np.minimum(tolerance, for_the_rest))
            tolerance = room
            problem.reset(workspace.all_systems)
        self.project(workspace.all_systems)
        return tolerance

    def _remove_null_part(self, tolerance: Array) -> Residuals:
        """Makes b compatible, and returns the norms of what that removes. x must be 0.

        A part that is negligible beside heavy rows may be large for the light ones. The heavy rows then take it.
        """
        workspace = self._workspace
        balanced = ~workspace.all_systems
        removed = self._measure_null_part(balanced)
        if len(self._project_b) > 1 and workspace.any(removed.error > tolerance / 2):
            other = self._measure_null_part(workspace.all_systems)
            acceptable = other.error < np.maximum(tolerance, LOW_FLOOR * self._eps)
            balanced = acceptable & (other.error < removed.error) & (removed.error > tolerance / 2)
            removed = Residuals(*np.where(balanced, other, removed))
        self._make_compatible(balanced)
        return removed

    def _measure_null_part(self, balanced: Array) -> Residuals:
        self._make_compatible(balanced)
        self._take_complement()
        return self._problem.residuals()

    def incompatibility(self, reasons: Array) -> Incompatibility | None:
        """That of the first system that has failed, if it has one. The `reasons` are those of all ranks' systems."""
        failed = np.flatnonzero(~np.isin(reasons, SUCCESSES))
        share = float(self._workspace.of_all_systems(self._reported)[failed[0]]) if len(failed) else 0
        if share <= self._eps:
            return None
        solved = self._workspace.of_all_systems(self.is_only_obstacle)[failed[0]]
        return Incompatibility(share, self._is_constant, bool(solved))

    def _make_compatible(self, balanced: Array) -> None:
        self.restore_rhs()
        for project, systems in zip(self._project_b, (~balanced, balanced), strict=False):
            if self._workspace.any(systems):
                self._own.write(self._chosen, systems)
                project()

    def given_residuals(self, iterated: Residuals) -> Residuals:
        """The residuals for b as it was given. No method can go on afterwards."""
        if not self._project_b:
            return iterated
        self.restore_rhs()
        return self._problem.residuals()
