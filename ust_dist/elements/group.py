"""Elements whose geometry has one form, on a device, and the launches of their kernel."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from ust_dist.elements import trilinear
from ust_dist.elements.geometry import trilinear_metric
from ust_dist.emit.helmholtz import element_kernel, fields_fit, variants
from ust_dist.emit.helmholtz.form import Form, Variant
from ust_dist.linalg import records
from ust_dist.linalg.plan import Launch
from ust_dist.linalg.worker import Worker
from ust_dist.tensor.memory import aligned_empty
from ust_dist.tensor.types import Array, DType

FIELDS = 3


def interleave(values: Array, lanes: int, padding: int | Array, dtype: DType) -> Array:
    """Rearranges an array from (elements, ...) to (groups, ..., lanes)."""
    whole = len(values) // lanes
    groups = -(-len(values) // lanes)
    result = aligned_empty((groups, *values.shape[1:], lanes), dtype)
    target = np.moveaxis(result, -1, 1)
    target[:whole] = values[: whole * lanes].reshape(whole, lanes, *values.shape[1:])
    target[whole:] = padding
    target[whole:, : len(values) % lanes] = values[whole * lanes :]
    return result


def _is_mirrored(D: Array) -> bool:
    return bool(np.isfinite(D).all() and abs(D + D[::-1, ::-1]).max() <= 8 * np.finfo(float).eps * abs(D).max())


class ElementGroup:
    """Elements whose geometry has one form, with their arrays on a device."""

    def __init__(self, worker: Worker, form: Form, colours: list[int], D: Array, G: Array, **more: Array) -> None:
        """G is (elements, 6) or (elements, 6, points). Affine geometry has `weights`, and perhaps h1 for each point.

        Trilinear geometry has those and `nodes`, and its G has the rows of `trilinear.packed`.

        `colours` are the bounds of the runs of elements that can be taken side by side.
        """
        form = replace(form, mirrored=not form.gpu and _is_mirrored(D.astype(form.stored).astype(float)))
        self.worker = worker
        self.form = form
        self.count = len(G)
        self._colours = colours
        G = G if form.gpu or G.ndim == 2 else G.transpose(0, 2, 1)
        self.host = {"G": interleave(G, form.lanes, trilinear.IDLE_ROW if form.is_trilinear else 0, form.stored)}
        if form.has_h1:
            self.host["h1"] = interleave(more.pop("h1"), form.lanes, 0, form.stored)
        self.host |= {name: np.ascontiguousarray(array, form.stored) for name, array in {"D": D, **more}.items()}
        self._arrays = {name: worker.device.upload(array) for name, array in self.host.items()}

    def factors(self, elements: Array) -> Array:
        """Returns some elements' geometric factors in double precision, as (6, elements, side, side, side)."""
        form = self.form
        group, lane = np.divmod(elements, self.form.lanes)
        G = self.host["G"][group, ..., lane].astype(float)
        if form.geometry == "stored":
            G = G if form.gpu else G.transpose(0, 2, 1)
        else:
            h1 = self.host["h1"][group, None, :, lane] if "h1" in self.host else 1
            if form.is_trilinear:
                coefficients, scale = trilinear.unpacked(G)
                metric = trilinear_metric(coefficients, self.host["nodes"].astype(float))
                G = metric.reshape(6, len(G), form.points).transpose(1, 0, 2) * scale[:, None, None]
            G = np.atleast_3d(G) * self.host["weights"].ravel() * h1
        factors: Array = G.transpose(1, 0, 2).reshape(6, len(elements), *[form.side] * 3)
        return factors

    def passes(self, dtype: DType, columns: int) -> list[tuple[Form, int]]:
        """Returns the form of each pass over the columns, with its first column.

        Passes take three fields at a time while those last, if the device has room for three.
        """
        form = replace(self.form, dtype=dtype, many_columns=columns > 1)
        triples = columns - columns % FIELDS if fields_fit(replace(form, fields=FIELDS)) else 0
        found = [(replace(form, fields=FIELDS), first) for first in range(0, triples, FIELDS)]
        return found + [(form, first) for first in range(triples, columns)]

    def available_variants(self, form: Form) -> list[Variant]:
        return variants(form, self.worker.device.architecture, self.worker.device.shared_bytes)

    def bind_all(self, dtype: DType, columns: int, **arguments: Any) -> list[Launch]:
        """The launches of all passes over an array with so many columns."""
        return [
            launch
            for form, first in self.passes(dtype, columns)
            for launch in self.bind(form, None, **arguments, columns=columns, first_column=first)
        ]

    def bind(self, form: Form, variant: Variant | None, **arguments: Any) -> list[Launch]:
        """Returns a launch for each colour. With no variant, it takes the one that tuning recorded, or the default."""
        if variant is None:
            name = records.choice(self.worker.device.target, str(form))
            offered = self.available_variants(form)
            variant = next((each for each in offered if str(each) == name), offered[0])
        kernel = element_kernel(form, variant)
        each = variant.elements
        return [
            self.worker.bind(kernel, {**self._arrays, **arguments, "first": first, "stop": stop}, tasks)
            for first, stop in pairwise(self._colours)
            if (tasks := -(-(stop - first) // each))
        ]
