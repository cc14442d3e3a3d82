"""What is quicker to put in scratch memory first, though it could fuse into its consumers."""

from collections.abc import Mapping, Sequence

from opgen.functions import FUNCTIONS
from opgen.graph import expr
from opgen.graph.assumptions import holds
from opgen.graph.expr import ONE
from opgen.graph.node import REDUCING, Node
from opgen.plan.kernels import Grouped, Kernel, Rows, Runs
from opgen.plan.memory import Storage, on_device
from opgen.plan.patterns.windows import suits_windows

FEWEST_ELEMENTS = 2**20
FEWEST_COLUMNS = 32
FEWEST_REPEATS = 8


def repeated(nodes: Sequence[Node], stored: Mapping[Node, Storage]) -> list[Node]:
    """Costly values that vary along a row and are broadcast over many rows, as a table of sines is.

    `nodes` has operands first.
    """
    is_costly: dict[Node, bool] = {}
    rests_on_reduction: dict[Node, bool] = {}
    found = []
    for node in nodes:
        operands = [] if node in stored else [arg for arg in node.args if not arg.is_empty]
        own = node.op in FUNCTIONS and FUNCTIONS[node.op].is_costly and FUNCTIONS[node.op].operator in (None, "**")
        rests_on_reduction[node] = node.op in REDUCING or any(map(rests_on_reduction.get, operands))
        for arg in operands if node.op in (*FUNCTIONS, "broadcast") else ():
            is_candidate = is_costly[arg] and not rests_on_reduction[arg] and arg.ndim and arg.shape[-1] is not ONE
            if is_candidate and arg.size is not node.size and arg not in found:
                is_worthwhile = (node.size >= FEWEST_ELEMENTS) & (node.size >= arg.size * FEWEST_REPEATS)
                found += [arg] if holds(is_worthwhile) else []
        is_costly[node] = bool(operands) and (own or any(is_costly[arg] and arg not in found for arg in operands))
    return found


def read_across(kernels: Sequence[Kernel], stored: Mapping[Node, Storage]) -> list[Node]:
    """Large transposed operands of reductions. Lanes would each touch a sector of their own, so a copy is quicker."""
    across = set()
    for kernel in kernels:
        if isinstance(kernel, Runs) and suits_windows(kernel):
            continue
        along = kernel.entry if isinstance(kernel, Grouped) else kernel.row
        by_lane, lanes = kernel.column, kernel.columns
        if isinstance(kernel, Rows) and kernel.inner is not ONE:
            along, by_lane, lanes = kernel.column, kernel.beside, kernel.inner
        for load in on_device(kernel.formulas()):
            is_transposed = load.op == "load" and expr.terms(load.args[0]).get((along,)) == 1
            if is_transposed and by_lane in load.variables and holds(lanes >= FEWEST_COLUMNS):
                across.add(load.attr)
    return [
        node
        for node, storage in stored.items()
        if storage.buffer in across and storage.strides[-1] is not ONE and holds(node.size >= FEWEST_ELEMENTS)
    ]
