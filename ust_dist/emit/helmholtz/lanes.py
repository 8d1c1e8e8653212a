"""The CPU's variant: each lane of a vector has an element, and D is applied to one line of points at a time."""

from ust_dist.emit import ir
from ust_dist.emit.builder import Builder
from ust_dist.emit.helmholtz import trilinear
from ust_dist.emit.helmholtz.form import ElementArguments, Form, Variant, fluxes
from ust_dist.emit.helmholtz.lines import Derivative, LineAccessor
from ust_dist.emit.ir import Expr, ExprLike


def lower(form: Form, variant: Variant) -> ir.Kernel:
    b = Builder()
    side = form.side
    lanes = form.lanes
    arrays = ElementArguments(b, form)
    plane = side * side
    pitch = plane + 1  # or the points of a line along t would compete for one set of the cache
    cube, ut = (b.allocate(name, form.dtype, side * pitch * lanes) for name in ("cube", "ut"))
    ur, us = (b.allocate(name, form.dtype, plane * lanes) for name in ("ur", "us"))
    forth, back = (Derivative(b, form, arrays.D, transposed).apply for transposed in (False, True))

    def line(array: ir.Buffer, first: ExprLike, step: int) -> LineAccessor:
        return lambda point, lane: array[(first + ir.lift(point) * step) * lanes + lane]

    def prefetch(turn: int, number: Expr, done: Expr) -> None:
        """Emits prefetches of what comes next, an even share with each line of the six contractions.

        `done` counts those lines. The geometry comes just early enough to stay in a small cache, and from two runs by
        turns. Each address is worked out alone, which spaces the requests: back to back they are slower on Zen 3.
        """
        first = number * side
        run = form.points // 2
        if not variant.prefetch:
            return
        for n in range(side if form.geometry == "stored" else 0):
            count = done * side + (9 * form.points // 4 + n)
            place = count // (2 * run) * (2 * run) + count % 2 * run + count % (2 * run) // 2
            b.emit(ir.Prefetch(arrays.G[(group * 6 * form.points + place) * lanes]))
        if arrays.index is not None and turn == 0:
            for n in range(0, side * lanes, 64 // arrays.index.dtype.itemsize):
                b.emit(ir.Prefetch(arrays.index[arrays.place(group + 1, n, first)]))
        # Among nodes, the inside of a line lies together, and its ends lie with their faces.
        point = first + 1 if turn in (2, 4) else first + number % 2 * (side - 1)
        for n in range(lanes if form.index and 1 <= turn <= 4 else 0):
            element = arrays.target(group, n, point, field) if turn < 3 else arrays.read(following, n, point, field)
            b.emit(ir.Prefetch(element))

    groups = (arrays.stop + (lanes - 1)) // lanes
    with (
        b.loop("group", arrays.first // lanes, groups, role="parallel") as group,
        b.loop("field", 0, form.fields) as field,
    ):
        following = b.let("following", ir.minimum(group + 1, groups - 1)) if variant.prefetch and form.index else group
        with b.loop("k", 0, side) as k, b.loop("n", 0, plane) as n, b.loop("e", 0, lanes, role="unrolled") as e:
            b.assign(cube[(k * pitch + n) * lanes + e], arrays.source(group, e, k * plane + n, field))
        with b.loop("n", 0, plane) as n:
            prefetch(0, n, n)
            forth(line(ut, n, pitch), line(cube, n, pitch))
        b.comment("Slice by slice: the rest of the gradient, the geometry, and the divergence within the slice")
        with b.loop("k", 0, side) as k:
            done = plane + k * (4 * side)
            with b.loop("n", 0, side) as n:
                prefetch(1, k * side + n, done + 2 * n)
                forth(line(ur, n * side, 1), line(cube, k * pitch + n * side, 1))
                prefetch(2, k * side + n, done + 2 * n + 1)
                forth(line(us, n, side), line(cube, k * pitch + n, side))
            apply_geometry = _apply_trilinear if form.is_trilinear else _apply_factors
            apply_geometry(arrays, group, k, [line(ur, 0, 1), line(us, 0, 1), line(ut, k * pitch, 1)])
            with b.loop("n", 0, side) as n:
                prefetch(3, k * side + n, done + 2 * side + n)
                back(line(cube, k * pitch + n * side, 1), line(ur, n * side, 1))
            with b.loop("n", 0, side) as n:
                prefetch(4, k * side + n, done + 3 * side + n)
                back(line(cube, k * pitch + n, side), line(us, n, side), add=True)
        with b.loop("n", 0, plane) as n:
            prefetch(5, n, 5 * plane + n)
            back(line(cube, n, pitch), line(ut, n, pitch), add=True)
        if form.index:
            with b.loop("k", 0, side) as k, b.loop("n", 0, plane) as n, b.loop("e", 0, lanes, role="unrolled") as e:
                arrays.store(group, e, k * plane + n, field, cube[(k * pitch + n) * lanes + e])
        else:
            present = b.let("present", ir.minimum(arrays.stop - group * lanes, lanes))
            with b.loop("k", 0, side) as k, b.loop("e", 0, present) as e, b.loop("n", 0, plane) as n:
                arrays.store(group, e, k * plane + n, field, cube[(k * pitch + n) * lanes + e])
    return b.finish("helmholtz", str(form), f"Variant: {variant}")


def _apply_factors(arrays: ElementArguments, group: Expr, k: Expr, parts: list[LineAccessor]) -> None:
    """Emits the product of G with the gradient in slice k, whose three parts it overwrites."""
    b = arrays.b
    plane = arrays.form.side**2
    with b.loop("n", 0, plane) as n, b.loop("e", 0, arrays.form.lanes, role="lanes") as e:
        gradient = [b.let(name, part(n, e)) for name, part in zip("rst", parts, strict=True)]
        for part, flux in zip(parts, fluxes(arrays.factors(group, e, k * plane + n), gradient), strict=True):
            b.assign(part(n, e), flux)


def _apply_trilinear(arrays: ElementArguments, group: Expr, k: Expr, parts: list[LineAccessor]) -> None:
    """As `_apply_factors`, with the geometry computed line by line."""
    b = arrays.b
    side = arrays.form.side
    lanes = arrays.form.lanes
    shared = b.allocate("line", arrays.form.dtype, trilinear.LINE_VALUES * lanes)
    with b.loop("j", 0, side) as j:
        with b.loop("e", 0, lanes, role="lanes") as e:
            for number, value in enumerate(arrays.line_values(group, e, 0, (j, k))):
                b.assign(shared[number * lanes + e], value)
        with b.loop("i", 0, side) as i, b.loop("e", 0, lanes, role="lanes") as e:
            n = j * side + i
            line = [shared[number * lanes + e] for number in range(trilinear.LINE_VALUES)]
            normals, jacobian = trilinear.normals_at(b, line, 0, arrays.coordinate(i))
            weight = arrays.trilinear_weight(group, e, k * side**2 + n, jacobian)
            gradient = [b.let(name, part(n, e)) for name, part in zip("rst", parts, strict=True)]
            for part, flux in zip(parts, trilinear.fluxes_through(b, normals, weight, gradient), strict=True):
                b.assign(part(n, e), flux)
