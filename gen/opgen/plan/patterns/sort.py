"""The stable radix sort that turns a scatter into a reduction over runs."""

from opgen.graph.assumptions import holds, smallest
from opgen.graph.expr import ZERO, ceil_div, computed, index
from opgen.plan.kernels import Sort
from opgen.plan.patterns.step import Launch, Step, Workspace

THREADS = 512
DIGIT_BITS = 10
BINS = 2**DIGIT_BITS
BINS_PER_SCAN_BLOCK = 16
# Up to here each tile adds up the other tiles' counts itself, which saves a launch per pass.
MOST_TILES_WITHOUT_SCAN = 24


def digit_bits(rows: int, passes: int) -> int:
    return -(-rows.bit_length() // passes)


def schedule_sort(sort: Sort, workspace: Workspace) -> Step:
    key_bytes = 4 if holds((sort.entries < 2**31) & (sort.rows < 2**31)) else 8
    items = 32 // key_bytes
    passes = smallest(list(range(1, 8)), lambda passes: sort.rows < 2 ** min(62, DIGIT_BITS * passes))
    tiles = ceil_div(sort.entries, THREADS * items)
    scans = holds(tiles >= MOST_TILES_WITHOUT_SCAN + 1)
    grids = {"count": tiles, "scan": index(BINS // BINS_PER_SCAN_BLOCK), "place": tiles}
    launches = [
        Launch(f"sort_{stage}", blocks, THREADS, {"pass": index(number)})
        for number in range(passes)
        for stage, blocks in grids.items()
        if scans or stage != "scan"
    ]
    sizes = {
        "entries": sort.entries,
        "passes": index(passes),
        "pass": ZERO,
        "digit_bits": computed(digit_bits, sort.rows, passes),
        "scanned": index(scans),
    }
    buffers = {name: workspace.allocate("Pair", sort.entries * 2 * key_bytes) for name in ("sorted", "spare")}
    buffers["counts"] = workspace.allocate("Key", (tiles + 1) * BINS * key_bytes)
    return Step("sort", sort, launches, sizes, {"ITEMS": items, "Key": f"u{8 * key_bytes}"}, {}, buffers)
