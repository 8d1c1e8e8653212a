"""What multigrid needs to know of an operator whose unknowns are the nodes of polynomials in elements."""

from typing import NamedTuple, Protocol

from ust_dist.linalg.operator import LinearOperator
from ust_dist.linalg.plan import Action
from ust_dist.linalg.vector import Vector
from ust_dist.tensor.types import Array


class Transfer(Protocol):
    """The interpolation P from a lower polynomial order to a higher one.

    Both methods are collective. Their caller keeps the vectors for as long as it runs the action.
    """

    def bind_prolongation(self, coarse: Vector, fine: Vector) -> Action:
        """Binds fine += P coarse."""

    def bind_restriction(self, fine: Vector, coarse: Vector) -> Action:
        """Binds coarse = P^T fine."""


class Discretisation(NamedTuple):
    """The sizes of a high-order operator on all ranks together."""

    elements: int
    order: int


class HighOrderOperator(LinearOperator):
    """A symmetric operator that can be discretised again with a lower polynomial order. Every method is collective."""

    @property
    def discretisation(self) -> Discretisation:
        raise NotImplementedError

    def coarsened(self, order: int) -> tuple["HighOrderOperator", Transfer]:
        """The same equation on the same elements and shards with a lower order, and the interpolation from there."""
        raise NotImplementedError

    def reaction(self) -> Array:
        """The term without derivatives, which is diagonal, in this rank's rows. It is 0 in the known rows."""
        raise NotImplementedError
