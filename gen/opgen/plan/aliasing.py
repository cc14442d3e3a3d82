"""Whether kernels may write straight into memory that an input also uses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from opgen.graph.expr import Expr
from opgen.plan.kernels import Kernel, Map, Rows, Runs
from opgen.plan.memory import on_device

# For each output leaf, the input leaves that overlap it, and whether element for element.
type Overlaps = Mapping[str, Mapping[str, bool]]


def is_safe(kernels: Sequence[Kernel], overlaps: Overlaps) -> bool:
    """True if each overwritten element is last read by the very thread that overwrites it."""
    for at, kernel in enumerate(kernels):
        for store in kernel.stores:
            shared = overlaps.get(store.buffer.name, {})
            owns_elements = isinstance(kernel, Map | Rows) and store.per_column
            read_earlier: list[Expr] = []
            if shared and isinstance(kernel, Runs):
                owns_elements = store.per_column or kernel.row_width is not None
                read_earlier = on_device(replace(kernel, finishing=[], stores=[]).all_formulas())
            for reader in kernels[at:] if shared else ():
                for load in on_device(reader.all_formulas()):
                    if load.op == "load" and load.attr.name in shared:
                        same_element = (
                            shared[load.attr.name] and load.args[0] is store.address and load not in read_earlier
                        )
                        if not (reader is kernel and owns_elements and same_element):
                            return False
    return True
