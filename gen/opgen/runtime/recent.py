"""The caches that calls are looked up in."""

from collections import OrderedDict
from collections.abc import Hashable

MOST_KEYS = 1024


class Recent[V](OrderedDict[Hashable, V]):
    """Ever-changing shapes must not leak memory, and what is forgotten is quick to make again."""

    def keep(self, key: Hashable, value: V) -> V:
        # One for one, since a growing number of objects would keep starting Python's garbage collector.
        if len(self) >= MOST_KEYS:
            self.popitem(last=False)
        self[key] = value
        return value
