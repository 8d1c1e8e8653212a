"""Text to formats and back. Only numbers and known words survive parsing, so no text reaches a kernel."""

import re
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import cast

from ust_dist.errors import FormatError
from ust_dist.tensor import names
from ust_dist.tensor.expressions import Expression, Operator
from ust_dist.tensor.format import MAX_DIMENSIONS, Sorting, Structure
from ust_dist.tensor.levels import KINDS, Level

_ATTRIBUTES = re.compile(r"\{([^{}]*)\}")
_NAME = re.compile(r"(\w+) ?(?:\(([0-9, ]*)\))?")
_MAP = re.compile(r"\(([^()]*)\) ?-> ?\((.*)\)")
_LEVEL = re.compile(r"([^:]+): ?(\w+) ?(?:\(([^()]*)\))?")
_EXPRESSION = re.compile(r"(\w+) ?(?:(//|%|\+|-) ?(\w+))?")
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^()]*\))")
_SIGNED = ("int8", "int16", "int32", "int64")
_WIDTHS = {"pos": _SIGNED, "crd": (*_SIGNED, "uint8", "uint16", "uint32")}


class _ParseError(Exception):
    """The reason why a format string is invalid, to which `parse` adds the string."""


@lru_cache(maxsize=1024)
def parse(text: str, ndim: int | None = None) -> Structure:
    """Parses a name such as `bsr(3,3)` or a format string, either with attributes in braces.

    `ndim` is the tensor's number of dimensions.
    """
    try:
        if len(text) > 2000 or not text.isascii():
            raise _ParseError("it is not ASCII text of at most 2,000 characters")
        structure = _parse(" ".join(text.split()), 2 if ndim is None else ndim)
    except _ParseError as error:
        raise FormatError(f"The format {text[:200]!r} is invalid: {error}.") from None
    if ndim is not None and structure.ndim != ndim:
        raise FormatError(f"The format {text!r} has {structure.ndim} dimensions, but the tensor has {ndim}.")
    return structure


def check_format(text: str) -> None:
    """Refuses an invalid format, as far as that can be done without the tensor."""
    if text != "auto":
        parse(text)


@lru_cache(maxsize=1024)
def short_name(structure: Structure) -> str:
    """The format's name if it has one, else its string. Either parses back to it."""
    bare = str(replace(structure.with_plain_values(), widths=(), symmetric=False, only_pattern=False))
    encodings = _ATTRIBUTES.search(str(replace(structure, sorting=None)))
    numbers = sorted(set(map(int, re.findall(r"\d+", bare))))[:4]
    for signature in names.NAMES:
        head = signature.partition("(")[0]
        count = signature.count(",") + signature.count("(")
        for arguments in product(numbers, repeat=count):
            if names.expand(head, list(arguments), structure.ndim) == bare:
                name = f"{head}({','.join(map(str, arguments))})" if arguments else head
                return f"{name} {encodings[0]}" if encodings else name
    return str(structure)


def _parse(text: str, ndim: int) -> Structure:
    attributes = _ATTRIBUTES.findall(text)
    body = _ATTRIBUTES.sub("", text).strip()
    if named := _NAME.fullmatch(body):
        if ndim > MAX_DIMENSIONS:
            raise _ParseError(f"a tensor has at most {MAX_DIMENSIONS} dimensions")
        arguments = [_size(word) for word in _items(named[2] or "")]
        expanded = names.expand(named[1].lower(), arguments, ndim)
        if expanded is None:
            raise _ParseError(f"the names are {', '.join(names.NAMES)}")
        return _parse(expanded + "".join(f"{{{inner}}}" for inner in attributes), ndim)
    mapping = _MAP.fullmatch(body)
    if not mapping:
        raise _ParseError("expected a name such as csr, or a string such as (i, j) -> (i: dense, j: compressed)")
    dimensions = _items(mapping[1])
    distinct = {name for name in dimensions if name.isidentifier()}
    if len(dimensions) > MAX_DIMENSIONS or len(distinct) != len(dimensions):
        raise _ParseError(f"it can have at most {MAX_DIMENSIONS} dimensions, with different names")
    structure = Structure(len(dimensions), tuple(_level(item, dimensions) for item in _items(mapping[2])))
    for attribute in _items(",".join(attributes)):
        structure = _with_attribute(structure, attribute, dimensions)
    return structure


def _items(text: str) -> list[str]:
    return [item.strip() for item in _COMMA_OUTSIDE_BRACKETS.split(text) if item.strip()]


def _size(word: str) -> int:
    if not word.isdigit() or not 1 <= int(word) < 2**31:
        raise _ParseError(f"{word!r} is not a size from 1 to 2**31 - 1")
    return int(word)


def _dimension(word: str, dimensions: list[str]) -> int:
    if word not in dimensions:
        raise _ParseError(f"{word!r} is not one of the dimensions {', '.join(dimensions)}")
    return dimensions.index(word)


def _level(text: str, dimensions: list[str]) -> Level:
    level = _LEVEL.fullmatch(text)
    if not level:
        raise _ParseError(f"{text!r} is not a level such as `j: compressed`")
    if level[2] not in KINDS:
        raise _ParseError(f"{level[2]!r} is not one of the level kinds {', '.join(KINDS)}")
    try:
        return KINDS[level[2]].of(_expression(level[1].strip(), dimensions), _items(level[3] or ""))
    except ValueError as error:
        raise _ParseError(str(error)) from None


def _expression(text: str, dimensions: list[str]) -> Expression:
    if text == "#":
        return Expression("#")
    parts = _EXPRESSION.fullmatch(text)
    if not parts:
        raise _ParseError(f"{text!r} is not one of i, i // c, i % c, i + j, j - i and #")
    left = _dimension(parts[1], dimensions)
    operator = cast(Operator, parts[2] or "")
    if not operator:
        return Expression("", left)
    return Expression(operator, left, _size(parts[3]) if operator in ("//", "%") else _dimension(parts[3], dimensions))


def _with_attribute(structure: Structure, text: str, dimensions: list[str]) -> Structure:
    match text.replace(":", " : ").split():
        case [array, ":", width] if width in _WIDTHS.get(re.sub(r"(?<=^...)\d{1,2}$", "", array), ()):
            widths = dict(structure.widths) | {array: width}
            return replace(structure, widths=tuple(sorted(widths.items(), key=lambda w: (w[0][0] != "p", w))))
        case ["symmetric"]:
            return replace(structure, symmetric=True)
        case ["symmetric", ":", "pattern"]:
            return replace(structure, symmetric=True, only_pattern=True)
        case ["values", ":", "narrow"]:
            return replace(structure, narrow=True)
        case ["values", ":", "dictionary"]:
            return replace(structure, dictionary=True)
        case ["sorted", ":", dimension, "by", window]:
            return replace(structure, sorting=Sorting(_dimension(dimension, dimensions), _size(window)))
    raise _ParseError(
        f"{text!r} is not one of `pos: TYPE`, `crd: TYPE`, `values: dictionary`, `values: narrow`, `sorted: i by N`, "
        f"`symmetric` and `symmetric: pattern`. pos takes {', '.join(_WIDTHS['pos'])}, "
        f"and crd {', '.join(_WIDTHS['crd'])}"
    )
