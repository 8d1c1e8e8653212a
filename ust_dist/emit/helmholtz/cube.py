"""The GPU's variants that hold whole elements in shared memory: with plain sums, or with AMD's matrix cores."""

from collections.abc import Iterator
from contextlib import contextmanager

from ust_dist.emit import ir
from ust_dist.emit.builder import Builder
from ust_dist.emit.helmholtz.form import ElementArguments, Form, Variant, fluxes, total
from ust_dist.emit.ir import Buffer, Expr, ExprLike

_THREADS = 256
_WAVE = 64
_TILE = 16
_DEPTH = 4


def lower(form: Form, variant: Variant) -> ir.Kernel:
    """Returns the element kernel of a cube or matrix-core variant.

    Each thread keeps the geometry of its points in registers while the fields take turns.
    """
    b = Builder(_THREADS, _THREADS)
    side = form.side
    cores = variant.family == "matrix_core"
    arrays = ElementArguments(b, form)
    points = variant.elements * form.points
    steps = (1, side, side * side)
    turns = -(-points // _THREADS)
    D = b.allocate("shared_D", form.dtype, side * side, "shared")
    u, *parts = (b.allocate(f"cube_{name}", form.dtype, points, "shared") for name in "urst")
    with b.when(b.lane < side * side):
        b.assign(D[b.lane], arrays.D[b.lane])

    @contextmanager
    def each_point() -> Iterator[tuple[Expr, Expr, Expr]]:
        """Yields this thread's turn, the point's place in the block, and its element, which may be past the last."""
        with b.loop("turn", 0, turns, role="unrolled") as turn, b.when(turn * _THREADS + b.lane < points):
            n = b.let("n", turn * _THREADS + b.lane)
            yield turn, n, arrays.first + task * variant.elements + n // form.points

    def along(axis: int, source: Buffer, n: Expr, transposed: bool) -> Expr:
        a = b.let("a", n // steps[axis] % side)
        weights = (D[a + m * side if transposed else a * side + m] for m in range(side))
        return total([weight * source[n + (m - a) * steps[axis]] for m, weight in enumerate(weights)])

    with b.loop("task", 0, arrays.tasks(variant), role="parallel") as task:
        held = b.allocate("factors", form.dtype, 6 * turns)
        with each_point() as (turn, n, element):
            present = b.let("element", ir.minimum(element, arrays.stop - 1))
            column = arrays.column(present, n % side, n // side % side)
            factors = arrays.column_factors(present, column, n // steps[2] % side, n % form.points)
            for number, factor in enumerate(factors):
                b.assign(held[turn * 6 + number], factor)
        with b.loop("field", 0, form.fields) as field:
            with each_point() as (_, n, element):
                node = arrays.node(ir.minimum(element, arrays.stop - 1), n % form.points)
                b.assign(u[n], arrays.gather(node, field))
            b.barrier()
            if cores:
                for step, part in zip(steps, parts, strict=True):
                    _on_matrix_cores(b, D, side, points, step, u, part, transposed=False, adds=False)
                b.barrier()
            with each_point() as (turn, n, _):
                found = (part[n] if cores else along(axis, u, n, transposed=False) for axis, part in enumerate(parts))
                gradient = [b.let(name, value) for name, value in zip(("ur", "us", "ut"), found, strict=True)]
                for part, flux in zip(parts, fluxes([held[turn * 6 + m] for m in range(6)], gradient), strict=True):
                    b.assign(part[n], flux)
            b.barrier()
            for step, part in zip(steps, parts, strict=True) if cores else ():
                _on_matrix_cores(b, D, side, points, step, part, u, transposed=True, adds=step > 1)
                b.barrier()
            with each_point() as (_, n, element), b.when(element < arrays.stop):
                value = (
                    u[n] if cores else total([along(axis, part, n, transposed=True) for axis, part in enumerate(parts)])
                )
                arrays.scatter(arrays.node(element, n % form.points), field, value)
    return b.finish("helmholtz", str(form), f"Variant: {variant}")


def _on_matrix_cores(
    b: Builder,
    D: Buffer,
    side: int,
    points: int,
    step: int,
    source: Buffer,
    target: Buffer,
    transposed: bool,
    adds: bool,
) -> None:
    """Emits D, padded to 16 rows, times 16 lines of points at a time, as products of 16 x 4 by 4 x 16.

    Lane l gives A[l % 16, l // 16] and B[l // 16, l % 16], and gets four rows of the result's column l % 16.
    """
    lines = points // side
    across = b.lane % _TILE
    down = b.lane % _WAVE // _TILE
    with b.loop("tile", b.lane // _WAVE, -(-lines // _TILE), _THREADS // _WAVE) as tile:
        line = b.let("line", tile * _TILE + across)
        acc = b.allocate("acc", D.dtype, _DEPTH)
        first = b.let("first", line // step * (step * side) + line % step)

        def point(a: ExprLike) -> Expr:
            return first + ir.lift(a) * step

        with b.loop("n", 0, _DEPTH, role="unrolled") as n:
            b.assign(acc[n], 0)
        with b.loop("base", 0, side, _DEPTH, role="unrolled") as base:
            m = b.let("m", base + down)
            left = ir.select((across < side) & (m < side), D[m * side + across if transposed else across * side + m], 0)
            b.emit(ir.MatrixCore(acc, left, ir.select((line < lines) & (m < side), source[point(m)], 0)))
        with b.loop("n", 0, _DEPTH, role="unrolled") as n:
            a = b.let("a", n * _DEPTH + down if D.dtype.itemsize == 8 else down * _DEPTH + n)
            with b.when(a < side, line < lines):
                b.assign(target[point(a)], target[point(a)] + acc[n] if adds else acc[n])
