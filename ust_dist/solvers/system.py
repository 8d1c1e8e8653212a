"""What a method is given, and what it gives back."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ust_dist import timing
from ust_dist.cached import cached_property
from ust_dist.emit.ir import Expr, Load, lift, maximum, select
from ust_dist.emit.steps import Assignments, Sum, dot, inner
from ust_dist.linalg.operator import LinearOperator
from ust_dist.linalg.plan import Action, Plan
from ust_dist.linalg.summands import magnitude_of
from ust_dist.linalg.workspace import StepPart, Workspace
from ust_dist.solvers.iteration import Iteration, Stop
from ust_dist.solvers.monitor import Limits, Monitor
from ust_dist.solvers.norms import Norms
from ust_dist.solvers.preconditioners.base import Scaling
from ust_dist.solvers.problem import Problem
from ust_dist.tensor.types import Array


@dataclass(frozen=True)
class System:
    """The linear systems as a Krylov method sees them: vectors, products, inner products and the stopping test.

    Whenever a method starts, r = b - A x. It updates x, and may spoil r.
    """

    workspace: Workspace
    problem: Problem
    preconditioner: LinearOperator
    iteration: Iteration
    monitor: Monitor
    rows: int
    """The number of rows of one system."""
    restart: int
    is_strong: bool
    """Whether the preconditioner is more than a scaling."""

    @property
    def x(self) -> Load:
        return self.problem.x

    @property
    def r(self) -> Load:
        return self.problem.r

    @property
    def norms(self) -> Norms:
        return self.problem.norms

    @property
    def oblique_patience(self) -> int:
        """The iterations for which the residual of a method that minimises nothing, such as BiCGStab, may not fall."""
        return min(100 + 2 * self.rows, 1000 + 10 * math.isqrt(self.rows))

    def symmetric_dot(self, left: Expr, right: Expr) -> Sum:
        """The real part of the inner product in which the matrix is Hermitian."""
        return dot(left, self.norms.symmetric(right))

    def bilinear(self, left: Expr, right: Expr) -> Sum:
        """The sum of left * right with no complex conjugate, in which a complex symmetric matrix is self-adjoint."""
        return inner(left.conj(), self.norms.symmetric(right))

    def inner(self, left: Expr, right: Expr) -> Sum:
        """The inner product of two residuals in the equilibrated system."""
        return inner(self.norms.equilibrated(left), self.norms.equilibrated(right))

    def squared_norm(self, vector: Expr) -> Sum:
        """The inner product of a residual with itself."""
        return dot(self.norms.equilibrated(vector), self.norms.equilibrated(vector))

    def column_sizes(self) -> Load | None:
        """The sums of the magnitudes in the equilibrated matrix's columns, if the preconditioner is strong."""
        if not self.is_strong:
            return None
        matrix = self.problem.matrix
        weights = self.norms.equilibration.weights
        sums = matrix.remembered("column sizes", lambda: matrix.entry_sums(magnitude_of, weights, axis=1))
        return None if sums is None else self.workspace.constant("column_size", sums)

    def limits(self, rise: float, patience: int) -> Limits:
        """The factor by which the method's residual may rise, and the iterations for which it may fail to fall."""
        (squared_rise,) = self.workspace.scalars("most_squared_rise", initial=rise**2)
        return Limits(squared_rise, *self.workspace.scalars("patience", initial=patience))

    def limits_of_cg(self) -> Limits:
        """The limits for conjugate gradients.

        On a definite matrix, the residual rises by at most the root of the condition number, and exact arithmetic
        would end within `rows` iterations. Without symmetry, CG either gains at once or never does.
        """
        eps = float(np.finfo(self.workspace.dtype).eps)
        if self.norms.equilibration.hermitian:
            return self.limits(eps**-0.5, 1000 + 4 * self.rows)
        return self.limits(eps**-0.25, 100 + math.isqrt(self.rows))

    def watch_curvature(self, curvature: Expr, rz: Expr, beta: Expr) -> list[Assignments]:
        """Stops CG once its direction p is a null vector to rounding, along which x would blow up.

        The `curvature` is p . A p. The squared length of p, in the preconditioner's norm, has a scalar recurrence.
        """
        length, largest = self.workspace.scalars("squared_direction", "largest_quotient")
        quotient = select(curvature / length > 0, curvature / length, 0 - curvature / length)
        return [
            {length: rz + beta * beta * length, largest: maximum(quotient, largest)},
            self.iteration.stop_if(quotient < float(np.finfo(self.workspace.dtype).eps) * largest, Stop.DIVERGED),
        ]

    def step(self, name: str, *parts: StepPart, meanwhile: Action | None = None) -> Plan:
        """Binds a step that acts on the systems that are running."""
        iteration = self.iteration
        return self.workspace.fuse(
            name, *parts, when=iteration.running, meanwhile=meanwhile, guard=iteration.unless_stopped
        )

    def product(self, source: Load, into: Load, *, adjoint: bool = False) -> Action:
        return self.problem.matrix.product(self.workspace[source], self.workspace[into], adjoint=adjoint)

    def product_with_dot(self, source: Load, into: Load) -> Action:
        """For a step whose next part sums symmetric_dot(source, into), and does nothing else to vectors."""
        if self.norms.symmetrized:
            return self.product(source, into)
        return self.problem.matrix.product_with_dot(self.workspace[source], self.workspace[into])

    def precondition(self, source: Load, into: Load) -> StepPart:
        if self._scaled:
            return {into: self._scaled(source)}
        action = self.preconditioner.product(self.workspace[source], self.workspace[into])
        return Plan(action, kind=timing.PRECONDITIONER)

    def preconditioned(self, source: Load) -> tuple[Expr, StepPart]:
        """The preconditioned vector, and the part of a step that brings it up to date. A scaling needs no vector."""
        if self._scaled:
            return self._scaled(source), {}
        (result,) = self.workspace.vectors(f"preconditioned_{source.buffer.name}", like=source, state=False)
        return result, self.precondition(source, result)

    def column_factor(self) -> Expr | None:
        """The factor by which a preconditioner of least squares scales each column, or None if it is the identity."""
        assert self._scaled is not None
        one = lift(1, np.finfo(self.workspace.dtype).dtype)
        factor = self._scaled(one)
        return None if factor is one else factor

    @cached_property
    def _scaled(self) -> Callable[[Expr], Expr] | None:
        given = self.preconditioner
        return given.fused(self.workspace) if isinstance(given, Scaling) else None


@dataclass(frozen=True)
class LeastSquaresTests:
    """What a least-squares method can tell of each system from its true residual, which is in r."""

    optimality: Callable[[], Array]
    """How far the residual is from being orthogonal to the columns."""
    is_resolved: Callable[[], Array]
    """After `optimality`, whether rounding in the heavy rows leaves the light ones several digits."""


@dataclass(frozen=True)
class Method:
    """A Krylov method, bound to a system."""

    run: Callable[[], None]
    finish: Callable[[], None] = lambda: None
    """Brings x up to date. What the method remembers is of no use afterwards."""
    restarts_after: tuple[int, ...] = ()
    """The stops that a fresh start from the true residual may overcome."""
    minimises_error: bool = False
    """Whether each iterate is nearer to the solution than the last, even if its residual is larger."""
    least_squares: LeastSquaresTests | None = None
