"""The default CUDA kernels spill no registers and use no local memory, on either architecture.

The quick tests take the kernels that matter most. All tests share their kernels between the two architectures. With
`--effort 2` they compile each for both, and take the methods and the spectral elements in every type and form,
which takes many minutes.
"""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from zlib import crc32

import numpy as np
import pytest

import ust_dist as ud
from tests.emit.families import SIZES, default_programs, stored
from tests.emulator.machine_code import ARCHITECTURES, machine_code
from tests.solvers.problems import definite
from ust_dist.devices.base import Target
from ust_dist.elements.quadrature import MOST_ORDER
from ust_dist.elements.shard import GEOMETRIES
from ust_dist.emit.helmholtz import element_kernel, fields_fit, variants
from ust_dist.emit.helmholtz.form import Form
from ust_dist.emit.printer import print_kernel
from ust_dist.program import Program
from ust_dist.solvers.methods import METHODS

pytest.importorskip("cuda.bindings.nvrtc")

TYPES = ("float32", "float64", "complex128")
COLUMNS = (1, 8, 64)


@pytest.fixture
def thorough(pytestconfig):
    return pytestconfig.getoption("effort") > 1


def assert_no_spills(programs: Iterable[Program], *, on_both: bool):
    cases = [
        (program, architecture)
        for program in dict.fromkeys(programs)
        for number, architecture in enumerate(ARCHITECTURES)
        if on_both or crc32(program.source.encode()) % 2 == number
    ]
    assert cases
    with ThreadPoolExecutor(min(4, os.cpu_count())) as pool:
        codes = list(pool.map(machine_code, *zip(*cases, strict=True)))
    spilling = [
        f"{program.name} on {architecture}: {code.registers} registers, {code.stack_bytes} bytes of stack and "
        f"{code.spill_bytes} of spills\n{program.source[:300]}"
        for (program, architecture), code in zip(cases, codes, strict=True)
        if code.stack_bytes or code.spill_bytes
    ]
    assert not spilling, "\n\n".join(spilling)


def solve_programs(method, dtype="float64", columns=1):
    """The CUDA text of all that a solve on two shards binds."""
    launches = []
    with ud.distribute(definite(12, np.dtype(dtype)), device="cpu", shards=2) as A:
        A._view.handle.matrix.worker.on_bind = launches.append
        ud.solve(A, np.ones((12, columns) if columns > 1 else 12, dtype), method=method, maxiter=0, check=False)
    return [print_kernel(kernel, "cuda") for launch in launches for kernel in launch.source.kernels(Target("cuda"))]


def element_programs(order, dtype="float64", geometry="stored", fields=1):
    """The default kernel of an operator, unless it would take the fields one by one."""
    form = Form(order + 1, np.dtype(dtype), np.dtype(dtype), gpu=True, geometry=geometry, index=np.dtype(np.int32))
    form = replace(form, fields=fields, many_columns=fields > 1)
    default = variants(form, shared_bytes=48 << 10)[0]
    return [print_kernel(element_kernel(form, default), "cuda")] if fields_fit(form) else []


@pytest.mark.parametrize("family", SIZES)
def test_a_product_with_a_vector(family, thorough):
    storage = stored(family)
    assert_no_spills([*default_programs(storage), *default_programs(storage, transposed=True)], on_both=thorough)


def test_the_longest_sweeps_of_conjugate_gradients(thorough):
    sweeps = dict.fromkeys(program for program in solve_programs("cg") if program.name.startswith("sweep"))
    assert_no_spills(sorted(sweeps, key=lambda program: len(program.source))[-4:], on_both=thorough)


def test_the_element_kernel_of_the_default_order(thorough):
    assert_no_spills(element_programs(7), on_both=thorough)


@pytest.mark.slow
@pytest.mark.parametrize(("order", "fields"), [(7, 1), (7, 3), (8, 3), (MOST_ORDER, 1)])
def test_the_element_kernel_that_computes_its_geometry(order, fields, thorough):
    assert_no_spills(element_programs(order, geometry="trilinear_h1", fields=fields), on_both=thorough)


@pytest.mark.slow
@pytest.mark.parametrize("family", SIZES)
def test_every_product(family, thorough):
    programs = [
        program
        for dtype, columns, transposed in product(TYPES, COLUMNS, (False, True))
        for program in default_programs(stored(family, dtype), columns, transposed=transposed)
    ]
    assert_no_spills(programs, on_both=thorough)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_method(method, thorough):
    forms = product(TYPES, (1, 8)) if thorough else [("float64", 1)]
    assert_no_spills([program for form in forms for program in solve_programs(method, *form)], on_both=thorough)


@pytest.mark.slow
@pytest.mark.parametrize("order", range(1, MOST_ORDER + 1))
def test_every_order(order, thorough):
    forms = product(TYPES[:2], GEOMETRIES, (1, 3)) if thorough else [()]
    assert_no_spills([program for form in forms for program in element_programs(order, *form)], on_both=thorough)


@pytest.mark.slow
def test_the_highest_order_at_which_a_thread_holds_three_fields(thorough):
    assert not element_programs(9, fields=3)
    assert_no_spills(element_programs(8, fields=3), on_both=thorough)
