"""Finds or starts the workers of a command."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar

from ust_dist import launchers
from ust_dist.cli.display import show_progress
from ust_dist.cli.launching import keep_nccl_on_loopback
from ust_dist.comm.base import Comm
from ust_dist.comm.failures import from_rank_0, raise_on_all_ranks
from ust_dist.devices.selection import choose_gpu_early
from ust_dist.engines import mpi
from ust_dist.engines.base import Engine
from ust_dist.engines.dask.allocation import allocation_cluster, under_srun
from ust_dist.engines.dask.clusters import connect, local_cluster
from ust_dist.engines.selection import LOCAL, open_engine
from ust_dist.errors import EngineError, InputError

command_engine: Engine | None = None
"""The engine of this process's command, for whoever must end the other ranks."""
_open: list[Engine] = []

RESTARTED = "UST_DIST_RESTARTED"

T = TypeVar("T")


@contextmanager
def open_workers(engine: str | None, count: int | None, device: str, scheduler: str | None) -> Iterator[Engine]:
    """Finds or starts the workers that the flags ask for. Within the block, a second call gives the same ones."""
    if _open:
        yield _open[0]
        return
    with _find_workers(engine, count, device, scheduler) as pool:
        _open.append(pool)
        try:
            yield pool
        finally:
            _open.clear()


@contextmanager
def _find_workers(engine: str | None, count: int | None, device: str, scheduler: str | None) -> Iterator[Engine]:
    global command_engine
    if scheduler and engine not in (None, "dask"):
        raise InputError(f"--scheduler names a Dask cluster, which --engine {engine} cannot use.")
    engine = "dask" if scheduler else engine
    launched = mpi.launched_ranks()
    if engine == "dask" and not scheduler and under_srun():
        with allocation_cluster(device) as client, show_progress():
            yield open_engine(client)
        return
    if launched is not None and not (engine == "local" and launched == 1):
        command_engine = mpi.start_world(device)
        if engine not in (None, "mpi"):
            raise InputError(
                f"--engine {engine} under mpiexec or srun would do all the work {command_engine.size} times over."
            )
        if count not in (None, command_engine.size):
            raise InputError(f"--workers is {count}, but the launcher started {command_engine.size} ranks.")
        keep_nccl_on_loopback(command_engine.comm, started_by_us=RESTARTED in os.environ)
    elif engine == "local" and count not in (None, 1):
        raise InputError("The local engine is one process, which uses all cores. For more, give --engine mpi.")
    elif engine == "dask":
        cluster = connect(scheduler, count) if scheduler else local_cluster(count, device)
        with cluster as client, show_progress():
            yield open_engine(client)
        return
    elif count not in (None, 1):
        _restart_under_mpiexec(count or 1)
    else:
        choose_gpu_early(device)
        command_engine = mpi.mpi_engine(mpi.world()) if engine == "mpi" else LOCAL
    with show_progress(leads=command_engine.leads):
        yield command_engine


def mpiexec_command(count: int) -> list[str]:
    if not (launcher := launchers.find_mpiexec()):
        raise EngineError("There is no mpiexec. Load the cluster's MPI module, or on a laptop install ust-dist[mpich].")
    if os.environ.get(RESTARTED):
        raise EngineError(f"{launcher} does not tell its processes their rank. Run the command under it yourself.")
    return [launcher, "-n", str(count)]


def _restart_under_mpiexec(count: int) -> NoReturn:
    command = [*mpiexec_command(count), sys.executable, "-m", "ust_dist", *sys.argv[1:]]
    os.execve(command[0], command, os.environ | launchers.binding_variables() | {RESTARTED: "1"})


def command_comm(engine: Engine) -> Comm:
    """The communicator of the processes that run the command: the ranks, or a Dask client alone."""
    return LOCAL.comm if engine.is_remote else engine.comm


@contextmanager
def raise_on_all_processes(engine: Engine) -> Iterator[None]:
    """Raises in all processes of the command if the block, which must not communicate, fails in one. Collective."""
    with raise_on_all_ranks(command_comm(engine)):
        yield


def run_on_leader(engine: Engine, action: Callable[[], object]) -> None:
    """Runs an action in the leading process alone. If it fails, all processes raise its error."""

    def without_result() -> None:
        action()

    compute_on_leader(engine, without_result)


def run_in_one_process(action: Callable[[], object]) -> None:
    """Runs a command that needs no workers. Under mpiexec or srun, the first rank does it and the others wait."""
    if _open or (mpi.launched_ranks() or 1) == 1:
        with show_progress():
            action()
        return
    with open_workers(None, None, "cpu", None) as pool:
        run_on_leader(pool, action)


def compute_on_leader(engine: Engine, action: Callable[[], T]) -> T:
    """Runs an action in the leading process, and returns its result in all. Nodes may see files differently."""
    return from_rank_0(command_comm(engine), action)
