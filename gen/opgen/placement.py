"""Where a call's arrays lie in memory: those that it is given, and those that it makes."""

from dataclasses import replace
from typing import NamedTuple

from opgen.graph.assumptions import current
from opgen.graph.node import Node
from opgen.graph.trace import Graph
from opgen.graph.views import Order
from opgen.plan import memory
from opgen.plan.aliasing import Overlaps
from opgen.plan.fusion import Target
from opgen.plan.orders import reducing_in_order, shared_orders, stored_in_order
from opgen.tasks import Goal, Result


class Placement(NamedTuple):
    stored: dict[Node, memory.Storage]
    targets: list[Target]
    orders: dict[str, Order]  # by new result, where it is not the usual one


def buffer_name(result: Result) -> str:
    return result.given or f"{'d' * result.is_gradient}{result.name}#result"


def place(graph: Graph, goal: Goal, overlaps: Overlaps) -> Placement:
    layouts, orders = current().leaves, dict(goal.orders or ())
    stored = {node: memory.given(leaf, layouts[leaf], node.shape) for node, leaf in goal.arriving.items()}
    by_leaf = {storage.buffer.name: storage for storage in stored.values()}
    targets = []
    for result in goal.computed:
        node = result.node
        if result.given is None:
            buffer = memory.Buffer(buffer_name(result), result.dtype, is_result=True)
            storage = memory.contiguous(buffer, node.shape, orders.get(result.name, ()))
        else:
            storage = memory.given(result.given, layouts[result.given], node.shape)
            # With the same symbols for strides, the planner can see that addresses coincide.
            twins = [leaf for leaf, exact in overlaps.get(result.given, {}).items() if exact and leaf in by_leaf]
            storage = replace(storage, strides=by_leaf[twins[0]].strides) if twins else storage
        # The store rounds, which lets the planner see any transposing underneath.
        is_rounding = node.op == "cast" and not result.adds and node.dtype == result.dtype
        targets.append(Target(node.args[0] if is_rounding else node, storage, result.adds, result.condition))
    shared = shared_orders(targets, stored, results_follow=goal.orders is None)
    if goal.orders is None:
        orders = {e.name: shared[e.node.shape] for e in goal.computed if e.given is None and e.node.shape in shared}
    if shared:
        targets = [stored_in_order(each, shared) for each in reducing_in_order(targets, stored, shared, graph.labels)]
    return Placement(stored, targets, orders)
