"""Repacks the blocks of a store in the formats that tuning has found faster."""

import logging
from dataclasses import replace

from ust_dist.devices.base import Target
from ust_dist.errors import FormatError
from ust_dist.linalg import records
from ust_dist.shards.shard import Block, Shard
from ust_dist.tensor.packing import pack
from ust_dist.tensor.parser import parse
from ust_dist.tensor.storage import Storage

log = logging.getLogger("ust_dist")


def in_tuned_formats(target: Target, shard: Shard) -> Shard:
    """The shard, with each block in the format that `tune` has recorded for it on this hardware."""
    return replace(shard, blocks=tuple(_in_tuned_format(target, block) for block in shard.blocks))


def _in_tuned_format(target: Target, block: Block) -> Block:
    storage = repacked(target, block.storage)
    return block if storage is None else Block(block.ghost, storage, "chosen by tune")


def repacked(target: Target, storage: Storage) -> Storage | None:
    """The block in its recorded format, or None. A record is for a pattern, so its format may not hold these values."""
    if not (name := records.recorded_format(target, storage)):
        return None
    try:
        return pack(storage.entries().canonical(), parse(name))
    except FormatError as error:
        log.info("A block keeps its stored format, since the tuned one does not hold it. %s", error)
        return None
