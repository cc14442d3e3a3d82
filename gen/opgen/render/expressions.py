"""The CUDA text of one expression, given the text of its operands."""

import math
import re
from collections.abc import Callable, Sequence

from opgen import dtypes
from opgen.dtypes import INDEX
from opgen.functions import FUNCTIONS
from opgen.graph.expr import Expr, terms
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


def polynomial(expr: Expr, text_of: Callable[[Expr], str]) -> str:
    summands = terms(expr)
    # Terms that cancel may each be far larger than an address, and only unsigned overflow is defined.
    cancels = any(scale < 0 and len(monomial) + (scale < -1) > 1 for monomial, scale in summands.items())
    text = ""
    for monomial, scale in summands.items():
        factors = [operand(text_of(atom)) for atom in monomial] + [str(abs(scale))] * (abs(scale) != 1 or not monomial)
        if cancels and len(factors) > 1:
            factors[0] = f"uidx({factors[0]})"
        text += (" - " if scale < 0 else " + ") + " * ".join(factors)
    text = text[3:] if text[1] == "+" else f"0{text}"
    return f"idx({text})" if cancels else text


def _form(expr: Expr, is_eager: bool) -> str:
    row, dtype = FUNCTIONS[expr.op], expr.args[-1].dtype
    if expr.op == "where" and (is_eager or expr.args[1].op == expr.args[2].op == "element"):
        return f"either<{c_type(dtype)}>({{0}}, {{1}}, {{2}})"
    if dtype == "bool" and is_eager and expr.op in ("bitwise_and", "bitwise_or"):
        return f"bool({row.cuda})"
    if dtype == "bool":
        return _LOGICAL.get(expr.op, row.cuda)
    return row.cuda if dtypes.is_float(dtype) else row.cuda_integer or row.cuda


def function(expr: Expr, operands: Sequence[str], is_eager: bool) -> str:
    """With `is_eager`, all operands are evaluated, which leaves the compiler no branch to make."""
    form = _form(expr, is_eager)
    if re.fullmatch(r"[\w<>]+\([{}\d, ]*\)", form):
        return form.format(*operands)
    text = form.format(*map(operand, operands))
    # C++ widens small integers to int.
    is_small = expr.dtype in dtypes.INTEGERS and dtypes.itemsize(expr.dtype) < 4
    return f"{c_type(expr.dtype)}({text})" if is_small else text
