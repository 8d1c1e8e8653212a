"""Interpolation between two polynomial orders in each element, and its transpose, as tensor products.

An element is a stack of square slices. One kernel works across the slices, and the others within each. So a thread
keeps less than two slices, and every result has one writer.
"""

from typing import NamedTuple

from ust_dist.emit.csr.common import Array
from ust_dist.emit.frontend import cast, kernel, local_array, parallel


class Interpolation(NamedTuple):
    """A small dense matrix, stored by rows. Its shape is given as ranges, which fixes it in the kernel."""

    weights: Array
    rows: range
    columns: range


class OwnedNodes(NamedTuple):
    """The run of nodes that each element owns."""

    first: Array
    offset: Array
    """For each point of an element, the place of its node in the run, or -1 if another element owns that."""


@kernel
def across_slices(count: int, matrix: Interpolation, width: int, x: Array, y: Array) -> None:
    """Applies the matrix across each element's slices, which have `width` values each."""
    for item in parallel(count):
        element = item // len(matrix.rows)
        row = item % len(matrix.rows)
        weights = [matrix.weights[row * len(matrix.columns) + k] for k in matrix.columns]
        first = element * len(matrix.columns) * width
        for n in range(width):
            total = cast(0, y.dtype)
            for k in matrix.columns:
                total += weights[k] * x[first + k * width + n]
            y[item * width + n] = total


@kernel
def prolong_slices(
    count: int, matrix: Interpolation, nodes: OwnedNodes, fields: int | None, slices: Array, y: Array
) -> None:
    """Interpolates within each slice, and adds the result to the nodes that its element owns."""
    fine = len(matrix.rows)
    coarse = len(matrix.columns)
    stride = 1 if fields is None else fields
    for item in parallel(count):
        lines = local_array(y.dtype, coarse * fine)
        number = item // stride
        field = item % stride
        first = nodes.first[number // fine]
        for b in range(coarse):
            for i in range(fine):
                total = cast(0, y.dtype)
                for a in matrix.columns:
                    total += (
                        matrix.weights[i * coarse + a] * slices[((number * coarse + b) * coarse + a) * stride + field]
                    )
                lines[b * fine + i] = total
        for j in range(fine):
            for i in range(fine):
                offset = nodes.offset[(number * fine + j) * fine + i]
                if offset >= 0:
                    value = cast(0, y.dtype)
                    for b in matrix.columns:
                        value += matrix.weights[j * coarse + b] * lines[b * fine + i]
                    y[(first + offset) * stride + field] += value


@kernel
def restrict_slices(
    count: int, matrix: Interpolation, nodes: OwnedNodes, fields: int | None, x: Array, slices: Array
) -> None:
    """Applies the transposed interpolation within each slice, to the nodes that its element owns."""
    fine = len(matrix.rows)
    coarse = len(matrix.columns)
    stride = 1 if fields is None else fields
    for item in parallel(count):
        values = local_array(x.dtype, fine * fine)
        line = local_array(x.dtype, fine)
        number = item // stride
        field = item % stride
        first = nodes.first[number // fine]
        for n in range(fine * fine):
            offset = nodes.offset[number * fine * fine + n]
            values[n] = x[(first + offset) * stride + field] if offset >= 0 else 0
        for b in range(coarse):
            for i in range(fine):
                total = cast(0, x.dtype)
                for j in matrix.rows:
                    total += matrix.weights[j * coarse + b] * values[j * fine + i]
                line[i] = total
            for a in range(coarse):
                value = cast(0, x.dtype)
                for i in matrix.rows:
                    value += matrix.weights[i * coarse + a] * line[i]
                slices[((number * coarse + b) * coarse + a) * stride + field] = value
