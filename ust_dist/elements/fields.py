"""Users' functions of x, y and z, and numbers or values at points in their place."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ust_dist.cached import cached_property
from ust_dist.errors import InputError
from ust_dist.tensor.types import Array


@dataclass(frozen=True, eq=False)
class PointValues:
    """A coefficient at each point of this rank's elements."""

    numbers: Array
    """The user's number of each element."""
    values: Array
    """Of the shape (elements, side, side, side)."""

    @cached_property
    def _sorter(self) -> Array:
        return np.argsort(self.numbers)

    def of(self, numbers: Array) -> Array:
        """The values in the elements that have these numbers."""
        found: Array = self.values[self._sorter[np.searchsorted(self.numbers, numbers, sorter=self._sorter)]]
        return found


def evaluate_field(given: Any, points: Array, what: str, components: tuple[int, ...] = ()) -> Array:
    """Returns the values of a user's function or number at points of shape (3, ...).

    A tuple or list of values gives a first dimension, of a length in `components`.
    """
    shape = points.shape[1:]
    try:
        found = given(*points.reshape(3, -1).copy()) if callable(given) else given
    except Exception as error:  # as one of ours, it reaches the other ranks too
        raise InputError(f"{what} raised {type(error).__name__}: {error}") from error
    several = isinstance(found, tuple | list) or np.ndim(found) == 2
    parts = [np.asarray(each) for each in (found if several else [found])]
    if (len(parts) if several else 0) not in (components or (0,)):
        wanted = " or ".join(f"{count} values" if count else "one value" for count in components or (0,))
        raise InputError(f"{what} must give {wanted} for each point, not {len(parts)}.")
    for part in parts:
        if part.dtype.kind not in "biufc" or part.shape not in ((), (points[0].size,)):
            raise InputError(
                f"{what} must be a number, or a function of the arrays x, y and z that gives a number for each point. "
                f"For {points[0].size:,} points it gave {part.dtype} of shape {part.shape}."
            )
    values = np.array([np.broadcast_to(part, points[0].size) for part in parts])
    if not (finite := np.isfinite(values).all(axis=0)).all():
        where = ", ".join(f"{each:g}" for each in points.reshape(3, -1)[:, finite.argmin()])
        raise InputError(f"{what} is infinite or NaN at ({where}).")
    return values.reshape(len(parts), *shape) if several else values.reshape(shape)


def real_field(given: Any, points: Array, what: str, components: tuple[int, ...] = ()) -> Array:
    if (values := evaluate_field(given, points, what, components)).dtype.kind == "c":
        raise InputError(f"{what} must be real.")
    return values.astype(float)
