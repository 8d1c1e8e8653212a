"""Dataframes in and out, against pandas' merge and groupby."""

import datetime
import decimal
import gc
import time
from contextlib import ExitStack, suppress
from unittest import mock

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal, assert_series_equal

import ust_dist as ud
from ust_dist.engines.dask.engine import dask_engine
from ust_dist.frames.cluster import Cluster

EDGES = pd.DataFrame({"src": list("baacdb"), "dst": list("xyxzyx"), "w": [1.0, 2, 3, 4, 5, 6]})
FEATURES = pd.DataFrame({"f": [1.0, 10, 100], "g": [2.0, 3, 5]}, index=list("zxy"))


def tensor(edges=EDGES, **options):
    return ud.from_dataframe(edges, **{"row": "src", "col": "dst", "value": "w", "device": "cpu", **options})


def merged(edges, features, row="src", col="dst"):
    joined = edges.merge(features, left_on=col, right_index=True)
    sums = joined[features.columns].mul(joined["w"], axis=0).groupby(joined[row].to_numpy()).sum()
    return sums.reindex(sorted(set(edges[row])), fill_value=0).rename_axis(row)


def assert_same(found, wanted):
    assert (found.index.name, list(found.index)) == (wanted.index.name, list(wanted.index))
    assert_frame_equal(found.reset_index(drop=True), wanted.reset_index(drop=True), rtol=1e-12)


@pytest.mark.slow
def test_email_enron_with_string_ids(data, client, tmp_path):
    pairs, rng = np.loadtxt(data / "matrices" / "Email-Enron.txt", dtype=int), np.random.default_rng(0)
    edges = (
        pd.DataFrame(pairs, columns=["src", "dst"]).map("user{}@example.org".format).assign(w=rng.random(len(pairs)))
    )
    features = pd.DataFrame(rng.random((edges.dst.nunique(), 3)), edges.dst.unique(), list("abc"))
    dd.from_pandas(edges, npartitions=5).to_parquet(tmp_path / "edges")
    with tensor(dd.read_parquet(tmp_path / "edges"), engine=client, shards=4, shared_ids=True) as A:
        assert (A.shape, A.nnz) == ((36692, 36692), len(edges))
        once = A @ dd.from_pandas(features, npartitions=3, sort=False)
        assert isinstance(once, dd.DataFrame) and once.npartitions == 4
        (A.T @ (0.5 * once)).to_parquet(tmp_path / "twice", compute_kwargs={"scheduler": client})
        assert_same(once.compute(scheduler=client), merged(edges, features))
    assert_same(pd.read_parquet(tmp_path / "twice"), merged(edges, 0.5 * merged(edges, features), "dst", "src"))


IDS = {
    "strings": lambda n: pd.Series([f"é{'x' * (k % 3)}{k}" for k in n]),
    "objects": lambda n: pd.Series([str(k) for k in n], dtype=object),
    "sparse integers": lambda n: pd.Series((n - 20) * (2**57 + 1)),
    "unsigned": lambda n: pd.Series(np.uint64(2**64 - 1) - n.astype(np.uint64)),
    "nullable": lambda n: pd.Series(n, dtype="Int16"),
    "categoricals": lambda n: pd.Series(pd.Categorical([f"c{k}" for k in n], [f"c{k}" for k in range(60, -1, -1)])),
    "floats": lambda n: pd.Series(n / 8),
    "bytes": lambda n: pd.Series([bytes([k, 0, 255]) for k in n]),
    "times": lambda n: pd.Series(pd.to_datetime(n, unit="s", utc=True)),
    "dates": lambda n: pd.Series([datetime.date(2000 + k, 1, 1) for k in n]),
    "decimals": lambda n: pd.Series([decimal.Decimal(int(k)) / 4 for k in n]),
}


@pytest.mark.parametrize("kind", IDS)
def test_ids_of_any_type(kind, tmp_path):
    rng = np.random.default_rng(0)
    edges = pd.DataFrame({name: IDS[kind](rng.integers(0, 40, 150)) for name in ("src", "dst")}).assign(
        w=np.arange(150)
    )
    features = pd.DataFrame({"f": np.arange(45)}, index=IDS[kind](rng.permutation(50)[:45]))
    with tensor(edges, shards=3, store=tmp_path / "A.ust") as A:
        assert A.dtype == np.int64
        assert_same(A @ features, merged(edges, features))
        assert list(A.labels(0).compute()) == sorted(set(edges.src))


@pytest.mark.parametrize(("shards", "by", "shared"), [(1, "rows", False), (9, "rows", True), (4, "grid", False)])
def test_cuts_empty_partitions_and_more_shards_than_labels(engine, compute, shards, by, shared):
    edges = dd.from_pandas(EDGES, npartitions=3)
    A = tensor(edges[edges.w < 5], engine=engine, shards=shards, by=by, shared_ids=shared)
    wanted = merged(EDGES[:4], FEATURES)
    wanted = wanted.reindex(list("abcxyz"), fill_value=0) if shared else wanted
    assert_same(compute(A @ dd.from_pandas(FEATURES, npartitions=2)), wanted)
    assert list(compute(A.T.labels(1))) == list(wanted.index)


def test_a_series_a_pattern_and_an_empty_frame():
    counts = tensor(value=None) @ pd.Series(1, list("xyz"), name="edges")
    assert counts.to_dict() == {"a": 2, "b": 2, "c": 1, "d": 1} and counts.name == "edges"
    nothing = tensor(EDGES[:0], shards=2)
    assert (nothing.shape, nothing.nnz, len(nothing @ FEATURES)) == ((0, 0), 0, 0)


def test_duplicates_are_summed_alike_however_they_are_partitioned():
    edges = pd.DataFrame({"src": 0, "dst": 0, "w": np.random.default_rng(0).standard_normal(300) * 1e8})
    sums = {
        (tensor(dd.from_pandas(edges.sample(frac=1, random_state=n), npartitions=n)) @ np.ones(1))[0] for n in (1, 4)
    }
    assert list(sums) == [pytest.approx(edges.w.sum())]


@pytest.mark.parametrize("column", ["src", "dst", "w"])
def test_nulls(column):
    edges = EDGES.assign(**{column: EDGES[column].mask(EDGES.index == 3)})
    with pytest.raises(ud.Error, match=f"'{column}' holds nulls"):
        tensor(edges)
    assert_same(tensor(edges, nulls="drop") @ FEATURES, merged(edges.dropna(), FEATURES))


def test_integers_that_nulls_have_made_floats():
    edges = pd.DataFrame({"src": [7, 8, 9], "dst": [8, None, 7], "w": 1.0})
    assert list(tensor(edges, nulls="drop", shared_ids=True).labels(0).compute()) == [7, 8, 9]
    with pytest.raises(ud.Error, match="lost digits"):
        tensor(edges.assign(dst=edges.dst * 2**60), nulls="drop", shared_ids=True)


def test_labels_that_only_one_side_has():
    A, partial = tensor(shards=2), pd.Series([10.0, 7, 5], ["x", "unknown", None])
    assert list(A @ partial) == [30, 70, 0, 0]
    assert list(A.matmul(partial, missing=1)) == [32, 70, 4, 5]
    assert list(A.matmul(partial, semiring="min_plus")) == [13, 17, np.inf, np.inf]
    assert list(A.matmul(partial, prolog_b=lambda x: x + 1, missing=-1)) == [33, 77, 0, 0]
    for options in ({"missing": "raise"}, {"semiring": "max_times"}, {"prolog_b": abs}):
        with pytest.raises(ud.Error, match=r"no row for the label '[yz]'"):
            A.matmul(partial, **options)


def test_results_align_with_each_other_and_with_other_frames():
    rng, names = np.random.default_rng(0), [f"v{n}" for n in range(40)]
    edges = [
        pd.DataFrame({"src": rng.choice(pool, 300), "dst": rng.choice(names, 300), "w": 1.0})
        for pool in (names, names[25:])
    ]
    features = pd.DataFrame({"f": rng.random(40)}, names)
    x, wanted = dd.from_pandas(features, npartitions=2), [merged(each, features) for each in edges]
    one, other = (tensor(each, shards=2) @ x for each in edges)
    assert_allclose(one.add(other, fill_value=0).compute(), wanted[0].add(wanted[1], fill_value=0))
    assert_allclose((x + one).compute(), (features + wanted[0]).sort_index())
    assert_allclose(x.assign(g=one.f).g.compute(), wanted[0].f)
    assert_allclose(one.loc[["v3", "v7"]].compute(), wanted[0].loc[["v3", "v7"]])


def test_sums_of_small_integers_are_those_of_pandas():
    for value, total in ((np.int32(2**30), 3 * 2**30), (True, 3)):
        assert tensor(pd.DataFrame({"src": 0, "dst": 0, "w": np.full(3, value)})) @ np.ones(1, int) == [total]


def test_labels_that_the_type_of_the_tensors_cannot_hold_are_ignored():
    A = tensor(pd.DataFrame({"src": 0, "dst": [-3, 2], "w": 1.0}))
    for labels in ([2.5, 2], np.uint64([2**64 - 3, 2])):
        assert list(A @ pd.Series([100.0, 7], labels)) == [7]


def test_closing_and_ctrl_c_leave_no_tasks_behind(client):
    def wait_until_empty():
        deadline = time.monotonic() + 20
        while keys := set(client.who_has()) - before:
            assert time.monotonic() < deadline, keys

    def interrupt(items):
        raise KeyboardInterrupt

    gc.collect()
    before = set(client.who_has())
    with ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        with tensor(dd.from_pandas(EDGES, npartitions=2), engine=client) as A:
            assert_same(A @ FEATURES, merged(EDGES, FEATURES))
        wait_until_empty()
        stack.enter_context(mock.patch.object(Cluster, "_wait", staticmethod(interrupt)))
        with pytest.raises(KeyboardInterrupt) as kept:
            tensor(engine=client)
        time.sleep(0.5)
        wait_until_empty()
        assert kept.tb


def test_a_failed_task_keeps_no_tensor_alive(client):
    def fail(part):
        raise KeyError("the user's")

    def objects():
        return set(dask_engine(client).streams.objects)

    gc.collect()
    before = objects()
    with ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        with suppress(KeyError):
            tensor(dd.from_pandas(EDGES, npartitions=2).map_partitions(fail, meta=EDGES), engine=client)
        with suppress(KeyError):
            tensor(engine=client).scatter(dd.from_pandas(FEATURES, npartitions=2).map_partitions(fail, meta=FEATURES))
        assert objects() <= before


def test_batches(engine, compute, tmp_path):
    edges = EDGES.assign(day=[1, 1, 2, 2, 3, 3])
    A = tensor(edges, batch="day", engine=engine, shards=2, store=tmp_path / "A.ust")
    assert A.shape == (3, 4, 3)
    once = A @ dd.from_pandas(FEATURES, npartitions=2)
    found, back = compute(once), compute(A.T @ once)
    for day, own in edges.groupby("day"):
        wanted = merged(own, FEATURES).reindex(list("abcd"), fill_value=0)
        assert_same(found[found.day == day].drop(columns="day"), wanted)
        wanted = merged(own, wanted, "dst", "src").reindex(list("xyz"), fill_value=0)
        assert_same(back[back.day == day].drop(columns="day"), wanted)


def test_labels_stay_in_a_store_that_is_cut_again(engine, cli, tmp_path):
    tensor(engine=engine, shards=3, store=tmp_path / "A.ust").close()
    with pytest.raises(ud.Error, match="exists"):
        tensor(engine=engine, store=tmp_path / "A.ust")
    ud.partition(tmp_path / "A.ust", tmp_path / "A.ust", shards=2, by="columns", engine=engine, overwrite=True)
    for options in ({}, {"shards": 4, "by": "grid"}):
        with ud.distribute(tmp_path / "A.ust", engine=engine, device="cpu", **options) as A:
            assert_same(A @ FEATURES, merged(EDGES, FEATURES))
            assert_array_equal(A @ FEATURES.sort_index().to_numpy(), merged(EDGES, FEATURES))
    assert "Labelled by 'src', 'dst'" in cli("info", "A.ust").stdout
    next((tmp_path / "A.ust").glob("labels-*")).write_bytes(b"other")
    assert "checksum does not match" in cli("verify", "A.ust", status=2).stderr


def test_frames_become_distarrays_and_back_and_are_solved_for(engine, compute):
    edges = pd.DataFrame({"src": list("aabbc"), "dst": list("ababc"), "w": [2.0, -1, -1, 2, 4]})
    b = pd.Series([8.0, 1, 1], list("cab"), name="b")
    with tensor(edges, shared_ids=True, engine=engine, shards=3) as A:
        y = A @ A.scatter(dd.from_pandas(b, npartitions=2))
        x = ud.solve(A, b, rtol=1e-14).x
    assert_series_equal(x, pd.Series([1.0, 1, 2], pd.Index(list("abc"), name="src"), name="b"))
    assert compute(y.to_dask_dataframe()).to_dict() == {"a": 1, "b": 1, "c": 32}
    assert list(y.to_dask_dataframe(["y"]).columns) == ["y"]
    assert_allclose(compute(y.to_dask_array()), [1, 1, 32])


def test_rows_and_columns_with_different_labels_are_never_confused():
    A = tensor(EDGES[:4])
    assert A.shape == (3, 3)
    with pytest.raises(ud.Error, match="other labels"):
        A @ (A @ A.scatter(np.ones(3)))
    with pytest.raises(ud.Error, match="shared_ids=True"):
        ud.solve(A, np.ones(3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tensor(row="from"), "0 columns named 'from'"),
        (lambda: tensor(EDGES.set_index("src")), "reset_index"),
        (lambda: tensor(EDGES.to_numpy()), "not a ndarray"),
        (lambda: tensor(value="src"), "'src' holds .*, not numbers"),
        (lambda: tensor(nulls="keep"), "nulls must be"),
        (lambda: tensor(EDGES.assign(src=[1, "a"] * 3)), "ids of one type"),
        (lambda: tensor(EDGES.assign(src=1), shared_ids=True), "different types"),
        (lambda: tensor() @ FEATURES.reset_index(drop=True), "different types"),
        (lambda: tensor() @ pd.concat([FEATURES, FEATURES[:1]]), "several rows for the label 'z'"),
        (lambda: tensor() @ FEATURES.assign(name="text"), "'name' holds.*set_index"),
        (
            lambda: tensor(EDGES.assign(dst=range(6))) @ pd.DataFrame({"dst": [5, 4], "f": 1.0}),
            "column 'dst'.*set_index",
        ),
        (lambda: tensor().matmul(FEATURES, missing="zero"), "missing must be"),
        (lambda: tensor().matmul(FEATURES, out=np.ones((4, 2))), "has no out"),
        (lambda: ud.distribute(EDGES), "from_dataframe"),
        (lambda: ud.distribute("gallery:poisson2d:2") @ dd.from_pandas(FEATURES), "has no labels"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ud.Error, match=message):
        call()


def test_the_client_never_holds_entries_or_labels(client, monkeypatch):
    from distributed.protocol import pickle

    def edges(part):
        number = np.arange(100_000) + part * 100_000
        return pd.DataFrame({"src": number.astype(str), "dst": (number // 2).astype(str), "w": 1.0})

    gathered, gather = [], client.gather

    def watched(*arguments, **options):
        result = gather(*arguments, **options)
        gathered.append(len(pickle.dumps(result)))
        return result

    monkeypatch.setattr(client, "gather", watched)
    with tensor(dd.from_map(edges, range(2), meta=edges(0)[:0]), engine=client) as A:
        assert (A.T @ A.scatter(np.ones(200_000))).to_dask_dataframe().sum().compute(scheduler=client) == 200_000
    assert gathered and sum(gathered) < 200_000


@pytest.mark.parametrize("reorder", ["degree", "metis"])
@pytest.mark.slow
def test_labels_and_lazy_products_of_a_reordered_tensor(engine, compute, tmp_path, reorder):
    rng, ids = np.random.default_rng(0), np.array([f"v{n}" for n in range(40)])
    edges = pd.DataFrame({"src": [*ids, *rng.choice(ids, 99)], "dst": rng.choice(ids, 139), "w": rng.random(139)})
    x, names = pd.Series(rng.random(40), ids), {"row": "src", "col": "dst", "value": "w", "shared_ids": True}
    ud.from_dataframe(edges, **names, store=tmp_path / "A.ust", engine=engine).close()
    ud.partition(tmp_path / "A.ust", tmp_path / "B.ust", shards=4, by="grid", reorder=reorder, engine=engine)
    wanted = (edges.w * x[edges.dst].to_numpy()).groupby(edges.src).sum()
    with ud.distribute(tmp_path / "B.ust", engine=engine) as A:
        lazy, resident = A @ x, compute((A @ A.scatter(x)).to_dask_dataframe())
    assert list(lazy.index) == list(resident.index) == list(wanted.index)
    np.testing.assert_array_equal(lazy, resident)
    np.testing.assert_allclose(lazy, wanted)


def test_new_values_from_a_frame(engine, compute):
    edges = pd.DataFrame({"src": list("abcc"), "dst": list("xyxx"), "w": [1.0, 2, 3, 4]})
    x = dd.from_pandas(pd.Series([1.0, 10], list("xy")))
    with ud.from_dataframe(edges, row="src", col="dst", value="w", engine=engine) as A:
        before = A @ x
        A.update_values(dd.from_pandas(edges[::-1].assign(w=[5.0, 6, 7, 8]), npartitions=2, sort=False))
        assert (list(compute(before)), list(compute(A @ x))) == ([1, 20, 7], [8, 70, 11])
        with pytest.raises(ud.Error, match="ids in 'src' include 'A', which the tensor lacks"):
            A.update_values(edges.replace("a", "A"))
