"""Workers are killed, and the nanny replaces them."""

import asyncio
import os
import signal
import sys
import time
from multiprocessing import forkserver

import cloudpickle
import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from distributed.nanny import Status, WorkerProcess
from numpy.testing import assert_allclose, assert_array_equal

import ust_dist as ud
from ust_dist.engines.dask.clusters import local_cluster
from ust_dist.engines.selection import open_engine
from ust_dist.frames import ranked_labels
from ust_dist.linalg.csr.routes import Route
from ust_dist.linalg.product_plan import ProductPlan
from ust_dist.linalg.single_shard import SingleShard

cloudpickle.register_pickle_by_value(sys.modules[__name__])
pytestmark = pytest.mark.timeout(120)

MATRIX = sp.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(400, 400), format="csr")
B = np.random.default_rng(0).standard_normal(400)


@pytest.fixture(scope="module")
def cluster():
    """Workers are forked from a process that has done their imports, so a lost one is soon replaced."""
    forkserver.set_forkserver_preload(
        ["distributed", "dask.array", "dask.dataframe", "pytest", "scipy.sparse", "ust_dist.api.solving", "h5py"]
    )
    forkserver.ensure_running()
    settings = {
        "distributed.worker.multiprocessing-method": "forkserver",
        # Some time after a loss, a LocalCluster would give up a worker that happens to be dead again.
        "distributed.deploy.lost-worker-timeout": "1h",
        "distributed.comm.timeouts.connect": "10s",
    }
    with dask.config.set(settings), local_cluster(2, "cpu") as client:
        yield client


@pytest.fixture
def client(cluster):
    cluster.wait_for_workers(2)
    return cluster


@pytest.fixture
def store(tmp_path):
    ud.partition(MATRIX, tmp_path / "A.ust", shards=5, by="columns")
    return tmp_path / "A.ust"


def doom(client, kind=ProductPlan, method="multiply", after=0, address=None):
    """A worker will kill itself inside a method, once that has run so many times. Returns its address."""

    def arm():
        original, calls = getattr(kind, method), iter(range(after))

        def dying(*arguments):
            if next(calls, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*arguments)

        setattr(kind, method, dying)

    address = address or max(client.nthreads())
    client.run(arm, workers=[address])
    return address


def test_in_a_product_and_in_a_solve(client, store):
    with ud.distribute(store, device="cpu") as alone, ud.distribute(store, engine=client, device="cpu") as A:
        for each in (alone, A):
            each.apply(lambda value: 3 * value)
        victim, out = doom(client), B.copy()
        assert_array_equal(A.matmul(B, out=out, beta=2), alone.matmul(B, out=B.copy(), beta=2))
        assert_allclose(out, 3 * MATRIX @ B + 2 * B)
        assert victim not in client.nthreads()

        victim = max(A._view.handle.engine.current().addresses)
        client.wait_for_workers(2)
        doom(client, after=100, address=victim)
        solution = ud.solve(A, B, rtol=1e-9)
        assert_array_equal(solution.x, ud.solve(alone, B, rtol=1e-9).x)
        assert_allclose(3 * MATRIX @ solution.x, B, atol=1e-6)
        assert victim not in client.nthreads()


def test_a_solve_goes_on_from_its_last_checkpoint(client, store, tmp_path):
    with ud.distribute(store, device="cpu") as alone, ud.distribute(store, engine=client, device="cpu") as A:
        doom(client, after=130)
        solution = ud.solve(A, B, checkpoint=tmp_path / "saved", checkpoint_every=50)
        assert solution.resumed_from in (50, 100)
        assert_array_equal(solution.x, ud.solve(alone, B).x)


def test_scattered_arrays_are_rebuilt_and_results_are_not(client, store):
    with ud.distribute(store, engine=client, device="cpu") as A:
        x, total, untouched, overwritten = A.scatter(B), A.scatter(B), A.scatter(B), A.scatter(B)
        A.matmul(x, out=overwritten)
        result = A @ x
        doom(client)
        A.matmul(x, out=total, beta=1)
        assert_allclose(total.gather(), MATRIX @ B + B)
        assert_array_equal(untouched.gather(), B)
        assert_array_equal(untouched.to_dask_array().compute(scheduler=client), B)
        for call in (result.gather, overwritten.gather, lambda: A @ result, lambda: A.matmul(x, out=result, beta=1)):
            with pytest.raises(ud.Error, match="DistArray, which cannot be rebuilt"):
                call()
        assert_allclose(A.matmul(x, out=result).gather(), MATRIX @ B)


def test_spectral_elements_are_rebuilt_from_their_equation(client):
    """The arrays and the functions' variables change afterwards, which must not reach what is rebuilt."""
    mesh = ud.sem.box((3, 2, 2))
    factor = np.ones(1)

    def set_up(engine):
        H = ud.sem.helmholtz(mesh, 2, lambda x, y, z: factor + z, shards=3, engine=engine, device="cpu")
        source = H.interpolate(lambda x, y, z: factor * x * y)
        boundary = np.cos(np.arange(H.shape[0]))
        kept = [H.rhs(source, boundary), H.mass(), H.coordinates(), H.scatter(boundary)]
        source *= 2
        boundary[:] = 0
        return H, kept, source

    alone, wanted, _ = set_up(None)
    H, kept, written = set_up(client)
    factor *= 5
    from_written = H.rhs(written)
    product = H @ kept[0]

    def noise(x, y, z):
        return np.random.default_rng().random(x.shape)

    random_vector = H.interpolate(noise)
    random_operator = ud.sem.helmholtz(mesh, 2, noise, engine=client, device="cpu")
    victim = doom(client, after=5)
    assert_array_equal(ud.solve(H, kept[0]).x.gather(), ud.solve(alone, wanted[0]).x.gather())
    assert victim not in client.nthreads()
    for found, each in zip(kept, wanted, strict=True):
        assert_array_equal((H @ found).gather(), (alone @ each).gather())
    for array in (written, from_written, product):
        with pytest.raises(ud.Error, match="DistArray, which cannot be rebuilt"):
            array.gather()
    for call in (random_vector.gather, random_operator.mass):
        with pytest.raises(ud.Error, match="now gives other values"):
            call()
    assert_array_equal(H.matmul(kept[1], out=product).gather(), (alone @ wanted[1]).gather())


def test_what_has_no_store_or_another_one_is_not_rebuilt(client, store):
    A, replaced = (ud.distribute(source, engine=client, device="cpu") for source in (MATRIX, store))
    lazy = A @ da.from_array(B)
    ud.partition(2 * MATRIX, store, shards=5, by="columns", overwrite=True)
    victim = doom(client)
    with pytest.raises(ud.Error, match=f"{victim} was lost.*cannot be rebuilt, since the tensor has no store"):
        A @ B
    with pytest.raises(ud.Error, match="has been replaced"):
        replaced @ B
    with pytest.raises(ud.Error, match="no store to be reloaded from"):
        lazy.compute(scheduler=client)
    assert_allclose(ud.distribute(MATRIX, engine=client, device="cpu") @ B, MATRIX @ B)


@pytest.mark.slow
def test_in_a_lazy_product(client, tmp_path):
    entries = MATRIX.tocoo()
    edges = pd.DataFrame({"i": entries.row, "j": entries.col, "w": entries.data})
    options = {"store": tmp_path / "A.ust", "engine": client, "device": "cpu", "shards": 6}
    with ud.from_dataframe(edges, row="i", col="j", value="w", **options) as A:
        victim = doom(client, SingleShard, "_uploaded", after=2)
        assert_allclose(A.T @ pd.Series(B), MATRIX @ B)
        assert victim not in client.nthreads()
        assert_allclose(A @ B, MATRIX @ B)
        assert_allclose(A @ pd.Series(B), MATRIX @ B)


@pytest.mark.slow
def test_while_a_frame_that_is_never_the_same_twice_is_encoded(client):
    fraction = 0.5
    rng = np.random.default_rng(0)
    edges = pd.DataFrame({"i": rng.integers(0, 900, 3000), "j": rng.integers(0, 900, 3000), "w": rng.random(3000)})
    fickle = dd.from_pandas(edges, npartitions=6).map_partitions(lambda part: part.sample(frac=fraction))
    victim = doom(client, ranked_labels, "order_of")
    A = ud.from_dataframe(fickle.assign(j=fickle.index), row="i", col="j", value="w", engine=client, shards=8)
    found = A.to_dask_dataframe().compute(scheduler=client).set_index("j").sort_index()
    assert len(found) == fraction * len(edges) and found.equals(edges.loc[found.index, ["i", "w"]])
    assert victim not in client.nthreads()


@pytest.mark.slow
def test_the_loss_of_a_worker_that_a_tensor_has_taken_up(client, store):
    old, new = sorted(client.nthreads())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ust_dist.engines.dask.engine._workers_of", lambda client: (old,))
        A, other = (ud.distribute(store, engine=client, device="cpu") for _ in range(2))
    x, unmoved = A.scatter(B), other.scatter(B)
    A.rebalance()
    doom(client, address=new)
    assert_allclose((A @ x).gather(), MATRIX @ B)
    assert new not in client.nthreads()
    assert_allclose((other @ unmoved).gather(), MATRIX @ B)


def test_a_call_that_keeps_killing_workers_is_given_up(client, store):
    def fatal(comm):
        if comm.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        comm.allgather(None)

    engine = open_engine(client)
    with pytest.raises(ud.Error, match="4 times over"):
        engine.run(fatal, engine.comm)
    assert_allclose(ud.distribute(store, engine=client, device="cpu") @ B, MATRIX @ B)


def test_a_cluster_closes_though_a_nanny_missed_the_start_of_its_worker(monkeypatch):
    async def deaf(process, *arguments):
        while process.status == Status.starting:
            await asyncio.sleep(0.05)

    monkeypatch.setattr("ust_dist.engines.dask.clusters._CLOSING_SECONDS", 0.5)
    with local_cluster(1, "cpu") as client:
        monkeypatch.setattr(WorkerProcess, "_wait_until_connected", deaf)
        [(address, pid)] = client.run(os.getpid).items()
        os.kill(pid, signal.SIGKILL)
        while set(client.nthreads()) <= {address}:
            time.sleep(0.05)
        [successor] = client.run(os.getpid).values()
    with pytest.raises(ProcessLookupError):
        os.kill(successor, 0)


def test_an_array_that_a_function_has_written_does_not_revert(client, store):
    with ud.distribute(store, engine=client) as A:
        work = A.scatter(np.zeros(400))
        ud.matrix_free(lambda x: A.matmul(x, out=work), A) @ B
        assert_allclose(work.gather(), MATRIX @ B)
        doom(client)
        A @ B
        with pytest.raises(ud.Error, match="cannot be rebuilt"):
            work.gather()


def test_a_users_function_is_never_run_again(client, store, tmp_path):
    def function(A, x):
        if 0 in x.local_rows:
            with (tmp_path / "runs").open("a") as file:
                file.write("ran\n")
        return A @ x

    with ud.distribute(store, engine=client, device="cpu") as A:
        ud.run(lambda A: A.apply(lambda value: 3 * value), A)
        doom(client)
        with pytest.raises(ud.Error, match=r"was lost.*is not run again"):
            ud.run(function, A, A.scatter(B))
        assert (tmp_path / "runs").read_text() == "ran\n"
        assert_allclose(ud.run(function, A, A.scatter(B)).gather(), 3 * MATRIX @ B)


@pytest.mark.slow
def test_eigsh_goes_on_from_its_checkpoint_after_a_loss(client, tmp_path):
    ud.partition("gallery:poisson2d:20", tmp_path / "K.ust", shards=3)
    options = {"which": "SA", "precond": "jacobi"}
    with ud.distribute(tmp_path / "K.ust", engine=client, device="cpu") as K:
        doom(client, after=40)
        found = ud.eigsh(K, 2, **options, checkpoint=tmp_path / "saved", checkpoint_every=5)
        assert K._view.handle.engine.has_lost_a_worker
    assert_array_equal(found[1], ud.eigsh(tmp_path / "K.ust", 2, **options)[1])


@pytest.mark.slow
def test_graph_algorithms_go_on_after_a_loss(client, tmp_path):
    ids = [f"v{number:03}" for number in range(200)]
    ring = pd.DataFrame({"source": ids, "target": np.roll(ids, -1)})
    options = {"shared_ids": True, "store": tmp_path / "ring.ust", "engine": client, "device": "cpu"}
    with ud.from_dataframe(ring, row="source", col="target", **options) as A:
        doom(client, after=20)
        ranks = ud.pagerank(A, personalization={"v000": 1.0}).compute(scheduler=client)
        assert_allclose(ranks, 0.15 * 0.85 ** np.arange(200), atol=1e-9)
        doom(client, after=20, address=max(A._view.handle.engine.current().addresses))
        assert_array_equal(ud.shortest_paths(A, "v000").compute(scheduler=client), np.arange(200))


@pytest.mark.slow
def test_an_operation_on_tensors_with_labels_goes_on_after_a_loss(client, tmp_path):
    edges = pd.DataFrame({"a": list("pqrs"), "b": list("qrsp")})
    G = ud.from_dataframe(edges, row="a", col="b", shared_ids=True, engine=client, store=tmp_path / "G.ust")
    doubled = 2 * G
    G.labels(0)
    doom(client, Route, "forward")
    found = (G @ G).select(rows=["p", "s"]).to_dask_dataframe().compute(scheduler=client)
    assert sorted(found.itertuples(index=False)) == [("p", "r", 1), ("s", "q", 1)]
    assert_allclose(ud.pagerank(G).compute(scheduler=client), 0.25)
    with pytest.raises(ud.Error, match="cannot be rebuilt"):
        doubled.sum()
    assert "cannot be rebuilt" in doubled._repr_html_()
    assert "<img" in G._repr_html_()
    assert G.head(2).b.tolist() == ["q", "r"]
    assert ud.connected_components(G, return_labels=False) == 1


@pytest.mark.slow
def test_labels_are_read_again_after_a_restart(client, tmp_path):
    edges = pd.DataFrame({"i": list("aab"), "j": list("xyy")})
    A = ud.from_dataframe(edges, row="i", col="j", store=tmp_path / "A.ust", engine=client, device="cpu")
    x = pd.Series([1.0, 10], list("xy"))
    assert list(A @ x) == [11, 10]
    client.restart()
    assert list(A @ x) == [11, 10]
