"""Saves and restores a solve. A method's whole state is in its workspace, so no method needs code for this."""

from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np

from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.errors import InputError
from ust_dist.linalg.workspace import Workspace
from ust_dist.solvers import checkpoint_files as files
from ust_dist.solvers.checkpointing import Checkpointer, Checkpoints, Divisions, Snapshot


class RestoredState(Enum):
    """What a checkpoint has given back."""

    RUNNING = "the whole state of a method that can go on"
    FINISHED = "x and the scalars of a solve that had ended"
    X = "x alone, with its scale"


class SolveCheckpointer(Checkpointer[tuple[int, RestoredState]]):
    """The checkpoints of a linear solve. `resume` gives the iteration of one, and says what it has restored.

    Arrays that the checkpoint lacks keep their first values.
    """

    def __init__(
        self, workspace: Workspace, history: list[float], checkpoints: Checkpoints, problem: dict[str, Any]
    ) -> None:
        super().__init__(workspace.worker, checkpoints, problem, workspace.dtype)
        self._workspace = workspace
        self._history = history

    def last_stage(self) -> tuple[str | None, dict[str, Any] | None]:
        """The method of the newest checkpoint that can be read, and the course of its solve if it has recorded one."""
        found: dict[str, Any] = {}
        for parts in reversed(self._existing) if self._comm.rank == 0 else ():
            with suppress(InputError):
                found = files.read_part(parts.path(0))[0]
        return self._comm.broadcast((found.get("method"), found.get("course")))

    def record_course(self, course: dict[str, Any]) -> None:
        """Says how far `auto` has come through its stages."""
        self._facts["course"] = course

    def watch(self, workspace: Workspace, method: str, preconditioner: list[float] | None, scaling: list[str]) -> None:
        """The `preconditioner` is known up to rounding. It is None if it cannot change, or the method allows that.

        The `scaling` names the ways in which the method's recurrences differ from those of the system as it is written.
        """
        self._workspace = workspace
        self._next = min(self._next, max(0, self._iteration()) + 1)  # this method's iterations may take far longer
        self._facts |= {"method": method, "preconditioner": preconditioner, "scaling": scaling}

    def _divisions(self) -> Divisions:
        workspace = self._workspace
        vectors = {name: (vector.layout, workspace.columns) for name, vector in workspace.state.items()}
        scalars = {
            name: (workspace.batches, workspace.columns * each.array.shape[1])
            for name, each in workspace.named_scalars.items()
        }
        return {**vectors, **scalars, "history": (None, 1)}

    def _iteration(self) -> int:
        return len(self._history) - 1

    def _snapshot(self, finished: bool) -> Snapshot:
        """A method that has `finished` needs no vector but x."""
        workspace = self._workspace
        vectors = {name: workspace.state[name] for name in (["x"] if finished else workspace.state)}
        with raise_on_all_ranks(self._comm):
            arrays = {name: each.read().reshape(each.array.shape) for name, each in workspace.named_scalars.items()}
        return Snapshot(vectors, arrays | {"history": np.array(self._history)}, self._divisions())

    def _restore(self, parts: files.Parts, saved: dict[str, Any]) -> tuple[int, RestoredState]:
        workspace = self._workspace
        divisions = self._divisions()
        with raise_on_all_ranks(self._comm):
            self._require_same_problem(saved)
            obstacle = self._obstacle(saved)
            whole = obstacle is None
            names = [name for name in saved["checksums"] if name in divisions] if whole else ["x", "scale"]
            spans = {name: axis.times(width).local if axis else None for name, (axis, width) in divisions.items()}
            arrays = files.read_spans(parts, saved, {name: spans[name] for name in names}, self._comm.rank)
        if whole:
            self._history[:] = arrays.pop("history").tolist()
        for name, values in arrays.items():
            workspace.restore(name, values)
        iteration = saved["iteration"]
        if not whole:
            self._tell(f"The checkpoint was written {obstacle}, so the solve restarts from its x, at iteration 0.")
            return iteration, RestoredState.X
        self._continue_from(saved)
        self._tell_of_changes(saved)
        return iteration, RestoredState.FINISHED if saved["finished"] else RestoredState.RUNNING

    def _obstacle(self, saved: dict[str, Any]) -> str | None:
        """Why the method cannot go on. Its recurrences would stall under another preconditioner."""
        own = self._facts
        if saved["method"] != own["method"]:
            return f"by {saved['method']}"
        if saved.get("scaling", []) != own["scaling"]:
            return "with another scaling of the equations"
        known = saved.get("preconditioner") and own["preconditioner"]
        if known and not saved["finished"] and not self._close(saved, "preconditioner"):
            return "with another preconditioner" + (", which follows the cut" if saved["cut"] != own["cut"] else "")
        return None

    def _require_same_problem(self, saved: dict[str, Any]) -> None:
        own = self._facts
        # A b that is itself a product is rounded differently with another cut.
        same_rhs = saved["rhs"] == own["rhs"] or (bool(self._changes(saved)) and self._close(saved, "rhs_projections"))
        same_rhs &= (saved["dtype"], saved["shape"]) == (own["dtype"], own["shape"])
        same_matrix = saved["shape"][:2] == own["shape"][:2] and self._is_same_operator(saved, "matrix")
        self._require({"matrix": same_matrix, "right-hand side": same_rhs, "damp": saved.get("damp", 0) == own["damp"]})
