"""Every schedule that is listed computes the right answer."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.cases import NAMED_FORMATS, SEMIRINGS, TYPES, Case, numbers, pick, random_layout, shape_for
from ust_dist.comm.base import SelfComm
from ust_dist.devices.cpu import Cpu
from ust_dist.emit.indices import product_of
from ust_dist.emit.product import Operation, Product
from ust_dist.emit.schedules import AtomicChunks, Atomics, Chunks, Colours, Rows, Tasks, available
from ust_dist.emit.semirings import algebra
from ust_dist.linalg import division
from ust_dist.linalg.block import DeviceBlock, Operands
from ust_dist.linalg.plan import Placeholder
from ust_dist.linalg.product_plan import ProductPlan
from ust_dist.linalg.scheduling import cpu_schedule
from ust_dist.linalg.vector import Vector
from ust_dist.linalg.worker import Worker, WorkerSettings
from ust_dist.tensor.types import wide

pytestmark = pytest.mark.optimised


@pytest.fixture(autouse=True)
def _small_tasks(monkeypatch):
    """So that small tensors are shared among threads, and coloured."""
    monkeypatch.setattr(division, "TASK_SLOTS", 8)
    monkeypatch.setattr(division, "COLOURED_TASK_SLOTS", 8)


@dataclass
class Trial:
    case: Case
    format: str
    transposed: bool = False
    many_columns: bool = False
    batched: bool = False
    semiring: str = "plus_times"

    def __post_init__(self):
        self.storage, stored = self.case.tensor(self.format)._storage, self.case.values.dtype
        self.dtype = np.dtype(bool) if self.semiring == "or_and" else wide(stored)
        ring = algebra(self.semiring, self.dtype)
        self.operation = Operation(
            self.dtype,
            product_of(transposed=self.transposed, batched=self.batched),
            stored.kind == "c",
            ring,
            many_columns=self.many_columns,
        )
        self.product = Product.of(self.storage, self.operation)

    @classmethod
    def random(cls, rng, format, shape):
        dtype, many = pick(rng, TYPES), rng.random() < 0.5
        semiring = pick(rng, ["plus_times"] * 5 + SEMIRINGS)
        semiring = {"c": "plus_times", "b": "or_and"}.get(dtype.kind, semiring)
        transposed, batched = len(shape) > 1 and rng.random() < 0.5, len(shape) > 2 and many and rng.random() < 0.5
        return cls(Case.fitting(rng, format, shape, dtype), format, bool(transposed), many, bool(batched), semiring)

    def check(self, device, schedule, rng, checked=False):
        """An infinity or NaN in x must reach just the rows that have an entry in its column."""
        case = self.case.T if self.transposed else self.case
        columns = next(n for n in (pick(rng, [2, 5, 19]), 32, 64, 128, 256) if schedule.suits(n))
        columns = columns if self.many_columns else 1
        shape = (*case.mask.shape[: -2 if self.batched else 0], case.mask.shape[-1], columns)
        x = numbers(rng, shape, self.dtype)
        wanted = Case(np.conj(case.values) if self.operation.conjugate else case.values, case.mask)
        wanted = wanted.times(x, self.semiring, self.dtype)
        block = DeviceBlock(Worker(SelfComm(), device, WorkerSettings(checked=checked)), self.storage)
        operands = Operands(*map(Placeholder, ("x", "y", "alpha", "beta")))
        plan = ProductPlan(block.bind(block.kernels.product(self.operation, columns, schedule), operands), 0)
        old, ring = numbers(rng, wanted.shape, self.dtype), self.semiring
        folded = {"min_plus": np.minimum, "or_and": np.logical_or}.get(ring, np.maximum)
        poison = np.full(wanted.shape, np.nan if self.dtype.kind in "fc" else 77).astype(self.dtype)
        runs = [(1, 1, old, folded(wanted, old))] if self.operation.algebra else [(2, -3, old, 2 * wanted - 3 * old)]
        operands = [(x, np.zeros(wanted.shape, bool))]
        if self.dtype.kind in "fc" and not self.operation.algebra:
            spoilt = np.random.default_rng(0).random(x.shape) < 0.1
            reached = Case(case.mask * 1.0, case.mask).times(spoilt * 1.0) > 0
            operands.append((np.where(spoilt, self.dtype.type(np.inf if columns % 2 else np.nan), x), reached))
        for (alpha, beta, before, after), (given, reached) in product([(1, 0, poison, wanted), *runs], operands):
            source, target = device.upload(given), device.upload(before.copy())
            plan.multiply(
                *(Vector.on_one_rank(block.worker, each, self.dtype) for each in (source, target)), alpha, beta
            )
            found, note = device.download(target), f"{self.format}\n{self.operation}\n{schedule}"
            assert_array_equal(found[~reached], after[~reached], note)
            assert not np.isfinite(found[reached]).any(), note


@pytest.mark.parametrize("many_columns", [False, True])
@pytest.mark.all_on_hip
def test_every_schedule_of_csr(device, many_columns):
    rng = np.random.default_rng(0)
    case = Case.random(rng, (7, 70) if many_columns else (45, 700), density=0.1)
    case.mask[3], case.mask[5] = True, False
    case.values[5] = 0
    trial = Trial(case, "csr", many_columns=many_columns)
    schedules = available(trial.product, device.dialect)
    assert len(set(map(str, schedules))) == len(schedules) >= 4
    for schedule in schedules:
        trial.check(device, schedule, rng)


@pytest.mark.parametrize(("format", "ndim"), NAMED_FORMATS)
@pytest.mark.one_in(2)
def test_each_family_of_schedules_on_a_named_format(device, format, ndim, pytestconfig):
    rng = np.random.default_rng(NAMED_FORMATS.index((format, ndim)))
    for _ in range(pytestconfig.getoption("effort")):
        trial = Trial.random(rng, format, shape_for(rng, format, ndim))
        schedules = available(trial.product, device.dialect)
        for family in dict.fromkeys(map(type, schedules)):
            trial.check(device, pick(rng, [each for each in schedules if type(each) is family]), rng)


@pytest.mark.seeds(25)
def test_random_formats_operations_and_schedules(device, seed):
    rng = np.random.default_rng([seed, len(device.kind), ord(device.kind[0])])
    trial = Trial.random(rng, *random_layout(rng))
    if schedules := available(trial.product, device.dialect):
        trial.check(device, pick(rng, schedules), rng, checked=rng.random() < 0.3)
    else:  # a boolean scatter has no atomic; such a product runs on a copy in another format
        assert device.kind != "cpu" and trial.dtype.kind == "b" and not trial.product.gathering


@pytest.mark.parametrize(
    ("format", "semiring"), [("sell(8,16)", "plus_times"), ("banded_sell(4)", "plus_times"), ("sell(4)", "min_plus")]
)
def test_the_rows_of_a_slice_are_summed_in_turn(format, semiring):
    rng = np.random.default_rng(0)
    trial = Trial(Case.random(rng, (45, 37), density=0.2), format, many_columns=True, semiring=semiring)
    schedule = cpu_schedule(trial.product, trial.storage, 16)
    assert schedule == Tasks(16, by_row=True)
    for each in (schedule, Tasks(3, 256, by_row=True)):
        trial.check(Cpu(2), each, rng)


@pytest.mark.parametrize(
    ("format", "transposed", "semiring"), [("bsr(3,3)", False, "plus_times"), ("bsc(2,3)", True, "min_plus")]
)
def test_two_rows_of_blocks_are_summed_in_step(format, transposed, semiring):
    rng = np.random.default_rng(0)
    trial = Trial(Case.random(rng, (62, 43), density=0.05), format, transposed, semiring=semiring)
    trial.check(Cpu(2), Tasks(1, 256, paired=True), rng)


@pytest.mark.parametrize("format", ["csr", "dcsr", "coo"])
@pytest.mark.parametrize("semiring", ["plus_times", "min_plus"])
@pytest.mark.parametrize("many_columns", [False, True])
@pytest.mark.all_on_hip
def test_one_row_with_half_the_entries_is_cut_into_chunks(gpu, format, semiring, many_columns):
    rng = np.random.default_rng(0)
    case = Case.random(rng, (40, 1300), density=0.025)
    case.mask[17], case.mask[30:36] = True, False
    case.values[17], case.values[30:36] = numbers(rng, 1300, float), 0
    schedule = Chunks(1, 4, size=128) if many_columns else Chunks(block=128, size=512)
    Trial(case, format, many_columns=many_columns, semiring=semiring).check(gpu, schedule, rng)


@pytest.mark.parametrize(
    ("format", "semiring", "dtype"),
    [("csr", "plus_times", complex), ("dcsr", "min_plus", float), ("csc", "plus_times", int)],
)
@pytest.mark.parametrize("many_columns", [False, True])
@pytest.mark.all_on_hip
def test_chunks_scatter_a_long_row_and_a_long_run_of_empty_ones(gpu, format, semiring, dtype, many_columns):
    rng = np.random.default_rng(0)
    case = Case.random(rng, (400, 300), dtype, density=0.01)
    case.mask[17], case.mask[30:330], case.mask[390:] = True, False, False
    case.values[17], case.values[30:330], case.values[390:] = numbers(rng, 300, dtype), 0, 0
    by_rows = format != "csc"
    trial = Trial(case if by_rows else case.T, format, by_rows, many_columns, semiring=semiring)
    trial.check(gpu, AtomicChunks(1, 4 if many_columns else 1, block=64, size=128), rng)


@pytest.mark.parametrize(("format", "lanes"), [("bsr(3,3)", 8), ("bsr(2,4)", 4), ("bsr(2,5)", 16), ("bsr(3,3)", 2)])
@pytest.mark.parametrize("family", [Rows, Atomics])
def test_lanes_share_the_rows_of_blocks_that_overhang_the_shape(gpu, format, lanes, family):
    rng = np.random.default_rng(0)
    trial = Trial(Case.random(rng, (11, 61), density=0.3), format, transposed=family is Atomics)
    trial.check(gpu, family(lanes=lanes), rng)


@pytest.mark.parametrize("format", ["batched_csr", "(b, i, j) -> (b: batch, i: compressed, j: compressed)", "csf"])
def test_batch_offsets_survive_when_compressed_levels_are_shared_out(device, format):
    rng = np.random.default_rng(0)
    trial = Trial(Case.random(rng, (4, 9, 7), density=0.3), format, many_columns=True, batched=True)
    trial.check(device, Colours() if device.kind == "cpu" else Atomics(coarsen=4), rng)


def test_sums_start_afresh_for_each_row_of_a_coarsened_thread(gpu):
    rng = np.random.default_rng(0)
    Trial(Case.random(rng, (3000, 9), density=0.5), "csr").check(gpu, Rows(lanes=4, coarsen=4), rng)


def test_shuffles_span_a_whole_warp_of_complex_values(gpu):
    rng = np.random.default_rng(0)
    trial = Trial(Case.random(rng, (9, 300), complex, density=0.7), "csr")
    trial.check(gpu, Rows(lanes=64 if gpu.kind == "hip" else 32), rng)
