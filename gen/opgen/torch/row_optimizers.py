"""What a collection needs of an optimizer's spec."""

import functools
from typing import Any

import numpy as np

from opgen.oracle import Oracle
from opgen.program import tracing
from opgen.spec.model import Spec
from opgen.testing.calls import Call, drawn
from opgen.tools import samples


def state_shapes(optimizer: Spec, rows: int, width: int) -> dict[str, tuple[int, ...]]:
    """The table, and then each array that the optimizer keeps for its rows."""
    table_dims = optimizer.arrays[optimizer.rows_input].dims if optimizer.rows_input else None
    arrays = {name: each.dims for name, each in optimizer.arrays.items() if not each.is_rows}
    outputs = [output.name for output in optimizer.outputs]
    fits = table_dims and len(table_dims) == 2 and set(outputs) == set(arrays) and arrays[outputs[0]] == table_dims
    if not table_dims or not fits or any(not dims or dims[0] != table_dims[0] for dims in arrays.values()):
        raise TypeError(
            f"{optimizer.name} is no optimizer for a collection: besides an input `rows[V, D]`, its arrays must be the "
            "table and its state, each with V rows, and all of them must be listed under `outputs`, the table first"
        )
    sizes: dict[Any, Any] = dict(zip(table_dims, (rows, width), strict=True))
    if unknown := [dim for dims in arrays.values() for dim in dims or () if not isinstance(sizes.get(dim, dim), int)]:
        raise TypeError(f"{optimizer.name}: nothing tells the size {unknown[0]}")
    return {name: tuple(sizes.get(dim, dim) for dim in arrays[name] or ()) for name in outputs}


@functools.lru_cache(64)
def check_acts_row_by_row(optimizer: Spec) -> None:
    """Tables are stacked and sharded, so a step on some rows alone must be what those rows get among others."""
    name = str(optimizer.rows_input)
    first = str(next(iter(optimizer.arrays[name].dims or ())))
    case = samples.Case(samples.usual_types(optimizer), fixed={first: 5, name: (5,)})
    values = drawn(optimizer, samples.find_arguments(optimizer, case), np.random.default_rng(0)).values

    def stepped(rows: slice) -> list[Any]:
        own = {key: np.abs(each[rows]) if isinstance(each, np.ndarray) else each for key, each in values.items()}
        call = Call(optimizer, own | {name: [np.arange(len(values[name][1][rows])), values[name][1][rows]]})
        with tracing(optimizer, call.layouts) as graph:
            return [Oracle(call.arrays, smooth=True)(node).value for node in graph.output_leaves.values()]

    for rows in (slice(0, 2), slice(2, 5)):
        for whole, part in zip(stepped(slice(None)), stepped(rows), strict=True):
            if not np.allclose(whole[rows], part, rtol=1e-9, atol=0, equal_nan=True):
                raise TypeError(
                    f"{optimizer.name} is no optimizer for a collection: a row's step depends on other rows, on its "
                    "position or on the number of rows"
                )
