"""How long a call takes."""

import statistics
import time
from collections.abc import Callable

LOOP_SECONDS = 0.015


def microseconds(call: Callable[[], object], synchronize: Callable[[], object], seconds: float = LOOP_SECONDS) -> float:
    """Wall clock per call, allocation included: the median of three synchronised loops of at least `seconds`."""

    def loop(count: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        synchronize()
        return (time.perf_counter() - start) / count

    count = 1
    loop(count)
    while (each := loop(count)) * count < seconds:
        count = int(1.2 * seconds / each) + 1
    return 1e6 * statistics.median([each, loop(count), loop(count)])
