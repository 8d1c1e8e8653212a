"""The records of what tuning has found fastest. They lie in the user's cache, since a store may be read-only."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
import xxhash

from ust_dist import locks
from ust_dist.devices.base import Target
from ust_dist.devices.cache_folder import cache_folder, is_protected, prepare
from ust_dist.emit.product import Operation, Product
from ust_dist.emit.schedules import Schedule, available
from ust_dist.errors import Error
from ust_dist.publish import write_atomically
from ust_dist.tensor.storage import VALUE_ARRAYS, Storage

log = logging.getLogger("ust_dist")


def record_path(target: Target) -> Path:
    """The record's file for a kind of hardware. It is the same for any number of threads, so results are too."""
    return cache_folder() / f"tuning-{xxhash.xxh3_64_hexdigest(f'{target.kind} {target.model}'.encode())}.json"


def _sizes(storage: Storage) -> str:
    sizes = ", ".join(f"{name} {array.dtype}[{len(array)}]" for name, array in sorted(storage.arrays.items()))
    return f"{storage.structure}; {storage.shape}; {storage.nnz}; {sizes}"


def key(storage: Storage, operation: Operation, columns: int) -> str:
    """The name of a product's schedule in the record. Blocks that agree in all this are taken to be alike."""
    return f"{_sizes(storage)}; {operation}; {columns}"


def format_key(storage: Storage) -> str:
    """The name of a block's format in the record. It covers the pattern, since another might need far more padding."""
    digest = xxhash.xxh3_64()
    for name, array in sorted(storage.arrays.items()):
        if name not in VALUE_ARRAYS:
            digest.update(np.ascontiguousarray(array).data)
    return f"{_sizes(storage)}; pattern {digest.hexdigest()}"


@lru_cache(maxsize=4)
def _parsed(path: Path, version: tuple[int, int]) -> dict[str, str]:
    """A record that is damaged, or that another user could have written, counts as empty."""
    if not (is_protected(path) and is_protected(path.parent)):
        log.warning("The tuning record %s is ignored, because other users can change it. Tune again.", path)
        return {}
    try:
        found = json.loads(path.read_bytes())
    except ValueError:
        found = None
    if not isinstance(found, dict) or not all(isinstance(choice, str) for choice in found.values()):
        log.warning("The tuning record %s is ignored, because it is damaged. Tune again.", path)
        return {}
    return found


def _read(path: Path) -> dict[str, str]:
    try:
        status = path.stat()
        return _parsed(path, (status.st_ino, status.st_ctime_ns))
    except OSError:
        return {}


def choice(target: Target, name: str) -> str | None:
    return _read(record_path(target)).get(name)


def recorded_format(target: Target, storage: Storage) -> str | None:
    record = _read(record_path(target))
    return record.get(format_key(storage)) if record else None


def recorded(target: Target, storage: Storage, operation: Operation, columns: int) -> Schedule | None:
    if not (record := _read(record_path(target))) or not (name := record.get(key(storage, operation, columns))):
        return None
    known = available(Product.of(storage, operation), target.dialect)
    return next((schedule for schedule in known if str(schedule) == name and schedule.suits(columns)), None)


def remember(target: Target, choices: Mapping[str, Schedule | str | None]) -> None:
    """Add to the record. None stands for the default. Writers take turns, so that none loses another's choices."""
    path = record_path(target)
    try:
        prepare(path.parent)
        while True:
            with suppress(locks.LockConflict), locks.hold_lock(path.with_suffix(".lock")):
                _merge(path, choices)
                return
    except OSError as error:
        raise Error(
            f"The record cannot be kept in {path.parent} ({error.strerror}). "
            "Set UST_DIST_CACHE to a folder of your own."
        ) from None


def _merge(path: Path, choices: Mapping[str, Schedule | str | None]) -> None:
    with suppress(FileNotFoundError):
        path.open().close()  # this makes an NFS client ask the server, in case another node has just written
    _parsed.cache_clear()
    merged = _read(path) | {name: str(schedule or "") for name, schedule in choices.items()}
    with write_atomically(path) as draft:
        draft.touch(mode=0o600)
        draft.write_text(json.dumps({name: choice for name, choice in merged.items() if choice}, indent=1) + "\n")
