"""A bounded table for results that are looked up on every call."""

import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

Result = TypeVar("Result")


class Memo(Generic[Result]):
    """Forgets its oldest entry when full. Unlike `lru_cache`, the key is not the arguments."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[Hashable, Result] = {}
        self._lock = threading.Lock()
        self.get = self._entries.get

    def put(self, key: Hashable, result: Result) -> Result:
        with self._lock:
            self._entries[key] = result
            if len(self._entries) > self._capacity:
                del self._entries[next(iter(self._entries))]
        return result

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
