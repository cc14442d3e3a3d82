"""Reductions over runs of sorted entries: scatters and table gradients."""

from dataclasses import replace

from opgen.dtypes import INDEX
from opgen.graph import expr
from opgen.graph.assumptions import holds
from opgen.graph.expr import ONE, TRUE, ZERO, Expr, ceil_div, computed, index
from opgen.graph.reductions import identity
from opgen.plan import vectors
from opgen.plan.kernels import Runs
from opgen.plan.memory import on_device
from opgen.plan.patterns.groups import Lanes, lay_out
from opgen.plan.patterns.step import RESIDENT_THREADS, THREADS, WARP, Launch, Step, Workspace

LONGEST_CHUNK = 32
LONG_RUN = 8
FILL_ROWS = 4096
FEWEST_FILL_VECTORS, MOST_FILL_VECTORS = 2048, 8192
SHARE_BITS = 30
MOST_FEW_ENTRIES = 4096
MOST_FEW_ELEMENTS = 2**22
MOST_FEW_BLOCKS = 512


def chunk_size(entries: int, rows: int, threads_per_entry: int, items: int) -> int:
    """Entries per group: long chunks have few edges, and short ones fill the card."""
    longest = LONGEST_CHUNK * (2 if entries >= rows * LONG_RUN else 1)
    return max(items, min(longest, entries * threads_per_entry // RESIDENT_THREADS // items * items))


def leaves_empty_rows_alone(kernel: Runs) -> bool:
    """Whether no store does more than add 0 to a row that has no entries."""
    if kernel.is_lazy:
        return True
    values = [store.value for store in kernel.stores]
    nothing = {
        each: expr.const(identity(each.attr.mode, each.dtype), each.dtype)
        for each in on_device(values)
        if each.op == "total"
    }

    def keeping_zero(value: Expr) -> Expr:
        operands = {"multiply": value.args, "divide": value.args[:1]}.get(value.op, ())
        return next((each for each in operands if each.op == "const" and each.attr == 0), value)

    added = expr.rewrite(values, nothing, {}, keeping_zero)
    return all(store.adds for store in kernel.stores) and all(e.op == "const" and e.attr == 0 for e in added)


def stores_across(kernel: Runs) -> bool:
    """Whether it is neighbouring rows that are neighbours in memory, and not columns."""
    strides = (expr.terms(each.address).get((kernel.row,)) for each in kernel.stores if each.per_column)
    return kernel.columns is not ONE and 1 in strides


def filling_share(filling_blocks: int, blocks: int) -> int:
    return -(-(filling_blocks << SHARE_BITS) // blocks)


def fill_size(rows: int, per_row: int) -> int:
    """Vectors per block. Finding its place in the list takes a block a while, but there must be enough of them."""
    wanted = max(FEWEST_FILL_VECTORS, rows * per_row // (2 * RESIDENT_THREADS) * THREADS)
    return min(wanted, MOST_FILL_VECTORS, FILL_ROWS * per_row)


def _with_known_rows(kernel: Runs, workspace: Workspace) -> Runs:
    """An entry's own index is its run's row, so a lookup by it needs neither a load nor a check."""
    key, bounds = kernel.sort.key, (expr.const(0, "int64"), expr.cast(kernel.rows, "int64"))
    own = key.args[1] if key.op == "where" and key.args[2] is kernel.rows else key
    # Items that are not live have the row past the last.
    row = expr.bounded(expr.apply("minimum", kernel.row, kernel.rows - 1), kernel.rows)
    known = {expr.bounded(own, kernel.rows): row}
    entries = replace(kernel, finishing=[], stores=[])
    for each in on_device(entries.formulas()):
        if each.op == "check" and expr.cast(each.args[0], INDEX) is own and each.args[1:3] == bounds:
            known[each] = TRUE
    entries = entries.rewritten(lambda formulas: expr.rewrite(formulas, known, workspace.labels))
    return replace(kernel, accumulators=entries.accumulators)


def _lay_out(kernel: Runs, workspace: Workspace, most_lanes: int) -> Lanes[Runs]:
    kernel = _with_known_rows(kernel, workspace)
    if kernel.row_width is None:
        return lay_out(kernel, workspace, most_lanes)
    layout = lay_out(kernel, workspace, WARP, [kernel.row_width])
    assert layout.width >= kernel.row_width
    return layout


def _settings(layout: Lanes[Runs], key: int | str) -> dict[str, int | str]:
    finish = replace(layout.kernel, accumulators=[], finishing=[])
    fill_items = max(1, 4 // vectors.vector_loads(finish))
    reads_elements = layout.width == 1 and any(each.op == "load" for each in on_device(finish.formulas()))
    fill_items *= 1 + reads_elements
    kernel = layout.kernel
    across = stores_across(kernel) and holds(kernel.columns < FEWEST_FILL_VECTORS // 2)
    own = {"ITEMS": layout.items, "FILL_ROWS": FILL_ROWS, "FILL_ITEMS": fill_items, "stores_across": across}
    return layout.settings | own | {"Key": key, "fills": not leaves_empty_rows_alone(kernel)}


def schedule_runs(kernel: Runs, sort: Step, workspace: Workspace) -> list[Step]:
    layout = _lay_out(kernel, workspace, WARP)
    chunk = computed(chunk_size, kernel.entries, kernel.rows, layout.slices * layout.lanes, layout.items)
    tiles = ceil_div(kernel.entries, chunk * layout.groups)
    filled = ZERO if leaves_empty_rows_alone(kernel) else kernel.rows * (kernel.columns // layout.width)
    fill = computed(fill_size, kernel.rows, kernel.columns // layout.width)
    filling_blocks = ceil_div(filled, fill)
    blocks = tiles * layout.slices + filling_blocks
    launches = [Launch("runs", blocks), Launch("edges", ceil_div((tiles - 1) * layout.slices * layout.lanes, THREADS))]
    sizes = layout.sizes | {"chunk": chunk, "tiles": tiles, "fill": fill}
    sizes["filling_share"] = computed(filling_share, filling_blocks, blocks)
    settings = _settings(layout, sort.settings["Key"]) | {"SHARE_BITS": SHARE_BITS}
    buffers = {name: workspace.allocate("State", layout.partial_bytes(tiles)) for name in ("heads", "tails")}
    buffers["sorted"] = sort.buffers["sorted"]
    return [Step("runs", layout.kernel, launches, sizes, settings, {"LANES": layout.lanes}, buffers)]


def part_rows(rows: int, entries: int, slices: int, lanes: int) -> int:
    """Every block reads all keys, so there are only as many as have work, and no more than run at once."""
    wanted = max(rows * lanes // (4 * THREADS), entries * lanes // (2 * THREADS))
    return -(-rows // max(1, min(wanted, MOST_FEW_BLOCKS // slices)))


def schedule_few(kernel: Runs, workspace: Workspace) -> list[Step]:
    """Nothing, unless all entries fit in one block's shared memory, and the work is small beside a launch."""
    is_small = (kernel.entries < MOST_FEW_ENTRIES + 1) & (kernel.entries * kernel.columns < MOST_FEW_ELEMENTS + 1)
    if not holds(is_small & (kernel.rows < 2**31)):
        return []
    # Few lanes make many groups, which a row with most of the entries needs.
    layout = _lay_out(kernel, workspace, 8 if holds(kernel.entries >= 64) else WARP)
    capacity = (
        MOST_FEW_ENTRIES if layout.state_bytes <= 32 else MOST_FEW_ENTRIES // 2 if layout.state_bytes <= 96 else 0
    )
    if not holds(kernel.entries < capacity + 1):
        return []
    rows = computed(part_rows, kernel.rows, kernel.entries, layout.slices, layout.lanes)
    launch = Launch("few", ceil_div(kernel.rows, rows) * layout.slices)
    settings = _settings(layout, "u32") | {"CAPACITY": capacity}
    sizes = layout.sizes | {
        "part_rows": rows,
        "fill": expr.apply("minimum", kernel.columns // layout.width, index(1024)) * FILL_ROWS,
    }
    return [Step("few", layout.kernel, [launch], sizes, settings, {"LANES": layout.lanes})]
