"""Tensors as one of opgen's array libraries."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import _empty_strided_cpu, _empty_strided_cuda  # type: ignore[attr-defined]

from opgen import dtypes
from opgen.graph.arguments import Layout
from opgen.graph.views import Order
from opgen.runtime.base import Runtime
from opgen.runtime.cuda import cuda_runtime
from opgen.runtime.host import host_runtime
from opgen.runtime.libraries import Allocator, Detour, Library, Picker, make_layout

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in dtypes.ALL}
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether kernels can read the tensor as it is. Subclasses and wrappers go through the dispatcher."""
    return _read(tensor)[2] is not None


def _read(tensor: torch.Tensor) -> tuple[Any, int, Hashable]:
    if type(tensor) not in _PLAIN:
        return tensor, 0, None
    try:
        address, shape, strides = tensor.data_ptr(), tensor.shape, None if tensor.is_contiguous() else tensor.stride()
    except RuntimeError:
        return tensor, 0, None
    # Meta, functional and zero tensors have no address, and nor has one whose storage was freed.
    if tensor.is_neg() or (not address and (tensor.numel() or tensor.is_meta or torch._is_functional_tensor(tensor))):
        return tensor, 0, None
    return tensor, address, (tensor.dtype, shape, strides, address & 15, tensor.device, tensor.requires_grad)


def _strides(shape: tuple[int, ...], order: Order) -> tuple[int, ...]:
    strides, run = list(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = run
        run *= shape[axis] or 1
    return tuple(strides)


class PyTorch(Library):
    reserves_memory_for_graphs = True

    read = staticmethod(_read)  # type: ignore[assignment]

    def layout(self, array: torch.Tensor) -> Layout:
        if not has_memory(array) or array.device.type not in ("cpu", "cuda"):
            given = f"{type(array).__name__} ({array.layout}, {array.device})"
            raise TypeError(f"must be a dense CPU or CUDA tensor with memory, not a {given}")
        return make_layout(dtype_name(array), array.shape, array.stride(), array.data_ptr())

    def dtype(self, array: torch.Tensor) -> str:
        return dtype_name(array)

    def runtime(self, array: torch.Tensor) -> Runtime:
        return cuda_runtime(array.get_device()) if array.is_cuda else host_runtime()

    def allocator(self, like: torch.Tensor, dtype: str, order: Order) -> Allocator:
        element, device = DTYPES[dtype], like.device
        if like.is_cuda and torch.cuda.device_count() > 1:
            return lambda shape: functools.partial(
                torch.empty_strided, shape, _strides(shape, order), dtype=element, device=device
            )
        # What PyTorch's own compiler allocates with: the same allocator as `torch.empty`, at half the cost.
        # It takes no device.
        new = _empty_strided_cuda if like.is_cuda else _empty_strided_cpu
        return lambda shape: functools.partial(new, shape, _strides(shape, order), element)

    def address_getter(self, like: torch.Tensor) -> Callable[[Any], int]:
        return torch.Tensor.data_ptr

    def unique(self, array: torch.Tensor) -> tuple[Any, Any]:
        return array.unique(return_inverse=True)  # type: ignore[no-any-return]

    def stream_getter(self, like: torch.Tensor) -> Callable[[], int]:
        return functools.partial(torch._C._cuda_getCurrentRawStream, like.get_device()) if like.is_cuda else int

    def finisher(self, like: torch.Tensor, pick: Picker, written: Sequence[int]) -> Picker:
        def finish(arrays: list[Any]) -> Sequence[Any]:
            # So that autograd notices if it had saved one of them.
            torch.autograd.graph.increment_version([arrays[at] for at in written])
            return pick(arrays)

        return finish if written else pick

    def detour(self, op: Any, arrays: Sequence[Any]) -> Detour | None:
        from opgen.torch.eager import detour

        return detour(op, arrays)
