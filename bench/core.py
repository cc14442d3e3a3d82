"""Times the five core ops on CuPy arrays beside PyTorch eager: `python bench/core.py`."""

import functools
import statistics
from collections import defaultdict

import cupy
import torch
import torch.nn.functional as F

import inputs
import opgen
from opgen import ops
from timing import kernel_times, microseconds

M = 10**6
LOOKUPS = [
    (M, 128, 2**20, "f32", "uniform"),
    (M, 128, 2**20, "f16", "zipf"),
    (M, 32, 2**21, "f16", "uniform"),
    (128256, 4096, 16384, "f16", "zipf"),
    (50257, 768, 65536, "f16", "zipf"),
    (100000, 128, 2**20, "f16", "same"),
    (16, 256, 2**19, "f32", "uniform"),
    (30000, 256, 512, "f32", "zipf"),
]
BAGS = [
    (10 * M, 128, 32768, 64, "f16", "uniform"),
    (M, 128, 32768, 64, "f16", "zipf"),
    (M, 128, 32768, 16, "f32", "uniform"),
    (M, 32, 131072, 16, "f16", "zipf"),
    (M, 32, 131072, 16, "f32", "uniform"),
    (M, 128, 1024, 16, "f32", "zipf"),
    (M, 64, 32768, "ragged", "f32", "zipf"),
    (M, 64, 16, 65536, "f32", "uniform"),
]
ratios = defaultdict(list)
view = cupy.from_dlpack


def compare(group, case, ours, eager, exact=None):
    result = torch.from_dlpack(ours()).double()
    expected = (exact or eager)().double()
    error = ((result - expected).norm() / expected.norm()).item()
    assert error < 2e-3, (group, case, error)
    del result, expected
    checked = microseconds(ours)
    with opgen.deferred_checks():
        deferred, kernels = microseconds(ours), kernel_times(ours)
    peer = microseconds(eager)
    ratios[group].append(peer / deferred)
    kernels = " ".join(f"{name.rpartition('_')[2]}={time}" for name, time in kernels.items())
    print(f"{group:18} {case!s:48} {deferred:7.1f} {checked:7.1f} {peer:8.1f} {kernels}", flush=True)


def both_directions(name, case, peer, weight, *index_arrays):
    op, arrays = getattr(ops, name), [view(each) for each in (weight, *index_arrays)]
    compare(f"{name} fwd", case, lambda: op(*arrays), lambda: peer(weight))
    y = peer(weight.requires_grad_())
    dy = torch.randn_like(y)
    pullback, our_dy = opgen.vjp(op, *arrays)[1], view(dy)

    def exact():
        wide = weight.detach().float().requires_grad_()
        return torch.autograd.grad(peer(wide), wide, dy.float())[0]

    def eager():
        return torch.autograd.grad(y, weight, dy, retain_graph=True)[0]

    compare(f"{name} bwd", case, lambda: pullback(our_dy)["weight"], eager, exact)


def lookup(rows, width, count, dtype, spread):
    at = inputs.indices(rows, count, spread)
    case = rows, width, count, dtype, spread
    both_directions("embedding", case, lambda w: F.embedding(at, w), inputs.normal(rows, width, dtype=dtype), at)


def bag(rows, width, bags, length, dtype, spread):
    lengths = inputs.bag_lengths(bags, length)
    at, offsets = inputs.indices(rows, int(lengths.sum()), spread), lengths.cumsum(0) - lengths
    case, weight = (rows, width, bags, length, dtype, spread), inputs.normal(rows, width, dtype=dtype)
    both_directions("embedding_bag", case, lambda w: F.embedding_bag(at, w, offsets, mode="sum"), weight, at, offsets)


def dense(dtype):
    xs, coeffs = [inputs.normal(2**27, dtype=dtype) for _ in range(4)], [0.5, 2.0, -1.0, 3.0]
    views = [view(x) for x in xs]
    for label, x in (("whole", xs[0]), ("x[1:]", xs[0][1:]), ("1024", xs[0][:1024])):
        compare(
            "hard_sigmoid",
            (dtype, label),
            functools.partial(ops.hard_sigmoid, view(x), 1 / 6),
            lambda x=x: F.hardsigmoid(x),
        )

    def eager():
        return (xs[0] * 0.5).add_(xs[1], alpha=2.0).sub_(xs[2]).add_(xs[3], alpha=3.0)

    compare("eltwise", (dtype, "sum of 4"), lambda: ops.eltwise(views, coeffs), eager)
    a, b = xs[0].view(8192, 16384), xs[1].view(16384, 8192).T
    compare("eltwise", (dtype, "a + b.T"), functools.partial(ops.eltwise, [view(a), view(b)]), lambda: a + b)


def main():
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), "| microseconds: deferred checks, default checks, PyTorch eager")
    for run, cases in ((lookup, LOOKUPS), (bag, BAGS), (dense, [("f32",), ("f16",)])):
        for case in cases:
            run(*case)
            cupy.get_default_memory_pool().free_all_blocks()
            torch.cuda.empty_cache()
    for group, values in ratios.items():
        print(f"{group}: {statistics.geometric_mean(values):.2f}x eager (geometric mean), {min(values):.2f}x at worst")


if __name__ == "__main__":
    main()
