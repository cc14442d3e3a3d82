"""The bags of several tables, packed for one launch."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# 2-D indices; or indices and offsets, and perhaps sample weights.
Bags = Tensor | tuple[Tensor, Tensor] | tuple[Tensor, Tensor | None, Tensor | None]


class Batch(NamedTuple):
    indices: Tensor
    offsets: Tensor  # a line for each table, which counts from that table's first entry
    counts: tuple[int, ...]  # of each table's entries
    weights: Tensor | None

    @property
    def first_entries(self) -> Tensor:
        return _on_device(tuple(itertools.accumulate(self.counts[:-1], initial=0)), self.indices.device)


@functools.lru_cache(64)
def _on_device(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(numbers, device="cpu").to(device, non_blocking=True)


@functools.lru_cache(64)
def _even_offsets(bags: int, length: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.arange(bags, device=device) * length


def _parts(number: int, bags: Bags) -> tuple[Tensor, Tensor, Tensor | None]:
    indices, offsets, weights = (bags, None, None) if isinstance(bags, Tensor) else (*bags, None, None)[:3]
    if not isinstance(indices, Tensor) or indices.ndim != (2 if offsets is None else 1):
        raise ValueError(f"table {number}: give 1-D indices with offsets, or 2-D indices alone")
    if weights is not None and (weights.shape != indices.shape or weights.requires_grad):
        raise ValueError(f"table {number}: sample weights need the shape of the indices, and can have no gradient")
    if offsets is None:
        return indices.reshape(-1), _even_offsets(*indices.shape, indices.device), weights
    return indices, offsets, weights


def _all_weights(weights: Sequence[Tensor | None], indices: Sequence[Tensor]) -> Tensor | None:
    if all(each is None for each in weights):
        return None
    pairs = zip(weights, indices, strict=True)
    return torch.cat([torch.ones(len(at), device=at.device) if w is None else w.reshape(-1).float() for w, at in pairs])


def packed(bags: Sequence[Bags], tables: Sequence[int]) -> Batch:
    """Always a copy, since the step comes later and the caller may reuse its buffers by then."""
    indices, offsets, weights = zip(*[_parts(number, bags[number]) for number in tables], strict=True)
    try:
        all_indices, all_offsets = torch.cat(indices), torch.stack(offsets)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"every table needs the same number of bags, on one device ({error})") from None
    if all_offsets.ndim != 2 or any(e.is_floating_point() or e.dtype is torch.bool for e in (all_indices, all_offsets)):
        raise TypeError("indices and offsets must be integers, and offsets 1-D")
    return Batch(all_indices, all_offsets, tuple(map(Tensor.numel, indices)), _all_weights(weights, indices))


def padded(batch: Batch, bags: int) -> Batch:
    """With empty bags at the end."""
    if not (missing := bags - batch.offsets.shape[1]):
        return batch
    ends = _on_device(batch.counts, batch.offsets.device)[:, None].expand(-1, missing)
    return batch._replace(offsets=torch.cat([batch.offsets, ends], 1))


def joined(batches: Sequence[Batch]) -> Batch:
    """One batch in which each table appears once for each of `batches`."""
    if len(batches) == 1:
        return batches[0]
    bags = max(each.offsets.shape[1] for each in batches)
    indices, offsets, counts, weights = zip(*(padded(each, bags) for each in batches), strict=True)
    return Batch(torch.cat(indices), torch.cat(offsets), sum(counts, ()), _all_weights(weights, indices))


def lengthened(tensor: Tensor, length: int) -> Tensor:
    """With zeros at the end of the first axis."""
    missing = length - len(tensor)
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor
