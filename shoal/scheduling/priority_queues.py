"""One compute group's four queues. It has no clock and no thread, so a simulation can drive it too."""

from collections import deque
from collections.abc import Sequence
from typing import Generic, TypeVar

from shoal.editlog.errors import BusyError, InputError

PRIORITIES = ("P1", "P2", "P3", "P4")
HIGHEST, DEFAULT_PRIORITY, LOWEST = 0, 2, 3
_PATIENCE_SECONDS = 5.0
_RESERVED_SHARE = 8  # one place in this many is for P1 alone
_MAX_DELAY_SECONDS = 1.0

Item = TypeVar("Item")


def parse_priority(given: object) -> int:
    if (name := "P" + str(given).strip().upper().removeprefix("P")) not in PRIORITIES:
        raise InputError(f"A priority is P1 (the highest), P2, P3 or P4, not {given!r}.")
    return PRIORITIES.index(name)


def in_turn(waiting: Sequence[Sequence[object]], served_at: Sequence[float], starved_before: float) -> list[int]:
    """The levels that have waiters, highest first, except that one which has long been passed over goes ahead."""
    levels = [level for level, queue in enumerate(waiting) if queue]
    return sorted(levels, key=lambda level: min(served_at[level], starved_before))


class Queues(Generic[Item]):
    def __init__(self, max_running: int, max_queued: int) -> None:
        """`max_queued` is for each level, so that a flood at one refuses nobody at another."""
        self.max_running, self.max_queued = max_running, max_queued
        self.waiting: list[deque[Item]] = [deque() for _ in PRIORITIES]
        self.running = [0] * len(PRIORITIES)
        self._served_at = [0.0] * len(PRIORITIES)
        self._usual_seconds = 0.1

    def delay_seconds(self, level: int) -> float:
        """Returns how long a submitter should hold back. It grows from nothing at a half-full queue."""
        excess = 2 * len(self.waiting[level]) / max(self.max_queued, 1) - 1
        return excess * min(4 * self._usual_seconds, _MAX_DELAY_SECONDS) if 0 < excess < 1 else 0.0

    def offer(self, item: Item, level: int, now: float, *, is_returning: bool = False) -> None:
        """One that has stepped aside in the middle of its work is never turned away."""
        queue = self.waiting[level]
        if not is_returning and len(queue) >= self.max_queued and (queue or not self._has_room(level)):
            ahead = sum(map(len, self.waiting[: level + 1])) + 1
            seconds = max(round(ahead * self._usual_seconds / self.max_running, 1), 0.1)
            raise BusyError(f"The {PRIORITIES[level]} queue is full. Try again in {seconds} s.", seconds)
        if not queue:
            self._served_at[level] = now
        queue.append(item)

    def take(self, now: float) -> Item | None:
        """The next to start, if any may. Call `finish` for it later."""
        for level in in_turn(self.waiting, self._served_at, now - _PATIENCE_SECONDS):
            if self._has_room(level):
                self.running[level] += 1
                self._served_at[level] = now
                return self.waiting[level].popleft()
        return None

    def finish(self, level: int, seconds: float) -> None:
        self.running[level] -= 1
        self._usual_seconds += (seconds - self._usual_seconds) / 10

    def _has_room(self, level: int) -> bool:
        shared_count = self.max_running - self.max_running // _RESERVED_SHARE
        return sum(self.running) < self.max_running and (level == HIGHEST or sum(self.running[1:]) < shared_count)
