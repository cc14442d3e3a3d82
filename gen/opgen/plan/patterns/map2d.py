"""Elementwise work in tiles of rows and columns.

An operand that runs across the rows goes through shared memory, and what depends on the column alone is worked out once
for several rows.
"""

from opgen.dtypes import INDEX, itemsize
from opgen.graph.assumptions import divides, equal, holds, smallest
from opgen.graph.expr import ZERO, Expr, ceil_div, rewrite
from opgen.plan import vectors
from opgen.plan.kernels import Map, Tiled
from opgen.plan.memory import on_device
from opgen.plan.packs import ACCESS_BYTES, LANE
from opgen.plan.patterns.row_values import stored_ahead
from opgen.plan.patterns.step import SECTOR_BYTES, THREADS, Launch, Step, Workspace, power_of_two_above

# An item's place in its tile.
DOWN, ACROSS = (Expr.make("var", (), INDEX, (name, ZERO)) for name in ("down", "across"))
# With fewer and shorter rows, a plain map finds the rest of each sector in the cache.
FEWEST_ROWS, LONG_ROW = 32, 2048
# More would not always fit in shared memory.
MOST_TILES = 4
TILE_BYTES = 16384  # of all tiles together
SMALLEST_TILE, LARGEST_TILE = 1024, 8192
TALLEST, WIDEST = 64, 128  # where that side of the array is the shorter one
MOST_ITEMS, BYTES_IN_FLIGHT = 16, 64
# In transcendental float32 functions. Longer code than this is quicker as a loop.
LONGEST_UNROLLED = 48


def _tiled_loads(kernel: Map) -> list[Expr]:
    """Not lookups, whose indices may lie the other way."""
    across = vectors.loads_across(kernel, kernel.row, kernel.column, kernel.columns, 0)
    return [load for load in across if all(each.dtype in (INDEX, "bool") for each in on_device(load.args))][:MOST_TILES]


def _costly_calls(kernel: Map) -> list[Expr]:
    return [each for each in on_device(kernel.formulas()) if each.is_costly_call]


def _in_suitable_rows(kernel: Map, workspace: Workspace) -> Map | None:
    rows = [each for each in on_device(kernel.formulas()) if each.op == "quotient" and each.args[0] is kernel.column]
    lengths = [row.args[1] for row in rows if row.args[1].on_host]
    splits = [kernel.in_rows(kernel.columns // length, length, workspace.labels) for length in lengths]
    transposing = [split for split in splits if _tiled_loads(split)]
    sharing = [split for split in splits if any(each.variables == {split.column} for each in _costly_calls(split))]
    for split in transposing + sharing:
        spans_sectors = split.columns * vectors.element_bytes(kernel) >= 2 * SECTOR_BYTES
        is_large = (spans_sectors & (split.rows >= FEWEST_ROWS)) | (split.columns >= LONG_ROW)
        if holds(is_large) and equal(kernel.columns % split.columns, 0):
            return split
    return None


def _tile_rows(kernel: Map, elements: int) -> int:
    sides = [2**power for power in range(2, WIDEST.bit_length())]
    if holds(kernel.rows >= kernel.columns):
        return elements // smallest(sides[1:], lambda side: kernel.columns < side + 1)
    # Where rows start inside sectors, a tile's edges write parts of sectors, so they should be far apart.
    tallest = TALLEST if divides(SECTOR_BYTES, kernel.columns * vectors.element_bytes(kernel)) else elements // WIDEST
    return smallest([side for side in sides if side <= tallest], lambda side: kernel.rows < side + 1)


def _batch_items(width: int, size: int, most_elements: int) -> int:
    most = min(MOST_ITEMS, BYTES_IN_FLIGHT // (width * size), most_elements // width)
    return power_of_two_above(max(1, most) + 1) // 2


def _code_length(kernel: Map) -> int:
    """For one element, in the units of `LONGEST_UNROLLED`."""
    calls = [each for each in on_device(kernel.formulas()) if each.is_transcendental_call]
    return sum(4 if each.dtype == "float64" else 1 for each in calls)


def _through_tiles(kernel: Map, loads: list[Expr], height: int, width: int, labels: dict[Expr, str]) -> Tiled:
    """Vectors of `height` rows fill the tiles, and vectors of `width` columns read them."""
    tiles, reads = {}, {}
    fills = vectors.in_lanes(loads, kernel.row, kernel.rows, height, labels)
    for number, (load, fill) in enumerate(zip(loads, fills, strict=True)):
        tile = Expr.make("var", (), load.dtype, (f"{load.attr.name.partition('#')[0]}_tile#{number}", ZERO))
        line = Expr.make("element", (tile, DOWN), load.dtype)
        tiles[tile], reads[load] = fill, Expr.make("element", (line, ACROSS + LANE * (width > 1)), load.dtype)
    reading = kernel.rewritten(lambda formulas: rewrite(formulas, reads, labels))
    return Tiled(**vars(vectors.vectorised(reading, width, labels)), tiles=tiles)


def schedule_map2d(kernel: Map, workspace: Workspace) -> list[Step]:
    """Nothing where a plain map does as well."""
    if (split := _in_suitable_rows(kernel, workspace)) is None:
        return []
    ahead, kernel = stored_ahead(split, split.row, split.rows, workspace)
    columns, loads = kernel.columns, _tiled_loads(kernel)
    sizes = [itemsize(load.dtype) for load in loads] or [vectors.element_bytes(kernel)]
    elements = max(SMALLEST_TILE, min(LARGEST_TILE, TILE_BYTES // power_of_two_above(sum(sizes))))
    tile_rows, per_thread = _tile_rows(kernel, elements), elements // THREADS
    tile_columns = elements // tile_rows
    heights = [each for each in (16, 8, 4, 2, 1) if each <= min(tile_rows, per_thread, ACCESS_BYTES // max(sizes))]
    widths = [each for each in vectors.widths(kernel) if each <= min(tile_columns, per_thread)]
    height = next(each for each in heights if divides(each, kernel.rows))
    width = next(each for each in widths if divides(each, columns))
    unrolled = min(per_thread, LONGEST_UNROLLED // max(1, _code_length(kernel)))
    tiles_across = ceil_div(columns, tile_columns)
    return [
        *ahead,
        Step(
            "map2d",
            _through_tiles(kernel, loads, height, width, workspace.labels),
            [Launch("map2d", tiles_across * ceil_div(kernel.rows, tile_rows))],
            {"rows": kernel.rows, "columns": columns, "tiles_across": tiles_across},
            {
                "TILE_ROWS": tile_rows,
                "TILE_COLUMNS": tile_columns,
                "FILL_VEC": height,
                "FILL_ITEMS": _batch_items(height, max(sizes), per_thread),
                "VEC": width,
                "ITEMS": _batch_items(width, vectors.element_bytes(kernel), unrolled),
            },
        ),
    ]
