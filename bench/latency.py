"""What a call costs when the kernel is negligible: `python bench/latency.py`."""

import itertools
import os
import tempfile
import time

import cupy
import torch
import torch.nn.functional as F

import opgen
from opgen import ops, resources
from timing import microseconds


def warm_calls() -> dict[str, float]:
    x, dy = torch.randn(1024, device="cuda"), torch.ones(1024, device="cuda")
    array, leaf, hard_sigmoid = cupy.from_dlpack(x), x.clone().requires_grad_(), ops.hard_sigmoid
    calls = {
        "opgen, CuPy array": lambda: hard_sigmoid(array),
        "CuPy's tanh": lambda: cupy.tanh(array),
        "opgen, tensor": lambda: hard_sigmoid(x),
        "PyTorch's hardsigmoid": lambda: F.hardsigmoid(x),
        "opgen, tensor, forward and backward": lambda: torch.autograd.grad(hard_sigmoid(leaf), leaf, dy),
        "PyTorch's hardsigmoid, forward and backward": lambda: torch.autograd.grad(F.hardsigmoid(leaf), leaf, dy),
    }
    # More sizes than opgen remembers, so that every call meets a new one.
    table, at = torch.randn(1000, 16, device="cuda"), torch.zeros(4000, dtype=torch.long, device="cuda")
    batches, offsets = (
        itertools.cycle([at[:size] for size in range(1000, 2100)]),
        torch.arange(0, 1000, 2, device="cuda"),
    )
    first = next(batches)
    calls["opgen, a small bag"] = lambda: ops.embedding_bag(table, first, offsets)
    calls["opgen, a small bag of a new size"] = lambda: ops.embedding_bag(table, next(batches), offsets)
    calls["PyTorch's embedding_bag"] = lambda: F.embedding_bag(first, table, offsets, mode="sum")
    # In turns, so that a drift of the host's speed touches all alike.
    with opgen.deferred_checks():
        rounds = [{name: microseconds(call) for name, call in calls.items()} for _ in range(5)]
    return {name: sorted(each[name] for each in rounds)[2] for name in calls}


def first_calls() -> dict[str, float]:
    """Seconds from a spec file to a result, in a warm process with an empty cache."""
    x, at = cupy.ones((4096, 64), "float16"), cupy.zeros(10000, "int64")
    calls = {
        "an elementwise op": ("mish", [x]),
        "a row op": ("layer_norm", [x]),
        "a bag": ("embedding_bag", [x, at, at[:100]]),
        "an op with a sort": ("message_passing", [x, at, at]),
    }
    seconds = {}
    for label, (name, arguments) in calls.items():
        start = time.perf_counter()
        opgen.load(resources.SPECS / f"{name}.yaml")(*arguments)
        opgen.synchronize()
        seconds[label] = time.perf_counter() - start
    return seconds


def main() -> None:
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC has a cache of its own
    with tempfile.TemporaryDirectory() as os.environ["OPGEN_CACHE_DIR"]:
        for name, value in warm_calls().items():
            print(f"{value:8.1f} us  {name}")
        for name, value in first_calls().items():
            print(f"{value:8.2f} s   first call of {name}")


if __name__ == "__main__":
    main()
