"""The tasks of one colour never write the same row of y, and a band needs few colours."""

import numpy as np
import pytest

import ust_dist as ud
from tests.cases import Case, random_layout
from tests.emit.test_schedules import _small_tasks  # noqa: F401
from tests.emit.test_triangles import stiffness
from ust_dist.emit.product import Operation, Product
from ust_dist.emit.schedules import Colours
from ust_dist.linalg import division


def check_colours(storage, operation):
    """Returns the number of tasks in each colour."""
    product = Product.of(storage, operation)
    lead = product.scattering.lead
    arguments = division.divide(product, storage, Colours()).arguments
    first = arguments["colour_start"]
    runs = [range(*run) for run in zip(arguments["task_start"], arguments["task_stop"], strict=True)]
    assert sum(len(storage.slot_coords(lead, run)[0]) for run in runs) == storage.slots
    for colour in range(arguments["colours"]):
        written = []
        for run in runs[first[colour] : first[colour + 1]]:
            coords = np.array(storage.slot_coords(lead, run))
            inside = coords[:, ((coords.T >= 0) & (storage.shape > coords.T)).all(axis=1)]
            written += {tuple(row) for half in product.halves for row in inside[list(half.output)].T.tolist()}
        assert len(set(written)) == len(written), str(storage.structure)
    return np.diff(first)


@pytest.mark.parametrize("format", ["bsr(3,3) {symmetric: pattern}", "banded_sell(8,64)", "dcsr"])
def test_a_band_has_few_colours_with_many_tasks(format):
    storage = ud.Tensor.from_scipy(stiffness(900), format)._storage
    tasks = check_colours(storage, Operation(storage.dtype).transposed())
    assert len(tasks) <= 5 and tasks.mean() >= 8


@pytest.mark.seeds(200)
def test_random_formats(seed):
    rng = np.random.default_rng(seed)
    format, shape = random_layout(rng, (2, 2, 3))
    storage = Case.fitting(rng, format, shape, density=0.05).tensor(format)._storage
    for operation in (Operation(storage.dtype), Operation(storage.dtype).transposed()):
        check_colours(storage, operation)


@pytest.mark.parametrize("format", ["delta(3)", "(i, j) -> (i: jagged(variable), j: compressed)"])
def test_levels_whose_crd_is_not_their_coordinates(format):
    storage = Case.random(np.random.default_rng(0), (40, 300), density=0.03).tensor(format)._storage
    check_colours(storage, Operation(storage.dtype).transposed())
