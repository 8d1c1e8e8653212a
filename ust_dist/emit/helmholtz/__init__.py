"""The spectral element's kernel, w = D^T G D u, in a variant for each kind of hardware."""

from functools import lru_cache

from ust_dist.emit import ir
from ust_dist.emit.helmholtz import cube, lanes, slices
from ust_dist.emit.helmholtz.form import Form, Variant

_THREADS = (128, 256)
_MATRIX_CORES = ("gfx90a", "gfx942")
_MATRIX_SIDES = range(4, 13)


@lru_cache(maxsize=256)
def element_kernel(form: Form, variant: Variant) -> ir.Kernel:
    families = {"lanes": lanes, "k_step": slices, "k_step_padded": slices, "cube": cube, "matrix_core": cube}
    kernel: ir.Kernel = families[variant.family].lower(form, variant)
    return kernel


def fields_fit(form: Form) -> bool:
    """Whether the default variant can take all the form's fields in one pass. On a GPU, registers set a limit."""
    return not form.gpu or slices.fits_registers(form)


def variants(form: Form, architecture: str = "", shared_bytes: int = 0) -> list[Variant]:
    """Returns the variants that fit the device. The first is the default, and never the matrix cores'."""
    if not form.gpu:
        return [Variant("lanes", form.lanes, prefetch) for prefetch in (True, False)]
    side = form.side
    steps = ["k_step_padded", "k_step"] if side & (side - 1) == 0 else ["k_step", "k_step_padded"]
    found = [Variant(family, max(1, threads // side**2)) for family in steps for threads in _THREADS]
    cubes = ["cube"]
    if architecture in _MATRIX_CORES and side in _MATRIX_SIDES:
        cubes.append("matrix_core")
    found += (Variant(family, max(1, points // side**3)) for family in cubes for points in (256, 1024))
    return [each for each in dict.fromkeys(found) if _shared_bytes(element_kernel(form, each)) <= shared_bytes]


def _shared_bytes(kernel: ir.Kernel) -> int:
    arrays = [each for each in kernel.body if isinstance(each, ir.Allocate) and each.buffer.space == "shared"]
    return sum(each.length * each.buffer.dtype.itemsize + 64 for each in arrays)  # with room for alignment
