"""Runs a formula's syntax tree on symbolic values, which builds its graph."""

import ast
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from opgen import limits
from opgen.errors import Place
from opgen.functions import FUNCTIONS
from opgen.graph import assumptions, builtins, lookups
from opgen.graph.builtins import BUILTINS, array, flag, function, integer
from opgen.graph.dag import Interned
from opgen.graph.expr import Expr
from opgen.graph.node import Node
from opgen.spec.formulas import CONSTANTS
from opgen.spec.model import Formula

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "mod",
    ast.Pow: "power",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
    ast.BitXor: "bitwise_xor",
    ast.LShift: "left_shift",
    ast.RShift: "right_shift",
    ast.USub: "negative",
    ast.Invert: "invert",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
MISUSE = (ValueError, TypeError, IndexError)


def place_of(error: BaseException) -> Place | None:
    """The part of a formula that an error arose in."""
    return getattr(error, "place", None)


def is_assertion(error: BaseException) -> bool:
    return getattr(error, "is_assertion", False)


class Interpreter:
    def __init__(
        self,
        formula: Formula,
        names: dict[str, Any],
        labels: dict[Node | Expr, str],
        grad: Callable[[Any], Any] | None = None,
    ) -> None:
        self.formula = formula
        self.names = names
        self.labels = labels
        self.callables = BUILTINS | ({"grad": grad} if grad else {})

    def run(self) -> Any:
        """Assigns into `names`, and gives the value of a closing expression."""
        result = None
        self.most_requests = Interned.requests[0] + limits.STEPS
        for statement in self.formula.statements:
            result = self.value(statement)
        return result

    def value(self, node: ast.AST) -> Any:
        try:
            value = self._value(node)
            if Interned.requests[0] > self.most_requests:
                raise limits.TooLarge(f"this formula is too large: it may take at most {limits.STEPS} steps")
            _check_size(value)
            return _plain(value)
        except MISUSE as error:
            if place_of(error) is None:
                is_false = isinstance(node, ast.Assert) and isinstance(error, ValueError)
                vars(error).update(place=self.formula.place(node), is_assertion=is_false)
            raise

    def _value(self, node: ast.AST) -> Any:
        match node:
            case ast.Assign([target], value):
                return self.assign(target, self.value(value))
            case ast.AugAssign(target, operator, value):
                return self.assign(target, _plain(self.binary(operator, self.value(target), self.value(value))))
            case ast.Assert(test, message):
                return self.check(self.value(test), self.value(message) if message else f"needs {ast.unparse(test)}")
            case ast.Expr(value):
                return self.value(value)
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.names[name] if name in self.names else CONSTANTS[name]
            case ast.Tuple(items):
                return tuple(self.values(items))
            case ast.List(items):
                return self.values(items)
            case ast.BinOp(left, operator, right):
                return self.binary(operator, self.value(left), self.value(right))
            case ast.UnaryOp(operator, operand):
                return self.unary(operator, self.value(operand))
            case ast.BoolOp(operator, operands):
                return self.logical(isinstance(operator, ast.And), map(self.value, operands), len(operands))
            case ast.Compare(left, operators, rights):
                values = self.values([left, *rights])
                outcomes = list(map(self.compare, operators, values, values[1:]))
                return outcomes[0] if len(outcomes) == 1 else self.logical(True, outcomes, len(outcomes) + 1)
            case ast.IfExp(test, chosen, other):
                condition = self.value(test)
                if isinstance(condition, Expr) and assumptions.depends_on_floats(condition):
                    return function("where", condition, self.value(chosen), self.value(other))
                return self.value(chosen if flag(condition) else other)
            case ast.Attribute(owner, name):
                return self.attribute(array(self.value(owner)), name)
            case ast.Subscript(owner, item):
                return self.subscript(self.value(owner), self.value(item))
            case ast.Slice(start, stop, step):
                return slice(*(each and self.value(each) for each in (start, stop, step)))
            case ast.Call(ast.Name(name), arguments, keywords):
                return self.call(name, self.values(arguments), keywords)
            case ast.Call(ast.Attribute(owner, name), arguments, keywords):
                return self.call(name, self.values([owner, *arguments]), keywords)
        raise TypeError("`*` only spreads a shape or a list inside brackets or a call")

    def values(self, nodes: Iterable[ast.expr]) -> list[Any]:
        found: list[Any] = []
        for node in nodes:
            found += _sequence(self.value(node.value)) if isinstance(node, ast.Starred) else [self.value(node)]
        return found

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Tuple):
            if isinstance(value, Node):
                if not assumptions.equal(builtins.length(value), len(target.elts)):
                    raise ValueError(f"cannot assign {builtins.describe(value)} to {len(target.elts)} names")
                value = [self.subscript(value, at) for at in range(len(target.elts))]
            if len(_sequence(value)) != len(target.elts):
                raise ValueError(f"cannot assign {len(value)} values to {len(target.elts)} names")
            for each, member in zip(target.elts, value, strict=True):
                self.assign(each, member)
        elif isinstance(target, ast.Name):
            self.names[target.id] = value
            if isinstance(value, Node | Expr):
                self.labels.setdefault(value, target.id)

    def check(self, condition: Any, message: str) -> None:
        if isinstance(condition, Node):
            raise TypeError("`assert` tests sizes, scalars and options, not the elements of an array")
        if isinstance(condition, Expr):
            assumptions.require(builtins.host_condition(condition), message)
        elif not condition:
            raise ValueError(message)

    def binary(self, operator: ast.operator, left: Any, right: Any) -> Any:
        if isinstance(operator, ast.Add) and isinstance(left, tuple) and isinstance(right, tuple):
            return left + right
        if isinstance(operator, ast.Mult) and isinstance(left, tuple):
            return left * min(builtins.fixed(right), 64)
        return function(_OPERATORS[type(operator)], left, right)

    def unary(self, operator: ast.unaryop, value: Any) -> Any:
        if isinstance(operator, ast.Not):
            return function("equal", value, False) if isinstance(value, Expr) else not flag(value)
        return value if isinstance(operator, ast.UAdd) else function(_OPERATORS[type(operator)], value)

    def logical(self, is_and: bool, operands: Iterable[Any], last: int) -> Any:
        """`and` or `or`. As in Python, the operand numbered `last` is not tested, and may be an array.

        A condition on floats stays open until the call, so it cannot cut the rest short.
        """
        open_conditions = []
        for number, value in enumerate(operands, 1):
            if number == last:
                break
            if isinstance(value, Expr) and assumptions.depends_on_floats(value):
                open_conditions.append(builtins.host_condition(value))
                value = is_and
            elif flag(value) != is_and:
                return value
        for condition in open_conditions:
            value = function("bitwise_and" if is_and else "bitwise_or", condition, function("not_equal", value, 0))
        return value

    def compare(self, operator: ast.cmpop, left: Any, right: Any) -> Any:
        if isinstance(operator, ast.Is | ast.IsNot):
            if left is not None and right is not None:
                raise TypeError("`is` only compares with `None`; use `==`")
            return (left is right) == isinstance(operator, ast.Is)
        if isinstance(operator, ast.In | ast.NotIn):
            matches = [False, *(self.compare(ast.Eq(), left, member) for member in _sequence(right))]
            found = self.logical(False, matches, len(matches) + 1)
            return found if isinstance(operator, ast.In) else self.unary(ast.Not(), found)
        if isinstance(operator, ast.Eq | ast.NotEq):
            if isinstance(left, tuple) and isinstance(right, tuple):
                pairs = (self.compare(ast.Eq(), a, b) for a, b in zip(left, right, strict=False))
                same = len(left) == len(right) and all(map(flag, pairs))
                return same == isinstance(operator, ast.Eq)
            if any(each is None or isinstance(each, str) for each in (left, right)):
                return (left == right) == isinstance(operator, ast.Eq)
        return function(_OPERATORS[type(operator)], left, right)

    def attribute(self, owner: Node, name: str) -> Any:
        return builtins.transpose(owner) if name == "T" else getattr(owner, name)

    def subscript(self, owner: Any, item: Any) -> Any:
        if isinstance(owner, list | tuple):
            if isinstance(item, slice):
                ends = (item.start, item.stop, item.step)
                return owner[slice(*(None if each is None else builtins.fixed(each) for each in ends))]
            position = builtins.fixed(item)
            if not -len(owner) <= position < len(owner):
                what = "dimensions" if isinstance(owner, tuple) else "members"
                raise ValueError(f"position {position} is out of range for {len(owner)} {what}")
            return owner[position]
        return lookups.subscript(array(owner), [_item(each) for each in (item if isinstance(item, tuple) else [item])])

    def call(self, name: str, arguments: list[Any], keywords: list[ast.keyword]) -> Any:
        options = {str(keyword.arg): self.value(keyword.value) for keyword in keywords}
        if name in FUNCTIONS:
            if options or len(arguments) != FUNCTIONS[name].arity:
                raise TypeError(f"`{name}` takes {FUNCTIONS[name].arity} positional argument(s)")
            if name == "clip":
                for at, one_sided in ((2, "maximum"), (1, "minimum")):
                    if arguments[at] is None:
                        return function(one_sided, arguments[3 - at], arguments[0])
            return function(name, *arguments)
        try:
            inspect.signature(self.callables[name]).bind(*arguments, **options)
        except TypeError as error:
            raise TypeError(f"`{name}`: {error}") from None
        return self.callables[name](*arguments, **options)


def _check_size(value: Any) -> None:
    if isinstance(value, Node) and value.ndim > limits.AXES:
        raise limits.TooLarge(f"an array may have at most {limits.AXES} axes")
    level, count = [value], 0
    while level := [member for each in level if isinstance(each, list | tuple) for member in each]:
        if (count := count + len(level)) > limits.LIST_MEMBERS:
            raise limits.TooLarge(f"a list may have at most {limits.LIST_MEMBERS} members")


def _plain(value: Any) -> Any:
    """A known number as a Python number, so that choices on it need no guard."""
    return value.attr if isinstance(value, Expr) and value.op == "const" else value


def _sequence(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"expected a shape or a list, not {builtins.describe(value)}")
    return list(value)


def _item(item: Any) -> lookups.Subscript:
    if item is None or item is ... or isinstance(item, Node):
        return item
    if isinstance(item, list):
        return builtins.stack(item)
    if isinstance(item, slice):
        start, stop = (None if end is None else integer(end) for end in (item.start, item.stop))
        return slice(start, stop, 1 if item.step is None else builtins.fixed(item.step))
    return integer(item)
