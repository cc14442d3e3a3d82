"""Indices that only shift an axis, as a stencil's do. As slices they need no check, and their gradient no sort."""

from opgen.dtypes import INDEX
from opgen.graph import expr, views
from opgen.graph.assumptions import holds
from opgen.graph.expr import ONE, ZERO, Expr, index
from opgen.graph.node import Node, Stride


def _shifted(x: Node, axis: int, by: int, wraps: bool) -> Node | None:
    """The elements `by` further along. Past the end come those from the other end, or else the last one again."""
    length, distance = x.shape[axis], index(abs(by))
    if not by or not holds(distance < length):
        return None
    if wraps:
        edge = views.strided(x, Stride(axis, ZERO if by > 0 else length + by, 1), distance)
    else:
        edge = views.strided(x, Stride(axis, length - 1 if by > 0 else ZERO, 1), ONE)
        edge = views.broadcast_to(edge, views.with_size(x.shape, axis, distance))
    rest = views.sliced(x, axis, distance, None) if by > 0 else views.sliced(x, axis, None, index(by))
    return Node.make("concatenate", (rest, edge) if by > 0 else (edge, rest), x.shape, x.dtype, axis)


def rolled(x: Node, axis: int, by: Expr) -> Node:
    if (length := x.shape[axis]) is ZERO:
        return x
    if by.op == "const" and (view := _shifted(x, axis, -by.attr, True)):
        return view
    cut = expr.apply("mod", by * -1, length)
    return views.concatenate([views.sliced(x, axis, cut, None), views.sliced(x, axis, None, cut)], axis)


def _offset(indices: Node, length: Expr) -> int | None:
    """The number that is added to `arange(length)`."""
    if indices.op not in ("add", "subtract"):
        return None
    first, second = indices.args
    if any(each.op == "iota" and each.size is not length for each in indices.args):
        return None
    if first.op == "iota" and second.constant is not None:
        return int(second.constant if indices.op == "add" else -second.constant)
    return int(first.constant) if indices.op == "add" and second.op == "iota" and first.constant else None


def taken(x: Node, axis: int, indices: Node) -> Node | None:
    """`take`, if the indices are `arange(n) + k`, wrapped or clamped to the axis."""
    length = x.shape[axis]
    if indices.shape != (length,) or not indices.args or (by := _offset(indices.args[0], length)) is None:
        return None
    bounds: list[Expr | None] = [expr.cast(e.attr, INDEX) if e.op == "fill" else None for e in indices.args[1:]]
    clamp = {"minimum": [length - 1]} if by > 0 else {"maximum": [ZERO]}
    expected = clamp | {"mod": [length], "clip": [ZERO, length - 1]}
    return _shifted(x, axis, by, indices.op == "mod") if expected.get(indices.op) == bounds else None
