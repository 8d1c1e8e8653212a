"""The preconditioners that `auto` may take after its scaling, and their costs, for each kind of operator.

Every method is collective.
"""

from dataclasses import replace
from operator import add

from ust_dist.cached import cached_property
from ust_dist.linalg.assembled import AssembledOperator
from ust_dist.linalg.csr.room import require_free_memory
from ust_dist.linalg.high_order import HighOrderOperator
from ust_dist.linalg.operator import LinearOperator
from ust_dist.solvers import forecasts
from ust_dist.solvers.equilibration import second_field
from ust_dist.solvers.footprints import FOOTPRINTS
from ust_dist.solvers.inspection import diagonal_signs, element_leakage, leakage, may_be_definite
from ust_dist.solvers.methods import SYMMETRIC
from ust_dist.solvers.preconditioners.choice import PreconditionerChoice
from ust_dist.solvers.preconditioning import Hints, build

MOST_FILL = 300_000_000
"""The entries that the factors of lu may have. They take about 4 GB, and some minutes."""
_LEAST_FILL = 10
SMALL_ENTRIES = 1_000_000
"""A smaller matrix is factorised sooner than ILU is tried on it."""


class MatrixStages:
    """The later stages for a stored matrix."""

    cost = 4
    """An iteration of a later stage takes about as long as so many of the first."""
    trial_shares = (0.03, 0.12, 0.35)
    """The scaling gets these shares of the iterations that multigrid is worth, as the `trials` of its Patience."""
    least_trials = (12, 40, 40)

    def __init__(self, matrix: AssembledOperator, choice: PreconditionerChoice, hints: Hints, method: str) -> None:
        """The method is as the user has named it."""
        self._matrix = matrix
        self._choice = choice
        self._hints = hints
        self._method = method
        self.has_hints = hints != Hints()

    @property
    def is_large(self) -> bool:
        return self._matrix.local.nnz > SMALL_ENTRIES

    def choices(self) -> list[PreconditionerChoice]:
        """Multigrid comes first, on the whole matrix or on the first field of a saddle point."""
        matrix = self._matrix
        stages = []
        if self._hints.fields is not None or second_field(matrix) is not None:
            if self._method not in ("cg", "pipelined_cg", "cocg"):
                stages.append(replace(self._choice, name="schur"))
        elif 0 not in (diagonal_signs(matrix) or ()):
            stages.append(replace(self._choice, name="amg"))
        general = [PreconditionerChoice("schwarz")]
        if _LEAST_FILL * matrix.local.nnz <= MOST_FILL:
            general.append(PreconditionerChoice("lu", most_fill=MOST_FILL))
        if self._method not in SYMMETRIC or may_be_definite(matrix):
            stages += general if self.is_large else general[::-1]
        return stages

    def build(self, choice: PreconditionerChoice) -> LinearOperator:
        require_room_for(choice, self._matrix)
        return build(choice, self._matrix, self._hints)

    def worth_of_multigrid(self, vector_bytes: int) -> float:
        rows = self._matrix.layouts[0].extent
        return forecasts.worth_of_multigrid(rows, self._matrix.local.nnz, self._stored_bytes, vector_bytes)

    def leakage(self) -> float:
        return self._matrix.remembered("leakage", lambda: leakage(self._matrix))

    @cached_property
    def _stored_bytes(self) -> int:
        return self._matrix.worker.comm.allreduce(self._matrix.local.nbytes, add)


class ElementStages:
    """The one later stage for spectral elements, which is p-multigrid. Its members are those of MatrixStages."""

    cost = 9
    """A cycle has six products of the highest order."""
    trial_shares = (0.03, 0.03, 0.35)
    """Spectral elements are known to be diffusion, so the forecast from their width needs no long trial."""
    least_trials = (12, 12, 40)
    has_hints = False
    """A scalar equation has no use for them."""
    is_large = False

    def __init__(self, matrix: HighOrderOperator) -> None:
        self._matrix = matrix

    def choices(self) -> list[PreconditionerChoice]:
        return [] if 0 in (diagonal_signs(self._matrix) or ()) else [PreconditionerChoice("amg")]

    def build(self, choice: PreconditionerChoice) -> LinearOperator:
        """Each level checks for itself that there is enough memory."""
        return build(choice, self._matrix, Hints())

    def worth_of_multigrid(self, vector_bytes: int) -> float:
        return forecasts.worth_of_p_multigrid(*self._matrix.discretisation, vector_bytes)

    def leakage(self) -> float:
        return self._matrix.remembered("leakage", lambda: element_leakage(self._matrix))


LaterStages = MatrixStages | ElementStages


def later_stages_for(
    matrix: LinearOperator, choice: PreconditionerChoice, hints: Hints, method: str
) -> LaterStages | None:
    """The later stages of `auto`, or None for an operator that is only a function."""
    if isinstance(matrix, AssembledOperator):
        return MatrixStages(matrix, choice, hints, method)
    return ElementStages(matrix) if isinstance(matrix, HighOrderOperator) else None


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
