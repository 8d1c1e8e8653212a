"""When an iteration saves its state, and how it finds that again."""

import logging
import math
import secrets
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ust_dist import stopping, timing
from ust_dist.comm.base import Comm
from ust_dist.comm.failures import from_rank_0, raise_on_all_ranks
from ust_dist.errors import Checkpointed, InputError, OtherProblem
from ust_dist.linalg import reductions
from ust_dist.linalg.layout import Layout
from ust_dist.linalg.vector import Vector
from ust_dist.linalg.worker import Worker
from ust_dist.solvers import checkpoint_files as files
from ust_dist.solvers import checkpoint_folder
from ust_dist.tensor.types import Array, DType

log = logging.getLogger("ust_dist")

Restored = TypeVar("Restored")

DEFAULT_SECONDS = 600.0
_CHECK_SECONDS = 0.1
"""About how often the ranks ask each other about signals and the clock, in seconds."""


@dataclass(frozen=True)
class Checkpoints:
    """Where a solve saves its state, and after how many iterations or seconds."""

    folder: Path
    every: int | None
    seconds: float | None
    solve: str = field(default_factory=lambda: secrets.token_hex(8))
    """Identifies the call, so that it keeps the folder when it is repeated after the loss of a worker."""

    def __str__(self) -> str:
        return f"checkpoint={self.folder.name}, checkpoint_every={self.every}, checkpoint_seconds={self.seconds}"

    def __post_init__(self) -> None:
        if self.every is not None and (not isinstance(self.every, Integral) or self.every < 1):
            raise InputError(f"The iterations between checkpoints must be a whole number from 1, not {self.every!r}.")
        if self.seconds is not None and not (isinstance(self.seconds, Real) and self.seconds > 0):
            raise InputError(f"The seconds between checkpoints must be above 0, not {self.seconds!r}.")


@contextmanager
def locked(comm: Comm, checkpoints: Checkpoints) -> Iterator[None]:
    """Collective. Keeps other solves out of the folder."""
    with ExitStack() as stack:
        lock = checkpoint_folder.locked(checkpoints.folder, checkpoints.solve)
        from_rank_0(comm, lambda: stack.enter_context(lock))
        checkpoint_folder.wait_until_seen(comm, checkpoints.folder, checkpoints.solve)
        yield


Divisions = dict[str, tuple[Layout | None, int]]
"""How each array is divided among the ranks, if it is, and how many of its elements go to a row."""


class Snapshot(NamedTuple):
    """The state of an iteration: its vectors, and its small arrays on the host."""

    vectors: Mapping[str, Vector]
    arrays: Mapping[str, Array]
    divisions: Divisions


class Checkpointer(Generic[Restored]):
    """Writes an iteration's checkpoints while it goes on, and finds the newest one. A subclass knows the state.

    Every method is collective, and needs the folder `locked`.
    """

    def __init__(self, worker: Worker, checkpoints: Checkpoints, problem: dict[str, Any], dtype: DType) -> None:
        """The facts of the `problem` are written with each checkpoint. Those that are rounded have the type `dtype`."""
        self._worker = worker
        self._comm = worker.comm
        self._root = checkpoints.folder
        models: set[str] = worker.comm.allreduce({worker.device.model}, set.union)
        self._facts = problem | {"hardware": sorted(models)}
        self._slack = np.finfo(dtype).eps ** (2 / 3)
        self._every = checkpoints.every
        self._seconds = checkpoints.seconds or (math.inf if checkpoints.every else DEFAULT_SECONDS)
        self._solve = checkpoints.solve
        self._number = 0
        self._existing = from_rank_0(self._comm, lambda: checkpoint_folder.finished(self._root))
        self._writer = ThreadPoolExecutor(1, "ust-dist checkpoint")
        self._writing: Future[None] | None = None
        self._copies: dict[str, Array] = {}
        self._saved: tuple[int, bool] = (0, False)
        self._saved_at = self._checked_at = time.monotonic()
        self._checked = 0
        self._next = 1  # so that even a solve that is stopped at once gets further

    def _iteration(self) -> int:
        raise NotImplementedError

    def _snapshot(self, finished: bool) -> Snapshot:
        raise NotImplementedError

    def _restore(self, parts: files.Parts, saved: dict[str, Any]) -> Restored:
        """Restores the checkpoint that has these parts and these facts."""
        raise NotImplementedError

    def resume(self) -> Restored | None:
        """Restores the newest sound checkpoint, if there is one."""
        damage = None
        for parts in self._existing:
            try:
                with timing.section(timing.CHECKPOINTS):
                    saved, _ = from_rank_0(self._comm, partial(files.read_part, parts.path(0)))
                    with raise_on_all_ranks(self._comm):
                        self._require({"kind of problem": saved.get("task") == self._facts.get("task")})
                    restored = self._restore(parts, saved)
            except files.DamagedCheckpoint as error:
                damage = damage or error
                continue
            if self._comm.rank == 0:
                log.info("Resuming from iteration %d in %s", saved["iteration"], self._root)
            if damage:
                self._tell(f"{damage} An earlier checkpoint was used.")
            return restored
        if damage:
            raise InputError(
                f"{damage} There is no earlier checkpoint. Restore it, or give `checkpoint=` another folder."
            )
        return None

    def _continue_from(self, saved: dict[str, Any]) -> None:
        self._checked = saved["iteration"]
        self._next = saved["iteration"] + 1
        self._saved = (saved["iteration"], saved["finished"])

    def _tell(self, notice: str) -> None:
        if self._comm.rank == 0:
            log.warning("%s", notice)

    def _close(self, saved: dict[str, Any], key: str) -> bool:
        own = self._facts[key]
        return len(saved[key]) == len(own) and np.allclose(saved[key], own, rtol=self._slack, atol=self._slack)

    def _is_same_operator(self, saved: dict[str, Any], key: str) -> bool:
        """Compares two fingerprints. That of a function is a list of numbers, which may have been rounded."""
        both_rounded = isinstance(saved[key], list) and isinstance(self._facts[key], list)
        return bool(saved[key] == self._facts[key]) or (both_rounded and self._close(saved, key))

    def _require(self, is_same: Mapping[str, bool]) -> None:
        """Refuses a checkpoint in which one of these parts of the problem is not the same."""
        if other := next((what for what, same in is_same.items() if not same), None):
            raise OtherProblem(
                f"{self._root} holds a checkpoint of another {other}. To start anew, give `checkpoint=` another folder."
            )

    def _changes(self, saved: dict[str, Any]) -> list[str]:
        names = {"cut": "another cut", "hardware": "other hardware"}
        return [what for key, what in names.items() if saved[key] != self._facts[key]]

    def _tell_of_changes(self, saved: dict[str, Any]) -> None:
        if changes := self._changes(saved):
            self._tell(
                f"The checkpoint was written with {' and '.join(changes)}. The result may differ from an unbroken "
                "solve's in its last digits."
            )

    def save_if_due(self, iteration: int) -> int:
        """Between iterations: save if that is due, or stop if any rank is asked to. Returns when to come again."""
        if iteration < self._next:
            return self._next
        now = time.monotonic()
        failed = bool(self._writing and self._writing.done() and self._writing.exception())
        own = np.array([stopping.requested(), now - self._saved_at, now - self._checked_at, failed])
        stop, unsaved, elapsed, failed = reductions.over_ranks(self._worker, own, np.maximum)
        if stop or unsaved >= self._seconds or (self._every and iteration % self._every == 0):
            self.save()
        if stop or failed:
            self.wait()
        if stop:
            message = f"Stopped by a signal after {iteration:,} iterations, with a checkpoint in {self._root}."
            raise Checkpointed(f"{message} Run the same solve again to go on.", iteration)
        done = iteration - self._checked
        self._next = iteration + max(1, int(done * min(4, min(_CHECK_SECONDS, self._seconds) / max(elapsed, 1e-9))))
        if self._every:
            self._next = min(self._next, (iteration // self._every + 1) * self._every)
        self._checked = iteration
        self._checked_at = now
        return self._next

    def save(self, finished: bool = False) -> None:
        if (self._iteration(), finished) != self._saved:
            with timing.section(timing.CHECKPOINTS, calls=1):
                self._save(finished)

    def _save(self, finished: bool) -> None:
        iteration = self._iteration()
        comm = self._comm
        self.wait()
        vectors, small, divisions = self._snapshot(finished)
        ordered = {name: vector.in_order(None) for name, vector in vectors.items()}
        with raise_on_all_ranks(comm):
            arrays = {name: self._copy(name, vector.peek()) for name, vector in ordered.items()}
            arrays |= {name: self._copy(name, array) for name, array in small.items()}
        timing.add_bytes(timing.CHECKPOINTS, sum(array.nbytes for array in arrays.values()))
        axes = list(dict.fromkeys(layout for layout, _ in divisions.values() if layout))
        facts = self._facts | {"iteration": iteration, "finished": finished, "bounds": [a.rank_bounds for a in axes]}
        facts["divisions"] = {name: axis and (axes.index(axis), width) for name, (axis, width) in divisions.items()}
        self._number = from_rank_0(comm, lambda: checkpoint_folder.begin(self._root, self._solve))
        self._writing = self._writer.submit(files.write_part, self._latest_parts(), comm.rank, facts, arrays)
        self._saved = (iteration, finished)
        self._saved_at = time.monotonic()

    def _latest_parts(self) -> files.Parts:
        return files.Parts(checkpoint_folder.folder_of(self._root, self._number), self._comm.size)

    def _copy(self, name: str, array: Array) -> Array:
        """Copies an array into the last checkpoint's buffer, since fresh pages cost several times the copy."""
        kept = self._copies.get(name)
        if kept is None or (kept.shape, kept.dtype) != (array.shape, array.dtype):
            kept = self._copies[name] = np.empty(array.shape, array.dtype)
        kept[...] = array
        return kept.ravel()

    def wait(self) -> None:
        """Waits until all ranks have the last checkpoint on disk, and then removes the earlier ones."""
        writing = self._writing
        self._writing = None
        if writing:
            with timing.section(timing.CHECKPOINTS):
                with raise_on_all_ranks(self._comm):
                    writing.result()
                latest = self._latest_parts()  # it has an earlier one's number if the user has deleted that
                checkpoint_folder.remove_parts(self._comm, [each for each in self._existing if each != latest])
            self._existing = [latest]
            if self._comm.rank == 0:
                self._writer.submit(checkpoint_folder.remove_before, self._root, self._number)

    def close(self) -> None:
        self.wait()
        self._writer.shutdown()
