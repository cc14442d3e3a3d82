"""Elementwise work and lookups, and the checks that run ahead of an op."""

import functools
from collections.abc import Iterable, Sequence

from opgen.functions import FUNCTIONS
from opgen.graph import expr
from opgen.graph.assumptions import divides, equal, holds
from opgen.graph.expr import ZERO, Expr, ceil_div
from opgen.plan import vectors
from opgen.plan.kernels import Map, Test
from opgen.plan.memory import on_device
from opgen.plan.packs import with_two_rows
from opgen.plan.patterns.step import SECTOR_BYTES, THREADS, Launch, Step, Workspace

CHECK_ITEMS = 4
TILE_LINES = 64
# In transcendental float32 functions. Longer code than this outgrows the instruction cache.
LONGEST_UNROLLED = 48


def schedule_map(kernel: Map, workspace: Workspace) -> list[Step]:
    options = {width: vectors.vectorised(kernel, width, workspace.labels) for width in vectors.widths(kernel)}
    width = min(reversed(options), key=lambda width: vectors.cost(options[width], width))
    chosen = options[width].rewritten(lambda found: with_two_rows(found, kernel.column, width, workspace.labels))
    # A lookup waits for memory twice in a row, so it needs more loads in flight.
    looks_up = any(each.op == "bounded" for each in on_device(chosen.formulas()))
    items = max(1, (4 if looks_up else 2) // vectors.vector_loads(chosen))
    blocks, sizes = ceil_div(kernel.columns, THREADS * items * width), {"elements": kernel.columns}
    settings: dict[str, int | str] = {"VEC": width, "ITEMS": items, "transposes": False}
    settings["has_tail"] = width > 1 and vectors.is_plain(chosen)
    if (pitch := _transposing_pitch(kernel)) is not None:
        width = next(width for width in options if divides(width, pitch))
        # A warp takes at least a sector of each line, and more where lines are long enough to fill such tiles.
        sector = SECTOR_BYTES // (width * vectors.element_bytes(kernel))
        patch = 8 if holds(pitch >= 64 * width) else min(8, max(2, sector))
        items = next((n for n in (8, 4, 2) if n <= patch and n * width * _length(kernel) <= LONGEST_UNROLLED), 1)
        chosen, settings = options[width], {"VEC": width, "ITEMS": items, "PATCH_VECTORS": patch, "transposes": True}
        lines, across = kernel.columns // pitch, ceil_div(pitch, 4 * patch * width)
        blocks, sizes = across * ceil_div(lines, TILE_LINES), {"lines": lines, "pitch": pitch, "tiles_across": across}
    return [Step("map", chosen, [Launch("map", blocks)], sizes, settings)]


def _length(kernel: Map) -> int:
    """Of the code for one element, in the units of `LONGEST_UNROLLED`."""
    calls = [each for each in on_device(kernel.formulas()) if each.op in FUNCTIONS]
    return sum(4 if each.dtype == "float64" else 1 for each in calls if FUNCTIONS[each.op].is_transcendental)


def _transposing_pitch(kernel: Map) -> Expr | None:
    """How far apart in the result are elements that neighbour each other in an operand which runs across it."""
    for load in on_device(kernel.formulas()):
        if load.op != "load" or kernel.column not in load.variables:
            continue
        for monomial, scale in expr.terms(load.args[0]).items():
            if (
                scale == 1
                and len(monomial) == 1
                and monomial[0].op == "quotient"
                and monomial[0].args[0] is kernel.column
            ):
                pitch = monomial[0].args[1]
                # A value that is merely repeated along the line does not run across it.
                if all(kernel.column not in each for each in expr.terms(load.args[0])):
                    continue
                fills_tiles = (pitch * vectors.element_bytes(kernel) >= 2 * SECTOR_BYTES) & (
                    kernel.columns >= pitch * TILE_LINES // 2
                )
                if holds(fills_tiles) and equal(kernel.columns % pitch, 0):
                    return pitch
    return None


def check_blocks(sizes: Iterable[Expr]) -> Expr:
    return ceil_div(functools.reduce(functools.partial(expr.apply, "maximum"), sizes, ZERO), THREADS * CHECK_ITEMS)


def schedule_checks(tests: Sequence[Test]) -> Step:
    launch = Launch("check", check_blocks(test.size for test in tests))
    return Step("check", tuple(tests), [launch], {}, {"ITEMS": CHECK_ITEMS})
