"""Drop-ins for PyTorch's embedding modules. Constructors and state are inherited, so they cannot drift."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from opgen.ops import embedding, embedding_bag
from opgen.runtime import faults
from opgen.torch.sparse import with_sparse_gradient


def _lookup_of(module: nn.Embedding | nn.EmbeddingBag, op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`op`, with the module's `max_norm` and `sparse` if it has them."""
    return op if module.max_norm is None and not module.sparse else functools.partial(_with_options, module, op)


def _with_options(
    module: nn.Embedding | nn.EmbeddingBag, op: Callable[..., Tensor], weight: Tensor, **arguments: Any
) -> Tensor:
    if module.max_norm is not None:
        # A bad index must be refused before the table changes, and must never reach PyTorch's kernel.
        with torch.no_grad():
            op(weight[:, :1], **arguments)
            if not torch.compiler.is_compiling() and faults.state.deferring:
                faults.settle()
            rows = arguments["indices"].long().clamp(0, len(weight) - 1)
            torch.embedding_renorm_(weight.detach(), rows.contiguous(), module.max_norm, module.norm_type)
    if module.sparse and weight.requires_grad and torch.is_grad_enabled():
        return with_sparse_gradient(op, weight, arguments)  # type: ignore[no-any-return]
    return op(weight, **arguments)


class Embedding(nn.Embedding):
    """`torch.nn.Embedding` on opgen's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:
            return super().forward(input)
        return _lookup_of(self, embedding)(
            self.weight, indices=input, padding_idx=self.padding_idx, scale_grad_by_freq=self.scale_grad_by_freq
        )


class EmbeddingBag(nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag` on opgen's kernels."""

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if self.sparse and self.mode == "max":
            raise ValueError("mode='max' does not support sparse=True")
        includes_last = self.include_last_offset
        if input.is_nested:
            input, offsets, includes_last = input.values(), input.offsets(), True  # type: ignore[attr-defined]
            per_sample_weights = None if per_sample_weights is None else per_sample_weights.values()
        return _lookup_of(self, embedding_bag)(
            self.weight,
            indices=input,
            offsets=offsets,
            per_sample_weights=per_sample_weights,
            mode=self.mode,
            include_last_offset=includes_last,
            padding_idx=self.padding_idx,
            scale_grad_by_freq=self.scale_grad_by_freq,
        )


_REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {nn.Embedding: Embedding, nn.EmbeddingBag: EmbeddingBag}


@functools.cache
def _accelerated_class(kind: Any) -> type[nn.Module]:
    base = next(base for base in _REPLACEMENTS if issubclass(kind, base))
    if kind is base:
        return _REPLACEMENTS[base]

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        # Pickle could not find a class that is made at run time by its name.
        return _new_accelerated, (kind,), module.__getstate__()

    return type(kind.__name__, (kind, _REPLACEMENTS[base]), {"__reduce_ex__": reduce, "__module__": kind.__module__})


def _new_accelerated(kind: Any) -> nn.Module:
    return object.__new__(_accelerated_class(kind))


def accelerate[M: nn.Module](model: M) -> M:
    """Moves the model's `nn.Embedding` and `nn.EmbeddingBag` modules onto opgen's kernels, in place.

    Only their class changes, so parameters, tied weights, hooks and optimizers stay as they are. A module
    whose class or instance has another `forward` is left alone.
    """
    forwards = {base.forward for base in _REPLACEMENTS}
    for module in model.modules():
        kind: Any = type(module)
        is_plain = kind.forward in forwards and "forward" not in vars(module)
        # PyTorch manages the class of a parametrized module itself.
        if is_plain and isinstance(module, tuple(_REPLACEMENTS)) and not nn.utils.parametrize.is_parametrized(module):
            module.__class__ = _accelerated_class(kind)
    return model
