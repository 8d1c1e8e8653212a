"""Counts calls, time and bytes for each kind of work, while someone asks for that. Otherwise it costs nothing."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Self

COMPILING = "compiling"
LOADING = "loading"
SETUP = "set-up"
PRODUCTS = "products"
TENSOR_OPERATIONS = "tensor operations"
HALOS = "halos"
VECTOR_UPDATES = "vector updates"
SUMS = "sums"
PRECONDITIONER = "preconditioner"
CHECKPOINTS = "checkpoints"
OTHER_MESSAGES = "other messages"
KINDS = (
    COMPILING,
    LOADING,
    SETUP,
    TENSOR_OPERATIONS,
    PRODUCTS,
    HALOS,
    VECTOR_UPDATES,
    SUMS,
    PRECONDITIONER,
    CHECKPOINTS,
    OTHER_MESSAGES,
)

_ENCLOSING = frozenset({LOADING, SETUP, TENSOR_OPERATIONS, PRECONDITIONER, CHECKPOINTS})
_ALWAYS_APART = frozenset({COMPILING, HALOS, SUMS})
"""Work inside one of the `_ENCLOSING` kinds counts as that kind, unless it is one of these."""


@dataclass
class Tally:
    """What one rank has spent on one kind of work."""

    calls: int = 0
    seconds: float = 0.0
    bytes: int = 0

    def add(self, other: "Tally") -> None:
        self.calls += other.calls
        self.seconds += other.seconds
        self.bytes += other.bytes


Tallies = dict[str, Tally]


class Timer:
    """The tallies of one thread. Each second counts for one kind of work only, which is the innermost."""

    def __init__(self, wait_for_device: bool = True) -> None:
        self.wait_for_device = wait_for_device
        """Whether the host waits after each launch. If not, a GPU kernel's time counts wherever the host next waits."""
        self.tallies: Tallies = {}
        self.remote: dict[str, Tallies] = {}
        """What the workers that this thread has called report, by their addresses."""
        self._kinds: list[str] = []
        self._since = 0.0

    def section(self, kind: str, calls: int = 0, size: int = 0) -> Self:
        """Begins a section, which the `with` statement around this call ends.

        Every job runs this several times in an iteration, so it makes no generator and no object.
        """
        self._charge()
        if self._kinds and (outer := self._kinds[-1]) in _ENCLOSING and kind not in _ALWAYS_APART:
            kind = outer
            calls = 0
            size = size if outer == PRECONDITIONER else 0
        if kind not in self.tallies:
            self.tallies[kind] = Tally()
        tally = self.tallies[kind]
        tally.calls += calls
        tally.bytes += size
        self._kinds.append(kind)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self._charge()
        self._kinds.pop()

    def add_bytes(self, kind: str, size: int) -> None:
        if self._kinds and self._kinds[-1] == kind:
            self.tallies[kind].bytes += size

    def add(self, other: "Timer") -> None:
        """Takes in what another timer has counted."""
        add_tallies(self.tallies, other.tallies)
        for address, tallies in other.remote.items():
            add_tallies(self.remote.setdefault(address, {}), tallies)

    def _charge(self) -> None:
        now = time.perf_counter()
        if self._kinds:
            self.tallies[self._kinds[-1]].seconds += now - self._since
        self._since = now


def add_tallies(total: Tallies, more: Tallies) -> None:
    for kind, tally in more.items():
        total.setdefault(kind, Tally()).add(tally)


_timer: ContextVar[Timer | None] = ContextVar("timer", default=None)
UNTIMED = nullcontext()

current_timer = _timer.get
"""The timer that is running in this thread, or None."""


@contextmanager
def running(timer: Timer) -> Iterator[None]:
    """Counts the block's work with `timer`. A timer that was running before gets those counts afterwards."""
    token = _timer.set(timer)
    try:
        yield
    finally:
        _timer.reset(token)
        if outer := current_timer():
            outer.add(timer)


def section(kind: str, calls: int = 0, size: int = 0) -> AbstractContextManager[None]:
    """Counts the time of a block, with so many calls and bytes, if a timer is running."""
    timer = current_timer()
    return timer.section(kind, calls, size) if timer else UNTIMED


def add_bytes(kind: str, size: int) -> None:
    """Counts bytes whose number is known only inside the section of this kind."""
    if timer := current_timer():
        timer.add_bytes(kind, size)
