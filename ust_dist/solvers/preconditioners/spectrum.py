"""Estimates of the extreme eigenvalues of a matrix that is scaled by its diagonal."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.emit.ir import select
from ust_dist.emit.steps import dot, sqrt
from ust_dist.linalg.operator import LinearOperator
from ust_dist.linalg.vector import Vector
from ust_dist.linalg.workspace import Workspace


def _root_of_magnitude(value: Any) -> Any:
    return np.sqrt(abs(value))


def largest_eigenvalue(matrix: LinearOperator, inverse_diagonal: Vector, hermitian: bool, steps: int) -> float:
    """Collective. In magnitude, from below: by Lanczos's method or, without symmetry, by the power method."""
    return eigenvalue_range(matrix, inverse_diagonal, hermitian, steps)[1]


def eigenvalue_range(
    matrix: LinearOperator, inverse_diagonal: Vector, hermitian: bool, steps: int
) -> tuple[float, float]:
    """Collective. The least and the largest magnitude, from within. Without symmetry the least is given as 0."""
    alphas, betas = zip(
        *islice(lanczos(matrix, inverse_diagonal, hermitian), steps if hermitian else 2 * steps), strict=True
    )
    if not np.isfinite([alphas, betas]).all():
        return np.nan, np.nan
    if not hermitian:
        return 0, max(betas[len(betas) // 2 :])
    magnitudes = abs(np.linalg.eigvalsh(np.diag(alphas) + np.diag(betas[:-1], -1)))
    return float(magnitudes.min()), float(magnitudes.max())


def lanczos(matrix: LinearOperator, inverse_diagonal: Vector, hermitian: bool) -> Iterator[tuple[float, float]]:
    """Collective. Yields the diagonal entry and the one below it for each column of the tridiagonal matrix.

    It ends when it has found an invariant subspace. Without symmetry its steps are those of the power method.
    """
    noise = matrix.noise_vector(0)
    with raise_on_all_ranks(matrix.worker.comm):
        start = noise.like(matrix.dtype).assign(noise)
        roots = inverse_diagonal.mapped(_root_of_magnitude, np.finfo(inverse_diagonal.dtype).dtype)
    workspace = Workspace(start)
    u = workspace.adopt("u", start)
    root = workspace.adopt("root", roots)
    v, last_v, z, q = workspace.vectors("v", "last_v", "z", "q")
    alpha, beta = workspace.scalars("alpha", "beta")
    workspace.fuse("first", {v: 0, u: select(root > 0, u, 0), beta: dot(u, u)}, {beta: sqrt(beta)})()
    normalise = workspace.fuse("normalise", {last_v: v, v: u * select(beta > 0, 1 / beta, 0), z: root * v})
    measure = workspace.fuse("measure", matrix.product(workspace[z], workspace[q]), {u: root * q, alpha: dot(v, u)})
    rest = {u: u - alpha * v - beta * last_v} if hermitian else {}
    extend = workspace.fuse("extend", rest, {beta: dot(u, u)}, {beta: sqrt(beta)})
    while True:
        normalise()
        measure()
        extend()
        diagonal, below = float(workspace.read(alpha)[0]), float(workspace.read(beta)[0])
        yield diagonal, below
        if not below > 1e-6 * abs(diagonal):
            return
