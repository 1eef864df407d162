"""Values on their way into a column. Unlike in a query, one that cannot be converted is an error."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from catalog.schema import Column
from editlog.errors import InputError
from shoal.expressions import casts, duck, kinds, types
from shoal.expressions.calls import Calls
from shoal.expressions.dialect import folded, for_duckdb, parse_expression
from shoal.expressions.meaning import Meaning

_UNSTEADY = {"now", "current_timestamp", "curdate", "current_date", "utc_timestamp", "rand", "random", "uuid"}


def convert(given: Mapping[Column, pa.Array], place: Callable[[int], str]) -> dict[Column, pa.Array]:
    """`place` says where a row is."""
    results = {column: pa.nulls(len(values), types.arrow_type(column.type)) for column, values in given.items()}
    results |= {column: values for column, values in given.items() if values.type == results[column].type}
    pending = {c: values for c, values in given.items() if values is not results[c] and values.null_count < len(values)}
    if pending:
        items = [
            casts.cast_sql(kinds.kind_of(values.type), column.type, is_whole=column.declared == "LARGEINT").replace(
                "{0}", f"c{at}"
            )
            for at, (column, values) in enumerate(pending.items())
        ]
        rows = pa.table(list(pending.values()), [f"c{at}" for at in range(len(pending))])
        converted = duck.query(f"SELECT {', '.join(items)} FROM input", rows, "the values")
        for (column, values), chunks in zip(pending.items(), converted.columns, strict=True):
            results[column] = types.as_type(types.one_array(chunks), column.type)
            if results[column].null_count > values.null_count:
                row = pc.index(pc.and_(results[column].is_null(), values.is_valid()), True).as_py()
                value, wanted = str(values[row].as_py())[:80], column.declared or column.type
                raise InputError(f"{place(row)}, column {column.name}: {value!r} does not fit {wanted}. Correct it.")
    return results


def convert_texts(texts: list[str | None], column: Column, what: str) -> pa.Array:
    return convert({column: pa.array(texts, pa.string())}, lambda row: what)[column]


def compute(expression: str, rows: pa.Table, column: Column, place: Callable[[int], str]) -> pa.Array:
    """A generated column's values."""
    tree, known = parse_expression(expression), {folded(field.name): field for field in rows.schema}
    calls = [each.name for each in tree.find_all(exp.Anonymous)]
    if tree.find(exp.AggFunc, exp.Window, exp.CurrentTimestamp, exp.CurrentDate) or _UNSTEADY.intersection(calls):
        raise InputError(f"Column {column.name} must be generated from the values of its own row alone.")

    def kind_of(reference: exp.Column) -> kinds.Kind:
        if folded(reference.name) not in known:
            raise InputError(
                f"Column {column.name} cannot be generated from {reference.name}. Name a column before it."
            )
        reference.set("this", exp.to_identifier(known[folded(reference.name)].name, quoted=True))
        return kinds.kind_of(known[folded(reference.name)].type)

    sql = for_duckdb(Meaning(Calls(datetime.now(UTC)), "", kind_of)(tree).node)
    computed = duck.query(f"SELECT {sql} FROM input", rows, f"column {column.name}")
    return convert({column: types.one_array(computed[0])}, place)[column]
