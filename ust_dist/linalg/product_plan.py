"""The plan of a product. Stored matrices, lazy products and spectral elements all arrange their launches with it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from ust_dist import timing
from ust_dist.devices.base import DeviceArray
from ust_dist.emit.product import Operation
from ust_dist.linalg.block import DenseOperand, DeviceBlock, Factor, Operands, bind_scaling
from ust_dist.linalg.halo import GhostAccumulate, GhostUpdate
from ust_dist.linalg.plan import Action, Plan
from ust_dist.linalg.vector import Vector
from ust_dist.linalg.worker import Worker
from ust_dist.shards.shard import Shard


@dataclass
class Stages:
    """The launches of a product, grouped by what they need from other ranks and what they give to them."""

    early_partials: list[Action] = field(default_factory=list)
    """They read own rows of x, and write partial results for ghost rows."""
    own: list[Action] = field(default_factory=list)
    """They overlap the update of the ghosts."""
    late_partials: list[Action] = field(default_factory=list)
    """They read ghost rows of x, and write partial results for ghost rows."""
    rest: list[Action] = field(default_factory=list)
    """They overlap the accumulation of the partial results."""

    def in_order(self) -> list[Action]:
        return [*self.early_partials, *self.own, *self.late_partials, *self.rest]

    def around(self, update: GhostUpdate | None, accumulate: GhostAccumulate) -> list[Action]:
        """The launches with the halo's transfers between them, so that each transfer overlaps what it can."""
        if update and (update.start or update.finish):
            before = [*update.start, *self.early_partials, *self.own, *update.finish, *self.late_partials]
            return [*before, *accumulate.start, *self.rest, *accumulate.finish]
        partials = [*self.early_partials, *self.late_partials]
        return [*partials, *accumulate.start, *self.own, *self.rest, *accumulate.finish]


@dataclass(frozen=True)
class ShardOperands:
    """The arrays and factors of one shard's product. Each pair has the shard's own rows, and then its ghost rows."""

    x: tuple[DenseOperand, DenseOperand]
    y: tuple[DenseOperand, DenseOperand]
    alpha: Factor
    beta: Factor
    result_size: int
    """The elements of the shard's own rows of y."""


class ShardProduct:
    """The products of one shard's blocks, in the order in which they run."""

    def __init__(self, shard: Shard, blocks: Sequence[DeviceBlock], operation: Operation, columns: int) -> None:
        self._operation = operation
        result_axis = int(operation.expression.is_transposed)
        sides = [(block.ghost[result_axis], block.ghost[1 - result_axis]) for block in shard.blocks]
        self._products = []
        for (ghost_y, ghost_x), block in sorted(zip(sides, blocks, strict=True), key=_stage_order):
            asked = operation.followed_by(None) if ghost_y else operation
            self._products.append((ghost_y, ghost_x, block, block.kernels.product(asked, columns)))
        self.dots = sum(product.dots or 0 for *_, product in self._products)
        """How many terms of an inner product it writes."""
        self.has_all_dots = all(product.dots is not None for *_, product in self._products)

    def bind(self, worker: Worker, stages: Stages, operands: ShardOperands, dots: DeviceArray | None = None) -> None:
        """Adds its launches to the stages. The first block that writes an array applies beta, and later ones add."""
        written: set[bool] = set()
        first_dot = 0
        for ghost_y, ghost_x, block, product in self._products:
            alpha, beta = (1, 0) if ghost_y else (operands.alpha, operands.beta)
            terms = None if dots is None else dots[first_dot : first_dot + (product.dots or 0)]
            first_dot += product.dots or 0
            x = operands.x[ghost_x]
            y = operands.y[ghost_y]
            launches = block.bind(
                product, Operands(x, y, alpha, 1 if ghost_y in written else beta, operands.x[0], terms)
            )
            written.add(ghost_y)
            if ghost_y:
                (stages.late_partials if ghost_x else stages.early_partials).extend(launches)
            else:
                (stages.rest if ghost_x else stages.own).extend(launches)
        if False not in written:
            stages.own += bind_scaling(worker, self._operation, operands.y[0], operands.result_size, operands.beta)


def _stage_order(entry: tuple[tuple[bool, bool], DeviceBlock]) -> tuple[bool, bool, bool]:
    """A triangle adds to y, so it follows its diagonal, which saves a pass that would only prepare y."""
    (ghost_y, ghost_x), block = entry
    return ghost_x, not ghost_y, block.storage.structure.only_pattern


@dataclass(frozen=True)
class DotTerms:
    """The terms of x . A x, which a product has summed on its way. Those of shard s start at first[s]."""

    terms: DeviceArray
    first: DeviceArray


class ProductPlan(Plan):
    """A plan for y = alpha * op(A) x + beta * y, whose placeholders have those names."""

    def __init__(self, actions: Sequence[Action], size: int, dots: DotTerms | None = None) -> None:
        super().__init__(*actions, kind=timing.PRODUCTS, size=size)
        self.dots = dots
        self._x = self._y = -1
        self._alpha: complex | None = None
        self._beta: complex | None = None

    def multiply(self, x: Vector, y: Vector, alpha: complex = 1, beta: complex = 0) -> None:
        """Collective. x and y must not overlap. Only the arguments that have changed are set again."""
        if x.address != self._x:
            self._x = -1
            self.set("x", x.address)
            self._x = x.address
        if y.address != self._y:
            self._y = -1
            self.set("y", y.address)
            self._y = y.address
        if alpha is not self._alpha or beta is not self._beta:
            self._alpha = None
            self.set("alpha", alpha)
            self.set("beta", beta)
            self._alpha = alpha
            self._beta = beta
        self.run()


class Multiplication(Action):
    """A product plan with its vectors, as one action. A step that follows it can take x . A x from `dots`."""

    def __init__(self, plan: ProductPlan, x: Vector, y: Vector) -> None:
        self.dots = plan.dots
        self.needs_host = plan.needs_host
        self.run = partial(plan.multiply, x, y)
