"""The CUDA text of one expression, given the text of its operands."""

import math
import re
from collections.abc import Sequence

from opgen import dtypes
from opgen.dtypes import INDEX
from opgen.functions import FUNCTIONS
from opgen.graph.expr import Expr
from opgen.render.symbols import c_type

_LOGICAL = {
    "bitwise_and": "{0} && {1}",
    "bitwise_or": "{0} || {1}",
    "bitwise_xor": "{0} != {1}",
    "invert": "!{0}",
}


def operand(text: str) -> str:
    """`text`, in parentheses unless it is a name, a literal or a call."""
    outline = text
    while (flatter := re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "", outline)) != outline:
        outline = flatter
    return f"({text})" if " " in outline or text[0] in "-!" else text


def literal(value: float, dtype: str) -> str:
    if dtype == "bool":
        return "true" if value else "false"
    if dtype == INDEX:
        return str(value)
    if dtype in dtypes.INTEGERS:
        return f"{c_type(dtype)}({value if abs(value) < 2**63 else f'{value % 2**64}ull'})"
    if dtype in dtypes.HALVES:
        return f"convert<{c_type(dtype)}>({literal(value, 'float32')})"
    if math.isnan(value):
        return f"invalid<{c_type(dtype)}>()"
    if math.isinf(value):
        return f"{'-' if value < 0 else ''}infinity<{c_type(dtype)}>()"
    return f"{dtypes.convert(value, dtype)!s}{'f' if dtype == 'float32' else ''}"


def conversion(text: str, source: str, target: str) -> str:
    saturates = dtypes.is_float(source) and not dtypes.is_float(target)
    if source in dtypes.HALVES and target == "float32":
        return f"widen({text})"
    if saturates or source in dtypes.HALVES or target in dtypes.HALVES:
        return f"convert<{c_type(target)}>({text})"
    return f"{c_type(target)}({text})"


def arithmetic(expr: Expr, operands: Sequence[str]) -> str:
    """Index arithmetic and the functions of the table."""
    if expr.op == "sum":
        signed = (f"- {text[1:]}" if text[0] == "-" else f"+ {text}" for text in operands[1:])
        return " ".join([operands[0], *signed])
    if expr.op == "product":
        factors = [*map(operand, operands), *([str(abs(expr.attr))] if abs(expr.attr) != 1 else [])]
        return ("-" if expr.attr < 0 else "") + " * ".join(factors)
    function, dtype = FUNCTIONS[expr.op], expr.args[-1].dtype
    form = function.cuda
    if dtype == "bool":
        form = _LOGICAL.get(expr.op, form)
    elif not dtypes.is_float(dtype):
        form = function.cuda_integer or form
    if re.fullmatch(r"\w+\([^()]*\)", form):
        return form.format(*operands)
    text = form.format(*map(operand, operands))
    # C++ widens small integers to int.
    is_small = expr.dtype in dtypes.INTEGERS and dtypes.itemsize(expr.dtype) < 4
    return f"{c_type(expr.dtype)}({text})" if is_small else text
