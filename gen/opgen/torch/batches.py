"""The bags of several tables, packed for one launch."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# 2-D indices; or indices and offsets, and perhaps sample weights.
type Bags = Tensor | tuple[Tensor, Tensor] | tuple[Tensor, Tensor | None, Tensor | None]


class Batch(NamedTuple):
    indices: Tensor
    # A line for each table, which counts from that table's first entry; or the one length of all bags.
    starts: Tensor | int
    counts: tuple[int, ...]  # of each table's entries
    weights: Tensor | None

    @property
    def bags(self) -> int:
        return self.counts[0] // self.starts if isinstance(self.starts, int) else self.starts.shape[1]

    @property
    def offsets(self) -> Tensor:
        if isinstance(self.starts, int):
            return _even_offsets(self.indices.device, self.bags, self.starts).expand(len(self.counts), -1)
        return self.starts

    @property
    def arguments(self) -> tuple[Tensor | None, Tensor | None, Tensor | None, int | None]:
        """Those of `table_bags`: offsets, first entries, sample weights and length."""
        if isinstance(self.starts, int):
            return None, None, self.weights, self.starts
        first_entries = _on_device(self.indices.device, tuple(itertools.accumulate(self.counts[:-1], initial=0)))
        return self.starts, first_entries, self.weights, None


def _cached_on_device(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For functions whose first argument is a device. A result is ready only for the stream that made it."""

    @functools.lru_cache(64)
    def for_stream(stream: int, *arguments: Any) -> Tensor:
        with torch.inference_mode(False):
            return make(*arguments)

    def cached(device: torch.device, *arguments: Any) -> Tensor:
        stream = torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0
        return for_stream(stream, device, *arguments)

    return cached


@_cached_on_device
def _on_device(device: torch.device, numbers: tuple[int, ...]) -> Tensor:
    return torch.tensor(numbers, device="cpu").to(device, non_blocking=True)


@_cached_on_device
def _even_offsets(device: torch.device, bags: int, length: int) -> Tensor:
    return torch.arange(bags, device=device) * length


def _parts(number: int, bags: Bags) -> tuple[Tensor, Tensor, Tensor | None]:
    indices, offsets, weights = (bags, None, None) if isinstance(bags, Tensor) else (*bags, None, None)[:3]
    if not isinstance(indices, Tensor) or indices.ndim != (2 if offsets is None else 1):
        raise ValueError(f"table {number}: give 1-D indices with offsets, or 2-D indices alone")
    if weights is not None and weights.shape != indices.shape:
        raise ValueError(f"table {number}: sample weights need the shape of the indices")
    if weights is not None and weights.requires_grad:
        raise ValueError(f"table {number}: a collection gives sample weights no gradient; detach them")
    if offsets is None:
        return indices.reshape(-1), _even_offsets(indices.device, *indices.shape), weights
    return indices, offsets, weights


def _all_weights(weights: Sequence[Tensor | None], indices: Sequence[Tensor]) -> Tensor | None:
    if all(each is None for each in weights):
        return None
    pairs = zip(weights, indices, strict=True)
    return torch.cat([torch.ones(len(at), device=at.device) if w is None else w.reshape(-1).float() for w, at in pairs])


def packed(bags: Sequence[Bags], tables: Sequence[int]) -> Batch:
    """Always a copy, since the step comes later and the caller may reuse its buffers by then."""
    own: list[Any] = [bags[number] for number in tables]
    shape: Any = getattr(own[0], "shape", ())
    try:
        if len(shape) == 2 and 0 not in shape and all(getattr(each, "shape", ()) == shape for each in own):
            return Batch(torch.cat(_whole_numbers(own)).reshape(-1), shape[1], (shape.numel(),) * len(own), None)
        indices, offsets, weights = zip(*map(_parts, tables, own), strict=True)
        all_indices, all_offsets = torch.cat(_whole_numbers(indices)), torch.stack(_whole_numbers(offsets))
    except RuntimeError as error:
        raise ValueError(f"every table needs the same number of bags, on one device ({error})") from None
    if all_offsets.ndim != 2 or all_offsets.device != all_indices.device:
        raise ValueError("offsets must be 1-D, and on the device of the indices")
    return Batch(all_indices, all_offsets, tuple(map(Tensor.numel, indices)), _all_weights(weights, indices))


def _whole_numbers(tensors: Sequence[Tensor]) -> list[Tensor]:
    for dtype in {getattr(each, "dtype", type(each).__name__) for each in tensors}:
        if not isinstance(dtype, torch.dtype) or dtype.is_floating_point or dtype is torch.bool:
            raise TypeError(f"indices and offsets must be integer tensors, not {dtype}")
    return list(tensors)


def padded(batch: Batch, bags: int) -> Batch:
    """With empty bags at the end."""
    if not (missing := bags - batch.bags):
        return batch
    ends = _on_device(batch.indices.device, batch.counts)[:, None].expand(-1, missing)
    return batch._replace(starts=torch.cat([batch.offsets, ends], 1))


def joined(batches: Sequence[Batch]) -> Batch:
    """One batch in which each table appears once for each of `batches`."""
    if len(batches) == 1:
        return batches[0]
    bags = max(each.bags for each in batches)
    indices, _, counts, weights = zip(*batches, strict=True)
    offsets = torch.cat([padded(each, bags).offsets for each in batches])
    return Batch(torch.cat(indices), offsets, sum(counts, ()), _all_weights(weights, indices))


def lengthened(tensor: Tensor, length: int) -> Tensor:
    """With zeros at the end of the first axis."""
    missing = length - tensor.shape[0]
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor
