"""What the rest of opgen asks of a place where kernels run."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, MutableSequence, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from opgen.render.cuda import Source

# Takes a number of blocks, the packed arguments and a stream.
type Launcher = Callable[[int, bytes, int], None]

FAULT_FIELDS = 7


class FaultMemory(ABC):
    """The templates' `Faults` record, and its mirror on the host."""

    address: int
    mirror: MutableSequence[int]

    @abstractmethod
    def clear(self) -> None: ...


class Runtime(ABC):
    # Whether another device may be current when a call arrives.
    may_need_activating = False

    def __init__(self) -> None:
        self.modules: dict[Source, Any] = {}

    def unit(self, source: Source, entry: str) -> Source:
        """What is compiled for one entry point of `source`."""
        return source

    def prepare(self, sources: Iterable[Source]) -> None:
        """Compiles, side by side, and loads those of `sources` that are new."""
        new = [source for source in dict.fromkeys(sources) if source not in self.modules]
        if len(new) > 1:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                binaries = list(pool.map(self.compile, new))
        else:
            binaries = list(map(self.compile, new))
        for source, binary in zip(new, binaries, strict=True):
            self.modules.setdefault(source, self.load(binary))

    @abstractmethod
    def compile(self, source: Source) -> bytes: ...

    @abstractmethod
    def load(self, binary: bytes) -> Any: ...

    @abstractmethod
    def launcher(self, source: Source, entry: str, threads: int) -> Launcher: ...

    @abstractmethod
    def new_fault_memory(self) -> FaultMemory: ...

    def activated(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def enter_thread(self) -> None:  # noqa: B027
        """Called once in each thread, before its first launch."""

    def is_capturing(self, stream: int) -> bool:
        return False

    def new_marker(self) -> Sequence[Callable[..., None]]:
        """Two functions: one marks a point in a stream, and the other waits until it is reached."""
        return (lambda stream: None), (lambda: None)

    def synchronize(self) -> None:  # noqa: B027
        """Waits for all work on the device."""
