"""What one call is held against: the oracle, finite differences, or an example's numbers."""

import ast
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opgen import api, dtypes
from opgen.gradient import derive
from opgen.graph.arguments import Layout, leaves_of, members
from opgen.graph.dag import walk
from opgen.graph.node import Node
from opgen.graph.trace import Graph
from opgen.oracle import Array, Estimate, Oracle, ulp
from opgen.program import tracing
from opgen.tasks import differentiable_outputs
from opgen.testing.calls import Call, random_floats
from opgen.testing.devices import Host
from opgen.tools.samples import differentiable_inputs

STEP = 1e-6
# Central differences with that step are good to about this, relative to the size of the terms.
DIFFERENCE_TOLERANCE = 1e-5
PROBES_PER_INPUT = 12
# Examples are written with about six digits.
EXAMPLE_TOLERANCE = 1e-5


class Mismatch(Exception):
    pass


@dataclass(frozen=True)
class Outcome:
    """By leaf: a call's outputs, the gradients that were sent back, and those that came out."""

    outputs: dict[str, Array]
    seeds: dict[str, Array]
    gradients: dict[str, Array]


def run(op: Callable[..., Any], call: Call, device: Host, make_seed: Callable[[Layout], Array]) -> Outcome:
    names = [output.name for output in call.spec.outputs]

    def by_leaf(result: Any) -> dict[str, Any]:
        return leaves_of(dict(zip(names, result if len(names) > 1 else [result], strict=True)))

    outputs = by_leaf(device.get(op(**device.put(call.fresh_arguments()))))
    if not (wrt := differentiable_inputs(call.spec, call.layouts)):
        return Outcome(outputs, {}, {})
    result, pullback = api.vjp(op, **device.put(call.fresh_arguments()))
    seeds = {
        leaf: make_seed(Layout(array.dtype.name, array.shape))
        for leaf, array in outputs.items()
        if dtypes.is_float(array.dtype.name)
    }
    dy = [
        [seeds.get(f"{name}[{at}]") for at in range(len(value))] if isinstance(value, list) else seeds.get(name)
        for name, value in zip(names, result if len(names) > 1 else [result], strict=True)
    ]
    gradients = pullback(device.put(tuple(dy) if len(names) > 1 else dy[0]), wrt=wrt)
    return Outcome(outputs, seeds, leaves_of(device.get(gradients)))


def require_close(label: str, actual: Array, expected: Estimate) -> None:
    """Within the oracle's bound, and one unit in the last place of the result."""
    dtype = actual.dtype.name
    if actual.shape != expected.value.shape:
        raise Mismatch(f"{label} has shape {actual.shape}, but should have {expected.value.shape}")
    with np.errstate(all="ignore"):
        if dtypes.is_float(dtype):
            found, value = actual.astype(np.float64), expected.value.astype(np.float64)
            bound = expected.error + np.where(np.isfinite(value), ulp(value, dtype), 0)
            overflows = [found == dtypes.convert(value + sign * bound, dtype).astype(np.float64) for sign in (-1, 1)]
            right = (np.abs(found - value) <= bound) | (np.isinf(found) & (overflows[0] | overflows[1]))
            right |= np.isnan(found) & np.isnan(value)
        else:
            found, value, bound = actual, dtypes.convert(expected.value, dtype), expected.error
            right = (found == value) | (np.abs(found.astype(np.float64) - value) <= bound)
        right |= np.isinf(bound)
    if not right.all():
        at = tuple(map(int, np.argwhere(~right)[0]))
        raise Mismatch(f"{label}{list(at) or ''} is {found[at]}, but should be {value[at]} within {bound[at]:.3g}")


def _gradient_nodes(graph: Graph, outcome: Outcome) -> tuple[dict[str, Node], dict[str, Node], dict[str, Array]]:
    outputs = differentiable_outputs(graph, outcome.gradients)
    seeds = {leaf: derive.seed_of(leaf, node) for leaf, node in outputs.items()}
    values = {derive.seed_name(leaf): seed for leaf, seed in outcome.seeds.items()}
    return derive.gradients(graph, seeds, outcome.gradients), seeds, values


def against_oracle(call: Call, outcome: Outcome) -> None:
    with tracing(call.spec, call.layouts) as graph:
        gradients, _, seed_values = _gradient_nodes(graph, outcome)
        stored = {derive.stored(leaf, node): outcome.outputs[leaf] for leaf, node in graph.output_leaves.items()}
        oracle = Oracle(call.arrays | seed_values, stored)
        for leaf, node in graph.output_leaves.items():
            if outcome.outputs[leaf].dtype.name != node.dtype:
                raise Mismatch(f"{leaf} is {outcome.outputs[leaf].dtype.name}, but should be {node.dtype}")
            require_close(leaf, outcome.outputs[leaf], oracle.result(node))
        for leaf, node in gradients.items():
            require_close(f"the gradient of {leaf}", outcome.gradients[leaf], oracle(node))


def _is_surrogate(graph: Graph, name: str, derived: Node) -> bool:
    """Whether a written gradient is meant to differ: it says so, reshapes the true one, or that one is zero."""
    formula = graph.spec.gradients.get(name)
    if formula is None:
        return False
    nodes = (node for statement in formula.statements for node in ast.walk(statement))
    builds_on_derived = any(isinstance(node, ast.Name) and node.id == "grad" for node in nodes)
    return name in graph.spec.surrogate_gradients or builds_on_derived or derived.constant == 0


def against_differences(call: Call, outcome: Outcome, rng: np.random.Generator) -> Iterator[str]:
    """Checks the gradient's formulas, in float64. Yields the inputs whose written gradient is a surrogate."""
    with tracing(call.spec, call.layouts) as graph:
        gradients, seeds, seed_values = _gradient_nodes(graph, outcome)
        outputs = {leaf: graph.output_leaves[leaf] for leaf in seeds}
        arrays = call.arrays
        centre = Oracle(arrays | seed_values, smooth=True)
        held = {node: centre(node).value for node in walk(outputs.values()) if node.op == "stop"}

        def terms(inputs: Mapping[str, Array]) -> Array:
            oracle = Oracle(inputs, held, smooth=True)
            products = [oracle(node).value * outcome.seeds[leaf].astype(np.float64) for leaf, node in outputs.items()]
            return np.concatenate([np.zeros(0), *(each.ravel() for each in products)])

        for leaf, node in gradients.items():
            name, source = leaf.partition("[")[0], graph.input_leaves[leaf]
            derived = derive.derived([(outputs[each], seed) for each, seed in seeds.items()], [source])[source]
            if _is_surrogate(graph, name, derived):
                yield name
                node = derived
            with np.errstate(all="ignore"):
                _probe(graph, leaf, centre(node).value, arrays, terms, rng)


def _probe(
    graph: Graph,
    leaf: str,
    gradient: Array,
    arrays: dict[str, Array],
    terms: Callable[[Mapping[str, Array]], Array],
    rng: np.random.Generator,
) -> None:
    middle = terms(arrays)
    for flat in rng.permutation(gradient.size)[:PROBES_PER_INPUT]:
        at = tuple(map(int, np.unravel_index(flat, gradient.shape)))
        slopes = []
        for step in (STEP, -STEP):
            moved = arrays[leaf].astype(np.float64)
            moved[at] += step
            changed = terms(arrays | {leaf: moved})
            same = (changed == middle) | (np.isnan(changed) & np.isnan(middle))
            slopes.append(np.where(same, 0, changed - middle) / step)
        noise = 1e-8 * np.abs(middle[np.isfinite(middle)]).sum()
        tolerance = DIFFERENCE_TOLERANCE * np.abs(slopes).sum() + noise + 1e-9
        above, below = (each.sum() for each in slopes)
        # At a kink, or where the value is not finite, the two sides disagree and there is nothing to compare.
        if abs(above - below) <= 100 * tolerance < np.inf and np.isfinite(middle).all() | np.isfinite(gradient[at]):
            slope = (above + below) / 2
            if not abs(gradient[at] - slope) <= tolerance + abs(above - below):
                name = leaf.partition("[")[0]
                hint = f"; if its `gradients:` line is meant to differ, list {name} under `tests: surrogate_gradients:`"
                raise Mismatch(
                    f"the gradient of {leaf}{list(at) or ''} is {gradient[at]:.7g}, but finite differences give "
                    f"{slope:.7g}{hint * (name in graph.spec.gradients)}"
                )


def against_numbers(label: str, found: Mapping[str, Array], name: str, expected: Any) -> None:
    """`expected` is from an example: nested lists, with one more level for a list of arrays."""
    is_list = f"{name}[0]" in found
    for leaf, numbers in members(name, expected) if is_list else [(name, expected)]:
        if leaf not in found:
            raise Mismatch(f"there is no {label}{leaf}")
        actual = found[leaf]
        value = np.array(numbers, np.float64 if dtypes.is_float(actual.dtype.name) else None)
        if value.size == actual.size == 0:
            continue
        slack = EXAMPLE_TOLERANCE * np.where(np.isfinite(value), np.abs(value) + 0.1, 0) * (value.dtype == np.float64)
        require_close(f"{label}{leaf}", actual, Estimate(value, slack))


def random_seeds(rng: np.random.Generator) -> Callable[[Layout], Array]:
    return lambda layout: random_floats(rng, layout)
