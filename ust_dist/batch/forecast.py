"""What a job will need of each worker, and how a product's time would fall with more of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from ust_dist.batch import memory, sizes
from ust_dist.batch.job import Task
from ust_dist.batch.keys import KeyRole
from ust_dist.batch.memory import WorkerLoad, operand_shape, store_loads
from ust_dist.batch.resources import Profile, ResourceRequest, parse_size
from ust_dist.batch.script import BatchJob
from ust_dist.errors import Error
from ust_dist.shards.manifest import Manifest, read_manifest
from ust_dist.shards.sources import is_store
from ust_dist.tensor.wording import counted, dimensions, in_bytes

_PRODUCTS = ("matmul", "solve", "eigsh", "svd")
_SIZE_KEYS = (
    "format",
    "shards",
    "memory",
    "transpose",
    "method",
    "precond",
    "subdomain",
    "restart",
    "damp",
    "k",
    "which",
    "box",
    "order",
)
"""Besides its inputs, these decide a task's memory. Tasks of a sweep that agree in them share a forecast."""
_BYTES_PER_ELEMENT_POINT = 200
_MULTIGRID_BYTES_PER_POINT = 120
_MULTIGRID_BYTES_PER_ELEMENT = 1200
"""Together, what CG with p-multigrid adds to the set-up's peak, as measured on deformed elements of orders 1 to 15."""
_MARGIN = 2
_MARGIN_PER_WORKER = 256 << 20
"""For the compiler, MPI's buffers, or Dask's second process."""


@dataclass
class _TaskForecast:
    """The lines about one task, and the most bytes that a node needs for it. Those are None if a part is unknown."""

    lines: list[str] = field(default_factory=list)
    node_bytes: int | None = None


def forecast(
    batches: Sequence[BatchJob], due: Sequence[Task], profile: Profile, node_memory: Callable[[BatchJob], int | None]
) -> tuple[list[str], list[BatchJob]]:
    """The lines of a job's forecast, and its batches with the memory that they are to ask for.

    `due` are the tasks that will run, and `node_memory` gives the bytes that a batch's nodes have, if known. A warning
    starts with "warning:".
    """
    forecaster = _Forecaster(batches, due, profile)
    lines: list[str] = []
    asked: dict[str, int | None] = {}
    for batch in batches:
        if batch.stage in asked:
            continue
        found = [forecaster.of(task) for step in batch.steps for task in _distinct(step.tasks)]
        lines += (line for each in found for line in each.lines)
        asked[batch.stage] = None
        if batch.request.memory or not profile.leaves_memory_open:
            continue
        needs = [each.node_bytes for each in found if each.node_bytes]
        if len(needs) < len(found):
            lines.append(f"The job {batch.stage} gets Slurm's default memory. If that is little, give memory_per_node.")
            continue
        wanted = _MARGIN * max(needs) + _MARGIN_PER_WORKER * batch.request.per_node
        limits = (node_memory(batch), memory.node_limit(batch.request, profile))
        fits = all(wanted < limit for limit in limits if limit)
        asked[batch.stage] = wanted if fits else 0
        amount = f"{in_bytes(wanted)} on each node, which has a margin" if fits else "all the memory of its nodes"
        lines.append(f"The job {batch.stage} asks for {amount}.")
    return lines, [replace(batch, forecast_memory=asked[batch.stage]) for batch in batches]


def _distinct(tasks: Sequence[Task]) -> list[Task]:
    """The first of each group of tasks that need the same memory."""
    found: dict[str, Task] = {}
    for task in tasks:
        inputs = [task.arguments[key.parameter] for key in task.keys if KeyRole.READS in key.notes]
        found.setdefault(repr([inputs, *map(task.arguments.get, _SIZE_KEYS)]), task)
    return list(found.values())


def _source_of(task: Task) -> str:
    """The tensor that a task reads, which is its command's first argument."""
    return str(task.arguments[task.keys[0].parameter])


class _Forecaster:
    """The maker of the forecasts for one job's tasks. It follows each input back to what exists now."""

    def __init__(self, batches: Sequence[BatchJob], due: Sequence[Task], profile: Profile) -> None:
        self._requests = {step.name: batch.request for batch in batches for step in batch.steps}
        self._writers = {str(path): task for task in due for path in task.paths(KeyRole.WRITES)}
        self._profile = profile
        self._tensor_size = cache(sizes.tensor_size)

    def of(self, task: Task) -> _TaskForecast:
        request = self._requests[task.step]
        with_gpu = f", with {counted(request.gpus_per_node, 'GPU')} on each node" if request.gpu else ""
        found = _TaskForecast([f"Step {task.title!r}: {request.nodes} x {request.per_node} workers{with_gpu}"])
        found.lines += _shape_warnings(request, self._profile)
        try:
            if task.command == "script":
                found.lines.append("  Only the script knows how much memory it needs.")
            elif task.command == "helmholtz":
                found.lines += self._elements(task, request)
            else:
                self._add_tensor(found, task, request)
        except Error as error:
            found.lines.append(f"warning: The step {task.title!r} will fail: {error}")
        return found

    def _writer_of(self, source: str) -> Task | None:
        """The task that will write a file, or a folder that holds it."""
        names = (source, *map(str, Path(source).parents))
        return next((self._writers[name] for name in names if name in self._writers), None)

    def _elements(self, task: Task, request: ResourceRequest) -> Iterator[str]:
        mesh = task.arguments["mesh"]
        if mesh and (maker := self._writer_of(str(mesh))) and not mesh.exists():
            yield f"  The size of its mesh is known once the step {maker.step!r} has run."
            return
        elements = sizes.element_count(mesh, task.arguments["box"])
        own_elements = -(-elements // request.workers)
        own_points = own_elements * (task.arguments["order"] + 1) ** 3
        need = memory.PROCESS_BYTES + _BYTES_PER_ELEMENT_POINT * own_points
        yield f"  To set up {counted(elements, 'element')}, a worker takes about {in_bytes(need)}."
        multigrid = _MULTIGRID_BYTES_PER_POINT * own_points + _MULTIGRID_BYTES_PER_ELEMENT * own_elements
        precond = task.arguments["precond"]
        if precond == "amg":
            yield f"  Multigrid and CG's vectors take about {in_bytes(multigrid)} more."
            need += 0 if request.gpu else multigrid
        elif precond == "auto":
            yield "  The vectors come on top of that."
            yield f"  If auto moves on to multigrid, it and CG's vectors take about {in_bytes(multigrid)} more."
        else:
            yield "  The vectors and the preconditioner come on top of that."
        node = need * request.per_node
        yield from memory.node_lines(node, request, self._profile)
        limit = memory.node_limit(request, self._profile)
        if precond == "auto" and limit and not request.gpu and node <= limit < node + request.per_node * multigrid:
            yield f'warning: Multigrid will not fit into a node\'s {in_bytes(limit)}. Add nodes, or precond = "jacobi".'

    def _first_reader(self, task: Task) -> Task:
        """The task that reads the original of this one's tensor, which steps may since have cut or exported."""
        while (writer := self._writers.get(_source_of(task))) and writer.command in ("partition", "export"):
            task = writer
        return task

    def _add_tensor(self, found: _TaskForecast, task: Task, request: ResourceRequest) -> None:
        source = _source_of(task)
        writer = self._writers.get(source)
        cutter = writer if writer and writer.command == "partition" else None
        shards = task.arguments.get("shards") or (cutter and cutter.arguments["shards"])
        if cutter and not shards and (made := self._requests[cutter.step].workers) < request.workers:
            found.lines.append(
                f"warning: Step {cutter.step!r} makes {counted(made, 'shard')} unless memory needs more, but "
                f"{request.workers} workers will share the store. Give it shards = {request.workers}, or a multiple."
            )
        reader = self._first_reader(task)
        origin = _source_of(reader)
        if maker := self._writer_of(origin):
            found.lines.append(f"  The size of its matrix is known once the step {maker.step!r} has run.")
            return
        known = self._tensor_size(origin, sizes.hints_of(reader.arguments))
        doubts = list(memory.left_out(task))
        named = (cutter or task).arguments.get("format")
        if named not in (None, "auto", "csr"):
            doubts.append(f"That is for CSR. The format {named} may need far more, if it pads the rows.")
        if known.guessed:
            doubts.append(f"That is a rough guess from the bytes of {origin!r}, which is too large to read here.")
        else:
            found.lines += _operand_warnings(task, known.shape)
        manifest = read_manifest(Path(source)) if not writer and is_store(Path(source)) else None
        if task.command == "export":
            doubts.append("That is for the whole matrix. From a store, all formats but .npz are written in pieces.")
        if manifest and task.command in _PRODUCTS:
            loads = store_loads(manifest, request.workers)
        else:
            loads = memory.even_loads(known, shards or request.workers, request.workers)
            found.lines.append(
                "  Estimated from the size of the matrix, as CSR cut evenly. The halos are known once the store exists."
            )
        cuts_itself = task.command not in _PRODUCTS or not (manifest or cutter)
        packs = memory.packed_entries(task, source, known, loads) if cuts_itself else [0] * len(loads)
        estimate = memory.estimate(task, known, loads, packs, request)
        found.lines += memory.worker_table(estimate, request)
        found.lines += (f"  {doubt}" for doubt in doubts)
        if task.command != "export":
            found.lines += memory.fit_lines(estimate, request, self._profile)
        if manifest and task.command in _PRODUCTS:
            found.lines += _prediction(manifest, request, self._profile)
        if not doubts and not task.arguments["scheduler"]:
            found.node_bytes = estimate.peak_per_node(request)


def _shape_warnings(request: ResourceRequest, profile: Profile) -> Iterator[str]:
    if not request.cpus and not request.gpu:
        yield "  Slurm may give each worker one core. For more, set cpus_per_worker, or the profile's cpus_per_node."
    limits = [
        (request.gpus_per_node, profile.gpus_per_node, "GPUs"),
        (request.per_node * (request.cpus or 1), profile.cpus_per_node, "CPUs"),
        ((request.memory or 0) >> 20, profile.memory_per_node and parse_size(profile.memory_per_node) >> 20, "MiB"),
    ]
    for asked, limit, what in limits:
        if isinstance(limit, int) and asked > limit:
            yield f"warning: It will not fit: it asks for {asked:,} {what} on a node, and a node has {limit:,}."


def _operand_warnings(task: Task, shape: tuple[int, ...]) -> Iterator[str]:
    given = operand_shape(task)
    along_rows = task.command == "solve" or task.arguments.get("transpose")
    if given and len(shape) == 2 and given[0] != shape[0 if along_rows else 1]:
        yield f"warning: It will fail: the matrix is {dimensions(shape)}, but its dense operand has {given[0]:,} rows."


def product_seconds(
    load: WorkerLoad, itemsize: int, *, memory_bandwidth: float, network_bandwidth: float, latency: float
) -> float:
    """One worker's time for a product with a vector, whose halo overlaps the arithmetic. Rates are bytes a second."""
    arithmetic = (load.matrix_bytes + 2 * load.rows * itemsize) / memory_bandwidth
    transfer = latency + load.halo * itemsize / network_bandwidth if load.halo else 0
    return max(arithmetic, transfer)


def _prediction(manifest: Manifest, request: ResourceRequest, profile: Profile) -> Iterator[str]:
    bandwidth = profile.gpu_bandwidth if request.gpu else profile.node_bandwidth / request.per_node
    itemsize = manifest.cut.dtype.itemsize
    network = profile.network_bandwidth / request.per_node

    seconds = partial(
        product_seconds,
        itemsize=itemsize,
        memory_bandwidth=bandwidth * 1e9,
        network_bandwidth=network * 1e9,
        latency=profile.network_latency * 1e-6,
    )
    yield "  A prediction, not a measurement, of the time of one product with a vector:"
    for workers in (request.workers << doubled for doubled in range(5)):
        if workers == request.workers or workers // 2 < manifest.cut.shards:
            yield f"  {workers:>6} workers  {max(map(seconds, store_loads(manifest, workers))) * 1e3:.3g} ms"
    yield f"  Model: the slowest worker's bytes at {bandwidth:.4g} GB/s or, if that takes longer, its halo at"
    yield f"  {network:.4g} GB/s with {profile.network_latency:g} us of latency."
    yield f"  More workers than the {manifest.cut.shards} shards gain nothing."
