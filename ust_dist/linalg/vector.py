"""This rank's rows of a distributed dense array."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from ust_dist import timing
from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.devices.base import Device, DeviceArray
from ust_dist.devices.dlpack import is_gpu_array
from ust_dist.emit import moves
from ust_dist.emit.tracing import Function, trace_cached
from ust_dist.linalg.layout import Layout
from ust_dist.linalg.links import gather_rows
from ust_dist.linalg.plan import Placeholder, Plan
from ust_dist.linalg.pool import LARGEST_POOLED_BYTES, VectorInfo, VectorType
from ust_dist.linalg.rank_local import RankLocal
from ust_dist.linalg.worker import Worker
from ust_dist.tensor.memory import aligned_empty
from ust_dist.tensor.types import Array, DType, carrier


def to_device(device: Device, values: Any, dtype: DType) -> DeviceArray:
    """A user's host or GPU array on the device. It is not copied if it can be used as it is."""
    return device.adopt(values, dtype) if is_gpu_array(values) else device.upload(np.asarray(values, dtype))


@dataclass(frozen=True)
class RankRows:
    """This rank's rows of a user's array, on the host or on a GPU."""

    part: DeviceArray


class RowOrder(Protocol):
    """An order of the rows other than the user's."""

    within_ranks: bool
    """Whether every row stays on its rank, so that a move sends nothing."""
    keeps_arrays: bool
    """Whether the user has asked for arrays to stay in this order."""

    def move(self, source: "Vector", target: "Vector", inward: bool) -> None: ...


class Vector(RankLocal):
    """This rank's rows of a distributed array, on its device. It may have columns.

    A vector from `of_type` gives its memory back to the worker's pool when it is dropped, unless its `array` has been
    asked for. So code that runs often refers to a vector by its `address`, and holds the vector meanwhile.
    """

    __slots__ = ("_array", "_spares", "address", "dtype", "info", "label", "layout", "order", "shape", "type", "worker")

    noun = "DistArray"
    pickling_cure = " Use gather() or copy()."
    info: VectorInfo
    order: RowOrder | None
    """The internal row permutation, or None if rows are in the user's order."""
    _spares: list[tuple[DeviceArray, int]] | None

    def __init__(self, worker: Worker, layout: Layout, array: DeviceArray, dtype: DType) -> None:
        """`dtype` is given apart, because a GPU keeps float8 and bfloat16 as unsigned integers."""
        self._spares = None
        self.worker = worker
        self.layout = layout
        self.dtype = dtype
        self.shape: tuple[int, ...] = tuple(array.shape)
        self.address = worker.device.address(array)
        self._array = array
        self.label = worker.comm.calls.count
        self.type = worker.pool.type_of(layout, self.shape, dtype)
        self.info = self.type.info
        self.order = None

    @classmethod
    def of_type(cls, worker: Worker, kind: VectorType, order: RowOrder | None = None) -> Self:
        """A vector with arbitrary values. Its memory comes from the pool, if that has some."""
        try:
            array, address = kind.spares.pop()
        except IndexError:
            return cls._allocate(worker, kind).ordered_as(order)
        vector = cls.__new__(cls)
        vector.worker = worker
        vector.layout = kind.layout
        vector.dtype = kind.dtype
        vector.shape = kind.shape
        vector.address = address
        vector._array = array
        vector.label = worker.comm.calls.count
        vector.type = kind
        vector.info = kind.info
        vector.order = order
        vector._spares = kind.spares
        return vector

    @classmethod
    def _allocate(cls, worker: Worker, kind: VectorType) -> Self:
        """A GPU's memory is left to CuPy's pool, which the user's arrays share."""
        pooled = worker.device.kind == "cpu" and kind.nbytes <= LARGEST_POOLED_BYTES
        if pooled and not kind.is_pooled:
            worker.pool.admit(kind)
        vector = cls(worker, kind.layout, worker.device.empty(kind.shape, kind.dtype), kind.dtype)
        vector._spares = kind.spares if pooled else None
        return vector

    def __del__(self) -> None:
        spares = self._spares
        if spares is not None and len(spares) < self.type.most_spares:
            spares.append((self._array, self.address))

    @classmethod
    def empty(cls, worker: Worker, layout: Layout, dtype: DType, trailing: tuple[int, ...] = ()) -> Self:
        return cls.of_type(worker, worker.pool.type_of(layout, (len(layout.local), *trailing), dtype))

    @classmethod
    def on_one_rank(cls, worker: Worker, array: DeviceArray, dtype: DType) -> Self:
        """A vector that is not distributed, for work on one rank's own array."""
        return cls(worker, Layout((0, array.shape[0]), (0, 1), 0), array, dtype)

    @property
    def array(self) -> DeviceArray:
        """The memory itself. The caller may keep it, so it never returns to the pool."""
        self._spares = None
        return self._array

    @property
    def columns(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def nbytes(self) -> int:
        return self.type.nbytes

    def overlaps(self, other: "Vector") -> bool:
        return self.address < other.address + other.type.nbytes and other.address < self.address + self.type.nbytes

    def like(self, dtype: DType) -> Self:
        """A new vector with this one's layout, shape and order."""
        kind = self.type if dtype == self.dtype else self.worker.pool.type_of(self.layout, self.shape, dtype)
        return self.of_type(self.worker, kind, self.order)

    def as_type(self, dtype: DType) -> Self:
        """This vector, or a copy of another type."""
        return self if dtype == self.dtype else self.like(dtype).assign(self)

    def zeros_like(self) -> Self:
        return self.like(self.dtype).fill(0)

    def fill(self, value: complex) -> Self:
        arguments = {"y": self.array, "value": value}
        self.worker.bind_elementwise(moves.fill(self.dtype), arguments, self.type.size)()
        return self

    def mapped(self, function: Callable[[Any], Any], dtype: DType) -> Self:
        """A new vector that holds one of our own functions of each element."""
        return self.like(dtype).assign(self, trace_cached(function, (self.dtype,), "function"))

    def ordered_as(self, order: RowOrder | None) -> Self:
        """Says what order the rows are in. Nothing moves."""
        self.order = order
        return self

    def sharded_as(self, layout: Layout) -> "Vector":
        """The same memory under other shards, which give each rank the same rows. Sums are taken shard by shard."""
        if layout is self.layout or layout == self.layout:
            return self
        assert layout.rank_bounds == self.layout.rank_bounds
        return Vector(self.worker, layout, self.array, self.dtype).ordered_as(self.order)

    def assign_permuted(self, source: "Vector") -> Self:
        """Copies a vector of the same type that is in another order. Collective if either moves rows between ranks."""
        if source.order and self.order:
            source = source.in_order(None)
        order = source.order or self.order
        assert order is not None
        order.move(source, self, inward=self.order is not None)
        return self

    def in_order(self, order: RowOrder | None) -> "Vector":
        """This vector, or a copy that is in that order."""
        return self if order is self.order else self.like(self.dtype).ordered_as(order).assign_permuted(self)

    @property
    def kept_order(self) -> RowOrder | None:
        """The row order in which sums are taken: the shards' under keep_with_shards, and else None, the user's."""
        return self.order if self.order and self.order.keeps_arrays else None

    def restore_user_order(self) -> None:
        """Moves the rows into the user's order, in which they then stay."""
        if self.order:
            if not self.order.within_ranks:
                self.worker.comm.record_call("local of an array that is kept with the shards")
                self.worker.comm.barrier()
            moved = self.in_order(None)
            self._array = moved.array
            self._spares = None
            self.address = moved.address
            self.order = None

    def make_local_readable(self) -> None:
        """Collective. Leaves an order that spans ranks, so that one rank can later restore the user's order alone."""
        if self.order and not (self.order.within_ranks or self.order.keeps_arrays):
            self.restore_user_order()

    def assign(self, source: "Vector", function: Function | None = None, indices: Sequence[DeviceArray] = ()) -> Self:
        """Sets each element to function(source, *indices), or to the source's. `source` may be this vector."""
        if source is self and not function:
            return self
        worker = self.worker
        key = (Vector.assign, None if source is self else source.dtype, self.dtype, function, self.type.size)
        plan: Plan = worker.bindings.pop(key, None) or _bind_assignment(worker, *key[1:])
        plan.set("x", source.address)
        plan.set("y", self.address)
        if function:
            for name, value in function.arguments.items():
                plan.set(name, value)
            for number, index in enumerate(indices):
                plan.set(f"index{number}", worker.device.address(index))
        plan()
        worker.bindings[key] = plan
        return self

    def download(self) -> Array:
        """The rows on the host. On a CPU that is the vector's own memory."""
        self._spares = None
        return self.peek()

    def peek(self) -> Array:
        """The rows on the host, for a caller that lets go of them before it lets go of the vector."""
        host = self.worker.device.download(self._array)
        return host if carrier(self.dtype) == self.dtype else host.view(self.dtype)

    def gather(self) -> Array:
        """Collective. A new host array with all the rows, on every rank."""
        comm, own = self.worker.comm, self.layout.local
        comm.record_call(f"gather({self.info})")
        whole = aligned_empty(self.info.shape, self.dtype)
        ordered = self.in_order(None)
        whole[own.start : own.stop] = ordered.peek()
        comm.gather_rows(whole.view(carrier(self.dtype)), self.layout.rank_bounds)
        return whole

    def take_whole(self, on_gpu: bool) -> DeviceArray:
        """Collective. All the rows of a vector that is not used afterwards. One worker hands over its own memory."""
        worker, device = self.worker, self.worker.device
        if worker.comm.size == 1 and on_gpu == (device.kind != "cpu"):
            return device.export(self.in_order(None).array, self.dtype)
        if not on_gpu:
            return self.gather()
        worker.comm.record_call(f"gather({self.info}) on the GPUs")
        with raise_on_all_ranks(worker.comm):
            whole = device.empty(self.info.shape, self.dtype)
        own = self.layout.local
        device.copy(whole[own.start : own.stop], self.in_order(None).array)
        gather_rows(worker, whole, self.layout.rank_bounds)
        return device.export(whole, self.dtype)


def _bind_assignment(worker: Worker, source: DType | None, target: DType, function: Function | None, size: int) -> Plan:
    worker.make_room_for_binding()
    kernel = moves.transform(source, target, function)
    arguments = {parameter.name: Placeholder(parameter.name, size) for parameter in kernel.parameters}
    moved = size * (target.itemsize + (target if source is None else source).itemsize)
    return Plan(worker.bind_elementwise(kernel, arguments, size), kind=timing.VECTOR_UPDATES, size=moved)
