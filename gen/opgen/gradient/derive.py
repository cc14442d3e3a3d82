"""Reverse-mode differentiation of a graph, and the spec's own `gradients:` on top of it."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

from opgen import dtypes
from opgen.gradient import rules
from opgen.gradient.flow import Flow, merged
from opgen.graph import builtins, views
from opgen.graph.arguments import members
from opgen.graph.dag import walk
from opgen.graph.elementwise import cast, widened
from opgen.graph.interpreter import MISUSE, Interpreter, place_of
from opgen.graph.node import REDUCING, Input, Node, full, shown
from opgen.graph.trace import Graph


def accumulating_dtype(dtype: str) -> str:
    return widened(dtype) if dtypes.is_float(dtype) else "int64"


def derived(
    seeds: Iterable[tuple[Node, Node]], wanted: Iterable[Node], independent: Container[Node] = ()
) -> dict[Node, Node]:
    """The gradient of each of `wanted`, given pairs of a node and its gradient.

    Nodes in `independent` count as inputs, whatever they were computed from.
    """
    seeds, wanted = list(seeds), list(wanted)
    order = [node for node in walk([node for node, _ in seeds], independent.__contains__) if node not in independent]
    active = set(wanted)
    for node in order:
        if not node.is_empty and any(node.args[at] in active for at in rules.differentiable_operands(node)):
            active.add(node)
    arriving: dict[Node, list[Flow]] = {}
    for node, seed in seeds:
        arriving.setdefault(node, []).append(Flow(cast(seed, accumulating_dtype(seed.dtype))))
    for node in reversed(order):
        if node in active and node in arriving:
            flow = merged(arriving[node])
            for at in rules.differentiable_operands(node):
                if node.args[at] in active:
                    arriving.setdefault(node.args[at], []).append(rules.received(node, at, flow))
    nothing = {node: [Flow(full(0, accumulating_dtype(node.dtype)))] for node in wanted}
    return {node: views.broadcast_to(merged((nothing | arriving)[node]).zeroed, node.shape) for node in wanted}


def seed_name(leaf: str, order: int = 1) -> str:
    """The leaf that holds a result's gradient; no spec can name an input so."""
    return f"{'d' * order}:{leaf}"


def seed_of(leaf: str, output: Node, order: int = 1) -> Node:
    return Node.make("input", (), output.shape, output.dtype, Input(seed_name(leaf, order)))


def stored(leaf: str, output: Node) -> Node:
    return Node.make("stored", (output,), output.shape, output.dtype, leaf)


def gradients(graph: Graph, seeds: Mapping[str, Node], wanted: Iterable[str]) -> dict[str, Node]:
    """The gradients of the input leaves in `wanted`, before rounding. `seeds` is by output leaf."""
    outputs, inputs = graph.output_leaves, graph.input_leaves
    pairs = [(outputs[leaf], seed) for leaf, seed in seeds.items()]

    def grad(x: Any) -> Any:
        if any(not isinstance(each, Node) or each.op != "input" for _, each in members("", x)):
            raise TypeError("`grad` takes an array input, under a name that `compute` has not reassigned")
        return builtins.member_by_member(lambda each: derived(pairs, [each])[each], x)

    wanted = list(wanted)
    written: dict[str, Node] = {}
    for name, formula in graph.spec.gradients.items():
        if name in graph.inputs and any(leaf in wanted for leaf, _ in members(name, graph.inputs[name])):
            value = Interpreter(formula, _visible_names(graph, seeds), graph.labels, grad).run()
            try:
                fitted = builtins.member_by_member(_fitted, value, graph.inputs[name])
            except MISUSE as error:
                vars(error).update(place=place_of(error) or formula.line_starts[0])
                raise
            written |= members(name, fitted)
    found = derived(pairs, [inputs[leaf] for leaf in wanted if leaf not in written])
    return {leaf: written[leaf] if leaf in written else found[inputs[leaf]] for leaf in wanted}


def _visible_names(graph: Graph, seeds: Mapping[str, Node]) -> dict[str, Any]:
    names = dict(graph.names)
    for name, value in graph.outputs.items():
        leaves = list(members(name, value))
        results = [stored(leaf, node) for leaf, node in leaves]
        given = [seeds.get(leaf, full(0, node.dtype, node.shape)) for leaf, node in leaves]
        names[name], names[f"d{name}"] = (results, given) if isinstance(value, list) else (results[0], given[0])
    return names


def _fitted(value: Any, source: Node) -> Node:
    """A written gradient in the shape of its input: summed where the input was broadcast."""
    gradient = cast(builtins.array(value), accumulating_dtype(source.dtype))
    try:
        shape = views.joint_shape([gradient.shape, source.shape])
    except ValueError:
        raise ValueError(f"this gradient has shape {shown(gradient.shape)}, not {shown(source.shape)}") from None
    return Flow(gradient).summed(shape, source.shape).value


def keepable(graph: Graph) -> dict[str, Node]:
    """By name, what the forward pass can hand to the backward pass besides its inputs."""
    outputs = graph.output_leaves
    found = {leaf + ".new" * (leaf in graph.input_leaves): stored(leaf, node) for leaf, node in outputs.items()}
    for number, node in enumerate(each for each in walk(outputs.values()) if each.op in REDUCING):
        found[f"{node.mode}.{number}"] = node
        if node.mode in ("max", "min"):
            found[f"arg{node.mode}.{number}"] = rules.winners(node)
    return found
