"""The warm path: everything about a call is settled but its addresses, float scalars and stream."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from opgen.runtime.base import Launcher, Runtime
from opgen.runtime.faults import state
from opgen.runtime.libraries import Allocator
from opgen.runtime.overlap import OverlapTest

if TYPE_CHECKING:
    from opgen.runtime.variant import Variant


# A captured graph keeps the address, and nothing says when the graph is gone.
_scratch_of_graphs: list[Any] = []


class Launch(NamedTuple):
    start: Launcher
    pack: Callable[..., bytes]
    pick: Callable[[list[Any]], Sequence[Any]]
    constants: bytes
    is_check: bool


@dataclass(slots=True)
class Prepared:
    variant: "Variant"
    runtime: Runtime
    stream: Callable[[], int]
    allocators: list[Allocator]
    scratch: Allocator | None
    scratch_offsets: list[int]
    pins_scratch: bool
    derive: Callable[[list[Any]], list[Any]] | None
    launches: list[Launch]
    results: Callable[[list[Any]], Sequence[Any]]
    updates: bool
    find_overlaps: OverlapTest | None = None
    has_checks: bool = field(init=False)
    is_trusted: bool = field(init=False)
    deferred_launches: list[Launch] = field(init=False)

    def __post_init__(self) -> None:
        self.has_checks = any(launch.is_check for launch in self.launches)
        self.is_trusted = self.variant.program.goal.is_trusted
        # An update must know about a bad entry before it writes anything.
        skips_check = self.variant.program.plan.checks_are_fused and not self.updates
        self.deferred_launches = [each for each in self.launches if not (each.is_check and skips_check)]

    def run(self, data: list[Any], arrays: list[Any], is_active: bool = False) -> Sequence[Any]:
        runtime = self.runtime
        if runtime.may_need_activating and not is_active:
            with runtime.activated():
                return self.run(data, arrays, True)
        reports = state.reports.get(runtime) or state.reports_on(runtime)
        reports.current_stream = self.stream
        stream = self.stream()
        if reports.mirror[0] and not reports.is_capturing(stream):
            reports.raise_error()
        for allocate in self.allocators:
            array, address = allocate()
            arrays.append(array)
            data.append(address)
        if self.scratch:
            scratch, address = self.scratch()
            if self.pins_scratch and reports.is_capturing(stream):
                _scratch_of_graphs.append(scratch)
            data += [address + offset for offset in self.scratch_offsets]
        waits = self.has_checks and not state.deferring and not reports.is_capturing(stream)
        data += 0 if self.is_trusted else reports.address, reports.address if waits or self.updates else 0
        if self.derive:
            data += self.derive(data)
        if self.has_checks and not waits:
            reports.may_be_pending = True
        for start, pack, pick, constants, is_check in self.launches if waits else self.deferred_launches:
            start(pack(*pick(data), constants), stream)
            if is_check and waits:
                reports.mark(stream)
        if waits:
            # The other kernels are queued by now, so the card stays busy while the host waits.
            reports.wait()
            if reports.mirror[0]:
                reports.raise_error()
        return self.results(arrays)
