"""The checks on a call's values, which each form of call needs once."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opgen.errors import did_you_mean
from opgen.graph.arguments import Layout, leaves_of, members
from opgen.runtime.base import Runtime
from opgen.runtime.keys import Key, has_members, is_its_own_key
from opgen.runtime.libraries import Library, library_of
from opgen.spec.model import ArrayType, Choice, Parameter, ScalarType
from opgen.tasks import SCALE, label_of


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
    if is_its_own_key(value) and value in choice.values:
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
        is_list = has_members(value)
        if parameter is not None:
            is_omitted = value is None and not parameter.required and parameter.python_default is None
            if not is_omitted and is_list != getattr(parameter.type, "is_list", False):
                expected = (
                    "a list" if not is_list else "an array" if isinstance(parameter.type, ArrayType) else "one value"
                )
                if getattr(parameter.type, "is_rows", False):
                    expected = "`opgen.Rows`, or a pair of indices and their values"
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
