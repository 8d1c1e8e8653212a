"""solve and its Solution."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ust_dist import stopping
from ust_dist.api import operands, preconditioning
from ust_dist.api.array import DistArray
from ust_dist.api.dist_tensor import DistTensor
from ust_dist.api.distributing import distribute_for
from ust_dist.api.function_operator import LIKE_AN_ARRAY
from ust_dist.api.matrix_free import MatrixFree
from ust_dist.api.operator import DistOperator
from ust_dist.api.preconditioning import GivenHints
from ust_dist.engines.base import interruptible
from ust_dist.errors import InputError, NotConverged
from ust_dist.linalg.vector import Vector
from ust_dist.progress_display import shows_progress
from ust_dist.solvers import solve as solvers
from ust_dist.solvers.checkpointing import Checkpoints
from ust_dist.solvers.iteration import Callback
from ust_dist.solvers.preconditioners.choice import PreconditionerChoice
from ust_dist.solvers.preconditioning import Hints
from ust_dist.solvers.settings import SUCCESSES, Outcome, SolveSettings
from ust_dist.tensor.types import Array, DType, inexact
from ust_dist.tensor.wording import counted, dimensions

_STOPPED = "stopped"


@dataclass(frozen=True)
class Solution:
    """The result of a solve.

    With several right-hand sides or batches, single figures are those of the worst system. Reading a field is not
    collective.
    """

    x: Any
    """The solution, of the same kind as b. After a failure, it is the best iterate."""
    converged: bool
    """Whether every system has converged."""
    reason: str
    """Why the solve has ended: `"converged"` or `"least_squares"` if it has succeeded.

    Otherwise it is `"maxiter"`, `"stagnated"`, `"diverged"`, `"indefinite"`, `"breakdown"`, `"not_finite"` or
    `"stopped"`.
    """
    iterations: int
    """The number of iterations, with those before a checkpoint that the solve went on from."""
    residual: float
    """The true relative residual `‖b - A x‖ / ‖b‖`, computed from x."""
    seconds: float
    """The time spent in the iterations."""
    resumed_from: int | None
    """The iteration of the checkpoint that the solve went on from, or None if there was none."""
    method: str
    """The last method that ran."""
    precond: str
    """The last preconditioner that ran."""
    rtol: float
    """The relative tolerance that applied."""
    setup_seconds: float
    """The time spent in all else, such as building the preconditioner and compiling."""
    history: Array = field(repr=False)
    """The relative residual as the method reckons it, at the start and after each iteration."""
    residuals: Array = field(repr=False)
    """The `residual` of each system, in the shape of b without its rows."""
    reasons: Array = field(repr=False)
    """The `reason` of each system, in the same shape."""
    advice: str = field(repr=False)
    """Why the solve failed and what to try, or an empty text if it converged."""


@shows_progress
def solve(
    A: Any,
    b: Any,
    *,
    method: str = "auto",
    precond: Any = "auto",
    rtol: float | None = None,
    atol: float = 0.0,
    maxiter: int | None = None,
    x0: Any = None,
    missing: Any = None,
    null_space: Any = None,
    damp: float = 0.0,
    restart: int = 30,
    coordinates: Any = None,
    block_size: int | None = None,
    near_null: Any = None,
    fields: Any = None,
    coarsening: str | None = None,
    smoother: str | None = None,
    degree: int | None = None,
    overlap: int | None = None,
    subdomain: str | None = None,
    callback: Callable[[int, float], object] | None = None,
    check: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    checkpoint_seconds: float | None = None,
) -> Solution:
    """Solves `A x = b`, or minimises `‖b - A x‖`.

    Collective. The solve has converged when `‖b - A x‖ <= max(rtol ‖b‖, atol)`, or when x is as good as rounding
    allows. If the rows differ widely in size, the test must also hold once they are equilibrated.

    The options from `coordinates` to `subdomain` are those of `preconditioner`, with the same meanings of None. They
    need a `precond` that is the name of a preconditioner which takes them.

    Args:
        A: A DistTensor, a matrix-free operator, or any source of `distribute`, which is then loaded in this process.
        b: The right-hand side: a NumPy or GPU array, a DistArray, a Dask array or a frame. Each column, in each batch
            of A, is a system of its own.
        method: `"auto"`, `"cg"`, `"pipelined_cg"`, `"minres"`, `"cocg"`, `"bicgstab"`, `"gmres"`, `"fgmres"` or
            `"lsqr"`.
        precond: A name as in `preconditioner`, a Preconditioner, or an approximate inverse: a DistTensor, an operator,
            a function of a DistArray, or a SciPy matrix or LinearOperator. `"auto"` starts with Jacobi, and moves on to
            multigrid, ILU or LU if that is slow or fails. None means `"none"`.
        rtol: The relative tolerance. None means 1e-8, or 1e-5 in single precision.
        atol: The absolute tolerance, in the units of b.
        maxiter: The most iterations. None allows ten times the rows, and at least 1,000, for each stage of `"auto"`.
        x0: The first guess, in any form that b may have. None means zero.
        missing: The number that stands in for a row label that a frame b lacks. With None, that is an error.
        null_space: A vector that A annihilates, or a column for each. x is then orthogonal to them. With None, only the
            constant vector is found, if the rows of A add up to zero.
        damp: If it is not 0, LSQR minimises `‖b - A x‖² + damp² ‖x‖²`, whatever the shape of A.
        restart: The iterations after which GMRES starts anew.
        coordinates: The coordinates of a mesh's nodes, for multigrid. Give them for elasticity.
        block_size: The unknowns of a node for multigrid, or the rows of a block for `block_jacobi`.
        near_null: The vectors that A nearly annihilates, for multigrid.
        fields: Each row's field, 0 or 1, for `schur`.
        coarsening: `"aggregation"` or `"classical"`, for multigrid.
        smoother: `"chebyshev"` or `"ilu"`, for multigrid.
        degree: The degree of a Chebyshev polynomial.
        overlap: The layers of rows that subdomains share, for `schwarz`.
        subdomain: `"ilu"` or `"lu"`, for `schwarz`.
        callback: It is called as `callback(iteration, residual)` for each iteration, unless it is None. If it raises
            `StopIteration` on any rank, the solve returns the Solution so far.
        check: Whether a failure raises `NotConverged`. Otherwise the Solution tells of it.
        checkpoint: A folder that all workers see. The call goes on from what is there, and saves its state there. None
            saves nothing.
        checkpoint_every: The iterations between checkpoints. With None, only the time counts.
        checkpoint_seconds: The time between checkpoints. None means 600, or no limit if `checkpoint_every` is given.

    Returns:
        x, with the residual, the iterations and the reason why they ended.

    Raises:
        NotConverged: If a system misses the tolerance and `check` is true. Its `solution` is the Solution.
        Checkpointed: On SIGUSR1 or SIGTERM, with a `checkpoint` folder, once the state is saved.
        Error: If the arrays or options do not fit the matrix, or the checkpoint is of another problem.
    """
    checkpoints = checkpoints_of(checkpoint, checkpoint_every, checkpoint_seconds)
    settings = SolveSettings(method, rtol, maxiter, restart, checkpoints, atol, damp)
    hints = GivenHints(coordinates, near_null, fields)
    options = (block_size, degree, coarsening, smoother, overlap, subdomain)
    if precond is None or isinstance(precond, str):
        precond = PreconditionerChoice("none" if precond is None else precond, *options)
    elif any(each is not None for each in (*options, *hints)):
        raise InputError(
            "Options such as block_size and coordinates are for a preconditioner that is given by its name."
        )
    if not (callback is None or callable(callback)):
        raise InputError(f"callback must be a function of the iteration and the residual, not {callback!r}.")
    listener = None if callback is None else _Listener(callback)
    with ExitStack() as stack, interruptible():
        if checkpoints:
            stack.enter_context(stopping.catching(pass_on=True))
        matrix = A if isinstance(A, DistTensor | MatrixFree) else stack.enter_context(distribute_for("solve", A))
        solution = matrix._view.handle.engine.repeat_after_loss(
            lambda: _solve(matrix, _GivenArrays(b, missing, x0, hints, null_space), precond, settings, listener)
        )
    if check and not solution.converged and solution.reason != _STOPPED:
        raise NotConverged(failure(solution), solution)
    return solution


def checkpoints_of(
    folder: str | os.PathLike[str] | None, every: int | None, seconds: float | None
) -> Checkpoints | None:
    if folder is None and (every is not None or seconds is not None):
        raise InputError("An interval between checkpoints needs a folder for them: give `checkpoint=`.")
    return None if folder is None else Checkpoints(Path(folder).absolute(), every, seconds)


class _GivenArrays(NamedTuple):
    """The dense arguments of a solve, in whatever form the user has them."""

    b: Any
    missing: Any
    x0: Any
    hints: GivenHints
    null_space: Any


class _Listener:
    """The user's callback, which is not called again once it has raised StopIteration.

    Remote workers learn of that late, and may have ended the solve by then.
    """

    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self.has_stopped = False

    def __call__(self, iteration: int, residual: float) -> None:
        if self.has_stopped:
            raise StopIteration
        try:
            self._callback(iteration, residual)
        except StopIteration:
            self.has_stopped = True
            raise


def _as_stopped(outcome: Outcome) -> Outcome:
    """The outcome of a solve that its callback has ended."""
    converged = np.isin(outcome.reasons, SUCCESSES)
    advice = "" if converged.all() else "The callback stopped the solve."
    return outcome._replace(reasons=np.where(converged, outcome.reasons, _STOPPED), advice=advice)


def _is_least_squares(A: DistOperator, settings: SolveSettings, precond: Any) -> bool:
    if len(A.shape) < 2:
        raise InputError(f"A solve needs a matrix or a batch of them, but the tensor is {dimensions(A.shape)}.")
    square = A.shape[-1] == A.shape[-2]
    places = A._view.handle.places
    method = settings.method
    if settings.asks_for_least_squares or (method == "auto" and not square):
        if not isinstance(precond, PreconditionerChoice):
            raise InputError("Least squares take the preconditioner none or jacobi, by name.")
        return True
    if not square:
        cure = 'Use `method="lsqr"`.' + (f" {LIKE_AN_ARRAY}" if isinstance(A, MatrixFree) else "")
        raise InputError(f"{method} needs a square matrix, but this one is {dimensions(A.shape)}. {cure}")
    if len(A.shape) == 2 and places[0] is not places[1]:
        if places[0].ids != places[1].ids:
            raise InputError(
                "A solve needs rows and columns with the same labels. Make the tensor with shared_ids=True, or use "
                '`method="lsqr"`.'
            )
        preconditioning.require_like_sides(A)
    return False


def _solve(
    A: DistTensor | MatrixFree, given: _GivenArrays, precond: Any, settings: SolveSettings, listener: _Listener | None
) -> Solution:
    began = time.perf_counter()
    view, engine = A._view, A._view.handle.engine
    least_squares = _is_least_squares(A, settings, precond)
    b = operands.right_hand_side(view, given.b, given.missing, least_squares)
    guess = None if given.x0 is None else operands.to_distarray(view, given.x0, 1, "x0")
    first_column = len(A.shape) - 1
    if 0 in b.shape[first_column:]:
        raise InputError(f"The right-hand side has the shape {b.shape}, and so no columns.")
    if guess is not None and guess.shape[first_column:] != b.shape[first_column:]:
        raise InputError(f"x0 has the shape {guess.shape}, which does not go with b's, {b.shape}.")
    if not isinstance(precond, PreconditionerChoice):
        precond = preconditioning.users_inverse(A, precond)
    dtype = inexact(A.dtype, b.dtype)
    if any(each.dtype.kind == "c" for each in (precond, guess) if isinstance(each, DistOperator | DistArray)):
        dtype = inexact(dtype, np.dtype(np.complex64))
    hints = Hints()
    if isinstance(precond, PreconditionerChoice):
        precond, hints = preconditioning.with_hints(A, precond, given.hints)
    vectors = (b._vector, None if guess is None else guess._vector, hints, _null_vectors(A, given.null_space, dtype))
    side = int(least_squares)
    x, outcome = engine.run(
        _solve_on_worker, A, precond, vectors, side, dtype, settings, listener and engine.relay(listener)
    )
    if outcome.stopped or (listener and listener.has_stopped):
        outcome = _as_stopped(outcome)

    reasons = outcome.reasons.tolist()
    failed = [reason for reason in reasons if reason not in SUCCESSES]
    systems = (*b.shape[: first_column - 1], *b.shape[first_column:])
    return Solution(
        x=operands.to_caller_type(view.handle, DistArray(x, view.place(side))._headed(b._heading), given.b),
        converged=not failed,
        reason=failed[0] if failed else "least_squares" if "least_squares" in reasons else "converged",
        iterations=outcome.iterations,
        residual=float(outcome.residuals.max(initial=0)),
        seconds=outcome.seconds,
        resumed_from=outcome.resumed_from,
        method=outcome.method,
        precond=outcome.precond,
        rtol=outcome.rtol,
        setup_seconds=time.perf_counter() - began - outcome.seconds,
        history=outcome.history,
        residuals=outcome.residuals.reshape(systems),
        reasons=outcome.reasons.reshape(systems),
        advice=outcome.advice,
    )


def _null_vectors(A: DistOperator, given: Any, dtype: DType) -> Vector | None:
    if given is None:
        return None
    vectors = operands.to_distarray(A._view, given, 1, "null_space")
    if 0 in vectors.shape[len(A.shape) - 1 :] or (vectors.dtype.kind == "c" and dtype.kind != "c"):
        raise InputError("null_space must have at least one vector, and be real if the matrix and b are.")
    return vectors._vector


def _solve_on_worker(
    A: DistOperator,
    precond: PreconditionerChoice | DistOperator,
    vectors: tuple[Vector, Vector | None, Hints, Vector | None],
    side: int,
    dtype: DType,
    settings: SolveSettings,
    callback: Callback | None,
) -> tuple[Vector, Outcome]:
    """`vectors` are b, x0, the hints and null_space. x is divided as that `side` of the matrix is."""
    view, matrix = A._view, A._view.handle.matrix
    b, guess, hints, null_space = vectors
    matrix.worker.comm.record_call(f"solve with {'the transpose of ' if view.transposed else ''}{matrix.name}")
    x = matrix.empty(view.sides[side], dtype, view.trailing(side, b.shape), like=b)
    own = precond._local_operator() if isinstance(precond, DistOperator) else precond
    if isinstance(precond, DistTensor):
        precond._view.handle.matrix.preconditioned.add(matrix)
    given = solvers.UserVectors(b, x, guess, hints, null_space)
    return x, solvers.solve(A._local_operator(), own, given, settings, callback, matrix.solver_cache)


def failure(solution: Solution) -> str:
    """The message of a solve that has not converged."""
    failed = np.count_nonzero(~np.isin(solution.reasons, SUCCESSES))
    systems = solution.reasons.size
    which = f" in {failed:,} of {systems:,} systems" if systems > 1 else ""
    if solution.residual <= solution.rtol:
        shortfall = f"but only because some equations outweigh the others, which are short of {solution.rtol:g}"
    else:
        shortfall = f"short of {solution.rtol:g}"
    return (
        f"The solve by {solution.method} with {solution.precond} stopped after "
        f"{counted(solution.iterations, 'iteration')} with a residual of {solution.residual:.3g}, "
        f"{shortfall}{which}. {solution.advice}"
    )
