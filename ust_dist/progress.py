"""Long work reports how far it is; whoever shows progress listens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, float, float | None, str], None]
current_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def report(task: str, done: float, total: float | None, note: str = "") -> None:
    """Say that `done` of `total` units of `task` are finished. `total` is None where it is unknown."""
    if listener := current_listener.get():
        listener(task, done, total, note)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Sends the reports of the block to `listener`, and to whoever was listening before."""
    outer = current_listener.get()

    def both(task: str, done: float, total: float | None, note: str) -> None:
        listener(task, done, total, note)
        if outer:
            outer(task, done, total, note)

    token = current_listener.set(both)
    try:
        yield
    finally:
        current_listener.reset(token)
