"""What a spec says, once it is read."""

import ast
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any

from opgen.errors import Place

type Dim = str | int | EllipsisType
type Literal = str | int | float | bool | None


@dataclass(frozen=True)
class ArrayType:
    element: str  # a type variable, a dtype, "index", "offsets" or "rows"
    dims: tuple[Dim, ...] | None  # None takes any shape
    is_list: bool = False
    whole_floats: bool = False

    @property
    def is_index(self) -> bool:
        return self.element in ("index", "offsets")

    @property
    def is_rows(self) -> bool:
        """A row-sparse array, which is passed as a list of its indices and their values."""
        return self.element == "rows" and self.is_list


@dataclass(frozen=True)
class ScalarType:
    element: str  # "float", "int" or "bool"
    is_list: bool = False


@dataclass(frozen=True)
class Choice:
    """An option that is settled when kernels are generated."""

    values: tuple[Literal, ...]


@dataclass(frozen=True)
class Parameter:
    name: str
    type: ArrayType | ScalarType | Choice
    written: str
    place: Place
    required: bool
    default: Literal = None
    keyword_only: bool = False

    @property
    def python_default(self) -> Literal:
        """An array's default number is filled in by the formula, so callers leave the array out."""
        return None if isinstance(self.type, ArrayType) else self.default


@dataclass(frozen=True)
class Output:
    name: str
    type: ArrayType
    written: str
    place: Place
    in_place: bool


@dataclass(frozen=True, eq=False)
class Formula:
    statements: tuple[ast.stmt, ...]
    line_starts: tuple[Place, ...]

    def place(self, node: ast.AST) -> Place:
        start = self.line_starts[getattr(node, "lineno", 1) - 1]
        return Place(start.file, start.line, start.column + getattr(node, "col_offset", 0), start.text)


@dataclass(frozen=True)
class Example:
    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any]
    gradients: Mapping[str, Any]
    place: Place


@dataclass(frozen=True, eq=False)
class Spec:
    name: str
    doc: str
    text: str
    place: Place
    dtypes: Mapping[str, tuple[str, ...]]
    parameters: tuple[Parameter, ...]  # in the order of the function's signature, less `out`
    constants: Mapping[str, Literal]  # options that the spec fixes
    outputs: tuple[Output, ...]
    compute: Formula
    gradients: Mapping[str, Formula]
    examples: tuple[Example, ...] = ()
    size_bounds: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    value_bounds: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    surrogate_gradients: frozenset[str] = frozenset()

    @functools.cached_property
    def arrays(self) -> dict[str, ArrayType]:
        return {each.name: each.type for each in self.parameters if isinstance(each.type, ArrayType)}

    @functools.cached_property
    def rows_input(self) -> str | None:
        return next((name for name, declared in self.arrays.items() if declared.is_rows), None)

    @property
    def choices(self) -> dict[str, tuple[Literal, ...]]:
        return {each.name: each.type.values for each in self.parameters if isinstance(each.type, Choice)}
