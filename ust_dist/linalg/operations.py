"""The operations on tensors, as each rank runs them. All are collective, and trust their arguments to fit."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from typing import ParamSpec, TypeVar

import numpy as np

from ust_dist import timing
from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.emit.csr.sums import find_diagonal
from ust_dist.emit.indices import IndexExpression
from ust_dist.emit.ir import BOOL
from ust_dist.emit.semirings import Algebra
from ust_dist.emit.tracing import Function
from ust_dist.errors import InputError
from ust_dist.linalg import expressions, packed_sums
from ust_dist.linalg.csr import arrays, products, routes, sums
from ust_dist.linalg.csr.pattern import CsrMatrix, Distribution, Pattern, diagonal_matrix
from ust_dist.linalg.forms import Forms
from ust_dist.linalg.local_shards import LocalShards
from ust_dist.linalg.matrix import Matrix
from ust_dist.linalg.vector import Vector
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.types import NARROW_TYPES, DType, wide

P = ParamSpec("P")
T = TypeVar("T")


def operation(function: Callable[P, T]) -> Callable[P, T]:
    """Counts a function's time as that of an operation on tensors."""

    @wraps(function)
    def timed(*arguments: P.args, **keywords: P.kwargs) -> T:
        with timing.section(timing.TENSOR_OPERATIONS, calls=1):
            return function(*arguments, **keywords)

    return timed


@dataclass(frozen=True)
class TensorOperand:
    """A tensor, or its transpose or adjoint."""

    matrix: Matrix
    transposed: bool = False
    conjugate: bool = False

    def __str__(self) -> str:
        name = f"{self.matrix.name}.T" if self.transposed else self.matrix.name
        return f"the conjugate of {name}" if self.conjugate else name

    @property
    def shape(self) -> tuple[int, ...]:
        return self._in_order(self.matrix.info.cut.shape)

    def _in_order(self, items: tuple[T, ...]) -> tuple[T, ...]:
        return (*items[:-2], items[-1], items[-2]) if self.transposed else items

    def shard_entries(self) -> Iterator[tuple[int, Entries]]:
        """Yields the number of each of this rank's shards, and its entries on the host. Not collective."""
        for number, entries in self.matrix.forms.shard_entries():
            yield number, self.from_stored(entries)

    def from_stored(self, entries: Entries) -> Entries:
        """Entries of the stored tensor as those of this operand."""
        values = entries.values.conj() if self.conjugate else entries.values
        return Entries(self._in_order(entries.coords), values, self.shape)

    def record(self, call: str) -> None:
        self.matrix.worker.comm.record_call(call)

    def csr(self, dtype: DType | None = None) -> CsrMatrix:
        """The operand as CSR, converted to `dtype` if one is given."""
        a = self.matrix.forms.csr()
        if self.transposed:
            a = routes.permute(a, self._in_order(tuple(range(len(self.shape)))))
        with raise_on_all_ranks(a.worker.comm):
            a = a.conjugate() if self.conjugate else a
            return a if dtype is None else a.as_type(dtype)

    def forms(self) -> Forms:
        return Forms(self.csr()) if self.transposed or self.conjugate else self.matrix.forms


def _as_type(a: CsrMatrix, dtype: DType) -> Matrix:
    with raise_on_all_ranks(a.worker.comm):
        forms = Forms(a.as_type(dtype))
    return Matrix(forms)


@operation
def map_values(a: TensorOperand, function: Function | None, dtype: DType, keeps_zero: bool) -> Matrix:
    """A copy that holds a function of each value. `keeps_zero` says whether the function maps 0 to 0."""
    a.record(f"a copy of {a} as {dtype}" + (f", with {function}" if function else ""))
    return Matrix(a.forms().mapped(function, dtype, keeps_zero))


@operation
def combine(a: TensorOperand, b: TensorOperand, ufunc: np.ufunc, function: Function, dtype: DType) -> Matrix:
    """The sum or the difference of two tensors on the union of their patterns, or their product on the intersection."""
    a.record(f"{ufunc.__name__} of {a} and {b}")
    left = a.forms()
    right = b.forms()
    if str(left.worker.settings) != str(right.worker.settings):
        # A result that took B's pattern would also take B's worker, and so lose A's settings.
        entries = right.csr()
        right = Forms(replace(entries, pattern=replace(entries.pattern, worker=left.worker, packings=[])))
    types = [each.matrix.info.cut.dtype for each in (a, b)]
    is_union = ufunc is not np.multiply
    if not any(each in NARROW_TYPES for each in types):
        both = packed_sums.of_equal_packings(left, right, function, dtype)
        if both is None and is_union:
            both = packed_sums.of_subset(left, right, function, dtype)
        if both:
            return Matrix(both)
    operands = left.csr(), right.csr()
    with raise_on_all_ranks(left.worker.comm):
        first, second = (each.as_type(wide(each.dtype)) for each in operands)
    return _as_type(sums.combine(first, second, function, is_union, wide(dtype)), dtype)


@operation
def multiply(
    a: TensorOperand, b: TensorOperand, algebra: Algebra | None, types: tuple[DType, DType], most: int | None
) -> Matrix:
    """The product of two tensors, or only the `most` largest entries of each row of the product.

    `types` has the type in which terms are summed, and then the type of the result.
    """
    functions = f" over {algebra.name}, with {algebra.add} and {algebra.multiply}" if algebra else ""
    a.record(f"the product of {a} and {b} in {types[0]}{functions}, with top_k={most}")
    left = a.csr(types[0])
    return _as_type(products.multiply(left, left if a == b else b.csr(types[0]), algebra, most), types[1])


@operation
def largest(a: TensorOperand, most: int) -> Matrix:
    a.record(f"top_k({most}) of {a}")
    return Matrix(Forms(products.largest(a.csr(), most)))


@operation
def compare(a: TensorOperand, function: Function) -> Matrix:
    """The tensor of booleans that has the entries for which a function of the value holds."""
    a.record(f"the entries of {a} that pass {function}")
    entries = a.csr()
    worker = entries.worker
    with raise_on_all_ranks(worker.comm):
        passed = entries.mapped(function, BOOL)
        pos, crd, values = arrays.keep_marked(worker, passed.arrays, passed.values, 1)
    pattern = Pattern.counted(worker, entries.pattern.distribution, pos, crd)
    return Matrix(Forms(CsrMatrix(pattern, values, BOOL)))


@operation
def take_values(matrix: Matrix, source: TensorOperand) -> None:
    """Gives a tensor the values of another that has its pattern."""
    source.record(f"update_values of {matrix.name} from {source}")
    pattern = matrix.forms.pattern()
    new = routes.redistribute(source.csr(matrix.info.cut.dtype), pattern.distribution)
    if any(places is not None for places in sums.pairing(pattern, new.pattern, is_union=True).places):
        raise InputError(
            f"New values must have the tensor's pattern, but its {pattern.nnz:,} entries and their {new.pattern.nnz:,} "
            "are not in the same places. Use them as a new tensor."
        )
    matrix.take_entries(Forms(replace(new, pattern=pattern)))


@operation
def divide_like(a: TensorOperand, like: Matrix) -> Matrix:
    a.record(f"a copy of {a} that is divided like {like.name}")
    return Matrix(Forms(routes.redistribute(a.csr(), like.forms.distribution)))


@operation
def with_terms(
    a: TensorOperand, expression: IndexExpression, function: Function, vectors: Sequence[Vector | None], dtype: DType
) -> Matrix:
    """A tensor with A's pattern, whose values are a function of the vectors' elements, and perhaps of A's values."""
    a.record(f"{expression} on {a}, with {function}, of {' and '.join(str(each and each.info) for each in vectors)}")
    return Matrix(expressions.with_terms(a.forms(), expression, function, vectors, dtype))


@operation
def rewrite(matrix: Matrix, expression: IndexExpression, function: Function, vectors: Sequence[Vector | None]) -> None:
    """Replaces a tensor's values by a function of them and of the vectors' elements."""
    if matrix.forms.is_packed and not any(vectors):
        matrix.apply(function)
        return
    matrix.worker.comm.record_call(f"apply on {matrix.name}, of {expression} with {function}")
    matrix.take_entries(expressions.with_terms(matrix.forms, expression, function, vectors, matrix.info.cut.dtype))


@operation
def contract(
    a: TensorOperand, mode: int, expression: IndexExpression, function: Function, vectors: Sequence[Vector]
) -> Vector:
    """The dense result of an expression that is written for the tensor with the dimension `mode` first.

    The tensor in that order of dimensions is kept until its values change, since an iteration asks for each mode again.
    """
    a.record(f"mttkrp of {a} in the mode {mode}, with {' and '.join(str(each.info) for each in vectors)}")
    key = (mode, a.transposed, a.conjugate)
    if (unfolded := a.matrix.unfoldings.get(key)) is None:
        unfolded = a.csr()
        others = [dimension for dimension in range(len(unfolded.pattern.shape)) if dimension != mode]
        unfolded = a.matrix.unfoldings[key] = routes.permute(unfolded, (mode, *others)) if mode else unfolded
    return expressions.row_sums(unfolded, expression, function, vectors)


@operation
def diagonal(a: TensorOperand) -> Vector:
    """The diagonal of a matrix that has no more rows than columns."""
    a.record(f"the diagonal of {a}")
    local = a.matrix.forms.entries
    if not isinstance(local, LocalShards) or local.layouts[0] != local.layouts[1] or local.cut.dtype.kind == "b":
        return _diagonal_of_csr(a.csr())
    dtype = local.cut.dtype
    with local.lock:
        found = local.diagonal(wide(dtype))
    found = found.in_order(found.kept_order)
    return found.mapped(np.conj, dtype) if a.conjugate or dtype != found.dtype else found


def _diagonal_of_csr(a: CsrMatrix) -> Vector:
    rows = a.pattern.rows
    with raise_on_all_ranks(a.worker.comm):
        result = Vector.empty(a.worker, a.pattern.distribution.rows, a.dtype)
        a.worker.launch(find_diagonal(len(rows), rows.start, a.arrays, result.array), len(rows))
    return result


@operation
def from_diagonal(vector: Vector) -> Matrix:
    """The matrix that has a vector on its diagonal, zeros included."""
    vector.worker.comm.record_call(f"diag({vector.info})")
    return Matrix(Forms(diagonal_matrix(vector.in_order(None))))


def side(matrix: Matrix, dimension: int) -> Matrix:
    """An empty square matrix whose vectors are divided as the tensor's dense operands along a dimension are."""
    cut = matrix.info.cut
    layout = Distribution(cut.shape, matrix.layouts).layout(dimension)
    return Matrix(Forms(LocalShards.empty(matrix.worker, layout, cut.dtype)))


def square_like(vector: Vector) -> Matrix:
    """An empty square matrix whose vectors are divided as this one is."""
    vector.worker.comm.record_call(f"an operator like {vector.info}")
    return Matrix(Forms(LocalShards.empty(vector.worker, vector.layout, vector.dtype)))
