"""Tables of one width, stored end to end with their optimizer's state."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opgen import api
from opgen.op import op_of, standin
from opgen.ops import embedding_bag
from opgen.runtime.faults import synchronize
from opgen.spec.model import Spec
from opgen.torch.batches import Batch
from opgen.torch.row_optimizers import state_shapes
from opgen.torch.tensors import DTYPES

_table_bags = op_of(api.load(Path(__file__).with_name("table_bags.yaml")))


def keeping_dtype(change: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    sample = change(tensor.new_empty(0))
    return change(tensor) if sample.dtype is tensor.dtype else tensor.to(sample.device)


class Stack:
    def __init__(
        self,
        sizes: Mapping[int, int],
        held: Mapping[int, range],
        width: int,
        optimizer: Spec,
        like: Tensor,
        mode: str,
        is_sharded: bool,
    ) -> None:
        """`sizes` and `held` are by table: how many rows it has, and which of them are here."""
        self.tables, self.sizes, self.held, self.width = list(sizes), sizes, held, width
        self.mode, self.is_sharded = mode, is_sharded
        *starts, rows = itertools.accumulate((len(held[each]) for each in sizes), initial=0)
        self.starts = dict(zip(sizes, starts, strict=True))
        # Entries that belong to other shards read row 0, so there must be one.
        (self.table_name, shape), *state = state_shapes(optimizer, max(rows, 1), width).items()
        self.arrays = {self.table_name: like.new_zeros(shape)}
        self.fixed_dtypes = {name: DTYPES.get(optimizer.arrays[name].element) for name, _ in state}
        self.arrays |= {name: like.new_zeros(shape, dtype=self.fixed_dtypes[name]) for name, shape in state}
        self.lines = [(sizes[each], held[each].start, held[each].stop, self.starts[each]) for each in sizes]
        self.layout = torch.tensor(self.lines, device=like.device)

    @property
    def weight(self) -> Tensor:
        return self.arrays[self.table_name]

    def arrays_of(self, table: int) -> dict[str, Tensor]:
        return {name: each.narrow(0, self.starts[table], len(self.held[table])) for name, each in self.arrays.items()}

    def convert(self, change: Callable[[Tensor], Tensor]) -> None:
        for name, array in self.arrays.items():
            self.arrays[name] = keeping_dtype(change, array) if self.fixed_dtypes.get(name) else change(array)
        self.layout = torch.tensor(self.lines, device=self.weight.device)

    def _values(self, weight: Any, batch: Batch, like: Tensor) -> tuple[Any, ...]:
        """The arguments of `table_bags`, in order."""
        repeats = len(batch.counts) // len(self.tables)
        tables = self.layout if repeats == 1 else self.layout.repeat(repeats, 1)
        offsets, first_entries, weights, length = batch.arguments
        return weight, batch.indices, tables, like, offsets, first_entries, weights, self.mode, length, self.is_sharded

    def pooled(self, batch: Batch, like: Tensor) -> Tensor:
        """A line for each bag, with the tables side by side, in the dtype of `like`."""
        return _table_bags.call(*self._values(self.weight, batch, like), None)  # type: ignore[no-any-return]

    def update(self, batch: Batch, dy: Tensor, like: Tensor, scale: float | None, step: Callable[..., Any]) -> None:
        """The batch is a copy that `pooled` has checked, and while an error from that is pending nothing is written."""
        saved = dict(zip(_table_bags.names, self._values(standin(self.weight), batch, like), strict=True))
        update = {"weight": functools.partial(step, **self.arrays)}
        _table_bags.backward(saved, dy, ("weight",), scale=scale, update=update, is_trusted=True)

    def explain(self, batch: Batch) -> None:
        """Raises the error that the first bad table of `batch` gives on its own."""
        parts = zip(itertools.cycle(self.tables), batch.indices.split(batch.counts), batch.offsets)
        for line, (table, indices, offsets) in enumerate(parts):
            try:
                embedding_bag(self.weight[:1, :1].expand(self.sizes[table], 1), indices, offsets)
                synchronize()
            except (IndexError, ValueError) as error:
                rank = f"rank {line // len(self.tables)}, " * self.is_sharded
                raise type(error)(f"{rank}table {table}: {str(error).partition(': ')[2]}") from None


def column_order(stacks: Sequence[Stack]) -> list[int]:
    """For each column of the tables in their own order, where it is among the stacks' results side by side."""
    tables = [table for stack in stacks for table in stack.tables for _ in range(stack.width)]
    return sorted(range(len(tables)), key=tables.__getitem__)
