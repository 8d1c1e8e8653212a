"""Repacks the blocks of a store in the formats that tuning has found faster."""

import logging
from dataclasses import replace

from ust_dist.devices.base import Target
from ust_dist.errors import FormatError
from ust_dist.linalg import records
from ust_dist.shards.shard import Block, Shard
from ust_dist.tensor.packing import pack
from ust_dist.tensor.parser import parse

log = logging.getLogger("ust_dist")


def in_tuned_formats(target: Target, shard: Shard) -> Shard:
    """The shard, with each block in the format that `tune` has recorded for it on this hardware."""
    return replace(shard, blocks=tuple(_repacked(target, block) for block in shard.blocks))


def _repacked(target: Target, block: Block) -> Block:
    """A record is for all blocks with the same sizes, so its format may not hold this one."""
    if not (name := records.choice(target, records.format_key(block.storage))):
        return block
    try:
        storage = pack(block.storage.entries().canonical(), parse(name))
    except FormatError as error:
        log.info("A block keeps its stored format, since the tuned one does not hold it. %s", error)
        return block
    return Block(block.ghost, storage, "chosen by tune")
