"""Decides when `precond="auto"` leaves a preconditioner, and which it takes next.

It looks only at the matrix's structure and at the residuals, so a solve takes the same path every time.
Every method is collective.
"""

import logging
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ust_dist import timing
from ust_dist.cached import cached_property
from ust_dist.comm.failures import can_recover_from
from ust_dist.errors import DeviceError, InputError
from ust_dist.linalg.operator import LinearOperator
from ust_dist.solvers import forecasts
from ust_dist.solvers.equilibration import equilibrate
from ust_dist.solvers.inspection import diagonal_signs
from ust_dist.solvers.later_stages import LaterStages
from ust_dist.solvers.preconditioners.choice import PreconditionerChoice

log = logging.getLogger("ust_dist")

_REVIEW_STRIDE = 8
"""The iterations between two reviews."""
_NEVER = sys.float_info.max
"""It stands for infinity, which a checkpoint's JSON cannot hold."""
_SLOWING = 2
"""A solve that is slowing down will take so many times as long as its present rate suggests."""
_SLOWING_IF_STIFF = 8
"""The same for a scaling on elasticity or a saddle point, whose smooth errors hardly show in the first residuals."""
_STRONG_TRIAL = 48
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

    def __init__(self, matrix: LinearOperator, first: LinearOperator, later: LaterStages | None = None) -> None:
        self._later = later
        self._matrix = matrix
        self._built: dict[int, LinearOperator | str] = {0: first}
        self.seconds = 0.0
        """The time that the set-ups of later stages have taken. It is reported, and decides nothing."""

    @property
    def first(self) -> LinearOperator:
        return self.preconditioner(0)

    @property
    def is_automatic(self) -> bool:
        return self._later is not None

    @property
    def later(self) -> LaterStages:
        """The stages after the first, which only an automatic strategy has."""
        assert self._later is not None
        return self._later

    def preconditioner(self, stage: int) -> LinearOperator:
        """That of a stage which has been reached."""
        built = self._built[stage]
        assert not isinstance(built, str)
        return built

    @cached_property
    def _choices(self) -> list[PreconditionerChoice]:
        """The preconditioners of the stages from 1 on."""
        return self.later.choices() if self.is_automatic and equilibrate(self._matrix).finite else []

    def reach(self, stage: int) -> bool:
        """Builds a stage's preconditioner if it can, and returns whether it is there.

        The matrix may not suit it, or a job that was planned for Jacobi may lack the memory or the compiler.
        """
        if stage not in self._built:
            choice = self._choices[stage - 1]
            began = time.perf_counter()
            try:
                with timing.section(timing.SETUP):
                    self._built[stage] = self.later.build(choice)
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
        return next((each for each in range(course.stage + 1, len(self._choices) + 1) if self.reach(each)), None)

    def resumed(self, recorded: dict[str, Any] | None, title: str | None) -> Course:
        """The course that a checkpoint has recorded, if the stage that it names is this strategy's too."""
        course = Course(**recorded) if recorded and self.is_automatic else Course()
        if not course.stage:
            return course
        names = [str(choice) for choice in self._choices]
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
            passed = range(course.stage + 1, stage or len(self._choices) + 1)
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
        matrix, later = self._matrix, self.later
        if course.stage:
            remaining = _LARGE_PATIENCE if later.is_large else _STRONG_PATIENCE
            return Patience(Trials(_STRONG_TRIAL, _STRONG_TRIAL, _STRONG_TRIAL), min(most, remaining), _SLOWING)
        rows = matrix.layouts[0].extent
        vector_bytes = rows * iteration_values * matrix.dtype.itemsize
        worth = later.worth_of_multigrid(vector_bytes)
        is_stiff = later.has_hints or 0 in (diagonal_signs(matrix) or ())
        slowing = _SLOWING_IF_STIFF if is_stiff else _SLOWING
        shares = (later.trial_shares[-1],) * 3 if worth >= most else later.trial_shares
        trials = (max(least, math.ceil(share * worth)) for share, least in zip(shares, later.least_trials, strict=True))
        return Patience(Trials(*(min(most, trial) for trial in trials)), min(most, worth), slowing)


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
        diffusive = 0 if course.stage else forecasts.by_leakage(residuals, tolerance, self._strategy.later.leakage)
        self._remaining = max(remaining * patience.slowing if is_slowing else remaining, diffusive)
        trials = patience.trials
        trial = (
            trials.if_slowing if is_slowing else trials.if_wide if diffusive > patience.remaining else trials.otherwise
        )
        return done >= trial and self._remaining > patience.remaining

    @property
    def promise(self) -> float:
        """The forecast, counted in iterations of the first stage."""
        return min(self._remaining * (self._strategy.later.cost if self._course.stage else 1), _NEVER)

    def _is_worth_leaving(self) -> bool:
        has_next = self._strategy.next_stage(self._course) is not None
        self.has_ended_run = has_next or any(promise < self.promise for promise, _ in self._course.fallbacks)
        return self.has_ended_run

    def verdict(self) -> str:
        if math.isinf(self._remaining):
            return "made no progress"
        return f"would have taken about {float(f'{self._remaining:.2g}'):,.0f} more iterations"
