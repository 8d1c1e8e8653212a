"""Combines two tensors in the slots of one of them, so that neither is unpacked and the result needs no packing."""

from functools import partial

from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.devices.base import DeviceArray
from ust_dist.emit.csr import sums
from ust_dist.emit.csr.sums import Values
from ust_dist.emit.tracing import Function
from ust_dist.linalg.csr import arrays
from ust_dist.linalg.csr.packed import Packing, SlotLists, recomputed
from ust_dist.linalg.csr.pattern import Pattern
from ust_dist.linalg.forms import Forms
from ust_dist.linalg.local_shards import LocalShards
from ust_dist.tensor.types import DType, index_type


def of_equal_packings(left: Forms, right: Forms, function: Function, dtype: DType) -> Forms | None:
    """Collective. A function of two tensors' values, or None unless they are packed alike. Two zeros must give 0."""
    worker = left.worker
    a = left.entries
    b = right.entries
    if not (isinstance(a, LocalShards) and isinstance(b, LocalShards) and left.packing(a).is_like(right.packing(b))):
        return None

    def combine(slots: int, *operands: Values) -> DeviceArray:
        values = arrays.new_values(worker, slots, dtype)
        worker.launch(sums.combine(slots, function, operands, values), slots)
        return values

    with raise_on_all_ranks(worker.comm):
        pairs = zip(a.all_blocks, b.all_blocks, strict=True)
        blocks = [recomputed(pair, dtype, partial(combine, pair[0].storage.slots)) for pair in pairs]
    return left.with_values(a.with_blocks(blocks, dtype, left.is_summed() | right.is_summed()))


def of_subset(left: Forms, right: Forms, function: Function, dtype: DType) -> Forms | None:
    """Collective. The sum or difference, or None unless one tensor is packed with slots for the other's few entries.

    That is the case of a stiffness matrix and a diagonal one.
    """
    worker = left.worker
    is_first = left.nnz < right.nnz
    few, many = (left, right) if is_first else (right, left)
    local = many.entries
    if not isinstance(local, LocalShards) or 2 * few.nnz > many.nnz or left.distribution != right.distribution:
        return None
    pattern = many.pattern()
    packing = many.packing(local)
    small = few.csr()
    lists = worker.symbolic_phases.get(
        worker.comm, SlotLists, [small.pattern, pattern, packing], lambda: _slots(small.pattern, pattern, packing)
    )
    if lists.blocks is None:
        return None

    def combine(count: int, entries: DeviceArray, slots: DeviceArray, own: Values) -> DeviceArray:
        values = arrays.new_values(worker, count, dtype)
        worker.launch(sums.combine(count, function, (None, own) if is_first else (own, None), values), count)
        listed = arrays.length(slots)
        call = sums.combine_at(listed, function, is_first, Values(small.values, entries), slots, own, values)
        worker.launch(call, listed)
        return values

    with raise_on_all_ranks(worker.comm):
        pairs = zip(local.all_blocks, lists.blocks, strict=True)
        blocks = [recomputed([block], dtype, partial(combine, block.storage.slots, *found)) for block, found in pairs]
    return many.with_values(local.with_blocks(blocks, dtype, small.summed_by_default | many.is_summed()))


def _slots(few: Pattern, many: Pattern, packing: Packing) -> SlotLists:
    worker = few.worker
    rows = len(few.rows)
    with raise_on_all_ranks(worker.comm):
        entries = worker.device.empty((few.entries,), index_type(many.entries))
        worker.launch(sums.find_entries(rows, few.arrays, many.arrays, entries), rows, few.entries)
        is_subset = worker.device.download(entries).min(initial=0) >= 0
    return packing.slots_of(entries) if worker.comm.all(is_subset) else SlotLists(None)
