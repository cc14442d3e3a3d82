"""A kernel with its threads assigned: one CUDA source, and the launches of its entry points."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from opgen.graph.expr import Expr
from opgen.plan.kernels import Kernel, Sort, Test
from opgen.plan.memory import Buffer

THREADS = 256
WARP = 32
SECTOR_BYTES = 32
# About what a large card runs at once. A constant, so that results do not depend on the card.
RESIDENT_THREADS = 2**18


@dataclass(frozen=True)
class Launch:
    entry: str
    blocks: Expr
    threads: int = THREADS
    sizes: Mapping[str, Expr] = field(default_factory=dict)  # in place of the step's


@dataclass(frozen=True)
class Step:
    template: str
    work: Kernel | Sort | tuple[Test, ...]
    launches: list[Launch]
    sizes: Mapping[str, Expr]  # the template's own run-time arguments
    settings: Mapping[str, int | str] = field(default_factory=dict)  # written into the source
    tuning: Mapping[str, int] = field(default_factory=dict)  # macros, so that one source serves all widths
    buffers: Mapping[str, Buffer] = field(default_factory=dict)  # the template's own, typed by C name


class Workspace:
    """What patterns draw on while a plan is made."""

    def __init__(self, scratch: dict[Buffer, Expr], labels: dict[Expr, str]) -> None:
        self.scratch = scratch
        self.labels = labels

    def allocate(self, c_type: str, size_in_bytes: Expr) -> Buffer:
        buffer = Buffer(f"work#{len(self.scratch)}", c_type)
        self.scratch[buffer] = size_in_bytes
        return buffer


def power_of_two_above(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()
