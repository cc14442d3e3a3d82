"""Shape changes. All of them become index arithmetic, never a copy."""

from collections.abc import Sequence

from opgen.graph import expr
from opgen.graph.assumptions import equal, holds, settled
from opgen.graph.expr import ONE, ZERO, Expr
from opgen.graph.node import Node, Shape, Stride, fill, shown

type Order = tuple[int, ...]  # of an array's axes in memory, from the outermost in; empty for the usual one


def _view(op: str, x: Node, shape: Shape, attr: object = None) -> Node:
    return fill(x.attr, shape) if x.op == "fill" else Node.make(op, (x,), shape, x.dtype, attr)


def axis_of(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is out of range for an array of {ndim} dimensions")
    return axis % ndim


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def padded(shape: Shape, ndim: int) -> Shape:
    return (ONE,) * (ndim - len(shape)) + shape


def joint_shape(shapes: Sequence[Shape]) -> Shape:
    ndim = max(map(len, shapes))
    joint = []
    for sizes in zip(*(padded(shape, ndim) for shape in shapes), strict=True):
        first, *others = [size for size in sizes if size is not ONE] or [ONE]
        if not all(equal(first, other) for other in others):
            listed = " and ".join(str(shown(shape)) for shape in shapes if shape)
            raise ValueError(f"shapes {listed} do not broadcast")
        joint.append(first)
    return tuple(joint)


def broadcast_to(x: Node, shape: Shape) -> Node:
    if x.shape == shape:
        return x
    pairs = zip(padded(x.shape, len(shape)), shape, strict=False)
    if x.ndim > len(shape) or not all(have is ONE or equal(have, want) for have, want in pairs):
        raise ValueError(f"shape {shown(x.shape)} does not broadcast to {shown(shape)}")
    return _view("broadcast", x, shape)


def reshape(x: Node, shape: Shape) -> Node:
    """`shape` must have the size of `x`."""
    while x.op == "reshape":
        x = x.args[0]
    return x if x.shape == shape else _view("reshape", x, shape)


def checked_reshape(x: Node, sizes: Sequence[Expr]) -> Node:
    """NumPy's `reshape`, in which one size may be -1."""
    unknown = [axis for axis, size in enumerate(sizes) if holds(size < 0)]
    shape = [ONE if axis in unknown else settled(size) for axis, size in enumerate(sizes)]
    if len(unknown) == 1 and equal(sizes[unknown[0]], -1):
        shape[unknown.pop()] = settled(x.size // expr.product(shape))
    if unknown or not equal(expr.product(shape), x.size):
        raise ValueError(f"cannot reshape {shown(x.shape)} to {shown(tuple(sizes))}")
    return reshape(x, tuple(shape))


def permuted[T](by_axis: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    return tuple(by_axis[axis] for axis in order or range(len(by_axis)))


def transpose(x: Node, order: Sequence[int]) -> Node:
    shape = permuted(x.shape, order)
    moved = [axis for axis in order if x.shape[axis] is not ONE]
    return reshape(x, shape) if moved == sorted(moved) else _view("transpose", x, shape, tuple(order))


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def move_axes(x: Node, axes: Sequence[int], to: int) -> Node:
    """`x` with `axes` side by side, starting at position `to` of the result."""
    rest = [axis for axis in range(x.ndim) if axis not in axes]
    return transpose(x, [*rest[:to], *axes, *rest[to:]])


def with_size(shape: Shape, axis: int, *sizes: Expr) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def strided(x: Node, stride: Stride, length: Expr) -> Node:
    if stride.start is ZERO and stride.step == 1 and length is x.shape[stride.axis]:
        return x
    return _view("slice", x, with_size(x.shape, stride.axis, length), stride)


def unslice(x: Node, stride: Stride, shape: Shape) -> Node:
    return Node.make("unslice", (x,), shape, x.dtype, stride)


def sliced(x: Node, axis: int, start: Expr | None, stop: Expr | None, step: int = 1) -> Node:
    """Python's slice along one axis."""
    if step == 0:
        raise ValueError("a slice's step cannot be 0")
    size = x.shape[axis]
    low, high = (ZERO, size) if step > 0 else (ZERO - 1, size - 1)

    def clamped(bound: Expr) -> Expr:
        bound = bound + size if holds(bound < 0) else bound
        return low if holds(bound < low) else high if holds(high < bound) else bound

    first = clamped(start) if start is not None else low if step > 0 else high
    last = clamped(stop) if stop is not None else high if step > 0 else low
    return strided(x, Stride(axis, first, step), range_length(first, last, step))


def range_length(start: Expr, stop: Expr, step: int) -> Expr:
    span = stop - start if step > 0 else start - stop
    return ZERO if holds(span < 1) else settled((span + (abs(step) - 1)) // abs(step))


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    """The parts must have one dtype."""
    first = parts[0]
    for part in parts:
        if not same_shape(with_size(part.shape, axis), with_size(first.shape, axis)) or part.ndim != first.ndim:
            raise ValueError(f"cannot join shapes {shown(first.shape)} and {shown(part.shape)} on axis {axis}")
    parts = [part for part in parts if part.shape[axis] is not ZERO] or [first]
    if len(parts) == 1:
        return parts[0]
    total = settled(sum((part.shape[axis] for part in parts), ZERO))
    return Node.make("concatenate", parts, with_size(first.shape, axis, total), first.dtype, axis)
