"""The part of a Tensor that holds its storage, shows it, and gives it to other libraries."""

from dataclasses import dataclass, field
from typing import Any

from ust_dist.api.dist_tensor import DistTensor
from ust_dist.api.format import Format
from ust_dist.errors import InputError
from ust_dist.tensor.interop import cupy_sparse, pydata_sparse, scipy_sparse, torch_sparse
from ust_dist.tensor.interop.sharing import SharingMonitor
from ust_dist.tensor.listing import listing
from ust_dist.tensor.memory import aligned_empty
from ust_dist.tensor.storage import Storage
from ust_dist.tensor.types import Array, DType


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


@dataclass
class _SharedState:
    """What a Tensor and its transposes have in common. `watch` is set while SciPy has the same arrays."""

    storage: Storage
    watch: SharingMonitor | None = None
    loaded: dict[bool, DistTensor] = field(default_factory=dict)
    """The storage ready for products, plain and transposed."""

    def follow_scipy(self) -> None:
        """Takes the present arrays of the SciPy matrix that it shares them with, if those have been replaced."""
        if self.watch and (followed := self.watch.borrow_if_replaced()):
            self.storage, self.watch = followed
            self.loaded.clear()


class StoredTensor:
    """The base of Tensor, which has its arrays and all that only reads them."""

    def __init__(self, storage: Storage) -> None:
        if not isinstance(storage, Storage):
            raise InputError("Make a Tensor with Tensor.from_scipy, Tensor.from_dense, Tensor.from_coo or read.")
        self._shared = _SharedState(storage)
        self._transposed = False

    @property
    def _storage(self) -> Storage:
        self._shared.follow_scipy()
        return self._shared.storage.transposed() if self._transposed else self._shared.storage

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each dimension."""
        return self._storage.shape

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        """The NumPy type of the values."""
        return self._storage.dtype

    @property
    def nnz(self) -> int:
        """The number of entries, with explicit zeros and without padding."""
        return self._storage.nnz

    @property
    def format(self) -> Format:
        """The format in which it is stored."""
        return Format(str(self._storage.structure))

    @property
    def values(self) -> Array:
        """A read-only array with the value of each slot, padding included."""
        return _read_only(self._storage.slot_values())

    def pos(self, level: int) -> Array | None:
        """Gives the positions that one level of the format stores.

        Args:
            level: The level, counted from 0, or from the end if it is negative.

        Returns:
            A read-only array, or None if the level's kind has no positions.

        Raises:
            Error: If the format has no such level.
        """
        return self._level_array("pos", level)

    def crd(self, level: int) -> Array | None:
        """Gives the coordinates that one level of the format stores.

        Args:
            level: The level, counted from 0, or from the end if it is negative.

        Returns:
            A read-only array, or None if the level's kind has no coordinates.

        Raises:
            Error: If the format has no such level.
        """
        return self._level_array("crd", level)

    def _level_array(self, name: str, level: int) -> Array | None:
        levels = len(self._storage.structure.levels)
        if not -levels <= level < levels:
            raise InputError(f"The format {self.format.name} has levels 0 to {levels - 1}, not {level}.")
        array = getattr(self._storage.user_arrays(level % levels), name)
        return None if array is None else _read_only(array)

    def to_scipy(self) -> Any:
        """Gives the tensor to SciPy, on the same memory where the types allow.

        CSR, CSC, COO, BSR and DIA keep their layout. Other formats become CSR, and so do BSR with padding and DIA with
        explicit zeros, whose entries would change. They become COO instead if the tensor is not a matrix, or nearly all
        of over a million rows are empty.

        Returns:
            A SciPy sparse array. Floats narrower than float32 become float32.

        Raises:
            Error: If the tensor has no dimensions.
        """
        matrix, shared = scipy_sparse.export(self._storage)
        if shared and not self._shared.watch:
            self._shared.watch = SharingMonitor(self._shared.storage)
        return matrix

    def to_pydata(self) -> Any:
        """Copies the tensor for pydata/sparse.

        Returns:
            A GCXS array for CSR and CSC, and otherwise a COO array. Floats narrower than float32 become float32.
        """
        return pydata_sparse.export(self._storage)

    def to_torch(self) -> Any:
        """Copies the tensor for PyTorch, on the CPU.

        Returns:
            A sparse tensor in the same layout if PyTorch has that and there is no padding, and otherwise in COO.
        """
        return torch_sparse.export(self._storage)

    def to_cupy(self) -> Any:
        """Copies a matrix to the current GPU.

        Returns:
            A `cupyx.scipy.sparse` matrix in the layout of `to_scipy`. BSR becomes CSR, and integers become float64.

        Raises:
            Error: If the tensor is not a matrix, float64 would round its integers, or the GPU cannot take it.
        """
        return cupy_sparse.export(self._storage)

    def describe(self) -> str:
        """Lists the storage level by level, with long arrays abbreviated.

        Returns:
            A text for people, whose form may change.
        """
        return listing(self._storage)

    def to_dense(self) -> Array:
        """Copies the tensor into a dense array.

        Returns:
            A NumPy array, with 0 for each absent entry.

        Raises:
            Error: If that is too large for memory.
        """
        dense = aligned_empty(self.shape, self.dtype)
        entries = self._storage.entries()
        dense.fill(0)
        dense[entries.coords] = entries.values if self.shape else entries.values.sum()
        return dense
