"""What is quicker to put in scratch memory first, though it could fuse into its consumers; and the reverse."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence

from opgen import dtypes
from opgen.functions import FUNCTIONS
from opgen.graph.assumptions import holds
from opgen.graph.dag import walk
from opgen.graph.expr import ONE, ZERO, Expr
from opgen.graph.node import REDUCING, Node
from opgen.plan.kernels import Grouped, Kernel, Map, Rows, Runs, Segments
from opgen.plan.memory import Buffer, Storage, on_device
from opgen.plan.patterns.rows import reads_across_rows
from opgen.plan.patterns.runs import leaves_empty_rows_alone, stores_across
from opgen.plan.patterns.step import SECTOR_BYTES
from opgen.plan.patterns.windows import suits_windows
from opgen.plan.vectors import FEWEST_LANES_ACROSS, loads_across, loads_across_lines

FEWEST_ELEMENTS = 2**20
FEWEST_REPEATS = 8
FEWEST_READS = 4
# With fewer entries than this, most of a scatter's result is filled in, which uses whole sectors anyway.
MOST_ROWS_PER_ENTRY = 8
MOST_WRITTEN_TERMS = 4
MOST_WRITTEN_STEPS = 4000
# The shortest side of an operand that is worth a copy where neighbouring entries share no sectors, as after a sort.
SHORTEST_SIDE = 8


def short_sums(nodes: Sequence[Node], stored: Mapping[Node, Storage]) -> set[Node]:
    """Sums of so few terms, such as a vector's three, that they are best written out. `nodes` has operands first."""
    repeats: dict[Node, int] = {}  # of the innermost work, in sums of such sums
    rests_on_scatter: dict[Node, bool] = {}
    found = set()
    for node in nodes:
        operands = () if node in stored else node.args
        repeats[node] = max((repeats[arg] for arg in operands), default=1)
        # An optimizer sums along a gradient's row inside the scatter's own kernel.
        rests_on_scatter[node] = node.op == "scatter" or any(rests_on_scatter[arg] for arg in operands)
        if operands and node.op == "reduce" and node.mode == "sum" and not rests_on_scatter[node]:
            length = node.args[0].shape[1]
            is_short = length.op == "const" and length.attr <= MOST_WRITTEN_TERMS
            if is_short and repeats[node] * length.attr * len(nodes) <= MOST_WRITTEN_STEPS:
                repeats[node] *= length.attr
                found.add(node)
    return found


def repeated(nodes: Sequence[Node], stored: Mapping[Node, Storage]) -> list[Node]:
    """Costly values that vary along a row and are broadcast over many rows, as a table of sines is.

    `nodes` has operands first.
    """
    is_costly: dict[Node, bool] = {}
    rests_on_reduction: dict[Node, bool] = {}
    found = []
    for node in nodes:
        operands = [] if node in stored else [arg for arg in node.args if not arg.is_empty]
        own = node.op in FUNCTIONS and FUNCTIONS[node.op].is_transcendental
        rests_on_reduction[node] = node.op in REDUCING or any(map(rests_on_reduction.get, operands))
        for arg in operands if node.op in (*FUNCTIONS, "broadcast") else ():
            is_candidate = is_costly[arg] and not rests_on_reduction[arg] and arg.ndim and arg.shape[-1] is not ONE
            if is_candidate and arg.size is not node.size and arg not in found:
                is_worthwhile = (node.size >= FEWEST_ELEMENTS) & (node.size >= arg.size * FEWEST_REPEATS)
                found += [arg] if holds(is_worthwhile) else []
        is_costly[node] = bool(operands) and (own or any(is_costly[arg] and arg not in found for arg in operands))
    return found


def reduced_again(nodes: Sequence[Node], stored: Container[Node], written_out: Container[Node]) -> list[Node]:
    """What is made from the results of reductions, one for one, and is then reduced itself, as a batch's losses are.

    The first kernel finishes it while its row is in the cache, and hands on one array. `nodes` has operands first.
    """
    sizes: dict[Node, set[Expr]] = {}  # of the nearest reductions
    found = []
    for node in nodes:
        sizes[node] = set() if node in stored else set().union(*map(sizes.__getitem__, node.args))
        if node.op in REDUCING and node not in stored and node not in written_out:
            values = node.args[0]
            found += [values] if node.op == "reduce" and values.size in sizes[values] else []
            sizes[node] = {node.size} if node.op == "reduce" else set()
    return list(dict.fromkeys(found))


def _is_looked_up(node: Node) -> bool:
    return (node.args[0] if node.op == "cast" else node).op == "lookup"


def _gathered_for_sums(values: Node, stored: Container[Node], written_out: Container[Node]) -> list[Node]:
    """Where lookups meet below the written-out sums in `values`, for which every element would gather a whole row."""
    sums = [node for node in walk([values], stored.__contains__) if node in written_out]
    below = walk(sums, lambda node: node in stored or node.op == "lookup")
    joins = [node for node in below if node.op in FUNCTIONS and len(set(filter(_is_looked_up, node.args))) > 1]
    return [node for node in joins if node.size is values.size]


def gathered_at_random(kernels: Sequence[Kernel], stored: Container[Node], written_out: Container[Node]) -> list[Node]:
    """Narrow rows that a scatter makes from several lookups. In sorted order, every operand would cost a sector."""
    found: list[Node] = []
    for kernel in kernels:
        for each in kernel.accumulators if isinstance(kernel, Runs) else ():
            values = each.node.args[0]
            if sum(part.op == "bounded" for part in on_device([each.value])) >= 2:
                is_narrow = values.shape[1] * dtypes.itemsize(values.dtype) < SECTOR_BYTES + 1
                if holds(is_narrow & (values.size >= FEWEST_ELEMENTS)):
                    found += *_gathered_for_sums(values, stored, written_out), values
    return list(dict.fromkeys(found))


def _read_across(kernel: Kernel) -> list[Buffer]:
    if isinstance(kernel, Map):
        # A map would give each of a stencil's reads a tile of its own.
        loads = [each for each in on_device(kernel.formulas()) if each.op == "load"]
        counts = Counter(each.attr for each in loads if kernel.column in each.variables)
        return [load.attr for load, _ in loads_across_lines(kernel, kernel.column) if counts[load.attr] >= FEWEST_READS]
    if (isinstance(kernel, Runs) and suits_windows(kernel)) or (isinstance(kernel, Rows) and reads_across_rows(kernel)):
        return []
    if isinstance(kernel, Segments) and kernel.columns is ONE:
        found = loads_across_lines(kernel, kernel.entry)
        loads = [load for load, length in found if holds(length >= FEWEST_LANES_ACROSS)]
        loads += loads_across(kernel, kernel.row, kernel.entry, kernel.rows, SHORTEST_SIDE)
        return [each.attr for each in loads]
    if isinstance(kernel, Runs):
        return [each.attr for each in loads_across(kernel, kernel.entry, kernel.column, kernel.columns, SHORTEST_SIDE)]
    along, by_lane, lanes = kernel.entry if isinstance(kernel, Segments) else kernel.row, kernel.column, kernel.columns
    if isinstance(kernel, Rows) and kernel.inner is not ONE:
        along, by_lane, lanes = kernel.column, kernel.beside, kernel.inner
    return [each.attr for each in loads_across(kernel, along, by_lane, lanes)]


def _transposed_operand(node: Node, stored: Container[Node]) -> Node:
    node = node.args[0]
    return _transposed_operand(node, stored) if node.op in ("cast", "reshape") and node not in stored else node


def _elements_visited(kernel: Kernel) -> Expr:
    lines = kernel.entries if isinstance(kernel, Grouped) else kernel.rows
    return lines * kernel.columns * (kernel.inner if isinstance(kernel, Rows) else ONE)


def read_across(kernels: Sequence[Kernel], nodes: Sequence[Node], stored: Mapping[Node, Storage]) -> list[Node]:
    """Large transposed operands for which lanes would each touch a sector of their own, so that a copy is quicker.

    It may be the caller who transposed them, or a formula.
    """
    by_caller = [node for node, at in stored.items() if node.ndim > 1 and at.strides[-1] not in (ZERO, ONE)]
    buffers = {node: stored[node].buffer for node in by_caller}
    for node in (each for each in nodes if each.op == "transpose"):
        if (source := _transposed_operand(node, stored)) in stored and source not in by_caller:
            buffers[node] = stored[source].buffer
    found = []
    for kernel in kernels:
        across = _read_across(kernel)
        for node in (node for node, buffer in buffers.items() if buffer in across):
            is_mostly_read = _elements_visited(kernel) * 2 >= node.size
            found += [node] if holds(is_mostly_read & (node.size >= FEWEST_ELEMENTS)) else []
    return list(dict.fromkeys(found))


def written_across(kernels: Sequence[Kernel]) -> list[Node]:
    """Large scatters whose results are stored transposed, for which lanes would likewise touch a sector each."""
    found = []
    for kernel in kernels:
        # Several accumulators would each get a kernel of their own.
        if isinstance(kernel, Runs) and stores_across(kernel) and len(kernel.accumulators) == 1:
            is_large = (kernel.columns >= FEWEST_LANES_ACROSS) & (kernel.rows * kernel.columns >= FEWEST_ELEMENTS)
            is_dense = kernel.rows < kernel.entries * MOST_ROWS_PER_ENTRY
            if not leaves_empty_rows_alone(kernel) and not suits_windows(kernel) and holds(is_large & is_dense):
                found.append(kernel.accumulators[0].node)
    return found
