"""Times a block's formats and schedules on the real device. Only one whose result is right can win."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ust_dist.emit.product import Operation, Product
from ust_dist.emit.schedules import Schedule, available
from ust_dist.errors import DeviceError
from ust_dist.linalg import records
from ust_dist.linalg.block import DeviceBlock, Operands
from ust_dist.linalg.plan import Plan
from ust_dist.linalg.trials import Trial, median_times, trial_of, winner
from ust_dist.linalg.tuned_formats import repacked
from ust_dist.shards.choice import alternatives
from ust_dist.tensor.entries import WINDOW
from ust_dist.tensor.parser import short_name
from ust_dist.tensor.storage import Storage
from ust_dist.tensor.types import Array

_FIRST_ROUNDS = 3
_FINALISTS = 3
_FINAL_ROUNDS = 9
_FORMAT_MARGIN = 0.9
"""Another format must take less than this share of the time, since each load then packs the block again."""


@dataclass(frozen=True)
class TuningResult:
    """What tuning has found for one block. Times are in seconds. With no `winner`, the default stays."""

    winner: Schedule | None
    default_time: float
    time: float
    tried: int
    untried: int
    wrong: tuple[Schedule, ...]


def tune_format(block: DeviceBlock, operation: Operation, columns: int, deadline: float) -> tuple[DeviceBlock, float]:
    """Returns the block in the format whose product is the fastest, and the seconds of a product as it was given.

    At most three copies of the block are on the device at a time.
    """
    baseline = _default_trial(block, _TestProblem(block, operation, columns))
    best = block
    best_share = _FORMAT_MARGIN
    seconds = baseline()
    for storage in _other_formats(block, deadline):
        other = DeviceBlock(block.worker, storage)
        if trial := _TestProblem(other, operation, columns).trial(None):
            times = median_times({"given": baseline, "other": trial}, _FINAL_ROUNDS)
            if (share := times["other"] / times["given"]) < best_share:
                best = other
                best_share = share
                seconds = times["given"]
    return best, seconds


def _other_formats(block: DeviceBlock, deadline: float) -> Iterator[Storage]:
    """Yields the block in other formats until the deadline. The last winner comes first, and defends its place."""
    device = block.worker.device
    seen = {block.storage.structure}
    if holder := repacked(device.target, block.storage):
        seen.add(holder.structure)
        yield holder
    if time.monotonic() >= deadline:
        return
    for storage in alternatives(block.storage.entries().canonical(), device.kind):
        if storage.structure not in seen:
            yield storage
        if time.monotonic() >= deadline:
            return


def _default_trial(block: DeviceBlock, problem: "_TestProblem") -> Trial:
    if (trial := problem.trial(None)) is None:
        name = short_name(block.storage.structure)
        raise DeviceError(f"The default schedule of {name} gives a wrong product on {block.worker.device.name}.")
    return trial


def tune(block: DeviceBlock, operation: Operation, columns: int, deadline: float) -> TuningResult:
    """No schedule is begun after `deadline`, by time.monotonic, except the last winner, which defends its place."""
    device = block.worker.device
    product = Product.of(block.storage, operation)
    problem = _TestProblem(block, operation, columns)
    default = block.kernels.default_schedule(product, columns)
    baseline = _default_trial(block, problem)
    holder = records.recorded(device.target, block.storage, operation, columns)

    def priority(schedule: Schedule) -> tuple[bool, bool, int]:
        changes = sum(vars(default).get(name) != value for name, value in vars(schedule).items())
        return schedule != holder, type(schedule) is not type(default), changes

    suitable = [each for each in available(product, device.dialect) if each.suits(columns) and each.columns <= columns]
    waiting = sorted((each for each in suitable if each != default), key=priority)
    trials: dict[Schedule, Trial] = {}
    first_times: dict[Schedule, float] = {}
    wrong = []
    while waiting and (waiting[0] == holder or time.monotonic() < deadline):
        schedule = waiting.pop(0)
        if trial := problem.trial(schedule):
            trials[schedule] = trial
            first_times[schedule] = min(trial() for _ in range(_FIRST_ROUNDS))
        else:
            wrong.append(schedule)
    finalists: dict[Schedule | None, Trial] = {None: baseline}
    finalists |= {each: trials[each] for each in sorted(trials, key=first_times.__getitem__)[:_FINALISTS]}
    times = median_times(finalists, _FINAL_ROUNDS if trials else 1)
    best = winner(times, None)
    return TuningResult(best, times[None], times[best], len(trials) + len(wrong), len(waiting), tuple(wrong))


class _TestProblem:
    """An operand on the device, and the product that NumPy gives for it."""

    def __init__(self, block: DeviceBlock, operation: Operation, columns: int) -> None:
        self._block = block
        self._operation = operation
        self._columns = columns
        device, storage = block.worker.device, block.storage
        product = Product.of(storage, operation)
        shape = (np.prod([storage.shape[d] for d in product.source], dtype=int), columns)
        x = np.random.default_rng(0).integers(1, 8, shape).astype(operation.dtype)
        self._wanted, self._slack = _reference(storage, product, x)
        self._operands = Operands(device.upload(x), device.empty(self._wanted.shape, operation.dtype))

    def trial(self, schedule: Schedule | None) -> Trial | None:
        """The trial of a schedule or of the default, or None if its product is wrong."""
        block = self._block
        device = self._block.worker.device
        inexact = self._wanted.dtype.kind in "fc"
        product = block.kernels.product(self._operation, self._columns, schedule, tuned=False)
        plan = Plan(*block.bind(product, self._operands))
        with np.errstate(all="ignore"):
            poison = np.full_like(self._wanted, np.nan) if inexact else ~self._wanted
            device.copy(self._operands.y, device.upload(poison))
            plan()
            found = device.download(self._operands.y)
            right = abs(found - self._wanted) <= self._slack if inexact else found == self._wanted
        return trial_of(device, plan) if (right | ~np.isfinite(self._slack)).all() else None


def _reference(storage: Storage, product: Product, x: Array) -> tuple[Array, Array]:
    """NumPy's product, and how far rounding in any order can move each element."""
    rows = int(np.prod([storage.shape[d] for d in product.output]))
    y = np.zeros((rows, x.shape[1]), x.dtype)
    size = np.zeros((rows, 1))
    terms = np.zeros((rows, 1))

    def flat(coords: tuple[Array, ...], dimensions: tuple[int, ...]) -> Array:
        extents = [1, *(storage.shape[d] for d in dimensions)]
        return np.ravel_multi_index([coords[0] * 0, *(coords[d] for d in dimensions)], extents)

    with np.errstate(all="ignore"):
        for chunk in storage.entry_chunks(WINDOW):
            row = flat(chunk.coords, product.output)
            column = flat(chunk.coords, product.source)
            values = chunk.values
            for k in range(x.shape[1]):
                np.add.at(y[:, k], row, values.astype(x.dtype) * x[column, k])
            np.add.at(size[:, 0], row, 8 * abs(values.astype(complex)))
            np.add.at(terms[:, 0], row, 1.0)
        return y, size * (terms + 2) * (2 * np.finfo(x.dtype).eps if x.dtype.kind in "fc" else 0)
