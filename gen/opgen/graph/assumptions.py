"""What generation assumed about sizes and scalars.

Sizes are symbols, and each decision about one is made on the call at hand and recorded as a guard.
The kernels then serve every later call that passes the same guards.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from opgen.dtypes import INDEX
from opgen.graph.arguments import Source
from opgen.graph.dag import walk
from opgen.graph.evaluate import evaluator
from opgen.graph.expr import ONE, ZERO, Expr, apply, index


class Assumptions:
    def __init__(self, leaves: Mapping[str, Any], example: Mapping[str, Any] | None = None) -> None:
        """Where `leaves` holds a framework's symbolic sizes, `example` holds numbers for them."""
        self.leaves = leaves
        self.example = example
        self.working_float = "float32"
        self.has_only_halves = False
        self.guards: dict[Expr, bool] = {}
        # Conditions on floats, which every call must test: they are not part of a call's class.
        self.assertions: dict[Expr, str] = {}
        # Symbols found to be equal, each mapped to the one that stands for both.
        self.aliases: dict[Expr, Expr] = {}


# Generation is serial: it interns nodes, and compiling the same kernel twice would be a waste.
_lock = threading.RLock()
_stack: list[Assumptions] = []


@contextlib.contextmanager
def assuming(assumptions: Assumptions) -> Iterator[Assumptions]:
    with _lock:
        _stack.append(assumptions)
        try:
            yield assumptions
        finally:
            _stack.pop()


def current() -> Assumptions:
    return _stack[-1]


def peek(expr: Expr) -> Any:
    """The value in the call at hand, with no guard: for messages, never for decisions."""
    if expr.op == "const":
        return expr.attr
    return evaluator(expr)(current().leaves)[0]


def holds(condition: Expr) -> bool:
    if condition.op == "const":
        return bool(condition.attr)
    guards = current().guards
    if condition not in guards:
        assert not depends_on_floats(condition), "a float is not part of a call's key, so it cannot be guarded"
        guards[condition] = bool(peek(condition))
    return guards[condition]


def likely(condition: Expr) -> bool:
    """`holds`, for a choice that no caller can see: on a framework's symbolic sizes it adds no constraint."""
    example = current().example
    if example is None:
        return holds(condition)
    return bool(evaluator(condition)(example)[0])


def depends_on_floats(expr: Expr) -> bool:
    return any(each.op == "scalar" and each.dtype == "float64" for each in walk([expr]))


def require(condition: Expr, message: str) -> None:
    if depends_on_floats(condition):
        current().assertions.setdefault(condition, message)
    if not (peek if depends_on_floats(condition) else holds)(condition):
        raise ValueError(message)


def equal(a: Expr, b: Expr | int) -> bool:
    b = index(b)
    if a is b:
        return True
    if not holds(apply("equal", a, b)):
        return False
    if a.op == b.op == "size":
        first, second = sorted(map(_representative, (a, b)), key=_position)
        if first is not second:
            current().aliases[second] = first
    return True


def divides(divisor: int, expr: Expr) -> bool:
    return equal(expr % divisor, ZERO)


def fixed(expr: Expr) -> int:
    """The value of an integer that kernels are specialised on, such as an axis."""
    value = int(peek(expr))
    equal(expr, value)
    return value


def smallest(choices: list[int], suffices: Callable[[int], Expr]) -> int:
    """A size class: the first of `choices` that suffices, or else the last."""
    return next((choice for choice in choices[:-1] if holds(suffices(choice))), choices[-1])


def settled(size: Expr) -> Expr:
    """`size` as shapes hold it: 0 and 1 are constants, and anything else is a single product."""
    for special in (ZERO, ONE):
        if likely(apply("equal", size, special)) and equal(size, special):
            return special
    factors = size.args if size.op == "product" and size.attr > 0 else (size,)
    if all(factor.op in ("size", "extent", "const") for factor in factors):
        return size
    return Expr.make("extent", (size,), INDEX)


def size_symbol(source: Source) -> Expr:
    symbol = Expr.make("size", (), INDEX, source)
    return settled(_representative(symbol))


def stride_symbols(leaf: str, count: int) -> list[Expr]:
    return [Expr.make("scalar", (), INDEX, Source(leaf, "strides", axis)) for axis in range(count)]


def _representative(symbol: Expr) -> Expr:
    while symbol in current().aliases:
        symbol = current().aliases[symbol]
    return symbol


def _position(symbol: Expr) -> tuple[int, int]:
    return list(current().leaves).index(symbol.attr.leaf), symbol.attr.axis
