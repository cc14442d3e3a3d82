"""The elementwise functions. One row gives a function its typing, CUDA, NumPy and derivative."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

# How operands are typed:
#   number   the common type of the operands
#   real     the op's working float
#   bits     the common type, which must be an integer or bool
#   compare  the common type; the result is bool
#   test     the working float; the result is bool
#   select   a bool, then the common type of the rest
type Typing = Literal["number", "real", "bits", "compare", "test", "select"]


@dataclass(frozen=True)
class Partial:
    """An operand's gradient, in terms of operands `a`, `b`, `c`, result `y` and its gradient `g`.

    Where `when` is false the operand gets exactly nothing, whatever `formula` gives.
    """

    formula: str
    when: str = "True"


@dataclass(frozen=True)
class Function:
    arity: int
    typing: Typing
    cuda: str
    numpy: Callable[..., Any]
    partials: tuple[Partial | None, ...]
    # Signed overflow is undefined in C++, so some integer forms differ.
    cuda_integer: str | None = None
    # Python's spelling, for functions that formulas write as operators.
    operator: str | None = None
    # Whether the result is free of rounding, given exact operands.
    exact: bool = False

    @property
    def is_costly(self) -> bool:
        """Whether it takes many instructions."""
        return self.typing == "real" or self.operator in ("**", "//", "%")

    @property
    def is_transcendental(self) -> bool:
        """Whether it is costly and no division."""
        return self.is_costly and self.operator in (None, "**")


def _row(
    arity: int,
    typing: Typing,
    cuda: str,
    numpy: Callable[..., Any],
    *partials: str | Partial | None,
    **more: Any,
) -> Function:
    rules = tuple(Partial(rule) if isinstance(rule, str) else rule for rule in partials)
    return Function(arity, typing, cuda, numpy, rules or (None,) * arity, **more)


def _real(name: str, numpy: Callable[..., Any], partial: str) -> Function:
    return _row(1, "real", name + "({0})", numpy, partial)


def _rounding(name: str, numpy: Callable[..., Any]) -> Function:
    return _row(1, "number", name + "({0})", numpy, cuda_integer="{0}", exact=True)


def _comparison(operator: str, numpy: Callable[..., Any]) -> Function:
    return _row(2, "compare", f"{{0}} {operator} {{1}}", numpy, operator=operator, exact=True)


def _bitwise(operator: str, numpy: Callable[..., Any]) -> Function:
    return _row(2, "bits", f"{{0}} {operator} {{1}}", numpy, operator=operator, exact=True)


def _arithmetic(operator: str, helper: str, numpy: Callable[..., Any], *partials: str) -> Function:
    text = f"{{0}} {operator} {{1}}"
    return _row(2, "number", text, numpy, *partials, cuda_integer=helper + "({0}, {1})", operator=operator)


def _extreme(name: str, numpy: Callable[..., Any], first_wins: str) -> Function:
    routes = Partial("g", first_wins), Partial("g", f"~({first_wins})")
    return _row(2, "number", name + "({0}, {1})", numpy, *routes, exact=True)


def _power(base: Any, exponent: Any) -> Any:
    if np.result_type(base).kind == "f":
        return np.power(base, exponent)
    # NumPy refuses negative powers of integers, which a kernel cannot do: they truncate.
    negative = exponent < 0
    powers = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (np.abs(base) != 1), 0, powers)


def _sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def _dither(dropped_bits: int) -> Function:
    """Rounds at random. NumPy's form gives the mean."""
    return _row(3, "real", f"dither<{dropped_bits}>({{0}}, {{1}}, {{2}})", lambda at, seed, x: x, None, None, "g")


def _poison(valid: Any, x: Any) -> Any:
    return np.where(valid, x, np.nan if x.dtype.kind == "f" else np.zeros_like(x))


_erf = np.vectorize(math.erf, otypes=[np.float64])
_erfc = np.vectorize(math.erfc, otypes=[np.float64])

FUNCTIONS: dict[str, Function] = {
    "add": _arithmetic("+", "wrap_add", np.add, "g", "g"),
    "subtract": _arithmetic("-", "wrap_subtract", np.subtract, "g", "-g"),
    "multiply": _arithmetic("*", "wrap_multiply", np.multiply, "g * b", "g * a"),
    "divide": _row(2, "real", "{0} / {1}", np.divide, "g / b", "-g * y / b", operator="/"),
    "floor_divide": _row(2, "number", "floor_divide({0}, {1})", np.floor_divide, operator="//", exact=True),
    "mod": _row(2, "number", "floor_mod({0}, {1})", np.mod, "g", "-g * (a // b)", operator="%"),
    "power": _row(
        2,
        "number",
        "pow({0}, {1})",
        _power,
        Partial("g * b * a ** (b - 1)", "b != 0"),
        Partial("g * y * log(a)", "a != 0"),
        cuda_integer="wrap_power({0}, {1})",
        operator="**",
    ),
    "negative": _row(1, "number", "-{0}", np.negative, "-g", cuda_integer="wrap_negate({0})", operator="-", exact=True),
    "equal": _comparison("==", np.equal),
    "not_equal": _comparison("!=", np.not_equal),
    "less": _comparison("<", np.less),
    "less_equal": _comparison("<=", np.less_equal),
    "greater": _comparison(">", np.greater),
    "greater_equal": _comparison(">=", np.greater_equal),
    "bitwise_and": _bitwise("&", np.bitwise_and),
    "bitwise_or": _bitwise("|", np.bitwise_or),
    "bitwise_xor": _bitwise("^", np.bitwise_xor),
    "invert": _row(1, "bits", "invert({0})", np.invert, operator="~", exact=True),
    "left_shift": _row(2, "bits", "shift_left({0}, {1})", np.left_shift, operator="<<", exact=True),
    "right_shift": _row(2, "bits", "shift_right({0}, {1})", np.right_shift, operator=">>", exact=True),
    "where": _row(3, "select", "{0} ? {1} : {2}", np.where, None, Partial("g", "a"), Partial("g", "~a"), exact=True),
    "maximum": _extreme("maximum", np.maximum, "(a >= b) | isnan(a)"),
    "minimum": _extreme("minimum", np.minimum, "(a <= b) | isnan(a)"),
    "clip": _row(
        3,
        "number",
        "minimum(maximum({0}, {1}), {2})",
        lambda x, low, high: np.minimum(np.maximum(x, low), high),
        Partial("g", "(a > b) & (a < c)"),
        Partial("g", "(a <= b) & (b < c)"),
        Partial("g", "maximum(a, b) >= c"),
        exact=True,
    ),
    "abs": _row(1, "number", "fabs({0})", np.abs, "g * sign(a)", cuda_integer="wrap_abs({0})", exact=True),
    "sign": _row(1, "number", "sign_of({0})", np.sign, exact=True),
    "floor": _rounding("floor", np.floor),
    "ceil": _rounding("ceil", np.ceil),
    "trunc": _rounding("trunc", np.trunc),
    "round": _rounding("rint", np.round),
    "exp": _real("exp", np.exp, "g * y"),
    "exp2": _real("exp2", np.exp2, f"g * y * {math.log(2)}"),
    "expm1": _real("expm1", np.expm1, "g * exp(a)"),
    "log": _real("log", np.log, "g / a"),
    "log2": _real("log2", np.log2, f"g / (a * {math.log(2)})"),
    "log10": _real("log10", np.log10, f"g / (a * {math.log(10)})"),
    "log1p": _real("log1p", np.log1p, "g / (1 + a)"),
    "sqrt": _real("sqrt", np.sqrt, "0.5 * g / y"),
    "rsqrt": _real("reciprocal_sqrt", lambda x: 1 / np.sqrt(x), "-0.5 * g * y * y * y"),
    "sin": _real("sin", np.sin, "g * cos(a)"),
    "cos": _real("cos", np.cos, "-g * sin(a)"),
    "tan": _real("tan", np.tan, "g * (1 + y * y)"),
    "arcsin": _real("asin", np.arcsin, "g * rsqrt(1 - a * a)"),
    "arccos": _real("acos", np.arccos, "-g * rsqrt(1 - a * a)"),
    "arctan": _real("atan", np.arctan, "g / (1 + a * a)"),
    "arctan2": _row(2, "real", "atan2({0}, {1})", np.arctan2, "g * b / (a * a + b * b)", "-g * a / (a * a + b * b)"),
    "hypot": _row(
        2, "real", "hypot({0}, {1})", np.hypot, Partial("g * a / y", "y != 0"), Partial("g * b / y", "y != 0")
    ),
    "sinh": _real("sinh", np.sinh, "g * cosh(a)"),
    "cosh": _real("cosh", np.cosh, "g * sinh(a)"),
    "tanh": _real("tanh", np.tanh, "g * (1 - y * y)"),
    "erf": _real("erf", _erf, f"g * {2 / math.sqrt(math.pi)} * exp(-a * a)"),
    "erfc": _real("complementary_erf", _erfc, f"g * {-2 / math.sqrt(math.pi)} * exp(-a * a)"),
    "sigmoid": _real("sigmoid", _sigmoid, "g * y * (1 - y)"),
    "softplus": _real("softplus", lambda x: np.logaddexp(0, x), "g * sigmoid(a)"),
    "logaddexp": _row(2, "real", "log_add_exp({0}, {1})", np.logaddexp, "g * sigmoid(a - b)", "g * sigmoid(b - a)"),
    "isnan": _row(1, "test", "{0} != {0}", np.isnan, exact=True),
    "isinf": _row(1, "test", "fabs({0}) == infinity<f32>()", np.isinf, exact=True),
    "isfinite": _row(1, "test", "fabs({0}) < infinity<f32>()", np.isfinite, exact=True),
    # What `stochastic_round` is made of. They take a position and a seed, both int64, and a float32.
    "_dither_float16": _dither(13),
    "_dither_bfloat16": _dither(16),
    # Formulas cannot name these two. They replace results that rest on a failed check or on no
    # elements at all; neither kind has anything to pass a gradient to, so they need no mask.
    "_poison": _row(2, "select", "poison({0}, {1})", _poison, None, "g", exact=True),
    "_or_zero": _row(2, "select", "{0} ? {1} : 0", lambda some, x: np.where(some, x, 0), None, "g", exact=True),
}

# Cheaper forms, a few float32 ulps further off, for ops whose floats are all halves.
FUNCTIONS["_quick_erfc"] = replace(FUNCTIONS["erfc"], cuda="quick_erfc({0})")
FOR_HALVES = {"erfc": "_quick_erfc"}
