"""A UTF-8 text file, perhaps compressed or in a tarball, as bounded blocks of whole lines."""

import codecs
import io
import logging
import re
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from ust_dist.errors import InputError
from ust_dist.readers.access import open_input
from ust_dist.readers.unpacking import open_contents

log = logging.getLogger("ust_dist")

SHAPE_MARK = b"# ust-dist shape:"
"""Starts the comment in which a tensor file that we have written gives its shape."""
LONGEST_LINE = 2**20
BLOCK_BYTES = 2**20
HEAD_BYTES = 2**12

NumberedLine = tuple[int, bytes]
"""A line's number, counted from 1, and its text."""

_ByteChunks = Generator[tuple[bytes, int], None, None]
_FRACTION = re.compile(rb"[0-9](\.[0-9]*(?:[ed][-+]?[0-9]*)?)?$", re.IGNORECASE)
_SPELLING = bytes.maketrans(b"123456789-", b"000000000+")


@dataclass(frozen=True)
class TextBlock:
    """Some whole lines of a file, each ending in a line feed, and where they were read."""

    text: bytes
    first_line: int
    """Counted from 1 at `origin`."""
    file_position: int
    origin: int = 0
    """The byte at which reading began."""


def quote(text: bytes) -> str:
    """Text from a file, made short and safe to print."""
    return repr(text[:60].decode(errors="replace")) + ("..." if len(text) > 60 else "")


class TextFile:
    """A text file that may be compressed or in a tarball. It is plain if it can be read from the middle."""

    rewrite: Callable[[bytes], bytes] | None = None
    """Turns whole lines of a dialect into as many lines of a table."""

    def __init__(self, path: Path, member: str | None = None) -> None:
        self.path = path
        with open_input(path) as file, open_contents(path, file, member, to_the_end=False) as (stream, self.member):
            self.head = stream.read(HEAD_BYTES)
            self.is_plain = stream is file
            self.size = file.seek(0, io.SEEK_END)
            file.seek(max(self.size - HEAD_BYTES, 0))
            self.tail = file.read() if self.is_plain else b""
        self.name = f"{path} ({self.member})" if self.member else str(path)

    @property
    def own_hints(self) -> tuple[str, ...]:
        """The hints that apply to the file whatever its format."""
        return ("variable",) if self.member else ()

    def line_error(self, line: int, message: str, origin: int = 0) -> InputError:
        """Returns the error for a line that is counted from the byte `origin`."""
        line += sum(block.text.count(b"\n") for block in self.blocks(BLOCK_BYTES, range(origin))) if origin else 0
        return InputError(f"{self.name}, line {line:,}: {message}")

    def lines(self) -> Generator[NumberedLine, None, None]:
        """Yields the lines that are not blank. One at a time is slow, so this is for headers."""
        with closing(self.blocks(HEAD_BYTES)) as blocks:
            for block in blocks:
                yield from (line for line in enumerate(block.text.split(b"\n"), block.first_line) if line[1].strip())

    def blocks(self, size: int, span: range | None = None) -> Generator[TextBlock, None, None]:
        """Yields about `size` bytes at a time. A `span` of a plain file must start and end where lines do."""
        line = 1
        rest = b""
        origin = span.start if span else 0
        utf8 = codecs.getincrementaldecoder("utf-8" if origin else "utf-8-sig")("replace")
        decoder = io.IncrementalNewlineDecoder(utf8, translate=True)
        rewrite = self.rewrite or bytes
        with open_input(self.path) as file, closing(self._pieces(file, size, span)) as pieces:
            for raw, position in pieces:
                piece = decoder.decode(raw, final=not raw).encode()
                end = piece.rfind(b"\n") + 1
                if len(rest) + (piece.find(b"\n") if end else len(piece)) > LONGEST_LINE:
                    cure = "Check that this is a text file with one entry on each line."
                    raise self.line_error(line, f"the line is longer than {LONGEST_LINE:,} bytes. {cure}", origin)
                if not end:
                    rest += piece
                    continue
                text = rest + memoryview(piece)[:end]
                rest = piece[end:]
                yield TextBlock(rewrite(text), line, position, origin)
                line += int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
        if rest:
            yield TextBlock(rewrite(rest + b"\n"), line, position, origin)

    def after_lines(self, byte: int, count: int) -> int:
        """Returns where a plain file goes on once so many line ends have followed `byte`."""
        with open_input(self.path) as file:
            file.seek(byte)
            # Latin-1 has one character for each byte.
            with io.TextIOWrapper(file, "latin-1", newline="") as lines:
                return byte + sum(len(lines.readline(2 * LONGEST_LINE)) for _ in range(count))

    def check_end(self) -> None:
        """Refuses a file that stops within a line, if anything else shows that it was cut short."""
        lines = self.tail.splitlines()[-5:]
        if self.tail[-1:] not in b"0123456789.+-eE" or not lines or re.search(b"[#%]", lines[-1]):
            return
        *above, last = (((found and found[1]) or b"").translate(_SPELLING) for found in map(_FRACTION.search, lines))
        if len(set(above)) == 1 and len(above) > 2 and len(above[-1]) > max(len(last), 4):
            cause = "its last number has fewer digits than those above it"
        elif self.size % HEAD_BYTES == 0:
            cause = "it stops at the end of a disk block"
        else:
            _warn_of_open_end(self.path)
            return
        cure = "Copy or write it again. If it is whole, add a line end."
        raise InputError(f"{self.name} seems truncated: it has no final line end, and {cause}. {cure}")

    def _pieces(self, file: io.BufferedReader, size: int, span: range | None) -> _ByteChunks:
        """Yields the bytes with the file's position after each piece. The last piece is empty."""
        if span is None:
            with open_contents(self.path, file, self.member, to_the_end=True) as (stream, _):
                yield from ((piece, file.tell()) for piece in iter(partial(stream.read, size), b""))
        else:
            file.seek(span.start)
            yield from ((file.read(min(size, span.stop - start)), file.tell()) for start in span[::size])
        yield b"", self.size if span is None else span.stop


@cache
def _warn_of_open_end(path: Path) -> None:
    log.warning("%s has no final line end. If the file was cut short, its last entries are missing or wrong.", path)
