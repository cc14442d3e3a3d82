"""Gives each thread several neighbouring columns, so that memory moves in wide accesses."""

from dataclasses import replace
from typing import TypeVar

from opgen import dtypes
from opgen.dtypes import INDEX
from opgen.graph import expr
from opgen.graph.assumptions import divides
from opgen.graph.expr import ZERO, Expr
from opgen.plan.kernels import Kernel
from opgen.plan.memory import Buffer, on_device

ACCESS_BYTES = 16
# The position within a thread's vector. Its extent is left open, since the width varies.
LANE = Expr.make("var", (), INDEX, ("lane", expr.index(2**62)))

K = TypeVar("K", bound=Kernel)


def _types(kernel: Kernel) -> list[str]:
    loads = [each for each in on_device(kernel.formulas()) if each.op == "load" and kernel.column in each.variables]
    return [each.dtype for each in loads] + [each.buffer.dtype for each in kernel.stores if each.per_column] or [
        "float32"
    ]


def element_bytes(kernel: Kernel) -> int:
    """Indices and masks ride along; the data decides."""
    types = _types(kernel)
    return max(map(dtypes.itemsize, [*filter(dtypes.is_float, types)] or types))


def widths(kernel: Kernel) -> list[int]:
    """The vector widths worth trying, widest first."""
    if kernel.column is ZERO:
        return [1]
    widest = min(ACCESS_BYTES // min(map(dtypes.itemsize, _types(kernel))), 2 * ACCESS_BYTES // element_bytes(kernel))
    return [width for width in (16, 8, 4, 2, 1) if width <= widest]


def items_in_flight(kernel: Kernel, width: int) -> int:
    """How many vectors a thread should load at once, from one array, to keep memory busy."""
    return 4 if width * element_bytes(kernel) > 8 else 8


def vectorised(kernel: K, width: int, labels: dict[Expr, str]) -> K:
    """`kernel` with `column` a multiple of `width`, and `column + LANE` in its former place."""
    if width == 1:
        return kernel

    def is_multiple(value: Expr) -> bool:
        return all(
            kernel.column in monomial or divides(width, expr.product(a for a in monomial if a.on_host) * scale)
            for monomial, scale in expr.terms(value).items()
        )

    def first_of(ramp: Expr) -> Expr | None:
        """Where `ramp` counts up from a multiple of the width: that multiple."""
        start = ramp - LANE
        return start if LANE not in start.variables and is_multiple(start) else None

    def packed_address(buffer: Buffer, address: Expr) -> Expr | None:
        is_aligned = buffer.alignment >= min(ACCESS_BYTES, width * dtypes.itemsize(buffer.dtype))
        is_whole_words = width.bit_count() == 1 or width * dtypes.itemsize(buffer.dtype) % ACCESS_BYTES == 0
        return first_of(address) if is_aligned and is_whole_words else None

    def refined(value: Expr) -> Expr:
        if LANE not in value.variables or value.op not in ("load", "quotient", "less", "greater_equal"):
            return value
        first, second = value.args
        if first.dtype != INDEX or LANE in second.variables:
            return value
        if value.op != "load":
            start = first_of(first)
            return expr.rebuild(value, (start, second)) if start is not None and is_multiple(second) else value
        if (start := packed_address(value.attr, first)) is None:
            return value
        return Expr.make("element", (Expr.make("pack", (start, second), value.dtype, value.attr), LANE), value.dtype)

    result = kernel.rewritten(lambda found: expr.rewrite(found, {kernel.column: kernel.column + LANE}, labels, refined))
    for at, store in enumerate(result.stores):
        if LANE not in store.condition.variables and (start := packed_address(store.buffer, store.address)) is not None:
            result.stores[at] = replace(store, address=start, packed=True)
    return result


def cost(kernel: Kernel, width: int) -> float:
    """Memory instructions and divisions per element."""
    costly = [each for each in on_device(kernel.formulas()) if each.op in ("load", "pack", "quotient", "search")]
    costly += [store.address for store in kernel.stores]
    return sum(1 if LANE in each.variables else 1 / width for each in costly)


def vector_loads(kernel: Kernel, along: Expr | None = None) -> int:
    """How many registers' worth of loads one vector of columns needs, in 16-byte units, roughly.

    With `along`, only loads that change with that variable count: the others come from the cache.
    """
    loads = [each for each in on_device(kernel.formulas()) if each.op in ("load", "pack")]
    loads = [each for each in loads if along is None or along in each.variables] or loads
    return max(1, sum(2 if LANE in each.variables else each.op == "pack" for each in loads))
