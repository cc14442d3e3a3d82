"""Arrays that are zero but for the rows that scatters reach, as a table's gradient is."""

import functools
from collections.abc import Mapping

from opgen.functions import FUNCTIONS
from opgen.graph import expr, lookups, reductions, views
from opgen.graph.elementwise import both, cast, on_arrays
from opgen.graph.expr import ONE, Expr
from opgen.graph.node import ALWAYS, Node, full

_ELEMENTWISE = frozenset({*FUNCTIONS, "cast", "stop", "broadcast"})
# The operands that must all be zero for a function's result to be zero.
_ZERO_WITH = {"add": (0, 1), "subtract": (0, 1), "where": (1, 2), "_poison": (1,), "_or_zero": (1,)}
_ZERO_WITH |= dict.fromkeys(("divide", "negative", "cast", "stop", "broadcast"), (0,))


def _shares_rows(node: Node, operand: Node, rows: Expr) -> bool:
    """Whether `operand` of an elementwise `node` has the same rows outermost, and is not spread along them."""
    first = node.shape[0] if node.ndim else ONE
    return operand.shape[:1] == node.shape[:1] and operand.ndim == node.ndim and first // rows * rows is first


def scatters_behind(node: Node, rows: Expr) -> list[Node] | None:
    """The scatters outside whose rows `node` is zero, or None if it is not of that kind."""
    if node.constant == 0 or node.is_empty:
        return []
    if node.op == "scatter":
        return [node] if node.attr.dims[0] is rows and node.mode == "sum" else None
    if node.op == "reshape":
        return scatters_behind(node.args[0], rows)
    if node.op not in (*_ZERO_WITH, "multiply"):
        return None

    def behind(at: int) -> list[Node] | None:
        operand = node.args[at]
        return scatters_behind(operand, rows) if operand.op == "fill" or _shares_rows(node, operand, rows) else None

    if node.op == "multiply":
        return next((found for at in (0, 1) if (found := behind(at)) is not None), None)
    parts = [behind(at) for at in _ZERO_WITH[node.op]]
    return None if None in parts else list(dict.fromkeys(each for part in parts for each in part or ()))


def _is_same_across(node: Node, columns: Expr) -> bool:
    """Whether `node` is known to be constant within each stretch of `columns` elements."""
    if node.op == "fill" or columns is ONE:
        return True
    if node.op == "reshape":
        return _is_same_across(node.args[0], columns)
    axes = next((n for n in range(1, node.ndim + 1) if expr.product(node.shape[-n:]) is columns), 0)
    if node.op == "lookup":
        return 0 < axes <= node.args[0].ndim - len(node.args[2:]) and _is_same_across(node.args[0], columns)
    tails = [(arg, views.padded(arg.shape, node.ndim)[-axes:]) for arg in node.args]
    return (
        node.op in _ELEMENTWISE
        and axes > 0
        and all(
            expr.product(tail) is ONE or (tail == node.shape[-axes:] and _is_same_across(arg, columns))
            for arg, tail in tails
        )
    )


def _entry_mask(scatter: Node) -> Node:
    """The scatter's mask, as one column if that says it all."""
    mask = scatter.args[1]
    return views.sliced(mask, 1, None, ONE) if _is_same_across(mask, mask.shape[1]) else mask


def touched_rows(scatters: list[Node], rows: Expr) -> Node:
    """For each row, whether any of the scatters adds anything to it, be it zero."""

    def touched(scatter: Node) -> Node:
        mask, (valid, *indices) = _entry_mask(scatter), scatter.args[2:]
        ones = full(1, reductions.counter_dtype(mask.shape[0]), mask.shape)
        counts = reductions.scatter(ones, mask, "sum", valid, indices, scatter.attr.dims)
        reached = on_arrays("greater", views.reshape(counts, (rows, counts.size // rows)), 0)
        return reductions.reduce(reached, "any", [1], False, ALWAYS)

    return functools.reduce(
        functools.partial(on_arrays, "bitwise_or"), map(touched, scatters), full(False, "bool", (rows,))
    )


def row_of_entries(scatter: Node) -> Node:
    """The row that each entry goes to, and for one that is left out the number of rows."""
    valid, first = scatter.args[2:4]
    rows = scatter.attr.dims[0]
    kept = both(valid, reductions.reduce(_entry_mask(scatter), "any", [1], False, ALWAYS))
    return on_arrays("where", kept, first, cast(rows, "int64"))


def only_rows(node: Node, rows: Expr, chosen: Node, places: Mapping[Node, Node]) -> Node:
    """The `chosen` rows of `node`. `places` has, for each scatter's entries, their row's place among those."""

    def resized(shape: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return (shape[0] // rows * chosen.size, *shape[1:])

    @functools.cache
    def taken(node: Node) -> Node:
        """Gives the right elements in the right order, in any shape."""
        if node in places:
            values, mask, valid, _, *others = node.args
            valid = both(valid, on_arrays("less", places[node], chosen.size))
            return reductions.scatter(values, mask, "sum", valid, [places[node], *others], resized(node.attr.dims))
        if node.op == "reshape":
            return taken(node.args[0])
        if node.op in _ELEMENTWISE and _shares_rows(node, node, rows):
            operands = [operand(arg) if _shares_rows(node, arg, rows) else arg for arg in node.args]
            return Node.make(node.op, operands, resized(node.shape), node.dtype, node.attr)
        return lookups.unchecked_lookup(views.reshape(node, (rows, node.size // rows)), ALWAYS, [chosen])

    def operand(node: Node) -> Node:
        return views.reshape(taken(node), resized(node.shape))

    return full(0, node.dtype, resized(node.shape)) if chosen.is_empty or node.is_empty else operand(node)
