"""run: a user's function on every worker."""

import io
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar, cast

from ust_dist.api.array import DistArray
from ust_dist.api.dist_tensor import DistTensor
from ust_dist.api.operator import DistOperator
from ust_dist.comm.base import Comm
from ust_dist.comm.calls import SAME_RESULTS_RULE
from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.engines.base import Engine, interruptible
from ust_dist.engines.selection import is_engine, open_engine
from ust_dist.errors import Disagreement, InputError
from ust_dist.progress_display import shows_progress

T = TypeVar("T")


@shows_progress
@interruptible()
def run(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Calls a function on every worker, as each rank of an MPI program would.

    Collective. On Dask the function is sent once, and inside it `local` and `from_local` work as they do under MPI. An
    exception that it raises there is raised on the client.

    Args:
        function: It is called as `function(*args, **kwargs)`.
        *args: Its positional arguments. The workers are those of the tensors and DistArrays among them, also inside
            lists, tuples, dicts and dataclasses. Without any, give the engine: a Dask client, a communicator or None.
        **kwargs: Its keyword arguments, which count in the same way.

    Returns:
        The function's result. Its tensors, DistArrays and preconditioners stay on the workers, and its other values are
            rank 0's, for every caller.

    Raises:
        Error: If no argument names the workers, the result cannot be pickled, or a worker is lost meanwhile. The
            function is never run a second time.
    """
    if not callable(function):
        raise InputError(f"run takes a function first, not {function!r}.")
    arguments = [*args, *kwargs.values()]
    engines = list(_engines_among(arguments))
    if not engines and any(argument is None for argument in arguments):  # that is the engine of one process
        return function(*args, **kwargs)
    if not engines:
        raise InputError(
            "run finds its workers among its arguments. Give the function a DistTensor or a DistArray, or else the "
            "engine: a Dask client, a communicator or None."
        )
    engine = max(engines, key=lambda each: (each.is_remote, each.size))
    result = engine.run_once(_call, engine.comm, function, args, kwargs)
    return result if engine.is_remote or engine.size == 1 else _with_values_of_rank_0(engine.comm, result)


def _engines_among(item: object) -> Iterator[Engine]:
    if isinstance(item, DistArray):
        yield item._place.engine
    elif isinstance(item, DistOperator):
        yield item._view.handle.engine
    elif isinstance(item, Engine) or is_engine(item):
        yield open_engine(item)
    elif is_dataclass(item) and not isinstance(item, type):
        yield from _engines_among([getattr(item, field.name, None) for field in fields(item)])
    elif isinstance(item, list | tuple | Mapping):
        for each in item.values() if isinstance(item, Mapping) else item:
            if not isinstance(each, int | float | str):
                yield from _engines_among(each)


def _call(comm: Comm, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
    name = getattr(function, "__qualname__", type(function).__name__)
    code = getattr(function, "__code__", None)
    comm.record_call(f"run of {name}, which is defined in line {code.co_firstlineno}" if code else f"run of {name}")
    result = function(*args, **kwargs)
    comm.record_call(f"the end of {name}")
    comm.barrier()
    return result


def _with_values_of_rank_0(comm: Comm, result: T) -> T:
    """Rank 0's result, in which each rank has its own part of every distributed object."""
    pickler = _ResultPickler()
    with raise_on_all_ranks(comm):
        if comm.rank > 0:
            with suppress(Exception):  # its values are not used
                pickler.dump(result)
        else:
            try:
                pickler.dump(result)
            except Exception as error:
                raise InputError(f"The function's result cannot be sent to the other ranks: {error}") from error
    if not comm.same([_label(each) for each in pickler.distributed]):
        raise Disagreement(SAME_RESULTS_RULE)
    data = comm.broadcast(pickler.file.getvalue())
    return result if comm.rank == 0 else cast(T, _ResultUnpickler(data, pickler.distributed).load())


def _label(part: DistArray | DistOperator) -> object:
    if isinstance(part, DistArray):
        return part._vector.label
    if isinstance(part, DistTensor) and part._view.handle.is_open:  # its operator would have to be packed
        return part._view.handle.matrix.name, part._view.transposed, part._view.conjugate
    return part._local_operator().label if part._view.handle.is_open else type(part).__name__


class _ResultPickler(pickle.Pickler):
    """Pickles a result without its distributed objects, which it lists."""

    def __init__(self) -> None:
        self.file = io.BytesIO()
        self.distributed: list[DistArray | DistOperator] = []
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)

    def persistent_id(self, part: object) -> int | None:
        if not isinstance(part, DistArray | DistOperator):
            return None
        self.distributed.append(part)
        return len(self.distributed) - 1


class _ResultUnpickler(pickle.Unpickler):
    """Unpickles rank 0's result, with this rank's distributed objects in it."""

    def __init__(self, data: bytes, distributed: Sequence[object]) -> None:
        super().__init__(io.BytesIO(data))
        self._distributed = distributed

    def persistent_load(self, number: int) -> object:
        return self._distributed[number]
