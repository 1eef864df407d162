"""Types as Hive spells them. Doris's `csv_schema` has the same, and DATETIME."""

import pyarrow as pa
from sqlglot import exp
from sqlglot.errors import SqlglotError

from shoal.editlog.errors import NotSupportedError

_PLAIN = {
    "BOOLEAN": pa.bool_(),
    "TINYINT": pa.int8(),
    "SMALLINT": pa.int16(),
    "INT": pa.int32(),
    "BIGINT": pa.int64(),
    "FLOAT": pa.float32(),
    "DOUBLE": pa.float64(),
    "DATE": pa.date32(),
    "DATETIME": pa.timestamp("us"),
    "TIMESTAMPNTZ": pa.timestamp("us"),
    "BINARY": pa.binary(),
    **dict.fromkeys(("TEXT", "VARCHAR", "CHAR"), pa.string()),
}


def _converted(node: exp.DataType, zone: str | None) -> pa.DataType:
    name, parts = node.this.name, node.expressions
    if name == "ARRAY":
        return pa.list_(_converted(parts[0], zone))
    if name == "MAP":
        return pa.map_(_converted(parts[0], zone), _converted(parts[1], zone))
    if name == "STRUCT":
        return pa.struct([(each.name, _converted(each.args["kind"], zone)) for each in parts])
    if name == "DECIMAL":
        return pa.decimal128(*([int(each.name) for each in parts] or [10]))
    return pa.timestamp("us", zone) if name in ("TIMESTAMP", "TIMESTAMPTZ") else _PLAIN[name]


def hive_field(name: str, written: str, zone: str | None = None) -> pa.Field:
    """`zone` is that of a TIMESTAMP, if its files hold moments and not what a clock showed."""
    try:
        return pa.field(name, _converted(exp.DataType.build(written, dialect="hive"), zone))
    except (SqlglotError, KeyError, IndexError, ValueError):
        raise NotSupportedError(f"The type {written[:200]} of column {name} is not supported.") from None
