"""Sends one call to all Dask workers of an engine, and waits for its result."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from queue import Empty, SimpleQueue

from distributed import Client

from ust_dist import progress, stopping, timing
from ust_dist.comm.calls import SAME_RESULTS_RULE
from ust_dist.comm.dask import Frame, pack, unpack
from ust_dist.engines.base import Engine, RowOwner
from ust_dist.engines.dask.messages import FromEachRank, Reference, Report
from ust_dist.engines.dask.proxy import Proxy, RemoteObject
from ust_dist.engines.dask.streams import Reply, Streams, Superseded
from ust_dist.errors import Disagreement, EngineError, Error, InputError
from ust_dist.linalg.rank_local import MayBeWritten
from ust_dist.tensor.types import Array

log = logging.getLogger("ust_dist")

WORKERS_COMM = object()
"""An argument that becomes each worker's communicator."""

_UNWINDING_SECONDS = 2.0
"""How long a call that has failed on one worker waits for the others to give up."""
_LIVENESS_POLL_SECONDS = 5.0


@dataclass(frozen=True, eq=False)
class ScatteredArgument:
    """An argument of which each worker gets only its rows."""

    whole: Array
    owner: RowOwner
    axis: int


@dataclass(frozen=True, eq=False)
class ClientCallback:
    """An argument that stays with the client, and is called there whenever the workers call it."""

    function: Callable[..., object]


@dataclass(frozen=True)
class _RankOutcome:
    """How a run has ended on one worker: "done", "failed" or "cancelled"."""

    kind: str
    payload: Sequence[Frame]
    """The pickled result or error."""
    report: Report


class ForwardedCall:
    """A function with its arguments, pickled once. Proxies among them, however deep, become the workers' objects."""

    def __init__(self, function: Callable[..., object], arguments: Sequence[object]) -> None:
        self.proxies: list[Proxy] = []
        self._arrays: list[ScatteredArgument] = []
        self._listeners: list[ClientCallback] = []
        self._writable: list[object] = []
        """The objects that a user's code gets."""
        try:
            self._frames = pack((function, arguments), reference=self._reference)
        except (MemoryError, EngineError):  # a rebalanced tensor's arrays follow it as they are pickled
            raise
        except Exception as error:
            raise InputError(f"An argument cannot be sent to the Dask workers: {str(error).rstrip('.')}.") from error

    def _reference(self, part: object) -> tuple[int, int] | None:
        if isinstance(part, Proxy):
            if part not in self.proxies:
                self.proxies.append(part)
            return Reference.ARGUMENT.value, self.proxies.index(part)
        if isinstance(part, ScatteredArgument):
            self._reference(part.owner)
            self._arrays.append(part)
            return Reference.ROWS.value, len(self._arrays) - 1
        if isinstance(part, ClientCallback):
            self._listeners.append(part)
            return Reference.LISTENER.value, len(self._listeners) - 1
        if isinstance(part, MayBeWritten):
            self._writable.append(part.part)
        if part is WORKERS_COMM:
            return Reference.COMM.value, 0
        if isinstance(part, Client) or (isinstance(part, Engine) and part.is_remote):
            return Reference.ENGINE.value, 0
        return None

    def run(self, engine: Engine, streams: Streams) -> object:
        """Returns rank 0's result, in which the objects that stay on the workers are proxies."""
        for proxy in self.proxies:
            if proxy in self._writable:
                proxy.mark_as_written()
        replies: SimpleQueue[Reply | None] = SimpleQueue()
        call_id = -1
        try:
            remotes = [proxy.remote for proxy in self.proxies]
            if any(remote.streams is not streams for remote in remotes):  # another thread has just moved one
                raise Superseded
            keys = [remote.key for remote in remotes]
            rows = [self._divide(array) for array in self._arrays]
            timer = timing.current_timer()
            timed = {"wait_for_device": timer.wait_for_device} if timer else None
            with streams.send_lock:
                call_id = next(streams.runs)
                streams.waiting[call_id] = replies
                streams.check()
                streams.renew_claim()
                for rank in range(engine.size):
                    streams.post(rank, ("run", call_id, self._frames, keys, [parts[rank] for parts in rows], timed))
            outcomes = self._wait(engine, streams, call_id, replies)
        except BaseException:
            streams.broadcast(("cancel", call_id))
            streams.broadcast(("free", call_id, None))
            raise
        finally:
            streams.waiting.pop(call_id, None)
        return self._conclude(engine, streams, call_id, outcomes)

    @staticmethod
    def _divide(array: ScatteredArgument) -> list[list[Frame]]:
        return [pack(array.whole[start:stop]) for start, stop in pairwise(array.owner.info.rank_bounds(array.axis))]

    def _wait(
        self, engine: Engine, streams: Streams, call_id: int, replies: SimpleQueue[Reply | None]
    ) -> dict[int, _RankOutcome]:
        """Returns when all ranks have ended, or some time after one has failed."""
        outcomes: dict[int, _RankOutcome] = {}
        deadline: float | None = None
        while len(outcomes) < engine.size:
            try:
                reply = replies.get(timeout=max(0, deadline - time.monotonic()) if deadline else _LIVENESS_POLL_SECONDS)
            except Empty:
                if deadline:
                    break
                engine.raise_if_lost()
                continue
            if reply is None:
                streams.check()
                continue
            rank, kind, payload = reply
            if kind == "log":
                log.log(payload[0], "%s", payload[1])
            elif kind == "relay":
                listener, arguments = unpack(payload)
                try:
                    self._listeners[listener].function(*arguments)
                except StopIteration:
                    streams.broadcast(("stop_relay", call_id))
            elif kind == "progress":
                if stopping.requested():
                    streams.broadcast(("stop", call_id))
                progress.report(*unpack(payload))
            else:
                outcomes[rank] = _RankOutcome(kind, payload[0], unpack(payload[1]))
            if kind == "failed" and not deadline:
                streams.broadcast(("cancel", call_id))
                deadline = time.monotonic() + _UNWINDING_SECONDS
        return dict(sorted(outcomes.items()))

    def _conclude(self, engine: Engine, streams: Streams, call_id: int, outcomes: dict[int, _RankOutcome]) -> object:
        if timer := timing.current_timer():
            for rank, outcome in outcomes.items():
                timing.add_tallies(timer.remote.setdefault(engine.addresses[rank], {}), outcome.report.tallies)
        for number, info in next(iter(outcomes.values())).report.changes.items():
            if self.proxies[number].remote.streams is streams:
                self.proxies[number].info = info
        result_kinds = {(outcome.kind, *outcome.report.labels) for outcome in outcomes.values()}
        if len(result_kinds) == 1 and len(outcomes) == engine.size:
            results = [
                Proxy(RemoteObject(engine, streams, (call_id, number)), noun, info)
                for number, (noun, info) in enumerate(outcomes[0].report.results)
            ]
        else:
            results = []
            streams.broadcast(("free", call_id, None))

        def resolve(reference: tuple[int, int]) -> object:
            kind = Reference(reference[0])
            number = reference[1]
            if kind is Reference.ARGUMENT:  # a function returns the vector that it has written
                self.proxies[number].mark_as_written()
                return self.proxies[number]
            return results[number] if kind is Reference.RESULT else engine

        for rank, outcome in outcomes.items():
            if outcome.kind == "failed":
                raise _error(f"Rank {rank}, the Dask worker {engine.addresses[rank]}", outcome, resolve)
        if any(outcome.kind != "done" for outcome in outcomes.values()):
            time.sleep(_UNWINDING_SECONDS)  # a retiring worker has cancelled the call, and will soon disconnect
            engine.raise_if_lost()
            raise EngineError("The Dask workers are shutting down. Distribute the tensor again on running ones.")
        if len(result_kinds) > 1:
            raise Disagreement(SAME_RESULTS_RULE)
        result = unpack(outcomes[0].payload, resolve)
        if isinstance(result, FromEachRank):  # unpacking copies, so the caller takes one value at a time
            return chain([result.value], (unpack(outcomes[rank].payload).value for rank in range(1, engine.size)))
        return result


def _error(worker: str, outcome: _RankOutcome, resolve: Callable[[tuple[int, int]], object]) -> Exception:
    where = f"{worker}, failed:\n{outcome.report.traceback}"
    try:
        error = unpack(outcome.payload, resolve)
    except Exception:
        error = None
    if not isinstance(error, Exception):
        return EngineError(where)
    if not isinstance(error, Error):
        error.add_note(where)
    return error
