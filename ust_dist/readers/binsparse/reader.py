"""Binsparse 0.1 in HDF5, streamed level by level. Entries need not be sorted, and repeated ones are summed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ust_dist import progress
from ust_dist.errors import InputError
from ust_dist.readers import hdf5_input, pointers
from ust_dist.readers.access import damage_error, list_names
from ust_dist.readers.binsparse.descriptor import parse
from ust_dist.readers.hints import Hints
from ust_dist.readers.source import Source
from ust_dist.readers.symmetry import SymmetryExpander
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.memory import require_memory
from ust_dist.tensor.types import Array, value_type
from ust_dist.tensor.wording import dimensions

_ATTRIBUTE = "binsparse"
_ROOT = "/"

_PositionRuns = Iterator[tuple[range, list[Array]]]
"""Successive positions in a level, with their coordinates in the dimensions so far."""


def recognises(head: bytes) -> bool:
    return head.startswith(hdf5_input.SIGNATURE)


def read(path: Path, hints: Hints) -> Source:
    hints.allow(path, "a Binsparse file", "variable", "symmetry", "shape", "field")
    with hdf5_input.open_hdf5(path) as file:
        groups = [name for name, item in [(_ROOT, file), *hdf5_input.walk(file)] if _ATTRIBUTE in item.attrs]
    if not groups:
        raise InputError(f"{path} is an HDF5 file that is neither Binsparse nor MATLAB's. Save it as one of those.")
    names = list_names(map(repr, groups))
    if hints.variable is not None:
        if (name := hints.variable.strip("/") or _ROOT) not in groups:
            raise InputError(f"{path} holds no tensor named {hints.variable!r}. Give `variable=` one of: {names}.")
        return Binsparse(path, name, hints)
    if len(groups) > 1 and groups[0] != _ROOT:
        raise InputError(f"{path} holds {len(groups):,} tensors. Choose one with `variable=`: {names}.")
    source = Binsparse(path, groups[0], hints)
    if len(groups) > 1:
        source.remark = "The tensor is that of its root group (`variable=` chooses another)."
    return source


@dataclass(frozen=True)
class _LevelDatasets:
    """The HDF5 datasets of one level. It is dense if it has no indices, and the outermost has no pointers."""

    extents: tuple[int, ...]
    pointers: Any
    indices: tuple[Any, ...]


class Binsparse(Source):
    """A tensor in a Binsparse file. The file is known to be sound only once `chunks` has run to its end."""

    def __init__(self, path: Path, group: str, hints: Hints) -> None:
        self.path = path
        self.group = group
        self._where = str(path) if group == _ROOT else f"{path}, group {group!r}"
        with hdf5_input.open_hdf5(path) as file:
            spelling = str(hdf5_input.attribute(file[group], _ATTRIBUTE))
            self.descriptor = descriptor = parse(self._where, spelling)
            self._type = descriptor.type_of(self._where, "values")
            self._apply(hints)
            self._arrays(file[group])
            if descriptor.fill:
                self._check_fill(file[group])

    def chunks(self, rows: range) -> Iterator[Entries]:
        descriptor = self.descriptor
        expander = SymmetryExpander(self._symmetry, self._claim)
        with hdf5_input.open_hdf5(self.path) as file:
            levels, values = self._arrays(file[self.group])
            pieces: _PositionRuns = iter([(range(1), [])] if descriptor.count else [])
            for level in levels:
                pieces = (self._sparse if level.indices else self._dense)(level, pieces)
            for span, stored in pieces:
                coords = tuple(stored[place] for place in np.argsort(descriptor.order))
                entries = Entries(coords, self._values(values, span), self.shape)
                yield expander.expand(entries, partial(self._entry_error, entries)).in_rows(rows)
                progress.report("Reading", span.stop, descriptor.count, self.path.name)

    def _apply(self, hints: Hints) -> None:
        declared = self.descriptor.shape
        meant = self._type.meant
        self.shape = hints.shape or declared
        self._symmetry = hints.symmetry or self.descriptor.symmetry
        self._claim = "`symmetry=` says" if hints.symmetry else "the structure is"
        if len(self.shape) != len(declared):
            raise InputError(f"{self._where} has {len(declared)} dimensions, but `shape=` gives {len(self.shape)}.")
        if self._symmetry != "general" and self.shape != (self.shape[0],) * 2:
            cause = f"a {self._symmetry} matrix is square, but the shape is {dimensions(self.shape)}"
            raise InputError(f'{self._where}: {cause}. Give `shape=`, or `symmetry="general"`.')
        if hints.field and (hints.field != "real" or meant.kind == "c"):
            cause = f"its values are {meant}, and `field=` can only turn integers or booleans into real numbers"
            raise InputError(f"{self._where}: {cause}. Leave it out.")
        self.dtype = np.dtype(float) if hints.field else value_type(np.int64 if meant == np.uint64 else meant)

    def _entry_error(self, entries: Entries, place: int, message: str) -> InputError:
        return InputError(f"{self._where}, entry {tuple(int(axis[place]) for axis in entries.coords)}: {message}")

    def _array(self, group: Any, name: str, length: int | None) -> Any:
        dataset = hdf5_input.dataset(self.path, group, name)
        kind = self.descriptor.type_of(self._where, name)
        if name != "values" and (kind.iso or kind.meant.kind not in "iu"):
            raise damage_error(self._where, f"{name!r} is not an array of integers")
        booleans = kind.meant.kind == "b" and dataset.dtype.kind in "bi" and dataset.dtype.itemsize == 1
        if dataset.dtype.newbyteorder("=") != kind.stored and not booleans:
            raise damage_error(self._where, f"{name!r} is declared as {kind.stored}, but holds {dataset.dtype}")
        if length is not None and len(dataset) != length:
            raise damage_error(
                self._where, f"{name!r} has {len(dataset):,} numbers, but the descriptor implies {length:,}"
            )
        return dataset

    def _arrays(self, group: Any) -> tuple[list[_LevelDatasets], Any]:
        """The levels and the values, once their lengths are seen to agree."""
        descriptor = self.descriptor
        levels = []
        depth = 0
        positions = 1
        for kind, rank in descriptor.levels:
            extents = tuple(self.shape[dimension] for dimension in descriptor.order[depth : depth + rank])
            if kind == "dense":
                # The declared extent lays out the arrays, so `shape=` can only add empty rows to it.
                if (extent := descriptor.shape[descriptor.order[depth]]) > extents[0]:
                    raise InputError(f"{self._where} stores all {extent:,} of a dimension. Give a larger `shape=`.")
                levels.append(_LevelDatasets((extent,), None, ()))
                positions *= extent
            else:
                starts = self._array(group, f"pointers_to_{depth}", positions + 1) if depth else None
                positions = len(self._array(group, f"indices_{depth}", None))
                if starts is not None and (starts[0] != 0 or starts[-1] != positions):
                    cause = f"the pointers run from {starts[0]:,} to {starts[-1]:,}, not from 0 to {positions:,}"
                    raise damage_error(self._where, cause)
                indices = tuple(self._array(group, f"indices_{n}", positions) for n in range(depth, depth + rank))
                levels.append(_LevelDatasets(extents, starts, indices))
            depth += rank
        if positions != descriptor.count:
            raise damage_error(
                self._where, f"{descriptor.count:,} stored values are declared, but there are {positions:,}"
            )
        if self._type.iso and not levels[-1].indices:
            require_memory(8 * positions, f"{self._where}, dense with one value for {positions:,} entries,")
        length = (1 if self._type.iso else positions) * self._type.parts
        return levels, self._array(group, "values", length if positions or not self._type.iso else None)

    def _check_fill(self, group: Any) -> None:
        fill = hdf5_input.dataset(self.path, group, "fill_value")
        if fill.dtype.kind not in "biuf" or len(fill) not in (1, 2):
            raise damage_error(self._where, "'fill_value' is not one number")
        dense = all(kind == "dense" for kind, _ in self.descriptor.levels)
        if fill[:].any() and not (dense and self.shape == self.descriptor.shape):
            cause = f"its fill value is {', '.join(map(str, fill[:]))}, but what is not stored counts as 0 here"
            raise InputError(f"{self._where}: {cause}. Write it with a fill value of 0, or with none.")

    def _dense(self, level: _LevelDatasets, parents: _PositionRuns) -> _PositionRuns:
        (extent,) = level.extents
        for above, coords in parents:
            for span in pointers.pieces(range(above.start * extent, above.stop * extent)):
                parent, own = np.divmod(np.arange(span.start, span.stop), extent)
                yield span, [*(axis[parent - above.start] for axis in coords), own]

    def _sparse(self, level: _LevelDatasets, parents: _PositionRuns) -> _PositionRuns:
        count = len(level.indices[0])
        for above, coords in parents:
            starts = np.array([0, count]) if level.pointers is None else level.pointers[above.start : above.stop + 1]
            if fault := pointers.first_fault(starts, count):
                raise damage_error(self._where, fault[1])
            for span, parent in pointers.owners(starts.astype(np.int64)):
                own = (self._indices(*pair, span) for pair in zip(level.indices, level.extents, strict=True))
                yield span, [*(axis[parent] for axis in coords), *own]

    def _indices(self, dataset: Any, extent: int, span: range) -> Array:
        given = dataset[span.start : span.stop]
        indices: Array = given.astype(np.int64, copy=False)
        if (bad := pointers.first_outside(indices, extent)) is not None:
            name = dataset.name.rpartition("/")[2]
            cause = f"{name}[{span[bad]}] is {given[bad]:,}, outside the shape {dimensions(self.shape)}"
            raise InputError(f"{self._where}: {cause} (indices count from 0). Correct it, or give `shape=`.")
        return indices

    def _values(self, dataset: Any, span: range) -> Array:
        kind = self._type
        stored = dataset[:] if kind.iso else dataset[span.start * kind.parts : span.stop * kind.parts]
        if kind.meant == np.uint64 and self.dtype == np.int64 and stored.max() >= 2**63:
            raise InputError(f'{self._where}: the value {stored.max():,} does not fit int64. Give `field="real"`.')
        meant = stored != 0 if kind.meant.kind == "b" else stored.astype(kind.stored, copy=False).view(kind.meant)
        values: Array = meant.astype(self.dtype, copy=False)
        return values.repeat(len(span)) if kind.iso else values
