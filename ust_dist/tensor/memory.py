"""Aligned arrays, and the check that one fits in memory."""

import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import numpy as np

from ust_dist.errors import InputError
from ust_dist.tensor.types import Array, DType
from ust_dist.tensor.wording import dimensions, in_bytes


@cache
def machine_memory() -> int:
    """The bytes of memory of this machine, or fewer under the control group of a container or a Slurm job."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            root, name = ("memory", "memory.limit_in_bytes") if "memory" in controllers else ("", "memory.max")
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):
                    limits.append(int(Path(f"/sys/fs/cgroup/{root}/{folder}/{name}").read_text()))
    return min(limits)


def free_memory() -> int:
    """The bytes that this process could still take, as far as the machine and its control group tell."""
    resident = 0
    available = machine_memory()
    with suppress(OSError):
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        if found := re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text()):
            available = int(found[1]) * 1024
    return max(0, min(available, machine_memory() - resident))


_limit: ContextVar[int | None] = ContextVar("limit", default=None)


@contextmanager
def memory_limit(size: int | None) -> Iterator[None]:
    """Makes `require_memory` refuse more than `size` bytes within the block. None sets no limit."""
    token = _limit.set(size)
    try:
        yield
    finally:
        _limit.reset(token)


def require_memory(size: int, what: str, cure: str = "") -> None:
    """Refuses an allocation that exceeds `memory_limit` or this machine's memory, before the OOM killer strikes."""
    if (limit := _limit.get()) and size > limit:
        raise InputError(f"{what} needs {in_bytes(size)}, but `memory=` allows {in_bytes(limit)}. {cure}".strip())
    if size > (memory := machine_memory()):
        raise InputError(f"{what} needs {in_bytes(size)}, but this machine has {in_bytes(memory)}. {cure}".strip())


def aligned_empty(shape: tuple[int, ...], dtype: DType, allocate: Callable[..., Array] = np.empty) -> Array:
    """An array that starts on a cache line, unless it is too small for that to matter."""
    size = math.prod(shape) * dtype.itemsize
    if size < 4096:
        return allocate(shape, dtype)
    require_memory(size, f"A dense {dimensions(shape)} array of {dtype}")
    raw = allocate(size + 64, np.uint8)
    skip = -raw.ctypes.data % 64
    return raw[skip : skip + size].view(dtype).reshape(shape)
