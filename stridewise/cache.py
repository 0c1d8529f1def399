"""The one cache. Its sections share a budget, and what has not been used for longest goes first.

It has two generations. A hit in the newer one is a plain dictionary's, and a hit in the older one moves the entry over.
When the newer one is full, it becomes the older one. Everything can be rebuilt from metadata, and nothing refers to a
user's tensors, functions or modules.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

V = TypeVar("V")

BUDGET = 1 << 15  # of a generation, in kilobytes, roughly
_sections: list["Section[Any]"] = []
_lock = threading.RLock()  # a finalizer may call the library in the middle of a `put`
_spent = 0


class Section(dict[Hashable, V]):
    """Entries of one type, each of about so many kilobytes. `find` gives None for a miss, and takes no lock."""

    def __init__(self, kilobytes: int) -> None:
        self._kilobytes = kilobytes
        self._older: dict[Hashable, V] = {}
        self.find: Callable[[Hashable], V | None] = self.__getitem__
        _sections.append(self)

    def __missing__(self, key: Hashable) -> V | None:
        value = self._older.get(key) if self._older else None
        return None if value is None else self.put(key, value)

    def put(self, key: Hashable, value: V) -> V:
        """Returns the entry, which is another thread's if that came first."""
        global _spent
        with _lock:
            if _spent + self._kilobytes > BUDGET:
                _age()
            _spent += self._kilobytes
            return self.setdefault(key, value)


def clear() -> None:
    with _lock:
        _age()
        _age()


def _age() -> None:
    global _spent
    _spent = 0
    for section in _sections:
        section._older = dict(section)
        section.clear()
