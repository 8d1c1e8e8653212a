"""What a product kernel computes, and who owns its output."""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import takewhile
from typing import Self

import numpy as np

from ust_dist.emit.indices import PRODUCT, IndexExpression
from ust_dist.emit.semirings import Algebra
from ust_dist.emit.tracing import Function
from ust_dist.tensor.expressions import Expression, recover
from ust_dist.tensor.format import Structure
from ust_dist.tensor.levels import Compressed, Level
from ust_dist.tensor.parser import short_name
from ust_dist.tensor.storage import Storage
from ust_dist.tensor.types import DType

TABLE = 16


@dataclass(frozen=True)
class Operation:
    """The operation of a product kernel: y = alpha * expression(prolog(A), x) + beta * y in `dtype`.

    The expression has one operand or none, and a dense result. Under an algebra there is no alpha, and beta is 0 or 1.
    """

    dtype: DType
    expression: IndexExpression = PRODUCT
    conjugate: bool = False
    algebra: Algebra | None = None
    prolog: Function | None = None
    many_columns: bool = False

    @cached_property
    def key(self) -> tuple[object, ...]:
        """Its fields as a tuple, which a dict looks up several times as fast as the operation itself."""
        others = (getattr(self, each.name) for each in fields(self) if each.name != "expression")
        return str(self.expression), *others

    @property
    def functions(self) -> list[Function]:
        """The traced functions that its kernels contain."""
        semiring = [self.algebra.add, self.algebra.multiply] if self.algebra else []
        return [self.prolog, *semiring] if self.prolog else semiring

    @cached_property
    def arguments(self) -> dict[str, object]:
        """The values of those functions' constants, by name."""
        return {name: value for function in self.functions for name, value in function.arguments.items()}

    def transposed(self) -> "Operation":
        return replace(self, expression=self.expression.transposed())

    def followed_by(self, then: IndexExpression | None) -> "Operation":
        return replace(self, expression=replace(self.expression, then=then))

    def __str__(self) -> str:
        matrix = ("conj(A)" if self.conjugate else "A") + ("^T" if self.expression.is_transposed else "")
        matrix = f"prolog({matrix})" if self.prolog else matrix
        x, y = ("X", "Y") if self.many_columns else ("x", "y")
        reduction = "diag" if self.expression.is_diagonal else "row_sums"
        term = f"{matrix} {x}" if self.expression.operands else f"{reduction}({matrix})"
        if self.algebra:
            return f"{y} = {term} over {self.algebra.name}, folded into {y} unless beta is 0, in {self.dtype}"
        dot = f", and w . {term}" if self.expression.then else ""
        return f"{y} = alpha * {term} + beta * {y}{dot}, in {self.dtype}"


@dataclass(frozen=True)
class Nest:
    """The loop nest of a product, split into the part that threads share out and the part that each runs."""

    lead: int
    """Work is shared out by the positions of level `lead - 1`."""
    owned: int
    """Below so many levels, only `tiles` still move in y, so sums can stay in registers."""
    tiles: tuple[Expression, ...]
    overhanging: frozenset[int]
    located: bool = False
    """Work is shared out by the rows of y instead, and the levels that hold those are indexed, not walked."""

    @property
    def tile_size(self) -> int:
        return math.prod(tile.operand for tile in self.tiles)


@dataclass(frozen=True)
class Product:
    """An operation on a tensor, with all that a kernel's text depends on. Sizes are left to its arguments."""

    operation: Operation
    structure: Structure
    array_types: tuple[tuple[str, DType], ...]
    overhanging: frozenset[int]
    table: int = 0
    """For a dictionary that fits vector registers, the power of two that holds its values."""
    mirroring: bool = False
    """Whether this is the half of a symmetric product that leaves the diagonal out."""
    reads_images: bool = False
    """Whether the walk takes the value at (j, i) from the slot at (i, j). Under symmetry it applies to `halves[0]`."""
    lacks_diagonal: bool = False
    """Whether the format is symmetric and the block has no entry on the diagonal."""

    @classmethod
    def of(cls, storage: Storage, operation: Operation) -> Self:
        """Returns the product of an operation with a stored tensor.

        The mask of entries is left out where padding, which is zero, cannot change the result.
        """
        expression = operation.expression
        masked = operation.algebra or operation.prolog or (expression.operands and operation.dtype.kind in "fc")
        types = sorted((name, array.dtype) for name, array in storage.arrays.items() if masked or name != "present")
        values = len(storage.arrays["values"])
        table = max(4, 1 << (values - 1).bit_length()) if "codes" in storage.arrays and 0 < values <= TABLE else 0
        product = cls(operation, storage.structure, tuple(types), storage.overhanging, table)
        if not storage.structure.symmetric:
            return product
        return replace(
            product,
            operation=operation.transposed() if expression.is_transposed else operation,
            reads_images=expression.is_transposed and storage.has_own_images,
            lacks_diagonal=storage.nnz == 2 * storage.stored,
        )

    @cached_property
    def reads_triangle_once(self) -> bool:
        """Whether the matrix is a triangle of dense blocks, whose entries and mirror images need no guards."""
        operation = self.operation
        if not (self.lacks_diagonal and operation.expression.operands) or operation.algebra or operation.prolog:
            return False
        is_plain = not (self.overhanging or self.structure.sorting or self.structure.dictionary)
        return is_plain and self.halves[0].gathers_blocks and self.structure.levels[-1].expression.dimension == 1

    @cached_property
    def gathers_blocks(self) -> bool:
        """Whether the product gathers, and each item of its nest is a compressed row of dense blocks."""
        nest = self.gathering
        levels = self.structure.levels
        if nest is None or nest.located or self.structure.ndim != 2 or len(levels) != 4:
            return False
        is_compressed = isinstance(levels[1], Compressed) and levels[1].expression.operator == "//"
        return nest.owned == 1 and levels[0].full and is_compressed and all(level.fixed_size for level in levels[2:])

    @cached_property
    def has_slices(self) -> bool:
        """Whether it gathers slices, whose rows are stored side by side but each have their own columns."""
        nest = self.gathering
        if nest is None or nest.located or len(nest.tiles) != 1 or len(self.halves) > 1:
            return False
        *_, tile, last = self.structure.levels
        return tile.expression == nest.tiles[0] and last.single

    @cached_property
    def halves(self) -> tuple["Product", ...]:
        """The walks whose terms add up to this product: under symmetry, the stored triangle and its mirror image."""
        if not self.structure.symmetric:
            return (self,)
        direct = replace(self, structure=replace(self.structure, symmetric=False, only_pattern=False))
        mirror = replace(
            direct, operation=self.operation.transposed(), mirroring=True, reads_images=not self.reads_images
        )
        return (direct,) if self.operation.expression.is_diagonal else (direct, mirror)

    @property
    def output(self) -> tuple[int, ...]:
        """The dimensions of A that index y."""
        expression = self.operation.expression
        return expression.dimensions(expression.result, self.structure.ndim)

    @property
    def source(self) -> tuple[int, ...]:
        """The dimensions of A that index x, or with no operand those that y lacks."""
        expression = self.operation.expression
        if not expression.operands:
            return tuple(dimension for dimension in range(self.structure.ndim) if dimension not in self.output)
        return expression.dimensions(expression.operands[0], self.structure.ndim)

    @cached_property
    def gathering(self) -> Nest | None:
        """The loops in which each row of y has a sole writer, if there are such."""
        levels = self.structure.levels
        output = set(self.output)
        if self.structure.symmetric:
            nests = [half.gathering for half in self.halves]
            together = all(nest and nest.located for nest in nests) and not self.structure.sorting
            return nests[0] if together or len(nests) == 1 else None

        def in_output(level: Level) -> bool:
            return bool(level.expression.dimensions) and level.expression.dimensions <= output

        owned = list(takewhile(lambda level: in_output(level) and level.unique, levels))
        tiles = tuple(level.expression for level in levels[len(owned) :] if level.fixed_size and in_output(level))
        if output <= recover(dict.fromkeys([*(level.expression for level in owned), *tiles], 0)).keys():
            return Nest(self._lead(len(owned)), len(owned), tiles, self.overhanging)
        if self._walked_from_output is None:
            return None
        derived = any(level.expression.is_diagonal for level in levels)
        return Nest(0, 0, (), frozenset(self.source if derived else self.overhanging) - output, located=True)

    def tiled(self, rows: int) -> Nest:
        """Returns the gathering nest, where that is located, with so many rows taken together."""
        assert self.gathering is not None
        if rows == 1:
            return self.gathering
        return Nest(0, 0, (Expression("%", self.output[0], rows),), frozenset((0, 1)), located=True)

    @property
    def can_be_tiled(self) -> bool:
        """Whether the rows of a located nest lie side by side in the last level, as they do along diagonals."""
        located = self.gathering is not None and self.gathering.located
        diagonals = [level.expression.is_diagonal for level in self.structure.levels] == [True, False]
        return located and diagonals and self.structure.ndim == 2 and not self.structure.sorting

    @cached_property
    def scattering(self) -> Nest:
        """The loops in storage order, in which each term is added into y."""
        levels = self.structure.levels
        lead = self._lead(max(1, len(list(takewhile(lambda level: not level.fixed_size, levels[:-1])))))
        split = {level.expression.dimension for level in levels[:lead] if level.expression.operator == "//"}
        tiles = (
            level.expression for level in levels[lead:] if level.fixed_size and level.expression.dimension in split
        )
        return Nest(lead, lead, tuple(tiles), self.overhanging)

    def _lead(self, most: int) -> int:
        levels = self.structure.levels[:most]
        return len(list(takewhile(lambda level: level.full, levels))) or int(bool(levels) and not levels[0].sequential)

    @cached_property
    def _walked_from_output(self) -> list[Level] | None:
        """The levels left to walk once the output's coordinates are given; None if that would mean searching."""
        known = dict.fromkeys((Expression("", dimension) for dimension in self.output), 0)
        walked = []
        for level in self.structure.levels:
            if not level.expression.dimensions <= recover(known).keys():
                known[level.expression] = 0
                walked.append(level)
            elif not level.full:
                return None
        for level in walked:
            if len(recover({e: 0 for e in known if e != level.expression})) == self.structure.ndim:
                return None
        return walked

    @property
    def writes_all(self) -> bool:
        """Whether a gathering kernel stores to every row of y. If not, y is prepared first and added to."""
        return self.gathering is not None and all(level.full for level in self.structure.levels[: self.gathering.owned])

    def inner_loop(self, nest: Nest) -> Level | None:
        """The outermost loop that lanes could share."""
        levels = (self._walked_from_output or []) if nest.located else self.structure.levels[nest.owned :]
        loop = next((level for level in levels if not level.single and level.expression not in nest.tiles), None)
        return None if loop is None or loop.sequential else loop

    def block_width(self, nest: Nest) -> int:
        """The adjacent slots in one row of a dense block, if lanes can share those along with the blocks. Else 1."""
        loop = self.inner_loop(nest)
        last = self.structure.levels[-1]
        if nest.located or loop is None or loop.full or not last.full or last.expression in nest.tiles:
            return 1
        return last.expression.operand if last.expression.operator == "%" else 1

    @cached_property
    def plain_rows(self) -> "Product | None":
        """This product, if each row is one run of slots and a slot alone decides its term.

        For COO it is the same product in DCSR, whose row arrays are derived when the work is divided.
        """
        levels = self.structure.levels
        types = dict(self.array_types)
        plain = [Expression("", dimension) for dimension in (*self.output, *self.source)]
        if [level.expression for level in levels] != plain or len(levels) != 2 or "present" in types:
            return None
        if self.structure.symmetric:
            return None
        if self.operation.expression.is_diagonal or not (levels[0].full or isinstance(levels[0], Compressed)):
            return None
        if levels[0].unique:
            return self if isinstance(levels[1], Compressed) else None
        runs = replace(self.structure, levels=tuple(map(Compressed, plain)), widths=())
        return replace(self, structure=runs, array_types=tuple(sorted((types | {"pos1": np.dtype(np.int64)}).items())))

    @cached_property
    def scatters_plain_rows(self) -> bool:
        """Whether each element of x meets one run of slots, as in the transposed product of CSR or DCSR."""
        turned = replace(self, operation=self.operation.transposed())
        return self.structure.levels[0].unique and turned.plain_rows is not None

    def description(self, schedule: object) -> tuple[str, ...]:
        name = short_name(self.structure)
        text = str(self.structure)
        spelled = text if name == text else f"{name} = {text}"
        operation = self.operation.transposed() if self.reads_images else self.operation
        return f"format:    {spelled}", f"operation: {operation}", f"schedule:  {schedule}"
