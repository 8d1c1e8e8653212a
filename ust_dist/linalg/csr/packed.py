"""The correspondence between the slots of packed shards and the entries of CSR, in both directions."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import cast
from weakref import WeakSet

import numpy as np

from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.devices.base import DeviceArray
from ust_dist.emit import moves
from ust_dist.emit.csr import coordinates, sums
from ust_dist.emit.csr.sums import Values
from ust_dist.emit.frontend import KernelCall
from ust_dist.emit.ir import Kernel
from ust_dist.emit.lowering.coordinates import list_coordinates
from ust_dist.emit.lowering.entries import stored_slots
from ust_dist.emit.tracing import Function
from ust_dist.linalg import division
from ust_dist.linalg.block import DeviceBlock
from ust_dist.linalg.csr import arrays, ghosts, routes
from ust_dist.linalg.csr.pattern import CsrMatrix, Distribution, Pattern
from ust_dist.linalg.csr.routes import Route
from ust_dist.linalg.local_shards import LocalShards
from ust_dist.linalg.worker import Worker
from ust_dist.shards.shard import Block, Cut, Shard
from ust_dist.tensor.grouping import offsets
from ust_dist.tensor.storage import Storage
from ust_dist.tensor.types import DType, index_type


def slot_values(block: DeviceBlock) -> Values:
    """A block's value for each slot, as a kernel reads it."""
    if (narrow := block.arrays.get("narrow")) is not None:
        return Values(arrays.convert(block.worker, narrow, narrow.dtype, block.storage.dtype))
    if not block.storage.structure.dictionary:
        return Values(block.values)
    if "codes" in block.arrays:
        return Values(block.values, block.arrays["codes"])
    return Values(block.values, block.worker.device.zeros((block.storage.slots,), np.dtype(np.uint8)))


def image_values(block: DeviceBlock) -> Values:
    """A symmetric block's value for the mirror image of each slot."""
    if "corrections" not in block.arrays:
        return Values(block.arrays["images"]) if "images" in block.arrays else slot_values(block)
    slots = block.storage.slots
    images = block.worker.device.empty((slots,), block.storage.dtype)
    block.worker.launch(sums.correct(slots, block.values, block.arrays["corrections"], images), slots)
    return Values(images)


def recomputed(blocks: Sequence[DeviceBlock], dtype: DType, compute: Callable[..., DeviceArray]) -> DeviceBlock:
    """A new block with the pattern that all `blocks` share, whose values `compute` gives from each block's `Values`.

    If a block stores values for its lower triangle too, `compute` is called a second time for those.
    """
    has_images = any(block.storage.has_own_images for block in blocks)
    images = compute(*map(image_values, blocks)) if has_images else None
    return blocks[0].with_values(compute(*map(slot_values, blocks)), dtype, images=images)


def converted(block: DeviceBlock, dtype: DType, function: Function | None = None) -> DeviceBlock:
    """The same block with values of another type, which may be a function of its own."""

    def convert(source: Values) -> DeviceArray:
        return arrays.convert(block.worker, source.values, block.storage.dtype, dtype, function)

    if block.storage.structure.dictionary:
        return block.with_values(convert(Values(block.values)), dtype, as_dictionary=True)
    return recomputed([block], dtype, convert)


def rounded(block: DeviceBlock, dtype: DType) -> DeviceBlock:
    """The block in a narrower type, right only to about that type's precision. Its corrections are dropped."""
    if "corrections" not in block.arrays:
        return converted(block, dtype)
    return block.with_values(arrays.convert(block.worker, block.values, block.storage.dtype, dtype), dtype)


def unpacking_kernels(worker: Worker, stored: Block, cut: Cut, kind: str) -> list[Kernel]:
    """The kernels of `internal_csr` that follow a block's format, on this kind of device. The worker is a CPU's."""
    storage = stored.storage
    product, nest = stored_slots(storage, kind, with_values=False)
    ghost_dimensions = [dimension for dimension, ghost in zip(cut.dimensions, stored.ghost, strict=True) if ghost]
    listed = tuple(dimension in ghost_dimensions for dimension in range(len(cut.shape)))
    index = index_type(max(cut.shape[0], math.prod(cut.shape[1:])))
    values = slot_values(DeviceBlock(worker, storage))
    nothing = worker.device.empty((0,), cut.dtype)
    kernels = [
        list_coordinates(product, nest, storage.structure.symmetric, listed, index),
        sums.combine(0, None, (values,), nothing).kernel,
    ]
    if storage.structure.narrow:
        kernels.append(moves.transform(storage.arrays["narrow"].dtype, storage.dtype, None))
    if "corrections" in storage.arrays:
        kernels.append(sums.correct(0, nothing, storage.arrays["corrections"], nothing).kernel)
    return kernels


@dataclass(frozen=True)
class SlotLists:
    """For each block, those of some entries that it holds, and their slots. None if there are no such lists."""

    blocks: list[tuple[DeviceArray, DeviceArray]] | None

    @property
    def nbytes(self) -> int:
        return sum(arrays.total_bytes(*pair) for pair in self.blocks or ())


class Packing:
    """The shards of one pattern without their values. Its methods are collective.

    Its items are the slots of all blocks. Those of a symmetric block are followed by their mirror images.
    """

    def __init__(self, local: LocalShards, *, internal: bool = False) -> None:
        """Not collective. Its CSR is in the user's order of rows and columns, or in the shards' `internal` one."""
        self._internal = internal
        self.worker = local.worker
        nothing = self.worker.device.empty((0,), local.cut.dtype)
        emptied = [block.with_values(nothing, local.cut.dtype) for block in local.all_blocks]
        self._shards = local.with_blocks(emptied, local.cut.dtype)
        self._blocks = emptied
        counts = [block.storage.slots * (1 + block.storage.structure.symmetric) for block in emptied]
        self._starts: list[int] = offsets(counts).tolist()
        self._route: Route | None = None
        self._images: dict[DeviceBlock, DeviceArray] = {}
        """For each symmetric block, a mark for each slot that is negative unless the slot has an image."""
        self._alike: WeakSet[Packing] = WeakSet([self])

    @property
    def nbytes(self) -> int:
        route = self._route.nbytes if self._route else 0
        return self._shards.nbytes + route + arrays.total_bytes(*self._images.values())

    def describes(self, local: LocalShards) -> bool:
        """Whether shards that once had this packing still have it. New values may have ended a block's symmetry."""
        pairs = zip(self._blocks, local.all_blocks, strict=True)
        return self.worker.comm.all(
            all(a.storage.structure.symmetric == b.storage.structure.symmetric for a, b in pairs)
        )

    def is_like(self, other: "Packing") -> bool:
        """Whether both have the same entry in every slot."""
        if other not in self._alike and self.worker.comm.all(_are_alike(self._shards, other._shards)):
            self._alike.add(other)
        return other in self._alike

    def find_pattern(self) -> Pattern:
        """Sorts the entries into rows."""
        worker = self.worker
        local = self._shards
        distribution = Distribution(local.cut.shape, local.layouts)
        with raise_on_all_ranks(worker.comm):
            index = index_type(max(distribution.shape[0], distribution.width))
            rows = arrays.full(worker, self._starts[-1], index, -1)
            columns = worker.device.empty(rows.shape, index)
            stored = ((shard, block) for shard in self._named_shards() for block in shard.blocks)
            for (shard, each), (block, span) in zip(stored, self._spans(), strict=True):
                self._list_coordinates(shard, each, block, rows[span], columns[span])
                if block.storage.structure.symmetric:
                    self._images[block] = ghosts.ghost_marks(worker, rows[span][block.storage.slots :], range(-1, 0))
        has_other_rows = len(distribution.shape) == 2 and local.cut.across > 1
        may_move = has_other_rows or not (self._internal or local.order is None or local.order.within_ranks)
        pattern, self._route = routes.assemble(worker, distribution, rows, columns, may_move)
        return pattern

    def _named_shards(self) -> list[Shard]:
        """The shards, with the numbers that their rows and their ghosts have in CSR."""
        local = self._shards
        if not self._internal:
            return local.shards_without_values
        located = zip(local.shards_without_values, *local.ghosts, strict=True)
        return [replace(shard, order=None, ghosts=(rows, columns)) for shard, rows, columns in located]

    def entry_values(self, local: LocalShards) -> DeviceArray:
        """The values of shards with this packing, in the order of CSR."""
        route = self._known_route()
        with raise_on_all_ranks(self.worker.comm):
            items = self._item_values(local)
        return route.forward(items)

    def _item_values(self, local: LocalShards) -> DeviceArray:
        blocks = local.all_blocks
        structure = blocks[0].storage.structure if len(blocks) == 1 else None
        if structure and not (structure.symmetric or structure.encodes_values):
            return blocks[0].values
        items = self.worker.device.empty((self._starts[-1],), local.cut.dtype)
        for block, (_, span) in zip(blocks, self._spans(), strict=True):
            slots = block.storage.slots
            starts = range(span.start, span.stop, max(1, slots))
            for start, read in zip(starts, (slot_values, image_values), strict=False):
                self.worker.launch(sums.combine(slots, None, (read(block),), items[start : start + slots]), slots)
        return items

    def filled_with(self, a: CsrMatrix) -> LocalShards | None:
        """These shards with a matrix's values, or None if a symmetric block cannot hold them."""
        worker = self.worker
        items = self._known_route().backward(a.values)
        blocks = []
        fits = True
        with raise_on_all_ranks(worker.comm):
            for block, span in self._spans():
                values = items[span][: block.storage.slots]
                images = self._own_images(block, values, items[span][block.storage.slots :])
                fits = fits and (images is None or block.storage.structure.only_pattern)
                values = arrays.copy(worker, values) if self._images else values
                blocks.append(block.with_values(values, a.dtype, images=images))
        if not worker.comm.all(fits):
            return None
        return self._shards.with_blocks(blocks, a.dtype, a.summed_by_default)

    def _own_images(self, block: DeviceBlock, values: DeviceArray, given: DeviceArray) -> DeviceArray | None:
        """The value of each slot's mirror image, or None if the block has none that differs from the slot's."""
        worker = self.worker
        marks = self._images.get(block)
        if marks is None or not arrays.count_differences(worker, values, given, marks):
            return None
        images = worker.device.empty(values.shape, values.dtype)
        worker.launch(sums.complete_images(block.storage.slots, values, given, marks, images), block.storage.slots)
        return images

    def slots_of(self, entries: DeviceArray) -> SlotLists:
        """Where some of the entries of CSR lie, unless one is on another rank or shares its slot with an image."""
        worker = self.worker
        route = self._known_route()
        if route.messages:
            return SlotLists(None)
        lists = []
        is_mirrored = False
        with raise_on_all_ranks(worker.comm):
            items = arrays.take(worker, route.sources, entries)
            count = arrays.length(items)
            numbers = worker.device.empty((count,), index_type(len(self._blocks)))
            starts = worker.device.upload(np.array(self._starts))
            worker.launch(coordinates.find_owners(count, items, starts, len(self._blocks), numbers), count)
            firsts, items, order = arrays.sort_by_key(worker, numbers, len(self._blocks), items)
            for (block, span), part in zip(
                self._spans(), pairwise(worker.device.download(firsts).tolist()), strict=True
            ):
                slots = arrays.shift(worker, items[slice(*part)], -span.start, items.dtype)
                lists.append((order[slice(*part)], slots))
                is_mirrored = is_mirrored or (block in self._images and self._has_images(block, slots))
        return SlotLists(None if worker.comm.any(is_mirrored) else lists)

    def _has_images(self, block: DeviceBlock, slots: DeviceArray) -> bool:
        download = self.worker.device.download
        if download(slots).max(initial=0) >= block.storage.slots:
            return True
        return bool((download(arrays.take(self.worker, self._images[block], slots)) >= 0).any())

    def _known_route(self) -> Route:
        if self._route is None:
            self.find_pattern()
        assert self._route is not None
        return self._route

    def _spans(self) -> Iterator[tuple[DeviceBlock, slice]]:
        return zip(self._blocks, (slice(*span) for span in pairwise(self._starts)), strict=True)

    def _list_coordinates(
        self, shard: Shard, stored: Block, block: DeviceBlock, rows: DeviceArray, columns: DeviceArray
    ) -> None:
        worker = self.worker
        storage = block.storage
        ndim = len(storage.shape)
        product, nest = stored_slots(storage, worker.device.kind, with_values=False)
        sizes = division.walk_sizes(product, storage, nest)
        arguments = {**block.arrays, **sizes, "entry_rows": rows, "entry_columns": columns}
        arguments |= {f"first{dimension}": 0 for dimension in range(ndim)}
        for axis, dimension in enumerate(self._shards.cut.dimensions):
            arguments[f"first{dimension}"] = shard.owned[axis].start
            if (names := shard.ghosts[axis] if stored.ghost[axis] else shard.order) is not None:
                arguments[f"names{dimension}"] = worker.device.upload(names.astype(np.int64))
        listed = tuple(f"names{dimension}" in arguments for dimension in range(ndim))
        kernel = list_coordinates(product, nest, storage.structure.symmetric, listed, rows.dtype)
        worker.launch(KernelCall(kernel, arguments), sizes["tasks"], storage.slots)


def internal_csr(local: LocalShards) -> CsrMatrix:
    """Collective. The entries in the shards' internal order. The pattern is found anew only if nobody holds it."""
    pattern = local.shared_patterns.get("internal")
    is_kept = local.worker.comm.all(pattern is not None)
    if not (is_kept and isinstance(pattern, Pattern) and cast(Packing, pattern.packings[0]).describes(local)):
        packing = Packing(local, internal=True)
        pattern = local.shared_patterns["internal"] = packing.find_pattern()
        pattern.packings.append(packing)
    return CsrMatrix(pattern, cast(Packing, pattern.packings[0]).entry_values(local), local.cut.dtype)


def _are_alike(one: LocalShards, other: LocalShards) -> bool:
    if replace(one.cut, dtype=other.cut.dtype) != other.cut or one.layouts != other.layouts:
        return False
    for a, b in zip(one.shards_without_values, other.shards_without_values, strict=True):
        lists = zip((*a.ghosts, a.order), (*b.ghosts, b.order), strict=True)
        if len(a.blocks) != len(b.blocks) or not all(np.array_equal(*pair) for pair in lists):  # type: ignore[arg-type]
            return False
        if not all(
            x.ghost == y.ghost and _same_slots(x.storage, y.storage) for x, y in zip(a.blocks, b.blocks, strict=True)
        ):
            return False
    return True


def _same_slots(a: Storage, b: Storage) -> bool:
    if (a.structure, a.nnz, a.arrays.keys()) != (b.structure, b.nnz, b.arrays.keys()):
        return False
    return all(array is b.arrays[name] or np.array_equal(array, b.arrays[name]) for name, array in a.arrays.items())
