"""Entries to storage, in any format: each level places many entries at once."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ust_dist.errors import FormatError
from ust_dist.tensor import dictionary, symmetry
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.format import Structure
from ust_dist.tensor.grouping import group
from ust_dist.tensor.levels import Dense, PackInput
from ust_dist.tensor.levels.base import require_positions
from ust_dist.tensor.memory import aligned_empty
from ust_dist.tensor.parser import parse
from ust_dist.tensor.storage import Storage
from ust_dist.tensor.types import Array, index_type
from ust_dist.threads import in_order, spans

_DICTIONARY_LIMIT = 1 << 16
_NARROWED_AT_ONCE = 1 << 16


Window = tuple[range, slice] | None
"""A run of rows with its entries, or None for the whole tensor."""


def pack(entries: Entries, structure: Structure) -> Storage:
    """Returns the entries stored in a format. They must hold no duplicates."""
    if not structure.symmetric:
        return pack_stored(entries, structure)
    upper, images = symmetry.upper_triangle(entries, only_pattern=structure.only_pattern)
    storage = pack_stored(upper, structure)
    if symmetry.same_bits(upper.values, images):
        return storage
    packed_images = pack_stored(replace(upper, values=images), structure).arrays["values"]
    return replace(storage, arrays={**storage.arrays, **symmetry.image_arrays(storage.arrays["values"], packed_images)})


def pack_stored(entries: Entries, structure: Structure, kept: Array | None = None) -> Storage:
    """Packs the entries that `kept` marks, or all. A symmetric format is given only the triangle that it stores."""
    if structure.narrow:
        if storage := narrowed(pack_stored(entries, structure.with_plain_values(), kept)):
            return storage
        raise FormatError("The values are not float64 numbers that float32 holds exactly. Leave out `values: narrow`.")
    table = _table(entries.values, kept) if structure.dictionary else None
    padded_table = None if table is None else dictionary.with_zero(table)

    def part(span: slice) -> Entries:
        found = entries.take(span) if kept is None else entries.take(span).take(kept[span])
        return found if padded_table is None else replace(found, values=dictionary.encode(found.values, padded_table))

    if entries.is_canonical and _is_whole_diagonals(structure) and len(entries):
        arrays = _pack_diagonals(entries, structure, part)
    else:
        windows = _windows(entries, structure)
        pieces = in_order(
            lambda window: _pack_window(part(window[1] if window else slice(None)), structure, window), windows
        )
        arrays = _concatenate_windows(pieces, len(windows), structure)
    present = arrays.pop("present")
    nnz = int(np.count_nonzero(present))
    if nnz < len(present):
        arrays["present"] = np.packbits(present)
    if structure.symmetric:
        off_diagonal = np.not_equal(*entries.coords)
        nnz += int(np.count_nonzero(off_diagonal if kept is None else off_diagonal & kept))
    return finish(structure, entries.shape, nnz, arrays, table)


def finish(
    structure: Structure, shape: tuple[int, ...], nnz: int, arrays: dict[str, Array], table: Array | None
) -> Storage:
    """The storage of packed arrays. With a `table`, their values are codes into that table with a zero before it."""
    if table is not None:
        padded_table = dictionary.with_zero(table)
        codes = arrays.pop("values")
        if "present" in arrays:
            table = _table(padded_table)
        else:
            codes -= len(padded_table) - len(table)
        coded = len(table) > 1 or "present" in arrays
        arrays |= {"codes": codes.astype(dictionary.code_type(table), copy=False)} if coded else {}
        arrays["values"] = table
    storage = Storage(structure, shape, nnz, arrays)
    _pull_padding_inside(storage)
    return storage


def narrowed(storage: Storage) -> Storage | None:
    """The same tensor with narrow values, or None unless its plain values are float64 that float32 holds exactly."""
    structure = storage.structure
    values = storage.arrays["values"]
    if storage.dtype != np.float64 or structure.encodes_values or structure.only_pattern:
        return None
    narrow = aligned_empty(values.shape, np.dtype(np.float32))
    for span in (slice(each.start, each.stop) for each in spans(range(len(values)), _NARROWED_AT_ONCE)):
        with np.errstate(all="ignore"):
            narrow[span] = values[span]
        if not symmetry.same_bits(narrow[span].astype(np.float64), values[span]):
            return None
    arrays = {**storage.arrays, "values": np.empty(0), "narrow": narrow}
    return replace(storage, structure=replace(structure, narrow=True), arrays=arrays)


def _is_whole_diagonals(structure: Structure) -> bool:
    if structure.ndim != 2 or len(structure.levels) != 2 or structure.sorting:
        return False
    root, along = structure.levels
    return root.expression.is_diagonal and root.unique and along.full


def _pack_diagonals(entries: Entries, structure: Structure, part: Callable[[slice], Entries]) -> dict[str, Array]:
    """Returns the arrays of a format of whole diagonals.

    Once the diagonals are known, each window of rows can place its own values.
    """
    root, along = (level.expression for level in structure.levels)
    windows = [span for _, span in entries.row_windows()]

    def occurring(span: slice) -> Array:
        diagonal: Array = root.evaluate(part(span).coords)
        return diagonal[group([diagonal])[1]]

    crd = np.unique(np.concatenate(list(in_order(occurring, windows))))
    extent = entries.shape[along.dimension]
    require_positions(len(crd) * extent)
    values = aligned_empty((len(crd) * extent,), part(slice(0)).values.dtype)
    present = np.zeros(len(crd) * extent, bool)
    values.fill(0)

    def place(span: slice) -> None:
        found = part(span)
        diagonal = root.evaluate(found.coords)
        number, one_each = group([diagonal])
        position = (np.searchsorted(crd, diagonal[one_each]) * extent)[number] + found.coords[along.dimension]
        values[position] = found.values
        present[position] = True

    deque(in_order(place, windows), maxlen=0)
    bounds = root.bounds(entries.shape)
    pos0 = _narrow_indices(np.array([0, len(crd)]), len(crd), structure, "pos0")
    crd0 = _narrow_indices(crd, max(bounds.stop, -bounds.start), structure, "crd0")
    return {"pos0": pos0, "crd0": crd0, "values": values, "present": present}


def _windows(entries: Entries, structure: Structure) -> list[Window]:
    root = structure.levels[0] if structure.levels else None
    sorting = structure.sorting
    by_rows = root and type(root) is Dense and root.expression.dimension == 0 and root.expression.operator != "%"
    if not (by_rows and entries.is_canonical and len(entries.shape) > 1 and len(entries)):
        return [None]
    if sorting and sorting.dimension:
        return [None]
    require_positions(entries.shape[0] // structure.block(0))
    return [*entries.row_windows(math.lcm(structure.block(0), sorting.window if sorting else 1))]


def _pack_window(entries: Entries, structure: Structure, window: Window) -> dict[str, Array]:
    """The arrays of a window's entries. Each pos counts from 0, and `present` has a byte for each slot."""
    indices: dict[str, Array] = {}
    coords = list(entries.coords)
    if sorting := structure.sorting:
        span = window[0] if window else range(entries.shape[sorting.dimension])
        require_positions(len(span))
        local = coords[sorting.dimension] - span.start
        order = by_falling_count(np.bincount(local, minlength=len(span)), sorting.window)
        indices["order"] = (order % sorting.window).astype(np.min_scalar_type(sorting.window - 1))
        stored = np.empty_like(order)
        stored[order] = np.arange(span.start, span.stop)
        coords[sorting.dimension] = stored[local]

    position = np.broadcast_to(np.int64(0), len(entries))
    positions = 1
    for depth, level in enumerate(structure.levels):
        bounds = level.expression.bounds(entries.shape)
        coordinate = level.expression.evaluate(coords)
        if window and depth == 0:
            block = structure.block(0)
            position = coordinate - window[0].start // block
            positions = -(-len(window[0]) // block)
            continue
        around = structure.levels[:depth], structure.levels[depth + 1 :]
        packed = level.pack(PackInput(position, positions, coordinate, bounds, coords, entries.shape, *around))
        position = packed.position
        positions = packed.positions
        if packed.pos is not None:
            indices[f"pos{depth}"] = packed.pos
        if packed.crd is not None:
            indices[f"crd{depth}"] = _narrow_indices(
                packed.crd, max(bounds.stop, -bounds.start), structure, f"crd{depth}"
            )

    values = aligned_empty((positions,), entries.values.dtype)
    present = np.full(positions, positions == len(entries))
    if positions > len(entries):
        values.fill(0)
        present[position] = True
    values[position] = entries.values
    return indices | {"values": values, "present": present}


def _concatenate_windows(pieces: Iterator[dict[str, Array]], count: int, structure: Structure) -> dict[str, Array]:
    arrays = next(pieces)
    filled = {name: len(array) for name, array in arrays.items()}
    for done, piece in enumerate(pieces, 2):
        for name, more in piece.items():
            array, start = arrays[name], filled[name]
            more = more[1:] + array[start - 1] if name.startswith("pos") else more
            stop = start + len(more)
            filled[name] = stop
            if stop > len(array):  # room that is never touched takes no memory
                expected = min(stop * count // done * 5 // 4, 64 * stop + (1 << 26)) if done < count else stop
                arrays[name] = aligned_empty((expected,), array.dtype)
                arrays[name][:start] = array[:start]
            arrays[name][start:stop] = more
    arrays = {name: array[: filled[name]] for name, array in arrays.items()}
    for name, array in arrays.items():
        if name.startswith("pos"):
            arrays[name] = _narrow_indices(array, int(array[-1]), structure, name)
    return arrays


def _pull_padding_inside(storage: Storage) -> None:
    """Moves the columns of padding inside the matrix, in a format that stores columns relative to rows.

    This spares kernels a check on every slot.
    """
    if not (storage.structure.relative and storage.structure.levels[-1].single and "present" in storage.arrays):
        return
    for slots, column in storage.edge_columns():
        crd = storage.arrays[f"crd{len(storage.structure.levels) - 1}"][slots]
        moved = crd + (column.clip(0, storage.shape[1] - 1) - column)
        allowed = (moved.astype(crd.dtype) == moved) & (moved > -storage.shape[0])
        crd[allowed] = moved[allowed]


def fits_in_place(storage: Storage, values: Array) -> bool:
    """Whether `with_values` can overwrite the old values, which cannot fail."""
    arrays = storage.arrays
    if storage.structure.encodes_values or "corrections" in arrays or not arrays["values"].flags.writeable:
        return False
    return arrays["images"].flags.writeable if "images" in arrays else _keeps_symmetry(storage, values)


def _keeps_symmetry(storage: Storage, values: Array) -> bool:
    return not storage.structure.symmetric or symmetry.same_bits(
        values[: storage.stored][storage.off_diagonal], values[storage.stored :]
    )


def with_values(storage: Storage, values: Array, in_place: bool = True) -> Storage:
    """The same pattern with new values, given in the order of `entries()`. They may overwrite the old, if allowed.

    Where they no longer fit a dictionary or float32, or are no longer symmetric, the format loses that attribute. If
    its levels then have no room for both triangles, it becomes DCSR.
    """
    structure = storage.structure
    old = storage.arrays["values"]
    if structure.only_pattern:
        return _with_both_triangles(storage, values, in_place and fits_in_place(storage, values))
    if not _keeps_symmetry(storage, values):
        entries = replace(storage.entries(), values=values).canonical()
        try:
            return pack(entries, replace(structure.with_plain_values(), symmetric=False, widths=()))
        except FormatError:
            return pack(entries, parse("dcsr"))
    values = values[: storage.stored]
    count = storage.slots
    reusable = in_place and old.flags.writeable and not structure.encodes_values
    slots = old if reusable else aligned_empty((count,), old.dtype)
    if not reusable:
        slots.fill(0)
    slots[storage.present(count)] = values
    arrays = dict(storage.with_value_array(slots, as_dictionary=False).arrays)
    if structure.dictionary and (table := dictionary.find_distinct(slots, max(256, len(old)))) is not None:
        coded = len(table) > 1 or "present" in arrays
        arrays |= {"values": table} | ({"codes": dictionary.encode(slots, table)} if coded else {})
    else:
        structure = structure.with_plain_values()
    if reusable:
        return storage
    result = Storage(structure, storage.shape, storage.nnz, arrays)
    return (narrowed(result) if storage.structure.narrow else None) or result


def _with_both_triangles(storage: Storage, values: Array, in_place: bool) -> Storage:
    """As `with_values`, for a symmetric pattern. It gets whole images, into which later values fit as well."""
    upper = values[: storage.stored]
    planes = {"values": upper}
    if (in_place and storage.has_own_images) or not (in_place or _keeps_symmetry(storage, values)):
        planes["images"] = upper.copy()
        planes["images"][storage.off_diagonal] = values[storage.stored :]
    arrays = {
        name: storage.arrays[name] if in_place else aligned_empty((storage.slots,), storage.dtype, np.zeros)
        for name in planes
    }
    for name, plane in planes.items():
        arrays[name][storage.present(storage.slots)] = plane
    return storage if in_place else storage.with_value_array(arrays.pop("values"), as_dictionary=False, **arrays)


def by_falling_count(counts: Array, window: int) -> Array:
    """The coordinates in the order of a sorted format."""
    windows = np.arange(len(counts)) // window
    return np.argsort(windows * (counts.max(initial=0) + 1) - counts, kind="stable")


def _narrow_indices(indices: Array, largest: int, structure: Structure, name: str) -> Array:
    if (width := structure.width(name)) is None:  # an unsigned type is the level's own choice
        return indices if indices.dtype.kind == "u" else indices.astype(index_type(largest))
    narrow = indices.astype(width)
    if (lost := narrow != indices).any():
        raise FormatError(
            f"The {name[:3]} of level {name[3:]} holds {indices[lost][0]:,}, which {width} cannot. Choose a wider type."
        )
    return narrow


def _table(values: Array, kept: Array | None = None) -> Array:
    table = dictionary.find_distinct(values, _DICTIONARY_LIMIT, kept)
    if table is None:
        raise FormatError(f"There are more than {_DICTIONARY_LIMIT:,} distinct values. Leave out `values: dictionary`.")
    return table
