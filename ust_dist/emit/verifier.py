"""Checks the rules of the kernel IR that a compiler would not, or that only some of the compilers would."""

from collections.abc import Iterable

from ust_dist.emit import ir
from ust_dist.emit.steps import nodes

_RESERVED = frozenset(
    {"auto", "case", "char", "const", "default", "delete", "double", "float", "int", "long", "new", "operator"}
    | {"register", "short", "signed", "static", "switch", "template", "this", "union", "unsigned", "void"}
    | {"checked", "fault", "threads"}
)
"""Words that Python allows as names, but C, C++ or the printer does not."""

Scope = dict[str, bool]
"""The visible names, and whether each may be assigned."""


class InvalidKernel(Exception):
    """A kernel breaks a rule of the IR. It is a fault of the package, and never a user's."""


def verify(kernel: ir.Kernel) -> None:
    """Raises InvalidKernel unless all names are declared once, types agree, and threads share no variable."""
    scope: Scope = {}
    try:
        for parameter in kernel.parameters:
            _declare(scope, parameter.name, is_writable=isinstance(parameter, ir.Buffer))
        _verify_block(kernel.body, scope, in_parallel=False)
    except InvalidKernel as error:
        raise InvalidKernel(f"In the kernel {kernel.name}, {error}.") from None


def _declare(scope: Scope, name: str, is_writable: bool) -> None:
    if name in scope or name in _RESERVED:
        raise InvalidKernel(f"the name {name} is taken")
    scope[name] = is_writable


def _verify_block(statements: Iterable[ir.Statement], outer: Scope, in_parallel: bool) -> None:
    scope = dict(outer)
    for statement in statements:
        match statement:
            case ir.Declare(variable, value, constant):
                _verify_value(value, scope, variable)
                _declare(scope, variable.name, is_writable=not constant)
            case ir.Allocate(buffer):
                _declare(scope, buffer.name, is_writable=True)
            case ir.Assign(target, value):
                _verify_value(target, scope)
                _verify_value(value, scope, target)
                if isinstance(target, ir.Var) and not scope[target.name]:
                    raise InvalidKernel(f"{target.name} is assigned, but it is constant or outside the parallel loop")
            case ir.If(condition, then, otherwise):
                _verify_value(condition, scope)
                _verify_block(then, scope, in_parallel)
                _verify_block(otherwise, scope, in_parallel)
            case ir.While(condition, body):
                _verify_value(condition, scope)
                _verify_block(body, scope, in_parallel)
            case ir.Loop():
                _verify_loop(statement, scope, in_parallel)


def _verify_loop(loop: ir.Loop, scope: Scope, in_parallel: bool) -> None:
    _verify_value(loop.start, scope, loop.variable)
    _verify_value(loop.stop, scope, loop.variable)
    is_parallel = loop.role in ir.PARALLEL_ROLES
    if is_parallel and in_parallel:
        raise InvalidKernel(f"the parallel loop over {loop.variable.name} is inside another")
    inner = dict.fromkeys(scope, False) if is_parallel else dict(scope)
    _declare(inner, loop.variable.name, is_writable=False)
    _verify_block(loop.body, inner, in_parallel or is_parallel)


def _verify_value(value: ir.Expr, scope: Scope, target: ir.Expr | None = None) -> None:
    if target is not None and value.dtype != target.dtype:
        raise InvalidKernel(f"a value of {value.dtype} is given to one of {target.dtype}")
    for part in nodes(value):
        name = part.name if isinstance(part, ir.Var) else part.buffer.name if isinstance(part, ir.Load) else None
        if name is not None and name not in scope:
            raise InvalidKernel(f"{name} is used where it is not declared")
        if isinstance(part, ir.Load) and part.index.dtype.kind not in "iu":
            raise InvalidKernel(f"{name} has an index of {part.index.dtype}")
