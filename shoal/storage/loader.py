"""A load as a transaction: stage files, then publish them with their label in one commit."""

import hashlib
import threading
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa

from catalog import edits
from catalog.apply_loads import check_label
from catalog.draft import Draft
from catalog.schema import check_name, split_table_name
from catalog.values import Group, Receipt, Table
from editlog import failpoints
from editlog.errors import AlreadyExistsError, ConflictError, InputError
from recovery.home import Home
from recovery.progress import Progress, silent
from shoal.storage import dynamic_partitions
from shoal.storage.completion import Completer, needs_completing
from shoal.storage.dictionary import RecentKeys
from shoal.storage.file_format import has_slots
from shoal.storage.inputs.base import Input, Target
from shoal.storage.load_options import LoadOptions, LoadReceipt
from shoal.storage.partition_details import WHOLE_TABLE, Range
from shoal.storage.partitioning import Router
from shoal.storage.stager import Stager
from shoal.storage.table_design import check_options, default_bucket_count, design_schema, match_columns

_MAX_ATTEMPTS = 20
_MAX_RECENT_GROUP_COUNT = 8


def _content(inputs: Sequence[Input]) -> bytes:
    return hashlib.sha256(b"".join(sorted(each.digest for each in inputs))).digest()


def _label(table: Table, inputs: Sequence[Input], name: str | None = None) -> edits.Label:
    """The default name has the table's id in it, so the same rows can go to another table, or to its successor."""
    content = _content(inputs)
    epoch = f"{table.schema.epoch}-" if table.schema.epoch else ""  # so do they after a TRUNCATE
    name = name or f"auto-{table.id}-{epoch}{content[:16].hex()}"
    return edits.Label(name, int.from_bytes(content[-8:], "little"), sum(each.rows_read for each in inputs))


class Loader:
    """Safe from many threads. `on_rowset` hears of each partition or dictionary that has gained a rowset."""

    def __init__(self, home: Home, threads: int, on_rowset: Callable[[int, int, int], None] | None = None) -> None:
        self._home, self._threads, self._on_rowset = home, threads, on_rowset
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
    ) -> LoadReceipt:
        self._home.require_writable()
        for kind, part in zip(("database", "table"), split_table_name(name), strict=True):
            check_name(kind, part)
        if options.label is not None:
            check_label(options.label)
            if options.again:
                raise InputError("--again loads under a new label, so it cannot go with --label. Give one of them.")
        attempts_left = 1 if replaces else _MAX_ATTEMPTS  # only the caller can choose again what to replace
        while True:
            position, attempts_left = self._home.snapshot().position, attempts_left - 1
            try:
                with ExitStack() as creating:
                    return self._attempt(name, inputs, options, progress, replaces, creating)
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
    ) -> LoadReceipt:
        table, group, creation = self._find_or_plan(name, inputs, options, creating)
        label_name = f"again-{uuid.uuid4().hex}" if options.again else options.label
        receipt, fresh = (None, list(inputs)) if options.again else self._look_back(table, inputs, label_name)
        if receipt is None:
            dynamic_partitions.refresh(self._home, table)
            targets = [match_columns(table, group, each) for each in fresh]
            stager = Stager(self._home, Router(table, self._home.snapshot()), self._threads, progress)
            stager.read(batch for pair in zip(fresh, targets, strict=True) for batch in self._read(table, *pair))
            own = _label(table, inputs, label_name)._replace(rows=stager.row_count)
            # With labels of their own, files are recognised when a later glob takes them in again.
            parts = {_label(table, [each]) for each in fresh} if label_name is None and len(inputs) > 1 else set()
            load = edits.CommitLoad(0, table.id, table.schema_version, (own, *sorted(parts)), (), replaces)
            receipt = self._write_and_commit(stager, table, group, creation, load)
        skipped = () if receipt.duplicate else tuple(each.name for each in inputs if each not in fresh)
        guesses = tuple(guess for each in inputs for guess in each.guesses)
        return LoadReceipt(
            table.name, receipt.label, receipt.transaction_id, receipt.rows, receipt.duplicate, skipped, guesses
        )

    def _read(self, table: Table, source: Input, targets: list[Target]) -> Iterator[pa.RecordBatch]:
        if not needs_completing(table.schema):
            return source.read(targets)
        completer = self.completer(table)

        def complete(batch: pa.RecordBatch) -> pa.RecordBatch:
            first = source.rows_read - len(batch)
            return completer.complete(batch, lambda row: f"{source.name}, {source.locate(first + row)}")

        return map(complete, source.read(targets))

    def completer(self, table: Table) -> Completer:
        def count_off(count: int) -> int:
            [start] = [column.counts_from for column in table.schema.columns if column.counts_from is not None]
            with self.locked("counter", table.id):
                first = self._home.snapshot().counter(table) or start
                self._home.commit_edits(edits.SetCounter(table.id, first + count))
            return first

        return Completer(table.schema, self._home.now_ms(), count_off)

    def stage(self, draft: Draft, stager: Stager, label: edits.Label, staged: list[Path]) -> edits.CommitLoad:
        """Write rows that have been read. The caller commits what this returns with the draft."""
        table, length = stager.router.table, 0
        if has_slots(table):
            is_shared = draft.base.state.group_row(table.group_id) is not None  # else only this draft has the group
            with self.locked("dictionary", table.group_id):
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
        rowsets = [
            r._replace(partition_id=ids[at], partition_upper=at[1], dictionary_length=length)
            for at, r in written.items()
        ]
        return edits.CommitLoad(self._home.reserve_ids(), table.id, table.schema_version, (label,), tuple(rowsets))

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
        receipt = snapshot.receipt(table, *_label(table, inputs, name)[:2])
        if receipt is not None or name is not None or len(inputs) == 1:
            return receipt, list(inputs)
        receipts = [snapshot.receipt(table, *_label(table, [each])[:2]) for each in inputs]
        fresh = [each for each, earlier in zip(inputs, receipts, strict=True) if earlier is None]
        earlier = [each for each in receipts if each is not None]
        return None if fresh else earlier[-1]._replace(rows=sum(each.rows for each in earlier)), fresh

    def _write_and_commit(
        self, stager: Stager, table: Table, group: Group | None, creation: list[edits.Edit], load: edits.CommitLoad
    ) -> Receipt:
        with self._home.staging() as staged, ExitStack() as dictionary_lock:
            dictionary_length = 0
            if group is not None and has_slots(table):
                dictionary_lock.enter_context(self.locked("dictionary", group.id))
                append = self._assign_slots(stager, group, staged)
                dictionary_length = append.expected_length + append.segment.rows if append else 0
                # New keys are committed first, so that rivals need not wait for the rows to be written. That is
                # not worth a second commit to a small load, and a group that is new has no rivals.
                if append and (stager.is_small or any(isinstance(edit, edits.CreateGroup) for edit in creation)):
                    creation = [*creation, append]
                else:
                    if append:
                        self._home.commit_edits(append)
                        staged.clear()
                        failpoints.reach("load.dictionary_committed")
                    row = self._home.snapshot().state.group_row(group.id)
                    dictionary_length = row.dictionary_length if row else 0
                    dictionary_lock.close()
            written = stager.write(staged)
            failpoints.reach("load.staged")
            rowsets = {each: rowset._replace(dictionary_length=dictionary_length) for each, rowset in written.items()}
            receipt = self._commit(
                stager.router, creation, load._replace(transaction_id=self._home.reserve_ids()), rowsets
            )
            if not receipt.duplicate:
                staged.clear()
        failpoints.reach("load.committed")
        self._announce(table, rowsets, has_new_keys=bool(dictionary_length))
        return receipt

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
        self, router: Router, creation: list[edits.Edit], load: edits.CommitLoad, rowsets: dict[Range, edits.Rowset]
    ) -> Receipt:
        """Files are not named by partition, so losing a race to create one costs only another look."""
        ranges = list(rowsets) if router.table.schema.partition_columns else [WHOLE_TABLE]
        ids, additions = router.bind(self._home, self._home.snapshot(), ranges)
        while True:
            bound = tuple(
                rowset._replace(partition_id=ids[at], partition_upper=at[1]) for at, rowset in rowsets.items()
            )
            try:
                receipt = self._home.commit_edits(*creation, *additions, load._replace(rowsets=bound))
            except AlreadyExistsError:
                planned = additions
                ids, additions = router.bind(self._home, self._home.snapshot(), ranges)
                if [each.ranges for each in additions] == [each.ranges for each in planned]:
                    raise
            else:
                assert receipt is not None
                return receipt
