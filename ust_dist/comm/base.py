"""The communicator: a group of ranks and its collectives, written once for every transport.

Each collective starts with the same rounds of messages, whose headers carry a digest of the calls so far. So ranks
that have reached different collectives still match each other's messages, and all of them learn that they disagree.
"""

import operator
import pickle
import struct
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
from xxhash import xxh32_intdigest

from ust_dist import timing
from ust_dist.comm.calls import Callers, CallLog, describe_disagreement, merge_callers
from ust_dist.comm.exchange import Exchange
from ust_dist.comm.rounds import rounds
from ust_dist.comm.transport import Buffers, Channel, StreamTransport, Transport
from ust_dist.comm.watchdog import Watchdog
from ust_dist.errors import Disagreement
from ust_dist.tensor.memory import aligned_empty
from ust_dist.tensor.types import Array

T = TypeVar("T")

HEADER = struct.Struct("QQ")
"""The sender's signature, and the length of its data."""
INLINE_BYTES = 8000
"""The most data that travels in the same message as its header."""
MISMATCH = 0
"""The signature of a rank that knows that the ranks disagree."""

_AGREED = 2
"""The signature of the later rounds of a collective, whose ranks have been found to agree."""
_BYTE = np.dtype(np.uint8)
_OBJECTS = 1
_BARRIER = 2
_REDUCE_SCATTER = 3
_ALLTOALL = 4
_RELAY = 5
"""The kinds of collective, which a signature tells apart."""
_UNCOPIED_BYTES = 1 << 16
"""An array of at least this size is sent from its own memory, apart from the pickle that refers to it."""


class Comm:
    """A group of ranks, like an MPI communicator. Every method is collective unless it says otherwise.

    Methods that take Python objects pickle them, and are meant for set-up. Work that repeats uses an Exchange or a
    Reduction, which send fixed buffers.
    """

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.rank = transport.rank
        self.size = transport.size
        self.rounds = rounds(self.rank, self.size)
        self.calls = CallLog()
        self.watchdog = Watchdog(transport, self.calls)
        self.stream_transports: dict[Hashable, StreamTransport] = {}
        """By the GPUs that they join."""
        self.unfinished: Callable[[], None] | None = None
        """The wait of a reduction that has been started, until that is called."""
        self.record_call: Callable[..., None] = self.calls.record if self.size > 1 else _ignore
        """Adds a call that all ranks must make alike to the digest that they compare. It sends nothing."""

    def record_array(self, whole: Array) -> None:
        """Notes a NumPy operand that all ranks must give alike. It sends nothing."""
        if self.size > 1:
            self.calls.record_array(whole)

    def add_stream_transport(self, gpus: Hashable, transport: StreamTransport) -> None:
        """Keeps a GPU transport for this communicator's life, and aborts it if the ranks can no longer communicate."""
        self.stream_transports[gpus] = transport
        self.watchdog.on_failure.append(transport.abort)

    def exchange(self, sends: Buffers, receives: Buffers, channel: Channel = Channel.HALO) -> Exchange:
        """Prepares messages to and from some other ranks. Not collective."""
        return Exchange(self.transport, self.watchdog, sends, receives, channel)

    def barrier(self) -> None:
        """Waits for all ranks, and raises Disagreement on all if their calls have differed."""
        self._agree(_BARRIER)

    def _agree(self, kind: int) -> None:
        self._share(kind, bytes, lambda data, own_first: None)

    def allreduce(self, item: T, combine: Callable[[T, T], T]) -> T:
        """Combines the items of all ranks in the order of the ranks. `combine` must be associative."""

        def merge(data: memoryview, own_first: bool) -> None:
            nonlocal item
            other = pickle.loads(data)
            item = combine(item, other) if own_first else combine(other, item)

        self._share(_OBJECTS, lambda: pickle.dumps(item, pickle.HIGHEST_PROTOCOL), merge)
        return item

    def allgather(self, item: T) -> list[T]:
        return self.allreduce([item], operator.add)

    def allgather_among(self, group: str, item: T) -> dict[int, T]:
        """The items of the ranks that name the same group, such as their host, by rank in rising order."""
        arrived = self.relay({xxh32_intdigest(group.encode()) % self.size: (group, item)})
        groups = defaultdict[str, dict[int, T]](dict)
        for rank, (name, each) in arrived.items():
            groups[name][rank] = each
        (own,) = self.relay({rank: groups[name] for rank, (name, _) in arrived.items()}).values()
        return own

    def reduce_scatter(self, item: T, part: Callable[[T, range], T], combine: Callable[[T, T], T]) -> T:
        """This rank's part of all ranks' items, combined in any order. `part` takes what belongs to some ranks."""
        self._agree(_REDUCE_SCATTER)
        with timing.section(timing.OTHER_MESSAGES):
            return self._scatter(item, part, combine)

    def broadcast(self, item: T) -> T:
        """Rank 0's item."""
        return self.allreduce([item] if self.rank == 0 else [], operator.add)[0]

    def any(self, condition: object) -> bool:
        """Whether the condition holds on some rank."""
        return self.allreduce(bool(condition), operator.or_)

    def all(self, condition: object) -> bool:
        return not self.any(not condition)

    def same(self, item: object) -> bool:
        """Whether all ranks have given equal items."""
        return len(self.allreduce([item], lambda left, right: left if left == right else [*left, *right][:2])) == 1

    def alltoall(self, items: Mapping[int, T]) -> dict[int, T]:
        """Sends each item to the rank that is its key. Returns what has arrived, by sender in rising order.

        No rank needs to know its senders. They are discovered in about log2(size) rounds, which carry only sizes.
        """
        self._agree(_ALLTOALL)
        with timing.section(timing.OTHER_MESSAGES):
            frames = {peer: _frames(item) for peer, item in items.items() if peer != self.rank}
            sizes = self._relay({peer: [len(frame) for frame in listed] for peer, listed in frames.items()})
            arrived = {peer: [aligned_empty((size,), _BYTE) for size in listed] for peer, listed in sizes.items()}
            self._transfer(_flattened(frames), _flattened(arrived))
        received = {peer: pickle.loads(listed[0].data, buffers=listed[1:]) for peer, listed in arrived.items()}
        if self.rank in items:
            received[self.rank] = items[self.rank]
        return dict(sorted(received.items()))

    def relay(self, items: Mapping[int, T]) -> dict[int, T]:
        """As `alltoall`, for small items. They pass through other ranks, so none has more than log2(size) peers."""
        self._agree(_RELAY)
        with timing.section(timing.OTHER_MESSAGES):
            return dict(sorted(self._relay(items).items()))

    def gather(self, item: T) -> list[T]:
        """The items of all ranks on rank 0, and an empty list on the others."""
        return list(self.alltoall({0: item}).values())

    def gather_rows(self, buffer: Array, bounds: Sequence[int]) -> None:
        """Copies rows bounds[r]:bounds[r + 1] of rank r's `buffer` to the same rows on all ranks."""
        self.barrier()
        with timing.section(timing.OTHER_MESSAGES):
            for step in self.rounds:
                own = buffer[bounds[step.own.start] : bounds[step.own.stop]]
                other = buffer[bounds[step.other.start] : bounds[step.other.stop]]
                self._transfer([(peer, own) for peer in step.targets], [(step.source, other)])

    def begin_collective(self, kind: int) -> int:
        """Returns the signature for a collective's headers, which stands for its kind and for this rank's calls.

        A reduction that is still on its way is finished first, since the two would take each other's messages.
        """
        if self.unfinished:
            self.unfinished()
        return (self.calls.digest ^ kind << 1) | 1

    def raise_disagreement(self) -> NoReturn:
        """Raises the error that names the first call that differs, once all ranks have met a MISMATCH.

        The communicator stays usable unless a message may be left over.
        """
        own = self.calls.history()
        latest = self.calls.latest
        self.calls.restart(own.generation + 1)
        reference = self.broadcast(own)
        number = own.first_difference(reference)
        if number is None and own.count != reference.count:
            number = min(own.count, reference.count) + 1
        numbers = self.allreduce([] if number is None else [number], lambda left, right: sorted(left + right)[:1])
        call = own.call(numbers[0] if numbers else own.count)
        message = describe_disagreement(self.allreduce({call: Callers(1, (self.rank,))}, merge_callers))
        error = Disagreement(message, in_one_call=self.all(latest == reference.call(reference.count)))
        error.on_all_ranks = True
        if self.allreduce(self.watchdog.surplus, operator.add) or self.stream_transports:
            self.watchdog.give_up(message)
        raise error

    def _share(self, kind: int, pack: Callable[[], bytes], merge: Callable[[memoryview, bool], None]) -> None:
        """Runs the rounds. In each, `pack` gives what this rank's group knows, and `merge` takes the other group's."""
        self.transport.raise_if_cancelled()
        if not self.rounds:
            return
        signature = self.begin_collective(kind)
        with timing.section(timing.OTHER_MESSAGES, calls=1):
            for step in self.rounds:
                data = b"" if signature == MISMATCH else pack()
                if theirs := self._swap(signature, data, step.targets, [step.source]):
                    merge(theirs[0], step.own_first)
                else:
                    signature = MISMATCH
        if signature == MISMATCH:
            self.raise_disagreement()

    def _relay(self, items: Mapping[int, T]) -> dict[int, T]:
        """Takes each item to the rank that is its key. Returns the items by sender."""
        parcels = [(peer, self.rank, item) for peer, item in items.items()]
        parcels = self._scatter(parcels, lambda some, ranks: [each for each in some if each[0] in ranks], operator.add)
        return {sender: item for _, sender, item in parcels}

    def _scatter(self, item: T, part: Callable[[T, range], T], combine: Callable[[T, T], T]) -> T:
        """Runs the rounds in reverse. In each, a rank gives away what belongs to the other group."""
        for step in reversed(self.rounds):
            leaving = pickle.dumps(part(item, step.other), pickle.HIGHEST_PROTOCOL)
            item = part(item, step.own)
            for data in self._swap(_AGREED, leaving, [step.source], step.targets):
                item = combine(item, pickle.loads(data))
        return item

    def _swap(self, signature: int, data: bytes, targets: Sequence[int], sources: Sequence[int]) -> list[memoryview]:
        """Sends data to the targets, and returns that of the sources. Returns nothing if the signatures differ."""
        is_inline = len(data) <= INLINE_BYTES
        outbox = np.frombuffer(HEADER.pack(signature, len(data)) + (data if is_inline else b""), _BYTE)
        inboxes = [(peer, np.empty(HEADER.size + INLINE_BYTES, _BYTE)) for peer in sources]
        self._transfer([(peer, outbox) for peer in targets], inboxes, Channel.HEADER)
        arrived = []
        receives = []
        for peer, inbox in inboxes:
            their_signature, length = HEADER.unpack_from(inbox.data)
            if their_signature != signature or signature == MISMATCH:
                return []
            theirs = inbox[HEADER.size :][:length] if length <= INLINE_BYTES else np.empty(length, _BYTE)
            arrived.append(theirs.data)
            if length > INLINE_BYTES:
                receives.append((peer, theirs))
        if receives or not is_inline:
            self._transfer([] if is_inline else [(peer, np.frombuffer(data, _BYTE)) for peer in targets], receives)
        return arrived

    def _transfer(self, sends: Buffers, receives: Buffers, channel: Channel = Channel.BULK) -> None:
        sends = [(peer, buffer) for peer, buffer in sends if buffer.size]
        receives = [(peer, buffer) for peer, buffer in receives if buffer.size]
        if sends or receives:
            exchange = self.exchange(sends, receives, channel)
            exchange.run()
            timing.add_bytes(timing.OTHER_MESSAGES, exchange.bytes_sent)


class SelfComm(Comm):
    """The communicator of one process."""

    def __init__(self) -> None:
        super().__init__(Transport())


def _ignore(call: str, *numbers: Any) -> None:
    pass


def _frames(item: object) -> list[Array]:
    """An object's pickle, followed by the memory of its large arrays."""
    large: list[memoryview] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= _UNCOPIED_BYTES:
            large.append(buffer.raw())
        return not is_large

    head = pickle.dumps(item, pickle.HIGHEST_PROTOCOL, buffer_callback=stays_in_pickle)
    return [np.frombuffer(head, _BYTE), *(np.frombuffer(data, _BYTE) for data in large)]


def _flattened(frames: Mapping[int, list[Array]]) -> Buffers:
    return [(peer, frame) for peer, listed in frames.items() for frame in listed]
