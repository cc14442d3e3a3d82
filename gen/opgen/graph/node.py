"""Array nodes.

| op | args | attr |
|---|---|---|
| input | | `Input` |
| fill | | the `Expr` that every element equals |
| iota | | |
| refused | | true while an error is pending |
| a name in FUNCTIONS | operands, which broadcast | |
| cast, stop, broadcast, reshape | x | |
| stored | x | the output's name: x as the caller received it |
| transpose | x | the order of the axes |
| slice, unslice | x | `Stride`; `unslice` puts x where the slice was, in zeros |
| concatenate | parts | the axis |
| check | value, low, stop, given | `Check`; true where `low <= value < stop` |
| lookup | table, valid, indices | |
| segment_ids | offsets, valid | |
| reduce | values [O, R, I], mask | the mode; gives [O, I] |
| segment | values [N, C], mask, offsets, valid | the mode; gives [B, C] |
| scatter | values [N, C], mask, valid [N], indices [N] | `Scatter`; gives [V, C] |

Nodes made from float16 or bfloat16 by anything but a copy have the working float type.
"""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from opgen.graph import expr
from opgen.graph.assumptions import peek
from opgen.graph.dag import Interned
from opgen.graph.expr import ZERO, Expr

type Shape = tuple[Expr, ...]
REDUCING = ("reduce", "segment", "scatter")


class Input(NamedTuple):
    name: str
    base: int | None = None  # set for index and offsets inputs


class Stride(NamedTuple):
    axis: int
    start: Expr
    step: int


class Scatter(NamedTuple):
    mode: str
    dims: Shape  # of the indexed axes, whose product is V


class Check(NamedTuple):
    """What an error message says about a failed check."""

    kind: Literal["index", "offsets", "exponent"]
    name: str | None  # the input that the value comes from, if there is just one
    ndim: int
    base: int
    given_dtype: str
    target: str = ""
    sources: str = ""  # otherwise, the inputs that it is computed from


class Node(Interned):
    __slots__ = ("shape",)
    shape: Shape

    @classmethod
    def make(cls, op: str, args: Iterable["Node"], shape: Iterable[Expr], dtype: str, attr: Any = None) -> "Node":
        shape = tuple(shape)
        node, _ = cls._intern(op, tuple(args), attr, dtype, shape)
        node.shape = shape
        return node

    def with_args(self, args: Iterable["Node"]) -> "Node":
        return Node.make(self.op, args, self.shape, self.dtype, self.attr)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Expr:
        return expr.product(self.shape)

    @property
    def is_empty(self) -> bool:
        return any(size is ZERO for size in self.shape)

    @property
    def constant(self) -> Any:
        """The number that every element is, if it is known at generation."""
        return self.attr.attr if self.op == "fill" and self.attr.op == "const" else None

    @property
    def mode(self) -> str:
        return str(self.attr.mode if self.op == "scatter" else self.attr)


def fill(value: Expr, shape: Shape = ()) -> Node:
    return Node.make("fill", (), shape, value.dtype, value)


def full(value: Any, dtype: str, shape: Shape = ()) -> Node:
    return fill(expr.const(value, dtype), shape)


def iota(size: Expr) -> Node:
    return Node.make("iota", (), (size,), "int64")


def shown(shape: Shape) -> tuple[int, ...]:
    return tuple(map(peek, shape))


ALWAYS = full(True, "bool")
