"""Elementwise calls: NumPy's broadcasting and integer promotion, with one working float per op."""

from collections.abc import Sequence

import numpy as np

from opgen import dtypes
from opgen.dtypes import INDEX
from opgen.functions import FOR_HALVES, FUNCTIONS
from opgen.graph import expr, views
from opgen.graph.assumptions import current, require
from opgen.graph.expr import Expr, Number
from opgen.graph.node import Node, fill

# Numbers and host expressions are weak, as Python's numbers are in NumPy: they adopt an array's type.
type Operand = Node | Expr | Number

_LOGICAL = {"add": "bitwise_or", "multiply": "bitwise_and", "maximum": "bitwise_or", "minimum": "bitwise_and"}


def host(value: Expr | Number) -> Expr:
    if isinstance(value, Expr):
        return value
    return expr.const(value, "bool" if isinstance(value, bool) else INDEX if isinstance(value, int) else "float64")


def cast(value: Operand, dtype: str) -> Node:
    if not isinstance(value, Node):
        return fill(expr.cast(host(value), dtype))
    if value.op == "fill":
        return fill(expr.cast(value.attr, dtype), value.shape)
    return value if value.dtype == dtype else Node.make("cast", (value,), value.shape, dtype)


def as_array(value: Operand) -> Node:
    return value if isinstance(value, Node) else cast(value, common_dtype([value]))


def widened(dtype: str) -> str:
    """The type in which arithmetic on `dtype` is done."""
    return current().working_float if dtypes.is_float(dtype) and dtype != "float64" else dtype


def common_dtype(operands: Sequence[Operand]) -> str:
    strong = {each.dtype for each in operands if isinstance(each, Node)}
    weak = {host(each).dtype for each in operands if not isinstance(each, Node)}
    if len(strong) == 1 and not weak:
        return strong.pop()
    if "float64" in strong:
        return "float64"
    if "float64" in weak or any(map(dtypes.is_float, strong)):
        return current().working_float
    if strong <= {"bool"}:
        return "int64" if INDEX in weak else "bool"
    return np.result_type(*strong).name


def _operand_dtype(name: str, operands: Sequence[Operand], on_host: bool) -> str:
    typing = FUNCTIONS[name].typing
    dtype = common_dtype(operands)
    if typing in ("real", "test") and not dtypes.is_float(dtype):
        dtype = current().working_float
    if typing == "bits" and dtypes.is_float(dtype):
        advice = "a power is `**`" if name == "bitwise_xor" else "put comparisons in parentheses"
        raise TypeError(f"`{FUNCTIONS[name].operator}` needs integers or bools; {advice}")
    if dtype == "bool" and (typing == "number" or "shift" in name):
        if not on_host and name in ("subtract", "negative"):
            raise TypeError("cannot subtract or negate bools; use `~`, `^` or `.astype`")
        dtype = "bool" if name in _LOGICAL and not on_host else "int64" if on_host else "int8"
    if on_host:
        return "float64" if dtypes.is_float(dtype) else dtype.replace("int64", INDEX)
    if typing == "compare" and dtype in dtypes.INTEGERS and dtype != "uint64":
        return dtype if all(isinstance(each, Node) for each in operands) else "int64"
    # `where` only copies, so it keeps a half type.
    return dtype if typing == "select" else widened(dtype)


def _adopted(value: Operand, dtype: str) -> Node:
    if not isinstance(value, Node) and dtype in dtypes.INTEGERS and dtype != "int64":
        limits, number = np.iinfo(dtype), expr.cast(host(value), INDEX)
        fits = (
            expr.const(limits.min <= value <= limits.max, "bool")
            if isinstance(value, int)
            else ((number >= limits.min) & (number < min(limits.max + 1, 2**63 - 1)))
        )
        require(fits, f"a number here does not fit in {dtype}; use `.astype(int64)` on the array")
    return cast(value, dtype)


def call(name: str, *operands: Operand) -> Operand:
    """A function from the table. With no array among the operands, the result is a scalar too."""
    exponent = operands[-1]
    if name == "power" and type(exponent) is int and 1 <= exponent <= 4:
        result = call("multiply", operands[0], 1)
        for _ in range(exponent - 1):
            result = call("multiply", result, operands[0])
        return result
    conditions = operands[:1] if FUNCTIONS[name].typing == "select" else ()
    values = operands[len(conditions) :]
    scalars = [host(each) for each in operands if not isinstance(each, Node)]
    on_host = len(scalars) == len(operands)
    dtype = _operand_dtype(name, values, on_host)
    types = ["bool"] * len(conditions) + [dtype] * len(values)
    if dtype == "bool":
        name = _LOGICAL.get(name, name)
    if dtype == "float32" and current().has_only_halves:
        name = FOR_HALVES.get(name, name)
    if on_host:
        scalar = expr.apply(name, *map(expr.cast, scalars, types))
        return scalar.attr if scalar.op == "const" else scalar
    return _node(name, list(map(_adopted, operands, types)))


def _node(name: str, args: list[Node]) -> Node:
    shape = views.joint_shape([arg.shape for arg in args])
    if all(arg.op == "fill" for arg in args):
        return fill(expr.apply(name, *(arg.attr for arg in args)), shape)
    passed = expr.passed_operand(name, [arg.constant for arg in args], len(set(args[-2:])) == 1)
    if passed is not None:
        return views.broadcast_to(args[passed], shape)
    return Node.make(name, args, shape, expr.result_dtype(name, [arg.dtype for arg in args]))


def on_arrays(name: str, *operands: Operand) -> Node:
    return as_array(call(name, *operands))


def both(*conditions: Node) -> Node:
    joint, *others = conditions
    for other in others:
        joint = on_arrays("bitwise_and", joint, other)
    return joint


def where(condition: Operand, chosen: Operand, other: Operand) -> Node:
    return on_arrays("where", condition, chosen, other)


def stop_gradient(x: Node) -> Node:
    return x if x.op == "fill" else Node.make("stop", (x,), x.shape, x.dtype)
