"""`opgen doctor`: what works on this machine, found by trying it."""

import importlib.metadata
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from opgen import api
from opgen.errors import SetupError
from opgen.runtime import cache, cuda, host, nvrtc
from opgen.spec import reader
from opgen.testing.devices import Gpu, Host

_PROBE = "{name: probe, inputs: {x: T}, outputs: {y: T}, compute: y = x + sum(x)}"


@dataclass(frozen=True)
class Finding:
    subject: str
    works: bool
    detail: str
    runs_ops: bool = False


def _try_an_op(device: Host) -> None:
    probe = api.function_of(reader.read_text(_PROBE, "<probe>"))
    if (result := device.get(probe(device.put(np.ones(3, np.float32)))).tolist()) != [4, 4, 4]:
        raise RuntimeError(f"a trial op gave {result}, not [4, 4, 4]")


def _host() -> str:
    _try_an_op(Host())
    return f"arrays in host memory run through {host.find_compiler()[0]}"


def _nvrtc() -> str:
    return "version {}.{}, for {}".format(*nvrtc.version(), " ".join(nvrtc.architectures()))


def _gpu() -> str:
    driver = cuda.driver_version()
    try:
        compiler = nvrtc.version()
    except SetupError:
        compiler = None
    if compiler is None or compiler[0] > driver[0]:
        extra = "cuda13" if driver[0] >= 13 else "cuda12"
        raise SetupError(f"the driver supports CUDA {driver[0]}.{driver[1]}; install opgen with its `{extra}` extra")
    _try_an_op(Gpu())
    cards = (cuda.cuda_runtime(ordinal) for ordinal in range(cuda.device_count()))
    return (
        ", ".join(f"{card.name} ({card.arch})" for card in cards)
        + f"; the driver supports CUDA {driver[0]}.{driver[1]}"
    )


def _torch() -> str:
    try:
        return f"version {importlib.metadata.version('torch')}"
    except importlib.metadata.PackageNotFoundError:
        raise SetupError("optional; install opgen with its `torch` extra") from None


def examine() -> Iterator[Finding]:
    subjects: dict[str, Callable[[], str]] = {"Host": _host, "NVRTC": _nvrtc, "GPU": _gpu, "PyTorch": _torch}
    for subject, look in subjects.items():
        try:
            yield Finding(subject, True, look(), runs_ops=look in (_host, _gpu))
        except (RuntimeError, OSError, ImportError) as error:
            yield Finding(subject, False, str(error))
    yield Finding("Cache", True, str(cache.folder()))
