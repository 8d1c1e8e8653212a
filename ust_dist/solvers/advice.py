"""Says why a solve has failed, and what to try. It names only what applies to the matrix and is not in use yet."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ust_dist.linalg.assembled import AssembledOperator
from ust_dist.linalg.high_order import HighOrderOperator
from ust_dist.linalg.operator import LinearOperator
from ust_dist.solvers.equilibration import Equilibration
from ust_dist.solvers.inspection import diagonal_signs
from ust_dist.solvers.methods import SYMMETRIC
from ust_dist.solvers.settings import SUCCESSES, SolveSettings
from ust_dist.tensor.types import Array, DType

_LONG_RESTART = 200


@dataclass(frozen=True)
class Incompatibility:
    """A part of b that lies in the null space and exceeds the tolerance."""

    share: float
    """Its norm, relative to that of b."""
    is_constant: bool
    is_only_obstacle: bool
    """Whether the solve has converged for the rest of b."""

    def describe(self, *, has_elements: bool) -> str:
        """The cause and its cure. With spectral elements, b is the source times the mass, so the source is mended."""
        if not self.is_constant:
            cure = "Subtract from b its projection on null_space"
        elif has_elements:
            cure = "Subtract from the source f its weighted mean, H.mass() @ f / H.mass().sum()"
        else:
            cure = "Subtract the mean of b"
        text = (
            f"The matrix is singular, and a part of b, {self.share:.3g} of its norm, lies in the null space, where no "
            f"x can match it. {cure}, or check that the sources and the boundary conditions balance."
        )
        if self.is_only_obstacle:
            text += " x is the least-squares solution, and is returned or written all the same."
        return text


class Attempt(NamedTuple):
    """The last method and preconditioner of a solve, its type, and what has become of the ones before."""

    method: str
    precond: str
    dtype: DType
    tried: list[str]


@dataclass(frozen=True)
class _FailedSolve:
    """The circumstances of a failed solve."""

    method: str
    precond: str
    settings: SolveSettings
    hermitian: bool
    signs: set[int] | None
    stored: bool
    has_elements: bool
    single_precision: bool
    has_tried_others: bool
    """Whether `auto` has gone through its preconditioners."""

    def other_method(self) -> list[str]:
        if self.method in SYMMETRIC and self.settings.method != "auto":
            return ['`method="auto"`']
        return ['`method="gmres"`'] if self.method in (*SYMMETRIC, "cocg", "bicgstab") else []

    def stronger_preconditioner(self) -> list[str]:
        name = self.precond.partition("(")[0]
        if self.method == "lsqr":
            return ['`precond="jacobi"`'] if name == "none" and self.stored else []
        if self.has_tried_others:
            return []
        definite = self.signs in ({1}, {-1})
        if self.has_elements:
            return [] if name in ("amg", "lu") else ['`precond="amg"`']
        if not self.stored:
            suits = self.hermitian and (definite or self.signs is None)
            return ['`precond="chebyshev"`'] if suits and name in ("none", "jacobi") else []
        names = ["amg", "lu"] if definite else ["schur", "ilu", "lu"]
        return [f'`precond="{each}"`' for each in names[names.index(name) + 1 if name in names else 0 :]]

    def longer_restart(self) -> list[str]:
        short = self.method.endswith("gmres") and self.settings.restart < _LONG_RESTART
        return [f"`restart={_LONG_RESTART}`"] if short else []

    def wider_type(self) -> list[str]:
        return ["double precision"] if self.single_precision else []

    def if_singular(self) -> str:
        if self.method == "lsqr" or not self.stored:
            return ""
        return f" If the matrix is singular and b is not in its range, {self.lsqr()} finds the least-squares solution."

    def lsqr(self) -> str:
        return '`method="lsqr"`' if self.precond in ("none", "jacobi") else '`method="lsqr"` with `precond="none"`'


def advice(
    matrix: LinearOperator,
    equilibration: Equilibration,
    settings: SolveSettings,
    reasons: Array,
    attempt: Attempt,
    incompatibility: Incompatibility | None,
) -> str:
    """Collective. The advice for the first system that has failed, or an empty text if none has."""
    reason = next((each for each in reasons if each not in SUCCESSES), None)
    if reason is None:
        return ""
    method, precond, dtype, tried = attempt
    stored = isinstance(matrix, AssembledOperator)
    has_elements = isinstance(matrix, HighOrderOperator)
    signs = None if method == "lsqr" else diagonal_signs(matrix)
    single = np.finfo(dtype).bits == 32
    failure = _FailedSolve(
        method, precond, settings, equilibration.hermitian, signs, stored, has_elements, single, bool(tried)
    )
    if incompatibility is None:
        return _advice_for(reason, failure, finite=equilibration.finite) + _account(tried)
    cause = incompatibility.describe(has_elements=has_elements)
    if not incompatibility.is_only_obstacle:
        return f"{_advice_for(reason, failure, finite=equilibration.finite)} {cause}"
    return f"{cause} It counts as converged under {failure.lsqr()}." if stored else cause


def _advice_for(reason: str, failure: _FailedSolve, *, finite: bool) -> str:
    method, precond = failure.method, failure.precond
    methods = failure.other_method()
    preconditioners = failure.stronger_preconditioner()
    match reason:
        case "maxiter":
            unsuitable = methods if method in SYMMETRIC and not failure.hermitian else []
            options = unsuitable or ["a larger `maxiter=`", *preconditioners, *failure.longer_restart()]
            return f"The iteration limit was reached.{_try(options)}"
        case "indefinite":
            cause = "The matrix or the preconditioner is indefinite, singular or not symmetric, so CG does not apply."
            return f"{cause}{_try(methods)}"
        case "not_finite":
            if not finite:
                return "The matrix holds an infinity or NaN."
            plainer = [] if precond in ("none", "jacobi") else ['`precond="auto"`']
            return f"An infinity or NaN appeared.{_try([*methods, *plainer, *failure.wider_type()])}"
        case "stagnated":
            options = [*methods, *preconditioners, *failure.longer_restart(), *failure.wider_type()]
            return f"The true residual has stopped falling.{_try(options)}{failure.if_singular()}"
        case "diverged":
            return f"The residual grew without bound.{_try(methods)}{failure.if_singular()}"
    needs = " MINRES needs a positive definite preconditioner." if method == "minres" else ""
    return f"The method had to divide by zero.{needs}{_try(methods)}{failure.if_singular()}"


def _account(tried: list[str]) -> str:
    """What `auto` has been through, and what would let it do better."""
    if not tried:
        return ""
    return (
        f" Before that, {'; '.join(tried)}. It would help to know `coordinates=` for elasticity, "
        "`fields=` for a saddle point, or `null_space=` for a singular matrix."
    )


def _try(options: list[str]) -> str:
    if not options:
        return ""
    listed = options[0] if len(options) == 1 else f"{', '.join(options[:-1])} or {options[-1]}"
    return f" Try {listed}."
