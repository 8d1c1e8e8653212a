"""DistTensor: a sparse tensor whose shards stay on the workers."""

import os
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NoReturn, Self

import numpy as np

from ust_dist.api import algebra, exporting, expressions, notebook, operands, products, selection, updating
from ust_dist.api.array import DistArray
from ust_dist.api.handle import TensorView
from ust_dist.api.operator import DistOperator
from ust_dist.api.petsc_shell import shell_matrix
from ust_dist.emit.semirings import Semiring
from ust_dist.engines.base import interruptible
from ust_dist.errors import InputError
from ust_dist.linalg.assembled import AssembledOperator
from ust_dist.linalg.formula import ProductOptions, Rewrite
from ust_dist.tensor.wording import counted, dimensions


class DistTensor(DistOperator):
    """A sparse tensor whose shards are on the workers. Under MPI, all that it does is collective, except `close`.

    It is made by `distribute`, `from_dataframe` and `from_local_rows`, and from other tensors by @, +, -, *, / and
    the methods that return one. Those give a new tensor on the same workers.
    """

    def __init__(self, view: TensorView) -> None:
        super().__init__(view, view.handle.cut.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nnz(self) -> int:
        return self._view.handle.info.nnz

    @property
    def shards(self) -> int:
        return self._view.handle.cut.shards

    @property
    def device(self) -> str:
        """cpu, cuda or hip."""
        return self._view.handle.info.device

    @property
    def T(self) -> Self:
        """The transpose of the last two dimensions, on the same shards."""
        return type(self)(self._view.transpose(conjugate=False))

    @property
    def H(self) -> Self:
        """The conjugate transpose, on the same shards."""
        return type(self)(self._view.transpose(conjugate=True))

    def _local_operator(self) -> AssembledOperator:
        return self._view.handle.matrix.operator(self._view.transposed, self._view.conjugate)

    def labels(self, dimension: int) -> Any:
        """A Dask Series of the sorted labels that a dimension's coordinates stand for.

        Ids of several columns give a frame.
        """
        if not isinstance(dimension, Integral) or not -self.ndim <= dimension < self.ndim:
            raise InputError(f"The tensor has the dimensions 0 to {self.ndim - 1}, not {dimension!r}.")
        if not self._view.handle.labels:
            raise InputError("The tensor has no labels. One made with from_dataframe has.")
        from ust_dist.frames.results import as_series

        return as_series(self._view.handle.open_labels(self._view.dimensions[dimension]))

    def scatter(self, x: Any, *, axis: int | None = None, missing: Any = None) -> DistArray:
        """A copy of the whole array `x`, divided as an operand is, or as a result is if only that fits.

        `axis` is the dimension that the rows of `x` stand for: 1 for an operand, and 0 for a result.
        A Dask array or a frame is computed on the workers. A frame is aligned on its index, and fits a dimension with
        which it shares a label. A label that it lacks gets `missing`, by default 0, or is an error if that is "raise".
        A DistArray of another tensor is aligned on its labels in the same way, or else moved to this tensor's shards.
        """
        return operands.scatter(self._view, x, axis, missing)

    def from_local(self, part: Any) -> DistArray:
        """A distributed array from a copy of each rank's rows, which must match an operand's or a result's."""
        return operands.from_local(self._view, part)

    def matmul(
        self,
        x: Any,
        *,
        out: Any = None,
        alpha: complex = 1,
        beta: complex = 0,
        semiring: str | Semiring = "plus_times",
        accumulate: bool = False,
        compute_type: Any = None,
        prolog_a: Rewrite = None,
        prolog_b: Rewrite = None,
        prolog_c: Rewrite = None,
        epilog: Rewrite = None,
        missing: Any = None,
        drop_empty: bool = False,
        top_k: int | None = None,
    ) -> Any:
        """epilog(alpha * prolog_a(A) prolog_b(x) + beta * prolog_c(out)), as the same kind of array as x.

        With beta 0, `out` is not read. Other semirings have no alpha or beta, and fold in `out` with `accumulate`.
        On a CPU the result is ready when this returns; on a GPU it is queued on CuPy's current stream.

        With a Dask array or frame the result is lazy. A frame is aligned on its index, and must share a label with the
        tensor. A label that it lacks adds nothing, unless `missing` gives a number to stand in for it, or is "raise".
        With `drop_empty`, the result has no row where the tensor, or one of its batches, has no entry.

        With another DistTensor the result is a new one, and the options are `semiring`, `compute_type` and `top_k`.
        That keeps each row's largest entries as the method `top_k` does, without ever holding the whole product.
        """
        settings = (semiring, compute_type, prolog_a, prolog_b, prolog_c, epilog, accumulate)
        if type(x) is type(out) is DistArray and len(self._view.shape) > 1 and settings == products.PLAIN:
            is_unscaled = type(alpha) is type(beta) is int and alpha == 1 and beta == 0
            if is_unscaled and missing is None and top_k is None and not drop_empty:
                return products.multiply_plainly(self._view, x, out)
        options = ProductOptions(*settings)
        if not isinstance(x, DistTensor):
            if top_k is not None:
                raise InputError(f"top_k is for a product with another DistTensor, not with a {type(x).__name__}.")
            return products.multiply(self._view, x, out, alpha, beta, options, missing, drop_empty=drop_empty)
        is_scaled = not (np.array_equal(alpha, 1) and np.array_equal(beta, 0))
        is_for_arrays = out is not None or missing is not None or drop_empty
        if is_scaled or is_for_arrays or options != ProductOptions(semiring, compute_type):
            raise InputError(
                "A product of two tensors takes only semiring, compute_type and top_k. Scale it with *, add to it "
                "with +, and change its values with apply."
            )
        return DistTensor(algebra.multiply(self._view, x._view, options, top_k))

    def __matmul__(self, x: Any) -> Any:
        if type(x) is DistArray and len(self._view.shape) > 1:
            return products.multiply_plainly(self._view, x)
        if type(x) is DistTensor:
            return self.matmul(x)
        return products.multiply(self._view, x, None, 1, 0, products.PLAIN, None)

    def __add__(self, other: Any) -> "DistTensor":
        return self._combined(other, np.add, "+")

    __radd__ = __add__

    def __sub__(self, other: Any) -> "DistTensor":
        return self._combined(other, np.subtract, "-")

    def __rsub__(self, other: Any) -> "DistTensor":
        return (-self)._combined(other, np.add, "-")

    def __mul__(self, other: Any) -> "DistTensor":
        if algebra.is_number(other):
            return DistTensor(algebra.times_number(self._view, other, divide=False))
        return self._combined(other, np.multiply, "*")

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> "DistTensor":
        if not algebra.is_number(other):
            raise algebra.wrong_operand(other, "/")
        return DistTensor(algebra.times_number(self._view, other, divide=True))

    def _combined(self, other: Any, ufunc: np.ufunc, symbol: str) -> "DistTensor":
        if isinstance(other, DistTensor):
            return DistTensor(algebra.combine(self._view, other._view, ufunc))
        if algebra.is_number(other) and other == 0:  # Python's sum starts with that
            return self.copy()
        raise algebra.wrong_operand(other, symbol)

    def __lt__(self, number: Any) -> "DistTensor":
        return DistTensor(algebra.compare(self._view, np.less, number))

    def __le__(self, number: Any) -> "DistTensor":
        return DistTensor(algebra.compare(self._view, np.less_equal, number))

    def __gt__(self, number: Any) -> "DistTensor":
        return DistTensor(algebra.compare(self._view, np.greater, number))

    def __ge__(self, number: Any) -> "DistTensor":
        return DistTensor(algebra.compare(self._view, np.greater_equal, number))

    def __eq__(self, other: Any) -> Any:
        return DistTensor(algebra.compare(self._view, np.equal, other)) if algebra.is_number(other) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        if algebra.is_number(other):
            return DistTensor(algebra.compare(self._view, np.not_equal, other))
        return NotImplemented

    __hash__ = object.__hash__

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError(
            "NumPy and SciPy cannot work on a DistTensor. Use its own operators and methods, or to_scipy()."
        )

    def __rmatmul__(self, other: Any) -> NoReturn:
        raise InputError("A DistTensor stands to the left in a product with an array. For x @ A, write A.T @ x.")

    def __getitem__(self, index: Any) -> NoReturn:
        raise InputError("A DistTensor is not indexed. Use select(rows=..., cols=...), or to_scipy().")

    __iter__ = None

    def __neg__(self) -> "DistTensor":
        return DistTensor(algebra.unary(self._view, np.negative))

    def __abs__(self) -> "DistTensor":
        return DistTensor(algebra.unary(self._view, np.absolute))

    def copy(self) -> "DistTensor":
        """A tensor with the same entries, which later changes to this one do not reach."""
        return self.astype(self.dtype)

    __copy__ = copy

    def astype(self, dtype: Any) -> "DistTensor":
        """A copy whose values have another type. Complex values do not become real ones."""
        return DistTensor(algebra.convert(self._view, dtype))

    def top_k(self, k: int) -> "DistTensor":
        """A tensor with each row's k largest stored entries. A tie goes to the lower column, and NaN comes last."""
        return DistTensor(algebra.largest(self._view, k))

    def scale(self, *, rows: Any = None, cols: Any = None) -> "DistTensor":
        """A tensor that holds A[i, j] * rows[i] * cols[j]. The vectors may be of any kind that a product takes."""
        return DistTensor(expressions.scale(self._view, rows, cols))

    def select(self, *, rows: Any = None, cols: Any = None) -> "DistTensor":
        """A tensor with some of the rows and columns, each given as a mask, a slice, or a list of positions or labels.

        Whole numbers are positions, unless the labels are numbers. A tensor with labels keeps their order, and takes
        each once. Any other takes the positions as they are listed.
        """
        return DistTensor(selection.select(self._view, rows, cols))

    def sample(self, U: Any, V: Any) -> "DistTensor":
        """A tensor with this one's pattern that holds the inner product of U[i] and V[j]. Neither is conjugated."""
        return DistTensor(expressions.sample(self._view, U, V))

    def mttkrp(self, factors: Sequence[Any], mode: int) -> Any:
        """The tensor, unfolded along `mode`, times the Khatri-Rao product of the other factors.

        `factors` has an array for each dimension, with a row for each coordinate. That of `mode` is not read, and may
        be None. The result is of the same kind as the first factor that is read.
        """
        return expressions.mttkrp(self._view, factors, mode)

    def diagonal(self) -> DistArray:
        """The main diagonal of a matrix, with 0 for an absent entry. With labels, each row's own column counts."""
        return expressions.diagonal(self._view)

    def sum(self, axis: int | None = None) -> Any:
        """The sums along a dimension as a DistArray, or with no `axis` the sum of all entries as a number."""
        return expressions.reduce_along(self._view, axis, np.add)

    def max(self, axis: int | None = None) -> Any:
        """As `sum`, for the largest elements. An absent entry counts as 0."""
        return expressions.reduce_along(self._view, axis, np.maximum)

    def min(self, axis: int | None = None) -> Any:
        """As `sum`, for the least elements. An absent entry counts as 0."""
        return expressions.reduce_along(self._view, axis, np.minimum)

    def apply(self, function: Callable[..., Any], *, rows: Any = None, cols: Any = None) -> None:
        """Rewrite each entry in place, as function(value) or function(value, *indices).

        If the vectors are given, rows[i] takes the place of the index i, and cols[j] that of j. A store is left as it
        is, and lazy products that were made before keep the old values.
        """
        expressions.apply(self._view, function, rows, cols)

    def to_scipy(self) -> Any:
        """A SciPy array with all the entries, on every caller. It is COO where CSR would not suit."""
        return exporting.to_scipy(self._view)

    def to_dask_dataframe(self) -> Any:
        """A Dask frame with a row for each entry, which stays on the workers.

        Its columns are named as those that the tensor was made from, or else "row", "col" and "value".
        """
        return exporting.to_frame(self._view)

    def head(self, n: int = 5) -> Any:
        """The first n entries by their coordinates, as a pandas frame with the columns of `to_dask_dataframe`."""
        return exporting.head(self._view, n)

    def save(self, store: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the tensor and its labels as a store. Each worker writes its own shards."""
        exporting.save(self._view, store, overwrite)

    def update_values(self, source: Any) -> None:
        """Take new values on the same pattern, given as the first were or as a DistTensor.

        Halos stay, and a store is left as it is. Nothing changes unless the pattern is the same on every worker.
        """
        if self._view.transposed or self._view.conjugate:
            raise InputError("New values are given to the tensor itself, not to its T or H, which then have them too.")
        if isinstance(source, DistTensor):
            algebra.take_values(self._view, source._view)
        else:
            updating.update(self._view.handle, source)

    def rebalance(self) -> None:
        """Spread the tensor over all the workers that its Dask cluster has now. On other engines this does nothing.

        Shards go from worker to worker. If there are fewer shards than workers, the tensor is cut again by rows. Its
        transposes, labels, DistArrays and preconditioners follow it.
        """
        with interruptible():
            self._view.handle.rebalance()

    def aslinearoperator(self) -> Any:
        """A scipy.sparse.linalg.LinearOperator on whole NumPy arrays. Every rank runs the same SciPy solver."""
        return self._scipy_operator(self.H)

    def aspetsc(self, comm: Any = None) -> Any:
        """A petsc4py shell matrix, whose vectors are divided as this tensor's are. `comm` is by default the world."""
        return shell_matrix(self._view, comm)

    def close(self) -> None:
        """Free the shards, for the transposes too, and what solves have kept. DistArrays stay usable."""
        self._view.handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        handle = self._view.handle
        workers = counted(len(handle.info.first_shard) - 1, f"{self.device} worker")
        state = f"{counted(self.shards, 'shard')} by {handle.cut.by} on {workers}" if handle.is_open else "closed"
        return f"<DistTensor {dimensions(self.shape)}, {self.dtype}, {self.nnz:,} entries, {state}>"

    def _repr_html_(self) -> str:
        """A notebook's view of the tensor, with a picture of its pattern. Not collective."""
        return notebook.tensor_html(self._view)


def diag(x: DistArray) -> DistTensor:
    """The square tensor that has a distributed vector on its diagonal, with its labels. Collective under MPI."""
    return DistTensor(algebra.diagonal_matrix(x))
