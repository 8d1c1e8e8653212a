"""Makes the shards and arrays on the workers the results of Dask tasks, so that ordinary graphs can depend on them.

The tasks are run once, each on the worker that holds its shard, and their futures are kept. Dask then knows where each
shard is and how large, and brings work to it. A graph holds the tasks, not the futures: once the tensor is closed or a
worker lost, Dask runs a task again, and that reads the store.
"""

import uuid
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise

from dask.delayed import Delayed

from ust_dist.comm.base import SelfComm
from ust_dist.devices.cpu import Cpu
from ust_dist.emit.tracing import Function
from ust_dist.engines.registry import WorkerRegistry, look_up
from ust_dist.errors import EngineError
from ust_dist.frames.cluster import Cluster
from ust_dist.frames.graphs import stage
from ust_dist.linalg.matrix import Matrix
from ust_dist.linalg.rewriting import rewritten_copy
from ust_dist.linalg.single_shard import SingleShard
from ust_dist.linalg.tuned_formats import in_tuned_formats
from ust_dist.linalg.vector import Vector
from ust_dist.linalg.worker import Worker, WorkerSettings
from ust_dist.shards.origin import Origin
from ust_dist.shards.shard import Cut, Shard


class _TaskShard(SingleShard):
    """A shard as the result of a task. Dask may copy it to another worker, or to disk."""

    def __sizeof__(self) -> int:
        return sum(block.storage.nbytes for block in self.shard.blocks)

    def __reduce__(self) -> tuple[object, ...]:
        return _load_shard, (self.worker.settings, self.cut, self.shard)


def _task_worker(settings: WorkerSettings) -> Worker:
    """Returns the worker for a task. It has one thread on a CPU, since Dask runs as many tasks as there are cores."""
    return Worker.open(SelfComm(), replace(settings, device=Cpu(1)) if settings.device == "cpu" else settings)


def _load_shard(settings: WorkerSettings, cut: Cut, shard: Shard) -> _TaskShard:
    return _TaskShard(_task_worker(settings), cut, shard)


@dataclass(frozen=True)
class ShardSource:
    """What a task needs to find a shard in its process, or else to read it from the store."""

    token: str
    settings: WorkerSettings
    origin: Origin | None
    rewrites: tuple[Function, ...]
    owner: object = field(default=None, compare=False)
    """It stays with the caller, and keeps the shards of a dropped tensor alive."""

    def __reduce__(self) -> tuple[object, ...]:
        return ShardSource, (self.token, self.settings, self.origin, self.rewrites)

    def __dask_tokenize__(self) -> str:
        return self.token


def _shard(source: ShardSource, number: int) -> SingleShard:
    if found := look_up(source.token, number):
        assert isinstance(found, SingleShard)
        return found
    if source.origin is None:
        raise EngineError(
            "This product's tensor is not here, and has no store to be reloaded from. It has been closed, or a worker "
            "was lost, or it was not given the client that computes as its engine=. Give it that, and compute before "
            "closing it, or load it from a store."
        )
    store = source.origin.open()
    worker = _task_worker(source.settings)
    cut = source.origin.recut.cut if source.origin.recut else store.manifest.cut
    (shard,) = source.origin.shards(store, range(number, number + 1))
    if not source.origin.recut:
        shard = in_tuned_formats(worker.device.target, shard)
    for function in source.rewrites:
        shard = rewritten_copy(worker, shard, cut, function)
    return _TaskShard(worker, cut, shard)


def _register_shards(matrix: Matrix, token: str) -> tuple[WorkerRegistry, list[tuple[list[int], ...]]]:
    """Returns this rank's shards, and the neighbours of all shards. Collective."""
    local = matrix.local
    local.shared = True
    worker = Worker(SelfComm(), matrix.worker.device, matrix.worker.settings)
    pairs = zip(local.shards, local.blocks, strict=True)
    shards = {shard.number: _TaskShard(worker, local.cut, shard, blocks) for shard, blocks in pairs}
    own = [tuple(list(shard.neighbours(axis)) for axis in (0, 1)) for shard in shards.values()]
    return WorkerRegistry(token, shards), [each for listed in matrix.worker.comm.allgather(own) for each in listed]


class ExportedShards:
    """A tensor's shards, with their present values, as the results of Dask tasks."""

    def __init__(self, cluster: Cluster, matrix: Matrix) -> None:
        info = matrix.info
        self._cluster = cluster
        self._source = ShardSource(uuid.uuid4().hex, info.settings, info.origin, info.rewrites)
        self._name = f"shard-{self._source.token}"
        registry, neighbours = cluster.engine.run(_register_shards, matrix, self._source.token)
        self.info = matrix.info  # packing may have changed it
        self._registry: WorkerRegistry | None = registry
        self.neighbours = neighbours
        """neighbours[s][axis] lists the shards that own the ghosts of shard s."""
        calls = [(self._source, number) for number in range(info.cut.shards)]
        self._futures = cluster.take(_shard, calls, info.first_shard, self._name) if cluster.client else []

    def shards(self) -> list[Delayed]:
        source = replace(self._source, owner=self)
        return stage(_shard, [(source, number) for number in range(len(self.neighbours))], self._name)

    def close(self) -> None:
        registry = self._registry
        self._registry = None
        while self._futures:
            self._futures.pop().release()
        # Dropping the registry would free the shards too, but only some time after this returns.
        if registry is not None:
            with suppress(EngineError):  # the workers are gone, and the shards with them
                self._cluster.engine.run(WorkerRegistry.clear, registry)


def copy_rows(cluster: Cluster, vector: Vector) -> list[Delayed]:
    """A copy of each shard's part of a distributed array."""
    token = uuid.uuid4().hex
    registry = cluster.engine.run(_register_rows, vector, token)
    return cluster.share(registry, token, vector.info.layout.first_shard, "rows of a DistArray")


def _register_rows(vector: Vector, token: str) -> WorkerRegistry:
    host = vector.in_order(None).download()
    layout = vector.layout
    spans = zip(layout.shards, pairwise(layout.local_bounds), strict=True)
    return WorkerRegistry(token, {number: host[start:stop].copy() for number, (start, stop) in spans})
