"""What is asked of a solve, and what comes of it."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from ust_dist.errors import InputError
from ust_dist.solvers.checkpointing import Checkpoints
from ust_dist.solvers.methods import METHODS
from ust_dist.tensor.types import Array, DType

_MOST_RESTART = 1000
_REAL = (float, int, Real)
"""The first two are told apart much faster than the abstract class that includes them."""

SUCCESSES = ("converged", "least_squares")
"""The reasons of a solve that has found x."""


def default_tolerance(dtype: DType) -> float:
    """The relative tolerance of a solve or a spectrum in this type, if the user gives none."""
    return 1e-8 if np.finfo(dtype).bits == 64 else 1e-5


@dataclass(frozen=True)
class SolveSettings:
    """The options of a solve other than its preconditioner, checked."""

    method: str = "auto"
    rtol: float | None = None
    maxiter: int | None = None
    restart: int = 30
    checkpoints: Checkpoints | None = None
    atol: float = 0.0
    damp: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.method, str) or self.method not in ("auto", *METHODS):
            raise InputError(f"The method {self.method!r} is not one of auto, {', '.join(METHODS)}.")
        if self.rtol is not None and not (isinstance(self.rtol, _REAL) and 0 <= float(self.rtol) <= 1):
            raise InputError(f"rtol must be a number from 0 to 1, such as 1e-8, not {self.rtol!r}.")
        if not (isinstance(self.atol, _REAL) and 0 <= float(self.atol) < math.inf):
            raise InputError(f"atol must be a finite number that is not negative, not {self.atol!r}.")
        if not (isinstance(self.damp, _REAL) and 0 <= float(self.damp) < math.inf):
            raise InputError(f"damp must be a finite number that is not negative, not {self.damp!r}.")
        if self.damp and self.method not in ("auto", "lsqr"):
            raise InputError(f'damp is for least squares, which {self.method} does not solve. Use `method="lsqr"`.')
        if self.maxiter is not None and not (
            isinstance(self.maxiter, _REAL) and float(self.maxiter) >= 0 and self.maxiter % 1 == 0
        ):
            raise InputError(f"maxiter must be a whole number that is not negative, not {self.maxiter!r}.")
        if not isinstance(self.restart, int | Integral) or not 0 < self.restart <= _MOST_RESTART:
            raise InputError(f"restart must be a whole number from 1 to {_MOST_RESTART:,}, not {self.restart!r}.")

    def __str__(self) -> str:
        """Tells these settings from others, for ranks that compare their calls. A number's type makes no difference."""
        rtol = None if self.rtol is None else float(self.rtol)
        maxiter = None if self.maxiter is None else int(self.maxiter)
        options = (
            f"method={self.method}, rtol={rtol}, atol={float(self.atol)}, maxiter={maxiter}, restart={self.restart}"
        )
        if self.damp:
            options += f", damp={float(self.damp)}"
        return f"{options}, {self.checkpoints}" if self.checkpoints else options

    @property
    def asks_for_least_squares(self) -> bool:
        """Whether even a square system is to be solved by least squares."""
        return self.method == "lsqr" or bool(self.damp)

    def rtol_for(self, dtype: DType) -> float:
        """The relative tolerance of a solve in this type."""
        return default_tolerance(dtype) if self.rtol is None else float(self.rtol)


class Outcome(NamedTuple):
    """What the ranks report of a solve. The fields are those of a Solution."""

    reasons: Array
    residuals: Array
    """Both have an element for each system."""
    iterations: int
    history: Array
    method: str
    precond: str
    rtol: float
    seconds: float
    resumed_from: int | None
    advice: str
    stopped: bool
    """Whether a callback has ended the solve. The reasons are then as if it had reached `maxiter`."""
