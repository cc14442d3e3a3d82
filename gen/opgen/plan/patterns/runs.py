"""Reductions over runs of sorted entries: scatters and table gradients."""

from opgen.graph import expr
from opgen.graph.expr import ZERO, Expr, ceil_div, computed
from opgen.graph.reductions import identity
from opgen.plan.kernels import Runs
from opgen.plan.memory import on_device
from opgen.plan.patterns.groups import lay_out
from opgen.plan.patterns.step import RESIDENT_THREADS, THREADS, Launch, Step, Workspace

LONGEST_CHUNK = 32
VECTORS_PER_FILL_BLOCK = 4096


def chunk_size(entries: int, threads_per_entry: int, items: int) -> int:
    """Entries per group: long chunks have few edges, and short ones fill the card."""
    return max(items, min(LONGEST_CHUNK, entries * threads_per_entry // RESIDENT_THREADS // items * items))


def _leaves_empty_rows_alone(kernel: Runs) -> bool:
    """Whether every store only adds 0 to a row that has no entries."""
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


def schedule_runs(kernel: Runs, sort: Step, workspace: Workspace) -> list[Step]:
    layout = lay_out(kernel, workspace)
    chunk = computed(chunk_size, kernel.entries, layout.slices * layout.lanes, layout.items)
    tiles = ceil_div(kernel.entries, chunk * layout.groups)
    edge_blocks = ceil_div((tiles - 1) * layout.slices * layout.lanes, THREADS)
    fills = ceil_div(kernel.rows * (kernel.columns // layout.width), VECTORS_PER_FILL_BLOCK)
    launches = [
        Launch("runs", tiles * layout.slices),
        Launch("edges", edge_blocks + (ZERO if _leaves_empty_rows_alone(kernel) else fills)),
    ]
    sizes = layout.sizes | {"chunk": chunk, "tiles": tiles, "edge_blocks": edge_blocks}
    settings = layout.settings | {"Key": sort.settings["Key"], "FILL": VECTORS_PER_FILL_BLOCK}
    buffers = {name: workspace.allocate("State", layout.partial_bytes(tiles)) for name in ("heads", "tails")}
    buffers["sorted"] = sort.buffers["sorted"]
    return [Step("runs", layout.kernel, launches, sizes, settings, {"LANES": layout.lanes}, buffers)]
