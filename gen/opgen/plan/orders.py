"""Goes through transposed arrays in the order in which they lie in memory.

Where all arrays of one shape lie alike, results of that shape do so too, and reductions over it follow.
"""

import itertools
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace

from opgen.graph import views
from opgen.graph.assumptions import holds
from opgen.graph.expr import ONE, ZERO, Expr
from opgen.graph.node import REDUCING, Node, Shape
from opgen.graph.reductions import along_axes, reduced_axes
from opgen.graph.views import Order, permuted
from opgen.plan.fusion import Target, nodes_under
from opgen.plan.memory import Storage, contiguous


def _order_of(storage: Storage) -> Order:
    """Empty for the usual order."""
    if storage == contiguous(storage.buffer, storage.shape):
        return ()
    long_axes, steps = [axis for axis, size in enumerate(storage.shape) if size is not ONE], storage.steps
    larger = {axis: sum(holds(steps[axis] < steps[other]) for other in long_axes) for axis in long_axes}
    by_step = sorted(long_axes, key=larger.__getitem__)
    moved = dict(zip(long_axes, by_step, strict=True))
    return () if by_step == long_axes else tuple(moved.get(axis, axis) for axis in range(len(steps)))


def _repeats_elements(storage: Storage) -> bool:
    return any(stride is ZERO and size is not ONE for size, stride in zip(storage.shape, storage.strides, strict=True))


def agreed_orders(arrays: Iterable[Storage]) -> dict[Shape, Order]:
    """By shape, the unusual orders that all of `arrays` agree on."""
    found: dict[Shape, set[Order]] = {}
    for storage in itertools.filterfalse(_repeats_elements, arrays):
        found.setdefault(storage.shape, set()).add(_order_of(storage))
    return {shape: order for shape, (order, *others) in found.items() if order and not others}


def shared_orders(
    targets: Sequence[Target], stored: Mapping[Node, Storage], results_follow: bool
) -> dict[Shape, Order]:
    """Those of operands and results together. With `results_follow`, new results have no say."""
    votes = [target.storage for target in targets if not (results_follow and target.storage.buffer.is_result)]
    for target in targets:
        nodes = nodes_under([target], stored)
        votes += [stored[node] for node in nodes if node in stored]
        # PyTorch's users count on such results being contiguous.
        if any(node.op in REDUCING and node not in stored for node in nodes):
            votes.append(contiguous(target.storage.buffer, target.storage.shape))
    return agreed_orders(votes)


def _turned(node: Node, orders: Mapping[Shape, Order]) -> Node:
    """A reduction as one over its operand's axes in their order."""
    values = node.args[0].args[0] if node.args[0].op == "reshape" else node.args[0]
    source, moves = (values.args[0], values.attr) if values.op == "transpose" else (values, range(values.ndim))
    axes = reduced_axes(values.shape, node)
    # Positions count along the axes as they were.
    if source.shape not in orders or axes is None or (node.mode.startswith("arg") and len(axes) > 1):
        return node
    order = [moves.index(axis) for axis in orders[source.shape]]
    values, mask = (views.transpose(views.reshape(each, values.shape), order) for each in node.args)
    result = along_axes(values, mask, node.mode, [order.index(axis) for axis in axes])
    return views.reshape(views.transpose(result, views.inverse_order(order)), node.shape)


def reducing_in_order(
    targets: Sequence[Target], stored: Container[Node], orders: Mapping[Shape, Order], labels: dict[Node | Expr, str]
) -> list[Target]:
    """The same work, with reductions going through their operands in `orders`. Labels follow their values."""
    new: dict[Node, Node] = {}
    for node in nodes_under(targets, stored):
        new[node] = node
        if node not in stored:
            rebuilt = node.with_args(map(new.__getitem__, node.args))
            new[node] = _turned(rebuilt, orders) if node.op == "reduce" else rebuilt
        if node in labels:
            labels.setdefault(new[node], labels[node])
    return [replace(each, node=new[each.node], condition=each.condition and new[each.condition]) for each in targets]


def stored_in_order(target: Target, orders: Mapping[Shape, Order]) -> Target:
    storage = target.storage
    if not (order := orders.get(storage.shape)) or target.condition:
        return target
    storage = contiguous(storage.buffer, storage.shape, order) if storage.buffer.is_result else storage
    storage = Storage(storage.buffer, permuted(storage.shape, order), permuted(storage.strides, order))
    return replace(target, node=views.transpose(target.node, order), storage=storage, is_in_order=True)
