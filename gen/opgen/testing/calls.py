"""Concrete calls to test with: layouts filled with values that the spec accepts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opgen import dtypes
from opgen.graph.arguments import Layout, leaves_of, members
from opgen.graph.assumptions import peek
from opgen.graph.dag import walk
from opgen.graph.node import Node
from opgen.graph.trace import Graph
from opgen.oracle import Array, Oracle
from opgen.program import tracing
from opgen.spec.model import Spec
from opgen.testing.devices import map_arrays

# Copies of an array in other layouts, each with the text that makes it.
VIEWS: dict[str, Callable[[Array], Array]] = {
    "{}": np.copy,
    "np.repeat({}, 2, -1)[..., ::2]": lambda array: np.repeat(array, 2, -1)[..., ::2],
    "np.asfortranarray({})": lambda array: np.array(array, order="F"),
    "np.flip(np.flip({}).copy())": lambda array: np.flip(np.flip(array).copy()),
    "np.insert({}, 0, 0, -1)[..., 1:]": lambda array: np.insert(array, 0, 0, -1)[..., 1:],
    "(lambda a: np.insert(a, 0, 0)[1:].reshape(a.shape))({})": lambda a: np.insert(a, 0, 0)[1:].reshape(a.shape),
}
_MOST_PRINTED = 400
_MOST_ELEMENTS = 1_000_000


@dataclass
class Call:
    spec: Spec
    values: dict[str, Any]  # by parameter, with NumPy arrays
    views: Mapping[str, str] = field(default_factory=dict)  # by parameter, a key of VIEWS

    @property
    def layouts(self) -> dict[str, Any]:
        return map_arrays(lambda array: Layout(array.dtype.name, array.shape), self.values)  # type: ignore[no-any-return]

    @property
    def arrays(self) -> dict[str, Array]:
        return {leaf: value for leaf, value in leaves_of(self.values).items() if isinstance(value, np.ndarray)}

    @property
    def size(self) -> int:
        return sum(array.size for array in self.arrays.values())

    def _view(self, name: str, array: Array) -> str:
        return self.views.get(name, "{}") if array.ndim else "{}"

    def fresh_arguments(self) -> dict[str, Any]:
        return {
            name: map_arrays(lambda array, name=name: VIEWS[self._view(name, array)](array), value)  # type: ignore[misc]
            for name, value in self.values.items()
        }

    def text(self, name: str, value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(self.text(name, member) for member in value)}]"
        if not isinstance(value, np.ndarray):
            return repr(value)
        if value.size > _MOST_PRINTED:
            return f"<{value.dtype.name} array of shape {value.shape}>"
        numbers = value.astype(np.float64) if dtypes.is_float(value.dtype.name) else value
        made = f"np.array({numbers.tolist()}, {value.dtype.name!r})"
        return self._view(name, value).format(made if value.size else f"np.zeros({value.shape}, {value.dtype.name!r})")

    def script(self) -> str:
        """Python that makes this call."""
        defaults = {each.name: each.python_default for each in self.spec.parameters if not each.required}
        given = {
            name: value
            for name, value in self.values.items()
            if name not in defaults or isinstance(value, np.ndarray | list) or value != defaults[name]
        }
        lines = ["import numpy as np, opgen", "from math import inf, nan", f"op = opgen.load({self.spec.place.file!r})"]
        lines += [
            "y, pullback = opgen.vjp(",
            "    op,",
            *(f"    {n}={self.text(n, v)}," for n, v in given.items()),
            ")",
        ]
        return "\n".join(lines)


class NoValidValues(Exception):
    pass


def _computed(graph: Graph) -> list[Node]:
    """The outputs, and the new values of rows that are updated, whose indices are checked even if there are none."""
    return [*graph.output_leaves.values(), *(values for _, values in graph.changes.values())]


def _limits(graph: Graph) -> dict[str, int]:
    """For inputs that serve as indices, the size that they index; for offsets, the number of entries."""
    limits: dict[str, int] = {}

    def note(source: Node, limit: int) -> None:
        for node in walk([source], stop=lambda node: node.op == "lookup"):
            if node.op == "input" and (node.attr.base is not None or node.dtype in dtypes.INTEGERS):
                limits[node.attr.name] = min(limit, limits.get(node.attr.name, limit))

    nodes = walk(_computed(graph))
    for node in nodes:
        if node.op in ("segment", "segment_ids"):
            note(
                *(
                    (node.args[2], peek(node.args[0].shape[0]))
                    if node.op == "segment"
                    else (node.args[0], peek(node.size))
                )
            )
    offsets = dict(limits)
    for node in nodes:
        if node.op == "check" and node.attr.kind == "index" and node.args[2].op == "fill":
            note(node.args[0], int(Oracle({})(node.args[2]).value.max()))
    return limits | offsets


def random_floats(rng: np.random.Generator, layout: Layout, bounds: tuple[float, float] | None = None) -> Array:
    values = rng.uniform(*bounds, layout.shape) if bounds else rng.standard_normal(layout.shape) * 1.5
    return dtypes.convert(values, layout.dtype)  # type: ignore[no-any-return]


def _values(spec: Spec, name: str, layout: Layout, limit: int | None, base: int, rng: np.random.Generator) -> Array:
    declared, bounds = spec.arrays[name], spec.value_bounds.get(name)
    if dtypes.is_float(layout.dtype):
        return random_floats(rng, layout, bounds)
    if declared.element == "offsets":
        starts = np.sort(rng.integers((8 if limit is None else limit) + 1, size=layout.shape), axis=-1)
        starts[..., :1] = 0
        return starts + base
    if bounds:
        low, high = int(np.ceil(bounds[0])), int(bounds[1])
    elif limit is not None or declared.is_index:
        low, high = 0, max(8 if limit is None else limit, 1) - 1
    else:
        low, high = (0, 1) if layout.dtype == "bool" else (0 if layout.dtype[0] == "u" else -9, 9)
    whole = rng.integers(low, high + 1, layout.shape) + base * declared.is_index
    return np.asarray(whole).astype(layout.dtype)


def _drawn(graph: Graph, limits: Mapping[str, int], rng: np.random.Generator) -> Call:
    spec, layouts = graph.spec, graph.arguments
    base = layouts.get("index_base", spec.constants.get("index_base"))
    call = Call(spec, dict(layouts))
    for name in graph.inputs:
        arrays = [_values(spec, name, each, limits.get(leaf), base, rng) for leaf, each in members(name, layouts[name])]
        call.values[name] = arrays if isinstance(layouts[name], list) else arrays[0]
    return call


def drawn(spec: Spec, layouts: Mapping[str, Any], rng: np.random.Generator) -> Call:
    """Random values of any size, whose indices are in range where they are used as they are."""
    with tracing(spec, layouts) as graph:
        return _drawn(graph, _limits(graph), rng)


def filled(spec: Spec, layouts: Mapping[str, Any], rng: np.random.Generator, special_values: bool) -> Call:
    """Random values whose indices are in range. Computed indices get there by trying smaller and smaller ones."""
    with tracing(spec, layouts) as graph:
        if max(peek(node.size) for node in walk(graph.output_leaves.values())) > _MOST_ELEMENTS:
            raise NoValidValues("the arrays would be too large")
        limits = _limits(graph)
        for shrink in (1, 1, 2, 4, 16, 2**62):
            call = _drawn(graph, {leaf: limit // shrink for leaf, limit in limits.items()}, rng)
            for array in call.arrays.values() if special_values else ():
                if dtypes.is_float(array.dtype.name):
                    chosen = rng.random(array.shape) < 0.12
                    array[chosen] = rng.choice([np.nan, np.inf, -np.inf, 0.0, 0.0, 1.0], chosen.sum())
            try:
                list(map(Oracle(call.arrays, smooth=True), _computed(graph)))
                return call
            except (IndexError, ValueError) as error:
                cause = error
    raise NoValidValues(cause)
