"""The one cache. Its sections share two budgets, and what has not been used for longest goes first.

A budget has two generations. A hit in the newer one is a plain dictionary's, and a hit in the older one moves the entry
over. When the newer one is full, it becomes the older one. Everything can be rebuilt from metadata, and nothing refers
to a user's tensors, functions or modules.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

V = TypeVar("V")

_lock = threading.RLock()  # a finalizer may call the library in the middle of a `put`


class Budget:
    def __init__(self, kilobytes: int) -> None:
        self.kilobytes, self.spent = kilobytes, 0  # by a generation, roughly
        self.sections: list[Section[Any]] = []

    def age(self) -> None:
        self.spent = 0
        for section in self.sections:
            section.older = dict(section)
            section.clear()


FOR_ONE_SIZE = Budget(1 << 15)
FOR_ALL_SIZES = Budget(1 << 16)  # dearer to rebuild, so a stream of new sizes must not push it out


class Section(dict[Hashable, V]):
    """Entries of one type, each of about so many kilobytes. `find` gives None for a miss, and takes no lock."""

    def __init__(self, kilobytes: int, budget: Budget = FOR_ONE_SIZE) -> None:
        self._kilobytes, self._budget = kilobytes, budget
        self.older: dict[Hashable, V] = {}
        self.find: Callable[[Hashable], V | None] = self.__getitem__
        budget.sections.append(self)

    def __missing__(self, key: Hashable) -> V | None:
        value = self.older.get(key) if self.older else None
        return None if value is None else self.put(key, value)

    def put(self, key: Hashable, value: V) -> V:
        """Returns the entry, which is another thread's if that came first."""
        with _lock:
            if self._budget.spent + self._kilobytes > self._budget.kilobytes:
                self._budget.age()
            self._budget.spent += self._kilobytes
            return self.setdefault(key, value)


def clear() -> None:
    with _lock:
        for budget in (FOR_ONE_SIZE, FOR_ALL_SIZES) * 2:
            budget.age()
