"""The GPU's k-step variants: side x side threads march through an element, with one slice in shared memory."""

from ust_dist.emit import ir
from ust_dist.emit.builder import Builder
from ust_dist.emit.helmholtz.form import ElementArguments, Form, Variant, fluxes, total
from ust_dist.emit.ir import Expr, ExprLike

_THREAD_BYTES = 3 * 9 * 8
"""The most of u that one thread can keep in registers, with as much of w: three fields of order 8 in float64."""


def fits_registers(form: Form) -> bool:
    """Whether a thread can hold its column of points for all the fields without spilling."""
    return form.fields * form.side * form.dtype.itemsize <= _THREAD_BYTES


def lower(form: Form, variant: Variant) -> ir.Kernel:
    """Returns the element kernel of a k-step variant.

    Threads past the last element repeat its reads, reach every barrier, and store nothing.
    """
    side = form.side
    plane = form.side**2
    fields = form.fields
    pitch = side + (variant.family == "k_step_padded")
    threads = variant.elements * plane
    b = Builder(threads, threads)
    arrays = ElementArguments(b, form)
    span = range(side)
    D = b.allocate("shared_D", form.dtype, side * pitch, "shared")
    u, r, s = (b.allocate(f"slice_{n}", form.dtype, variant.elements * fields * side * pitch, "shared") for n in "urs")
    i = b.let("i", b.lane % side)
    j = b.let("j", b.lane // side % side)
    own = b.let("own", b.lane // plane)
    with b.when(b.lane < plane):
        b.assign(D[j * pitch + i], arrays.D[b.lane])

    def at(field: Expr, row: ExprLike, column: ExprLike) -> Expr:
        return ((own * fields + field) * side + row) * pitch + column

    with b.loop("task", 0, arrays.tasks(variant), role="parallel") as task:
        wanted = b.let("wanted", arrays.first + task * variant.elements + own)
        element = b.let("element", ir.minimum(wanted, arrays.stop - 1))
        column_u, column_w = (b.allocate(name, form.dtype, fields * side) for name in ("column_u", "column_w"))
        with b.loop("k", 0, side, role="unrolled") as k:
            node = arrays.node(element, k * plane + b.lane % plane)
            with b.loop("field", 0, fields, role="unrolled") as field:
                b.assign(column_u[field * side + k], arrays.gather(node, field))
                b.assign(column_w[field * side + k], 0)
        column = arrays.column(element, i, j)
        with b.loop("k", 0, side, role="unrolled") as k:
            factors = arrays.column_factors(element, column, k, k * plane + b.lane % plane)
            with b.loop("field", 0, fields, role="unrolled") as field:
                b.assign(u[at(field, j, i)], column_u[field * side + k])
            b.barrier()
            with b.loop("field", 0, fields, role="unrolled") as field:
                gradient = [
                    b.let("ur", total([D[i * pitch + m] * u[at(field, j, m)] for m in span])),
                    b.let("us", total([D[j * pitch + m] * u[at(field, m, i)] for m in span])),
                    b.let("ut", total([D[k * pitch + m] * column_u[field * side + m] for m in span])),
                ]
                along_r, along_s, along_t = fluxes(factors, gradient)
                b.assign(r[at(field, j, i)], along_r)
                b.assign(s[at(field, j, i)], along_s)
                flux = b.let("flux", along_t)
                with b.loop("m", 0, side, role="unrolled") as m:
                    b.add(column_w[field * side + m], D[k * pitch + m] * flux)
            b.barrier()
            with b.loop("field", 0, fields, role="unrolled") as field:
                b.add(column_w[field * side + k], total([D[i + m * pitch] * r[at(field, j, m)] for m in span]))
                b.add(column_w[field * side + k], total([D[j + m * pitch] * s[at(field, m, i)] for m in span]))
        with b.when(wanted < arrays.stop), b.loop("k", 0, side, role="unrolled") as k:
            node = arrays.node(element, k * plane + b.lane % plane)
            with b.loop("field", 0, fields, role="unrolled") as field:
                arrays.scatter(node, field, column_w[field * side + k])
    return b.finish("helmholtz", str(form), f"Variant: {variant}")
