"""Opens whatever a user names as a matrix."""

import logging
import os
from pathlib import Path
from typing import Any

from ust_dist.errors import InputError
from ust_dist.readers.files import open_file
from ust_dist.readers.gallery import open_gallery
from ust_dist.readers.hints import NO_HINTS, Hints
from ust_dist.readers.source import CsrSource, MemorySource, RankRunner, Source, run_serially
from ust_dist.readers.tables.parquet import holds_parquet
from ust_dist.shards.manifest import NAME
from ust_dist.shards.replacing import restore_interrupted
from ust_dist.shards.store import Store
from ust_dist.tensor import interop
from ust_dist.tensor.duplicates import check_rule_for_summed
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.storage import Storage

DIFFERENT_MATRICES = (
    "The ranks gave different matrices. Give all the same one, or use from_local_rows for each rank's rows, or "
    "local_entries for contributions to any rows. New values are given in the same way as the first ones."
)

log = logging.getLogger("ust_dist")


def open_source(given: object, hints: Hints = NO_HINTS, run_on_ranks: RankRunner = run_serially) -> Source:
    """Opens a store, a matrix file, `gallery:NAME:SIZE`, entries, plain storage or another library's tensor.

    Collective if `run_on_ranks` is.
    """
    if not isinstance(given, str | os.PathLike):
        hints.allow("The tensor", "in memory")
        if isinstance(given, Source):
            return given
        return as_csr(given) or MemorySource(entries_of(given), hints.duplicates)
    if (name := os.fspath(given)).startswith("gallery:"):
        hints.allow(name, "a generated matrix")
        return open_gallery(name)
    path = Path(given)
    restore_interrupted(path)
    if is_store(path):
        store = Store(path)
        hints.allow(path, "a store")
        if store.manifest.summed_by_default:
            check_rule_for_summed(hints.duplicates, str(path))
        store.duplicates = hints.duplicates
        return store
    source = open_file(path, hints, run_on_ranks)
    if source.remark:
        run_on_ranks(lambda rank, ranks: None if rank else log.info("%s: %s", path, source.remark))
    return source


def as_csr(given: Any) -> CsrSource | None:
    """The source of a SciPy matrix that is sorted CSR or CSC without duplicates. It is on CSR's own arrays."""
    if interop.library_of(given) != "scipy" or given.format not in ("csr", "csc") or given.ndim != 2:
        return None
    storage = interop.unwrap_arrays(given, "scipy").borrow()
    if storage and given.format == "csc":  # SciPy's conversion trusts the arrays, which have now been checked
        is_tall = given.shape[0] > 16 * given.nnz
        return None if is_tall else as_csr(given.tocsr())
    if storage is None:
        return None
    return CsrSource(storage.shape, storage.arrays["pos1"], storage.arrays["crd1"], storage.arrays["values"])


def is_store(path: Path) -> bool:
    """Whether a path is a store, even a damaged one, whose labels are Parquet files."""
    return os.path.isdir(path) and (
        os.path.lexists(path / NAME) or any(path.glob("shard-*.h5")) or not holds_parquet(path)
    )


def entries_of(given: object) -> Entries:
    if isinstance(given, Entries):
        return given
    if isinstance(given, Storage):
        return given.entries()
    if library := interop.library_of(given):
        return interop.unwrap_arrays(given, library).entries()
    raise InputError(
        f"A {type(given).__name__} is not a sparse tensor. Give a path, a Tensor, or a sparse tensor of SciPy, "
        "pydata/sparse, PyTorch or CuPy; Tensor.from_dense takes an array."
    )
