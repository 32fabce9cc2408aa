"""A bounded cache that evicts the least recently used entry."""

from collections import OrderedDict
from collections.abc import Hashable


class LRUCache[Entry]:
    """Each dictionary operation is atomic, so threads share the cache without a lock."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Hashable, Entry] = OrderedDict()

    def get(self, key: Hashable) -> Entry | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key]
        except KeyError:
            return None

    def put(self, key: Hashable, entry: Entry) -> Entry:
        """Store `entry` and return it."""
        self._entries[key] = entry
        if len(self._entries) > self._capacity:
            self._entries.popitem(last=False)
        return entry
