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
from opgen.torch.tensors import DTYPES

_table_bags = api.load(Path(__file__).with_name("table_bags.yaml"))


def state_shapes(optimizer: Spec, rows: int, width: int) -> dict[str, tuple[int, ...]]:
    """The table, and then each array that the optimizer keeps for its rows."""
    table_dims = optimizer.arrays[optimizer.rows_input].dims if optimizer.rows_input else None
    shapes: dict[str, tuple[int, ...]] = {}
    for output in optimizer.outputs:
        dims = optimizer.arrays[output.name].dims if output.in_place else None
        if (
            not table_dims
            or len(table_dims) != 2
            or not dims
            or dims[0] != table_dims[0]
            or not (shapes or dims == table_dims)
        ):
            raise TypeError(
                f"{optimizer.name} is no optimizer for a collection: it needs an input `rows[V, D]`, and as outputs "
                "the table and then its state, each updated in place and with V rows"
            )
        sizes = dict(zip(table_dims, (rows, width), strict=True))
        if unknown := [dim for dim in dims if dim not in sizes and not isinstance(dim, int)]:
            raise TypeError(f"{optimizer.name}: nothing tells the size {unknown[0]} of {output.name}")
        shapes[output.name] = tuple(dim if isinstance(dim, int) else sizes[dim] for dim in dims)
    return shapes


class Stack:
    def __init__(
        self,
        sizes: Mapping[int, int],
        held: Mapping[int, range],
        width: int,
        optimizer: Spec,
        like: Tensor,
        **options: Any,
    ) -> None:
        """`sizes` and `held` are by table: how many rows it has, and which of them are here."""
        self.tables, self.sizes, self.held, self.width, self.options = list(sizes), sizes, held, width, options
        *starts, rows = itertools.accumulate((len(held[each]) for each in sizes), initial=0)
        self.starts = dict(zip(sizes, starts, strict=True))
        # Entries that belong to other shards read row 0, so there must be one.
        (self.table_name, shape), *state = state_shapes(optimizer, max(rows, 1), width).items()
        self.arrays = {self.table_name: like.new_zeros(shape)}
        for name, shape in state:
            self.arrays[name] = like.new_zeros(shape, dtype=DTYPES.get(optimizer.arrays[name].element, like.dtype))
        lines = [(sizes[each], held[each].start, held[each].stop, self.starts[each]) for each in sizes]
        self.layout = torch.tensor(lines, device=like.device)

    @property
    def weight(self) -> Tensor:
        return self.arrays[self.table_name]

    def arrays_of(self, table: int) -> dict[str, Tensor]:
        return {name: each.narrow(0, self.starts[table], len(self.held[table])) for name, each in self.arrays.items()}

    def convert(self, change: Callable[[Tensor], Tensor]) -> None:
        """Only the table changes its dtype."""
        weight = change(self.weight)
        self.arrays = {
            name: weight if name == self.table_name else e.to(weight.device) for name, e in self.arrays.items()
        }
        self.layout = self.layout.to(weight.device)

    def _arguments(self, batch: Batch, like: Tensor) -> dict[str, Any]:
        repeats = len(batch.counts) // len(self.tables)
        return {
            "indices": batch.indices,
            "offsets": batch.offsets,
            "first_entries": batch.first_entries,
            "tables": self.layout if repeats == 1 else self.layout.repeat(repeats, 1),
            "like": like,
            "per_sample_weights": batch.weights,
            **self.options,
        }

    def pooled(self, batch: Batch, like: Tensor) -> Tensor:
        """Bags by tables by width, in the dtype of `like`."""
        return _table_bags(self.weight, **self._arguments(batch, like))  # type: ignore[no-any-return]

    def update(self, batch: Batch, dy: Tensor, like: Tensor, scale: float | None, step: Callable[..., Any]) -> None:
        saved = {"weight": standin(self.weight), **self._arguments(batch, like)}
        update = {"weight": functools.partial(step, **self.arrays)}
        op_of(_table_bags).backward(saved, dy, ("weight",), None, scale, (), update)

    def explain(self, batch: Batch) -> None:
        """Raises the error that the first bad table of `batch` gives on its own."""
        parts = zip(itertools.cycle(self.tables), batch.indices.split(batch.counts), batch.offsets)
        for line, (table, indices, offsets) in enumerate(parts):
            try:
                embedding_bag(self.weight[:1, :1].expand(self.sizes[table], 1), indices, offsets)
                synchronize()
            except (IndexError, ValueError) as error:
                rank = f"rank {line // len(self.tables)}, " * self.options["sharded"]
                raise type(error)(f"{rank}table {table}: {str(error).partition(': ')[2]}") from None


def column_order(stacks: Sequence[Stack]) -> list[int]:
    """For each column of the tables in their own order, where it is among the stacks' results side by side."""
    tables = [table for stack in stacks for table in stack.tables for _ in range(stack.width)]
    return sorted(range(len(tables)), key=tables.__getitem__)
