"""Values on their way into a column. Unlike in a query, one that cannot be converted is an error."""

from collections.abc import Callable, Mapping
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.column_type import ColumnType
from shoal.catalog.schema import Column
from shoal.editlog.errors import InputError
from shoal.expressions import rows
from shoal.expressions.duckdb_sql import for_duckdb
from shoal.expressions.functions import conversions, registry
from shoal.expressions.functions.definition import TIMELESS, Environment
from shoal.expressions.nodes import Typed, quoted_column
from shoal.types import arrow, dtypes


def _quickly(values: pa.Array, column: Column) -> pa.Array | None:
    """Converts plain spellings with Arrow, or returns None.

    Arrow is several times faster than the SQL that reads all of Doris's spellings.
    """
    wanted = arrow.data_type(column.type)
    if values.type == wanted or values.null_count == len(values):
        return values if values.type == wanted else pa.nulls(len(values), wanted)
    is_plain = pa.types.is_string(values.type) and column.type != dtypes.BITMAP
    with suppress(pa.ArrowInvalid):
        if is_plain or (pa.types.is_integer(values.type) and column.type.is_integer):
            return values.cast(wanted)
    return None


def _cast_sql(name: str, values: pa.Array, dtype: ColumnType, zone: str) -> str:
    """Lengths and precisions are left to the table's constraints, which refuse what a cast would cut short."""
    value = Typed(quoted_column(name), arrow.expression_type(values.type))
    node = conversions.cast(value, dtype if dtype == dtypes.LARGEINT else dtype.stored).node
    registry.localise(node, zone)
    return for_duckdb(node)


def try_convert(given: Mapping[Column, pa.Array], zone: str = "UTC") -> dict[Column, pa.Array]:
    """Converts values to their columns' types. What cannot be converted becomes NULL."""
    results = {column: _quickly(values, column) for column, values in given.items()}
    if pending := [column for column, result in results.items() if result is None]:
        named = {f"c{at}": given[column] for at, column in enumerate(pending)}
        items = [_cast_sql(name, named[name], c.type, zone) for name, c in zip(named, pending, strict=True)]
        converted = rows.query(f"SELECT {', '.join(items)} FROM input", pa.table(named), "the values")
        results |= {
            c: arrow.as_type(arrow.one_array(each), c.type) for c, each in zip(pending, converted.columns, strict=True)
        }
    for column, values in results.items():
        if column.type == dtypes.BITMAP:
            from shoal.types.bitmap import bitmaps

            bitmaps.count(values)  # raises for other bytes
    return results


def describe_misfit(column: Column, value: object) -> str:
    return f"column {column.name}: {str(value)[:80]!r} does not fit {column.type}"


def convert(given: Mapping[Column, pa.Array], place: Callable[[int], str], zone: str = "UTC") -> dict[Column, pa.Array]:
    """Converts values to their columns' types, or raises. `place` says where a row is, for the message."""
    results = try_convert(given, zone)
    for column, values in given.items():
        if results[column].null_count > values.null_count:
            row = pc.index(pc.and_(results[column].is_null(), values.is_valid()), True).as_py()
            raise InputError(f"{place(row)}, {describe_misfit(column, values[row].as_py())}. Correct it.")
    return results


def convert_texts(texts: list[str | None], column: Column, what: str) -> pa.Array:
    return convert({column: pa.array(texts, pa.string())}, lambda row: what)[column]


def compute(
    expression: str, given: pa.Table, column: Column, place: Callable[[int], str], environment: Environment = TIMELESS
) -> pa.Array:
    """Computes a generated column's values."""
    arrays = dict(zip(given.column_names, given.columns, strict=True))
    try:
        values = rows.evaluate(expression, arrays, len(given), f"column {column.name}", environment)
    except rows.UnknownColumnError as error:
        raise InputError(
            f"Column {column.name} cannot be generated from {error.name}. Name a column before it."
        ) from None
    return convert({column: values}, place)[column]
