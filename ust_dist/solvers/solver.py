"""The solver of one matrix. It tries its methods and preconditioners in turn, and can be reused for another b."""

import logging
import time
from dataclasses import asdict, dataclass

import numpy as np

from ust_dist import timing
from ust_dist.emit.steps import dot
from ust_dist.linalg.operator import LinearOperator
from ust_dist.linalg.vector import Vector
from ust_dist.linalg.workspace import Workspace
from ust_dist.solvers.advice import Attempt, advice
from ust_dist.solvers.equilibration import Equilibration, equilibrate
from ust_dist.solvers.forecasts import iteration_values
from ust_dist.solvers.inspection import annihilates_constants, is_hermitian, is_symmetric
from ust_dist.solvers.iteration import REASONS, Callback, Iteration
from ust_dist.solvers.methods import METHODS, SYMMETRIC
from ust_dist.solvers.monitor import Monitor
from ust_dist.solvers.norms import Norms
from ust_dist.solvers.null_space import NullSpace
from ust_dist.solvers.preconditioners.base import (
    PermutedPreconditioner,
    PreconditionerOperator,
    Scaling,
    response_to_noise,
)
from ust_dist.solvers.preconditioners.jacobi import ColumnScaling, RowScaling
from ust_dist.solvers.problem import Problem
from ust_dist.solvers.reduced import ReducedOperator
from ust_dist.solvers.restarts import RestartDriver
from ust_dist.solvers.selection import FAILURES, HANDOVERS, Stage, methods_for
from ust_dist.solvers.settings import Outcome, SolveSettings
from ust_dist.solvers.singular import ProjectedPreconditioner, SingularSystems
from ust_dist.solvers.solve_checkpoints import SolveCheckpointer
from ust_dist.solvers.strategy import Course, Reviewer, Strategy
from ust_dist.solvers.system import Method, System
from ust_dist.solvers.weighted_rows import equilibrate_least_squares

log = logging.getLogger("ust_dist")


@dataclass(frozen=True)
class SolverVectors:
    """The vectors that a solver's steps are bound to. They have one type, and the layouts of its matrix."""

    b: Vector
    x: Vector
    guess: Vector | None = None
    null_vectors: int | None = None
    """How many the user gives. They go to the solver's `null_space`."""


class Solver:
    """A workspace with the steps of its methods bound to it. Every method is collective.

    `solve` may be called again whenever `vectors` hold another right-hand side. It then binds and allocates nothing,
    unless it takes a path for the first time.
    """

    def __init__(
        self, matrix: LinearOperator, strategy: Strategy, vectors: SolverVectors, settings: SolveSettings
    ) -> None:
        """Of the `settings`, only the method, the restart length and the damping are fixed by this."""
        self.vectors = vectors
        self._matrix = matrix
        self._strategy = strategy
        self._restart = int(settings.restart)
        square = not settings.asks_for_least_squares and matrix.layouts[0].extent == matrix.layouts[1].extent
        self._equilibration = equilibrate(matrix) if square else _least_squares_test(matrix, strategy.first)
        self._named_method = settings.method
        self._stages = {0: self._new_stage(0) if square else _least_squares_stage(strategy.first, settings)}
        batches = matrix.batches.extent if matrix.batches else 1
        self._rows = max(layout.extent for layout in matrix.layouts) // max(1, batches)
        self._workspace = workspace = Workspace(vectors.b, matrix.batches)
        norms = Norms(workspace, self._equilibration)
        self._iteration = Iteration(workspace, norms)
        self.null_space = None
        if vectors.null_vectors or (square and annihilates_constants(matrix)):
            self.null_space = NullSpace(
                matrix, self._equilibration, workspace.dtype, vectors.null_vectors, square=square
            )
        self._knows_range = square and self.null_space is not None and is_hermitian(matrix)
        own = (vectors.b, vectors.x, vectors.guess)
        self._problem = Problem(
            matrix, workspace, norms, self._iteration, own, float(settings.damp), changes_b=self._knows_range
        )
        self._singular = SingularSystems(self._problem, self.null_space) if self.null_space else None
        self._monitor = Monitor(workspace, self._iteration, self._problem.x, self._equilibration.light)
        self._driver = RestartDriver(self._problem, self._iteration, self._monitor, self._singular)
        self._methods: dict[tuple[Stage, str], tuple[System, Method]] = {}

    def solve(self, settings: SolveSettings, callback: Callback | None = None) -> Outcome:
        """Leaves the solution in `vectors.x`."""
        workspace, iteration, driver = self._workspace, self._iteration, self._driver
        rtol = settings.rtol_for(workspace.dtype)
        maxiter = self._default_maxiter if settings.maxiter is None else int(settings.maxiter)
        workspace.reset_scalars()
        iteration.start(maxiter, callback)
        driver.start(rtol, float(settings.atol))
        if maxiter == 0:  # this is how the kernel cache is filled for nodes that have no compiler
            driver.bind_all()
        course, name = self._open_checkpoints(settings) if settings.checkpoints else (Course(), None)
        stage = self._stage(course.stage)
        name = name or stage.methods[0]
        self._announce(stage, name)

        resumed_from = None
        may_resume = True
        seconds = 0.0
        while True:
            system, method = self._method(stage, name)
            if iteration.checkpointer:
                self._watch(iteration.checkpointer, stage, name, system)
                if may_resume and (resumed := iteration.checkpointer.resume()):
                    resumed_from, restored = resumed
                    driver.resume(method, restored)
                    course.start = min(course.start, iteration.done)
                iteration.checkpointer.record_course(asdict(course))
            may_resume = False
            if settings.maxiter is None and not iteration.stopped:
                iteration.maxiter = course.start + maxiter
            reviewer = self._reviewer(course, name)
            iteration.review = reviewer
            began = time.perf_counter() - self._strategy.seconds
            driver.iterate(method)
            seconds += time.perf_counter() - self._strategy.seconds - began
            if (following := self._following(course, stage, name, reviewer)) is None:
                break
            stage, name = following
        reasons, residuals = driver.conclude(method)
        if iteration.checkpointer:
            iteration.checkpointer.close()
        history = iteration.finish()
        incompatibility = self._singular.incompatibility(reasons) if self._singular else None
        attempt = Attempt(name, stage.name, workspace.dtype, course.tried)
        return Outcome(
            reasons=reasons,
            residuals=residuals,
            iterations=len(history) - 1,
            history=history,
            method=name,
            precond=stage.name,
            rtol=rtol,
            seconds=seconds,
            resumed_from=resumed_from,
            stopped=iteration.stopped,
            advice=advice(self._matrix, self._equilibration, settings, reasons, attempt, incompatibility),
        )

    @property
    def _default_maxiter(self) -> int:
        return max(1000, 10 * self._rows)

    def _stage(self, number: int) -> Stage:
        if number not in self._stages:
            self._stages[number] = self._new_stage(number)
        return self._stages[number]

    def _new_stage(self, number: int) -> Stage:
        preconditioner = self._strategy.preconditioner(number)
        if self._named_method != "auto":
            return Stage(preconditioner, [self._named_method], "")
        return Stage(preconditioner, *methods_for(self._matrix, self._equilibration, preconditioner))

    def _reviewer(self, course: Course, name: str) -> Reviewer | None:
        """The limits do not follow the user's `maxiter`, so that a solve which is resumed with more takes one path."""
        if not self._strategy.is_automatic or course.is_final:
            return None
        values = iteration_values(name, self._restart, self._workspace.columns)
        patience = self._strategy.patience(course, values, self._default_maxiter // 3)
        return Reviewer(self._strategy, course, self._iteration.history, self._driver.loosest_tolerance, patience)

    def _following(
        self, course: Course, stage: Stage, name: str, reviewer: Reviewer | None
    ) -> tuple[Stage, str] | None:
        """The stage and the method that take over the systems that have failed, or None if the solve is over."""
        driver, done = self._driver, self._iteration.done
        if (failure := driver.first_failure()) is None:
            return None
        method = self._method(stage, name)[1]
        untried = stage.methods[stage.methods.index(name) + 1 :]
        if untried and driver.clear_failures(HANDOVERS[name], method):
            found = "is not definite" if name == "cg" else f"or the preconditioner does not suit {name}"
            self._tell("At iteration %d: the matrix %s. Going on by %s", done, found, self._title(stage, untried[0]))
            return stage, untried[0]
        # A method that the user has named may fail as it must, unless it is our preconditioner that has failed.
        is_slow = reviewer is not None and reviewer.has_ended_run
        if not (is_slow or course.stage or (self._named_method == "auto" and self._strategy.is_automatic)):
            return None
        if not is_slow and done >= self._iteration.maxiter:
            return None
        ending = reviewer.verdict() if reviewer and is_slow else f"ended as {REASONS[failure]}"
        outcome = f"{self._title(stage, name)} {ending}"
        left = course.stage
        if not self._strategy.move_on(course, done, outcome, reviewer.promise if reviewer and is_slow else None):
            return None
        self._tell("At iteration %d: %s", done, outcome)
        # A strong preconditioner that has not worked may have let x grow along a null vector.
        driver.clear_failures(FAILURES, method, keep_x=not left)
        self._methods.clear()  # their vectors may take as much memory as the next preconditioner
        following = self._stage(course.stage)
        self._tell("Going on by %s", self._title(following, following.methods[0]))
        return following, following.methods[0]

    def _method(self, stage: Stage, name: str) -> tuple[System, Method]:
        if (stage, name) not in self._methods:
            with timing.section(timing.SETUP):
                preconditioner = stage.preconditioner
                # CG makes x of the very vectors that it has multiplied, so their rounding does not reach its residual.
                if name == "cg" and isinstance(preconditioner, PreconditionerOperator):
                    preconditioner = preconditioner.in_single_precision()
                if preconditioner.order is not self._matrix.order:
                    preconditioner = PermutedPreconditioner(preconditioner, self._matrix)
                if name == "minres":
                    preconditioner = preconditioner.with_positive_pivots()
                if self.null_space and name != "lsqr":
                    basis = self.null_space.balanced
                    preconditioner = ProjectedPreconditioner(
                        preconditioner, self._matrix, basis, hermitian=self._knows_range
                    )
                parts = (self._problem, preconditioner, self._iteration, self._monitor)
                is_strong = not isinstance(stage.preconditioner, Scaling)
                system = System(self._workspace.fork(), *parts, self._rows, self._restart, is_strong)
                self._methods[stage, name] = (system, METHODS[name](system))
        return self._methods[stage, name]

    def _title(self, stage: Stage, name: str) -> str:
        """How logs and checkpoints name a method."""
        method = f"{name}({self._restart})" if name.endswith("gmres") else name
        return f"{method} with {stage.name}"

    def _tell(self, message: str, *arguments: object) -> None:
        if self._matrix.worker.comm.rank == 0:
            log.info(message, *arguments)

    def _announce(self, stage: Stage, name: str) -> None:
        real_and_symmetric = self._equilibration.hermitian and self._matrix.dtype.kind != "c"
        unfit_for_cocg = self._named_method == "cocg" and not (real_and_symmetric or is_symmetric(self._matrix))
        if self._matrix.worker.comm.rank > 0:
            return
        if self.null_space and not self.null_space.is_given:
            log.info("The rows add up to zero, so the matrix is singular. The constant is taken as its null vector.")
        if stage.why:
            log.info("Solving by %s, since %s", self._title(stage, name), stage.why)
        elif name in SYMMETRIC and not self._equilibration.hermitian:
            log.warning('%s needs a symmetric or Hermitian matrix, which this is not. Use `method="auto"`.', name)
        elif unfit_for_cocg:
            log.warning('cocg needs a matrix that equals its transpose, which this does not. Use `method="auto"`.')

    def _open_checkpoints(self, settings: SolveSettings) -> tuple[Course, str | None]:
        """Returns the course and the method of the last checkpoint, if this solve can take them up."""
        assert settings.checkpoints
        with timing.section(timing.CHECKPOINTS):
            identity = self._problem.identity()
            checkpointer = SolveCheckpointer(self._workspace, self._iteration.history, settings.checkpoints, identity)
            title, recorded = checkpointer.last_stage()
        self._iteration.checkpointer = checkpointer
        course = self._strategy.resumed(recorded, title)
        stage = self._stage(course.stage)
        return course, next((name for name in stage.methods if self._title(stage, name) == title), None)

    def _watch(self, checkpointer: SolveCheckpointer, stage: Stage, name: str, system: System) -> None:
        """Tells the checkpointer which method's state to save, and what that state depends on."""
        response = None
        if stage.varies and name != "fgmres":
            with timing.section(timing.CHECKPOINTS):
                response = response_to_noise(system.preconditioner, self.vectors.x)
        equilibration = self._equilibration
        uses_weights = name not in SYMMETRIC or isinstance(stage.preconditioner, RowScaling)
        differences = {
            "equilibrated rows": equilibration.weights is not None and uses_weights,
            "symmetrized rows": equilibration.symmetrizer is not None,
            "boundary rows solved first": equilibration.boundary is not None and self._matrix.known_rows() is None,
            "null space removed": self.null_space is not None and name != "lsqr",
        }
        scaling = [difference for difference, applies in differences.items() if applies]
        checkpointer.watch(system.workspace, self._title(stage, name), response, scaling)


def _least_squares_stage(preconditioner: LinearOperator, settings: SolveSettings) -> Stage:
    why = "damp is given" if settings.damp else "the matrix is not square"
    return Stage(preconditioner, ["lsqr"], why if settings.method == "auto" else "")


def _least_squares_test(matrix: LinearOperator, preconditioner: LinearOperator) -> Equilibration:
    """A few very light rows take part in the test if the other rows leave something for them to decide."""
    scaled = isinstance(preconditioner, ColumnScaling)
    lenient = equilibrate_least_squares(matrix, scaled)
    if (passed_over := lenient.passed_over) is None:
        return lenient
    others = ReducedOperator(matrix, np.where(passed_over, 0, 1).astype(np.finfo(matrix.dtype).dtype), None)
    if matrix.remembered(("the heavier rows decide", scaled), lambda: _has_full_column_rank(others, preconditioner)):
        return lenient
    return equilibrate_least_squares(matrix, scaled, all_rows=True)


def _has_full_column_rank(matrix: LinearOperator, preconditioner: LinearOperator) -> bool:
    """Whether least squares recover a random vector from its product with the matrix."""
    random = matrix.vector(matrix.operand_noise().astype(matrix.dtype), 1)
    workspace = Workspace(random, matrix.batches)
    wanted = workspace.adopt("wanted", random)
    (found,) = workspace.vectors("found")
    b = matrix.vector(np.zeros(len(matrix.layouts[0].local), matrix.dtype))
    matrix.product(random, b)()
    eps = float(np.finfo(matrix.dtype).eps)
    settings = SolveSettings("lsqr", rtol=eps**0.75)
    Solver(matrix, Strategy(matrix, preconditioner), SolverVectors(b, workspace[found]), settings).solve(settings)
    error, length = workspace.scalars("squared_error", "squared_length")
    workspace.fuse("compare", {error: dot(found - wanted, found - wanted), length: dot(wanted, wanted)})()
    return not workspace.any(~(workspace.read(error) <= eps**0.75 * workspace.read(length)))
