"""The commands eigsh and svd."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import ust_dist as ud
from ust_dist import stopping
from ust_dist.api import dense_files, spectra
from ust_dist.api.preconditioning import GivenHints
from ust_dist.api.solving import checkpoints_of
from ust_dist.api.timings import Timings
from ust_dist.batch.keys import Check, KeyRole
from ust_dist.cli import journal, options, solving
from ust_dist.cli.measuring import measure
from ust_dist.cli.reading import add_file_flags
from ust_dist.cli.session import open_workers, raise_on_all_processes
from ust_dist.cli.transfers import (
    DenseArray,
    load_tensor,
    prepare_output,
    read_coordinates,
    retry_if_lost,
    write_result,
)
from ust_dist.engines.base import Engine
from ust_dist.errors import InputError
from ust_dist.readers.dense import DenseFile, check_dense_name
from ust_dist.shards.outputs import Output
from ust_dist.solvers.eigen.settings import Spectrum, SpectrumSettings
from ust_dist.solvers.preconditioners.choice import PreconditionerChoice
from ust_dist.tensor.wording import counted

KOption = Annotated[int, Option("--k", "-k", min=1, help="How many values to find.")]
TolOption = Annotated[
    float | None,
    Option(help="The residual to stop at, relative to each value. Left out: 1e-8, or 1e-5 in single precision."),
    Check(lambda tol: SpectrumSettings(1, tol=tol)),
]
MaxiterOption = Annotated[int | None, Option(min=0, help="Left out: ten times the rows, and at least 1,000.")]
ValuesOption = Annotated[
    Path | None,
    Option(metavar="FILE", parser=Path, help="Write the values to this file too."),
    KeyRole.WRITES,
    Check(check_dense_name),
]


@add_file_flags
def eigsh(
    matrix: options.MatrixArgument,
    output: options.OutputOption,
    k: KOption,
    which: Annotated[
        str,
        Option(help="SA for the smallest eigenvalues, or LA for the largest."),
        Check(lambda which: SpectrumSettings(1, which)),
    ],
    mass: Annotated[str | None, Option(metavar="M", help="A store or a matrix file."), KeyRole.READS] = None,
    values: ValuesOption = None,
    tol: TolOption = None,
    maxiter: MaxiterOption = None,
    precond: solving.PreconditionerOption = "auto",
    coordinates: solving.CoordinatesOption = None,
    block_size: solving.BlockSizeOption = None,
    near_null: solving.NearNullOption = None,
    checkpoint: solving.CheckpointOption = None,
    checkpoint_every: solving.CheckpointEveryOption = None,
    checkpoint_seconds: solving.CheckpointSecondsOption = None,
    as_json: options.JsonOption = False,
    overwrite: options.OverwriteOption = False,
    engine: options.EngineOption = None,
    count: options.WorkersOption = None,
    scheduler: options.SchedulerOption = None,
    device: options.DeviceOption = "auto",
    deterministic: options.DeterministicOption = False,
    checked: options.CheckedOption = False,
    timings: options.TimingsOption = False,
    **hints: Any,
) -> None:
    """Find eigenvalues of a symmetric A x = value M x. They are printed, and the output has a column for each vector.

    What was found is written even if it has not converged. The flags that describe a file are for A.
    """
    with ExitStack() as stack:
        stack.enter_context(stopping.catching() if checkpoint else nullcontext())
        pool = stack.enter_context(open_workers(engine, count, device, scheduler))
        measured = stack.enter_context(measure(pool, wanted=timings))
        checkpoints = checkpoints_of(checkpoint, checkpoint_every, checkpoint_seconds)
        settings = SpectrumSettings(k, which, tol, maxiter, checkpoints)
        choice = PreconditionerChoice(precond, block_size, near_null=near_null is not None)
        inputs = (matrix, mass, coordinates, near_null)
        targets = _prepare_outputs(pool, [values, output], inputs, checkpoint, overwrite=overwrite)
        with raise_on_all_processes(pool):
            coordinates_file, near_null_file = (DenseFile(path) if path else None for path in (coordinates, near_null))
        kernels: dict[str, Any] = {"deterministic": deterministic, "checked": checked}
        A = stack.enter_context(load_tensor(matrix, pool, device, hints, **kernels))
        M = stack.enter_context(ud.distribute(mass, engine=pool, device=device, **kernels)) if mass else None

        def find() -> Spectrum:
            points = read_coordinates(A, pool, coordinates_file)
            given = GivenHints(points, solving.read_along(A, pool, near_null_file, side=0))
            return spectra.find_eigenpairs(A, M, choice, given, settings)

        found, seconds = _find_and_write(A, pool, find, targets)
    _report(pool, found, seconds, "eigenvalue", [values, output], measured, as_json=as_json)


@add_file_flags
def svd(
    matrix: options.MatrixArgument,
    output: options.OutputOption,
    k: KOption,
    values: ValuesOption = None,
    right: Annotated[
        Path | None,
        Option(metavar="FILE", parser=Path, help="Write the transpose of Vh, which has a row for each column of A."),
        KeyRole.WRITES,
        Check(check_dense_name),
    ] = None,
    tol: TolOption = None,
    maxiter: MaxiterOption = None,
    checkpoint: solving.CheckpointOption = None,
    checkpoint_every: solving.CheckpointEveryOption = None,
    checkpoint_seconds: solving.CheckpointSecondsOption = None,
    as_json: options.JsonOption = False,
    overwrite: options.OverwriteOption = False,
    engine: options.EngineOption = None,
    count: options.WorkersOption = None,
    scheduler: options.SchedulerOption = None,
    device: options.DeviceOption = "auto",
    deterministic: options.DeterministicOption = False,
    checked: options.CheckedOption = False,
    timings: options.TimingsOption = False,
    **hints: Any,
) -> None:
    """Find the largest singular values. They are printed, and the output is U.

    What was found is written even if it has not converged.
    """
    with ExitStack() as stack:
        stack.enter_context(stopping.catching() if checkpoint else nullcontext())
        pool = stack.enter_context(open_workers(engine, count, device, scheduler))
        measured = stack.enter_context(measure(pool, wanted=timings))
        checkpoints = checkpoints_of(checkpoint, checkpoint_every, checkpoint_seconds)
        settings = SpectrumSettings(k, "LA", tol, maxiter, checkpoints)
        targets = _prepare_outputs(pool, [values, output, right], (matrix,), checkpoint, overwrite=overwrite)
        A = stack.enter_context(load_tensor(matrix, pool, device, hints, deterministic=deterministic, checked=checked))
        found, seconds = _find_and_write(A, pool, lambda: spectra.find_singular_triplets(A, settings), targets)
    _report(pool, found, seconds, "singular value", [values, output, right], measured, as_json=as_json)


def _prepare_outputs(
    pool: Engine, paths: Sequence[Path | None], inputs: Sequence[object], checkpoint: Path | None, *, overwrite: bool
) -> list[Output | None]:
    """Checks the outputs that are named: that of the values, and then one for each block of vectors."""
    named = [path for path in paths if path]
    for path in named:
        check_dense_name(path)
    if len({path.resolve() for path in named}) < len(named):
        raise InputError(f"The outputs need different names, but they are {' and '.join(map(str, named))}.")
    return [prepare_output(pool, path, inputs, checkpoint, overwrite=overwrite) if path else None for path in paths]


def _find_and_write(
    A: ud.DistTensor, pool: Engine, find: Callable[[], Spectrum], targets: Sequence[Output | None]
) -> tuple[Spectrum, float]:
    """Returns what was found, and the seconds that this took. No output is written twice if a worker is lost."""
    waiting = {number: target for number, target in enumerate(targets) if target}

    def attempt() -> tuple[Spectrum, float]:
        began = time.perf_counter()
        with journal.phase("solve"):
            found = A._view.handle.engine.repeat_after_loss(find)
        seconds = time.perf_counter() - began
        journal.note(**_facts(found))
        for number, target in list(waiting.items()):
            write_result(pool, target, _vectors(A, found, side=number - 1) if number else found.values)
            del waiting[number]
        return found, seconds

    return retry_if_lost(attempt)


def _vectors(A: ud.DistTensor, found: Spectrum, side: int) -> DenseArray:
    """Returns the left (0) or right (1) vectors, which stay distributed if they are large."""
    block = ud.DistArray(found.vectors[side], A._view.place(side))
    return block if dense_files.is_large(A, [block.shape], block.dtype) else block.gather()


def _facts(found: Spectrum) -> dict[str, Any]:
    return {
        "converged": bool(found.is_converged.all()),
        "reason": found.reason,
        "iterations": found.iterations,
        "residual": float(found.residuals.max()),
        "resumed_from": found.resumed_from,
        "precond": found.precond,
        "values": found.values.tolist(),
        "residuals": found.residuals.tolist(),
    }


def _report(
    pool: Engine,
    found: Spectrum,
    seconds: float,
    noun: str,
    paths: Sequence[Path | None],
    timings: Timings | None,
    *,
    as_json: bool,
) -> None:
    """Prints the outcome, and raises NotConverged on all ranks if some values fell short."""
    outputs = [str(path) for path in paths if path]
    if pool.leads and as_json:
        measured = {} if timings is None else {"timings": timings.as_dict()}
        print(json.dumps(_facts(found) | {"seconds": seconds, "outputs": outputs} | measured))
    elif pool.leads:
        print(f"{noun.capitalize():>24}  Relative residual")
        for value, residual, is_converged in zip(found.values, found.residuals, found.is_converged, strict=True):
            print(f"{value!s:>24}  {residual:.2e}{'' if is_converged else '  not converged'}")
        resumed = "" if found.resumed_from is None else f"Resumed from iteration {found.resumed_from:,}. "
        took = f"{counted(found.iterations, 'iteration')} in {seconds:.3g} s"
        print(f"{resumed}That took {took}. The result is in {' and '.join(outputs)}.")
    if not found.is_converged.all():
        raise ud.NotConverged(spectra.failure(found, f"{noun}s"))
