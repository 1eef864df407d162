"""Changes to a table's columns. Files name columns by id and are widened as they are read, so few rewrite a row."""

from collections.abc import Sequence

from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.catalog.schema import AGGREGATE, DUPLICATE, UNIQUE, Column, Schema
from shoal.editlog.errors import ColumnExistsError, InputError
from shoal.expressions.dialect import parse_expression
from shoal.ingest.constraints import default_text
from shoal.sql.ddl import properties
from shoal.sql.ddl.table_schema import make_column
from shoal.sql.parser.ast import ColumnSpec, ModifyColumn
from shoal.sql.parser.quoting import identifier
from shoal.sql.table_columns import find
from shoal.storage import key_models
from shoal.storage.format import bloom
from shoal.storage.views.definition import definition_of
from shoal.types import arrow, dtypes
from shoal.types.identifiers import find_column, fold_header

_DIGITS = {"TINYINT": 3, "SMALLINT": 5, "INT": 10, "BIGINT": 19, "LARGEINT": 39}


def _require_new(schema: Schema, name: str) -> None:
    if find_column(name, [column.name for column in schema.columns]):
        raise ColumnExistsError(f"There is already a column named {name}. Choose another name.", name)


def _require_unviewed(schema: Schema, column: Column) -> None:
    for view in schema.views:
        if column.id in dict(definition_of(view).sources).values():
            raise InputError(f"The materialized view {view.name} uses column {column.name}. Drop the view first.")


def _last_id(schema: Schema) -> int:
    return max(schema.last_column_id, *(column.id for column in schema.columns))


def add_column(schema: Schema, spec: ColumnSpec, after: str | None, now_ms: int, zone: str) -> Schema:
    """`after` is empty for the first place. Rows that are there already read as the default."""
    _require_new(schema, spec.name)
    column = make_column(spec, _last_id(schema) + 1)
    if column.generated or column.counts_from is not None:
        raise InputError(f"Adding {spec.name} would need a value for every row. Use CREATE TABLE ... AS SELECT.")
    if not column.is_nullable and column.default is None:
        raise InputError(f"Column {spec.name} is NOT NULL, so it needs a DEFAULT for the rows that are there.")
    if column.aggregate == key_models.SUM and float(column.default or 0):
        raise InputError(f"The default of a new SUM column, {spec.name}, must be 0 or NULL.")
    fill = default_text(column, now_ms, zone)
    is_key = spec.is_key or (schema.model == AGGREGATE and not column.aggregate)
    if is_key and schema.model != DUPLICATE and any(not definition_of(view).is_grouped for view in schema.views):
        raise InputError("A materialized view merges its rows by the table's key. Drop it before adding to the key.")
    columns = list(schema.columns)
    if after is None:
        keys = [at for at, each in enumerate(columns) if each.id in schema.sort_by]
        place = max(keys, default=-1) + 1 if is_key else len(schema.visible_columns)
    else:
        place = columns.index(find(schema, after)) + 1 if after else 0
    columns.insert(place, column._replace(fill=fill))
    schema = schema._replace(columns=tuple(columns), last_column_id=column.id)
    # A table without a key has its files in slot order, which giving it one would forget.
    if not (is_key and schema.sort_by):
        return schema
    if schema.model != DUPLICATE and not schema.first_key:
        schema = schema._replace(first_key=schema.sort_by)
    return schema._replace(sort_by=(*schema.sort_by, column.id))


def _users(schema: Schema, column: Column) -> list[Column]:
    def mentions(expression: str) -> bool:
        return any(
            fold_header(each.name) == fold_header(column.name)
            for each in parse_expression(expression).find_all(exp.Column)
        )

    return [each for each in schema.columns if each.generated and mentions(each.generated)]


def _with_filtered(schema: Schema, column: Column, new_name: str | None) -> tuple[tuple[str, str], ...]:
    def renamed(listed: str) -> str:
        names = (
            new_name if fold_header(name) == fold_header(column.name) else name.strip() for name in listed.split(",")
        )
        return ",".join(filter(None, names))

    named = (bloom.PROPERTY, properties.SEQUENCE_COLUMN)
    return tuple((key, renamed(value) if key in named else value) for key, value in schema.properties)


def _may_merge_anew(schema: Schema) -> bool:
    """Whether different keys may become equal. It would not be defined which row then replaces the others."""
    if schema.model == DUPLICATE:
        return True
    replaces = schema.model == UNIQUE or any("REPLACE" in (each.aggregate or "") for each in schema.columns)
    return not replaces and not schema.views


def drop_column(schema: Schema, name: str) -> Schema:
    _require_unviewed(schema, column := find(schema, name))
    if column.id in schema.bucket_by or column in schema.partition_columns:
        raise InputError(f"Column {column.name} partitions or buckets the table, so it cannot be dropped.")
    if column.id in schema.sort_by and (len(schema.sort_by) == 1 or not _may_merge_anew(schema)):
        raise InputError(
            f"Column {column.name} is needed in the key. To do without it, use CREATE TABLE ... AS SELECT."
        )
    if users := _users(schema, column):
        raise InputError(f"Column {users[0].name} is generated from {column.name}, which therefore cannot be dropped.")
    return schema._replace(
        columns=tuple(each for each in schema.columns if each != column),
        sort_by=tuple(each for each in schema.sort_by if each != column.id),
        indexes=tuple(index for index in schema.indexes if column.id not in index.column_ids),
        properties=_with_filtered(schema, column, None),
        last_column_id=_last_id(schema),
    )


def _replaced(schema: Schema, *changed: Column) -> Schema:
    by_id = {column.id: column for column in changed}
    return schema._replace(columns=tuple(by_id.get(column.id, column) for column in schema.columns))


def rename_column(schema: Schema, name: str, new_name: str) -> Schema:
    _require_unviewed(schema, column := find(schema, name))
    make_column(ColumnSpec(new_name, column.type), column.id)
    users = _users(schema, column)
    if visible := [each for each in users if not each.is_hidden]:
        raise InputError(f"Column {visible[0].name} is generated from {column.name}, which therefore keeps its name.")
    mirrors = (each._replace(generated=identifier(new_name)) for each in users)
    renamed = _replaced(schema, column._replace(name=new_name), *mirrors)
    return renamed._replace(properties=_with_filtered(schema, column, new_name))


def _size(dtype: ColumnType) -> float:
    size = dtype.length if dtype.is_text else dtype.precision
    return float("inf") if size is None else size


def _whole_digits(dtype: ColumnType) -> int:
    return _DIGITS[dtype.name] if dtype.name in _DIGITS else (dtype.precision or 0) - dtype.scale


def _holds(new: ColumnType, old: ColumnType) -> bool:
    """Whether every value of the old type is exactly one of the new, and they keep their order."""
    if new == old:
        return True
    if new.is_nested and new.stored == old.stored:
        return all(map(_holds, dtypes.leaves(new), dtypes.leaves(old)))
    if new.stored == old.stored and new.stored in (dtypes.STRING, dtypes.DATETIME):
        return _size(new) >= _size(old) and new.name in ("CHAR", "VARCHAR", "STRING", "DATETIME")
    if old == dtypes.DATE:
        return new.stored == dtypes.DATETIME
    if new.is_float:
        return new.name == "DOUBLE" and old.stored in (dtypes.TINYINT, dtypes.SMALLINT, dtypes.INT, dtypes.FLOAT)
    if old.is_decimal and not new.is_decimal:
        return False
    if new == dtypes.LARGEINT:
        return old.is_integer
    are_exact = all(each.name in _DIGITS or each.is_decimal for each in (new, old))
    if not are_exact or new.scale < old.scale:
        return False
    return all(_whole_digits(own) >= _whole_digits(other) for own, other in ((new, old), (new.stored, old.stored)))


def needs_rewrite(old: Schema, new: Schema) -> bool:
    """Whether files that were written for one schema cannot be read as the other."""
    before = {column.id: column for column in old.columns}
    if old.model != DUPLICATE and not set(old.sort_by) <= set(new.sort_by):
        return True
    return any(not _holds(each.type, before[each.id].type) for each in new.columns if each.id in before)


def _retyped(schema: Schema, old: Column, new: Column) -> Column:
    """The new column, once it is stored in another way than the old."""
    if old.id in schema.bucket_by or old in schema.partition_columns:
        raise InputError(
            f"Column {old.name} partitions or buckets the table, so it keeps its type. Use CREATE TABLE ... AS SELECT."
        )
    stay_apart = _holds(new.type, old.type) or new.type.is_plain_text  # An address has several spellings.
    if old.id in schema.sort_by and not (stay_apart or _may_merge_anew(schema)):
        raise InputError(f"Column {old.name} is in the key, so it can only be widened. Use CREATE TABLE ... AS SELECT.")
    _require_unviewed(schema, old)
    if users := _users(schema, old):
        what = "orders the table's rows" if users[0].is_hidden else f"generates {users[0].name}"
        raise InputError(f"Column {old.name} {what}, so it keeps its type. Use CREATE TABLE ... AS SELECT.")
    fill = None
    if old.fill is not None and _holds(new.type, old.type):
        fill = arrow.as_text(arrow.as_type(arrow.from_text([old.fill], old.type), new.type))[0].as_py()
    return new._replace(fill=fill, former_types=(*old.former_types, str(old.type.stored)))


def modify_column(schema: Schema, change: ModifyColumn) -> Schema:
    old = find(schema, change.name)
    if change.spec is None:
        return _replaced(schema, old._replace(comment=change.comment or ""))
    if change.spec.is_key and old.id not in schema.sort_by:
        raise InputError(f"Column {old.name} cannot join the key. Use CREATE TABLE ... AS SELECT.")
    if change.spec.is_nullable > old.is_nullable:
        _require_unviewed(schema, old)
    new = make_column(change.spec, old.id)._replace(name=old.name, fill=old.fill, former_types=old.former_types)
    if (new.aggregate, new.generated, new.counts_from) != (old.aggregate, old.generated, old.counts_from):
        raise InputError(
            f"MODIFY COLUMN must repeat the aggregate, the expression or the AUTO_INCREMENT of {old.name} as it is. "
            "To change that, use CREATE TABLE ... AS SELECT."
        )
    if old.is_nullable and not new.is_nullable:
        raise InputError(f"Column {old.name} cannot become NOT NULL. Use CREATE TABLE ... AS SELECT.")
    if new.type.stored != old.type.stored or not _holds(new.type, old.type):
        new = _retyped(schema, old, new)
    schema = _replaced(schema, new)
    if change.after is None:
        return schema
    columns = [each for each in schema.columns if each != new]
    if change.after and find(schema, change.after) == new:
        raise InputError(f"Column {old.name} cannot come after itself. Name another.")
    columns.insert(columns.index(find(schema, change.after)) + 1 if change.after else 0, new)
    return schema._replace(columns=tuple(columns))


def reorder_columns(schema: Schema, names: Sequence[str]) -> Schema:
    """The key keeps its order, which only says how rows are sorted."""
    ordered = [find(schema, name) for name in names]
    if sorted(each.id for each in ordered) != sorted(each.id for each in schema.visible_columns):
        raise InputError("ORDER BY names every column of the table once. Add those that are missing.")
    return schema._replace(columns=(*ordered, *(each for each in schema.columns if each.is_hidden)))
