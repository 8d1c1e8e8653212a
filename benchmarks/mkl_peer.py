"""MKL's inspector-executor CSR product through ctypes. It needs `pip install mkl`, on x86-64."""

import ctypes
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np

_PLAIN, _TRANSPOSED, _GENERAL, _BY_ROWS = 10, 11, 20, 101


class _Description(ctypes.Structure):
    _fields_ = [("type", ctypes.c_int), ("mode", ctypes.c_int), ("diag", ctypes.c_int)]


class _Complex(ctypes.Structure):
    _fields_ = [("real", ctypes.c_double), ("imag", ctypes.c_double)]


def load(threads):
    """The library, or None. It shares our OpenMP runtime, so that neither's idle threads spin against the other's."""
    os.environ.setdefault("MKL_THREADING_LAYER", "GNU")
    found = sorted(Path(sys.prefix, "lib").glob("libmkl_rt.so*"))
    if not found:
        return None
    ctypes.CDLL("libgomp.so.1", mode=ctypes.RTLD_GLOBAL)
    library = ctypes.CDLL(str(found[-1]))
    library.MKL_Set_Num_Threads(threads)
    return library


def _check(status):
    if status:
        raise RuntimeError(f"MKL returned the status {status}")


def product(mkl, matrix, x, y, transposed=False):
    """A function that computes y = A x, after MKL has been told to expect many products and has optimised."""
    starts, columns = matrix.indptr.astype(np.int32), matrix.indices.astype(np.int32)
    arrays = (starts[:-1], starts[1:], columns, matrix.data, x, y)
    *stored, source, target = (ctypes.c_void_p(array.ctypes.data) for array in arrays)
    handle, general = ctypes.c_void_p(), _Description(_GENERAL, 40, 50)
    prefix, number = ("mkl_sparse_z", _Complex) if matrix.dtype.kind == "c" else ("mkl_sparse_d", ctypes.c_double)
    _check(mkl[f"{prefix}_create_csr"](ctypes.byref(handle), 0, *matrix.shape, *stored))
    operation, one, zero = _TRANSPOSED if transposed else _PLAIN, number(1), number(0)
    if x.ndim == 1:
        _check(mkl.mkl_sparse_set_mv_hint(handle, operation, general, 100_000))
        call = partial(mkl[f"{prefix}_mv"], operation, one, handle, general, source, zero, target)
    else:
        k = x.shape[1]
        _check(mkl.mkl_sparse_set_mm_hint(handle, operation, general, _BY_ROWS, k, 100_000))
        call = partial(mkl[f"{prefix}_mm"], operation, one, handle, general, _BY_ROWS, source, k, k, zero, target, k)
    _check(mkl.mkl_sparse_optimize(handle))
    return lambda alive=arrays: _check(call())


def square(mkl, matrix):
    """A function that computes A A, without sorting its rows, and returns the number of its entries."""
    starts, columns = matrix.indptr.astype(np.int32), matrix.indices.astype(np.int32)
    arrays = (starts[:-1], starts[1:], columns, matrix.data)
    handle = ctypes.c_void_p()
    stored = (ctypes.c_void_p(array.ctypes.data) for array in arrays)
    _check(mkl.mkl_sparse_d_create_csr(ctypes.byref(handle), 0, *matrix.shape, *stored))

    def run(alive=arrays):
        result = ctypes.c_void_p()
        _check(mkl.mkl_sparse_spmm(_PLAIN, handle, handle, ctypes.byref(result)))
        numbers = [ctypes.c_int() for _ in range(3)]
        pointers = [ctypes.POINTER(ctypes.c_int)() for _ in range(4)]
        _check(mkl.mkl_sparse_d_export_csr(result, *map(ctypes.byref, numbers + pointers)))
        entries = pointers[1][matrix.shape[0] - 1]
        _check(mkl.mkl_sparse_destroy(result))
        return entries

    return run
