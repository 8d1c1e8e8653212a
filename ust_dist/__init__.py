"""Sparse products and solves on HPC clusters, with a generated kernel for each shard."""

from importlib import import_module
from typing import TYPE_CHECKING

from ust_dist.errors import Checkpointed, Error, NotConverged

if TYPE_CHECKING:
    from ust_dist import sem
    from ust_dist.api.array import DistArray
    from ust_dist.api.dist_tensor import DistTensor, diag
    from ust_dist.api.distributing import distribute, from_dataframe, from_local_rows, local_entries, partition
    from ust_dist.api.format import Format
    from ust_dist.api.matrix_free import MatrixFree, matrix_free
    from ust_dist.api.preconditioning import Preconditioner, preconditioner
    from ust_dist.api.running import run
    from ust_dist.api.solving import Solution, solve
    from ust_dist.api.spectra import eigsh, svd
    from ust_dist.api.tensor import Tensor, read
    from ust_dist.api.timings import timings
    from ust_dist.emit.semirings import Semiring
    from ust_dist.graphs.components import connected_components
    from ust_dist.graphs.pagerank import pagerank
    from ust_dist.graphs.paths import shortest_paths

__version__ = "0.1.0"

__all__ = [
    "Checkpointed",
    "DistArray",
    "DistTensor",
    "Error",
    "Format",
    "MatrixFree",
    "NotConverged",
    "Preconditioner",
    "Semiring",
    "Solution",
    "Tensor",
    "connected_components",
    "diag",
    "distribute",
    "eigsh",
    "from_dataframe",
    "from_local_rows",
    "local_entries",
    "matrix_free",
    "pagerank",
    "partition",
    "preconditioner",
    "read",
    "run",
    "sem",
    "shortest_paths",
    "solve",
    "svd",
    "timings",
]

# Each module is imported when one of its names is first used: thousands of ranks may start from one file system.
_HOMES = {
    "api.array": ("DistArray",),
    "api.dist_tensor": ("DistTensor", "diag"),
    "api.distributing": ("distribute", "from_dataframe", "from_local_rows", "local_entries", "partition"),
    "api.format": ("Format",),
    "api.matrix_free": ("MatrixFree", "matrix_free"),
    "api.preconditioning": ("Preconditioner", "preconditioner"),
    "api.running": ("run",),
    "api.solving": ("Solution", "solve"),
    "api.spectra": ("eigsh", "svd"),
    "api.tensor": ("Tensor", "read"),
    "api.timings": ("timings",),
    "emit.semirings": ("Semiring",),
    "graphs.components": ("connected_components",),
    "graphs.pagerank": ("pagerank",),
    "graphs.paths": ("shortest_paths",),
}

if not TYPE_CHECKING:  # a type checker would otherwise accept any misspelt name

    def __getattr__(name: str) -> object:
        if name == "sem":
            return import_module("ust_dist.sem")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"ust_dist.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'ust_dist' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
