"""What tensors, matrix-free operators and preconditioners have in common for their users."""

from typing import Any

from ust_dist.api import operator_products
from ust_dist.api.handle import TensorView
from ust_dist.errors import InputError
from ust_dist.linalg.operator import LinearOperator
from ust_dist.tensor.types import DType
from ust_dist.tensor.wording import dimensions


class DistOperator:
    """A linear map whose parts are on the workers. Its dense arrays are divided as those of a tensor's `_view` are."""

    __array_ufunc__ = None

    def __init__(self, view: TensorView, dtype: DType) -> None:
        self._view = view
        self._dtype = dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each dimension."""
        return self._view.shape

    @property
    def dtype(self) -> DType:
        """The NumPy type of the values."""
        return self._dtype

    def _local_operator(self) -> LinearOperator:
        """This rank's part. It can be asked for only on a worker, inside a function that the engine runs."""
        raise NotImplementedError

    def __matmul__(self, x: Any) -> Any:
        return operator_products.multiply(self, x, None, 1, 0)

    def _scipy_operator(self, adjoint: "DistOperator | None") -> Any:
        from scipy.sparse.linalg import LinearOperator as SciPyOperator

        if len(self.shape) != 2:
            raise InputError(f"A linear operator is a matrix, but the tensor is {dimensions(self.shape)}.")
        forward = self.__matmul__
        backward = None if adjoint is None else adjoint.__matmul__
        return SciPyOperator(self.shape, forward, rmatvec=backward, matmat=forward, rmatmat=backward, dtype=self.dtype)
