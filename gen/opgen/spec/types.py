"""Declarations such as `T[V, D]`, `list[float] = None` and `index[...] | float[...]`."""

import ast
import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from opgen import dtypes
from opgen.errors import Place, Problem, SpecError, did_you_mean
from opgen.spec import syntax
from opgen.spec.model import ArrayType, Dim, Literal, ScalarType

SCALARS = ("float", "int", "bool")
ELEMENTS = (*dtypes.ALL, "index", "offsets")
_FORM = "write a type such as `T`, `T[N, D]`, `index[N]`, `list[T]` or `float = 0.5`"


@dataclass(frozen=True)
class Declaration:
    type: ArrayType | ScalarType
    required: bool
    default: Literal


def read_declaration(text: str, place: Place, variables: Collection[str]) -> Declaration:
    written, equals, default = (part.strip() for part in " ".join(text.split()).partition("="))
    try:
        declared = _type(_expression(written, place), variables)
        value = _default(_expression(default, place), declared) if equals else None
    except _Invalid as error:
        raise SpecError([Problem(place, str(error))]) from None
    return Declaration(declared, not equals, value)


class _Invalid(Exception):
    pass


def _expression(text: str, place: Place) -> ast.expr:
    match syntax.parse(text, (place,)).statements:
        case [ast.Expr(value)]:
            return value
    raise _Invalid(_FORM)


def _type(node: ast.expr, variables: Collection[str]) -> ArrayType | ScalarType:
    match node:
        case ast.Name(name) if name in SCALARS:
            return ScalarType(name)
        case ast.Name(name):
            return ArrayType(_element(name, variables), None)
        case ast.Subscript(ast.Name("list"), member):
            inner = _type(member, variables)
            if inner.is_list:
                raise _Invalid("a list cannot hold lists")
            return replace(inner, is_list=True)
        case ast.Subscript(ast.Name("rows"), dims) if "rows" not in variables:
            sizes = _dims(dims)
            if not sizes or not isinstance(sizes[0], str) or ... in sizes:
                raise _Invalid("`rows` takes the named size of a table's first axis, and the sizes of its others")
            return ArrayType("rows", sizes, is_list=True)
        case ast.Subscript(ast.Name(name), dims):
            return ArrayType(_element(name, variables), _dims(dims))
        case ast.BinOp(left, ast.BitOr(), right):
            first = _type(left, variables)
            twin = ast.unparse(left).replace("index", "float", 1)
            if isinstance(first, ArrayType) and first.element == "index" and ast.unparse(right) == twin:
                return replace(first, whole_floats=True)
            raise _Invalid("the only union is `index[...] | float[...]`, with one shape on both sides")
    raise _Invalid(_FORM)


def _element(name: str, variables: Collection[str]) -> str:
    if name in variables or name in ELEMENTS:
        return name
    if name in SCALARS:
        raise _Invalid("an array needs a sized dtype, such as `float32` or `int64`, a type variable, or `index`")
    raise _Invalid(f"unknown type `{name}`{did_you_mean(name, (*variables, *ELEMENTS, *SCALARS))}")


def _dims(node: ast.expr) -> tuple[Dim, ...]:
    dims: list[Dim] = []
    for each in node.elts if isinstance(node, ast.Tuple) else [node]:
        match each:
            case ast.Name(name):
                if fault := syntax.name_fault(name):
                    raise _Invalid(fault)
                dims.append(name)
            case ast.Constant(value) if value is ... and ... not in dims:
                dims.append(...)
            case ast.Constant(int(value)) if type(value) is int and value < 2**62:
                dims.append(value)
            case _:
                raise _Invalid("a shape holds names, whole numbers and at most one `...`")
    return tuple(dims)


def _default(node: ast.expr, declared: ArrayType | ScalarType) -> Literal:
    value: Literal
    match node:
        case ast.Constant(None):
            return None
        case ast.Constant(int(value) | float(value)):
            pass
        case ast.Name("true" | "false" | "inf" as word):
            value = {"true": True, "false": False, "inf": math.inf}[word]
        case ast.UnaryOp(ast.USub(), operand) if isinstance(size := _default(operand, declared), int | float):
            value = -size
        case _:
            raise _Invalid("a default is a number or `None`")
    if declared.is_list or (isinstance(declared, ArrayType) and declared.is_index):
        raise _Invalid("a list or an index array can only default to `None`")
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise _Invalid("this default does not fit in 64 bits")
    if declared.element == "float":
        return float(value)
    if declared.element in ("int", "bool") and type(value).__name__ != declared.element:
        raise _Invalid(f"{value!r} is not of type `{declared.element}`")
    return value
