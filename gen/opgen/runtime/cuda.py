"""Runs generated kernels on a GPU, through the CUDA driver.

The driver is called directly, since arrays and streams may come from any library, and since a launch
through it costs less than through a library's own wrapper.
"""

import contextlib
import ctypes
import functools
import struct
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from opgen.errors import SetupError
from opgen.render.cuda import Source
from opgen.runtime import nvrtc
from opgen.runtime.base import FAULT_FIELDS, FaultMemory, Launcher, Runtime

_OUT_OF_MEMORY = 2
_COMPUTE_CAPABILITY = (75, 76)
_CAPTURE_MODE_RELAXED = 2
_EVENT_WITHOUT_TIMING = 2
_STREAM_NON_BLOCKING = 1
_HOST_PORTABLE_AND_MAPPED = 3
_LAUNCH_CONFIG = struct.Struct("@I24sP16s")
# The launch attribute that lets a kernel start while the one before it ends; see `await_earlier_kernels`.
_EARLY_START = ctypes.create_string_buffer(struct.pack("I4xI", 6, 1), 72)


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise SetupError("no NVIDIA driver was found") from error
    if driver.cuInit(0):
        raise SetupError("the NVIDIA driver found no usable GPU")
    return driver


def _fail(status: int, action: str) -> None:
    text = c_char_p()
    _driver().cuGetErrorString(status, byref(text))
    kind = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
    raise kind(f"{action} failed with CUDA error {status}: {(text.value or b'').decode()}")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        _fail(status, name)


def _get(name: str, kind: Any, *arguments: Any) -> Any:
    """For the driver's functions whose first argument is their result."""
    result = kind()
    _call(name, byref(result), *arguments)
    return result


@contextlib.contextmanager
def _allowed_during_capture() -> Iterator[None]:
    """Set-up that is no part of a graph which this thread may be capturing."""
    mode = c_int(_CAPTURE_MODE_RELAXED)
    _call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))


def driver_version() -> tuple[int, int]:
    major, minor = divmod(_get("cuDriverGetVersion", c_int).value, 1000)
    return major, minor // 10


def device_count() -> int:
    return int(_get("cuDeviceGetCount", c_int).value)


def one_entry(source: Source, entry: str) -> Source:
    """Entry points then compile side by side, and those that are never launched not at all."""
    return Source(source.text, (*source.macros, ("ONE_ENTRY", 1), (f"ENTRY_{entry}", 1)))


class _DeviceFaults(FaultMemory):
    """Never freed: a captured graph may outlive the thread that made it."""

    def __init__(self, runtime: "CudaRuntime") -> None:
        self.runtime = runtime
        with _allowed_during_capture():
            self.address = _get("cuMemAlloc_v2", c_void_p, c_size_t(24)).value
            self.host = _get("cuMemHostAlloc", c_void_p, c_size_t(8 * FAULT_FIELDS), _HOST_PORTABLE_AND_MAPPED)
        self.mirror = (ctypes.c_int64 * FAULT_FIELDS).from_address(self.host.value)  # type: ignore[assignment]
        self.clear()

    def clear(self) -> None:
        record = struct.pack("3Q", 0, 0, self.host.value)
        stream = self.runtime.own_stream
        with self.runtime.activated(), _allowed_during_capture():
            _call("cuMemcpyHtoDAsync_v2", c_void_p(self.address), record, c_size_t(len(record)), stream)
            _call("cuStreamSynchronize", stream)
        self.mirror[0] = 0


class CudaRuntime(Runtime):
    def __init__(self, ordinal: int) -> None:
        super().__init__()
        device = _get("cuDeviceGet", c_int, ordinal)
        self.context = _get("cuDevicePrimaryCtxRetain", c_void_p, device)
        major, minor = (_get("cuDeviceGetAttribute", c_int, each, device).value for each in _COMPUTE_CAPABILITY)
        self.arch = f"sm_{major}{minor}"
        self.starts_early = major >= 9
        name = ctypes.create_string_buffer(256)
        _call("cuDeviceGetName", name, len(name), device)
        self.name = name.value.decode()
        self.may_need_activating = device_count() > 1
        with self.activated(), _allowed_during_capture():
            self.own_stream = _get("cuStreamCreate", c_void_p, _STREAM_NON_BLOCKING)

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        _call("cuCtxPushCurrent_v2", self.context)
        try:
            yield
        finally:
            _get("cuCtxPopCurrent_v2", c_void_p)

    def enter_thread(self) -> None:
        if not self.may_need_activating:
            _call("cuCtxSetCurrent", self.context)

    def unit(self, source: Source, entry: str) -> Source:
        return one_entry(source, entry)

    def compile(self, source: Source) -> bytes:
        return nvrtc.compile_cubin(source, self.arch)

    def load(self, binary: bytes) -> c_void_p:
        with self.activated(), _allowed_during_capture():
            return _get("cuModuleLoadData", c_void_p, binary)  # type: ignore[no-any-return]

    def launcher(self, source: Source, entry: str, threads: int) -> Launcher:
        with self.activated(), _allowed_during_capture():
            function = _get("cuModuleGetFunction", c_void_p, self.modules[source], entry.encode())
        launch_kernel, configure = _driver().cuLaunchKernelEx, _LAUNCH_CONFIG.pack
        shape = struct.pack("6I", 1, 1, threads, 1, 1, 0)
        attributes = struct.pack("PI", ctypes.addressof(_EARLY_START), self.starts_early)

        def launch(blocks: int, arguments: bytes, stream: int) -> None:
            config = configure(blocks, shape, stream, attributes)
            if status := launch_kernel(config, function, byref(c_char_p(arguments)), None):
                _fail(status, f"launching {entry}")

        return launch

    def new_fault_memory(self) -> FaultMemory:
        with self.activated():
            return _DeviceFaults(self)

    def is_capturing(self, stream: int) -> bool:
        # The default stream cannot be captured.
        if not stream:
            return False
        status = c_int()
        _call("cuStreamIsCapturing", c_void_p(stream), byref(status))
        return bool(status.value)

    def new_marker(self) -> Sequence[Callable[..., None]]:
        with self.activated():
            event = _get("cuEventCreate", c_void_p, _EVENT_WITHOUT_TIMING)
        record, synchronize = _driver().cuEventRecord, _driver().cuEventSynchronize

        def mark(stream: int) -> None:
            if status := record(event, c_void_p(stream)):
                _fail(status, "cuEventRecord")

        def wait() -> None:
            if status := synchronize(event):
                _fail(status, "cuEventSynchronize")

        weakref.finalize(mark, _driver().cuEventDestroy_v2, event)
        return mark, wait

    def synchronize(self) -> None:
        with self.activated():
            _call("cuCtxSynchronize")


@functools.cache
def cuda_runtime(ordinal: int) -> CudaRuntime:
    return CudaRuntime(ordinal)
