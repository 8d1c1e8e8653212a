"""ust-dist compile: fills the kernel cache with what a job will launch, without running it."""

import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from operator import call
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import numpy as np
from typer import Option

import ust_dist as ud
from ust_dist.batch.job import Task
from ust_dist.batch.resources import read_profile
from ust_dist.batch.sizes import hints_of
from ust_dist.cli import options
from ust_dist.cli.display import show_progress
from ust_dist.cli.running import open_job
from ust_dist.cli.setup_request import names_using_entries, setup_request
from ust_dist.cli.stand_in_setups import setup_launches
from ust_dist.comm.base import SelfComm
from ust_dist.devices.base import Target
from ust_dist.devices.cache_folder import cache_folder
from ust_dist.devices.compiler import compile_c, compile_portable, cpu_name
from ust_dist.devices.cpu import Cpu
from ust_dist.devices.nvrtc import compilation_target, compile_cuda, nvrtc_version
from ust_dist.devices.selection import own_affinity, parse_device
from ust_dist.emit import moves
from ust_dist.emit.lowering.asymmetry import hash_asymmetry
from ust_dist.emit.lowering.entries import stored_slots
from ust_dist.emit.printer import print_kernel
from ust_dist.emit.steps import SCALAR
from ust_dist.errors import InputError
from ust_dist.linalg.block_kernels import BlockKernels, BlockProduct, SummationKernels, scaling_kernel
from ust_dist.linalg.csr.packed import unpacking_kernels
from ust_dist.linalg.plan import KernelSource, Launch
from ust_dist.linalg.tuned_formats import in_tuned_formats
from ust_dist.linalg.worker import Worker, WorkerSettings
from ust_dist.program import Program
from ust_dist.readers.dense import DenseFile
from ust_dist.readers.source import Source
from ust_dist.shards.budget import Budget
from ust_dist.shards.building import Recipe
from ust_dist.shards.partitioning import partition_source
from ust_dist.shards.shard import Cut, Shard
from ust_dist.shards.sources import open_source
from ust_dist.shards.store import Store
from ust_dist.solvers.rehearsal import pretended_scalings
from ust_dist.tensor.storage import Storage
from ust_dist.tensor.types import VALUE_TYPES, Array, index_type, inexact, single

log = logging.getLogger("ust_dist")

_SIDE = 8
_MOST_COMPILERS = 8
"""A login node is shared."""
_DENSE_FILES = ("operand", "rhs", "x0", "null_space", "near_null", "coordinates", "fields")
_NEEDS_SETUP = (
    "The kernels of {} are known only once it is set up. Run the solve once with maxiter = 0, on a node that has a "
    "compiler and the job's kind of CPU and GPU."
)
_NEEDS_A_RUN = (
    "The kernels of the step {!r} depend on how its iteration goes. Run it once on a node that has a compiler and the "
    "job's kind of CPU and GPU, and name the other steps with --step."
)
_CURES = {"hip": "CuPy compiles HIP as it runs", "cuda": "Name the GPU, as in --arch sm_90", "cpu": "Leave out --arch"}


def compile_job(
    file: options.JobFileArgument,
    steps: options.StepsOption = None,
    arch: Annotated[
        list[str] | None, Option(help="Compile for this GPU, such as sm_90, and not for CPUs. May be repeated.")
    ] = None,
    profile: options.ProfileOption = None,
) -> None:
    """Compile a job's kernels ahead, for compute nodes that have no compiler. Its stores must exist."""
    for architecture in arch or ():
        if (virtual := compilation_target(architecture)) != architecture:
            print(
                f"NVRTC {nvrtc_version()} does not know {architecture}, so the kernels are PTX for {virtual}. "
                "The driver compiles that as it loads them."
            )
    job = open_job(file)
    cluster = read_profile(profile)
    programs: dict[str, set[Program]] = {"cpu": set(), "cuda": set()}
    compilers: dict[str, list[Callable[[Program], object]]] = {
        "cpu": [compile_c, compile_portable],
        "cuda": [partial(compile_cuda, architecture=each) for each in arch or ()],
    }
    target = Target("cuda") if arch else Target("cpu", cpu_name())
    with show_progress():
        log.setLevel(logging.WARNING)  # the stand-ins' solves would pass for the job's
        for step in job.select_steps(steps):
            if step.tasks[0].command == "helmholtz":
                raise InputError(_NEEDS_SETUP.format(f"the step {step.name!r}"))
            if step.tasks[0].command in ("eigsh", "svd"):
                raise InputError(_NEEDS_A_RUN.format(step.name))
            for task in (task for task in step.tasks if task.command in ("matmul", "solve")):
                device, _ = parse_device(task.arguments["device"])
                if device not in ("auto", "cuda" if arch else "cpu"):
                    raise InputError(f"The step {task.title!r} runs on {device}. {_CURES[device]}.")
                for kind, found in kernels(task, target, step.request(cluster).workers).items():
                    programs[kind] |= found
    builds = [
        partial(compiler, program) for kind in programs for program in programs[kind] for compiler in compilers[kind]
    ]
    with ThreadPoolExecutor(min(_MOST_COMPILERS, len(own_affinity().cores))) as threads:
        list(threads.map(call, builds))
    print(f"{sum(map(len, programs.values()))} kernels are in {cache_folder()}.")


def kernels(task: Task, target: Target, workers: int) -> dict[str, set[Program]]:
    """Lists the launches of a step's plans by kind of device: the target's, and "cpu" for what a GPU's host runs.

    The step is run here on small stand-ins. The kernels that follow a format are then listed for each real block.
    """
    arguments = task.arguments
    for path in (arguments["matrix"], *map(arguments.get, _DENSE_FILES)):
        if path and not str(path).startswith("gallery:") and not os.path.exists(path):
            raise InputError(f"{path} does not exist yet. Run the steps before {task.step!r} first, with --step.")
    source = open_source(arguments["matrix"], hints_of(arguments))
    settings = WorkerSettings(target.kind, arguments["deterministic"], arguments["checked"])
    cut, shards = _shards(source, workers, target.kind)
    sources = {launch.source for launch in _stand_in_launches(task, source)}
    uses_entries = task.command == "solve" and bool(names_using_entries(arguments, source))
    on_host: set[KernelSource] = set()
    if uses_entries:
        if index_type(max(source.shape)) != np.int32:
            print(f"The preconditioners of {task.title!r} need 64-bit indices. Those kernels are not compiled.")
        for launch in setup_launches(setup_request(arguments, source), target.kind):
            (sources if launch.device.kind == target.kind else on_host).add(launch.source)
    bound = [each for each in sources if isinstance(each, BlockProduct)]
    products = {(each.operation, each.columns) for each in bound if not isinstance(each.block, SummationKernels)}
    found = [kernel for each in sources for kernel in each.kernels(target)]
    found += [scaling_kernel(each.operation) for each in bound]
    if task.command == "solve" and target.kind != "cpu":  # a GPU folds a long vector to find its extremes
        found += [moves.fold(SCALAR, name) for name in ("minimum", "maximum")]
    widths = {columns > 1 for _, columns in products}
    if arguments.get("near_null") or arguments.get("coordinates"):
        widths.add(True)
    host = Worker(SelfComm(), Cpu(1))
    for shard in shards:
        if shard.order is not None:
            found += [moves.take(dtype, many_columns) for dtype in VALUE_TYPES.values() for many_columns in widths]
            found += [moves.transform(dtype, dtype, None) for dtype in VALUE_TYPES.values()]
        for block in in_tuned_formats(target, shard).blocks:
            for operation, columns in products:
                storage = block.storage
                if uses_entries and operation.dtype == single(cut.dtype) and cut.dtype in (np.float64, np.complex128):
                    storage = _in_single_precision(storage)
                chooser = BlockKernels(storage, target, settings)
                if not (operation.expression.is_diagonal and any(block.ghost)):
                    own = operation.followed_by(None) if block.ghost[0] else operation
                    found += chooser.product(own, columns).kernels(target)
                    if chooser.gains_from_symmetry(own.followed_by(None)):
                        found.append(hash_asymmetry(*stored_slots(storage, target.kind, with_values=True)))
                        found += chooser.product(own.transposed(), columns).kernels(target)
            if uses_entries:
                found += unpacking_kernels(host, block, cut, target.kind)
    host_kernels = [kernel for each in on_host for kernel in each.kernels(host.device.target)]
    programs = {"cpu": {print_kernel(kernel, "c", settings.checked) for kernel in host_kernels}}
    programs[target.kind] = {print_kernel(kernel, target.dialect, settings.checked) for kernel in found}
    return programs


def _in_single_precision(storage: Storage) -> Storage:
    """The block as multigrid's cycle copies it. Its values do not decide its kernels."""
    count = len(storage.arrays["values"]) if storage.structure.dictionary else storage.slots
    values = np.zeros(count, single(storage.dtype))
    images = {"images": values} if "images" in storage.arrays else {}
    return storage.with_value_array(values, as_dictionary=storage.structure.dictionary, **images)


def _stand_in_launches(task: Task, source: Source) -> list[Launch]:
    """The launches that the step binds for a small tensor of the source's type, cut so that it has every halo."""
    arguments = task.arguments
    ndim = len(source.shape)
    values = np.ones((_SIDE,) * ndim) + (_SIDE * np.eye(_SIDE) if ndim > 1 else 0)
    stand_in = ud.Tensor.from_dense(values.astype(source.dtype))
    launches: list[Launch] = []
    with ud.distribute(stand_in, device="cpu", shards=4, by="grid" if ndim == 2 else "rows") as A:
        A._view.handle.matrix.worker.on_bind = launches.append
        if task.command == "matmul":
            view = A.T if arguments["transpose"] else A
            x = _stand_in_operand(arguments["operand"])
            view.matmul(x, semiring=arguments["semiring"], compute_type=arguments["compute_type"])
        else:
            _bind_solve(A, arguments, source)
    return launches


def _bind_solve(A: ud.DistTensor, arguments: dict[str, Any], source: Source) -> None:
    """Binds all that the values of the real matrix could lead to."""
    method = arguments["method"]
    precond = arguments["precond"]
    square = source.shape[-1] == source.shape[-2]
    names = ["none", "jacobi"] if precond == "auto" else [precond]
    if using_entries := names_using_entries(arguments, source):
        # A method binds the same steps around all of these, and this one has the fewest kernels of its own.
        names = [name for name in names if name not in using_entries] + ["block_jacobi"]
    b = _stand_in_operand(arguments["rhs"], A.ndim - 1) if arguments["rhs"] else A @ np.ones(_SIDE, inexact(A.dtype))
    options = {name: arguments[name] for name in ("restart", "damp")}
    options["degree"] = None if using_entries else arguments["degree"]
    for name in ("x0", "null_space"):
        options[name] = arguments[name] and _stand_in_operand(arguments[name], A.ndim - 1)
    for_square = ["cg", "minres", "gmres", *(["cocg"] if A.dtype.kind == "c" else [])]
    automatic = for_square if square and not arguments["damp"] else ["lsqr"]
    methods = automatic if method == "auto" else [method]
    matrix = A._view.handle.matrix
    for _ in pretended_scalings(
        A._local_operator(), least_squares=methods == ["lsqr"], finds_null_space=not arguments["null_space"]
    ):
        for method, name in product(methods, names):
            matrix.release_caches()
            with TemporaryDirectory() as folder:
                ud.solve(A, b, method=method, precond=name, maxiter=0, check=False, checkpoint=folder, **options)


def _stand_in_operand(path: Path, leading: int | None = None) -> Array:
    """An array of ones like the file's, whose `leading` dimensions are the stand-in's."""
    file = DenseFile(path)
    rows = (_SIDE,) * (leading or max(1, len(file.shape) - 1))
    return np.ones((*rows, *file.shape[len(rows) :]), file.dtype)


def _shards(source: Source, workers: int, target: str) -> tuple[Cut, Iterator[Shard]]:
    if isinstance(source, Store):
        return source.manifest.cut, source.shards(range(source.manifest.cut.shards))
    budget = Budget.of(SelfComm(), None)
    partition, _, tasks = partition_source(SelfComm(), source, workers, None, Recipe(None, target), budget)
    return partition.cut, (task.build() for task in tasks)
