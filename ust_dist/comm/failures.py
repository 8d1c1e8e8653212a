"""Work that may fail on some ranks only, and whose error all ranks must then raise."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

from ust_dist.comm.base import Comm
from ust_dist.errors import Disagreement, Error, InputError

T = TypeVar("T")


@dataclass(frozen=True)
class _Failure:
    """The error of the first rank that has failed, and the number of ranks whose errors are known to be the same."""

    rank: int
    kind: type[Error]
    message: str
    count: int = 1


def _first(left: _Failure | None, right: _Failure | None) -> _Failure | None:
    if left and right and (left.kind, left.message) == (right.kind, right.message):
        return replace(left, count=left.count + right.count)
    return left or right


@contextmanager
def raise_on_all_ranks(comm: Comm) -> Iterator[None]:
    """Collective. If the block fails on any rank, all ranks raise the first rank's error. It must not communicate."""
    own: Error | None = None
    try:
        yield
    except Disagreement:
        raise
    except Error as error:
        own = error
    except MemoryError as error:
        own = InputError(f"There is not enough memory ({error}). Use more nodes or more shards.")
    first = comm.allreduce(_Failure(comm.rank, type(own), str(own)) if own else None, _first)
    if first is None:
        return
    if own and first.count == comm.size:
        own.on_all_ranks |= comm.size > 1
        raise own
    shared = first.kind(f"Rank {first.rank}: {first.message}")
    shared.on_all_ranks = True
    raise shared from own


def can_recover_from(comm: Comm, error: Error) -> bool:
    """Whether all ranks have raised this error at the same point, so that they can go on together. It sends nothing."""
    return not isinstance(error, Disagreement) and (error.on_all_ranks or comm.size == 1)


def from_rank_0(comm: Comm, action: Callable[[], T]) -> T:
    """Collective. Runs `action` on rank 0 alone. All ranks get its result or its error.

    Whatever looks at, renames or removes shared files goes through here, since nodes may see a folder differently.
    """
    comm.barrier()  # ranks that disagree must not get as far as a file
    with raise_on_all_ranks(comm):
        found = [action()] if comm.rank == 0 else []
    return comm.broadcast(found)[0]
