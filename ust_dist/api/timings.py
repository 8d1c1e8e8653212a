"""timings: where the time has gone, for each kind of work and across the ranks."""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import reduce

from ust_dist import timing
from ust_dist.comm.base import Comm
from ust_dist.engines.base import worker_comm
from ust_dist.errors import Disagreement, Error
from ust_dist.tensor.wording import counted, in_bytes


@dataclass(frozen=True)
class TimingRow:
    """The cost of one kind of work. Reading a field is not collective."""

    calls: int
    """The number of calls on the rank that made the most."""
    seconds: float
    """The time on the slowest rank."""
    least_seconds: float
    """The time on the fastest rank."""
    bytes: int
    """The bytes that all ranks together have moved."""


@dataclass(frozen=True)
class _Summary:
    """The rows of some ranks."""

    ranks: int
    rows: dict[str, TimingRow]

    @classmethod
    def of_one_rank(cls, tallies: timing.Tallies) -> "_Summary":
        found = {kind: tallies.get(kind, timing.Tally()) for kind in timing.KINDS}
        return cls(1, {kind: TimingRow(t.calls, t.seconds, t.seconds, t.bytes) for kind, t in found.items()})

    def merge(self, other: "_Summary") -> "_Summary":
        rows = {
            kind: TimingRow(
                calls=max(own.calls, other.rows[kind].calls),
                seconds=max(own.seconds, other.rows[kind].seconds),
                least_seconds=min(own.least_seconds, other.rows[kind].least_seconds),
                bytes=own.bytes + other.rows[kind].bytes,
            )
            for kind, own in self.rows.items()
        }
        return _Summary(self.ranks + other.ranks, rows)


class Timings(Mapping[str, TimingRow]):
    """The figures that `timings` has counted, which are ready when its block has ended.

    It is a read-only mapping from each kind of work to a `TimingRow`, as in `timings["halos"].seconds`. Another name
    raises `KeyError`. Printing it gives a table. Nothing that it does is collective.
    """

    def __init__(self, waited_for_device: bool) -> None:
        self.waited_for_device = waited_for_device
        """Whether the host waited for each kernel. If not, the rows do not say where a GPU's time went."""
        self.seconds = 0.0
        """The time that the whole block took."""
        self._summary = _Summary.of_one_rank({})
        self._finished = False

    def __getitem__(self, kind: str) -> TimingRow:
        return self._summary.rows[kind]

    def __iter__(self) -> Iterator[str]:
        return iter(self._summary.rows)

    def __len__(self) -> int:
        return len(self._summary.rows)

    def __str__(self) -> str:
        if not self._finished:
            return "The timings are ready once their block has ended."
        lines = [("work", "calls", "seconds", "least", "share", "bytes")]
        for kind, row in self.items():
            if row.calls or row.seconds:
                times = (f"{row.seconds:.4f}", f"{row.least_seconds:.4f}", f"{row.seconds / self.seconds:.0%}")
                lines.append((kind, f"{row.calls:,}", *times, in_bytes(row.bytes) if row.bytes else ""))
        lines.append((f"all, on {counted(self._summary.ranks, 'rank')}", "", f"{self.seconds:.4f}", "", "", ""))
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        rows = ([name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in lines)
        return "\n".join("  ".join(cells).rstrip() for cells in rows)

    __repr__ = __str__

    def as_dict(self) -> dict[str, object]:
        """Gives all the figures as plain values, for JSON.

        Returns:
            A dict with `seconds`, `ranks`, `waited_for_device` and `rows`, which has a dict for each kind of work.
        """
        return {
            "seconds": self.seconds,
            "ranks": self._summary.ranks,
            "waited_for_device": self.waited_for_device,
            "rows": {kind: asdict(row) for kind, row in self.items()},
        }

    def _finish(self, timer: timing.Timer, seconds: float) -> None:
        """Takes the tallies of the timer's Dask workers, and this thread's own unless it has only called those."""
        tallies = list(timer.remote.values())
        if timer.tallies or not timer.remote:
            tallies.append(timer.tallies)
        self.seconds = seconds
        self._summary = reduce(_Summary.merge, map(_Summary.of_one_rank, tallies))
        self._finished = True


@contextmanager
def timings(*, wait_for_device: bool = True) -> Iterator[Timings]:
    """Counts the calls, time and bytes of each kind of work that this thread asks for in a `with` block.

    Collective. The figures cover all ranks, also after an error that all ranks raise, such as `NotConverged` or
    `Checkpointed`. After any other error under MPI they cover this rank alone.

    Args:
        wait_for_device: Whether the host waits for every kernel on a GPU, so that each one's time is its own. Otherwise
            the work is not slowed, but a kernel's time counts for the work in which the host next waits.

    Yields:
        The figures, which are ready when the block has ended.

    Raises:
        Error: At the end of the block, if the ranks have made different calls in it.
    """
    result = Timings(wait_for_device)
    timer = timing.Timer(wait_for_device)
    calls_before = {comm: _position(comm) for comm in _shared_comms()}
    began = time.perf_counter()
    try:
        try:
            with timing.running(timer):
                yield result
        finally:
            result._finish(timer, time.perf_counter() - began)
    except Error as error:
        # After a disagreement, messages may be left over, so no more can be sent.
        if error.on_all_ranks and not isinstance(error, Disagreement):
            with suppress(Disagreement):  # the first error says more
                _merge_ranks(result, calls_before)
        raise
    _merge_ranks(result, calls_before)


def _merge_ranks(result: Timings, calls_before: Mapping[Comm, tuple[int, int]]) -> None:
    """Adds the other ranks' rows, over the widest communicator that the block has used. Collective."""
    used = [comm for comm in _shared_comms() if _position(comm) != calls_before.get(comm)]
    if used:
        widest = max(used, key=lambda comm: comm.size)
        widest.record_call("the end of timings")
        result._summary = widest.allreduce(result._summary, _Summary.merge)


def _shared_comms() -> list[Comm]:
    """The communicators that this process shares with other ranks. Asking does not start MPI."""
    if comm := worker_comm.get():
        return [comm]
    module = sys.modules.get("ust_dist.engines.mpi_exit")
    return module.watched() if module else []


def _position(comm: Comm) -> tuple[int, int]:
    return comm.calls.generation, comm.calls.count
