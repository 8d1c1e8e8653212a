"""Waits for Dask's tasks, and gives up on those that a worker's lack of memory would hold up for ever."""

import copy
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ust_dist.engines.dask.scheduler_plugin import PAUSED_HANDLER
from ust_dist.errors import EngineError

_CHECK_INTERVAL = 0.5
_PAUSE_SECONDS = 30.0
"""The time that a paused worker gets to spill its data and resume."""


def error_of(future: Any, check: Callable[[], None] = lambda: None) -> BaseException | None:
    """Waits for a task, and returns its error, or None if it succeeds. `check` is called now and then meanwhile."""
    client = future.client
    paused_since: dict[str, float] = {}
    while True:
        outcome: tuple[bool, BaseException | None] = client.sync(_wait_briefly, future)
        has_ended, error = outcome
        if has_ended:
            return error
        check()
        now = time.monotonic()
        paused = client.sync(getattr(client.scheduler, PAUSED_HANDLER), key=future.key)
        paused_since = {address: paused_since.get(address, now) for address in paused}
        for address, since in paused_since.items():
            if now - since >= _PAUSE_SECONDS:
                raise EngineError(
                    f"The Dask worker {address} is paused, since its memory is near its limit, and has held up this "
                    f"call for {_PAUSE_SECONDS:g} s. Dask cannot spill tensors or DistArrays. Close or drop those "
                    "that you no longer need, give the workers a higher memory_limit, or add workers and call "
                    "rebalance() on the tensors. Then make the call again."
                )


def detached(error: BaseException) -> BaseException:
    """A copy of a task's error, to be raised in its place. It is the error itself if its class cannot be copied.

    Dask's own object lies in a reference cycle. Once raised, it would keep the caller's frames and tensors, and so
    their workers, until the garbage collector ran.
    """
    with suppress(Exception):
        other = copy.copy(error)
        if str(other) == str(error):
            other.__context__ = error.__context__
            other.__cause__ = error.__cause__
            other.__suppress_context__ = error.__suppress_context__
            return other.with_traceback(error.__traceback__)
    return error


async def _wait_briefly(future: Any) -> tuple[bool, BaseException | None]:
    """Returns whether a task has ended, and its error.

    The timeout is caught on the client's event loop. Dask would raise it in the caller's thread within a reference
    cycle, which would keep the caller's tensors, and so their workers, until the garbage collector ran.
    """
    try:
        return True, await future.exception(timeout=_CHECK_INTERVAL)
    except TimeoutError:
        return False, None
