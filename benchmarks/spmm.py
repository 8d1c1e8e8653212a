"""Products with 8 and 64 columns, and with the transpose, beside MKL, interleaved in one run."""

import argparse
from functools import partial
from statistics import geometric_mean

import families
import mkl_peer
import numpy as np
from timing import interleaved, row, table

import ust_dist as ud
from ust_dist.comm.base import SelfComm
from ust_dist.linalg.worker import Worker, WorkerSettings

WORK = {"8 columns": ((8,), False), "64 columns": ((64,), False), "Transposed": ((), True)}


def measure(A, matrix, mkl, trailing, transposed):
    x = np.random.default_rng(0).random((matrix.shape[1], *trailing))
    xd, y, view = A.scatter(x), np.full_like(x, np.nan), A.T if transposed else A
    yd = view @ xd
    runs = {"ours": partial(view.matmul, xd, out=yd), "mkl": mkl_peer.product(mkl, matrix, x, y, transposed)}
    times = interleaved(runs, 7, 1 if trailing else 5)
    del xd, runs
    families.check(yd.local, y, "the two libraries")
    return times["ours"], times["mkl"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    families.add_arguments(parser, "25M")
    families.add_systems(parser)
    options, device = parser.parse_args(), Worker.open(SelfComm(), WorkerSettings("cpu")).device
    if not (mkl := mkl_peer.load(device.threads)):
        parser.error("MKL is not installed")
    print(f"{device.name}. Each cell: our ms, MKL's ms, and the ratio.\n")
    table("<Family", *WORK)
    ratios = []
    for family, matrix in families.matrices(options):
        with ud.distribute(matrix, device="cpu") as A:
            times = [measure(A, matrix, mkl, *work) for work in WORK.values()]
        ratios.append([peer / ours for ours, peer in times])
        row(family, *(f"{ours:.1f}, {peer:.1f}: {peer / ours:.2f}" for ours, peer in times))
    row("Geometric mean", *(f"{geometric_mean(column):.2f}" for column in zip(*ratios, strict=True)))


if __name__ == "__main__":
    main()
