"""Tasks that use a table's gradient without ever storing it whole."""

from dataclasses import dataclass, replace

from opgen.graph import sparse, views
from opgen.graph.assumptions import current
from opgen.graph.elementwise import cast
from opgen.graph.expr import ONE, ZERO
from opgen.graph.node import Input, Node, Stride
from opgen.graph.trace import Graph, shape_of, trace
from opgen.spec.model import Spec
from opgen.tasks import Backward, Goal, Result, update_of


def update_prefix(table: str) -> str:
    return f"{table}:update:"


def distinct_names(table: str) -> tuple[str, str]:
    """The arguments that hold the distinct rows of a table's entries, and each entry's place among them."""
    return f"distinct:{table}", f"places:{table}"


def _scatters(gradient: Result) -> list[Node]:
    node = gradient.node
    if not node.ndim or (found := sparse.scatters_behind(node, node.shape[0])) is None:
        raise ValueError(f"the gradient of {gradient.name} is dense: the op does more with it than look up rows")
    return found


@dataclass(frozen=True)
class RowsOfEntries:
    """For each input in `base.wrt`, the rows that its gradient's entries go to. Each list ends with the row count."""

    base: Backward

    def goal(self, graph: Graph) -> Goal:
        base = self.base.goal(graph)
        results = []
        for gradient in base.results:
            parts = [*map(sparse.row_of_entries, _scatters(gradient)), cast(gradient.node.shape[0], "int64")]
            rows = views.concatenate([views.reshape(part, (part.size,)) for part in parts], 0)
            results.append(Result(gradient.name, rows, "int64"))
        return replace(base, results=results)


@dataclass(frozen=True)
class RowGradients:
    """`base`, in which the gradients of `sparse` keep only their distinct rows, and those of `updates` are applied."""

    base: Backward
    sparse: tuple[str, ...]
    updates: tuple[tuple[str, Spec], ...]

    def goal(self, graph: Graph) -> Goal:
        goal = self.base.goal(graph)
        optimizers = dict(self.updates)
        kept = [self._compact(each, goal) if each.name in self.sparse else each for each in goal.results]
        # Updates come last, since the other gradients may read the tables.
        updates = [
            result
            for each in kept
            if each.name in optimizers
            for result in self._applied(each, optimizers[each.name], graph, goal)
        ]
        return replace(goal, results=[each for each in kept if each.name not in optimizers] + updates)

    def _compact(self, gradient: Result, goal: Goal) -> Result:
        distinct, places = (
            Node.make("input", (), shape_of(name, current().leaves[name]), "int64", Input(name))
            for name in distinct_names(gradient.name)
        )
        goal.arriving |= {node: node.attr.name for node in (distinct, places)}
        start, own_places = ZERO, {}
        for scatter in _scatters(gradient):
            own_places[scatter] = views.strided(places, Stride(0, start, 1), scatter.args[0].shape[0])
            start += scatter.args[0].shape[0]
        node = gradient.node
        is_whole = node.shape[0] is ONE is distinct.size
        return (
            gradient
            if is_whole
            else replace(gradient, node=sparse.only_rows(node, node.shape[0], distinct, own_places))
        )

    def _applied(self, gradient: Result, optimizer: Spec, graph: Graph, goal: Goal) -> list[Result]:
        _scatters(gradient)
        prefix = update_prefix(gradient.name)
        step = trace(optimizer, {**graph.arguments, f"{prefix}{optimizer.rows_input}": gradient.node}, prefix)
        graph.labels = step.labels | graph.labels
        goal.arriving |= {node: node.attr.name for node in step.input_leaves.values()}
        return [update_of(step, leaf) for leaf in step.output_leaves]
