"""Ranks as threads of this process, with queues between them. Compiling ahead and tests use them."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import numpy as np

from ust_dist.comm.base import Comm
from ust_dist.comm.transport import Buffers, Channel, Messages, MessageTooLong, Transport
from ust_dist.tensor.types import Array

T = TypeVar("T")

_WAIT_SECONDS = 0.02


class Network:
    """The queues that all ranks share."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, SimpleQueue[Any]] = defaultdict(SimpleQueue)
        self._lock = threading.Lock()

    def queue(self, *key: Hashable) -> SimpleQueue[Any]:
        with self._lock:
            return self._queues[key]


class ThreadTransport(Transport):
    """One thread's end of a network. Each message has a queue of its own, so messages may be awaited in any order."""

    def __init__(self, network: Network, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self._network = network
        self._numbers = Counter[Hashable]()

    def send(self, peer: int, array: Array, channel: Channel) -> None:
        self._next_queue(self.rank, peer, channel, "sent").put(array.tobytes())

    def expect(self, peer: int, channel: Channel) -> SimpleQueue[bytes]:
        """The queue in which a peer's next message will arrive."""
        return self._next_queue(peer, self.rank, channel, "expected")

    def _next_queue(self, sender: int, receiver: int, channel: Channel, end: str) -> SimpleQueue[bytes]:
        key = (sender, receiver, channel, end)
        self._numbers[key] += 1
        return self._network.queue(sender, receiver, channel, self._numbers[key])

    def prepare(self, sends: Buffers, receives: Buffers, channel: Channel) -> Messages:
        return _QueuedMessages(self, sends, receives, channel)

    def notify(self, peer: int, notice: object) -> None:
        self._network.queue(peer, Channel.NOTICE).put((self.rank, notice))

    def notices(self) -> list[tuple[int, object]]:
        queue = self._network.queue(self.rank, Channel.NOTICE)
        return [queue.get() for _ in range(queue.qsize())]


class _QueuedMessages:
    """Sends that are complete at once, and receives that wait on their queues."""

    def __init__(self, transport: ThreadTransport, sends: Buffers, receives: Buffers, channel: Channel) -> None:
        self._transport = transport
        self._sends = sends
        self._receives = receives
        self._channel = channel
        self._awaited: list[tuple[SimpleQueue[bytes], Array]] = []

    def start(self) -> None:
        for peer, array in self._sends:
            self._transport.send(peer, array, self._channel)
        self._awaited = [(self._transport.expect(peer, self._channel), array) for peer, array in self._receives]

    def finished(self) -> bool:
        while self._awaited:
            queue, array = self._awaited[-1]
            try:
                data = np.frombuffer(queue.get(timeout=_WAIT_SECONDS), np.uint8)
            except Empty:
                return False
            if len(data) > array.nbytes:
                raise MessageTooLong
            array.reshape(-1).view(np.uint8)[: len(data)] = data
            self._awaited.pop()
        return True

    def abandon(self) -> None:
        self._awaited = []


def on_threads(size: int, function: Callable[[Comm], T], transport: type[ThreadTransport] = ThreadTransport) -> list[T]:
    """Each rank's result of the function. A rank that fails ends the waits of the others."""
    network = Network()

    def rank_main(rank: int) -> T:
        own = transport(network, rank, size)
        try:
            return function(Comm(own))
        except BaseException as error:
            for peer in range(size):
                own.notify(peer, f"Rank {rank} failed: {error!r}")
            raise

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(rank_main, range(size)))
