"""The caller's hold on a distributed tensor, and the tensor's views: itself, its transpose and its adjoint."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet, ref

from ust_dist.api.array import DistArray
from ust_dist.api.elementwise_array import ElementwiseArray
from ust_dist.api.kinds import is_dask_array, is_dask_frame, is_pandas_frame
from ust_dist.api.place import LabelSource, Place
from ust_dist.engines.base import Engine
from ust_dist.errors import InputError
from ust_dist.linalg import operations, rebalancing
from ust_dist.linalg.contraction import Contraction
from ust_dist.linalg.formula import Formula
from ust_dist.linalg.matrix import Matrix, TensorInfo
from ust_dist.linalg.operations import TensorOperand
from ust_dist.linalg.permutation import redivided
from ust_dist.shards.shard import Cut
from ust_dist.tensor.types import DType

if TYPE_CHECKING:
    from ust_dist.frames.exports import ExportedShards
    from ust_dist.frames.labels import Labels


def _as_given(source: object) -> object:
    return source


class TensorHandle:
    """What a tensor and its transposes share: the matrix on the workers, and its labels."""

    def __init__(
        self,
        engine: Engine,
        matrix: Matrix,
        labels: tuple[LabelSource, ...] = (),
        given_as: Callable[[Any], object] = _as_given,
        value_name: str | int | None = None,
    ) -> None:
        """`given_as` wraps a source of new values in the way in which the entries were first given.

        `value_name` is the name of the column that the values have come from.
        """
        info = matrix.info
        if info.origin and not labels:
            labels = tuple(LabelSource(record, info.origin.path) for record in info.origin.labels)
            for source in labels:
                source.hold(engine)
        self.engine = engine
        self.labels = labels
        self.given_as = given_as
        self.value_name = info.origin.value_name if info.origin else value_name
        self.places = self._places(info)
        """For each axis of the cut."""
        self._matrix: Matrix | TensorInfo = matrix
        """Once the tensor is closed, only its info is left."""
        self._reset_caches()

    def _reset_caches(self) -> None:
        self.formulas: dict[object, tuple[Contraction, Formula]] = {}
        self.lock = threading.RLock()
        self.latest_export: ExportedShards | None = None
        self.exports: WeakSet[ExportedShards] = WeakSet()

    def _places(self, info: TensorInfo) -> tuple[Place, Place]:
        labels = (self.labels[each] if self.labels and each is not None else None for each in info.cut.dimensions)
        rows, columns = (Place(self.engine, info.placement, str(info.settings.device), each) for each in labels)
        return rows, rows if not self.labels and info.cut.bounds[0] == info.cut.bounds[1] else columns

    def __getstate__(self) -> dict[str, object]:
        """A handle is pickled between a Dask client and its workers. Each side has caches of its own."""
        caches = ("formulas", "lock", "latest_export", "exports")
        return {name: value for name, value in vars(self).items() if name not in caches}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._reset_caches()

    @property
    def cut(self) -> Cut:
        return self.info.cut

    @property
    def is_open(self) -> bool:
        return not isinstance(self._matrix, TensorInfo)

    @property
    def matrix(self) -> Matrix:
        if isinstance(self._matrix, TensorInfo):
            raise InputError("The tensor is closed. Distribute it again.")
        return self._matrix

    @property
    def info(self) -> TensorInfo:
        return self._matrix if isinstance(self._matrix, TensorInfo) else self._matrix.info

    def current_info(self) -> TensorInfo:
        """The info on the present workers. This moves the tensor to its engine's successor, or reloads it there."""
        return self.engine.restored(self.matrix).info

    def close(self) -> None:
        if isinstance(self._matrix, Matrix):
            self._matrix.release_caches()
        self._matrix = self.info
        self.labels = tuple(LabelSource(each.record, each.store) for each in self.labels)  # arrays keep their own
        self.places = self._places(self.info)
        self.latest_export = None
        for export in list(self.exports):
            export.close()

    def rebalance(self) -> None:
        """As `DistTensor.rebalance`."""
        old = self.matrix
        if not self.engine.is_remote:
            return

        def attempt() -> tuple[Engine, Matrix]:
            engine = self.engine.widened()
            matrix = engine.run(rebalancing.rebalanced, old)
            for source in self.labels:
                source.move_to(engine)
            return engine, matrix

        with self.lock:
            self.engine, self._matrix = self.engine.repeat_after_loss(attempt)
            if self._matrix is not old:
                for axis, place in enumerate(self.places):
                    place.rebalanced = ref(self), axis
                self.places = self._places(self.info)
                self.latest_export = None

    def refit(self, array: ElementwiseArray, axis: int) -> None:
        """Moves an array's rows to where an axis of the cut has them."""
        array._vector = self.engine.refit(array._vector, self.matrix, axis)
        array._place = self.places[axis]

    def open_labels(self, dimension: int) -> "Labels":
        self.current_info()
        if not self.labels:
            raise InputError(
                "The tensor has no labels to align a frame on. Make it with from_dataframe, or give the frame's "
                "rows in order as to_dask_array(lengths=True)."
            )
        return self.labels[dimension].open(self.engine)

    def is_collection(self, x: object) -> bool:
        """Whether Dask handles an operand. To a tensor without labels, a pandas frame is an array, as to SciPy."""
        return is_dask_array(x) or is_dask_frame(x) or (bool(self.labels) and is_pandas_frame(x))

    def fitted(self, array: DistArray, axis: int | None) -> DistArray:
        """An array that will only be read, or its copy if another tensor has divided it at other rows."""
        if axis is not None and array._place is self.places[axis] and not array._place.rebalanced:
            return array
        if (rebalanced := array._place.rebalanced) and rebalanced[0]() is self:
            array._follow_tensor()
        if axis is not None and array._place is not (place := self.places[axis]) and place.is_like(array._place):
            info = self.current_info()
            if array._rank_bounds() != info.rank_bounds(axis) and array.shape[0] == info.cut.bounds[axis][-1]:
                vector = self.engine.run(redivided, array._vector, info.cut.bounds[axis], info.first_shard)
                return DistArray(vector, place)._headed(array._heading)
        self.require_fit(array, axis)
        return array

    def require_fit(self, array: DistArray, axis: int | None) -> None:
        """Refuses an array whose rows are not where an axis of the cut has them, or stand for other labels.

        On remote workers, where nobody holds a view of them, the rows are moved instead.
        """
        if axis is None:
            raise InputError("An operand that all batches share is needed whole. Give it as a NumPy or GPU array.")
        place = self.places[axis]
        if array._place is place:
            return
        if array._place.ids != place.ids:
            cure = self._cure_for_labels(array, axis)
            raise InputError(f"The array's rows stand for other labels than this tensor needs. {cure}")
        if place.shares_workers_with(array._place):
            if array._rank_bounds() == (bounds := self.current_info().rank_bounds(axis)):
                return
            if self.engine.is_remote and array.shape[0] == bounds[-1]:
                self.refit(array, axis)
                return
        elif self.engine.client and array._place.engine.client not in (None, self.engine.client):
            raise InputError("The array is of another Dask client than the tensor. Make both with one client.")
        raise InputError(
            "The array is divided among other workers or devices, or at other rows, than this tensor needs. "
            f"Make it with this tensor, as in A.scatter(x.{self._copying_method()}()). If the tensor is from "
            "from_local_rows, own_columns= there says how its operands are divided."
        )

    def _copying_method(self) -> str:
        """Names the method of a DistArray whose result `scatter` takes at the least cost."""
        return "to_dask_array" if self.engine.is_remote else "gather"

    def _cure_for_labels(self, array: DistArray, axis: int) -> str:
        wanted, other = self.places[axis].labels, self.places[1 - axis].labels
        if wanted is None:
            return f"The tensor has no labels, so give it A.scatter(x.{self._copying_method()}())."
        if other is None or array._place.ids != other.record.pieces:
            if array._place.labels:
                return "Align it on this tensor's labels with A.scatter(x)."
            return "Make it with this tensor's scatter, from an array in the order of its labels."
        return (
            f"They are the ids of {other.record.name!r}, not of {wanted.record.name!r}. Use the transpose, or give "
            "scatter the other axis=. If rows and columns are the same things, make the tensor with shared_ids=True."
        )


class TensorView:
    """A tensor, or its transpose or adjoint. It knows which axis of the cut divides which of its dense arrays."""

    def __init__(self, handle: TensorHandle, *, transposed: bool = False, conjugate: bool = False) -> None:
        ndim = len(handle.cut.shape)
        self.handle = handle
        self.transposed = transposed and ndim > 1
        self.conjugate = conjugate
        self.dimensions = [*range(ndim - 2), ndim - 1, ndim - 2] if self.transposed else list(range(ndim))
        """The stored dimension that each of this view's stands for."""
        self.shape = tuple(handle.cut.shape[dimension] for dimension in self.dimensions)
        self.axes: tuple[int, ...] = (1,) if ndim == 1 else (0,) if ndim > 2 else (0, 1) if transposed else (1, 0)
        """The axes of the cut that a DistArray can be divided along: an operand's first, then a result's."""
        self.sides = (self.axes[-1], self.axes[0])
        """The axes of the cut that divide a matrix's results and its operands."""

    def transpose(self, *, conjugate: bool) -> "TensorView":
        return TensorView(self.handle, transposed=not self.transposed, conjugate=self.conjugate != conjugate)

    @property
    def dtype(self) -> DType:
        return self.handle.cut.dtype

    @property
    def labels(self) -> tuple[LabelSource, ...]:
        """For each dimension, or for none."""
        labels = self.handle.labels
        return labels and tuple(labels[dimension] for dimension in self.dimensions)

    def operand(self) -> TensorOperand:
        """This view as an argument of the workers' operations. Collective."""
        engine = self.handle.engine
        for source in self.handle.labels:
            engine.repeat_after_loss(partial(source.hold, engine))
        return TensorOperand(self.handle.matrix, self.transposed, self.conjugate and self.dtype.kind == "c")

    def derived(self, matrix: Matrix, labels: tuple[LabelSource, ...] = ()) -> "TensorView":
        """The result of an operation on this view, with its labels unless others are given."""
        handle = self.handle
        given_as = _as_given if self.transposed else handle.given_as
        return TensorView(
            TensorHandle(handle.engine.current(), matrix, labels or self.labels, given_as, handle.value_name)
        )

    def place_along(self, dimension: int) -> Place:
        """The place of dense arrays whose rows stand for a dimension."""
        if len(self.shape) == 2 or dimension == 0:
            return self.place(dimension)
        return replace(self.place(0), labels=self.labels[dimension] if self.labels else None)

    def side_along(self, dimension: int) -> tuple["TensorView", int]:
        """A matrix, and the side of it that divides dense arrays as this tensor does along a dimension."""
        if len(self.shape) == 2:
            return self, dimension
        engine = self.handle.engine
        matrix = engine.run(operations.side, self.handle.matrix, self.dimensions[dimension])
        return TensorView(TensorHandle(engine.current(), matrix, self.labels[dimension : dimension + 1] * 2)), 0

    def place(self, side: int) -> Place:
        return self.handle.places[self.sides[side]]

    def trailing(self, side: int, other: tuple[int, ...]) -> tuple[int, ...]:
        """The shape, without its first dimension, of an array for the rows or columns that has another's columns."""
        ndim = len(self.shape)
        within_batch = (*self.shape[1:-2], self.shape[side - 2]) if ndim > 2 else ()
        return (*within_batch, *other[ndim - 1 :])
