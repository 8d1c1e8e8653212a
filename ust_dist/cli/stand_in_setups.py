"""Sets up a step's preconditioners on stand-in matrices, one for each path, and lists the launches that they bind."""

from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
import scipy.sparse as sp

import ust_dist as ud
from ust_dist.api.preconditioning import GivenHints, with_hints
from ust_dist.cli.setup_request import SetupRequest
from ust_dist.comm.base import Comm
from ust_dist.comm.threads import on_threads
from ust_dist.devices.rehearsal import RehearsalDevice
from ust_dist.engines.base import Engine
from ust_dist.linalg.plan import Launch
from ust_dist.linalg.vector import Vector
from ust_dist.solvers.multigrid.levels import DIRECT_ROWS
from ust_dist.solvers.preconditioners.choice import PreconditionerChoice
from ust_dist.solvers.preconditioning import build

_RANKS = 2
"""Two ranks bind all that one does, and all that more do."""
_BEYOND_SINGLE = 1e40
_AGGREGATE_REACHES = 5
"""An aggregate of a band has at most about so many times the nodes that a row reaches to one side."""


class _Case(NamedTuple):
    """The description of a banded stand-in."""

    choice: PreconditionerChoice
    hermitian: bool
    rare_paths: bool
    """Whether it has a boundary row, and takes the paths of large or uneven matrices."""
    scale: float = 1.0


class _StandIn(NamedTuple):
    """A matrix, with all that its set-up is given."""

    matrix: sp.csr_array
    choice: PreconditionerChoice
    hints: GivenHints
    rare_paths: bool


def setup_launches(request: SetupRequest, kind: str) -> list[Launch]:
    """The launches of the set-ups and of their applications, on any number of ranks with this kind of device."""

    def rehearse(comm: Comm) -> list[Launch]:
        engine = Engine(comm)
        device = RehearsalDevice(kind)
        return [launch for stand_in in stand_ins for launch in _rehearse(stand_in, request, engine, device)]

    stand_ins = list(_stand_ins(request))
    return [launch for own in on_threads(_RANKS, rehearse) for launch in own]


def _cases(request: SetupRequest) -> Iterator[_Case]:
    """Yields the banded stand-ins to set up. Schur adds the default multigrid, which its complement always gets."""
    choices = list(request.choices)
    if any(choice.name == "schur" for choice in choices):
        choices.append(PreconditionerChoice("amg", block_size=1))
    for choice in choices:
        yield from _pair(choice)
        has_nodes = choice.near_null or (choice.block_size or 1) > 1
        if choice.name == "amg" and not (has_nodes or choice.coarsening):  # symmetry then decides the coarsening
            yield _Case(choice, hermitian=True, rare_paths=False)
            yield _Case(choice, hermitian=False, rare_paths=True)
    # The precision of a hierarchy changes its smoothers and its products, but not its coarsening.
    if np.finfo(request.matrix_dtype).dtype == np.float64:
        multigrid = [choice for choice in reversed(choices) if choice.name in ("amg", "schur")]
        for choice in {(each.smoother, each.degree): each for each in multigrid}.values():
            yield from _pair(choice, _BEYOND_SINGLE)


def _pair(choice: PreconditionerChoice, scale: float = 1.0) -> Iterator[_Case]:
    """Two cases that between them have both symmetries and both kinds of path."""
    yield _Case(choice, hermitian=True, rare_paths=True, scale=scale)
    yield _Case(choice, hermitian=False, rare_paths=False, scale=scale)


def _stand_ins(request: SetupRequest) -> Iterator[_StandIn]:
    for case in dict.fromkeys(_cases(request)):
        yield _banded(case, request)
    if any(choice.name == "schur" for choice in request.choices):
        yield from _saddle_points()


def _banded(case: _Case, request: SetupRequest) -> _StandIn:
    choice = case.choice
    given = request.near_null if choice.near_null else None
    node_size = (choice.block_size or 1) if choice.name in ("amg", "schur") else 1
    band = _band(node_size, given[0] if given else node_size, hermitian=case.hermitian)
    if case.rare_paths:
        band.data[1 : band.indptr[1]] = 0
    rows = band.shape[0]
    near_null = np.random.default_rng(0).uniform(1, 2, (rows, given[0])).astype(given[1]) if given else None
    fields = np.arange(rows) >= rows - rows // 8 if choice.name == "schur" else None
    return _StandIn(case.scale * band, choice, GivenHints(None, near_null, fields), case.rare_paths)


def _saddle_points() -> Iterator[_StandIn]:
    """Schur combines C with the transpose of B, and D with C B. Either pattern of a pair may hold the other."""
    identity = np.eye(2)
    full = np.ones((2, 2))
    lower = np.tril(full)
    hints = GivenHints(fields=np.arange(4) >= 2)
    blocks = [
        (identity, identity, identity),
        (full, identity, identity),
        (identity, lower, full),
        (lower, lower, lower.T),
    ]
    for b, c, d in blocks:
        matrix = sp.csr_array(np.block([[identity, b], [c, -d]]))
        yield _StandIn(matrix, PreconditionerChoice("schur"), hints, rare_paths=False)


def _rehearse(stand_in: _StandIn, request: SetupRequest, engine: Engine, device: RehearsalDevice) -> list[Launch]:
    entries = stand_in.matrix.astype(request.matrix_dtype)
    launches: list[Launch] = []
    # The public signature names devices by text alone.
    with ud.distribute(entries, engine=engine, device=cast(str, device), shards=4, by="grid", format="csr") as A:
        choice, hints = with_hints(A, stand_in.choice, stand_in.hints)
        matrix = A._local_operator()
        matrix.worker.on_bind = launches.append
        matrix.worker.takes_rare_paths = stand_in.rare_paths
        built = build(choice, matrix, hints)
        trailing = (request.columns,) if request.columns > 1 else ()
        x = Vector.empty(matrix.worker, matrix.layouts[0], request.vector_dtype, trailing).ordered_as(matrix.order)
        y = x.like(x.dtype)
        built.product(x, y)
        if request.may_use_cg:
            built.in_single_precision().product(x, y)
        if request.may_use_minres:
            built.with_positive_pivots().product(x, y)
    return launches


def _band(node_size: int, width: int, *, hermitian: bool) -> sp.csr_array:
    """A band of nodes whose second level is coarsened too, if each aggregate has `width` unknowns.

    It is as well conditioned as a mass matrix, for which Schur builds all that it can.
    """
    reach = -(-width // node_size)
    aggregates = 2 * DIRECT_ROWS // width + 8
    nodes = aggregates * _AGGREGATE_REACHES * reach
    diagonals = [-1.0] * reach + [2.5 * reach] + [-1.0 if hermitian else -0.5] * reach
    line = sp.diags_array(diagonals, offsets=range(-reach, reach + 1), shape=(nodes, nodes))
    return sp.csr_array(sp.kron(line, sp.eye_array(node_size), "csr"))
