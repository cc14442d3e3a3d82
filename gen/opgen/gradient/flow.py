"""A gradient on its way back, together with where it exists at all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opgen.graph import reductions, views
from opgen.graph.elementwise import both, cast, on_arrays, where
from opgen.graph.expr import ONE
from opgen.graph.node import ALWAYS, Node, Shape, full


@dataclass(frozen=True)
class Flow:
    """Outside `mask` the gradient is exactly nothing, though `value` may be infinite or NaN there.

    Zeroing at once would not do: a later factor could turn the zero into NaN.
    """

    value: Node
    mask: Node = ALWAYS
    is_zeroed: bool = False  # whether `value` is 0 outside the mask already

    @property
    def zeroed(self) -> Node:
        return self.value if self.is_zeroed else where(self.mask, self.value, full(0, self.value.dtype))

    @property
    def needed_mask(self) -> Node:
        """The mask that a sum of `value` has to apply."""
        return ALWAYS if self.is_zeroed else self.mask

    def within(self, *conditions: Node) -> "Flow":
        mask = both(self.mask, *conditions)
        return Flow(self.value, mask, self.is_zeroed and mask is self.mask)

    def viewed(self, shape: Shape, view: Callable[[Node], Node]) -> "Flow":
        """The same change of shape, from `shape`, on the value and the mask."""
        mask = ALWAYS if self.mask.constant is True else view(views.broadcast_to(self.mask, shape))
        return Flow(view(views.broadcast_to(self.value, shape)), mask, self.is_zeroed)

    def summed(self, shape: Shape, to: Shape) -> "Flow":
        """Undoes a broadcast from `to` to `shape`."""
        target = views.padded(to, len(shape))
        axes = [axis for axis, size in enumerate(target) if size is ONE and shape[axis] is not ONE]
        value = views.broadcast_to(self.value, shape)
        if not axes:
            return self.viewed(shape, lambda x: views.reshape(x, to))
        total = views.reshape(reductions.along_axes(value, self.needed_mask, "sum", axes), to)
        if self.mask.constant is True:
            return Flow(total)
        mask = views.reshape(self.mask, views.padded(self.mask.shape, len(shape)))
        reached = reductions.reduce(mask, "any", axes, True, ALWAYS)
        return Flow(total, views.reshape(views.broadcast_to(reached, target), to), True)


def merged(flows: Sequence[Flow]) -> Flow:
    total, *others = flows
    for other in others:
        if other.mask is total.mask and not (total.is_zeroed and other.is_zeroed):
            total = Flow(on_arrays("add", total.value, other.value), total.mask)
        else:
            mask = on_arrays("bitwise_or", total.mask, other.mask)
            total = Flow(on_arrays("add", total.zeroed, cast(other.zeroed, total.value.dtype)), mask, True)
    return total
