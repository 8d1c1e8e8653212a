"""PageRank, by the power method."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from ust_dist import progress
from ust_dist.api import operands
from ust_dist.api.array import DistArray
from ust_dist.api.dist_tensor import DistTensor
from ust_dist.api.kinds import is_pandas_frame
from ust_dist.errors import InputError, NotConverged
from ust_dist.graphs.graph import (
    as_result,
    filled,
    in_internal_order,
    lightest_edges,
    open_graph,
    run_on_workers,
    unit_weight,
)
from ust_dist.linalg import reductions
from ust_dist.linalg.vector import Vector
from ust_dist.progress_display import shows_progress

_LEAST_MAXITER = 1000
_SEVERAL = "For several, give a frame with a column for each, as in pd.DataFrame(dict_of_dicts).fillna(0)."


@shows_progress
def pagerank(
    A: Any,
    *,
    damping: float = 0.85,
    personalization: Any = None,
    weighted: bool = True,
    tol: float = 1e-10,
    maxiter: int | None = None,
    distributed: bool = False,
) -> Any:
    """Ranks the vertices of a graph by PageRank.

    Collective.

    Args:
        A: A DistTensor, or any source of `distribute`, which is then loaded in this process. An entry at (i, j) is an
            edge from i to j.
        damping: The probability of following an edge and not jumping, from 0 to 1.
        personalization: The weights of the vertices on which a jump lands, also from a dead end: an array, or by label
            a dict, a Series or a frame. Each column gives a ranking of its own. None weighs all alike.
        weighted: Whether the values weigh the edges. Otherwise each counts as 1.
        tol: The iteration ends when a step changes the ranks by at most this in all.
        maxiter: The most steps. None allows as many as any graph can need at this damping, and at least 1,000.
        distributed: Whether the result stays on the workers as a DistArray. With labels, several MPI ranks need this.

    Returns:
        The ranks, which add up to 1 in each column. They are a NumPy array, a Dask Series or frame if A has labels, or
            a DistArray if `distributed`.

    Raises:
        NotConverged: If the steps run out. Its `solution` has the last ranks.
        Error: If A is not square with one set of labels, a weight is negative or not finite, or the personalization
            adds up to 0 or has a label that A lacks.
    """
    if not (isinstance(damping, Real) and 0 <= damping <= 1 and isinstance(tol, Real) and tol >= 0):
        raise InputError(f"damping must be from 0 to 1, and tol not negative, but they are {damping!r} and {tol!r}.")
    if maxiter is None:
        maxiter = _sufficient_iterations(float(damping), float(tol))
    if not isinstance(maxiter, Integral) or maxiter < 1:
        raise InputError(f"maxiter must be a whole number from 1, not {maxiter!r}.")
    with open_graph("pagerank", A, weighted) as graph:

        def attempt() -> tuple[Any, float]:
            given = None if personalization is None else _preferences(graph, personalization)
            preferences = None if given is None else given._vector
            ranks, change = run_on_workers(
                graph, _iterate, preferences, float(damping), weighted, float(tol), int(maxiter)
            )
            return _as_result(graph, ranks, given, distributed), change

        result, change = graph._view.handle.engine.repeat_after_loss(attempt)
    if not change <= tol:
        raise NotConverged(
            f"The ranks still changed by {change:.3g} after {maxiter:,} iterations. Raise maxiter or tol.", result
        )
    return result


def _as_result(graph: DistTensor, ranks: Vector, personalization: DistArray | None, distributed: bool) -> Any:
    """Columns have the names of the personalization's frame, or else numbers as text, which Parquet needs."""
    if personalization is None or personalization.ndim == 1:
        return as_result(graph, ranks, distributed, "pagerank")
    if personalization._heading is None:
        return as_result(graph, ranks, distributed, "pagerank", list(map(str, range(personalization.shape[1]))))
    named = as_result(graph, ranks, distributed=True, name="pagerank")._headed(personalization._heading)
    return named if distributed else named.to_dask_dataframe()


def _sufficient_iterations(damping: float, tol: float) -> int:
    """The first step changes the ranks by at most 2, and each later one by at most `damping` times the last."""
    if not (0 < damping < 1 and 0 < tol < 2):
        return _LEAST_MAXITER
    return max(_LEAST_MAXITER, 2 + math.ceil((math.log(tol) - math.log(2)) / math.log(damping)))


def _iterate(
    graph: DistTensor, preferences: Vector | None, damping: float, weighted: bool, tol: float, maxiter: int
) -> tuple[Vector, float]:
    """On a worker: the last ranks, and the most by which the last step has changed a column of them."""
    graph._view.handle.engine.comm.record_call(f"pagerank({damping=}, {weighted=}, {tol=}, {maxiter=})")
    weight = None if weighted else unit_weight
    ones = filled(graph, 1)
    outgoing = graph.matmul(ones, prolog_a=weight)
    if weighted and (lightest_edges(graph).sum() < 0 or outgoing.sum() == np.inf):
        raise InputError("PageRank needs finite weights that are not negative. With weighted=False they are ignored.")
    dead_ends = outgoing == 0
    share = np.where(dead_ends, 0, 1 / outgoing)
    if not share.sum() < np.inf:
        raise InputError("The weights of a vertex are too small to divide by. Scale them up.")
    landing = _landing(ones if preferences is None else in_internal_order(graph, preferences))
    if landing.ndim > 1:
        dead_ends = dead_ends[:, None]
        share = share[:, None]
    rank, incoming = landing, graph.T
    is_running = np.ones(landing.shape[1:], bool)
    for done in range(1, maxiter + 1):
        jumping = 1 - damping + damping * _totals(rank * dead_ends)
        new = incoming.matmul(rank * share, out=landing * jumping, alpha=damping, beta=1, prolog_a=weight)
        if not is_running.all():
            new = np.where(is_running, new, rank)
        changes = _totals(abs(new - rank))
        is_running = ~(changes <= tol)
        change = float(changes.max())
        rank = new
        progress.report("Ranking", done, None, f"change {change:.2e}")
        if change <= tol:
            break
    return rank._vector, change


def _totals(array: DistArray) -> Any:
    """The sum of a vector, or of each column."""
    return reductions.total_as_stored(array._vector, 0)


def _landing(weights: DistArray) -> DistArray:
    """The probability that a jump lands on each vertex."""
    if weights.shape[1:] == (0,):
        raise InputError("The personalization has no columns. Give one for each ranking.")
    if weights.dtype.kind == "c" or (weights < 0).any():
        raise InputError("personalization must hold real weights that are not negative.")
    weights = weights.astype(float)
    totals = weights.sum(axis=0)
    for column, total in enumerate(np.ravel(totals)):
        if not 0 < total < np.inf and weights.shape[0]:
            where = f" in column {column}, counted from 0" if weights.ndim > 1 else ""
            raise InputError(f"The personalization's weights on the graph's vertices add up to {total}{where}.")
    landing: DistArray = weights / totals
    return landing


def _is_reordered_frame(given: Any) -> bool:
    """Whether it is a pandas Series or frame whose index says something else than the positions of its values."""
    return is_pandas_frame(given) and not np.array_equal(given.index, np.arange(len(given)))


def _preferences(A: DistTensor, given: Any) -> DistArray:
    """The user's personalization on the workers."""
    if not A._view.handle.labels and (isinstance(given, Mapping) or _is_reordered_frame(given)):
        raise InputError(
            "The graph has no labels, so its personalization is a NumPy array with a weight for each vertex, in order."
        )
    if isinstance(given, list | tuple) and any(isinstance(each, Mapping) for each in given):
        raise InputError(f"The personalization cannot be a list of dicts. {_SEVERAL}")
    if isinstance(given, Mapping):
        import pandas as pd

        if not all(isinstance(weight, Real | np.bool_) for weight in given.values()):
            raise InputError(f"The weights of the personalization must be real numbers. {_SEVERAL}")
        given = pd.Series(list(given.values()), pd.Index(list(given), tupleize_cols=False), dtype=float)
    return operands.to_distarray(A._view, given, 0, "The personalization", refuse_unknown=True)
