"""Labels, graph cuts, operations on tensors, solvers and checkpoints, used together on every engine and device.

Each answer is checked against SciPy's. However a run is interrupted, it must end with the bits of an unbroken one.
"""

import logging
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ust_dist as ud
from tests.comm.threads import on_ranks
from tests.engines.test_dask_losses import client, cluster, doom  # noqa: F401
from tests.solvers.problems import PRECONDITIONERS
from tests.stress import pipelines
from tests.stress.pipelines import TASKS, Pipeline
from ust_dist.linalg.csr.routes import Route
from ust_dist.solvers.checkpointing import Checkpointer

pytestmark = pytest.mark.slow

STOP = 3


def task_of(seed, *first):
    """The seeds go through all tasks in turn, and an ordinary run has only the first."""
    tasks = [*first, *(task for task in TASKS if task not in first)]
    return tasks[seed % len(tasks)]


def unbroken(pipeline, folder, engine=None):
    """Writes the stores on this engine, and gives the answer of one process."""
    print(pipeline)
    pipeline.write_stores(folder, engine)
    answer = pipeline.run(folder, by_label=True)
    pipeline.check(answer)
    return answer


def assert_same_bits(found, wanted):
    for array, each in zip(found, wanted, strict=True):
        assert_array_equal(array, each)


def assert_resumed(log, found, wanted):
    assert re.search(r"Resuming from iteration [1-9]", log) and "restarts" not in log
    assert_same_bits(found, wanted)


def resume_on_other_ranks(pipeline, folder, caplog):
    caplog.set_level(logging.INFO, "ust_dist")
    wanted = unbroken(pipeline, folder)
    saved = folder / "checkpoints"
    on_ranks(2, lambda engine: pipeline.run(folder, engine, checkpoint=saved, maxiter=STOP))
    found = on_ranks(3, lambda engine: pipeline.run(folder, engine, checkpoint=saved))[-1]
    assert_resumed(caplog.text, found, wanted)


def lose_a_worker(pipeline, folder, engine, caplog):
    """The worker dies as it is about to save for the second time, or for the first if one iteration may be enough."""
    caplog.set_level(logging.INFO, "ust_dist")
    wanted = unbroken(pipeline, folder, engine)
    saved = folder / "checkpoints"
    options = {"by_label": True, "checkpoint": saved, "checkpoint_every": 1, "maxiter": STOP}
    victim = doom(engine, Checkpointer, "_save", after=0 if pipeline.precond == "lu" else 1)
    if pipeline.source == "result":
        with pytest.raises(ud.Error, match="cannot be rebuilt"):
            pipeline.run(folder, engine, **options)
    pipeline.run(folder, engine, **options)
    assert victim not in engine.nthreads()

    pipeline.run(folder, checkpoint=saved, maxiter=2 * STOP)
    engine.wait_for_workers(2)
    found = pipeline.run(folder, engine, by_label=True, checkpoint=saved)
    assert_resumed(caplog.text, found, wanted)


@pytest.mark.seeds(len(PRECONDITIONERS) + 1)
def test_a_checkpoint_goes_on_with_more_ranks(seed, tmp_path, caplog):
    resume_on_other_ranks(Pipeline.random(seed, task_of(seed, *PRECONDITIONERS, "auto")), tmp_path, caplog)


@pytest.mark.seeds(2)
def test_a_worker_is_lost(seed, client, tmp_path, caplog):  # noqa: F811
    lose_a_worker(Pipeline.random(seed, task_of(seed, "svd", "schur", "eigsh")), tmp_path, client, caplog)


@pytest.mark.seeds(1)
def test_a_worker_is_lost_among_the_operations(seed, client, tmp_path):  # noqa: F811
    """A call is repeated if its operands have stores. Otherwise it fails, and the caller starts again."""
    pipeline = replace(Pipeline.random(seed, "svd"), source="result")
    wanted = unbroken(pipeline, tmp_path)
    victim = doom(client, Route, "forward", after=seed % 2)
    try:
        found = pipeline.run(tmp_path, client)
    except ud.Error as error:
        assert "cannot be rebuilt" in str(error)
        found = pipeline.run(tmp_path, client)
    assert victim not in client.nthreads()
    assert_same_bits(found, wanted)


@pytest.mark.seeds(1)
def test_a_worker_with_an_emulated_gpu_is_lost(seed, client, tmp_path, caplog):  # noqa: F811
    device = "hip" if seed % 5 == 4 else "cuda"
    lose_a_worker(Pipeline.random(seed, task_of(seed, "eigsh"), device), tmp_path, client, caplog)


@pytest.mark.seeds(1)
def test_a_checkpoint_goes_on_under_mpi(seed, python, tmp_path):
    pipeline = Pipeline.random(seed, task_of(seed, "eigsh", "amg", "svd"))
    wanted = unbroken(pipeline, tmp_path)
    pipeline.run(tmp_path, checkpoint=tmp_path / "checkpoints", maxiter=STOP)
    log = python(pipelines.__file__, seed, pipeline.task, tmp_path, ranks=3).stderr
    with np.load(tmp_path / "answer.npz") as found:
        assert_resumed(log, found.values(), wanted)


def test_lumped_masses_in_a_numpy_array_are_in_the_order_of_the_labels():
    edges = pd.DataFrame({"i": list("cab"), "j": list("cab"), "w": [3.0, 1.0, 2.0]})
    with ud.from_dataframe(edges, row="i", col="j", value="w", shared_ids=True, device="cpu") as K:
        assert_allclose(ud.eigsh(K, 1, np.array([1.0, 8.0, 1.0]), which="SA")[0], [0.25])
