"""A tensor's storage as text, level by level."""

import numpy as np

from ust_dist.tensor.format import dimension_names
from ust_dist.tensor.parser import short_name
from ust_dist.tensor.storage import Storage
from ust_dist.tensor.symmetry import IMAGE_ARRAYS
from ust_dist.tensor.types import Array
from ust_dist.tensor.wording import counted, dimensions, in_bytes

_EDGE = 6
"""How many elements are shown at each end of a long array."""
_BATCHES = 3


def listing(storage: Storage) -> str:
    """Returns a description of the storage, level by level.

    Level arrays appear as `Tensor.pos` and `Tensor.crd` give them. The bytes are those that are kept.
    """
    structure = storage.structure
    arrays = storage.arrays
    names = dimension_names(structure.ndim)
    name = short_name(structure)
    lines = [f"{dimensions(storage.shape)}, {storage.dtype}, {counted(storage.nnz, 'entry', 'entries')}"]
    lines.append(name if name == str(structure) else f"{name} = {structure}")
    for depth, level in enumerate(structure.levels):
        positions = counted(storage.positions(depth + 1), "position")
        lines.append(f"level {depth}, {level.text(names)}, {positions}")
        shown = storage.user_arrays(depth)
        lines += [_line(label, array) for label, array in (("pos", shown.pos), ("crd", shown.crd)) if array is not None]
    if sorting := structure.sorting:
        lines += [f"{names[sorting.dimension]} sorted in windows of {sorting.window}", _line("order", arrays["order"])]
    slots = storage.slots
    unused = slots - storage.stored
    padding = f"{unused:,} of them padding ({unused / slots:.1%})" if unused else ""
    lines.append(f"{counted(slots, 'slot')}, {padding or 'no padding'}")
    if "codes" in arrays:
        lines.append(_line("codes", arrays["codes"]))
    lines.append(_line("table" if structure.dictionary else "values", arrays.get("narrow", arrays["values"])))
    lines += [_line(f"{name} ", arrays[name]) for name in IMAGE_ARRAYS if name in arrays]
    if "present" in arrays:
        lines.append(_line("present", np.unpackbits(arrays["present"], count=slots), "bit"))
    total = sum(array.nbytes for array in arrays.values())
    lines.append(in_bytes(total) + (f", {total / storage.nnz:,.1f} bytes per entry" if storage.nnz else ""))
    return "\n".join(lines)


def _line(label: str, array: Array, type_name: str = "") -> str:
    kind = f"{type_name or array.dtype}[{' x '.join(f'{extent:,}' for extent in array.shape)}]"
    if array.ndim == 1 or not array.size:
        return f"  {label:<8}{kind:<15} {_elements(array.ravel())}".rstrip()
    rows = array.reshape(-1, array.shape[-1])
    batches = [_elements(row) for row in rows[:_BATCHES]]
    if len(rows) > _BATCHES:
        batches.append("...")
    return f"  {label:<8}{kind:<15} " + " | ".join(batches)


def _elements(array: Array) -> str:
    if len(array) > 2 * _EDGE + 4:
        return f"{_elements(array[:_EDGE])} ... {_elements(array[-_EDGE:])}"
    return " ".join(str(item) if isinstance(item, int) else f"{item:.4g}" for item in array.tolist())
