"""DistArray: a dense vector or matrix whose rows stay on the workers."""

from collections.abc import Callable
from functools import lru_cache, partial, update_wrapper
from operator import attrgetter
from typing import Any

import numpy as np

from ust_dist.api import columns as column_api
from ust_dist.api import heads
from ust_dist.api.advice import with_advice
from ust_dist.api.columns import TransposedArray
from ust_dist.api.place import Place
from ust_dist.api.reducible_array import ReducibleArray
from ust_dist.devices.base import DeviceArray
from ust_dist.devices.dlpack import require_gpu_type
from ust_dist.errors import Error, InputError
from ust_dist.linalg import elementwise, reductions
from ust_dist.linalg.elementwise import ElementOperand
from ust_dist.linalg.rank_local import MayBeWritten
from ust_dist.linalg.vector import Vector
from ust_dist.tensor.types import Array, value_type
from ust_dist.tensor.wording import counted


@with_advice
class DistArray(ReducibleArray):
    """A dense array whose rows are divided among the workers.

    It is made by `DistTensor.scatter`, `DistTensor.from_local`, products and arithmetic, and not by calling the class.
    Dropping it frees its memory. Its properties are not collective unless they say so.

    The operators are collective, and raise `Error` if the shapes, labels or workers of their operands do not fit:

    - `+ - * / // % **`, `& | ~`, comparisons, `-x` and `abs(x)` work element by element, and give a DistArray. So do
      the NumPy functions that can be traced. The other operand is a DistArray, a number, or a NumPy array: the whole,
      one column or one row. `+=` and its like work in place.
    - `x @ y` is `x.dot(y)`. `X.T @ Y` gives the inner products of all pairs of columns, as a NumPy array.
    - `X[:, 0]`, `X[:, 2:5]` and `X[:, [3, 1]]` copy columns, and can be assigned to. `x[:, None]` makes a vector a
      column. Rows cannot be indexed.

    `numpy.from_dlpack(x)` and its like give `local` to another library without a copy.
    """

    @property
    def local(self) -> DeviceArray:
        """This rank's rows in the user's order, as a writable NumPy or CuPy view.

        From then on, each product with a reordered tensor has to move them. Not collective, except for the first use on
        an array of a tensor that has `keep_with_shards`.

        Raises:
            Error: On a Dask client, outside `run`.
        """
        vector = self._own_vector()
        vector.restore_user_order()
        return vector.worker.device.export(vector.array, vector.dtype)

    @local.setter
    def local(self, values: Any) -> None:
        self.local[...] = values  # `x.local += 1` ends with this assignment

    @property
    def local_rows(self) -> range:
        """The rows of the whole array that `local` holds.

        Raises:
            Error: On a Dask client, outside `run`.
        """
        return self._own_vector().layout.local

    def __dlpack__(self, **options: Any) -> object:
        """Gives `local` to another library without a copy, as in torch.from_dlpack(x). Not collective."""
        local = self.local
        device = self._vector.worker.device
        if device.kind != "cpu":
            require_gpu_type(self.dtype)
        return device.export_dlpack(local, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, number = self.local.__dlpack_device__()
        return kind, number

    def _own_vector(self) -> Vector:
        self._place.engine.require_local(
            "The rows of this array are on remote workers, so it has no local part. Use gather(), or use local in a "
            "function that ust_dist.run runs on the workers."
        )
        return self._vector

    def gather(self) -> Array:
        """Copies the whole array to every caller.

        Collective.

        Returns:
            A NumPy array.

        Raises:
            Error: If a Dask worker has been lost with rows that cannot be rebuilt.
        """
        engine = self._place.engine
        try:
            return engine.gather(self._vector)
        except Error:
            if (values := engine.scattered_values(self._vector)) is None:
                raise
            return values.copy()

    def head(self, n: int = 5) -> Any:
        """Copies the first rows to every caller.

        Collective.

        Args:
            n: The most rows to give.

        Returns:
            A NumPy array, or a pandas Series or frame for a vector or block that has labels.

        Raises:
            Error: If `n` is not a whole number from 0.
        """
        return heads.of_array(self._vector, self._place, self._heading, n)

    @property
    def T(self) -> Any:
        """The transpose, as in `X.T @ Y`. Nothing is copied, and a vector is its own transpose.

        That of a block takes part in products, can be scaled and indexed by its rows, and has `T`, `conj` and `gather`.
        """
        return self if self.ndim == 1 else TransposedArray(self)

    def dot(self, other: Any) -> Any:
        """Multiplies as `numpy.dot` does, without conjugating.

        Collective.

        Args:
            other: For a vector, a DistArray or a whole NumPy array with the same rows. For a block, a small NumPy array
                with a row for each of the block's columns.

        Returns:
            A number for two vectors, a NumPy array for a vector times a block, and a DistArray for a block times a
                small array.

        Raises:
            Error: If the shapes do not fit, or `other` is a sparse tensor.
        """
        place, vector = self._place, self._vector
        is_alike = type(other) is DistArray and other._place is place and other._vector.info is vector.info
        if is_alike and len(vector.info.shape) == 1 and vector.info.dtype.kind in "fc":
            return place.engine.run(reductions.sum_over_rows, "dot", vector, other._vector, None)
        if hasattr(other, "_view"):
            raise InputError("A DistArray cannot stand to the left of a sparse tensor. For x @ A, write A.T @ x.")
        if self.ndim > 1:
            return column_api.times_small(self, other)
        if len(np.shape(other)) > 1:
            return column_api.transposed_product(self, other)
        return self._inner(other, None, conjugate=False)

    __matmul__ = dot

    def __rmatmul__(self, other: Any) -> Any:
        if self.ndim == 1 and np.ndim(other) < 2:
            return self.dot(other)
        return column_api.transposed_product(self, np.transpose(other)).T

    def __getitem__(self, index: Any) -> "DistArray":
        """A copy of some columns, as in X[:, 0], X[:, 2:5] or X[:, [3, 1]]. x[:, None] makes a vector a column."""
        return column_api.take(self, index)

    def __setitem__(self, index: Any, values: Any) -> None:
        column_api.put(self, index, values)

    __iter__ = None

    def vdot(self, other: Any, axis: int | None = None) -> Any:
        """Computes the inner product, which is the sum of `conj(self) * other`.

        Collective.

        Args:
            other: A DistArray or a whole NumPy array of the same shape.
            axis: None sums over all elements, and 0 pairs each column with its counterpart.

        Returns:
            A number, or with `axis=0` a NumPy array with one for each column.

        Raises:
            Error: If the shapes differ, or `axis` is neither None nor 0.
        """
        return self._inner(other, axis, conjugate=True)

    def to_dask_array(self) -> Any:
        """Copies the array into a Dask array, which stays on the workers.

        Not collective: it is for one process or a Dask client.

        Returns:
            A Dask array with a chunk for each shard.

        Raises:
            Error: On several MPI ranks, or inside `run` on several workers.
        """
        from ust_dist.api import dask_results

        return dask_results.to_array(self._vector, self._place)

    def to_dask_dataframe(self, columns: Any = None) -> Any:
        """Copies a vector or a block into a Dask frame, which stays on the workers.

        Not collective: it is for one process or a Dask client.

        Args:
            columns: The names of the columns. None takes those of the frame that the array has come from, or else
                numbers.

        Returns:
            A frame that is indexed by the tensor's labels, or by row number if it has none. A vector gives a Series,
                unless `columns` names its column.

        Raises:
            Error: If `columns` does not fit the shape, on several MPI ranks, or inside `run` on several workers.
        """
        from ust_dist.api import dask_results

        return dask_results.to_frame(self._vector, self._place, columns, self._heading)

    def _inner(self, other: Any, axis: int | None, conjugate: bool) -> Any:
        place, vector = self._place, self._vector
        if type(other) is DistArray and other._place is place and other._vector.info.shape == vector.info.shape:
            operand: ElementOperand = other._vector
        elif np.shape(other) != self.shape:
            raise InputError(f"An inner product needs equal shapes, not {self.shape} and {np.shape(other)}.")
        else:
            operand = self._for_workers(other)
        return self._run(elementwise.inner, operand, axis, conjugate)

    def __bool__(self) -> bool:
        raise InputError("A DistArray is neither true nor false. Use any() or all().")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method == "__call__" and not options and ufunc is not np.matmul:
            if ufunc is np.multiply and operands[1] is self:  # NumPy's numbers come here with alpha * x
                return self.__rmul__(operands[0])
            return self._apply(ufunc, operands)
        if ufunc is np.matmul and not options:
            return _dot(*operands)
        (out, *_) = options.pop("out", (None,))
        if ufunc is np.matmul:
            raise InputError("matmul takes no options with DistArrays. For out=X, write X[:] = X @ W.")
        if method != "__call__" or options or not isinstance(out, DistArray):
            raise InputError(
                f"Only a plain call of {ufunc.__name__} takes DistArrays, and its out must be one. Otherwise call it "
                f"on {self._place.other_forms()}."
            )
        return out._apply(ufunc, operands, out)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function in _METHODS:
            return getattr(self, _METHODS[function])(*arguments[1:], **options)
        if function is np.where and not options:
            return self._apply(function, arguments)
        if function not in _FUNCTIONS:
            name = f"{function.__module__}.{function.__name__}"
            raise InputError(f"{name} does not take a DistArray. Call it on {self._place.other_forms()}.")
        return _FUNCTIONS[function](*arguments, **options)

    def __array__(self, *arguments: Any, **options: Any) -> Array:
        raise InputError(f"A DistArray is not turned into a NumPy array unasked. Use {self._place.other_forms()}.")

    def __reduce__(self) -> tuple[object, ...]:
        """An array can be pickled only on its way between a Dask client and that client's workers."""
        self._follow_tensor()
        return _unpickle, (MayBeWritten(self._vector), self._place, self._heading)

    def __repr__(self) -> str:
        workers = counted(len(self._vector.info.layout.first_shard) - 1, "worker")
        return f"<DistArray {' x '.join(map(str, self.shape))}, {self.dtype}, on {workers}>"


def _unpickle(access: MayBeWritten, place: Place, heading: Any) -> DistArray:
    """On a worker, a user's function may ask for `local`, which must not need the other ranks."""
    vector = access.part
    if isinstance(vector, Vector):
        vector.make_local_readable()
    array = DistArray(vector, place)  # type: ignore[arg-type]
    array._heading = heading
    return array


def _filled(array: DistArray, value: bool, dtype: Any) -> DistArray:
    return array._apply(
        elementwise.fill_with, (array, value), dtype=array.dtype if dtype is None else value_type(dtype)
    )


def _norm(array: DistArray, ord: Any = None, axis: int | None = None, keepdims: bool = False) -> Any:
    is_matrix_norm = array.ndim > 1 and axis is None
    if ord not in ((None, "fro") if is_matrix_norm else (None, 1, 2, np.inf)):
        raise InputError(
            "The norms of a DistArray are Frobenius's, and those of vectors, rows or columns with ord 1, 2 or inf. For "
            f"others, use {array._place.other_forms()}."
        )
    if ord not in (1, np.inf):
        return array.norm(axis=axis, keepdims=keepdims)
    sizes = 1.0 * abs(array)
    return (sizes.sum if ord == 1 else sizes.max)(axis, keepdims=keepdims)


@lru_cache
def _replacing(**numbers: float) -> Callable[..., Any]:
    """The same function for the same numbers, so that its kernel stays bound."""
    return update_wrapper(partial(np.nan_to_num, **numbers), np.nan_to_num)


def _nan_to_num(array: DistArray, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    return array._apply(_replacing(nan=nan, posinf=posinf, neginf=neginf), (array,), None if copy else array)


def _dot(left: Any, right: Any) -> Any:
    return left @ right if isinstance(left, DistArray | TransposedArray) else right.__rmatmul__(left)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.zeros_like: lambda array, dtype=None: _filled(array, False, dtype),
    np.ones_like: lambda array, dtype=None: _filled(array, True, dtype),
    np.empty_like: lambda array, dtype=None: _filled(array, False, dtype),
    np.nan_to_num: _nan_to_num,
    np.linalg.norm: _norm,
    np.linalg.qr: column_api.qr,
    np.vdot: lambda left, right: left.vdot(right) if isinstance(left, DistArray) else right.vdot(left).conjugate(),
    np.dot: _dot,
    np.column_stack: column_api.join,
    np.hstack: partial(column_api.concatenate, axis=1),
    np.concatenate: column_api.concatenate,
    np.stack: partial(column_api.concatenate, of_vectors=True),
    np.transpose: attrgetter("T"),
    np.shape: attrgetter("shape"),
    np.ndim: attrgetter("ndim"),
    np.result_type: lambda *given: np.result_type(*(getattr(each, "dtype", each) for each in given)),
}
_METHODS = {
    getattr(np, name): name
    for name in ("sum", "mean", "min", "max", "argmin", "argmax", "any", "all", "copy", "clip", "var", "std")
}
