"""Chooses the format of one CSR block and packs it, with kernels on the device that holds it.

The choice is that of shards/choice.py, and so are the arrays.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from ust_dist.devices.base import DeviceArray
from ust_dist.emit.csr import packing
from ust_dist.emit.csr.common import Csr
from ust_dist.emit.csr.packing import Slots
from ust_dist.emit.ir import INDEX
from ust_dist.linalg.csr import arrays
from ust_dist.linalg.csr.arrays import HostSpans
from ust_dist.linalg.worker import Worker
from ust_dist.shards import choice
from ust_dist.shards.analysis import Analysis
from ust_dist.shards.choice import Choice, StoragePart
from ust_dist.shards.regular import InBlocks, InPairs, Near, OnDiagonals, Selection
from ust_dist.tensor import dictionary
from ust_dist.tensor.entries import SIZE_LIMIT, Entries
from ust_dist.tensor.format import Structure
from ust_dist.tensor.packing import finish
from ust_dist.tensor.parser import parse
from ust_dist.tensor.storage import Storage
from ust_dist.tensor.types import Array, DType, index_type

LEAST_ENTRIES = 1 << 17
"""NumPy packs fewer entries in less time than it takes to find a kernel in the cache and to load it."""
_BYTE = np.dtype(np.uint8)
_SIGNED_BYTE = np.dtype(np.int8)

PackedArrays = dict[str, DeviceArray]


@dataclass(frozen=True)
class CsrBlock:
    """A matrix in local numbers on one device."""

    worker: Worker
    arrays: Csr
    shape: tuple[int, int]
    dtype: DType

    @property
    def nnz(self) -> int:
        return arrays.length(self.arrays.crd)

    def host_entries(self) -> Entries:
        return arrays.host_entries(self.worker, range(self.shape[0]), self.arrays, self.shape, self.dtype)

    def marked(self, marks: DeviceArray, wanted: int) -> "CsrBlock":
        return CsrBlock(
            self.worker, arrays.keep_marked(self.worker, self.arrays, marks, wanted), self.shape, self.dtype
        )


def pack_parts(block: CsrBlock, target: str, split: bool = True) -> list[StoragePart]:
    """Packs a block in one format or, where that costs less and it may `split`, as a regular part and the rest."""
    worker = block.worker
    starts = worker.device.download(block.arrays.pos)
    if block.nnz < LEAST_ENTRIES or choice.is_mostly_empty(block.shape[0], np.count_nonzero(np.diff(starts))):
        entries = block.host_entries()
        return choice.pack_parts(entries, target) if split else [choice.pack_whole(entries, target)]
    columns = HostSpans(worker, block.arrays.crd, block.arrays.crd.dtype)
    analysis = Analysis(block.shape, starts, columns, HostSpans(worker, block.arrays.values, block.dtype))
    chosen, marks = choice.choose(analysis, target, lambda selection: _mark(block, selection), split)
    if marks is None:
        return [chosen.with_reason(_pack(block, chosen))]
    storage = _pack(block.marked(marks.kept, 1), chosen)
    if chosen.structure.only_pattern:
        storage = _with_images(storage, block, marks, chosen)
    parts = [chosen.with_reason(storage)]
    if (rest := block.marked(marks.kept, 0)).nnz:
        parts.append(choice.as_rest(pack_parts(rest, target, split=False)[0]))
    return parts


@dataclass(frozen=True)
class _Marks:
    """For each entry, 1 if the regular part stores it, and 0 if it belongs to the rest. A mirror image has 2."""

    kept: DeviceArray
    corrections: DeviceArray | None


def _with_images(triangle: Storage, block: CsrBlock, marks: _Marks, chosen: Choice) -> Storage:
    """The storage of both triangles, from that of the upper one. Its corrections are packed as its values were."""
    storage = replace(triangle, nnz=2 * triangle.nnz)
    if not block.worker.device.download(marks.corrections).any():
        return storage
    corrections = replace(block, arrays=block.arrays._replace(values=marks.corrections), dtype=_SIGNED_BYTE)
    packed = _pack(corrections.marked(marks.kept, 1), chosen).arrays["values"]
    return replace(storage, arrays={**storage.arrays, "corrections": packed})


def _mark(block: CsrBlock, selection: Selection) -> tuple[_Marks, int]:
    worker = block.worker
    a = block.arrays
    pattern = Csr(a.pos, a.crd)
    count = rows = block.shape[0]
    kept = worker.device.zeros((block.nnz,), _SIGNED_BYTE)
    corrections = None
    match selection:
        case InPairs(size, reach):
            corrections = worker.device.zeros((block.nnz,), _SIGNED_BYTE)
            call = packing.mark_pairs(rows, a, size, reach, kept, corrections)
        case Near(reach, longest):
            call = packing.mark_near(rows, pattern, reach, longest, kept)
        case OnDiagonals(diagonals, in_pairs):
            listed = _with_end(worker, np.union1d(diagonals, -diagonals) if in_pairs else diagonals)
            call = packing.mark_diagonals(rows, a if in_pairs else pattern, listed, in_pairs, kept)
        case InBlocks(size, least):
            count = -(-rows // size)
            sizes = worker.device.zeros((block.nnz,), _BYTE)
            call = packing.mark_blocks(count, rows, pattern, parse(f"bsr({size},{size})"), least, sizes, kept)
    worker.launch(call, count, block.nnz)
    stored = arrays.count_marked(worker, a.pos, kept, 1)[1]
    return _Marks(kept, corrections), stored if corrections is None else 2 * stored


def _with_end(worker: Worker, diagonals: Array) -> DeviceArray:
    return worker.device.upload(np.append(diagonals, SIZE_LIMIT).astype(INDEX))


def _pack(block: CsrBlock, chosen: Choice) -> Storage:
    worker = block.worker
    structure = chosen.structure
    a = block.arrays
    table = None
    if structure.dictionary:
        values = arrays.on_host(worker, a.values, block.dtype)
        table = dictionary.find_distinct(values, len(values))
        assert table is not None
        a = a._replace(values=worker.device.upload(dictionary.encode(values, dictionary.with_zero(table))))
    if isinstance(selection := chosen.candidate.select, OnDiagonals):
        packed, slots = _whole_diagonals(block, a, selection.diagonals)
    elif len(structure.levels) == 2:
        packed, slots = _plain_rows(block, a, structure)
    else:
        packed, slots = (_slices if structure.levels[-1].single else _tiles)(block, a, structure)
    host = {name: worker.device.download(array) for name, array in packed.items()}
    host["values"] = arrays.on_host(worker, slots.values, block.dtype if table is None else a.values.dtype)
    if slots.present is not None and (present := _present_bits(worker, slots)) is not None:
        host["present"] = present
    return finish(structure, block.shape, block.nnz, host, table)


def _new_slots(worker: Worker, count: int, a: Csr) -> Slots:
    return Slots(worker.device.zeros((count,), a.values.dtype), worker.device.zeros((-(-count // 8) * 8,), _BYTE))


def _present_bits(worker: Worker, slots: Slots) -> Array | None:
    """A bit for each slot on the host, or None if all are entries."""
    count = arrays.length(slots.present) // 8
    bits = worker.device.empty((count,), _BYTE)
    worker.launch(packing.pack_bits(count, slots.present, bits), count)
    present = worker.device.download(bits)
    return None if np.bitwise_count(present).sum() == arrays.length(slots.values) else present


def _crd_type(block: CsrBlock, structure: Structure, depth: int) -> DType:
    bounds = structure.levels[depth].expression.bounds(block.shape)
    width = structure.width(f"crd{depth}")
    return index_type(max(bounds.stop, -bounds.start)) if width is None else np.dtype(width)


def _narrowed(worker: Worker, pos: DeviceArray, total: int) -> DeviceArray:
    return arrays.shift(worker, pos, 0, index_type(total))


def _plain_rows(block: CsrBlock, a: Csr, structure: Structure) -> tuple[PackedArrays, Slots]:
    worker = block.worker
    crd = arrays.shift(worker, a.crd, 0, _crd_type(block, structure, 1))
    return {"pos1": _narrowed(worker, a.pos, block.nnz), "crd1": crd}, Slots(arrays.copy(worker, a.values), None)


def _whole_diagonals(block: CsrBlock, a: Csr, diagonals: Array) -> tuple[PackedArrays, Slots]:
    worker = block.worker
    rows = block.shape[0]
    slots = _new_slots(worker, len(diagonals) * rows, a)
    worker.launch(packing.pack_diagonals(rows, a, _with_end(worker, diagonals), slots), rows, block.nnz)
    pos = np.array([0, len(diagonals)], np.int32)
    crd = diagonals.astype(index_type(max(block.shape)))
    return {"pos0": worker.device.upload(pos), "crd0": worker.device.upload(crd)}, slots


def _tiles(block: CsrBlock, a: Csr, structure: Structure) -> tuple[PackedArrays, Slots]:
    worker = block.worker
    rows = block.shape[0]
    blocks = -(-rows // structure.block(0))
    pos = arrays.new_counts(worker, blocks)
    worker.launch(packing.count_tiles(blocks, rows, Csr(a.pos, a.crd), structure, pos), blocks, block.nnz)
    count = arrays.accumulate(worker, pos)
    tiles = Csr(pos, worker.device.empty((count,), _crd_type(block, structure, 1)))
    slots = _new_slots(worker, count * math.prod(level.expression.operand for level in structure.levels[2:]), a)
    worker.launch(packing.pack_tiles(blocks, rows, a, structure, tiles, slots), blocks, block.nnz)
    return {"pos1": _narrowed(worker, pos, count), "crd1": tiles.crd}, slots


def _slices(block: CsrBlock, a: Csr, structure: Structure) -> tuple[PackedArrays, Slots]:
    worker = block.worker
    device = worker.device
    rows = block.shape[0]
    height = structure.block(0)
    blocks = -(-rows // height)
    order = None
    if structure.sorting:
        window = structure.sorting.window
        windows = -(-rows // window)
        order = device.empty((rows,), np.min_scalar_type(window - 1))
        keys = device.empty((rows,), INDEX)
        worker.launch(packing.sort_windows(windows, window, rows, a.pos, keys, order), windows, rows)
    pos = arrays.new_counts(worker, blocks)
    worker.launch(packing.measure_slices(blocks, rows, a.pos, structure, order, pos), blocks, rows)
    count = arrays.accumulate(worker, pos)
    slices = Csr(pos, device.empty((count * height,), _crd_type(block, structure, 3)))
    slots = _new_slots(worker, count * height, a)
    worker.launch(packing.pack_slices(blocks, rows, a, structure, order, slices, slots), blocks, block.nnz)
    packed = {"pos1": _narrowed(worker, pos, count), "crd3": slices.crd}
    return packed if order is None else packed | {"order": order}, slots
