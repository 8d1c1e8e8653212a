"""A cluster that gains workers, and what its scheduler and its client get to know."""

import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import cloudpickle
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from distributed.core import Status
from numpy.testing import assert_allclose, assert_array_equal

import ust_dist as ud
from tests.emulator import EmulatedGpu
from ust_dist.comm.base import Comm
from ust_dist.engines.dask import engine as engine_module
from ust_dist.engines.dask.clusters import local_cluster
from ust_dist.engines.selection import open_engine
from ust_dist.errors import EngineError

cloudpickle.register_pickle_by_value(sys.modules[__name__])

rng = np.random.default_rng(0)
_edges = sp.random_array((300, 300), density=0.02, rng=rng)
SPD = sp.csr_array(sp.diags_array((_edges + _edges.T).sum(axis=1) + 0.1) - _edges - _edges.T)
WIDE = sp.random_array((90, 140), density=0.1, rng=rng, format="csr")
B = rng.standard_normal(300)


@pytest.fixture(scope="module")
def client():
    with local_cluster(3, "cpu") as client:
        yield client


@contextmanager
def only(client, *ranks):
    """Hides the other workers from new tensors, which is much quicker than starting them later."""
    addresses = tuple(sorted(client.nthreads())[rank] for rank in ranks)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine_module, "_workers_of", lambda client: addresses)
        yield {"engine": client, "device": "cpu"}


def entries_by_worker(A):
    def count(comm, matrix):
        return comm.allgather(sum(len(entries) for _, entries in matrix.forms.shard_entries()))

    engine = A._view.handle.engine
    return engine.run(count, engine.comm, A._view.handle.matrix)


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_rebalance_moves_whole_shards_and_keeps_the_bits(client):
    with only(client, 1) as place:
        A = ud.distribute(SPD, **place, shards=6, format="csr", by="columns")
    transpose, x, out = A.T, A.scatter(B), A.scatter(B)
    returned = ud.run(lambda x: 2 * x, x)
    before = A @ B
    A.rebalance()
    assert A.shards == 6
    assert min(entries_by_worker(A)) > SPD.nnz / 4
    assert_array_equal(A @ B, before)
    assert_allclose(transpose @ B, SPD @ B)
    assert ud.run(lambda A, x: x.local_rows == (A @ x).local_rows, A, returned)
    assert_array_equal(A.matmul(x, out=out, beta=1).gather(), A.matmul(B, out=B.copy(), beta=1))
    assert repr(x).endswith("on 3 workers>")
    matrix = A._view.handle.matrix
    A.rebalance()
    assert A._view.handle.matrix is matrix


def test_rebalance_cuts_again_if_there_are_fewer_shards_than_workers(client):
    with only(client, 0, 2) as place:
        A = ud.distribute(SPD, **place, format="csr")
    x = A.scatter(B)
    A.rebalance()
    assert A.shards == 3
    assert max(entries_by_worker(A)) < 1.05 * SPD.nnz / 3
    assert_allclose((A @ x).gather(), SPD @ B)


@pytest.mark.slow
def test_preconditioners_and_operators_follow(client):
    with only(client, 0, 2) as place:
        A = ud.distribute(SPD, **place, format="csr")
    b = A.scatter(B)
    M = ud.preconditioner(A, "jacobi")
    operator = ud.matrix_free(lambda x: A @ x, A, diagonal=SPD.diagonal())
    A.rebalance()
    assert_allclose(M @ B, B / SPD.diagonal())
    assert_allclose(SPD @ ud.solve(A, b, precond=M, method="cg").x.gather(), B, atol=1e-6)
    assert_allclose(SPD @ ud.solve(operator, B, precond="jacobi", method="cg").x, B, atol=1e-6)


def test_tensors_and_arrays_from_before_and_after_a_worker_joined_meet(client):
    with only(client, 1, 2) as place:
        A = ud.distribute(SPD, **place, format="csr")
    x, y = A.scatter(B), A.scatter(B)
    today = ud.distribute(2 * SPD, engine=client, device="cpu", format="csr")
    assert_allclose(ud.run(lambda today, x: today @ x, today, x).gather(), 2 * SPD @ B)
    assert_allclose((A + today).to_scipy().toarray(), 3 * SPD.toarray())
    assert_allclose((y + today.scatter(B)).gather(), 2 * B)
    assert_allclose((A @ y).gather(), SPD @ B)
    assert entries_by_worker(A)[0] == 0


@pytest.mark.slow
def test_other_threads_go_on_while_a_tensor_takes_up_workers(client):
    def multiply(A):
        x = A.scatter(B)
        while not done.is_set():
            assert_allclose((A @ (2 * x) - x).gather(), 2 * SPD @ B - B)

    done = threading.Event()
    with only(client, 1) as place:
        A, *others = (ud.distribute(SPD, **place, format="csr") for _ in range(3))
    with ThreadPoolExecutor() as pool:
        running = [pool.submit(multiply, each) for each in others]
        try:
            for ranks in ((1, 2), (0, 1, 2)):
                time.sleep(0.3)
                with only(client, *ranks):
                    A.rebalance()
            time.sleep(0.3)
        finally:
            done.set()
        for each in running:
            each.result()
    assert_allclose(A @ B, SPD @ B)


def test_rebalance_does_nothing_in_one_process():
    with ud.distribute(SPD, device="cpu", format="csr") as A:
        A.rebalance()
        assert_allclose(A @ B, SPD @ B)
    with pytest.raises(ud.Error, match="closed"):
        A.rebalance()


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 4])
def test_rebalance_of_every_kind_of_tensor(client, shards):
    batches = rng.random((5, 4, 6)) * (rng.random((5, 4, 6)) < 0.5)
    for dense in (WIDE.toarray(), batches, np.array([0, 1.0, 2, 0, 3]), np.zeros((2, 2))):
        with only(client, 2) as place:
            packed = ud.distribute(ud.Tensor.from_dense(dense), **place, shards=shards)
        x = rng.random(dense.shape[-1])
        for A in (packed, packed * packed):
            expected = dense if A is packed else dense * dense
            A.rebalance()
            assert A.shards == max(shards, 3)
            assert_allclose(A @ x, expected @ x)
            assert_array_equal(A.to_scipy().toarray(), expected)


@pytest.mark.slow
def test_rebalance_of_a_reordered_tensor_with_hints(client):
    with only(client, 0, 1) as place:
        A = ud.distribute(SPD, **place, shards=4, reorder="graph")
    X = A.scatter(np.column_stack([B, 2 * B]))
    M = ud.preconditioner(A, "amg", near_null=np.ones(300))
    A.rebalance()
    assert_allclose((A @ X).gather()[:, 1], 2 * SPD @ B)
    assert_allclose(SPD @ ud.solve(A, B, precond=M).x, B, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("stored", [False, True])
def test_labels_follow(client, tmp_path, stored):
    def frame(size):
        users, items = (rng.integers(0, size, 400).astype(str) for _ in range(2))
        return pd.DataFrame({"user": users, "item": items, "w": rng.random(400)})

    def as_series(A):
        return A.to_dask_dataframe().compute(scheduler=client).groupby(["user", "item"]).w.sum()

    old, new = frame(40), frame(50)
    columns = {"row": "user", "col": "item", "value": "w"}
    with only(client, 0, 2) as place:
        A = ud.from_dataframe(old, **columns, **place, store=tmp_path / "A.ust" if stored else None)
        chosen = A.select(rows=slice(0, 30))
        ones = pd.Series(1.0, old.item.unique())
        lazy = A @ da.ones(A.shape[1])
    today = ud.from_dataframe(new, **columns, engine=client, device="cpu")
    assert_allclose(as_series(A + today), pd.concat([old, new]).groupby(["user", "item"]).w.sum())
    sums = old.groupby("user").w.sum()
    for each in (A, chosen):
        each.rebalance()
        found = each @ ones
        assert list(found.index) == list(sums.index[: each.shape[0]])
        assert_allclose(found, sums[: each.shape[0]])
    chosen.save(tmp_path / "chosen.ust")
    assert_allclose(lazy.compute(scheduler=client), sums)


@pytest.mark.slow
def test_a_frame_is_computed_once_for_the_labels_of_an_older_tensor(client, tmp_path):
    def noted(part):
        with (tmp_path / "reads").open("a") as file:
            file.write("read\n")
        return part

    edges = pd.DataFrame({"i": list("abc"), "j": list("bca"), "w": [1.0, 2, 3]})
    with only(client, 0, 2) as place:
        A = ud.from_dataframe(edges, row="i", col="j", value="w", **place)
    frame = dd.from_pandas(edges, npartitions=1)
    today = ud.from_dataframe(frame.map_partitions(noted, meta=frame), value="w", like=A, engine=client, device="cpu")
    assert (tmp_path / "reads").read_text() == "read\n"
    assert_array_equal((A + today) @ np.ones(3), [2, 4, 6])


@pytest.mark.slow
def test_a_store_gives_back_a_tensor_that_was_cut_again(client, tmp_path):
    ud.partition(SPD, tmp_path / "A.ust", shards=2)
    with only(client, 0, 1) as place:
        A = ud.distribute(tmp_path / "A.ust", **place)
    A.apply(lambda value: 3 * value)
    x = A.scatter(B)
    A.rebalance()
    before = A @ B
    lazy = A @ da.from_array(B)
    open_engine(client).streams.lose("that the test names")
    assert_array_equal((A @ x).gather(), before)
    A.close()
    assert_allclose(lazy.compute(scheduler=client), 3 * SPD @ B)


@pytest.mark.slow
def test_spectral_elements_keep_their_shards_among_more_workers(client):
    with only(client, 0, 2) as place:
        H = ud.sem.helmholtz(ud.sem.box((2, 2, 2)), order=2, shards=3, **place)
        A = ud.distribute(SPD, **place)
    b = H.rhs(lambda x, y, z: x * y, boundary=1)
    product = H @ b
    before = [(H @ product).gather(), ud.solve(H, b).x.gather()]
    A.rebalance()
    assert_array_equal([(H @ product).gather(), ud.solve(H, b).x.gather()], before)
    assert H._view.handle.engine.current().size == 3
    assert_allclose((H.assemble() @ b).gather(), product.gather(), atol=1e-14)
    assert_allclose(H.mass().sum(), 1)


@pytest.mark.slow
def test_rebalance_on_emulated_gpus(client):
    with only(client, 1):
        packed = ud.distribute(WIDE, engine=client, device=EmulatedGpu("cuda"), format="csr", shards=2)
    x = packed.scatter(B[:140])
    for A in (packed, packed.top_k(140)):
        A.rebalance()
        assert A.shards == 3
        assert_array_equal(A.to_scipy().toarray(), WIDE.toarray())
    assert_array_equal(x.gather(), B[:140])
    assert_allclose(packed @ B[:140], WIDE @ B[:140])


def test_no_worker_builds_a_whole_result(client):
    def forbid_gathering(dask_worker):
        dask_worker.patch = pytest.MonkeyPatch()
        for method in ("gather", "gather_rows"):
            dask_worker.patch.delattr(Comm, method)

    def allow_gathering(dask_worker):
        dask_worker.patch.undo()

    rows = 30_000
    whole = rng.random(rows)
    with ud.distribute(sp.eye_array(rows, format="csr"), engine=client, device="cpu", format="csr") as A:
        x = A.scatter(whole)
        assert_array_equal(ud.run(lambda x: x.gather(), x), whole)
        client.run(forbid_gathering)
        try:
            assert_array_equal(x.gather(), whole)
            assert_array_equal(x[:, None].T.gather(), whole[None])
            assert_array_equal(A @ whole, whole)
            assert_array_equal(ud.matrix_free(lambda x: x, A) @ whole, whole)
            assert_array_equal(A.to_scipy().diagonal(), 1)
        finally:
            client.run(allow_gathering)


def test_the_scheduler_keeps_the_workers_only_while_they_hold_something(client, monkeypatch):
    monkeypatch.setattr("ust_dist.engines.dask.claims._LINGER_SECONDS", 0)
    scheduler = client.cluster.scheduler

    def closable():
        return client.sync(client.scheduler.workers_to_close, n=3)

    with ud.distribute(SPD, engine=client, device="cpu", format="csr") as A:
        x = A.scatter(B)
    time.sleep(0.5)
    assert not closable()
    assert not client.retire_workers(list(client.nthreads()))
    assert not client.retire_workers(names=[worker.name for worker in scheduler.workers.values()])
    assert time.time() - (scheduler.idle_since or time.time()) < 0.45
    assert not scheduler.tasks
    assert_array_equal(x.gather(), B)
    del x
    gc.collect()
    wait_until(lambda: len(closable()) == 3)


@pytest.mark.parametrize("count", [1, 3])
def test_a_paused_worker_gives_an_error_and_the_tensor_stays_usable(client, monkeypatch, count):
    def set_status(name, dask_worker):
        dask_worker.status = Status[name]

    monkeypatch.setattr("ust_dist.frames.waiting._PAUSE_SECONDS", 0.1)
    monkeypatch.setattr("ust_dist.frames.waiting._CHECK_INTERVAL", 0.05)
    paused = sorted(client.nthreads())[:count]
    with ud.distribute(SPD, engine=client, device="cpu", format="csr") as A:
        client.run(set_status, "paused", workers=paused)
        try:
            wait_until(lambda: len(client.cluster.scheduler.running) == 3 - count)
            for call in (lambda: A.scatter(da.from_array(B)), lambda: A @ da.from_array(B)):
                with pytest.raises(EngineError, match=f"{paused[0]} is paused.*memory_limit"):
                    call()
            assert_allclose(A @ B, SPD @ B)
        finally:
            client.run(set_status, "running")
        monkeypatch.undo()
        assert_allclose((A @ da.from_array(B)).compute(scheduler=client), SPD @ B)


def test_a_tensor_from_before_takes_the_arrays_of_a_rebalanced_one(client):
    with only(client, 0) as options:
        A = ud.distribute(SPD, **options)
        doubled, x, y = 2 * A, A.scatter(B), A.scatter(B)
    A.rebalance()
    A @ x, A @ y
    assert_allclose(doubled.matmul(x, out=y).gather(), 2 * SPD @ B)
