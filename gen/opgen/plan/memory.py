"""Buffers, and the expressions that touch them.

| op | args | attr |
|---|---|---|
| load | address, guard | `Buffer`; gives NaN or 0 where the guard fails |
| pack | address, count, guard | `Buffer`; one load of neighbouring elements |
| element | pack, position in it | |
| check | value, low, stop, position, given, guard | `Check`; reports a failure, and gives whether it passed |
| search | entry | `Offsets`; gives the entry's segment |
| pending | position..., guard | the `Node` of a reduction that has no kernel yet |
| total | its position | the `Node` of a reduction that this kernel accumulates |
| reference | as for total | the `Node` of a maximum; gives its finite value so far |
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opgen.graph import expr
from opgen.graph.arguments import Layout
from opgen.graph.assumptions import equal, stride_symbols
from opgen.graph.dag import walk
from opgen.graph.expr import ONE, ZERO, Expr
from opgen.graph.node import Shape
from opgen.graph.views import Order, inverse_order, permuted

ACCUMULATED = ("total", "reference")


class Buffer(NamedTuple):
    name: str
    dtype: str
    alignment: int = 16
    is_result: bool = False  # a new array, which no kernel of the call reads


class Offsets(NamedTuple):
    """Where segments start: `start` is a formula in the variable `segment`, for so many `segments`."""

    segment: Expr
    start: Expr
    segments: Expr
    entries: Expr


@dataclass(frozen=True)
class Storage:
    buffer: Buffer
    shape: Shape
    strides: Shape

    def address(self, position: Sequence[Expr]) -> Expr:
        return sum((at * stride for at, stride in zip(position, self.strides, strict=True)), ZERO)

    def load(self, position: Sequence[Expr], guard: Expr) -> Expr:
        return Expr.make("load", (self.address(position), guard), self.buffer.dtype, self.buffer)

    @property
    def steps(self) -> Shape:
        """The strides without their signs."""
        return tuple(expr.apply("maximum", stride, stride * -1) for stride in self.strides)

    @property
    def span(self) -> Expr:
        """The distance between the farthest two elements."""
        return sum(((size - 1) * step for size, step in zip(self.shape, self.steps, strict=True)), ZERO)


def contiguous(buffer: Buffer, shape: Shape, order: Order = ()) -> Storage:
    sizes = permuted(shape, order)
    strides = [expr.product(sizes[axis + 1 :]) for axis in range(len(shape))]
    return Storage(buffer, shape, permuted(strides, inverse_order(order)))


def given(leaf: str, layout: Layout, shape: Shape) -> Storage:
    """The storage of a caller's array."""
    buffer = Buffer(leaf, layout.dtype, layout.alignment)
    if layout.strides is None:
        return contiguous(buffer, shape)
    strides = stride_symbols(leaf, len(shape))
    strides = [ZERO if size is ONE or equal(each, ZERO) else each for size, each in zip(shape, strides, strict=True)]
    # As products of sizes, the strides of axes that lie without gaps let their positions cancel.
    run = ONE
    while axes := [axis for axis, each in enumerate(strides) if each.op == "scalar" and equal(each, run)]:
        strides[axes[0]] = run
        run *= shape[axes[0]]
    return Storage(buffer, shape, tuple(strides))


def on_device(roots: Iterable[Expr]) -> list[Expr]:
    """Everything that a kernel evaluates for `roots`, the formulas that its searches read included."""
    found = [each for each in walk(roots, stop=lambda each: each.on_host) if not each.on_host]
    starts = [each.attr.start for each in found if each.op == "search"]
    return found + on_device(starts) if starts else found
