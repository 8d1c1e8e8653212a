"""How some of the stores in `version-1/` were written, and what each must still show.

To add those of a release, run this file under that release with its name. Stores that exist are never written again.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp

import ust_dist as ud

FOLDER = Path(__file__).parent / "version-1"
ROWS = 24
ORDER = np.arange(ROWS) * 5 % ROWS
CHAIN = sp.diags_array([-np.ones(ROWS - 1), 2.5 + np.arange(ROWS) / 8, -np.ones(ROWS - 1)], offsets=[-1, 0, 1]).tocsr()
SHUFFLED = CHAIN[ORDER][:, ORDER]
LOWER = sp.tril(CHAIN, -1, format="csr")

# For each release: the name of the store, its matrix, and the arguments of `partition`.
STORES = {
    "885c64b": {
        "columns-delta": (CHAIN[:7], {"shards": 2, "by": "columns", "format": "delta(2)"}),
        "rcm-symmetric": (SHUFFLED, {"shards": 2, "reorder": "rcm", "format": "csr {symmetric}"}),
        "degree-sliced": (SHUFFLED, {"shards": 1, "reorder": "degree", "format": "sliced_dia(4)"}),
        "metis-banded": (SHUFFLED, {"shards": 2, "reorder": "metis", "format": "banded_sell(4) {crd: int16}"}),
    },
    "6a64544": {
        "images": (CHAIN + LOWER / 3, {"shards": 1, "format": "csr {symmetric: pattern}"}),
        "corrections": (CHAIN + LOWER * 2.0**-50, {"shards": 1, "format": "bsr(2,2) {symmetric: pattern}"}),
        "narrow": (CHAIN, {"shards": 1, "format": "sell(4) {values: narrow}"}),
        "graph": (SHUFFLED, {"shards": 2, "reorder": "graph", "format": "csr"}),
    },
}
# For each release: the name of a store of SHUFFLED that has labels, and those in their order.
LABELLED = {
    "885c64b": {"string-ids": pd.Index([f"vertex {number:02}" for number in range(ROWS)], name="from")},
    "6a64544": {"paired-ids": pd.MultiIndex.from_product([["east", "west"], range(12)], names=["site", "user"])},
}


def write_labelled(path, labels):
    entries = SHUFFLED.tocoo()
    rows = labels[entries.row].to_frame(index=False)
    columns = labels[entries.col].to_frame(index=False).add_prefix("to ")
    row, col = (list(ids) if labels.nlevels > 1 else ids.columns[0] for ids in (rows, columns))
    frame = rows.join(columns).assign(weight=entries.data)
    ud.from_dataframe(frame, row=row, col=col, value="weight", shared_ids=True, shards=2, store=path).close()


if __name__ == "__main__":
    for name, (matrix, options) in STORES[sys.argv[1]].items():
        ud.partition(matrix, FOLDER / f"{name}.ust", **options)
        np.save(FOLDER / f"{name}.npy", matrix.toarray())
    for name, labels in LABELLED[sys.argv[1]].items():
        write_labelled(FOLDER / f"{name}.ust", labels)
        np.save(FOLDER / f"{name}.npy", SHUFFLED.toarray())
