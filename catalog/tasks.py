"""Commits one of a task's rival attempts. The lock orders them, and the key in the commit record decides.

The notes alone would not do: a crash before the Commit note, or a pause past the lock's expiry, would commit twice.
"""

from contextlib import suppress
from typing import Protocol

from shoal.catalog import edits
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.task_locks import Locks
from shoal.catalog.values import Receipt, Transaction
from shoal.editlog import failpoints
from shoal.editlog.errors import InputError


class _Catalog(Protocol):
    locks: Locks

    def snapshot(self) -> Snapshot: ...

    def commit_edits(self, *commit: edits.Edit) -> Receipt | None: ...


def _roll_back(catalog: _Catalog, transaction_id: int) -> None:
    with suppress(InputError):  # it has been committed, or forgotten
        catalog.commit_edits(edits.AbortPrepared(transaction_id))


def commit_attempt(catalog: _Catalog, attempt: Transaction) -> Receipt:
    """A loser is rolled back, and gets the winner's receipt."""

    def rivals() -> list[int]:
        return [
            each.id
            for each in catalog.snapshot().prepared()
            if (each.table_id, each.task_key) == (attempt.table_id, attempt.task_key)
        ]

    # After a restore, the notes of the abandoned future must not be found.
    with catalog.locks.hold(f"{catalog.snapshot().incarnation} {attempt.table_id} {attempt.task_key}") as notes:
        earlier = notes.record_prepare(attempt.id)
        if earlier is not None and earlier != attempt.id and {earlier, attempt.id} <= set(rivals()):
            _roll_back(catalog, earlier)
        failpoints.reach("task.before_commit")
        receipt = catalog.commit_edits(edits.CommitPrepared(attempt.id))
        assert receipt is not None
        notes.record_commit(receipt.transaction_id)
        for loser in rivals():
            _roll_back(catalog, loser)
    return receipt
