"""A format: an ordered list of levels over the dimensions, and how their arrays are encoded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ust_dist.errors import FormatError
from ust_dist.tensor.expressions import Expression, recover
from ust_dist.tensor.levels import Level, LevelArrays

MAX_DIMENSIONS = 16
MAX_CONSTANT = 1024
"""The most values in one block or slice. Kernels keep that many sums in registers or on the stack."""


def dimension_names(count: int) -> str:
    return "ijklmnopqrstuvwx"[:count]


@dataclass(frozen=True)
class Sorting:
    """A format's rule that one dimension's coordinates are stored by falling entry count, within windows."""

    dimension: int
    window: int


@dataclass(frozen=True)
class Structure:
    """A parsed and valid format: its levels, and how their arrays are encoded.

    `widths` pairs arrays (crd, or crd1 alone) with types; elsewhere the tensor's size decides.
    """

    ndim: int
    levels: tuple[Level, ...]
    sorting: Sorting | None = None
    widths: tuple[tuple[str, str], ...] = ()
    dictionary: bool = False
    symmetric: bool = False
    """Each stored entry off the diagonal stands for its mirror image too."""
    only_pattern: bool = False
    """Under symmetry, whether a mirror image may have another value than its entry."""
    narrow: bool = False
    """The values are float64, but are all stored as float32 without loss."""

    def __post_init__(self) -> None:
        if objection := self._objection():
            raise FormatError(f"The format {self} is invalid: {objection}.")

    def _objection(self) -> str | None:
        names = dimension_names(self.ndim)
        if self.symmetric and self.ndim != 2:
            return "only a matrix can be symmetric"
        if self.only_pattern and self.encodes_values:
            return "`symmetric: pattern` cannot have a dictionary or narrow values"
        if self.dictionary and self.narrow:
            return "its values can be a dictionary or narrow, but not both"
        arrays = {f"{name}{depth}" for depth, level in enumerate(self.levels) for name in level.arrays}
        if unknown := [name for name, _ in self.widths if name not in (*arrays, "pos", "crd")]:
            return f"it has no array {unknown[0]}"
        block = 1
        for depth, level in enumerate(self.levels):
            if objection := level.objection(self.levels[:depth], self.levels[depth + 1 :]):
                return f"in level {depth}, {objection}"
            block *= level.fixed_size or 1
        if block > MAX_CONSTANT:
            return f"a block of {block:,} values is above the limit of {MAX_CONSTANT:,}"
        stored = [level.expression for level in self.levels if level.expression.dimensions]
        found = recover(dict.fromkeys(stored, 0))
        if missing := [names[d] for d in range(self.ndim) if d not in found]:
            return f"its levels do not determine {' and '.join(missing)} (a // level needs a % level of the same size)"
        for depth, expression in enumerate(stored):
            if len(recover(dict.fromkeys(stored[:depth] + stored[depth + 1 :], 0))) == self.ndim:
                return f"{expression.text(names)} follows from the other levels"
        return None

    def __str__(self) -> str:
        names = dimension_names(self.ndim)
        levels = ", ".join(level.text(names) for level in self.levels)
        attributes = [
            self.sorting and f"sorted: {names[self.sorting.dimension]} by {self.sorting.window}",
            *(f"{name}: {width}" for name, width in self.widths),
            self.dictionary and "values: dictionary",
            self.narrow and "values: narrow",
            self.symmetric and ("symmetric: pattern" if self.only_pattern else "symmetric"),
        ]
        braces = ", ".join(text for text in attributes if text)
        return f"({', '.join(names)}) -> ({levels})" + (f" {{{braces}}}" if braces else "")

    @property
    def encodes_values(self) -> bool:
        """Whether the slots hold something else than their values."""
        return self.dictionary or self.narrow

    def with_plain_values(self) -> "Structure":
        return replace(self, dictionary=False, narrow=False)

    def width(self, array: str) -> str | None:
        """The type that is asked for an array such as crd1."""
        widths = dict(self.widths)
        return widths.get(array) or widths.get(array[:3])

    @property
    def distances(self) -> int | None:
        """The level of a matrix whose crd holds the difference of row and column, if it has one."""
        found = (depth for depth, level in enumerate(self.levels) if level.expression.operator == "-")
        return next(found, None) if self.ndim == 2 else None

    @property
    def relative(self) -> bool:
        """Whether the format goes by rows, and stores each slot's column as its distance from the row."""
        if self.ndim != 2 or self.levels[-1].expression != Expression("-", 1, 0):
            return False
        root = self.levels[0]
        by_rows = root.full and root.expression.dimension == 0 and root.expression.operator != "%"
        return by_rows and all(1 not in level.expression.dimensions for level in self.levels[:-1])

    def block(self, dimension: int) -> int:
        """The size of the blocks or slices along a dimension; 1 if it is not split."""
        split = (level.expression for level in self.levels if level.expression.operator == "//")
        return next((expression.operand for expression in split if expression.dimension == dimension), 1)

    def permute_dimensions(self, new: Sequence[int]) -> "Structure":
        """Returns the same format with dimension d called new[d]."""

        def renamed(e: Expression) -> Expression:
            operand = new[e.operand] if e.is_diagonal else e.operand
            return Expression(e.operator, new[e.dimension], operand) if e.dimensions else e

        levels = tuple(replace(level, expression=renamed(level.expression)) for level in self.levels)
        sorting = Sorting(new[self.sorting.dimension], self.sorting.window) if self.sorting else None
        return replace(self, levels=levels, sorting=sorting)

    def enter(self, lead: int, position: Any, arrays: Callable[[int], LevelArrays]) -> dict[Expression, Any]:
        """The coordinates that lead to a position of level `lead - 1`. If that is not level 0, all must be full."""
        known = {}
        for depth in range(lead - 1, -1, -1):
            level = self.levels[depth]
            parent = position // arrays(depth).size if depth else 0
            known[level.expression] = level.coordinate(arrays(depth), parent, position)
            position = parent
        return known

    def overhanging(self, shape: Sequence[int]) -> frozenset[int]:
        """The dimensions whose coordinate, in padding, can fall outside `shape`."""
        expressions = [level.expression for level in self.levels]
        direct = recover(dict.fromkeys((e for e in expressions if not e.is_diagonal), 0))
        return frozenset(d for d in range(self.ndim) if d not in direct or shape[d] % self.block(d))
