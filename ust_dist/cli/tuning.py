"""ust-dist tune: finds the fastest format and schedule for each block of a store on this hardware."""

import json
import time
from typing import Annotated, Any

from typer import Option

from ust_dist import progress
from ust_dist.cli import options, session
from ust_dist.cli.display import print_table
from ust_dist.comm.base import SelfComm
from ust_dist.emit.indices import product_of
from ust_dist.emit.product import Operation
from ust_dist.linalg import records, tuning
from ust_dist.linalg.block import DeviceBlock
from ust_dist.linalg.formula import ProductOptions, formulate
from ust_dist.linalg.worker import Worker, WorkerSettings
from ust_dist.shards.shard import block_name
from ust_dist.shards.store import Store
from ust_dist.tensor.parser import short_name
from ust_dist.tensor.types import wide
from ust_dist.tensor.wording import counted

_NEGLIGIBLE = 0.02
"""A block with less than this share of its shard's entries keeps the default."""


def tune(
    store: options.StoreArgument,
    seconds: Annotated[float, Option(min=0, help="No trial is begun after so long.")] = 60,
    columns: Annotated[int, Option(min=1, help="Tune for an operand with so many columns.")] = 1,
    transpose: Annotated[bool, Option("--transpose", help="Tune the product with the transpose.")] = False,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Time each block's formats and schedules, and keep the fastest for all later runs on hardware like this."""

    def work() -> None:
        opened = Store(store)
        worker = Worker.open(SelfComm(), WorkerSettings(device))
        dtype = opened.dtype
        expression = product_of(transposed=transpose and len(opened.shape) > 1)
        operation = formulate(
            (dtype, wide(dtype), None), (), ProductOptions(), columns, expression=expression
        ).operation
        found, left = _tune_blocks(opened, worker, operation, columns, time.monotonic() + seconds)
        report = {"device": worker.device.name, "record": str(records.record_path(worker.device.target))}
        if as_json:
            print(json.dumps(report | {"blocks": found, "shards_left": left}))
        else:
            _print(found, left, **report)

    session.run_in_one_process(work)


def _tune_blocks(
    store: Store, worker: Worker, operation: Operation, columns: int, deadline: float
) -> tuple[list[dict[str, Any]], int]:
    """What was found for each kind of block, and how many shards there was no time for."""
    count = len(store.manifest.shards)
    found: dict[str, dict[str, Any]] = {}
    entries_left = store.manifest.nnz
    for number in range(count):
        if time.monotonic() >= deadline:
            return list(found.values()), count - number
        progress.report("Tuning", number, count)
        (shard,) = store.shards([number])
        for block in shard.blocks:
            storage = block.storage
            now = time.monotonic()
            share = storage.nnz / entries_left
            entries_left -= storage.nnz
            if storage.nnz < _NEGLIGIBLE * shard.nnz or (key := records.format_key(storage)) in found:
                continue
            seconds = (deadline - now) * share
            best, stored_time = tuning.tune_format(DeviceBlock(worker, storage), operation, columns, now + seconds / 2)
            result = tuning.tune(best, operation, columns, now + seconds)
            is_repacked = best.storage is not storage
            choices = {
                key: str(best.storage.structure) if is_repacked else None,
                records.key(best.storage, operation, columns): result.winner,
            }
            records.remember(worker.device.target, choices)
            found[key] = {
                "shard": number,
                "block": block_name(block.ghost),
                "format": short_name(storage.structure),
                "best_format": short_name(best.storage.structure),
                "schedule": str(result.winner or "default"),
                "default_seconds": stored_time if is_repacked else result.default_time,
                "seconds": result.time,
                "tried": result.tried,
                "untried": result.untried,
                "wrong": list(map(str, result.wrong)),
            }
    return list(found.values()), 0


def _print(found: list[dict[str, Any]], left: int, device: str, record: str) -> None:
    lines = [["shard", "block", "tried", "default, ms", "best, ms", "schedule", "format"]]
    for each in found:
        times = (f"{each[name] * 1e3:.3g}" for name in ("default_seconds", "seconds"))
        tried = f"{each['tried']} of {each['tried'] + each['untried']}"
        formats = " -> ".join(dict.fromkeys([each["format"], each["best_format"]]))
        lines.append([str(each["shard"]), each["block"], tried, *times, each["schedule"], formats])
    print_table(lines, "><>>><<")
    for each in (each for each in found if each["wrong"]):
        print(f"In shard {each['shard']}, these gave a wrong result and were left out: {', '.join(each['wrong'])}.")
    if any(each["format"] != each["best_format"] for each in found):
        print("Each load packs the blocks with a new format again.")
    unseen = f" with {counted(left, 'shard')} left" if left else ""
    if left or any(each["untried"] for each in found):
        print(f"The time ran out{unseen}. Raise --seconds to try more.")
    if found:
        print(f"The choices for {device} are in {record}.")
