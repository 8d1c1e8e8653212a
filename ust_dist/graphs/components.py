"""Connected components, by hooking and shortcutting, after Shiloach and Vishkin.

Each vertex points to the root of its tree, which is the tree's lowest vertex. In a round, each root is hooked under the
lowest root that an edge of its tree reaches, and the trees are flattened again. A tree that neither hooks nor is hooked
onto has a lower neighbour in the next round. So two rounds halve the trees of a component, whatever its diameter.
"""

from itertools import count
from typing import Any

import numpy as np

from ust_dist import progress
from ust_dist.api.array import DistArray
from ust_dist.api.dist_tensor import DistTensor
from ust_dist.errors import InputError
from ust_dist.graphs.graph import as_result, open_graph, run_on_workers
from ust_dist.linalg import indexing
from ust_dist.linalg.vector import Vector
from ust_dist.progress_display import shows_progress
from ust_dist.tensor.types import index_type


@shows_progress
def connected_components(
    A: Any, *, directed: bool = True, connection: str = "weak", return_labels: bool = True, distributed: bool = False
) -> Any:
    """Finds the connected components of a graph.

    Collective. Every stored entry is an edge, even an explicit zero, and joins its vertices in both directions.

    Args:
        A: A DistTensor, or any source of `distribute`, which is then loaded in this process. An entry at (i, j) is an
            edge from i to j.
        directed: Whether the edges have directions, as in SciPy. It only decides whether `"strong"` is refused.
        connection: `"weak"`, or for a graph that is not directed also `"strong"`, which is then the same.
        return_labels: Whether to return each vertex's component too.
        distributed: Whether the result stays on the workers as a DistArray. With labels, several MPI ranks need this.

    Returns:
        The number of components, and with `return_labels` the component of each vertex, in the form of `pagerank`'s
            result. Components are numbered from 0 in the order of their first vertices, as by SciPy.

    Raises:
        Error: If A is not square with one set of labels, or strong components of a directed graph are asked for.
    """
    if not isinstance(connection, str) or connection.lower() not in ("weak", "strong"):
        raise InputError(f'connection must be "weak" or "strong", not {connection!r}.')
    if directed and connection.lower() == "strong":
        raise InputError(
            "Strong components are not computed, since on distributed shards they take a product for each edge of the "
            'longest path. Use connection="weak", or give A.to_scipy() to scipy.sparse.csgraph.connected_components.'
        )
    with open_graph("connected_components", A, weighted=False) as graph:

        def attempt() -> Any:
            components, total = run_on_workers(graph, _find_components)
            return (total, as_result(graph, components, distributed, "component")) if return_labels else total

        return graph._view.handle.engine.repeat_after_loss(attempt)


def _no_weight(weight: Any) -> Any:
    return np.where(weight == 0, 0, 0)  # an integer, whatever the weight's type


def _find_components(graph: DistTensor) -> tuple[Vector, int]:
    """On a worker: the component of each vertex, and the number of components."""
    matrix = graph._view.handle.matrix
    matrix.worker.comm.record_call(f"connected_components of {matrix.name}")
    place = graph._view.place(0)
    vertices = DistArray(indexing.row_numbers(matrix.worker, matrix.local.layouts[0]), place)
    roots = vertices
    for done in count(1):
        lowest = roots.copy()
        for edges in (graph, graph.T):
            edges.matmul(roots, out=lowest, semiring="min_plus", accumulate=True, prolog_a=_no_weight)
        bordering = (lowest < roots).sum()
        progress.report("Joining components", done, None, f"{bordering:,} vertices on borders")
        if not bordering:
            break
        roots = _flattened(DistArray(indexing.minimum_at(roots._vector, roots._vector, lowest._vector), place))
    numbers, total = indexing.prefix_sums((roots == vertices).astype(np.int64)._vector)
    return indexing.take(numbers, roots._vector).as_type(index_type(graph.shape[0])), total


def _flattened(parents: DistArray) -> DistArray:
    """The root of each vertex's tree. Each step halves the depth."""
    while True:
        grandparents = DistArray(indexing.take(parents._vector, parents._vector), parents._place)
        if not (grandparents < parents).sum():
            return parents
        parents = grandparents
