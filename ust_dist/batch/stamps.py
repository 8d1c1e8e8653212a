"""What each finished task read and wrote, so that a rerun can tell whether it is up to date."""

import json
import os
from pathlib import Path
from typing import Any

from ust_dist import drafts
from ust_dist.batch.contents import Checksums, Contents
from ust_dist.batch.job import Job, Task
from ust_dist.batch.keys import KeyRole
from ust_dist.errors import InputError
from ust_dist.publish import explain_write_errors, refresh, sync, write_atomically

_ANYTHING = "anything"


def _settings(job: Job, task: Task) -> dict[str, str]:
    """The settings that decide what a task writes. Paths count from the job file, so that its folder can be moved."""
    folder = f"{job.path.parent}{os.sep}"
    defaults = {key.parameter: key.default for key in task.keys if KeyRole.INCIDENTAL not in key.notes}
    changed = (name for name, default in defaults.items() if task.arguments[name] != default)

    def text(value: object) -> str:
        return json.dumps(list(map(text, value))) if isinstance(value, list) else str(value).removeprefix(folder)

    return {name: text(task.arguments[name]) for name in changed}


def _file(job: Job, task: Task) -> Path:
    return job.folder / "done" / f"{task.tag}.json"


def _contents_of(task: Task, known: Checksums | None = None) -> Contents:
    return Contents(known, whole_folders=task.command == "script")


def up_to_date(job: Job, task: Task, but_for: str = "") -> bool:
    """Whether the task has the settings, inputs and outputs that it left. `but_for` may be "inputs"."""
    try:
        refresh(_file(job, task))
        record = read_json(_file(job, task))
        if (record["command"], record["settings"]) != (task.command, _settings(job, task)):
            return False
        contents = _contents_of(task, record.get("checksums"))
        written_at = _file(job, task).stat().st_mtime_ns
        return all(
            _is_untouched(path, recorded, written_at) or contents.of(path) == recorded
            for name, role in (("outputs", KeyRole.WRITES), ("inputs", KeyRole.READS))
            if name != but_for
            for path, recorded in zip(task.paths(role), record[name], strict=True)
        )
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        return False


def _is_untouched(path: Path, recorded: object, written_at: int) -> bool:
    """Whether a record gives the file's size and time, and nothing has changed the file since it was written.

    Only an earlier release wrote such records. Without this, its finished steps would run again.
    """
    status = path.stat()
    return recorded == [status.st_size, status.st_mtime_ns] and status.st_ctime_ns <= written_at


class Stamp:
    """The record of one run of a task. It has the inputs as they were when the task began."""

    def __init__(self, job: Job, task: Task) -> None:
        self._job = job
        self._task = task
        self._contents = _contents_of(task)
        self._record: dict[str, object] = {"command": task.command, "settings": _settings(job, task)}

    def note_inputs(self) -> None:
        self._record["inputs"] = [self._contents.of(path) for path in self._task.paths(KeyRole.READS)]

    def write(self) -> None:
        self._record["outputs"] = [self._contents.of(path) for path in self._task.paths(KeyRole.WRITES)]
        write_json(_file(self._job, self._task), self._record | {"checksums": self._contents.used})


def _unfinished_file(job: Job, task: Task) -> Path:
    return job.folder / "unfinished" / f"{task.tag}.json"


def note_unfinished(job: Job, task: Task, *, running: bool) -> None:
    """Records that a script's outputs are those of an attempt that has not finished, so that the next may replace them.

    While it is running their contents are not known, and a kill may leave any.
    """
    outputs = task.paths(KeyRole.WRITES)
    contents = [_ANYTHING if running else _contents_of(task).of(path) for path in outputs]
    write_json(_unfinished_file(job, task), dict(zip(map(str, outputs), contents, strict=True)))


def forget_unfinished(job: Job, task: Task) -> None:
    _unfinished_file(job, task).unlink(missing_ok=True)


def is_unfinished_output(job: Job, task: Task, path: Path) -> bool:
    """Whether an unfinished attempt of a script has left the output as it is now."""
    try:
        refresh(_unfinished_file(job, task))
        recorded = read_json(_unfinished_file(job, task))[str(path)]
    except (OSError, ValueError, LookupError, TypeError):
        return False
    return bool(recorded == _ANYTHING or recorded == _contents_of(task).of(path))


def own_checkpoints(job: Job, task: Task) -> Path:
    """The checkpoint folder of a solve that names none."""
    return job.folder / "checkpoints" / task.tag


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{path} cannot be made: {error.strerror}. A job keeps its records beside its file.") from None


def write_json(path: Path, document: object, *, durable: bool = True) -> None:
    make_folder(path.parent)
    text = json.dumps(document, indent=1, default=str) + "\n"
    if not durable:
        with write_atomically(path, durable=False) as unfinished:
            unfinished.write_text(text)
        return
    with drafts.open_draft(path) as draft, explain_write_errors(path):
        draft.path.write_text(text)
        sync(draft.path)
        draft.path.replace(path)
