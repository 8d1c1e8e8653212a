"""The caller's stand-in for an object that stays on the Dask workers, and how such an object is rebuilt."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from ust_dist.comm.dask import Frame
from ust_dist.engines.base import Engine
from ust_dist.engines.dask.streams import Streams
from ust_dist.errors import ArrayLost, EngineError, InputError
from ust_dist.linalg.matrix import TensorInfo
from ust_dist.linalg.pool import VectorInfo
from ust_dist.tensor.types import Array

ObjectKey = tuple[int, int]
"""The run that has made an object, and the object's number among that run's."""

NOT_PICKLABLE = "A tensor or array on Dask workers can be sent only to those, by ust_dist.run or in a solve's function"


class RemoteObject:
    """An object's place on one set of workers. Dropping this frees the object there."""

    def __init__(self, engine: Engine, streams: Streams, key: ObjectKey) -> None:
        self.engine = engine
        self.streams = streams
        self.key = key
        streams.objects.add(self)
        weakref.finalize(self, streams.broadcast, ("free", *key)).atexit = False


@dataclass(frozen=True)
class RecoveryCopy:
    """The call of `scatter` that made a vector, which can be made again as long as its tensor is open."""

    values: Array
    matrix: "weakref.ref[Proxy]"
    axis: int

    def can_run(self) -> bool:
        return self.matrix() is not None


@dataclass(frozen=True)
class Recipe:
    """The call that made an object, which can be made again as long as the objects that it needs are open.

    It is kept as a pickle, so later changes to the user's arrays, or to the variables of a function, do not reach it.
    """

    call: Sequence[Frame]
    inputs: "tuple[RecoveryCopy | Recipe | weakref.ref[Proxy], ...]"
    """What the pickle refers to. A vector may be written later, so it is given by the way in which it was made."""

    @property
    def depth(self) -> int:
        """The length of the longest chain of recipes that ends in this one."""
        return 1 + max((each.depth for each in self.inputs if isinstance(each, Recipe)), default=0)

    def can_run(self) -> bool:
        return all(each() is not None if isinstance(each, weakref.ref) else each.can_run() for each in self.inputs)


@dataclass(eq=False)
class Proxy:
    """Stands for one rank-local object on each worker. It follows its engine's successors, if it can."""

    remote: RemoteObject
    noun: str
    info: object
    recovery_copy: RecoveryCopy | None = None
    """How to rebuild a vector that still holds what it was scattered from."""
    recipe: Recipe | None = None
    """How to rebuild an object that is the unchanged result of a call."""
    is_dealt_evenly: bool = False
    """Whether a registry's objects are spread evenly again when the engine gains workers."""

    def __reduce__(self) -> NoReturn:
        raise InputError(NOT_PICKLABLE)

    def __str__(self) -> str:
        return f"a given {self.noun}"

    def mark_as_written(self) -> None:
        """Forgets how a vector was made, since that may no longer give its values."""
        if isinstance(self.info, VectorInfo):
            self.recovery_copy = None
            self.recipe = None

    def require_rebuildable(self) -> None:
        """For a proxy whose workers are lost."""
        if self.recipe and self.recipe.can_run():
            return
        lost = self.remote.streams.failure
        if isinstance(self.info, VectorInfo):
            if self.recovery_copy is None or not self.recovery_copy.can_run():
                raise ArrayLost(
                    f"{lost} It held rows of a DistArray, which cannot be rebuilt. Compute the array again."
                )
        elif not isinstance(self.info, TensorInfo):
            raise EngineError(f"{lost} It held a part of the {self.noun}, which cannot be rebuilt. Build that again.")
        elif self.info.origin is None:
            raise EngineError(
                f"{lost} Its shards cannot be rebuilt, since the tensor has no store with its values. Make the "
                "tensor again. One that is loaded from a store survives such a loss, until it gets new values."
            )
