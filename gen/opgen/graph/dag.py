"""Immutable nodes that exist once each, so that equal formulas are the same object."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self
from weakref import WeakValueDictionary


class Interned:
    __slots__ = ("__weakref__", "args", "attr", "digest", "dtype", "op")
    _existing: ClassVar[WeakValueDictionary[Any, Any]] = WeakValueDictionary()
    requests: ClassVar[list[int]] = [0]  # how many nodes have been asked for, as a measure of work

    op: str
    args: tuple[Self, ...]
    attr: Any
    dtype: str
    digest: int  # the same in every process, so that orderings and hence kernel texts are too

    @classmethod
    def _intern(cls, op: str, args: tuple[Self, ...], attr: Any, dtype: str, *more: Any) -> tuple[Self, bool]:
        """The node, and whether it is new."""
        cls.requests[0] += 1
        # By text, since -0.0 equals 0.0 and NaN does not equal itself.
        key = (cls, op, args, repr(attr) if isinstance(attr, float) else attr, dtype, more)
        if (node := cls._existing.get(key)) is not None:
            return node, False
        node = cls._existing[key] = object.__new__(cls)
        node.op, node.args, node.attr, node.dtype = op, args, attr, dtype
        node.digest = zlib.crc32(repr((op, args, attr, dtype, more)).encode())
        return node, True

    def __repr__(self) -> str:
        return f"<{self.op} {self.digest:08x}>"


def walk[N: Interned](roots: Iterable[N], stop: Callable[[N], bool] = lambda node: False) -> list[N]:
    """Every node under `roots` once, operands first. Nodes that `stop` picks are not entered."""
    order: list[N] = []
    seen: set[N] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, operands_done = pending.pop()
        if operands_done:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            if not stop(node):
                pending += [(arg, False) for arg in reversed(node.args)]
    return order
