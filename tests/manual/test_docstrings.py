"""Each public function and field documents its arguments and its result, and whether it is collective."""

import ast
import inspect
import re
from itertools import pairwise

import pytest

import ust_dist as ud
from ust_dist.api.timings import TimingRow, Timings

EXPORTED = [getattr(module, name) for module in (ud, ud.sem) for name in module.__all__]
CLASSES = [*filter(inspect.isclass, EXPORTED), Timings, TimingRow]
MADE_BY_USERS = [ud.Format, ud.Semiring, ud.sem.Mesh, ud.sem.ElementKernel]
WHOLLY_LOCAL = "Nothing that it does is collective."


def is_public(name):
    return not name.startswith("_") or name == "__call__"


def own_bases(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("ust_dist")]


def members(cls, kind):
    names = {name for base in own_bases(cls) for name in vars(base) if is_public(name)}
    return {name: member for name in sorted(names) if kind(member := getattr(cls, name, None))}


def fields(cls):
    """The docstring of each attribute that a class or its __init__ assigns, which only the source has."""
    found = {}
    for base in reversed(own_bases(cls)):
        body = ast.parse(inspect.getsource(base)).body[0].body
        for block in [body, *(each.body for each in body if getattr(each, "name", "") == "__init__")]:
            for statement, following in pairwise([*block, None]):
                if isinstance(statement, ast.Assign | ast.AnnAssign):
                    target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
                    is_field = isinstance(target, ast.Name if block is body else ast.Attribute)
                    if is_field and is_public(name := ast.unparse(target).removeprefix("self.")):
                        found[name] = ast.get_docstring(ast.Module([following], []))
    return found


def section(documented, title):
    found = re.search(rf"^{title}:\n((?:    .*\n?)+)", inspect.cleandoc(documented.__doc__), re.MULTILINE)
    return found[1] if found else ""


def items(documented, title):
    return re.findall(r"^    \**(\w+): \S", section(documented, title), re.MULTILINE)


def words(documented):
    return " ".join(documented.__doc__.split())


CALLABLES = [
    *(pytest.param(None, each, id=each.__name__) for each in filter(inspect.isfunction, EXPORTED)),
    *(pytest.param(cls, cls, id=cls.__name__) for cls in MADE_BY_USERS),
    *(
        pytest.param(cls, method, id=f"{cls.__name__}.{name}")
        for cls in CLASSES
        for name, method in members(cls, inspect.isroutine).items()
    ),
]


@pytest.mark.parametrize(("owner", "function"), CALLABLES)
def test_a_function_documents_its_arguments_and_result(owner, function):
    assert function.__doc__ and function.__doc__.partition("\n")[0].endswith(".")
    signature = inspect.signature(function)
    assert items(function, "Args") == [name for name in signature.parameters if name != "self" and is_public(name)]
    has_result = not inspect.isclass(function) and signature.return_annotation is not None
    assert bool(section(function, "Returns") or section(function, "Yields")) == has_result
    assert set(items(function, "Raises")) <= {"Error", "NotConverged", "Checkpointed"}
    if not inspect.isclass(function) and not (owner and WHOLLY_LOCAL in words(owner)):
        assert re.search(r"Collective\.|Not collective\b", words(function))


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_a_class_documents_its_properties_and_fields(cls):
    assert "collective" in cls.__doc__
    properties = members(cls, lambda member: isinstance(member, property))
    docstrings = fields(cls) | {name: each.__doc__ for name, each in properties.items()}
    assert [name for name, text in docstrings.items() if not text] == []
