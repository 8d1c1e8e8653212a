"""Files appear whole or not at all: they are written under another name, synced, and renamed."""

import ctypes
import hashlib
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from ust_dist.errors import Error

_DRAFT = r"\.unfinished-[0-9a-f]{8}-"


def draft_of(path: Path) -> Path:
    """An unused name beside `path` with the same suffixes, so that a rename stays on one file system."""
    return path.with_name(f".unfinished-{secrets.token_hex(4)}-{path.name[-200:]}")


def drafts_of(path: Path) -> list[Path]:
    """Returns the drafts of `path` that runs have left, or are still writing."""
    pattern = re.compile(_DRAFT + re.escape(path.name[-200:]))
    return [path.with_name(name) for name in os.listdir(path.parent) if pattern.fullmatch(name)]


def final_name(name: str) -> str:
    """The name that a draft is to get. Any other name is returned as it is."""
    return re.sub(f"^({_DRAFT})+", "", name)


def swap(one: Path, other: Path) -> bool:
    """Exchange two names in one step. False where the system or the file system cannot."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    here = -100  # AT_FDCWD
    exchange = 2  # RENAME_EXCHANGE
    return renameat2 is not None and renameat2(here, os.fsencode(one), here, os.fsencode(other), exchange) == 0


def rename_if_absent(draft: Path, path: Path) -> bool:
    """Rename a file unless `path` exists, and say whether it was renamed.

    A hard link is made by the file server, so exactly one of several nodes wins, whatever their caches hold.
    """
    try:
        os.link(draft, path)
    except FileExistsError:
        return False
    except OSError:  # the file system has no hard links
        if os.path.lexists(path):
            return False
        draft.rename(path)
    else:
        draft.unlink()
    return True


def refresh(path: Path) -> None:
    """Open the folder of `path`. That makes an NFS client drop the names that it has cached, if the folder changed."""
    with suppress(OSError, ValueError):
        os.close(os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY))


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Turns an OSError into an error that names `path`, or the file that it is the draft of."""
    try:
        yield
    except OSError as error:
        final = path.parent / final_name(path.name)
        raise Error(f"{final} cannot be written: {error.strerror or error}.") from error


@contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a name to write to. It becomes `path` if the block ends without an error."""
    draft = draft_of(path)
    try:
        with explain_write_errors(path):
            yield draft
            if durable:
                sync(draft)
            draft.replace(path)
    finally:
        if draft.exists():
            draft.unlink()
