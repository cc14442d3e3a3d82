"""Elementwise work and lookups, and the checks that run ahead of an op."""

import functools
from collections.abc import Iterable, Sequence

from opgen.functions import FUNCTIONS
from opgen.graph import expr
from opgen.graph.assumptions import divides, equal, holds, smallest
from opgen.graph.dag import walk
from opgen.graph.expr import FALSE, ZERO, Expr, ceil_div
from opgen.plan import vectors
from opgen.plan.kernels import Map, Test
from opgen.plan.memory import on_device
from opgen.plan.packs import WITHIN_ROW, crossed_rows, with_two_rows
from opgen.plan.patterns.step import SECTOR_BYTES, THREADS, WARP, Launch, Step, Workspace

CHECK_ITEMS = 4
# A thread's first search is long, and those for the entries after it are short.
SEARCHED_AT_ONCE = 16
TILE_LINES = 64
MOST_ELEMENTS = 32  # that a thread transposes at once
LONG_LINE = 2048
# In transcendental float32 functions. Longer code than this is quicker as a loop.
LONGEST_UNROLLED = 48


def schedule_map(kernel: Map, workspace: Workspace) -> list[Step]:
    values = [store.value for store in kernel.stores]
    only_searches = {each.op for each in walk(values, lambda each: each.op == "search")} == {"cast", "search"}
    widths = [SEARCHED_AT_ONCE] if only_searches else vectors.widths(kernel)
    options = {width: vectors.vectorised(kernel, width, workspace.labels) for width in widths}
    if (pitch := _transposing_pitch(kernel)) is not None:
        width = next(width for width in options if divides(width, pitch))
        return [_transposing(options[width], width, pitch)]
    width = min(reversed(options), key=lambda width: vectors.cost(options[width], width))
    sizes, chosen = {"elements": kernel.columns}, options[width]
    for row in crossed_rows(chosen.formulas(), kernel.column, width):
        # Nearly all vectors lie within a long row, and these get code of their own.
        is_long = "row_length" not in sizes and holds(row.args[1] >= LONG_LINE)
        sizes |= {"row_length": row.args[1]} if is_long else {}
        chosen = chosen.rewritten(
            functools.partial(with_two_rows, row, WITHIN_ROW if is_long else FALSE, workspace.labels)
        )
    # A lookup waits for memory twice in a row, so it needs more loads in flight. A search helps the thread's next.
    looks_up = any(each.op in ("bounded", "search") for each in on_device(chosen.formulas()))
    items = 1 if only_searches else max(1, (4 if looks_up else 2) // vectors.vector_loads(chosen))
    settings: dict[str, int | str] = {"VEC": width, "ITEMS": items, "transposes": False}
    settings["has_tail"] = width > 1 and vectors.is_plain(chosen)
    return [Step("map", chosen, [Launch("map", ceil_div(kernel.columns, THREADS * items * width))], sizes, settings)]


def _length(kernel: Map) -> int:
    """Of the code for one element, in the units of `LONGEST_UNROLLED`."""
    calls = [each for each in on_device(kernel.formulas()) if each.op in FUNCTIONS]
    return sum(4 if each.dtype == "float64" else 1 for each in calls if FUNCTIONS[each.op].is_transcendental)


def _transposing_pitch(kernel: Map) -> Expr | None:
    for _, pitch in vectors.loads_across_lines(kernel, kernel.column):
        size = vectors.element_bytes(kernel)
        has_many_lines = (pitch * size >= 2 * SECTOR_BYTES) & (kernel.columns >= pitch * TILE_LINES // 2)
        if holds(has_many_lines | (pitch >= LONG_LINE)) and equal(kernel.columns % pitch, 0):
            return pitch
    return None


def _transposing(kernel: Map, width: int, pitch: Expr) -> Step:
    # A warp takes at least a sector of each line, and more where lines are long or start inside sectors.
    size = vectors.element_bytes(kernel)
    sector, span = SECTOR_BYTES // (width * size), (32 if divides(SECTOR_BYTES, pitch * size) else 4) * width
    patch = smallest([each for each in (2, 4) if each >= sector] + [8], lambda each: pitch < span * each + 1)
    elements = min(MOST_ELEMENTS, LONGEST_UNROLLED // max(1, _length(kernel)))
    items = next((each for each in (8, 4, 2) if each <= patch and each * width <= elements), 1)
    lines = kernel.columns // pitch
    heights = [each for each in (4, 16, TILE_LINES) if each * patch >= WARP]
    heights += [2 * TILE_LINES] if holds(pitch >= LONG_LINE) else []
    tile_lines = smallest(heights, lambda each: lines < each + 1)
    across = ceil_div(pitch, THREADS * patch // tile_lines * width)
    sizes = {"lines": lines, "pitch": pitch, "tiles_across": across}
    settings = {"VEC": width, "ITEMS": items, "PATCH_VECTORS": patch, "TILE_LINES": tile_lines, "transposes": True}
    return Step("map", kernel, [Launch("map", across * ceil_div(lines, tile_lines))], sizes, settings)


def check_blocks(sizes: Iterable[Expr]) -> Expr:
    return ceil_div(functools.reduce(functools.partial(expr.apply, "maximum"), sizes, ZERO), THREADS * CHECK_ITEMS)


def schedule_checks(tests: Sequence[Test]) -> Step:
    launch = Launch("check", check_blocks(test.size for test in tests))
    return Step("check", tuple(tests), [launch], {}, {"ITEMS": CHECK_ITEMS})
