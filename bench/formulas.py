"""What a PyTorch user would write in place of the ops that it has no function for."""

import torch
import torch.nn.functional as F
from torch import Tensor


def bag_of_each(offsets: Tensor, count: int) -> Tensor:
    return torch.bucketize(torch.arange(count, device=offsets.device), offsets, right=True) - 1


def summed_into(rows: int, at: Tensor, values: Tensor) -> Tensor:
    return values.new_zeros(rows, *values.shape[1:]).index_add(0, at, values)


def softmax_by(rows: int, at: Tensor, scores: Tensor) -> Tensor:
    spread = at.view(-1, *[1] * (scores.ndim - 1)).expand_as(scores)
    top = scores.new_zeros(rows, *scores.shape[1:]).scatter_reduce(
        0, spread, scores.detach(), "amax", include_self=False
    )
    e = (scores - top.index_select(0, at)).exp()
    return e / summed_into(rows, at, e).index_select(0, at)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return F.rms_norm(total, weight.shape, weight, 1e-5), total


def embedding_layer_norm(tokens: Tensor, positions: Tensor, at: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(F.embedding(at, tokens) + positions[: at.shape[-1]], weight.shape, weight, bias)


def message_passing(x: Tensor, sources: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return summed_into(len(x), targets, x.index_select(0, sources) * weights[:, None])


def softmax_bag(weight: Tensor, at: Tensor, offsets: Tensor, scores: Tensor) -> Tensor:
    shares = softmax_by(len(offsets), bag_of_each(offsets, len(at)), scores)
    return F.embedding_bag(at, weight, offsets, mode="sum", per_sample_weights=shares)


def quantized_bag(table: Tensor, scale: Tensor, bias: Tensor, at: Tensor, offsets: Tensor) -> Tensor:
    rows = table.index_select(0, at) * scale.index_select(0, at)[:, None] + bias.index_select(0, at)[:, None]
    return summed_into(len(offsets), bag_of_each(offsets, len(at)), rows)


def adamw_step(param: Tensor, grad: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The tenth step."""
    m.mul_(0.9).add_(grad, alpha=0.1)
    v.mul_(0.999).addcmul_(grad, grad, value=0.001)
    return param.mul_(1 - 1e-5).addcdiv_(m, (v / (1 - 0.999**10)).sqrt_().add_(1e-8), value=-1e-3 / (1 - 0.9**10)), m, v


def bilinear_sample(image: Tensor, points: Tensor) -> Tensor:
    height, width, _ = image.shape
    grid = torch.stack([points[:, 0] * (2 / (width - 1)), points[:, 1] * (2 / (height - 1))], 1) - 1
    return F.grid_sample(image.permute(2, 0, 1)[None], grid[None, None], align_corners=True)[0, :, 0].T


def fake_quant(x: Tensor, scale: Tensor) -> Tensor:
    q = (x / scale).clamp(-128, 127)
    return (q + (q.round() - q).detach()) * scale


def fm_score(factors: Tensor, linear: Tensor, bias: Tensor, features: Tensor) -> Tensor:
    v = F.embedding(features, factors)
    return bias + F.embedding(features, linear[:, None]).sum((1, 2)) + 0.5 * (v.sum(1) ** 2 - (v**2).sum(1)).sum(-1)


def focal_loss(logits: Tensor, labels: Tensor) -> Tensor:
    target = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    z = torch.where(target, logits, -logits)
    return (torch.where(target, 0.25, 0.75) * (-2 * F.softplus(z)).exp() * F.softplus(-z)).sum() / len(labels)


def gat_aggregate(h: Tensor, a_src: Tensor, a_dst: Tensor, src: Tensor, dst: Tensor) -> Tensor:
    scores = (h * a_src).sum(-1).index_select(0, src) + (h * a_dst).sum(-1).index_select(0, dst)
    attention = softmax_by(len(h), dst, F.leaky_relu(scores, 0.2))
    return summed_into(len(h), dst, attention[:, :, None] * h.index_select(0, src))


def heat_step(u: Tensor) -> Tensor:
    return u + 0.1 * (u.roll(1, -2) + u.roll(-1, -2) + u.roll(1, -1) + u.roll(-1, -1) - 4 * u)


def rope(x: Tensor, positions: Tensor) -> Tensor:
    size = x.shape[-1]
    angle = positions[:, None, None] * 10000.0 ** (-torch.arange(0, size, 2, device=x.device) / size)
    cos, sin, even, odd = angle.cos().to(x.dtype), angle.sin().to(x.dtype), x[..., 0::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def spring_forces(pos: Tensor, edges: Tensor, rest: Tensor) -> tuple[Tensor, Tensor]:
    i, j = edges.T
    d = pos.index_select(0, j) - pos.index_select(0, i)
    length = (d * d).sum(1).clamp(min=1e-24).sqrt()
    f = ((length - rest) / length)[:, None] * d
    return summed_into(len(pos), i, f) - summed_into(len(pos), j, f), 0.5 * ((length - rest) ** 2).sum()
