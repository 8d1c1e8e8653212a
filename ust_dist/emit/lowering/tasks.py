"""CPU products: a task is a run of what the nest shares out, from task_start[task] to task_stop[task]."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from ust_dist.emit import ir, steps
from ust_dist.emit.builder import Builder
from ust_dist.emit.ir import INDEX, Expr
from ust_dist.emit.lowering.padding import NanDetector, count_nonfinite_parts, marked_tasks, mend_tile, scan_operand
from ust_dist.emit.lowering.pairs import sum_in_pairs
from ust_dist.emit.lowering.triangles import BlockRow
from ust_dist.emit.product import Nest, Product
from ust_dist.emit.schedules import Colours, Tasks
from ust_dist.emit.steps import SCALAR
from ust_dist.emit.terms import StoreFunction, Terms
from ust_dist.emit.walk import LevelPlace, LoopStyle, Walk

_BAND_AHEAD = 256
_SLOTS_AHEAD = 128
_LEAST_PREFETCHED_LINES = 4


@contextmanager
def _each_item(b: Builder, nest: Nest, task: Expr) -> Iterator[Expr]:
    start, stop = b.array("task_start", INDEX), b.array("task_stop", INDEX)
    with b.loop(f"p{nest.lead - 1}" if nest.lead else "item", start[task], stop[task]) as item:
        yield item


@contextmanager
def _dot_of_task(b: Builder, product: Product, size: int, task: Expr) -> Iterator[ir.Buffer | None]:
    """Yields a sum for each row of a tile, if the operation has an inner product."""
    if not product.operation.expression.then:
        yield None
        return
    dot = b.allocate("dot", SCALAR, size)
    with b.loop("n", 0, size, role="lanes") as n:
        b.assign(dot[n], 0)
    yield dot
    with b.loop("n", 1, size) as n:
        b.add(dot[0], dot[n])
    b.assign(b.array("dots", SCALAR)[task], dot[0])


def _columns(b: Builder, product: Product, columns: int) -> AbstractContextManager[Expr]:
    """Yields the first of the `columns` columns of X that are taken together."""
    span = (b.scalar("first_column"), b.scalar("last_column")) if product.operation.many_columns else (0, 1)
    return b.loop("column", span[0], span[1], columns)


def _halves(b: Builder, product: Product, nest_of: Callable[[Product], Nest]) -> list[Terms]:
    walks = [Walk(b, half, nest_of(half)) for half in product.halves]
    if product.table:
        walks[0].hold_table()
    for walk in walks:
        walk.buffers = walks[0].buffers
    return [Terms(walk) for walk in walks]


def gather(product: Product, schedule: Tasks) -> ir.Kernel:
    b = Builder()
    columns = schedule.columns
    halves = _halves(b, product, lambda half: half.tiled(schedule.rows))
    terms = halves[0]
    walk = halves[0].walk
    nest = halves[0].walk.nest
    # The items of a banded matrix are its tiles of rows, in their order.
    numbered = nest.located or (nest.lead == nest.owned == 1 and walk.levels[0].full)
    banded = product.structure.distances is not None and nest.tile_size > 1 and numbered

    def sum_half(half: Terms, rows: LevelPlace, acc: ir.Buffer, column: Expr, guarded: bool) -> None:
        def visit(place: LevelPlace) -> None:
            with half.of(place) as term, b.loop("k", 0, columns, role="lanes") as k:
                half.add(acc[half.walk.tile_number(place) * columns + k], term(column + k))

        # Rows past the end of y are summed like the others and dropped at the store, unless they index something.
        unchecked = half.walk.nest.overhanging if guarded else frozenset()
        if product.operation.expression.operands and not nest.located:
            unchecked &= set(product.source)
        half.walk.descend(rows, visit, LoopStyle(unchecked, prefetch=schedule.prefetch, vectorise=columns == 1))

    def finish_tile(rows: LevelPlace, acc: ir.Buffer, column: Expr, guarded: bool) -> None:
        if detector:
            detector.add(acc)
        _store_tile(terms, rows, acc, dot, column, schedule, guarded)

    def sum_item(item: Expr, guarded: bool) -> None:
        def sum_tile(rows: LevelPlace) -> None:
            if banded and schedule.prefetch:
                _prefetch_band(terms, item * nest.tile_size, nest.tile_size, column, schedule)
            acc = terms.sums(nest.tile_size * columns, "lanes")
            sum_half(terms, rows, acc, column, guarded)
            for mirror in halves[1:]:
                b.comment("The mirror image of the stored triangle")
                sum_half(mirror, mirror.walk.enter(item), acc, column, guarded)
            finish_tile(rows, acc, column, guarded)

        def sum_rows(rows: LevelPlace) -> None:
            with b.loop("within", 0, nest.tile_size) as within:
                if banded and schedule.prefetch:
                    _prefetch_band(terms, item * nest.tile_size + within, 1, column, schedule)
                _sum_row(terms, walk.in_tile(rows, within), column, schedule, detector, guarded)

        outer = walk.enter(item)
        with _columns(b, product, columns) as column:
            walk.descend(outer, sum_rows if schedule.by_row else sum_tile, LoopStyle(until=nest.owned))

    with (
        b.loop("task", 0, b.scalar("tasks"), role="uneven" if schedule.uneven else "no_wait") as task,
        _dot_of_task(b, product, nest.tile_size, task) as dot,
    ):
        sums = columns if schedule.by_row else nest.tile_size * columns
        detector = NanDetector(terms, sums) if terms.has_hidden_padding else None
        if banded and nest.overhanging & set(product.source):
            _along_band(walk, task, partial(sum_item, guarded=True), partial(sum_item, guarded=False))
        elif schedule.paired:
            sum_in_pairs(terms, task, schedule.prefetch, partial(finish_tile, column=ir.lift(0), guarded=True))
        else:
            with _each_item(b, nest, task) as item:
                sum_item(item, guarded=True)
        if detector:
            detector.note(task)
        if schedule.streamed:
            b.emit(ir.Fence())
    if terms.has_hidden_padding:
        _mend(b, product, schedule)
    return b.finish("product", *product.description(schedule))


def _sum_row(
    terms: Terms, row: LevelPlace, column: Expr, schedule: Tasks, detector: NanDetector | None, guarded: bool
) -> None:
    """Sums and stores one row of a slice."""
    b = terms.b
    walk = terms.walk

    def visit(place: LevelPlace) -> None:
        if schedule.streamed:
            _prefetch_operand(terms, place, column, schedule.columns)
        with terms.of(place) as term, b.loop("k", 0, schedule.columns, role="lanes") as k:
            terms.add(acc[k], term(column + k))

    def write(finish: StoreFunction) -> None:
        with b.loop("k", 0, schedule.columns, role="lanes") as k:
            finish(terms.y[start + column + k], acc[k])

    with b.when(*walk.inside(row, walk.product.output) if guarded else ()):
        acc = terms.sums(schedule.columns, "lanes")
        unchecked = walk.nest.overhanging.difference(walk.product.output) if guarded else frozenset()
        walk.descend(row, visit, LoopStyle(unchecked, prefetch=schedule.prefetch))
        if detector:
            detector.add(acc)
        start = terms.output(row)
        terms.store(write, unless_nan=terms.has_hidden_padding, streamed=schedule.streamed)


def _along_band(
    walk: Walk, task: Expr, sum_edge_item: Callable[[Expr], None], sum_inner_item: Callable[[Expr], None]
) -> None:
    """Takes a task's tiles in order. Those away from the edges need no guards, and have a loop of their own.

    The edges are marked as unlikely, or the compiler would spend registers on them that the inner loop needs.
    """
    b = walk.b
    size = walk.nest.tile_size
    reach = walk.b.scalar("reach")
    start = b.array("task_start", INDEX)[task]
    stop = b.array("task_stop", INDEX)[task]

    def within_task(name: str, item: Expr, least: Expr) -> Expr:
        item = b.index(f"{name}_of_band", item)
        return b.index(name, ir.select(item < least, least, ir.minimum(item, stop)))

    b.comment("From first to last, no diagonal leaves the matrix.")
    first = within_task("first", (reach + (size - 1)) // size, start)
    last = within_task("last", (ir.minimum(*walk.extents) - reach) // size, first)
    with b.loop("edge", 0, 2) as edge:
        low = b.index("low", ir.select(edge > 0, last, start))
        high = b.index("high", ir.select(edge > 0, stop, first))
        with b.when(ir.Call(ir.BOOL, "unlikely", (low < high,))), b.loop("item", low, high) as item:
            sum_edge_item(item)
        with b.when(edge.equals(0)), b.loop("item", first, last) as item:
            sum_inner_item(item)


def _mend(b: Builder, product: Product, schedule: Tasks) -> None:
    """Emits the phase that goes over the tasks in which a sum has come out NaN."""
    b.emit(ir.Phase("mend"))
    halves = _halves(b, product, lambda half: half.tiled(schedule.rows))
    walk = halves[0].walk
    with marked_tasks(b) as task, _each_item(b, walk.nest, task) as item:
        outer = walk.enter(item)
        with _columns(b, product, schedule.columns) as column:
            mend = partial(mend_tile, halves, item=item, column=column, columns=schedule.columns)
            walk.descend(outer, mend, LoopStyle(until=walk.nest.owned))


def _prefetch_band(terms: Terms, first: Expr, rows: int, column: Expr, schedule: Tasks) -> None:
    """Emits prefetches of x and y ahead of some rows.

    The leading edge of a band meets new elements of x in an order that the hardware does not foresee.
    """
    columns = schedule.columns
    line = 64 // terms.dtype.itemsize
    ahead = max(16, _BAND_AHEAD // columns)
    reach = terms.b.scalar("reach")
    for row in range(ahead, ahead + rows, max(1, line // columns)):
        for offset in range(0, columns, line):
            terms.b.emit(ir.Prefetch(terms.x[(first + reach + row) * terms.width + column + offset]))
            if not schedule.streamed:
                terms.b.emit(ir.Prefetch(terms.y[(first + row) * terms.width + column + offset]))


def _prefetch_operand(terms: Terms, place: LevelPlace, column: Expr, columns: int) -> None:
    """Emits prefetches of the row of X that a later slot needs. They pay only for long rows that lie in no band."""
    b = terms.b
    product = terms.walk.product
    lines = range(0, columns, 64 // terms.dtype.itemsize)
    if len(lines) < _LEAST_PREFETCHED_LINES or len(product.source) > 1 or product.structure.distances is not None:
        return
    slot = ir.minimum(place.position + _SLOTS_AHEAD, b.scalar("slots") - 1)
    if (row := terms.walk.later_coordinate(place, product.source[0], slot)) is not None:
        first = b.index("ahead", row * terms.width + column)
        for offset in lines:
            b.emit(ir.Prefetch(terms.x[first + offset]))


def _store_tile(
    terms: Terms, rows: LevelPlace, acc: ir.Buffer, dot: ir.Buffer | None, column: Expr, schedule: Tasks, guarded: bool
) -> None:
    columns = schedule.columns
    b = terms.b
    walk = terms.walk
    size = terms.walk.nest.tile_size

    def finish_rows(role: ir.Role, each_guarded: bool) -> None:
        @contextmanager
        def each_row() -> Iterator[tuple[Expr, Expr]]:
            with b.loop("within", 0, size, role=role) as within:
                place = walk.in_tile(rows, within)
                with b.when(*walk.inside(place, walk.product.output) if each_guarded else ()):
                    yield within, terms.output(place)

        def write(finish: StoreFunction) -> None:
            with each_row() as (within, start), b.loop("k", 0, columns, role="lanes") as k:
                finish(terms.y[start + column + k], acc[within * columns + k])

        terms.store(write, unless_nan=terms.has_hidden_padding, streamed=schedule.streamed)
        if dot:
            with each_row() as (within, start):
                b.add(dot[within], steps.dot(b.array("w", terms.dtype)[start], acc[within]).term)

    whole = walk.inside(walk.in_tile(rows, ir.lift(size - 1)), walk.product.output) if guarded and size > 1 else []
    with b.when(*whole):
        are_adjacent = columns == 1 and size >= 4 and not walk.product.structure.sorting
        finish_rows("lanes" if are_adjacent else "unrolled", each_guarded=size == 1)
    if whole:
        with b.otherwise():
            finish_rows("serial", each_guarded=True)


def scatter(product: Product, schedule: Colours) -> ir.Kernel:
    b = Builder()
    terms = Terms(Walk(b, product, product.scattering))
    if not terms.has_hidden_padding:
        _scatter_colours(b, product, schedule, exact=False)
        return b.finish("product", *product.description(schedule))
    scan_operand(terms)
    b.emit(ir.Phase("product"))
    with b.when(count_nonfinite_parts(terms).equals(0)):
        _scatter_colours(b, product, schedule, exact=False)
    b.emit(ir.Phase("skip_padding"))
    with b.when(count_nonfinite_parts(terms) > 0):
        _scatter_colours(b, product, schedule, exact=True)
    return b.finish("product", *product.description(schedule))


def _scatter_colours(b: Builder, product: Product, schedule: Colours, exact: bool) -> None:
    """Adds each term into y, colour by colour. Hidden padding is skipped only if `exact`."""
    halves = _halves(b, product, lambda half: product.scattering)
    first_task = b.array("colour_start", INDEX)
    walk = halves[0].walk
    style = LoopStyle(product.overhanging, at_edge=exact, rare=exact, prefetch=0 if exact else schedule.prefetch)

    def visit(place: LevelPlace) -> None:
        for terms in halves:
            with terms.of(place, exact=exact) as term:
                start = terms.output(place)
                with b.loop("k", 0, schedule.columns, role="serial" if exact else "lanes") as k:
                    terms.add_to_y(start + column + k, term(column + k))

    with (
        b.loop("colour", 0, b.scalar("colours")) as colour,
        b.loop("task", first_task[colour], first_task[colour + 1], role="parallel") as task,
        _each_item(b, walk.nest, task) as item,
    ):
        outer = walk.enter(item)
        with _columns(b, product, schedule.columns) as column:
            if product.reads_triangle_once and not exact:
                BlockRow(halves[0], halves[1], outer, column, schedule).emit()
            else:
                walk.descend(outer, visit, style)
