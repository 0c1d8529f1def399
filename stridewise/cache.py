"""The one cache. Its sections share a budget, and the oldest entries of any section go first.

Everything in it can be rebuilt from metadata, and none of it refers to a user's tensors, functions or modules.
"""

import threading
from collections import deque
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

V = TypeVar("V")

BUDGET = 1 << 15  # in units of about a kilobyte
_oldest_first: deque[tuple["Section[Any]", Hashable]] = deque()
_lock = threading.RLock()  # a finalizer may call the library in the middle of a `put`
_spent = 0


class Section(Generic[V]):
    """Entries of one type and rough size. `get` is a dictionary's own, and takes no lock."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: dict[Hashable, V] = {}
        self.get = self._entries.get

    def put(self, key: Hashable, value: V) -> V:
        """Returns the entry, which is another thread's if that came first."""
        global _spent
        with _lock:
            if key in self._entries:
                return self._entries[key]
            _shrink_to(BUDGET - self._size)
            self._entries[key] = value
            _oldest_first.append((self, key))
            _spent += self._size
            return value


def clear() -> None:
    with _lock:
        _shrink_to(0)


def _shrink_to(budget: int) -> None:
    global _spent
    while _spent > budget:
        section, key = _oldest_first.popleft()
        _spent -= section._size
        del section._entries[key]
