"""The Helmholtz operator as a sparse matrix."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import scipy.sparse as sp

from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.elements.numbering import Numbering
from ust_dist.elements.shard import ElementShard, chunks
from ust_dist.emit.helmholtz.form import PAIRS
from ust_dist.linalg.csr.pattern import CsrMatrix, Distribution
from ust_dist.linalg.csr.scipy_rows import Triplets, sum_of_triplets
from ust_dist.linalg.layout import Layout
from ust_dist.linalg.worker import Worker
from ust_dist.tensor.memory import require_memory
from ust_dist.tensor.types import Array

_ENTRY_BYTES = 70


def assemble(
    worker: Worker, layout: Layout, numbering: Numbering, shards: list[ElementShard], extra: Array
) -> CsrMatrix:
    """Returns the operator as a sparse matrix. Collective. `extra` is added to the diagonal of this rank's rows.

    A point meets those of its three planes in a deformed element, and of its three lines in a box.
    """
    side = numbering.side
    groups = [each.group for shard in shards for each in shard.groups]
    entries = sum(each.count * 3 * side ** (4 + (not each.form.is_affine)) for each in groups)
    with raise_on_all_ranks(worker.comm):
        require_memory(_ENTRY_BYTES * entries, "Assembling a worker's elements", "Use more nodes, or chebyshev.")
    extras = (extra[start:stop] for start, stop in pairwise(layout.local_bounds))
    terms = (part for shard, own in zip(shards, extras, strict=True) for part in _terms(numbering, shard, own))
    return sum_of_triplets(worker, Distribution.of((layout.extent,) * 2, layout), np.dtype(float), terms)


def _terms(numbering: Numbering, shard: ElementShard, extra: Array) -> Iterator[Triplets]:
    side = numbering.side
    for shard_group in shard.groups:
        D = shard_group.group.host["D"].astype(float)
        for span in chunks(shard_group.elements, side):
            elements = shard_group.elements[span]
            nodes, place = np.unique(numbering.nodes(elements).ravel(), return_inverse=True)
            free = np.flatnonzero(~numbering.fixed(elements).ravel())
            gather = sp.csr_array((np.ones(len(free)), (free, place[free])), (len(place), len(nodes)))
            lines = (sp.kron(D, sp.eye_array(side**axis), "csr") for axis in range(3))
            gradient = sp.vstack([sp.kron(sp.eye_array(len(place) // d.shape[0]), d, "csr") @ gather for d in lines])
            factors = dict(zip(PAIRS, shard_group.group.factors(np.arange(span.start, span.stop)), strict=True))
            blocks = [[sp.diags_array(factors[min(a, b), max(a, b)].ravel()) for b in range(3)] for a in range(3)]
            matrix = (gradient.T.tocsr() @ (sp.block_array(blocks, format="csr") @ gradient)).tocoo()
            yield nodes[matrix.row], nodes[matrix.col], matrix.data
    rows = np.arange(shard.owned.start, shard.owned.stop)
    yield rows, rows, extra.astype(float)
