"""Reductions over axes, segments and scattered rows.

The three differ only in how they group elements, so one function gives the modes their meaning.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgen import dtypes
from opgen.graph import expr, lookups, views
from opgen.graph.assumptions import current, likely, settled
from opgen.graph.elementwise import both, cast, on_arrays, where, widened
from opgen.graph.expr import ONE, ZERO, Expr
from opgen.graph.node import ALWAYS, Node, Scatter, Shape, full, shown

MODES = ("sum", "mean", "max", "min", "prod", "any", "all", "argmax", "argmin")

# Reduces values under a mask by "sum", "prod", "max", "min", "argmax" or "argmin".
type Grouping = Callable[[Node, Node, str], Node]


def identity(mode: str, dtype: str) -> Any:
    """What a primitive reduction gives for no elements."""
    if mode in ("max", "min"):
        limits = (-math.inf, math.inf) if dtypes.is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return limits[mode == "min"]
    return {"sum": 0, "prod": 1}.get(mode, -1)


def counter_dtype(entries: Expr) -> str:
    return "int32" if likely(entries < 2**31) else "int64"


def primitive(op: str, args: Sequence[Node], shape: Shape, attr: str | Scatter) -> Node:
    values = args[0]
    mode = attr.mode if isinstance(attr, Scatter) else attr
    dtype = counter_dtype(values.shape[-2]) if mode.startswith("arg") else values.dtype
    if values.is_empty or any(size is ZERO for size in shape):
        return full(identity(mode, dtype), dtype, shape)
    return Node.make(op, args, shape, dtype, attr)


def sibling(node: Node, values: Node, mode: str) -> Node:
    """Another reduction over the groups of `node`."""
    attr = node.attr._replace(mode=mode) if node.op == "scatter" else mode
    return primitive(node.op, (values, *node.args[1:]), node.shape, attr)


def reduced_axes(shape: Shape, node: Node) -> range | None:
    """Which axes of `shape` became the middle one of what `node` reduces."""
    outer, length, _ = node.args[0].shape
    spans = itertools.starmap(range, itertools.combinations(range(len(shape) + 1), 2))
    sizes = ((span, expr.product(shape[: span.start]), expr.product(shape[span.start : span.stop])) for span in spans)
    return next((span for span, *own in sizes if own == [outer, length]), None)


def _reduce(values: Node, mask: Node, mode: str, grouping: Grouping, count: Callable[[], Node]) -> Node:
    if mode not in MODES:
        raise TypeError(f"{mode!r} is not a reduction; the modes are {', '.join(MODES)}")
    if mode in ("any", "all"):
        truth = cast(cast(values, "bool"), "uint8")
        return cast(grouping(truth, mask, "max" if mode == "any" else "min"), "bool")
    if mode == "mean":
        real = widened(values.dtype) if dtypes.is_float(values.dtype) else current().working_float
        return on_arrays("divide", grouping(cast(values, real), mask, "sum"), on_arrays("maximum", count(), 1))
    if mode in ("sum", "prod") and not dtypes.is_float(values.dtype):
        return grouping(cast(values, "uint64" if values.dtype[0] == "u" else "int64"), mask, mode)
    is_bool = values.dtype == "bool"
    result = grouping(cast(values, "uint8" if is_bool else widened(values.dtype)), mask, mode)
    if mode.startswith("arg"):
        return cast(on_arrays("maximum", result, 0), "int64")
    if mode in ("max", "min"):
        result = on_arrays("_or_zero", on_arrays("greater", count(), 0), result)
    return cast(result, "bool") if is_bool else result


def _mask_for(values: Node, mask: Node) -> Node:
    mask = cast(mask, "bool")
    views.broadcast_to(mask, values.shape)
    return views.reshape(mask, views.padded(mask.shape, values.ndim))


def _ones(shape: Shape, entries: Expr) -> Node:
    return full(1, counter_dtype(entries), shape)


def along_axes(values: Node, mask: Node, mode: str, axes: Sequence[int]) -> Node:
    """A primitive reduction that keeps the reduced axes, with size 1."""
    kept = tuple(ONE if axis in axes else size for axis, size in enumerate(values.shape))
    long_axes = [axis for axis in sorted(axes) if values.shape[axis] is not ONE]
    if not long_axes:
        dtype = "int32" if mode.startswith("arg") else values.dtype
        only = full(0, dtype, kept) if mode.startswith("arg") else values
        return where(mask, only, full(identity(mode, dtype), dtype))
    before = long_axes[-1] + 1 - len(long_axes)
    moved = [views.move_axes(views.broadcast_to(x, values.shape), long_axes, before) for x in (values, mask)]
    cuts = (0, before, before + len(long_axes), values.ndim)
    outer, reduced, inner = (expr.product(moved[0].shape[cuts[at] : cuts[at + 1]]) for at in range(3))
    args = [views.reshape(x, (outer, reduced, inner)) for x in moved]
    return views.reshape(primitive("reduce", args, (outer, inner), mode), kept)


def reduce(values: Node, mode: str, axes: Sequence[int], keepdims: bool, mask: Node) -> Node:
    mask = _mask_for(values, mask)
    entries = expr.product(values.shape[axis] for axis in axes)

    def count() -> Node:
        if mask.constant is True:
            return cast(entries, "int64")
        shape = tuple(values.shape[a] if a in axes else size for a, size in enumerate(mask.shape))
        return along_axes(_ones(shape, entries), mask, "sum", axes)

    result = _reduce(values, mask, mode, lambda x, kept, how: along_axes(x, kept, how, axes), count)
    if keepdims:
        return result
    return views.reshape(result, tuple(size for axis, size in enumerate(values.shape) if axis not in axes))


def _as_rows(x: Node, shape: Shape, leading: int) -> Node:
    rows, columns = expr.product(shape[:leading]), expr.product(shape[leading:])
    return views.reshape(views.broadcast_to(x, shape), (rows, columns))


def _is_per_row(mask: Node, leading: int) -> bool:
    return all(size is ONE for size in mask.shape[leading:])


def _count_shape(values: Node, mask: Node, leading: int) -> Shape:
    """One column is enough to count with, unless the mask differs along a row."""
    return (*values.shape[:leading], *(mask if _is_per_row(mask, leading) else values).shape[leading:])


def segment_reduce(values: Node, offsets: Node, mode: str, closed: bool, mask: Node) -> Node:
    if values.ndim == 0:
        raise ValueError("segment_reduce needs values with at least one dimension")
    mask = _mask_for(values, mask)
    entries = values.shape[0]
    offsets = lookups.as_indices(offsets, "the offsets, which are the second argument,")
    valid = lookups.valid_offsets(offsets, entries)
    if closed and offsets.is_empty:
        raise ValueError("offsets that include the last segment's end cannot be empty")
    segments = settled(offsets.size - int(closed))
    column = (segments, *(ONE,) * (values.ndim - 1))

    def at_both_ends(x: Node, last: Node) -> list[Node]:
        """For each segment, `x` at its start and at its end."""
        starts, ends = views.sliced(x, 0, None, segments), views.sliced(x, 0, ONE, None)
        if not closed and not x.is_empty:
            ends = views.concatenate([ends, views.reshape(last, (ONE,))], 0)
        return [views.reshape(each, column) for each in (starts, ends)]

    def grouping(x: Node, kept: Node, how: str) -> Node:
        rows = [_as_rows(each, x.shape, 1) for each in (x, kept)]
        result = primitive("segment", (*rows, offsets, valid), (segments, rows[0].shape[1]), how)
        return views.reshape(result, (segments, *x.shape[1:]))

    def count() -> Node:
        if mask.constant is not True:
            return grouping(_ones(_count_shape(values, mask, 1), entries), mask, "sum")
        starts, ends = at_both_ends(offsets, cast(entries, "int64"))
        return on_arrays("subtract", ends, starts)

    return on_arrays("_poison", both(*at_both_ends(valid, ALWAYS)), _reduce(values, mask, mode, grouping, count))


def scatter(values: Node, mask: Node, mode: str, valid: Node, indices: Sequence[Node], dims: Shape) -> Node:
    """A primitive reduction of the rows of `values` into an array whose leading shape is `dims`."""
    entry_shape = views.joint_shape([each.shape for each in indices])
    rows = [_as_rows(each, values.shape, len(entry_shape)) for each in (values, mask)]
    keys = [views.reshape(views.broadcast_to(each, entry_shape), rows[0].shape[:1]) for each in (valid, *indices)]
    result = primitive("scatter", (*rows, *keys), (expr.product(dims), rows[0].shape[1]), Scatter(mode, dims))
    return views.reshape(result, (*dims, *values.shape[len(entry_shape) :]))


def scatter_count(values: Node, mask: Node, valid: Node, indices: Sequence[Node], dims: Shape) -> Node:
    leading = max(each.ndim for each in indices)
    mask = _mask_for(values, mask)
    ones = _ones(_count_shape(values, mask, leading), lookups.row_count(indices))
    return scatter(ones, mask, "sum", valid, indices, dims)


def scatter_reduce(values: Node, indices: Sequence[Node], dims: Shape, mode: str, mask: Node) -> Node:
    if len(indices) != len(dims):
        raise ValueError(f"{len(indices)} index arrays need as many sizes, not {len(dims)}")
    indices = [lookups.as_indices(each) for each in indices]
    entry_shape = views.joint_shape([each.shape for each in indices])
    leading = len(entry_shape)
    if 0 < values.ndim < leading:
        raise ValueError(f"values of shape {shown(values.shape)} must start with {shown(entry_shape)}")
    values = views.broadcast_to(values, (*entry_shape, *values.shape[leading:]))
    mask = _mask_for(values, mask)
    # An entry whose whole row is left out may hold any index.
    kept = views.reshape(mask, mask.shape[:leading]) if _is_per_row(mask, leading) else ALWAYS
    indices = [where(kept, each, 0) for each in indices]
    valid = both(*(lookups.in_range(each, size, "") for each, size in zip(indices, dims, strict=True)))

    def grouping(x: Node, kept: Node, how: str) -> Node:
        return scatter(x, kept, how, valid, indices, dims)

    result = _reduce(values, mask, mode, grouping, lambda: scatter_count(values, mask, valid, indices, dims))
    if not result.is_empty:
        return result
    # Nothing is left to compute, but the indices must still be checked.
    nothing = on_arrays("_poison", views.reshape(valid, (valid.size, ONE)), full(0, result.dtype, (valid.size, ZERO)))
    return views.reshape(nothing, result.shape)
