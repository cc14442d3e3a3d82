"""Finds what the lanes of a thread's vector share: a quotient, a comparison, or one wide memory access."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opgen import dtypes
from opgen.dtypes import INDEX
from opgen.graph import expr
from opgen.graph.assumptions import divides, holds
from opgen.graph.expr import FALSE, TRUE, Expr, index
from opgen.plan.memory import Buffer, on_device

ACCESS_BYTES = 16
LONGEST_PACK_BYTES = 64
# The position within a thread's vector, and the vector's width. Their extents are left open, since the width varies.
LANE, WIDTH = (Expr.make("var", (), INDEX, (name, index(2**62))) for name in ("lane", "width"))
# Whether a thread's vectors each lie within one row, which its code knows at compile time.
WITHIN_ROW = Expr.make("var", (), "bool", ("within_row", index(2)))


class _Spread(NamedTuple):
    """A position as `base + pattern`, where the pattern is a constant and a formula in the lane alone."""

    base: Expr
    pattern: Expr
    low: int
    high: int


def is_settled_by_lane(value: Expr) -> bool:
    """Such a formula costs nothing once the loop over the lanes is unrolled."""
    return value.variables == {LANE} and all(
        each.op in ("var", "sum", "product", "quotient", "less", "greater_equal", "const")
        for part in on_device([value])
        for each in (part, *part.args)
    )


@functools.lru_cache(256)
def _extremes(pattern: Expr, width: int) -> tuple[int, int]:
    offsets = [expr.rewrite([pattern], {LANE: index(lane)}, {})[0].attr for lane in range(width)]
    return min(offsets), max(offsets)


@dataclass(frozen=True)
class Packer:
    """For formulas in which `column` is a multiple of `width`, and `column + LANE` the element's own column."""

    column: Expr
    columns: Expr
    width: int

    def _spread(self, position: Expr) -> _Spread | None:
        terms = expr.terms(position)
        pattern = expr.polynomial({atoms: n for atoms, n in terms.items() if all(map(is_settled_by_lane, atoms))})
        if LANE in (base := position - pattern).variables or LANE not in pattern.variables:
            return None
        return _Spread(base, pattern, *_extremes(pattern, self.width))

    def _known_factor(self, atom: Expr) -> Expr:
        if atom.on_host:
            return atom
        if atom.op == "quotient" and (divisor := atom.args[1]).op == "const" and self.width % divisor.attr == 0:
            return index(self.width // divisor.attr if self._is_multiple(atom.args[0], self.width) else 1)
        return index(self.width if atom is self.column else 1)

    def _is_multiple(self, value: Expr, factor: int) -> bool:
        terms = expr.terms(value).items()
        return all(divides(factor, expr.product(map(self._known_factor, atoms)) * scale) for atoms, scale in terms)

    def _suits_loose_elements(self, starts_at_first_lane: bool) -> bool:
        """Elements outside whole vectors run the same formulas, each as a first lane at any column."""
        return starts_at_first_lane or divides(self.width, self.columns)

    def shared(self, value: Expr) -> Expr:
        """A quotient or comparison, with as little of it as possible depending on the lane."""
        if LANE not in value.variables or value.op not in ("quotient", "less", "greater_equal"):
            return value
        first, second = value.args
        if first.dtype != INDEX or LANE in second.variables or not (spread := self._spread(first)):
            return value
        base, pattern, low, high = spread
        span = high + 1 - low
        if not self._suits_loose_elements(_extremes(pattern, 1)[0] == low):
            return value
        if self.width % span == 0 and self._is_multiple(base + low, span) and self._is_multiple(second, span):
            return expr.rebuild(value, (base + low, second))
        is_small = value.op == "quotient" and second.op == "const" and self.width % second.attr == 0
        if is_small and self._is_multiple(base + low, second.attr):
            return (base + low) // second + (pattern - low) // second
        return value

    def _can_pack(self, buffer: Buffer, start: Expr, count: int) -> bool:
        size = dtypes.itemsize(buffer.dtype)
        is_whole_words = count.bit_count() == 1 or count * size % ACCESS_BYTES == 0
        is_aligned = buffer.alignment >= min(ACCESS_BYTES, count * size)
        return (
            is_aligned
            and is_whole_words
            and self._is_multiple(start, min(count, max(self.width, ACCESS_BYTES // size)))
        )

    def start_of(self, buffer: Buffer, address: Expr) -> Expr | None:
        """Where the lanes' addresses make one aligned vector: its start."""
        start = address - LANE
        return start if LANE not in start.variables and self._can_pack(buffer, start, self.width) else None

    def loads_in(self, formulas: Sequence[Expr]) -> Callable[[Expr], Expr]:
        """Gives a function that turns a load of `formulas` into an element of a pack, where it can.

        A pack must lie between elements that are read anyway, so that it is inside the array.
        """
        read: dict[tuple[Buffer, Expr, Expr], list[int]] = defaultdict(list)
        for load in on_device(formulas):
            if load.op == "load" and LANE not in load.args[1].variables and (spread := self._spread(load.args[0])):
                read[load.attr, spread.base, load.args[1]] += spread.low, spread.high

        def packed(load: Expr) -> Expr:
            if load.op != "load" or not (spread := self._spread(load.args[0])):
                return load
            buffer, (address, guard), (base, pattern, low, high) = load.attr, load.args, spread
            span, width = high + 1 - low, self.width
            count = (
                width * -(-span // width)
                if span >= width
                else next(n for n in range(span, width + 1) if width % n == 0)
            )
            origin = (low + high) // 2 // count * count
            for pack_guard in (TRUE, guard):
                reached = read[buffer, base, TRUE] + read[buffer, base, pack_guard]
                if reached and min(reached) <= origin and max(reached) >= origin + count - 1:
                    break
            else:
                return load
            if count > width and count * dtypes.itemsize(buffer.dtype) > LONGEST_PACK_BYTES:
                return load
            at = pattern - origin
            if not self._can_pack(buffer, base + origin, count) or not self._suits_loose_elements(at is LANE):
                return load
            pack = Expr.make(
                "pack", (base + origin, WIDTH if count == width else index(count), pack_guard), load.dtype, buffer
            )
            is_inside = low >= origin and high < origin + count
            element = Expr.make("element", (pack, at if is_inside else (at + count) % count), load.dtype)
            element = element if pack_guard is guard else expr.apply("_poison", guard, element)
            if is_inside:
                return element
            # A neighbour of the vector, as in a stencil: only the lanes that stick out have loads of their own.
            outside = at < 0 if low < origin else at >= count
            own = Expr.make("load", (address, expr.all_of([outside, guard])), load.dtype, buffer)
            return expr.apply("where", outside, own, element)

        return packed


def crossed_rows(formulas: list[Expr], column: Expr, width: int) -> list[Expr]:
    """The row numbers that may change within a vector, and at most once."""
    rows = [each for each in on_device(formulas) if each.op == "quotient" and each.args[0] is column + LANE]
    return [row for row in rows if holds(row.args[1] >= width)]


def with_two_rows(row: Expr, is_within: Expr, labels: dict[Expr, str], formulas: list[Expr]) -> list[Expr]:
    """Works out what belongs to `row` just twice for a vector: for its first lane and for its last."""
    column, length = row.args[0] - LANE, row.args[1]
    first = column // length
    last = expr.apply("where", is_within, first, (column + WIDTH - 1) // length)
    is_in_first = is_within | ((first + 1) * length - column > LANE)

    def twice(value: Expr) -> Expr:
        is_costly = value.op in ("load", "check") or value.is_costly_call
        if not is_costly or LANE not in value.variables:
            return value
        both = [expr.rewrite([value], {is_in_first: each}, labels)[0] for each in (TRUE, FALSE)]
        return value if any(LANE in each.variables for each in both) else expr.apply("where", is_in_first, *both)

    return expr.rewrite(formulas, {row: expr.apply("where", is_in_first, first, last)}, labels, twice)
