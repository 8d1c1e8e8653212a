"""A solve with the user's vectors. It keeps its preconditioner and its solver for the next solve of the same kind."""

import math
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from ust_dist import timing
from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.linalg import reductions
from ust_dist.linalg.operator import LinearOperator
from ust_dist.linalg.vector import Vector
from ust_dist.solvers.checkpointing import locked
from ust_dist.solvers.iteration import Callback
from ust_dist.solvers.later_stages import later_stages_for
from ust_dist.solvers.preconditioners.choice import PreconditionerChoice
from ust_dist.solvers.preconditioning import Hints, build
from ust_dist.solvers.settings import Outcome, SolveSettings
from ust_dist.solvers.solver import Solver, SolverVectors
from ust_dist.solvers.strategy import Strategy

SolverCache = dict[str, tuple[object, object]]
"""The last preconditioners and the last solver, each with all that it was built from."""


class UserVectors(NamedTuple):
    """The vectors of a solve, with any permutation of rows and any dtype. That of x sets the working precision."""

    b: Vector
    x: Vector
    guess: Vector | None = None
    hints: Hints = Hints()
    null_space: Vector | None = None


def solve(
    matrix: LinearOperator,
    precond: PreconditionerChoice | LinearOperator,
    vectors: UserVectors,
    settings: SolveSettings,
    callback: Callback | None,
    cache: SolverCache,
) -> Outcome:
    """Collective. Writes the solution into `vectors.x`.

    The entries of the `cache` are removed during the solve and put back at its end, so an error leaves none half done.
    """
    comm, x = matrix.worker.comm, vectors.x
    given = None if isinstance(precond, PreconditionerChoice) else precond
    arrays = f"b={vectors.b.info}, x0={vectors.guess and vectors.guess.info}"
    if vectors.null_space:
        arrays += f", null_space={vectors.null_space.info}"
    comm.record_call(f"solve({arrays}, {precond}, {settings})")
    least_squares = settings.asks_for_least_squares or matrix.layouts[0].extent != matrix.layouts[1].extent
    is_automatic = isinstance(precond, PreconditionerChoice) and precond.name == "auto"
    preconditioner_key = (matrix, precond, least_squares, settings.method if is_automatic else None)
    shapes = (x.type, vectors.guess is None, _null_vectors(matrix, vectors))
    solver_key = (*preconditioner_key, settings.method, settings.restart, settings.damp, *shapes)
    preconditioner_lock = given.lock if given else nullcontext()
    with preconditioner_lock, matrix.lock:
        kept = _take_from(cache, preconditioner=preconditioner_key, solver=solver_key)
        (strategy, solver), callback = _agree(matrix, kept, callback)
        if not isinstance(strategy, Strategy):
            strategy = _strategy(matrix, precond, vectors.hints, settings.method, least_squares)
        with locked(comm, settings.checkpoints) if settings.checkpoints else nullcontext():
            if not isinstance(solver, Solver):
                with timing.section(timing.SETUP, calls=1):
                    solver = Solver(matrix, strategy, _solver_vectors(matrix, vectors), settings)
            work = solver.vectors
            work.b.assign(matrix.to_layout(vectors.b, 0))
            if work.guess and vectors.guess:
                work.guess.assign(matrix.to_layout(vectors.guess, 1))
            if solver.null_space and vectors.null_space:
                with timing.section(timing.SETUP):
                    solver.null_space.load(vectors.null_space)
            outcome = solver.solve(settings, callback)
            if x.order is matrix.order:
                matrix.to_layout(x, 1).assign(work.x)
            else:
                x.assign_permuted(work.x)
        if matrix.is_deterministic and strategy.first.is_deterministic and vectors.hints == Hints():
            cache["solver"] = (solver_key, solver)
            if given is None:
                cache["preconditioner"] = (preconditioner_key, strategy)
        return outcome


def _strategy(
    matrix: LinearOperator,
    precond: PreconditionerChoice | LinearOperator,
    hints: Hints,
    method: str,
    least_squares: bool,
) -> Strategy:
    if not isinstance(precond, PreconditionerChoice):
        return Strategy(matrix, precond)
    with timing.section(timing.SETUP):
        first = build(precond, matrix, hints, least_squares=least_squares)
    is_automatic = precond.name == "auto" and not least_squares
    return Strategy(matrix, first, later_stages_for(matrix, precond, hints, method) if is_automatic else None)


def _take_from(cache: SolverCache, **keys: object) -> list[object | None]:
    """Empties the cache, and returns what was built from these keys."""
    entries = [cache.pop(name, (None, None)) for name in keys]
    return [built if own_key == key else None for (own_key, built), key in zip(entries, keys.values(), strict=True)]


def _agree(
    matrix: LinearOperator, kept: list[object | None], callback: Callback | None
) -> tuple[list[object | None], Callback | None]:
    """Returns what all ranks have kept, and a callback if any rank has one, since all must then listen for its stop.

    This is the solve's first message, so ranks that disagree on its options learn of it before any work is done.
    """
    own = np.array([callback is not None, *(each is None for each in kept)])
    has_callback, *missing = reductions.over_ranks(matrix.worker, own, np.logical_or)
    if has_callback and callback is None:
        callback = _ignore
    return [None if is_missing else each for each, is_missing in zip(kept, missing, strict=True)], callback


def _ignore(iteration: int, residual: float) -> None:
    """The callback of a rank that was given none."""


def _trailing(matrix: LinearOperator, vector: Vector) -> tuple[int, ...]:
    """The shape of a user's vector after its batches and rows."""
    return vector.shape[1 + (matrix.batches.dimensions if matrix.batches else 0) :]


def _null_vectors(matrix: LinearOperator, given: UserVectors) -> int | None:
    return None if given.null_space is None else math.prod(_trailing(matrix, given.null_space))


def _solver_vectors(matrix: LinearOperator, given: UserVectors) -> SolverVectors:
    trailing = _trailing(matrix, given.x)

    def new(axis: int) -> Vector:
        return Vector.empty(matrix.worker, matrix.layouts[axis], given.x.dtype, trailing).ordered_as(matrix.order)

    with raise_on_all_ranks(matrix.worker.comm):
        return SolverVectors(
            b=new(0), x=new(1), guess=new(1) if given.guess else None, null_vectors=_null_vectors(matrix, given)
        )
