"""The flags that say how to read a matrix file, for every command that reads one."""

import inspect
from collections.abc import Callable
from typing import Annotated, TypeVar

from typer import Option

from ust_dist.batch.keys import Check
from ust_dist.readers.hints import FIELDS, SYMMETRIES, Hints
from ust_dist.tensor.duplicates import RULES

Command = TypeVar("Command", bound=Callable[..., None])

_FLAGS = {
    "variable": (str, "NAME", "Which matrix of a file that holds several."),
    "index_base": (int, "0|1", "The number of a file's first row."),
    "field": (str, "KIND", f"What a file's values are: {', '.join(FIELDS)}."),
    "symmetry": (str, "KIND", f"What a file leaves out: {', '.join(SYMMETRIES)}."),
    "shape": (str, "ROWS,COLUMNS", "The shape of a file's matrix."),
    "entries": (int, "N", "How many entries a file holds."),
    "columns": (str, "ROW,COL,VALUE", "The columns of a table, by name or by number from 1."),
    "duplicates": (str, "RULE", f"What becomes of an entry that is listed again: {', '.join(RULES)}. Left out: sum."),
}


def add_file_flags(command: Command) -> Command:
    """Turns the command's **hints into flags, and so into keys of a job file."""
    signature = inspect.signature(command)
    *parameters, hints = signature.parameters.values()
    del command.__annotations__[hints.name]
    for name, (kind, metavar, text) in _FLAGS.items():
        note = Annotated[kind | None, Option(metavar=metavar, help=text), _check(name)]  # type: ignore[valid-type]
        command.__annotations__[name] = note
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=note))
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return command


def _check(name: str) -> Check:
    return Check(lambda value: Hints.of(**{name: value}))
