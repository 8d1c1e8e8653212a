"""Preconditioners that are built once and used for many solves, and those that users bring."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ust_dist import timing
from ust_dist.api import operands
from ust_dist.api.array import DistArray
from ust_dist.api.coordinates import rigid_motions_along
from ust_dist.api.dist_tensor import DistTensor
from ust_dist.api.handle import TensorView
from ust_dist.api.matrix_free import MatrixFree, matrix_free
from ust_dist.api.operator import DistOperator
from ust_dist.devices.dlpack import on_host
from ust_dist.errors import InputError
from ust_dist.linalg.operator import LinearOperator
from ust_dist.linalg.vector import Vector
from ust_dist.progress_display import shows_progress
from ust_dist.solvers.preconditioners.choice import PreconditionerChoice
from ust_dist.solvers.preconditioning import Hints, build
from ust_dist.tensor.interop import cupy_sparse
from ust_dist.tensor.types import inexact
from ust_dist.tensor.wording import dimensions


class GivenHints(NamedTuple):
    """What the user has said about the unknowns, in whatever form they have it."""

    coordinates: Any = None
    near_null: Any = None
    fields: Any = None


class Preconditioner(DistOperator):
    """An approximate inverse of a matrix, which many solves can share.

    It is made by `preconditioner`, and not by calling the class. `M @ r` applies it to a dense array, and gives the
    same kind of array, or raises `Error` if that does not fit the matrix. That is collective, and its properties are
    not.
    """

    def __init__(self, A: DistTensor | MatrixFree, choice: PreconditionerChoice, given: GivenHints) -> None:
        super().__init__(A._view, inexact(A.dtype))
        self._matrix = A

        def first_build() -> None:
            self._choice, self._hints = with_hints(A, choice, given)
            self._build(previous=None)

        A._view.handle.engine.repeat_after_loss(first_build)

    def _build(self, previous: LinearOperator | None) -> None:
        handle = self._view.handle
        self._local: LinearOperator = handle.engine.run(
            _build_on_worker, self._matrix, self._choice, self._hints, previous
        )
        self._engine = handle.engine.current()
        self._division = handle.cut.bounds, handle.info.first_shard

    def _rebuild_if_moved(self) -> bool:
        """Builds it anew if the matrix has been rebalanced, or its engine has gained workers. Returns whether so."""
        handle = self._view.handle
        engine = self._engine
        if not engine.is_remote or engine.has_lost_a_worker:
            return False
        if engine.current() is engine and self._division == (handle.cut.bounds, handle.info.first_shard):
            return False
        axis = self._view.sides[0]
        self._hints = Hints(*(vector and engine.refit(vector, handle.matrix, axis) for vector in self._hints))
        self._build(previous=None)
        return True

    def __getstate__(self) -> dict[str, Any]:
        """Every use on Dask workers pickles it, so this is where it follows its matrix."""
        self._rebuild_if_moved()
        return vars(self)

    @shows_progress
    def update(self) -> None:
        """Takes the present values of the matrix that it was built from.

        Collective. Multigrid keeps its coarse unknowns and its transfers, which saves most of a set-up. If the values
        have changed so much that the iterations grow, build a new one. Any other preconditioner is built anew.

        Raises:
            Error: If the matrix is closed, or its new values do not suit the preconditioner.
        """
        if not self._rebuild_if_moved():
            self._build(previous=self._local)

    def _local_operator(self) -> LinearOperator:
        return self._local

    def aslinearoperator(self) -> Any:
        """Wraps the preconditioner as the `M` of SciPy's solvers.

        Not collective, but its products are, so every rank must run the same solver.

        Returns:
            A `scipy.sparse.linalg.LinearOperator` on whole NumPy arrays.

        Raises:
            Error: If the matrix has batches.
        """
        return self._scipy_operator(adjoint=None)

    def __repr__(self) -> str:
        return f"<Preconditioner for {dimensions(self.shape)}, {self.dtype}>"


@shows_progress
def preconditioner(
    A: DistTensor | MatrixFree,
    name: str,
    *,
    coordinates: Any = None,
    block_size: int | None = None,
    near_null: Any = None,
    fields: Any = None,
    coarsening: str | None = None,
    smoother: str | None = None,
    degree: int | None = None,
    overlap: int | None = None,
    subdomain: str | None = None,
) -> Preconditioner:
    """Builds a preconditioner once, for the `precond` of many solves.

    Collective. New values of the matrix reach it only through its `update`.

    Args:
        A: A square DistTensor or matrix-free operator.
        name: `"none"`, `"jacobi"`, `"block_jacobi"`, `"chebyshev"`, `"amg"`, `"schur"`, `"ilu"`, `"schwarz"` or `"lu"`.
            Here `"auto"` gives only a scaling.
        coordinates: For multigrid, which is `amg` and `schur`: an array with a row for each node, in A's order. It
            gives the size of a node and the rigid motions. None leaves those to the next two arguments.
        block_size: The unknowns of a node for multigrid, or the rows of a block for `block_jacobi`. With None,
            multigrid looks for nodes of 2, 3 or 6 unknowns, and blocks have 6 rows.
        near_null: For multigrid, a column for each vector that A nearly annihilates. None takes each unknown of a node
            to be constant.
        fields: For `schur`, a vector that is 0 in the rows of the first field and 1 in those of the second. None finds
            them from the diagonal.
        coarsening: For multigrid, `"aggregation"` or `"classical"`. None takes the first for Hermitian matrices, nodes
            and near-null vectors.
        smoother: For multigrid, `"chebyshev"` or `"ilu"`. None takes the first for Hermitian matrices, or if `degree`
            is given.
        degree: The degree of a Chebyshev polynomial. None means 3, or 2 in algebraic multigrid.
        overlap: For `schwarz`, the layers of rows that a shard takes from its neighbours. None means 2.
        subdomain: For `schwarz`, the factorisation of a subdomain: `"ilu"` or `"lu"`. None means `"ilu"`.

    Returns:
        The preconditioner, on A's workers.

    Raises:
        Error: If an option does not belong to `name`, or the matrix does not suit it, as when it is not square, has a
            zero on its diagonal, or has factors that do not fit the memory.
    """
    if not isinstance(A, DistTensor | MatrixFree) or len(A.shape) < 2 or A.shape[-1] != A.shape[-2]:
        raise InputError(f"A preconditioner is built for a square DistTensor or operator, not for {A!r}.")
    choice = PreconditionerChoice(name, block_size, degree, coarsening, smoother, overlap, subdomain)
    require_like_sides(A)
    return Preconditioner(A, choice, GivenHints(coordinates, near_null, fields))


def _build_on_worker(
    A: DistOperator, choice: PreconditionerChoice, hints: Hints, previous: LinearOperator | None
) -> LinearOperator:
    matrix = A._local_operator()
    comm = matrix.worker.comm
    comm.record_call(f"preconditioner({A._view.handle.matrix.name}, {choice}, previous={previous})")
    label = f"preconditioner {comm.calls.new_number()}, {choice}"
    A._view.handle.matrix.solver_cache.clear()  # it may hold the last reference to the one that this replaces
    with matrix.lock, timing.section(timing.SETUP, calls=1):
        built = build(choice, matrix, hints, lasting=True, previous=previous)
    built.label = label
    return built


def require_like_sides(A: DistOperator) -> None:
    """Refuses a square matrix whose operands are not divided as its results are."""
    bounds = A._view.handle.cut.bounds
    if len(A.shape) == 2 and bounds[0] != bounds[1]:
        raise InputError(
            "The matrix divides its operands among the ranks in another way than its rows, so it cannot be applied to "
            "its own results. Leave out own_columns, or give each rank's number of rows."
        )


def with_hints(A: DistOperator, choice: PreconditionerChoice, given: GivenHints) -> tuple[PreconditionerChoice, Hints]:
    """The choice with all that the user has said of the unknowns, and the vectors that say it."""
    near_null = given.near_null
    if given.coordinates is not None:
        if choice.name not in ("auto", "amg", "schur"):
            raise InputError(f"coordinates are for amg and schur, not for the preconditioner {choice.name}.")
        if near_null is not None or len(A.shape) != 2:
            raise InputError("coordinates give the near-null vectors of one matrix. Leave out near_null and batches.")
        node_size, near_null = rigid_motions_along(A._view, given.coordinates, choice.block_size)
        choice = replace(choice, block_size=node_size if node_size > 1 else None)
    if near_null is None and given.fields is None:
        return choice, Hints()
    choice = replace(choice, near_null=near_null is not None, fields=given.fields is not None)
    return choice, Hints(_near_null_vectors(A, near_null), _field_marks(A, given.fields))


def _near_null_vectors(A: DistOperator, given: Any) -> Vector | None:
    if given is None:
        return None
    vectors = operands.to_distarray(A._view, given, 0, "near_null")
    if inexact(vectors.dtype, A.dtype).kind != inexact(A.dtype).kind or 0 in vectors.shape[1:]:
        raise InputError("near_null must have at least one vector, and be real if the matrix is.")
    return vectors._vector


def _field_marks(A: DistOperator, given: Any) -> Vector | None:
    if given is None:
        return None
    marks = operands.to_distarray(A._view, given, 0, "fields")
    if len(marks.shape) >= len(A.shape):
        raise InputError(f"fields must have one element for each row, but its shape is {marks.shape}.")
    return marks._vector


def users_inverse(A: DistTensor | MatrixFree, inverse: Any) -> DistOperator:
    """What the user has built, or an approximate inverse: an operator, a function, or a matrix of SciPy's."""
    if isinstance(inverse, DistOperator):
        operator = inverse
    elif getattr(inverse, "shape", None) == A.shape and hasattr(inverse, "__matmul__"):
        operator = matrix_free(_WholeArrayProduct(inverse), A, dtype=inexact(A.dtype, np.dtype(inverse.dtype)))
    elif callable(inverse) and not hasattr(inverse, "shape"):
        operator = matrix_free(inverse, A, dtype=A.dtype)
    else:
        raise InputError(f"precond is a name, a function, or an operator of the shape {A.shape}, not {inverse!r}.")
    if operator.shape != A.shape or not all(is_divided_like(A._view, operator._view, side) for side in (0, 1)):
        raise InputError(
            "The preconditioner has another shape than the matrix, or its rows are on other workers. Build it from "
            "this matrix or from its copy, or give a function that multiplies. If one of the two matrices has been "
            "rebalanced, rebalance the other too."
        )
    return operator


def is_divided_like(matrix: TensorView, other: TensorView, side: int) -> bool:
    own = matrix.place(0)
    theirs = other.place(side)
    if own is theirs:
        return True
    if not own.is_like(theirs):
        return False
    bounds = matrix.handle.current_info().rank_bounds(matrix.sides[0])
    their_info = other.handle.current_info() if other.handle.is_open else other.handle.info
    return bounds == their_info.rank_bounds(other.sides[side])


class _WholeArrayProduct:
    """Multiplies a DistArray by a matrix that every rank has whole."""

    def __init__(self, matrix: Any) -> None:
        self._matrix = matrix.get() if cupy_sparse.recognises(matrix) else on_host(matrix)

    def __call__(self, r: DistArray) -> Any:
        return np.asarray(self._matrix @ r.gather())
