"""Lets a partition that is asked to stop keep the shards that it has written, for its next run.

That run reads and routes the entries again, and takes a kept shard if it was made of the very same ones.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import add
from pathlib import Path

from ust_dist import drafts, stopping
from ust_dist.comm.base import Comm
from ust_dist.comm.failures import from_rank_0, raise_on_all_ranks
from ust_dist.errors import Checkpointed, Error
from ust_dist.publish import explain_write_errors, file_checksum
from ust_dist.shards.manifest import ShardRecord, shard_from_document, shard_to_document
from ust_dist.shards.partitioning import ShardTask
from ust_dist.shards.shard_file import shard_path, write_shard


def write_or_keep(comm: Comm, tasks: Iterable[ShardTask], count: int, draft: drafts.Draft) -> list[ShardRecord]:
    """Collective. Writes this rank's `count` shards into the draft, or raises Checkpointed with those that are done."""
    has_kept = from_rank_0(comm, lambda: any(draft.path.iterdir()))
    with raise_on_all_ranks(comm):
        done = list(_until_stopped(tasks, draft.path, has_kept))
    if comm.all(len(done) == count):
        return [record for _, _, record in done]
    with raise_on_all_ranks(comm), explain_write_errors(draft.final):
        for number, key, record in done:
            _note_path(draft.path, number).write_text(json.dumps({"key": key, "shard": shard_to_document(record)}))
    total = comm.allreduce(len(done), add)
    from_rank_0(comm, lambda: _keep(draft))
    raise Checkpointed(
        f"Stopped by a signal with {total:,} shards of {draft.final} written. Run the same partition again to go on."
    )


def _until_stopped(tasks: Iterable[ShardTask], folder: Path, has_kept: bool) -> Iterator[tuple[int, str, ShardRecord]]:
    """Writes or keeps each shard, and yields its number, key and record.

    A request to stop is heeded only after a new shard, so every run gets further.
    """
    for task in tasks:
        key = task.checksum()
        kept = _kept_record(folder, task, key) if has_kept else None
        yield task.number, key, kept or write_shard(folder, task.build())
        if not kept and stopping.requested():
            return


def _kept_record(folder: Path, task: ShardTask, key: str) -> ShardRecord | None:
    with suppress(OSError, Error, ValueError, TypeError, LookupError, AttributeError):
        note = json.loads(_note_path(folder, task.number).read_bytes())
        record = shard_from_document(note["shard"], task.cut.shape)
        if note["key"] == key and record.xxh3 == file_checksum(shard_path(folder, task.number)):
            return record
    return None


def _note_path(folder: Path, number: int) -> Path:
    return shard_path(folder, number).with_suffix(".json")


def _keep(draft: drafts.Draft) -> None:
    with explain_write_errors(draft.final):
        draft.path.rename(draft.stopped)  # which replaces nothing but an empty folder
