"""Keeps views up with their tables: in each load's own commit, and afterwards for whatever came another way."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from shoal.catalog import edits
from shoal.catalog.rowsets import rowset_refs
from shoal.catalog.schema import View, decode_schema
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.state import ENTRIES
from shoal.catalog.values import Rows, Table
from shoal.catalog.view_coverage import uncovered
from shoal.editlog import failpoints
from shoal.editlog.errors import CancelledError, ConflictError, NotFoundError
from shoal.recovery.home import Home
from shoal.recovery.periodic_task import Chore
from shoal.recovery.progress import Progress, silent
from shoal.scheduling.threads import run_fragments
from shoal.storage.compaction import choose_inputs
from shoal.storage.format.reader import DataFile
from shoal.storage.partitions.details import Range
from shoal.storage.scan.tablets import RowGroup, plan_chunks

if TYPE_CHECKING:
    from shoal.storage.views.build import Builder, Tablets

_PERIOD_SECONDS = 60.0
_MAX_ROUNDS = 20
_PARALLEL_ROWS = 20_000


def tables_with_views(snapshot: Snapshot) -> Iterator[Table]:
    state = snapshot.state
    if schemas := [each for each in state.schemas.scan()["id"].tolist() if decode_schema(state.blob(each)).views]:
        tables = state.tables.scan()
        chosen = np.isin(tables["schema_id"], np.array(schemas, np.uint64)) & (tables["live"] == 1)
        yield from map(snapshot.table_by_id, tables["id"][chosen].tolist())


class ViewKeeper:
    def __init__(self, home: Home, threads: int, *, background: bool) -> None:
        self._home, self._threads = home, threads
        self._building = threading.Lock()
        self.busy_table_ids: set[int] = set()
        self.on_dictionary_grown: Callable[[int], None] = lambda group_id: None
        self._chore = Chore("views", self._catch_up_quietly, _PERIOD_SECONDS)
        if background:
            self._chore.start()

    def close(self) -> None:
        self._chore.stop()

    def _builder(self, table: Table, view: View) -> "Builder":
        from shoal.storage.views.build import Builder

        return Builder(self._home, table, view, self.on_dictionary_grown)

    def _staged_tablets(self, table: Table, rowset: edits.Rowset) -> "Tablets":
        path = str(self._home.new_file_path(table.id, rowset.id))
        file = DataFile(path, rowset.file_bytes, rowset.tail_bytes, rowset.tail_checksum)
        ends = np.frombuffer(rowset.entries, ENTRIES.value_dtype)["row_groups"].cumsum().tolist()
        spans = zip(np.frombuffer(rowset.buckets, ">u2").tolist(), [0, *ends], ends, strict=False)
        return {bucket: [RowGroup(file, at, False) for at in range(start, stop)] for bucket, start, stop in spans}

    def stage(
        self, table: Table, rowsets: dict[Range, edits.Rowset], staged: list[Path], progress: Progress
    ) -> list[tuple[int, Range, edits.Rowset]]:
        """For a load's files, and for the views that its table has by now."""
        snapshot = self._home.snapshot()
        if snapshot.state.table_row(table.id) is None or not (table := snapshot.table_by_id(table.id)).schema.views:
            return []
        work = [(view, within) for within in rowsets for view in table.schema.views]
        done, total = 0, sum(rowsets[within].rows for _, within in work)

        def count(row_count: int) -> None:
            nonlocal done
            progress("Updating views", done := done + row_count, total)

        def build(each: tuple[View, Range]) -> tuple[int, Range, edits.Rowset]:
            tablets = self._staged_tablets(table, rowsets[each[1]])
            return each[0].id, each[1], self._builder(table, each[0]).from_table(tablets, staged, count)

        return list(run_fragments(build, work, self._threads if total > _PARALLEL_ROWS else 1))

    def catch_up(self, table_id: int, progress: Progress = silent) -> None:
        """Builds every view for each partition that it lacks a load of. Loads go on meanwhile."""
        with self._building:
            self.busy_table_ids.add(table_id)
            try:
                for _ in range(_MAX_ROUNDS):
                    with suppress(ConflictError):
                        if not self._build_missing(self._home.snapshot(), table_id, progress):
                            return
            finally:
                self.busy_table_ids.discard(table_id)

    def catch_up_all(self, progress: Progress = silent) -> None:
        for table in tables_with_views(self._home.snapshot()):
            with suppress(NotFoundError):
                self.catch_up(table.id, progress)

    def _catch_up_quietly(self) -> None:
        def give_way(*_: object) -> None:
            if self._chore.stopping.is_set():
                raise CancelledError("The home is closing.")

        with suppress(CancelledError):
            self.catch_up_all(give_way)

    def _build_missing(self, snapshot: Snapshot, table_id: int, progress: Progress) -> bool:
        table = snapshot.table_by_id(table_id)
        work = [
            (view, partition, snapshot.rowsets(table, partition))
            for view in table.schema.views
            for partition in uncovered(snapshot, table, view.id, snapshot.partitions(table)).reshape(-1, 1)
        ]
        done, total = 0, sum(int(rowsets["rows"].sum()) for *_, rowsets in work)

        def count(row_count: int) -> None:
            nonlocal done
            progress("Building views", done := done + row_count, total)

        def build(each: tuple[View, Rows, Rows]) -> None:
            view, partition, rowsets = each
            tablets = plan_chunks(self._home.paths, snapshot, table, rowsets, keeps_deletions=True)
            with self._home.staging() as staged:
                output = self._builder(table, view).from_table(tablets, staged, count)
                self._commit(table, view, output, (1, int(partition["version"][0])), rowsets, staged)

        return bool(list(run_fragments(build, work, self._threads)))

    def _commit(
        self,
        table: Table,
        view: View,
        output: edits.Rowset,
        versions: tuple[int, int],
        sources: Rows,
        staged: list[Path],
    ) -> None:
        failpoints.reach("view.staged")
        output = output._replace(partition_id=int(sources["partition_id"][0]))
        source_id, refs = int(sources["table_id"][0]), rowset_refs(list(sources))
        self._home.commit_edits(edits.BuildView(table.id, view.id, output, versions, source_id, refs))
        staged.clear()

    def tend(self, table_id: int, lower: int, upper: int) -> None:
        """After loads into a partition: merges its views' small rowsets, as compaction does the table's."""
        snapshot = self._home.snapshot()
        table = snapshot.table_by_id(table_id)
        for view in table.schema.views:
            partition, builder = snapshot.partitions(table, lower, upper)[:1], self._builder(table, view)
            if len(uncovered(snapshot, table, view.id, partition)):
                self._chore.wake()
                continue
            rowsets = snapshot.rowsets(builder.own, partition)
            weighed = rowsets.copy()
            weighed["file_bytes"] += 1  # those without rows take part too
            inputs = rowsets[np.isin(rowsets["id"], choose_inputs(weighed)["id"])]
            if len(inputs) and (inputs["first_version"][1:] == inputs["last_version"][:-1] + 1).all():
                tablets = plan_chunks(
                    self._home.paths, snapshot, builder.own, inputs[inputs["rows"] > 0], keeps_deletions=True
                )
                with self._home.staging() as staged:
                    versions = int(inputs["first_version"][0]), int(inputs["last_version"][-1])
                    self._commit(table, view, builder.from_own_rows(tablets, staged), versions, inputs, staged)
