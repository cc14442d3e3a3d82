"""Bad indices and offsets, from a kernel's report to an exception in the thread that made the call."""

import atexit
import contextlib
import struct
import sys
import threading
from collections.abc import Callable, Iterator, Sequence

from opgen import dtypes
from opgen.graph.node import Check
from opgen.runtime.base import FaultMemory, Runtime

_checks: list[tuple[str, Check]] = []
_first_numbers: dict[object, int] = {}
_lock = threading.Lock()


def register(op: str, checks: Sequence[Check]) -> int:
    """The number under which kernels report the first of `checks`."""
    with _lock:
        if (key := (op, *checks)) not in _first_numbers:
            _first_numbers[key] = len(_checks)
            _checks.extend((op, check) for check in checks)
        return _first_numbers[key]


def _error(number: int, position: int, value: int, low: int, stop: int, given_bits: int) -> Exception:
    op, check = _checks[number]
    given: float = given_bits % 2**64 if check.given_dtype == "uint64" else given_bits
    if dtypes.is_float(check.given_dtype):
        given = dtypes.convert(struct.unpack("d", struct.pack("q", given_bits))[0], check.given_dtype)[()]
    where = {0: "", 1: f"[{position}]"}.get(check.ndim, f".flat[{position}]")
    origin = f" (from {check.sources})" if check.sources else ""
    subject = f"{check.name}{where}" if check.name else f"the computed {check.kind} at position {position}{origin}"
    if check.kind == "exponent":
        return ValueError(f"{op}: {subject} gives the exponent {value}, but integers have no negative powers")
    first, last = low + check.base, stop - 1 + check.base
    if check.kind == "offsets":
        allowed = f"must be {first}" if first == last else f"must be between {first} and {last}"
        rule = f"offsets start at {check.base}, never fall, and stay within the entries"
        return ValueError(f"{op}: {subject} is {given!s}, but {allowed}: {rule}")
    is_whole = float(given).is_integer()
    through = (
        f", which gives the index {value}" if is_whole and given != value + check.base and abs(value) < 2**61 else ""
    )
    cause = f"out of range for size {stop}" if is_whole else "not a whole number"
    target = f" of {check.target}" if check.target else ""
    bound = f"valid indices{target} are {first} to {last}" if stop else "there is nothing to index"
    return IndexError(f"{op}: {subject} is {given!s}{through}, {cause}: {bound}")


class Reports:
    """One thread's record of failures on one device."""

    def __init__(self, runtime: Runtime, memory: FaultMemory) -> None:
        self.runtime = runtime
        self.memory = memory
        self.address = memory.address
        self.mirror = memory.mirror
        self.mark, self.wait = runtime.new_marker()
        self.owner = threading.current_thread()
        self.may_be_pending = False  # whether deferred work has been launched since the last wait
        self.current_stream: Callable[[], int] = int  # as the library of the latest call sees it
        self.is_in_a_graph = False

    def is_capturing(self, stream: int) -> bool:
        capturing = self.runtime.is_capturing(stream)
        self.is_in_a_graph |= capturing
        return capturing

    def take_error(self) -> Exception | None:
        """Waits for the device, since more kernels may be about to report, and resets the record."""
        self.runtime.synchronize()
        self.may_be_pending = self.is_in_a_graph
        if not self.mirror[0]:
            return None
        error = _error(*self.mirror[1:])
        self.memory.clear()
        state.errors_taken += 1
        return error

    def raise_error(self) -> None:
        if error := self.take_error():
            raise error


_all_reports: list[Reports] = []


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.deferring = 0
        self.errors_taken = 0
        self.reports: dict[Runtime, Reports] = {}

    def reports_on(self, runtime: Runtime) -> Reports:
        if runtime not in self.reports:
            runtime.enter_thread()
            with _lock:
                self.reports[runtime] = _inherited(runtime) or Reports(runtime, runtime.new_fault_memory())
                if self.reports[runtime] not in _all_reports:
                    _all_reports.append(self.reports[runtime])
        return self.reports[runtime]


def _inherited(runtime: Runtime) -> Reports | None:
    """The record of a thread that has ended with nothing left that could still report."""
    for reports in _all_reports:
        if reports.runtime is runtime and not reports.owner.is_alive() and not reports.may_be_pending:
            reports.owner = threading.current_thread()
            return reports
    return None


state = ThreadState()


def synchronize() -> None:
    """Waits for opgen's work, and raises the error that a deferred check of this thread has found."""
    errors = [error for reports in state.reports.values() if (error := reports.take_error())]
    if errors:
        raise errors[0]


@contextlib.contextmanager
def deferred_checks() -> Iterator[None]:
    """Lets calls return without waiting for their index checks.

    A bad entry then gives NaN (0 for integers), and in-place updates do nothing while its error is
    pending. The first later call that finds the error raises it, and so does the end of the block.
    """
    state.deferring += 1
    try:
        yield
    except BaseException as error:
        # A pending error may well be the cause, and must not surprise some later call.
        if isinstance(error, Exception) and not _is_capturing():
            for pending in filter(None, [reports.take_error() for reports in state.reports.values()]):
                error.add_note(f"A deferred check had also failed: {pending}")
        raise
    else:
        settle()
    finally:
        state.deferring -= 1


def settle() -> None:
    """`synchronize`, unless a graph is being captured."""
    if not _is_capturing():
        synchronize()


def _is_capturing() -> bool:
    """Waiting would break a graph capture, and its kernels have not run anyway."""
    return any(each.is_capturing(each.current_stream()) for each in state.reports.values())


@atexit.register
def _report_uncollected() -> None:
    for reports in _all_reports:
        with contextlib.suppress(RuntimeError):
            if reports.may_be_pending and (error := reports.take_error()):
                print(
                    f"opgen: a deferred check failed, and nothing collected its error: {error}",
                    file=sys.stderr,
                )
