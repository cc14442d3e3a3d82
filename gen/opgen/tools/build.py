"""`opgen build`: from specs to an importable package."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from opgen.errors import OpgenError, SetupError
from opgen.render import shim
from opgen.render.cuda import Source
from opgen.runtime import nvrtc
from opgen.runtime.cuda import cuda_runtime
from opgen.spec import syntax
from opgen.spec.model import Spec
from opgen.tools import output, package

DEFAULT_ARCH = "sm_90"

# Wraps items, of which there are so many, in a progress display with a caption.
type Tracker = Callable[[Iterable[Any], int, str], Iterable[Any]]


@dataclass(frozen=True)
class Built:
    kernel_counts: dict[str, int]
    checked_for: list[str]  # empty where there is no NVRTC


def local_arch() -> str:
    try:
        return cuda_runtime(0).arch
    except SetupError:
        return DEFAULT_ARCH


def architectures(asked: Sequence[str]) -> list[str]:
    """Those to compile for. Only asking for one makes a missing NVRTC an error."""
    try:
        known = nvrtc.architectures()
    except SetupError:
        if asked:
            raise
        return []
    chosen = [arch if arch.startswith("sm_") else f"sm_{arch}" for arch in asked] or [local_arch()]
    for arch in chosen:
        if arch not in known:
            raise OpgenError(f"this NVRTC does not know {arch}; it has {', '.join(known)}")
    return chosen


def compile_check(sources: Iterable[Source], archs: Sequence[str], track: Tracker) -> None:
    jobs = [(source, arch) for source in dict.fromkeys(sources) for arch in archs]
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        for _ in track(pool.map(lambda job: nvrtc.compile_cubin(*job), jobs), len(jobs), "Compiling"):
            pass
    finally:
        pool.shutdown(cancel_futures=True)


def build(specs: Sequence[Spec], folder: Path, archs: Sequence[str], track: Tracker) -> Built:
    name = folder.resolve().name
    if syntax.name_fault(name) or name == "opgen":
        raise OpgenError(f"the folder's name becomes the package's, and it cannot be {name!r}; try -o build/ops")
    cases = [(spec, case) for spec in specs for case in package.declared_cases(spec)]
    kernels: dict[PurePosixPath, Source] = {}
    for spec, case in track(cases, len(cases), "Generating"):
        kernels |= package.kernel_files(spec, case)
    if archs:
        compile_check(kernels.values(), archs, track)
    texts = {path: source.text for path, source in kernels.items()}
    texts |= {PurePosixPath(f"{spec.name}.py"): shim.shim(spec) for spec in specs}
    texts |= {PurePosixPath("__init__.py"): shim.package_init(list(specs)), PurePosixPath("py.typed"): ""}
    output.write_package(folder, texts)
    return Built({spec.name: sum(path.parts[1] == spec.name for path in kernels) for spec in specs}, list(archs))
