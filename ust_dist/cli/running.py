"""ust-dist run: executes a job file's steps, here or inside an allocation."""

import os
import secrets
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import ust_dist
from ust_dist import drafts, launchers, progress, stopping
from ust_dist.batch import reports, script, stamps
from ust_dist.batch.job import Job, JobStep, Task, read_job
from ust_dist.batch.paths import check_paths
from ust_dist.batch.resources import Profile, read_profile
from ust_dist.batch.states import refuse_if_queued
from ust_dist.cli import computing, helmholtz, inspecting, journal, options, scripting, session, solving, spectra
from ust_dist.cli.advice import job_keys, with_flags
from ust_dist.cli.launching import supervise
from ust_dist.engines import mpi
from ust_dist.engines.base import Engine
from ust_dist.engines.selection import LOCAL
from ust_dist.errors import Checkpointed, Error, InputError, NotConverged, OtherProblem
from ust_dist.solvers import checkpoint_folder

COMMANDS: dict[str, Callable[..., None]] = {
    f.__name__: f
    for f in (
        computing.partition,
        computing.matmul,
        solving.solve,
        spectra.eigsh,
        spectra.svd,
        helmholtz.helmholtz,
        inspecting.export,
    )
} | {"script": scripting.script_step}
_CHILD = "UST_DIST_REPORT_TO"
"""Names the folder in which the ranks that a run starts leave these two files for it."""
_STARTED = "started.json"
_REPORT = "report.json"


def open_job(path: Path, copy: Path | None = None, variables: Sequence[str] = (), **flags: object) -> Job:
    """Reads and checks a job file. A flag that is given replaces that key in every step.

    `variables` are written NAME=VALUE, and count for more than the environment's.
    """
    environment = os.environ | dict(variable.partition("=")[::2] for variable in variables)
    return read_job(path, COMMANDS, {name: value for name, value in flags.items() if value}, environment, copy)


def as_flags(**flags: object) -> list[str]:
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items() if value]


def run(
    file: options.JobFileArgument,
    steps: options.StepsOption = None,
    index: Annotated[int | None, Option(min=0, help="Run only this combination of a swept step.")] = None,
    overwrite: options.OverwriteStepsOption = False,
    engine: options.EngineOption = None,
    count: options.WorkersOption = None,
    device: Annotated[str | None, options.device_option("Left out: the job file's, else auto.")] = None,
    timings: options.TimingsOption = False,
    profile: options.ProfileOption = None,
    copy: Annotated[Path | None, Option(hidden=True)] = None,
    record: Annotated[Path | None, Option(hidden=True)] = None,
    variable: Annotated[list[str] | None, Option(hidden=True)] = None,
) -> None:
    """Run a job file's steps, except those that are up to date."""
    flags: dict[str, Any] = {
        "overwrite": overwrite,
        "engine": engine,
        "workers": count,
        "device": device,
        "timings": timings,
    }
    with stopping.catching((signal.SIGUSR1,)), _record_exit_status(record), ExitStack() as stack:
        job = open_job(file, copy, variable or (), **flags)
        chosen = job.select_steps(steps)
        tasks = [task for step in chosen for task in step.tasks if index in (None, task.index)]
        if not tasks:
            raise InputError(f"No step of {file} has a combination {index}. They count from 0.")
        pool = None
        if mpi.launched_ranks() is not None or record:  # the launcher's tasks are the workers of every step
            pool = stack.enter_context(_join_launched_workers(tasks))
            if pool.leads and _CHILD in os.environ:  # all ranks have joined, so all catch SIGUSR1
                stamps.write_json(Path(os.environ[_CHILD], _STARTED), {}, durable=False)
        else:
            refuse_if_queued(job, {task.step for task in tasks})
        session.run_on_leader(pool or LOCAL, lambda: check_paths(job, tasks))
        cluster = Profile() if pool else read_profile(profile)
        _JobRunner(job, pool, cluster, [*as_flags(**flags), *job.variable_flags], record).run_tasks(tasks)


def _join_launched_workers(tasks: Sequence[Task]) -> AbstractContextManager[Engine]:
    """The launcher's tasks, as the workers of all these steps."""
    parallel = [task for task in tasks if "engine" in task.arguments]
    if len({task.cluster for task in parallel}) > 1:
        raise InputError(
            "Under mpiexec or srun all steps share the workers, but these differ in engine. Choose with --step."
        )
    if not parallel:
        return session.open_workers(None, None, "cpu", None)
    first = parallel[0]
    devices = (task.arguments["device"] for task in parallel if task.command != "partition")
    device = next((each for each in devices if each != "cpu"), "cpu")
    return session.open_workers(first.cluster and "dask", None, device, first.arguments["scheduler"])


def _is_first_task() -> bool:
    return os.environ.get("SLURM_PROCID", "0") == "0"


@contextmanager
def _record_exit_status(record: Path | None) -> Iterator[None]:
    """Leaves the exit status for the batch script."""
    status = None
    try:
        yield
        status = 0
    except Error as error:
        status = error.exit_status
        raise
    finally:
        if record and status is not None and _is_first_task():
            Path(f"{record}.exit").write_text(f"{status}\n")


class _JobRunner:
    """The runner of a job's tasks, which skips those that are up to date and writes the report.

    `pool` is the launcher's workers. Without one, each step finds or starts its own.
    """

    def __init__(self, job: Job, pool: Engine | None, profile: Profile, flags: list[str], record: Path | None) -> None:
        self._job = job
        self._pool = pool
        self._profile = profile
        self._flags = flags
        self._engine = pool or LOCAL
        self._has_worked = False
        self._progress = Path(f"{record}.json") if record and self._engine.leads else None

    def run_tasks(self, tasks: Sequence[Task]) -> None:
        began = datetime.now().astimezone()
        entries: list[dict[str, Any]] = []
        try:
            for _, combinations in groupby(tasks, lambda task: task.step):
                self._run_step(combinations, entries)
        finally:
            if self._engine.leads:
                parent = Path(os.environ[_CHILD], _REPORT) if _CHILD in os.environ else None
                path = reports.write_report(self._job, began, ust_dist.__version__, entries, parent)
                if not parent:
                    print(*reports.summary(tasks, entries), f"The report is in {path}.", sep="\n", flush=True)

    def _run_step(self, tasks: Iterable[Task], entries: list[dict[str, Any]]) -> None:
        """Runs a step's tasks. One that does not converge lets the others of its sweep run."""
        unconverged = None
        for task in tasks:
            entry = {"step": task.step, "sweep": task.values, "command": task.command, "status": "failed"}
            entries.append(entry)
            try:
                self._run_task(task, entry)
            except Error as error:
                if keys := job_keys(str(error)):
                    error.args = (f"{error} In a job file, flags are keys of the step, as in {' or '.join(keys)}.",)
                entry.setdefault("error", with_flags(str(error)))
                entry["status"] = reports.STATUSES.get(error.exit_status, "failed")
                if error.exit_status != NotConverged.exit_status:
                    raise
                unconverged = unconverged or error
        if unconverged:
            raise unconverged

    def _run_task(self, task: Task, entry: dict[str, Any]) -> None:
        if session.compute_on_leader(self._engine, lambda: stamps.up_to_date(self._job, task)):
            entry["status"] = "skipped"
            return
        if self._has_worked and session.command_comm(self._engine).any(stopping.requested()):
            raise Checkpointed(f"Stopped by a signal before the step {task.title!r}. Run the job again to go on.")
        self._has_worked = True
        began = time.perf_counter()
        (step,) = self._job.select_steps([task.step])
        try:
            if not self._pool and (launcher := self._choose_launcher(step)):
                self._run_in_ranks(launcher, task, entry)
            else:
                self._run_here(task, entry)
        finally:
            entry["seconds"] = round(time.perf_counter() - began, 3)

    def _run_here(self, task: Task, entry: dict[str, Any]) -> None:
        """Runs a task in this process, and records that it is done."""
        job = self._job
        engine = self._engine
        command = COMMANDS[task.command]
        arguments = dict(task.arguments)
        own_checkpoints = None
        if task.solves and not arguments["checkpoint"]:
            own_checkpoints = stamps.own_checkpoints(job, task)
            arguments["checkpoint"] = own_checkpoints
        entry["settings"] = arguments
        progress_file = reports.ProgressFile(self._progress, task.title)
        progress_file("Starting", 0, None, "")
        stamp = stamps.Stamp(job, task)
        session.run_on_leader(engine, stamp.note_inputs)
        guard = scripting.guard_outputs(job, task, engine) if task.command == "script" else nullcontext()
        try:
            with journal.open_entry(task.title, entry), progress.listening(progress_file), guard:
                if own_checkpoints:
                    self._solve(command, arguments, own_checkpoints)
                elif "engine" in arguments:
                    command(**arguments)
                else:
                    session.run_on_leader(engine, lambda: command(**arguments))
        finally:
            if "iterations" in entry:
                progress_file.write_iteration(entry["iterations"], entry["residual"])
        session.run_on_leader(engine, stamp.write)
        if engine.leads:
            stamps.forget_unfinished(job, task)
        if own_checkpoints and engine.leads:
            for folder in (*own_checkpoints.glob("*/"), own_checkpoints):  # a script's solves may each have one
                if not folder.is_symlink():
                    checkpoint_folder.remove(folder)
        entry["status"] = "done"

    def _solve(self, command: Callable[..., None], arguments: dict[str, Any], checkpoints: Path) -> None:
        """Runs a solve. The job's own checkpoints are set aside if they are of another matrix or right-hand side."""

        def set_aside() -> None:
            aside = checkpoints.rename(checkpoints.with_name(f"{checkpoints.name}.{datetime.now():%Y%m%d-%H%M%S-%f}"))
            print(
                f"The solve starts anew. Its checkpoint was of another problem, and is now in {aside}.", file=sys.stderr
            )

        try:
            command(**arguments)
        except OtherProblem as error:
            if str(checkpoints) not in str(error):  # a script's solve may have a folder of the user's choice
                raise
            session.run_on_leader(self._engine, set_aside)
            command(**arguments)

    def _choose_launcher(self, step: JobStep) -> list[str] | None:
        """What starts the step's workers, if its command cannot do so within this process."""
        nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
        tasks = int(os.environ.get("SLURM_NTASKS", 1))
        arguments = step.tasks[0].arguments
        request = step.request(self._profile, nodes, tasks)
        if "engine" not in arguments or arguments["scheduler"]:
            return None
        if "SLURM_JOB_ID" in os.environ and request.workers > 1:
            return script.srun(request, self._profile)
        if (arguments["count"] or 1) > 1 and not request.dask:
            return session.mpiexec_command(arguments["count"])
        return None

    def _run_in_ranks(self, launcher: list[str], task: Task, entry: dict[str, Any]) -> None:
        """Runs a task in new ranks, and takes its entry from their report."""
        run = [sys.executable, "-m", "ust_dist", "run", str(self._job.path), *self._flags]
        command = [*launcher, *run, f"--step={task.step}", f"--index={task.index}"]
        stamps.make_folder(self._job.folder)
        with drafts.open_draft(self._job.folder / f"ranks-{secrets.token_hex(4)}") as messages:
            stamps.make_folder(messages.path)
            variables = launchers.binding_variables() | script.environment(self._profile) | os.environ
            variables |= {_CHILD: str(messages.path), session.RESTARTED: "1"}
            # From an allocation that asked by task, srun would inherit this and hide each rank's GPU from the others.
            variables.pop("SLURM_GPUS_PER_TASK", None)
            status = supervise(command, variables, lambda: _STARTED in os.listdir(messages.path), solves=task.solves)
            with suppress(OSError, ValueError, LookupError):  # the ranks' own word counts for more than a launcher's
                entry |= stamps.read_json(messages.path / _REPORT)["steps"][0]
                by_name = {name: number for number, name in reports.STATUSES.items()} | {"skipped": 0}
                status = by_name.get(entry["status"], status or 1)
        if status == Checkpointed.exit_status:
            raise Checkpointed(f"Stopped by a signal in the step {task.title!r}. Run the job again to go on.")
        if status and stopping.requested() and "error" not in entry:
            raise Error(f"A signal ended the step {task.title!r} before it could save its work. Run the job again.")
        if status:
            error = Error(f"The step {task.title!r} ended with status {status}.")
            error.exit_status = status if status in (2, 3) else 1
            raise error
