"""Runs graphs where an engine's workers are, and passes objects between tasks and the engine's functions."""

import uuid
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

import dask
from dask.delayed import Delayed
from distributed import WorkerPlugin, get_worker

from ust_dist import progress
from ust_dist.comm.base import Comm
from ust_dist.engines.base import Engine
from ust_dist.engines.registry import WorkerRegistry, look_up, put
from ust_dist.errors import EngineError, InputError
from ust_dist.frames.graphs import as_delayed, stage
from ust_dist.frames.waiting import detached, error_of


def _empty_registry(comm: Comm, token: str, first: Sequence[int]) -> WorkerRegistry:
    return WorkerRegistry(token, dict.fromkeys(range(first[comm.rank], first[comm.rank + 1])))


def _shared(token: str, number: int, what: str, rebuild: Callable[[int], Any] | None) -> Any:
    if (item := look_up(token, number)) is not None:
        return item
    if rebuild is None:
        raise EngineError(f"A worker that held {what} was lost, and they cannot be rebuilt. Compute it again.")
    return rebuild(number)


def _call_with_rank(
    function: Callable[..., Any], addresses: Sequence[str], arguments: Sequence[Any], number: int, item: Any
) -> Any:
    return function(addresses.index(get_worker().address), number, item, *arguments)


class Resources(NamedTuple):
    """A worker's limit of memory, and the folder in which it may spill."""

    memory: int | None
    folder: Path | None


def _resources(dask_worker: Any) -> Resources:
    return Resources(dask_worker.memory_manager.memory_limit, Path(dask_worker.local_directory))


class _ImportPlugin(WorkerPlugin):  # type: ignore[misc]
    """A Dask plugin that imports dask.dataframe when a worker starts.

    A shuffle fails on a new worker if one thread uses dask.dataframe while another is still importing it.
    """

    name = "ust-dist-frames"
    idempotent = True

    def setup(self, worker: Any) -> None:
        import_module("dask.dataframe")


_PREPARED: WeakSet[Any] = WeakSet()


class Cluster:
    """The place where graphs run: the engine's Dask cluster, or this process's threads.

    In its methods, `first[r]` is the first of the items that rank r holds.
    """

    def __init__(self, engine: Engine) -> None:
        if not engine.is_remote and engine.size > 1:
            raise InputError(
                "Dataframes and Dask arrays cannot be shared among MPI ranks, or inside ust_dist.run. There, use NumPy "
                "arrays and stores, and ask for results with distributed=True. Or make the call outside with a Dask "
                "client as engine."
            )
        self.engine = engine
        self.client = engine.client
        if self.client and self.client not in _PREPARED:
            self.client.register_plugin(_ImportPlugin())
            _PREPARED.add(self.client)

    def compute(self, items: Sequence[Delayed]) -> list[Any]:
        if not self.client:
            return list(dask.compute(*items, scheduler="threads"))
        futures = self.client.compute(list(items))
        try:
            for future in futures:
                if error := error_of(future):
                    raise detached(error)
            return list(self.client.gather(futures))
        finally:
            for future in futures:
                future.release()

    def persist(self, items: Sequence[Delayed]) -> list[Delayed]:
        return list(self.client.persist(list(items)) if self.client else dask.persist(*items, scheduler="threads"))

    def hand_over(self, items: Sequence[Delayed], first: Sequence[int]) -> WorkerRegistry:
        """Compute `items`, and give each rank a WorkerRegistry of its own."""
        token = uuid.uuid4().hex
        if not self.client:
            return WorkerRegistry(token, dict(enumerate(self.compute(items))))
        registry = self.engine.run(_empty_registry, self.engine.comm, token, first)
        calls = [(token, number, item) for number, item in enumerate(self.client.compute(list(items)))]
        for future in self._on_ranks(put, calls, first, f"put-{token}"):
            future.release()
        return registry

    def consume(self, items: Sequence[Delayed], task: str, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Computes the items, and calls function(rank, number, item, *arguments) on the worker that has each.

        An item is dropped as soon as that has returned. Progress is reported under the name `task`.
        """
        addresses = self.engine.addresses
        if not self.client:
            return self.compute(stage(function, [(0, number, item, *arguments) for number, item in enumerate(items)]))
        call = partial(_call_with_rank, function, addresses, arguments)
        options = {"key": f"take-{uuid.uuid4().hex}", "workers": list(addresses)}
        futures = self.client.map(call, range(len(items)), self.client.compute(list(items)), **options)
        try:
            for done, future in enumerate(futures):
                progress.report(task, done, len(futures))
                self._wait(future)
            progress.report(task, len(futures), len(futures))
            return list(self.client.gather(futures))
        finally:
            for future in futures:
                future.release()

    def resources(self) -> list[Resources]:
        """Each rank's limit of memory and folder for spilling."""
        if not self.client:
            return [Resources(None, None)]
        try:
            found = self.client.run(_resources, workers=list(self.engine.addresses))
        except OSError:
            self.engine.raise_if_lost()
            raise
        return [found[address] for address in self.engine.addresses]

    def share(
        self,
        registry: WorkerRegistry,
        token: str,
        first: Sequence[int],
        what: str,
        rebuild: Callable[[int], Any] | None = None,
    ) -> list[Delayed]:
        """The objects of the ranks' registries with this token, as the results of tasks.

        One that is lost with its worker is rebuilt from its number, or else named by `what` in an error.
        """
        if not self.client:
            return as_delayed(registry.values())
        calls = [(token, number, what, rebuild) for number in range(first[-1])]
        return as_delayed(self.take(_shared, calls, first, f"shared-{uuid.uuid4().hex}"))

    def take(
        self, function: Callable[..., Any], calls: Sequence[Sequence[Any]], first: Sequence[int], name: str
    ) -> list[Any]:
        """Run the tasks of `stage(function, calls, name)` on their ranks, and return their futures.

        While those live, a graph with the same tasks uses their results. Should one be lost, any worker runs it again.
        """
        assert self.client is not None
        futures = self._on_ranks(function, calls, first, name)
        self.client.sync(self.client.scheduler.set_restrictions, worker={future.key: None for future in futures})
        return futures

    def _on_ranks(
        self, function: Callable[..., Any], calls: Sequence[Sequence[Any]], first: Sequence[int], name: str
    ) -> list[Any]:
        assert self.client is not None
        futures = [
            self.client.submit(function, *calls[number], key=(name, number), workers=[address])
            for rank, address in enumerate(self.engine.addresses)
            for number in range(first[rank], first[rank + 1])
        ]
        try:
            for future in futures:
                self._wait(future)
        except BaseException:
            for future in futures:
                future.release()
            raise
        return futures

    def _wait(self, future: Any) -> None:
        """Waits for a task, and raises if a worker is lost or stays paused, for which it might wait for ever."""
        if error := error_of(future, self.engine.raise_if_lost):
            self.engine.raise_if_lost()
            raise detached(error)
