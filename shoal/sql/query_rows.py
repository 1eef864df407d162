"""Puts the rows that a statement produces before the ingest pipeline."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import pyarrow as pa

from shoal.catalog.schema import Column
from shoal.ingest.constraints import constraints_in
from shoal.ingest.partial.given import PartialChecker
from shoal.ingest.partial.load import PartialLoad
from shoal.ingest.pipeline import Block, Decoding, Pipeline, Policy
from shoal.storage.partitions.router import Router
from shoal.storage.write.rowset_writer import RowsetWriter
from shoal.storage.write.transaction import WriteTransaction


def _locate(first_row: int, row: int) -> str:
    return f"Row {first_row + row + 1:,}"


def decodings(columns: Sequence[Column], batches: Iterable[pa.RecordBatch]) -> Iterator[Decoding]:
    first_row = 0
    for batch in batches:
        fields = {column.name: values for column, values in zip(columns, batch.columns, strict=False)}
        yield partial(Block, fields, len(batch), locate=partial(_locate, first_row))
        first_row += len(batch)


def table_rows(
    transaction: WriteTransaction,
    router: Router,
    columns: Sequence[Column],
    batches: Iterable[pa.RecordBatch],
    policy: Policy,
) -> Iterator[pa.RecordBatch]:
    """A query's rows, converted and completed to those of the table."""
    pipeline = Pipeline(
        router, constraints_in(transaction, router.table, policy.zone), policy._replace(is_by_name=False)
    )
    return pipeline.run(decodings(columns, batches))


def take_partial_rows(
    transaction: WriteTransaction,
    router: Router,
    columns: Sequence[Column],
    batches: Iterable[pa.RecordBatch],
    policy: Policy,
    *,
    may_add_keys: bool,
) -> PartialLoad:
    """As `take_rows`, for rows that leave their keys' other columns as they are."""
    whole = constraints_in(transaction, router.table, policy.zone)
    checker = PartialChecker(router.table, whole, columns, is_flexible=False)
    given = Pipeline(router, checker, policy._replace(is_by_name=False)).run(decodings(columns, batches))
    return PartialLoad(transaction, router, given, policy.zone, may_add_keys=may_add_keys)


def take_rows(
    transaction: WriteTransaction,
    router: Router,
    columns: Sequence[Column],
    batches: Iterable[pa.RecordBatch],
    policy: Policy,
) -> RowsetWriter:
    """Takes a query's rows into a load. The batches have these columns, in this order and of any type."""
    return transaction.sort(router, table_rows(transaction, router, columns, batches, policy))
