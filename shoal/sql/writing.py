"""Rows that a statement has produced, on their way into a draft's commit."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from shoal.catalog import edits
from shoal.catalog.draft import Draft
from shoal.catalog.schema import Column
from shoal.catalog.values import Receipt, Rows, Table
from shoal.expressions.column_values import convert
from shoal.sql.context import Context
from shoal.storage.partitions.router import Router
from shoal.storage.write.rowset_writer import Stager

Label = tuple[str, int]  # a name, and a digest of what it stands for


def new_label() -> Label:
    return f"sql-{uuid.uuid4().hex}", 0


class Writer:
    def __init__(self, context: Context, draft: Draft, staged: list[Path]) -> None:
        self._context, self._draft, self._staged = context, draft, staged
        self._loads: list[edits.CommitLoad] = []

    def conform(
        self, table: Table, columns: Sequence[Column], batches: Iterable[pa.RecordBatch]
    ) -> Iterator[pa.RecordBatch]:
        """The batches have these columns, in this order and of any type."""
        completer, first = self._context.engine.loader.completer(table), 1

        def place(row: int) -> str:
            return f"Row {first + row:,}"

        for batch in batches:
            converted = convert(dict(zip(columns, batch.columns, strict=False)), place, self._context.variables.zone)
            arrays = {column.name: converted[column] for column in columns} or {"": pa.nulls(len(batch))}
            yield completer.complete(pa.record_batch(arrays), place)
            first += len(batch)

    def read(self, table: Table, batches: Iterable[pa.RecordBatch], only: Rows | None = None) -> Stager:
        """The batches have all the table's columns."""
        engine = self._context.engine
        stager = Stager(
            engine.home,
            Router(table, self._draft.snapshot, only),
            engine.threads,
            self._context.job.watching(self._context.progress),
        )
        stager.read(batches)
        return stager

    def write(self, stager: Stager, label: Label) -> None:
        named = edits.Label(*label, stager.row_count)
        self._loads.append(self._context.engine.loader.stage(self._draft, stager, (named,), self._staged))

    def commit(self) -> Receipt | None:
        """The loads come last, so that a label that was used before undoes the whole commit."""
        receipt = self._draft.commit(*self._loads)
        if receipt is None or not receipt.duplicate:
            self._staged.clear()
            self._context.engine.loader.announce(self._loads)
        return receipt


@contextmanager
def writing(context: Context, draft: Draft) -> Iterator[Writer]:
    """Files that are not committed by the end are deleted."""
    with context.engine.home.staging() as staged:
        yield Writer(context, draft, staged)
