"""How calls are timed and profiled."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import torch

LOOP_SECONDS = 0.015
MEMORY_RATE = 3.0e12  # bytes per second of a plain vectorised map on an H100


def microseconds(call: Callable[[], object]) -> float:
    """Wall clock per call, allocation included: the median of three synchronised loops."""

    def loop(count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    loop(2)
    count = 2
    while (each := loop(count)) * count < LOOP_SECONDS:
        count = int(1.2 * LOOP_SECONDS / each) + 1
    return 1e6 * statistics.median(loop(count) for _ in range(3))


def kernel_times(call: Callable[[], object], repeats: int = 5) -> dict[str, float]:
    """Microseconds on the device per call, by kernel."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
    times: dict[str, float] = defaultdict(float)
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name] += event.device_time / repeats
    return {name: round(value, 1) for name, value in times.items()}
