"""The one printer: kernel IR to source text in any dialect."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from ust_dist.emit import ir
from ust_dist.emit.dialects import DIALECTS, SMALL_BLOCK, Dialect
from ust_dist.emit.expressions import ATOM, ExpressionPrinter, type_name
from ust_dist.emit.prelude import prelude
from ust_dist.emit.vectors import print_vector_loop
from ust_dist.program import Parameter, Program


@lru_cache(maxsize=1024)
def print_kernel(kernel: ir.Kernel, dialect: str, checked: bool = False) -> Program:
    """Returns a kernel's source in a dialect, with its signature.

    A checked kernel also takes NAME_length for each array, and `fault`: six int64, all 0. An access out of bounds is
    not made. The first sets fault[:3] to the array's number in `kernel.arrays`, counted from 1, the index and the
    length.
    """
    printer = _Printer(kernel, DIALECTS[dialect], checked)
    code = "\n".join([*printer.function(), *([] if printer.dialect.gpu else printer.entry_point())])
    lines = [*(f"// {line}" for line in kernel.description), "", *prelude(printer.dialect, code), "", code, ""]
    parameters = tuple(Parameter(p.name, p.dtype, isinstance(p, ir.Buffer)) for p in printer.parameters)
    return Program(kernel.name, "\n".join(lines), parameters, kernel.block, kernel.lanes)


def _indent(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


def _without_last_wait(body: tuple[ir.Statement, ...]) -> tuple[ir.Statement, ...]:
    """Threads wait for each other at the end of a kernel anyway, so its last loop need not."""
    if body and isinstance(last := body[-1], ir.Loop) and last.role == "parallel":
        return (*body[:-1], replace(last, role="no_wait"))
    return body


class _Printer:
    """A printer of one kernel as source in one dialect."""

    def __init__(self, kernel: ir.Kernel, dialect: Dialect, checked: bool) -> None:
        self.kernel = kernel
        self.dialect = dialect
        self.parameters = kernel.parameters
        self.lengths = {name: (number, f"{name}_length") for number, name in enumerate(kernel.arrays, 1)}
        self.text = ExpressionPrinter(dialect, self.lengths if checked else None)
        self.vectors = not (checked or dialect.gpu)
        if checked:
            lengths = (ir.Var(ir.INDEX, f"{p.name}_length") for p in kernel.parameters if isinstance(p, ir.Buffer))
            self.parameters += (*lengths, ir.Buffer("fault", ir.INDEX))

    def phases(self) -> dict[str, list[ir.Statement]]:
        """The name and the body of each function of the kernel."""
        found: dict[str, list[ir.Statement]] = {}
        name = self.kernel.name
        for statement in _without_last_wait(self.kernel.body):
            if isinstance(statement, ir.Phase):
                name = statement.name
            else:
                found.setdefault(name, []).append(statement)
        return found or {name: []}

    def function(self) -> Iterator[str]:
        is_small = self.dialect.small_kernel and self.kernel.block <= SMALL_BLOCK
        opening = self.dialect.small_kernel if is_small else self.dialect.kernel
        for number, (name, body) in enumerate(self.phases().items()):
            yield from [""] if number else []
            yield opening.format(name=name, block=self.kernel.block) + "("
            declarations = [self.parameter(parameter, " __restrict__") for parameter in self.parameters]
            yield from _indent(",\n".join(declarations).splitlines())
            yield ") {"
            if self.kernel.lanes > 1:
                yield f"    const int64 lane = threadIdx.x % {self.kernel.lanes};"
            yield from self.block(body)
            yield "}"

    def entry_point(self) -> Iterator[str]:
        """Yields the lines of the C function that Python calls.

        One pointer to a prebuilt block of arguments is the cheapest call that ctypes can make.
        """
        name = self.kernel.name
        parameters = self.parameters
        arguments = ", ".join(f"a->{parameter.name}" for parameter in parameters)
        calls = [f"    {phase}_work({arguments});" for phase in self.phases()]
        together = calls if len(calls) == 1 else ["    {", *_indent(calls), "    }"]
        yield "\nstruct arguments {"
        yield from _indent(["int64 threads;", *(f"{self.parameter(parameter, '')};" for parameter in parameters)])
        yield f"}};\n\nvoid {name}(const struct arguments* a) {{"
        yield from _indent(["if (a->threads > 1) {", "    #pragma omp parallel num_threads(a->threads)"])
        yield from _indent([*together, "} else {", *calls, "}"])
        yield "}"

    def parameter(self, parameter: ir.Var | ir.Buffer, qualifier: str) -> str:
        if isinstance(parameter, ir.Var):
            return f"{type_name(parameter.dtype)} {parameter.name}"
        constant = "" if parameter.name in (*self.kernel.written, "fault") else "const "
        return f"{constant}{type_name(parameter.dtype)}*{qualifier} {parameter.name}"

    def block(self, statements: Iterable[ir.Statement]) -> Iterator[str]:
        for statement in statements:
            yield from _indent(line for line in self.statement(statement) if line)

    def statement(self, statement: ir.Statement) -> Iterator[str]:
        match statement:
            case ir.Declare(variable, value, constant):
                qualifier = "const " if constant else ""
                yield f"{qualifier}{type_name(variable.dtype)} {variable.name} = {self.text(value)};"
            case ir.Allocate(buffer, length):
                self.lengths[buffer.name] = self.lengths[buffer.name][0], str(length)
                qualifier = "__shared__ " if buffer.space == "shared" else ""
                yield f"{qualifier}{type_name(buffer.dtype)} {buffer.name}[{length}];"
            case ir.Assign(target, ir.Binary(dtype, "+", left, right)) if left == target and dtype.kind != "c":
                yield f"{self.text(target)} += {self.text(right)};"
            case ir.Assign(target, value):
                yield f"{self.text(target)} = {self.text(value)};"
            case ir.Atomic(target, old, ir.Binary(_, "+", left, ir.Var() as term)) if left == old:
                yield from self.atomic_add(self.text(target), term)
            case ir.Atomic():
                yield from self.compare_and_swap(statement)
            case ir.Prefetch(element):
                yield self.dialect.prefetch.format(buffer=element.buffer.name, index=self.text(element.index))
            case ir.MatrixCore(acc, left, right):
                yield f"{type_name(acc.dtype)}_matrix_core({acc.name}, {self.text(left)}, {self.text(right)});"
            case ir.Barrier():
                yield "__syncthreads();"
            case ir.Fence():
                yield "finish_streaming();"
            case ir.Comment(text):
                yield f"// {text}"
            case ir.If(condition, then, otherwise):
                yield f"if ({self.text(condition)}) {{"
                yield from self.block(then)
                if otherwise:
                    yield "} else {"
                    yield from self.block(otherwise)
                yield "}"
            case ir.Loop():
                yield from self.loop(statement)
            case ir.While(condition, body):
                yield f"while ({self.text(condition)}) {{"
                yield from self.block(body)
                yield "}"

    def loop(self, loop: ir.Loop) -> Iterator[str]:
        name = loop.variable.name
        start = loop.start
        dialect = self.dialect
        advance = f"++{name}" if loop.step == 1 else f"{name} += {loop.step}"
        if loop.role in ir.PARALLEL_ROLES and dialect.gpu:
            lanes = self.kernel.lanes
            groups = self.kernel.block // self.kernel.lanes
            group = ir.Var(ir.INDEX, "(int64)blockIdx.x") * groups
            start += group + ir.Var(ir.INDEX, "threadIdx.x") // lanes if groups > 1 else group
            advance = f"{name} += {self.text(ir.Var(ir.INDEX, '(int64)gridDim.x') * groups)}"
        if loop.role == "lanes" and self.vectors and (lines := print_vector_loop(loop, self.text)):
            yield from lines
            return
        yield {
            "parallel": dialect.parallel.format("schedule(static)"),
            "uneven": dialect.parallel.format("schedule(dynamic)"),
            "no_wait": dialect.parallel.format("schedule(static) nowait"),
            "lanes": dialect.lanes if self.text.checked is None else "",
            "unrolled": dialect.unroll_fully,
            "serial": dialect.unroll.format(count=loop.unroll) if loop.unroll > 1 else "",
        }[loop.role]
        yield f"for (int64 {name} = {self.text(start)}; {self.text(loop.variable < loop.stop)}; {advance}) {{"
        yield from self.block(loop.body)
        yield "}"

    def atomic_add(self, target: str, value: ir.Expr) -> Iterator[str]:
        if value.dtype.kind == "c":
            yield from (f"atomicAdd(&{target}.{part}, {self.text(value, ATOM)}.{part});" for part in ("re", "im"))
        elif value.dtype == np.int64:
            yield f"atomicAdd((uint64*)&{target}, (uint64){self.text(value, ATOM)});"
        else:
            yield f"atomicAdd(&{target}, {self.text(value)});"

    def compare_and_swap(self, atomic: ir.Atomic) -> Iterator[str]:
        kind = type_name(atomic.old.dtype)
        word = f"uint{8 * atomic.old.dtype.itemsize}"
        yield f"{word}* word = ({word}*)&{self.text(atomic.target)};"
        yield f"for ({word} seen = *word, expected = ~seen; seen != expected;) {{"
        yield f"    const {kind} {atomic.old.name} = {kind}_from_bits(expected = seen);"
        yield f"    seen = atomicCAS(word, expected, {kind}_bits({self.text(atomic.new)}));"
        yield "}"
