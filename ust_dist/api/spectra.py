"""eigsh and svd."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import scipy.sparse as sp

from ust_dist import stopping
from ust_dist.api import algebra, operands, preconditioning
from ust_dist.api.array import DistArray
from ust_dist.api.dist_tensor import DistTensor, diag
from ust_dist.api.distributing import distribute, distribute_for
from ust_dist.api.matrix_free import MatrixFree
from ust_dist.api.operator import DistOperator
from ust_dist.api.preconditioning import GivenHints
from ust_dist.api.solving import checkpoints_of
from ust_dist.engines.base import interruptible
from ust_dist.errors import InputError, NotConverged
from ust_dist.progress_display import shows_progress
from ust_dist.solvers.eigen import eigsh as eigenvalues
from ust_dist.solvers.eigen import svd as singular_values
from ust_dist.solvers.eigen.settings import Spectrum, SpectrumSettings
from ust_dist.solvers.preconditioners.choice import PreconditionerChoice
from ust_dist.solvers.preconditioning import Hints
from ust_dist.tensor.types import Array, DType, inexact
from ust_dist.tensor.wording import counted, dimensions

T = TypeVar("T")
Operator = DistTensor | MatrixFree


@shows_progress
def eigsh(
    A: Any,
    k: int = 6,
    M: Any = None,
    *,
    which: str | None = None,
    tol: float | None = None,
    maxiter: int | None = None,
    precond: Any = "auto",
    coordinates: Any = None,
    block_size: int | None = None,
    near_null: Any = None,
    distributed: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    checkpoint_seconds: float | None = None,
) -> tuple[Array, Any]:
    """Finds the smallest or the largest eigenvalues of `A x = value M x`, and their vectors.

    Collective. A pair is found when its true residual, in the norm of the inverse of M's diagonal, is at most
    `tol * abs(value)`, or is as small as rounding allows.

    Args:
        A: A DistTensor, a matrix-free operator, or any source of `distribute`, which is then loaded in this process. It
            must be symmetric or Hermitian.
        k: The number of eigenvalues.
        M: The mass matrix, in any form that A may have, or a vector of lumped masses. It must be symmetric or
            Hermitian, and have no negative eigenvalue. None means the identity.
        which: `"SA"` for the smallest values or `"LA"` for the largest, by sign and not by magnitude. None is refused.
        tol: The relative tolerance. None means 1e-8, or 1e-5 in single precision.
        maxiter: The most iterations. None allows ten times the rows, and at least 1,000.
        precond: As in `solve`, except for `"schur"`. One of your own must be positive definite. None means `"none"`.
        coordinates: The coordinates of a structure's nodes, for multigrid. This and the next two are as in
            `preconditioner`, also if they are None.
        block_size: The unknowns of a node for multigrid, or the rows of a block for `block_jacobi`.
        near_null: The vectors that A nearly annihilates, for multigrid.
        distributed: Whether the vectors stay on the workers as a DistArray.
        checkpoint: A folder that all workers see. The call goes on from what is there, and saves its state there. None
            saves nothing.
        checkpoint_every: The iterations between checkpoints. With None, only the time counts.
        checkpoint_seconds: The time between checkpoints. None means 600, or no limit if `checkpoint_every` is given.

    Returns:
        The rising values as a NumPy array, and the vectors, which are orthonormal in M's inner product. Those are the
            columns of a NumPy array, of a Dask frame if A has labels, or of a DistArray if `distributed`.

    Raises:
        NotConverged: If a value misses the tolerance. Its `solution` is what would have been returned.
        Checkpointed: On SIGUSR1 or SIGTERM, with a `checkpoint` folder, once the state is saved.
        Error: If A or M breaks these rules, `k` exceeds the rows or M's rank, the values asked for are infinite, or the
            checkpoint is of another problem.
    """
    checkpoints = checkpoints_of(checkpoint, checkpoint_every, checkpoint_seconds)
    settings = SpectrumSettings(k, which, tol, maxiter, checkpoints)  # type: ignore[arg-type]
    hints = GivenHints(coordinates, near_null)
    if precond is None or isinstance(precond, str):
        precond = PreconditionerChoice("none" if precond is None else precond, block_size)
    elif any(each is not None for each in (block_size, *hints)):
        raise InputError("block_size, coordinates and near_null are for a preconditioner that is given by its name.")
    with _opened("eigsh", A, settings) as matrix:

        def attempt() -> tuple[Spectrum, tuple[Array, Any]]:
            found = find_eigenpairs(matrix, M, precond, hints, settings)
            return found, (found.values, _as_result(matrix, found, 0, distributed))

        return _checked(matrix, attempt, "eigenvalues")


@shows_progress
def svd(
    A: Any,
    k: int = 6,
    *,
    tol: float | None = None,
    maxiter: int | None = None,
    distributed: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    checkpoint_seconds: float | None = None,
) -> tuple[Any, Array, Any]:
    """Finds the largest singular values of a matrix, and their vectors.

    Collective. A triplet is found when the true residuals `A v - s u` and `Aᴴ u - s v` are at most `tol * s`, or as
    small as rounding allows beside the largest value.

    Args:
        A: A DistTensor, a matrix-free operator, or any source of `distribute`, which is then loaded in this process. An
            operator needs its adjoint.
        k: The number of singular values.
        tol: The relative tolerance. None means 1e-8, or 1e-5 in single precision.
        maxiter: The most iterations. None allows ten times the smaller side, and at least 1,000.
        distributed: Whether the vectors stay on the workers as DistArrays.
        checkpoint: A folder that all workers see. The call goes on from what is there, and saves its state there. None
            saves nothing.
        checkpoint_every: The iterations between checkpoints. With None, only the time counts.
        checkpoint_seconds: The time between checkpoints. None means 600, or no limit if `checkpoint_every` is given.

    Returns:
        `U`, the falling values `s` and `Vh`, as from `numpy.linalg.svd`. `U` and `Vh.T` are NumPy arrays, Dask frames
            if A has labels, or DistArrays if `distributed`.

    Raises:
        NotConverged: If a value misses the tolerance. Its `solution` is what would have been returned.
        Checkpointed: On SIGUSR1 or SIGTERM, with a `checkpoint` folder, once the state is saved.
        Error: If A is not a matrix, `k` exceeds its smaller side, or the checkpoint is of another problem.
    """
    settings = SpectrumSettings(k, "LA", tol, maxiter, checkpoints_of(checkpoint, checkpoint_every, checkpoint_seconds))
    with _opened("svd", A, settings) as matrix:

        def attempt() -> tuple[Spectrum, tuple[Any, Array, Any]]:
            found = find_singular_triplets(matrix, settings)
            u, v = (_as_result(matrix, found, side, distributed) for side in (0, 1))
            vh = v.T if distributed or isinstance(v, np.ndarray) else TransposedFrame(v, (k, matrix.shape[1]))
            return found, (u, found.values, vh)

        return _checked(matrix, attempt, "singular values")


class TransposedFrame:
    """Vh of a tensor with labels. Its `T` is a Dask frame that is indexed by the labels of the tensor's columns."""

    def __init__(self, frame: Any, shape: tuple[int, int]) -> None:
        self.T = frame
        self.shape = shape

    def __repr__(self) -> str:
        return f"<the {dimensions(self.shape)} transpose of a Dask frame, which is its T>"


def _as_result(A: Operator, found: Spectrum, side: int, distributed: bool) -> Any:
    """A frame's columns are named by texts, since Parquet takes no others."""
    names = [str(number) for number in range(len(found.values))]
    return operands.as_result(A._view, side, found.vectors[side], distributed, names)


@contextmanager
def _opened(function: str, A: Any, settings: SpectrumSettings) -> Iterator[Operator]:
    with ExitStack() as stack, interruptible():
        if settings.checkpoints:
            stack.enter_context(stopping.catching(pass_on=True))
        yield A if isinstance(A, Operator) else stack.enter_context(distribute_for(function, A))


def _checked(A: Operator, attempt: Callable[[], tuple[Spectrum, T]], what: str) -> T:
    found, result = A._view.handle.engine.repeat_after_loss(attempt)
    if not found.is_converged.all():
        raise NotConverged(failure(found, what), result)
    return result


def failure(found: Spectrum, what: str) -> str:
    """The message of a search for eigenvalues or singular values that has not converged."""
    advice = "The residuals have stopped falling. Raise `tol=`, or leave out rows that are far larger than the others."
    if found.reason == "maxiter":
        advice = "Raise `maxiter=` or `tol=`."
    if len(found.vectors) == 1:
        advice += f" The preconditioner was {found.precond}."
    if found.precond.startswith("amg") and "near_null" not in found.precond:
        advice += " For a structure, give its `coordinates=`."
    return (
        f"Only {np.count_nonzero(found.is_converged)} of {len(found.values)} {what} have met the tolerance "
        f"{found.tol:g} after {counted(found.iterations, 'iteration')}. The largest relative residual of the others is "
        f"{found.residuals[~found.is_converged].max():.3g}. {advice}"
    )


def _require_matrix(function: str, A: DistOperator, k: int, what: str) -> None:
    if len(A.shape) != 2:
        raise InputError(f"{function} needs a matrix, but the tensor is {dimensions(A.shape)}.")
    if k > min(A.shape):
        raise InputError(f"k is {k:,}, but a {dimensions(A.shape)} matrix has only {counted(min(A.shape), what)}.")


def find_singular_triplets(A: Operator, settings: SpectrumSettings) -> Spectrum:
    """Its vectors are U, and the transpose of Vh."""
    _require_matrix("svd", A, settings.k, "singular value")
    found: Spectrum = A._view.handle.engine.run(_svd_on_worker, A, settings)
    return found


def _svd_on_worker(A: DistOperator, settings: SpectrumSettings) -> Spectrum:
    found = singular_values.svd(A._local_operator(), settings, inexact(A.dtype))
    u, v = found.vectors
    return found._replace(vectors=(u, v.mapped(np.conj, v.dtype) if v.dtype.kind == "c" else v))


def find_eigenpairs(A: Operator, M: Any, precond: Any, given: GivenHints, settings: SpectrumSettings) -> Spectrum:
    """`precond` is a PreconditionerChoice, or what the user has built."""
    if len(A.shape) == 2 and A.shape[0] != A.shape[1]:
        raise InputError(f"eigsh needs a square matrix, but this one is {dimensions(A.shape)}. Use svd.")
    _require_matrix("eigsh", A, settings.k, "eigenvalue")
    if A._view.place(0).ids != A._view.place(1).ids:
        raise InputError("eigsh needs rows and columns with the same labels. Make the tensor with shared_ids=True.")
    preconditioning.require_like_sides(A)
    hints = Hints()
    if isinstance(precond, PreconditionerChoice):
        precond, hints = preconditioning.with_hints(A, precond, given)
    else:
        precond = preconditioning.users_inverse(A, precond)
    with ExitStack() as stack:
        mass = None if M is None else _divided_like(A, M, stack)
        dtype = inexact(A.dtype, A.dtype if mass is None else mass.dtype)
        if isinstance(precond, DistOperator) and precond.dtype.kind == "c" and dtype.kind != "c":
            raise InputError("The preconditioner is complex, but the matrices are real.")
        found: Spectrum = A._view.handle.engine.run(_eigsh_on_worker, A, mass, precond, hints, settings, dtype)
    return found


def _divided_like(A: Operator, M: Any, stack: ExitStack) -> DistOperator:
    """M on A's workers and with A's cut. The `stack` closes the tensors that are made for that."""
    handle = A._view.handle
    if isinstance(M, np.ndarray) and M.shape == A.shape[:1] and A._view.labels:
        M = A.scatter(M)  # which gives it the labels
    if isinstance(M, DistArray):
        M = stack.enter_context(diag(M))
    elif isinstance(M, np.ndarray) and M.ndim == 1:
        M = sp.diags_array(M)
    if not isinstance(M, DistOperator):
        place: dict[str, Any] = {"engine": handle.engine.current(), "device": handle.info.settings.device}
        M = stack.enter_context(distribute(M, **place, deterministic=handle.info.settings.deterministic))
        has_other_cut = True  # whatever cut it has got depends on the workers, and so would the bits
    else:
        has_other_cut = M._view.handle.cut.bounds != handle.cut.bounds
    if M.shape != A.shape:
        raise InputError(f"M must have the matrix's shape, {dimensions(A.shape)}, but it is {dimensions(M.shape)}.")
    if any(M._view.place(side).ids != A._view.place(0).ids for side in (0, 1)):
        raise InputError("M has other labels than the matrix. Make it from the matrix, as in diag(A.sum(axis=1)).")
    fits = all(preconditioning.is_divided_like(A._view, M._view, side) for side in (0, 1))
    if isinstance(M, DistTensor) and (has_other_cut or not fits):
        return stack.enter_context(DistTensor(algebra.divide_like(M._view, A._view)))
    if not fits:
        raise InputError("M's rows are on other workers than the matrix's. Give matrix_free the matrix as its like.")
    mass: DistOperator = M
    return mass


def _eigsh_on_worker(
    A: DistOperator,
    M: DistOperator | None,
    precond: PreconditionerChoice | DistOperator,
    hints: Hints,
    settings: SpectrumSettings,
    dtype: DType,
) -> Spectrum:
    own = precond._local_operator() if isinstance(precond, DistOperator) else precond
    mass = None if M is None else M._local_operator()
    return eigenvalues.eigsh(A._local_operator(), mass, own, hints, settings, dtype)
