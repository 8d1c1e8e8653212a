"""Rebalancing as each rank runs it. The tests of the engines cover it on Dask."""

import numpy as np
import scipy.sparse as sp
from numpy.testing import assert_array_equal

import ust_dist as ud
from tests.comm.threads import on_ranks
from tests.emulator import EmulatedGpu
from ust_dist.linalg import exporting, operations, rebalancing


def test_a_rebalanced_result_can_be_multiplied_on_gpus():
    def square(engine):
        A = ud.distribute(a, engine=engine, device=EmulatedGpu("cuda"), shards=1)
        unpacked = (A.T * 1.0)._view.handle.matrix
        assert not unpacked.forms.is_packed
        moved = operations.TensorOperand(rebalancing.rebalanced(unpacked))
        product = operations.multiply(moved, moved, None, (a.dtype, a.dtype), None)
        return exporting.gather(operations.TensorOperand(product))

    a = sp.diags_array([1.0, 5.0, 2.0], offsets=[-1, 0, 1], shape=(20, 20), format="csr")
    for entries in on_ranks(2, square):
        found = np.zeros(a.shape)
        found[entries.coords] = entries.values
        assert_array_equal(found, (a.T @ a.T).toarray())
