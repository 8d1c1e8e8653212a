"""Requests to stop at the next checkpoint, from SIGUSR1 and SIGTERM or from a remote caller."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

SIGNALS = (signal.SIGUSR1, signal.SIGTERM)

_received: list[int] = []
_remote: ContextVar[Callable[[], bool]] = ContextVar("remote", default=bool)
_catchers = 0


def requested() -> bool:
    return bool(_received) or _remote.get()()


@contextmanager
def catching(
    signals: tuple[signal.Signals, ...] = SIGNALS, pass_on: bool = False, also: Callable[[int], object] = int
) -> Iterator[None]:
    """Within this, the signals only make `requested` true. Python lets the main thread alone catch them.

    A library call gives `pass_on`: a SIGTERM that came too late to stop the work takes its usual course afterwards.
    Without it, SIGUSR1 is ignored afterwards, since it would kill a command that has only to report and end.
    `also` is called with each signal.
    """
    global _catchers
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def note(number: int, frame: object) -> None:
        _received.append(number)
        also(number)

    earlier = {number: signal.signal(number, note) for number in signals}
    if not pass_on and earlier[signal.SIGUSR1] == signal.SIG_DFL:
        earlier[signal.SIGUSR1] = signal.SIG_IGN
    _catchers += 1
    try:
        yield
    finally:
        _catchers -= 1
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        unheeded = pass_on and not _catchers and signal.SIGTERM in _received
        if not _catchers:
            _received.clear()
    if unheeded:
        signal.raise_signal(signal.SIGTERM)


@contextmanager
def asking(caller: Callable[[], bool]) -> Iterator[None]:
    """For a thread that works for a caller in another process, which gets the signals."""
    token = _remote.set(caller)
    try:
        yield
    finally:
        _remote.reset(token)
