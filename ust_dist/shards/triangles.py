"""Decides whether `auto` stores only one triangle of a matrix with dense blocks.

Without blocks, each mirror image needs its own addition to y, which costs as much as its bytes save.
"""

from dataclasses import replace

from ust_dist.shards.analysis import Analysis
from ust_dist.shards.candidates import Candidate
from ust_dist.shards.regular import InPairs
from ust_dist.tensor.parser import parse

LEAST_ENTRIES = 1 << 21
"""A smaller matrix comes from a cache, where a triangle's additions to y cost more than its bytes save."""
_LEAST_BLOCKS = 6
"""In shorter rows the diagonal and the vectors take too large a share."""
_LEAST_BANDS = 24
"""Threads work a band's width apart, so a matrix needs this many bands to keep 8 to 16 of them busy."""
_LEAST_SHARE = 0.9


def triangle_of(whole: Candidate, matrix: Analysis) -> Candidate | None:
    """Returns the same format for one triangle, if a CPU's product gains from that.

    The diagonal blocks, and the entries that have no mirror image near their own value, go into a second part.
    """
    size = parse(whole.format).block(1)
    reach = matrix.rows // _LEAST_BANDS
    if matrix.nnz < LEAST_ENTRIES or matrix.rows != matrix.columns or matrix.rows % size:
        return None
    if size == 1 or whole.held < matrix.nnz - 0.5 or matrix.nnz < _LEAST_BLOCKS * size * matrix.rows:
        return None
    is_near = abs(matrix.distance) <= reach
    if matrix.count(is_near) < _LEAST_SHARE * matrix.nnz:
        return None
    if (share := matrix.symmetry(up_to_rounding=True)) < _LEAST_SHARE:
        return None
    return replace(
        whole,
        format=f"{whole.format} {{symmetric: pattern}}",
        reason=f"{whole.reason}, symmetric",
        held=share * matrix.count(is_near & (matrix.row // size != matrix.column // size)),
        select=InPairs(size, reach),
    )
