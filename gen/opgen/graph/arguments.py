"""A call's arguments, reduced to what generating and launching kernels depends on."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple


class Layout(NamedTuple):
    """An array without its contents."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # in elements; None is contiguous
    alignment: int = 16  # of the first element, in bytes

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Standin(Layout):
    """Takes the place of an array whose contents the backward pass does not need."""


class Source(NamedTuple):
    """Where in the arguments a symbol's value is."""

    leaf: str
    field: Literal["value", "shape", "strides"]
    axis: int = 0


# By parameter name: a Layout, a number, a choice, None, or a list of Layouts or numbers.
type Arguments = Mapping[str, Any]


def members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The leaves of one value: a list's members are named like `xs[0]`."""
    if isinstance(value, list):
        yield from ((f"{name}[{position}]", member) for position, member in enumerate(value))
    else:
        yield name, value


def leaves_of(named: Mapping[str, Any]) -> dict[str, Any]:
    return {leaf: member for name, value in named.items() for leaf, member in members(name, value)}


def regrouped(flat: Iterator[Any], likes: Iterable[Any]) -> list[Any]:
    """Leaves back in lists, where `likes` has lists."""
    return [[next(flat) for _ in like] if isinstance(like, list) else next(flat) for like in likes]
