"""Writes a kernel statement by statement. Parameters join the signature when they are first asked for."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

import numpy as np

from ust_dist.emit import ir
from ust_dist.emit.ir import INDEX, Buffer, Expr, ExprLike, Load, Var
from ust_dist.tensor.types import DType


class Builder:
    """A kernel under construction: its statements and its parameters so far."""

    def __init__(self, block: int = 1, lanes: int = 1) -> None:
        self.block = block
        self.lanes = lanes
        self._parameters: dict[str, Var | Buffer] = {}
        self._allocated: list[str] = []
        self._written: set[str] = set()
        self._scopes: list[list[ir.Statement]] = [[]]
        self._names: list[Counter[str]] = [Counter()]

    @property
    def lane(self) -> Expr:
        return ir.Lane(INDEX) if self.lanes > 1 else ir.lift(0)

    @property
    def statements(self) -> int:
        """How many statements the present block has so far."""
        return len(self._scopes[-1])

    def scalar(self, name: str, dtype: DType = INDEX) -> Var:
        self._parameters[name] = variable = Var(dtype, name)
        return variable

    def reserve(self, name: str) -> None:
        """Keeps local variables from taking a name."""
        self._names[0][name] += 1

    def declare(self, scalars: Iterable[Var]) -> None:
        """Makes parameters of variables that an expression already has."""
        self._parameters |= {each.name: each for each in scalars}

    def array(self, name: str, dtype: DType, streamed: bool = False) -> Buffer:
        self._parameters[name] = buffer = Buffer(name, dtype, streamed=streamed)
        return buffer

    def allocate(
        self, name: str, dtype: DType, length: int, space: Literal["shared", "local"] = "local", used: int = 0
    ) -> Buffer:
        buffer = Buffer(self._fresh(name), dtype, space, used=used)
        self._allocated.append(buffer.name)
        self.emit(ir.Allocate(buffer, length))
        return buffer

    def let(self, name: str, value: ExprLike) -> Expr:
        """Name a value, unless it is already as plain as a name."""
        value = ir.lift(value)
        if isinstance(value, ir.Const | Var):
            return value
        return self.constant(name, value)

    def constant(self, name: str, value: Expr) -> Var:
        variable = Var(value.dtype, self._fresh(name))
        self.emit(ir.Declare(variable, value, constant=True))
        return variable

    def index(self, name: str, value: ExprLike) -> Expr:
        """Names an index, which is widened first so that offsets computed from it cannot overflow."""
        return self.let(name, ir.cast(value, INDEX))

    def variable(self, name: str, value: Expr) -> Var:
        variable = Var(value.dtype, self._fresh(name))
        self.emit(ir.Declare(variable, value, constant=False))
        return variable

    def assign(self, target: Var | Load, value: ExprLike) -> None:
        self._note_write(target)
        self.emit(ir.Assign(target, ir.cast(value, target.dtype)))

    def add(self, target: Var | Load, value: Expr) -> None:
        self.assign(target, target + value)

    def atomically(self, target: Load, old: Var, new: Expr) -> None:
        self._note_write(target)
        self.emit(ir.Atomic(target, old, new))

    def sum_over_lanes(self, total: Load, width: int, add: Callable[[Load, Expr], None] | None = None) -> None:
        """Leave the sum over each group of `width` lanes in the group's first lane."""
        distance = width // 2
        while distance:
            (add or self.add)(total, ir.Shuffle(total.dtype, total, distance, width))
            distance //= 2

    def comment(self, text: str) -> None:
        self.emit(ir.Comment(text))

    def barrier(self) -> None:
        self.emit(ir.Barrier())

    def emit(self, statement: ir.Statement) -> None:
        self._scopes[-1].append(statement)

    @contextmanager
    def loop(
        self, name: str, start: ExprLike, stop: ExprLike, step: int = 1, role: ir.Role = "serial", unroll: int = 1
    ) -> Iterator[Expr]:
        first, last = ir.cast(start, INDEX), ir.cast(stop, INDEX)
        once = isinstance(first, ir.Const) and isinstance(last, ir.Const) and 0 < last.value - first.value <= step
        if once and role not in ir.PARALLEL_ROLES:
            yield first
            return
        with self._scope() as body:
            variable = Var(INDEX, self._fresh(name))
            yield variable
        self.emit(ir.Loop(variable, first, last, step, role, unroll, tuple(body)))

    @contextmanager
    def in_runs(self, name: str, count: Expr) -> Iterator[Expr]:
        """A parallel loop in which a thread takes a run of as many iterations as the argument `grain` says."""
        grain = self.scalar("grain")
        with (
            self.loop("task", 0, (count + grain - 1) // grain, role="uneven") as task,
            self.loop(name, task * grain, self.index("stop", ir.minimum(task * grain + grain, count))) as item,
        ):
            yield item

    @contextmanager
    def repeat_while(self, condition: Expr) -> Iterator[None]:
        with self._scope() as body:
            yield
        self.emit(ir.While(condition, tuple(body)))

    @contextmanager
    def when(self, *conditions: Expr | None) -> Iterator[None]:
        """Guard by all the conditions that are not None."""
        given = [condition for condition in conditions if condition is not None]
        if not given:
            yield
            return
        with self._scope() as body:
            yield
        condition = given[0]
        for further in given[1:]:
            condition &= further
        self.emit(ir.If(condition, tuple(body)))

    @contextmanager
    def in_last_block(self, counter: str) -> Iterator[None]:
        """Guards what only the last block of a GPU's grid to come here runs. It sees all that the others have written.

        Every thread of the grid must come here. The `counter` is an int32 that is 0 before and after the launch.
        """
        count = self.array(counter, np.dtype(np.int32))
        self._written.add(counter)
        with self.when(ir.Call(ir.BOOL, "is_last_block", (Var(count.dtype, counter),))):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        branch = self._scopes[-1].pop()
        assert isinstance(branch, ir.If), "otherwise must follow when"
        with self._scope() as body:
            yield
        self.emit(replace(branch, otherwise=tuple(body)))

    def finish(self, name: str, *description: str) -> ir.Kernel:
        parameters = sorted(self._parameters.values(), key=lambda parameter: isinstance(parameter, Buffer))
        arrays = dict.fromkeys([*(p.name for p in parameters if isinstance(p, Buffer)), *self._allocated])
        body = tuple(self._scopes[0])
        written = frozenset(self._written)
        return ir.Kernel(name, description, tuple(parameters), tuple(arrays), written, body, self.block, self.lanes)

    @contextmanager
    def _scope(self) -> Iterator[list[ir.Statement]]:
        self._scopes.append([])
        self._names.append(self._names[-1].copy())
        yield self._scopes[-1]
        self._scopes.pop()
        self._names.pop()

    def _fresh(self, name: str) -> str:
        self._names[-1][name] += 1
        count = self._names[-1][name]
        return name if count == 1 else f"{name}_{count}"

    def _note_write(self, target: Var | Load) -> None:
        if isinstance(target, Load):
            self._written.add(target.buffer.name)
