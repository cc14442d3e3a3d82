"""Arrays of any other library that speaks DLPack, such as JAX. They are viewed through NumPy or CuPy."""

import importlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opgen.graph.arguments import Layout
from opgen.graph.views import Order
from opgen.runtime import nvrtc
from opgen.runtime.base import Runtime
from opgen.runtime.libraries import Allocator, Library, Picker, library_of

_CPU, _CUDA = 1, 2


@dataclass(slots=True)
class _Viewed:
    original: Any
    view: Any
    library: Library

    def __dlpack__(self) -> None:
        """Marks this as one of `DLPack`'s arrays."""


def _view(array: Any) -> Any:
    kind, ordinal = array.__dlpack_device__()
    if kind == _CPU:
        # NumPy's DLPack does not know bfloat16.
        return np.asarray(array) if "bfloat16" in str(array.dtype) else np.from_dlpack(array)
    if kind != _CUDA:
        raise TypeError(f"opgen runs on the CPU and on CUDA, not on DLPack's device type {kind}")
    nvrtc.version()
    cupy = importlib.import_module("cupy")
    with cupy.cuda.Device(ordinal):
        return cupy.from_dlpack(array)


class DLPack(Library):
    def name(self, array: _Viewed) -> str:
        return type(array.original).__module__.partition(".")[0].removesuffix("lib")

    def read(self, array: Any) -> tuple[Any, int, Hashable]:
        view = _view(array)
        library = library_of(type(view))
        assert library is not None
        view, address, key = library.read(view)
        return _Viewed(array, view, library), address, (*key, library)  # type: ignore[misc]

    def layout(self, array: _Viewed) -> Layout:
        return array.library.layout(array.view)

    def dtype(self, array: Any) -> str:
        return str(array.dtype).rpartition(".")[2]

    def runtime(self, array: _Viewed) -> Runtime:
        return array.library.runtime(array.view)

    def allocator(self, like: _Viewed, dtype: str, order: Order) -> Allocator:
        return like.library.allocator(like.view, dtype, order)

    def address_getter(self, like: _Viewed) -> Callable[[Any], int]:
        return like.library.address_getter(like.view)

    def stream_getter(self, like: _Viewed) -> Callable[[], int]:
        return like.library.stream_getter(like.view)

    def is_writable(self, array: _Viewed) -> bool:
        # DLPack does not say whether the owner counts on its arrays never changing, as JAX does.
        return False

    def finisher(self, like: _Viewed, pick: Picker, written: Sequence[int]) -> Picker:
        if not hasattr(like.original, "__array_namespace__"):
            raise TypeError(f"{self.name(like)} arrays have no `__array_namespace__`, which results need")
        namespace, runtime = like.original.__array_namespace__(), self.runtime(like)

        def finish(arrays: list[Any]) -> Sequence[Any]:
            # The owner may reuse an input's memory, on a stream of its own, as soon as the call returns.
            runtime.synchronize()
            device = arrays[0].original.device
            return [
                namespace.asarray(each, device=device) if isinstance(each, np.ndarray) else namespace.from_dlpack(each)
                for each in pick(arrays)
            ]

        return finish
