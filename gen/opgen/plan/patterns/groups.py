"""What the segment and run patterns share: lanes across a row, each with its own accumulators."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opgen.graph.assumptions import divides, smallest
from opgen.graph.expr import Expr, ceil_div
from opgen.plan import vectors
from opgen.plan.frames import ACCUMULATOR_BYTES, accumulator_bytes
from opgen.plan.kernels import Grouped
from opgen.plan.patterns.step import THREADS, WARP, Workspace

MOST_BYTES_IN_FLIGHT = 128


@dataclass(frozen=True)
class Lanes[G: Grouped]:
    kernel: G
    width: int
    lanes: int
    items: int
    slices: Expr  # how many groups of lanes it takes to span a row
    state_bytes: int  # at least the size of one lane's accumulators

    @property
    def groups(self) -> int:
        return THREADS // self.lanes

    @property
    def settings(self) -> dict[str, int | str]:
        return {"VEC": self.width, "STATE_BYTES": self.state_bytes}

    @property
    def sizes(self) -> dict[str, Expr]:
        kernel = self.kernel
        return {
            "rows": kernel.rows,
            "columns": kernel.columns,
            "entries": kernel.entries,
            "slices": self.slices,
        }

    def partial_bytes(self, count: Expr) -> Expr:
        """The scratch for `count` unfinished rows."""
        return count * self.slices * (self.lanes * self.state_bytes)


def _state_bytes(kernel: Grouped, width: int) -> int:
    each = (accumulator_bytes(a.node) * (width if a.per_column else 1) for a in kernel.accumulators)
    padded = sum(-(-size // 8) * 8 for size in each)
    return -(-padded // 16) * 16


def lay_out[G: Grouped](kernel: G, workspace: Workspace, most_lanes: int = WARP, wider: Sequence[int] = ()) -> Lanes[G]:
    """The widths in `wider` are tried beside the usual ones."""
    widths = sorted({*vectors.widths(kernel), *wider}, reverse=True)
    fitting = [width for width in widths if width in wider or _state_bytes(kernel, width) <= ACCUMULATOR_BYTES + 16]
    width = next((width for width in fitting if divides(width, kernel.columns)), 1)
    chosen = vectors.vectorised(kernel, width, workspace.labels)
    count = kernel.columns // width
    lanes = smallest([2**power for power in range(most_lanes.bit_length())], lambda lanes: count < lanes + 1)
    items = vectors.items_in_flight(kernel, width) // (
        1 if width == 1 or vectors.vector_loads(replace(chosen, finishing=[], stores=[])) <= 2 else 2
    )
    items = max(1, min(items, MOST_BYTES_IN_FLIGHT // (width * vectors.element_bytes(kernel))))
    return Lanes(chosen, width, lanes, items, ceil_div(count, lanes), _state_bytes(kernel, width))
