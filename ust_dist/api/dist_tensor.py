"""DistTensor: a sparse tensor whose shards stay on the workers."""

import os
from collections.abc import Callable
from numbers import Integral
from typing import Any, NoReturn, Self

import numpy as np

from ust_dist.api import algebra, exporting, expressions, notebook, operands, products, updating
from ust_dist.api.advice import with_advice
from ust_dist.api.array import DistArray
from ust_dist.api.petsc_shell import shell_matrix
from ust_dist.api.tensor_expressions import TensorExpressions
from ust_dist.emit.semirings import Semiring
from ust_dist.engines.base import interruptible
from ust_dist.errors import InputError
from ust_dist.linalg.assembled import AssembledOperator
from ust_dist.linalg.formula import ProductOptions, Rewrite
from ust_dist.tensor.wording import counted, dimensions


@with_advice
class DistTensor(TensorExpressions):
    """A sparse tensor whose shards stay on the workers.

    It is made by `distribute`, `from_dataframe`, `from_local_rows` and `diag`, and from other tensors, but not by
    calling the class. A `with` block closes it at its end. Its properties are not collective. A call that needs its
    entries raises `Error` once it is closed, or if they were on a lost Dask worker and cannot be loaded again.

    The operators are collective, and raise `Error` if the shapes, labels or workers of their operands do not fit. All
    but a product with a dense array give a new tensor on the same workers:

    - `A @ x` is `A.matmul(x)`.
    - `A + B` and `A - B` have the union of the patterns. `A * B` works entry by entry, on their intersection.
    - `2 * A`, `A / 2`, `-A` and `abs(A)` keep the pattern.
    - A comparison with a number, such as `A > 0.5`, is True at the entries that pass. One that holds for 0 is refused.

    A tensor cannot be indexed: use `select`.
    """

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def nnz(self) -> int:
        """The number of entries on all workers, with explicit zeros and without padding."""
        return self._view.handle.info.nnz

    @property
    def shards(self) -> int:
        """The number of shards on all workers."""
        return self._view.handle.cut.shards

    @property
    def device(self) -> str:
        """The kind of device that holds the shards: `"cpu"`, `"cuda"` or `"hip"`."""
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
        """Lists the sorted labels that a dimension's coordinates stand for.

        Not collective: it is for one process or a Dask client.

        Args:
            dimension: The dimension, counted from 0, or from the end if it is negative.

        Returns:
            A Dask Series that is indexed by position, or a Dask frame for ids of several columns.

        Raises:
            Error: If the tensor has no labels or no such dimension, on several MPI ranks, or inside `run` on several
                workers.
        """
        if not isinstance(dimension, Integral) or not -self.ndim <= dimension < self.ndim:
            raise InputError(f"The tensor has the dimensions 0 to {self.ndim - 1}, not {dimension!r}.")
        if not self._view.handle.labels:
            raise InputError("The tensor has no labels. One made with from_dataframe has.")
        from ust_dist.frames.results import as_series

        return as_series(self._view.handle.open_labels(self._view.dimensions[dimension]))

    def scatter(self, x: Any, *, axis: int | None = None, missing: Any = None) -> DistArray:
        """Copies a whole dense array to the workers, divided as an operand or a result is.

        Collective. A frame is aligned on its index. A DistArray of another tensor is aligned on its labels, or else
        moved to these shards.

        Args:
            x: A NumPy or GPU array, which is the same on every rank, or a Dask array, a frame or a DistArray.
            axis: The dimension that the rows of `x` stand for: in a matrix, 1 for an operand and 0 for a result. None
                takes an operand's, or a result's if only that fits.
            missing: The number that stands in for a label that `x` lacks, or `"raise"`. None means 0.

        Returns:
            A new array on the workers.

        Raises:
            Error: If the rows of `x` fit no dimension, or its labels have none in common with one.
        """
        return operands.scatter(self._view, x, axis, missing)

    def from_local(self, part: Any) -> DistArray:
        """Makes a distributed array from a copy of each rank's own rows.

        Collective.

        Args:
            part: This rank's rows of an operand or of a result, as a NumPy or GPU array.

        Returns:
            A new array on the ranks.

        Raises:
            Error: If the parts fit neither division or differ in their columns, or on a Dask client outside `run`.
        """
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
        """Multiplies by a dense array or by another tensor.

        Collective. With a dense array, it computes `epilog(alpha * prolog_a(A) prolog_b(x) + beta * prolog_c(out))`.
        Those four functions take one number, and are traced into the kernel. On a GPU the product is queued on CuPy's
        current stream. With another DistTensor, the only options are `semiring`, `compute_type` and `top_k`.

        Args:
            x: A NumPy or GPU array, a DistArray, a Dask array, a frame or a DistTensor. A frame is aligned on its
                index, and must share a label with the tensor.
            out: An array of the result's kind and shape, which is overwritten. None makes a new one. A Dask array or a
                frame takes no `out`.
            alpha: The factor of the product, under `plus_times` only.
            beta: The factor of what `out` holds, under `plus_times` only. With 0, `out` is not read.
            semiring: `"plus_times"`, `"min_plus"`, `"max_plus"`, `"max_times"`, `"max_min"`, `"or_and"` or a
                `Semiring`.
            accumulate: Whether to fold in what `out` holds, by the semiring's addition.
            compute_type: The type of the sums. None follows NumPy's promotion, with float32 for narrower floats.
            prolog_a: A function of each entry of the tensor. None changes nothing, here and in the next three.
            prolog_b: A function of each element of `x`.
            prolog_c: A function of each element that `out` holds.
            epilog: A function of each element of the result.
            missing: The number that stands in for a label that a frame lacks, or `"raise"`. With None such a label adds
                nothing, or is an error where no number is neutral: under `max_times`, your own semiring or `prolog_b`.
            drop_empty: Whether the product with a frame leaves out the rows in which the tensor, or a batch, has no
                entry.
            top_k: How many of each row's largest entries a product of two tensors keeps, without ever holding the rest.
                None keeps all.

        Returns:
            The product, of the same kind as `x`, or `out` if that is given. With a Dask array or a Dask frame it is
                lazy.

        Raises:
            Error: If the shapes, types, labels or workers do not fit, an option does not apply, a function cannot be
                traced, or the result is too large for memory.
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

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError(
            "NumPy and SciPy cannot work on a DistTensor. Use its own operators and methods, or to_scipy()."
        )

    def __rmatmul__(self, other: Any) -> NoReturn:
        raise InputError("A DistTensor stands to the left in a product with an array. For x @ A, write A.T @ x.")

    def __getitem__(self, index: Any) -> NoReturn:
        raise InputError("A DistTensor is not indexed. Use select(rows=..., cols=...), or to_scipy().")

    def __setitem__(self, index: Any, values: Any) -> NoReturn:
        raise InputError("A DistTensor is not indexed. Change its values with apply or update_values, or add a tensor.")

    __iter__ = None

    def apply(self, function: Callable[..., Any], *, rows: Any = None, cols: Any = None) -> None:
        """Rewrites the value of each entry in place.

        Collective. A store is left as it is, and lazy products that were made before keep the old values.

        Args:
            function: It is called as `function(value)` or `function(value, *indices)`, and traced into a kernel.
            rows: A vector whose element `rows[i]` the function gets in place of the index i. With None it gets the
                index.
            cols: The same for the index j of the column.

        Raises:
            Error: If the function cannot be traced, the tensor's type cannot hold its results, or a vector does not
                fit.
        """
        expressions.apply(self._view, function, rows, cols)

    def to_scipy(self) -> Any:
        """Copies all the entries to every caller.

        Collective.

        Returns:
            A SciPy `csr_array`. It is a `coo_array` if the tensor is not a matrix, or nearly all of over a million rows
                are empty. Floats narrower than float32 become float32.
        """
        return exporting.to_scipy(self._view)

    def to_dask_dataframe(self) -> Any:
        """Copies the entries into a Dask frame, which stays on the workers.

        Not collective: it is for one process or a Dask client.

        Returns:
            A frame with a row for each entry. Its columns are named as those that the tensor was made from, or else
                `"row"`, `"col"` and `"value"`.

        Raises:
            Error: On several MPI ranks, or inside `run` on several workers.
        """
        return exporting.to_frame(self._view)

    def head(self, n: int = 5) -> Any:
        """Copies the first entries, in the order of their coordinates, to every caller.

        Collective. It needs `ust-dist[dask]`.

        Args:
            n: The most entries to give.

        Returns:
            A pandas frame with the columns of `to_dask_dataframe`.

        Raises:
            Error: If `n` is not a whole number from 0.
        """
        return exporting.head(self._view, n)

    def save(self, store: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes the tensor and its labels as a store.

        Collective. Each worker writes its own shards.

        Args:
            store: The path of the store, which all workers must see.
            overwrite: Whether an earlier store at that path may be replaced.

        Raises:
            Error: If something is in the way at that path, or the store cannot be written.
        """
        exporting.save(self._view, store, overwrite)

    def update_values(self, source: Any) -> None:
        """Takes new values on the same pattern.

        Collective. Halos stay, and a store is left as it is. After an error about the source, nothing has changed.

        Args:
            source: The same entries, explicit zeros included, with their new values. They are given as the first were,
                or as a DistTensor.

        Raises:
            Error: If the pattern or the labels differ on any worker, the tensor's type cannot hold the values, or this
                is another tensor's `T` or `H`.
        """
        if self._view.transposed or self._view.conjugate:
            raise InputError("New values are given to the tensor itself, not to its T or H, which then have them too.")
        if isinstance(source, DistTensor):
            algebra.take_values(self._view, source._view)
        else:
            updating.update(self._view.handle, source)

    def rebalance(self) -> None:
        """Spreads the tensor over all the workers that its Dask cluster has now.

        Not collective: in one process and under MPI it does nothing. Shards go from worker to worker. If there are
        fewer shards than workers, the tensor is cut again by rows. Its transposes, labels, DistArrays and
        preconditioners follow it.
        """
        with interruptible():
            self._view.handle.rebalance()

    def aslinearoperator(self) -> Any:
        """Wraps the matrix for SciPy's solvers.

        Not collective, but its products are, so every rank must run the same solver.

        Returns:
            A `scipy.sparse.linalg.LinearOperator` on whole NumPy arrays.

        Raises:
            Error: If the tensor is not a matrix.
        """
        return self._scipy_operator(self.H)

    def aspetsc(self, comm: Any = None) -> Any:
        """Wraps the matrix for PETSc's solvers.

        Collective.

        Args:
            comm: A communicator with the tensor's ranks. None takes `COMM_SELF` for one rank, and `COMM_WORLD` for
                several.

        Returns:
            A petsc4py shell matrix with products, transposed products and the diagonal. Its vectors are divided as this
                tensor's are.

        Raises:
            Error: If petsc4py is missing, the tensor is not a matrix or is on Dask workers, or PETSc has other ranks or
                cannot hold its type.
        """
        return shell_matrix(self._view, comm)

    def close(self) -> None:
        """Frees the shards, for the transposes too, and what solves have kept.

        Not collective. DistArrays stay usable, and closing again does nothing.
        """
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
    """Makes a diagonal matrix from a distributed vector.

    Collective.

    Args:
        x: The diagonal, as a DistArray with one dimension.

    Returns:
        A square tensor on the vector's workers, with its labels.

    Raises:
        Error: If `x` is anything else.
    """
    return DistTensor(algebra.diagonal_matrix(x))
