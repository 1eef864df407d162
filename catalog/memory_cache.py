"""Remembers values up to a number of bytes. A count would not do: one footer may be 1 KB or 10 MB."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

_ENTRY_BYTES = 500  # a key, and its place in a dict


class MemoryCache(Generic[Result]):
    """Entries are young or old. When the young fill half the room, the old are forgotten and the young become old.

    So whatever is in use stays, and most hits are one look-up with no lock.
    """

    def __init__(self, most_bytes: int) -> None:
        self._half_bytes = most_bytes // 2
        self._lock = threading.Lock()
        self._young: dict[Hashable, tuple[Result, int]] = {}
        self._old: dict[Hashable, tuple[Result, int]] = {}
        self._young_bytes = 0

    def get(self, key: Hashable) -> Result | None:
        entry = self._young.get(key)
        if entry is None and (entry := self._old.get(key)) is not None:
            self.put(key, *entry)
        return None if entry is None else entry[0]

    def put(self, key: Hashable, value: Result, size_bytes: int) -> None:
        needed_bytes = size_bytes + _ENTRY_BYTES
        if needed_bytes > self._half_bytes:
            return
        with self._lock:
            if self._young_bytes + needed_bytes > self._half_bytes:
                self._old, self._young, self._young_bytes = self._young, {}, 0
            self._young[key] = value, size_bytes
            self._young_bytes += needed_bytes

    def forget(self, is_unwanted: Callable[[Any], bool]) -> None:
        """It is given each key."""
        with self._lock:
            for key in list(filter(is_unwanted, self._young)):
                self._young_bytes -= self._young.pop(key)[1] + _ENTRY_BYTES
            for key in list(filter(is_unwanted, self._old)):
                del self._old[key]

    def clear(self) -> None:
        with self._lock:
            self._young, self._old, self._young_bytes = {}, {}, 0


class CachedFunction(Generic[*Arguments, Result]):
    def __init__(self, compute: Callable[[*Arguments], Result], most_bytes: int, weigh: Callable[..., int]) -> None:
        self._compute, self._weigh = compute, weigh
        self.cache = MemoryCache[tuple[Result]](most_bytes)  # in a tuple, since None may be a result
        self.miss_count = 0

    def __call__(self, *arguments: *Arguments) -> Result:
        found = self.cache.get(arguments)
        if found is None:
            self.miss_count += 1
            found = (self._compute(*arguments),)
            self.cache.put(arguments, found, self._weigh(*found, *arguments))
        return found[0]


def cached(
    most_bytes: int, weigh: Callable[..., int] = lambda *_: 0
) -> Callable[[Callable[[*Arguments], Result]], CachedFunction[*Arguments, Result]]:
    """`weigh` is given a result and then its arguments, and estimates the bytes that they hold."""
    return lambda compute: CachedFunction(compute, most_bytes, weigh)
