"""One tensor's arrays in this process, and reading its entries back."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from ust_dist.errors import FormatError
from ust_dist.tensor import symmetry
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.expressions import recover
from ust_dist.tensor.format import Structure
from ust_dist.tensor.grouping import offsets
from ust_dist.tensor.levels import LevelArrays
from ust_dist.tensor.types import VALUE_TYPES, Array, DType
from ust_dist.threads import spans

VALUE_ARRAYS = ("values", "codes", "narrow", *symmetry.IMAGE_ARRAYS)
"""The arrays that hold values. The others hold the pattern."""
_EDGE_ITEMS = 1 << 12


@dataclass(frozen=True, eq=False)
class Storage:
    """A sparse tensor in one format: its arrays in this process's memory.

    `arrays` has the same names here, in a store and in a kernel:

    pos1, crd1, ...  the arrays of level 1, and so on
    values           one value per slot; under a dictionary, the distinct values
    codes            under a dictionary of more than one value, each slot's index into `values`
    narrow           under narrow values, each slot's as float32; `values` is then empty
    corrections      under a symmetric pattern, what each slot's mirror image adds to the bits of its value
    images           or else the value of each slot's mirror image; with neither, it is the slot's own
    order            in a sorted format, the place in its window that each stored coordinate stands for
    present          one bit per slot, set for entries; absent if there is no padding
    """

    structure: Structure
    shape: tuple[int, ...]
    nnz: int
    arrays: Mapping[str, Array]
    summed_by_default: bool = False
    """For a whole tensor, the mark of the entries that it was packed from."""

    @property
    def dtype(self) -> DType:
        return self.arrays["values"].dtype

    @property
    def nbytes(self) -> int:
        """The bytes that one plain product reads."""
        return sum(array.nbytes for name, array in self.arrays.items() if name != "present")

    @property
    def slots(self) -> int:
        """The places for a value, with the padding."""
        return self.positions(len(self.structure.levels))

    @property
    def has_own_images(self) -> bool:
        """Whether a symmetric block stores `images` or `corrections`, since its two triangles differ in value."""
        return any(name in self.arrays for name in symmetry.IMAGE_ARRAYS)

    def with_value_array(self, values: Array, *, as_dictionary: bool, **images: Array) -> "Storage":
        """The same pattern with another array `values`. It is indexed by the present codes only if `as_dictionary`.

        Mirror images have the same values, unless their `images` or `corrections` are given.
        """
        dropped = symmetry.IMAGE_ARRAYS if as_dictionary else (*symmetry.IMAGE_ARRAYS, "codes", "narrow")
        arrays = {name: array for name, array in self.arrays.items() if name not in dropped} | images
        structure = replace(self.structure, dictionary=as_dictionary, narrow=False)
        other = replace(self, structure=structure, arrays=arrays | {"values": values})
        # These cached properties depend only on the pattern.
        vars(other).update(reach=self.reach, overhanging=self.overhanging)
        return other

    def level_arrays(self, depth: int) -> LevelArrays:
        size = len(self.structure.levels[depth].expression.bounds(self.shape))
        return LevelArrays(size, self.arrays.get(f"pos{depth}"), self.arrays.get(f"crd{depth}"))

    def transposed(self) -> "Storage":
        """Returns the tensor with its last two dimensions swapped. Only the format changes, or the triangles."""
        ndim = len(self.shape)
        if (images := self.slot_images()) is not None:
            return self.with_value_array(images, as_dictionary=False, images=self.arrays["values"])
        if ndim < 2 or self.structure.symmetric:
            return self
        order = (*range(ndim - 2), ndim - 1, ndim - 2)
        return replace(
            self, structure=self.structure.permute_dimensions(order), shape=tuple(self.shape[d] for d in order)
        )

    def user_arrays(self, depth: int) -> LevelArrays:
        levels = self.structure.levels
        return levels[depth].user_arrays(self.level_arrays(depth), levels[:depth], self.shape)

    def positions(self, levels: int) -> int:
        """How many positions the first so many levels lead to."""
        count = 1
        for depth, level in enumerate(self.structure.levels[:levels]):
            count = int(level.first(self.level_arrays(depth), count))
        return count

    def first_slots(self, lead: int) -> Array:
        """Where the slots under each position of level `lead - 1` start, and where the last ones end."""
        bounds = np.arange(self.positions(lead) + 1, dtype=np.int64)
        for depth, level in enumerate(self.structure.levels[lead:], lead):
            bounds = level.first(self.level_arrays(depth), bounds).astype(np.int64, copy=False)
        return bounds

    def present(self, slots: int) -> Array | slice:
        """An index of the slots that are entries."""
        if "present" not in self.arrays:
            return slice(None)
        return np.unpackbits(self.arrays["present"], count=slots).view(bool)

    def slot_values(self) -> Array:
        values = self.arrays["values"]
        if self.structure.narrow:
            return self.arrays["narrow"].astype(self.dtype)
        if "codes" in self.arrays:
            return values[self.arrays["codes"]]
        return np.repeat(values, self.stored) if self.structure.dictionary else values

    def slot_images(self, slots: Array | slice = slice(None)) -> Array | None:
        """The values of some slots' mirror images, or None if those are the slots' own."""
        if "corrections" in self.arrays:
            return symmetry.corrected(self.arrays["values"][slots], self.arrays["corrections"][slots])
        return self.arrays["images"][slots] if "images" in self.arrays else None

    def slot_coords(self, lead: int = 0, outer: range = range(1)) -> tuple[Array, ...]:
        """The coordinates of every slot, or of those under some positions of level `lead - 1`.

        Those of padding may lie outside the shape.
        """
        parent = np.arange(outer.start, outer.stop, dtype=np.int64)
        known = {e: c.astype(np.int64) for e, c in self.structure.enter(lead, parent, self.level_arrays).items()}
        for depth, level in enumerate(self.structure.levels[lead:], lead):
            arrays = self.level_arrays(depth)
            start = level.first(arrays, parent)
            stop = level.first(arrays, parent + 1)
            position = np.arange(start[0], stop[-1], dtype=np.int64) if len(parent) else parent
            if not level.single:
                parent = np.repeat(parent, stop - start)
                known = {expression: np.repeat(known[expression], stop - start) for expression in known}
            coordinate = level.coordinate(arrays, parent, position).astype(np.int64, copy=False)
            if level.sequential and len(position):
                reached = offsets(coordinate + 1)
                coordinate = reached[1:] - 1 - np.repeat(reached[start - position[0]], stop - start)
            known[level.expression] = coordinate
            parent = position
        coords = recover(known)
        if (sorting := self.structure.sorting) and len(parent):
            stored = coords[sorting.dimension]
            place = self.arrays["order"].take(stored, mode="clip").astype(np.int64)
            inside = (stored >= 0) & (stored < self.shape[sorting.dimension])
            coords[sorting.dimension] = np.where(inside, stored // sorting.window * sorting.window + place, stored)
        return tuple(coords[dimension] for dimension in range(len(self.shape)))

    @property
    def stored(self) -> int:
        """The number of slots that are not padding."""
        present = self.arrays.get("present")
        return self.slots if present is None else int(np.bitwise_count(present).sum())

    def stored_entries(self) -> Entries:
        """The slots without the padding, in storage order."""
        slots = Entries(self.slot_coords(), self.slot_values(), self.shape)
        return slots.take(self.present(len(slots)))

    def entry_chunks(self, size: int, every: int = 1) -> Iterator[Entries]:
        """The entries in pieces of about `size` slots, as far as the first level's positions allow.

        With `every`, only a sample is yielded: the pieces that hold each `size * every`-th slot.
        """
        if not self.structure.levels or self.structure.levels[0].sequential:
            yield self.entries()
            return
        first = self.first_slots(1)
        arrays = self.arrays
        bounds = np.unique([*np.searchsorted(first, np.arange(0, first[-1], size)), len(first) - 1]).tolist()
        for start, stop in pairwise(bounds):
            if every > 1 and -int(first[start]) % (size * every) >= first[stop] - first[start]:
                continue
            slots = np.arange(first[start], first[stop])
            values = arrays.get("narrow", arrays["values"])
            if "codes" in arrays:
                index = arrays["codes"][slots]
            else:  # a dictionary without codes has a single value
                index = np.zeros_like(slots) if self.structure.dictionary else slots
            coords = self.slot_coords(1, range(start, stop))
            chunk = Entries(coords, values[index].astype(self.dtype, copy=False), self.shape)
            if "present" in arrays:
                is_entry = arrays["present"][slots >> 3] & (128 >> (slots & 7)) != 0
                chunk = chunk.take(is_entry)
                slots = slots[is_entry]
            yield symmetry.expand_triangle(chunk, self.slot_images(slots)) if self.structure.symmetric else chunk

    def entries(self) -> Entries:
        """The stored entries, and under symmetry their mirror images after them."""
        entries = self.stored_entries()
        if self.structure.symmetric:
            entries = symmetry.expand_triangle(entries, self.slot_images(self.present(self.slots)))
        return replace(entries, summed_by_default=self.summed_by_default)

    @cached_property
    def off_diagonal(self) -> Array:
        """Which of a matrix's stored entries lie off the diagonal."""
        row, column = self.stored_entries().coords
        return np.not_equal(row, column)

    @cached_property
    def reach(self) -> int:
        """The largest distance of a slot's column from its row, in a format that has a level for that."""
        depth = self.structure.distances
        crd = np.zeros(0) if depth is None else self.arrays[f"crd{depth}"]
        return max(-int(crd.min(initial=0)), int(crd.max(initial=0)))

    def edge_columns(self) -> Iterator[tuple[slice, Array]]:
        """Yields the runs of slots that are near enough an edge to cross it, with their columns.

        Only a relative format has any.
        """
        if not self.structure.relative:
            return
        block = self.structure.block(0)
        count = self.positions(1)
        first = self.first_slots(1)
        top = min(count, self.reach // block + 1)
        for edge in (range(top), range(max(top, (self.shape[1] - self.reach) // block - 1), count)):
            for items in spans(edge, _EDGE_ITEMS):
                yield slice(first[items.start], first[items.stop]), self.slot_coords(1, items)[1]

    @cached_property
    def overhanging(self) -> frozenset[int]:
        """The dimensions in which a kernel must check that a slot lies inside the shape."""
        possible = self.structure.overhanging(self.shape)
        inside = all(((column >= 0) & (column < self.shape[1])).all() for _, column in self.edge_columns())
        return possible - {1} if self.structure.relative and inside else possible

    def validate(self) -> None:
        """Make sure that no kernel can index outside its arrays, or write one output from two threads."""
        levels = self.structure.levels
        indices = {f"{name}{depth}" for depth, level in enumerate(levels) for name in level.arrays}
        needed = indices | {"values"} | ({"order"} if self.structure.sorting else set())
        needed |= {"narrow"} if self.structure.narrow else set()
        optional = {"present", "codes"} if self.structure.dictionary else {"present"}
        if self.structure.only_pattern:
            optional.add("images" if "images" in self.arrays else "corrections")
        if not needed <= set(self.arrays) <= needed | optional:
            raise FormatError(f"it has the arrays {sorted(self.arrays)}, but its format needs {sorted(needed)}")
        for name, array in self.arrays.items():
            kinds = "i" if name.startswith("pos") else "iu" if name in indices else "u"
            fits = {
                "values": array.dtype.name in VALUE_TYPES,
                "narrow": array.dtype == np.float32 and self.dtype == np.float64,
                "images": array.dtype == self.dtype,
                "corrections": array.dtype == np.int8 and self.dtype in symmetry.CORRECTED_TYPES,
            }.get(name, array.dtype.kind in kinds)
            if array.ndim != 1 or not array.dtype.isnative or array.dtype == np.uint64 or not fits:
                raise FormatError(f"{name} cannot have the type {array.dtype} and the shape {array.shape}")
        slots = 1
        for depth, level in enumerate(levels):
            try:
                slots = level.validate(self.level_arrays(depth), slots, level.expression.bounds(self.shape))
            except FormatError as error:
                raise FormatError(f"in level {depth}, {error}") from None
        self._validate_slots(slots)
        self._validate_order()

    def _validate_slots(self, slots: int) -> None:
        values = self.arrays.get("narrow", self.arrays["values"])
        codes = self.arrays.get("codes")
        present = self.arrays.get("present")
        if codes is not None and (len(codes) != slots or (slots and codes.max() >= len(values))):
            raise FormatError(f"codes is not {slots:,} indices into the dictionary")
        if codes is None and len(values) != (min(slots, 1) if self.structure.dictionary else slots):
            raise FormatError(f"it has {len(values):,} values for {slots:,} slots")
        for name in symmetry.IMAGE_ARRAYS:
            if name in self.arrays and len(self.arrays[name]) != slots:
                raise FormatError(f"it has {len(self.arrays[name]):,} {name} for {slots:,} slots")
        if present is not None and (present.dtype != np.uint8 or len(present) != -(-slots // 8)):
            raise FormatError(f"present is not one bit for each of {slots:,} slots")
        if not self.stored <= self.nnz <= self.stored * (1 + self.structure.symmetric):
            raise FormatError(f"it holds {self.stored:,} entries, not {self.nnz:,}")
        if self.structure.symmetric and self.shape[0] != self.shape[1]:
            raise FormatError("it is symmetric but not square")

    def _validate_order(self) -> None:
        if sorting := self.structure.sorting:
            order = self.arrays["order"].astype(np.int64)
            stored = np.arange(len(order))
            meant = np.sort(stored // sorting.window * sorting.window + order)
            if len(order) != self.shape[sorting.dimension] or not np.array_equal(meant, stored):
                raise FormatError("order is not a permutation")
