"""The generator from end to end: a task and a call's arguments in, CUDA sources out."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from opgen.errors import Problem, SpecError
from opgen.graph.arguments import Arguments, leaves_of
from opgen.graph.assumptions import Assumptions, assuming, current
from opgen.graph.interpreter import MISUSE, is_assertion, place_of
from opgen.graph.trace import Graph, trace
from opgen.graph.views import Order
from opgen.limits import TooLarge
from opgen.placement import place
from opgen.plan.aliasing import Overlaps
from opgen.plan.planner import Plan, plan
from opgen.render.cuda import Rendered, render
from opgen.spec.model import Spec
from opgen.tasks import Goal, Task


@dataclass(frozen=True)
class Program:
    """Serves every call of the same structure that passes the guards in `assumptions`."""

    graph: Graph
    goal: Goal
    plan: Plan
    kernels: list[Rendered]
    assumptions: Assumptions
    orders: dict[str, Order]  # by new result, where it is not the usual one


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
        stored, targets, orders = place(graph, goal, overlaps)
        try:
            planned = plan(targets, stored, graph.labels, overlaps)
        except TooLarge as error:
            raise SpecError([Problem(spec.compute.line_starts[0], f"{spec.name} is too large: {error}")]) from None
        gated = frozenset(each.given for each in goal.results if each.given and (each.updates or planned.checks))
        kernels = [render(spec.name, planned, step, graph.labels, gated) for step in planned.steps]
    return Program(graph, goal, planned, kernels, assumptions, orders)
