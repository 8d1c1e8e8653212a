"""Takes a rank's part of a tensor or an array from one communicator to a larger one, within the rank's process.

The old ranks keep their order and their shards, and the new ranks between them get none. So no entry is sent anywhere.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from ust_dist.comm.base import Comm
from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.linalg.csr.pattern import CsrMatrix, Distribution, Pattern
from ust_dist.linalg.forms import Forms
from ust_dist.linalg.layout import Layout, layouts_of
from ust_dist.linalg.local_shards import LocalShards
from ust_dist.linalg.matrix import Matrix, TensorInfo
from ust_dist.linalg.rank_local import RankLocal
from ust_dist.linalg.vector import Vector, to_device
from ust_dist.linalg.worker import Worker, WorkerSettings
from ust_dist.shards.shard import Shard
from ust_dist.tensor.grouping import offsets
from ust_dist.tensor.types import Array

OldRanks = Sequence[int | None]
"""For each rank of the new communicator, its rank in the old one, or None if it had none."""


class Parcel(Protocol):
    """A rank's part of an object, on the host and without its communicator."""

    def emptied(self) -> Self:
        """The parcel of a rank that has no part of the object."""

    def unpack(self, comm: Comm, old_ranks: OldRanks) -> RankLocal:
        """Collective. The object on the new communicator."""


def _widened(first_shard: tuple[int, ...], old_ranks: OldRanks) -> tuple[int, ...]:
    counts = [0 if rank is None else first_shard[rank + 1] - first_shard[rank] for rank in old_ranks]
    return tuple(offsets(counts).tolist())


@dataclass(frozen=True)
class _VectorParcel:
    settings: WorkerSettings
    layout: Layout
    rows: Array

    def emptied(self) -> Self:
        return replace(self, rows=self.rows[:0].copy())

    def unpack(self, comm: Comm, old_ranks: OldRanks) -> Vector:
        worker = Worker.open(comm, self.settings, announce=False)
        layout = Layout(self.layout.bounds, _widened(self.layout.first_shard, old_ranks), comm.rank)
        with raise_on_all_ranks(comm):
            return Vector(worker, layout, to_device(worker.device, self.rows, self.rows.dtype), self.rows.dtype)


@dataclass(frozen=True)
class _PackedParcel:
    info: TensorInfo
    shards: Sequence[Shard]

    def emptied(self) -> Self:
        return replace(self, shards=())

    def unpack(self, comm: Comm, old_ranks: OldRanks) -> Matrix:
        info = self.info
        first_shard = _widened(info.first_shard, old_ranks)
        local = LocalShards(Worker.open(comm, info.settings, announce=False), info.cut, first_shard, self.shards)
        local.shared = True
        return Matrix(Forms(local), info.origin, info.rewrites)


@dataclass(frozen=True)
class _CsrParcel:
    info: TensorInfo
    pos: Array
    crd: Array
    values: Array
    summed_by_default: bool

    def emptied(self) -> Self:
        return replace(self, pos=np.zeros(1, self.pos.dtype), crd=self.crd[:0].copy(), values=self.values[:0].copy())

    def unpack(self, comm: Comm, old_ranks: OldRanks) -> Matrix:
        info = self.info
        worker = Worker.open(comm, info.settings, announce=False)
        first_shard = _widened(info.first_shard, old_ranks)
        distribution = Distribution(info.cut.shape, layouts_of(info.cut.bounds, first_shard, comm.rank))
        with raise_on_all_ranks(comm):
            pos, crd, values = map(worker.device.upload, (self.pos, self.crd, self.values))
        pattern = Pattern(worker, distribution, pos, crd, info.nnz)
        return Matrix(Forms(CsrMatrix(pattern, values, info.cut.dtype, self.summed_by_default)))


def parcel_of(part: Vector | Matrix) -> Parcel:
    """Collective. On a CPU the parcel shares the object's memory, so the object must not be written afterwards."""
    worker = part.worker
    if isinstance(part, Vector):
        ordered = part.in_order(None)
        with raise_on_all_ranks(worker.comm):
            return _VectorParcel(worker.settings, part.layout, ordered.download())
    entries = part.forms.entries
    with raise_on_all_ranks(worker.comm):
        if isinstance(entries, LocalShards):
            return _PackedParcel(part.info, list(entries.shards))
        pos, crd, values = map(worker.device.download, (entries.pattern.pos, entries.pattern.crd, entries.values))
        return _CsrParcel(part.info, pos, crd, values, entries.summed_by_default)
