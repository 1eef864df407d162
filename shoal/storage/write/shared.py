"""What the transactions of one home share: their locks, their history, and the last step of every commit."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from shoal.catalog import edits
from shoal.catalog.effects import new_rowsets
from shoal.catalog.schema import UNIQUE
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Group, Receipt, Status, Transaction
from shoal.editlog import failpoints
from shoal.editlog.errors import ConflictError, OutcomeUnknownError, ShoalError
from shoal.recovery.home import Home
from shoal.recovery.progress import Progress, silent
from shoal.recovery.staging import Staging
from shoal.storage.dictionary.slots import RecentKeys
from shoal.storage.partitions.details import WHOLE_TABLE
from shoal.storage.write.locks import NamedLocks, TableLocks
from shoal.storage.write.marking import Marker
from shoal.storage.write.serial_order import Footprint, History

_MAX_RECENT_GROUP_COUNT = 8
_LEAST_SETTLED_ROWS = 256

OnRowset = Callable[[int, int, int], None]  # a table or a group, and a range within the partition that has gained one


class Shared:
    def __init__(self, home: Home, threads: int) -> None:
        self.home, self.threads = home, threads
        self.names, self.tables, self.history = NamedLocks(), TableLocks(), History()
        self.inputs = TableLocks()  # its claims are on hashes of the files and frames that are being loaded
        # Whoever changes a table's bitmaps, or the files that they are about, has its claim here.
        self.bitmaps = TableLocks()
        self.on_rowset: OnRowset = lambda owner_id, lower, upper: None
        self._recent_keys: dict[int, RecentKeys] = {}  # by group, the least recently used first
        self._recent_keys_lock = threading.Lock()

    def commit(self, staging: Staging, commit: Sequence[edits.Edit]) -> Receipt | None:
        """The files that these edits name pass from the staging to the catalog."""
        staging.sync()
        rowset_ids = [rowset.id for edit in commit for rowset in new_rowsets(edit)]
        try:
            receipt = self.home.commit_edits(*commit)
        except (OutcomeUnknownError, KeyboardInterrupt):  # It may have gone through, so no ROLLBACK may delete these.
            staging.keep(rowset_ids)
            raise
        if receipt is None or not receipt.duplicate:
            staging.keep(rowset_ids)
            for edit in commit:
                self._announce(edit)
        return receipt

    def commit_prepared(self, transaction: Transaction) -> Receipt:
        """The caller holds the table's lock."""
        snapshot = self.home.snapshot()
        is_waiting = transaction.status == Status.PREPARED == snapshot.transaction(transaction.id).status
        receipt = self.home.commit(transaction)
        if is_waiting and not receipt.duplicate:
            load, tables = snapshot.prepared_load(transaction.id), frozenset({transaction.table_id})
            self.history.record(Footprint(read=tables if load.partial else frozenset(), appended=tables))
            self._announce(load)
            self.settle([load])
        return receipt

    def settle(self, loads: Sequence[edits.CommitLoad], progress: Progress = silent) -> None:
        """Marks the rows that committed loads have replaced. A few are left for compaction, which marks many at once.

        Readers work out whatever is not marked, so nothing that goes wrong here may look like a failure of the load.
        """
        for load in loads:
            partition_ids = [each.partition_id for each in load.rowsets if each.rows >= _LEAST_SETTLED_ROWS]
            table = self.home.snapshot().find_table_by_id(load.table_id) if partition_ids else None
            if table is not None and table.schema.model == UNIQUE:
                with suppress(ShoalError, MemoryError, OSError):
                    self.mark(table.id, partition_ids, progress)

    def mark(self, table_id: int, partition_ids: Sequence[int], progress: Progress = silent) -> None:
        """Brings these partitions' bitmaps up to date, in one commit."""
        with self.bitmaps.holding_alone(table_id, progress), self.home.staging() as staging:
            snapshot = self.home.snapshot()
            table = snapshot.table_by_id(table_id)
            markers = (Marker(self.home.paths, snapshot, table, each, self.threads) for each in partition_ids)
            if commit := [edit for marker in markers for edit in marker.stage(staging, progress)]:
                failpoints.reach("marking.staged")
                self.commit(staging, commit)

    @contextmanager
    def appending(self, group_id: int) -> Iterator[tuple[Snapshot, Group]]:
        """A dictionary as it is now, and as it stays until the end.

        The lock only saves work, since an append is a compare-and-set on the dictionary's length.
        """
        with self.names.holding("dictionary", group_id), ExitStack() as stack:
            if self.home.is_replicated:
                stack.enter_context(self.home.locks.hold(f"dictionary {group_id}"))
            snapshot = self.home.snapshot()
            if (group := snapshot.find_group_by_id(group_id)) is None:
                raise ConflictError("A colocate group or a view was dropped while rows were being written for it.")
            yield snapshot, group

    def recent_keys(self, group_id: int, *, is_wanted: bool) -> RecentKeys | None:
        """A load that does not want them would leave them incomplete, so they are forgotten."""
        with self._recent_keys_lock:
            recent = self._recent_keys.pop(group_id, None) or RecentKeys()
            if not is_wanted:
                return None
            self._recent_keys[group_id] = recent
            if len(self._recent_keys) > _MAX_RECENT_GROUP_COUNT:
                del self._recent_keys[next(iter(self._recent_keys))]
        return recent

    def _announce(self, edit: edits.Edit) -> None:
        if isinstance(edit, edits.AppendDictionary):
            self.on_rowset(edit.group_id, *WHOLE_TABLE)
        elif isinstance(edit, edits.CommitLoad):
            for rowset in edit.rowsets:
                self.on_rowset(edit.table_id, rowset.partition_upper - 1, rowset.partition_upper)
        elif isinstance(edit, edits.DeleteRows):
            self.on_rowset(edit.table_id, edit.output.partition_upper - 1, edit.output.partition_upper)
