"""Reductions along rows."""

from dataclasses import replace
from typing import NamedTuple

from opgen.dtypes import itemsize
from opgen.graph.assumptions import divides, equal, holds, smallest
from opgen.graph.expr import ONE, ZERO, Expr, ceil_div, computed, rewrite, variable
from opgen.plan import vectors
from opgen.plan.frames import FEWEST_SIDE_BY_SIDE
from opgen.plan.kernels import Rows
from opgen.plan.memory import on_device
from opgen.plan.packs import ACCESS_BYTES
from opgen.plan.patterns.step import RESIDENT_THREADS, SECTOR_BYTES, THREADS, Launch, Step, Workspace

MOST_LANES = 1024
# Single loads need more registers than a full block has.
MOST_INTERLEAVED_THREADS = 512
# A thread of a full block has 64 registers; half of them may hold its part of the row.
RESIDENT_ELEMENTS = 32
# With weights and the like it may load this much, or less in float64. Spills cost more than reading the row again.
RESIDENT_BYTES, RESIDENT_FLOAT64_BYTES = 192, 176
# Rows side by side gain more from staying there, or from a smaller block, than fuller registers cost them.
RESIDENT_BESIDE = 48
# More loads than this, each narrower than it could be, take longer than reading the row again from the cache.
MOST_NARROW_ITEMS = 12
# Where rows start inside sectors, each access wastes one, so it should be long.
UNALIGNED_LANES = 16
# With one such row to a thread, blocks would end sooner than the card can start new ones.
TINY_ROW_BYTES, TINY_ROWS_PER_THREAD = 8, 4


class _Layout(NamedTuple):
    width: int
    lanes: int
    items: int
    is_resident: bool
    side: int = 1  # neighbouring rows that share a warp

    @property
    def block_rows(self) -> int:
        return max(self.side, THREADS // self.lanes)


def _fewest_items(count: Expr, lanes: int, most_items: int) -> int:
    options = [n for n in (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32) if n < most_items] + [most_items]
    return smallest(options, lambda items: count < lanes * items + 1)


def _words(kernel: Rows) -> int:
    """The registers that one element's loads take, if they do not come in vectors."""
    own = {kernel.row, kernel.column} - {ZERO}
    loads = [each for each in on_device(kernel.formulas()) if each.op == "load" and own <= each.variables]
    return max(1, sum(max(1, itemsize(each.dtype) // 4) for each in loads))


def _items_without_spills(kernel: Rows, width: int) -> int:
    loads = [each for each in on_device(kernel.formulas()) if each.op == "load" and kernel.column in each.variables]
    item_bytes = sum(max(4, width * itemsize(each.dtype)) for each in loads)
    is_float64 = any(each.dtype == "float64" for each in loads)
    return (RESIDENT_FLOAT64_BYTES if is_float64 else RESIDENT_BYTES) // max(1, item_bytes)


def _interleaved(kernel: Rows, width: int) -> _Layout | None:
    """For a transposed operand, if a block can hold several rows, which then share its sectors."""
    across = vectors.loads_across(kernel, kernel.row, kernel.column, kernel.columns)
    if not across or any(each.follows for each in kernel.accumulators):
        return None
    most_items, count = max(1, RESIDENT_ELEMENTS // width // _words(kernel)), kernel.columns // width
    # A larger block would cost more than emptier sectors do.
    is_short = holds(count < THREADS // 8 * most_items + 1)
    side = 8 if is_short and any(itemsize(each.dtype) < 8 for each in across) else 4
    if not holds(count < MOST_INTERLEAVED_THREADS // side * most_items + 1):
        return None
    choices = [2**power // side for power in range(5, MOST_INTERLEAVED_THREADS.bit_length())]
    lanes = smallest(choices, lambda lanes: count < lanes * most_items + 1)
    return _Layout(width, lanes, _fewest_items(count, lanes, most_items), True, side)


def _fewest_lanes(kernel: Rows, width: int) -> int:
    """Fewer would leave parts of memory sectors to other instructions."""
    count, row_bytes = kernel.columns // width, kernel.columns * vectors.element_bytes(kernel)
    if holds(row_bytes < SECTOR_BYTES + 1):
        return 1
    if width > 1 and not divides(SECTOR_BYTES, row_bytes) and holds(count >= UNALIGNED_LANES + 1):
        return UNALIGNED_LANES
    return smallest([1, 2, 4], lambda lanes: count < lanes + 1)


def _lay_out(kernel: Rows) -> _Layout:
    # The sums go where the rest of the kernel goes.
    kernel = replace(kernel, stores=[each for each in kernel.stores if not each.sums_rows])
    width = next(width for width in vectors.widths(kernel) if divides(width, kernel.columns))
    if interleaved := _interleaved(kernel, width):
        return interleaved
    count = kernel.columns // width
    loads = vectors.vector_loads(vectors.vectorised(kernel, width, {}), kernel.row)
    loads = max(1, _words(kernel) // 2) if width == 1 else loads
    usual_items = max(1, vectors.items_in_flight(kernel, width) // loads)
    if not kernel.accumulators:
        # Its threads take many rows each, so with full hands there would be too few of them.
        usual_items = max(1, usual_items // (2 if width * vectors.element_bytes(kernel) > 8 else 4))
    most_items = max(usual_items, min(RESIDENT_ELEMENTS // width // loads, _items_without_spills(kernel, width)))
    fewest_lanes = _fewest_lanes(kernel, width)
    choices = [lanes for lanes in (2**power for power in range(11)) if fewest_lanes <= lanes <= MOST_LANES]
    lanes = smallest(choices, lambda lanes: count < lanes * usual_items + 1)
    if not holds(count < lanes * most_items + 1) or any(each.follows for each in kernel.accumulators):
        return _Layout(width, lanes, usual_items, False)
    items = _fewest_items(count, lanes, most_items)
    # Two items would leave a quarter of the lanes idle, as at the common widths 768 and 3072.
    if items == 2 and lanes > fewest_lanes and holds(count < lanes // 2 * 3 + 1):
        lanes, items = lanes // 2, 3
    return _Layout(width, lanes, items, True)


def _side_by_side(kernel: Rows, workspace: Workspace) -> Step:
    """Rows along an outer axis. A thread's vector takes in neighbouring rows, and so do neighbouring threads."""
    rows = kernel.rows * kernel.inner
    row = variable("row", rows)
    parts = {kernel.row: row // kernel.inner, kernel.beside: row % kernel.inner}
    parts.pop(ZERO, None)
    flat = kernel.rewritten(lambda formulas: rewrite(formulas, parts, workspace.labels))
    turned = replace(
        flat, column=row, columns=rows, accumulators=[replace(e, per_column=True) for e in flat.accumulators]
    )
    size = vectors.element_bytes(turned)
    width = next(each for each in (4, 2, 1) if each * size <= ACCESS_BYTES and divides(each, kernel.inner))
    words = width * _words(replace(flat, row=row))
    most_items, streamed_items = (max(2, min(16, each // words)) for each in (RESIDENT_BESIDE, RESIDENT_ELEMENTS))
    side = FEWEST_SIDE_BY_SIDE // min(width, 2)
    choices = [2**power for power in range((MOST_LANES // side).bit_length())]
    lanes = smallest(choices, lambda lanes: kernel.columns < lanes * most_items + 1)
    is_resident = holds(kernel.columns < lanes * most_items + 1)
    items = _fewest_items(kernel.columns, lanes, most_items) if is_resident else streamed_items
    threads = max(THREADS, lanes * side)
    return Step(
        "rows",
        replace(
            vectors.vectorised(turned, width, workspace.labels),
            rows=rows,
            row=row,
            columns=kernel.columns,
            column=kernel.column,
        ),
        [Launch("rows", ceil_div(rows, threads // lanes * width), threads)],
        {"rows": rows, "columns": kernel.columns},
        {"VEC": width, "resident": is_resident, "side_by_side": side, "ragged": False, "is_exact": False},
        {"LANES": lanes, "ROW_ITEMS": items},
    )


def rows_summed_by_block(kernel: Rows) -> int:
    """How many rows a block works on at a time; 0 if it has no registers to spare for sums down the columns."""
    layout = _lay_out(kernel)
    return layout.block_rows if layout.is_resident and layout.lanes < MOST_LANES else 0


def reads_across_rows(kernel: Rows) -> bool:
    """Whether it reads a transposed operand in whole sectors."""
    return kernel.inner is ONE and _lay_out(kernel).side > 1


def _with_ragged_ends(kernel: Rows, plain: Rows, layout: _Layout, workspace: Workspace) -> tuple[Rows, _Layout] | None:
    """For long rows that are not whole vectors. Counted from the array's start, all but their ends still are."""
    width = vectors.widths(kernel)[0]
    is_roomy = layout.is_resident and (layout.lanes < MOST_LANES or layout.items <= MOST_NARROW_ITEMS)
    if is_roomy or layout.width == width:
        return None
    flat = variable("column", kernel.rows * kernel.columns)
    from_start = {kernel.column: flat - kernel.row * kernel.columns}
    moved = replace(kernel, column=flat).rewritten(lambda formulas: rewrite(formulas, from_start, workspace.labels))
    ragged = vectors.vectorised(moved, width, workspace.labels)
    if vectors.cost(ragged, width) >= vectors.cost(plain, layout.width):
        return None
    items = max(1, vectors.items_in_flight(kernel, width) // vectors.vector_loads(ragged, flat))
    return ragged, layout._replace(width=width, items=items, is_resident=False)


def _blocks_for_tiny_rows(rows: int) -> int:
    """Threads take several rows only once the card is full."""
    return -(-min(rows, max(RESIDENT_THREADS, rows // TINY_ROWS_PER_THREAD + 1)) // THREADS)


def schedule_rows(kernel: Rows, workspace: Workspace) -> list[Step]:
    if kernel.inner is not ONE:
        return [_side_by_side(kernel, workspace)]
    layout = _lay_out(kernel)
    plain = vectors.vectorised(kernel, layout.width, workspace.labels)
    chosen, layout = _with_ragged_ends(kernel, plain, layout, workspace) or (plain, layout)
    sizes = {"rows": kernel.rows, "columns": kernel.columns}
    is_tiny = layout.lanes == 1 and layout.items * layout.width * vectors.element_bytes(kernel) <= TINY_ROW_BYTES
    if (blocks := kernel.summing_blocks) is None and is_tiny:
        blocks = computed(_blocks_for_tiny_rows, kernel.rows)
    if blocks is None:
        blocks = ceil_div(kernel.rows, layout.block_rows)
    else:
        sizes["row_step"] = blocks * layout.block_rows
    launch = Launch("rows", blocks, layout.block_rows * layout.lanes)
    settings = {"VEC": layout.width, "resident": layout.is_resident, "side_by_side": 0, "ragged": chosen is not plain}
    # For so short a row, finding out which items are live would be much of the work.
    is_exact = layout.lanes == 1 and equal(kernel.columns, layout.items * layout.width)
    settings |= {"SIDE": layout.side, "is_exact": is_exact, "is_tiny": is_tiny}
    return [Step("rows", chosen, [launch], sizes, settings, {"LANES": layout.lanes, "ROW_ITEMS": layout.items})]
