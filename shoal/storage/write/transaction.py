"""The one way to write. A transaction owns a draft of edits, the files that it has staged, and its dictionary appends.

Rows pass through `sort`, `stage` and `load`, or `write` for short. Nothing can be seen before `commit`, except new
keys in dictionaries, where an unused one does no harm.
"""

import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shoal.catalog import edits
from shoal.catalog.draft import Draft
from shoal.catalog.effects import changed_id
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.sources import NO_HOLDER, Fate
from shoal.catalog.values import Group, Receipt, Rows, Table, Transaction
from shoal.editlog import failpoints
from shoal.editlog.errors import (
    AlreadyExistsError,
    ConflictError,
    InputError,
    NotFoundError,
    ShoalError,
    UnavailableError,
)
from shoal.recovery.progress import Progress
from shoal.recovery.staging import Staging
from shoal.scheduling.job import Job
from shoal.storage.dictionary.column_ids import assign_ids
from shoal.storage.dictionary.slots import Dictionary
from shoal.storage.format.layout import has_slots
from shoal.storage.partitions.details import WHOLE_TABLE, Range
from shoal.storage.partitions.router import Router
from shoal.storage.views.of_load import ViewRowset, stage_views
from shoal.storage.write import late_rows, prepared_loads
from shoal.storage.write.locks import Claim
from shoal.storage.write.on_backend import Outcome, RemoteRows, stage_rows_remotely
from shoal.storage.write.rowset_writer import RowsetWriter, StagedRows
from shoal.storage.write.serial_order import Footprint, Participant, must_backdate, sources_id
from shoal.storage.write.shared import Shared

_ATTEMPT_SECONDS = 120.0  # within which a task's attempt gets its lock


class Load(NamedTuple):
    """Files are not named by partition. They are bound to partitions only at the commit."""

    rows: StagedRows
    views: list[ViewRowset]
    edit: edits.CommitLoad  # as yet without rowsets


def unnamed_label(row_count: int) -> edits.Label:
    return edits.Label(f"sql-{uuid.uuid4().hex}", 0, row_count)


def require_own_rows(table: Table) -> Table:
    if table.schema.derivation is not None:
        raise InputError(f"{table.name} is a materialized view, so only a refresh changes its rows. Name a table.")
    return table


class WriteTransaction:
    """For one thread. `TransactionManager` begins it, and aborts it unless it was committed."""

    def __init__(
        self,
        shared: Shared,
        participant: Participant,
        staging: Staging,
        progress: Progress,
        job: Job | None,
        claim: Claim | None,
    ) -> None:
        """With a claim, it holds those tables from before its snapshot, and so has no rival there."""
        self.home, self.staging, self.progress = shared.home, staging, progress
        self._shared, self._participant, self._job = shared, participant, job
        self._held: Claim | None = None
        self._read_ids: set[int] = set()
        self._changed_ids: set[int] = set()
        self._assumed_ids: set[int] = set()
        self._loads: list[Load] = []
        self._emptied: list[late_rows.Emptied] = []
        self._last_edits: list[edits.Edit] = []
        self._aborts_prepared = self._is_prepared_again = False
        self.is_erasure = False
        self._dictionary_lock = ExitStack()
        self._pins: dict[int, Claim] = {}  # by table
        self._bound_loads: list[edits.CommitLoad] = []  # as the commit has them
        self._pending_keys: list[edits.AppendDictionary] = []  # that go with the rows, under that lock
        if claim is not None:
            self._hold(claim)
        shared.history.forget_rivals(participant)  # those that it has waited for will be in its snapshot
        try:
            self.draft = Draft(self.home)
        except BaseException:
            self._release()
            raise
        self.base = self.draft.base
        self.is_first_attempt = claim is None

    @property
    def visible(self) -> Snapshot:
        """What a statement reads. Only in a transaction of several statements is that more than `base`."""
        return self.base

    def depend_on(self, table: Table) -> None:
        """Say that what it writes follows from this table's rows in `base`."""
        if self.base.is_live(table.id):
            self._read_ids.add(table.id)

    def will_change(self, table: Table | Group) -> None:
        """Say that its edits were planned on this table's definition, or this group's members, in `base`."""
        self._changed_ids.add(table.id)

    def will_rewrite(self, table: Table) -> None:
        """Say that it reads a table and then writes it."""
        self.depend_on(table)
        self._watch(table)

    def empty(self, table: Table, partitions: Rows, fate: Fate | None, *, is_recoverable: bool) -> None:
        """Remove the rows that these partitions have in `base`. Whatever is loaded into them meanwhile is kept.

        `fate` is that of their files' rows. It is None if those are written again.
        """
        filled = partitions[np.isin(partitions["id"], self.base.rowsets(table, partitions)["partition_id"])]
        self.will_rewrite(table)
        self._emptied.append(late_rows.Emptied(table, filled, is_recoverable))
        holder_ids = {}
        if is_recoverable:
            holder_ids = self.draft.recycle(table, filled)
        else:
            self.draft.clear(table, filled)
        if fate is not None:
            ranges = [(low, high, holder_ids.get(own, NO_HOLDER)) for own, low, high, *_ in partitions.tolist()]
            self.draft.vacate(table, ranges, fate, self.base.position)

    def pin_files(self, table: Table) -> None:
        """Keep compaction away from a table until the end, since its rows are to be named by their places."""
        if table.id not in self._pins:
            claim = Claim(frozenset({table.id}), is_exclusive=False)
            self._shared.bitmaps.acquire(claim, self._note_waiting)
            self._pins[table.id] = claim

    def start_epoch(self, table: Table) -> None:
        """The whole table is being emptied, so files that it knows only from a migration may be loaded again."""
        self._changed_ids.add(sources_id(table.id))
        self.draft.alter(table, table.schema._replace(epoch=table.schema.epoch + 1))

    def assume_sources(self, table: Table) -> None:
        """Say that it leaves rows out, or brings them back, because of what has become of them in `base`."""
        self._assumed_ids.add(sources_id(table.id))

    def will_move(self, table: Table) -> None:
        """Say that its edits replace all of a table's partitions. Whatever is loaded meanwhile is moved too."""
        self.will_rewrite(table)
        self._emptied.append(late_rows.Emptied(table, None))

    def add_after_rows(self, *last: edits.Edit) -> None:
        self._last_edits += last

    def hold_for_load(self, table: Table) -> None:
        """Take now, and not at the commit, the lock that loads into a table share."""
        self._hold(self.claim().joined(Claim(frozenset({table.id}), is_exclusive=False)))

    def abort_prepared_loads(self) -> None:
        """Give up the prepared loads that it leaves no way to commit. Otherwise it is refused for their sake."""
        self._aborts_prepared = True

    def sort(self, router: Router, batches: Iterable[pa.RecordBatch]) -> RowsetWriter:
        """Take in rows that have all of the table's columns."""
        if self._read_ids:
            self._watch(router.table)
        rows = RowsetWriter(router, self._shared.threads, self.progress, self.home.paths.root)
        rows.read(batches)
        return rows

    def stage(self, rows: RowsetWriter) -> StagedRows:
        """Give the rows their slots, and write their files."""
        table, length = rows.router.table, 0
        if has_slots(table):

            def assign(snapshot: Snapshot, group: Group) -> edits.AppendDictionary | None:
                recent = self._shared.recent_keys(group.id, is_wanted=rows.is_small)
                return rows.assign_slots(Dictionary(self.home.paths, snapshot, group, recent), self.staging)

            length = self._add_keys(table, assign, is_small=rows.is_small)
        return StagedRows(rows.router, rows.write(self.staging), length)

    def stage_on_backend(self, table: Table, job: Job, source: RemoteRows[Outcome]) -> tuple[StagedRows, Outcome]:
        """`sort` and `stage` in one, on a backend. Also returns what the source had to say there."""
        results: list[tuple[StagedRows, Outcome]] = []

        def run(snapshot: Snapshot, group: Group | None = None) -> edits.AppendDictionary | None:
            rows, keys, outcome = stage_rows_remotely(self.home, self.staging, job, snapshot, table, source)
            results.append((rows, outcome))
            return keys

        if has_slots(table):
            self._add_keys(table, run, is_small=False)
        else:
            run(self.draft.snapshot)
        return results[0]

    def load(
        self,
        rows: StagedRows,
        labels: Sequence[edits.Label] = (),
        *,
        transaction_id: int | None = None,
        task_key: str = "",
        replaces: tuple[edits.RowsetRef, ...] = (),
        sources: edits.NoteSources | None = None,
        partial: edits.PartialInput | None = None,
        are_new: bool = True,
    ) -> None:
        """Make staged rows, and their views' rows, part of the commit.

        A view may refuse rows that `are_new`. Of rows that are in the table already, it only falls behind.
        """
        table = require_own_rows(rows.router.table) if are_new else rows.router.table
        labels = labels or [unnamed_label(sum(each.rows for each in rows.rowsets.values()))]
        current = self.home.snapshot().find_table_by_id(table.id)  # a view may have been created since `base`
        views = []
        if current is not None and current.schema.views:
            encode, threads, progress = self.encode_values, self._shared.threads, self.progress
            views = stage_views(self.staging, current, rows.rowsets, encode, threads, progress, may_refuse=are_new)
        transaction_id = transaction_id or self.home.reserve_ids()
        edit = edits.CommitLoad(transaction_id, table.id, table.schema_version, tuple(labels), (), replaces, task_key)
        self._loads.append(Load(rows, views, edit._replace(sources=sources, partial=partial)))
        if replaces:
            self.will_change(table)

    def write(self, router: Router, batches: Iterable[pa.RecordBatch], *, are_new: bool = True) -> int:
        """Add rows under a label of their own, and return their count."""
        rows = self.sort(router, batches)
        self.load(self.stage(rows), are_new=are_new)
        return rows.row_count

    def encode_values(self, group_id: int, values: pa.Array) -> pa.Array:
        """The ids of these texts in a column's dictionary. New ones are committed at once. Any thread may ask."""
        with self._shared.appending(group_id) as (snapshot, group):
            ids, keys = assign_ids(Dictionary(self.home.paths, snapshot, group), values, self.staging)
            if keys is not None:
                self._shared.commit(self.staging, [keys])
        return ids

    def count_off(self, table: Table, count: int) -> int:
        """Reserve that many values of a table's AUTO_INCREMENT column, and return the first."""
        [start] = [column.counts_from for column in table.schema.columns if column.counts_from is not None]
        if not self.base.is_live(table.id):  # only this draft has the table
            first = self.draft.snapshot.counter(table) or start
            self.draft.add(edits.SetCounter(table.id, first + count))
            return first
        with self._shared.names.holding("counter", table.id):
            first = self.home.snapshot().counter(table) or start
            self.home.commit_edits(edits.SetCounter(table.id, first + count))
        return first

    def commit(self, *last: edits.Edit) -> Receipt | None:
        """Publish the draft, the rows and then `last`, all or none. Returns the first load's receipt.

        If that says `duplicate`, the label or the task was done before, and nothing at all was committed.
        """
        self.add_after_rows(*last)
        if not any(each.edit.task_key for each in self._loads):
            return self._publish(None)
        attempt = self.prepare(_ATTEMPT_SECONDS)
        if isinstance(attempt, Receipt):
            return attempt
        try:
            return self._shared.commit_prepared(attempt)
        except (UnavailableError, ConflictError):
            with suppress(ShoalError):  # it was prepared only to take its task's lock, and nobody would come back
                self.home.abort(attempt)
            raise

    def prepare(self, seconds: float) -> Transaction | Receipt:
        """Store its one load durably and unseen, for `TransactionManager.commit_prepared`."""
        [load] = self._loads
        receipt = self._publish(self.home.now_ms() + int(seconds * 1000))
        return receipt or self.home.snapshot().transaction(load.edit.transaction_id)

    def prepare_again(self, prepared: Transaction) -> None:
        """Its one load has that transaction's id and labels, and gives it other files."""
        self._is_prepared_again = True
        self._publish(prepared.until_ms)

    def abort(self) -> None:
        """Let go of its locks. Its files are deleted when its staging ends. After a commit, nothing is undone."""
        self._dictionary_lock.close()
        self._release()
        while self._pins:
            self._shared.bitmaps.release(self._pins.popitem()[1])

    def claim(self) -> Claim:
        """The locks that it needs for what it has done so far."""
        own = self._footprint()
        is_exclusive = bool(own.read or own.changed)
        return Claim(own.read | own.written | own.assumed, is_exclusive)

    def changed_table_ids(self) -> list[int]:
        return sorted(each for each in self._footprint().written if each > 0)  # the others stand for sources

    def _watch(self, table: Table) -> None:
        """Keep compaction from mixing later loads with this table's rows in `base`, which would cost a new start."""
        self._participant.watched[table.id] = self.base

    def _add_keys(
        self, table: Table, assign: Callable[[Snapshot, Group], edits.AppendDictionary | None], *, is_small: bool
    ) -> int:
        """`assign` stages the keys that the group's dictionary lacks. Returns the dictionary's length with them."""
        self._commit_keys()
        if self.base.find_group_by_id(table.group_id) is None:  # only this draft has the group
            snapshot = self.draft.snapshot
            if keys := assign(snapshot, snapshot.group_by_id(table.group_id)):
                self.draft.add(keys)
            return self.draft.snapshot.group_by_id(table.group_id).dictionary_length
        # New keys are committed first, so that rivals need not wait for the rows to be written. A small load saves
        # that commit, and keeps the dictionary's lock instead.
        goes_with_rows = is_small and not self.claim().is_exclusive and not self._loads
        if goes_with_rows:
            self.hold_for_load(table)
        snapshot, group = self._dictionary_lock.enter_context(self._shared.appending(table.group_id))
        keys = assign(snapshot, group)
        self._pending_keys = [keys] if keys else []
        if not (keys and goes_with_rows):
            self._commit_keys()
        return group.dictionary_length + (keys.segment.rows if keys else 0)

    def _commit_keys(self) -> None:
        with self._dictionary_lock:
            if self._pending_keys:
                self._shared.commit(self.staging, self._pending_keys)
                self._pending_keys = []
                failpoints.reach("load.dictionary_committed")

    def _footprint(self) -> Footprint:
        changed = self._changed_ids | {changed_id(edit) for edit in self.draft.edits}
        moves = (
            edit
            for edit in self.draft.edits
            if isinstance(edit, edits.VacateSpans | edits.MoveSpans | edits.RewindLoads)
        )
        changed |= {sources_id(edit.table_id) for edit in moves}
        joined = {edit.group_id for edit in self.draft.edits if isinstance(edit, edits.CreateTable | edits.AlterTable)}
        created = {edit.id for edit in self.draft.edits if isinstance(edit, edits.CreateTable | edits.CreateGroup)}
        return Footprint(
            read=frozenset(self._read_ids),
            appended=frozenset(each.edit.table_id for each in self._loads),
            changed=frozenset(each for each in changed - created if each),
            assumed=frozenset(each for each in (self._assumed_ids | joined) - created if each),
            is_erasure=self.is_erasure,
        )

    def _hold(self, claim: Claim) -> None:
        """Rivals may commit while it changes one claim for a larger, so they are looked at only afterwards."""
        if self._held is not None and self._held.covers(claim):
            return
        claim = claim.joined(self._held)
        self._commit_keys()
        self._release()
        self._shared.tables.acquire(claim, self._note_waiting)
        self._held = claim

    def _note_waiting(self) -> None:
        if self._job is not None:
            self._job.step_aside()  # writers that wait for one table must not keep queries from starting
        self.progress("Waiting for another write", 0, None)

    def _release(self) -> None:
        if self._held is not None:
            self._shared.tables.release(self._held)
            self._held = None

    def _publish(self, prepared_until_ms: int | None) -> Receipt | None:
        if not (self.draft.edits or self._loads or self._last_edits):
            if self._read_ids:  # that it found nothing to change holds only at its place in the serial order
                self._shared.history.record(self._take_turn()[0])
            return None
        if self._loads:
            failpoints.reach("load.staged")
        try:
            footprint, first = self._take_turn()
            receipt = self._commit_bound(first, prepared_until_ms)
        except (AlreadyExistsError, NotFoundError) as error:
            if self.home.snapshot().position == self.base.position:
                raise
            raise ConflictError(str(error)) from error  # if it is no rival's doing, a new start meets it sooner
        self._pending_keys = []
        self._dictionary_lock.close()
        if receipt is not None and receipt.duplicate:
            return receipt
        self._shared.history.record(footprint)
        if not self._loads or prepared_until_ms is not None:
            return None
        failpoints.reach("load.committed")
        self._shared.settle(self._bound_loads, self.progress)
        return self._receipt_of(self._loads[0])

    def _receipt_of(self, load: Load) -> Receipt:
        own = load.edit
        return Receipt(own.labels[0].name, own.transaction_id, own.labels[0].rows, self.home.now_ms())

    def _take_turn(self) -> tuple[Footprint, list[edits.Edit]]:
        """Take its locks and its place in the serial order. Also returns edits that must come before its own."""
        footprint, deadline = self._footprint(), time.monotonic() + prepared_loads.PATIENCE_SECONDS
        while True:
            self._hold(self.claim())
            rivals = self._shared.history.rivals_of(self._participant)
            is_backdated = must_backdate(footprint, rivals)
            first = late_rows.guards(self.home, self.base, self._emptied)
            stranded = prepared_loads.stranded_by(self.home, [*first, *self.draft.edits], footprint.changed)
            if not stranded or self._aborts_prepared:
                break
            self._release()
            prepared_loads.wait_for(self.home, self.base, stranded[0], deadline, self.progress)
        # It comes before these loads. So their rows are written again wherever its own would remove or hide them.
        now, loaded_ids = self.home.snapshot(), {each for rival in rivals for each in rival.appended}
        overlaid = [each.rows for each in self._loads if is_backdated and each.edit.table_id in loaded_ids]
        for table_id, rowsets in late_rows.to_carry(self.base, now, self._emptied, overlaid).items():
            table = self.draft.snapshot.table_by_id(table_id)
            rows = late_rows.read_rowsets(self.home.paths, now, table, rowsets)
            self.write(Router(table, self.draft.snapshot), rows, are_new=False)
        aborts = [edits.AbortPrepared(each.id) for each in stranded]
        return footprint._replace(is_backdated=is_backdated), [*aborts, *first]

    def _commit_bound(self, first: list[edits.Edit], prepared_until_ms: int | None) -> Receipt | None:
        """Losing a race to create a partition costs only another look."""
        planned = None
        while True:
            draft = Draft(self.home, *first, *self.draft.edits)
            loads = self._bound_loads = [self._bound(draft, each) for each in self._loads]
            ranges = [edit.ranges for edit in draft.edits if isinstance(edit, edits.AddPartitions)]
            if prepared_until_ms is None:
                commit = [*draft.edits, *self._pending_keys, *loads, *self._last_edits]
            else:
                preparing = edits.PrepareLoad(loads[0], prepared_until_ms, self._is_prepared_again)
                commit = [*draft.edits, *self._pending_keys, preparing]
            try:
                return self._shared.commit(self.staging, commit)
            except AlreadyExistsError:
                if ranges == planned:
                    raise
                planned = ranges

    def _bound(self, draft: Draft, load: Load) -> edits.CommitLoad:
        """Adds to the draft the partitions that the load still lacks."""
        rows, table = load.rows, load.rows.router.table
        current = draft.snapshot.find_table_by_id(table.id)
        if current is None or current.schema_version != table.schema_version:
            raise ConflictError("The table was changed while rows were being written to it.")
        ranges = list(rows.rowsets) if table.schema.partition_columns else [WHOLE_TABLE]
        ids, additions = rows.router.bind(self.home, draft.snapshot, ranges)
        draft.edits += additions

        def placed(within: Range, rowset: edits.Rowset) -> edits.Rowset:
            return rowset._replace(
                partition_id=ids[within], partition_upper=within[1], dictionary_length=rows.dictionary_length
            )

        return load.edit._replace(
            rowsets=tuple(placed(within, rowset) for within, rowset in rows.rowsets.items()),
            view_rowsets=tuple((each.view_id, placed(each.within, each.rowset)) for each in load.views),
        )
