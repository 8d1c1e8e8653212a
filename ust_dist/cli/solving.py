"""ust-dist solve."""

import json
import math
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

import ust_dist as ud
from ust_dist import stopping
from ust_dist.api.solving import checkpoints_of, failure
from ust_dist.api.timings import Timings
from ust_dist.batch.keys import Check, KeyRole
from ust_dist.cli import journal, options
from ust_dist.cli.measuring import measure
from ust_dist.cli.reading import add_file_flags
from ust_dist.cli.session import open_workers, raise_on_all_processes, run_on_leader
from ust_dist.cli.transfers import (
    DenseArray,
    load_tensor,
    prepare_output,
    read_coordinates,
    read_operand,
    retry_if_lost,
    write_result,
)
from ust_dist.engines.base import Engine
from ust_dist.errors import InputError
from ust_dist.readers.dense import DenseFile, check_dense_name
from ust_dist.shards.outputs import Output
from ust_dist.solvers.methods import METHODS
from ust_dist.solvers.preconditioners.choice import NAMES, PreconditionerChoice
from ust_dist.solvers.settings import SolveSettings
from ust_dist.tensor.types import inexact
from ust_dist.tensor.wording import counted, dimensions

MethodOption = Annotated[str, Option(help=f"auto, {', '.join(METHODS)}."), Check(SolveSettings)]
PreconditionerOption = Annotated[str, Option(help=f"{', '.join(NAMES)}."), Check(PreconditionerChoice)]
RtolOption = Annotated[
    float | None,
    Option(help="The relative residual to stop at. Left out: 1e-8, or 1e-5 in single precision."),
    Check(lambda rtol: SolveSettings(rtol=rtol)),
]
AtolOption = Annotated[
    float, Option(help="Or stop when |b - A x| <= atol."), Check(lambda atol: SolveSettings(atol=atol))
]
DampOption = Annotated[
    float, Option(help="Minimise |b - A x|^2 + damp^2 |x|^2, by lsqr."), Check(lambda damp: SolveSettings(damp=damp))
]
MaxiterOption = Annotated[
    int | None,
    Option(help="Left out: ten times the rows, and at least 1,000."),
    Check(lambda n: SolveSettings(maxiter=n)),
]
RestartOption = Annotated[
    int, Option(help="The length of a cycle of GMRES."), Check(lambda n: SolveSettings(restart=n))
]
DegreeOption = Annotated[
    int | None, Option(min=1, help="Of chebyshev's polynomial (left out: 3), or of amg's smoother (2; on elements 3).")
]
CoordinatesOption = Annotated[
    Path | None, Option(help="For multigrid on elasticity: a row for each node, in A's order."), KeyRole.READS
]
BlockSizeOption = Annotated[
    int | None, Option(min=1, help="The rows of block_jacobi's blocks (left out: 6), or of amg's nodes.")
]
NearNullOption = Annotated[
    Path | None, Option(help="For amg: a column for each vector that A nearly annihilates."), KeyRole.READS
]
PlotOption = Annotated[
    Path | None,
    Option(metavar="FILE.png", parser=Path, help="Draw the convergence."),
    KeyRole.WRITES,
    Check(options.check_plot),
]
CheckpointOption = Annotated[
    Path | None, Option(metavar="DIR", parser=Path, help="Resume from this folder, and save to it."), KeyRole.INCIDENTAL
]
CheckpointEveryOption = Annotated[
    int | None, Option(min=1, metavar="ITERATIONS", help="Save this often."), KeyRole.INCIDENTAL
]
CheckpointSecondsOption = Annotated[
    float | None, Option(min=0.001, help="Save this often. With neither: 600."), KeyRole.INCIDENTAL
]


def _check(option: str, name: str = "amg") -> Check:
    """The check of a preconditioner's option by itself."""
    return Check(lambda value: PreconditionerChoice(name, **{option: value}))


@add_file_flags
def solve(
    matrix: options.MatrixArgument,
    output: options.OutputOption,
    rhs: Annotated[
        Path | None, Option(help="The right-hand side, or a column for each. Left out: A times ones."), KeyRole.READS
    ] = None,
    method: MethodOption = "auto",
    precond: PreconditionerOption = "auto",
    rtol: RtolOption = None,
    atol: AtolOption = 0.0,
    maxiter: MaxiterOption = None,
    x0: Annotated[Path | None, Option(help="The first guess. Left out: zero."), KeyRole.READS] = None,
    null_space: Annotated[
        Path | None,
        Option(help="A column for each vector that A annihilates. The constant is found without this."),
        KeyRole.READS,
    ] = None,
    damp: DampOption = 0.0,
    restart: RestartOption = 30,
    coordinates: CoordinatesOption = None,
    block_size: BlockSizeOption = None,
    degree: DegreeOption = None,
    near_null: NearNullOption = None,
    fields: Annotated[
        Path | None, Option(help="For schur: 0 in the first field's rows, and 1 in the second's."), KeyRole.READS
    ] = None,
    coarsening: Annotated[
        str | None, Option(help="For multigrid: aggregation or classical."), _check("coarsening")
    ] = None,
    smoother: Annotated[str | None, Option(help="For multigrid: chebyshev or ilu."), _check("smoother")] = None,
    overlap: Annotated[int | None, Option(min=1, help="For schwarz: the layers of overlap. Left out: 2.")] = None,
    subdomain: Annotated[str | None, Option(help="For schwarz: ilu or lu."), _check("subdomain", "schwarz")] = None,
    plot: PlotOption = None,
    checkpoint: CheckpointOption = None,
    checkpoint_every: CheckpointEveryOption = None,
    checkpoint_seconds: CheckpointSecondsOption = None,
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
    """Solve A x = b, or minimise |b - A x|. The best iterate is written even if the solve does not converge.

    With --checkpoint, SIGUSR1 or SIGTERM makes it save and exit with status 75, and the same command resumes.
    """
    with (
        stopping.catching() if checkpoint else nullcontext(),
        open_workers(engine, count, device, scheduler) as pool,
        measure(pool, wanted=timings) as measured,
    ):
        checkpoints = checkpoints_of(checkpoint, checkpoint_every, checkpoint_seconds)
        SolveSettings(method, rtol, maxiter, restart, checkpoints, atol, damp)
        choices = (block_size, degree, coarsening, smoother, overlap, subdomain)
        PreconditionerChoice(precond, *choices, near_null is not None, fields is not None)
        check_dense_name(output)
        inputs = (matrix, rhs, x0, near_null, null_space, coordinates, fields)
        target = prepare_output(pool, output, inputs, checkpoint, overwrite=overwrite)
        picture = prepare_plot(pool, plot, inputs, checkpoint, overwrite=overwrite)
        with raise_on_all_processes(pool):
            rhs_file = DenseFile(rhs) if rhs else None
            x0_file = DenseFile(x0) if x0 else None
            near_null_file = DenseFile(near_null) if near_null else None
            null_space_file = DenseFile(null_space) if null_space else None
            fields_file = DenseFile(fields) if fields else None
            coordinates_file = DenseFile(coordinates) if coordinates else None
        with load_tensor(matrix, pool, device, hints, deterministic=deterministic, checked=checked) as A:
            if A.ndim < 2:
                raise InputError(f"A solve needs a matrix, but the tensor is {dimensions(A.shape)}.")
            check_dense_name(output, max(A.ndim - 1, len(rhs_file.shape) if rhs_file else 0))

            def solve_and_write() -> ud.Solution:
                b = read_along(A, pool, rhs_file, side=0)
                guess = read_along(A, pool, x0_file, side=1)
                vectors = read_along(A, pool, near_null_file, side=0)
                null_vectors = read_along(A, pool, null_space_file, side=1)
                if b is None:
                    b = _multiply_by_ones(A, pool)
                with journal.phase("solve"):
                    found = ud.solve(
                        A,
                        b,
                        method=method,
                        precond=precond,
                        rtol=rtol,
                        atol=atol,
                        maxiter=maxiter,
                        x0=guess,
                        null_space=null_vectors,
                        damp=damp,
                        restart=restart,
                        block_size=block_size,
                        degree=degree,
                        near_null=vectors,
                        coordinates=read_coordinates(A, pool, coordinates_file),
                        fields=read_along(A, pool, fields_file, side=0),
                        coarsening=coarsening,
                        smoother=smoother,
                        overlap=overlap,
                        subdomain=subdomain,
                        check=False,
                        checkpoint=checkpoint,
                        checkpoint_every=checkpoint_every,
                        checkpoint_seconds=checkpoint_seconds,
                    )
                note_solution(found)
                write_result(pool, target, found.x)
                return found

            solution = retry_if_lost(solve_and_write)
        draw_convergence(pool, picture, Path(matrix).name or matrix, solution)
    report_outcome(pool, solution, str(rhs or "A times a vector of ones"), output, plot, measured, as_json=as_json)


def _multiply_by_ones(A: ud.DistTensor, pool: Engine) -> DenseArray:
    """The product of the matrix, or of each matrix of a batch, with a vector of ones."""
    if A.ndim == 2:
        product: DenseArray = A @ read_operand(A, pool, file=None, axis=1, result=())
    else:
        product = (A @ np.ones((A.shape[-1], 1), inexact(A.dtype)))[..., 0]
    return product


def read_along(A: ud.DistTensor, pool: Engine, file: DenseFile | None, side: int) -> DenseArray | None:
    """Reads an array that lies along A's rows (side 0) or columns (side 1), if there is a file.

    An array that does not fit is read whole, for the solve to refuse.
    """
    if file is None:
        return None
    shape = (*A.shape[:-2], A.shape[side - 2])
    fits = file.shape[: len(shape)] == shape
    return read_operand(A, pool, file, A._view.sides[side] if fits else None, ())


def prepare_plot(
    pool: Engine, path: Path | None, inputs: Sequence[object], checkpoint: Path | None, *, overwrite: bool
) -> Output | None:
    if path is None:
        return None
    run_on_leader(pool, lambda: options.check_plot(path))
    return prepare_output(pool, path, inputs, checkpoint, overwrite=overwrite)


def draw_convergence(pool: Engine, picture: Output | None, name: str, solution: ud.Solution) -> None:
    def save(target: Output) -> None:
        from ust_dist.cli import convergence

        with target.writing() as draft:
            convergence.draw(name, solution).savefig(draft, format="png")

    if picture:
        run_on_leader(pool, lambda: save(picture))


def note_solution(solution: ud.Solution) -> None:
    journal.note(**{name: value for name, value in _report(solution).items() if name != "seconds"})


def report_outcome(
    pool: Engine,
    solution: ud.Solution,
    rhs: str,
    output: Path,
    plot: Path | None,
    timings: Timings | None,
    *,
    as_json: bool,
) -> None:
    """Prints the outcome, and raises NotConverged on all ranks if the solve fell short."""
    if pool.leads:
        report = _report(solution) | {"rhs": rhs, "output": str(output)}
        if plot:
            report["plot"] = str(plot)
        if timings is not None:
            report["timings"] = timings.as_dict()
        print(json.dumps(report) if as_json else _summary(solution, report))
    if not solution.converged:
        raise ud.NotConverged(failure(solution))


def _report(solution: ud.Solution) -> dict[str, Any]:
    return {
        "converged": solution.converged,
        "reason": solution.reason,
        "iterations": solution.iterations,
        "residual": solution.residual if math.isfinite(solution.residual) else None,
        "resumed_from": solution.resumed_from,
        "method": solution.method,
        "precond": solution.precond,
        "seconds": solution.seconds,
        "setup_seconds": solution.setup_seconds,
    }


def _summary(solution: ud.Solution, report: dict[str, Any]) -> str:
    verdicts = {"converged": "Converged", "least_squares": "Converged to the least-squares solution"}
    resumed = "" if solution.resumed_from is None else f"Resumed from iteration {solution.resumed_from:,}. "
    systems = f", the worst of {solution.residuals.size:,} systems" if solution.residuals.size > 1 else ""
    excused = solution.reason == "converged" and solution.residual > solution.rtol
    excuse = " That is above rtol, because of rounding, boundary rows or the rows' units." if excused else ""
    return (
        f"{resumed}{verdicts.get(solution.reason, f'Stopped ({solution.reason})')} after "
        f"{counted(solution.iterations, 'iteration')} in {solution.seconds:.3g} s, with a true residual of "
        f"{solution.residual:.2e}{systems}.{excuse}\n"
        f"The method was {solution.method} with {solution.precond}, set up in {solution.setup_seconds:.3g} s.\n"
        f"b is {report['rhs']}; the solution is in {report['output']}."
    )
