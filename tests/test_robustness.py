"""Repeats, threads, long runs, and calls that are cut short."""

import contextlib
import gc
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opgen
from helpers import assert_equal, f32, integers, normal, run_python
from opgen import ops


def test_repeats_give_the_same_bits_beside_a_busy_stream(gpu):
    cupy = gpu.xp
    skewed = np.minimum(integers(5000, 200_000), integers(5000, 200_000, 1)) ** 2 // 5000
    offsets = np.concatenate([[0], np.sort(integers(100_000, 3000))])
    table, x = normal((5000, 64), "float16"), normal((4100, 4096), "float16")
    calls = [
        (ops.embedding_bag, [table, skewed, offsets, normal(200_000, "float16")]),
        (ops.embedding, [table, skewed[:4000]]),
        (ops.softmax_bag, [table, skewed, offsets, normal(200_000, "float16")]),
        (ops.message_passing, [table, skewed, skewed[::-1].copy()]),
        (ops.layer_norm, [x, x[0], x[1]]),
        (ops.softmax, [x.reshape(4, -1)]),
        (ops.softmax, [x.reshape(41, 100, -1), 1]),
        (ops.log_softmax, [normal((100, 50257), "float16")]),
        (ops.take_along_axis, [x[:, :100], skewed.reshape(-1, 40)[:4100] % 100]),
    ]
    busy, load = cupy.cuda.Stream(non_blocking=True), cupy.ones(2**26, "float32")
    for op, arrays in gpu.put(calls):
        first = None
        for repeat in range(100):
            with busy:
                for _ in range(repeat % 2 * 4):
                    cupy.sin(load, out=load)
            y, pullback = opgen.vjp(op, *arrays)
            results = [each.view("uint16") for each in (y, *pullback(y).values())]
            first = first or results
            assert all(map(cupy.array_equal, results, first))


def test_eight_threads_get_their_own_results_and_errors(on):
    together = threading.Barrier(8)

    def work(number):
        with on.xp.cuda.Stream(non_blocking=True) if on.name == "gpu" else contextlib.nullcontext():
            table, good = f32(integers(9, (50, 8), number)), integers(50, 5000 + number, number)
            together.wait()
            for _ in range(20 if on.name == "gpu" else 2):
                y, gradients = on.gradients(ops.embedding, table, good)
                assert_equal(y, table[good])
                assert_equal(gradients["weight"][:, 0], np.bincount(good, minlength=50))
                expected = (
                    pytest.raises(IndexError, match=f"is {100 + number},") if number % 2 else contextlib.nullcontext()
                )
                with expected, opgen.deferred_checks() if number % 4 > 1 else contextlib.nullcontext():
                    on(ops.embedding, table, np.array([1, 100 + number if number % 2 else 2]))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_calls_on_changing_shapes_leak_no_memory(on):
    """OPGEN_LEAK_CALLS=1000000 makes this a long run."""
    table, indices = on.put([normal((3000, 4)), np.zeros(400, np.int64)])

    def blocks_in_use(start, stop):
        """At their peak, since the garbage collector frees some only now and then."""
        peak = 0
        with opgen.deferred_checks():
            for number in range(start, stop):
                ops.embedding(table[: 2 + number % 2997], indices[: 2 + number // 2997 % 397])
                if number % 50 == 0:
                    peak = max(peak, sys.getallocatedblocks())
        gc.collect()
        return peak, on.xp.get_default_memory_pool().used_bytes() if on.name == "gpu" else 0

    calls = int(os.environ.get("OPGEN_LEAK_CALLS", "12000"))
    (early, early_on_device), (late, late_on_device) = blocks_in_use(0, 4000), blocks_in_use(4000, calls)
    assert late - early < 4000 and late_on_device == early_on_device


def test_the_call_after_running_out_of_memory_works(on):
    row, many = on.put([np.ones((1, 2**18), np.float32), np.zeros(2**22, np.int64)])
    with pytest.raises(MemoryError):
        # The host may promise terabytes that it does not have.
        ops.embedding(row if on.name == "gpu" else np.broadcast_to(row[:, :1], (2, 2**38)), many)
    assert float(ops.embedding(row, many[:2]).sum()) == 2**19


@pytest.mark.parametrize("stage", ["opgen.program.render", "opgen.runtime.cache._checksum"])
def test_the_call_after_ctrl_c_during_a_compile_works(on, tmp_path, stage):
    code = f"""
        import os, pkgutil, signal, numpy as np, helpers, pytest
        from unittest import mock
        from opgen.ops import embedding_bag

        def interrupting(*arguments, original=pkgutil.resolve_name({stage!r}), pending=[signal.SIGINT]):
            while pending:
                os.kill(os.getpid(), pending.pop())
            return original(*arguments)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        on, arguments = helpers.{type(on).__name__}(), (np.ones((3, 2)), np.array([[0, 2]]))
        with mock.patch({stage!r}, interrupting), pytest.raises(KeyboardInterrupt):
            on(embedding_bag, *arguments)
        print(on(embedding_bag, *arguments).tolist())
    """
    assert run_python(code, OPGEN_CACHE_DIR=tmp_path) == "[[2.0, 2.0]]\n"
