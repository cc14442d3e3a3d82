"""Reductions along rows."""

from dataclasses import replace
from typing import NamedTuple

from opgen.graph.assumptions import divides, holds, smallest
from opgen.graph.expr import ceil_div
from opgen.plan import vectors
from opgen.plan.kernels import Rows
from opgen.plan.patterns.step import SECTOR_BYTES, THREADS, Launch, Step, Workspace

MOST_LANES = 1024
# A thread of a full block has 64 registers; half of them may hold its part of the row.
RESIDENT_ELEMENTS = 32


class _Layout(NamedTuple):
    width: int
    lanes: int
    items: int
    is_resident: bool


def _lay_out(kernel: Rows) -> _Layout:
    width = next(width for width in vectors.widths(kernel) if divides(width, kernel.columns))
    count = kernel.columns // width
    loads = vectors.vector_loads(vectors.vectorised(kernel, width, {}), kernel.row)
    usual_items = max(1, vectors.items_in_flight(kernel, width) // loads)
    most_items = max(usual_items, RESIDENT_ELEMENTS // width // loads)
    # Fewer than four lanes would leave parts of each memory sector to other instructions, unless the rows are tiny.
    is_tiny = holds(kernel.columns * vectors.element_bytes(kernel) < SECTOR_BYTES + 1)
    fewest_lanes = 1 if is_tiny else smallest([1, 2, 4], lambda lanes: count < lanes + 1)
    choices = [lanes for lanes in (2**power for power in range(11)) if fewest_lanes <= lanes <= MOST_LANES]
    lanes = smallest(choices, lambda lanes: count < lanes * usual_items + 1)
    if not holds(count < lanes * most_items + 1) or any(each.follows for each in kernel.accumulators):
        return _Layout(width, lanes, usual_items, False)
    options = [n for n in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32) if n < most_items] + [most_items]
    return _Layout(width, lanes, smallest(options, lambda items: count < lanes * items + 1), True)


def has_spare_registers(kernel: Rows) -> bool:
    layout = _lay_out(kernel)
    return layout.is_resident and layout.lanes < MOST_LANES


def schedule_rows(kernel: Rows, workspace: Workspace) -> list[Step]:
    # The sums go where the rest of the kernel goes.
    plain = _lay_out(replace(kernel, stores=[each for each in kernel.stores if not each.sums_rows]))
    threads = max(plain.lanes, THREADS)
    sizes = {"rows": kernel.rows, "columns": kernel.columns}
    if kernel.row_step is not None:
        sizes["row_step"] = kernel.row_step
    launch = Launch("rows", ceil_div(sizes.get("row_step", kernel.rows), threads // plain.lanes), threads)
    settings = {"VEC": plain.width, "resident": plain.is_resident}
    chosen = vectors.vectorised(kernel, plain.width, workspace.labels)
    return [Step("rows", chosen, [launch], sizes, settings, {"LANES": plain.lanes, "ITEMS": plain.items})]
