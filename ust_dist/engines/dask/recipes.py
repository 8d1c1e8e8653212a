"""Records the call that has made an object on the Dask workers, and makes it again on others."""

import weakref
from collections.abc import Callable, Sequence
from typing import cast

from ust_dist.comm.dask import pack, unpack
from ust_dist.engines.base import Engine
from ust_dist.engines.dask.forwarding import WORKERS_COMM
from ust_dist.engines.dask.proxy import Proxy, Recipe, RecoveryCopy
from ust_dist.errors import InputError
from ust_dist.linalg.matrix import Matrix
from ust_dist.linalg.pool import VectorInfo

_COMM = -1
"""Stands for the communicator in a recipe's pickle, where other references count its inputs."""
_DEEPEST = 8
"""A loop that makes each vector from the last would otherwise keep all its steps."""


def record(function: Callable[..., object], arguments: Sequence[object]) -> Recipe | None:
    """Returns the recipe of a call, or None if it uses an object that could not be had again as it is now."""
    inputs: list[RecoveryCopy | Recipe | weakref.ref[Proxy]] = []

    def reference(part: object) -> int | None:
        if not isinstance(part, Proxy):
            return _COMM if part is WORKERS_COMM else None
        origin = part.recipe or part.recovery_copy
        if origin is None:
            raise InputError(f"The {part.noun} cannot be rebuilt.")
        inputs.append(origin if isinstance(part.info, VectorInfo) else weakref.ref(part))
        return len(inputs) - 1

    try:
        call = pack((function, arguments), copy=True, reference=reference)
    except InputError:
        return None
    recipe = Recipe(call, tuple(inputs))
    return recipe if recipe.depth <= _DEEPEST else None


def replay(origin: Recipe | RecoveryCopy, engine: Engine) -> object:
    """Makes an object again on an engine, and first whatever it needs."""
    if isinstance(origin, RecoveryCopy):
        return engine.scatter(origin.values, cast(Matrix, origin.matrix()), origin.axis, origin.values.dtype)
    inputs = [each() if isinstance(each, weakref.ref) else replay(each, engine) for each in origin.inputs]
    function, arguments = unpack(origin.call, lambda number: engine.comm if number == _COMM else inputs[number])
    return engine.run(function, *arguments)
