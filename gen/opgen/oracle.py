"""A graph's values by NumPy in float64, with a bound on what rounding may do to each.

It shares nothing with the planner, the templates or the runtimes, which it is the judge of.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from opgen import dtypes
from opgen.functions import FUNCTIONS
from opgen.graph.assumptions import peek
from opgen.graph.dag import walk
from opgen.graph.expr import Expr
from opgen.graph.node import Node, shown
from opgen.graph.reductions import identity

type Array = NDArray[Any]

# Units in the last place that one function may lose, and that a sum may lose of its terms' magnitudes.
FUNCTION_ULPS = 4
SUM_ULPS = 12


class Estimate(NamedTuple):
    value: Array
    error: Array  # how far a right kernel may be from `value`, before it rounds its result


def ulp(value: Array, dtype: str) -> Array:
    """The spacing of `dtype` at `value`; 0 for integers."""
    if not dtypes.is_float(dtype):
        return np.zeros(np.shape(value))
    limits = ml_dtypes.finfo(dtypes.NUMPY[dtype])  # type: ignore[no-untyped-call]
    with np.errstate(all="ignore"):
        binade = np.exp2(np.floor(np.log2(np.abs(np.asarray(value, np.float64)))))
    return np.fmax(binade * float(limits.eps), float(limits.smallest_subnormal))


class Oracle:
    """Evaluates nodes under the current assumptions. `pinned` nodes keep the values given for them."""

    def __init__(
        self, inputs: Mapping[str, Array], pinned: Mapping[Node, Array] | None = None, smooth: bool = False
    ) -> None:
        """A `smooth` oracle never rounds floats and estimates no errors, as finite differences need."""
        self.inputs = inputs
        self.smooth = smooth
        self.known = {node: _exact(value) for node, value in (pinned or {}).items()}

    def __call__(self, root: Node) -> Estimate:
        with np.errstate(all="ignore"):
            for node in walk([root], stop=self.known.__contains__):
                if node not in self.known:
                    value, error = self._evaluate(node, [self.known[arg] for arg in node.args])
                    shape = shown(node.shape)
                    self.known[node] = Estimate(np.broadcast_to(value, shape), np.broadcast_to(error, shape))
        return self.known[root]

    def result(self, node: Node) -> Estimate:
        """An output's value before its last rounding."""
        return self(node.args[0] if node.op == "cast" and dtypes.is_float(node.dtype) else node)

    def _evaluate(self, node: Node, args: list[Estimate]) -> Estimate:
        if self.smooth and node.op in FUNCTIONS:
            value = np.asarray(FUNCTIONS[node.op].numpy(*(arg.value for arg in args)))
            return _exact(value if dtypes.is_float(node.dtype) else value.astype(node.dtype))
        if self.smooth and node.op == "cast" and dtypes.is_float(node.dtype):
            return _exact(args[0].value.astype(np.float64))
        if node.op.startswith("_dither_"):
            value, error = args[-1]
            return Estimate(value, error + _rounding(np.abs(value) + error, node.op.removeprefix("_dither_"), 1))
        if node.op in FUNCTIONS:
            return _function(node.op, node.dtype, args)
        if node.op == "input":
            return _exact(self.inputs[node.attr.name])
        if node.op == "fill":
            return _scalar(node.attr)
        if node.op == "cast":
            return _cast(args[0], node.dtype)
        if node.op in _MOVES:
            moved = (_MOVES[node.op](node, *parts) for parts in zip(*args, strict=True))
            return Estimate(*moved)
        return _OTHERS[node.op](node, *args)


def _exact(value: Any) -> Estimate:
    array = np.asarray(value)
    return Estimate(array.astype(np.float64) if array.dtype.name in dtypes.FLOATS else array, np.zeros(array.shape))


def _rounding(value: Array, dtype: str, ulps: int = FUNCTION_ULPS) -> Array:
    return np.where(np.isfinite(value), ulps * ulp(value, dtype), 0)


def _scalar(expr: Expr) -> Estimate:
    if expr.on_host or expr.op == "const":
        value = peek(expr)
        if expr.dtype == dtypes.INDEX:
            return _exact(np.uint64(value % 2**64).astype(np.int64))
        return _exact(np.asarray(value, dtypes.NUMPY[expr.dtype]))
    args = [_scalar(arg) for arg in expr.args]
    return _cast(args[0], expr.dtype) if expr.op == "cast" else _function(expr.op, expr.dtype, args)


def _distance(a: Array, b: Array) -> Array:
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.asarray(np.where(same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)))


def _propagated(function: Callable[..., Array], args: Sequence[Estimate]) -> Estimate:
    """The value, and how far it moves when each operand moves by its own error."""
    values = [arg.value for arg in args]
    value = np.asarray(function(*values))
    error = np.zeros(value.shape)
    for at, (centre, radius) in enumerate(args):
        if not radius.any():
            continue
        if centre.dtype.kind in "iu":
            error = error + np.where(radius > 0, np.inf, 0)
            continue
        ends: list[Any] = [centre ^ (radius > 0)] if centre.dtype == bool else [centre - radius, centre + radius]
        if centre.dtype != bool:
            # A pole or an equality may lie between the two ends.
            inside: list[Any] = [
                0.0,
                *(other for other in values if other.dtype == centre.dtype and other is not centre),
            ]
            ends += [np.clip(point, *ends[:2]) for point in inside]
        moves = (_distance(function(*values[:at], end, *values[at + 1 :]), value) for end in ends)
        error = error + np.where(radius > 0, functools.reduce(np.maximum, moves), 0)
    return Estimate(value, error)


def _function(name: str, dtype: str, args: Sequence[Estimate]) -> Estimate:
    value, error = _propagated(FUNCTIONS[name].numpy, args)
    if not dtypes.is_float(dtype):
        return Estimate(value.astype(dtype), error)
    if FUNCTIONS[name].exact:
        return Estimate(value, error)
    held = dtypes.convert(value, dtype).astype(np.float64)
    # Past the working range a kernel has infinity, and what follows from that is anyone's guess.
    error = np.where(np.isinf(held) & np.isfinite(value), np.inf, error)
    correctly_rounded = name in ("add", "subtract", "multiply", "divide")
    is_exact = correctly_rounded & (held == value) & (error == 0) & (dtype != "float64")
    return Estimate(value, error + np.where(is_exact, 0, _rounding(value, dtype)))


def _cast(x: Estimate, dtype: str) -> Estimate:
    if dtype not in ("float32", "float64"):
        return _propagated(lambda value: _exact(dtypes.convert(value, dtype)).value, [x])
    value = x.value.astype(np.float64)
    return Estimate(value, x.error + _distance(dtypes.convert(value, dtype), value))


def _window(node: Node, length: Expr) -> tuple[Any, ...]:
    axis, start, step = node.attr
    return *[slice(None)] * axis, peek(start) + step * np.arange(peek(length))


def _unslice(node: Node, x: Array) -> Array:
    result = np.zeros(shown(node.shape), x.dtype)
    result[_window(node, node.args[0].shape[node.attr.axis])] = x
    return result


_MOVES: dict[str, Any] = {
    "stop": lambda node, x: x,
    "stored": lambda node, x: x,
    "broadcast": lambda node, x: x,
    "reshape": lambda node, x: x.reshape(shown(node.shape)),
    "transpose": lambda node, x: x.transpose(node.attr),
    "slice": lambda node, x: x[_window(node, node.shape[node.attr.axis])],
    "unslice": _unslice,
    "concatenate": lambda node, *parts: np.concatenate(parts, node.attr),
}


def _check(node: Node, value: Estimate, low: Estimate, stop: Estimate, given: Estimate) -> Estimate:
    valid = (value.value >= low.value) & (value.value < stop.value)
    if not valid.all():
        kind = IndexError if node.attr.kind == "index" else ValueError
        raise kind(f"{node.attr.name or 'an index'} holds {given.value[~valid][0]}, which is out of range")
    return _exact(valid)


def _lookup(node: Node, table: Estimate, valid: Estimate, *indices: Estimate) -> Estimate:
    entry_shape = np.broadcast_shapes(*(each.value.shape for each in indices))
    found = np.broadcast_to(valid.value, entry_shape)
    at = tuple(np.broadcast_to(each.value, entry_shape)[found] for each in indices)
    value = np.full(shown(node.shape), np.nan if dtypes.is_float(node.dtype) else 0, table.value.dtype)
    error = np.zeros(value.shape)
    value[found], error[found] = table.value[at], table.error[at]
    for each in indices:
        error[np.broadcast_to(each.error > 0, entry_shape)] = np.inf
    return Estimate(value, error)


def _segment_ids(offsets: Array, entries: int) -> Array:
    return np.maximum(np.searchsorted(offsets, np.arange(entries), side="right") - 1, 0)


def _grouped(node: Node, values: Estimate, mask: Estimate, groups: Array, in_doubt: bool = False) -> Estimate:
    """Reduces the rows of `values` by the group of each; a row outside every group is dropped."""
    rows, columns = shown(node.shape)
    x, x_error, kept, kept_error = (each.reshape(-1, columns) for each in (*values, *mask))
    grouped = ((groups >= 0) & (groups < rows))[:, None]
    cells: Array = groups[:, None] * columns + np.arange(columns)
    positions = np.broadcast_to((np.arange(len(x)) % values.value.shape[-2])[:, None], x.shape)
    doubtful = cells[grouped & (kept_error > 0)]
    cells, x, x_error, positions = (each[kept & grouped] for each in (cells, x, x_error, positions))

    def combined(ufunc: np.ufunc, terms: Array, start: Any) -> Array:
        total = np.full(rows * columns, start, terms.dtype)
        ufunc.at(total, cells, terms)
        return total

    mode, dtype = node.mode.removeprefix("arg"), node.args[0].dtype
    ufunc = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}[mode]
    # Added up one by one in float64, a long sum would be further off than a float64 kernel may be.
    is_long_sum = mode == "sum" and dtype == "float64"
    value = combined(ufunc, x.astype(np.longdouble) if is_long_sum else x, identity(mode, dtype)).astype(x.dtype)
    if mode == "sum":
        magnitude = combined(np.add, np.abs(x.astype(np.float64)), 0)
        error = combined(np.add, x_error, 0) + _rounding(magnitude, dtype, SUM_ULPS)
    elif mode == "prod":
        widest = combined(np.multiply, np.abs(x) + x_error + ulp(x, dtype), 1)
        error = np.where(np.isfinite(value), _distance(widest, np.abs(value)), 0) + _rounding(value, dtype)
        error = error if dtypes.is_float(dtype) else combined(np.add, np.where(x_error > 0, np.inf, 0), 0)
    else:
        best = (x == value[cells]) | (x != x)
        error = combined(np.maximum, x_error, 0)
        close = combined(np.add, (_distance(x, value[cells]) <= x_error + error[cells]).astype(int), 0)
        if node.mode != mode:
            first = combined(np.minimum, np.where(best, positions, 2**62), 2**62)
            value, error = np.where(first < 2**62, first, -1), ((close > 1) & (error > 0)).astype(float)
    error[slice(None) if in_doubt else doubtful] = np.inf
    return Estimate(_exact(value).value.reshape(rows, columns), error.reshape(rows, columns))


def _reduce(node: Node, values: Estimate, mask: Estimate) -> Estimate:
    outer, reduced, _ = values.value.shape
    return _grouped(node, values, mask, np.repeat(np.arange(outer), reduced))


def _segment(node: Node, values: Estimate, mask: Estimate, offsets: Estimate, valid: Estimate) -> Estimate:
    return _grouped(node, values, mask, _segment_ids(offsets.value, len(values.value)), bool(offsets.error.any()))


def _scatter(node: Node, values: Estimate, mask: Estimate, valid: Estimate, *indices: Estimate) -> Estimate:
    flat = np.ravel_multi_index(tuple(each.value for each in indices), shown(node.attr.dims), mode="clip")
    return _grouped(node, values, mask, np.where(valid.value, flat, -1), any(each.error.any() for each in indices))


_OTHERS: dict[str, Callable[..., Estimate]] = {
    "iota": lambda node: _exact(np.arange(peek(node.size))),
    "check": _check,
    "lookup": _lookup,
    "segment_ids": lambda node, offsets, valid: _exact(_segment_ids(offsets.value, peek(node.size))),
    "reduce": _reduce,
    "segment": _segment,
    "scatter": _scatter,
}
