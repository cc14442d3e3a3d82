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
        rows, width = ctx.table.shape
        indices, padding_idx = saved["indices"].long(), saved["padding_idx"]
        # The gradient of a compact table: the distinct rows, and a last one for whatever is left out.
        is_left_out = (
            (indices < 0) | (indices >= rows) | (indices == (-1 if padding_idx is None else padding_idx % rows))
        )
        keys = torch.cat([indices.masked_fill(is_left_out, rows).reshape(-1), indices.new_full((1,), rows)])
        distinct, positions = keys.unique(return_inverse=True)
        saved |= {
            "weight": ctx.table._replace(shape=(len(distinct), width)),
            "indices": positions[:-1].view(indices.shape),
            "padding_idx": None if padding_idx is None else -1,
        }
        sums = api.backward(ctx.op, saved, dy, wrt=["weight"])["weight"]
        gradient = torch.sparse_coo_tensor(
            distinct[None, :-1], sums[:-1], (rows, width), check_invariants=False, is_coalesced=True
        )
        return dy, gradient, None, None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def with_sparse_gradient(op: Callable[..., Any], weight: Tensor, arguments: dict[str, Any]) -> Any:
    return _SparseGradient.apply(op(weight.detach(), **arguments), weight, op, arguments)  # type: ignore[no-untyped-call]
