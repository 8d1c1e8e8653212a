"""The memory that one worker may use for partitioning, and what a shard needs of it."""

import ctypes
import re
import socket
import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Self

import numpy as np

from ust_dist.comm.base import Comm
from ust_dist.errors import InputError
from ust_dist.shards.spilling import SpillFile, SpillList
from ust_dist.shards.spool import Spool
from ust_dist.tensor.memory import machine_memory, memory_limit
from ust_dist.tensor.types import Array, DType
from ust_dist.threads import at_most

LEAST = 1_000_000
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_COPIES = 5
"""Of a shard's entries: sorted, in local numbers, split into blocks, the keys of a sort, and the packed arrays."""
_ROW_BYTES = 40
_THREAD_BYTES = 100_000_000


def parse_memory(given: str | int) -> int:
    """Bytes, from a number or from text such as 512MB, 1.5G or 2GiB."""
    if isinstance(given, str) and (found := _SIZE.fullmatch(given)):
        number, prefix, is_binary = found.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = int(float(number) * (1024 if is_binary else 1000) ** power)
    elif isinstance(given, Integral):
        size = int(given)
    else:
        raise InputError(f"The memory {given!r} is not a size such as 512MB or 4GB.")
    if size < LEAST:
        raise InputError(f"The memory {given!r} is below the least, which is 1MB. Write it with a unit, as in 512MB.")
    return size


@dataclass(frozen=True)
class Budget:
    """The memory that one worker may use for partitioning.

    `folder` takes what does not fit. A budget that the user has not `given` guides, but refuses nothing.
    """

    size: int
    given: bool = False
    folder: Path | None = None

    @classmethod
    def of(cls, comm: Comm, memory: int | None, folder: Path | None = None) -> Self:
        """Returns the budget: `memory`, or by default half of a worker's share of the smallest node. Collective."""
        own = machine_memory()
        sharing = list(comm.allgather_among(socket.gethostname(), own).values()).count(own)
        least = comm.allreduce(own // sharing, min)
        return cls(memory or least // 2, bool(memory), folder)

    def threads(self) -> AbstractContextManager[None]:
        """Limits the threads to as many as the budget has room for, since each has its own temporary arrays."""
        return at_most(self.size // _THREAD_BYTES)

    def allocations(self) -> AbstractContextManager[None]:
        """Refuses any single allocation that exceeds the budget, if the user has given one."""
        return memory_limit(self.size if self.given else None)

    def tidy(self) -> None:
        """Returns freed memory to the system, between steps.

        The allocators keep what was freed, in pieces that the next step may have no use for.
        """
        if self.given:
            if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
                malloc_trim(0)
            if arrow := sys.modules.get("pyarrow"):
                arrow.default_memory_pool().release_unused()

    def spool(self, shape: tuple[int, ...], dtype: DType) -> Spool:
        return Spool(shape, dtype, self.folder, self.size // 4)

    def spill_list(self) -> SpillList:
        return SpillList(self.folder, self.size // 8)

    def zeros(self, length: int, dtype: DType) -> Array:
        """An array with an element for each of a worker's rows. It lies in a file if a few such would not fit."""
        if self.folder and length * dtype.itemsize > self.size // 6:
            return SpillFile(self.folder).mapped_zeros(length, dtype)
        return np.zeros(length, dtype)

    def batch(self, senders: int) -> int:
        """The number of entries that a rank sends at once. All the senders may send theirs to the same one."""
        return min(1 << 19, max(1 << 10, self.size // (512 * senders)))


def packing_bytes(entries: int, rows: int, ndim: int, dtype: DType) -> int:
    """The bytes that analysing and packing a shard take at their peak."""
    return _COPIES * entries * (8 * ndim + max(8, dtype.itemsize)) + _ROW_BYTES * min(rows, 3 * entries)
