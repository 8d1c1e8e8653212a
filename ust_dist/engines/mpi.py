"""The MPI engine: loading MPI and joining the ranks."""

import os
import time
from collections.abc import Callable
from functools import cache
from importlib import metadata
from typing import Any

from ust_dist import launchers
from ust_dist.comm.base import Comm
from ust_dist.devices.selection import choose_gpu_early
from ust_dist.engines.base import Arguments, Engine, T
from ust_dist.errors import DeviceError, EngineError, InputError

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_PATIENCE = 2.0
"""How long a failing rank waits to learn whether all ranks fail, in seconds."""


def launched_ranks() -> int | None:
    """How many ranks a launcher started with this process (0 if it does not say), or None if there is no launcher."""
    if launchers.in_step_shell():
        return None
    for name in _SIZE_VARIABLES:
        if os.environ.get(name, "").isdecimal():
            size = int(os.environ[name])
            return None if size == 1 and name.startswith("SLURM") else size
    return 0 if "PMIX_RANK" in os.environ or "PALS_RANKID" in os.environ else None


@cache
def _avoid_long_addresses() -> None:
    """Has the mpich wheel use libfabric under srun, unless the user has chosen its network module.

    With UCX, MPICH publishes 4,096 bytes for each address, most of them whatever follows it on the heap. Slurm's PMI2
    refuses a piece that has too few zeros to be compressed. An address of libfabric's is a few bytes.
    """
    under_srun = "PMI_JOBID" in os.environ and "MPI_LOCALRANKID" not in os.environ
    if under_srun and "MPI4PY_LIBMPI" not in os.environ and any(metadata.distributions(name="mpich")):
        os.environ.setdefault("MPIR_CVAR_CH4_NETMOD", "ofi")


def load_mpi() -> Any:
    _avoid_long_addresses()
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise EngineError(f"mpi4py cannot be imported ({error}). Install ust-dist[mpi].") from None
    except RuntimeError:
        raise EngineError(
            "mpi4py found no MPI library. Load the cluster's MPI module, or on a laptop install ust-dist[mpich]."
        ) from None
    return MPI


def start_world(device: str) -> "MpiEngine":
    """Starts MPI for a command that computes on this device, and returns the engine of all its ranks."""
    choose_gpu_early(device)
    return mpi_engine(world())


def world() -> Any:
    """COMM_WORLD, after a check that the launcher's processes have found each other."""
    comm = load_mpi().COMM_WORLD
    expected = launched_ranks()
    if expected and comm.size != expected:
        raise EngineError(
            f"{expected} processes were started, but MPI joined only {comm.size}. The launcher does not match the MPI "
            "library: use its own mpiexec, or srun --mpi=pmi2 for MPICH and srun --mpi=pmix for Open MPI."
        )
    return comm


@cache
def _engine_key() -> int:
    key: int = load_mpi().Comm.Create_keyval(delete_fn=lambda comm, key, engine: engine.free())
    return key


class MpiEngine(Engine):
    """The engine of one MPI rank. It sends its messages on duplicates of the user's communicator."""

    def __init__(self, given: Any) -> None:
        from ust_dist.comm.mpi import MpiTransport
        from ust_dist.engines import mpi_exit

        transport = MpiTransport(given.Dup())
        super().__init__(Comm(transport))
        transport.connect(self.comm.watchdog.neighbours)
        self._failures = given.Dup()
        if self.size > 1:
            mpi_exit.watch(self.comm)

    def run(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Tells the other ranks of a device error, such as a full GPU. A warm call has no message that would."""
        try:
            return function(*arguments)
        except DeviceError as error:
            if self.size > 1 and not error.on_all_ranks and not self.comm.watchdog.failure:
                self.comm.watchdog.report_own_error(error)
            raise

    def free(self) -> None:
        """Called when the user frees their communicator. Tensors may still use the copy that carries messages."""
        from ust_dist.engines import mpi_exit

        self._failures.Free()
        mpi_exit.release(self.comm)

    def leave_after_failure(self) -> None:
        """For ranks that have all failed. A launcher may end all of them as soon as one leaves, so they wait."""
        from ust_dist.engines import mpi_exit

        self._failures.Barrier()
        mpi_exit.leave_unchecked()

    def failures(self, message: str, on_all_ranks: bool) -> list[str] | None:
        """For a rank that has failed: every rank's message if all fail now, else None.

        If the error is known to be raised `on_all_ranks`, this waits for them however long they take over their files.
        """
        arrived = self._failures.Ibarrier()
        deadline = time.monotonic() + _PATIENCE
        while not arrived.Test():
            if not on_all_ranks and time.monotonic() > deadline:
                return None
            time.sleep(0.002)
        messages: list[str] = self._failures.allgather(message)
        return messages


def mpi_engine(comm: Any) -> MpiEngine:
    """Collective the first time. The engine lives as long as the user's communicator."""
    mpi = load_mpi()
    if not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise InputError("The engine must be an MPI intracommunicator that this rank belongs to.")
    world()
    if (engine := comm.Get_attr(_engine_key())) is None:
        comm.Set_attr(_engine_key(), engine := MpiEngine(comm))
    assert isinstance(engine, MpiEngine)
    return engine
