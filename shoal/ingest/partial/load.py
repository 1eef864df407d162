"""A partial update as a write: it reads the rows that it changes, and loads them whole.

So it is ordered against other writes as an UPDATE is. One that is prepared takes effect when it is committed, so it
keeps what it was given, and its rows are made again if the table has changed by then.
"""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from shoal.catalog import edits
from shoal.catalog.schema import Column
from shoal.catalog.values import Receipt, Status, Table, Transaction
from shoal.editlog.errors import InputError
from shoal.ingest.constraints import constraints_in
from shoal.ingest.partial.folding import Fold
from shoal.ingest.partial.given import absence_flag
from shoal.recovery.store.table_files import FileId
from shoal.scheduling.threads import run_fragments
from shoal.storage.cache.disk_cache import open_cache
from shoal.storage.dead_rows.key_index import KeyFinder
from shoal.storage.format.reader import DataFile, read_footer, read_row_groups
from shoal.storage.format.writer import ROW_GROUP_ROWS, write_rowset
from shoal.storage.partitions.details import Range
from shoal.storage.partitions.router import NoPartitionError, Router
from shoal.storage.scan.live_rows import Tablet, read_tablets
from shoal.storage.write.locks import Claim
from shoal.storage.write.manager import TransactionManager
from shoal.storage.write.rowset_writer import RowsetWriter
from shoal.storage.write.transaction import WriteTransaction

_NO_TABLET = Tablet([], frozenset(), None)


def claim_for(table: Table) -> Claim:
    """Holding the table from the start saves a second attempt when partial updates meet."""
    return Claim(frozenset({table.id}), is_exclusive=True)


def could_show_values(table: Table) -> bool:
    """Whether a partial update's error could quote what is computed from a stored value. It then needs READ."""
    return bool(table.schema.views) or any(each.generated for each in table.schema.visible_columns)


class PartialLoad:
    """Takes in rows from a `PartialChecker`."""

    def __init__(
        self,
        transaction: WriteTransaction,
        router: Router,
        batches: Iterable[pa.RecordBatch],
        zone: str,
        *,
        may_add_keys: bool,
    ) -> None:
        self._transaction, self._router, self._zone, self._may_add_keys = transaction, router, zone, may_add_keys
        transaction.will_rewrite(router.table)
        self.given = transaction.sort(router, batches)

    def whole_rows(self, *, may_refuse: bool = True) -> RowsetWriter:
        transaction, table = self._transaction, self._router.table
        paths, snapshot = transaction.home.paths, transaction.visible
        if cache := open_cache(paths):
            cache.begin([table.id])
        finder, checker = KeyFinder(table.schema, cache), constraints_in(transaction, table, self._zone)

        def fold(given: tuple[Range, int, pa.Table]) -> pa.RecordBatch:
            within, bucket, rows = given
            tablet = _NO_TABLET
            if (partition_id := self._router.partition_id(snapshot, within)) is not None:
                tablet = read_tablets(paths, snapshot, table, partition_id, [bucket]).get(bucket, _NO_TABLET)
            folded = Fold(finder, tablet, rows, checker)
            return folded.whole_rows(cache, may_add_keys=self._may_add_keys, may_refuse=may_refuse)

        def batches() -> Iterator[pa.RecordBatch]:
            done = 0
            for batch in run_fragments(fold, self.given.tablets(), self.given.threads):
                done += len(batch)
                transaction.progress("Reading the rows that are updated", done, self.given.row_count)
                yield batch

        return transaction.sort(self._router, batches())

    def stage_input(self) -> edits.PartialInput | None:
        """For a load that is to be prepared."""
        if self._router.is_temporary:
            raise InputError("A partial update of a temporary partition cannot have two phases. Use one.")
        if generated := [each.name for each in self._router.table.schema.visible_columns if each.generated]:
            raise InputError(
                f"A partial update cannot have two phases here, as {generated[0]} might not fit by then. Use one."
            )
        if (first := next(self.given.tablets(), None)) is None:
            return None
        columns = [each for each in _possible_columns(self._router.table) if each.name in first[2].column_names]
        groups = (
            (0, rows.select([each.name for each in columns]).slice(start, ROW_GROUP_ROWS))
            for *_, rows in self.given.tablets()
            for start in range(0, len(rows), ROW_GROUP_ROWS)
        )
        file = write_rowset(self._transaction.staging, self._router.table.id, columns, groups)
        assert file is not None
        return edits.PartialInput(file, self._zone, self._may_add_keys)


def _possible_columns(table: Table) -> list[Column]:
    return [*table.schema.columns, *map(absence_flag, table.schema.columns)]


def _given_rows(transaction: WriteTransaction, table: Table, load: edits.CommitLoad) -> Iterator[pa.RecordBatch]:
    assert load.partial is not None
    own, incarnation = load.partial.file, transaction.base.prepared_incarnation(load.transaction_id)
    file_id = FileId(table.id, incarnation, own.id)
    file = DataFile(transaction.home.paths.files, file_id, own.file_bytes, own.tail_bytes, own.tail_checksum)
    footer = read_footer(file)
    # A column that has joined the key since is read as its default, as in any other file.
    columns = [each for each in _possible_columns(table) if each.id in (*footer.positions, *table.schema.sort_by)]
    router = Router(table, transaction.base)
    for rows in read_row_groups(file, range(len(footer.row_counts)), columns):
        for batch in rows.to_batches():
            try:
                router.route(batch)
                yield batch
            except NoPartitionError as error:  # It had nothing to write there, so the partition could be dropped.
                yield batch.filter(~error.rows)


def commit_prepared(transactions: TransactionManager, prepared: Transaction) -> Receipt:
    """The second phase of any load."""
    snapshot = transactions.home.snapshot()
    is_waiting = prepared.status == Status.PREPARED == snapshot.transaction(prepared.id).status
    if not (is_waiting and snapshot.prepared_load(prepared.id).partial and snapshot.is_live(prepared.table_id)):
        return transactions.commit_prepared(prepared)

    def attempt(transaction: WriteTransaction) -> Receipt:
        base = transaction.base
        if base.transaction(prepared.id).status == Status.PREPARED:
            load, table = base.prepared_load(prepared.id), base.table_by_id(prepared.table_id)
            if load.partial and base.could_commit(load) and load.partial.version_sum != base.version_sum(table):
                given, (_, zone, may_add_keys, _) = _given_rows(transaction, table, load), load.partial
                update = PartialLoad(transaction, Router(table, base), given, zone, may_add_keys=may_add_keys)
                # Its commit has been promised. A key that has gone, and cannot be added, counts as deleted afterwards.
                rows, kept = transaction.stage(update.whole_rows(may_refuse=False)), update.stage_input()
                transaction.load(
                    rows, load.labels, transaction_id=prepared.id, task_key=load.task_key, partial=kept, are_new=False
                )
                transaction.prepare_again(prepared)
        return transactions.shared.commit_prepared(prepared)

    return transactions.run(attempt, claim=claim_for(snapshot.table_by_id(prepared.table_id)))
