"""This rank's part of the Helmholtz operator: element kernels that gather from nodes and add to them."""

from dataclasses import replace
from itertools import pairwise
from operator import add

import numpy as np

from ust_dist import progress
from ust_dist.comm.failures import raise_on_all_ranks
from ust_dist.devices.base import DeviceArray
from ust_dist.elements.averaging import Nodes, lowered_coefficient
from ust_dist.elements.mesh import element_count
from ust_dist.elements.numbering import Numbering
from ust_dist.elements.shard import ElementShard, Equation
from ust_dist.elements.transfer import OrderTransfer
from ust_dist.emit.product import Operation
from ust_dist.linalg.block import DeviceBlock, Operands, bind_scaling
from ust_dist.linalg.csr.pattern import CsrMatrix
from ust_dist.linalg.halo import GhostAccumulate, GhostUpdate, Halo
from ust_dist.linalg.high_order import Discretisation, HighOrderOperator, Transfer
from ust_dist.linalg.layout import Layout
from ust_dist.linalg.local_shards import KEPT_PLANS
from ust_dist.linalg.plan import Action, Placeholder, Plan
from ust_dist.linalg.product_plan import Multiplication, ProductPlan, Stages
from ust_dist.linalg.vector import Vector
from ust_dist.linalg.worker import Worker
from ust_dist.shards import choice
from ust_dist.shards.cuts import assign_shards, even_bounds
from ust_dist.tensor.entries import Entries
from ust_dist.tensor.memory import require_memory
from ust_dist.tensor.types import Array, DType

_SETUP_BYTES = 200
"""For each point of an element, at the peak."""


class ElementOperator(HighOrderOperator):
    """This rank's elements of the Helmholtz operator, with their nodes and their halo.

    The row and the column of a Dirichlet node hold only their diagonal entry, so the matrix stays symmetric. That entry
    is rounded to a power of two. It and the mass term are applied at the nodes, where they are `extra`.
    """

    def __init__(
        self, worker: Worker, equation: Equation, shards: int, *, first_shard: tuple[int, ...] | None = None
    ) -> None:
        """`first_shard` says which ranks hold the shards, as in a Layout. By default they are spread evenly."""
        comm = worker.comm
        first_shard = first_shard or assign_shards([1] * shards, comm.size)
        elements = Layout(even_bounds(element_count(equation.mesh), shards), first_shard, comm.rank)
        own = elements.local_bounds
        with raise_on_all_ranks(comm):
            require_memory(_SETUP_BYTES * own[-1] * (equation.order + 1) ** 3, "A worker's elements", "Use more nodes.")
        self.numbering = Numbering(comm, equation.mesh, equation.order, equation.dirichlet, elements.rank_bounds)
        ends = comm.allreduce(self.numbering.first_node[list(own[1:])].tolist(), add)
        layout = Layout((0, *ends), first_shard, comm.rank)
        self.shards: list[ElementShard] = []
        with raise_on_all_ranks(comm):
            for done, run in enumerate(pairwise(own)):
                progress.report("Measuring elements", done, len(layout.shards))
                self.shards.append(ElementShard(worker, equation, self.numbering, range(*run)))
        super().__init__(worker, (layout, layout), equation.dtype)
        self._equation = equation
        self.properties["hermitian"] = True
        self.halo = Halo(worker, layout, [shard.fetched for shard in self.shards])
        self.fixed = np.concatenate([np.empty(0, bool), *(shard.fixed for shard in self.shards)])
        self.points = np.concatenate([np.empty((3, 0)), *(shard.points for shard in self.shards)], axis=1)
        self.mass, mass_term, stiffness = self._accumulate_sums().T
        whole = stiffness + mass_term
        pinned = 2 ** np.round(np.log2(np.where(whole == 0, 1, abs(whole))))
        self._diagonal: Array = np.where(self.fixed, pinned, whole).astype(self.dtype)
        self.extra = np.where(self.fixed, pinned, mass_term).astype(self.dtype)
        self.has_boundary = worker.comm.any(self.fixed.any())
        with raise_on_all_ranks(worker.comm):
            self.extras = [self._as_matrix(self.extra[a:b]) for a, b in pairwise(layout.local_bounds)]
            self.indices = [[worker.device.upload(each.index) for each in shard.groups] for shard in self.shards]
        self._plans: dict[tuple[DType, int], ProductPlan] = {}

    def _accumulate_sums(self) -> Array:
        """The shards' `sums`, with those of ghosts added to their owners'."""
        device = self.worker.device
        empty = np.empty((0, 3))
        with raise_on_all_ranks(self.worker.comm):
            own = self.vector(np.concatenate([empty, *(shard.sums[: len(shard.owned)] for shard in self.shards)]))
            accumulate = GhostAccumulate(self.halo, Operation(own.dtype), 3)
            # Ghosts come first among the fetched, since earlier shards own them.
            parts = (np.pad(s.sums[len(s.owned) :], ((0, len(s.fetched) - len(s.ghosts)), (0, 0))) for s in self.shards)
            ghosts = np.concatenate([empty, *parts])
            if len(ghosts):
                device.copy(accumulate.ghosts, device.upload(ghosts))
        plan = Plan(*accumulate.start, *accumulate.finish)
        plan.set("y", own.address)
        plan()
        summed: Array = own.download()
        return summed

    def _as_matrix(self, diagonal: Array) -> DeviceBlock:
        rows = np.flatnonzero(diagonal)
        entries = Entries((rows, rows), diagonal[rows], (len(diagonal),) * 2, is_canonical=True)
        return DeviceBlock(self.worker, choice.pack_whole(entries, self.worker.device.kind)[0])

    def product(self, x: Vector, y: Vector, *, adjoint: bool = False) -> Action:
        if (key := (x.dtype, x.columns)) not in self._plans:
            with raise_on_all_ranks(self.worker.comm):
                plan = self._bind(x, self.indices)
            if len(self._plans) == KEPT_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[key] = plan
        return Multiplication(self._plans[key], x, y)

    def _bind(self, like: Vector, indices: list[list[DeviceArray]]) -> ProductPlan:
        """Returns the plan of a product with vectors like this one.

        Half of the inner elements overlap the update of the ghosts, and half their accumulation. The operator is real,
        so a complex column counts as two.
        """
        dtype = np.finfo(like.dtype).dtype
        columns = like.columns * (2 if like.dtype.kind == "c" else 1)
        operation = Operation(dtype, many_columns=columns > 1)
        update = GhostUpdate(self.halo, dtype, columns)
        accumulate = GhostAccumulate(self.halo, operation, columns)
        stages = Stages()
        ghosts = self.halo.shard_starts[-1] * columns
        stages.late_partials += bind_scaling(self.worker, operation, accumulate.ghosts, ghosts, beta=0)
        inner: list[Action] = []
        for number, (shard, extra) in enumerate(zip(self.shards, self.extras, strict=True)):
            offset = self.layouts[0].local_bounds[number] * columns * dtype.itemsize
            x, y = (Placeholder(name, len(shard.owned) * columns, offset) for name in ("x", "y"))
            if shard.owned:
                stages.own += extra.bind(extra.kernels.product(operation, columns), Operands(x, y))
            for shard_group, index in zip(shard.groups, indices[number], strict=True):
                u, w = (update.shard_ghosts[number], accumulate.shard_ghosts[number]) if shard_group.outer else (x, y)
                launches = shard_group.group.bind_all(dtype, columns, u=u, w=w, index=index)
                (stages.late_partials if shard_group.outer else inner).extend(launches)
        stages.own += inner[: len(inner) // 2]
        stages.rest += inner[len(inner) // 2 :]
        geometry = sum(each.nbytes for shard in self.shards for g in shard.groups for each in g.group.host.values())
        return ProductPlan(stages.around(update, accumulate), geometry + 2 * like.type.nbytes)

    def forget_plans(self) -> None:
        self._plans.clear()

    def lift_boundary(self, boundary: Array) -> Array:
        """What values on the Dirichlet boundary, and zeros elsewhere, add to the right-hand side."""
        with self.lock:
            with raise_on_all_ranks(self.worker.comm):
                x = self.vector(boundary)
                upload = self.worker.device.upload
                y = x.like(x.dtype)
                indices = [[upload(np.maximum(g.index, ~g.index)) for g in s.groups] for s in self.shards]
                plan = self._bind(x, indices)
            plan.multiply(x, y)
            found: Array = np.where(self.fixed, self.extra * boundary.T, -y.download().T).T
            return found

    def diagonal(self) -> Array:
        return self._diagonal

    def known_rows(self) -> Array | None:
        return self.fixed if self.has_boundary else None

    @property
    def discretisation(self) -> Discretisation:
        return Discretisation(element_count(self._equation.mesh), self._equation.order)

    def coarsened(self, order: int) -> tuple[HighOrderOperator, Transfer]:
        layout = self.layouts[0]
        ghosts = np.unique(np.concatenate([np.empty(0, np.int64), *(shard.ghosts for shard in self.shards)]))
        nodes = Nodes(self.worker, layout, self.numbering, self.points, ghosts[ghosts < layout.local.start])
        h1 = lowered_coefficient(self._equation.h1, "h1", nodes, order)
        h2 = lowered_coefficient(self._equation.h2, "h2", nodes, order)
        equation = replace(self._equation, order=order, h1=h1, h2=h2)
        coarse = ElementOperator(self.worker, equation, len(layout.bounds) - 1, first_shard=layout.first_shard)
        return coarse, OrderTransfer(self.worker, self.numbering, coarse.numbering, coarse.layouts[0])

    def reaction(self) -> Array:
        return np.where(self.fixed, 0, self.extra)

    def entries(self, user: str) -> CsrMatrix:
        from ust_dist.elements.assembly import assemble

        return assemble(self.worker, self.layouts[0], self.numbering, self.shards, self.extra)
