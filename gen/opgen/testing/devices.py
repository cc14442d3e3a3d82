"""Moves test inputs to where kernels run, and results back."""

import ctypes
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from opgen.errors import SetupError
from opgen.runtime import cuda, host, nvrtc


def map_arrays(function: Callable[[Any], Any], value: Any, kind: type = np.ndarray) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {name: map_arrays(function, each, kind) for name, each in value.items()}
    if isinstance(value, list | tuple):
        members = [map_arrays(function, each, kind) for each in value]
        return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
    return value


class Host:
    name = "host"
    xp: Any = np

    def __init__(self) -> None:
        host.find_compiler()

    def put(self, value: Any) -> Any:
        return value

    def get(self, value: Any) -> Any:
        return value


class Gpu(Host):
    name = "gpu"

    def __init__(self) -> None:
        nvrtc.version()
        cuda.device_count()
        self.xp = importlib.import_module("cupy")

    def put(self, value: Any) -> Any:
        return map_arrays(self._with_same_layout, value)

    def get(self, value: Any) -> Any:
        return map_arrays(lambda array: array.get(), value, self.xp.ndarray)

    def _with_same_layout(self, array: Any) -> Any:
        if not array.size:
            return self.xp.empty(array.shape, array.dtype)
        low, high = np.lib.array_utils.byte_bounds(array)
        shift = low % 16
        memory = self.xp.empty(shift + high - low, np.uint8)
        memory[shift:].set(np.frombuffer(ctypes.string_at(low, high - low), np.uint8))
        start = memory.data + (shift + array.ctypes.data - low)
        return self.xp.ndarray(array.shape, array.dtype, start, array.strides)


def choose_devices(name: str | None) -> list[Host]:
    """The one named, or all that work here."""
    kinds = [kind for kind in (Host, Gpu) if name in (None, kind.name)]
    if not kinds:
        raise ValueError(f"device must be 'host' or 'gpu', not {name!r}")
    found, errors = [], []
    for kind in kinds:
        try:
            found.append(kind())
        except SetupError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    return found
