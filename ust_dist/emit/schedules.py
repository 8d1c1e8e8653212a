"""Schedules: how a product's loops are spread over threads. All schedules of a product compute the same thing."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, fields

from ust_dist.emit.product import Product


@dataclass(frozen=True)
class Schedule:
    """A way to spread a product's loops over threads."""

    columns: int = 1
    """The columns of X that a thread takes at once."""

    @property
    def is_atomic(self) -> bool:
        """Whether it adds to y atomically, so that the order of a sum can differ from run to run."""
        return False

    def applies(self, product: Product) -> bool:
        """Whether it computes this product correctly."""
        operation = product.operation
        if self.is_atomic and operation.algebra and operation.dtype.kind not in "if":
            return False  # a semiring's addition needs a compare-and-swap, which takes 4 or 8 bytes
        return self.columns == 1 or operation.many_columns

    def suits(self, columns: int) -> bool:
        """Whether it can run with so many columns in X."""
        return True

    def __str__(self) -> str:
        """The name: the family, then each setting that is not the default."""
        changed = ((f.name, getattr(self, f.name)) for f in fields(self) if getattr(self, f.name) != f.default)
        family = re.sub(r"\B(?=[A-Z])", "_", type(self).__name__).lower()
        return "-".join([family, *(n if v is True else f"{n}{v}" for n, v in changed)])


@dataclass(frozen=True)
class CpuSchedule(Schedule):
    """A schedule for CPU threads."""

    prefetch: int = 0
    """How far ahead, in slots, the matrix is prefetched."""


@dataclass(frozen=True)
class Tasks(CpuSchedule):
    """The CPU schedule that gathers: threads take runs of rows with equally many entries.

    Vector lanes cross a slice or the columns of X.
    """

    rows: int = 1
    """In a format of whole diagonals, the rows that are taken together, as if they were a slice."""
    uneven: bool = False
    """Threads take tasks as they become free."""
    by_row: bool = False
    """The rows of a slice are summed one after another, so that the sums of many columns stay in registers."""
    paired: bool = False
    """Two distant rows of blocks are summed in step, since a core reads two streams faster than one."""
    streamed: bool = False
    """For many columns: Y is written past the cache, which is left to X, and long rows of X are prefetched."""

    def applies(self, product: Product) -> bool:
        if self.streamed and not product.operation.many_columns:
            return False
        if self.paired and not (product.gathers_blocks and not product.operation.many_columns):
            return False
        if self.by_row and not (product.operation.many_columns and product.has_slices):
            return False
        return super().applies(product) and product.gathering is not None and (self.rows == 1 or product.can_be_tiled)


class Colours(CpuSchedule):
    """The CPU schedule that scatters.

    Runs that write disjoint parts of y share a colour, and the colours follow each other.
    """


@dataclass(frozen=True)
class GpuSchedule(Schedule):
    """A schedule for a GPU's blocks of threads."""

    lanes: int = 1
    """The threads of one task. They share its entries, or the columns of X where X has many."""
    coarsen: int = 1
    """The tasks that each thread takes, cyclically."""
    block: int = 256

    def suits(self, columns: int) -> bool:
        return self.columns == 1 or columns % (self.lanes * self.columns) == 0


@dataclass(frozen=True)
class Rows(GpuSchedule):
    """The GPU schedule in which a task is a row, so that a slice's rows fall on neighbouring threads.

    Lanes add their sums by shuffles.
    """

    unroll: int = 4

    def applies(self, product: Product) -> bool:
        nest = product.scattering if isinstance(self, Atomics) else product.gathering
        if nest is None or not super().applies(product):
            return False
        return self.lanes == 1 or product.operation.many_columns or product.inner_loop(nest) is not None


class Atomics(Rows):
    """The GPU schedule that scatters: as Rows, but each term is added to y atomically, in no fixed order."""

    @property
    def is_atomic(self) -> bool:
        return True


@dataclass(frozen=True)
class Chunks(GpuSchedule):
    """The GPU schedule for skewed rows, whose tasks are equal in entries plus rows.

    A second kernel mends the rows that they cut.
    """

    size: int = 1024

    def applies(self, product: Product) -> bool:
        one_block_each = self.lanes == 1 and self.size % self.block == 0
        shaped = product.operation.many_columns or one_block_each
        return super().applies(product) and product.plain_rows is not None and shaped


@dataclass(frozen=True)
class AtomicChunks(GpuSchedule):
    """The GPU schedule that scatters skewed rows. A block of threads takes a task of Chunks, and adds atomically.

    The lanes of a slot share the columns of X.
    """

    size: int = 1024

    @property
    def is_atomic(self) -> bool:
        return True

    def applies(self, product: Product) -> bool:
        searchable = self.size.bit_count() == 1
        shaped = self.columns == 1 and (self.lanes == 1 or product.operation.many_columns)
        return super().applies(product) and product.scatters_plain_rows and searchable and shaped


def _candidates(many: bool, warp: int | None) -> Iterator[Schedule]:
    if warp is None:
        for columns in (1, 4, 8, 16, 32) if many else (1,):
            yield from (family(columns, prefetch) for family in (Tasks, Colours) for prefetch in (0, 256))
            yield Tasks(columns, 256, uneven=True)
            yield from (Tasks(columns, 256, rows) for rows in ((2, 4) if many else (8, 16, 32, 64)))
        if many:
            yield from (Tasks(columns, 256, by_row=True) for columns in (16, 32))
            yield from (Tasks(8, 256, streamed=True), Tasks(32, 256, by_row=True, streamed=True))
        else:
            yield from (Tasks(1, prefetch, rows) for prefetch in (128, 512, 1024) for rows in (1, 16))
            yield from (Tasks(1, prefetch, paired=True) for prefetch in (0, 256))
        return
    for columns in (1, 2, 4) if many else (1,):
        for lanes in (1 << power for power in range(warp.bit_length())):
            yield from (Rows(columns, lanes, unroll=unroll) for unroll in (4, 2))
            yield Atomics(columns, lanes)
            if many:
                yield Chunks(columns, lanes, size=128)
            if many and columns == 1:
                yield AtomicChunks(1, lanes, size=256)
    yield from (Rows(coarsen=4), Rows(lanes=4, coarsen=4), Atomics(lanes=256), Atomics(coarsen=4))
    if not many:
        yield from (Chunks(), Chunks(size=2048), Chunks(block=128, size=512))
        yield from (AtomicChunks(), AtomicChunks(size=2048), AtomicChunks(block=128, size=512))


def available(product: Product, dialect: str) -> list[Schedule]:
    """The named schedules that compute a product in a dialect."""
    candidates = _candidates(product.operation.many_columns, {"cuda": 32, "hip": 64}.get(dialect))
    return [schedule for schedule in candidates if schedule.applies(product)]
