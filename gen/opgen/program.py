"""The generator from end to end: a task and a call's arguments in, CUDA sources out."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from opgen.errors import Problem, SpecError
from opgen.graph.arguments import Arguments, leaves_of
from opgen.graph.assumptions import Assumptions, assuming, current
from opgen.graph.interpreter import MISUSE, is_assertion, place_of
from opgen.graph.node import Shape
from opgen.graph.trace import Graph, trace
from opgen.graph.views import Order
from opgen.limits import TooLarge
from opgen.plan import memory
from opgen.plan.aliasing import Overlaps
from opgen.plan.fusion import Target
from opgen.plan.orders import in_order, shared_orders
from opgen.plan.planner import Plan, plan
from opgen.render.cuda import Rendered, render
from opgen.spec.model import Spec
from opgen.tasks import Goal, Result, Task


@dataclass(frozen=True)
class Program:
    """Serves every call of the same structure that passes the guards in `assumptions`."""

    graph: Graph
    goal: Goal
    plan: Plan
    kernels: list[Rendered]
    assumptions: Assumptions
    orders: dict[Shape, Order]  # of the new results' axes in memory, where it is not the usual one


def buffer_name(result: Result) -> str:
    return result.given or f"{'d' * result.is_gradient}{result.name}#result"


@contextlib.contextmanager
def tracing(spec: Spec, arguments: Arguments, example: Arguments | None = None) -> Iterator[Graph]:
    """The graph for a call, with its assumptions in force. Errors come out naming the op."""
    with assuming(Assumptions(leaves_of(arguments), example and leaves_of(example))):
        try:
            yield trace(spec, arguments)
        except MISUSE as error:
            vars(error).update(cause=str(error))
            error.args = (f"{spec.name}: {error}",)
            if (place := place_of(error)) and not is_assertion(error):
                error.add_note(f"at {place}: {place.text.strip()}")
            raise


def generate(spec: Spec, task: Task, arguments: Arguments, overlaps: Overlaps | None = None) -> Program:
    with tracing(spec, arguments) as graph:
        goal = task.goal(graph)
        assumptions = current()
    # An input that is updated in place overlaps itself.
    written = [result.given for result in goal.results if result.given]
    overlaps = {leaf: {**(overlaps or {}).get(leaf, {}), leaf: True} for leaf in written}
    for result in goal.results:
        for leaf in goal.needed_later.intersection(overlaps.get(result.given or "", ())):
            raise ValueError(f"{spec.name}: the gradient needs {leaf}, which this call would overwrite")
    with assuming(assumptions):
        layouts = assumptions.leaves
        stored = {node: memory.given(leaf, layouts[leaf], node.shape) for node, leaf in goal.arriving.items()}
        by_leaf = {storage.buffer.name: storage for storage in stored.values()}
        targets = []
        for result in goal.computed:
            node = result.node
            if result.given is None:
                storage = memory.contiguous(
                    memory.Buffer(buffer_name(result), result.dtype, is_result=True), node.shape
                )
            else:
                storage = memory.given(result.given, layouts[result.given], node.shape)
                # With the same symbols for strides, the planner can see that addresses coincide.
                twins = [leaf for leaf, exact in overlaps.get(result.given, {}).items() if exact and leaf in by_leaf]
                storage = replace(storage, strides=by_leaf[twins[0]].strides) if twins else storage
            # The store rounds, which lets the planner see any transposing underneath.
            is_rounding = node.op == "cast" and not result.adds and node.dtype == result.dtype
            targets.append(Target(node.args[0] if is_rounding else node, storage, result.adds, result.condition))
        orders = shared_orders(targets, stored, goal.keeps_order)
        if orders:
            targets = in_order(targets, stored, orders, graph.labels)
        try:
            planned = plan(targets, stored, graph.labels, overlaps)
        except TooLarge as error:
            raise SpecError([Problem(spec.compute.line_starts[0], f"{spec.name} is too large: {error}")]) from None
        gated = frozenset(each.given for each in goal.results if each.given and (each.updates or planned.checks))
        kernels = [render(spec.name, planned, step, graph.labels, gated) for step in planned.steps]
    return Program(graph, goal, planned, kernels, assumptions, orders)
