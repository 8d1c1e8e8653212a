"""What srun and mpiexec leave in a process's environment, and what must be set right before MPI starts."""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

MPIEXEC_NODE_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK", "PALS_LOCAL_RANKID")
"""The variables in which each MPI's own launcher gives a process its rank on the node."""

_STEP_VARIABLES = ("SLURM_STEP", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_PTY_", "SLURM_CPU_BIND", "PMI_", "PMIX_")
_USERS_SETTINGS = ("SLURM_CONF", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_MPI_TYPE", "PMIX_MCA_")
_OPEN_MPI_BINDING = ("OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy")
"""The first is for Open MPI 4, and the second for Open MPI 5."""
_OPEN_MPI_MAPPING = ("OMPI_MCA_rmaps_base_mapping_policy", "PRTE_MCA_rmaps_default_mapping_policy")
_BIND = "UST_DIST_BIND_TO_SHARE"


def find_mpiexec() -> str | None:
    """The path of mpiexec. One beside the interpreter comes first, since it belongs to the MPI that mpi4py loads."""
    return shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))


def in_step_shell() -> bool:
    """Whether this process was started by hand in the shell of `srun --pty`, and so is not one of the step's tasks.

    A shell gives each command a process group of its own. The tasks of an srun inside that shell inherit its
    variables, but not its terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ or any(name in os.environ for name in MPIEXEC_NODE_RANKS):
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return str(os.getpgrp()) != os.environ.get("SLURM_TASK_PID")


def leave_step_shell() -> None:
    """In the shell of `srun --pty`, drops the variables of that step, so that only the allocation is left."""
    if in_step_shell():
        for name in _named(os.environ, _STEP_VARIABLES):
            del os.environ[name]
        os.environ["SLURM_OVERLAP"] = "1"  # the shell's step holds the cores, and another would wait for them


def without_allocation(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables without those of the allocation that this process is in, which a new job would inherit."""
    dropped = _named(variables, ("SLURM_", "PMI_", "PMIX_")) if "SLURM_JOB_ID" in variables else []
    return {name: value for name, value in variables.items() if name not in dropped}


def _named(variables: Mapping[str, str], prefixes: tuple[str, ...]) -> list[str]:
    return [name for name in variables if name.startswith(prefixes) and not name.startswith(_USERS_SETTINGS)]


def binding_variables() -> dict[str, str]:
    """The variables with which the ranks of an mpiexec share a node's cores, unless the user has chosen a binding.

    Open MPI would bind each of two ranks to a single core.
    """
    chosen = (os.environ.get(name, "") for name in (*_OPEN_MPI_BINDING, *_OPEN_MPI_MAPPING))
    if any(policy.lower() not in ("", ":oversubscribe") for policy in chosen):
        return {}
    return dict.fromkeys(_OPEN_MPI_BINDING, "none") | {_BIND: "1"}


def bind_to_share() -> None:
    """Binds a rank that Open MPI has started with `binding_variables` to its share of the node's cores."""
    wanted = os.environ.pop(_BIND, None)
    if not wanted or "OMPI_COMM_WORLD_LOCAL_SIZE" not in os.environ or not hasattr(os, "sched_setaffinity"):
        return
    rank = int(os.environ["OMPI_COMM_WORLD_LOCAL_RANK"])
    ranks = int(os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"])
    cores = sorted(os.sched_getaffinity(0), key=_position)
    if len(cores) >= ranks:
        os.sched_setaffinity(0, cores[len(cores) * rank // ranks : len(cores) * (rank + 1) // ranks])


def _position(core: int) -> list[int]:
    """A key that sorts a socket's cores together, and a core's hardware threads next to each other."""
    folder = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    files = (folder / "physical_package_id", folder / "core_id")
    return [*(int(file.read_text()) for file in files if file.exists()), core]
