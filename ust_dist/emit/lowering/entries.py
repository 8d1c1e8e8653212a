"""The loops over all entries of a block, for any format and on any device."""

from collections.abc import Callable
from dataclasses import replace

from ust_dist.emit.product import Nest, Operation, Product
from ust_dist.emit.steps import SCALAR
from ust_dist.emit.walk import LevelPlace, LoopStyle, Walk
from ust_dist.tensor.expressions import recover
from ust_dist.tensor.storage import VALUE_ARRAYS, Storage

BLOCK = 256

Visitor = Callable[[LevelPlace], None]


def stored_slots(storage: Storage, kind: str, *, with_values: bool) -> tuple[Product, Nest]:
    """The walk over the slots that a tensor stores, and the loops that share it out on this kind of device.

    A GPU's thread takes one row. A CPU's takes a whole slice or block of rows, which it reads in the order of storage.
    """
    product = replace(Product.of(storage, Operation(SCALAR)).halves[0], table=0)
    if not with_values:
        types = tuple(each for each in product.array_types if each[0] not in VALUE_ARRAYS)
        product = replace(product, structure=product.structure.with_plain_values(), array_types=types)
    nest = product.gathering or product.scattering
    return product, replace(nest, owned=nest.lead, tiles=()) if kind == "cpu" else nest


def each_row(walk: Walk, visit: Visitor) -> None:
    """Emits the parallel loop over the kernel's `tasks`. Each is a row, or what the nest has in its place."""
    b = walk.b
    nest = walk.nest

    def visit_if_inside(row: LevelPlace) -> None:
        with b.when(*walk.inside(row, sorted(recover(row.known)))):
            visit(row)

    with b.in_runs("item", b.scalar("tasks")) as item:
        outer = walk.enter(b.index(f"p{max(nest.lead - 1, 0)}", item // nest.tile_size))
        walk.descend(walk.in_tile(outer, item % nest.tile_size), visit_if_inside, LoopStyle(until=nest.owned))


def each_entry(walk: Walk, row: LevelPlace, visit: Visitor) -> None:
    """Emits the loops over the entries of one row, without its padding."""

    def visit_if_entry(place: LevelPlace) -> None:
        with walk.b.when(walk.is_entry(place)):
            visit(place)

    unchecked = walk.nest.overhanging.difference(recover(row.known))
    walk.descend(row, visit_if_entry, LoopStyle(unchecked, at_edge=True, rare=True))
