"""The functions that formulas call, other than elementwise ones, with NumPy's signatures."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from opgen import dtypes
from opgen.errors import did_you_mean
from opgen.graph import assumptions, elementwise, expr, lookups, reductions, shifts, views
from opgen.graph.elementwise import Operand, as_array, host
from opgen.graph.expr import ONE, ZERO, Expr
from opgen.graph.node import Node, iota, shown


def describe(value: Any) -> str:
    if isinstance(value, Node):
        return f"an array of shape {shown(value.shape)}"
    if isinstance(value, Expr):
        return "a float" if value.dtype == "float64" else "a scalar"
    return "a list" if isinstance(value, list | tuple) else repr(value)


def operand(value: Any) -> Operand:
    if isinstance(value, Node | Expr | int | float):
        return value
    advice = "; guard an absent input with `a if x is None else b`" if value is None else ""
    raise TypeError(f"expected a number or an array, not {describe(value)}{advice}")


def array(value: Any) -> Node:
    return as_array(operand(value))


def integer(value: Any) -> Expr:
    """A whole number that the host knows."""
    is_whole = isinstance(value, Expr | int) and host(value).dtype == dtypes.INDEX
    if is_whole and not assumptions.depends_on_floats(host(value)):
        return host(value)
    raise TypeError(f"expected a size or an `int` scalar, not {describe(value)}")


def fixed(value: Any) -> int:
    return assumptions.fixed(integer(value))


def flag(value: Any) -> bool:
    """A condition that is settled at generation."""
    if isinstance(value, Node):
        raise TypeError("an array is neither true nor false; use `where`, `&`, `|` and `~`")
    if isinstance(value, Expr):
        if assumptions.depends_on_floats(value):
            raise TypeError("a float scalar cannot settle this choice; use `where`")
        return assumptions.holds(host_condition(value))
    return bool(value)


def host_condition(value: Expr) -> Expr:
    return value if value.dtype == "bool" else host(elementwise.call("not_equal", value, 0))  # type: ignore[arg-type]


def size(value: Any) -> Expr:
    count = integer(value)
    if assumptions.holds(count < 0):
        raise ValueError(f"a size cannot be negative, and this one is {assumptions.peek(count)}")
    return assumptions.settled(count)


def _several(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _spread(values: tuple[Any, ...]) -> Sequence[Any]:
    """The items of `f(a, b)` and of `f((a, b))` alike."""
    return _several(values[0]) if len(values) == 1 else values


def _axis(value: Any, ndim: int) -> int:
    return views.axis_of(fixed(value), ndim)


def _axes(value: Any, ndim: int) -> list[int]:
    axes = list(range(ndim)) if value is None else [_axis(each, ndim) for each in _several(value)]
    if len(set(axes)) < len(axes):
        raise ValueError("an axis is repeated")
    return axes


def _members(value: Any) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"expected a list, not {describe(value)}")
    if not value:
        raise ValueError("expected at least one array")
    return value


def member_by_member(function: Callable[..., Any], *operands: Any) -> Any:
    """Applies `function` across lists, repeating the operands that are not lists."""
    lengths = {len(each) for each in operands if isinstance(each, list)}
    if not lengths:
        return function(*operands)
    if len(lengths) > 1:
        raise ValueError(f"lists of lengths {' and '.join(map(str, sorted(lengths)))} do not match")
    return [
        member_by_member(function, *(each[at] if isinstance(each, list) else each for each in operands))
        for at in range(lengths.pop())
    ]


def _power(base: Operand, exponent: Operand) -> Operand:
    """As in Python, a negative power of a whole number is a float; as in NumPy, of an integer array an error."""
    if dtypes.is_float(elementwise.common_dtype([base, exponent])):
        return elementwise.call("power", base, exponent)
    if isinstance(exponent, Node):
        return elementwise.call("_poison", lookups.valid_exponents(exponent), elementwise.call("power", base, exponent))
    is_negative = expr.cast(host(exponent), dtypes.INDEX) < 0
    if isinstance(base, Node):
        assumptions.require(expr.apply("invert", is_negative), "integers have no negative powers; use `.astype(T)`")
    elif assumptions.depends_on_floats(is_negative) or assumptions.holds(is_negative):
        base = elementwise.call("multiply", base, 1.0)
    return elementwise.call("power", base, exponent)


def function(name: str, *operands: Any) -> Any:
    call = _power if name == "power" else functools.partial(elementwise.call, name)
    return member_by_member(lambda *each: call(*map(operand, each)), *operands)


def astype(x: Any, dtype: Any) -> Any:
    if dtype not in dtypes.ALL:
        raise TypeError(f"expected a dtype such as `float32` or `T`, not {describe(dtype)}")
    return member_by_member(lambda each: elementwise.cast(operand(each), dtype), x)


def stochastic_round(x: Any, dtype: Any, seed: Any) -> Any:
    if dtype not in dtypes.HALVES:
        return astype(x, dtype)
    wide, seeds = elementwise.cast(array(x), "float32"), lookups.as_indices(array(seed), "the seed")
    positions = views.reshape(iota(wide.size), wide.shape)
    operands = positions, views.broadcast_to(seeds, wide.shape), wide
    return elementwise.cast(Node.make(f"_dither_{dtype}", operands, wide.shape, "float32"), dtype)


def stop_gradient(x: Any) -> Any:
    return member_by_member(lambda each: elementwise.stop_gradient(each) if isinstance(each, Node) else each, x)


def reshape(x: Any, *shape: Any) -> Node:
    return views.checked_reshape(array(x), [integer(each) for each in _spread(shape)])


def transpose(x: Any, *axes: Any) -> Node:
    ndim = array(x).ndim
    order = _axes(_spread(axes), ndim) if axes else list(reversed(range(ndim)))
    if len(order) != ndim:
        raise ValueError(f"transpose needs all {ndim} axes")
    return views.transpose(array(x), order)


def moveaxis(x: Any, source: Any, destination: Any) -> Node:
    ndim = array(x).ndim
    return views.move_axes(array(x), [_axis(source, ndim)], _axis(destination, ndim))


def expand_dims(x: Any, axis: Any) -> Node:
    sizes = iter(array(x).shape)
    ndim = array(x).ndim + len(_several(axis))
    added = _axes(axis, ndim)
    return views.reshape(array(x), tuple(ONE if at in added else next(sizes) for at in range(ndim)))


def squeeze(x: Any, axis: Any) -> Node:
    dropped = _axes(axis, array(x).ndim)
    return views.checked_reshape(array(x), [each for at, each in enumerate(array(x).shape) if at not in dropped])


def roll(x: Any, shift: Any, axis: Any = None) -> Node:
    rolled = array(x)
    if axis is None:
        return views.reshape(roll(views.reshape(rolled, (rolled.size,)), shift, 0), rolled.shape)
    amounts, axes = _several(shift), _several(axis)
    count = max(len(amounts), len(axes))
    if not {len(amounts), len(axes)} <= {1, count}:
        raise ValueError("`roll` needs one shift, or one for each axis")
    for at in range(count):
        rolled = shifts.rolled(rolled, _axis(axes[at % len(axes)], rolled.ndim), integer(amounts[at % len(amounts)]))
    return rolled


def broadcast_to(x: Any, shape: Any) -> Node:
    return views.broadcast_to(array(x), tuple(map(size, _several(shape))))


def arange(start: Any, stop: Any = None, step: Any = 1) -> Node:
    first, last = (ZERO, integer(start)) if stop is None else (integer(start), integer(stop))
    if (stride := fixed(step)) == 0:
        raise ValueError("the step of `arange` cannot be 0")
    counted = iota(views.range_length(first, last, stride))
    return elementwise.on_arrays("add", elementwise.call("multiply", counted, stride), first)


def concatenate(arrays: Any, axis: Any = 0) -> Node:
    parts = [array(each) for each in _members(arrays)]
    dtype = elementwise.common_dtype(parts)
    return views.concatenate([elementwise.cast(part, dtype) for part in parts], _axis(axis, parts[0].ndim))


def stack(arrays: Any, axis: Any = 0) -> Node:
    return concatenate([expand_dims(each, axis) for each in _members(arrays)], axis)


def take(x: Any, indices: Any, axis: Any = None) -> Node:
    if axis is None:
        return lookups.take(reshape(x, -1), array(indices), 0)
    return lookups.take(array(x), array(indices), _axis(axis, array(x).ndim))


def checked_index(indices: Any, size: Any) -> Node:
    return lookups.below(lookups.as_indices(array(indices)), lookups.as_indices(array(size), "a size"))


def take_along_axis(x: Any, indices: Any, axis: Any = -1) -> Node:
    return lookups.take_along_axis(array(x), array(indices), _axis(axis, array(x).ndim))


def reduce(x: Any, mode: Any, axis: Any = None, *, keepdims: Any = False, where: Any = True) -> Node:
    if isinstance(x, list):
        raise TypeError(f"to combine the members of a list, write `fold(xs, {mode!r})`")
    if isinstance(axis, Node | float) or (axis is not None and not isinstance(x, Node)):
        raise TypeError("the second argument is an axis; `maximum` and `minimum` compare two values")
    return reductions.reduce(array(x), mode, _axes(axis, array(x).ndim), flag(keepdims), array(where))


def _reduction(mode: str) -> Callable[..., Node]:
    def reduction(x: Any, axis: Any = None, *, keepdims: Any = False, where: Any = True) -> Node:
        return reduce(x, mode, axis, keepdims=keepdims, where=where)

    return reduction


def segment_reduce(values: Any, offsets: Any, mode: Any = "sum", closed: Any = False, *, where: Any = True) -> Node:
    return reductions.segment_reduce(array(values), array(offsets), mode, flag(closed), array(where))


def scatter_reduce(values: Any, indices: Any, size: Any, mode: Any = "sum", *, where: Any = True) -> Node:
    arrays, dims = [array(each) for each in _several(indices)], tuple(map(_size, _several(size)))
    return reductions.scatter_reduce(array(values), arrays, dims, mode, array(where))


def segment_ids(offsets: Any, size: Any) -> Node:
    return lookups.segment_ids(array(offsets), _size(size))


_size = size
_FOLDS = {"sum": "add", "mean": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def fold(xs: Any, mode: Any = "sum") -> Any:
    if mode not in _FOLDS:
        raise ValueError(f"`fold` has no mode {mode!r}{did_you_mean(str(mode), _FOLDS)}")
    total = functools.reduce(functools.partial(function, _FOLDS[mode]), _members(xs))
    return function("divide", total, len(xs)) if mode == "mean" else total


def length(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return len(x)
    if not array(x).ndim:
        raise TypeError("a single number has no length")
    return array(x).shape[0]


BUILTINS: dict[str, Callable[..., Any]] = {
    **{mode: _reduction(mode) for mode in reductions.MODES},
    **{
        each.__name__: each
        for each in (
            *(
                astype,
                stochastic_round,
                stop_gradient,
                reshape,
                transpose,
                moveaxis,
                expand_dims,
                squeeze,
                broadcast_to,
            ),
            *(arange, concatenate, stack, roll, take, take_along_axis, checked_index),
            *(reduce, segment_reduce, scatter_reduce, segment_ids, fold),
        )
    },
    "len": length,
}
