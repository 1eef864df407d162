"""A load as a transaction: stage files, then publish them with their label in one commit."""

import hashlib
import threading
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.catalog import edits
from shoal.catalog.checks import check_label, check_task_key
from shoal.catalog.draft import Draft
from shoal.catalog.schema import check_name, split_table_name
from shoal.catalog.snapshot_subset import Excerpt
from shoal.catalog.values import Group, Receipt, Table, Transaction
from shoal.editlog import failpoints
from shoal.editlog.errors import AlreadyExistsError, ConflictError, InputError, LabelError, ShoalError, UnavailableError
from shoal.ingest.backend_task import LoadTask, Sources, Written, is_portable, read_sources, stage_load
from shoal.ingest.constraints import Completer
from shoal.ingest.infer_table import check_options, default_bucket_count, design_schema, match_columns
from shoal.ingest.options import LoadOptions, LoadReceipt
from shoal.ingest.sources.base import Input
from shoal.recovery.home import Home
from shoal.recovery.progress import Progress, silent
from shoal.scheduling.job import Job
from shoal.storage.dictionary.slots import RecentKeys, appending
from shoal.storage.format.layout import has_slots
from shoal.storage.partitions import dynamic
from shoal.storage.partitions.details import WHOLE_TABLE, Range
from shoal.storage.partitions.router import Router
from shoal.storage.write.on_backend import stage_remotely
from shoal.storage.write.rowset_writer import Stager

if TYPE_CHECKING:
    from shoal.storage.views.maintenance import ViewKeeper

_MAX_ATTEMPTS = 20
_ATTEMPT_MS = 120_000  # within which a task's attempt gets its lock
_MAX_RECENT_GROUP_COUNT = 8


def _label(table: Table, digests: Iterable[bytes], name: str | None = None, rows: int = 0) -> edits.Label:
    """The default name has the table's id in it, so the same rows can go to another table, or to its successor."""
    content = hashlib.sha256(b"".join(sorted(digests))).digest()
    epoch = f"{table.schema.epoch}-" if table.schema.epoch else ""  # so do they after a TRUNCATE
    name = name or f"auto-{table.id}-{epoch}{content[:16].hex()}"
    return edits.Label(name, int.from_bytes(content[-8:], "little"), rows)


def _bound(
    load: edits.CommitLoad,
    rowsets: dict[Range, edits.Rowset],
    views: list[tuple[int, Range, edits.Rowset]],
    ids: dict[Range, int],
    dictionary_length: int,
) -> edits.CommitLoad:
    def placed(within: Range, rowset: edits.Rowset) -> edits.Rowset:
        return rowset._replace(partition_id=ids[within], partition_upper=within[1], dictionary_length=dictionary_length)

    own = tuple(placed(*each) for each in rowsets.items())
    return load._replace(rowsets=own, view_rowsets=tuple((view_id, placed(at, each)) for view_id, at, each in views))


class Loader:
    """Safe from many threads. `on_rowset` hears of each partition or dictionary that has gained a rowset."""

    def __init__(
        self,
        home: Home,
        threads: int,
        on_rowset: Callable[[int, int, int], None] | None = None,
        views: "ViewKeeper | None" = None,
    ) -> None:
        self._home, self._threads, self._on_rowset, self._views = home, threads, on_rowset, views
        self._locks: weakref.WeakValueDictionary[object, threading.Lock] = weakref.WeakValueDictionary()
        self._locks_guard = threading.Lock()
        self._recent_keys: dict[int, RecentKeys] = {}  # by group, the least recently used first

    @contextmanager
    def locked(self, *key: object) -> Iterator[None]:
        """The catalog would refuse the loser of any race that these prevent. They save it the wasted work."""
        with self._locks_guard:
            lock = self._locks.setdefault(key, threading.Lock())
        with lock:
            yield

    def load(
        self,
        name: str,
        inputs: Sequence[Input],
        options: LoadOptions,
        progress: Progress = silent,
        replaces: tuple[edits.RowsetRef, ...] = (),
        job: Job | None = None,
    ) -> LoadReceipt:
        self._home.require_writable()
        for kind, part in zip(("database", "table"), split_table_name(name), strict=True):
            check_name(kind, part)
        if options.task_key is not None:
            check_task_key(options.task_key)
            if options.again:
                raise InputError("A task is done once, so --again cannot go with --task-key. Give one of them.")
        if options.label is not None:
            check_label(options.label)
            if options.again:
                raise InputError("--again loads under a new label, so it cannot go with --label. Give one of them.")
        attempts_left = 1 if replaces else _MAX_ATTEMPTS  # only the caller can choose again what to replace
        while True:
            position, attempts_left = self._home.snapshot().position, attempts_left - 1
            try:
                with ExitStack() as creating:
                    return self._attempt(name, inputs, options, progress, replaces, creating, job)
            except (ConflictError, AlreadyExistsError):
                if not attempts_left or self._home.snapshot().position == position:
                    raise

    def _attempt(
        self,
        name: str,
        inputs: Sequence[Input],
        options: LoadOptions,
        progress: Progress,
        replaces: tuple[edits.RowsetRef, ...],
        creating: ExitStack,
        job: Job | None,
    ) -> LoadReceipt:
        table, group, creation = self._find_or_plan(name, inputs, options, creating)
        task_key = options.task_key or ""
        # Two tasks may have the same rows, so an attempt's label is not its content's.
        label_name = options.label or (
            f"{'attempt' if task_key else 'again'}-{uuid.uuid4().hex}" if task_key or options.again else None
        )
        receipt, fresh = self._home.snapshot().task_receipt(table, task_key), list(inputs)
        if receipt is None and not options.again:
            receipt, fresh = self._look_back(table, inputs, label_name)
        if receipt is None:
            dynamic.refresh(self._home, table)
            sources = [(each, match_columns(table, group, each)) for each in fresh]
            with self._home.staging() as staged, ExitStack() as dictionary_lock:
                if job and job.dispatcher and is_portable(table, fresh):
                    written = self._write_remotely(table, group, sources, job, staged, dictionary_lock)
                else:
                    stager = Stager(self._home, Router(table, self._home.snapshot()), self._threads, progress)
                    stager.read(read_sources(table, sources, self.completer(table)))
                    written = self._write(stager, group, creation, staged, dictionary_lock)
                own = _label(table, [each.digest for each in inputs], label_name, sum(each.rows_read for each in fresh))
                # With labels of their own, files are recognised when a later glob takes them in again.
                parts = set()
                if label_name is None and len(inputs) > 1:
                    parts = {_label(table, [each.digest], rows=each.rows_read) for each in fresh}
                labels = (own, *sorted(parts))
                load = edits.CommitLoad(
                    self._home.reserve_ids(), table.id, table.schema_version, labels, (), replaces, task_key
                )
                receipt = self._commit(written, creation, load, staged, progress)
        added = set(fresh)
        skipped = () if receipt.duplicate else tuple(each.name for each in inputs if each not in added)
        guesses = tuple(dict.fromkeys(guess for each in inputs for guess in each.guesses))
        return LoadReceipt(
            table.name, receipt.label, receipt.transaction_id, receipt.rows, receipt.duplicate, skipped, guesses
        )

    def completer(self, table: Table) -> Completer:
        def count_off(count: int) -> int:
            [start] = [column.counts_from for column in table.schema.columns if column.counts_from is not None]
            with self.locked("counter", table.id):
                first = self._home.snapshot().counter(table) or start
                self._home.commit_edits(edits.SetCounter(table.id, first + count))
            return first

        return Completer(table.schema, self._home.now_ms(), count_off)

    def stage(
        self, draft: Draft, stager: Stager, labels: tuple[edits.Label, ...], staged: list[Path]
    ) -> edits.CommitLoad:
        """Write rows that have been read. The caller commits what this returns with the draft."""
        table, length = stager.router.table, 0
        if has_slots(table):
            is_shared = draft.base.state.group_row(table.group_id) is not None  # else only this draft has the group
            with appending(self._home, table.group_id):
                view = self._home.snapshot() if is_shared else draft.snapshot
                group = view.group_by_id(table.group_id)
                append = stager.assign_slots(view, group, None, staged)
                length = group.dictionary_length + (append.segment.rows if append else 0)
                if append and is_shared:
                    self._home.commit_edits(append)
                    staged.pop()
                elif append:
                    draft.add(append)
        written = stager.write(staged)
        ids, additions = stager.router.bind(self._home, draft.snapshot, written)
        draft.add(*additions)
        load = edits.CommitLoad(self._home.reserve_ids(), table.id, table.schema_version, labels, ())
        return _bound(load, written, self._stage_views(table, written, staged, stager.progress), ids, length)

    def _find_or_plan(
        self, name: str, inputs: Sequence[Input], options: LoadOptions, creating: ExitStack
    ) -> tuple[Table, Group | None, list[edits.Edit]]:
        """A new table is created by the commit of its first load, so a load that fails leaves none behind."""
        database = split_table_name(name)[0]
        if self._home.snapshot().find_table(name) is None:
            creating.enter_context(self.locked("table", *split_table_name(name)))
            if options.colocate_with and self._home.snapshot().find_group(options.colocate_with, database) is None:
                creating.enter_context(self.locked("group", database, options.colocate_with))
        snapshot = self._home.snapshot()
        if table := snapshot.find_table(name):
            creating.close()
            group = snapshot.group_by_id(table.group_id) if table.group_id else None
            check_options(table, group, options)
            return table, group, []
        group = snapshot.find_group(options.colocate_with, database) if options.colocate_with else None
        schema = design_schema(name, inputs, options, snapshot, group)
        buckets = options.buckets
        if buckets is None and group is None:
            buckets = default_bucket_count(inputs) if schema.bucket_by else 1
        return self._home.plan_table(snapshot, name, schema, buckets, options.colocate_with)

    def _look_back(self, table: Table, inputs: Sequence[Input], name: str | None) -> tuple[Receipt | None, list[Input]]:
        """The receipt if all of this was loaded before, and the inputs that were not."""
        snapshot = self._home.snapshot()

        def receipt_of(digests: Iterable[bytes]) -> Receipt | None:
            return snapshot.receipt(table, *_label(table, digests, name)[:2])

        if name is not None:
            with suppress(LabelError):  # release 0.1 took no account of the folders that files are in
                return receipt_of(each.known_digests[0] for each in inputs), list(inputs)
        receipt = receipt_of(each.digest for each in inputs)
        if receipt is not None or name is not None:
            return receipt, list(inputs)
        receipts = [next(filter(None, (receipt_of([one]) for one in each.known_digests)), None) for each in inputs]
        fresh = [each for each, earlier in zip(inputs, receipts, strict=True) if earlier is None]
        earlier = [each for each in receipts if each is not None]
        return None if fresh else earlier[-1]._replace(rows=sum(each.rows for each in earlier)), fresh

    def _write(
        self, stager: Stager, group: Group | None, creation: list[edits.Edit], staged: list[Path], lock: ExitStack
    ) -> Written:
        append, length = None, 0
        if group is not None and has_slots(stager.router.table):
            lock.enter_context(appending(self._home, group.id))
            append = self._assign_slots(stager, group, staged)
            length = append.expected_length + append.segment.rows if append else 0
            # New keys are committed first, so that rivals need not wait for the rows to be written. That is
            # not worth a second commit to a small load, and a group that is new has no rivals.
            if not (append and (stager.is_small or any(isinstance(edit, edits.CreateGroup) for edit in creation))):
                if append:
                    self._home.commit_edits(append)
                    staged.clear()
                    failpoints.reach("load.dictionary_committed")
                row = self._home.snapshot().state.group_row(group.id)
                append, length = None, row.dictionary_length if row else 0
                lock.close()
        return Written(stager.router, stager.write(staged), append, length)

    def _write_remotely(
        self, table: Table, group: Group | None, sources: Sources, job: Job, staged: list[Path], lock: ExitStack
    ) -> Written:
        if group is not None and has_slots(table):
            lock.enter_context(appending(self._home, group.id))
        snapshot = self._home.snapshot()  # it keeps the dictionary's files
        task = LoadTask(Excerpt(snapshot, table, []), table, group, sources, self._home.now_ms())
        written, accounts = stage_remotely(
            self._home, job, partial(stage_load, task), [table.id, table.group_id], staged
        )
        for (source, _), account in zip(sources, accounts, strict=True):
            source.rows_read, source.guesses = account
        return written

    def announce(self, loads: Iterable[edits.CommitLoad]) -> None:
        """Of those from `stage`, once they are committed."""
        for load in loads:
            ranges = [(each.partition_upper - 1, each.partition_upper) for each in load.rowsets]
            self._announce(
                self._home.snapshot().table_by_id(load.table_id),
                ranges,
                has_new_keys=any(r.dictionary_length for r in load.rowsets),
            )

    def _announce(self, table: Table, ranges: Iterable[Range], *, has_new_keys: bool) -> None:
        if self._on_rowset is not None:
            for lower, upper in ranges:
                self._on_rowset(table.id, lower, upper)
            if has_new_keys:
                self._on_rowset(table.group_id, *WHOLE_TABLE)

    def _assign_slots(self, stager: Stager, group: Group, staged: list[Path]) -> edits.AppendDictionary | None:
        """The caller holds the dictionary's lock."""
        with self._locks_guard:
            recent = self._recent_keys.pop(group.id, None) or RecentKeys()
            if stager.is_small:  # a large load's keys would not be in it
                self._recent_keys[group.id] = recent
                if len(self._recent_keys) > _MAX_RECENT_GROUP_COUNT:
                    del self._recent_keys[next(iter(self._recent_keys))]
        return stager.assign_slots(self._home.snapshot(), group, recent, staged)

    def _commit(
        self,
        written: Written,
        creation: list[edits.Edit],
        load: edits.CommitLoad,
        staged: list[Path],
        progress: Progress,
    ) -> Receipt:
        """Files are not named by partition, so losing a race to create one costs only another look."""
        router, table = written.router, written.router.table
        views = self._stage_views(table, written.rowsets, staged, progress)
        failpoints.reach("load.staged")
        ranges = list(written.rowsets) if table.schema.partition_columns else [WHOLE_TABLE]
        ids, additions = router.bind(self._home, self._home.snapshot(), ranges)
        while True:
            load = _bound(load, written.rowsets, views, ids, written.dictionary_length)
            last = edits.PrepareLoad(load, self._home.now_ms() + _ATTEMPT_MS) if load.task_key else load
            try:
                receipt = self._home.commit_edits(*creation, *filter(None, [written.append]), *additions, last)
                break
            except AlreadyExistsError:
                planned = additions
                ids, additions = router.bind(self._home, self._home.snapshot(), ranges)
                if [each.ranges for each in additions] == [each.ranges for each in planned]:
                    raise
        if receipt is None or not receipt.duplicate:
            staged.clear()
        receipt = receipt or self.finish(self._home.snapshot().transaction(load.transaction_id))
        failpoints.reach("load.committed")
        self._announce(table, written.rowsets, has_new_keys=bool(written.dictionary_length))
        return receipt

    def finish(self, attempt: Transaction) -> Receipt:
        """Commits a load that was prepared only to take its task's lock. Nobody would come back for it."""
        try:
            return self._home.commit(attempt)
        except (UnavailableError, ConflictError):
            with suppress(ShoalError):
                self._home.abort(attempt)
            raise

    def _stage_views(
        self, table: Table, rowsets: dict[Range, edits.Rowset], staged: list[Path], progress: Progress
    ) -> list[tuple[int, Range, edits.Rowset]]:
        return self._views.stage(table, rowsets, staged, progress) if self._views else []
