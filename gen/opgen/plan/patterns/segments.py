"""Reductions over consecutive entries: bags, and sums down the columns of an array."""

from dataclasses import replace

from opgen.graph.assumptions import divides, holds, smallest
from opgen.graph.expr import ONE, ZERO, Expr, ceil_div, computed
from opgen.plan import vectors
from opgen.plan.kernels import Segments
from opgen.plan.memory import on_device
from opgen.plan.patterns.groups import Lanes, lay_out
from opgen.plan.patterns.row_values import stored_ahead
from opgen.plan.patterns.step import (
    RESIDENT_THREADS,
    THREADS,
    WARP,
    Launch,
    Step,
    Workspace,
    power_of_two_above,
)

# With fewer entries, one block gets through the longest possible segment about as fast as two launches.
FEWEST_ENTRIES_TO_TILE = 16384
ENTRIES_PER_GROUP = 32
MOST_TILES = 4096
# So many lanes read neighbouring narrow entries in whole sectors.
SECTOR_LANES = 8
# Sums down the columns of this length and size take one launch of narrow groups.
FEWEST_NARROWED, MOST_NARROWED_ELEMENTS = 128, 2**21
MOST_MERGING_BLOCKS = 512


def team_size(entries: int, rows: int, slices: int, lanes: int, fewest_lanes: int) -> int:
    """Threads per segment: one group, unless segments are long or too few to fill the card."""
    average = entries // rows
    useful = min(max(RESIDENT_THREADS // (rows * slices), fewest_lanes) // lanes, average // 4)
    return min(THREADS, lanes * power_of_two_above(max(average // (2 * ENTRIES_PER_GROUP), useful)))


def longest_short(entries: int, rows: int, members: int) -> int:
    """The rest of a block waits for its longest short segment, so that must not be far above the average."""
    return min(entries, max(ENTRIES_PER_GROUP * members, entries // rows * 3 // 2))


def tile_size(entries: int, slices: int, groups: int, is_even: int) -> int:
    """Where all segments are known to be long, tiles are made smaller until there are enough to fill the card."""
    to_fill_card = entries * slices // (groups * RESIDENT_THREADS // THREADS) if is_even else ENTRIES_PER_GROUP
    # There every tile holds work, so a few more tiles than blocks would take twice as long.
    most_tiles = RESIDENT_THREADS // THREADS if is_even else MOST_TILES
    return max(groups * max(4, min(ENTRIES_PER_GROUP, to_fill_card)), entries * slices // most_tiles)


def tile_blocks(jobs: int) -> int:
    """Most tiles turn out to hold no work, so a block takes several: at most one per lane of a warp."""
    return min(jobs, max(RESIDENT_THREADS // THREADS, -(-jobs // WARP)))


def _in_runs(kernel: Segments, workspace: Workspace) -> tuple[Segments, int]:
    """A single column's kernel with vectors along its entries, and their width."""
    if kernel.columns is not ONE or kernel.length is None:
        return kernel, 1
    along = replace(kernel, column=kernel.entry, stores=[])
    width = next(width for width in vectors.widths(along) if divides(width, kernel.length))
    return replace(kernel, accumulators=vectors.vectorised(along, width, workspace.labels).accumulators), width


def _batch_items(layout: Lanes[Segments]) -> int:
    """Long segments want many loads in flight."""
    entries, rows = layout.kernel.entries, layout.kernel.rows
    has_registers = layout.state_bytes <= 32 and vectors.vector_loads(layout.kernel) == 1
    return 8 if has_registers and holds(entries >= rows * 8) else layout.items


def _narrowed(layout: Lanes[Segments]) -> Lanes[Segments]:
    """For a few rows whose entries are in the cache: narrow groups spread them over more blocks."""
    count = layout.kernel.columns // layout.width
    choices = [*(each for each in (1, 4) if each < layout.lanes), layout.lanes]
    lanes = smallest(choices, lambda lanes: layout.kernel.rows * count < lanes * MOST_MERGING_BLOCKS + 1)
    return replace(layout, lanes=lanes, slices=ceil_div(count, lanes))


def _is_quick_untiled(layout: Lanes[Segments]) -> bool:
    kernel = layout.kernel
    if kernel.length is None or kernel.columns is ONE:
        return False
    is_small = (kernel.length >= FEWEST_NARROWED) & (kernel.entries * kernel.columns < MOST_NARROWED_ELEMENTS + 1)
    return holds(is_small) and holds(kernel.length < _narrowed(layout).groups * ENTRIES_PER_GROUP + 1)


def _is_tiled(layout: Lanes[Segments], tile: Expr, run: int) -> bool:
    kernel = layout.kernel
    if kernel.length is None:
        is_wide = (kernel.entries >= tile * 4) & (kernel.entries * layout.slices >= FEWEST_ENTRIES_TO_TILE * 8)
        return holds((kernel.entries >= FEWEST_ENTRIES_TO_TILE + 1) | is_wide)
    longest_untiled = 2 * ENTRIES_PER_GROUP * layout.groups // min(run, 4) * run
    are_few = kernel.rows * layout.slices < RESIDENT_THREADS // THREADS
    return holds((kernel.length >= longest_untiled) & (kernel.length >= tile * 2) & are_few)


def _steps(kernel: Segments, workspace: Workspace) -> list[Step]:
    kernel, run = _in_runs(kernel, workspace)
    # Setting out on a segment costs more than an entry or two, so half as many lanes share that cost.
    is_sparse = holds((kernel.entries < kernel.rows * 2 + 1) & (kernel.rows >= FEWEST_ENTRIES_TO_TILE))
    usual, widens = vectors.widths(kernel)[0], is_sparse and len(kernel.accumulators) == 1
    widens &= kernel.accumulators[0].node.mode == "sum" and usual <= 8
    layout = lay_out(kernel, workspace, wider=[2 * usual] if widens and holds(kernel.columns >= 8 * usual) else [])
    is_quick, is_ragged, items = _is_quick_untiled(layout), kernel.length is None, kernel.entries // run
    batch = max(1, 4 // vectors.vector_loads(kernel)) if run > 1 else 2 if is_sparse else _batch_items(layout)
    tile = computed(tile_size, items, layout.slices, layout.groups // min(run, 4), int(not is_ragged)) * run
    is_tiled = not is_quick and _is_tiled(layout, tile, run)
    tiles = kernel.entries // tile if is_tiled else ZERO
    buffers = {"partials": workspace.allocate("State", layout.partial_bytes(tiles))}
    shared = {"tile": tile if is_tiled else kernel.entries + 1, "partial_pitch": layout.slices * layout.lanes}
    looks_up = any(each.op == "bounded" for each in on_device(kernel.formulas()))

    def step(layout: Lanes[Segments], *entries: str) -> Step:
        team = computed(team_size, items, kernel.rows, layout.slices, layout.lanes, 1 if looks_up else SECTOR_LANES)
        longest = computed(longest_short, items, kernel.rows, team // layout.lanes) * run
        threads = ceil_div(kernel.rows * team, THREADS) * THREADS if is_ragged else kernel.rows * team
        blocks = {
            "tiles": computed(tile_blocks, (tiles + 1) * layout.slices),
            "segments": ceil_div(threads * layout.slices, THREADS),
        }
        launches = [Launch(entry, blocks[entry]) for entry in entries]
        sizes = layout.sizes | shared | {"team": team, "longest_short": longest}
        settings = layout.settings | {"RUN": run, "is_ragged": is_ragged}
        tuning = {"LANES": layout.lanes, "BATCH_ITEMS": batch}
        return Step("segments", layout.kernel, launches, sizes, settings, tuning, buffers)

    if not is_tiled:
        return [step(_narrowed(layout) if is_quick else layout, "segments")]
    if is_ragged or (merging := _narrowed(layout)).lanes == layout.lanes:
        return [step(layout, "tiles", "segments")]
    return [step(layout, "tiles"), step(merging, "segments")]


def schedule_segments(kernel: Segments, workspace: Workspace) -> list[Step]:
    # Entries in no ragged segment are not read, so they may be anything.
    if kernel.length is None:
        return _steps(kernel, workspace)
    ahead, kernel = stored_ahead(kernel, kernel.entry, kernel.entries, workspace)
    return ahead + _steps(kernel, workspace)
