"""Reading a call's values into a key, which happens on every call."""

import numbers
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from opgen.graph.arguments import Layout
from opgen.runtime.libraries import library_of

type Key = tuple[Any, ...]

# What a value adds to the key: itself, only its type, its members, or what its library's reader gives.
_ITSELF, _TYPE, _MEMBERS = object(), object(), object()


_readers: dict[type, Any] = {}


def _reader(kind: type) -> Any:
    if kind not in _readers:
        if library := library_of(kind):
            _readers[kind] = library.read
        elif issubclass(kind, Layout | numbers.Integral | str | np.bool_ | type(None)):
            _readers[kind] = _ITSELF
        else:
            _readers[kind] = _MEMBERS if issubclass(kind, list | tuple) else _TYPE
    return _readers[kind]


def read(values: Iterable[Any], key: list[Any], data: list[Any], arrays: list[Any]) -> None:
    """Gives each leaf one slot in `data`: an array's address, or else the value itself.

    The key gets a pair for each leaf, its type and its details, and one for each list, its length and None.
    """
    for value in values:
        kind = type(value)
        try:
            reader = _readers[kind]
        except KeyError:
            reader = _reader(kind)
        if reader is _ITSELF:
            key += kind, value
        elif reader is _TYPE:
            key += kind, None
        elif reader is _MEMBERS:
            key += len(value), None
            read(value, key, data, arrays)
            continue
        else:
            array, value, details = reader(value)
            key += kind, details
            arrays.append(array)
        data.append(value)


def without_sizes(key: Key) -> Hashable:
    """What is left of a key without its integers and choices, and without the sizes of plain contiguous arrays."""
    layouts = [
        each if each[2] is not None or 0 in each[1] else (each[0], len(each[1]), each[3:])
        for each in key[1::2]
        if isinstance(each, tuple)
    ]
    return key[::2], *layouts


def reading(values: Iterable[Any]) -> tuple[Key, list[Any], list[Any]]:
    """The key, data and arrays that `read` gives."""
    parts: list[Any] = []
    data: list[Any] = []
    arrays: list[Any] = []
    read(values, parts, data, arrays)
    return tuple(parts), data, arrays


def is_its_own_key(value: Any) -> bool:
    return _reader(type(value)) is _ITSELF


def has_members(value: Any) -> bool:
    return _reader(type(value)) is _MEMBERS
