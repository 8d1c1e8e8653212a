"""The worker's side of an engine: its objects, the thread that runs its functions, and its streams.

Each engine has its own thread on each worker, fed in the order of its client's stream. So the calls of one engine come
in one order everywhere, and those of different engines never wait for each other.

    from the client   ("run", run, call, keys, rows, timed)   ("stop", run)   ("cancel", run)   ("free", run, number)
                      ("stop_relay", run)
    to the client     ("ready",)   ("lost", rank)   (kind, run, payload) for done, failed, cancelled, progress, log
                      and relay

`timed` holds the settings of the client's Timer, or is None if the client has none running.
"""

import asyncio
import logging
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from typing import Any

from distributed import Worker
from distributed.comm import Comm as Stream
from distributed.comm import connect

from ust_dist import progress, stopping, timing
from ust_dist.comm.base import Comm
from ust_dist.comm.dask import Cancelled, DaskTransport, Frame, Outbox, pack, unpack
from ust_dist.engines.base import Engine, worker_comm
from ust_dist.engines.dask.run_objects import RunObjects
from ust_dist.errors import Error
from ust_dist.linalg.rank_local import RankLocal

log = logging.getLogger("ust_dist")

CLIENT_HANDLER = "ust_dist_client"
_PEER_HANDLER = "ust_dist_peer"
_REPORT_INTERVAL = 0.1
_UNWINDING_SECONDS = 1.0
"""How long a cancelled run gets to end by itself."""


def install(dask_worker: Worker) -> None:
    """Teach a worker the two operations that open a stream. Its own listener, and so its TLS settings, serve them."""
    servers: dict[str, RankServer] = {}
    if dask_worker.nanny:  # a process of its own, so the client alone decides what is shown
        log.setLevel(logging.INFO)

    async def serve_client(comm: Stream, engine: str, rank: int, addresses: Sequence[str]) -> None:
        servers[engine] = RankServer(dask_worker, engine, rank, addresses)
        try:
            await servers[engine].serve_client(comm)
        finally:
            del servers[engine]
            comm.abort()

    async def serve_peer(comm: Stream, engine: str, rank: int) -> None:
        try:
            if engine in servers:
                await servers[engine].serve_peer(comm, rank)
        finally:
            comm.abort()

    dask_worker.handlers.setdefault(CLIENT_HANDLER, serve_client)
    dask_worker.handlers.setdefault(_PEER_HANDLER, serve_peer)


class RankServer:
    """One rank of one engine on a Dask worker. It lives as long as the client's stream."""

    def __init__(self, worker: Worker, name: str, rank: int, addresses: Sequence[str]) -> None:
        self._worker = worker
        self._name = name
        self._addresses = addresses
        self._client = Outbox()
        self._loop = asyncio.get_running_loop()
        self._writers: list[asyncio.Task[None]] | None = []
        """None once the client has gone."""
        self._transport = DaskTransport(rank, len(addresses), self._connect)
        self._engine = Engine(Comm(self._transport))
        self._objects: dict[int, dict[int, RankLocal]] = {}
        """By the run that has made them, and their numbers in it."""
        self._to_stop = -1
        self._relay_stopped = -1
        """The run in which a function of the client's has raised StopIteration."""
        self._running = -1
        self._switching_runs = threading.Lock()
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()

    async def serve_client(self, stream: Stream) -> None:
        threading.Thread(target=self._work, name="ust-dist rank", daemon=True).start()
        writers = self._writers = [asyncio.create_task(self._client.drain(stream))]
        try:
            with suppress(OSError):
                self._client.post(("ready",))
                while True:
                    self._accept(*await stream.read())
        finally:
            self._transport.close()
            self._abort_streams_soon(0, None)
            self._jobs.put(None)
            self._writers = None
            for writer in writers:
                writer.cancel()
            await asyncio.gather(*writers, return_exceptions=True)

    async def serve_peer(self, stream: Stream, peer: int) -> None:
        stream.allow_offload = False
        self._transport.outbox(peer)
        try:
            while True:
                self._transport.deliver(peer, *await stream.read())
        except (OSError, MemoryError):
            self._client.post(("lost", peer))

    def _connect(self, peer: int) -> Outbox:
        """From any thread. The client starts no run until all workers are ready, so the peer knows this engine."""
        outbox = Outbox(self._loop)

        def start() -> None:
            if self._writers is not None:
                self._writers.append(asyncio.create_task(self._write_to(peer, outbox)))

        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(start)
        return outbox

    async def _write_to(self, peer: int, outbox: Outbox) -> None:
        try:
            stream = await connect(self._addresses[peer], **self._worker.connection_args)
            try:
                await stream.write(
                    {"op": _PEER_HANDLER, "reply": False, "engine": self._name, "rank": self._transport.rank}
                )
                await outbox.drain(stream)
            finally:
                stream.abort()
        except (OSError, MemoryError):
            self._client.post(("lost", peer))

    def _accept(self, kind: str, run: int, *details: Any) -> None:
        if kind == "run":
            self._jobs.put(partial(self._run, run, *details))
        elif kind == "stop":
            self._to_stop = run
        elif kind == "stop_relay":
            self._relay_stopped = run
        elif kind == "free":
            self._jobs.put(partial(self._free, run, *details))
        else:
            self._transport.cancel(run)
            self._abort_streams_soon(_UNWINDING_SECONDS, run)
            # This rank may have finished the run while a peer still waits for it.
            self._jobs.put(partial(self._transport.leave, run))

    def _abort_streams_soon(self, seconds: float, run: int | None) -> None:
        """Frees the rank's thread if it is blocked on a GPU's stream, in this run or in any, where it sees nothing."""

        def abort() -> None:
            with self._switching_runs:
                if run in (None, self._running):
                    self._abort_streams()

        if self._engine.comm.stream_transports:
            timer = threading.Timer(seconds, abort)
            timer.daemon = True
            timer.start()

    def _abort_streams(self) -> None:
        for transport in list(self._engine.comm.stream_transports.values()):
            transport.abort()

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job
        self._objects.clear()

    def _free(self, run: int, number: int | None) -> None:
        """Drops one of a run's objects, or with no number all of them."""
        objects = self._objects.get(run, {})
        if number is not None:
            objects.pop(number, None)
        if number is None or not objects:
            self._objects.pop(run, None)

    def _run(
        self,
        run: int,
        call: Sequence[Frame],
        keys: Sequence[Sequence[int]],
        rows: Sequence[Sequence[Frame]],
        timed: dict[str, bool] | None,
    ) -> None:
        comm = self._engine.comm
        with self._switching_runs:
            self._running = run
        self._transport.begin(run)
        comm.calls.restart(run)
        comm.watchdog.reset()
        comm.unfinished = None
        worker_comm.set(comm)
        _forward.set(lambda message: self._client.post(("log", run, message)))
        state = RunObjects(self._engine, rows, partial(self._relay, run))
        timer = timing.Timer(**(timed or {}))
        try:
            self._transport.raise_if_cancelled()
            state.take_arguments([self._objects[made_by][number] for made_by, number in keys])
            with (
                progress.listening(self._listener(run)),
                stopping.asking(lambda: self._to_stop == run),
                timing.running(timer) if timed else nullcontext(),
            ):
                function, arguments = unpack(call, state.resolve)
                kind = "done"
                outcome = state.pack_result(self._call(function, arguments))
                trace = ""
        except BaseException as error:
            self._transport.leave(run)
            if not (isinstance(error, Error) and error.on_all_ranks and self._streams_end_by_themselves()):
                self._abort_streams()
            kind = "cancelled" if isinstance(error, Cancelled) else "failed"
            trace = "".join(traceback.format_exception(error)).rstrip()
            outcome = state.pack_error(error)
        with self._switching_runs:
            self._running = -1
        if state.results:
            self._objects[run] = dict(enumerate(state.results))
        self._client.post((kind, run, (outcome, pack(state.report(timer, trace)))))

    def _call(self, function: Callable[..., object], arguments: Sequence[object]) -> object:
        """A run leaves no message on a GPU's stream, so that the abort of a later one cannot spoil its results."""
        transports = self._engine.comm.stream_transports
        for transport in transports.values():
            transport.restart_if_aborted()
        result = function(*arguments)
        for transport in transports.values():
            transport.finish()
        return result

    def _streams_end_by_themselves(self) -> bool:
        try:
            for transport in self._engine.comm.stream_transports.values():
                transport.finish()
        except (Cancelled, Exception):
            return False
        return True

    def _relay(self, run: int, listener: int, *told: object) -> None:
        if self._relay_stopped == run:
            raise StopIteration
        if self._transport.rank == 0:
            self._client.post(("relay", run, pack((listener, told))))

    def _listener(self, run: int) -> progress.Listener:
        due: dict[str, float] = {}

        def listen(task: str, done: float, total: float | None, note: str) -> None:
            self._transport.raise_if_cancelled()  # long work that does not communicate can stop here
            if self._transport.rank == 0 and (done == total or time.monotonic() >= due.get(task, 0)):
                due[task] = time.monotonic() + _REPORT_INTERVAL
                self._client.post(("progress", run, pack((task, done, total, note))))

        return listen


class _Forwarding(logging.Filter):
    """Sends to the client what the threads of the ranks log, such as their GPU, in place of logging it here."""

    def filter(self, record: logging.LogRecord) -> bool:
        if forward := _forward.get():
            forward((record.levelno, record.getMessage()))
        return not forward


_forward: ContextVar[Callable[[tuple[int, str]], None] | None] = ContextVar("forward", default=None)
log.addFilter(_Forwarding())
