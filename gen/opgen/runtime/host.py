"""Runs generated kernels on the CPU, through the system's C++ compiler and templates/host.h."""

import ctypes
import functools
import mmap
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from opgen import resources
from opgen.errors import CompileError, SetupError
from opgen.render.cuda import Source
from opgen.runtime import cache
from opgen.runtime.base import FAULT_FIELDS, FaultMemory, Launcher, Runtime

# Hidden visibility keeps the loader from merging the shared memory of different kernels by its name.
_FLAGS = (
    "-std=c++17 -O1 -shared -fPIC -fvisibility=hidden -fwrapv -fno-strict-aliasing -ffp-contract=off "
    "-fno-math-errno -pipe -w"
)
_MOST_THREADS = 1024
# An odd multiple of a cache line, so that the tops of the stacks do not share one cache set.
_STACK_BYTES = 256 * 1024 + 11 * 64


def find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if found := shutil.which(command[0]):
            return [found, *command[1:]]
    missing = f"CXX is set to {chosen[0]!r}, which was not found" if chosen else "none was found"
    raise SetupError(
        f"opgen runs arrays in host memory through a C++ compiler, and {missing}. Install g++ or clang++ "
        "(`apt install g++`), or pass GPU arrays, which need opgen's `cuda13` or `cuda12` extra."
    )


class _HostFaults(FaultMemory):
    def __init__(self) -> None:
        mirror = (ctypes.c_int64 * FAULT_FIELDS)()
        self.record = (ctypes.c_uint64 * 3)(0, 0, ctypes.addressof(mirror))
        self.address = ctypes.addressof(self.record)
        self.mirror = mirror  # type: ignore[assignment]

    def clear(self) -> None:
        self.record[0] = self.mirror[0] = 0


class HostRuntime(Runtime):
    def __init__(self) -> None:
        super().__init__()
        self.stacks = mmap.mmap(-1, _MOST_THREADS * _STACK_BYTES, flags=mmap.MAP_PRIVATE)
        self.stacks_address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(self.stacks)))

    def compile(self, source: Source) -> bytes:
        entries = re.findall(r"__launch_bounds__\([^)]+\) (\w+)", source.text)
        header = (resources.TEMPLATES / "host.h").read_text("utf-8")
        text = "\n".join([header, source.text, *(f"HOST_ENTRY({entry})" for entry in entries)])
        flags = [*_FLAGS.split(), *shlex.split(os.environ.get("OPGEN_HOST_FLAGS", ""))]
        command = [*find_compiler(), *flags, *(f"-D{name}={value}" for name, value in source.macros)]

        def run_compiler() -> bytes:
            with tempfile.TemporaryDirectory() as folder:
                library = Path(folder, "kernel.so")
                done = subprocess.run(
                    [*command, "-x", "c++", "-", "-o", str(library)],
                    input=text,
                    capture_output=True,
                    encoding="utf-8",
                    errors="replace",
                )
                if done.returncode:
                    raise CompileError(f"{command[0]} refused a generated kernel:\n{done.stderr[:4000]}")
                return library.read_bytes()

        return cache.cached((platform.machine(), platform.libc_ver(), command, text), run_compiler)

    def load(self, binary: bytes) -> ctypes.PyDLL:
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(binary)
            file.flush()
            # PyDLL keeps the interpreter's lock, and so makes threads take turns at the emulator's state.
            return ctypes.PyDLL(file.name)

    def launcher(self, source: Source, entry: str, threads: int) -> Launcher:
        function = getattr(self.modules[source], f"launch_{entry}")
        function.restype = ctypes.c_bool

        def launch(blocks: int, arguments: bytes, stream: int) -> None:
            if not function(blocks, threads, arguments, self.stacks_address, ctypes.c_ulong(_STACK_BYTES)):
                raise RuntimeError(f"the threads of {entry} wait for each other for ever")

        return launch

    def new_fault_memory(self) -> FaultMemory:
        return _HostFaults()


@functools.cache
def host_runtime() -> HostRuntime:
    return HostRuntime()
