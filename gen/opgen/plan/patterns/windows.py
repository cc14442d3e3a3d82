"""Scatters of single elements along the last axis, added up in shared memory."""

from collections.abc import Callable

from opgen import dtypes
from opgen.graph.assumptions import holds
from opgen.graph.expr import ONE, ceil_div, computed
from opgen.plan.frames import accumulator_bytes
from opgen.plan.kernels import Runs, Sort
from opgen.plan.patterns.runs import leaves_empty_rows_alone, stores_across
from opgen.plan.patterns.step import WARP, Launch, Step

THREADS = 64
# Small windows leave room for more warps, and large ones read fewer entries in vain.
SMALL_WINDOW_BYTES, LARGE_WINDOW_BYTES = 6144, 16384
# Every window of a batch reads all of the batch's entries, so there must be few of one or of the other.
MOST_WINDOWS_PER_BATCH = 2
ROWS_PER_ENTRY_READ = 8
# A warp takes its entries in turn: so many at any rate, and more only where many warps fill the card.
USUAL_ENTRIES = 512
# Such batches fill only a small part of the usual window.
MOST_TINY_ROWS = 16
MOST_ENTRIES = 16384
ENOUGH_WARPS = 512
# After a sort a window reads only its own entries, but they may all be in one.
MOST_SORTED_ENTRIES = 65536


def window_size(batch_rows: int, batch_entries: int, capacity: int) -> int:
    """An equal part of a batch, or several whole ones."""
    if batch_rows > capacity:
        return -(-batch_rows // -(-batch_rows // capacity))
    return batch_rows * max(1, min(capacity // batch_rows, USUAL_ENTRIES // batch_entries))


def _state_bytes(kernel: Runs) -> int:
    nodes = [each.node for each in kernel.accumulators]
    alignment = max(8 if node.mode.startswith("arg") else dtypes.itemsize(node.dtype) for node in nodes)
    return -(-sum(map(accumulator_bytes, nodes)) // alignment) * alignment


def _capacity(kernel: Runs) -> int:
    small, large = (each // _state_bytes(kernel) for each in (SMALL_WINDOW_BYTES, LARGE_WINDOW_BYTES))
    rows, entries = kernel.rows // kernel.batches, kernel.entries // kernel.batches
    if holds((rows < MOST_TINY_ROWS + 1) & (rows < entries + 1)):
        return min(small, USUAL_ENTRIES)
    return small if holds((rows < small + 1) | (entries < small // ROWS_PER_ENTRY_READ + 1)) else large


def _needs_no_sort(kernel: Runs) -> bool:
    capacity, rows, entries = _capacity(kernel), kernel.rows // kernel.batches, kernel.entries // kernel.batches
    reads_little = (rows < capacity * MOST_WINDOWS_PER_BATCH + 1) | (entries < capacity // ROWS_PER_ENTRY_READ + 1)
    fills_card = kernel.batches * kernel.columns >= ENOUGH_WARPS
    return holds(reads_little & ((entries < 2 * USUAL_ENTRIES + 1) | (fills_card & (entries < MOST_ENTRIES + 1))))


def suits_windows(kernel: Runs) -> bool:
    """Windows take one column at a time, so neighbouring rows must be neighbours in memory."""
    is_local = kernel.batches is not ONE if kernel.columns is ONE else stores_across(kernel)
    if not is_local or kernel.sort.payload is not kernel.sort.entry or leaves_empty_rows_alone(kernel):
        return False
    # Whole rows of a sorted list would each be written over as many sectors as there are columns.
    is_sparse = (kernel.entries < MOST_SORTED_ENTRIES + 1) & (kernel.rows >= kernel.entries)
    return _needs_no_sort(kernel) or (kernel.columns is not ONE and holds(is_sparse & (kernel.columns >= WARP)))


def schedule_windows(kernel: Runs, sorted_by: Callable[[Sort], Step]) -> list[Step]:
    state_bytes, sort = _state_bytes(kernel), None if _needs_no_sort(kernel) else sorted_by(kernel.sort)
    capacity = SMALL_WINDOW_BYTES // state_bytes if sort else _capacity(kernel)
    batch_rows, batch_entries = kernel.rows // kernel.batches, kernel.entries // kernel.batches
    window = computed(window_size, batch_rows, batch_entries, capacity)
    windows = ceil_div(kernel.rows, window)
    sizes = {"rows": kernel.rows, "columns": kernel.columns, "window": window, "windows": windows}
    sizes |= {"entries": kernel.entries} if sort else {"batch_rows": batch_rows, "batch_entries": batch_entries}
    settings: dict[str, int | str] = {"VEC": 1, "ITEMS": max(2, min(8, 32 // state_bytes)), "STATE_BYTES": state_bytes}
    settings |= {"THREADS": THREADS, "CAPACITY": capacity, "PLACE_BITS": (capacity - 1).bit_length()}
    settings["Key"] = sort.settings["Key"] if sort else ""
    launch = Launch("windows", ceil_div(windows * kernel.columns, THREADS // WARP), THREADS)
    return [Step("windows", kernel, [launch], sizes, settings, {}, {"sorted": sort.buffers["sorted"]} if sort else {})]
