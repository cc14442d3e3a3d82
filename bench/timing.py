"""Time, peak memory and kernels of a call on PyTorch's device."""

from collections import defaultdict
from collections.abc import Callable

import torch

from inputs import ON_GPU
from opgen.tools import timing

MEMORY_RATE = 3.0e12  # bytes per second of a plain vectorised map on an H100


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def microseconds(call: Callable[[], object], seconds: float = timing.LOOP_SECONDS) -> float:
    return timing.microseconds(call, synchronize, seconds)


def peak_bytes(call: Callable[[], object]) -> int:
    """Results and scratch memory together, from PyTorch's allocator."""
    if not ON_GPU:
        return 0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    # Or a slow call would still be running in the next worker's turn.
    synchronize()
    return torch.cuda.max_memory_allocated() - before


def kernel_times(call: Callable[[], object], repeats: int = 5) -> dict[str, float]:
    """Microseconds per call by kernel. Kernels overlap, so each counts from the end of the one before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            call()
        synchronize()
    kernels = [each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA]
    times: dict[str, float] = defaultdict(float)
    latest = 0.0
    for kernel in sorted(kernels, key=lambda each: each.time_range.end):
        times[kernel.name] += (kernel.time_range.end - max(latest, kernel.time_range.start)) / repeats
        latest = kernel.time_range.end
    return {name: round(value, 1) for name, value in times.items()}
