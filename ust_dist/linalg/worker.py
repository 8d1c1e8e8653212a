"""One rank's communicator and device, on which it binds and launches kernels."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from operator import add
from typing import Any, Self

from xxhash import xxh3_64_hexdigest

from ust_dist.comm.base import Comm
from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.devices.base import BoundKernel, Device, DeviceArray, Gpu, Target
from ust_dist.devices.selection import open_device, own_affinity, warn_of_idle_gpus
from ust_dist.emit.frontend import KernelCall
from ust_dist.emit.ir import INDEX, Buffer, Kernel
from ust_dist.emit.printer import print_kernel
from ust_dist.errors import DeviceError
from ust_dist.linalg.gpu_transport import GpuTransport, open_transport
from ust_dist.linalg.plan import Action, KernelSource, Launch, Placeholder, Plan
from ust_dist.linalg.pool import SpareValues, VectorPool
from ust_dist.linalg.symbolic import SymbolicPhases

log = logging.getLogger("ust_dist")

ELEMENTS_PER_THREAD = 1 << 14
_KEPT_BINDINGS = 256
_MOST_TASKS = 512


@dataclass(frozen=True)
class WorkerSettings:
    """What the user has chosen of the device and of the way in which kernels run on it."""

    device: str | Device = "auto"
    deterministic: bool = False
    checked: bool = False
    borrowed: bool = False
    """The user may change the tensor's arrays, so no copy of them can be kept."""
    keep_with_shards: bool = False
    """The user's arrays stay in the order of a reordered tensor's shards, and are summed in it."""

    def __str__(self) -> str:
        """What all ranks must agree on. Each may name another GPU."""
        device = self.device.kind if isinstance(self.device, Device) else str(self.device).partition(":")[0]
        kept = ", keep_with_shards=True" if self.keep_with_shards else ""
        return f"device={device}, deterministic={self.deterministic}, checked={self.checked}{kept}"


@dataclass(frozen=True)
class PortableKernel:
    """The source of a kernel whose IR is the same for every device."""

    kernel: Kernel

    def kernels(self, target: Target) -> list[Kernel]:
        return [self.kernel]


@dataclass(eq=False)
class Worker:
    """One rank's communicator and device, with the launches and the memory that it keeps for repeated calls."""

    comm: Comm
    device: Device
    settings: WorkerSettings = field(default_factory=WorkerSettings)
    pool: VectorPool = field(default_factory=VectorPool)
    bindings: dict[Hashable, Any] = field(default_factory=dict)
    """Bound vector operations. One is taken out while it runs, so that two threads never share its arguments."""
    on_bind: Callable[[Launch], object] | None = None
    """Is told of every launch that is bound."""
    takes_rare_paths: bool = False
    """Whether small matrices take the paths of large or uneven ones, so that their kernels can be compiled ahead."""
    placement: str = "cpu"
    """A text that is the same on all ranks, and equal for two workers if each rank has the same device in both."""
    gpu_transport: GpuTransport | None = None
    """What carries halos and sums, if that is not the communicator's own transport."""
    spare_values: SpareValues = field(default_factory=SpareValues)
    rooms: dict[int, DeviceArray] = field(default_factory=dict)
    """The whole memory of arrays that have room behind them, by the identity of the array."""
    symbolic_phases: SymbolicPhases = field(default_factory=SymbolicPhases)

    @classmethod
    def open(cls, comm: Comm, settings: WorkerSettings, *, announce: bool = True) -> Self:
        """Collective. The worker's own `settings` name the kind of device that it has found."""
        own = own_affinity()
        on_node = comm.allgather_among(own.host, own)
        affinities = list(on_node.values())
        choice = settings.device
        with raise_on_all_ranks(comm):
            place = list(on_node).index(comm.rank)
            device = choice if isinstance(choice, Device) else open_device(choice, affinities, place)
        kinds = comm.allreduce(Counter([device.kind]), add)
        if len(kinds) > 1:
            raise DeviceError(
                f"Only {comm.size - kinds['cpu']} of {comm.size} workers see the same kind of GPU. "
                'Give each worker one, or use `device="cpu"`.'
            )
        if announce and (comm.rank == 0 or device.kind != "cpu"):
            log.info("Worker %d of %d on %s: %s", comm.rank, comm.size, own.host, device.name)
        if not isinstance(device, Gpu):
            return cls(comm, device, replace(settings, device="cpu"))
        found = comm.allgather((device.uuid, (own.host, device.bus_id)))
        uuids = [uuid for uuid, _ in found]
        cards = [card for _, card in found]
        if comm.rank == 0 and choice in ("auto", device.kind):
            warn_of_idle_gpus(affinities, [uuids[rank] for rank in on_node])
        return cls(
            comm,
            device,
            replace(settings, device=device.kind if choice == "auto" else choice),
            placement=xxh3_64_hexdigest(" ".join(uuids).encode()),
            gpu_transport=open_transport(comm, device, cards),
        )

    def bind(
        self, kernel: Kernel, arguments: Mapping[str, Any], tasks: int, source: KernelSource | None = None
    ) -> Launch:
        """Compiles a kernel and gives it its arguments, of which there may be more than it needs.

        `tasks` is the most iterations that can run side by side.
        """
        needed = {parameter.name: arguments[parameter.name] for parameter in kernel.parameters}
        placeholders = {name: value for name, value in needed.items() if isinstance(value, Placeholder)}
        given = needed | {name: placeholder.initial for name, placeholder in placeholders.items()}
        program = print_kernel(kernel, self.device.dialect, self.settings.checked)
        if self.settings.checked:
            arrays = (parameter.name for parameter in kernel.parameters if isinstance(parameter, Buffer))
            given |= {f"{name}_length": _length(needed[name]) for name in arrays}
            given["fault"] = self.device.zeros((6,), INDEX)
        bound = self.device.bind(program, given, tasks)
        if self.settings.checked:
            bound = _CheckedKernel(self.device, kernel, bound, given["fault"])
        launch = Launch(self.device, bound, placeholders, source or PortableKernel(kernel))
        launch.needs_host = self.settings.checked
        if self.on_bind:
            self.on_bind(launch)
        return launch

    def bind_elementwise(self, kernel: Kernel, arguments: Mapping[str, Any], count: int) -> Launch:
        tasks = count // ELEMENTS_PER_THREAD if self.device.kind == "cpu" else count
        return self.bind(kernel, {**arguments, "count": count}, tasks)

    def launch(self, call: KernelCall, count: int, work: int | None = None) -> None:
        """Runs a kernel once. Its parallel loop has `count` iterations, which touch about `work` elements in all."""
        if count:
            self.bind_call(call, count, work)()

    def bind_call(self, call: KernelCall, count: int, work: int | None = None) -> Action:
        """Binds what `launch` would run."""
        if not count:
            return Plan()
        tasks = count
        if self.device.kind == "cpu":
            tasks = min(count, _MOST_TASKS, 1 + (count if work is None else work) // ELEMENTS_PER_THREAD)
        return self.bind(call.kernel, call.arguments | {"grain": -(-count // tasks)}, tasks)

    def release_memory(self) -> None:
        """Frees what is kept only to make later calls faster."""
        self.symbolic_phases.clear()
        self.spare_values.clear()
        self.pool.free()

    def make_room_for_binding(self) -> None:
        """Drops the bindings that have gone unused for longest, if there are too many."""
        for key in list(self.bindings)[:-_KEPT_BINDINGS]:
            self.bindings.pop(key, None)


def _length(array: Placeholder | DeviceArray) -> int:
    return array.length if isinstance(array, Placeholder) else math.prod(array.shape)


class _CheckedKernel(BoundKernel):
    """A kernel that checks its array accesses, and whose fault is raised as an error after each launch."""

    def __init__(self, device: Device, kernel: Kernel, bound: BoundKernel, fault: DeviceArray) -> None:
        self._device = device
        self._kernel = kernel
        self._bound = bound
        self._fault = fault

    def set(self, name: str, value: Any) -> None:
        self._bound.set(name, value)

    def __call__(self) -> None:
        self._bound()
        array, index, length = self._device.download(self._fault)[:3]
        if array:
            name = self._kernel.arrays[array - 1]
            about = "; ".join(" ".join(line.split()) for line in self._kernel.description)
            raise DeviceError(
                f"The kernel {self._kernel.name} reached {name}[{index}], but {name} has {length} elements ({about})."
            )
