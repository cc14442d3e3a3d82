"""Tables whose rows are spread over the ranks of a process group.

Every rank gets every batch, and pools the rows that it holds. So all ranks meet a bad index, and fail together.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from opgen.torch.batches import Batch, joined, lengthened, padded


class Sharding:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group or dist.group.WORLD
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)

    def __deepcopy__(self, memo: object) -> "Sharding":
        return self

    def own_rows(self, rows: int) -> range:
        """As `torch.chunk` cuts them, which is what a `DTensor` expects."""
        share = -(-rows // self.ranks)
        return range(min(rows, self.rank * share), min(rows, (self.rank + 1) * share))

    def whole(self, shard: Tensor, rows: int) -> Tensor:
        """The table, or its state, that `shard` is this rank's part of."""
        assert self.group is not None
        mesh, shape = DeviceMesh.from_group(self.group, shard.device.type), torch.Size((rows, *shard.shape[1:]))
        return DTensor.from_local(shard, mesh, [Shard(0)], shape=shape, stride=shard.stride())

    def agreed(self, make: Callable[[], tuple[Any, Any]]) -> tuple[Any, list[Any]]:
        """`make` gives something to keep and something to tell. If it fails on one rank, this fails on all."""
        kept = told = failure = None
        try:
            kept, told = make()
        except (IndexError, TypeError, ValueError) as error:
            failure = type(error)(f"rank {self.rank}: {error}")
        heard: list[Any] = [None] * self.ranks
        dist.all_gather_object(heard, (failure, told), self.group)
        for failure, _ in heard:
            if failure:
                raise failure
        return kept, [each for _, each in heard]

    def gathered(self, tensor: Tensor, lengths: Sequence[int]) -> list[Tensor]:
        own = lengthened(tensor, max(1, *lengths)).contiguous()
        parts = [torch.empty_like(own) for _ in lengths]
        dist.all_gather(parts, own, self.group)
        return [part[:length] for part, length in zip(parts, lengths, strict=True)]

    def all_batches(self, own: Batch, bags: int, counts: Sequence[tuple[int, ...]], is_weighted: bool) -> Batch:
        """The batches of all ranks as one. `counts` has those of each rank, and `bags` is the most on any."""
        entries = list(map(sum, counts))
        indices = self.gathered(own.indices.long(), entries)
        offsets = self.gathered(padded(own, bags).offsets.long(), list(map(len, counts)))
        weights: Sequence[Tensor | None] = [None] * self.ranks
        if is_weighted:
            ones = torch.ones_like(own.indices, dtype=torch.float32)
            weights = self.gathered(ones if own.weights is None else own.weights, entries)
        return joined(list(map(Batch, indices, offsets, counts, weights)))

    def own_sum(self, pooled: Tensor) -> Tensor:
        """From this shard's share in every rank's bags to all shards' share in this rank's."""
        parts = [part.contiguous() for part in pooled.chunk(self.ranks, 1)]
        total = torch.empty_like(parts[0])
        dist.reduce_scatter(total, parts, group=self.group)
        return total


def own_part(stored: Tensor, rows: range, sharding: Sharding | None) -> Tensor | None:
    """None for a shard of another rank, as `torch.save` on one rank leaves it."""
    if not isinstance(stored, DTensor):
        return stored[rows.start : rows.stop]
    mesh = stored.device_mesh
    place = (sharding.ranks, [sharding.rank]) if sharding else (1, [0])
    return stored.to_local() if (mesh.size(), list(mesh.get_coordinate() or ())) == place else None
