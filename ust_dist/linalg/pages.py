"""A page lies on the NUMA node of the thread that first writes it, so a shard is copied by the threads that read it."""

from dataclasses import replace

from ust_dist.linalg.vector import Vector
from ust_dist.linalg.worker import Worker
from ust_dist.shards.shard import Shard
from ust_dist.tensor.types import Array

_LEAST_BYTES = 1 << 22


def first_touched(worker: Worker, shard: Shard) -> Shard:
    """The shard with its large arrays copied, if threads span NUMA nodes. Kernels are the first to write vectors."""

    def copied(array: Array) -> Array:
        if array.nbytes < _LEAST_BYTES:
            return array
        words = array.view(f"u{min(array.itemsize, 8)}")
        old = Vector.on_one_rank(worker, words, words.dtype)
        return old.like(old.dtype).assign(old).download().view(array.dtype)

    if not worker.device.spans_nodes or worker.settings.borrowed:
        return shard
    storages = (replace(b.storage, arrays={n: copied(a) for n, a in b.storage.arrays.items()}) for b in shard.blocks)
    return replace(shard, blocks=tuple(replace(b, storage=s) for b, s in zip(shard.blocks, storages, strict=True)))
