"""Array libraries: how to read an array's layout and address, and how to make another like it."""

import functools
import importlib
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from opgen import dtypes
from opgen.graph.arguments import Layout
from opgen.graph.views import Order, inverse_order, permuted
from opgen.runtime.base import Runtime
from opgen.runtime.cuda import cuda_runtime
from opgen.runtime.host import host_runtime

# Takes a shape, and gives a function that makes such arrays.
type Allocator = Callable[[tuple[int, ...]], Callable[[], Any]]
type Picker = Callable[[list[Any]], Sequence[Any]]
# Takes a call's values, its route, and the data and arrays that were read from them. Gives what the call returns,
# or None to let it go straight to its kernels.
type Detour = Callable[[Sequence[Any], Any, list[Any], list[Any]], Any]


class Library(ABC):
    reserves_memory_for_graphs = False

    def name(self, array: Any) -> str:
        return type(self).__name__.strip("_")

    @abstractmethod
    def read(self, array: Any) -> tuple[Any, int, Hashable]:
        """The array to use, its address, and a key that settles all that the methods below give for it.

        This runs on every call. The key starts like a `Layout`: dtype, shape, and strides or None.
        """

    @abstractmethod
    def layout(self, array: Any) -> Layout: ...

    @abstractmethod
    def runtime(self, array: Any) -> Runtime: ...

    @abstractmethod
    def allocator(self, like: Any, dtype: str, order: Order) -> Allocator: ...

    @abstractmethod
    def address_getter(self, like: Any) -> Callable[[Any], int]:
        """For the arrays that `allocator` makes."""

    def dtype(self, array: Any) -> str:
        return _dtype_name(array.dtype)

    def stream_getter(self, like: Any) -> Callable[[], int]:
        return int

    def is_writable(self, array: Any) -> bool:
        return True

    def unique(self, array: Any) -> tuple[Any, Any]:
        """The distinct values in order, and each element's place among them."""
        return tuple(array.__array_namespace__().unique_inverse(array))

    def finisher(self, like: Any, pick: Picker, written: Sequence[int]) -> Picker:
        """`pick` takes a call's results from its arrays, of which the caller's at `written` were changed."""
        return pick

    def detour(self, op: Any, arrays: Sequence[Any]) -> Detour | None:
        """Lets a framework step into the plain calls of `op` on arrays like these, whatever their sizes."""
        return None


def picker(slots: Sequence[int]) -> Picker:
    """`itemgetter`, but always giving a sequence."""
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


@functools.cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype.name)


def make_layout(dtype: str, shape: Sequence[int], strides: Sequence[int], address: int) -> Layout:
    if dtype not in dtypes.ALL:
        raise TypeError(f"has the dtype {dtype}, which opgen does not support")
    if 0 in shape:
        return Layout(dtype, tuple(shape))
    is_contiguous = all(size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))
    return Layout(dtype, tuple(shape), None if is_contiguous else tuple(strides), math.gcd(address, 16))


def _strided_layout(array: Any, address: int) -> Layout:
    if any(each % array.itemsize for each in (address, *array.strides)) and array.dtype.name in dtypes.ALL:
        raise ValueError("has elements that are not aligned to their size; pass a copy")
    return make_layout(
        array.dtype.name, array.shape, [each // (array.itemsize or 1) for each in array.strides], address
    )


def _allocator(empty: Callable[..., Any], dtype: str, order: Order) -> Allocator:
    element, back = dtypes.NUMPY[dtype], inverse_order(order)
    if order:
        return lambda shape: lambda: empty(permuted(shape, order), element).transpose(back)
    return lambda shape: functools.partial(empty, shape, element)


class _NumPy(Library):
    def read(self, array: Any) -> tuple[Any, int, Hashable]:
        if not (array.flags.aligned and array.dtype.isnative):
            array = np.array(array, array.dtype.newbyteorder("="))
            array.flags.writeable = False
        address, flags = array.ctypes.data, array.flags
        strides = None if flags.c_contiguous else array.strides
        return array, address, (array.dtype, array.shape, strides, address & 15, flags.writeable)

    def layout(self, array: Any) -> Layout:
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError("is a masked array, whose mask opgen would ignore; pass `.filled()`")
        return _strided_layout(array, array.ctypes.data)

    def runtime(self, array: Any) -> Runtime:
        return host_runtime()

    def allocator(self, like: Any, dtype: str, order: Order) -> Allocator:
        return _allocator(np.empty, dtype, order)

    def address_getter(self, like: Any) -> Callable[[Any], int]:
        return operator.attrgetter("ctypes.data")

    def is_writable(self, array: Any) -> bool:
        return bool(array.flags.writeable)


class _CuPy(Library):
    def __init__(self) -> None:
        self.cupy = importlib.import_module("cupy")

    def read(self, array: Any) -> tuple[Any, int, Hashable]:
        memory = array.data
        address, strides = memory.ptr, None if array._c_contiguous else array.strides
        return array, address, (array.dtype, array.shape, strides, address & 15, memory.device_id)

    def layout(self, array: Any) -> Layout:
        return _strided_layout(array, array.data.ptr)

    def runtime(self, array: Any) -> Runtime:
        return cuda_runtime(array.data.device_id)

    def allocator(self, like: Any, dtype: str, order: Order) -> Allocator:
        return _allocator(self.cupy.ndarray, dtype, order)

    def address_getter(self, like: Any) -> Callable[[Any], int]:
        return operator.attrgetter("data.ptr")

    def unique(self, array: Any) -> tuple[Any, Any]:
        return self.cupy.unique(array, return_inverse=True)  # type: ignore[no-any-return]

    def stream_getter(self, like: Any) -> Callable[[], int]:
        current, device = self.cupy.cuda.get_current_stream, like.data.device_id
        return lambda: current(device).ptr


@functools.cache
def _imported(module: str, name: str) -> Library:
    return getattr(importlib.import_module(module), name)()  # type: ignore[no-any-return]


_BY_CLASS = {
    "numpy.ndarray": (__name__, "_NumPy"),
    "cupy.ndarray": (__name__, "_CuPy"),
    "torch.Tensor": ("opgen.torch.tensors", "PyTorch"),
}
_by_type: dict[type, Library | None] = {}


def library_of(kind: type) -> Library | None:
    """Looks at class names, so that no library is imported before one of its arrays arrives."""
    if kind not in _by_type:
        names = (f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__)
        found = next((_BY_CLASS[name] for name in names if name in _BY_CLASS), None)
        # NumPy's scalars have `__dlpack__` too, but stand for numbers and choices.
        if found is None and hasattr(kind, "__dlpack__") and not issubclass(kind, np.generic):
            found = "opgen.runtime.dlpack", "DLPack"
        _by_type[kind] = found and _imported(*found)
    return _by_type[kind]
