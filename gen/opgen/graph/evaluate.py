"""The values of host expressions."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from opgen import dtypes
from opgen.dtypes import INDEX
from opgen.graph.dag import walk
from opgen.graph.expr import Expr, numpy_value

# Python's own operators are far quicker than NumPy's, and also work on a framework's symbolic sizes.
_PYTHON: dict[str, Callable[..., Any]] = {
    "sum": lambda *summands: sum(summands),
    "quotient": lambda a, b: a // b if b != 0 else 0,
    "extent": lambda size: size,
    "where": lambda condition, a, b: a if condition else b,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
}
_INDEX_ONLY: dict[str, Callable[..., Any]] = {
    "maximum": max,
    "minimum": min,
    "mod": lambda a, b: a % b if b != 0 else 0,
}


def _step(expr: Expr) -> Callable[..., Any]:
    if expr.op == "product":
        return lambda *factors: math.prod(factors, start=expr.attr)
    if expr.op == "computed":
        return expr.attr.function  # type: ignore[no-any-return]
    if expr.op == "cast" and expr.dtype == INDEX:
        return lambda value: int(dtypes.convert(value, "int64"))
    if expr.op == "cast":
        return float if expr.dtype == "float64" else bool
    quick = _PYTHON | _INDEX_ONLY if expr.dtype == INDEX else _PYTHON
    return quick.get(expr.op) or functools.partial(numpy_value, expr.op, [arg.dtype for arg in expr.args])


class Evaluator:
    """Evaluates several host expressions together, given the values of `symbols`."""

    def __init__(self, results: Sequence[Expr]) -> None:
        order = walk(results)
        self.symbols = [expr for expr in order if expr.op in ("size", "scalar")]
        constants = [expr for expr in order if expr.op == "const"]
        derived = [expr for expr in order if expr.args]
        slot = {expr: position for position, expr in enumerate((*self.symbols, *constants, *derived))}
        self._constants = [expr.attr for expr in constants]
        self._steps = [(_step(expr), [slot[arg] for arg in expr.args]) for expr in derived]
        self._results = [slot[expr] for expr in results]

    def __call__(self, symbol_values: Sequence[Any]) -> list[Any]:
        values = [*symbol_values, *self._constants]
        read = values.__getitem__
        for step, operands in self._steps:
            values.append(step(*map(read, operands)))
        return [*map(read, self._results)]
