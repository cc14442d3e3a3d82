"""The values of host expressions, which are worked out for every new shape and so are compiled to Python."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opgen import dtypes
from opgen.dtypes import INDEX
from opgen.graph.dag import walk
from opgen.graph.expr import Expr, numpy_value

# Takes a call's leaves by name.
type Evaluator = Callable[[Mapping[str, Any]], list[Any]]

# Python's own operators are far quicker than NumPy's, and also work on a framework's symbolic sizes.
_PYTHON = {
    "quotient": "{0} // {1} if {1} != 0 else 0",
    "extent": "{0}",
    "where": "{1} if {0} else {2}",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "negative": "-{0}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
}
_INDEX_ONLY = {"maximum": "max({0}, {1})", "minimum": "min({0}, {1})", "mod": "{0} % {1} if {1} != 0 else 0"}


def _function(expr: Expr) -> Callable[..., Any]:
    if expr.op == "computed":
        return expr.attr.function  # type: ignore[no-any-return]
    if expr.op == "cast" and expr.dtype == INDEX:
        return lambda value: int(dtypes.convert(value, "int64"))
    if expr.op == "cast":
        return float if expr.dtype == "float64" else bool
    return functools.partial(numpy_value, expr.op, [arg.dtype for arg in expr.args])


def _formula(expr: Expr, operands: Sequence[str], named: Callable[[Any], str]) -> str:
    """Nothing of a spec's gets into the text: `named` gives a name for any object."""
    if expr.op == "const":
        return named(expr.attr)
    if expr.op in ("size", "scalar"):
        leaf, field, axis = expr.attr
        return f"leaves[{named(leaf)}]" + ("" if field == "value" else f".{field}[{axis}]")
    if expr.op == "sum":
        return " + ".join(operands)
    if expr.op == "product":
        return " * ".join([*operands, *([named(expr.attr)] if expr.attr != 1 else [])])
    if form := _PYTHON.get(expr.op) or (expr.dtype == INDEX and _INDEX_ONLY.get(expr.op)):
        return form.format(*operands)
    return f"{named(_function(expr))}({', '.join(operands)})"


@functools.lru_cache(4096)
def evaluator(*results: Expr) -> Evaluator:
    namespace: dict[str, Any] = {}

    def named(value: Any) -> str:
        namespace[name := f"given{len(namespace)}"] = value
        return name

    names = {expr: f"v{number}" for number, expr in enumerate(walk(results))}
    lines = [f"{name} = {_formula(expr, [names[arg] for arg in expr.args], named)}" for expr, name in names.items()]
    lines.append(f"return [{', '.join(names[expr] for expr in results)}]")
    exec("\n    ".join(["def evaluate(leaves):", *lines]), namespace)
    return namespace["evaluate"]  # type: ignore[no-any-return]
