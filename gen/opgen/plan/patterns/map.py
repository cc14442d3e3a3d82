"""Elementwise work and lookups, and the checks that run ahead of an op."""

import functools
from collections.abc import Iterable, Sequence

from opgen.graph import expr
from opgen.graph.assumptions import holds
from opgen.graph.dag import walk
from opgen.graph.expr import FALSE, ZERO, Expr, ceil_div
from opgen.plan import vectors
from opgen.plan.kernels import Map, Test
from opgen.plan.memory import on_device
from opgen.plan.packs import WITHIN_ROW, crossed_rows, with_two_rows
from opgen.plan.patterns.step import THREADS, Launch, Step, Workspace

CHECK_ITEMS = 4
# A thread's first search is long, and those for the entries after it are short.
SEARCHED_AT_ONCE = 16
LONG_LINE = 2048


def schedule_map(kernel: Map, workspace: Workspace) -> list[Step]:
    values = [store.value for store in kernel.stores]
    only_searches = {each.op for each in walk(values, lambda each: each.op == "search")} == {"cast", "search"}
    widths = [SEARCHED_AT_ONCE] if only_searches else vectors.widths(kernel)
    options = {width: vectors.vectorised(kernel, width, workspace.labels) for width in widths}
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
    settings: dict[str, int | str] = {"VEC": width, "ITEMS": items}
    settings["has_tail"] = width > 1 and vectors.is_plain(chosen)
    return [Step("map", chosen, [Launch("map", ceil_div(kernel.columns, THREADS * items * width))], sizes, settings)]


def check_blocks(sizes: Iterable[Expr]) -> Expr:
    return ceil_div(functools.reduce(functools.partial(expr.apply, "maximum"), sizes, ZERO), THREADS * CHECK_ITEMS)


def schedule_checks(tests: Sequence[Test]) -> Step:
    launch = Launch("check", check_blocks(test.size for test in tests))
    return Step("check", tuple(tests), [launch], {}, {"ITEMS": CHECK_ITEMS})
