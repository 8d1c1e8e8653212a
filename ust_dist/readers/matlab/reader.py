"""One matrix of a MAT-file, streamed by columns."""

import math
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import numpy as np

from ust_dist import progress
from ust_dist.errors import InputError
from ust_dist.readers import pointers
from ust_dist.readers.access import change_error, damage_error, list_names
from ust_dist.readers.hints import Hints
from ust_dist.readers.matlab import v5, v73
from ust_dist.readers.matlab.variable import LazyArray, Variable
from ust_dist.readers.source import RankRunner, Source, run_serially
from ust_dist.readers.text import TextFile
from ust_dist.tensor.entries import SIZE_LIMIT, Entries
from ust_dist.tensor.types import Array, value_type
from ust_dist.tensor.wording import dimensions

_VERSIONS = {b"\0\1IM": v5, b"\1\0MI": v5, b"\0\2IM": v73, b"\2\0MI": v73}
_HEADER_BYTES = 128


def recognises(head: bytes) -> bool:
    return _version(head) is not None


def read(path: Path, hints: Hints, run_on_ranks: RankRunner = run_serially) -> Source:
    hints.allow(path, "a MATLAB file", "variable")
    if (version := _version(TextFile(path).head)) is None:
        raise change_error(path)
    found = run_on_ranks(lambda rank, ranks: None if rank else version.variables(path))[0]
    by_name = {variable.name: variable for variable in found}
    source = Matlab(path, version, _choose_variable(path, by_name, hints.variable))
    if hints.variable is None and len(by_name) > 1:
        source.remark = f"The matrix is its variable {source.variable.name} (`variable=` chooses another)."
    return source


def _version(head: bytes) -> ModuleType | None:
    return _VERSIONS.get(head[_HEADER_BYTES - 4 : _HEADER_BYTES]) if all(head[:4]) else None


def _choose_variable(path: Path, found: dict[str, Variable], wanted: str | None) -> Variable:
    if not found:
        cure = "Save one as a variable or as a field of a struct; cells and objects are not searched."
        raise InputError(f"{path} holds no numeric matrix. {cure}")
    if wanted is not None:
        if variable := found.get(wanted) or (wanted == "Problem" and found.get("Problem.A")):
            return variable
        names = _list_variables(sorted(found.values(), key=lambda variable: not variable.sparse))
        raise InputError(f"{path} holds no matrix named {wanted!r}. Give `variable=` one of: {names}.")
    candidates = [variable for variable in found.values() if variable.sparse] or list(found.values())
    # The SuiteSparse collection keeps explicit zeros, right-hand sides and more beside Problem.A.
    if "Problem.A" in found and all(variable.name.startswith("Problem.") for variable in candidates):
        return found["Problem.A"]
    if len(candidates) > 1:
        kind = "sparse" if candidates[0].sparse else "dense"
        cure = f"Choose one with `variable=`: {_list_variables(candidates)}."
        raise InputError(f"{path} holds {len(candidates):,} {kind} matrices. {cure}")
    return candidates[0]


def _list_variables(variables: list[Variable]) -> str:
    return list_names(f"{variable.name[:200]} ({dimensions(variable.shape)})" for variable in variables)


class Matlab(Source):
    """One matrix in a MAT-file.

    Every element of a dense matrix is an entry. A file is known to be sound once `chunks` has run to its end.
    """

    def __init__(self, path: Path, version: ModuleType, variable: Variable) -> None:
        self.path = path
        self.variable = variable
        self.shape = variable.shape
        self._arrays = version.arrays
        if not all(0 <= extent < SIZE_LIMIT for extent in self.shape):
            raise self._damage_error(f"the shape {self.shape} is impossible")
        self.dtype = np.dtype(np.int64) if variable.dtype == np.uint64 else value_type(variable.dtype)

    def chunks(self, rows: range) -> Iterator[Entries]:
        with self._arrays(self.path, self.variable) as arrays:
            if arrays.pointers and arrays.rows:
                pieces = self._sparse(arrays.pointers, arrays.rows, arrays.values.length)
            else:
                pieces = self._dense(arrays.values.length)
            for span, coords in pieces:
                yield Entries(coords, self._convert_values(arrays.values.read(span)), self.shape).in_rows(rows)
                progress.report("Reading", span.stop, arrays.values.length, self.path.name)

    def _damage_error(self, cause: str) -> InputError:
        return damage_error(f"{self.path}, variable {self.variable.name}", cause)

    def _convert_values(self, stored: Array) -> Array:
        if stored.dtype.kind == "u" and self.dtype.kind == "i" and stored.max() >= 2**63:
            cause = f"the value {stored.max():,} does not fit int64"
            raise InputError(f"{self.path}, variable {self.variable.name}: {cause}. Save the matrix as double.")
        with np.errstate(all="ignore"):
            values = stored.astype(self.dtype)
            if self.dtype.kind == "i" and (values != stored).any():
                raise self._damage_error(f"its values do not fit its class, {self.variable.dtype}")
        return values

    def _integers(self, numbers: LazyArray, span: range) -> Array:
        if (found := numbers.read(span)).dtype.kind not in "iu":
            raise self._damage_error(f"its pointers or rows are {found.dtype}, not integers")
        return found.astype(np.int64)

    def _dense(self, count: int) -> Iterator[tuple[range, tuple[Array, ...]]]:
        if count != math.prod(self.shape):
            raise self._damage_error(f"it has {count:,} values for a shape of {dimensions(self.shape)}")
        for span in pointers.pieces(range(count)):
            yield span, np.divmod(np.arange(span.start, span.stop), self.shape[0])[::-1]

    def _sparse(self, starts: LazyArray, rows: LazyArray, count: int) -> Iterator[tuple[range, tuple[Array, ...]]]:
        if starts.length != self.shape[1] + 1:
            raise self._damage_error(f"it has {starts.length:,} pointers for {self.shape[1]:,} columns")
        window = self._integers(starts, range(1))
        if window[0]:
            raise self._damage_error(f"the first pointer is {window[0]:,}, not 0")
        for columns in pointers.pieces(range(self.shape[1])):
            window = np.append(window[-1], self._integers(starts, range(columns.start + 1, columns.stop + 1)))
            if fault := pointers.first_fault(window, min(count, rows.length)):
                raise self._damage_error(fault[1])
            for span, owner in pointers.owners(window):
                row = self._integers(rows, span)
                if (bad := pointers.first_outside(row, self.shape[0])) is not None:
                    raise self._damage_error(
                        f"row {int(row[bad]) + 1:,} is outside the {dimensions(self.shape)} matrix"
                    )
                yield span, (row, owner + columns.start)
