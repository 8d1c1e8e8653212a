"""Binsparse files of sorted coordinates, which suit any shape and number of dimensions."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from ust_dist import progress
from ust_dist.publish import write_atomically
from ust_dist.readers import writing
from ust_dist.readers.source import Source
from ust_dist.tensor.types import DType, index_type, wide

SUFFIXES = (".bsp.h5", ".bsp.hdf5", ".bsp")

_TYPE_NAMES = {"bool": "bint8", "complex64": "complex[float32]", "complex128": "complex[float64]"}


def write(path: Path, source: Source, nnz: int) -> None:
    """Writes the `nnz` entries of `source`, which must be in row-major order. Narrow floats become float32, exactly."""
    import h5py

    shape = source.shape
    dtype = wide(source.dtype)
    index = index_type(max(source.shape))
    stored = np.dtype(np.uint8) if dtype.kind == "b" else np.empty(0, dtype).real.dtype
    parts = dtype.itemsize // stored.itemsize
    # Through a Python file, a full disk is an ordinary OSError, and HDF5 takes no lock.
    with write_atomically(path) as draft, draft.open("w+b") as raw, h5py.File(raw, "w") as file:
        axes = [file.create_dataset(f"indices_{depth}", (nnz,), index) for depth in range(len(shape))]
        values = file.create_dataset("values", (nnz * parts,), stored)
        written = 0
        for chunk in source.chunks(range(shape[0])):
            span = slice(written, written + len(chunk))
            written += len(chunk)
            if written <= nnz:
                for dataset, axis in zip(axes, chunk.coords, strict=True):
                    dataset[span] = axis.astype(index)
                values[span.start * parts : span.stop * parts] = np.ascontiguousarray(chunk.values, dtype).view(stored)
                progress.report("Writing", written, nnz, path.name)
        writing.check_count(path, nnz, written)
        file.attrs["binsparse"] = np.bytes_(json.dumps({"binsparse": _descriptor(shape, index, dtype, nnz)}, indent=2))


def _descriptor(shape: tuple[int, ...], index: DType, dtype: DType, nnz: int) -> dict[str, Any]:
    ndim = len(shape)
    types = {f"indices_{depth}": index.name for depth in range(ndim)}
    level = {"level_desc": "sparse", "rank": ndim, "level": {"level_desc": "element"}}
    return {
        "version": "0.1.0",
        "format": {1: "CVEC", 2: "COO"}.get(ndim, "custom"),
        **({"custom": {"level": level}} if ndim > 2 else {}),
        "shape": [int(extent) for extent in shape],
        "number_of_stored_values": int(nnz),
        "data_types": types | {"values": _TYPE_NAMES.get(dtype.name, dtype.name)},
    }
