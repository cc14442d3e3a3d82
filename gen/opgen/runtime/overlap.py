"""Finds the arguments that share memory with the arrays that a call writes."""

import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opgen import dtypes
from opgen.graph.arguments import Layout
from opgen.tasks import label_of

# Pairs of a written leaf and a leaf that overlaps it, with whether they coincide element for element.
type Found = tuple[tuple[str, str, bool], ...]
_EFFORT = 10_000


def _byte_strides(layout: Layout) -> tuple[int, ...] | None:
    return layout.strides and tuple(stride * dtypes.itemsize(layout.dtype) for stride in layout.strides)


def _phantom(layout: Layout, address: int) -> Any:
    """A NumPy array at any address, for NumPy's overlap solver, which never reads it."""
    interface = {"version": 3, "typestr": f"|V{dtypes.itemsize(layout.dtype)}", "data": (address, True)}
    interface |= {"shape": layout.shape, "strides": _byte_strides(layout)}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _byte_range(layout: Layout) -> tuple[int, int]:
    if layout.strides is None:
        return 0, layout.size * dtypes.itemsize(layout.dtype)
    origin = 2**62
    low, high = np.lib.array_utils.byte_bounds(_phantom(layout, origin))
    return low - origin, high - origin


def overlaps_itself(layout: Layout) -> bool:
    """May also say so of exotic layouts whose axes interleave without touching."""
    if layout.strides is None:
        return False
    reach = 0
    for stride, size in sorted((abs(stride), size) for stride, size in zip(layout.strides, layout.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


class OverlapTest:
    def __init__(self, layouts: Mapping[str, Layout], slots: Mapping[str, int], written: Sequence[str]) -> None:
        self.layouts = layouts
        self.written = written
        ranges = {leaf: _byte_range(layout) for leaf, layout in layouts.items() if layout.size}
        # Two arrays can overlap only while the distance between their addresses is inside these bounds.
        self.pairs = [
            (out, other, slots[out], slots[other], ranges[out][0] - high, ranges[out][1] - low)
            for out in written
            for other, (low, high) in ranges.items()
            if out in ranges and other != out
        ]

    def __call__(self, addresses: Sequence[int]) -> Found:
        found: Found = ()
        for out, other, out_slot, other_slot, lowest, highest in self.pairs:
            distance = addresses[other_slot] - addresses[out_slot]
            if not lowest < distance < highest:
                continue
            first, second = self.layouts[out], self.layouts[other]
            is_same = distance == 0 and first == second
            if is_same or _share(_phantom(first, addresses[out_slot]), _phantom(second, addresses[other_slot])):
                if other in self.written:
                    raise ValueError(
                        f"{label_of(out)} and {label_of(other)} are both written, so they cannot share memory"
                    )
                found += ((out, other, is_same),)
        return found


def _share(a: Any, b: Any) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=_EFFORT))
    except np.exceptions.TooHardError:
        return True
