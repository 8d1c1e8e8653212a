"""Fixtures for all tests: the devices, the real data, MPI ranks and the command line."""

import compileall
import gc
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests import standin
from tests.cases import DATA
from tests.command_line import run_in_this_process
from tests.emulator import EmulatedGpu
from tests.optimisation import compile_quickly, optimised
from tests.sampling import left_out
from ust_dist.comm.base import SelfComm
from ust_dist.devices.selection import visible_gpus
from ust_dist.errors import DeviceError
from ust_dist.linalg.worker import Worker, WorkerSettings

ROOT = Path(__file__).resolve().parents[1]
NO_EMULATOR = None if shutil.which("g++") else "the GPU emulator needs g++"
ON_STAND_IN = bool(os.environ.get("STANDIN_GPUS"))

os.environ.setdefault("UST_DIST_CACHE", str(ROOT / "build" / "test-kernels"))
# Hundreds of processes start, and without bytecode each would compile the package again.
compileall.compile_dir(ROOT / "ust_dist", quiet=1)
# Test processes outnumber the cores, so none may spin while it waits.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("MPIR_CVAR_CH4_PROGRESS_THROTTLE", "1")
os.environ.setdefault("MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT", "64")
os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# On such busy cores kernels would drop to one thread, and threads would go untested.
os.environ.setdefault("OMP_DYNAMIC", "false")
# Open MPI would refuse to start as root, or with more ranks than cores.
os.environ.setdefault("OMPI_ALLOW_RUN_AS_ROOT", "1")
os.environ.setdefault("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
os.environ.setdefault("OMPI_MCA_rmaps_base_oversubscribe", "1")
os.environ.setdefault("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(ROOT), str(ROOT / "tests" / "startup"), os.environ.get("PYTHONPATH")])
)
compile_quickly()
if ON_STAND_IN:
    standin.install()


# These need a library that a GPU machine may lack, or that `make test-dask-cuda` or `test-petsc` alone installs.
collect_ignore_glob = [] if find_spec("distributed") else ["frames", "engines/test_dask*", "test_jobs.py", "batch"]
collect_ignore_glob += [] if find_spec("petsc4py") else ["petsc"]
# `make test-cupy` runs these.
collect_ignore_glob += [] if ON_STAND_IN else ["standin", "standin_gpu"]
collect_ignore = [] if find_spec("dask_cuda") else ["engines/test_dask_cuda_arguments.py"]


def pytest_addoption(parser):
    parser.addoption("--effort", type=int, default=1, help="run so many times more cases of each property test")
    parser.addoption("--rewrite-output", action="store_true", help="write the examples' output into the manual")


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("seeds"):
        metafunc.parametrize("seed", range(marker.args[0] * metafunc.config.getoption("effort")))


def pytest_configure(config):
    config.addinivalue_line("markers", "optimised: its C kernels are compiled with -O3, as a user's are")
    config.addinivalue_line("markers", "all_on_hip: emulated HIP runs each of its cases, and not just a sample")
    config.addinivalue_line("markers", "one_in(n): an ordinary run takes every n-th of its cases")


def pytest_collection_modifyitems(config, items):
    names_cases = config.getoption("keyword") or any("::" in argument for argument in config.args)
    if names_cases or config.getoption("effort") > 1:
        return
    dropped = left_out(items)
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all the modules and tests again


@pytest.fixture(autouse=True)
def _optimisation(request):
    with optimised() if request.node.get_closest_marker("optimised") else nullcontext():
        yield


@cache
def _no_gpu():
    try:
        visible_gpus()
    except DeviceError as error:
        return f"needs GPU hardware: {str(error)[:60]}"
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and _no_gpu():
        pytest.skip(_no_gpu())
    if NO_EMULATOR and (item.path.parent.name == "emulator" or "emulated" in item.name):
        pytest.skip(NO_EMULATOR)


def _opened(name):
    if name.startswith("emulated"):
        return EmulatedGpu(name.partition("-")[2])
    return Worker.open(SelfComm(), WorkerSettings("cpu" if name == "cpu" else visible_gpus()[0])).device


GPUS = ["emulated-cuda", "emulated-hip", pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    return _opened(request.param)


@pytest.fixture(params=GPUS)
def gpu(request):
    return _opened(request.param)


@pytest.fixture(scope="session")
def data():
    if not DATA.is_dir():
        pytest.skip(f"the real matrices are not at {DATA}")
    return DATA


@pytest.fixture
def python(tmp_path):
    """Runs the interpreter in tmp_path, on so many MPI ranks if `ranks` is given, and checks its exit status."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])

    def run(*arguments, ranks=None, status=0, env=None):
        launcher = [shutil.which("mpiexec", path=path) or "mpiexec", "-n", ranks] if ranks else []
        command = [str(word) for word in (*launcher, sys.executable, *arguments)]
        environment = os.environ | (env or {})
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, cwd=tmp_path, env=environment, text=True, **streams) as process:
            try:
                output, errors = process.communicate(timeout=240)
            finally:
                process.terminate()  # unlike a kill, this lets a launcher end its ranks
        assert process.returncode == status, f"status {process.returncode}\n{output}\n{errors}"
        return subprocess.CompletedProcess(command, status, output, errors)

    return run


@pytest.fixture
def cli(python, tmp_path):
    """Runs ust-dist in tmp_path, and checks its exit status. Only `ranks`, `env` or `process` starts a new process."""

    def run(*arguments, status=0, ranks=None, env=None, process=False):
        if ranks or env or process:
            result = python("-m", "ust_dist", *arguments, status=status, ranks=ranks, env=env)
        else:
            result = run_in_this_process(arguments, tmp_path)
        assert result.returncode == status, f"status {result.returncode}\n{result.stdout}\n{result.stderr}"
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run
