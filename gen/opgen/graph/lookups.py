"""Indexing by arrays, and the checks that go with it."""

from collections.abc import Container, Sequence
from types import EllipsisType
from typing import Any

from opgen import dtypes
from opgen.functions import FUNCTIONS
from opgen.graph import expr, shifts, views
from opgen.graph.assumptions import depends_on_floats, equal, holds, likely, peek
from opgen.graph.dag import walk
from opgen.graph.elementwise import both, cast, on_arrays, where
from opgen.graph.expr import ONE, ZERO, Expr
from opgen.graph.node import ALWAYS, Check, Node, Stride, full, iota, shown

# Stays out of range whatever size a formula adds to it.
_NOT_AN_INDEX = 2**62

type Subscript = Node | Expr | slice | EllipsisType | None


def zero_based(given: Node) -> Node:
    """An index or offsets input as formulas see it."""
    value = cast(given, "int64")
    if dtypes.is_float(given.dtype):
        whole = on_arrays("equal", on_arrays("floor", given), given)
        small = on_arrays("less", on_arrays("abs", given), float(_NOT_AN_INDEX))
        value = where(both(whole, small), value, _NOT_AN_INDEX)
    elif given.dtype == "uint64":
        value = where(on_arrays("less", value, 0), _NOT_AN_INDEX, value)
    return on_arrays("subtract", value, given.attr.base)


def as_indices(value: Node, role: str = "an index") -> Node:
    if value.dtype not in dtypes.INTEGERS:
        advice = "use `where=` to leave entries out" if value.dtype == "bool" else "use `.astype(int64)`"
        raise TypeError(f"{role} must have an integer dtype, not {value.dtype}; {advice}")
    return cast(value, "int64")


def _without_reshapes(node: Node) -> Node:
    return node.args[0] if node.op == "reshape" else node


def name_of(table: Node) -> str:
    while table.op in ("reshape", "transpose", "cast", "stop"):
        table = table.args[0]
    return table.attr.name if table.op == "input" else ""


def _check(value: Node, low: Node, stop: Node, kind: Any, target: str = "") -> Node:
    """A check whose message quotes the caller's own value, where one input alone is its source."""

    def breaks_position(node: Node) -> bool:
        return node.size is not value.size or node.op not in (*FUNCTIONS, "cast", "reshape", "broadcast")

    inputs = [n for n in walk([value], breaks_position) if n.op == "input" and n.size is value.size]
    sources = [n for n in inputs if n.attr.base is not None] or [n for n in inputs if n.dtype in dtypes.INTEGERS]
    given, name, base = value, None, 0
    if len(sources) == 1:
        given, name, base = sources[0], sources[0].attr.name, sources[0].attr.base or 0
    origins = " and ".join(node.attr.name for node in walk([value]) if node.op == "input")
    about = Check(kind, name, given.ndim, base, given.dtype, target, origins)
    return Node.make("check", (value, low, stop, views.reshape(given, value.shape)), value.shape, "bool", about)


def in_range(indices: Node, size: Expr, target: str) -> Node:
    """Where `indices` are valid. Elsewhere the call fails."""
    source = _without_reshapes(indices)
    if indices.is_empty:
        return ALWAYS
    if source.op == "iota" and likely(size >= source.size):
        return ALWAYS
    if source.op == "segment_ids" and size is not ZERO and likely(size >= source.args[0].size):
        return ALWAYS
    return _check(indices, full(0, "int64"), cast(size, "int64"), "index", target)


def cannot_fail(check: Node, from_caller: Container[Node]) -> bool:
    """Whether the call itself clips or wraps the values into the range that `check` asks for.

    What arrives `from_caller`, as a saved result does, may have been changed since it was clipped.
    """
    value = _without_reshapes(check.args[0])
    if value in from_caller or check.args[0] in from_caller:
        return False
    limits = (*check.args[1:3], *value.args[1:])
    if value.op not in ("clip", "mod") or any(each.op != "fill" or depends_on_floats(each.attr) for each in limits):
        return False
    low, stop, *bounds = (expr.cast(each.attr, dtypes.INDEX) for each in limits)
    first, last = bounds if value.op == "clip" else (ZERO, bounds[0] - 1)
    return holds((first >= low) & (last >= first) & (last < stop))


def below(indices: Node, sizes: Node) -> Node:
    """`indices`, each checked against a size of its own. A bad one becomes -1."""
    sizes = views.broadcast_to(on_arrays("maximum", sizes, 0), indices.shape)
    return indices if indices.is_empty else where(_check(indices, full(0, "int64"), sizes, "index"), indices, -1)


def valid_exponents(exponents: Node) -> Node:
    if exponents.is_empty or exponents.dtype[0] != "i":
        return ALWAYS
    return _check(cast(exponents, "int64"), full(0, "int64"), full(2**63 - 1, "int64"), "exponent")


def valid_offsets(offsets: Node, entries: Expr) -> Node:
    """Where `offsets` start at 0, never fall and stay within `entries`. Elsewhere the call fails."""
    if offsets.ndim != 1:
        raise ValueError(f"offsets must have one dimension, not shape {shown(offsets.shape)}")
    if offsets.is_empty:
        return full(True, "bool", offsets.shape)
    previous = views.concatenate([full(0, "int64", (ONE,)), views.sliced(offsets, 0, None, ZERO - 1)], 0)
    stop = where(on_arrays("equal", iota(offsets.size), 0), 1, entries + 1)
    return _check(offsets, on_arrays("maximum", previous, 0), stop, "offsets")


def segment_ids(offsets: Node, entries: Expr) -> Node:
    offsets = as_indices(offsets)
    return Node.make("segment_ids", (offsets, valid_offsets(offsets, entries)), (entries,), "int64")


def unchecked_lookup(table: Node, valid: Node, indices: Sequence[Node]) -> Node:
    """`table[*indices]` where `valid`, and NaN or 0 elsewhere."""
    shape = (*views.joint_shape([each.shape for each in indices]), *table.shape[len(indices) :])
    return Node.make("lookup", (table, valid, *indices), shape, table.dtype)


def lookup(table: Node, indices: Sequence[Node]) -> Node:
    indices = [as_indices(each) for each in indices]
    checks = [in_range(each, size, name_of(table)) for each, size in zip(indices, table.shape, strict=False)]
    return unchecked_lookup(table, both(*checks), indices)


def _lookup_on_axes(x: Node, axes: Sequence[int], indices: Sequence[Node], to: int) -> Node:
    if len(axes) == 1 and to == axes[0] and (view := shifts.taken(x, to, indices[0])):
        return view
    found = lookup(views.move_axes(x, axes, 0), indices)
    return views.move_axes(found, range(found.ndim - (x.ndim - len(axes))), to)


def take(x: Node, indices: Node, axis: int) -> Node:
    return _lookup_on_axes(x, [axis], [indices], axis)


def take_along_axis(x: Node, indices: Node, axis: int) -> Node:
    if indices.ndim != x.ndim:
        raise ValueError(f"indices of shape {shown(indices.shape)} need the {x.ndim} dimensions of the array")
    views.joint_shape([views.with_size(each.shape, axis, ONE) for each in (x, indices)])
    ones = (ONE,) * x.ndim
    grid = [views.reshape(iota(size), views.with_size(ones, at, size)) for at, size in enumerate(x.shape)]
    return lookup(x, [*grid[:axis], indices, *grid[axis + 1 :]])


def own_axes(node: Node) -> dict[int, int] | None:
    """For a lookup that reads no element twice: which result axis each `arange` index runs along."""
    table, _, *indices = node.args
    ndim = node.ndim - (table.ndim - len(indices))
    axes = {}
    for position, each in enumerate(indices):
        long_axes = [axis for axis, size in enumerate(views.padded(each.shape, ndim)) if size is not ONE]
        if _without_reshapes(each).op == "iota" and len(long_axes) == 1 and equal(each.size, table.shape[position]):
            axes[position] = long_axes[0]
    return axes if list(axes.values()) == [a for a in range(ndim) if node.shape[a] is not ONE] else None


def _element(x: Node, axis: int, position: Expr) -> Node:
    size = x.shape[axis]
    if not holds((position >= size * -1) & (position < size)):
        raise IndexError(f"index {peek(position)} is out of range for an axis of size {peek(size)}")
    start = position + size if holds(position < 0) else position
    return views.reshape(views.strided(x, Stride(axis, start, 1), ONE), views.with_size(x.shape, axis))


def subscript(x: Node, items: Sequence[Subscript]) -> Node:
    """NumPy's `x[items]`. A slice holds expressions for its ends and a number for its step."""
    consumed = sum(item is not None and item is not ... for item in items)
    if consumed > x.ndim or sum(item is ... for item in items) > 1:
        raise ValueError(f"too many indices for an array of shape {shown(x.shape)}")
    skipped = x.ndim - consumed
    axis = 0
    arrays: dict[int, Node] = {}
    for item in items:
        if isinstance(item, Expr):
            x = _element(x, axis, item)
            continue
        if isinstance(item, Node):
            arrays[axis] = item
        elif isinstance(item, slice):
            x = views.sliced(x, axis, item.start, item.stop, item.step)
        elif item is None:
            x = views.reshape(x, (*x.shape[:axis], ONE, *x.shape[axis:]))
        axis += skipped if item is ... else 1
    if not arrays:
        return x
    # As in NumPy, index arrays with a slice between them put their axes first.
    picks = [at for at, item in enumerate(items) if isinstance(item, Node | Expr)]
    adjacent = picks[-1] - picks[0] < len(picks)
    return _lookup_on_axes(x, list(arrays), list(arrays.values()), min(arrays) if adjacent else 0)


def row_count(indices: Sequence[Node]) -> Expr:
    return expr.product(views.joint_shape([each.shape for each in indices]))
