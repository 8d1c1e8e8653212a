"""The element kernel on raw arrays, for users who bring their own geometry."""

import threading
from numbers import Integral
from typing import Any

import numpy as np

from ust_dist import timing
from ust_dist.comm.base import SelfComm
from ust_dist.devices.dlpack import is_gpu_array
from ust_dist.elements import tuning
from ust_dist.elements.group import ElementGroup
from ust_dist.elements.quadrature import MOST_ORDER
from ust_dist.emit.helmholtz.form import Form
from ust_dist.errors import InputError
from ust_dist.linalg.plan import Placeholder, Plan
from ust_dist.linalg.vector import to_device
from ust_dist.linalg.worker import Worker, WorkerSettings
from ust_dist.tensor.types import DType


def float_type(dtype: Any) -> DType:
    if dtype not in (np.float32, np.float64, float, "float32", "float64", "f4", "f8"):
        raise InputError(f"Spectral elements are float32 or float64, not {dtype!r}.")
    chosen: DType = np.dtype(dtype)
    return chosen


def check_fields(fields: Any) -> int:
    if not isinstance(fields, Integral) or fields not in (1, 3):
        raise InputError(f"There are kernels for 1 and 3 fields, not for {fields!r}.")
    return int(fields)


class ElementKernel:
    """The kernel `w = Dᵀ (h1 G) D u` on each element's raw arrays, with no sums between elements.

    It runs in this process. Nothing that it does is collective. An element has n points along each side, and its
    arrays are indexed `[t, s, r]`. The arguments are NumPy or GPU arrays, and are copied.

    Args:
        D: The derivative matrix, of the shape `(n, n)` with n from 2 to 16, as from `gll`.
        h1: The coefficient, as a number or of the shape `(elements, n, n, n)`.
        G: The geometric factors g11, g22, g33, g12, g13 and g23, of the shape `(6, elements, n, n, n)`. Their type,
            float32 or float64, is the kernel's.
        device: The device, as in `distribute`.

    Raises:
        Error: If the shapes or types do not fit, or the device is absent.
    """

    def __init__(self, D: Any, h1: Any, G: Any, *, device: str = "auto") -> None:
        self._worker = worker = Worker.open(SelfComm(), WorkerSettings(device))
        given = (worker.device.download(worker.device.adopt(a)) if is_gpu_array(a) else a for a in (D, h1, G))
        D, h1, G = map(np.asarray, given)
        if D.ndim != 2 or D.shape[0] != D.shape[1] or not 2 <= len(D) <= MOST_ORDER + 1:
            raise InputError(f"D must be square, with 2 to {MOST_ORDER + 1} rows, but it has the shape {D.shape}.")
        if G.shape[:1] + G.shape[2:] != (6, *[len(D)] * 3) or h1.shape not in ((), G.shape[1:]):
            raise InputError(
                f"G must have the shape (6, elements, {len(D)}, {len(D)}, {len(D)}), and h1 that without the 6 unless "
                f"it is a number, but they have {G.shape} and {h1.shape}."
            )
        if D.dtype.kind not in "iuf" or h1.dtype.kind not in "iuf":
            raise InputError(f"D and h1 must be real, not {D.dtype} and {h1.dtype}.")
        dtype = float_type(G.dtype)
        self._shape = G.shape[1:]
        self._lock = threading.Lock()
        form = Form(len(D), dtype, dtype, worker.device.kind != "cpu")
        self._group = ElementGroup(
            worker, form, [0, G.shape[1]], D, (h1 * G).reshape(6, G.shape[1], form.points).transpose(1, 0, 2)
        )
        self._plans: dict[tuple[DType, int], Plan] = {}

    def __call__(self, u: Any, out: Any = None) -> Any:
        """Applies the kernel to each element.

        Args:
            u: A real NumPy or GPU array of the shape `(elements, n, n, n)`, or that with a last dimension of fields.
            out: An array of the result's kind, shape and type, which is overwritten. None makes a new one.

        Returns:
            w, of the same kind and shape as `u`, or `out` if that is given.

        Raises:
            Error: If `u` or `out` does not fit.
        """
        with self._worker.device.borrowing(*filter(is_gpu_array, (u, out))):
            found = self._apply(u, out)
        return found if out is None else out

    def _apply(self, u: Any, out: Any) -> Any:
        device = self._worker.device
        on_gpu = is_gpu_array(u)
        u = device.adopt(u) if on_gpu else np.asarray(u)
        if u.shape[:4] != self._shape or len(u.shape) > 5 or u.dtype.kind not in "iuf":
            raise InputError(f"u must be real and of the shape {self._shape}, not {u.dtype} {u.shape}.")
        dtype = float_type(np.result_type(u.dtype, self._group.form.dtype))
        columns = u.shape[4:] or (1,)
        source = to_device(device, u, dtype)
        if out is not None:
            out = device.adopt_for_writing(out) if is_gpu_array(out) else out
            shape_and_type = getattr(out, "shape", None), getattr(out, "dtype", None)
            if is_gpu_array(out) != on_gpu or shape_and_type != (u.shape, dtype):
                raise InputError(f"out must be an array of the same kind as u, {dtype} of the shape {u.shape}.")
            if not (on_gpu or out.flags.writeable):
                raise InputError("out is read-only.")
        w = device.empty(u.shape, dtype) if out is None or not self._takes(out, source) else out
        with self._lock:
            plan = self._plan(dtype, *columns)
            plan.set("u", device.address(source))
            plan.set("w", device.address(w))
            plan()
        found = w if on_gpu else device.download(w)
        if out is None or found is out:
            return found
        if on_gpu:
            device.assign(out, found)
        else:
            out[...] = found
        return found

    def _takes(self, out: Any, source: Any) -> bool:
        """Whether the kernel can write it directly."""
        device = self._worker.device
        if is_gpu_array(out) != (device.kind != "cpu") or to_device(device, out, source.dtype) is not out:
            return False
        return bool(abs(device.address(out) - device.address(source)) >= out.nbytes)

    def _plan(self, dtype: DType, columns: int) -> Plan:
        if (dtype, columns) not in self._plans:
            launches = self._group.bind_all(dtype, columns, u=Placeholder("u"), w=Placeholder("w"))
            self._plans[dtype, columns] = Plan(*launches, kind=timing.PRODUCTS)
        return self._plans[dtype, columns]

    def tune(self, fields: int = 1) -> list[dict[str, Any]]:
        """Checks and times each variant of the kernel, and records the fastest for this kind of hardware.

        Args:
            fields: The number of fields to tune for, 1 or 3.

        Returns:
            A dict for each kernel, with its name as `kernel`, the winner as `variant`, and each variant's time in
                `seconds`. That time is None for a variant that has failed.

        Raises:
            Error: If `fields` is another number, or no variant gives the right result.
        """
        self._plans.clear()
        groups = [self._group] if self._group.count else []
        return tuning.tune(self._worker, groups, check_fields(fields))
