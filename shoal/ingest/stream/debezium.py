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

from shoal.expressions import duckdb_pool
from shoal.ingest.pipeline import Block, Decoding
from shoal.ingest.stream.blocks import JsonReader
from shoal.ingest.stream.column_mapping import ColumnMapping
from shoal.native.working_arrays import Mask
from shoal.storage.key_models import DELETE_SIGN
from shoal.types import arrow, dtypes
from shoal.types.identifiers import fold_header

_MARK = "__debezium_unavailable_value"
# As text, as bytes, and in an array of texts, a map, and an array of numbers.
_UNAVAILABLE = [
    _MARK,
    base64.b64encode(_MARK.encode()).decode(),
    *(json.dumps(each, separators=(",", ":")) for each in ([_MARK], {_MARK: _MARK}, list(_MARK.encode()))),
]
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
    SELECT CAST(event -> '$.schema' AS VARCHAR) AS layout, payload ->> '$.op' AS op,
        CAST(payload -> '$.before' AS VARCHAR) AS before, CAST(payload -> '$.after' AS VARCHAR) AS after,
        json_type(payload) = 'NULL' AS is_tombstone
    FROM (SELECT row AS event, coalesce(json_extract(row, '$.payload'), row) AS payload FROM input)
"""


def field_depth(messages: pa.Array) -> int:
    """How deep a row's fields lie. Events that have a schema are wrapped in one more object."""
    return 3 if pc.match_substring_regex(messages, r'^\s*\{\s*"(schema|payload)"').true_count else 2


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


def _decoded(values: pa.Array, field: dict[str, Any], *, keeps_counts: bool = False) -> pa.Array:
    """With `keeps_counts`, a date or a time stays the number that it is."""
    kind = field["name"].rpartition(".")[2]
    if kind in ("Decimal", "VariableScaleDecimal"):
        encoded = values.dictionary_encode()
        texts = [_decimal(each, field) for each in encoded.dictionary.to_pylist()]
        return pa.array(texts, pa.string()).take(encoded.indices)
    if kind not in _TIMES or keeps_counts:
        return values
    sql = f"SELECT coalesce(CAST(try({_TIMES[kind]}) AS VARCHAR), value) FROM input"
    return arrow.one_array(duckdb_pool.query(sql, pa.table({"value": values}), "the times")[0])


def _as_meant(block: Block, layout: str | None, mapping: ColumnMapping, may_keep: Mask) -> Block:
    """Debezium writes dates and times as numbers, decimals as base64, and a mark for a value that it has not read.

    `may_keep` marks the messages for which the table has such a value.
    """
    assert block.origins is not None
    logical, origins = _logical_types(layout), block.origins
    fields, is_absent, rejected = dict(block.fields), dict(block.is_absent or {}), dict(block.rejected or {})

    def reject(is_bad: Mask, why: str) -> None:
        rejected.update(dict.fromkeys(origins[is_bad].tolist(), why))

    for name, values in block.fields.items():
        dtype = column.type if (column := mapping.column_of(name)) else dtypes.STRING
        is_unavailable = pc.is_in(values, pa.array(_UNAVAILABLE))
        remedy = "give the source REPLICA IDENTITY FULL, or use UPDATE_FLEXIBLE_COLUMNS to keep a key's old value"
        reject(arrow.as_mask(is_unavailable) & ~may_keep[origins], f"its value of {name} is unavailable; {remedy}")
        if mapping.is_flexible:
            values, is_absent[name] = pc.if_else(is_unavailable, None, values), pc.or_(is_absent[name], is_unavailable)
        if logical is not None and fold_header(name) in logical:
            values = _decoded(values, logical[fold_header(name)], keeps_counts=dtype.is_integer)
        elif logical is None and dtype == dtypes.DATE:
            values = _decoded(values, {"name": "Date"})
        if dtype.is_time:
            why = f"its {name} is a number of no known unit; turn the converter's schemas on, or convert it in COLUMNS"
            reject(arrow.as_mask(pc.match_substring_regex(values, r"^-?\d+$")), why)
        fields[name] = values
    return block._replace(fields=fields, is_absent=is_absent, rejected=rejected)


def _keys(reader: JsonReader, rows: pa.Array, places: NDArray[np.intp], mapping: ColumnMapping) -> list[pa.Array]:
    """The fields of the table's key, for each event. They are NULL for those that are not at these places."""
    block = reader.block(rows.take(places).view(pa.binary()), places)
    found = pc.index_in(pa.array(np.arange(len(rows))), pa.array(block.origins, pa.int64()))
    fields = {fold_header(name): values.take(found) for name, values in block.fields.items()}
    keys = []
    for name in sorted(mapping.key_fields):
        default = column.default if (column := mapping.column_of(name)) else None
        keys.append(fields[name] if name in fields else pa.repeat(pa.scalar(default, pa.string()), len(rows)))
    return keys


def _are_equal(old: pa.Array, new: pa.Array) -> Mask:
    return arrow.as_mask(pc.coalesce(pc.equal(old, new), pc.and_(old.is_null(), new.is_null())))


def _keys_of_deletions(block: Block, mapping: ColumnMapping) -> Block:
    """Their other values are not needed, and so must not make them bad."""
    if DELETE_SIGN not in block.fields:
        return block
    is_deletion, needed = block.fields[DELETE_SIGN].is_valid(), {*mapping.key_fields, fold_header(DELETE_SIGN)}
    others = {name: values for name, values in block.fields.items() if fold_header(name) not in needed}
    return block._replace(
        fields=block.fields | {name: pc.if_else(is_deletion, None, each) for name, each in others.items()}
    )


def _block(events: pa.Table, origins: NDArray[np.intp], reader: JsonReader, mapping: ColumnMapping) -> Block:
    layouts, operations, before, after, is_tombstone = map(arrow.one_array, events.columns)
    is_upsert = arrow.as_mask(pc.is_in(operations, pa.array(["c", "r", "u"]))) & _is_object(after)
    is_deletion = arrow.as_mask(pc.equal(operations, "d")) & _is_object(before)
    rejected = {}
    for row in np.flatnonzero(~is_upsert & ~is_deletion & ~arrow.as_mask(is_tombstone)).tolist():
        is_truncation = operations[row].as_py() == "t"
        rejected[int(origins[row])] = (
            "it says that its table was truncated; TRUNCATE this one, and move the offset past it"
            if is_truncation
            else "it is not a change event of Debezium's, with op and before or after"
        )
    if len(changes := np.flatnonzero((is_upsert | is_deletion) & _is_object(before))):
        old = _keys(reader, before, changes, mapping)
        new = _keys(reader, after, changes[is_upsert[changes]], mapping)
        is_known = np.logical_and.reduce([arrow.validity(each) for each in old])
        why = (
            "it deletes a row without giving all of this table's key; give the source REPLICA IDENTITY FULL, "
            "or if the key has a NULL, DELETE the row yourself"
        )
        rejected |= dict.fromkeys(origins[is_deletion & ~is_known].tolist(), why)
        # An update may change the table's key, if that is wider than the source's. If it has a `before`, that is whole.
        is_same = np.logical_and.reduce([_are_equal(*pair) for pair in zip(old, new, strict=True)])
        is_deletion |= is_upsert & _is_object(before) & ~is_same
    deletions = pc.binary_replace_slice(before, 0, 1, f'{{"{DELETE_SIGN}":1,')
    places = np.flatnonzero(np.stack([is_deletion, is_upsert], axis=1))  # An event's deletion comes first.
    documents = pa.concat_arrays([deletions, after]).take(places // 2 + places % 2 * len(events))
    block = reader.block(documents.view(pa.binary()), origins[places // 2])
    block = _keys_of_deletions(block, mapping)._replace(rejected=rejected | (block.rejected or {}))
    is_in_place = arrow.as_mask(pc.equal(operations, "u")) & ~is_deletion
    may_keep = np.zeros(origins.max() + 1, np.bool_)
    may_keep[origins] = is_in_place & mapping.is_flexible
    return _as_meant(block, layouts[0].as_py(), mapping, may_keep)


def read_events(
    documents: pa.Array, origins: NDArray[np.intp], reader: JsonReader, mapping: ColumnMapping
) -> Iterator[Decoding]:
    """Events come with their schema or without. A block has those of one schema."""
    events = duckdb_pool.query(_EVENTS, reader.rows(documents), "the events")
    layouts = arrow.one_array(events["layout"]).fill_null("")
    changes = np.flatnonzero(arrow.as_mask(pc.not_equal(layouts[1:], layouts[:-1]))) + 1
    for start, stop in pairwise([0, *changes.tolist(), len(events)] if len(events) else []):
        yield partial(_block, events[start:stop], origins[start:stop], reader, mapping)
