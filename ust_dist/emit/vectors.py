"""Prints a loop over lanes with the vector types of gcc and clang.

Left to themselves, compilers take the vector width from the narrowest type in a loop, so 16-bit indices or 8-bit codes
would make the arithmetic narrow too. Lanes never meet, so the result has the same bits at any width.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ust_dist.emit import ir
from ust_dist.emit.expressions import ATOM, ExpressionPrinter, type_name
from ust_dist.emit.prelude import PACKED_INDICES

_WIDEST_BYTES = 64
_LANE = ir.Var(ir.INDEX, "l")


class _NoVectorForm(Exception):
    """The signal that a loop holds something that has no vector form here."""


def print_vector_loop(loop: ir.Loop, text: ExpressionPrinter) -> list[str] | None:
    """Returns the lines of a loop in vector types, or None if it has no such form.

    It must be straight-line arithmetic in one float type that stores to neighbouring places.
    """
    types = {s.target.dtype for s in loop.body if isinstance(s, ir.Assign)}
    if len(types) != 1 or not isinstance(loop.stop, ir.Const) or loop.start != ir.lift(0) or loop.step != 1:
        return None
    (dtype,) = types
    lanes = min(loop.stop.value & -loop.stop.value, _WIDEST_BYTES // dtype.itemsize)
    if dtype not in (np.float32, np.float64) or lanes < 2:
        return None
    body = _VectorPrinter(loop.variable, dtype, lanes, text)
    k = loop.variable.name
    try:
        lines = [f"    {line}" for statement in loop.body for line in body.statement(statement)]
    except _NoVectorForm:
        return None
    head = f"for (int64 {k} = 0; {k} < {loop.stop.value}; {k} += {body.vector}_lanes) {{"
    return ["#pragma GCC unroll 32", head, *lines, "}"]


def _is_plain_load(expr: ir.Expr) -> bool:
    """Whether it is a load, which may be widened from single precision."""
    return not isinstance(expr, ir.Cast) or expr.value.dtype == np.float32


class _VectorPrinter:
    """A printer of a loop's body in vector types.

    A name in the body is the same in all lanes, or a vector, or an index that rises by one from lane to lane. Any other
    index is not declared, but written out in the loop that gathers with it.
    """

    def __init__(self, variable: ir.Var, dtype: np.dtype[np.floating], lanes: int, text: ExpressionPrinter) -> None:
        self.dtype = dtype
        self.text = text
        self.vector = f"{type_name(dtype)}_x{lanes}"
        self.fills_lines = lanes * dtype.itemsize == _WIDEST_BYTES
        self.rising = {variable}
        self.vectors = set[ir.Var]()
        self.in_lane: dict[ir.Var, ir.Expr] = {variable: variable + _LANE}
        self.gathers: list[str] = []
        self.gathered = 0

    def statement(self, statement: ir.Statement) -> Iterator[str]:
        match statement:
            case ir.Declare(variable, value, True) if not self.varies(value) or self.rises(value):
                if self.rises(value):
                    self.rising.add(variable)
                    self.in_lane[variable] = variable + _LANE
                line = f"const {type_name(variable.dtype)} {variable.name} = {self.text(value)};"
            case ir.Declare(variable, value, True) if variable.dtype == ir.INDEX:
                self.in_lane[variable] = self.scalar(value)
                return
            case ir.Declare(variable, value, True) if variable.dtype == self.dtype:
                line = f"const {self.vector} {variable.name} = {self.value(value).name};"
                self.vectors.add(variable)
            case ir.Assign(ir.Load() as target, value) if self.streams(target) and self.varies(value):
                line = f"{self.vector}_stream(&{self.text(target)}, {self.value(value).name});"
            case ir.Assign(ir.Load() as target, value) if self.rises(target.index):
                adds = isinstance(value, ir.Binary) and value.operator == "+" and value.left == target
                value = value.right if isinstance(value, ir.Binary) and adds else value
                result = self.value(value).name if self.varies(value) else self.broadcast(value)
                line = f"*({self.vector}*)&{self.text(target)} {'+=' if adds else '='} {result};"
            case _:
                raise _NoVectorForm
        yield from self.gathers
        self.gathers.clear()
        yield line

    def streams(self, target: ir.Load) -> bool:
        """Whether a store goes past the cache. That pays only if it fills whole cache lines."""
        return target.buffer.streamed and self.fills_lines and self.rises(target.index)

    def varies(self, expr: ir.Expr) -> bool:
        return ir.substitute(expr, dict.fromkeys([*self.in_lane, *self.vectors], _LANE)) != expr

    def rises(self, expr: ir.Expr) -> bool:
        match expr:
            case ir.Binary(_, "+" | "-", left, right) if not self.varies(right):
                return self.rises(left)
            case ir.Binary(_, "+", left, right) if not self.varies(left):
                return self.rises(right)
        return expr in self.rising

    def scalar(self, expr: ir.Expr) -> ir.Expr:
        """Returns an expression as lane l sees it."""
        if ir.substitute(expr, dict.fromkeys(self.vectors, _LANE)) != expr:
            raise _NoVectorForm
        return ir.substitute(ir.rewrite(expr, self.from_word), self.in_lane)

    def from_word(self, expr: ir.Expr) -> ir.Expr | None:
        """Takes a lane's narrow index out of a word that holds those of several lanes, since loads limit a gather."""
        if not (isinstance(expr, ir.Load) and expr.dtype.name in PACKED_INDICES and self.rises(expr.index)):
            return None
        return ir.Var(expr.dtype, f"{type_name(expr.dtype)}_of_lane(&{self.text(expr)}, l, {self.vector}_lanes)")

    def broadcast(self, expr: ir.Expr) -> str:
        return f"{self.text(expr, ATOM)} - ({self.vector}){{0}}"  # adding would turn -0 into 0

    def value(self, expr: ir.Expr) -> ir.Var:
        """Returns the vector form of an expression, as a variable whose name is its text."""
        return ir.Var(self.dtype, self.text(self.operand(expr)))

    def operand(self, expr: ir.Expr) -> ir.Expr:
        if not self.varies(expr) or expr in self.vectors:
            return expr
        match expr:
            case ir.Binary(_, "+" | "-" | "*" | "/", left, right):
                return replace(expr, left=self.operand(left), right=self.operand(right))
            case ir.Call(_, "unless_nan", arguments) if all(map(self.varies, arguments)):
                listed = ", ".join(self.value(argument).name for argument in arguments)
                return ir.Var(self.dtype, f"{self.vector}_unless_nan({listed})")
            case ir.Call(_, "corrected", (value, ir.Load() as correction)) if self.rises(correction.index):
                listed = f"{self.value(value).name}, &{self.text(correction)}"
                return ir.Var(self.dtype, f"{self.vector}_corrected({listed})")
            case ir.Load(_, _, index) if self.rises(index):
                return ir.Var(self.dtype, f"*(const {self.vector}*)&{self.text(expr)}")
            case ir.Load(_, table, ir.Load() as code) if table.used and self.rises(code.index) and self.looks_up(code):
                return ir.Var(self.dtype, f"{self.vector}_lookup({table.name}, {table.used}, &{self.text(code)})")
            case ir.Load() | ir.Cast(_, ir.Load()) if _is_plain_load(expr):
                self.gathered += 1
                name = f"gathered_{self.gathered}" if self.gathered > 1 else "gathered"
                element = f"{name}[l] = {self.text(self.scalar(expr))};"
                self.gathers += [f"{self.vector} {name};", "#pragma GCC unroll 16"]
                self.gathers += [f"for (int64 l = 0; l < {self.vector}_lanes; ++l) {element}"]
                return ir.Var(self.dtype, name)
        raise _NoVectorForm

    def looks_up(self, code: ir.Load) -> bool:
        return self.dtype == np.float64 and code.dtype == np.uint8
