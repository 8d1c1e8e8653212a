"""Works out which preconditioners a solve step may build, from its options and the shapes of its files."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ust_dist.api.coordinates import rigid_motions
from ust_dist.errors import InputError
from ust_dist.readers.dense import DenseFile
from ust_dist.readers.source import Source
from ust_dist.shards.store import Store
from ust_dist.solvers.preconditioners.choice import PreconditionerChoice
from ust_dist.solvers.preconditioners.nodes import possible_node_sizes
from ust_dist.tensor.types import DType, inexact

_WITHOUT_ENTRIES = ("none", "jacobi", "chebyshev")
_OPTIONS = ("block_size", "degree", "coarsening", "smoother", "overlap", "subdomain")


@dataclass(frozen=True)
class SetupRequest:
    """What is known of a real solve without a look at the matrix's values."""

    choices: list[PreconditionerChoice]
    """All that it may build. Each has its node size, if it has nodes."""
    near_null: tuple[int, DType] | None
    """The number and the type of the near-null vectors that the user gives."""
    matrix_dtype: DType
    vector_dtype: DType
    columns: int
    may_use_cg: bool
    may_use_minres: bool


def names_using_entries(arguments: dict[str, Any], source: Source) -> list[str]:
    """The preconditioners that the step may build from the matrix's entries."""
    precond = arguments["precond"]
    method = arguments["method"]
    is_least_squares = source.shape[-1] != source.shape[-2] or arguments["damp"] or method == "lsqr"
    if is_least_squares or precond in _WITHOUT_ENTRIES:
        return []
    if precond != "auto":
        return [precond]
    names = ["schwarz", "lu"] if arguments["fields"] else ["amg", "schwarz", "lu"]
    if method not in ("cg", "pipelined_cg", "cocg"):
        names.append("schur")
    return names


def setup_request(arguments: dict[str, Any], source: Source) -> SetupRequest:
    """Describes the set-ups of a step that builds from the entries. Refuses options that the solve would refuse."""
    first_column = len(source.shape) - 1
    given = PreconditionerChoice(arguments["precond"], **{name: arguments[name] for name in _OPTIONS})
    near_null = None
    if arguments["coordinates"]:
        node_size, motions = _rigid_motions(DenseFile(arguments["coordinates"]), source.shape[0], given.block_size)
        given = replace(given, block_size=node_size if node_size > 1 else None)
        near_null = (motions, np.dtype(float)) if motions else None
    elif arguments["near_null"]:
        file = DenseFile(arguments["near_null"])
        near_null = (math.prod(file.shape[first_column:]), file.dtype)
    given = replace(given, near_null=near_null is not None)
    names = names_using_entries(arguments, source)
    choices = [choice for name in names for choice in _choices(name, given, source)]
    rhs = DenseFile(arguments["rhs"]) if arguments["rhs"] else None
    dtype = inexact(source.dtype, rhs.dtype) if rhs else inexact(source.dtype)
    if arguments["x0"] and DenseFile(arguments["x0"]).dtype.kind == "c":
        dtype = inexact(dtype, np.dtype(np.complex64))
    columns = math.prod(rhs.shape[first_column:]) if rhs else 1
    may_use_cg, may_use_minres = (arguments["method"] in ("auto", method) for method in ("cg", "minres"))
    return SetupRequest(choices, near_null, inexact(source.dtype), dtype, columns, may_use_cg, may_use_minres)


def _choices(name: str, given: PreconditionerChoice, source: Source) -> list[PreconditionerChoice]:
    """The variants of a preconditioner that may be built. Multigrid has one for each node size that it could find."""
    if name not in ("amg", "schur"):
        return [given if given.name == name else PreconditionerChoice(name)]
    choice = replace(given, name=name)
    if name == "schur" or choice.block_size or choice.near_null or choice.coarsening == "classical":
        return [choice]
    rows = source.shape[0]
    entries = source.manifest.nnz if isinstance(source, Store) else rows * rows
    sizes = possible_node_sizes(rows, entries) if len(source.shape) == 2 else []
    return [replace(choice, block_size=size) for size in (1, *sizes)]


def _rigid_motions(coordinates: DenseFile, rows: int, block_size: int | None) -> tuple[int, int]:
    """The node size, and the number of the near-null vectors. Both follow from the shape, so one node tells them."""
    nodes = coordinates.shape[0]
    if not nodes or rows % nodes or block_size not in (None, rows // nodes):
        raise InputError(f"coordinates has {nodes:,} rows, but the matrix's {rows:,} rows do not make so many nodes.")
    node_size, motions = rigid_motions(np.zeros((1, *coordinates.shape[1:])), rows // nodes, block_size)
    return node_size, 0 if motions is None else motions.shape[1]
