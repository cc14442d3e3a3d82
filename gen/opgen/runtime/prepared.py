"""The warm path: everything about a call is settled but its addresses, float scalars and stream."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from opgen.runtime.base import Launcher
from opgen.runtime.faults import state
from opgen.runtime.libraries import Picker
from opgen.runtime.overlap import OverlapTest

if TYPE_CHECKING:
    from opgen.runtime.variant import Loaded

# A captured graph keeps the address, and nothing says when the graph is gone.
_scratch_of_graphs: list[Any] = []

# The launcher and its blocks; what packs the arguments, picks those that change, and the rest; whether it checks.
Launch = tuple[Launcher, int, Callable[..., bytes], Picker, bytes, bool]


@dataclass(slots=True)
class Prepared:
    loaded: "Loaded"
    makers: list[Callable[[], Any]]
    make_scratch: Callable[[], Any] | None
    scratch_offsets: list[int]
    derive: Callable[[list[Any]], list[Any]] | None
    launches: list[Launch]
    deferred_launches: list[Launch]
    find_overlaps: OverlapTest | None

    def run(self, data: list[Any], arrays: list[Any], is_active: bool = False) -> Sequence[Any]:
        loaded = self.loaded
        runtime = loaded.runtime
        if runtime.may_need_activating and not is_active:
            with runtime.activated():
                return self.run(data, arrays, True)
        reports = state.reports.get(runtime) or state.reports_on(runtime)
        reports.current_stream = current_stream = loaded.stream
        stream = current_stream()
        if reports.mirror[0] and not reports.is_capturing(stream):
            reports.raise_error()
        for make in self.makers:
            arrays.append(array := make())
            data.append(loaded.address(array))
        if not self.make_scratch:
            data += self.scratch_offsets
        else:
            address = loaded.address(scratch := self.make_scratch())
            if loaded.pins_scratch and reports.is_capturing(stream):
                _scratch_of_graphs.append(scratch)
            data += map(address.__add__, self.scratch_offsets)
        waits = False
        if loaded.has_checks:
            waits = not state.deferring and not reports.is_capturing(stream)
            reports.may_be_pending |= not waits
        data += 0 if loaded.is_trusted else reports.address, reports.address if waits or loaded.updates else 0
        if self.derive:
            data += self.derive(data)
        for start, blocks, pack, pick, constants, is_check in self.launches if waits else self.deferred_launches:
            start(blocks, pack(*pick(data)) + constants, stream)
            if waits and is_check:
                reports.mark(stream)
        if waits:
            # The other kernels are queued by now, so the card stays busy while the host waits.
            reports.wait()
            if reports.mirror[0]:
                reports.raise_error()
        return loaded.results(arrays)
