"""Values on their way into a column. Unlike in a query, one that cannot be converted is an error."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.catalog.schema import Column
from shoal.editlog.errors import InputError
from shoal.expressions import casts, duckdb_pool
from shoal.expressions.dialect import folded, for_duckdb, parse_expression
from shoal.expressions.functions.resolve import Calls
from shoal.expressions.translate import Meaning
from shoal.types import arrow, dtypes

UNSTEADY_FUNCTIONS = {"now", "current_timestamp", "curdate", "current_date", "utc_timestamp", "rand", "random", "uuid"}


def _quickly(values: pa.Array, column: Column) -> pa.Array | None:
    """Arrow reads plain spellings several times faster than DuckDB's SQL for all of Doris's, and refuses the others."""
    wanted = arrow.data_type(column.type)
    if values.type == wanted or values.null_count == len(values):
        return values if values.type == wanted else pa.nulls(len(values), wanted)
    is_plain = pa.types.is_string(values.type) and column.type != dtypes.BITMAP
    with suppress(pa.ArrowInvalid):
        if is_plain or (pa.types.is_integer(values.type) and column.type.is_integer):
            return values.cast(wanted)
    return None


def try_convert(given: Mapping[Column, pa.Array], zone: str = "UTC") -> dict[Column, pa.Array]:
    """What cannot be converted becomes NULL."""
    results = {column: _quickly(values, column) for column, values in given.items()}
    if pending := [column for column, result in results.items() if result is None]:
        sqls = [casts.cast_sql(arrow.expression_type(given[c].type), c.type) for c in pending]
        items = [casts.in_zone(sql, zone).replace("{0}", f"c{at}") for at, sql in enumerate(sqls)]
        rows = pa.table([given[each] for each in pending], [f"c{at}" for at in range(len(pending))])
        converted = duckdb_pool.query(f"SELECT {', '.join(items)} FROM input", rows, "the values")
        results |= {
            c: arrow.as_type(arrow.one_array(each), c.type) for c, each in zip(pending, converted.columns, strict=True)
        }
    for column, values in results.items():
        if column.type == dtypes.BITMAP:
            from shoal.types.bitmap import arrays

            arrays.count(values)  # raises for other bytes
    return results


def describe_misfit(column: Column, value: object) -> str:
    return f"column {column.name}: {str(value)[:80]!r} does not fit {column.type}"


def convert(given: Mapping[Column, pa.Array], place: Callable[[int], str], zone: str = "UTC") -> dict[Column, pa.Array]:
    """`place` says where a row is."""
    results = try_convert(given, zone)
    for column, values in given.items():
        if results[column].null_count > values.null_count:
            row = pc.index(pc.and_(results[column].is_null(), values.is_valid()), True).as_py()
            raise InputError(f"{place(row)}, {describe_misfit(column, values[row].as_py())}. Correct it.")
    return results


def convert_texts(texts: list[str | None], column: Column, what: str) -> pa.Array:
    return convert({column: pa.array(texts, pa.string())}, lambda row: what)[column]


def compute(expression: str, rows: pa.Table, column: Column, place: Callable[[int], str]) -> pa.Array:
    """A generated column's values."""
    tree, known = parse_expression(expression), {folded(field.name): field for field in rows.schema}
    calls = [each.name for each in tree.find_all(exp.Anonymous)]
    if tree.find(exp.AggFunc, exp.Window, exp.CurrentTimestamp, exp.CurrentDate) or UNSTEADY_FUNCTIONS.intersection(
        calls
    ):
        raise InputError(f"Column {column.name} must be generated from the values of its own row alone.")

    def kind_of(reference: exp.Column) -> ColumnType:
        if folded(reference.name) not in known:
            raise InputError(
                f"Column {column.name} cannot be generated from {reference.name}. Name a column before it."
            )
        reference.set("this", exp.to_identifier(known[folded(reference.name)].name, quoted=True))
        return arrow.expression_type(known[folded(reference.name)].type)

    sql = for_duckdb(Meaning(Calls(datetime.now(UTC)), "", kind_of)(tree).node)
    computed = duckdb_pool.query(f"SELECT {sql} FROM input", rows, f"column {column.name}")
    return convert({column: arrow.one_array(computed[0])}, place)[column]
