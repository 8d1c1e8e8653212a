"""Forecasts how many iterations a solve still needs, and how many a better preconditioner would be worth.

Nothing here looks at a clock. Costs are in the bytes that a CPU could have read meanwhile.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

_SETUP = 4e9
_SETUP_ENTRY = 3000
_SETUP_ROW = 15_000
_CYCLES = 100
"""The iterations of multigrid, counted in those of a scaling."""
_ORDERS_SETUP = 30
"""The set-up of the lower polynomial orders, counted likewise."""
_ELEMENT_ENTRIES = 27
_POINT_BYTES = 52
"""Six geometric factors and an index."""
_ITERATION = 5e5
_STORED_BYTE = 1.7
_ITERATION_VALUES = 8
_POWER_LAW = 1.45
"""The residual falls as a power of the iterations if doubling them adds under so many times as many digits as the last
doubling did. At a steady rate it adds twice as many."""
_ITERATIONS_PER_WIDTH = 0.35
"""A scaling takes about so many iterations, over the matrix's leakage, to divide the residual of diffusion by e."""
_LEAST_LEAKAGE = 1e-3
"""A singular matrix has none, which says nothing of its width."""


class Forecast(NamedTuple):
    """The iterations that it will take to meet the tolerance, and whether the least residual falls ever more slowly."""

    remaining: float
    is_slowing: bool


def iteration_values(method: str, restart: int, columns: int) -> int:
    """About how many values an iteration moves for each row, apart from its product."""
    return columns * (_ITERATION_VALUES + (2 * restart if method.endswith("gmres") else 0))


def worth_of_multigrid(rows: int, entries: int, stored_bytes: int, vector_bytes: int) -> float:
    """The iterations of a scaling that take as long as multigrid's set-up and solve."""
    setup = _SETUP + _SETUP_ENTRY * entries + _SETUP_ROW * rows
    return setup / (_ITERATION + _STORED_BYTE * stored_bytes + vector_bytes) + _CYCLES


def worth_of_p_multigrid(elements: int, order: int, vector_bytes: int) -> float:
    """The same for spectral elements, whose assembled matrix of order 1 has about a row for each element."""
    stored_bytes = _POINT_BYTES * elements * (order + 1) ** 3
    return worth_of_multigrid(elements, _ELEMENT_ENTRIES * elements, stored_bytes, vector_bytes) + _ORDERS_SETUP


def by_recent_rate(residuals: Sequence[float], tolerance: float) -> Forecast:
    """The forecast from the later half of the iterations."""
    half = len(residuals) // 2
    first, middle, last = (min(residuals[:stop]) for stop in (1, half + 1, None))
    if not 0 < last < middle:
        return Forecast(math.inf, middle < first)
    remaining = (len(residuals) - 1 - half) * math.log(last / tolerance) / math.log(middle / last)
    return Forecast(remaining, is_slowing=middle / last < first / middle)


def by_leakage(residuals: Sequence[float], tolerance: float, leakage: Callable[[], float]) -> float:
    """The iterations that a scaling still needs if the matrix is one of diffusion, or 0 if the residuals deny that.

    Its first iterations remove rough errors at a rate that says nothing of the smooth ones.
    """
    done = len(residuals) - 1
    quarter, half, last = (min(residuals[: stop + 1]) for stop in (done // 4, done // 2, done))
    if not last > tolerance or math.log(half / last) > _POWER_LAW * math.log(quarter / half):
        return 0
    return _ITERATIONS_PER_WIDTH * math.log(last / tolerance) / max(leakage(), _LEAST_LEAKAGE)
