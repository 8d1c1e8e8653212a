"""The table of commands. Each is imported only when it is named, so that the rest cost no time at the start."""

from collections.abc import Collection
from importlib import import_module
from typing import Annotated

import typer

import ust_dist

# name: (module, function, the line that --help lists)
COMMANDS = {
    "partition": ("computing", "partition", "Cut a tensor into a store of shards."),
    "matmul": ("computing", "matmul", "Multiply a sparse tensor by a dense array."),
    "solve": ("solving", "solve", "Solve A x = b, or minimise |b - A x|."),
    "eigsh": ("spectra", "eigsh", "Find the smallest or largest eigenvalues of a symmetric matrix."),
    "svd": ("spectra", "svd", "Find the largest singular values."),
    "helmholtz": ("helmholtz", "helmholtz", "Solve -div(h1 grad u) + h2 u = f with spectral elements."),
    "script": ("scripting", "run_script", "Run a Python script of your own on the workers."),
    "info": ("inspecting", "info", "Describe a tensor and its shards."),
    "verify": ("inspecting", "verify", "Check every checksum and index of a store."),
    "export": ("inspecting", "export", "Write a store as one matrix or tensor file."),
    "emit": ("emitting", "emit", "Print the source of a product's kernel."),
    "tune": ("tuning", "tune", "Find the fastest formats and schedules for a store on this hardware."),
    "doctor": ("doctor", "doctor", "Check the compiler, MPI, Dask and GPUs."),
    "run": ("running", "run", "Run a job file here."),
    "submit": ("submitting", "submit", "Submit a job file to Slurm."),
    "status": ("submitting", "status", "Show the submitted jobs."),
    "cancel": ("submitting", "cancel", "Cancel a submitted job."),
    "compile": ("compiling", "compile_job", "Compile a job's kernels ahead of its run."),
}


def application(words: Collection[str] = COMMANDS) -> typer.Typer:
    """Lists every command, and can run those among `words`."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(overview)
    for name, (module, function, summary) in COMMANDS.items():
        command = getattr(import_module(f"ust_dist.cli.{module}"), function) if name in words else lambda: None
        settings = {"allow_interspersed_args": name != "script"}  # the words after a script's name are its own
        app.command(name, short_help=summary, context_settings=settings)(command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ust-dist {ust_dist.__version__}")
        raise typer.Exit


def overview(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Sparse products and solves on HPC clusters, with a generated kernel for each shard."""
