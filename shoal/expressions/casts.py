"""Doris's conversions, as DuckDB's SQL over {0}. What cannot be converted becomes NULL."""

import re

from sqlglot import exp

from shoal.editlog.errors import InputError
from shoal.expressions.dialect import Template
from shoal.types import column_types, kinds, time_zones
from shoal.types.kinds import Kind

LARGEINT = "DECIMAL(38,0)"
_IN_UTC = "timezone('UTC', TRY_CAST({0} AS TIMESTAMPTZ))"  # a plain cast would drop an offset
_FROM_TEXT = (  # a count is written {8,8}, since {8} would be an argument
    "CASE WHEN regexp_full_match({0}, '\\d{8,8}|\\d{14,14}') THEN try_strptime(rpad({0}, 14, '0'), '%Y%m%d%H%M%S') "
    f"WHEN regexp_matches({{0}}, '^ *[0-9]{{4,4}}.*:[0-9.]+ ?[-+A-Za-z]') THEN {_IN_UTC} "
    "WHEN regexp_matches({0}, '^\\s*\\d{4,4}') THEN TRY_CAST({0} AS TIMESTAMP) END"
)
_KINDS = {
    column_types.BOOLEAN: kinds.BOOLEAN,
    column_types.STRING: kinds.TEXT,
    column_types.DATE: kinds.DATE,
    column_types.BITMAP: kinds.BITMAP,
    column_types.DATETIME: kinds.DATETIME,
}
_KINDS |= dict.fromkeys(column_types.INTEGERS, kinds.INTEGER) | dict.fromkeys(column_types.FLOATS, kinds.FLOAT)


def kind_for(type_name: str, declared: str | None = None) -> Kind:
    if declared == "LARGEINT":
        return kinds.LARGE
    return _KINDS.get(type_name) or kinds.decimal(column_types.arrow_type(type_name).scale)


def duck_type(type_name: str) -> str:
    return {column_types.STRING: "VARCHAR", column_types.DATETIME: "TIMESTAMP", column_types.BITMAP: "BLOB"}.get(
        type_name, type_name
    )


def _within(outer: str, inner: str) -> str:
    return outer.replace("{0}", f"({inner})")


def in_zone(sql: str, zone: str) -> str:
    """A time that is written with an offset is cast to UTC. This takes it on to the zone of a session or a load."""
    return sql if zone == "UTC" else sql.replace(_IN_UTC, f"({_within(time_zones.conversions(zone)[0], _IN_UTC)})")


def localise(tree: exp.Expr, zone: str) -> None:
    for node in tree.find_all(Template) if zone != "UTC" else ():
        node.set("this", in_zone(node.this, zone))


def cast_sql(source: Kind, type_name: str, *, is_whole: bool = False) -> str:
    """`is_whole` is for LARGEINT, which is stored as a decimal with all 128 bits in use."""
    plain = f"TRY_CAST({{0}} AS {'HUGEINT' if is_whole else duck_type(type_name)})"
    if source == kinds.NULL:
        return plain
    if (source == kinds.BITMAP) != (type_name == column_types.BITMAP):
        raise InputError(
            "A bitmap and other values do not convert. Use to_bitmap(), bitmap_count() or bitmap_to_string()."
        )
    if type_name == column_types.STRING:
        if source == kinds.FLOAT:
            return "regexp_replace(CAST({0} AS VARCHAR), '\\.0$', '')"
        return _within(plain, "CAST({0} AS TINYINT)") if source == kinds.BOOLEAN else plain
    if type_name in column_types.TIMES:
        if kinds.is_number(source):
            return _within(plain, _within(_FROM_TEXT, "CAST(TRY_CAST(trunc({0}) AS BIGINT) AS VARCHAR)"))
        return _within(plain, _FROM_TEXT) if source == kinds.TEXT else plain
    if source in kinds.TIMES:
        digits = "%Y%m%d" if source == kinds.DATE else "%Y%m%d%H%M%S"
        return _within(plain, f"CAST(strftime({{0}}, '{digits}') AS BIGINT)")
    if type_name == column_types.BOOLEAN and source == kinds.TEXT:
        return (
            "CASE lower(trim({0})) WHEN 'true' THEN true WHEN 'false' THEN false ELSE TRY_CAST({0} AS DOUBLE) <> 0 END"
        )
    if type_name in column_types.INTEGERS or is_whole:
        if source == kinds.TEXT:
            return _within(plain, "regexp_replace({0}, '^(\\s*[-+]?\\d+)\\.\\d*\\s*$', '\\1')")
        return _within(plain, "trunc({0})") if source.name in ("float", "decimal") else plain
    return plain


def resolve_type(name: str, sizes: tuple[int, ...]) -> tuple[str, str] | None:
    """How a type that is written so is stored, and how it is shown. None if there is no such type here."""
    name = re.sub(r"V[23]$", "", name.upper()) if name.upper()[:3] in ("DAT", "DEC") else name.upper()
    name = {"INTEGER": "INT", "BOOL": "BOOLEAN", "TIMESTAMP": "DATETIME", "TEXT": "STRING", "JSONB": "JSON"}.get(
        name, name
    )
    name = {"REAL": "DOUBLE", "NUMERIC": "DECIMAL", "SIGNED": "BIGINT", "UNSIGNED": "LARGEINT"}.get(name, name)
    if name == "DECIMAL":
        precision, scale = (*sizes, 0)[:2] if sizes else (38, 9)
        return (f"DECIMAL({precision},{scale})",) * 2 if max(1, scale) <= precision <= 38 else None
    if name in ("CHAR", "VARCHAR"):
        return column_types.STRING, f"{name}({sizes[0] if sizes else 1 if name == 'CHAR' else 65_533})"
    if name == "DATETIME":
        return (name, f"{name}({sizes[0] if sizes else 0})") if not sizes or sizes[0] <= 6 else None
    if name in ("LARGEINT", "JSON"):
        return LARGEINT if name == "LARGEINT" else column_types.STRING, name
    return (name, name) if name in _KINDS else None
