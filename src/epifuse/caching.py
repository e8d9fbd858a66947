"""A bounded in-memory cache for results that are looked up on every call."""

import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

Result = TypeVar("Result")


class Memo(Generic[Result]):
    """A thread-safe cache that evicts its oldest entry when full.

    Unlike with `functools.lru_cache`, the caller builds the key, which need not be a function's
    arguments. `get` is the dictionary's own method, so a lookup takes no lock and runs no Python.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[Hashable, Result] = {}
        self._lock = threading.Lock()
        self.get = self._entries.get

    def put(self, key: Hashable, result: Result) -> Result:
        """Store `result` under `key`, and return `result`."""
        with self._lock:
            self._entries[key] = result
            if len(self._entries) > self._capacity:
                del self._entries[next(iter(self._entries))]
        return result

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
