"""This rank's shards of a distributed tensor, with their halos and the plans of their products."""

import copy
import math
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from operator import add
from weakref import WeakValueDictionary

from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.emit.indices import DIAGONAL
from ust_dist.emit.product import Operation
from ust_dist.emit.steps import SCALAR
from ust_dist.emit.tracing import Function
from ust_dist.errors import DeviceError
from ust_dist.linalg.block import DeviceBlock, Operands
from ust_dist.linalg.gpu_updating import GpuPlaces, GpuRows
from ust_dist.linalg.halo import GhostAccumulate, GhostUpdate, Halo
from ust_dist.linalg.layout import Layout, layouts_of
from ust_dist.linalg.pages import first_touched
from ust_dist.linalg.permutation import Permutation
from ust_dist.linalg.plan import Placeholder, Plan
from ust_dist.linalg.product_plan import DotTerms, ProductPlan, ShardOperands, ShardProduct, Stages
from ust_dist.linalg.rewriting import new_values
from ust_dist.linalg.updating import EntryPlaces
from ust_dist.linalg.vector import Vector
from ust_dist.linalg.worker import Worker
from ust_dist.shards.shard import NO_GHOSTS, Cut, Shard
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.grouping import offsets
from ust_dist.tensor.packing import with_values
from ust_dist.tensor.types import Array, DType
from ust_dist.tensor.wording import in_bytes

KEPT_PLANS = 16


class LocalShards:
    """This rank's shards of a tensor on its device. Every method is collective."""

    def __init__(self, worker: Worker, cut: Cut, first_shard: tuple[int, ...], shards: Iterable[Shard]) -> None:
        """`shards` are this rank's. Producing them may fail, but must not communicate."""
        comm = worker.comm
        self.worker = worker
        self.cut = cut
        self.layouts = layouts_of(cut.bounds, first_shard, comm.rank)
        self.lock = threading.RLock()
        """Held by whoever runs a plan, since a plan has one set of buffers and arguments."""
        self.shared = False
        """Whether others refer to the shards' arrays, which must then stay as they are."""
        self._shards: list[Shard] = []
        self.blocks: list[list[DeviceBlock]] = []
        with raise_on_all_ranks(comm):
            for shard in shards:
                self._shards.append(first_touched(worker, shard))
                self.blocks.append(_upload(worker, self._shards[-1]))
        self.nnz = comm.allreduce(sum(shard.nnz for shard in self._shards), add)
        reordered = comm.any(any(shard.order is not None for shard in self._shards))
        self.order = Permutation(worker, self.layouts[0], self._shards) if reordered else None
        """The internal row permutation, or None if rows are in the user's order."""
        ghosts = ([shard.ghosts[axis] for shard in self._shards] for axis in (0, 1))
        self.ghosts = tuple(map(self.order.locate, ghosts) if self.order else ghosts)
        """Each shard's ghost indices, for rows and for columns, after the permutation."""
        self.halos = tuple(Halo(worker, layout, lists) for layout, lists in zip(self.layouts, self.ghosts, strict=True))
        self.properties: dict[object, object] = {}
        """What solvers have found out about the present values. New values bring a new dictionary."""
        self.shared_patterns = WeakValueDictionary[str, object]()
        """The forms of its pattern that others have worked out, for as long as they hold them."""
        self._entry_places: dict[int, EntryPlaces] = {}
        self._gpu_places: GpuPlaces | None = None
        self._plans: dict[tuple[object, int], ProductPlan] = {}

    @classmethod
    def empty(cls, worker: Worker, layout: Layout, dtype: DType) -> "LocalShards":
        """The shards of a square matrix without entries, which only says how vectors are divided."""
        cut = Cut("rows", (layout.extent, layout.extent), dtype, (layout.bounds, layout.bounds))
        shards = (Shard(number, cut.owned(number), (NO_GHOSTS, NO_GHOSTS), ()) for number in layout.shards)
        return cls(worker, cut, layout.first_shard, shards)

    @property
    def shards(self) -> list[Shard]:
        """The shards on the host. Values that have been given on a GPU are fetched first. Not collective."""
        for block in self.all_blocks:
            block.host_values.refresh()
        return self._shards

    @property
    def shards_without_values(self) -> list[Shard]:
        """The shards on the host, whose values may be stale and must not be read. Not collective."""
        return self._shards

    @property
    def all_blocks(self) -> list[DeviceBlock]:
        return [block for blocks in self.blocks for block in blocks]

    @property
    def nbytes(self) -> int:
        return sum(block.storage.nbytes for shard in self._shards for block in shard.blocks)

    def plan(self, operation: Operation, columns: int = 1) -> ProductPlan:
        """The plan of a product, with the operation's constants set. It sends messages only the first time."""
        if (plan := self._plans.get((operation.key, columns))) is None:
            plan = self._bind(operation, columns)
            if len(self._plans) == KEPT_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[operation.key, columns] = plan
        for name, value in operation.arguments.items():
            plan.set(name, value)
        return plan

    def _bind(self, operation: Operation, columns: int) -> ProductPlan:
        worker = self.worker
        shape = self.cut.shape
        itemsize = operation.dtype.itemsize
        result_axis = int(operation.expression.is_transposed)
        operand_axis = 1 - result_axis
        x_width = y_width = columns
        if len(shape) > 2:  # both arrays are divided by batches, unless all batches share the operand
            x_width *= math.prod(shape[1:-2]) * shape[operand_axis - 2] if operation.expression.is_batched else 0
            y_width *= math.prod(shape[1:-2]) * shape[result_axis - 2]
            result_axis = operand_axis = 0
        x_bounds = self.layouts[operand_axis].local_bounds
        y_bounds = self.layouts[result_axis].local_bounds
        alpha = Placeholder("alpha")
        beta = Placeholder("beta")
        with raise_on_all_ranks(worker.comm):
            update = GhostUpdate(self.halos[operand_axis], operation.dtype, columns)
            accumulate = GhostAccumulate(self.halos[result_axis], operation, columns, alpha)
            products = [ShardProduct(*each, operation, columns) for each in zip(self._shards, self.blocks, strict=True)]
            first_dot = offsets([product.dots for product in products])
            terms = worker.device.zeros((first_dot[-1], 1), SCALAR) if operation.expression.then else None
            stages = Stages()
            for index, product in enumerate(products):
                operands = ShardOperands(
                    x=(Placeholder("x", offset=x_bounds[index] * x_width * itemsize), update.shard_ghosts[index]),
                    y=(Placeholder("y", offset=y_bounds[index] * y_width * itemsize), accumulate.shard_ghosts[index]),
                    alpha=alpha,
                    beta=beta,
                    result_size=(y_bounds[index + 1] - y_bounds[index]) * y_width,
                )
                product.bind(worker, stages, operands, None if terms is None else terms[first_dot[index] :])
        has_dots = operation.expression.then and worker.comm.all(all(product.has_all_dots for product in products))
        dots = DotTerms(terms, worker.device.upload(first_dot)) if has_dots else None
        size = self.nbytes + (x_bounds[-1] * x_width + y_bounds[-1] * y_width) * itemsize
        return ProductPlan(stages.around(update if operation.expression.operands else None, accumulate), size, dots)

    def snapshot(self) -> "LocalShards":
        """The same shards, which later values do not reach. Not collective."""
        self.shared = True
        other = copy.copy(self)
        other._shards = list(self._shards)
        other.blocks = list(self.blocks)
        other.properties = dict(self.properties)
        other._plans = {}
        other.lock = threading.RLock()
        return other

    def with_blocks(self, blocks: Sequence[DeviceBlock], dtype: DType, summed: bool | None = None) -> "LocalShards":
        """The same shards and halos with other values, from a block for each of `all_blocks`. Not collective."""
        other = copy.copy(self)
        other.cut = replace(self.cut, dtype=dtype)
        remaining = iter(blocks)
        other.blocks = [[next(remaining) for _ in own] for own in self.blocks]
        other._shards = list(map(_with_storage_of, self._shards, other.blocks))
        if summed is not None:
            other._shards = [replace(shard, summed_by_default=summed) for shard in other._shards]
        other.shared = False
        other.lock = threading.RLock()
        other.properties = {}
        other._plans = {}
        other._entry_places = dict(self._entry_places)
        return other

    def diagonal(self, dtype: DType) -> Vector:
        """The diagonal of a matrix whose rows and columns are divided alike, so that no ghost block holds any."""
        worker = self.worker
        layout = self.layouts[0]
        operation = Operation(dtype, DIAGONAL)
        with raise_on_all_ranks(worker.comm):
            result = worker.device.zeros((len(layout.local),), dtype)
            spans = pairwise(layout.local_bounds)
            for shard, blocks, (start, stop) in zip(self._shards, self.blocks, spans, strict=True):
                for stored, block in zip(shard.blocks, blocks, strict=True):
                    if any(stored.ghost):
                        continue
                    operands = Operands(x=Placeholder("x"), y=result[start:stop], beta=1)
                    plan = Plan(*block.bind(block.kernels.product(operation), operands))
                    plan.set("x", 0)  # the kernel has the parameter, but does not read it
                    plan()
        return Vector(worker, layout, result, dtype).ordered_as(self.order)

    def apply(self, function: Function) -> None:
        """Replaces each value by a function of it and, if the function takes them, of its indices."""
        with raise_on_all_ranks(self.worker.comm):  # nothing changes unless every rank gets this far
            values = [new_values(self.worker, shard, self.cut, function) for shard in self.shards]
        self._rewrite(values)

    def update(self, entries: Iterable[Entries]) -> None:
        """Takes the values of each shard's canonical entries, which must have its pattern."""
        values = []
        summed = []
        with raise_on_all_ranks(self.worker.comm):
            for shard, new in zip(self._shards, entries, strict=True):
                if shard.number not in self._entry_places:
                    self._entry_places[shard.number] = EntryPlaces.of(shard, self.cut)
                values.append(self._entry_places[shard.number].values(new, shard, self.cut))
                summed.append(new.summed_by_default)
        self._rewrite(values)
        self._shards[:] = [replace(s, summed_by_default=mark) for s, mark in zip(self._shards, summed, strict=True)]

    def update_on_gpu(self, given: GpuRows | None) -> bool:
        """Takes the values of a matrix's rows without the host, if all ranks' fit as they are. Returns whether so."""
        comm = self.worker.comm
        if not comm.all(given is not None):
            return False
        assert given is not None
        with raise_on_all_ranks(comm):
            places = self._gpu_places or GpuPlaces(self.worker, self.cut, self.layouts[0].local, self._shards)
            self._gpu_places = places
            fits = places.fits(given)
        if not comm.all(fits):
            return False
        with raise_on_all_ranks(comm):
            renewed = [
                [block if block.has_own_slots() and not self.shared else block.with_own_slots() for block in blocks]
                for blocks in self.blocks
            ]
            placing = places.bind_placing(given, [block for blocks in renewed for block in blocks])
        self._replace_blocks(renewed)
        placing()
        self._shards[:] = [replace(shard, summed_by_default=False) for shard in self._shards]
        return True

    def _rewrite(self, values: list[list[Array]]) -> None:
        """Gives each block new values. All that can fail, such as making new arrays, comes before the first change."""
        with self.lock:
            with raise_on_all_ranks(self.worker.comm):
                renewed = [
                    [self._block_for(block, new) for block, new in zip(blocks, own, strict=True)]
                    for blocks, own in zip(self.blocks, values, strict=True)
                ]
            former = list(self.blocks)
            self._replace_blocks(renewed)
            for index, shard in enumerate(self._shards):
                for old, new, own in zip(former[index], renewed[index], values[index], strict=True):
                    if new is old:
                        old.overwrite(own)
                    elif old.storage.structure.symmetric != new.storage.structure.symmetric:
                        self._entry_places.pop(shard.number, None)
                        self._gpu_places = None

    def _replace_blocks(self, renewed: list[list[DeviceBlock]]) -> None:
        """Takes the blocks for the new values. Halos stay. So do the plans, unless some rank has a new block."""
        if self.worker.comm.any(renewed != self.blocks):
            self._plans.clear()
        self.properties = {}
        for index, shard in enumerate(self._shards):
            self._shards[index] = _with_storage_of(shard, renewed[index])
            self.blocks[index] = renewed[index]

    def _block_for(self, block: DeviceBlock, values: Array) -> DeviceBlock:
        """The same block if the values can be written into it, and otherwise a new one that has them."""
        if not self.shared and block.can_overwrite(values):
            return block
        return block.with_storage(with_values(block.storage, values, False))


def _with_storage_of(shard: Shard, blocks: Sequence[DeviceBlock]) -> Shard:
    pairs = zip(shard.blocks, blocks, strict=True)
    return replace(shard, blocks=tuple(replace(old, storage=new.storage) for old, new in pairs))


def _upload(worker: Worker, shard: Shard) -> list[DeviceBlock]:
    try:
        return [DeviceBlock(worker, block.storage) for block in shard.blocks]
    except DeviceError as error:
        size = in_bytes(sum(block.storage.nbytes for block in shard.blocks))
        raise DeviceError(f"Shard {shard.number}, which takes {size}, cannot be loaded. {error}") from error
