"""The warm path: everything about a call is settled but its addresses, float scalars and stream.

It is written out as Python for each loaded variant, since loops over its launches and buffers would cost microseconds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from opgen.render.environment import environment
from opgen.runtime.base import Launcher, Runtime
from opgen.runtime.faults import state
from opgen.runtime.libraries import Library, Picker
from opgen.runtime.overlap import OverlapTest

if TYPE_CHECKING:
    from opgen.runtime.variant import Loaded

# Takes a call's data and arrays, adds the new results to `arrays`, and gives all results.
type Run = Callable[[list[Any], list[Any]], Sequence[Any]]

# A captured graph keeps the address, and nothing says when the graph is gone.
_scratch_of_graphs: list[Any] = []


@dataclass(slots=True)
class Prepared:
    loaded: "Loaded"
    run: Run
    find_overlaps: OverlapTest | None


class Start(NamedTuple):
    start: Launcher
    pack: Callable[..., bytes]
    arguments: list[str]  # those that change with every call, as the template spells them
    is_check: bool


def binder(
    runtime: Runtime, library: Library, like: Any, launches: Sequence[Start], finish: Picker, **settings: int
) -> Callable[..., Run]:
    """The template's `bind`. Nothing of a spec's gets into its text."""
    names: dict[str, Any] = {"state": state, "runtime": runtime, "scratch_of_graphs": _scratch_of_graphs}
    names |= {"current_stream": library.stream_getter(like), "address": library.address_getter(like), "finish": finish}
    for number, launch in enumerate(launches):
        names |= {f"start{number}": launch.start, f"pack{number}": launch.pack}
    settings["has_checks"] = any(launch.is_check for launch in launches)
    settings["pins_scratch"] = not library.reserves_memory_for_graphs
    exec(environment().get_template("python/run.py.j2").render(launches=launches, **settings), names)
    bind: Callable[..., Run] = names["bind"]
    return (lambda *sizes: partial(_run_on, runtime, bind(*sizes))) if runtime.may_need_activating else bind


def _run_on(runtime: Runtime, run: Run, data: list[Any], arrays: list[Any]) -> Sequence[Any]:
    with runtime.activated():
        return run(data, arrays)
