"""ust-dist run and compile, and solves from the command line that are stopped."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ust_dist as ud
from tests.conftest import ROOT
from tests.emulator import EmulatedGpu
from tests.optimisation import at_full_speed
from ust_dist.cli.compiling import kernels
from ust_dist.cli.running import open_job
from ust_dist.devices.base import Target
from ust_dist.devices.nvrtc import compile_cuda

JOB = """
device = "cpu"
[steps.partition]
input = "gallery:diffusion:8"
store = "A.ust"
shards = 3
[steps.solve]
matrix = "A.ust"
output = "x.npy"
[steps.back]
command = "matmul"
matrix = "A.ust"
operand = "x.npy"
output = "y.npy"
transpose = true
[steps.export]
store = "A.ust"
file = "A.mtx"
"""


def last_report(folder):
    return json.loads(max(folder.glob("*.runs/reports/*")).read_text())


def test_the_quick_start_and_its_report(cli, tmp_path):
    shutil.copy(ROOT / "configs" / "quick-start.toml", tmp_path)
    assert "81 iterations" in cli("run", "quick-start.toml", "--device", "cpu").stdout
    assert_allclose(np.load(tmp_path / "x.npy"), 1, atol=1e-6)
    report = last_report(tmp_path)
    cut, solve = report["steps"]
    assert report["versions"]["numpy"] == np.__version__ and cut["formats"] and 1 <= cut["imbalance"] < 1.1
    assert solve["residual"] < 1e-8 and set(solve["phases"]) == {"read", "load", "solve", "write"}
    assert [worker["shards"] for worker in solve["workers"]] == [[0, 1], [2, 3]]


def test_a_rerun_skips_what_is_up_to_date(cli, tmp_path):
    def statuses(*flags, folder="job", **options):
        cli("run", f"{folder}/job.toml", *flags, **options)
        return [step["status"] for step in last_report(tmp_path / folder)["steps"]]

    (tmp_path / "job").mkdir()
    (tmp_path / "job/job.toml").write_text(JOB)
    assert statuses(ranks=2) == ["done"] * 4
    (tmp_path / "job/A.mtx").unlink()
    assert statuses() == ["skipped", "skipped", "skipped", "done"]
    (tmp_path / "job/job.toml").write_text(JOB.replace('output = "x.npy"', 'output = "x.npy"\nrtol = 1e-12'))
    assert "x.npy exists" in cli("run", "job/job.toml", status=2).stderr
    assert statuses("--overwrite") == ["skipped", "done", "done", "skipped"]
    (tmp_path / "job").rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "moved/A.ust")
    assert statuses(folder="moved") == ["done", "skipped", "skipped", "skipped"]


def test_a_solve_that_runs_out_goes_on_with_a_higher_limit(cli, tmp_path):
    (tmp_path / "job.toml").write_text(JOB.replace('output = "x.npy"', 'output = "x.npy"\nmaxiter = 5'))
    summary = cli("run", "job.toml", status=3).stdout
    assert "not converged after" in summary and summary.count("not run") == 2
    (tmp_path / "job.toml").write_text(JOB.replace("shards = 3", "shards = 2"))
    assert "another cut" in cli("run", "job.toml", "--overwrite").stderr
    assert last_report(tmp_path)["steps"][1]["resumed_from"] == 5 and not list(tmp_path.glob("*/checkpoints/*"))


def test_the_jobs_own_checkpoint_of_another_matrix_is_set_aside(cli, tmp_path):
    job = '[steps.solve]\nmatrix = "gallery:poisson2d:{}"\noutput = "x.npy"\nmaxiter = {}'
    (tmp_path / "job.toml").write_text(job.format(20, 5))
    cli("run", "job.toml", status=3)
    (tmp_path / "job.toml").write_text(job.format(9, 99))
    assert "starts anew" in cli("run", "job.toml", "--overwrite").stderr
    assert_allclose(np.load(tmp_path / "x.npy"), np.ones(81))
    assert len(list(tmp_path.glob("*/checkpoints/*/*/part*"))) == 1


def test_no_step_is_begun_after_a_warning(tmp_path):
    (tmp_path / "job.toml").write_text("workers = 2" + JOB)
    command = [sys.executable, "-m", "ust_dist", "run", "job.toml"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as process:
        assert b"Packing" in process.stderr.readline()
        process.send_signal(signal.SIGUSR1)
        process.communicate(timeout=60)
    assert process.returncode == 75 and not (tmp_path / "y.npy").exists()


@pytest.mark.parametrize(
    "words",
    [
        ["run", "job.toml"],
        ["partition", "gallery:poisson2d:5", "A.ust"],
        ["solve", "gallery:poisson2d:5", "-o", "x.npy", "--checkpoint", "saved"],
    ],
    ids=lambda words: words[0],
)
def test_a_warning_does_not_kill_a_command_that_is_ending(python, tmp_path, words):
    (tmp_path / "job.toml").write_text('[steps.partition]\ninput = "gallery:poisson2d:5"\nstore = "A.ust"')
    program = "import atexit, signal; atexit.register(signal.raise_signal, signal.SIGUSR1); import ust_dist.__main__"
    assert python("-c", program, *words, status=0).stdout


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 75), (signal.SIGINT, 130)])
@pytest.mark.slow
def test_a_signal_to_a_runs_process_group_leaves_no_draft(tmp_path, unbroken, number, status):
    step = '[steps.solve]\nmatrix = "A.ust"\nrhs = "b.npy"\noutput = "x.npy"\nworkers = 2\ndevice = "cpu"'
    step += '\nprecond = "jacobi"'
    (tmp_path / "job.toml").write_text(step)
    with subprocess.Popen(
        [sys.executable, "-m", "ust_dist", "run", "job.toml"],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
    ) as process:
        assert any(b"Solving" in line for line in process.stderr)
        os.killpg(process.pid, number)
        process.communicate(timeout=60)
    assert process.returncode == status and not list(tmp_path.glob("job.runs/.*"))
    assert status != 75 or list(tmp_path.glob("job.runs/checkpoints/*/*/part-0001-of-0002.h5"))


def test_only_the_solve_that_wrote_an_output_replaces_it(cli, tmp_path):
    solve = ("solve", "gallery:poisson2d:20", "-o", "x.npy", "--checkpoint", "saved", "--json")
    cli(*solve, "--maxiter", 7, status=3)
    assert json.loads(cli(*solve).stdout)["resumed_from"] == 7
    np.save(tmp_path / "x.npy", [1, 2])
    assert "exists" in cli(*solve, status=2).stderr


@pytest.mark.parametrize(
    ("engine", "number", "status"),
    [
        ("local", signal.SIGTERM, 75),
        ("mpi", signal.SIGUSR1, 75),
        pytest.param("dask", signal.SIGTERM, 75, marks=pytest.mark.slow),
        ("local", signal.SIGKILL, -9),
    ],
)
def test_a_solve_is_stopped_on_one_engine_and_resumed_on_another(cli, tmp_path, unbroken, engine, number, status):
    solve = [
        "solve",
        "A.ust",
        "--rhs",
        "b.npy",
        "-o",
        "x.npy",
        "--precond",
        "jacobi",
        "--rtol",
        "1e-6",
        "--checkpoint",
        "saved",
        "--device",
        "cpu",
    ]
    command = [
        sys.executable,
        "-m",
        "ust_dist",
        *solve,
        "--engine",
        engine,
        "--workers",
        "1" if engine == "local" else "2",
    ]
    with subprocess.Popen(
        [*command, "--checkpoint-every", "50"],
        cwd=tmp_path,
        start_new_session=True,
    ) as process:
        while not list(tmp_path.glob("saved/checkpoint-*[2-9]/part*")) and process.poll() is None:
            time.sleep(0.01)
        (os.killpg if engine == "dask" else os.kill)(process.pid, number)
        assert process.wait(60) == status
    assert not (tmp_path / "x.npy").exists()
    with at_full_speed():
        report = json.loads(cli(*solve, "--json", ranks=2 if engine == "local" and status == 75 else None).stdout)
    assert 0 < report["resumed_from"] < report["iterations"] == unbroken.iterations
    assert_array_equal(np.load(tmp_path / "x.npy"), unbroken.x)


@pytest.mark.slow
def test_a_compiled_job_runs_on_another_cpu_without_a_compiler(cli, python, tmp_path):
    job = JOB.replace("diffusion:8", "mesh:3000").replace('output = "x.npy"', 'output = "x.npy"\nprecond = "jacobi"')
    (tmp_path / "job.toml").write_text(job)
    cache = {"UST_DIST_CACHE": str(tmp_path / "cache")}
    assert "does not exist yet" in cli("compile", "job.toml", status=2).stderr
    cli("run", "job.toml")
    cli("compile", "job.toml", env=cache)
    wanted = np.load(tmp_path / "y.npy")
    shutil.rmtree(tmp_path / "job.runs")
    elsewhere = (
        "from ust_dist.devices import compiler; compiler.cpu_identity = lambda: 'other'; import ust_dist.__main__"
    )
    python("-c", elsewhere, "run", "job.toml", "--overwrite", env=cache | {"CC": "absent"}, ranks=2)
    assert last_report(tmp_path)["steps"][2]["status"] == "done"
    assert_array_equal(np.load(tmp_path / "y.npy"), wanted)


@pytest.mark.slow
def test_what_is_compiled_for_a_gpu_is_what_an_emulated_one_launches(cli, tmp_path, monkeypatch):
    ud.partition("gallery:rmat:9", tmp_path / "A.ust", shards=4, by="grid", target="cuda")
    np.save(tmp_path / "x.npy", np.ones((512, 3), np.float32))
    (tmp_path / "job.toml").write_text(
        JOB.replace('device = "cpu"', "").replace(
            'output = "x.npy"', 'output = "z.npy"\nmethod = "cg"\nprecond = "none"'
        )
    )
    gpu, launched = EmulatedGpu("cuda"), set()
    launch = gpu._launch
    monkeypatch.setattr(gpu, "_launch", lambda program, *rest: launched.add(program) or launch(program, *rest))
    with ud.distribute(tmp_path / "A.ust", device=gpu) as A:
        A.T @ np.load(tmp_path / "x.npy")
    job = open_job(tmp_path / "job.toml")
    assert launched and launched <= kernels(job.steps[2].tasks[0], Target("cuda"), 1)["cuda"]
    launched.clear()
    with ud.distribute(tmp_path / "A.ust", device=gpu) as A:
        b = A @ np.ones(A.shape[1])
        ud.solve(A, b, method="cg", precond="none", maxiter=2, check=False, checkpoint=tmp_path / "saved")
    assert launched <= kernels(job.steps[1].tasks[0], Target("cuda"), 1)["cuda"]

    monkeypatch.setenv("UST_DIST_CACHE", str(tmp_path / "cache"))
    cli("compile", "job.toml", "--arch", "sm_90")
    filled = set((tmp_path / "cache").glob("*.cubin"))
    assert {compile_cuda(program, "sm_90") for program in launched} <= filled
    assert any("descend" in path.name for path in filled)
