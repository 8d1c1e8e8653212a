"""The package as a user installs it: from a wheel or a git URL, with each extra alone, and at its lowest versions."""

import json
import re
import shutil
import tomllib
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import scipy.io
import scipy.sparse
import scipy.sparse.linalg
from packaging.requirements import Requirement
from packaging.version import Version

from tests.conftest import ROOT
from tests.wheel.environment import Environment, run, search_path, uv

pytestmark = pytest.mark.optimised

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# Most of a CUDA extra's download, and of no use without a GPU.
CUDA_LIBRARIES = re.compile(r"nvidia-(cublas|cufft|curand|cusolver|cusparse|nccl|nvjitlink)\b")

A = scipy.sparse.csr_array(-scipy.sparse.linalg.LaplacianNd((9, 8), boundary_conditions="dirichlet").tosparse() * 1.0)
B = np.random.default_rng(0).standard_normal(A.shape[0])

JOB = """
[steps.matmul]
matrix = "A.ust"
operand = "b.npy"
output = "y.npy"
"""

CUBE = """# vtk DataFile Version 3.0
One hexahedron
ASCII
DATASET UNSTRUCTURED_GRID
POINTS 8 double
0 0 0  1 0 0  1 1 0  0 1 0  0 0 1  1 0 1  1 1 1  0 1 1
CELLS 1 9
8 0 1 2 3 4 5 6 7
CELL_TYPES 1
12
"""

FROM_PYTHON = """
import numpy as np
import ust_dist as ud

with ud.distribute(ud.read("A.mtx"), shards=2) as A:
    np.save("python.npy", ud.solve(A, np.load("b.npy"), rtol=1e-12).x)
print(ud.__file__)
"""

EVERY_MODULE = """
import importlib, pkgutil
import ust_dist

NEED_CUPY = [f"ust_dist.devices.{name}" for name in ("current_gpu", "gpu", "nccl", "streams")]
for module in pkgutil.walk_packages(ust_dist.__path__, "ust_dist."):
    if module.name not in ("ust_dist.__main__", *NEED_CUPY):
        print(importlib.import_module(module.name).__name__)
"""

DATAFRAMES = """
import dask.dataframe as dd, numpy as np, pandas as pd, scipy.io
import ust_dist as ud

a, b = scipy.io.mmread("A.mtx"), np.load("b.npy")
names = np.array([f"v{number:03}" for number in range(len(b))])
edges = dd.from_pandas(pd.DataFrame({"src": names[a.row], "dst": names[a.col], "w": a.data}), npartitions=2)
features = dd.from_pandas(pd.DataFrame({"f": b}, index=names), npartitions=2)
with ud.from_dataframe(edges, row="src", col="dst", value="w") as A:
    (A @ features).to_parquet("product.parquet")
"""

CUDA_VERSION = """
import ust_dist.devices.gpu
from ust_dist.devices.nvrtc import nvrtc_version

print(nvrtc_version())
"""

ON_THE_MESH = """
import ust_dist as ud

with ud.sem.helmholtz(ud.sem.read_mesh("cube.vtk"), order=2) as H:
    print(H.mass() @ H.interpolate(lambda x, y, z: x * x))
"""


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A repository of its own with the checkout's files as they are now, since a build writes beside its source."""
    copy = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "--message", "Copy the checkout"]):
        run(*git, *words, cwd=copy)
    return copy


@pytest.fixture(scope="session")
def wheel(source, tmp_path_factory):
    """Built from the source distribution, which must therefore be whole too."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--out-dir", folder, cwd=source)
    (built,) = folder.glob("*.whl")
    return built


@contextmanager
def new_environment(tmp_path_factory, name):
    """Environments of one name follow each other at one path, which lets them share SciPy's bytecode."""
    folder = tmp_path_factory.mktemp("user")
    scipy.io.mmwrite(folder / "A.mtx", A)
    np.save(folder / "b.npy", B)
    (folder / "job.toml").write_text(JOB)
    (folder / "cube.vtk").write_text(CUBE)
    base = tmp_path_factory.getbasetemp()
    made = Environment(base / name, folder, base / "caches")
    made.create()
    yield made
    shutil.rmtree(made.prefix)  # pytest would keep gigabytes of these


@pytest.fixture
def env(tmp_path_factory):
    with new_environment(tmp_path_factory, "venv") as made:
        yield made


@pytest.fixture(scope="session")
def bare(wheel, tmp_path_factory):
    """Has the wheel without extras, and the store A.ust."""
    with new_environment(tmp_path_factory, "bare") as made:
        made.install(wheel)
        partition(made)
        yield made


in_bare = pytest.mark.xdist_group("bare")


def assert_solution(path):
    np.testing.assert_allclose(np.load(path), scipy.sparse.linalg.spsolve(A, B), rtol=0, atol=1e-9)


def partition(env, flags=""):
    assert f"{A.nnz} entries in 2 shards" in env.cli(f"partition A.mtx A.ust --shards 2 --overwrite {flags}").stdout


def solve(env, flags="", **options):
    """Checks the solution against SciPy's, and returns the log."""
    (env.folder / "x.npy").unlink(missing_ok=True)
    log = env.cli(f"solve A.ust --rhs b.npy --rtol 1e-12 -o x.npy {flags}", **options).stderr
    assert_solution(env.folder / "x.npy")
    return log


def main_job(env):
    partition(env)
    solve(env)


def use_mpi(env, **options):
    assert "Worker 0 of 2" in solve(env, "--engine mpi --workers 2", **options)


def use_dask(env):
    assert "Worker 0 of 2" in solve(env, "--engine dask --workers 2")
    env.python("-c", DATAFRAMES)
    np.testing.assert_allclose(pyarrow.parquet.read_table(env.folder / "product.parquet")["f"], A @ B, atol=1e-12)


def use_mesh(env):
    assert float(env.python("-c", ON_THE_MESH).stdout) == pytest.approx(1 / 3)


def use_metis(env):
    partition(env, "--reorder metis")
    assert json.loads((env.folder / "A.ust" / "manifest.json").read_text())["reorder"] == "metis"
    solve(env)


def use_plot(env):
    env.cli("info A.ust --plot shards.png")
    solve(env, "--plot convergence.png")
    for name in ("shards.png", "convergence.png"):
        assert (env.folder / name).read_bytes().startswith(b"\x89PNG")


FEATURES = {"dask": use_dask, "mpich": use_mpi, "mesh": use_mesh, "metis": use_metis, "plot": use_plot}
CUDA_EXTRAS = ["cuda12", "cuda13"]


def resolve(source, *words):
    """The version of each package that an installation would take."""
    lines = uv("pip", "compile", "pyproject.toml", "--no-annotate", "--no-header", *words, cwd=source).splitlines()
    return dict(line.split("==") for line in lines)


def test_the_lowest_declared_versions_work(env, source, wheel):
    """The floor of `mpi` has no wheel and those of the CUDA extras are large downloads, so they are left out."""
    lowest = ["--resolution=lowest-direct", "--only-binary=:all:", *(f"--extra={extra}" for extra in FEATURES)]
    declared = PROJECT["dependencies"] + [line for name in FEATURES for line in PROJECT["optional-dependencies"][name]]
    floors = {
        wanted.name.replace("_", "-"): next(
            Version(bound.version) for bound in wanted.specifier if bound.operator == ">="
        )
        for wanted in map(Requirement, declared)
    }
    # A resolver passes over a floor that cannot be installed, which would then go untested.
    taken = resolve(source, *lowest, "--python-version", PROJECT["requires-python"].removeprefix(">="))
    assert {name: Version(taken[name]) for name in floors} == floors

    env.install(*lowest, "--requirements", source / "pyproject.toml")
    env.install("--no-deps", wheel)
    assert "ust_dist.frames.product" in env.python("-c", EVERY_MODULE).stdout.split()
    assert "--precond" in env.cli("solve --help").stdout
    assert "Missing argument" in env.cli("solve", status=2).stderr
    main_job(env)
    for use in FEATURES.values():
        use(env)


@pytest.mark.parametrize("extra", FEATURES)
def test_an_extra_alone(env, wheel, extra):
    env.install(f"{wheel}[{extra}]")
    main_job(env)
    FEATURES[extra](env)


def test_the_mpi_extra_uses_the_machines_own_mpi(env, wheel, tmp_path):
    env.install(f"{wheel}[mpi]")
    main_job(env)
    assert not list(env.prefix.glob("lib/libmpi*")), "this would shadow the cluster's MPI"
    refusal = env.cli(
        "solve A.ust -o y.npy --engine mpi --workers 2", status=1, variables={"PATH": str(env.prefix / "bin")}
    )
    assert "Load the cluster's MPI module" in refusal.stderr

    # An MPI outside the environment, found as `module load` would arrange it.
    env.install("--prefix", tmp_path, "mpich")
    use_mpi(env, variables={"PATH": search_path(tmp_path / "bin"), "LD_LIBRARY_PATH": str(tmp_path / "lib")})


@pytest.mark.parametrize("extra", CUDA_EXTRAS)
def test_a_cuda_extra_alone(env, source, wheel, extra, request):
    if request.config.getoption("whole_cuda", default=False):
        env.install(f"{wheel}[{extra}]")
    else:
        versions = resolve(source, "--extra", extra)
        env.install("--no-deps", wheel, *(f"{n}=={v}" for n, v in versions.items() if not CUDA_LIBRARIES.match(n)))
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    partition(env)
    solve(env, variables=no_gpu)
    assert "No GPU is visible" in env.cli("solve A.ust -o y.npy --device cuda", status=1, variables=no_gpu).stderr

    env.cli("compile job.toml --arch sm_90", variables={"UST_DIST_CACHE": str(env.folder / "kernels")})
    assert {path.read_bytes()[:4] for path in env.folder.glob("kernels/**/*.cubin")} == {b"\x7fELF"}
    assert env.python("-c", CUDA_VERSION).stdout.startswith(f"{extra.removeprefix('cuda')}.")


def test_from_a_git_url(env, source):
    env.install(f"ust-dist @ git+{source.as_uri()}")
    main_job(env)
    assert env.cli("--version").stdout.split() == ["ust-dist", PROJECT["version"]]


def test_every_extra_for_users_is_tried():
    for_contributors = ("test", "lint", "bench", "docs")
    for_users = {name for name in PROJECT["optional-dependencies"] if not name.startswith(for_contributors)}
    assert for_users == {"mpi", *FEATURES, *CUDA_EXTRAS}


def test_the_wheel_holds_the_whole_package_and_nothing_else(source, wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if not name.startswith(f"ust_dist-{PROJECT['version']}.dist-info/")}
    assert held == set(run("git", "ls-files", "ust_dist", cwd=source).stdout.splitlines())
    assert "ust_dist/py.typed" in held and wheel.name.endswith("-py3-none-any.whl")


@in_bare
def test_without_extras(bare):
    solve(bare)
    assert Path(bare.python("-c", FROM_PYTHON).stdout.strip()).is_relative_to(bare.prefix)
    assert_solution(bare.folder / "python.npy")
    assert "agree with NumPy" in bare.cli("doctor").stdout


@in_bare
@pytest.mark.parametrize(
    ("line", "extra"),
    [
        ("solve A.ust -o y.npy --engine dask", "dask"),
        ("solve A.ust -o y.npy --device cuda", "cuda12"),
        ("compile job.toml --arch sm_90", "cuda13"),
        ("helmholtz --mesh cube.vtk -o u.vtu", "mesh"),
        ("partition A.mtx B.ust --shards 2 --reorder metis", "metis"),
        ("info A.ust --plot shards.png", "plot"),
        ("solve A.ust -o y.npy --plot convergence.png", "plot"),
    ],
)
def test_a_missing_extra_is_named(bare, line, extra):
    before = set(bare.folder.iterdir())
    message = bare.cli(line, status=1).stderr.splitlines()[-1]
    assert message.startswith("error: ") and f"ust-dist[{extra}]" in message
    assert set(bare.folder.iterdir()) == before


@in_bare
@pytest.mark.parametrize(("launcher", "extra"), [({}, "mpich"), ({"PMI_SIZE": "2", "PMI_RANK": "0"}, "mpi")])
def test_a_missing_mpi_is_named(bare, launcher, extra):
    variables = {"PATH": str(bare.prefix / "bin")} | launcher
    message = bare.cli("solve A.ust -o y.npy --engine mpi --workers 2", status=1, variables=variables).stderr
    assert message.startswith("error: ") and f"ust-dist[{extra}]" in message
