"""The rules that combine entries with the same coordinates.

With no rule (None), duplicates are summed, as the assembly of a matrix needs, and the result is marked as
`summed_by_default`. The mark stays with the entries, so that shortest paths can refuse parallel edges that were summed.
"""

from collections.abc import Callable

import numpy as np

from ust_dist.errors import InputError
from ust_dist.tensor.types import Array, wide

RULES = ("sum", "min", "max", "error")
CHOICES = '`duplicates="sum"`, `duplicates="min"` or `duplicates="max"`'


class DuplicateEntry(InputError):
    """The error for an entry that is listed more than once, under the rule "error".

    `place` holds its coordinates, if they are known.
    """

    def __init__(self, message: str, place: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.place = place


def check_rule(rule: object) -> None:
    """Refuses what is neither a rule nor None."""
    if rule is not None and not (isinstance(rule, str) and rule in RULES):
        raise InputError(f"`duplicates=` must be one of {', '.join(RULES)}, not {rule!r}.")


def check_rule_for_summed(rule: str | None, name: str = "The tensor") -> None:
    """Refuses a rule that needs the single entries, for a tensor whose duplicates have been summed."""
    if rule not in (None, "sum"):
        raise InputError(
            f"{name} was made from entries with duplicates, and holds only their sums. Make it again from those "
            f'entries with `duplicates="{rule}"`, or accept the sums with `duplicates="sum"`.'
        )


def combine(values: Array, first: Array, rule: str | None, coordinates: Callable[[int], tuple[int, ...]]) -> Array:
    """Returns one value for each run of equal coordinates in sorted entries. The runs start at the indices `first`.

    `coordinates` gives those of the entry with some index, for a message.
    """
    dtype = values.dtype

    def place(runs: Array) -> tuple[int, ...]:
        return coordinates(int(first[runs.argmax()]))

    if rule == "error":
        repeated = place(np.diff(first, append=len(values)) > 1)
        message = f"The entry at {repeated}, counted from 0, is listed more than once. Give {CHOICES}."
        raise DuplicateEntry(message, repeated)
    if rule in ("min", "max") and dtype.kind == "c":
        raise InputError(f'Complex values have no order, so their duplicates have no {rule}. Give `duplicates="sum"`.')
    ufunc = np.minimum if rule == "min" else np.maximum if rule == "max" else np.add
    combined: Array = ufunc.reduceat(values.astype(wide(dtype), copy=False), first, dtype=wide(dtype))
    combined = combined.astype(dtype, copy=False)
    if ufunc is np.add and dtype.kind == "i":
        wrapped = abs(np.add.reduceat(values, first, dtype=float) - combined) > np.iinfo(dtype).max
        if wrapped.any():
            raise InputError(
                f"The duplicates at {place(wrapped)}, counted from 0, add up to more than {dtype} holds. "
                'Convert the values to floating point. For a text or Parquet file, `field="real"` does that, '
                "and for a dataframe dtype=float."
            )
    return combined
