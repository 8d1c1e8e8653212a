"""The product of two distributed CSR matrices, and each row's largest entries. All is collective."""

import math
from dataclasses import dataclass, replace
from operator import add
from typing import cast

from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.devices.base import DeviceArray
from ust_dist.emit import ir
from ust_dist.emit.csr import coordinates, products
from ust_dist.emit.csr.common import Csr
from ust_dist.emit.csr.products import GROUP_COLUMNS, Accumulator, Factors, Marks, Merger
from ust_dist.emit.semirings import Algebra
from ust_dist.linalg.csr import arrays
from ust_dist.linalg.csr.ghosts import GhostRows, ghost_rows, references
from ust_dist.linalg.csr.pattern import CsrMatrix, Distribution, Pattern
from ust_dist.linalg.csr.room import room_for
from ust_dist.linalg.csr.routes import rearrange
from ust_dist.linalg.worker import Worker
from ust_dist.tensor.types import DType, index_type, wide

_THREAD_COLUMNS = 8 * GROUP_COLUMNS
"""Each thread's part of a dense accumulator is a multiple of this, so that threads share no cache line of it."""
_COLUMNS_PER_ENTRY = 8
"""A dense accumulator is at most so much wider than B has entries here. So its memory follows a rank's own rows."""
_TERMS_PER_ENTRY = 16
"""A guess, from which a launch takes the number of its tasks."""
_LONGEST_RUN = 16
_CURE = "Keep each row's largest entries with top_k=, multiply fewer rows with select, or use more nodes."


@dataclass(frozen=True, eq=False)
class _Operands:
    """What a product needs of its operands' patterns: A's columns as rows of B, and those rows."""

    index: DeviceArray
    rows: GhostRows
    columns: range | None
    """The columns that a dense accumulator covers, or None if there is none."""
    run: int = 1
    """B's columns come in aligned runs of this length."""

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes


def _operands(a: Pattern, b: Pattern) -> _Operands:
    def symbolic() -> _Operands:
        found = references(a, 1, b.distribution.rows)
        rows = ghost_rows(b, found.halo)
        return _Operands(found.index, rows, _dense_columns(a.worker, rows.rows.crd, b.distribution.width))

    return a.worker.symbolic_phases.get(a.worker.comm, _Operands, [a, b], symbolic)


def _dense_columns(worker: Worker, crd: DeviceArray, width: int) -> range | None:
    if worker.device.kind != "cpu" or worker.takes_rare_paths or not len(crd):
        return None
    most = max(_THREAD_COLUMNS, _COLUMNS_PER_ENTRY * len(crd) // worker.device.threads)
    columns = range(width) if width <= most else range(int(crd.min()), int(crd.max()) + 1)
    return columns if len(columns) <= most else None


def _padded(columns: range) -> int:
    return -(-len(columns) // _THREAD_COLUMNS) * _THREAD_COLUMNS


def _factors(
    a: Pattern, operands: _Operands, values: tuple[DeviceArray, DeviceArray], algebra: Algebra | None
) -> Factors:
    """The arguments of a product's kernels. With no values at all, they are those of the symbolic phase."""
    worker = a.worker
    device = worker.device
    b = operands.rows.with_values(values[1])
    given = [each for each in values if each is not None]
    dtype = given[0].dtype if given else ir.BOOL
    identity = algebra.identity if algebra else ir.Const(dtype, 0)
    with raise_on_all_ranks(worker.comm):
        types = (b.crd.dtype, index_type(a.entries), index_type(arrays.length(b.crd)))
        merger = Merger(*(device.empty((a.entries,), each) for each in types))
        dense = None
        if operands.columns and given:
            width = _padded(operands.columns)
            size = width * device.threads
            sums = arrays.full(worker, size, dtype, identity.value) if algebra else device.zeros((size,), dtype)
            bitmaps = (device.zeros((size // columns,), ir.WORD) for columns in (64, GROUP_COLUMNS))
            dense = Accumulator(operands.columns.start, width, sums, *bitmaps)
    return Factors(Csr(a.pos, operands.index, values[0]), b, algebra, identity, merger, dense, range(operands.run))


def _marks(a: Pattern, operands: _Operands) -> Marks | None:
    if not operands.columns:
        return None
    device = a.worker.device
    width = _padded(operands.columns)
    return Marks(operands.columns.start, width, device.zeros((width * device.threads,), index_type(len(a.rows) + 1)))


def _count(a: Pattern, b: Pattern, operands: _Operands) -> tuple[DeviceArray, int]:
    """The starts of the product's rows, and the number of its entries on this rank."""
    worker = a.worker
    rows = len(a.rows)
    factors = _factors(a, operands, (None, None), None)
    with raise_on_all_ranks(worker.comm):
        marks = _marks(a, operands)
        pos = arrays.new_counts(worker, rows)
        worker.launch(products.count_product(rows, factors, b.distribution.width, marks, pos), rows, _work(a))
        if operands.run > 1:
            groups = -(-rows // products.MOST_REPEATS)
            worker.launch(products.repeat_counts(groups, rows, pos), groups, rows)
        return pos, arrays.accumulate(worker, pos)


def _fill(
    a: Pattern,
    operands: _Operands,
    values: tuple[DeviceArray, DeviceArray],
    algebra: Algebra | None,
    result: Csr,
    *,
    has_columns: bool,
) -> None:
    """The numeric phase, which also writes the result's columns unless it has them."""
    rows = len(a.rows)
    factors = _factors(a, operands, values, algebra)
    with raise_on_all_ranks(a.worker.comm):
        if has_columns:
            call = products.refill_product(rows, factors, result)
        else:
            call = products.fill_product(rows, factors, _marks(a, operands), result)
        a.worker.launch(call, rows, max(arrays.length(result.crd), _work(a)))


def _work(a: Pattern) -> int:
    return _TERMS_PER_ENTRY * a.entries


def _distribution(a: Pattern, b: Pattern) -> Distribution:
    if a.shape == b.shape == a.shape[::-1]:
        return a.distribution
    return Distribution.of((a.shape[0], b.shape[1]), a.distribution.rows, b.distribution.layouts[1])


def _product(
    a: Pattern,
    b: Pattern,
    values: tuple[DeviceArray, DeviceArray],
    dtype: DType,
    algebra: Algebra | None,
    distribution: Distribution,
) -> tuple[Pattern, DeviceArray]:
    """The pattern and the values of a product. If the pattern has been kept, only the numeric phase runs."""
    worker = a.worker
    device = worker.device
    operands = _operands(a, b)
    name = (Pattern, distribution)
    known = cast(Pattern | None, worker.symbolic_phases.find(worker.comm, name, [a, b]))
    pos, entries = (known.pos, known.entries) if known else _count(a, b, operands)
    entry_bytes = dtype.itemsize + (0 if known else distribution.index.itemsize)
    is_selection = any(each is None for each in values)
    what, cure = ("The selection", "Select less, or use more nodes.") if is_selection else ("The product", _CURE)
    with room_for(worker, what, entries, entry_bytes, cure):
        crd = known.crd if known else device.empty((entries,), distribution.index)
        result = Csr(pos, crd, device.empty((entries,), dtype))
    _fill(a, operands, values, algebra, result, has_columns=known is not None)
    pattern = known or Pattern.counted(worker, distribution, pos, crd)
    worker.symbolic_phases.keep(name, [a, b], pattern)
    return pattern, result.values


def multiply(a: CsrMatrix, b: CsrMatrix, algebra: Algebra | None, most: int | None = None) -> CsrMatrix:
    """The product of two tensors of one type, or of that the `most` largest entries of each row.

    A may be a batch of matrices, and B then one matrix or a batch of as many.
    """
    if len(a.pattern.shape) > 2:
        is_batched = len(b.pattern.shape) > 2
        left = as_matrix(a, diagonally=is_batched)
        product = multiply(left, as_matrix(b) if is_batched else b, algebra, most)
        return _as_batches(product, a.pattern, b.pattern.shape[-1])
    worker = a.worker
    values = a.values, b.values
    distribution = _distribution(a.pattern, b.pattern)
    summed = a.summed_by_default or b.summed_by_default
    if most is None:
        return CsrMatrix(*_product(a.pattern, b.pattern, values, a.dtype, algebra, distribution), a.dtype, summed)
    factors = _factors(a.pattern, _operands(a.pattern, b.pattern), values, algebra)
    return CsrMatrix(*_largest(worker, factors, distribution, most, a.dtype), a.dtype, summed)


@dataclass(frozen=True, eq=False)
class SymbolicProduct:
    """The symbolic phase of a product of two matrices, for a caller that holds it to repeat the numeric phase."""

    left: Pattern
    operands: _Operands
    pattern: Pattern

    def with_values(self, left: DeviceArray, right: DeviceArray) -> CsrMatrix:
        worker = self.left.worker
        with raise_on_all_ranks(worker.comm):
            values = arrays.new_with_room(worker, self.pattern.entries, left.dtype)
        result = CsrMatrix(self.pattern, values, left.dtype)
        _fill(self.left, self.operands, (left, right), None, result.arrays, has_columns=True)
        return result


def bounded_product(
    a: CsrMatrix, b: CsrMatrix, most_entries: float, run: int = 1
) -> tuple[CsrMatrix, SymbolicProduct] | None:
    """The product of two matrices of one type, or None if it would have too many entries.

    It is faster if B's columns are known to come in aligned runs of some length, as the product's then do.
    """
    worker = a.worker
    distribution = _distribution(a.pattern, b.pattern)
    operands = replace(_operands(a.pattern, b.pattern), run=run if run <= _LONGEST_RUN else 1)
    pos, entries = _count(a.pattern, b.pattern, operands)
    nnz = worker.comm.allreduce(entries, add)
    if nnz > most_entries:
        return None
    with room_for(worker, "The product", entries, a.dtype.itemsize + distribution.index.itemsize, "Use more nodes."):
        pattern = Pattern(worker, distribution, pos, arrays.new_with_room(worker, entries, distribution.index), nnz)
        result = CsrMatrix(pattern, arrays.new_with_room(worker, entries, a.dtype), a.dtype)
    _fill(a.pattern, operands, (a.values, b.values), None, result.arrays, has_columns=False)
    return result, SymbolicProduct(a.pattern, operands, pattern)


def multiply_in_runs(a: CsrMatrix, b: CsrMatrix, run: int) -> CsrMatrix:
    """As `bounded_product`, for a product that is needed whatever its size, and only once."""
    found = bounded_product(a, b, math.inf, run)
    assert found
    return found[0]


def select_rows(selector: Pattern, a: CsrMatrix, distribution: Distribution) -> CsrMatrix:
    """The rows of A that the selector lists. Each of its rows has at most one entry."""
    pattern, values = _product(selector, a.pattern, (None, a.values), a.dtype, None, distribution)
    return replace(a, pattern=pattern, values=values)


def select_columns(a: CsrMatrix, selector: Pattern, distribution: Distribution) -> CsrMatrix:
    """The columns of A that the selector lists. Each of its columns has at most one entry."""
    pattern, values = _product(a.pattern, selector, (a.values, None), a.dtype, None, distribution)
    return replace(a, pattern=pattern, values=values)


def largest(a: CsrMatrix, most: int) -> CsrMatrix:
    """The `most` largest entries of each row, along the last dimension."""
    if len(a.pattern.shape) > 2:
        return _as_batches(largest(as_matrix(a), most), a.pattern, a.pattern.shape[-1])
    with raise_on_all_ranks(a.worker.comm):
        widened = a.as_type(wide(a.dtype))
    pattern, values = _largest(a.worker, widened.arrays, a.pattern.distribution, most, widened.dtype)
    with raise_on_all_ranks(a.worker.comm):
        return replace(widened, pattern=pattern, values=values).as_type(a.dtype)


def _largest(
    worker: Worker, source: Csr | Factors, distribution: Distribution, most: int, dtype: DType
) -> tuple[Pattern, DeviceArray]:
    """Each row gets room for the most entries that it can keep, and the rows are then closed up."""
    device = worker.device
    rows = len(distribution.rows.local)
    a, b = (source, None) if isinstance(source, Csr) else (source.a, source.b)
    work = _TERMS_PER_ENTRY * arrays.length(a.crd)
    with raise_on_all_ranks(worker.comm):
        starts = arrays.new_counts(worker, rows)
        patterns = (a._replace(values=None), b and b._replace(values=None))
        worker.launch(products.bound_largest(rows, *patterns, min(most, distribution.width), starts), rows, work)
        bound = arrays.accumulate(worker, starts)
    entry_bytes = dtype.itemsize + distribution.index.itemsize
    with room_for(worker, "The bound on the largest entries", bound, entry_bytes, "Keep fewer, or use more nodes."):
        room = Csr(starts, device.empty((bound,), distribution.index), device.empty((bound,), dtype))
    with raise_on_all_ranks(worker.comm):
        pos = arrays.new_counts(worker, rows)
        worker.launch(products.keep_largest(rows, source, room, pos), rows, work)
        _, crd, values = room
        del room
        if arrays.accumulate(worker, pos) < bound:
            crd = arrays.close_up(worker, starts, crd, pos)
            values = arrays.close_up(worker, starts, values, pos)
    return Pattern.counted(worker, distribution, pos, crd), values


def as_matrix(a: CsrMatrix, diagonally: bool = False) -> CsrMatrix:
    """A batch of matrices as one, in which they stand below each other, or along the diagonal."""
    first, *batches, height, width = a.pattern.shape
    each = math.prod(batches)
    rows = a.pattern.distribution.rows.times(each * height)
    shape = (rows.extent, first * each * width if diagonally else width)
    return rearrange(a, coordinates.block_diagonal if diagonally else coordinates.stacked, Distribution.of(shape, rows))


def _as_batches(a: CsrMatrix, like: Pattern, width: int) -> CsrMatrix:
    return rearrange(a, coordinates.unstacked, Distribution.of((*like.shape[:-1], width), like.distribution.rows))
