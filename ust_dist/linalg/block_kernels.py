"""Chooses and generates the kernels of a sparse block's products. It needs no device and compiles nothing."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ust_dist.devices.base import Target
from ust_dist.emit import moves
from ust_dist.emit.ir import INDEX, Kernel
from ust_dist.emit.lowering import lower
from ust_dist.emit.lowering.padding import SCAN_PARTS
from ust_dist.emit.product import Operation, Product
from ust_dist.emit.schedules import Colours, CpuSchedule, GpuSchedule, Rows, Schedule, Tasks
from ust_dist.emit.walk import extent_names
from ust_dist.linalg import records
from ust_dist.linalg.division import Division, divide
from ust_dist.linalg.scheduling import cpu_schedule, gpu_schedule
from ust_dist.linalg.worker import WorkerSettings
from ust_dist.shards.choice import pack_whole, plain_format
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.packing import pack
from ust_dist.tensor.storage import Storage
from ust_dist.tensor.types import Array

LEAST_TESTED_ENTRIES = 1 << 17
"""With fewer entries, a test of symmetry would take longer than many transposed products."""
_SERIAL_COLOURS = 32
"""With this many colours of one task each, scattering would leave all threads but one idle for long."""


def scaling_kernel(operation: Operation) -> Kernel:
    """Prepares y for terms to be added to it: beta * y, or the semiring's identity where beta is 0."""
    return moves.scale(operation.dtype, operation.algebra.identity if operation.algebra else None)


@dataclass(frozen=True)
class ScheduledCall:
    """A kernel with those of its arguments that follow from the schedule, as numbers and host arrays."""

    kernel: Kernel
    arguments: dict[str, Array | int]
    tasks: int


@dataclass(frozen=True, eq=False)
class BlockProduct:
    """The kernel calls of one operation on one block, in the order in which they run."""

    block: "BlockKernels"
    """The block whose arrays the kernels read. It may be a second copy of the one that was asked."""
    operation: Operation
    columns: int
    calls: list[ScheduledCall]
    operand_size: int
    result_size: int
    overwrites: bool
    """Whether the kernels apply beta themselves. Otherwise the scaling kernel runs first."""
    dots: int | None
    """How many terms of an inner product it writes. None unless it was asked to, and its schedule can."""

    def kernels(self, target: Target) -> list[Kernel]:
        """The kernels of its calls, or for another target those that would be chosen there."""
        product = self
        if target != self.block.target:
            product = type(self.block)(self.block.storage, target, self.block.settings).product(
                self.operation, self.columns
            )
        scaling = [] if product.overwrites else [scaling_kernel(self.operation)]
        return scaling + [call.kernel for call in product.calls]


class BlockKernels:
    """The products of one sparse block on one kind of device."""

    def __init__(self, storage: Storage, target: Target, settings: WorkerSettings) -> None:
        self.storage = storage
        self.target = target
        self.settings = settings
        self.copies: dict[tuple[int, ...], BlockKernels] = {}
        """Second copies that are stored by the rows of a result, by the dimensions of that result."""
        self.before_copying: Callable[[], None] = lambda: None
        """Brings the values in `storage` up to date."""
        self.find_symmetry: Callable[[], bool] = lambda: False
        """Finds out on the device whether the block equals its transpose."""
        self._is_symmetric: bool | None = None
        self._divisions: dict[tuple[object, ...], Division] = {}

    def with_storage(self, storage: Storage) -> "BlockKernels":
        """For the same pattern with other values."""
        other = BlockKernels(storage, self.target, self.settings)
        if storage.structure.symmetric == self.storage.structure.symmetric:
            other._divisions = self._divisions
        return other

    @property
    def depends_on_values(self) -> bool:
        """Whether one of its products would be wrong if other values were written into the block."""
        return bool(self.copies or self._is_symmetric)

    def gains_from_symmetry(self, operation: Operation) -> bool:
        """Whether a product scatters, and would gather as the plain one if the block were found to be symmetric."""
        storage = self.storage
        expression = operation.expression
        if storage.nnz < LEAST_TESTED_ENTRIES or storage.shape != storage.shape[:1] * 2 or self.settings.borrowed:
            return False
        if storage.structure.symmetric or operation.prolog or not (expression.is_transposed and expression.operands):
            return False
        plain = Product.of(storage, operation.transposed()).gathering
        return plain is not None and plain.lead == plain.owned == 1 and not Product.of(storage, operation).gathering

    def default_schedule(self, product: Product, columns: int) -> Schedule:
        """The schedule of a product that has not been tuned."""
        if self.target.kind == "cpu":
            return cpu_schedule(product, self.storage, columns)
        return gpu_schedule(product, self.storage, columns, 64 if self.target.kind == "hip" else 32)

    def product(
        self, operation: Operation, columns: int = 1, schedule: Schedule | None = None, *, tuned: bool = True
    ) -> BlockProduct:
        """With no schedule, it takes the one that `tune` has recorded, or else the default."""
        plain = operation.followed_by(None)
        product = Product.of(self.storage, plain)
        if schedule is None and tuned:
            schedule = records.recorded(self.target, self.storage, plain, columns)
            if schedule and schedule.is_atomic and self.settings.deterministic:
                schedule = None
        if schedule is None and self.gains_from_symmetry(plain):
            if self._is_symmetric is None:
                self._is_symmetric = self.find_symmetry()
            if self._is_symmetric:
                return self.product(operation.transposed(), columns, tuned=tuned)
        if schedule is None:
            schedule = self.default_schedule(product, columns)
            if self._scatters_badly(product, schedule):
                return self._by_output(product).product(operation, columns, tuned=False)
        assert schedule.suits(columns)
        dots = None
        if operation.expression.then and isinstance(schedule, Tasks):
            dots = self._division(product, schedule).tasks[0]
            product = Product.of(self.storage, operation)
        passes = [(schedule, range(columns))]
        if isinstance(schedule, CpuSchedule) and (rest := columns % schedule.columns):
            passes = [(schedule, range(columns - rest)), (replace(schedule, columns=rest), range(columns)[-rest:])]
        return BlockProduct(
            self,
            operation,
            columns,
            calls=[call for each, span in passes for call in self._calls(product, columns, each, span)],
            operand_size=self._elements(product.source) * columns,
            result_size=self._elements(product.output) * columns,
            overwrites=product.writes_all and not (isinstance(schedule, Colours) or schedule.is_atomic),
            dots=dots,
        )

    def _elements(self, dimensions: tuple[int, ...]) -> int:
        return math.prod(self.storage.shape[dimension] for dimension in dimensions)

    def _calls(self, product: Product, columns: int, schedule: Schedule, span: range) -> list[ScheduledCall]:
        """The calls that compute the columns in `span`."""
        division = self._division(product, schedule)
        storage = self.storage
        arguments: dict[str, Array | int] = dict(zip(extent_names(len(storage.shape)), storage.shape, strict=True))
        arguments |= {"columns": columns, "first_column": span.start, "last_column": span.stop}
        arguments |= {"distinct": len(storage.arrays["values"]), "reach": storage.reach, "slots": storage.slots}
        arguments |= division.arguments
        if isinstance(schedule, CpuSchedule):
            arguments["nonfinite"] = np.zeros(max(SCAN_PARTS, division.tasks[0]), INDEX)
        if division.carries:
            arguments["carry"] = np.empty((division.carries, columns), product.operation.dtype)
        per_thread = schedule.coarsen if isinstance(schedule, GpuSchedule) else 1
        return [
            ScheduledCall(kernel, arguments, -(-tasks // per_thread))
            for kernel, tasks in zip(lower(product, schedule), division.tasks, strict=True)
            if tasks
        ]

    def _division(self, product: Product, schedule: Schedule) -> Division:
        key = (product.output, replace(schedule, columns=1))
        if key not in self._divisions:
            self._divisions[key] = divide(product, self.storage, schedule)
        return self._divisions[key]

    def _scatters_badly(self, product: Product, schedule: Schedule) -> bool:
        if isinstance(schedule, Colours) and not self.settings.borrowed:
            division = self._division(product, schedule)
            return division.tasks[0] < 2 and int(division.arguments["colours"]) >= _SERIAL_COLOURS
        return schedule.is_atomic and (self.settings.deterministic or not schedule.applies(product))

    def _by_output(self, product: Product) -> "BlockKernels":
        """A second copy, stored by the rows of the result, so that every sum has one writer."""
        if product.output not in self.copies:
            self.before_copying()
            entries = self.storage.entries()
            if len(entries.shape) == 2:
                step = -1 if product.output == (1,) else 1
                turned = Entries(entries.coords[::step], entries.values, entries.shape[::step]).canonical()
                storage = pack_whole(turned, self.target.kind)[0]
                copy = storage.transposed() if step < 0 else storage
            else:
                copy = pack(entries, plain_format(entries, (*product.output, product.source[-1])))
            self.copies[product.output] = BlockKernels(copy, self.target, self.settings)
        return self.copies[product.output]


class SummationKernels(BlockKernels):
    """The products of a matrix of ones that adds up partial results. Their order must not depend on its other rows."""

    def default_schedule(self, product: Product, columns: int) -> Schedule:
        return Tasks() if self.target.kind == "cpu" else Rows(unroll=1)
