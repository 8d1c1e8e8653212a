"""C kernels give the same bits at every vector width and with either compiler, and compile for Arm."""

import subprocess

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import ust_dist as ud
from tests.emulator.compilers import clang
from ust_dist.cli.sample_product import ProductListing
from ust_dist.devices import cpu
from ust_dist.devices.compiler import cpu_identity
from ust_dist.emit.product import Operation
from ust_dist.linalg import scheduling

pytestmark = pytest.mark.optimised

CASES = [
    ("dia_i {symmetric, values: dictionary}", 3, "f8", 1),
    ("sliced_dia(8) {values: dictionary}", 7, "f8", 1),
    ("sell(8,16) {crd: uint8, values: dictionary}", 15, "f8", 1),
    ("banded_sell(16) {crd: int16}", 1000, "f4", 1),
    ("dia_i {symmetric}", 1000, "f8", 12),
]
NARROWER = ["-DVECTOR_BYTES=16", "-mno-avx512f" if "avx512f" in cpu_identity() else "-DVECTOR_BYTES=32"]


def band(distinct, dtype, size=203):
    rng = np.random.default_rng(0)
    values = rng.standard_normal(distinct).astype(dtype)
    upper = sp.diags_array(
        [rng.choice(values, size - offset) for offset in (1, 2, 11)], offsets=[1, 2, 11], dtype=dtype
    )
    return sp.csr_array(upper + upper.T)


@pytest.mark.parametrize(("format", "distinct", "dtype", "columns"), CASES)
def test_the_width_changes_no_bit(monkeypatch, format, distinct, dtype, columns):
    matrix = band(distinct, dtype)
    x, found = np.random.default_rng(1).standard_normal((203, columns)).astype(dtype), []
    for flags in ["", *NARROWER]:
        monkeypatch.setenv("CC", f"cc {flags}")
        cpu._entry_point.cache_clear()
        found.append(ud.Tensor.from_scipy(matrix, format) @ x)
    cpu._entry_point.cache_clear()
    assert_allclose(found[0], matrix @ x, atol=100 * np.finfo(dtype).eps)
    assert_array_equal(found[1:], [found[0]] * len(NARROWER))


@pytest.mark.parametrize(
    ("format", "dtype", "columns"), [("sell(8,16)", "f8", 40), ("dia_i", "f8", 8), ("csr", "f4", 16)]
)
def test_a_result_that_is_written_past_the_cache_is_the_same(monkeypatch, format, dtype, columns):
    matrix = band(1000, dtype)
    x = np.random.default_rng(1).standard_normal((203, columns)).astype(dtype)
    x[100, 1] = np.inf  # which padding must not spread
    wanted = ud.Tensor.from_scipy(matrix, format) @ x
    monkeypatch.setattr(scheduling, "_STREAMED_BYTES", 0)
    t = ud.Tensor.from_scipy(matrix, format)
    operation = Operation(np.dtype(dtype), many_columns=True)
    source = ProductListing(t._storage, operation, columns, "c").programs(None)[0].source
    assert "_stream(&y" in source and ("ahead" in source) == format.startswith("sell")
    memory = np.empty(wanted.size + 16, dtype)
    for start in range(16):  # every alignment of the result
        out = memory[start : start + wanted.size].reshape(wanted.shape)
        out[:] = np.nan
        assert_array_equal(t.matmul(x, out=out), wanted)
    assert_allclose(wanted[:, 0], matrix @ x[:, 0], atol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("format", "distinct", "dtype", "columns"), CASES)
def test_clang_makes_vector_code_for_arm(tmp_path, format, distinct, dtype, columns):
    storage = ud.Tensor.from_scipy(band(distinct, dtype), format)._storage
    operation = Operation(np.dtype(dtype), many_columns=columns > 1)
    (tmp_path / "kernel.c").write_text(ProductListing(storage, operation, columns, "c").programs(None)[0].source)
    command = [*clang(), "--target=aarch64-linux-gnu", "-O1", "-S", "-o", "-"]
    assembly = subprocess.run([*command, tmp_path / "kernel.c"], capture_output=True, text=True, check=True).stdout
    assert {"f8": ".2d", "f4": ".4s"}[dtype] in assembly
