"""Scalar expressions: sizes and scalars on the host, addresses and values in a kernel.

Index arithmetic is kept as a polynomial, with `x % d` written `x - d * (x // d)`. Splitting an index
into axes and joining them again then cancels by itself, which is what makes reshapes free.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opgen import dtypes, limits
from opgen.dtypes import INDEX
from opgen.functions import FUNCTIONS
from opgen.graph.dag import Interned, walk

type Number = int | float | bool
type Monomial = tuple[Expr, ...]
type Terms = dict[Monomial, int]

# Besides the names in FUNCTIONS, an op is one of:
#   const, cast
#   size, scalar   a symbol that the host knows; a size is never negative
#   extent         a derived size, opaque to the polynomials
#   computed       a Python function of sizes
#   var            a loop variable, below the extent in its attr
#   bounded        a value from data that is known to be below the extent in its attr
#   sum, product, quotient   index arithmetic
# and the planner's memory accesses.
_HOST_OPS = frozenset(
    {*FUNCTIONS, "const", "cast", "size", "scalar", "extent", "computed", "sum", "product", "quotient"}
)
_HOST_DTYPES = (INDEX, "float64", "bool")


class Expr(Interned):
    __slots__ = ("on_host", "variables")
    on_host: bool
    variables: frozenset["Expr"]

    @classmethod
    def make(cls, op: str, args: Iterable["Expr"], dtype: str, attr: Any = None) -> "Expr":
        expr, is_new = cls._intern(op, tuple(args), attr, dtype)
        if is_new:
            expr.on_host = op in _HOST_OPS and dtype in _HOST_DTYPES and all(a.on_host for a in expr.args)
            own = frozenset([expr] if op == "var" else [])
            expr.variables = own.union(*(arg.variables for arg in expr.args))
        return expr

    @property
    def is_costly_call(self) -> bool:
        return self.op in FUNCTIONS and FUNCTIONS[self.op].is_costly

    @property
    def is_transcendental_call(self) -> bool:
        return self.op in FUNCTIONS and FUNCTIONS[self.op].is_transcendental

    def __add__(self, other: "Expr | int") -> "Expr":
        total = terms(self)
        for monomial, coefficient in terms(index(other)).items():
            total[monomial] = total.get(monomial, 0) + coefficient
        return polynomial(total)

    def __mul__(self, other: "Expr | int") -> "Expr":
        total: Terms = {}
        own, others = terms(self), terms(index(other))
        for left, a in own.items():
            for right, b in others.items():
                is_huge = len(left) + len(right) > limits.DEGREE or (a * b).bit_length() > limits.COEFFICIENT_BITS
                if is_huge or len(own) * len(others) > limits.TERMS:
                    raise limits.TooLarge("this arithmetic on sizes or positions is too large")
                monomial = tuple(sorted(left + right, key=_atom_order))
                total[monomial] = total.get(monomial, 0) + a * b
        return polynomial(total)

    def __sub__(self, other: "Expr | int") -> "Expr":
        return self + index(other) * -1

    def __floordiv__(self, other: "Expr | int") -> "Expr":
        return _quotient(self, index(other))

    def __mod__(self, other: "Expr | int") -> "Expr":
        return self - self // other * other

    def __and__(self, other: "Expr") -> "Expr":
        return apply("bitwise_and", self, other)

    def __or__(self, other: "Expr") -> "Expr":
        return apply("bitwise_or", self, other)

    def __lt__(self, other: "Expr | int") -> "Expr":
        return apply("less", self, index(other))

    def __ge__(self, other: "Expr | int") -> "Expr":
        return apply("greater_equal", self, index(other))

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value of its own; ask assumptions.holds")


def const(value: Any, dtype: str) -> Expr:
    if dtype == INDEX:
        return Expr.make("const", (), dtype, int(value))
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        value = float(value) if dtypes.is_float(dtype) else np.uint64(value % 2**64)
    return Expr.make("const", (), dtype, dtypes.convert(value, dtype).item())


def index(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else const(value, INDEX)


ZERO, ONE = index(0), index(1)
TRUE, FALSE = const(True, "bool"), const(False, "bool")


def variable(name: str, extent: Expr) -> Expr:
    return ZERO if extent is ONE else Expr.make("var", (), INDEX, (name, extent))


def bounded(value: Expr, extent: Expr) -> Expr:
    return ZERO if extent is ONE else Expr.make("bounded", (value,), INDEX, ("", extent))


class _Named(NamedTuple):
    function: Callable[..., int]

    def __repr__(self) -> str:
        return self.function.__name__


def computed(function: Callable[..., int], *operands: Expr | int) -> Expr:
    """A number that Python works out for each new set of sizes, so that it needs no guard."""
    return Expr.make("computed", map(index, operands), INDEX, _Named(function))


def ceil_div(dividend: Expr, divisor: Expr | int) -> Expr:
    return (dividend + divisor - 1) // divisor


def conjuncts(condition: Expr) -> list[Expr]:
    parts = walk([condition], stop=lambda part: part.op != "bitwise_and")
    return [part for part in parts if part.op != "bitwise_and" and part is not TRUE]


def all_of(conditions: Iterable[Expr]) -> Expr:
    joint = TRUE
    for part in dict.fromkeys(part for condition in conditions for part in conjuncts(condition)):
        joint &= part
    return joint


def product(factors: Iterable[Expr]) -> Expr:
    total = ONE
    for factor in factors:
        total *= factor
    return total


def ravel(position: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    flat = ZERO
    for coordinate, size in zip(position, shape, strict=True):
        flat = flat * size + coordinate
    return flat


def unravel(flat: Expr, shape: Sequence[Expr]) -> tuple[Expr, ...]:
    position = []
    for axis in reversed(range(len(shape))):
        is_outermost = all(size is ONE for size in shape[:axis])
        position.append(flat if is_outermost and shape[axis] is not ONE else flat % shape[axis])
        flat //= shape[axis]
    return tuple(reversed(position))


def terms(expr: Expr) -> Terms:
    found: Terms = {}
    for term in expr.args if expr.op == "sum" else (expr,):
        if term.op in ("const", "product"):
            found[term.args] = term.attr
        else:
            found[(term,)] = 1
    return {monomial: coefficient for monomial, coefficient in found.items() if coefficient}


def _atom_order(atom: Expr) -> tuple[bool, int]:
    return atom.on_host, atom.digest


def _term(monomial: Monomial, coefficient: int) -> Expr:
    if not monomial:
        return index(coefficient)
    if coefficient == 1 and len(monomial) == 1:
        return monomial[0]
    return Expr.make("product", monomial, INDEX, coefficient)


def polynomial(summands: Terms) -> Expr:
    ordered = sorted(summands.items(), key=lambda t: (t[1] < 0, -len(t[0]), [*map(_atom_order, t[0])]))
    parts = [_term(monomial, coefficient) for monomial, coefficient in ordered if coefficient]
    if len(parts) > 1:
        return Expr.make("sum", parts, INDEX)
    return parts[0] if parts else ZERO


def is_natural(expr: Expr) -> bool:
    """Whether `expr` is provably not negative."""
    if expr.op in ("size", "extent", "var", "bounded"):
        return True
    if expr.op in ("const", "product") and expr.attr < 0:
        return False
    return expr.op in ("const", "product", "sum", "quotient") and all(map(is_natural, expr.args))


def _largest(expr: Expr) -> Expr:
    """An upper bound, known on the host, of an expression that `is_natural`."""
    if expr.on_host:
        return expr
    if expr.op in ("var", "bounded"):
        return index(expr.attr[1]) - 1
    if expr.op == "quotient":
        whole, rest = _divide_terms(_largest(expr.args[0]) + 1, expr.args[1])
        return whole - 1 if rest is ZERO else _largest(expr.args[0])
    return rebuild(expr, [_largest(arg) for arg in expr.args])


def _is_below(value: Expr, limit: Expr) -> bool:
    return is_natural(value) and is_natural(limit - 1 - _largest(value))


def _divide_terms(dividend: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """`(whole, rest)` with `dividend == whole * divisor + rest`, term by term."""
    if divisor.op == "sum":
        return ZERO, dividend
    ((factors, scale),) = terms(divisor).items()
    whole: Terms = {}
    for monomial, coefficient in terms(dividend).items():
        left = list(monomial)
        for factor in factors:
            if factor in left:
                left.remove(factor)
        if len(left) + len(factors) == len(monomial) and coefficient % scale == 0:
            whole[tuple(left)] = coefficient // scale
    return polynomial(whole), dividend - polynomial(whole) * divisor


def _quotient(dividend: Expr, divisor: Expr) -> Expr:
    if divisor is ZERO:
        return ZERO
    if dividend.op == divisor.op == "const":
        return index(dividend.attr // divisor.attr)
    whole, rest = _divide_terms(dividend, divisor)
    if rest is ZERO or _is_below(rest, divisor):
        return whole
    # Kernels divide only what is not negative, so a rest that may be negative stays with the whole.
    if whole is not ZERO and is_natural(rest):
        return whole + rest // divisor
    if dividend.op == "quotient" and is_natural(divisor):
        return dividend.args[0] // (dividend.args[1] * divisor)
    if divisor.op == "product" and is_natural(divisor):
        for factor in (*divisor.args, index(divisor.attr)):
            whole, rest = _divide_terms(dividend, factor)
            if factor not in (ONE, divisor) and whole is not ZERO and _is_below(rest, factor):
                return whole // _divide_terms(divisor, factor)[0]
    return Expr.make("quotient", (dividend, divisor), INDEX)


def cast(value: Expr, dtype: str) -> Expr:
    if value.dtype == dtype:
        return value
    if value.op == "const":
        return const(dtypes.convert(value.attr, "int64") if dtype == INDEX else value.attr, dtype)
    if dtype == INDEX and value.op == "cast" and (value.args[0].dtype, value.dtype) == (INDEX, "int64"):
        return value.args[0]
    return Expr.make("cast", (value,), dtype)


def result_dtype(name: str, operand_dtypes: Sequence[str]) -> str:
    return "bool" if FUNCTIONS[name].typing in ("compare", "test") else operand_dtypes[-1]


def numpy_value(name: str, operand_dtypes: Sequence[str], *operands: Any) -> Any:
    """A function's value on single numbers, as a Python number."""
    typed = [
        dtypes.convert(const(value, dtype).attr if dtype == "int64" else value, dtype)
        for value, dtype in zip(operands, (d.replace(INDEX, "int64") for d in operand_dtypes), strict=True)
    ]
    with np.errstate(all="ignore"):
        return np.asarray(FUNCTIONS[name].numpy(*typed)).item()


def passed_operand(name: str, constants: Sequence[Any], same: bool) -> int | None:
    """The operand that a call reduces to, given its constant operands and whether the last two are one."""
    first, last = constants[0], constants[-1]
    if FUNCTIONS[name].typing == "select" and first is True:
        return 1
    if name == "where" and (first is False or same):
        return 2
    if name in ("bitwise_and", "bitwise_or"):
        neutral = name == "bitwise_and"
        if same or last is neutral or first is (not neutral):
            return 0
        if first is neutral or last is (not neutral):
            return 1
    if name in ("multiply", "divide") and last == 1:
        return 0
    if name == "multiply" and first == 1:
        return 1
    if name in ("add", "subtract") and last == 0 and isinstance(last, int):
        return 0
    return None


_INDEX_FORMS: dict[str, Callable[..., Expr]] = {
    "add": Expr.__add__,
    "subtract": Expr.__sub__,
    "multiply": Expr.__mul__,
    "floor_divide": Expr.__floordiv__,
    "negative": lambda value: value * -1,
}


def apply(name: str, *operands: Expr) -> Expr:
    """A function of operands whose types already agree."""
    types = [operand.dtype for operand in operands]
    if types[-1] == INDEX and name in _INDEX_FORMS:
        return _INDEX_FORMS[name](*operands)
    constants = [operand.attr if operand.op == "const" else None for operand in operands]
    if None not in constants:
        return const(numpy_value(name, types, *constants), result_dtype(name, types))
    if (passed := passed_operand(name, constants, len(set(operands[-2:])) == 1)) is not None:
        return operands[passed]
    if types[-1] == INDEX and name == "less" and _is_below(*operands):
        return TRUE
    if types[-1] == INDEX and name == "greater_equal" and is_natural(operands[0] - operands[1]):
        return TRUE
    return Expr.make(name, operands, result_dtype(name, types))


def rebuild(expr: Expr, args: Sequence[Expr]) -> Expr:
    """`expr` with other operands, simplified again."""
    if tuple(args) == expr.args:
        return expr
    if expr.op == "sum":
        return sum(args, ZERO)
    if expr.op == "product":
        return product(args) * int(expr.attr)
    if expr.op == "quotient":
        return args[0] // args[1]
    if expr.op == "cast":
        return cast(args[0], expr.dtype)
    if expr.op == "bounded" and _is_below(args[0], expr.attr[1]):
        return args[0]
    if expr.op in FUNCTIONS:
        return apply(expr.op, *args)
    return Expr.make(expr.op, args, expr.dtype, expr.attr)


def rewrite(
    roots: Sequence[Expr],
    replacements: Mapping[Expr, Expr],
    labels: dict[Expr, str],
    refine: Callable[[Expr], Expr] = lambda expr: expr,
) -> list[Expr]:
    """`roots` after `replacements`, with `refine` applied from the leaves up. Labels follow their values."""
    new = dict(replacements)
    for expr in walk(roots, stop=lambda expr: expr in replacements or expr.on_host):
        if expr not in new:
            new[expr] = expr if expr.on_host else refine(rebuild(expr, [new[arg] for arg in expr.args]))
        if expr in labels:
            labels.setdefault(new[expr], labels[expr])
    return [new[root] for root in roots]
