"""The preconditioner of eigsh, which is an approximate inverse of sign * A - shift * M. All is collective.

LOBPCG is fastest with a shift just below the smallest eigenvalue. With a shift above that, the preconditioner might be
indefinite, and could hide an eigenvalue. So each is made definite, and the shift follows the Ritz values.
"""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np

from ust_dist import timing
from ust_dist.comm.failures import can_recover_from, raise_on_all_ranks
from ust_dist.emit.tracing import trace
from ust_dist.errors import DeviceError, InputError
from ust_dist.linalg.assembled import AssembledOperator
from ust_dist.linalg.csr.local_rows import LocalRows
from ust_dist.linalg.csr.pattern import diagonal_matrix
from ust_dist.linalg.csr.sums import combine
from ust_dist.linalg.csr_operators import CsrOperator
from ust_dist.linalg.operator import LinearOperator
from ust_dist.linalg.vector import Vector
from ust_dist.solvers.eigen import operators
from ust_dist.solvers.eigen.pencil import Pencil
from ust_dist.solvers.inspection import diagonal_signs
from ust_dist.solvers.later_stages import MOST_FILL, SMALL_ENTRIES, require_room_for
from ust_dist.solvers.preconditioners.choice import PreconditionerChoice
from ust_dist.solvers.preconditioners.jacobi import DiagonalScaling
from ust_dist.solvers.preconditioners.nodes import find_node_size
from ust_dist.solvers.preconditioning import Hints, build
from ust_dist.tensor.types import Array

log = logging.getLogger("ust_dist")

REVIEW_STRIDE = 10
_NEARLY_DONE = 20
"""Nothing is built for fewer remaining iterations than this."""
_PATIENCE = (100, 1000)
"""A small and a large matrix are factorised if multigrid would take more iterations than this."""
_FAR = 30
"""A shift is too low if it is below the Ritz values by so many times their spread."""
_CLUSTER_MARGIN = 1e-4
_CLUSTER_GROWTH = 60
_MOST_BUILDS = 16
_LEAST_PIVOT = 0.1


@dataclass
class PreconditionerState:
    """Which preconditioner is in use. A checkpoint records it."""

    stage: int = -1
    """Its place among the stages, or -1 for the diagonal scaling."""
    shift: float | None = None
    """None for A itself."""
    last_stage: int = 1
    """Later stages have failed."""
    builds: int = 0


class AdaptivePreconditioner:
    """The user's own preconditioner, or else one that goes through stages: a scaling, and those of the choice."""

    def __init__(
        self,
        pencil: Pencil,
        choice: PreconditionerChoice | LinearOperator,
        hints: Hints,
        state: PreconditionerState | None,
    ) -> None:
        """With a `state` it goes on from there."""
        self._pencil = pencil
        self._hints = hints
        self._is_stored = isinstance(pencil.matrix, AssembledOperator)
        self._is_named = isinstance(choice, PreconditionerChoice) and choice.name != "auto"
        self._stages = self._stages_of(choice) if isinstance(choice, PreconditionerChoice) else []
        self.state = PreconditionerState()
        self._operator = self._scaling() if isinstance(choice, PreconditionerChoice) else choice.with_positive_pivots()
        self.name = "a diagonal scaling" if isinstance(choice, PreconditionerChoice) else "the given preconditioner"
        if self._operator.may_be_indefinite():
            raise InputError(
                'The preconditioner is not positive definite, as eigsh needs. Name it instead, or use "auto".'
            )
        if state and 0 <= state.stage < len(self._stages):
            self._adopt(self._build(state.stage, state.shift), state.stage, state.shift)
        elif not state and self._stages and (not self._is_stored or self._suits_a_itself()):
            self._adopt(self._build(0, None), 0, None)
        if state and self.state.stage == state.stage:
            self.state = state

    def __call__(self, residuals: Vector) -> Vector:
        return operators.multiply(self._operator, residuals)

    def _suits_a_itself(self) -> bool:
        return self._pencil.sign > 0 and diagonal_signs(self._pencil.matrix) == {1}

    def _stages_of(self, choice: PreconditionerChoice) -> list[PreconditionerChoice]:
        """The largest eigenvalues of a stiffness matrix have rough vectors, for which multigrid does nothing."""
        if choice.name == "schur":
            raise InputError("schur is for saddle points, and is not definite as eigsh needs. Use amg.")
        if choice.name != "auto":
            return [] if choice.name == "none" else [choice]
        direct = PreconditionerChoice("lu", most_fill=MOST_FILL)
        if not self._is_stored:
            return []
        return [replace(choice, name="amg", fields=False), direct] if self._pencil.sign > 0 else [direct]

    def _scaling(self) -> LinearOperator:
        """Jacobi's if A's diagonal is positive, and otherwise M's, which also holds back the heavy rows."""
        pencil = self._pencil
        factors = 1 / (np.where(pencil.lightness() < 1, pencil.scales, pencil.typical_scale) * pencil.masses)
        if self._suits_a_itself():
            diagonal = np.asarray(pencil.matrix.diagonal()).real
            factors = 1 / np.maximum(diagonal, _LEAST_PIVOT * pencil.scales * pencil.masses)
        return DiagonalScaling(pencil.matrix, factors)

    def review(self, values: Array, floor: float, remaining: float) -> None:
        """Builds another if that is likely to repay itself. The present one would need `remaining` iterations."""
        state = self.state
        if remaining < _NEARLY_DONE or not self._is_stored or state.builds >= _MOST_BUILDS:
            return
        assert isinstance(self._pencil.matrix, AssembledOperator)
        spread = max(float(values[-1] - values[0]), floor)
        distance = float(values[0]) - (state.shift or 0)
        patience = _PATIENCE[self._pencil.matrix.local.nnz > SMALL_ENTRIES]
        stage = state.stage
        if spread == floor and distance < self._pencil.typical_scale:
            # All are copies of one value. A shift near that would drown the residuals in its further copies.
            spread = max(_CLUSTER_MARGIN * self._pencil.typical_scale, _CLUSTER_GROWTH * distance)
            stage = max(0, stage)
        elif stage < 0 or -floor <= distance <= _FAR * spread or spread == floor:
            stage += 1
        if stage >= min(len(self._stages), state.last_stage + 1):
            return
        if stage > state.stage and self._stages[stage].most_fill and remaining < patience:
            return
        margin = spread / 2
        while state.builds < _MOST_BUILDS:
            shift = float(values[0]) - margin
            if (built := self._build(stage, shift)) is None or self._adopt(built, stage, shift):
                return
            margin *= 4

    def _build(self, stage: int, shift: float | None) -> LinearOperator | None:
        """None if this stage does not suit the matrix, and the search can go on without it."""
        pencil = self._pencil
        choice = self._stages[stage]
        self.state.builds += 1
        try:
            with timing.section(timing.SETUP):
                if not self._is_named:
                    require_room_for(choice, pencil.matrix)
                if shift is not None and choice.name == "amg" and choice.coarsening != "classical":
                    choice = replace(choice, block_size=choice.block_size or find_node_size(pencil.matrix))
                return build(choice, pencil.matrix if shift is None else self._shifted(shift), self._hints)
        except (InputError, DeviceError) as error:
            may_go_on = not self._is_named or (shift is None and self._is_stored)
            if not (may_go_on and can_recover_from(pencil.matrix.worker.comm, error)):
                raise
            self._tell("%s could not be built: %s", choice.name, error)
            if shift is not None:
                self.state.last_stage = stage - 1
            return None

    def _adopt(self, built: LinearOperator | None, stage: int, shift: float | None) -> bool:
        """Returns whether it is definite, and so is now in use."""
        if built is None or built.may_be_indefinite():
            return False
        self._operator = built.with_positive_pivots()
        self.name = str(self._stages[stage])
        self.state.stage = stage
        self.state.shift = shift
        self._tell("The preconditioner is %s, with the shift %.6g", self.name, self._pencil.sign * (shift or 0))
        return True

    def _shifted(self, shift: float) -> LinearOperator:
        """Where M's entries are not at hand in A's order, its row sums stand in."""
        pencil = self._pencil
        matrix, mass = pencil.matrix, pencil.mass
        entries = matrix.entries("A shifted preconditioner")
        if isinstance(mass, AssembledOperator) and mass.order is matrix.order:
            masses = mass.entries("")
        else:
            with raise_on_all_ranks(matrix.worker.comm):
                ones = matrix.vector(np.ones((len(pencil.masses), 1), pencil.dtype))
            masses = diagonal_matrix(pencil.times_mass(ones))
        sign = pencil.sign
        function = trace(lambda a, m: sign * a - shift * m, [entries.dtype, masses.dtype], "function")
        shifted = CsrOperator(LocalRows.of(combine(entries, masses, function, True, function.body.dtype)))
        shifted.order = matrix.order
        return shifted

    def _tell(self, message: str, *arguments: object) -> None:
        if self._pencil.matrix.worker.comm.rank == 0:
            log.info(message, *arguments)


def forecast(before: float, now: float) -> float:
    """The iterations that bring an excess over the tolerance down to 1, at the rate since the last review."""
    return REVIEW_STRIDE * math.log(max(now, 1)) / math.log(before / now) if 0 < now < before else math.inf
