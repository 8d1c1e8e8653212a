"""An engine runs a rank-local function on every worker. This one runs it in the calling process."""

import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol, TypeVar, TypeVarTuple

import numpy as np

from ust_dist.comm.base import Comm
from ust_dist.comm.calls import WHOLE_ARRAY_RULE, checksum
from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.devices.base import DeviceArray
from ust_dist.errors import InputError
from ust_dist.linalg import exporting, rebalancing
from ust_dist.linalg.matrix import Matrix
from ust_dist.linalg.operations import TensorOperand
from ust_dist.linalg.rank_local import RankLocal
from ust_dist.linalg.vector import RankRows, Vector
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.types import Array, DType

if TYPE_CHECKING:
    from distributed import Client

log = logging.getLogger("ust_dist")

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
Part = TypeVar("Part", bound=RankLocal)
Listener = TypeVar("Listener", bound=Callable[..., object])

worker_comm: ContextVar[Comm | None] = ContextVar("worker_comm", default=None)
"""The communicator of the remote worker on which this code runs, if it runs on one."""


class RowOwner(Protocol):
    """A matrix or a vector, which says how rows are divided among the ranks."""

    @property
    def info(self) -> "RowBounds": ...


class RowBounds(Protocol):
    """The part of a matrix's or a vector's info that divides rows."""

    def rank_bounds(self, axis: int) -> tuple[int, ...]: ...


class Engine:
    """The engine of a single process, and the base of an MPI rank's. Its caller holds the rank-local objects.

    An engine with remote workers overrides the methods. Its caller holds proxies, which have an `info` like the
    objects that they stand for, and become those among the arguments of `run`.
    """

    is_remote = False
    has_lost_a_worker = False
    client: "Client | None" = None
    addresses: tuple[str, ...] = ()
    """Of the Dask client's workers, by rank."""

    def __init__(self, comm: Comm) -> None:
        self.comm = comm
        """As an argument of `run`, this is each worker's own communicator."""
        self.size = comm.size
        self.leads = comm.rank == 0
        """Whether this process is the one that prints and writes results."""

    def run(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Runs one of our functions on every worker. If a worker is lost, it is run again on those that remain."""
        return function(*arguments)

    def run_once(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Runs a function that must not be repeated. The loss of a worker during it is an error."""
        return function(*arguments)

    def repeat_after_loss(self, attempt: Callable[[], T]) -> T:
        """Makes several calls of `run` one unit, which starts again from its beginning if a worker is lost."""
        return attempt()

    def current(self) -> "Engine":
        """This engine, or the one that has taken its place after workers were lost or gained."""
        return self

    def widened(self) -> "Engine":
        """The engine over all the workers that there are now. It takes this one's place."""
        return self

    def join(self, other: "Engine") -> bool:
        """Has the newer of two engines of one Dask client take the other's place. Returns whether they are now one."""
        return self is other

    def join_holder_of(self, part: RankLocal) -> None:
        """Joins the engine that has an object. A join starts a unit of work again, so a long one does this first."""

    def restored(self, part: Part) -> Part:
        """The object, moved to the `current` engine or rebuilt there, so that its `info` is true again."""
        return part

    def keep_recipe(self, part: Part, function: Callable[[*Arguments], Part], *arguments: *Arguments) -> None:
        """Notes a call of `run` that gives the object again, for when its workers are lost or it cannot be moved."""

    def raise_if_lost(self) -> None:
        """Raises WorkerLost if a worker has gone."""

    def require_local(self, problem: str) -> None:
        """Raises an error with this message unless the workers' objects are in this process."""
        if self.is_remote:
            raise InputError(problem)

    def relay(self, listener: Listener) -> Listener:
        """An argument that all workers can call alike, to have `listener` called by each caller of `run`.

        If `listener` raises StopIteration, so does that call or, with remote workers, a later one.
        """
        return listener

    def divide(self, whole: DeviceArray, owner: RowOwner, axis: int | None) -> RankRows:
        """An argument that becomes each worker's rows of an array, or with no axis all of it.

        All callers must give the same array. One on a GPU is taken on trust.
        """
        if isinstance(whole, np.ndarray):
            self.comm.record_array(whole)
        return self._own_rows(whole, owner, axis)

    def scatter(self, whole: DeviceArray, matrix: Matrix, axis: int, dtype: DType) -> Vector:
        """A copy of an array, divided along an axis of a matrix."""
        comm = self.comm
        comm.record_call(
            f"scatter of the shape {whole.shape} and the type {dtype} along the axis {axis} of {matrix.name}"
        )
        # Differing arrays are no error here, since an `out` is often made from numpy.empty.
        if comm.size > 1 and isinstance(whole, np.ndarray) and not comm.same(checksum(whole)) and self.leads:
            log.warning("%s Each has kept its own rows.", WHOLE_ARRAY_RULE)
        with raise_on_all_ranks(comm):
            return matrix.copy_of(axis, self._own_rows(whole, matrix, axis), dtype, may_move=False)

    def refit(self, vector: Vector, matrix: Matrix, axis: int) -> Vector:
        """A copy that is divided along an axis of a matrix, and is to take the vector's place."""
        return self.run(rebalancing.divided_like, vector, matrix, axis)

    def gather(self, vector: Vector) -> Array:
        """A new NumPy array with all the rows, for each caller."""
        return vector.gather()

    def take_whole(self, function: Callable[[*Arguments], Vector], *arguments: *Arguments, on_gpu: bool) -> DeviceArray:
        """As `run`, but each caller gets all the rows of the function's result, which is not used afterwards."""
        return function(*arguments).take_whole(on_gpu)

    def gather_entries(self, tensor: TensorOperand) -> Entries:
        """All the entries, in no particular order, for each caller."""
        return exporting.gather(tensor)

    def scattered_values(self, vector: Vector) -> Array | None:
        """The array that a vector was scattered from, if the caller keeps that against the loss of a worker."""
        return None

    def _own_rows(self, whole: DeviceArray, owner: RowOwner, axis: int | None) -> RankRows:
        if axis is None or self.size == 1:
            return RankRows(whole)
        bounds = owner.info.rank_bounds(axis)
        return RankRows(whole[bounds[self.comm.rank] : bounds[self.comm.rank + 1]])


@contextmanager
def interruptible() -> Iterator[None]:
    """Clears the frames that Ctrl-C unwinds. A notebook keeps their futures, whose tasks would go on running."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        traceback.clear_frames(interrupt.__traceback__)
        raise
