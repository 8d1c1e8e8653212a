"""The kernel that tells whether a block equals its transpose, in one pass over any format that goes by rows."""

from functools import lru_cache

import numpy as np

from ust_dist.emit import ir
from ust_dist.emit.builder import Builder
from ust_dist.emit.ir import WORD, Expr
from ust_dist.emit.lowering.entries import BLOCK, each_entry, each_row
from ust_dist.emit.moves import split_mix
from ust_dist.emit.product import Nest, Product
from ust_dist.emit.walk import LevelPlace, Walk


def _words(value: Expr) -> list[Expr]:
    """Words that differ wherever two values of this type do."""
    if value.dtype.kind == "c":
        return [*_words(value.real), *_words(value.imag)]
    if value.dtype.kind in "ib":
        return [ir.cast(value, WORD)]
    return [ir.Call(WORD, "bits", (ir.cast(value, np.dtype(float)),))]


@lru_cache(maxsize=64)
def hash_asymmetry(product: Product, nest: Nest) -> ir.Kernel:
    """Returns the kernel that adds to `hashes`, for each entry, its hash less that of its mirror image.

    Each task has an element of its own. Their sum is 0 for a symmetric matrix, and for any other with odds of 2^-64.
    """
    b = Builder(BLOCK)
    walk = Walk(b, product, nest)

    def hashed(seed: Expr, words: list[Expr]) -> Expr:
        for word in words:
            seed = split_mix(b, seed + word)
        return seed

    def add_row(row: LevelPlace) -> None:
        total = b.variable("total", ir.lift(0, WORD))

        def add_entry(place: LevelPlace) -> None:
            seed = hashed(ir.lift(1, WORD), _words(b.let("value", walk.stored_value(place.position))))
            coords = [b.let("coordinate", ir.cast(walk.coordinate(place, d), WORD)) for d in (0, 1)]
            b.add(total, hashed(seed, coords) - hashed(seed, coords[::-1]))

        each_entry(walk, row, add_entry)
        b.assign(b.array("hashes", WORD)[row.position * nest.tile_size + walk.tile_number(row)], total)

    each_row(walk, add_row)
    return b.finish("hash_asymmetry", product.description("")[0], "Hashes the entries and their mirror images")
