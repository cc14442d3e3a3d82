"""Costly values of a whole row, as a norm's scale is, which narrow vectors would each work out again."""

from opgen import dtypes
from opgen.graph.assumptions import divides, holds
from opgen.graph.dag import walk
from opgen.graph.expr import ONE, TRUE, ZERO, Expr, rewrite
from opgen.plan.kernels import Kernel, Map, Store
from opgen.plan.memory import ACCUMULATED
from opgen.plan.patterns.map import schedule_map
from opgen.plan.patterns.step import Step, Workspace

# With less, one more launch and the values' own memory traffic cost more than they save.
FEWEST_ELEMENTS, SHORTEST_ROW = 2**23, 32
# A vector of this many columns spreads the cost well enough.
WIDE_ENOUGH = 4
# Each is an array, and a load for every vector.
MOST_VALUES = 4


def _is_row_value(value: Expr, row: Expr) -> bool:
    if not value.is_costly_call or not dtypes.is_float(value.dtype) or value.variables != {row}:
        return False
    # What the kernel itself accumulates is not known ahead of it.
    return all(each.op not in ACCUMULATED for each in walk([value]))


def stored_ahead[K: Kernel](kernel: K, row: Expr, rows: Expr, workspace: Workspace) -> tuple[list[Step], K]:
    """A map that stores them for each `row`, and `kernel` reading them; or no map, where it would not pay."""
    outermost = walk(kernel.formulas(), lambda each: _is_row_value(each, row))
    values = [each for each in outermost if _is_row_value(each, row)]
    is_large = (rows * kernel.columns >= FEWEST_ELEMENTS) & (kernel.columns >= SHORTEST_ROW)
    if not 0 < len(values) <= MOST_VALUES or not holds(is_large) or divides(WIDE_ENOUGH, kernel.columns):
        return [], kernel
    stores = [Store(workspace.allocate(each.dtype, rows * dtypes.itemsize(each.dtype)), row, each) for each in values]
    loads = {each.value: Expr.make("load", (row, TRUE), each.value.dtype, each.buffer) for each in stores}
    ahead = Map(rows=ONE, columns=rows, row=ZERO, column=row, stores=stores)
    return schedule_map(ahead, workspace), kernel.rewritten(lambda formulas: rewrite(formulas, loads, workspace.labels))
