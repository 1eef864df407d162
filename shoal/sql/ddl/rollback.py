"""ALTER TABLE ... ROLLBACK TO: one commit gives a table the partitions and the rows that it had at a moment.

The partitions that have changed since are written again from the past's files. So the rollback is an ordinary write,
which views follow, and which can itself be rolled back.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.catalog import edits
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Rows, Table
from shoal.editlog.errors import ConflictError, InputError
from shoal.ingest.kafka.rewinding import rewind
from shoal.recovery.past.history import format_time
from shoal.sql.context import Context
from shoal.sql.ddl.columns import needs_rewrite
from shoal.sql.ddl.rewrite import add_like, require_no_temporary, require_none_prepared
from shoal.sql.parser.ast import RollBack
from shoal.sql.planner.past import require_past
from shoal.storage.partitions.router import Router
from shoal.storage.scan.tablets import Chunk, plan_chunks, read_rows
from shoal.storage.write.transaction import WriteTransaction
from shoal.types import arrow


def _refusal(table: Table, reason: str) -> InputError:
    return InputError(
        f"{table.name} cannot be rolled back, since {reason}. "
        "CREATE TABLE ... AS SELECT * FROM ... FOR TIME AS OF gives a copy of what there was."
    )


def _require_same_columns(then: Table, now: Table) -> None:
    """A column may have been renamed or widened since, or added with a default: its old files can still be read."""
    present = {column.id: column for column in now.schema.columns}
    for old in then.schema.columns:
        if (new := present.pop(old.id, None)) is None:
            raise _refusal(now, f"its column {old.name} has been dropped")
        if old.is_nullable and not new.is_nullable:
            raise _refusal(now, f"its column {new.name} has been made NOT NULL")
    for added in present.values():
        if added.generated or added.counts_from is not None or added.former_types:
            raise _refusal(now, f"its column {added.name} has been added, and has no one value for the older rows")
    if needs_rewrite(then.schema, now.schema):
        raise _refusal(now, "a column has been given another type")


def _among(partitions: Rows, others: Rows, *fields: str) -> NDArray[np.bool_]:
    return np.isin(partitions[list(fields)], others[list(fields)])


def _restore_partitions(transaction: WriteTransaction, table: Table, past: Snapshot, earlier: Rows) -> Rows:
    """Leaves the table with these partitions. Returns those whose rows are not the same, which it has emptied."""
    draft, present = transaction.draft, transaction.base.partitions(table)
    # Each change to a partition's rows raises its version.
    is_kept = _among(present, earlier, "lower", "upper")
    changed = present[is_kept & ~_among(present, earlier, "id", "version")]
    draft.drop_partitions(table, present[~is_kept], None, for_good=True)
    transaction.empty(table, changed, None, is_recoverable=False)
    add_like(draft, table, earlier[~_among(earlier, present, "lower", "upper")], past)
    for old_id, new_id in zip(earlier["id"].tolist(), draft.snapshot.partitions(table)["id"].tolist(), strict=True):
        if past.detail(old_id) != draft.snapshot.detail(new_id):
            draft.add(edits.DescribePartition(new_id, past.detail(old_id)))
    refilled: Rows = earlier[~_among(earlier, present, "id", "version")]
    return refilled


def _as_today(tablets: Iterable[list[Chunk]], then: Table, now: Table) -> Iterator[pa.RecordBatch]:
    """Old files are read with the columns of their own time, and then take today's names and types."""
    earlier = {column.id: column for column in then.schema.columns}
    columns = [earlier.get(column.id, column) for column in now.schema.columns]
    schema = pa.schema([(column.name, arrow.data_type(column.type)) for column in now.schema.columns])
    for chunks in tablets:
        for rows in read_rows(chunks, columns):
            yield from rows.rename_columns(schema.names).cast(schema).to_batches()


def roll_back(context: Context, transaction: WriteTransaction, table: Table, clause: RollBack) -> None:
    transaction.will_rewrite(table)
    if transaction.is_first_attempt:  # A load that came meanwhile might be for a partition that is to go.
        raise ConflictError("The table has to be held from the start.")
    past = context.past(clause.moment)
    if not past.is_live(table.id):
        raise _refusal(table, f"it was not there at position {past.position}, at {format_time(past.time_ms)}")
    if (namesake := past.find_table(table.name)) and namesake.id != table.id:
        raise _refusal(table, "another table had its name then")
    then = past.table_by_id(table.id)
    require_past(transaction.base, past, context.user, table.id)
    _require_same_columns(then, table)
    require_no_temporary(transaction.base, table)
    require_none_prepared(transaction, [table])
    draft = transaction.draft
    table = draft.alter(table, table.schema._replace(epoch=then.schema.epoch), stops_loads=True)
    # The loads of partitions that have been dropped since are forgotten too, so those must not be recovered.
    dropped = transaction.base.set_aside(table, are_temporary=False)
    draft.purge(table, dropped[~_among(dropped, past.set_aside(then, are_temporary=False), "id")])
    refilled = _restore_partitions(transaction, table, past, past.partitions(then))
    draft.rewind_loads(table, past)
    rewind(transaction, past, table)
    if tablets := plan_chunks(transaction.home.paths, past, then, past.rowsets(then, refilled), keeps_deletions=True):
        transaction.write(Router(table, draft.snapshot), _as_today(tablets.values(), then, table), are_new=False)
