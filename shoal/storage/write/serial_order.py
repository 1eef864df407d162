"""Gives each transaction a place in one serial order, or finds that it has none.

A transaction reads the snapshot that it began with. Its *rivals* are those that have committed since.

- If no rival wrote a table that it read, it takes effect when it commits.
- Otherwise it is *backdated*: it takes effect when it began, before its rivals. That is sound only if they would have
  done the same had it been there. So none may have read what it writes, or have done more than add rows to it. Nor may
  any have been backdated itself, since the two could then each come before the other.
- Otherwise it starts again, and this time has its tables to itself from the start.
"""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from shoal.catalog.snapshot import Snapshot
from shoal.editlog.errors import ConflictError


class Footprint(NamedTuple):
    """What a transaction did, by the ids of tables and of colocate groups."""

    read: frozenset[int] = frozenset()
    appended: frozenset[int] = frozenset()  # rows were added
    changed: frozenset[int] = frozenset()  # rows were removed, or the definition or the partitions changed
    assumed: frozenset[int] = frozenset()  # must not have changed: a group that it joins, or a table's sources
    is_backdated: bool = False
    is_erasure: bool = False  # nothing may go before it, and so copy the rows that it has erased

    @property
    def written(self) -> frozenset[int]:
        return self.appended | self.changed


def sources_id(table_id: int) -> int:
    """Stands in a footprint for what has become of the rows of a table's files and frames."""
    return -table_id


def must_backdate(own: Footprint, rivals: Collection[Footprint]) -> bool:
    """Raises if it can come neither after its rivals nor before them."""
    for rival in rivals:
        if own.changed & (rival.changed | rival.assumed) or own.assumed & rival.changed:
            raise ConflictError("Another statement has changed the same table meanwhile. Try it again.")
    if not any(own.read & rival.written for rival in rivals):
        return False
    for rival in rivals:
        depends_on_it = own.written & (rival.read | rival.changed) or rival.is_erasure
        if depends_on_it or (rival.is_backdated and rival.written & (own.read | own.written)):
            raise ConflictError("Rows that this statement read have changed meanwhile. Try it again.")
    return True


@dataclass(eq=False)
class Participant:
    """An open transaction, as the others know it."""

    rivals: set[Footprint] = field(default_factory=set)  # equal ones count once, so a flood of loads takes no memory
    watched: dict[int, Snapshot] = field(default_factory=dict)  # by table: what it must tell later loads apart from


class History:
    """Tells each open transaction of those that commit. Only one process writes a home, so memory is enough."""

    def __init__(self) -> None:
        self._open: set[Participant] = set()
        self._lock = threading.Lock()

    @contextmanager
    def taking_part(self) -> Iterator[Participant]:
        """Take the snapshot only once inside, so that no commit falls between the two."""
        participant = Participant()
        with self._lock:
            self._open.add(participant)
        try:
            yield participant
        finally:
            with self._lock:
                self._open.remove(participant)

    def record(self, footprint: Footprint) -> None:
        """The caller still holds the locks of these tables."""
        with self._lock:
            for participant in self._open:
                participant.rivals.add(footprint)

    def forget_rivals(self, participant: Participant) -> None:
        with self._lock:
            participant.rivals.clear()

    def rivals_of(self, participant: Participant) -> list[Footprint]:
        with self._lock:
            return list(participant.rivals)

    def horizon(self, table_id: int) -> Snapshot | None:
        """Loads after this snapshot are to stay in files of their own, since a transaction may have to move them."""
        with self._lock:
            snapshots = [each.watched[table_id] for each in self._open if table_id in each.watched]
        return min(snapshots, key=lambda snapshot: snapshot.position, default=None)
