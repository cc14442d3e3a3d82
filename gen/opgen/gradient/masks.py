"""Gradients that need only one bit of each element, as that of `maximum(x, 0)` does.

The forward pass packs these bits, so that the backward pass reads them in place of a whole array.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from opgen import dtypes
from opgen.functions import FUNCTIONS
from opgen.graph import reductions, views
from opgen.graph.assumptions import current, divides, holds, settled, stride_symbols
from opgen.graph.dag import walk
from opgen.graph.elementwise import cast, on_arrays, where
from opgen.graph.expr import all_of, index
from opgen.graph.node import ALWAYS, Node, full, iota
from opgen.graph.trace import Graph

# Below this the arrays stay in the cache, and one more allocation costs as much as it saves.
FEWEST_ELEMENTS = 2**23
BITS = index(8)
_ELEMENTWISE = frozenset({*FUNCTIONS, "input", "fill", "cast", "stop", "stored"})


def descents(strides: Iterable[Any]) -> Iterator[Any]:
    """What must hold for a mask, of integers or of symbols: its bits lie in the usual order, and any other is slow."""
    return (outer >= inner for outer, inner in itertools.pairwise([*strides, 0]))


def do_strides_descend() -> bool:
    counts = {leaf: len(getattr(layout, "strides", None) or ()) for leaf, layout in current().leaves.items()}
    return all(holds(all_of(descents(stride_symbols(leaf, count)))) for leaf, count in counts.items())


def _is_elementwise(nodes: Iterable[Node]) -> bool:
    return all(node.op in _ELEMENTWISE for node in walk(nodes))


def can_pack(graph: Graph) -> bool:
    """Whether bits would be worth it, and can be made in the outputs' own kernel."""
    sizes = {node.size for node in (*graph.input_leaves.values(), *graph.output_leaves.values())}
    if len(sizes) > 1 or not _is_elementwise(graph.output_leaves.values()):
        return False
    return all(holds(size >= FEWEST_ELEMENTS) and divides(BITS.attr, size) for size in sizes)


def sufficient(graph: Graph, gradients: Collection[Node], seeds: Collection[Node]) -> dict[str, Node]:
    """By name, the masks through each of which `gradients` see all that they need of the op's float arrays."""
    if not _is_elementwise(gradients) or not can_pack(graph):
        return {}
    # For what rests on such an array: the masks that lie on every path to one.
    between: dict[Node, frozenset[Node]] = {}
    rests_on_seed: dict[Node, bool] = {}
    for node in walk(gradients, lambda node: node.op == "stored"):
        rests_on_seed[node] = node in seeds or any(map(rests_on_seed.get, node.args))
        if node.op in ("input", "stored"):
            between |= {node: frozenset()} if dtypes.is_float(node.dtype) and node not in seeds else {}
        elif below := [between[arg] for arg in node.args if arg in between]:
            is_mask = node.dtype == "bool" and not rests_on_seed[node]
            between[node] = frozenset.intersection(*below) | frozenset([node] if is_mask else [])
    paths = [between[node] for node in gradients if node in between]
    # A name that follows from the formula cannot be taken for that of another mask.
    return {f"mask.{node.digest:08x}": node for node in between if all(node in path for path in paths)}


def _weights() -> Node:
    return on_arrays("left_shift", full(1, "int32"), cast(iota(BITS), "int32"))


def packed(mask: Node) -> Node:
    bits = where(views.reshape(mask, (settled(mask.size // BITS), BITS)), _weights(), full(0, "int32"))
    return cast(reductions.along_axes(bits, ALWAYS, "sum", [1]), "uint8")


def reading(bits: Node, mask: Node, gradients: Mapping[str, Node]) -> dict[str, Node]:
    """`gradients` with `mask` taken from `bits`, which hold what `packed` gives."""
    unpacked = views.reshape(cast(on_arrays("bitwise_and", bits, _weights()), "bool"), mask.shape)
    new = {mask: unpacked}
    for node in walk(gradients.values(), lambda node: node is mask or node.op == "stored"):
        if node is not mask:
            new[node] = node if node.op == "stored" else node.with_args(map(new.__getitem__, node.args))
    return {leaf: new[node] for leaf, node in gradients.items()}
