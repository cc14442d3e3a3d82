"""The checks on a formula that need no arguments: its syntax and its names."""

import ast
import math
from collections.abc import Iterable, Iterator, Mapping

from opgen import dtypes
from opgen.errors import Problem, did_you_mean
from opgen.functions import FUNCTIONS
from opgen.spec import syntax
from opgen.spec.model import Formula, Literal

REDUCTIONS = ("sum", "mean", "max", "min", "prod", "any", "all", "argmax", "argmin")
METHODS = ("astype", "clip", "squeeze", "reshape", "transpose", *REDUCTIONS)
ATTRIBUTES = ("shape", "size", "ndim", "dtype", "T")
CALLABLES = (
    *(name for name in FUNCTIONS if not name.startswith("_")),
    *METHODS,
    *("arange", "concatenate", "stack", "roll", "broadcast_to", "moveaxis", "expand_dims", "squeeze"),
    *("take", "take_along_axis", "checked_index", "segment_reduce", "scatter_reduce", "segment_ids"),
    *("fold", "len", "stop_gradient", "stochastic_round", "reduce"),
)
CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan} | {name: name for name in dtypes.ALL}

# What people know from other libraries, as formulas write it.
_SPELLINGS = {
    "relu": "maximum(0, x)",
    "pow": "x ** y",
    "square": "x ** 2",
    "clamp": "clip(x, low, high)",
    "cat": "concatenate(arrays, axis)",
    "dot": "sum(a * b, axis=-1)",
    "matmul": "sum(a[:, :, None] * b, axis=1)",
    "norm": "sqrt(sum(x * x, axis=-1))",
    "var": "mean((x - mean(x, -1, keepdims=True)) ** 2, -1)",
    "std": "sqrt(mean((x - mean(x, -1, keepdims=True)) ** 2, -1))",
    "zeros_like": "broadcast_to(0.0, x.shape)",
    "zeros": "broadcast_to(0.0, shape)",
    "ones_like": "broadcast_to(1.0, x.shape)",
    "ones": "broadcast_to(1.0, shape)",
    "logical_and": "a & b",
    "logical_or": "a | b",
    "logical_not": "~a",
    "array": "stack([1, 2, 3])",
    "einsum": "sum(a[:, :, None] * b, axis=1)",
    "outer": "a[:, None] * b",
    "flip": "x[:, ::-1]",
    "cross": "roll(a, -1, -1) * roll(b, 1, -1) - roll(a, 1, -1) * roll(b, -1, -1)",
    "diff": "x[1:] - x[:-1]",
    "split": "x[:n], x[n:]",
    "unsqueeze": "expand_dims(x, axis)",
    "pad": "concatenate([broadcast_to(0.0, x[:1].shape), x])",
    "repeat": "broadcast_to(x[:, None], (len(x), n)).reshape(-1)",
    "ravel": "x.reshape(-1)",
    "flatten": "x.reshape(-1)",
    "swapaxes": "transpose(x, order)",
    "rint": "round(x)",
    "float": "x.astype(T)",
    "int": "x.astype(int64)",
}

_ALLOWED = (
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Subscript, ast.Slice),
    *(ast.Tuple, ast.List, ast.Starred, ast.keyword),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.expr_context),
)


def compute_problems(formula: Formula, names: set[str]) -> Iterator[Problem]:
    """Checks the statements, and adds the names that they assign to `names`."""
    return _Checker(formula, names, CALLABLES).statements(formula.statements)


def gradient_problems(formula: Formula, names: set[str]) -> Iterator[Problem]:
    checker = _Checker(formula, set(names), (*CALLABLES, "grad"))
    match formula.statements:
        case [*steps, ast.Expr(result)]:
            yield from checker.statements(steps)
            yield from checker.expression(result)
        case _:
            yield Problem(formula.line_starts[0], "a gradient ends with an expression, which is its value")


def choice_problems(formula: Formula, choices: Mapping[str, tuple[Literal, ...]]) -> Iterator[Problem]:
    """Comparisons of an option with a word that it can never be."""
    nodes = [node for statement in formula.statements for node in ast.walk(statement)]
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    for node in nodes:
        match node:
            case ast.Compare(ast.Name(name), _, [other]) if name in choices.keys() - assigned:
                for word in other.elts if isinstance(other, ast.Tuple | ast.List) else [other]:
                    if (
                        isinstance(word, ast.Constant)
                        and isinstance(word.value, str)
                        and word.value not in choices[name]
                    ):
                        hint = did_you_mean(word.value, map(str, choices[name]))
                        yield Problem(formula.place(word), f"`{name}` is never {word.value!r}{hint}")


def _name_hint(name: str, known: set[str]) -> str:
    if name in REDUCTIONS:
        return f'; as a mode it needs quotes: "{name}"'
    if name in ("int", "float", "newaxis"):
        return "; write " + {"int": "`int64`", "float": "`T`", "newaxis": "`None`"}[name]
    seeds = [each for each in known if each.startswith("d") and each[1:] in known]
    if name.startswith("d") and name[1:] in known and seeds:
        return f"; the gradient that arrives is `{min(seeds)}`"
    return did_you_mean(name, (*known, *CONSTANTS, "True", "False", "None"))


def _function_hint(name: str, known: Iterable[str]) -> str:
    if name in ("cumsum", "cumprod", "sort", "argsort", "unique", "nonzero"):
        return "; formulas have no scans, sorts or results of a data-dependent size"
    return f"; write `{_SPELLINGS[name]}`" if name in _SPELLINGS else did_you_mean(name, known)


class _Checker:
    def __init__(self, formula: Formula, names: set[str], callables: tuple[str, ...]) -> None:
        self.formula = formula
        self.names = names
        self.callables = callables

    def problem(self, node: ast.AST, message: str) -> Problem:
        return Problem(self.formula.place(node), message)

    def statements(self, statements: Iterable[ast.stmt]) -> Iterator[Problem]:
        for statement in statements:
            match statement:
                case ast.Assign([target], value):
                    yield from self.expression(value)
                    yield from self.target(target)
                case ast.AugAssign(ast.Name() as target, operator, value):
                    yield from self.expression(ast.copy_location(ast.BinOp(target, operator, value), statement))
                case ast.Assert(test, None | ast.Constant(str())):
                    yield from self.expression(test)
                case ast.Assert():
                    yield self.problem(statement, "an `assert` takes its message as plain text in quotes")
                case ast.If():
                    yield self.problem(statement, "write a choice as `y = a if condition else b`")
                    assigned = (each for each in ast.walk(statement) if isinstance(each, ast.Name))
                    self.names.update(each.id for each in assigned)
                case _:
                    yield self.problem(statement, "each line is `name = formula` or an `assert`")

    def target(self, target: ast.expr) -> Iterator[Problem]:
        for each in target.elts if isinstance(target, ast.Tuple) else [target]:
            if not isinstance(each, ast.Name):
                yield self.problem(each, "only a name can be assigned; use `where` to change some elements")
                continue
            if fault := syntax.name_fault(each.id):
                yield self.problem(each, fault)
            self.names.add(each.id)

    def expression(self, node: ast.AST) -> Iterator[Problem]:
        children: Iterable[ast.AST] = ast.iter_child_nodes(node)
        match node:
            case ast.Name(name):
                if name not in self.names and name not in CONSTANTS:
                    hint = _name_hint(name, self.names)
                    yield self.problem(node, f"unknown name `{name}`{hint}")
            case ast.Constant(value):
                if isinstance(value, bytes | complex) or (isinstance(value, int) and value >= 2**64):
                    yield self.problem(node, "a constant is a real number of at most 64 bits, or text")
            case ast.Call(callee, arguments, keywords):
                yield from self.callee(callee)
                children = (*arguments, *keywords)
            case ast.Attribute(_, name):
                if name not in ATTRIBUTES:
                    yield self.problem(node, f"unknown attribute `.{name}`{did_you_mean(name, ATTRIBUTES)}")
            case ast.BinOp(op=ast.MatMult()):
                yield self.problem(node, "there is no `@`; write `sum(a[:, :, None] * b, axis=1)`")
            case ast.keyword("dim" | "keepdim" as name):
                yield self.problem(node, f"write `{'axis' if name == 'dim' else 'keepdims'}=` for `{name}=`")
            case ast.keyword(arg=None):
                yield self.problem(node, "formulas do not allow `**` arguments")
            case _ if not isinstance(node, _ALLOWED):
                yield self.problem(node, f"formulas do not allow this syntax ({type(node).__name__})")
                return
        for child in children:
            yield from self.expression(child)

    def callee(self, callee: ast.expr) -> Iterator[Problem]:
        match callee:
            case ast.Name(name):
                if name not in self.callables:
                    yield self.problem(callee, f"unknown function `{name}`{_function_hint(name, self.callables)}")
            case ast.Attribute(ast.Name(module), name) if module in {"np", "numpy", "math"} - self.names:
                yield self.problem(callee, f"write `{name}(...)` without `{module}.`")
            case ast.Attribute(owner, name):
                if name not in METHODS:
                    yield self.problem(callee, f"unknown method `.{name}`{_function_hint(name, METHODS)}")
                yield from self.expression(owner)
            case _:
                yield self.problem(callee, "only functions and methods can be called")
