"""NVRTC, which needs no GPU.

CuPy's documented entry points force denormals to zero, so this module alone uses its raw binding.
"""

from typing import Any

from opgen.errors import CompileError, SetupError
from opgen.render.cuda import Source
from opgen.runtime import cache

# Without contraction a formula rounds the same way wherever it is repeated: `s - max(s)` is exactly 0.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false")


def _binding() -> Any:
    try:
        from cupy.cuda import nvrtc

        nvrtc.getVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise SetupError(
            "opgen compiles GPU kernels with NVRTC through CuPy. Install opgen with its `cuda13` extra, "
            f"or `cuda12` for drivers older than 580. ({str(error).strip().splitlines()[0]})"
        ) from error
    return nvrtc


def version() -> tuple[int, int]:
    major, minor = _binding().getVersion()
    return major, minor


def architectures() -> list[str]:
    return [f"sm_{number}" for number in _binding().getSupportedArchs()]


def _compile(source: Source, arch: str, *more: str) -> tuple[bytes, str]:
    nvrtc = _binding()
    program = nvrtc.createProgram(source.text, "kernel.cu", [], [])
    try:
        macros = [f"-D{name}={value}" for name, value in source.macros]
        nvrtc.compileProgram(program, [*_OPTIONS, f"--gpu-architecture={arch}", *macros, *more])
        # CuPy drops the final zero byte, which is part of the file.
        return nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError:
        raise CompileError(f"NVRTC refused a generated kernel:\n{nvrtc.getProgramLog(program)[:4000]}") from None
    finally:
        nvrtc.destroyProgram(program)


def compile_cubin(source: Source, arch: str) -> bytes:
    return cache.cached((version(), arch, _OPTIONS, source), lambda: _compile(source, arch)[0])


def resource_report(source: Source, arch: str) -> str:
    """What the assembler says about registers, shared memory and spills."""
    # From 12.9 on NVRTC has a cache of its own, and a hit says nothing.
    uncached = ["--no-cache"] if version() >= (12, 9) else []
    return _compile(source, arch, "--ptxas-options=-v", *uncached)[1]
