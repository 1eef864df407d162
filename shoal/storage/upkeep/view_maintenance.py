"""Brings views up to rows that did not come with their own part of them, and merges the views' small files."""

import threading
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from shoal.catalog import edits
from shoal.catalog.rowsets import rowset_refs
from shoal.catalog.schema import View
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Rows, Table
from shoal.catalog.view_coverage import uncovered
from shoal.editlog import failpoints
from shoal.editlog.errors import CancelledError, ConflictError, InputError, NotFoundError
from shoal.recovery.periodic_task import PeriodicTask
from shoal.recovery.progress import Progress, silent
from shoal.scheduling.threads import run_fragments
from shoal.storage.merge_policy import choose_inputs
from shoal.storage.scan.tablets import plan_chunks
from shoal.storage.views.definition import view_table
from shoal.storage.write.manager import TransactionManager
from shoal.storage.write.transaction import WriteTransaction

_PERIOD_SECONDS = 60.0
_MAX_ROUNDS = 20
_MAX_FAILURE_CHARACTERS = 500


def _build(
    transaction: WriteTransaction,
    snapshot: Snapshot,
    table: Table,
    view: View,
    sources: Rows,
    versions: tuple[int, int],
    on_rows: Callable[[int], None] = lambda row_count: None,
) -> None:
    """Commit one rowset for these versions of a partition, from the table's rowsets or from the view's own."""
    from shoal.storage.views.build import Builder  # most homes have no view, and its kernels are slow to import

    paths = transaction.home.paths
    source_id = int(sources["table_id"][0])
    builder = Builder(transaction.staging, table, view, transaction.encode_values)
    if source_id == table.id:
        output = builder.from_table(plan_chunks(paths, snapshot, table, sources, keeps_deletions=True), on_rows)
    else:
        stored = sources[sources["rows"] > 0]
        output = builder.from_own_rows(plan_chunks(paths, snapshot, builder.own, stored, keeps_deletions=True))
    failpoints.reach("view.staged")
    output = output._replace(partition_id=int(sources["partition_id"][0]))
    transaction.commit(edits.BuildView(table.id, view.id, output, versions, source_id, rowset_refs(list(sources))))


class ViewMaintainer:
    def __init__(self, transactions: TransactionManager, *, background: bool) -> None:
        self._transactions, self._home = transactions, transactions.home
        self._building = threading.Lock()
        self.busy_table_ids: set[int] = set()
        self._task = PeriodicTask("views", self._catch_up_quietly, _PERIOD_SECONDS)
        if background:
            self._task.start()

    def close(self) -> None:
        self._task.stop()

    def wake(self) -> None:
        """Catch up in the background."""
        self._task.wake()

    def catch_up(self, table_id: int, progress: Progress = silent) -> None:
        """Build every view for each partition that it lacks a load of. Loads go on meanwhile.

        A view that cannot take one of the rows is marked as failed. That is nobody's error, and stops no other view.
        """
        with self._building, suppress(NotFoundError):  # the table may be dropped meanwhile
            self.busy_table_ids.add(table_id)
            try:
                for _ in range(_MAX_ROUNDS):
                    if not self._build_missing(table_id, progress):
                        return
            finally:
                self.busy_table_ids.discard(table_id)

    def catch_up_all(self, progress: Progress = silent) -> None:
        for table in self._home.snapshot().tables_where(lambda schema: schema.views):
            self.catch_up(table.id, progress)

    def merge(self, table_id: int, lower: int, upper: int) -> None:
        """After loads into a partition: merge its views' small rowsets, as compaction does the table's."""
        for view in self._home.snapshot().table_by_id(table_id).schema.views:
            if view.failure:
                continue
            with self._transactions.begin() as transaction:
                snapshot = transaction.base
                table = snapshot.table_by_id(table_id)
                partition = snapshot.partitions(table, lower, upper)[:1]
                if len(uncovered(snapshot, table, view.id, partition)):
                    self.wake()
                    continue
                rowsets = snapshot.rowsets(view_table(table, view), partition)
                weighed = rowsets.copy()
                weighed["file_bytes"] += 1  # those without rows take part too
                inputs = rowsets[np.isin(rowsets["id"], choose_inputs(weighed)["id"])]
                if len(inputs) and (inputs["first_version"][1:] == inputs["last_version"][:-1] + 1).all():
                    versions = int(inputs["first_version"][0]), int(inputs["last_version"][-1])
                    _build(transaction, snapshot, table, view, inputs, versions)

    def _catch_up_quietly(self) -> None:
        def give_way(*_: object) -> None:
            if self._task.stopping.is_set():
                raise CancelledError("The home is closing.")

        with suppress(CancelledError):
            self.catch_up_all(give_way)

    def _build_missing(self, table_id: int, progress: Progress) -> bool:
        """Builds the rowsets that a table's views lack, and returns whether there were any."""
        snapshot = self._home.snapshot()  # it keeps the files of the rowsets below
        table = snapshot.table_by_id(table_id)
        work = [
            (view, int(partition["version"][0]), snapshot.rowsets(table, partition))
            for view in table.schema.views
            if not view.failure
            for partition in uncovered(snapshot, table, view.id, snapshot.partitions(table)).reshape(-1, 1)
        ]
        done, total = 0, sum(int(rowsets["rows"].sum()) for *_, rowsets in work)
        failures: dict[int, str] = {}

        def count(row_count: int) -> None:
            nonlocal done
            done += row_count
            progress("Building views", done, total)

        def build(each: tuple[View, int, Rows]) -> None:
            view, version, rowsets = each
            # After a conflict, the next round looks again at what is missing.
            with suppress(ConflictError), self._transactions.begin() as transaction:
                try:
                    if view.id not in failures:
                        _build(transaction, snapshot, table, view, rowsets, (1, version), count)
                except (CancelledError, NotFoundError):
                    raise
                except InputError as error:
                    failures[view.id] = str(error)[:_MAX_FAILURE_CHARACTERS]

        list(run_fragments(build, work, self._transactions.threads))
        if failures:
            self._transactions.run(lambda transaction: _mark_failed(transaction, table_id, failures), progress)
        return bool(work)


def _mark_failed(transaction: WriteTransaction, table_id: int, failures: dict[int, str]) -> None:
    table = transaction.base.table_by_id(table_id)
    views = tuple(view._replace(failure=failures.get(view.id, view.failure)) for view in table.schema.views)
    transaction.draft.replace_schema(table, table.schema._replace(views=views))
    transaction.commit()
