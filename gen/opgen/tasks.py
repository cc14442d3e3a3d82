"""The things that an op can be asked to compute, each as nodes of its graph."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from opgen import dtypes
from opgen.gradient import derive
from opgen.graph import elementwise, views
from opgen.graph.arguments import Layout, Source, Standin, members
from opgen.graph.assumptions import current
from opgen.graph.dag import walk
from opgen.graph.expr import Expr
from opgen.graph.node import Node, shown
from opgen.graph.trace import Graph, shape_of

# Arguments besides the spec's own have a colon in their names, which no spec can use.
SCALE = "gradient:scale"


def out_name(name: str) -> str:
    return f"out:{name}"


def into_name(name: str) -> str:
    return f"into:{name}"


def label_of(leaf: str) -> str:
    """An argument as messages name it."""
    role, _, name = leaf.rpartition(":")
    return {"out": f"out (for {name})", "into": f"into[{name!r}]", "d": f"the gradient of {name}"}.get(role, name)


@dataclass(frozen=True)
class Result:
    name: str
    node: Node
    dtype: str
    given: str | None = None  # the argument leaf that receives it, or else it is allocated
    updates: bool = False  # whether `given` holds something that a refused call must keep
    adds: bool = False


@dataclass
class Goal:
    results: list[Result]
    # Nodes that arrive in memory, by the argument leaf that holds them.
    arriving: dict[Node, str]
    # What the backward pass will read: input leaves, and names of results.
    needed_later: frozenset[str] = field(default_factory=frozenset)


class Task(Protocol):
    def goal(self, graph: Graph) -> Goal: ...


def _layout(leaf: str) -> Layout | None:
    return current().leaves.get(leaf)


def _expect(leaf: str, node: Node, allowed: Iterable[str]) -> None:
    """Checks an argument that has to match a node."""
    layout, label, allowed = current().leaves[leaf], label_of(leaf), tuple(dict.fromkeys(allowed))
    if layout.dtype not in allowed:
        raise TypeError(f"{label} is {layout.dtype}, but must be {' or '.join(allowed)}")
    if not views.same_shape(node.shape, shape_of(leaf, layout)):
        raise ValueError(f"{label} has shape {layout.shape}, but must have shape {shown(node.shape)}")


def _check_length(argument: str, value: object) -> None:
    """Checks that an argument is a list just where `value` is, and as long."""
    given = {leaf for leaf in current().leaves if leaf.partition("[")[0] == argument}
    is_absent = given <= {argument} and _layout(argument) is None
    if not is_absent and given != set(dict(members(argument, value))):
        expected = f"a list of {len(value)} arrays" if isinstance(value, list) else "one array"
        raise ValueError(f"{label_of(argument)} must be {expected}")


def _arriving_inputs(graph: Graph) -> dict[Node, str]:
    return {node: leaf for leaf, node in graph.input_leaves.items() if not isinstance(_layout(leaf), Standin)}


def _input_leaves(graph: Graph, names: Iterable[str]) -> list[str]:
    """`names` may be inputs, or single members of lists."""
    return [leaf for name in names for leaf, _ in members(name, graph.inputs.get(name))]


def differentiable_outputs(graph: Graph, wanted: Iterable[str]) -> dict[str, Node]:
    """Floats, and integers where an integer input's gradient is wanted."""
    kinds = {dtypes.is_float(graph.input_leaves[leaf].dtype) for leaf in wanted}
    indices = {output.name for output in graph.spec.outputs if output.type.is_index}
    return {
        leaf: node
        for leaf, node in graph.output_leaves.items()
        if dtypes.is_float(node.dtype) in kinds and leaf.partition("[")[0] not in indices
    }


@dataclass(frozen=True)
class Forward:
    """The outputs, and what the backward pass needs for the gradients of `wrt`."""

    wrt: tuple[str, ...] = ()

    def goal(self, graph: Graph) -> Goal:
        results = []
        for output in graph.spec.outputs:
            _check_length(out_name(output.name), graph.outputs[output.name])
            for leaf, node in members(output.name, graph.outputs[output.name]):
                if _layout(out_name(leaf)) is not None:
                    _expect(out_name(leaf), node, [node.dtype])
                    results.append(Result(leaf, node, node.dtype, out_name(leaf)))
                else:
                    results.append(Result(leaf, node, node.dtype, leaf if output.in_place else None, output.in_place))
        goal = Goal(results, _arriving_inputs(graph))
        if self.wrt:
            self._add_what_backward_needs(graph, goal)
        return goal

    def _add_what_backward_needs(self, graph: Graph, goal: Goal) -> None:
        wanted = _input_leaves(graph, self.wrt)
        seeds = {leaf: derive.seed_of(leaf, node) for leaf, node in differentiable_outputs(graph, wanted).items()}
        names = {node: name for name, node in derive.keepable(graph).items() if node.op != "fill"} | goal.arriving
        read = [
            node for node in walk(derive.gradients(graph, seeds, wanted).values(), names.__contains__) if node in names
        ]
        goal.needed_later = frozenset(names[node] for node in read)
        goal.results += [Result(names[node], node, node.dtype) for node in read if node.op not in ("input", "stored")]


@dataclass(frozen=True)
class Backward:
    """The gradients of `wrt`. Whatever the forward pass did not hand over is computed again."""

    wrt: tuple[str, ...]

    def goal(self, graph: Graph) -> Goal:
        wanted = _input_leaves(graph, self.wrt)
        arriving = _arriving_inputs(graph)
        for name, node in derive.keepable(graph).items():
            if _layout(name) is not None:
                _expect(name, node, [node.dtype])
                arriving[node] = name
        for name, value in graph.outputs.items():
            _check_length(derive.seed_name(name), value)
        seeds = {}
        for leaf, node in differentiable_outputs(graph, wanted).items():
            if _layout(name := derive.seed_name(leaf)) is not None:
                _expect(name, node, [node.dtype])
                seeds[leaf] = derive.seed_of(leaf, node)
                arriving[seeds[leaf]] = name
        for name in self.wrt:
            if name in graph.inputs:
                _check_length(into_name(name), graph.inputs[name])
        results = [self._result(graph, *pair) for pair in derive.gradients(graph, seeds, wanted).items()]
        for node in walk([result.node for result in results], arriving.__contains__):
            if node.op == "input" and node not in arriving:
                raise ValueError(f"these gradients need {node.attr.name}, which was not saved")
        return Goal(results, arriving)

    def _result(self, graph: Graph, leaf: str, gradient: Node) -> Result:
        dtype = graph.input_leaves[leaf].dtype
        if current().leaves.get(SCALE) is not None:
            if not dtypes.is_float(dtype):
                raise TypeError(f"the gradient of {leaf} is {dtype}, so it cannot be scaled")
            gradient = elementwise.on_arrays(
                "multiply", gradient, Expr.make("scalar", (), "float64", Source(SCALE, "value"))
            )
        if (layout := _layout(into_name(leaf))) is None:
            return Result(leaf, gradient, dtype)
        _expect(into_name(leaf), gradient, [dtype, "float32" if dtype in dtypes.HALVES else dtype])
        return Result(leaf, gradient, layout.dtype, into_name(leaf), updates=True, adds=True)
