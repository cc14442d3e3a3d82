"""Every pattern, with memory and undefined behaviour watched, and with threads in reverse order."""

import subprocess

import pytest

from helpers import run_python
from opgen.runtime.host import find_compiler

EVERY_PATTERN = """
    import numpy as np, opgen, pytest
    from helpers import Host, normal
    from opgen.ops import embedding, embedding_bag
    import test_embedding_bag as bags, test_lookup_ops as lookups

    on = Host()
    # Rows and segments, tiles, the sort in one tile and in several, runs and their edges.
    bags.compare_with_numpy(on, normal((2000, 132)), [3, 0, 17001, 130, 1], weighted=True)
    bags.compare_with_numpy(on, normal((9, 132)), [3, 0, 700], weighted=True)
    # The map and its tail, and the sort with a scan.
    lookups.test_table_gradients_are_right_for_any_size_and_skew(on, 2000, 100001, 3, 4)

    table, indices = normal((2000, 132)), np.arange(17000) % 2000
    for bad_indices, bad_offsets in ((indices * 2**20 - 5, [0, 9, 11]), (indices, [0, 2**40, -7])):
        arguments = dict(weight=table, indices=bad_indices, offsets=np.array(bad_offsets))
        arguments["per_sample_weights"] = normal(17000)
        with pytest.raises((IndexError, ValueError)), opgen.deferred_checks():
            embedding_bag(**arguments)
        with pytest.raises((IndexError, ValueError)), opgen.deferred_checks():
            opgen.backward(embedding_bag, arguments, normal((3, 132)))
    print("done")
"""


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
