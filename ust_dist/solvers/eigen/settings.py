"""What is asked of eigsh and svd, and what comes of them."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from ust_dist.errors import InputError
from ust_dist.linalg.vector import Vector
from ust_dist.solvers.checkpointing import Checkpoints
from ust_dist.solvers.settings import default_tolerance
from ust_dist.tensor.types import Array, DType

_LEAST_MAXITER = 1000


@dataclass(frozen=True)
class SpectrumSettings:
    """The options of eigsh or svd other than a preconditioner, checked. `which` is "SA" or "LA"."""

    k: int
    which: str = "LA"
    tol: float | None = None
    maxiter: int | None = None
    checkpoints: Checkpoints | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.k, Integral) or isinstance(self.k, bool) or self.k < 1:
            raise InputError(f"k must be a whole number from 1, not {self.k!r}.")
        if not isinstance(self.which, str) or self.which not in ("SA", "LA"):
            raise InputError(
                f'which must be "SA" for the smallest eigenvalues or "LA" for the largest, not {self.which!r}. Both go '
                'by sign and not by magnitude. For the lowest modes of a structure, use `which="SA"`.'
            )
        if self.tol is not None and not (isinstance(self.tol, Real) and 0 <= float(self.tol) < 1):
            raise InputError(f"tol must be a number from 0 to below 1, such as 1e-8, not {self.tol!r}.")
        if self.maxiter is not None and not (isinstance(self.maxiter, Integral) and self.maxiter >= 0):
            raise InputError(f"maxiter must be a whole number that is not negative, not {self.maxiter!r}.")

    def __str__(self) -> str:
        """Tells these settings from others, for ranks that compare their calls."""
        tol = None if self.tol is None else float(self.tol)
        return f"k={self.k}, which={self.which}, tol={tol}, maxiter={self.maxiter}, {self.checkpoints}"

    def tol_for(self, dtype: DType) -> float:
        """The tolerance for a result of this type."""
        return default_tolerance(dtype) if self.tol is None else float(self.tol)

    def maxiter_for(self, rows: int) -> int:
        return max(_LEAST_MAXITER, 10 * rows) if self.maxiter is None else int(self.maxiter)


class Spectrum(NamedTuple):
    """What the ranks report: the values, and the eigenvectors or the left and the right singular vectors."""

    values: Array
    vectors: tuple[Vector, ...]
    residuals: Array
    """The norm of each true residual, relative to its value."""
    is_converged: Array
    reason: str
    """converged, maxiter or stagnated."""
    iterations: int
    resumed_from: int | None
    precond: str
    tol: float


def relative_residuals(residuals: Array, values: Array, floors: Array, tol: float) -> Array:
    """Where rounding allows only the residual in `floors`, the size whose tolerance that is stands for the value."""
    sizes = np.maximum(abs(values), floors / max(tol, float(np.finfo(float).eps)))
    relative: Array = residuals / np.where(sizes > 0, sizes, 1)
    return relative
