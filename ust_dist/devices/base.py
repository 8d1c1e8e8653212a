"""What the layers above ask of a device."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol
from weakref import WeakSet

import numpy as np

from ust_dist import timing
from ust_dist.program import Parameter, Program
from ust_dist.tensor.types import Array, DType, carrier

DeviceArray = Any
"""A C-contiguous array in a device's memory. Only its shape, dtype, nbytes and slices of whole rows are used."""
DeviceBuffers = Sequence[tuple[int, DeviceArray]]
"""Arrays, each with the rank that it goes to or comes from."""

Setter = Callable[[Any], None]


class BoundKernel:
    """A kernel with its arguments bound. Calling it runs the kernel, or on a GPU puts it on the stream."""

    def __call__(self) -> None:
        raise NotImplementedError

    def set(self, name: str, value: Any) -> None:
        """Change one argument. An array is given by its address, and the caller keeps it alive."""
        raise NotImplementedError

    def launcher(self) -> Callable[[], object]:
        """The quickest function that does what a call does."""
        return self.__call__

    def setter(self, name: str) -> Setter:
        """The quickest function that sets this argument."""
        return partial(self.set, name)


@dataclass(frozen=True)
class Target:
    """All about a device that decides which kernels are generated for it."""

    kind: str
    """cpu, cuda or hip."""
    model: str = "unknown"

    @property
    def dialect(self) -> str:
        return "c" if self.kind == "cpu" else self.kind


class Device:
    """Memory, and a place where kernels run: a worker's CPU cores, or one GPU."""

    kind: str
    """cpu, cuda or hip."""
    dialect: str
    name: str
    model = "unknown"
    """The kind of hardware, without what tells one worker's from another's."""
    uuid = ""
    """What tells a GPU, or a MIG slice of one, from all others."""
    architecture = ""
    """An AMD GPU's, such as gfx90a."""
    threads = 1
    spans_nodes = False
    """Whether its threads run on several NUMA nodes."""

    @property
    def target(self) -> Target:
        return Target(self.kind, self.model)

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that a kernel may declare."""
        return {"cuda": 48 << 10, "hip": 64 << 10}.get(self.kind, 0)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        raise NotImplementedError

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        return self.upload(np.zeros(shape, dtype))

    def upload(self, host: Array) -> DeviceArray:
        """The values of `host` on the device. On a CPU this may be `host` itself."""
        raise NotImplementedError

    def download(self, array: DeviceArray) -> Array:
        """Returns a device array's values on the host.

        Waits for the kernels that write `array`. On a CPU this is `array` itself.
        """
        raise NotImplementedError

    def copy(self, target: DeviceArray, source: DeviceArray) -> None:
        raise NotImplementedError

    def assign(self, target: DeviceArray, source: DeviceArray) -> None:
        """Copies into a user's array, which may have any strides and another type."""
        target[...] = source

    def address(self, array: DeviceArray) -> int:
        raise NotImplementedError

    def adopt(self, foreign: Any, dtype: DType | None = None) -> DeviceArray:
        """A user's GPU array as an array of this device, without passing through the host.

        With no `dtype` it is a view. With one it is contiguous, and so may be a copy.
        """
        raise NotImplementedError

    def adopt_for_writing(self, foreign: Any) -> DeviceArray:
        """A view of a user's GPU array, unless that is read-only."""
        return self.adopt(foreign)

    def borrowing(self, *foreign: Any) -> AbstractContextManager[None]:
        """A block that uses these adopted arrays. What their owners do after it comes after all that it launches."""
        return nullcontext()

    def export(self, array: DeviceArray, dtype: DType) -> DeviceArray:
        """A view of an array for the user, in its true type if the device's array library has that."""
        return array

    def export_dlpack(self, array: DeviceArray, **options: Any) -> object:
        """The DLPack capsule of an exported array."""
        return array.__dlpack__(**options)

    def synchronize(self) -> None:
        """Wait for all that was launched."""

    def bind(self, program: Program, arguments: Mapping[str, Any], tasks: int) -> BoundKernel:
        """Compile `program` or take it from the cache. `tasks` is the most iterations that can run side by side.

        `arguments` may hold more than the program needs. One that is None is `set` before the first call.
        """
        given = {parameter.name: arguments[parameter.name] for parameter in program.parameters}
        with timing.section(timing.COMPILING, calls=1):
            launch = self._launch(program, tasks, given)
        for parameter in program.parameters:
            if (value := given[parameter.name]) is not None:
                launch.set(parameter.name, self._to_argument(parameter, value))
        return launch

    def _launch(self, program: Program, tasks: int, keep_alive: object) -> BoundKernel:
        raise NotImplementedError

    def _to_argument(self, parameter: Parameter, value: Any) -> Any:
        if not parameter.is_array:
            return value
        assert carrier(value.dtype) == carrier(parameter.dtype), f"{parameter} was given an array of {value.dtype}"
        return self.address(value)


class Mark(Protocol):
    """A point in a stream, like a CUDA event."""

    @property
    def done(self) -> bool:
        """Whether all work before it has run."""

    def synchronize(self) -> None: ...


class Supervisor(Protocol):
    """What has put messages on a GPU's stream, and so must notice if a wait for that stream can never end."""

    @property
    def is_busy(self) -> bool:
        """Whether this thread's messages may still be on the stream."""

    def wait(self, mark: Mark) -> None: ...


class PeerLibrary(Protocol):
    """A library that sends messages from GPU to GPU in the order of a stream. An object joins one group of ranks."""

    def new_id(self) -> object:
        """What one rank makes, and all ranks need to find each other."""

    def join(self, group_id: object, rank: int, size: int) -> None:
        """Blocks until all ranks have joined. It is called in a thread of its own."""

    def exchange(self, sends: DeviceBuffers, receives: DeviceBuffers) -> None:
        """Puts messages on the stream. The first between two ranks blocks until both have come to it."""

    def raise_if_failed(self) -> None: ...

    def leave(self) -> None:
        """Leaves the group once the peers need nothing more. It is called in a thread of its own."""

    def abort(self) -> None:
        """Ends the messages that are on the stream, and leaves the group. It is called in a thread of its own."""


class Gpu(Device):
    """A device with its own memory and a stream. Kernels and copies run in order, after the call returns."""

    max_blocks = 2**31 - 1
    has_graphs = True
    bus_id = ""
    """The address of the card, which its MIG slices share."""

    def __init__(self) -> None:
        self.supervisors: WeakSet[Supervisor] = WeakSet()

    def make_current(self) -> None:
        """Makes this GPU the calling thread's current one, for good."""

    def current(self) -> AbstractContextManager[None]:
        """Makes this GPU current within a block, for a library that is given its memory."""
        return nullcontext()

    def host_buffer(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Returns an array in pinned host memory."""
        raise NotImplementedError

    def start_download(self, host: Array, array: DeviceArray) -> None:
        raise NotImplementedError

    def start_upload(self, array: DeviceArray, host: Array) -> None:
        """Starts a copy to the device. `host` must stay as it is until a later `mark` has been waited for."""
        raise NotImplementedError

    def mark(self) -> Mark:
        """The point after all that is on the stream now."""
        raise NotImplementedError

    def follow(self, mark: Mark) -> None:
        """Makes later work on the stream wait for a mark of another stream. The host does not wait."""
        raise NotImplementedError

    def wait(self, mark: Mark) -> None:
        """Makes the host wait for a mark."""
        busy = [supervisor for supervisor in self.supervisors if supervisor.is_busy]
        for supervisor in busy:
            supervisor.wait(mark)
        if not busy:
            mark.synchronize()

    def synchronize(self) -> None:
        self.wait(self.mark())

    def second_stream(self) -> AbstractContextManager[None]:
        """Within the block, "the stream" is the one for transfers. Only `follow` orders the two."""
        raise NotImplementedError

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Records what `work` puts on the streams as a graph, without running it. Returns the graph's launcher."""
        raise NotImplementedError

    def peer_library(self) -> PeerLibrary | None:
        """A new PeerLibrary, or None if this installation has none."""
        return None

    def blocks(self, program: Program, tasks: int) -> int:
        """The size of the grid. Kernels stride over it, so any size from 1 up is right."""
        return int(np.clip(-(-tasks * program.lanes // program.block), 1, self.max_blocks))
