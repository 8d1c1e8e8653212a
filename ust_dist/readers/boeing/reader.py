"""Assembled Harwell- and Rutherford-Boeing matrices: column pointers, then all rows, then all values."""

import re
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import cache, partial
from pathlib import Path

import numpy as np

from ust_dist import progress
from ust_dist.errors import InputError
from ust_dist.readers import columns, pointers, text
from ust_dist.readers.boeing import fortran
from ust_dist.readers.boeing.header import LONGEST, Section, parse, size_line
from ust_dist.readers.bounds import coordinates
from ust_dist.readers.columns import Number
from ust_dist.readers.hints import Hints
from ust_dist.readers.source import Source
from ust_dist.readers.symmetry import SymmetryExpander
from ust_dist.readers.text import TextFile
from ust_dist.tensor.entries import SIZE_LIMIT, Entries
from ust_dist.tensor.types import Array

_COMMENT = re.compile(rb"^[ \t]*[%#].*", re.MULTILINE)
_TO_THE_END = 2**63


def recognises(head: bytes) -> bool:
    lines = _COMMENT.sub(b"", b"\n".join(head.splitlines())).splitlines()
    return size_line([line for line in lines if line.strip()]) is not None


def read(path: Path, hints: Hints) -> Source:
    file = TextFile(path, hints.variable)
    allowed = ("field", "symmetry", "index_base", "shape", "entries", *file.own_hints)
    hints.allow(file.name, "a Harwell- or Rutherford-Boeing file", *allowed)
    return Boeing(file, hints)


def _lines(file: TextFile, wanted: range, size: int) -> Generator[tuple[bytes, Array], None, None]:
    """Some of the lines that are neither blank nor comments, in blocks, with their numbers in the file."""
    seen = 0
    with closing(file.blocks(size)) as blocks:
        for block in blocks:
            data = _COMMENT.sub(b"", block.text) if b"%" in block.text or b"#" in block.text else block.text
            chars = np.frombuffer(data, np.uint8)
            bounds = np.append(0, np.flatnonzero(chars == ord("\n")) + 1)
            filled = np.maximum.reduceat(chars, bounds[:-1]) > ord(" ")
            found = np.flatnonzero(filled)
            kept = found[max(wanted.start - seen, 0) : wanted.stop - seen]
            if len(kept):
                first = kept[0]
                stop = kept[-1] + 1
                chars = chars[bounds[first] : bounds[stop]]
                if stop - first > len(kept):
                    chars = chars[np.repeat(filled[first:stop], np.diff(bounds[first : stop + 1]))]
                yield chars.tobytes(), block.first_line + kept
            seen += len(found)
            if seen >= wanted.stop:
                return


@cache
def _warn_of_implied_points(path: Path, decimals: int) -> None:
    text.log.warning(
        "%s has values without a decimal point. As in Fortran, their last %d digits are taken as decimals. "
        'If all values are whole numbers, give `field="integer"`.',
        path,
        decimals,
    )


class Boeing(Source):
    """A matrix in a Harwell- or Rutherford-Boeing file.

    It holds the pointers, and reads rows and values in step. It is known to be sound once `chunks` has ended.
    """

    def __init__(self, file: TextFile, hints: Hints) -> None:
        self.file = file
        start = list(_lines(file, range(LONGEST + 3), text.HEAD_BYTES))
        lines = b"".join(data for data, _ in start).split(b"\n")[:-1]
        self.header = header = parse(file, lines, [int(n) for _, some in start for n in some], hints)
        self.shape = header.shape
        self.dtype = columns.FIELDS[header.field][0]
        self._claim = "`symmetry=` says" if hints.symmetry else f"the type {header.code.upper()} says"
        if header.code[0] == "q" and not hints.field:
            cure = 'To take each as 1, give `field="pattern"`.'
            raise file.line_error(
                header.size_line, f"the type {header.code.upper()} keeps its values elsewhere. {cure}"
            )

    def chunks(self, rows: range) -> Iterator[Entries]:
        header = self.header
        starts = self._pointers()
        kinds = columns.FIELDS[header.field][1]
        expander = SymmetryExpander(header.symmetry, self._claim)
        readers = [self._open_section(header.rows, Number.INDEX)]
        if header.values:
            readers.append(self._open_section(header.values, kinds[0]))
        for span, column in pointers.owners(starts):
            make_error = partial(self._entry_error, header.rows, span.start)
            origin = f"declared on line {header.size_line:,}"
            axes = readers[0].take(len(span)), column + header.base
            coords = coordinates(axes, header.base, self.shape, origin, make_error)
            numbers = readers[-1].take(len(span) * len(kinds))
            values = columns.values_of(header.field, [numbers[n :: len(kinds)] for n in range(len(kinds))], len(span))
            yield expander.expand(Entries(coords, values, self.shape), make_error).in_rows(rows)
            progress.report("Reading", span.stop, header.rows.count, self.file.path.name)
        self._check_end(readers[-1])

    def _open_section(self, section: Section, kind: Number) -> "_SectionReader":
        return _SectionReader(self.file, section, kind, self.header.size_line)

    def _entry_error(self, section: Section, start: int, place: int, message: str) -> InputError:
        line = section.lines[(start + place) // section.format.repeat]
        [(_, numbers)] = _lines(self.file, range(line, line + 1), text.BLOCK_BYTES)
        return self.file.line_error(int(numbers[0]), message)

    def _pointers(self) -> Array:
        header = self.header
        count = self.header.rows.count
        starts = self._open_section(header.pointers, Number.INDEX).take(header.pointers.count)
        make_error = partial(self._entry_error, header.pointers, 0)
        base = int(starts[0])
        if base not in (1, header.base):
            cure = "If the file counts from 0, give `index_base=0`." if base == 0 else "Correct it."
            raise make_error(0, f"the first pointer is {base:,}, not 1. {cure}")
        if fault := pointers.first_fault(starts, SIZE_LIMIT):
            raise make_error(fault[0], f"{fault[1]}, so a column ends before it starts. Correct them.")
        if (found := int(starts[-1]) - base) != count:
            cause = f"the pointers span {found:,} entries, but {count:,} are declared on line {header.size_line:,}."
            raise make_error(len(starts) - 1, f"{cause} If the pointers are right, give `entries={found}`.")
        return starts - base

    def _check_end(self, last: "_SectionReader") -> None:
        """Refuses a file that has too many or too few lines after the matrix.

        A lost or repeated line shifts all later numbers, and may show only in how many lines are left.
        """
        header = self.header
        count = 0
        first = 0
        for numbers in last.rest():
            count += len(numbers)
            first = first or int(numbers[0])
        if last.short_line and not count and self.file.tail[-1:] > b" ":
            cause = "the file ends within the field of its last number, so it seems truncated."
            raise self.file.line_error(last.short_line, f"{cause} Copy it again; if it is whole, end the line.")
        if header.further_lines is None or count in header.further_lines:
            return
        if declared := header.further_lines[0]:
            cause = f"{declared:,} lines of right-hand sides are declared, but {count:,} follow the matrix."
            cure = "If the file is truncated, copy it again; otherwise correct this line."
            raise self.file.line_error(header.cards_line, f"{cause} {cure}")
        cures = {
            "pattern": 'If they are values, give `field="real"`',
            "real": 'If it is complex, give `field="complex"`',
        }
        cure = f"{cures[header.field]}; otherwise remove them." if header.field in cures else "Remove them."
        cause = f"more lines follow the {header.rows.count:,} {header.field} entries declared on line"
        raise self.file.line_error(first, f"{cause} {header.size_line:,}. {cure}")


class _SectionReader:
    """A reader of the numbers of one section, in order."""

    def __init__(self, file: TextFile, section: Section, kind: Number, size_line: int) -> None:
        self.file = file
        self.section = section
        self.kind = kind
        self.size_line = size_line
        self._blocks = _lines(file, range(section.lines.start, _TO_THE_END), text.BLOCK_BYTES)
        self._ready: Array = np.empty(0, np.int64)
        self._unread = section.count
        self._aligned = True
        self._beyond: Array = np.empty(0, np.int64)
        self.short_line = 0
        """The line of the last number, if it alone does not end with its field."""

    def take(self, count: int) -> Array:
        parts = [self._ready]
        held = len(self._ready)
        while held < count:
            parts.append(self._parse_block())
            held += len(parts[-1])
        joined = np.concatenate(parts) if len(parts) > 1 else parts[0]
        self._ready = joined[count:]
        return joined[:count]

    def rest(self) -> Iterator[Array]:
        """The numbers of the lines after the section."""
        if len(self._beyond):
            yield self._beyond
        yield from (numbers for _, numbers in self._blocks)

    def _parse_block(self) -> Array:
        name = self.section.name
        form = self.section.format
        count = self.section.count
        if (block := next(self._blocks, None)) is None:
            cause = f"{count:,} numbers are needed for the {name}, but the file ends after {count - self._unread:,}."
            cure = '; if it has no values, give `field="pattern"`' if name == "values" and self._unread == count else ""
            raise self.file.line_error(self.size_line, f"{cause} If it is truncated, copy it again{cure}.")
        data, numbers = block
        if len(numbers) > (own := form.lines(self._unread)):
            data = data[: len(data) - len(data.split(b"\n", own)[-1])]
            self._beyond = numbers[own:]
        try:
            fields = fortran.read(data, form, self.kind, self._unread)
        except fortran.BadLine as fault:
            cure = 'Give `field="real"`.' if fault.fraction else "Correct it or the header; the file may be truncated."
            raise self.file.line_error(int(numbers[fault.line]), f"among the {name}, {fault}. {cure}") from None
        self._unread -= len(fields.numbers)
        self._aligned &= bool(fields.aligned[: None if self._unread else -1].all())
        if not self._unread and count > 1 and self._aligned and not fields.aligned[-1]:
            self.short_line = int(numbers[own - 1])
        if fields.implied:
            _warn_of_implied_points(self.file.path, form.decimals)
        return fields.numbers
