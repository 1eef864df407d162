"""Fields within columns of JSON, as columns of their own. Trackers' exports keep most of what matters in them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.schema import MAX_COLUMN_COUNT
from shoal.editlog.errors import InputError
from shoal.expressions import duckdb_pool
from shoal.ingest.sources.base import Input
from shoal.ingest.sources.json_objects import pointer_sql
from shoal.types import arrow

_JSON_START = r"^\s*(\{|\[\s*(\{|\]))"
_MAX_DEPTH = 8
# GA4 has a list of keys and values in place of an object, and a value is in one of these.
_TYPED_VALUES = ("string_value", "int_value", "double_value", "float_value")


class Field(NamedTuple):
    column: str
    path: tuple[str, ...]
    is_listed: bool = False  # the column is a list of keys and values, and the path is one key

    @property
    def name(self) -> str:
        return ".".join((self.column, *self.path))

    def sql(self, document: str) -> str:
        if not self.is_listed:
            return f"json_extract_string({document}, {pointer_sql(self.path)})"
        entries = f"json_extract({document}, '$[*]')"
        entry = f"list_filter({entries}, lambda e: (e ->> 'key') = {duckdb_pool.literal(self.path[0])})[1]"
        typed = ", ".join(f"(e ->> '$.value.{name}')" for name in _TYPED_VALUES)
        plain = "if(json_type(e, '$.value') = 'OBJECT', NULL, e ->> 'value')"
        return f"list_transform([{entry}], lambda e: coalesce({typed}, {plain}))[1]"


def _paths(structure: Any, above: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if isinstance(structure, dict) and len(above) < _MAX_DEPTH:
        for key, inner in structure.items():
            yield (*above, key)
            yield from _paths(inner, (*above, key))


def _fields_in(column: str, documents: pa.Array, where: str) -> Iterator[Field]:
    rows = pa.table({"document": documents})
    sql = "SELECT DISTINCT json_structure(document) FROM input WHERE json_valid(document)"
    for structure in duckdb_pool.query(sql, rows, where)[0].to_pylist():
        yield from (Field(column, path) for path in _paths(json.loads(structure)))
    sql = "SELECT DISTINCT unnest(json_extract_string(document, '$[*].key')) FROM input WHERE json_valid(document)"
    yield from (
        Field(column, (key,), is_listed=True) for key in duckdb_pool.query(sql, rows, where)[0].drop_null().to_pylist()
    )


def _documents(values: pa.Array) -> pa.Array:
    text = values.cast(pa.string())
    return text.filter(pc.match_substring_regex(text, _JSON_START))


def _may_hold_json(source: Input) -> list[str]:
    """Returns the columns whose first rows hold JSON.

    A column that is empty there is given the benefit of the doubt, if another holds JSON.
    """
    texts = list(filter(source.holds_text, source.columns))
    batch = next(source.raw_batches(texts), None) if texts else None
    if batch is None or not (found := [name for name in texts if len(_documents(batch.column(name)))]):
        return []
    return [name for name in texts if name in found or batch.column(name).null_count == len(batch)]


def find_fields(inputs: Sequence[Input]) -> list[Field]:
    """Finds the fields in every row, since the one kind of event that has a field may come last."""
    found: dict[Field, None] = {}
    for source in inputs:
        columns = _may_hold_json(source)
        if not columns:
            continue
        row_count = 0
        for batch in source.raw_batches(columns):
            for column in columns:
                found |= dict.fromkeys(_fields_in(column, _documents(batch.column(column)), source.name))
            if len(found) > MAX_COLUMN_COUNT:
                raise InputError(
                    f"{source.name} has over {MAX_COLUMN_COUNT:,} different fields. Keep data out of the keys."
                )
            row_count += len(batch)
            source.options.progress(f"Looking for fields in {source.name}", row_count, None)
    return sorted(found)


class WithFields(Input):
    """An input that has not been surveyed yet, and some of its fields under the given names."""

    def __init__(self, source: Input, fields: Mapping[str, Field]) -> None:
        super().__init__(source.name, source.size_bytes, source.options)
        self._source, self._fields, self.guesses = source, fields, source.guesses
        self.is_text, self.is_sparse, self.compression = source.is_text, source.is_sparse, source.compression
        self.presumed_conventions = source.presumed_conventions

    @cached_property
    def schema(self) -> pa.Schema:
        return pa.schema([*self._source.schema, *((name, pa.string()) for name in self._fields)])

    @property
    def digest(self) -> bytes:
        return self._source.digest

    def locate(self, row: int) -> str:
        return self._source.locate(row)

    def is_untyped(self, own: str) -> bool:
        return own in self._fields or self._source.is_untyped(own)

    def raw_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        holders = {
            name: self._source.own_name(self._fields[name].column) if name in self._fields else name for name in columns
        }
        first_row = 0
        for batch in self._source.raw_batches(
            list(dict.fromkeys(filter(None, holders.values()))) or self._source.columns[:1]
        ):
            arrays = []
            for name, holder in holders.items():
                if holder is None:  # another file of the input has that column
                    arrays.append(pa.nulls(len(batch), pa.string()))
                elif name in self._fields:
                    arrays.append(self._extract(self._fields[name], batch.column(holder), first_row))
                else:
                    arrays.append(batch.column(holder))
            first_row += len(batch)
            yield pa.record_batch(arrays, list(columns))

    def _extract(self, field: Field, documents: pa.Array, first_row: int) -> pa.Array:
        text = documents.cast(pa.string())
        sql = f"SELECT json_valid(document), if(json_valid(document), {field.sql('document')}, NULL) FROM input"
        is_valid, values = duckdb_pool.query(
            sql, pa.table({"document": pc.if_else(pc.equal(text, ""), None, text)}), self.name
        ).columns
        if (row := pc.index(is_valid, False).as_py()) >= 0:
            raise InputError(
                f"{self.name}, {self.locate(first_row + row)}, column {field.column}: this is not JSON, so its field "
                f"{'.'.join(field.path)} cannot be read. Correct it, or leave it empty."
            )
        return arrow.one_array(values).cast(pa.string())
