"""The Dask engine as its caller sees it: it forwards whole calls to the workers, and follows a changing cluster."""

import itertools
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NoReturn, TypeVar, TypeVarTuple, cast

import numpy as np
from distributed import Client

from ust_dist.comm.base import Comm
from ust_dist.devices.base import DeviceArray
from ust_dist.engines.base import Engine, Listener, Part, RowOwner
from ust_dist.engines.dask import gathering, recipes, restoring
from ust_dist.engines.dask.claims import prepare_scheduler
from ust_dist.engines.dask.clusters import connect_timeout
from ust_dist.engines.dask.forwarding import WORKERS_COMM, ClientCallback, ForwardedCall, ScatteredArgument
from ust_dist.engines.dask.proxy import NOT_PICKLABLE, Proxy, RecoveryCopy
from ust_dist.engines.dask.scheduler_plugin import STAYING_HANDLER
from ust_dist.engines.dask.server import install
from ust_dist.engines.dask.streams import Streams, Superseded
from ust_dist.errors import EngineError, InputError, WorkerLost
from ust_dist.linalg import exporting
from ust_dist.linalg.matrix import Matrix
from ust_dist.linalg.operations import TensorOperand
from ust_dist.linalg.rank_local import RankLocal
from ust_dist.linalg.vector import RankRows, Vector
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.types import Array, DType

log = logging.getLogger("ust_dist")

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_PATIENCE = 2.0
"""For so many seconds after a loss, a scheduler that still lists the worker is taken to be behind."""
_ATTEMPTS = 4
"""A call that exhausts its workers' memory would otherwise kill them for ever."""

_opening = threading.Lock()
_joining = threading.Lock()
_prepared = weakref.WeakSet[Client]()
_numbers = itertools.count()
_attempt_began: ContextVar[float] = ContextVar("attempt_began", default=math.inf)
"""When this thread began the unit of work that a loss would start again, by time.monotonic."""


def dask_engine(client: Any) -> "DaskEngine":
    """The engine over the client's present workers. It is the same object for as long as they stay the same."""
    if not isinstance(client, Client):
        raise InputError(f"A Dask engine is a distributed.Client, not a {type(client).__name__}. Give Client(cluster).")
    if client.asynchronous:
        raise InputError("The Dask client is asynchronous, but calls on a tensor block. Give a synchronous one.")
    if client.status != "running":
        raise EngineError(f"The Dask client is {client.status}. Give one that is running.")
    with _opening, ExitStack() as stack:
        if client not in _prepared:
            prepare_scheduler(client)
            _prepared.add(client)
        # The client holds the engine and the engine the client, so that the two are collected together.
        engine: DaskEngine | None = vars(client).get("_ust_dist_engine")
        gone = engine.streams.lost if engine else None
        # The scheduler may learn of a loss later than we do, and a nanny takes a moment to replace its worker.
        patience = time.monotonic() + (connect_timeout() if gone else 0)
        trust = time.monotonic() + _PATIENCE
        while True:
            addresses = _workers_of(client)
            if not addresses and _is_adaptive(client):
                log.warning("Waiting for the adaptive Dask cluster to start a worker.")
                demand = client.submit(int, pure=False)
                stack.callback(demand.release)
                demand.result()
                continue
            if (gone in addresses and time.monotonic() < trust) or (not addresses and time.monotonic() < patience):
                time.sleep(0.05)
                continue
            if not addresses:
                raise EngineError(
                    "The Dask cluster has no workers. Scale it up, and call client.wait_for_workers first."
                )
            if engine and engine.addresses == addresses and not engine.streams.failure:
                return engine
            try:
                engine = vars(client)["_ust_dist_engine"] = DaskEngine(client, addresses)
            except EngineError:
                if set(addresses) <= set(_workers_of(client)):
                    raise


def _is_adaptive(client: Client) -> bool:
    adaptive = getattr(client.cluster, "_adaptive", None)
    return bool(adaptive and adaptive.state in ("starting", "running") and adaptive.maximum)


def _workers_of(client: Client) -> tuple[str, ...]:
    """The addresses of the workers that are not being retired. Sorting makes neighbours of the workers of one node."""
    try:
        return tuple(sorted(client.sync(getattr(client.scheduler, STAYING_HANDLER))))
    except OSError as error:
        raise EngineError(f"The Dask scheduler cannot be reached ({error}).") from None


class DaskEngine(Engine):
    """The engine over one set of Dask workers. Any thread may use it.

    Once a worker is lost, all calls go to a successor over the workers that remain, and the objects that they need are
    rebuilt there. An engine with more workers becomes the successor when objects of the two meet, or a tensor is
    rebalanced. The objects that later calls need are then moved to it.
    """

    is_remote = True
    client: Client

    def __init__(self, client: Client, addresses: tuple[str, ...]) -> None:
        self.comm = cast(Comm, WORKERS_COMM)
        self.size = len(addresses)
        self.leads = True
        self.client = client
        self.addresses = addresses
        self._successor: DaskEngine | None = None
        self._number = next(_numbers)
        self._superseded_at = -math.inf
        """When an engine with more workers took this one's place, by time.monotonic."""
        self._restoring = threading.RLock()
        try:
            client.run(install, workers=list(addresses))
        except Exception as error:
            raise EngineError(
                f"The Dask workers cannot be prepared ({type(error).__name__}: {error}). "
                "Each must be running, with the same ust-dist installed as the client."
            ) from error
        self.streams = Streams(client, addresses)
        weakref.finalize(self, self.streams.close, "The engine is no longer in use.")

    def __reduce__(self) -> NoReturn:
        raise InputError(NOT_PICKLABLE)

    @property
    def has_lost_a_worker(self) -> bool:  # type: ignore[override]
        return bool(self.streams.lost)

    def run(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        def attempt() -> object:
            engine, call = self._prepare(function, arguments)
            return call.run(engine, engine.streams)

        return cast(T, self.repeat_after_loss(attempt))

    def run_once(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        engine, call = self.repeat_after_loss(lambda: self._prepare(function, arguments))
        try:
            return cast(T, call.run(engine, engine.streams))
        except Superseded:  # nothing has been sent
            return self.run_once(function, *arguments)
        except WorkerLost as lost:
            raise EngineError(
                f"{lost} The function was cut short, and is not run again, since it may have had effects. Tensors "
                "from a store are reloaded when they are next used."
            ) from None

    def repeat_after_loss(self, attempt: Callable[[], T]) -> T:
        if _attempt_began.get() < math.inf:  # the enclosing unit repeats this with the rest
            return attempt()
        losses = 0
        while losses < _ATTEMPTS:
            token = _attempt_began.set(time.monotonic())
            try:
                return attempt()
            except Superseded:
                pass
            except WorkerLost as lost:
                cause = str(lost)
                losses += 1
            finally:
                _attempt_began.reset(token)
        raise EngineError(
            f"{cause} That happened {_ATTEMPTS} times over in one call. "
            "If the workers run out of memory, use more of them or give each more. "
            "If they are still running, check that each can reach all the others."
        )

    def current(self) -> "DaskEngine":
        """All tensors get the same successor, so that arrays can still pass between them."""
        if self._successor is None and not self.streams.lost:
            return self
        if self.streams.lost:
            self._end_attempt_if_lost(self.streams)
        if _attempt_began.get() <= self._superseded_at:  # what the attempt knows of the ranks is out of date
            raise Superseded
        with _joining:
            if self._successor is None:
                log.warning("%s Trying again on the workers that remain.", self.streams.failure)
                self._successor = dask_engine(self.client)
        return self._successor.current()

    def widened(self) -> "DaskEngine":
        self.current().streams.check()
        self.join(dask_engine(self.client))
        return self.current()

    def join(self, other: Engine) -> bool:
        if not isinstance(other, DaskEngine) or other.client is not self.client:
            return False
        while len(engines := {self.current(), other.current()}) > 1:
            older, newer = sorted(engines, key=lambda engine: engine._number)
            with _joining:
                older._give_way_to(newer)
        return True

    def join_holder_of(self, part: RankLocal) -> None:
        if not (remote := cast(Proxy, part).remote).streams.lost:
            self.join(remote.engine)

    def _give_way_to(self, newer: "DaskEngine") -> None:
        for address in set(self.addresses).difference(newer.addresses):
            self.streams.lose(address)
        if not any(engine._successor or engine.streams.lost for engine in (self, newer)):
            self.streams.check()
            self.streams.join(newer.streams)
            self._superseded_at = time.monotonic()
            self._successor = newer

    def restored(self, part: Part) -> Part:
        holder = cast(DaskEngine, cast(Proxy, part).remote.engine)
        if holder._successor or holder.streams.lost:
            self.repeat_after_loss(lambda: self._prepared_for([cast(Proxy, part)]))
        return part

    def keep_recipe(self, part: Part, function: Callable[[*Arguments], Part], *arguments: *Arguments) -> None:
        cast(Proxy, part).recipe = recipes.record(function, arguments)

    def raise_if_lost(self) -> None:
        """A frozen worker keeps its stream open, but the scheduler drops it when its heartbeats stop."""
        self.streams.check()
        for address in set(self.addresses).difference(_workers_of(self.client)):
            self.streams.lose(address)
        self.streams.check()

    def relay(self, listener: Listener) -> Listener:
        return cast(Listener, ClientCallback(listener))

    def divide(self, whole: DeviceArray, owner: RowOwner, axis: int | None) -> RankRows:
        return RankRows(whole) if axis is None else cast(RankRows, ScatteredArgument(whole, owner, axis))

    def scatter(self, whole: DeviceArray, matrix: Matrix, axis: int, dtype: DType) -> Vector:
        """If the tensor can be rebuilt after a loss, the values are kept here so that the vector can be too."""
        vector = self.run(Matrix.copy_of, matrix, axis, self.divide(whole, matrix, axis), dtype, True)
        if matrix.info.origin or cast(Proxy, matrix).recipe:
            cast(Proxy, vector).recovery_copy = RecoveryCopy(
                np.array(whole, dtype), weakref.ref(cast(Proxy, matrix)), axis
            )
        return vector

    def refit(self, vector: Vector, matrix: Matrix, axis: int) -> Vector:
        old = cast(Proxy, vector)
        if old.recovery_copy:
            old.recovery_copy = replace(old.recovery_copy, matrix=weakref.ref(cast(Proxy, matrix)), axis=axis)
        refitted = super().refit(vector, matrix, axis)
        cast(Proxy, refitted).recovery_copy = old.recovery_copy
        return refitted

    def gather(self, vector: Vector) -> Array:
        return gathering.join_rows(cast(Any, self.run(gathering.own_rows, vector)))

    def take_whole(self, function: Callable[[*Arguments], Vector], *arguments: *Arguments, on_gpu: bool) -> DeviceArray:
        return gathering.join_rows(cast(Any, self.run(gathering.own_rows_of_result, function, arguments)))

    def gather_entries(self, tensor: TensorOperand) -> Entries:
        exporting.require_room_for(tensor)
        return exporting.join_entries(tensor, cast(Any, self.run(gathering.own_entries, tensor)))

    def scattered_values(self, vector: Vector) -> Array | None:
        recovery_copy = cast(Proxy, vector).recovery_copy
        return recovery_copy.values if recovery_copy else None

    def _prepare(
        self, function: Callable[..., object], arguments: Sequence[object]
    ) -> tuple["DaskEngine", ForwardedCall]:
        call = ForwardedCall(function, arguments)
        return self._prepared_for(call.proxies), call

    def _prepared_for(self, proxies: list[Proxy]) -> "DaskEngine":
        """The current engine, once it has all these objects."""
        for proxy in proxies:
            if proxy.remote.streams.lost:
                self._end_attempt_if_lost(proxy.remote.streams)
                proxy.require_rebuildable()
            if proxy.remote.engine is not self and not self.join(proxy.remote.engine):
                self.current().streams.check()
                raise InputError("The array or tensor is on the workers of another Dask client or cluster.")
        engine = self.current()
        with engine._restoring:
            for proxy in proxies:
                if proxy.remote.engine is not engine:
                    if proxy.remote.engine.current() is not engine:  # another thread has just moved it further
                        raise Superseded
                    restoring.restore(proxy, engine)
        return engine

    @staticmethod
    def _end_attempt_if_lost(streams: Streams) -> None:
        """What the attempt has made on these workers is gone, so it must start again and not go on elsewhere."""
        if _attempt_began.get() <= streams.lost_at:
            streams.check()
