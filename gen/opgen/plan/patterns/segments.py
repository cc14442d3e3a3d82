"""Reductions over consecutive entries: bags, and sums down the columns of an array."""

from dataclasses import replace

from opgen.graph.assumptions import divides, holds, smallest
from opgen.graph.expr import ONE, ZERO, ceil_div, computed
from opgen.plan import vectors
from opgen.plan.kernels import Segments
from opgen.plan.patterns.groups import Lanes, lay_out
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
NARROW_TEAM = 8
NARROW_SHARE = 4
MOST_MERGING_BLOCKS = 512


def team_size(entries: int, rows: int, slices: int, lanes: int) -> int:
    """Threads per segment: one group, unless segments are long or too few to fill the card."""
    average = entries // rows
    to_fill_card = min(RESIDENT_THREADS // (rows * slices * lanes), average // 4)
    to_share_sectors = min(NARROW_TEAM // lanes, average // NARROW_SHARE)
    wanted = max(average // (2 * ENTRIES_PER_GROUP), to_fill_card, to_share_sectors)
    return min(THREADS, lanes * power_of_two_above(wanted))


def longest_short(entries: int, rows: int, members: int) -> int:
    """The rest of a block waits for its longest short segment, so that must not be far above the average."""
    return min(entries, max(ENTRIES_PER_GROUP * members, entries // rows * 3 // 2))


def tile_size(entries: int, slices: int, groups: int, is_even: int) -> int:
    """Where all segments are known to be long, tiles are made smaller until there are enough to fill the card."""
    to_fill_card = entries * slices // (groups * RESIDENT_THREADS // THREADS) if is_even else ENTRIES_PER_GROUP
    return max(groups * max(4, min(ENTRIES_PER_GROUP, to_fill_card)), entries * slices // MOST_TILES)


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


def _merging(layout: Lanes[Segments]) -> Lanes[Segments]:
    """Where all that is left is to merge the tiles of a few rows, narrow groups spread that over more blocks."""
    count = layout.kernel.columns // layout.width
    choices = [*(each for each in (1, 4) if each < layout.lanes), layout.lanes]
    lanes = smallest(choices, lambda lanes: layout.kernel.rows * count < lanes * MOST_MERGING_BLOCKS + 1)
    return replace(layout, lanes=lanes, slices=ceil_div(count, lanes))


def schedule_segments(kernel: Segments, workspace: Workspace) -> list[Step]:
    kernel, run = _in_runs(kernel, workspace)
    # Setting out on a segment costs more than an entry or two, so half as many lanes share that cost.
    is_sparse = holds((kernel.entries < kernel.rows * 2 + 1) & (kernel.rows >= FEWEST_ENTRIES_TO_TILE))
    usual, widens = vectors.widths(kernel)[0], is_sparse and len(kernel.accumulators) == 1
    widens &= kernel.accumulators[0].node.mode == "sum" and usual <= 8
    layout = lay_out(kernel, workspace, wider=[2 * usual] if widens and holds(kernel.columns >= 8 * usual) else [])
    units, items = kernel.rows * layout.slices, kernel.entries // run
    batch = max(1, 4 // vectors.vector_loads(kernel)) if run > 1 else 2 if is_sparse else _batch_items(layout)
    tile = computed(tile_size, items, layout.slices, layout.groups // min(run, 4), int(kernel.length is not None)) * run
    if kernel.length is None:
        is_tiled = holds(kernel.entries >= FEWEST_ENTRIES_TO_TILE + 1)
    else:
        longest_untiled = 2 * ENTRIES_PER_GROUP * layout.groups // min(run, 4) * run
        is_tiled = holds(
            (kernel.length >= longest_untiled) & (kernel.length >= tile * 2) & (units < RESIDENT_THREADS // THREADS)
        )
    tiles = kernel.entries // tile if is_tiled else ZERO
    buffers = {"partials": workspace.allocate("State", layout.partial_bytes(tiles))}
    shared = {"tile": tile if is_tiled else kernel.entries + 1, "partial_pitch": layout.slices * layout.lanes}

    def step(layout: Lanes[Segments], *entries: str) -> Step:
        team = computed(team_size, items, kernel.rows, layout.slices, layout.lanes)
        longest = computed(longest_short, items, kernel.rows, team // layout.lanes) * run
        blocks = {
            "tiles": computed(tile_blocks, (tiles + 1) * layout.slices),
            "segments": ceil_div(kernel.rows * layout.slices * team, THREADS),
        }
        launches = [Launch(entry, blocks[entry]) for entry in entries]
        sizes = layout.sizes | shared | {"team": team, "longest_short": longest}
        tuning = {"LANES": layout.lanes, "BATCH_ITEMS": batch}
        return Step("segments", layout.kernel, launches, sizes, layout.settings | {"RUN": run}, tuning, buffers)

    if not is_tiled:
        return [step(layout, "segments")]
    if kernel.length is None or (merging := _merging(layout)).lanes == layout.lanes:
        return [step(layout, "tiles", "segments")]
    return [step(layout, "tiles"), step(merging, "segments")]
