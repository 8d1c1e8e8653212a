"""Reads the examples of a page of the manual, and compares what they print with the output that the page shows."""

import re
from dataclasses import dataclass
from pathlib import Path

from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
OUTPUT = "Output"

_BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```$', re.DOTALL | re.MULTILINE)
_NUMBER = re.compile(r"(?<![\w.])-?\d[\d,]*(?:\.\d*)?(?:e[+-]?\d+)?")
_DURATION = re.compile(r"(?<![\w.])\d[\d,.]* ?(?:ns|µs|us|ms|s)\b")
_DATED_NAME = re.compile(r"\d{8}-\d{6}[-\w]*")


@dataclass(frozen=True)
class Block:
    """A fenced block. `span` is the place of its text in the page."""

    language: str
    title: str | None
    text: str
    span: tuple[int, int]


def blocks(page: Path) -> list[Block]:
    return [Block(*match.groups(), match.span(3)) for match in _BLOCK.finditer(page.read_text())]


def agrees(shown: str, printed: str) -> bool:
    """Whether two outputs are the same, but for what depends on the machine and its load.

    Durations and dated names are not compared. On another kind of CPU the last bits differ, so a residual or an error
    (a number such as 1e-09) may differ by a factor of 30, and the iterations by a tenth.
    """
    shown_lines = _comparable_lines(shown)
    printed_lines = _comparable_lines(printed)
    return len(shown_lines) == len(printed_lines) and all(map(_lines_agree, shown_lines, printed_lines))


def _comparable_lines(output: str) -> list[str]:
    output = _DATED_NAME.sub("DATE", _DURATION.sub("TIME", output))
    return [" ".join(line.split()) for line in output.strip().splitlines()]


def _lines_agree(shown: str, printed: str) -> bool:
    if _NUMBER.sub("0", shown) != _NUMBER.sub("0", printed):
        return False
    pairs = zip(_NUMBER.finditer(shown), _NUMBER.finditer(printed), strict=True)
    return all(_numbers_agree(first, second) for first, second in pairs)


def _numbers_agree(shown: re.Match, printed: re.Match) -> bool:
    low, high = sorted(float(match[0].replace(",", "")) for match in (shown, printed))
    before = shown.string[: shown.start()]
    is_setting = re.search(r"(tol\W*|short of )$", before)
    if "e-" in shown[0] + printed[0] and not is_setting:
        return max(abs(low), abs(high)) < 1e-12 or 0 < high <= 30 * low
    after = shown.string[shown.end() :]
    if re.match(" (more )?iteration", after) or re.search(r"[iI]terations?[:=]? ?$", before):
        return high - low <= 1 + high / 10
    return low == high
