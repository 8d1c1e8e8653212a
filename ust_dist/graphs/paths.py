"""Shortest paths, by Bellman and Ford's method: products over the min-plus semiring until nothing changes."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np

from ust_dist import progress
from ust_dist.api import operands
from ust_dist.api.dist_tensor import DistTensor
from ust_dist.devices.dlpack import on_host
from ust_dist.errors import InputError
from ust_dist.graphs.graph import (
    as_result,
    filled,
    in_internal_order,
    lightest_edges,
    open_graph,
    run_on_workers,
    unit_weight,
)
from ust_dist.linalg.vector import Vector
from ust_dist.progress_display import shows_progress


@shows_progress
def shortest_paths(
    A: Any, sources: Any, *, directed: bool = True, weighted: bool = True, distributed: bool = False
) -> Any:
    """Finds the distances from some vertices of a graph to all others.

    Collective. Each edge of the longest path costs a product. An explicit zero is an edge.

    Args:
        A: A DistTensor, or any source of `distribute`, which is then loaded in this process. An entry at (i, j) is an
            edge from i to j.
        sources: A vertex, or a list of them. They are named by their labels if A has any, and otherwise by number.
        directed: Whether an edge leads only from its row to its column.
        weighted: Whether the values are the edges' lengths, which may be negative. Otherwise each counts as 1.
        distributed: Whether the result stays on the workers as a DistArray. With labels, several MPI ranks need this.

    Returns:
        The distances, in the form of `pagerank`'s result, with a column for each source of a list. What cannot be
            reached is at infinity.

    Raises:
        Error: If A is not square with one set of labels, a source is not a vertex, or a negative cycle can be reached.
            Also if the weights of parallel edges were summed by default: make the tensor with `duplicates="min"`.
    """
    sources = on_host(sources)
    several = isinstance(sources, Iterable) and not isinstance(sources, str | bytes) and getattr(sources, "ndim", 1) > 0
    with open_graph("shortest_paths", A, weighted) as graph:
        has_tuples = any(len(each.record.columns) > 1 for each in graph._view.labels)
        several &= not (has_tuples and isinstance(sources, tuple))
        listed = list(sources) if several else [sources[()] if isinstance(sources, np.ndarray) else sources]
        if not graph.shape[0] or not listed:
            raise InputError("Shortest paths need a vertex to start from.")

        def attempt() -> Any:
            starts = _starts(graph, listed, several)
            distances = run_on_workers(graph, _relax, starts, directed, weighted)
            return as_result(graph, distances, distributed, "distance", listed if several else None)

        return graph._view.handle.engine.repeat_after_loss(attempt)


def _relax(graph: DistTensor, starts: Vector, directed: bool, weighted: bool) -> Vector:
    """On a worker: the distances, from those in `starts`, which are 0 or infinite."""
    graph._view.handle.engine.comm.record_call(f"shortest_paths({directed=}, {weighted=})")
    if weighted:
        _refuse_summed_edges(graph)
    floor = lightest_edges(graph).sum() if weighted else 0
    if floor < 0 and not directed:
        raise InputError("Without directions, an edge of negative weight is a negative cycle.")
    weight = None if weighted else unit_weight
    directions = (graph.T,) if directed else (graph.T, graph)
    distances = in_internal_order(graph, starts)
    for done in range(graph.shape[0]):
        new = distances.copy()
        for edges in directions:
            edges.matmul(distances, out=new, semiring="min_plus", accumulate=True, prolog_a=weight)
        improved = (new < distances).sum()
        distances = new
        progress.report("Relaxing", done + 1, None, f"{improved:,} improved")
        if not improved:
            return distances._vector
        if floor < 0 and (distances < 1.001 * floor).any():  # a path leaves no vertex twice
            break
    raise InputError("A cycle of negative weight can be reached, so there are no shortest paths.")


def _refuse_summed_edges(graph: DistTensor) -> None:
    handle = graph._view.handle
    if handle.matrix.forms.is_summed():
        makers = "from_dataframe" if handle.labels else "read, distribute, partition, from_coo or from_local_rows"
        raise InputError(
            "The graph has parallel edges, whose weights were summed when the tensor was made, so its paths would be "
            f'too long. Make it again from its edges, and give duplicates="min" to {makers}. If the sums are meant, '
            'give duplicates="sum". To count edges instead, give weighted=False to shortest_paths.'
        )


def _starts(graph: DistTensor, sources: list[Any], several: bool) -> Vector:
    """The distances before the first step: 0 at each column's source, and infinite elsewhere."""
    if not graph._view.handle.labels:
        for source in sources:
            if not isinstance(source, Integral) or isinstance(source, bool) or not 0 <= int(source) < graph.shape[0]:
                raise InputError(f"The vertices are numbered from 0 to {graph.shape[0] - 1:,}, so {source!r} is none.")
        return run_on_workers(graph, _numbered_starts, [int(source) for source in sources], several)
    import pandas as pd

    places = {label: row for row, label in enumerate(dict.fromkeys(sources))}
    rows = [[0 if places[source] == row else np.inf for source in sources] for row in range(len(places))]
    table = pd.DataFrame(rows, pd.Index(list(places), name="vertex", tupleize_cols=False), dtype=float)
    given = table if several else table[0]
    return operands.to_distarray(graph._view, given, 0, "The list of sources", np.inf, refuse_unknown=True)._vector


def _numbered_starts(graph: DistTensor, sources: list[int], several: bool) -> Vector:
    graph._view.handle.engine.comm.record_call(f"shortest_paths from {sources}")
    return filled(graph, np.inf, sources, (len(sources),) if several else ())._vector
