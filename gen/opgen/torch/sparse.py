"""A table's gradient as a sparse tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opgen import api
from opgen.op import standin


class _SparseGradient(torch.autograd.Function):
    """Passes on `y`, which was computed from the detached table, and adds the table to its history."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, weight: Tensor, op: Callable[..., Any], arguments: dict[str, Any]) -> Tensor:
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        ctx.save_for_backward(*tensors.values())
        ctx.mark_dirty(y)
        ctx.op, ctx.table, ctx.names = op, standin(weight), list(tensors)
        ctx.options = {name: value for name, value in arguments.items() if name not in tensors}
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved = dict(zip(ctx.names, ctx.saved_tensors, strict=True)) | ctx.options
        rows, sums = api.backward(ctx.op, saved | {"weight": ctx.table}, dy, wrt=["weight"], sparse=["weight"])[
            "weight"
        ]
        gradient = torch.sparse_coo_tensor(rows[None], sums, ctx.table.shape, check_invariants=False, is_coalesced=True)
        return dy, gradient, None, None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def with_sparse_gradient(op: Callable[..., Any], weight: Tensor, arguments: dict[str, Any]) -> Any:
    return _SparseGradient.apply(op(weight.detach(), **arguments), weight, op, arguments)
