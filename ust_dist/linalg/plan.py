"""A plan: a list of typed actions that is bound once, and can then be replayed, timed or listed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from ust_dist import timing
from ust_dist.devices.base import BoundKernel, Device, DeviceArray, Setter, Target
from ust_dist.emit.ir import Kernel
from ust_dist.timing import Timer, current_timer


@dataclass(frozen=True)
class Placeholder:
    """A kernel argument that `Plan.set` gives by this name: a number, or the address of an array."""

    name: str
    length: int = 0
    """The elements of an array, which checked kernels need."""
    offset: int = 0
    """The bytes that are added to the address."""
    initial: Any = None


class KernelSource(Protocol):
    """What a launch was generated from."""

    def kernels(self, target: Target) -> Sequence[Kernel]:
        """The kernels that do the same work on any kind of device."""


class Transfer(Protocol):
    """Messages on fixed buffers. Kernels that are launched between `start` and `wait` overlap them."""

    bytes_sent: int
    needs_host: bool

    def start(self) -> None: ...

    def wait(self) -> None: ...


class Action:
    """One entry of a plan. Calling it carries it out, or on a GPU puts it on the stream."""

    run: Callable[[], object]
    needs_host = True
    """False if all that it does is to put work on a GPU's streams, so that a graph can take its place."""

    def __call__(self) -> None:
        self.run()

    def run_timed(self, timer: Timer) -> None:
        self.run()

    def leaves(self) -> Iterator["Action"]:
        """This action, or the actions that it merely strings together."""
        yield self


class Launch(Action):
    """The launch of a kernel. Its `placeholders` are listed by the kernel's parameters."""

    def __init__(
        self, device: Device, kernel: BoundKernel, placeholders: dict[str, Placeholder], source: KernelSource
    ) -> None:
        self.device = device
        self.kernel = kernel
        self.placeholders = placeholders
        self.source = source
        self.run = kernel.launcher()

    def run_timed(self, timer: Timer) -> None:
        self.run()
        if timer.wait_for_device:
            self.device.synchronize()


class Copy(Action):
    """A copy between two arrays of one device."""

    needs_host = False

    def __init__(self, device: Device, target: DeviceArray, source: DeviceArray) -> None:
        self.run = partial(device.copy, target, source)


class TransferStart(Action):
    """The start of a transfer, such as a halo exchange or a reduction. It counts in the timings under its `kind`."""

    def __init__(self, transfer: Transfer, kind: str) -> None:
        self.transfer = transfer
        self.kind = kind
        self.needs_host = transfer.needs_host
        self.run = transfer.start

    def run_timed(self, timer: Timer) -> None:
        with timer.section(self.kind, calls=1, size=self.transfer.bytes_sent):
            self.run()


class TransferWait(Action):
    """The wait for the end of a transfer."""

    def __init__(self, transfer: Transfer, kind: str) -> None:
        self.kind = kind
        self.needs_host = transfer.needs_host
        self.run = transfer.wait

    def run_timed(self, timer: Timer) -> None:
        with timer.section(self.kind):
            self.run()


class HostCall(Action):
    """A Python function, such as the user's matrix-free operator. A plan cannot look into it."""

    def __init__(self, function: Callable[[], object]) -> None:
        self.run = function


class HostNote(HostCall):
    """A note on the host that the actions before it have been launched. Whoever replays them as a graph makes it."""

    needs_host = False


class Conditional(Action):
    """An action that is skipped when the host can see that it would do nothing. All ranks must see the same."""

    def __init__(self, needed: Callable[[], object], action: Action) -> None:
        self.needed = needed
        self.action = action
        run = action.run
        self.run = lambda: needed() and run()

    def run_timed(self, timer: Timer) -> None:
        if self.needed():
            self.action.run_timed(timer)


class Plan(Action):
    """Actions that run in order. Running it binds nothing and allocates nothing.

    If it has a `kind`, each run counts in the timings as one call of that kind, which moves `size` bytes.
    """

    def __init__(self, *actions: Action, kind: str | None = None, size: int = 0) -> None:
        self.actions = actions
        self.kind = kind
        self.size = size
        leaves = list(self.leaves())
        self.needs_host = any(leaf.needs_host for leaf in leaves)
        self._runs = [leaf.run for leaf in leaves]
        self._uses: dict[str, list[tuple[Setter, int]]] = {}
        for launch in (leaf for leaf in leaves if isinstance(leaf, Launch)):
            for parameter, placeholder in launch.placeholders.items():
                use = (launch.kernel.setter(parameter), placeholder.offset)
                self._uses.setdefault(placeholder.name, []).append(use)

    def leaves(self) -> Iterator[Action]:
        for action in self.actions:
            yield from action.leaves()

    def set(self, name: str, value: Any) -> None:
        """Gives a placeholder its value in all launches. The caller keeps an array alive while they run."""
        for set_argument, offset in self._uses.get(name, ()):
            set_argument(value + offset if offset else value)

    def run(self) -> None:
        if (timer := current_timer()) is not None:
            self.run_timed(timer)
            return
        for run in self._runs:
            run()

    __call__ = run

    def run_timed(self, timer: Timer) -> None:
        with timer.section(self.kind, calls=1, size=self.size) if self.kind else timing.UNTIMED:
            for action in self.actions:
                action.run_timed(timer)
