"""The table in which a database keeps the messages that its routine loads have passed over."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.schema import REJECTED_TABLE, UNIQUE, Column, Schema, make_schema
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.ingest.constraints import constraints_in
from shoal.ingest.kafka.definition import RoutineLoad
from shoal.ingest.kafka.reader import Batch
from shoal.ingest.kafka.topic import HaltError
from shoal.ingest.pipeline import Block, Pipeline, Policy
from shoal.recovery.paths import HomePaths
from shoal.storage.key_models import DELETE_SIGN
from shoal.storage.partitions.details import WHOLE_TABLE
from shoal.storage.partitions.router import Router
from shoal.storage.scan.rowsets import empty_rows
from shoal.storage.scan.tablets import scan_table
from shoal.storage.write.transaction import WriteTransaction
from shoal.types import arrow, dtypes

_KEY = {"job_id": "BIGINT", "topic_id": "STRING", "kafka_partition": "INT", "kafka_offset": "BIGINT"}
_VALUES = {"job": "STRING", "rejected_at": "DATETIME", "reason": "STRING", "message": "STRING", "is_base64": "BOOLEAN"}

Row = dict[str, Any]


def _schema() -> Schema:
    schema = make_schema({**_KEY, **_VALUES}, ("job_id",))
    sign = Column(len(schema.columns) + 1, DELETE_SIGN, dtypes.TINYINT, is_nullable=False, default="0", is_hidden=True)
    return schema._replace(columns=(*schema.columns, sign), model=UNIQUE, sort_by=tuple(range(1, len(_KEY) + 1)))


def find_table(snapshot: Snapshot, database: str) -> Table | None:
    if (table := snapshot.find_table_or_view(f"{database}.{REJECTED_TABLE}")) is None:
        return None
    own, wanted = table.schema, _schema()
    layout = [(each.name, each.type) for each in own.columns], own.model, own.sort_by
    if layout != ([(each.name, each.type) for each in wanted.columns], wanted.model, wanted.sort_by):
        raise HaltError(f"Table {table.name} does not have the columns of rejected messages. Rename it.")
    return table


def read(paths: HomePaths, snapshot: Snapshot, database: str, job_ids: Sequence[int]) -> pa.Table:
    """These jobs' messages, in their order."""
    parts = [empty_rows(_schema().visible_columns)]
    if (table := find_table(snapshot, database)) is not None:
        stored = scan_table(paths, snapshot, table, table.schema.visible_columns)
        parts += [rows.filter(pc.field("job_id").isin(job_ids)) for rows in stored]
    return pa.concat_tables(parts).sort_by([(name, "ascending") for name in _KEY])


def without(rows: pa.Table, others: pa.Table) -> list[Row]:
    """Those of the rows whose messages are not among the others."""
    return list(rows.join(others.select(list(_KEY)), list(_KEY), join_type="left anti").to_pylist())


def rows_for(load: RoutineLoad, batch: Batch, reasons: Mapping[int, str]) -> list[Row]:
    """A message that is not UTF-8 is kept as base64."""
    source, rows = load.definition.source, []
    for at, reason in reasons.items():
        content: bytes = batch.values[at].as_py()
        is_text = (text := content.decode(errors="ignore")).encode() == content
        key = load.feed.id, source.topic_id or source.topic, int(batch.partitions[at]), int(batch.offsets[at])
        message = text if is_text else base64.b64encode(content).decode()
        values = {"job": load.definition.name, "reason": reason, "message": message, "is_base64": not is_text}
        rows.append(dict(zip(_KEY, key, strict=True)) | values)
    return rows


def content_of(row: Row) -> bytes:
    text = row["message"] or ""
    try:
        return base64.b64decode(text, validate=True) if row["is_base64"] else text.encode()
    except ValueError:  # Someone has mended the message, and has left the flag.
        return text.encode()


def write(transaction: WriteTransaction, database: str, rows: Sequence[Row]) -> None:
    """Upserts rows, or deletes those that have the sign. The table is created if it is not there."""
    draft = transaction.draft
    if (table := find_table(transaction.base, database)) is None:
        table, _, creation = draft.catalog.plan_table(
            draft.snapshot, f"{database}.{REJECTED_TABLE}", _schema(), 1, None
        )
        draft.add(*creation, draft.catalog.plan_partitions(table, [WHOLE_TABLE])[1])
    stamped = [{DELETE_SIGN: 0, **row, "rejected_at": transaction.home.now_ms() * 1000} for row in rows]
    fields = {
        each.name: pa.array([row[each.name] for row in stamped], arrow.data_type(each.type))
        for each in table.schema.columns
    }
    router = Router(table, draft.snapshot)
    pipeline = Pipeline(router, constraints_in(transaction, table), Policy())
    transaction.write(router, pipeline.run([lambda: Block(fields, len(rows))]))
