"""The stable radix sort that turns a scatter into a reduction over runs."""

from opgen.graph.assumptions import holds, smallest
from opgen.graph.expr import ZERO, ceil_div, computed, index
from opgen.plan.kernels import Sort
from opgen.plan.patterns.step import Launch, Step, Workspace

THREADS = 512
DIGIT_BITS = 10
BINS = 2**DIGIT_BITS
BINS_PER_SCAN_BLOCK = 16
# Up to here each tile adds up the other tiles' counts itself, which saves a stage per pass.
MOST_TILES_WITHOUT_SCAN = 24
# Up to here launches cost the host more than the stages cost the card, so all but the first share one.
MOST_TILES_JOINED = 120


def digit_bits(rows: int, passes: int) -> int:
    return -(-rows.bit_length() // passes)


def schedule_sort(sort: Sort, workspace: Workspace) -> Step:
    key_bytes = 4 if holds((sort.entries < 2**31) & (sort.rows < 2**31)) else 8
    items = 32 // key_bytes
    passes = smallest(list(range(1, 8)), lambda passes: sort.rows < 2 ** min(62, DIGIT_BITS * passes))
    tiles = ceil_div(sort.entries, THREADS * items)
    scan_parts = BINS // BINS_PER_SCAN_BLOCK if holds(tiles >= MOST_TILES_WITHOUT_SCAN + 1) else 0
    grids = {"count": tiles, "scan": index(scan_parts), "place": tiles}
    later = [
        Launch(f"sort_{stage}", blocks, THREADS, {"pass": index(number)})
        for number in range(passes)
        for stage, blocks in grids.items()
        if blocks is not ZERO
    ][1:]
    sizes = {
        "entries": sort.entries,
        "passes": index(passes),
        "digit_bits": computed(digit_bits, sort.rows, passes),
        "scan_parts": index(scan_parts),
    }
    buffers = {name: workspace.allocate("Pair", sort.entries * 2 * key_bytes) for name in ("sorted", "spare")}
    buffers["counts"] = workspace.allocate("Key", (tiles + 1) * BINS * key_bytes)
    # With wide keys the stages together would not fit in shared memory.
    if is_joined := len(later) > 1 and key_bytes == 4 and holds(tiles < MOST_TILES_JOINED + 1):
        later = [Launch("sort_rest", sum((each.blocks for each in later), ZERO), THREADS)]
        buffers["progress"] = workspace.allocate("Progress", index(64))
    else:
        sizes["pass"] = ZERO
    settings: dict[str, int | str] = {"ITEMS": items, "Key": f"u{8 * key_bytes}", "is_joined": is_joined}
    return Step("sort", sort, [Launch("sort_start", tiles, THREADS), *later], sizes, settings, {}, buffers)
