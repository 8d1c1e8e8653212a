"""A matrix as one triangle and its mirror images. Values are compared by their bits, so nothing is lost."""

from dataclasses import replace

import numpy as np

from ust_dist.errors import FormatError
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.types import Array, bits

IMAGE_ARRAYS = ("corrections", "images")
CORRECTED_TYPES = (np.dtype(np.float32), np.dtype(np.float64))
MOST_CORRECTION = 127
"""In units of the last place."""


def same_bits(one: Array, other: Array) -> bool:
    return np.array_equal(bits(one), bits(other))


def upper_triangle(entries: Entries, *, only_pattern: bool) -> tuple[Entries, Array]:
    """Returns the upper triangle with the diagonal, and the value of each of those entries' mirror images.

    Raises FormatError unless the pattern is symmetric, and without `only_pattern` the values too.
    """
    if entries.shape[0] == entries.shape[1]:
        row, column = entries.coords
        upper = entries.take(row <= column).canonical()
        lower = Entries((column, row), entries.values, entries.shape).take(row >= column).canonical()
        is_mirrored = all(map(np.array_equal, upper.coords, lower.coords))
        if is_mirrored and (only_pattern or same_bits(upper.values, lower.values)):
            return upper, lower.values
    if only_pattern:
        raise FormatError("The pattern of the matrix is not that of its transpose. Leave out `symmetric: pattern`.")
    raise FormatError("The matrix does not equal its transpose to the last bit. Leave out `symmetric`.")


def expand_triangle(triangle: Entries, images: Array | None = None) -> Entries:
    """The triangle's entries, and then the mirror image of each that lies off the diagonal.

    `images` has a value for the mirror image of each entry, if those differ from its own.
    """
    row, column = triangle.coords
    mirrored = Entries((column, row), triangle.values, triangle.shape)
    mirrored = mirrored if images is None else replace(mirrored, values=images)
    return Entries.concatenate([triangle, mirrored.take(row != column)], triangle.shape, triangle.values.dtype)


def _words(values: Array) -> Array:
    return values.view(f"i{values.itemsize}")


def is_correctable(values: Array, images: Array) -> Array:
    """Marks the images that a correction can reach from their values."""
    if values.dtype not in CORRECTED_TYPES:
        return np.asarray(bits(values) == bits(images))
    difference = _words(images) - _words(values)
    return (difference >= -MOST_CORRECTION) & (difference <= MOST_CORRECTION)


def image_arrays(values: Array, images: Array) -> dict[str, Array]:
    """The smallest arrays from which the images can be had again, given the values."""
    if same_bits(values, images):
        return {}
    if is_correctable(values, images).all():
        return {"corrections": (_words(images) - _words(values)).astype(np.int8)}
    return {"images": images}


def corrected(values: Array, corrections: Array) -> Array:
    """The values with the corrections added to their bits."""
    images: Array = (_words(values) + corrections).view(values.dtype)
    return images
