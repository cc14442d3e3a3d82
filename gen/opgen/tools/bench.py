"""`opgen bench`: an op's time at several sizes, beside the rate at which this device copies memory."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.bar import Bar
from rich.table import Column, Table
from rich.text import Text

from opgen import api
from opgen.errors import OpgenError
from opgen.graph.arguments import Layout, leaves_of
from opgen.graph.assumptions import peek
from opgen.op import op_of
from opgen.program import tracing
from opgen.runtime.faults import deferred_checks, synchronize
from opgen.spec import reader
from opgen.spec.model import Spec
from opgen.testing.calls import drawn
from opgen.testing.devices import Host, map_arrays
from opgen.tools import samples
from opgen.tools.show import arguments_for
from opgen.tools.timing import microseconds

# Of the largest array. Caches hold the small ones.
ELEMENTS = {"gpu": (2**14, 2**20, 2**23, 2**26), "host": (2**12, 2**16, 2**20)}
PLOT_WIDTH = 20
SEGMENT_LENGTH = 16
_COPY = "{name: copy, inputs: {x: T}, outputs: {y: T}, compute: y = x}"


@dataclass(frozen=True)
class Timing:
    call: str
    direction: str
    microseconds: float
    bytes_moved: int

    @property
    def rate(self) -> float:
        """In bytes per second."""
        return self.bytes_moved / self.microseconds * 1e6


def _bytes_in(value: Any, device: Host) -> int:
    sizes: list[int] = []
    map_arrays(lambda array: sizes.append(array.nbytes), value, device.xp.ndarray)
    return sum(sizes)


def _timed(call: Callable[[], object]) -> float:
    with deferred_checks():
        return microseconds(call, synchronize)


def memory_rate(device: Host) -> float:
    copy = api.function_of(reader.read_text(_COPY, "<copy>"))
    x = device.xp.ones(ELEMENTS[device.name][-1], "float32")
    return 2 * x.nbytes / _timed(functools.partial(copy, x)) * 1e6  # type: ignore[no-any-return]


def _largest(spec: Spec, arguments: dict[str, Any]) -> int:
    with tracing(spec, arguments) as graph:
        return max(peek(node.size) for node in (*graph.input_leaves.values(), *graph.output_leaves.values()))  # type: ignore[no-any-return]


def _grown(spec: Spec, settings: Sequence[str], plain: dict[str, Any], factor: float) -> dict[str, Any]:
    """The plain call, with the first axis of each array that `settings` leave open made longer."""
    fixed = {each.partition("=")[0] for each in settings if "=" in each}
    later_dims = {dim for each in spec.arrays.values() for dim in (each.dims or ())[1:]}
    grown: dict[str, str] = {}
    length = 1
    for name, declared in spec.arrays.items():
        layout = plain[name][-1] if declared.is_list and plain[name] else plain[name]
        first = declared.dims[0] if declared.dims else ...
        if layout is None or not layout.shape or name in fixed or isinstance(first, int):
            continue
        # Offsets come after the entries that they cut up.
        length = math.ceil(length / SEGMENT_LENGTH if declared.element == "offsets" else layout.shape[0] * factor)
        if declared.is_rows:
            grown[name] = str(length)
        elif first is ...:
            has_own_axes = len(layout.shape) >= len(declared.dims or (...,))
            grown |= {name: ",".join(map(str, (length, *layout.shape[1:]))) + ","} if has_own_axes else {}
        elif first not in fixed | later_dims | spec.size_bounds.keys():
            length = int(grown.setdefault(str(first), str(length)))
    return arguments_for(spec, [*(f"{name}={value}" for name, value in grown.items()), *settings])


def calls_to_time(spec: Spec, settings: Sequence[str], device: Host) -> list[dict[str, Any]]:
    """The call that `settings` describe if they give a shape, or else that call at several sizes."""
    plain = arguments_for(spec, settings)
    if any(each.partition("=")[0] in spec.arrays and "=" in each for each in settings):
        return [plain]
    calls = [plain]
    for power in range(-6, 24):
        with contextlib.suppress(samples.Refused, OpgenError):
            calls.append(_grown(spec, settings, plain, 2.0**power))
    sizes = {_largest(spec, call): call for call in calls}
    nearest = (min(sizes, key=lambda size: abs(math.log((size or 1) / wanted))) for wanted in ELEMENTS[device.name])
    return [sizes[size] for size in dict.fromkeys(nearest)]


def timings(spec: Spec, layouts: dict[str, Any], device: Host) -> Iterator[Timing]:
    op, arrays = api.function_of(spec), [each for each in leaves_of(layouts).values() if isinstance(each, Layout)]
    about = " ".join("x".join(map(str, each.shape)) or "()" for each in arrays)
    arguments = device.put(drawn(spec, layouts, np.random.default_rng(0)).values)
    try:
        size = _bytes_in(arguments, device) + _bytes_in(op(**arguments), device)
    except IndexError as error:
        raise OpgenError(f"{error}. These inputs are random: bound them under `tests: values:` in the spec") from None
    yield Timing(about, "forward", _timed(functools.partial(op, **arguments)), size)
    if samples.differentiable_inputs(spec, layouts):
        dy, saved = api.forward(op, **arguments)
        backward = functools.partial(op_of(op).backward, saved, dy)
        yield Timing(about, "backward", _timed(backward), _bytes_in([saved, dy, backward()], device))


def _gigabytes(rate: float) -> str:
    return f"{rate / 1e9:.{1 if rate >= 1e9 else 3}f}"


def table(found: Sequence[Timing], limit: float) -> Table:
    numbers = (Column(title, justify="right", no_wrap=True) for title in ("us", "GB/s", "of copy"))
    result = Table("shapes", Column("", no_wrap=True), *numbers, Column("", width=PLOT_WIDTH), box=None)
    top = max(limit, *(each.rate for each in found))
    for each in found:
        cells = f"{each.microseconds:.1f}", _gigabytes(each.rate), f"{each.rate / limit:.0%}"
        result.add_row(Text(each.call * (each.direction == "forward")), each.direction, *cells, Bar(top, 0, each.rate))
    result.add_row("a plain copy", "", "", _gigabytes(limit), "100%", Bar(top, 0, limit))
    return result
