"""A load as a transaction: stage files, then publish them with their label in one commit."""

import hashlib
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa

from catalog import edits
from catalog.apply_loads import check_label
from catalog.schema import check_name, split_table_name
from catalog.values import Group, Receipt, Table
from editlog import failpoints
from editlog.errors import AlreadyExistsError, ConflictError, InputError
from recovery.home import Home
from recovery.progress import Progress, silent
from shoal.storage.dictionary import RecentKeys
from shoal.storage.file_format import has_slots
from shoal.storage.inputs.base import Input
from shoal.storage.load_options import LoadOptions, LoadReceipt
from shoal.storage.partitioning import WHOLE_TABLE, Range
from shoal.storage.stager import Stager
from shoal.storage.table_design import check_options, default_bucket_count, design_schema, match_columns

_MAX_ATTEMPTS = 20
_MAX_RECENT_GROUP_COUNT = 8


def _content(inputs: Sequence[Input]) -> bytes:
    return hashlib.sha256(b"".join(sorted(each.digest for each in inputs))).digest()


def _label(table: Table, inputs: Sequence[Input], name: str | None = None) -> edits.Label:
    """The default name has the table's id in it, so the same rows can go to another table, or to its successor."""
    content = _content(inputs)
    name = name or f"auto-{table.id}-{content[:16].hex()}"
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
            targets = match_columns(table, group, fresh)

            def batches() -> Iterator[pa.RecordBatch]:
                for each in fresh:
                    yield from each.read(targets)

            stager = Stager(self._home, table, self._threads, progress)
            stager.read(batches())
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
            receipt = self._commit(table, creation, load._replace(transaction_id=self._home.reserve_ids()), rowsets)
            if not receipt.duplicate:
                staged.clear()
        failpoints.reach("load.committed")
        if self._on_rowset is not None:
            for lower, upper in rowsets:
                self._on_rowset(table.id, lower, upper)
            if dictionary_length:
                self._on_rowset(table.group_id, *WHOLE_TABLE)
        return receipt

    def _assign_slots(self, stager: Stager, group: Group, staged: list[Path]) -> edits.AppendDictionary | None:
        """The caller holds the dictionary's lock."""
        with self._locks_guard:
            recent = self._recent_keys.pop(group.id, None) or RecentKeys()
            if stager.is_small:  # a large load's keys would not be in it
                self._recent_keys[group.id] = recent
                if len(self._recent_keys) > _MAX_RECENT_GROUP_COUNT:
                    del self._recent_keys[next(iter(self._recent_keys))]
        return stager.assign_slots(group, recent, staged)

    def _commit(
        self, table: Table, creation: list[edits.Edit], load: edits.CommitLoad, rowsets: dict[Range, edits.Rowset]
    ) -> Receipt:
        """Files are not named by partition, so losing a race to create one costs only another look."""
        ranges = [WHOLE_TABLE] if table.schema.partition_by is None else list(rowsets)
        while True:
            snapshot = self._home.snapshot()
            existing = {each: snapshot.partition_at(table, each[0]) for each in ranges}
            ids = {each: found.id for each, found in existing.items() if found and found[1:3] == each}
            commit = list(creation)
            if missing := [each for each in ranges if each not in ids]:
                partitions, addition = self._home.plan_partitions(table, missing)
                ids |= {(each.lower, each.upper): each.id for each in partitions}
                commit.append(addition)
            bound = tuple(
                rowset._replace(partition_id=ids[at], partition_upper=at[1]) for at, rowset in rowsets.items()
            )
            try:
                receipt = self._home.commit_edits(*commit, load._replace(rowsets=bound))
            except AlreadyExistsError:
                latest = self._home.snapshot()
                if all(latest.partition_at(table, each[0]) == existing[each] for each in missing):
                    raise
            else:
                assert receipt is not None
                return receipt
