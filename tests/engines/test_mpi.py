"""Real MPI ranks."""

import json
import pickle
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from scipy.sparse.csgraph import dijkstra

import ust_dist as ud
from tests.cases import definite
from tests.sem.cases import check_files

RANKS = Path(__file__).parent / "ranks"
SLICED = """
from ust_dist.api import dense_files
from ust_dist.cli.main import main
from ust_dist.linalg.vector import Vector
dense_files.SLICED_BYTES, Vector.gather = 0, None
if __name__ == "__main__":
    main()
"""
PRELUDE = """
import numpy as np, scipy.sparse as sp, ust_dist as ud
from mpi4py import MPI
comm = MPI.COMM_WORLD
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_real_matrices_agree_with_scipy_and_give_the_same_bits_on_any_ranks_and_threads(data, python, tmp_path):
    matrices = {path.name: sp.csr_array(scipy.io.mmread(path)) for path in sorted(data.glob("matrices/*.mtx*"))}
    (tmp_path / "matrices.pickle").write_bytes(pickle.dumps(matrices))
    for number, name in enumerate(matrices):
        tensor = ud.read(data / "matrices" / name)
        for shards in range(1, 8) if name == "1138_bus.mtx.gz" else (1 + number % 7, 1 + (number + 3) % 7):
            ud.partition(tensor, tmp_path / f"{name}-{shards}.ust", shards=shards)
    runs = [(1, "2"), (3, "1")]
    script = RANKS / "real_matrices.py"
    first, *others = (json.loads(python(script, ranks=n, env={"OMP_NUM_THREADS": t}).stdout) for n, t in runs)
    assert len(first) >= 2 * len(matrices) > 30
    assert all(other == first for other in others)


@pytest.mark.parametrize(
    ("device", "transport", "ranks"),
    [
        ("cpu", "staged", 3),
        pytest.param("emulated-cuda", "staged", 2, marks=pytest.mark.slow),
        pytest.param("emulated-hip", "direct", 2, marks=pytest.mark.slow),
        pytest.param("auto", "staged", 2, marks=pytest.mark.gpu),
        pytest.param("auto", None, 2, marks=pytest.mark.gpu, id="detected"),
    ],
)
def test_every_operation_and_cut(python, device, transport, ranks):
    forced = {"UST_DIST_GPU_AWARE_MPI": {"staged": "0", "direct": "1", None: ""}[transport]}
    kind, used = python(RANKS / "operations.py", device, ranks=ranks, env=forced).stdout.split()
    print(kind, used)
    assert (kind == "cpu") == (device == "cpu") and transport in (used, None)


def test_operands_that_differ_and_local_columns_do_not_pass_unnoticed(python):
    program = """
import pytest
A, own = ud.distribute(2 * sp.eye_array(4), engine=comm), np.full(4, 1.0 + comm.rank)
for use in (A.matmul, lambda b: ud.solve(A, b), lambda x: (A.scatter(np.ones(4)) + x).sum()):
    with pytest.raises(ud.Error, match="different arrays"):
        use(own)
assert A.scatter(own).gather().tolist() == [1, 1, 2, 2]
ud.from_local_rows(sp.eye_array(3), engine=comm)
"""
    warnings = python("-c", PRELUDE + program, ranks=2).stderr
    assert "Each has kept its own rows" in warnings and "so the matrix is 6 x 3" in warnings


def test_ranks_split_files_and_give_entries(python):
    assert not python(RANKS / "ingest.py", ranks=3).stdout


@pytest.mark.parametrize(("engine", "suffix"), [("mpi", ".h5"), ("dask", ".npy"), ("mpi", ".mtx")])
@pytest.mark.slow
def test_workers_read_and_write_large_dense_files_in_slices(python, tmp_path, engine, suffix):
    matrix, x = definite(50), np.asfortranarray(np.random.default_rng(0).random((50, 3)))
    ud.partition(matrix, tmp_path / "A.ust", shards=3, reorder="rcm")
    np.save(tmp_path / "x.npy", x)
    (tmp_path / "sliced.py").write_text(SLICED)
    flags = ["--engine", "dask", "--workers", 2] if engine == "dask" else []
    python("sliced.py", "matmul", "A.ust", "x.npy", "-o", f"y{suffix}", *flags, ranks=None if flags else 2)
    read = {".npy": np.load, ".mtx": scipy.io.mmread, ".h5": lambda path: h5py.File(path)["values"][...]}[suffix]
    np.testing.assert_allclose(read(tmp_path / f"y{suffix}"), matrix @ x, atol=1e-13)
    if suffix == ".h5":
        python("sliced.py", "solve", "A.ust", "-o", "ones.npy", "--rtol", 1e-12, ranks=2)
        np.testing.assert_allclose(np.load(tmp_path / "ones.npy"), np.ones(50))
        np.save(tmp_path / "nodes.npy", x[:25, :2])
        options = ("--precond", "amg", "--coordinates", "nodes.npy", "--rtol", 1e-12, "--json")
        printed = python("sliced.py", "solve", "A.ust", "-o", "z.npy", *options, ranks=2).stdout
        assert "block_size=2, near_null=True" in json.loads(printed)["precond"]
        np.testing.assert_allclose(np.load(tmp_path / "z.npy"), np.ones(50))


@pytest.mark.slow
def test_graphs_and_previews(python, tmp_path):
    frame = pytest.importorskip("dask.dataframe").from_dict({"a": list("srqp"), "b": list("pqrs")}, 1)
    ud.from_dataframe(frame, row="a", col="b", store=tmp_path / "G.ust").close()
    program = """
from tests.engines.solvers import check_graphs_and_previews
check_graphs_and_previews(comm)
G = ud.distribute("G.ust", engine=comm, shards=3)
assert G.head(3).b.tolist() == list("srq") and G.scatter(np.arange(4.0)).head(2).to_dict() == {"p": 0, "q": 1}
"""
    python("-c", PRELUDE + program, ranks=3)


@pytest.mark.slow
def test_shortest_paths_under_every_cut_and_in_a_padded_format(data, python, tmp_path):
    source, target = np.loadtxt(data / "matrices" / "Email-Enron.txt", dtype=int).T
    graph = sp.csr_array((np.random.default_rng(0).integers(1, 100, len(source)) * 1.0, (source, target)))
    sp.save_npz(tmp_path / "graph.npz", graph)
    np.save(tmp_path / "wanted.npy", dijkstra(graph, indices=0))
    program = """
graph, wanted = sp.load_npz("graph.npz"), np.load("wanted.npy")
padded = [("rows", "sell(8,256)"), ("grid", "bsr(2,2)")]
for by, format in [("rows", "auto"), ("columns", "auto"), ("grid", "auto"), *padded]:
    with ud.distribute(graph, engine=comm, device="cpu", shards=6, by=by, format=format) as A:
        before, distances = None, A.scatter(np.where(np.arange(len(wanted)), np.inf, 0))
        while not np.array_equal(before, before := distances.gather()):
            A.T.matmul(distances, out=distances, semiring="min_plus", accumulate=True)
        print(np.array_equal(before, wanted))
"""
    assert python("-c", PRELUDE + program, ranks=2).stdout.count("True") == 10


@pytest.mark.slow
def test_a_real_tensor_cut_by_batches(data, cli, tmp_path):
    folder, rng = data / "files" / "tns", np.random.default_rng(0)
    *coords, values = np.loadtxt(folder / "splatt_med.tns").T
    i, j, k = np.array(coords, int) - 1
    x, wanted = rng.random((k.max() + 1, 1)), np.zeros((i.max() + 1, j.max() + 1, 1))
    np.add.at(wanted, (i, j), values[:, None] * x[k])
    np.save(tmp_path / "x.npy", x)
    cli("partition", folder / "splatt_med.tns", "T.ust", "--by", "batches", "--shards", 5, ranks=3)
    cli("matmul", "T.ust", "x.npy", "-o", "y.npy", ranks=3)
    assert np.allclose(np.load(tmp_path / "y.npy"), wanted, rtol=1e-12, atol=0)

    np.save(tmp_path / "x4.npy", np.ones((1132, 2)))
    refused = cli("matmul", folder / "splatt_med4.tns", "x4.npy", "-o", "y4.npy", ranks=3, status=2)
    assert "60,114 x 83,826 x 23,034 x 2 result needs 1.9 PB" in refused.stderr


def test_an_exception_on_one_rank_ends_all_with_its_message(python):
    program = """
A = ud.distribute("gallery:poisson2d:10", engine=comm, device="cpu")
if comm.rank == 1:
    raise RuntimeError("the disk is on fire")
A @ np.ones(100)
time.sleep(600)
"""
    began, errors = time.monotonic(), python("-c", "import time" + PRELUDE + program, ranks=3, status=1).stderr
    assert "Rank 1 failed, so all ranks end: RuntimeError: the disk is on fire" in errors
    assert time.monotonic() - began < 200


def test_what_fails_on_one_rank_is_raised_on_all_and_they_can_go_on(python, tmp_path):
    ud.partition("gallery:poisson2d:10", tmp_path / "A.ust", shards=3)
    (tmp_path / "A.ust" / "shard-0002.h5").unlink()
    program = """
calls = [
    lambda: ud.distribute("A.ust", engine=comm, device="cpu"),
    lambda: ud.from_local_rows(sp.eye_array(2, 4 + comm.rank), engine=comm, device="cpu"),
    lambda: ud.distribute(sp.eye_array(4 + comm.rank), engine=comm, device="cpu"),
    lambda: ud.distribute(sp.eye_array(4) * (1 + comm.rank), engine=comm, device="cpu"),
    lambda: ud.distribute(sp.eye_array(6), engine=comm, device="cpu").from_local(np.ones(1 + comm.rank)),
]
for call in calls:
    try:
        call()
    except ud.Error as error:
        messages = comm.gather(str(error))
        if messages and len(set(messages)) == 1:
            print(error)
"""
    causes = [
        "Rank 2: A.ust/shard-0002.h5: the file is missing",
        "[4, 5, 6]",
        *["different matrices"] * 2,
        "[1, 2, 3] rows",
    ]
    lines = python("-c", PRELUDE + program, ranks=3).stdout.splitlines()
    assert all(cause in line for cause, line in zip(causes, lines, strict=True))


def test_ranks_compile_the_same_kernel_at_once(python, tmp_path):
    program = 'assert (ud.distribute(sp.eye_array(8), engine=comm, device="cpu") @ np.ones(8) == 1).all()'
    python("-c", PRELUDE + program, ranks=4, env={"UST_DIST_CACHE": str(tmp_path / "cache")})
    assert sorted(path.suffix for path in (tmp_path / "cache").iterdir()) == [".c", ".so"]


def test_copies_that_do_not_find_each_other_are_caught(cli):
    result = cli("solve", "gallery:poisson2d:4", "-o", "x.npy", status=1, env={"SLURM_STEP_NUM_TASKS": "2"})
    assert "2 processes were started, but MPI joined only 1" in result.stderr


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 3), pytest.param("auto", 2, marks=pytest.mark.gpu)])
def test_solvers(python, device, ranks):
    call = f"from tests.engines.solvers import *; import pathlib; check_solvers(comm, {device!r}, pathlib.Path())"
    assert not python("-c", PRELUDE + call, ranks=ranks).stdout


def test_spectral_elements(python, tmp_path):
    program = """
from pathlib import Path
from tests.sem.cases import check_convergence, check_engine, check_multigrid
check_convergence(comm, "cpu")
check_multigrid(comm, "cpu")
check_engine(comm, "cpu", Path())
"""
    python("-c", PRELUDE + program, ranks=3)
    check_files(tmp_path)


def test_run_and_timings(python):
    program = "from tests.engines.user_code import *; import pathlib; here = pathlib.Path()\n"
    python("-c", PRELUDE + program + "check_run(comm, here); check_timings(comm, here, comm.size)", ranks=3)


LOADED = """
import sys
A = ud.distribute("gallery:poisson2d:10", engine=comm, device="cpu", format="csr")
x = A.scatter(np.ones(100))
(A @ x).norm()
"""


@pytest.mark.parametrize("call", ["x.norm()", "A @ x"])
@pytest.mark.parametrize("leaving", ["sys.exit(0)", "MPI.Finalize(); sys.exit(0)"])
@pytest.mark.one_in(3)
def test_a_rank_that_leaves_alone_is_named(python, leaving, call):
    program = f"if comm.rank == 1: {leaving}\n{call}"
    assert "rank 1: the end of the program" in python("-c", PRELUDE + LOADED + program, ranks=2, status=2).stderr


def test_a_disagreement_that_no_sum_follows_fails_the_program(python):
    errors = python("-c", PRELUDE + LOADED + "x *= 1.0 + comm.rank", ranks=2, status=2).stderr
    assert "rank 0: multiply(100 float64, 1.0)" in errors and "rank 1: multiply(100 float64, 2.0)" in errors


def test_ranks_that_catch_the_error_of_a_wrong_message_end_cleanly(python):
    program = """
import pytest
block = A.scatter(np.ones((100, 4000)))
A @ block
with pytest.raises(ud.Error, match="4000 columns"):
    (A @ (block if comm.rank == 1 else x)).norm()
"""
    assert not python("-c", PRELUDE + LOADED + program, ranks=3).stderr


@pytest.mark.slow
def test_a_rank_may_end_long_after_the_others(python):
    program = "import time; time.sleep(1.5 * (comm.rank == 0)); comm.Dup().Free()"
    assert not python("-c", PRELUDE + LOADED + program + "; time.sleep(1.5 * (comm.rank == 0))", ranks=2).stderr


@pytest.mark.slow
def test_freed_communicators_go_back_to_mpi_and_their_tensors_still_work(python):
    program = """
kept = comm.Dup()
A = ud.distribute(2 * sp.eye_array(4), engine=kept)
kept.Free()
for _ in range(2200):
    assert ud.run(lambda engine: engine.rank, own := comm.Dup()) == 0
    own.Free()
assert (A @ np.ones(4)).tolist() == [2] * 4
"""
    assert not python("-c", PRELUDE + program, ranks=2).stderr
