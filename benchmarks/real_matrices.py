"""SpMV with each matrix of a folder that has over 20,000 entries, beside MKL and SciPy; and the cost of a call."""

import argparse
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import families
import mkl_peer
import numpy as np
from timing import interleaved, row, table

import ust_dist as ud
from ust_dist.comm.base import SelfComm
from ust_dist.linalg.worker import Worker, WorkerSettings

PEERS = ("mkl", "scipy")


def measure(matrix, label, mkl):
    """The µs of each library's product, our format, and its bytes."""
    x = np.random.default_rng(0).random(matrix.shape[1]).astype(matrix.dtype)
    y = np.empty(matrix.shape[0], matrix.dtype)
    with ud.distribute(matrix, device="cpu") as A:
        xd = A.scatter(x)
        yd = A @ xd
        runs = {
            "ours": partial(A.matmul, xd, out=yd),
            "mkl": mkl_peer.product(mkl, matrix, x, y),
            "scipy": partial(matrix.dot, x),
        }
        times = interleaved(runs, 15, 100)
        for found in (yd.gather(), y):
            families.check(found, matrix @ x, label)
        return {name: 1e3 * each for name, each in times.items()}, *families.formats(A)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if not (mkl := mkl_peer.load(Worker.open(SelfComm(), WorkerSettings("cpu")).device.threads)):
        parser.error("MKL is not installed")
    ratios = []
    table("<Matrix", "Entries", "<Format", "Bytes/entry", "Ours, µs", "MKL / ours", "SciPy / ours")
    for path in sorted(folder.iterdir(), key=lambda path: path.name.lower()):
        if (matrix := ud.read(path).to_scipy().tocsr()).nnz > 20_000:
            times, name, stored = measure(matrix.astype(np.result_type(matrix.dtype, float)), path, mkl)
            ratios.append([times[peer] / times["ours"] for peer in PEERS])
            facts = path.name.partition(".")[0], f"{matrix.nnz:,}", name, f"{stored / matrix.nnz:.1f}"
            row(*facts, f"{times['ours']:.0f}", *(f"{ratio:.2f}" for ratio in ratios[-1]))
    row("Geometric mean", "", "", "", "", *(f"{geometric_mean(column):.2f}" for column in zip(*ratios, strict=True)))
    tiny = measure(ud.read("gallery:poisson2d:2").to_scipy(), "tiny", mkl)[0]
    print(f"\nOne call with a 4 x 4 matrix: ours {tiny['ours']:.1f} µs, MKL's through ctypes {tiny['mkl']:.1f} µs")


if __name__ == "__main__":
    main()
