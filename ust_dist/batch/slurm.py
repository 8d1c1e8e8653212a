"""Slurm's commands."""

import os
import re
import shutil
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path

from ust_dist.errors import EngineError, InputError
from ust_dist.launchers import without_allocation

ACTIVE = {
    "PENDING",
    "CONFIGURING",
    "RUNNING",
    "COMPLETING",
    "SUSPENDED",
    "STOPPED",
    "SIGNALING",
    "STAGE_OUT",
    "RESIZING",
    "REQUEUED",
    "REQUEUE_HOLD",
    "REQUEUE_FED",
    "RESV_DEL_HOLD",
}
USUAL_ARRAY_LIMIT = 1001
"""Slurm's default for MaxArraySize."""

_MEMORY = ("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU")
_VARIABLES = {
    "array": ("ARRAY_INX",),
    "bb": ("BURST_BUFFER",),
    "cpu-freq": ("CPU_FREQ_REQ",),
    "cpus-per-task": ("CPUS_PER_GPU",),
    "gpus-per-node": ("GPUS_PER_NODE", "GPUS", "GPUS_PER_SOCKET", "GPUS_PER_TASK", "GPU_BIND"),
    "mem": _MEMORY,
    "mem-per-cpu": _MEMORY,
    "mem-per-gpu": _MEMORY,
    "no-requeue": ("REQUEUE",),
    "requeue": ("REQUEUE", "NO_REQUEUE"),
    "switches": ("REQ_SWITCH",),
    "time": ("TIMELIMIT",),
}
"""The SBATCH_ variables that overrule or contradict a directive. Any other directive's is its name in capitals."""
_ALWAYS_DROPPED = ("WAIT", "ERROR", "ARRAY_INX")


class SlurmError(InputError):
    """The failure of one of Slurm's commands, with what the command said."""


def _run(*command: str, folder: Path | None = None, dropped: Collection[str] = ()) -> str:
    if not shutil.which(command[0]):
        raise EngineError(f"There is no {command[0]} here. Use a login node of the cluster, or `ust-dist run`.")
    variables = {
        name: value
        for name, value in without_allocation(os.environ).items()
        if name not in dropped and not name.startswith(("SQUEUE_", "SINFO_"))  # those could hide jobs or nodes
    }
    result = subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
    )
    if result.returncode:
        raise SlurmError(result.stderr.strip() or f"{command[0]} ended with status {result.returncode}.")
    return result.stdout


def submit(script: Path, after_success: Sequence[str], after_end: Sequence[str]) -> str:
    """Submits a script that waits for these jobs, and returns its job's id. Its log goes beside the script."""
    conditions = [*(f"afterok:{job}" for job in after_success), *(f"afterany:{job}" for job in after_end)]
    dependency = [f"--dependency={','.join(conditions)}", "--kill-on-invalid-dep=yes"] if conditions else []
    dropped = _overruling_variables(os.fsdecode(script.read_bytes()))
    answer = _run("sbatch", "--parsable", *dependency, script.name, folder=script.parent, dropped=dropped)
    return answer.split()[-1].partition(";")[0]


def _overruling_variables(script: str) -> set[str]:
    """The variables that sbatch would prefer to the script's own directives."""
    names = set(_ALWAYS_DROPPED)
    for directive in re.findall(r"^#SBATCH --([a-z-]+)", script, re.MULTILINE):
        names.update(_VARIABLES.get(directive, [directive.upper().replace("-", "_")]))
    return {f"SBATCH_{name}" for name in names}


def _ask(*command: str) -> str:
    """The answer of a command that a site may have left out or closed to its users. It is then empty."""
    try:
        return _run(*command)
    except (SlurmError, EngineError):
        return ""


def read_array_limit() -> int:
    """The most elements that the cluster takes in one job array."""
    limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", _ask("scontrol", "show", "config"))
    if not (limit := min(map(int, limits), default=USUAL_ARRAY_LIMIT)):
        raise InputError("This cluster takes no job arrays, which a sweep needs. Use `ust-dist run` in an allocation.")
    return limit


def read_node_memory(partition: str | None) -> int | None:
    """The bytes of the smallest node in a partition, or in the default one. None if Slurm lists no such node."""
    listing = _ask("sinfo", "--noheader", "--all", "--exact", "--format=%P %m")
    rows = (line.split() for line in listing.splitlines())
    sizes = [
        int(mebibytes) << 20
        for name, mebibytes in rows
        if (name.rstrip("*") in partition.split(",") if partition else name.endswith("*"))
    ]
    return min(filter(None, sizes), default=None)


def read_queue() -> dict[str, tuple[str, str, str]]:
    """The state, reason and name of the user's jobs by id, with those that ended in the last few minutes."""
    listing = _run(
        "squeue", "--noheader", "--array", "--all", "--states=all", f"--user={os.getuid()}", "--format=%i|%T|%r|%j"
    )
    rows = (line.split("|", 3) for line in listing.splitlines())
    return {row[0]: (row[1], row[2], row[3]) for row in rows if len(row) == 4}


def read_accounting(ids: Sequence[str]) -> dict[str, tuple[str, str, str]]:
    """The state, reason and name of jobs by id, from accounting; nothing where the cluster has none."""
    listing = _ask(
        "sacct", "--noheader", "--allocations", "--parsable2", f"--jobs={','.join(ids)}", "--format=JobID,State,JobName"
    )
    rows = (line.split("|", 2) for line in listing.splitlines())
    return {row[0]: (row[1].partition(" ")[0], "None", row[2]) for row in rows if len(row) == 3}


def cancel(ids: Sequence[str]) -> None:
    _run("scancel", *ids)
