"""Debezium's change events as rows: what a row is after its change, or a deletion of what it was before."""

import base64
import json
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.catalog.schema import Schema
from shoal.expressions import duckdb_pool
from shoal.ingest.pipeline import Block, Decoding
from shoal.ingest.stream.blocks import JsonReader, not_utf8
from shoal.ingest.stream.spec import StreamSpec
from shoal.storage.key_models import DELETE_SIGN
from shoal.types import arrow, dtypes
from shoal.types.identifiers import fold_header

_UNAVAILABLE = ["__debezium_unavailable_value", "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ=="]  # as text, and as bytes
_DAYS = "DATE '1970-01-01' + try_cast(value AS INTEGER)"
_MILLISECONDS = "epoch_ms(try_cast(value AS BIGINT))"
_MICROSECONDS = "make_timestamp(try_cast(value AS BIGINT))"
# By the end of a logical type's name, the SQL for a value's text.
_TIMES = {
    "Date": _DAYS,
    "Timestamp": _MILLISECONDS,
    "MicroTimestamp": _MICROSECONDS,
    "NanoTimestamp": "make_timestamp(try_cast(value AS BIGINT) // 1000)",
}
_EVENTS = """
    SELECT place, layout, op, before, after FROM (
        SELECT place, CAST(event -> '$.schema' AS VARCHAR) AS layout, payload ->> '$.op' AS op,
            CAST(payload -> '$.before' AS VARCHAR) AS before, CAST(payload -> '$.after' AS VARCHAR) AS after
        FROM (
            SELECT place, event, coalesce(event -> '$.payload', event) AS payload
            FROM (SELECT place, CASE WHEN json_valid(line) THEN line END AS event FROM input)
        )
    )
"""


def _is_object(values: pa.Array) -> NDArray[np.bool_]:
    return arrow.as_mask(pc.starts_with(values, '{"'))


def _logical_types(layout: str | None) -> dict[str, dict[str, Any]] | None:
    """By folded name, the fields that the event's schema gives a logical type. None if it has no schema."""
    with suppress(TypeError, KeyError, ValueError, StopIteration, AttributeError):
        row = next(each for each in json.loads(layout or "")["fields"] if each["field"] == "after")
        return {fold_header(each["field"]): each for each in row["fields"] if isinstance(each.get("name"), str)}
    return None


def _decimal(text: str, field: dict[str, Any]) -> str:
    """What cannot be decoded is given a text that no column of numbers takes."""
    try:
        own = json.loads(text) if "VariableScale" in field["name"] else field["parameters"] | {"value": text}
        unscaled = int.from_bytes(base64.b64decode(own["value"], validate=True), signed=True)
        return format(Decimal(f"{unscaled}e{-max(min(int(own['scale']), 1000), -1000)}"), "f")
    except (TypeError, KeyError, ValueError):
        return f"(not base64) {text}"


def _decoded(values: pa.Array, field: dict[str, Any]) -> pa.Array:
    kind = field["name"].rpartition(".")[2]
    if kind in ("Decimal", "VariableScaleDecimal"):
        encoded = values.dictionary_encode()
        texts = [_decimal(each, field) for each in encoded.dictionary.to_pylist()]
        return pa.array(texts, pa.string()).take(encoded.indices)
    if kind not in _TIMES:
        return values
    sql = f"SELECT coalesce(CAST(try({_TIMES[kind]}) AS VARCHAR), value) FROM input"
    return arrow.one_array(duckdb_pool.query(sql, pa.table({"value": values}), "the times")[0])


def _as_meant(block: Block, layout: str | None, schema: Schema, *, is_flexible: bool) -> Block:
    """Debezium writes dates and times as numbers, decimals as base64, and a mark for a value that it has not read."""
    logical, columns = _logical_types(layout), {fold_header(column.name): column for column in schema.columns}
    fields, is_absent, rejected = dict(block.fields), dict(block.is_absent or {}), dict(block.rejected or {})

    def reject(is_bad: pa.Array, why: str) -> None:
        assert block.origins is not None
        rejected.update(dict.fromkeys(block.origins[arrow.as_mask(is_bad)].tolist(), why))

    for name, values in block.fields.items():
        dtype = column.type if (column := columns.get(fold_header(name))) else dtypes.STRING
        is_unavailable = pc.is_in(values, pa.array(_UNAVAILABLE))
        if is_flexible:
            values, is_absent[name] = pc.if_else(is_unavailable, None, values), pc.or_(is_absent[name], is_unavailable)
        else:
            reject(is_unavailable, f"its value of {name} is unavailable; use UPDATE_FLEXIBLE_COLUMNS to keep the old")
        if logical is not None and fold_header(name) in logical and not dtype.is_integer:
            values = _decoded(values, logical[fold_header(name)])
        elif logical is None and dtype == dtypes.DATE:
            values = _decoded(values, {"name": "Date"})
        elif dtype.is_time:
            why = f"its {name} is a number of no known unit; turn the converter's schemas on, or convert it in COLUMNS"
            reject(pc.match_substring_regex(values, r"^-?\d+$"), why)
        fields[name] = values
    return block._replace(fields=fields, is_absent=is_absent, rejected=rejected)


def _has_moved(before: Block, after: Block, schema: Schema) -> NDArray[np.integer]:
    """The places of the updates that have changed the table's key, which may be wider than the source's."""
    assert before.origins is not None and after.origins is not None
    places, in_before, in_after = np.intersect1d(before.origins, after.origins, return_indices=True)
    keys = {fold_header(schema.column(each).name) for each in schema.sort_by}
    is_known, differs = np.ones(len(places), np.bool_), np.zeros(len(places), np.bool_)
    for name in (each for each in after.fields if fold_header(each) in keys):
        old = before.fields.get(name, pa.nulls(before.row_count, pa.string())).take(in_before)
        is_known &= arrow.validity(old)
        differs |= ~arrow.as_mask(pc.equal(old, after.fields[name].take(in_after)))
    return places.compress(is_known & differs)


def _block(events: pa.Table, origins: NDArray[np.intp], reader: JsonReader, schema: Schema, spec: StreamSpec) -> Block:
    _, layouts, operations, before, after = map(arrow.one_array, events.columns)
    is_upsert = arrow.as_mask(pc.is_in(operations, pa.array(["c", "r", "u"]))) & _is_object(after)
    is_deletion = arrow.as_mask(pc.equal(operations, "d")) & _is_object(before)
    rejected = {}
    for row in np.flatnonzero(~is_upsert & ~is_deletion).tolist():
        is_truncation = operations[row].as_py() == "t"
        rejected[int(origins[row])] = (
            "it says that its table was truncated; TRUNCATE this one, and move the offset past it"
            if is_truncation
            else "it is not a change event of Debezium's, with op and before or after"
        )
    if len(updates := np.flatnonzero(is_upsert & _is_object(before))):
        old, new = (reader.block(each.take(updates).view(pa.binary()), updates) for each in (before, after))
        is_deletion[_has_moved(old, new, schema)] = True
    deletions = pc.binary_replace_slice(before, 0, 1, f'{{"{DELETE_SIGN}":1,')
    places = np.flatnonzero(np.stack([is_deletion, is_upsert], axis=1))  # An event's deletion comes first.
    documents = pa.concat_arrays([deletions, after]).take(places // 2 + places % 2 * len(events))
    block = reader.block(documents.view(pa.binary()), origins[places // 2])
    block = block._replace(rejected=rejected | (block.rejected or {}))
    return _as_meant(block, layouts[0].as_py(), schema, is_flexible=bool(spec.partial and spec.partial.is_flexible))


def read_events(
    documents: pa.Array, origins: NDArray[np.intp], reader: JsonReader, schema: Schema, spec: StreamSpec
) -> Iterator[Decoding]:
    """Events come with their schema or without. A block has those of one schema."""
    lines = pc.if_else(not_utf8(documents), b"(not UTF-8)", documents).view(pa.string())
    events = duckdb_pool.query(_EVENTS, pa.table({"line": lines, "place": np.arange(len(lines))}), "the events")
    layouts = arrow.one_array(events["layout"]).fill_null("")
    changes = np.flatnonzero(arrow.as_mask(pc.not_equal(layouts[1:], layouts[:-1]))) + 1
    for start, stop in pairwise([0, *changes.tolist(), len(events)] if len(events) else []):
        yield partial(_block, events[start:stop], origins[start:stop], reader, schema, spec)
