"""The checkpoints of `eigsh`, `svd` and of `auto` in its second stage, which are kept in `released/`.

To add those of a release, run this file under that release with the name of its folder.
"""

import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import scipy.sparse as sp

import ust_dist as ud


def rod(rows):
    return sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(rows, rows), format="csr")


STIFFNESS = rod(60)
MASSES = 1 + np.arange(60) % 3 / 2
TALL = rod(100)[:, :90]
LONG = rod(2000)
LOAD = np.arange(2000) % 7 + 1.0


def eigsh(**options):
    with ud.distribute(STIFFNESS, shards=2, device="cpu", format="csr") as K:
        return ud.eigsh(K, 2, MASSES, which="SA", precond="jacobi", **options)


def svd(**options):
    with ud.distribute(TALL, shards=2, device="cpu", format="csr") as A:
        return ud.svd(A, 2, **options)


def auto(**options):
    with ud.distribute(LONG, shards=2, device="cpu", format="csr") as A:
        return ud.solve(A, LOAD, **options)


STOPS = {eigsh: 6, svd: 6, auto: 655}
"""The iteration at which each was stopped."""

if __name__ == "__main__":
    for search, stop in STOPS.items():
        with suppress(ud.NotConverged):
            search(maxiter=stop, checkpoint=Path(__file__).parent / "released" / sys.argv[1] / search.__name__)
