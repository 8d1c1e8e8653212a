"""Decides when `precond="auto"` leaves a preconditioner, and which it takes next.

It looks only at the matrix's structure and at the residuals, so a solve takes the same path every time.
Every method is collective.
"""

import logging
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import add
from typing import Any, NamedTuple

from ust_dist import timing
from ust_dist.cached import cached_property
from ust_dist.comm.failures import can_recover_from
from ust_dist.errors import DeviceError, InputError
from ust_dist.linalg.assembled import AssembledOperator
from ust_dist.linalg.csr.room import require_free_memory
from ust_dist.linalg.high_order import HighOrderOperator
from ust_dist.linalg.operator import LinearOperator
from ust_dist.solvers import forecasts
from ust_dist.solvers.equilibration import equilibrate, second_field
from ust_dist.solvers.footprints import FOOTPRINTS
from ust_dist.solvers.inspection import diagonal_signs, element_leakage, leakage, may_be_definite
from ust_dist.solvers.methods import SYMMETRIC
from ust_dist.solvers.preconditioners.choice import PreconditionerChoice
from ust_dist.solvers.preconditioning import Hints, build

log = logging.getLogger("ust_dist")

_REVIEW_STRIDE = 8
"""The iterations between two reviews."""
MOST_FILL = 300_000_000
"""The entries that the factors of lu may have. They take about 4 GB, and some minutes."""
_LEAST_FILL = 10
_NEVER = sys.float_info.max
"""It stands for infinity, which a checkpoint's JSON cannot hold."""
SMALL_ENTRIES = 1_000_000
"""A smaller matrix is factorised sooner than ILU is tried on it."""
_TRIAL_SHARES = (0.03, 0.12, 0.35)
"""The scaling gets these shares of the iterations that multigrid is worth, as the `trials` of its Patience."""
_LEAST_TRIALS = (12, 40, 40)
_ELEMENT_TRIAL_SHARES = (0.03, 0.03, 0.35)
_LEAST_ELEMENT_TRIALS = (12, 12, 40)
"""Spectral elements are known to be diffusion, so the forecast from their width needs no long trial."""
_SLOWING = 2
"""A solve that is slowing down will take so many times as long as its present rate suggests."""
_SLOWING_IF_STIFF = 8
"""The same for a scaling on elasticity or a saddle point, whose smooth errors hardly show in the first residuals."""
_STRONG_TRIAL = 48
_STRONG_COST = 4
"""An iteration of a later stage takes about as long as so many of the first."""
_ELEMENT_STRONG_COST = 9
"""The same for p-multigrid, whose cycle has six products of the highest order."""
_STRONG_PATIENCE = 300
_LARGE_PATIENCE = 2000


@dataclass
class Course:
    """How far a solve has come through the stages. A checkpoint records it."""

    stage: int = 0
    start: int = 0
    """The iteration at which the stage began."""
    fallbacks: list[tuple[float, int]] = field(default_factory=list)
    """The stages to go back to, each after the iterations that it has promised, counted in the first stage's."""
    is_final: bool = False
    """Whether it has gone back, for want of a later stage."""
    tried: list[str] = field(default_factory=list)
    """What has become of each earlier stage."""


class Trials(NamedTuple):
    """The iterations that a stage gets in each case. A smooth load starts slowly, and speeds up."""

    if_slowing: int
    if_wide: int
    """If the leakage forecasts too many."""
    otherwise: int


class Patience(NamedTuple):
    """How long a stage is tried, and how many `remaining` iterations it may then still need."""

    trials: Trials
    remaining: float
    slowing: float


class Strategy:
    """The preconditioners that a solve may go through. It keeps those that it has built, for the next solve."""

    def __init__(self, matrix: LinearOperator, first: LinearOperator) -> None:
        """This one has a single stage, until `allow_more` is called."""
        self._matrix = matrix
        self._built: dict[int, LinearOperator | str] = {0: first}
        self.seconds = 0.0
        """The time that the set-ups of later stages have taken. It is reported, and decides nothing."""
        self._automatic: tuple[PreconditionerChoice, Hints, str] | None = None

    def allow_more(self, choice: PreconditionerChoice, hints: Hints, method: str) -> None:
        """Adds the stages of `auto`, for stored matrices and spectral elements. The method is as the user named it."""
        if isinstance(self._matrix, AssembledOperator):
            self._automatic = (choice, hints, method)
        elif isinstance(self._matrix, HighOrderOperator):  # a scalar equation has no use for hints
            self._automatic = (PreconditionerChoice(), Hints(), method)

    @property
    def first(self) -> LinearOperator:
        return self.preconditioner(0)

    @property
    def is_automatic(self) -> bool:
        return self._automatic is not None

    @property
    def later_cost(self) -> int:
        """The iterations of the first stage that take as long as one of a later stage."""
        return _ELEMENT_STRONG_COST if isinstance(self._matrix, HighOrderOperator) else _STRONG_COST

    def preconditioner(self, stage: int) -> LinearOperator:
        """That of a stage which has been reached."""
        built = self._built[stage]
        assert not isinstance(built, str)
        return built

    @cached_property
    def later_stages(self) -> list[PreconditionerChoice]:
        """Those from 1 on. Multigrid comes first, on the whole matrix or on the first field of a saddle point."""
        matrix = self._matrix
        if self._automatic is None or not equilibrate(matrix).finite:
            return []
        if isinstance(matrix, HighOrderOperator):
            return [] if 0 in (diagonal_signs(matrix) or ()) else [PreconditionerChoice("amg")]
        assert isinstance(matrix, AssembledOperator)
        choice, hints, method = self._automatic
        stages = []
        if hints.fields is not None or second_field(matrix) is not None:
            stages += [replace(choice, name="schur")] if method not in ("cg", "pipelined_cg", "cocg") else []
        elif 0 not in (diagonal_signs(matrix) or ()):
            stages.append(replace(choice, name="amg"))
        general = [PreconditionerChoice("schwarz")]
        if _LEAST_FILL * matrix.local.nnz <= MOST_FILL:
            general.append(PreconditionerChoice("lu", most_fill=MOST_FILL))
        if method not in SYMMETRIC or may_be_definite(matrix):
            stages += general[::-1] if matrix.local.nnz <= SMALL_ENTRIES else general
        return stages

    def reach(self, stage: int) -> bool:
        """Builds a stage's preconditioner if it can, and returns whether it is there.

        The matrix may not suit it, or a job that was planned for Jacobi may lack the memory or the compiler.
        """
        if stage not in self._built:
            choice = self.later_stages[stage - 1]
            began = time.perf_counter()
            try:
                with timing.section(timing.SETUP):
                    self._built[stage] = self._build(choice)
            except (InputError, DeviceError) as error:
                if not can_recover_from(self._matrix.worker.comm, error):
                    raise
                cause = str(error).partition(". ")[0].partition("\n")[0].removesuffix(".")
                self._built[stage] = f"{choice.name} could not be built ({cause})"
                if self._matrix.worker.comm.rank == 0:
                    log.info("%s", self._built[stage])
            self.seconds += time.perf_counter() - began
        return not isinstance(self._built[stage], str)

    def next_stage(self, course: Course) -> int | None:
        """The first later stage that can be built."""
        return next((each for each in range(course.stage + 1, len(self.later_stages) + 1) if self.reach(each)), None)

    def _build(self, choice: PreconditionerChoice) -> LinearOperator:
        matrix = self._matrix
        assert self._automatic
        if isinstance(matrix, AssembledOperator):  # spectral elements check the memory for each level
            require_room_for(choice, matrix)
        return build(choice, matrix, self._automatic[1])

    def resumed(self, recorded: dict[str, Any] | None, title: str | None) -> Course:
        """The course that a checkpoint has recorded, if the stage that it names is this strategy's too."""
        course = Course(**recorded) if recorded and self.is_automatic else Course()
        if not course.stage:
            return course
        names = [str(choice) for choice in self.later_stages]
        is_ours = course.stage <= len(names) and str(title).endswith(f" with {names[course.stage - 1]}")
        return course if is_ours and self.reach(course.stage) else Course()

    def move_on(self, course: Course, iteration: int, outcome: str, promise: float | None) -> bool:
        """Leaves a stage for the next, or else for the best of those before. Returns False if there is neither.

        A stage with a `promise` was only slow. The first stage is kept in any case, and is the last to go back to,
        since its failure leaves the soundest x.
        """
        stage = None if course.is_final else self.next_stage(course)
        if stage is None and not course.stage:
            return False
        course.tried.append(outcome)
        if not course.is_final:
            passed = range(course.stage + 1, stage or len(self.later_stages) + 1)
            course.tried += [str(self._built[each]) for each in passed]
            if promise is not None or not course.stage:
                course.fallbacks.append((_NEVER if promise is None else promise, course.stage))
        if stage is None:
            course.is_final = True
            course.fallbacks.sort(key=lambda fallback: (fallback[0], -fallback[1]))
            stage = course.fallbacks.pop(0)[1]
        course.stage = stage if self.reach(stage) else 0
        course.start = iteration
        return True

    def patience(self, course: Course, iteration_values: int, most: int) -> Patience:
        """That for the present stage, whose iteration moves so many values for each row. No count exceeds `most`."""
        matrix = self._matrix
        if course.stage:
            is_large = isinstance(matrix, AssembledOperator) and matrix.local.nnz > SMALL_ENTRIES
            remaining = _LARGE_PATIENCE if is_large else _STRONG_PATIENCE
            return Patience(Trials(_STRONG_TRIAL, _STRONG_TRIAL, _STRONG_TRIAL), min(most, remaining), _SLOWING)
        rows = matrix.layouts[0].extent
        vector_bytes = rows * iteration_values * matrix.dtype.itemsize
        if isinstance(matrix, HighOrderOperator):
            worth = forecasts.worth_of_p_multigrid(*matrix.discretisation, vector_bytes)
            shares, least_trials = _ELEMENT_TRIAL_SHARES, _LEAST_ELEMENT_TRIALS
        else:
            assert isinstance(matrix, AssembledOperator)
            worth = forecasts.worth_of_multigrid(rows, matrix.local.nnz, self._stored, vector_bytes)
            shares, least_trials = _TRIAL_SHARES, _LEAST_TRIALS
        assert self._automatic
        is_stiff = self._automatic[1] != Hints() or 0 in (diagonal_signs(matrix) or ())
        slowing = _SLOWING_IF_STIFF if is_stiff else _SLOWING
        if worth >= most:
            shares = (shares[-1],) * 3
        trials = (max(least, math.ceil(share * worth)) for share, least in zip(shares, least_trials, strict=True))
        return Patience(Trials(*(min(most, trial) for trial in trials)), min(most, worth), slowing)

    def leakage(self) -> float:
        matrix = self._matrix
        if isinstance(matrix, HighOrderOperator):
            return matrix.remembered("leakage", lambda: element_leakage(matrix))
        assert isinstance(matrix, AssembledOperator)
        return matrix.remembered("leakage", lambda: leakage(matrix))

    @cached_property
    def _stored(self) -> int:
        assert isinstance(self._matrix, AssembledOperator)
        return self._matrix.worker.comm.allreduce(self._matrix.local.nbytes, add)


class Reviewer:
    """Looks at a stage's residuals at fixed iterations, and ends its run once a later stage should be quicker."""

    def __init__(
        self,
        strategy: Strategy,
        course: Course,
        history: list[float],
        tolerance: Callable[[], float],
        patience: Patience,
    ) -> None:
        self._strategy = strategy
        self._course = course
        self._history = history
        self._tolerance = tolerance
        self._patience = patience
        self._remaining = 0.0
        self.has_ended_run = False

    def __call__(self, iteration: int) -> int | None:
        course = self._course
        overdue = iteration - course.start - self._patience.trials.if_slowing
        if overdue < 0:
            return iteration - overdue
        if overdue % _REVIEW_STRIDE == 0 and self._is_too_slow(iteration - course.start) and self._is_worth_leaving():
            return None
        return iteration + _REVIEW_STRIDE - overdue % _REVIEW_STRIDE

    def _is_too_slow(self, done: int) -> bool:
        course, patience = self._course, self._patience
        first = course.start + 1 if course.stage else 0  # the residual before that is another stage's
        residuals, tolerance = self._history[first:], self._tolerance()
        remaining, is_slowing = forecasts.by_recent_rate(residuals, tolerance)
        diffusive = 0 if course.stage else forecasts.by_leakage(residuals, tolerance, self._strategy.leakage)
        self._remaining = max(remaining * patience.slowing if is_slowing else remaining, diffusive)
        trials = patience.trials
        trial = (
            trials.if_slowing if is_slowing else trials.if_wide if diffusive > patience.remaining else trials.otherwise
        )
        return done >= trial and self._remaining > patience.remaining

    @property
    def promise(self) -> float:
        """The forecast, counted in iterations of the first stage."""
        return min(self._remaining * (self._strategy.later_cost if self._course.stage else 1), _NEVER)

    def _is_worth_leaving(self) -> bool:
        has_next = self._strategy.next_stage(self._course) is not None
        self.has_ended_run = has_next or any(promise < self.promise for promise, _ in self._course.fallbacks)
        return self.has_ended_run

    def verdict(self) -> str:
        if math.isinf(self._remaining):
            return "made no progress"
        return f"would have taken about {float(f'{self._remaining:.2g}'):,.0f} more iterations"


def require_room_for(choice: PreconditionerChoice, matrix: LinearOperator) -> None:
    """Raises an error unless the memory is likely to suffice for a stored matrix's preconditioner."""
    assert isinstance(matrix, AssembledOperator)
    footprint = FOOTPRINTS[choice.name]
    entries = sum(shard.nnz for shard in matrix.local.shards_without_values)
    rows = len(matrix.layouts[0].local)
    if choice.name == "lu" and matrix.worker.comm.rank == 0:
        entries, rows = matrix.local.nnz, matrix.layouts[0].extent
    needed = footprint.on_host(entries, matrix.dtype.itemsize)
    if matrix.worker.device.kind == "cpu":
        needed = max(needed, footprint.on_device(entries, rows, matrix.dtype.itemsize))
    require_free_memory(matrix.worker, needed, "There is too little memory", "")
