"""For each kind of node, what one operand receives of the node's gradient."""

import functools
from collections.abc import Callable

from opgen import dtypes
from opgen.errors import Place
from opgen.functions import FUNCTIONS
from opgen.gradient.flow import Flow
from opgen.graph import builtins, lookups, reductions, views
from opgen.graph.elementwise import both, cast, on_arrays, where
from opgen.graph.expr import ONE, ZERO
from opgen.graph.interpreter import Interpreter
from opgen.graph.node import ALWAYS, REDUCING, Node, Stride, full, iota
from opgen.spec import syntax
from opgen.spec.model import Formula


def differentiable_operands(node: Node) -> list[int]:
    if node.op in FUNCTIONS:
        return [at for at, partial in enumerate(FUNCTIONS[node.op].partials) if partial]
    if node.op == "concatenate":
        return list(range(len(node.args)))
    if node.op == "cast":
        return [0] if dtypes.is_float(node.dtype) == dtypes.is_float(node.args[0].dtype) else []
    if node.op in REDUCING:
        return [] if node.mode.startswith("arg") else [0]
    return [0] if node.op in _RULES else []


def received(node: Node, position: int, flow: Flow) -> Flow:
    rule = _function if node.op in FUNCTIONS else _RULES[node.op]
    return rule(node, position, flow)


@functools.cache
def _parsed(text: str) -> Formula:
    return syntax.parse(text, (Place("<derivative>", 1, 1, text),))


def _function(node: Node, position: int, flow: Flow) -> Flow:
    partial = FUNCTIONS[node.op].partials[position]
    assert partial is not None
    # Constants as plain numbers, so that a derivative such as `a ** (b - 1)` simplifies.
    operands = [arg if arg.constant is None or arg.dtype == "bool" else _number(arg) for arg in node.args]
    names = dict(zip("abc", operands, strict=False), y=node, g=flow.value)
    value, when = (
        builtins.array(Interpreter(_parsed(text), names, {}).run()) for text in (partial.formula, partial.when)
    )
    passed = Flow(value, flow.mask, flow.is_zeroed and value is flow.value).within(when)
    return passed.summed(node.shape, node.args[position].shape)


def _number(constant: Node) -> float:
    return int(constant.constant) if constant.constant in range(-8, 9) else float(constant.constant)


def _unchanged(node: Node, position: int, flow: Flow) -> Flow:
    return flow


def _broadcast(node: Node, position: int, flow: Flow) -> Flow:
    return flow.summed(node.shape, node.args[0].shape)


def _reshape(node: Node, position: int, flow: Flow) -> Flow:
    return flow.viewed(node.shape, lambda x: views.reshape(x, node.args[0].shape))


def _transpose(node: Node, position: int, flow: Flow) -> Flow:
    return flow.viewed(node.shape, lambda x: views.transpose(x, views.inverse_order(node.attr)))


def _slice(node: Node, position: int, flow: Flow) -> Flow:
    value, mask = (
        views.unslice(views.broadcast_to(x, node.shape), node.attr, node.args[0].shape)
        for x in (flow.zeroed, flow.mask)
    )
    return Flow(value, mask, True)


def _unslice(node: Node, position: int, flow: Flow) -> Flow:
    return flow.viewed(node.shape, lambda x: views.strided(x, node.attr, node.args[0].shape[node.attr.axis]))


def _concatenate(node: Node, position: int, flow: Flow) -> Flow:
    sizes = [part.shape[node.attr] for part in node.args]
    stride = Stride(node.attr, sum(sizes[:position], ZERO), 1)
    return flow.viewed(node.shape, lambda x: views.strided(x, stride, sizes[position]))


def _lookup(node: Node, position: int, flow: Flow) -> Flow:
    table, valid, *indices = node.args
    dims = table.shape[: len(indices)]
    if own_axes := lookups.own_axes(node):
        # No element is read twice, so comparing positions does the work of a sort.
        entry_shape = views.joint_shape([each.shape for each in indices])
        compact = tuple(size if at in own_axes else ONE for at, size in enumerate(dims))
        ones = (ONE,) * table.ndim

        def beside_table(x: Node) -> Node:
            return views.reshape(views.broadcast_to(x, entry_shape), compact + ones[len(dims) :])

        hits = [
            on_arrays("equal", beside_table(each), views.reshape(iota(size), views.with_size(ones, at, size)))
            for at, (each, size) in enumerate(zip(indices, dims, strict=True))
            if at not in own_axes
        ]
        placed = flow.viewed(node.shape, lambda x: views.reshape(x, compact + table.shape[len(dims) :]))
        return placed.within(beside_table(valid), *hits)
    values = views.broadcast_to(flow.value, node.shape)
    total = reductions.scatter(values, flow.needed_mask, "sum", valid, indices, dims)
    count = reductions.scatter_count(values, flow.mask, valid, indices, dims)
    return Flow(total, on_arrays("greater", count, 0), True)


def _groups(node: Node) -> tuple[Callable[[Node], Node], Node]:
    """How a result spreads back over its group's elements, and which elements are in a group."""
    if node.op == "reduce":
        return lambda x: views.reshape(x, (node.shape[0], ONE, node.shape[1])), ALWAYS
    entries, columns = node.args[0].shape
    if node.op == "scatter":
        valid, *indices = node.args[2:]
        dims = node.attr.dims
    else:
        offsets, checked = node.args[2:]
        indices, dims = [Node.make("segment_ids", (offsets, checked), (entries,), "int64")], node.shape[:1]
        valid = ALWAYS if offsets.size is dims[0] else on_arrays("less", indices[0], dims[0])

    def spread(x: Node) -> Node:
        return lookups.unchecked_lookup(views.reshape(x, (*dims, columns)), valid, indices)

    return spread, views.reshape(views.broadcast_to(valid, (entries,)), (entries, ONE))


def winners(node: Node) -> Node:
    """Which element of each group a `max` or `min` took."""
    return reductions.sibling(node, node.args[0], "arg" + node.mode)


def _reduction(node: Node, position: int, flow: Flow) -> Flow:
    values, mask = node.args[:2]
    spread, grouped = _groups(node)
    back = flow.viewed(node.shape, spread).within(mask, grouped)
    if node.mode in ("max", "min"):
        entries = values.shape[-2]
        return back.within(on_arrays("equal", spread(winners(node)), views.reshape(iota(entries), (entries, ONE))))
    if node.mode == "prod":
        is_zero = on_arrays("equal", values, 0)
        zeros = spread(reductions.sibling(node, cast(is_zero, reductions.counter_dtype(values.shape[-2])), "sum"))
        nonzero = where(is_zero, full(1, values.dtype), values)
        others = on_arrays("divide", spread(reductions.sibling(node, nonzero, "prod")), nonzero)
        no_other_zero = on_arrays("equal", zeros, is_zero)
        return Flow(on_arrays("multiply", back.value, others), both(back.mask, no_other_zero))
    return back


_RULES: dict[str, Callable[[Node, int, Flow], Flow]] = {
    "cast": _unchanged,
    "stored": _unchanged,
    "broadcast": _broadcast,
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "unslice": _unslice,
    "concatenate": _concatenate,
    "lookup": _lookup,
    **dict.fromkeys(REDUCING, _reduction),
}
