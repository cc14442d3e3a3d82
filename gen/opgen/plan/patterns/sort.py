"""The stable radix sort that turns a scatter into a reduction over runs."""

from opgen.graph.assumptions import holds, smallest
from opgen.graph.expr import ZERO, ceil_div, computed, index
from opgen.plan.kernels import Sort
from opgen.plan.patterns.step import Launch, Step, Workspace

THREADS = 512
DIGIT_BITS = 10
BINS_PER_SCAN_BLOCK = 16
# Up to here each tile adds up the other tiles' counts itself, which saves a stage per pass.
MOST_TILES_WITHOUT_SCAN = 24
# Up to here the host's time for a launch matters, so all stages but the first share one.
MOST_TILES_JOINED = 512


def digit_bits(rows: int, passes: int) -> int:
    return -(-rows.bit_length() // passes)


def used_bins(bits: int) -> int:
    return max(BINS_PER_SCAN_BLOCK, 1 << bits)


def schedule_sort(sort: Sort, workspace: Workspace) -> Step:
    key_bytes = 4 if holds((sort.entries < 2**31) & (sort.rows < 2**31)) else 8
    items = 32 // key_bytes
    passes = smallest(list(range(1, 8)), lambda passes: sort.rows < 2 ** min(62, DIGIT_BITS * passes))
    tiles, bits = ceil_div(sort.entries, THREADS * items), computed(digit_bits, sort.rows, passes)
    bins, is_short = computed(used_bins, bits), holds(tiles < MOST_TILES_JOINED + 1)
    # A long scan needs more blocks.
    scan_bins = BINS_PER_SCAN_BLOCK if is_short else BINS_PER_SCAN_BLOCK // 2
    scan_parts = bins // scan_bins if holds(tiles >= MOST_TILES_WITHOUT_SCAN + 1) else ZERO
    later = [
        Launch(f"sort_{stage}", blocks, THREADS, {"pass": index(number)})
        for number in range(passes)
        for stage, blocks in (("count", tiles), ("scan", scan_parts), ("place", tiles))
        if blocks is not ZERO
    ][1:]
    sizes = {"entries": sort.entries, "passes": index(passes), "digit_bits": bits}
    sizes |= {"used_bins": bins, "scan_parts": scan_parts}
    buffers = {name: workspace.allocate("Pair", sort.entries * 2 * key_bytes) for name in ("sorted", "spare")}
    buffers["counts"] = workspace.allocate("Key", (tiles + 1) * bins * key_bytes)
    # With wide keys the stages together would not fit in shared memory.
    if is_joined := is_short and len(later) > 1 and key_bytes == 4:
        later = [Launch("sort_rest", sum((each.blocks for each in later), ZERO), THREADS)]
        buffers["progress"] = workspace.allocate("Progress", index(64))
    else:
        sizes["pass"] = ZERO
    settings: dict[str, int | str] = {"ITEMS": items, "Key": f"u{8 * key_bytes}", "SCAN_BINS": scan_bins}
    settings["is_joined"] = is_joined
    return Step("sort", sort, [Launch("sort_start", tiles, THREADS), *later], sizes, settings, {}, buffers)
