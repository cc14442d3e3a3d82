"""Lets a sum of `exp(s - max(s)) * ...` share one pass with its maximum.

The sum is kept relative to the maximum so far, and is rescaled whenever that grows or two partial
results merge. Softmax over long rows and softmax pooling then read their input once less.
"""

from collections.abc import Iterator

from opgen.graph import expr
from opgen.graph.dag import walk
from opgen.graph.expr import Expr
from opgen.graph.node import Node


def _factors(value: Expr) -> Iterator[Expr]:
    if value.op in ("multiply", "divide"):
        for operand in value.args[: 2 if value.op == "multiply" else 1]:
            yield from _factors(operand)
    else:
        yield value


def shifted_exponential(value: Expr, along: Expr) -> Expr | None:
    """The one factor `exp(s - shift)` of `value` whose shift is the same all `along` the sum."""
    found = [
        factor
        for factor in _factors(value)
        if factor.op == "exp" and factor.args[0].op == "subtract" and along not in factor.args[0].args[1].variables
    ]
    uses = sum(arg in found for each in walk([value]) for arg in each.args) + (value in found)
    return found[0] if len(found) == 1 and uses == 1 else None


def reference(maximum: Node, position: tuple[Expr, ...]) -> Expr:
    """The maximum so far, held finite so that differences from it are never NaN."""
    return Expr.make("reference", position, maximum.dtype, maximum)


def relative_to(exponential: Expr, shift: Expr) -> Expr:
    return expr.apply("exp", expr.apply("subtract", exponential.args[0].args[0], shift))


def restored(total: Expr, final_reference: Expr, shift: Expr) -> Expr:
    """The sum that the formula asked for, whatever it made of the maximum to get its `shift`."""
    return expr.apply("multiply", total, expr.apply("exp", expr.apply("subtract", final_reference, shift)))
