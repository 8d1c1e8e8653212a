"""tune checks what it times, and later products take what it recorded. No test depends on which schedule is faster."""

import json
import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ust_dist as ud
from ust_dist.comm.base import SelfComm
from ust_dist.devices.cpu import Cpu
from ust_dist.emit.product import Operation
from ust_dist.emit.schedules import Colours, Rows, Tasks
from ust_dist.linalg import block_kernels, records, tuning
from ust_dist.linalg.block import DeviceBlock
from ust_dist.linalg.worker import Worker

PLAIN = Operation(np.dtype(float))


@pytest.fixture(autouse=True)
def _own_record(monkeypatch, tmp_path):
    monkeypatch.setattr(records, "cache_folder", lambda: tmp_path)


def block_on(device):
    return DeviceBlock(Worker(SelfComm(), device), ud.read("gallery:diffusion:5")._storage)


def test_a_schedule_that_does_nothing_cannot_win(device, monkeypatch):
    lazy, sound = (Tasks(prefetch=128), Colours()) if device.kind == "cpu" else (Rows(coarsen=4), Rows(lanes=4))
    divide = block_kernels.divide
    monkeypatch.setattr(tuning, "available", lambda *arguments: [lazy, sound])
    monkeypatch.setattr(
        block_kernels, "divide", lambda *a: replace(divide(*a), tasks=(0,)) if a[2] == lazy else divide(*a)
    )
    verdict = tuning.tune(block_on(device), PLAIN, 1, math.inf)
    assert (verdict.wrong, verdict.tried) == ((lazy,), 2) and verdict.winner in (None, sound)


def test_nothing_is_begun_after_the_deadline():
    verdict = tuning.tune(block_on(Cpu(1)), PLAIN, 1, 0)
    assert (verdict.winner, verdict.tried) == (None, 0) and verdict.untried > 3


def test_a_record_is_for_one_block_operation_and_kind_of_hardware(monkeypatch):
    another = Cpu(1)
    another.model = "another"
    own, other, used, lower = block_on(Cpu(1)), block_on(another), [], block_kernels.lower
    monkeypatch.setattr(
        block_kernels, "lower", lambda product, schedule: used.append(schedule) or lower(product, schedule)
    )
    records.remember(own.worker.device.target, {records.key(own.storage, PLAIN, 1): Tasks(prefetch=128)})
    (
        block_on(Cpu(2)).kernels.product(PLAIN),
        other.kernels.product(PLAIN),
        own.kernels.product(Operation(np.dtype(complex))),
    )
    records.record_path(own.worker.device.target).write_text("{damaged")
    own.kernels.product(PLAIN)
    assert used == [Tasks(prefetch=128), Tasks(), Tasks(), Tasks()]


def test_the_command(cli, tmp_path):
    ud.partition("gallery:hpcg:12", tmp_path / "A.ust", shards=2)
    cache = {"UST_DIST_CACHE": str(tmp_path / "cache")}
    report = json.loads(cli("tune", "A.ust", "--json", "--seconds", 2, "--device", "cpu", env=cache).stdout)
    assert report["blocks"] and all(not each["wrong"] for each in report["blocks"])
    winners = [each["schedule"] for each in report["blocks"] if each["schedule"] != "default"]
    formats = [
        str(ud.Format(each["best_format"])) for each in report["blocks"] if each["best_format"] != each["format"]
    ]
    assert sorted(json.loads((tmp_path / report["record"]).read_text()).values()) == sorted(winners + formats)


def test_the_fastest_format_is_recorded_and_a_load_takes_it(cli, monkeypatch, tmp_path):
    """The clock is replaced by one on which each later format is faster than the one before."""
    matrix, x = ud.read("gallery:hpcg:7").to_scipy(), np.arange(343.0)
    ud.partition(matrix, tmp_path / "A.ust", format="coo")
    clock = iter(range(10**6, 0, -(10**4)))
    monkeypatch.setattr(tuning, "trial_of", lambda device, plan: partial(float, next(clock) ** 20))
    monkeypatch.setattr(tuning, "available", lambda *arguments: [])
    (found,) = json.loads(cli("tune", "A.ust", "--json", "--device", "cpu").stdout)["blocks"]
    assert found["format"] == "coo" != found["best_format"] and found["seconds"] < found["default_seconds"]
    with ud.distribute(tmp_path / "A.ust", device="cpu") as A:
        (block,) = A._view.handle.matrix.local.all_blocks
        assert str(block.storage.structure) == str(ud.Format(found["best_format"]))
        assert_array_equal(A @ x, matrix @ x)
    order = np.random.default_rng(0).permutation(343)
    ud.partition(matrix[order][:, order], tmp_path / "B.ust", format="coo")
    with ud.distribute(tmp_path / "B.ust", device="cpu") as B:  # it has the same sizes, but another pattern
        assert str(B._view.handle.matrix.local.all_blocks[0].storage.structure) == str(ud.Format("coo"))


def test_a_recorded_format_that_does_not_hold_a_block_is_passed_over(tmp_path):
    ud.partition(ud.Tensor.from_dense(np.triu(np.ones((3, 3)))), tmp_path / "A.ust", format="csr")
    storage = ud.Tensor.from_dense(np.triu(np.ones((3, 3))), "csr")._storage
    for format, taken in (("csr {symmetric}", "csr"), ("coo", "coo")):
        records.remember(Cpu(1).target, {records.format_key(storage): format})
        with ud.distribute(tmp_path / "A.ust", device="cpu") as A:
            assert str(A._view.handle.matrix.local.all_blocks[0].storage.structure) == str(ud.Format(taken))
            assert_array_equal(A @ np.ones(3), [3, 2, 1])


def test_arrays_are_copied_by_the_threads_where_those_span_numa_nodes(monkeypatch):
    monkeypatch.setattr("ust_dist.linalg.pages._LEAST_BYTES", 0)
    device, matrix, x = Cpu(2), ud.read("gallery:hpcg:9").to_scipy(), np.arange(729.0)
    device.spans_nodes = True
    with ud.distribute(matrix, device=device, shards=2) as A:
        assert_array_equal(A @ x, matrix @ x)


def test_the_last_winner_is_timed_even_after_the_deadline():
    own = block_on(Cpu(1))
    records.remember(own.worker.device.target, {records.key(own.storage, PLAIN, 1): Tasks(prefetch=128)})
    assert tuning.tune(own, PLAIN, 1, 0).tried == 1
