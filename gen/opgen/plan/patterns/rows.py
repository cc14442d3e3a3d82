"""Reductions along rows."""

from opgen.graph.assumptions import divides, holds, smallest
from opgen.graph.expr import ceil_div
from opgen.plan import vectors
from opgen.plan.kernels import Rows
from opgen.plan.patterns.step import THREADS, Launch, Step, Workspace

MOST_LANES = 1024
# A thread of a full block has 64 registers; half of them may hold its part of the row.
RESIDENT_ELEMENTS = 32


def schedule_rows(kernel: Rows, workspace: Workspace) -> list[Step]:
    width = next(width for width in vectors.widths(kernel) if divides(width, kernel.columns))
    chosen = vectors.vectorised(kernel, width, workspace.labels)
    count = kernel.columns // width
    usual_items = max(1, (4 if width > 1 else 8) // vectors.vector_loads(chosen))
    most_items = max(usual_items, RESIDENT_ELEMENTS // width // vectors.vector_loads(chosen))
    # Fewer than four lanes would leave parts of each memory sector to other instructions.
    fewest_lanes = smallest([1, 2, 4], lambda lanes: count < lanes + 1)
    choices = [lanes for lanes in (2**power for power in range(11)) if fewest_lanes <= lanes <= MOST_LANES]
    lanes = smallest(choices, lambda lanes: count < lanes * usual_items + 1)
    resident = holds(count < lanes * most_items + 1) and not any(each.follows for each in kernel.accumulators)
    items = usual_items
    if resident:
        items = smallest(
            [n for n in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32) if n < most_items] + [most_items],
            lambda n: count < lanes * n + 1,
        )
    threads = max(lanes, THREADS)
    launch = Launch("rows", ceil_div(kernel.rows, threads // lanes), threads)
    sizes = {"rows": kernel.rows, "columns": kernel.columns}
    return [
        Step(
            "rows",
            chosen,
            [launch],
            sizes,
            {"VEC": width, "resident": resident},
            {"LANES": lanes, "ITEMS": items},
        )
    ]
