"""Doris's conversions, as DuckDB's SQL over {0}. What cannot be converted becomes NULL."""

from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.editlog.errors import InputError
from shoal.expressions.dialect import Template
from shoal.types import dtypes, time_zones

_IN_UTC = "timezone('UTC', TRY_CAST({0} AS TIMESTAMPTZ))"  # a plain cast would drop an offset
_FROM_TEXT = (  # a count is written {8,8}, since {8} would be an argument
    "CASE WHEN regexp_full_match({0}, '\\d{8,8}|\\d{14,14}') THEN try_strptime(rpad({0}, 14, '0'), '%Y%m%d%H%M%S') "
    f"WHEN regexp_matches({{0}}, '^ *[0-9]{{4,4}}.*:[0-9.]+ ?[-+A-Za-z]') THEN {_IN_UTC} "
    "WHEN regexp_matches({0}, '^\\s*\\d{4,4}') THEN TRY_CAST({0} AS TIMESTAMP) END"
)
_DUCK_TYPES = {dtypes.STRING: "VARCHAR", dtypes.DATETIME: "TIMESTAMP", dtypes.BITMAP: "BLOB"}


def duck_type(dtype: ColumnType) -> str:
    return _DUCK_TYPES.get(dtype.stored) or str(dtype.stored)


def _within(outer: str, inner: str) -> str:
    return outer.replace("{0}", f"({inner})")


def in_zone(sql: str, zone: str) -> str:
    """A time that is written with an offset is cast to UTC. This takes it on to the zone of a session or a load."""
    return sql if zone == "UTC" else sql.replace(_IN_UTC, f"({_within(time_zones.conversions(zone)[0], _IN_UTC)})")


def localise(tree: exp.Expr, zone: str) -> None:
    for node in tree.find_all(Template) if zone != "UTC" else ():
        node.set("this", in_zone(node.this, zone))


def cast_sql(source: ColumnType, dtype: ColumnType) -> str:
    is_whole = dtype == dtypes.LARGEINT
    plain = f"TRY_CAST({{0}} AS {'HUGEINT' if is_whole else duck_type(dtype)})"
    if source == dtypes.NULL:
        return plain
    if (source == dtypes.BITMAP) != (dtype == dtypes.BITMAP):
        raise InputError(
            "A bitmap and other values do not convert. Use to_bitmap(), bitmap_count() or bitmap_to_string()."
        )
    if dtype.is_text:
        if source == dtypes.DOUBLE:
            return "regexp_replace(CAST({0} AS VARCHAR), '\\.0$', '')"
        return _within(plain, "CAST({0} AS TINYINT)") if source == dtypes.BOOLEAN else plain
    if dtype.is_time:
        if source.is_number:
            return _within(plain, _within(_FROM_TEXT, "CAST(TRY_CAST(trunc({0}) AS BIGINT) AS VARCHAR)"))
        return _within(plain, _FROM_TEXT) if source == dtypes.STRING else plain
    if source.is_time:
        digits = "%Y%m%d" if source == dtypes.DATE else "%Y%m%d%H%M%S"
        return _within(plain, f"CAST(strftime({{0}}, '{digits}') AS BIGINT)")
    if dtype == dtypes.BOOLEAN and source == dtypes.STRING:
        return (
            "CASE lower(trim({0})) WHEN 'true' THEN true WHEN 'false' THEN false ELSE TRY_CAST({0} AS DOUBLE) <> 0 END"
        )
    if dtype.is_integer or is_whole:
        if source == dtypes.STRING:
            return _within(plain, "regexp_replace({0}, '^(\\s*[-+]?\\d+)\\.\\d*\\s*$', '\\1')")
        return _within(plain, "trunc({0})") if source.is_float or source.is_decimal else plain
    return plain
