"""The things that an op can be asked to compute, each as nodes of its graph."""

from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from opgen import dtypes
from opgen.gradient import derive, masks
from opgen.graph import elementwise, views
from opgen.graph.arguments import Layout, Source, Standin, members
from opgen.graph.assumptions import current, holds
from opgen.graph.dag import walk
from opgen.graph.expr import ONE, Expr
from opgen.graph.node import REDUCING, Input, Node, shown
from opgen.graph.trace import Graph, shape_of

# Arguments besides the spec's own have a colon in their names, which no spec can use.
SCALE = "gradient:scale"
LONGEST_REDONE_ROW = 8

type Orders = tuple[tuple[str, views.Order], ...]  # by result, where it is not the usual one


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
    is_gradient: bool = False
    condition: Node | None = None  # where `given` is written, if not everywhere
    same_as: str | None = None  # the argument leaf or earlier result that is handed back in its place


@dataclass
class Goal:
    results: list[Result]
    # Nodes that arrive in memory, by the argument leaf that holds them.
    arriving: dict[Node, str]
    # What the backward pass will read: input leaves, and names of results.
    needed_later: frozenset[str] = frozenset()
    is_trusted: bool = False  # whether the indices are known to be checked, so that failures go unreported
    orders: Orders | None = None  # if new results do not follow the operands

    @property
    def computed(self) -> list[Result]:
        return [result for result in self.results if result.same_as is None]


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


def full_gradients(graph: Graph, wrt: Iterable[str]) -> tuple[dict[str, Node], Collection[Node]]:
    """By leaf, those of `wrt` if every output has a gradient; and the outputs' gradients."""
    wanted = _input_leaves(graph, wrt)
    seeds = {leaf: derive.seed_of(leaf, node) for leaf, node in differentiable_outputs(graph, wanted).items()}
    return derive.gradients(graph, seeds, wanted), seeds.values()


def read_by_backward(graph: Graph, wrt: Iterable[str], at_hand: Container[str] | None = None) -> dict[str, Node]:
    """By name, what the gradients of `wrt` read: inputs, and such results of the forward pass as are `at_hand`."""
    kept = {node: name for name, node in derive.keepable(graph).items() if at_hand is None or name in at_hand}
    names = {node: name for node, name in kept.items() if node.op != "fill"} | _arriving_inputs(graph)
    read = walk(full_gradients(graph, wrt)[0].values(), names.__contains__)
    return {names[node]: node for node in read if node in names}


def _without_tiny_rows(graph: Graph, wrt: Iterable[str], read: dict[str, Node]) -> dict[str, Node]:
    """`read`, less the reductions that are quicker to do again in the one kernel that makes all gradients."""
    sizes = {graph.input_leaves[leaf].size for leaf in _input_leaves(graph, wrt)}
    along_rows = {name: node.args[0] for name, node in read.items() if node.op == "reduce" and node.shape[1] is ONE}
    tiny = {name for name, x in along_rows.items() if sizes == {x.size} and holds(x.shape[1] < LONGEST_REDONE_ROW + 1)}
    fewer = read_by_backward(graph, wrt, read.keys() - tiny) if tiny else read
    return fewer if fewer.keys() <= read.keys() else read


def _packed_mask(graph: Graph, wrt: Iterable[str]) -> dict[str, Node]:
    """At most one. The arrays behind it stay saved, for a `dy` in another order and for higher derivatives."""
    gradients, seeds = full_gradients(graph, wrt)
    found = list(masks.sufficient(graph, gradients.values(), seeds).items())
    return {name: masks.packed(mask) for name, mask in found[:1]}


def saved_name(graph: Graph, result: str) -> str:
    """The name under which the backward pass finds one of the forward pass's results."""
    return result + ".new" * (result in graph.input_leaves)


def update_of(graph: Graph, leaf: str) -> Result:
    """An output that is written over its input."""
    condition, node = graph.changes.get(leaf) or (None, graph.output_leaves[leaf])
    return Result(leaf, node, node.dtype, graph.input_leaves[leaf].attr.name, updates=True, condition=condition)


@dataclass(frozen=True)
class Forward:
    """The outputs, and what the backward pass needs for the gradients of `wrt`."""

    wrt: tuple[str, ...] = ()
    functional: bool = False  # whether outputs that update an input get arrays of their own instead
    is_traced: bool = False  # whether a graph holds the call, so that sizes must not decide what it saves
    may_save_mask: bool | None = None  # if it is settled beforehand, and not by the arrays' strides

    def goal(self, graph: Graph) -> Goal:
        results = []
        for output in graph.spec.outputs:
            _check_length(out_name(output.name), graph.outputs[output.name])
            for leaf, node in members(output.name, graph.outputs[output.name]):
                if _layout(out_name(leaf)) is not None:
                    _expect(out_name(leaf), node, [node.dtype])
                    results.append(Result(leaf, node, node.dtype, out_name(leaf)))
                elif output.in_place and self.functional:
                    # The caller copies this over the input, error or not.
                    node = elementwise.where(Node.make("refused", (), (), "bool"), graph.input_leaves[leaf], node)
                    results.append(Result(leaf, node, node.dtype, updates=True))
                else:
                    results.append(update_of(graph, leaf) if output.in_place else Result(leaf, node, node.dtype))
        read = read_by_backward(graph, self.wrt) if self.wrt else {}
        if read and not self.is_traced:
            read = _without_tiny_rows(graph, self.wrt, read)
            settled = self.may_save_mask
            # Asked first, since finding the mask derives the gradients again.
            if masks.can_pack(graph) and (masks.do_strides_descend() if settled is None else settled):
                read |= _packed_mask(graph, self.wrt)
        results += [Result(name, node, node.dtype) for name, node in read.items() if node.op not in ("input", "stored")]
        return Goal(results, _arriving_inputs(graph), frozenset(read))


def _seeds(results: Mapping[str, Node], order: int, arriving: dict[Node, str]) -> dict[str, Node]:
    """The gradients that were passed for `results`, which join `arriving`."""
    seeds = {}
    for leaf, node in results.items():
        if _layout(name := derive.seed_name(leaf, order)) is not None:
            _expect(name, node, [node.dtype])
            seeds[leaf] = derive.seed_of(leaf, node, order)
            arriving[seeds[leaf]] = name
    return seeds


@dataclass(frozen=True)
class Backward:
    """The gradients of `wrt`. Whatever the forward pass did not hand over is computed again."""

    wrt: tuple[str, ...]
    is_trusted: bool = False

    def goal(self, graph: Graph) -> Goal:
        wanted = _input_leaves(graph, self.wrt)
        arriving = _arriving_inputs(graph)
        for name, node in derive.keepable(graph).items():
            if _layout(name) is not None:
                _expect(name, node, [node.dtype])
                arriving[node] = name
        for name, value in graph.outputs.items():
            _check_length(derive.seed_name(name), value)
        # Under a higher derivative, the saved reductions have gradients of their own.
        reductions = {name: node for node, name in arriving.items() if node.op in REDUCING}
        seeds = _seeds(differentiable_outputs(graph, wanted), 1, arriving)
        gradients = derive.gradients(graph, seeds, wanted)
        for name, mask in masks.sufficient(graph, gradients.values(), seeds.values()).items():
            if _layout(name) is not None and masks.do_strides_descend():
                bits = Node.make("input", (), masks.packed(mask).shape, "uint8", Input(name))
                _expect(name, bits, [bits.dtype])
                gradients, arriving[bits] = masks.reading(bits, mask, gradients), name
        if more := [(reductions[name], seed) for name, seed in _seeds(reductions, 1, arriving).items()]:
            added = derive.derived(more, [graph.input_leaves[leaf] for leaf in wanted])
            gradients = {
                leaf: elementwise.on_arrays("add", gradients[leaf], added[graph.input_leaves[leaf]]) for leaf in wanted
            }
        for name in self.wrt:
            if name in graph.inputs:
                _check_length(into_name(name), graph.inputs[name])
        results = [self._result(graph, *pair) for pair in gradients.items()]
        for node in walk([result.node for result in results], arriving.__contains__):
            if node.op == "input" and node not in arriving:
                raise ValueError(f"these gradients need {node.attr.name}, which was not saved")
        return Goal(results, arriving, is_trusted=self.is_trusted)

    def _result(self, graph: Graph, leaf: str, gradient: Node) -> Result:
        dtype = graph.input_leaves[leaf].dtype
        if current().leaves.get(SCALE) is not None:
            if not dtypes.is_float(dtype):
                raise TypeError(f"the gradient of {leaf} is {dtype}, so it cannot be scaled")
            scale = Expr.make("scalar", (), "float64", Source(SCALE, "value"))
            gradient = gradient if gradient.constant == 0 else elementwise.on_arrays("multiply", gradient, scale)
        if (layout := _layout(into_name(leaf))) is None:
            return Result(leaf, gradient, dtype, is_gradient=True)
        _expect(into_name(leaf), gradient, [dtype, "float32" if dtype in dtypes.HALVES else dtype])
        return Result(leaf, gradient, layout.dtype, into_name(leaf), updates=True, adds=True)


@dataclass(frozen=True)
class Higher:
    """The gradients of a backward pass's own arguments `wrt`, which makes a derivative of the next order."""

    base: "Backward | Higher"
    wrt: tuple[str, ...]

    @property
    def order(self) -> int:
        return self.base.order + 1 if isinstance(self.base, Higher) else 2

    def goal(self, graph: Graph) -> Goal:
        base = self.base.goal(graph)
        if any(node.op in REDUCING and node.mode == "prod" for node in walk(graph.output_leaves.values())):
            raise NotImplementedError(f"{graph.spec.name}: the reduction `prod` has no second derivative")
        results = {result.name: elementwise.cast(result.node, result.dtype) for result in base.results}
        arguments = {leaf: node for node, leaf in base.arriving.items()}
        pairs = [(results[leaf], seed) for leaf, seed in _seeds(results, self.order, base.arriving).items()]
        found = derive.derived(pairs, [arguments[leaf] for leaf in self.wrt], base.arriving)
        gradients = [Result(leaf, found[arguments[leaf]], arguments[leaf].dtype) for leaf in self.wrt]
        return Goal(gradients, base.arriving, is_trusted=base.is_trusted)


@dataclass(frozen=True)
class Ordered:
    """`base`, with the order of its results' axes in memory settled beforehand."""

    base: Task
    orders: Orders

    def goal(self, graph: Graph) -> Goal:
        return replace(self.base.goal(graph), orders=self.orders)


@dataclass(frozen=True)
class Sharing:
    """`base` for autograd, which lets a gradient be the very array that it passed in, or that another one is."""

    base: Backward

    def goal(self, graph: Graph) -> Goal:
        goal, results = self.base.goal(graph), []
        seeds = {node: leaf for node, leaf in goal.arriving.items() if leaf.startswith(derive.seed_name(""))}
        known = {(elementwise.cast(n, derive.accumulating_dtype(n.dtype)), n.dtype): leaf for n, leaf in seeds.items()}
        for result in goal.results:
            results.append(replace(result, same_as=known.get((result.node, result.dtype))))
            known.setdefault((result.node, result.dtype), result.name)
        return replace(goal, results=results)
