"""The formats that `auto` considers for a matrix, each with an estimate of what a product in it moves."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ust_dist.shards.analysis import Analysis
from ust_dist.shards.regular import InBlocks, Near, OnDiagonals, Selection
from ust_dist.tensor.types import Array
from ust_dist.tensor.wording import counted

_BLOCK_SIZES = (2, 3, 4, 5, 6, 8)
_MOST_DIAGONALS = 256
_CPU_SLICE_BYTES = 64
"""The sums of a higher slice would not stay in registers."""
_NEAR = 2**15 - 1 - 256
"""Sorting moves a row by less than 256, and its columns must then still fit int16."""


@dataclass(frozen=True)
class CostModel:
    """The costs of a product's work on one kind of device.

    Work other than reading the matrix is counted as the bytes that could have been read meanwhile.
    """

    slice: int
    gather: float
    """Fetching an element of x by its own index."""
    serial: float
    """An entry of CSR, whose short rows do not fill vector lanes."""
    row: float
    """The start and end of a row of CSR."""
    block: float
    """A value of a small dense block."""
    lookup: float
    """A value from a dictionary that does not fit registers."""
    shared_row: float = 0
    """A row of y whose cache line other threads write too, as they do when they share a window of sorted rows."""
    gpu: bool = True


TARGETS = {
    "cpu": CostModel(8, gather=3, serial=4, row=40, block=2, lookup=3, shared_row=120, gpu=False),
    "cuda": CostModel(32, gather=0, serial=1.2, row=4, block=0, lookup=0),
    "hip": CostModel(64, gather=0, serial=1.2, row=4, block=0, lookup=0),
}


@dataclass(frozen=True)
class Candidate:
    """A format that `auto` may choose, with estimates of its size and its work."""

    format: str
    reason: str
    slots: float
    index_bytes: float
    work: float
    held: float
    """The entries that it holds. The rest go into a second part."""
    select: Selection | None = None
    """Says exactly which those are, if they may not be all."""
    padded: bool = True


def _index(columns: int) -> tuple[str, int]:
    """The narrowest attribute for coordinates below this, and their bytes."""
    if columns <= 2**8:
        return " {crd: uint8}", 1
    if columns <= 2**16:
        return " {crd: uint16}", 2
    return "", 4 if columns <= 2**31 else 8


def candidates(matrix: Analysis, target: CostModel, stray: float) -> Iterator[Candidate]:
    """Yields the formats that may suit a matrix.

    `stray` is what an entry costs in a second part, in slots of the first.
    """
    nnz = matrix.nnz
    narrow, index = _index(matrix.columns)
    work = nnz * (target.gather + target.serial) + matrix.rows * target.row
    yield Candidate(f"csr{narrow}", "irregular rows", nnz, nnz * index, work, nnz, padded=False)
    yield from _diagonals(matrix, stray)
    longest = int(matrix.lengths.max())
    if not target.gpu or longest <= max(256, nnz // 5_000):
        yield from _blocks(matrix, target, stray)
    # On a GPU one thread walks a whole row of a slice, and the longest must not outlast all the rest.
    if not target.gpu or longest <= max(64, nnz // 50_000):
        yield _sliced_diagonals(matrix, target)
        yield from _slices(matrix, target, None)
    limit = max(64, 8 * nnz // matrix.rows)
    if longest > limit and matrix.lengths[matrix.lengths > limit].sum() < nnz / 2:
        yield from _slices(matrix, target, limit)


def _diagonals(matrix: Analysis, stray: float) -> Iterator[Candidate]:
    low = int(matrix.distance.min())
    if matrix.distance.max() - low > 4 * matrix.nnz:
        return
    counts = np.bincount(matrix.distance - low, matrix.weight)
    filled = np.flatnonzero(counts * stray >= matrix.rows)
    if not 0 < len(filled) <= _MOST_DIAGONALS:
        return
    diagonals = filled + low
    held = float(counts[filled].sum())
    slots = len(diagonals) * matrix.rows
    reason = counted(len(diagonals), "diagonal")
    yield Candidate("dia_i", reason, slots, 0, slots, held, OnDiagonals(diagonals))
    if diagonals[0] < 0 < diagonals[-1] and (symmetry := matrix.symmetry(diagonals)):
        upper = diagonals[diagonals >= 0]
        held = held * symmetry
        select = OnDiagonals(upper, in_pairs=True)
        yield Candidate("dia_i {symmetric}", f"{reason}, symmetric", len(upper) * matrix.rows, 0, slots, held, select)


def _blocks(matrix: Analysis, target: CostModel, stray: float) -> Iterator[Candidate]:
    nnz = matrix.nnz
    for size in _BLOCK_SIZES:
        counts, weight = matrix.groups(matrix.row // size, matrix.column // size)
        narrow, index = _index(-(-matrix.columns // size))
        area = size * size
        for least in {1, int(np.ceil(area / stray))}:
            blocks = float(weight[counts >= least].sum())
            held = float((weight * counts)[counts >= least].sum())
            if held < nnz / 2 or (least > 1 and counts.min() >= least):
                continue
            work = blocks * (area * target.block + target.gather) + matrix.rows / size * target.row
            select = InBlocks(size, least) if least > 1 else None
            name = f"bsr({size},{size}){narrow}"
            reason = f"{size} by {size} blocks"
            yield Candidate(name, reason, blocks * area, blocks * index, work, held, select, counts.min() < area)


def _sliced_diagonals(matrix: Analysis, target: CostModel) -> Candidate:
    height = target.slice
    found = matrix.groups(matrix.row // height, matrix.distance)[1].sum() * height
    slots = max(found, _sliced_slots(matrix.lengths, height, height))
    reason = f"{slots / matrix.rows:.0f} diagonals to a slice"
    work = slots * (1 + target.gather / 3) + matrix.rows / height * target.row
    return Candidate(f"sliced_dia({height})", reason, slots, slots / height * 4, work, matrix.nnz)


def _slices(matrix: Analysis, target: CostModel, longest: int | None) -> Iterator[Candidate]:
    """Yields the sliced ELLPACK formats, for all rows or for those of at most `longest` entries."""
    height = target.slice if target.gpu else min(target.slice, _CPU_SLICE_BYTES // matrix.value_bytes)
    narrow, index = _index(matrix.columns)
    lengths = matrix.lengths if longest is None else matrix.lengths * (matrix.lengths <= longest)
    held = float(lengths.sum())
    near = matrix.count(abs(matrix.distance) <= _NEAR) / matrix.nnz
    select = None if longest is None else Near(max(matrix.rows, matrix.columns), longest)
    # The wider the window, the less of x a slice has in common with the one before.
    cpu_only = [] if target.gpu else [(64, 2)]
    widest = 14 + target.shared_row * min(1, 65536 / matrix.rows)
    for window, order_bytes in ((height, 0), *cpu_only, (256, 2 + 2 * target.gather), (65536, widest)):
        slots = _sliced_slots(lengths, height, window)
        work = slots * target.gather + matrix.rows * (order_bytes + target.row / height)
        reason = "rows sorted by length" if order_bytes else "even rows"
        name = f"sell({height},{window})" if order_bytes else f"sell({height})"
        yield Candidate(name + narrow, reason, slots, slots * index, work, held, select)
        if index > 2 and window <= 256 and near > 0.5:
            estimates = near * slots, near * slots * 2, near * work, near * held
            banded = Near(_NEAR, longest or matrix.columns)
            yield Candidate(f"banded_{name} {{crd: int16}}", f"{reason}, in a band", *estimates, banded)


def _sliced_slots(lengths: Array, height: int, window: int) -> int:
    """The slots of slices that are as wide as their longest row, with the rows sorted within windows."""
    padded = np.pad(lengths.astype(np.int32), (0, -len(lengths) % window)).reshape(-1, window)
    longest = padded.max(axis=1) if window == height else np.sort(padded, axis=1)[:, height - 1 :: height]
    return int(longest.sum(dtype=np.int64)) * height
