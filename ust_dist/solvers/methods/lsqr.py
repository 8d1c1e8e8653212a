"""Paige and Saunders's LSQR, which minimises |b - A x| for a matrix of any shape and rank."""

import numpy as np

from ust_dist.emit.ir import BOOL, Expr, cast, maximum, minimum, select
from ust_dist.emit.steps import SCALAR, dot, sqrt
from ust_dist.linalg.plan import Plan
from ust_dist.solvers.damping import Damped, Undamped
from ust_dist.solvers.iteration import Stop
from ust_dist.solvers.preconditioners.base import Scaling
from ust_dist.solvers.system import LeastSquaresTests, Method, System
from ust_dist.tensor.types import Array

_UNDERFLOW = 1e-290
_ROUNDINGS = 4


def lsqr(system: System) -> Method:
    """The preconditioner is a real scaling D of the columns. The bidiagonalisation's vectors are u and v.

    It has also converged when |D A^H r| <= rtol |A D| |r|. `size` is a lower bound of that matrix's norm. With uneven
    rows the heavy ones would pass that test alone. So the size of the light rows then stands for |A|, and r is
    measured in the equilibrated norm, for which it needs a recurrence of its own.

    With damping, A, r and u have further rows, whose share of each step comes from `lower`.
    """
    workspace, iteration, x, u = system.workspace, system.iteration, system.x, system.r
    (q,) = workspace.vectors("q", state=False)
    v, w = workspace.vectors("v", "w", like=x)
    (t,) = workspace.vectors("t", like=x, state=False)
    (z,) = workspace.vectors("z", like=x)
    alpha, beta, size, pivot, diagonal = workspace.scalars("alpha", "beta", "size", "pivot", "diagonal")
    cosine, sine, phi, remainder, squared = workspace.scalars("cosine", "sine", "phi", "remainder", "squared_gradient")
    lower = Damped(system) if system.problem.penalty else Undamped(system)
    scaled_t, scaled_v, scaled_w = map(lower.scaled, (t, v, w))
    multiply_back = system.product(u, t, adjoint=True)
    normalise = {u: u * select(beta > 0, 1 / beta, 0)}

    eps = float(np.finfo(workspace.dtype).eps)
    weighted = system.norms.weighted
    limit = lower.size_limit()

    def limited(norm: Expr) -> Expr:
        return norm if limit is None else minimum(norm, *workspace.scalars("size_limit", initial=limit))

    if weighted:
        equilibration, scaling = system.norms.equilibration, system.preconditioner
        assert isinstance(scaling, Scaling)
        (r,) = workspace.vectors("residual")
        lightest = 1 if equilibration.pinned else lower.light_size(equilibration.light, scaling.least_factor)
        (light,) = workspace.scalars("light", initial=lightest)
        begin = system.step("begin", {r: u, beta: dot(u, u)}, {beta: sqrt(lower.whole(beta)), remainder: beta})
        follow = [
            {r: (sine * sine) * r - (cosine * remainder) * u},
            iteration.measure(r),
            lower.penalise(iteration.squared_equilibrated, iteration.squared_residual),
        ]
        bound = limited(light)
        wanted = iteration.goal * bound * bound * iteration.squared_equilibrated / (remainder * remainder)
    else:
        begin = system.step("begin", {beta: sqrt(iteration.squared_residual), remainder: beta})
        follow = [{iteration.squared_residual: remainder * remainder}]
        bound = limited(size)
        wanted = iteration.goal * bound * bound
    start = system.step(
        "start",
        normalise,
        multiply_back,
        lower.back(t, beta),
        {v: scaled_t, alpha: dot(v, v)},
        {alpha: sqrt(alpha), diagonal: alpha, size: maximum(alpha, size)},
        iteration.require(alpha > 0, Stop.CONVERGED, alpha),
    )
    first = system.step("first", {v: v * (1 / alpha), w: v, z: scaled_v}, lower.forth(z, alpha))
    forth = system.step(
        "forth", system.product(z, q), {u: q - alpha * u, beta: dot(u, u)}, {beta: sqrt(lower.whole(beta))}
    )
    back = system.step(
        "back",
        normalise,
        multiply_back,
        lower.back(t, beta),
        {v: scaled_t - beta * v, pivot: sqrt(alpha * alpha + beta * beta), alpha: dot(v, v)},
        {size: maximum(pivot, size), alpha: sqrt(alpha), pivot: sqrt(diagonal * diagonal + beta * beta)},
        {cosine: diagonal / pivot, sine: beta / pivot, diagonal: 0 - cosine * alpha},
        {phi: cosine * remainder, remainder: sine * remainder},
        iteration.require(pivot > 0, Stop.BREAKDOWN, pivot + alpha),
    )
    move = {x: x + (phi / pivot) * scaled_w, v: v * select(alpha > 0, 1 / alpha, 0), z: scaled_v}
    turn = {w: v - (sine * alpha / pivot) * w, **lower.forth(z, alpha)}
    # Below rounding, the bidiagonalisation would find a null vector and blow x up along it.
    optimal = (diagonal * diagonal <= wanted) | (diagonal * diagonal <= (_ROUNDINGS * eps) ** 2 * size * size)
    tests = iteration.tested(), iteration.stop_if(optimal, Stop.CONVERGED)
    if weighted:  # r and x may be divided differently, so they cannot share a pass
        descend = Plan(system.step("descend", move, turn, lower.measure()), system.step("follow", *follow, *tests))
    else:
        descend = system.step("descend", move, turn, *follow, *tests)
    iterate = workspace.repeated(forth, back, descend)
    nonzero, judged = workspace.scalars("nonzero", "judged")
    mark = cast(cast(t, BOOL), SCALAR)
    gradient = workspace.fuse(
        "gradient", multiply_back, lower.gradient(t), {squared: dot(scaled_t, scaled_t), nonzero: dot(mark, mark)}
    )
    length = workspace.fuse("length", {beta: dot(u, u), judged: system.squared_norm(u)}, lower.penalise(beta, judged))
    prepare = Plan(lower.begin(), begin, start, first)

    def run() -> None:
        for _ in iteration.after(prepare):
            iterate()

    def reference(most: float | None = None) -> Array:
        """What the gradient is compared with."""
        norm = np.minimum(workspace.read(light if weighted else size), np.inf if most is None else most)
        found: Array = norm * np.sqrt(workspace.read(judged))
        return found

    def optimality() -> Array:
        gradient()
        length()
        with np.errstate(all="ignore"):
            found = np.maximum(
                np.sqrt(workspace.read(squared)), eps * workspace.read(size) * np.sqrt(workspace.read(beta))
            ) / reference(limit)
        trusted = (workspace.read(squared) > _UNDERFLOW) & np.isfinite(workspace.read(size))
        return np.where(trusted, found, np.where((workspace.read(nonzero) == 0) & (not weighted), 0, np.inf))

    def is_resolved() -> Array:
        resolved: Array = eps**0.75 * workspace.read(size) * abs(workspace.read(remainder)) <= reference()
        return resolved

    return Method(run, least_squares=LeastSquaresTests(optimality, is_resolved))
