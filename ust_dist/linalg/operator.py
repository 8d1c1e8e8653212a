"""The one kind of operator that solvers see: a stored tensor, a function, spectral elements or a preconditioner."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.emit import moves
from ust_dist.errors import InputError
from ust_dist.linalg import fingerprints
from ust_dist.linalg.csr.pattern import CsrMatrix
from ust_dist.linalg.layout import BatchLayout, Layout
from ust_dist.linalg.permutation import Permutation
from ust_dist.linalg.plan import Action, Plan
from ust_dist.linalg.rank_local import RankLocal
from ust_dist.linalg.vector import Vector
from ust_dist.linalg.worker import Worker
from ust_dist.tensor.types import Array, DType

T = TypeVar("T")


class LinearOperator(RankLocal):
    """This rank's part of a linear map. A subclass gives `product`, and what else it knows of its entries.

    Every method is collective. A batched tensor counts as one block diagonal matrix.
    """

    noun = "operator"
    is_deterministic = True
    """Whether a product with the same vector always gives the same result. One by a user's function need not."""

    def __init__(
        self,
        worker: Worker,
        layouts: tuple[Layout, Layout],
        dtype: DType,
        *,
        order: Permutation | None = None,
        batches: BatchLayout | None = None,
    ) -> None:
        self.worker = worker
        self.layouts = layouts
        """Of its rows and of its columns."""
        self.dtype = dtype
        """Real or complex, in single or double precision."""
        self.order = order
        """The internal row permutation, or None if rows are in the user's order."""
        self.batches = batches
        self.lock = threading.RLock()
        """Held by whoever runs its products."""
        self.properties: dict[object, object] = {}
        """What has been found out about its present values."""

    def __str__(self) -> str:
        return str(self.label or f"a given {self.noun}")

    def product(self, x: Vector, y: Vector, *, adjoint: bool = False) -> Action:
        """Binds y = A x for vectors in its layouts."""
        raise NotImplementedError

    def product_with_dot(self, x: Vector, y: Vector) -> Action:
        """Binds y = A x as an action that may also sum x . y on its way."""
        return self.product(x, y)

    def plain_product(self, x: Vector, y: Vector) -> Action:
        """Binds y = A x with the kernels that CG needs anyway, for a step that does not want their x . y."""
        return Plan(self.product_with_dot(x, y))

    def apply(self, x: Vector, y: Vector) -> None:
        """Computes y = A x for the user's vectors, which may be in any order and of any type."""
        with self.lock:
            operand = self.to_layout(x, 1)
            if operand.dtype != y.dtype:
                operand = operand.like(y.dtype).assign(operand)
            result = y if y.order is self.order else y.like(y.dtype).ordered_as(self.order)
            self._apply_in_layout(operand, self.to_layout(result, 0))
            if result is not y:
                y.assign_permuted(result)

    def _apply_in_layout(self, x: Vector, y: Vector) -> None:
        self.product(x, y)()

    def to_layout(self, vector: Vector, axis: int) -> Vector:
        """A user's vector in the layout of this operator's rows (axis 0) or columns (1).

        It is a view, unless its rows have to be permuted.
        """
        layout = self.layouts[axis]
        if not self.batches:
            return vector.in_order(self.order).sharded_as(layout)
        shape = (len(layout.local), *vector.shape[self.batches.dimensions + 1 :])
        return Vector(self.worker, layout, vector.array.reshape(shape), vector.dtype)

    def with_positive_pivots(self) -> "LinearOperator":
        """As a preconditioner for MINRES or LOBPCG: the same, made positive definite if it has pivots to change."""
        return self

    def in_single_precision(self) -> "LinearOperator":
        """A faster form of it, if it has one, whose results are right only to about single precision."""
        return self

    def may_be_indefinite(self) -> bool:
        """As a preconditioner: whether it has pivots that cannot be changed, and are not known to be positive."""
        return False

    def diagonal(self) -> Array | None:
        """The diagonal entries of this rank's rows, or None if they are not known."""
        return None

    def diagonal_vector(self) -> Vector | None:
        """The `diagonal` on the device. It must not be written."""
        return self._uploaded(self.diagonal())

    def known_rows(self) -> Array | None:
        """Marks the rows that are known to hold only a diagonal entry, as those of boundary values do."""
        return None

    def entry_sums(self, function: Callable[[Any], Any], factors: Array | None = None, axis: int = 0) -> Array | None:
        """For each of this rank's rows i, the sum of function(|a_ij|) * factors[j], in double precision.

        With `axis=1` the sums are those of the columns. The result is None if the entries are not stored.
        """
        return None

    def row_sizes(self) -> Array | None:
        """A magnitude for each of this rank's rows that grows with the row's units, or None if all share one unit."""
        return None

    def row_size_vector(self) -> Vector | None:
        """The `row_sizes` on the device."""
        return self._uploaded(self.row_sizes())

    def _uploaded(self, values: Array | None) -> Vector | None:
        with raise_on_all_ranks(self.worker.comm):
            return None if values is None else self.vector(values)

    def entries(self, user: str) -> CsrMatrix:
        """Its entries in double precision, in its own order of rows. `user` names who asks, for the error."""
        cure = "Use chebyshev or jacobi, which need only its diagonal."
        if self.diagonal() is None:
            cure = "Give its diagonal= to matrix_free and use chebyshev, or do without a preconditioner."
        raise InputError(f"{user} needs the matrix's entries, which a matrix-free operator lacks. {cure}")

    def noise(self, stream: int) -> Array:
        """This rank's rows of a random vector to probe the matrix with. It does not depend on the shards."""
        return fingerprints.noise(self.original_rows, stream)

    def noise_vector(self, stream: int) -> Vector:
        """The vector of `noise`, made on the device."""
        layout = self.layouts[0]
        with raise_on_all_ranks(self.worker.comm):
            vector = Vector.empty(self.worker, layout, np.dtype(float))
            arguments = {"y": vector.array, "first": layout.local.start, "stream": stream}
            self.worker.bind_elementwise(moves.noise(), arguments, len(layout.local))()
        return vector.in_order(self.order)

    def operand_noise(self) -> Array:
        """This rank's part of a random vector with an element for each column. It does not depend on the shards."""
        own = self.layouts[1].local
        return fingerprints.noise(self.original_rows if self.order else np.arange(own.start, own.stop), 0)

    def remembered(self, name: object, compute: Callable[[], T]) -> T:
        """The result of `compute`, which is kept until the operator's values change."""
        if name not in self.properties:
            self.properties[name] = compute()
        return cast(T, self.properties[name])

    def fingerprint(self) -> tuple[str | list[float], object]:
        """What tells it from other matrices, exactly or up to rounding; and all else that decides a product's bits.

        The second is whole only on rank 0.
        """
        own = self.layouts[1].local
        x = self.vector(fingerprints.noise(np.arange(own.start, own.stop), 0).astype(self.dtype), 1)
        y = self.vector(np.zeros(len(self.layouts[0].local), self.dtype))
        self.product(x, y)()
        return fingerprints.up_to_rounding(y), self.layouts[0].bounds

    def frozen(self) -> "LinearOperator":
        """An operator that keeps the present values."""
        return self

    @property
    def original_rows(self) -> Array:
        """The user's number of each of this rank's rows."""
        own = self.layouts[0].local
        return self.order.original_rows if self.order else np.arange(own.start, own.stop)

    def vector(self, values: Array, axis: int = 0) -> Vector:
        """A vector with these values, in the layout of its rows, or with `axis=1` of its columns. Not collective."""
        array = self.worker.device.upload(values)
        return Vector(self.worker, self.layouts[axis], array, values.dtype).ordered_as(self.order)
