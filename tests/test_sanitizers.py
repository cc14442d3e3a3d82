"""Every pattern, with memory and undefined behaviour watched, and with threads in reverse order."""

import shutil
import subprocess

import pytest

from helpers import run_python
from opgen.runtime.host import find_compiler

EVERY_PATTERN = "import every_pattern, helpers; every_pattern.main(helpers.Host())"


def sanitized(code):
    library = subprocess.run([*find_compiler(), "-print-file-name=libasan.so"], capture_output=True, text=True).stdout
    if "/" not in library:
        pytest.skip("the compiler has no AddressSanitizer")
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    return run_python(code, OPGEN_HOST_FLAGS=flags, LD_PRELOAD=library.strip(), ASAN_OPTIONS="detect_leaks=0")


def test_patterns_under_address_and_undefined_behaviour_sanitizers():
    assert sanitized(EVERY_PATTERN).endswith("done\n")


def test_the_sanitizer_sees_a_kernel_read_out_of_range():
    with pytest.raises(AssertionError, match="heap-buffer-overflow"):
        sanitized("""
            import numpy as np, opgen.ops
            opgen.ops.hard_sigmoid(np.lib.stride_tricks.as_strided(np.zeros(1000), (1001,)))
        """)


def test_patterns_with_threads_in_reverse_order():
    assert run_python(EVERY_PATTERN, OPGEN_HOST_FLAGS="-DREVERSE_THREADS").endswith("done\n")


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "initcheck", "synccheck"])
def test_patterns_under_compute_sanitizer(gpu, tool):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not installed")
    # Without the pool, every array is an allocation of its own, whose bounds and first use the tool can see.
    code = "import cupy, every_pattern, helpers; cupy.cuda.set_allocator(None); every_pattern.main(helpers.Gpu())"
    output = run_python(code, under=["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"])
    assert "done\n" in output
