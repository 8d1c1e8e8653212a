"""The Dask engine on worker processes."""

import gc
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import spsolve

import ust_dist as ud
from tests.engines.operations import check_every_operation_and_cut
from tests.engines.ports import assert_closed, listening
from tests.engines.solvers import check_solvers
from tests.engines.user_code import check_run, check_timings, conjugate_gradients
from tests.sem.cases import check_engine, check_files, check_multigrid
from ust_dist import progress
from ust_dist.engines.dask.clusters import connect, local_cluster
from ust_dist.engines.dask.keys import tls_settings
from ust_dist.engines.selection import open_engine
from ust_dist.errors import EngineError, InputError, StoreError
from ust_dist.linalg.local_shards import LocalShards
from ust_dist.linalg.rank_local import RankLocal
from ust_dist.linalg.vector import Vector

dask, distributed = pytest.importorskip("dask"), pytest.importorskip("distributed")
pytest.importorskip("cloudpickle").register_pickle_by_value(sys.modules[__name__])
pytestmark = pytest.mark.timeout(240)

rng = np.random.default_rng(0)
WIDE = sp.random_array((90, 140), density=0.1, rng=rng, format="csr")
_edges = sp.random_array((300, 300), density=0.02, rng=rng)
SPD = sp.csr_array(sp.diags_array((_edges + _edges.T).sum(axis=1) + 0.1) - _edges - _edges.T)
B = rng.standard_normal(300)


@pytest.fixture(scope="module")
def client():
    with local_cluster(3, "cpu") as client:
        yield client


def distribute(matrix, client):
    return ud.distribute(matrix, engine=client, device="cpu", format="csr")


def assert_usable(client):
    with distribute(SPD, client) as A:
        np.testing.assert_allclose(A @ B, SPD @ B, atol=1e-12)


def count_objects():
    return sum(type(each) in (LocalShards, Vector) for each in gc.get_objects())


def wait_until_freed(client):
    deadline = time.monotonic() + 10
    while any((counts := client.run(count_objects)).values()):
        assert time.monotonic() < deadline, counts
        time.sleep(0.05)


class Notes(RankLocal, list):
    pass


def spin(comm):
    while True:
        progress.report("Spinning", 0, None)
        comm.allgather(None)


def test_products_and_transposes(client):
    x, y = rng.standard_normal(140), rng.standard_normal((90, 3))
    with distribute(WIDE, client) as A:
        assert (A.shape, A.nnz, A.shards) == (WIDE.shape, WIDE.nnz, 3)
        np.testing.assert_allclose(A @ x, WIDE @ x, atol=1e-12)
        np.testing.assert_allclose(A.T @ y, WIDE.T @ y, atol=1e-12)
        xd = A.scatter(x)
        yd = A.matmul(xd, out=A @ xd, alpha=2.0, beta=1.0)
    np.testing.assert_allclose(yd.gather(), 3 * (WIDE @ x), atol=1e-12)


def test_every_operation_and_cut(client, tmp_path):
    check_every_operation_and_cut(client, "cpu", tmp_path)


def test_more_workers_than_rows(client):
    with distribute(WIDE[:2], client) as A:
        np.testing.assert_allclose(A @ np.ones(140), WIDE[:2] @ np.ones(140))


def test_a_solve_reports_progress_sparingly(client):
    heard = []
    with distribute(SPD, client) as A, progress.listening(lambda task, *details: heard.append(task)):
        solution = ud.solve(A, A.scatter(B), rtol=1e-12)
    np.testing.assert_allclose(solution.x.gather(), spsolve(SPD, B), atol=1e-9)
    assert 1 <= heard.count("Solving") <= 1 + solution.seconds / 0.1


@pytest.mark.parametrize("length", [0, 5, 100_000])
def test_messages_keep_their_values_and_their_order(client, length):
    def talk(comm):
        after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        dealt = [*comm.alltoall({peer: np.full(length, 10 * comm.rank + peer) for peer in range(comm.size)}).values()]
        sent, received = np.full((2, length + 1), 1j * comm.rank) + np.c_[[1, 2]], np.zeros((2, length + 1), complex)
        first, second = (comm.exchange([(after, sent[k])], [(before, received[k])]) for k in (0, 1))
        first.start(), second.start(), second.wait(), first.wait()
        sent[:] = np.nan
        whole = np.full(2 * length, comm.rank)
        comm.gather_rows(whole, (0, length, length, 2 * length))
        return comm.allgather((dealt, received, whole))

    engine = open_engine(client)
    for rank, (dealt, received, whole) in enumerate(engine.run(talk, engine.comm)):
        np.testing.assert_array_equal(dealt, [np.full(length, 10 * peer + rank) for peer in range(3)])
        np.testing.assert_array_equal(received, np.full((2, length + 1), 1j * ((rank - 1) % 3)) + np.c_[[1, 2]])
        np.testing.assert_array_equal(whole, np.repeat([0, 2], length))


def test_each_worker_gets_its_rows_and_only_rank_0_answers(client):
    def parts(comm, rows):
        found = comm.allgather(rows.part.tolist())
        return threading.Lock() if comm.rank else found

    engine = open_engine(client)
    with distribute(sp.eye_array(6), client) as A:
        divided = engine.divide(np.arange(12)[::2], A._view.handle.matrix, 0)
        assert engine.run(parts, engine.comm, divided) == [[0, 2], [4, 6], [8, 10]]


def test_one_engine_and_one_thread(client):
    engine = open_engine(client)
    assert open_engine(client) is engine
    first, second = (engine.run(lambda comm: comm.allgather(threading.get_native_id()), engine.comm) for _ in range(2))
    assert first == second


def test_closing_and_dropping_free_the_workers(client):
    gc.collect()
    A = distribute(SPD, client)
    y = A @ A.scatter(B)
    A.close()
    np.testing.assert_allclose(y.gather(), SPD @ B, atol=1e-12)
    assert set(client.run(count_objects).values()) == {1}
    del y
    wait_until_freed(client)


def test_an_error_in_a_function_keeps_none_of_its_arguments_alive(client):
    gc.collect()
    gc.disable()
    try:
        with distribute(SPD, client) as A, suppress(ZeroDivisionError):
            ud.run(lambda A, x: 1 / 0, A, A.scatter(B))
        wait_until_freed(client)
    finally:
        gc.enable()


def test_closing_a_client_frees_the_workers(client):
    gc.collect()
    with distributed.Client(client.cluster, set_as_default=False) as other:
        A = distribute(SPD, other)
        assert all(client.run(count_objects).values())
    wait_until_freed(client)
    with pytest.raises(EngineError, match="client is closed"):
        A @ B


def test_several_tensors_threads_and_clients(client, tmp_path):
    def multiply(scale, client):
        with distribute(scale * SPD, client) as A:
            for _ in range(5):
                np.testing.assert_allclose(A @ B, scale * (SPD @ B), atol=1e-11)

    client.write_scheduler_file(tmp_path / "scheduler.json")
    own_key = dask.config.set(tls_settings(client.security.tls_client_key))
    with own_key, connect(tmp_path / "scheduler.json") as other, ThreadPoolExecutor(4) as threads:
        list(threads.map(multiply, [1, 2, 3, 4], [client, client, other, other]))
        with distribute(SPD, client) as A, distribute(SPD, other) as theirs, pytest.raises(InputError, match="other"):
            A @ theirs.scatter(B)


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: StoreError("shard 7 is damaged"), StoreError, "^shard 7 is damaged$"),
        (lambda: KeyError("a bug"), KeyError, "(?s)a bug.*Rank 1.*in fail"),
        (lambda: ValueError("not portable", threading.Lock()), EngineError, "not portable"),
        (lambda: SystemExit(3), EngineError, "SystemExit"),
    ],
)
def test_an_error_on_one_worker(client, make, kind, message):
    def fail(comm):
        if comm.rank == 1:
            raise make()
        comm.allgather("stale")

    engine = open_engine(client)
    with pytest.raises(kind, match=message):
        engine.run(fail, engine.comm)
    assert engine.run(lambda comm: comm.allgather(comm.rank), engine.comm) == [0, 1, 2]


def test_bad_input(client, tmp_path):
    with pytest.raises(InputError, match=r"absent\.mtx"):
        distribute(tmp_path / "absent.mtx", client)
    with pytest.raises(InputError, match="cannot be sent"):
        distribute(threading.Lock(), client)
    with pytest.raises(InputError, match=r"Give Client\(cluster\)"):
        distribute(SPD, client.cluster)


def test_tasks_run_beside_a_call_and_an_interrupt_stops_it(client):
    def meanwhile(*report):
        assert client.gather(client.map(abs, range(-6, 0))) == [6, 5, 4, 3, 2, 1]
        for pid in client.run(os.getpid).values():
            os.kill(pid, signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    engine, before = open_engine(client), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with distribute(SPD, client) as A:
            with pytest.raises(KeyboardInterrupt), progress.listening(meanwhile):
                engine.run(spin, engine.comm)
            np.testing.assert_allclose(A @ B, SPD @ B, atol=1e-12)
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_cancelled_all_gather_completes_on_every_rank_or_none(client):
    def count(comm, done):
        while True:
            time.sleep(0.02 * comm.rank)
            comm.allgather(None)
            done.append(None)
            progress.report("Counting", len(done), None)

    engine = open_engine(client)
    done = engine.run(Notes)
    with pytest.raises(ZeroDivisionError), progress.listening(lambda *report: 1 / 0):
        engine.run(count, engine.comm, done)
    assert len(set(engine.run(lambda comm, done: comm.allgather(len(done)), engine.comm, done))) == 1


def test_every_port_of_a_local_cluster_asks_for_the_key(client):
    workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
    own = {client.cluster.scheduler.port, client.cluster.scheduler.http_server.port}
    own |= {nanny.port for nanny in client.cluster.workers.values()}
    found = listening(workers) | {(ip, port) for ip, port in listening([psutil.Process()]) if port in own}
    assert len(found) == 1 + 3 + 3  # the scheduler, the nannies and the workers
    assert_closed(found, client.security)


def test_a_local_cluster_leaves_openmp_alone(client):
    assert set(client.run(lambda: os.getenv("OMP_NUM_THREADS")).values()) == {os.getenv("OMP_NUM_THREADS")}


@pytest.mark.parametrize("protocol", ["inproc", "tcp"])
def test_a_users_own_cluster_in_this_process(monkeypatch, protocol):
    monkeypatch.setattr("distributed.comm.inproc.global_manager._ip", "127.0.0.1")  # where the workers serve HTTP
    options = {"processes": False, "n_workers": 2, "protocol": protocol, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        assert_usable(client)
        with distribute(SPD, client) as A:
            np.testing.assert_allclose(ud.solve(A, B, rtol=1e-12).x, spsolve(SPD, B), atol=1e-9)


@pytest.mark.slow
def test_solvers(client, tmp_path):
    check_solvers(client, "cpu", tmp_path)


@pytest.mark.slow
def test_multigrid_for_spectral_elements(client):
    check_multigrid(client, "cpu")


def test_spectral_elements(client, tmp_path):
    check_engine(client, "cpu", tmp_path)
    check_files(tmp_path)


@pytest.mark.slow
def test_run_and_timings(client, tmp_path):
    check_run(client, tmp_path)
    check_timings(client, tmp_path, ranks=3)


def test_every_warm_call_is_one_round_trip(client):
    runs = open_engine(client).streams.runs
    with distribute(SPD, client) as A:
        x = A.scatter(B)
        calls = [lambda: A @ x, lambda: A @ B, lambda: x @ x, lambda: 2 * x, lambda: ud.solve(A, x)]
        for call in [
            *calls,
            lambda: ud.run(conjugate_gradients, A, x, tolerance=1e-8),
            lambda: ud.pagerank(A, weighted=False, distributed=True),
        ]:
            before = next(runs)
            call()
            assert next(runs) - before - 1 == 1


def test_a_function_makes_a_tensor_from_each_workers_rows(client):
    def assemble(engine, x):
        return ud.from_local_rows(SPD[x.local_rows.start : x.local_rows.stop], engine=engine, device="cpu")

    with distribute(SPD, client) as A:
        x = A.scatter(B)
        np.testing.assert_allclose((ud.run(assemble, client, x) @ x).gather(), SPD @ B, atol=1e-12)


@pytest.mark.parametrize("skipped", [lambda A, x: x.norm(), lambda A, x: A @ x])
def test_workers_that_disagree_in_a_function_get_an_error_and_stay_usable(client, skipped):
    def function(A, x):
        return skipped(A, x) if x.local_rows.start else None

    with distribute(SPD, client) as A:
        x = A.scatter(B)
        skipped(A, x)
        with pytest.raises(ud.Error, match=r"rank 0: the end of .*function"):
            ud.run(function, A, x)
        np.testing.assert_allclose((A @ x).gather(), SPD @ B, atol=1e-12)


def test_large_frames_may_arrive_wrapped_as_they_do_between_workers_in_one_process():
    from ust_dist.comm.dask import pack, unpack

    array, text = unpack(pack((np.arange(100_000), "x" * 100_000)))
    assert (array == np.arange(100_000)).all() and text == "x" * 100_000
