"""Reading a call's values: quickly into a key on every call, and with full checks on a new key."""

import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opgen.errors import did_you_mean
from opgen.graph.arguments import Layout, leaves_of, members
from opgen.runtime.base import Runtime
from opgen.runtime.libraries import Library, library_of
from opgen.spec.model import ArrayType, Choice, Parameter, ScalarType
from opgen.tasks import SCALE, label_of

Key = tuple[Any, ...]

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


@dataclass
class Signature:
    """A call's checked arguments, and where `read` puts each leaf."""

    arguments: dict[str, Any] = field(default_factory=dict)
    slots: dict[str, int] = field(default_factory=dict)
    array_slots: dict[str, int] = field(default_factory=dict)
    # All that generation depends on without a guard.
    structure: list[Any] = field(default_factory=list)

    def resizer(self, key: Key, parameters: Mapping[str, Parameter]) -> Callable[[Key], dict[str, Any]]:
        """Gives the leaves of any call that differs from this one, whose key is `key`, in sizes and integers alone."""
        leaves = leaves_of(self.arguments)
        places = dict(
            zip(self.slots, (at + 1 for at in range(0, len(key), 2) if type(key[at]) is not int), strict=True)
        )
        arrays = [(leaf, places[leaf], type(old), *old) for leaf, old in leaves.items() if isinstance(old, Layout)]
        integers = [
            (leaf, places[leaf], type(old).__name__)
            for leaf, old in leaves.items()
            if isinstance(old, int) and isinstance(parameters[leaf.partition("[")[0]].type, ScalarType)
        ]

        def resized(key: Key) -> dict[str, Any]:
            new = leaves.copy()
            for leaf, at, kind, dtype, _, strides, alignment in arrays:
                new[leaf] = kind(dtype, tuple(key[at][1]), strides, alignment)
            for leaf, at, element in integers:
                new[leaf] = _scalar(leaf, element, key[at])
            return new

        return resized


def is_array(value: Any) -> bool:
    return library_of(type(value)) is not None


def _kind_of(value: Any) -> str:
    name = "array" if is_array(value) else type(value).__name__
    return "None" if value is None else f"{'an' if name[0] in 'aeio' else 'a'} {name}"


def _scalar(label: str, element: str, value: Any) -> Any:
    if element == "float" and (isinstance(value, numbers.Real) or type(value).__name__ == "bfloat16"):
        return float(value)
    if element == "bool" and isinstance(value, bool | np.bool_):
        return bool(value)
    if element == "int" and isinstance(value, numbers.Integral) and not isinstance(value, bool):
        if not -(2**63) <= int(value) < 2**63:
            raise ValueError(f"{label} is {value}, which does not fit in 64 bits")
        return int(value)
    raise TypeError(f"{label} must be {'an' if element == 'int' else 'a'} {element}, not {_kind_of(value)}")


def _choice(label: str, choice: Choice, value: Any) -> Any:
    # A float is not part of the key, so it could not tell one choice from another.
    if _reader(type(value)) is _ITSELF and value in choice.values:
        return choice.values[choice.values.index(value)]
    hint = did_you_mean(value, map(str, choice.values)) if isinstance(value, str) else ""
    raise ValueError(f"{label} must be one of {', '.join(map(repr, choice.values))}, not {value!r}{hint}")


def _layout(label: str, value: Any) -> Layout:
    if isinstance(value, Layout):
        return value
    if (library := library_of(type(value))) is None:
        advice = "; a single number is an array of shape ()" * isinstance(value, numbers.Real)
        raise TypeError(f"{label} must be an array, not {_kind_of(value)}{advice}")
    try:
        return library.layout(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{label} {error}") from None


def check(parameters: Mapping[str, Parameter], named: Mapping[str, Any], arrays: Sequence[Any]) -> Signature:
    """`arrays` is from `read`. Names that are not parameters hold arrays, lists of them, or a scale."""
    signature = Signature()
    for name, value in named.items():
        parameter = parameters.get(name)
        is_list = _reader(type(value)) is _MEMBERS
        if parameter is not None:
            is_omitted = value is None and not parameter.required and parameter.python_default is None
            if not is_omitted and is_list != getattr(parameter.type, "is_list", False):
                expected = (
                    "a list" if not is_list else "an array" if isinstance(parameter.type, ArrayType) else "one value"
                )
                raise TypeError(f"{name} must be {expected}, not {_kind_of(value)}")
        checked = []
        for leaf, member in members(name, list(value) if is_list else value):
            signature.slots[leaf] = len(signature.slots)
            if is_array(member):
                signature.array_slots[leaf] = len(signature.array_slots)
                member = arrays[signature.array_slots[leaf]]
            checked.append(_checked(leaf, parameter, member, is_list))
            signature.structure += leaf, _structure(checked[-1], parameter)
        signature.arguments[name] = checked if is_list else checked[0]
    return signature


def _checked(leaf: str, parameter: Parameter | None, value: Any, in_list: bool) -> Any:
    if parameter is None:
        if value is None:
            return None
        return _scalar("scale", "float", value) if leaf == SCALE else _layout(label_of(leaf), value)
    if isinstance(parameter.type, Choice):
        return _choice(leaf, parameter.type, value)
    if value is None and not (in_list or parameter.required) and parameter.python_default is None:
        return None
    if isinstance(parameter.type, ScalarType):
        return _scalar(leaf, parameter.type.element, value)
    return _layout(leaf, value)


def _structure(value: Any, parameter: Parameter | None) -> Any:
    if isinstance(value, Layout):
        return type(value), value.dtype, len(value.shape), value.strides is None, value.alignment
    return value if parameter and isinstance(parameter.type, Choice) else type(value)


def common_home(signature: Signature, arrays: Sequence[Any]) -> tuple[Library, Runtime]:
    """The library and device that all of a call's arrays share."""
    homes: dict[tuple[Library, Runtime, str], str] = {}
    for leaf, slot in signature.array_slots.items():
        library = library_of(type(arrays[slot]))
        assert library is not None
        homes.setdefault((library, library.runtime(arrays[slot]), library.name(arrays[slot])), label_of(leaf))
    if not homes:
        raise ValueError("at least one array is needed, to tell where to run")
    if len(homes) > 1:
        (first, first_leaf), (second, second_leaf) = [(home[2], leaf) for home, leaf in homes.items()][:2]
        if first == second:
            raise ValueError(f"{first_leaf} and {second_leaf} are on different devices")
        raise TypeError(f"{first_leaf} is a {first} array, but {second_leaf} is a {second} array")
    return next(iter(homes))[:2]
