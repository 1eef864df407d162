"""From CREATE TABLE to a schema, with Doris's defaults and its rules for what may go together."""

from collections.abc import Sequence

from shoal.catalog.column_type import ColumnType, parse_type
from shoal.catalog.schema import AGGREGATE, DUPLICATE, MAX_COLUMN_COUNT, UNIQUE, Column, Index, Schema
from shoal.editlog.errors import InputError
from shoal.expressions import column_values
from shoal.ingest.constraints import NOW, TODAY, check_default
from shoal.search.indexes.definitions import ANN, check_indexes
from shoal.sql.ddl import properties
from shoal.sql.ddl.properties import WIDTH_PROPERTY
from shoal.sql.parser.ast import ColumnSpec, CreateTable, IndexSpec, Partitioning
from shoal.sql.parser.quoting import identifier
from shoal.sql.table_columns import find
from shoal.storage import key_models
from shoal.storage.format import bloom
from shoal.storage.format.layout import ROW, ROWSET, SLOT
from shoal.storage.key_models import DELETE_SIGN, SEQUENCE, VERSION
from shoal.storage.partitions import dynamic
from shoal.storage.partitions.router import EACH_VALUE, settle_unit
from shoal.storage.scan.rowsets import empty_rows
from shoal.types import arrow, dtypes
from shoal.types.defaults import default_as_text
from shoal.types.identifiers import fold_header

_PREFIX_COLUMNS, _PREFIX_BYTES = 3, 36
_RESERVED = {fold_header(name) for name in (SLOT.name, ROWSET.name, ROW.name, DELETE_SIGN, SEQUENCE, VERSION.name)}


def ids_of(schema: Schema, names: Sequence[str]) -> tuple[int, ...]:
    ids = tuple(find(schema, name).id for name in names)
    if len(set(ids)) < len(ids):
        raise InputError(f"A column is named twice in ({', '.join(names)}). Name each once.")
    return ids


def _check_type(name: str, dtype: ColumnType) -> None:
    if dtype.stored == dtypes.TIME:
        raise InputError(f"The type TIME is not supported for column {name}. Keep it as text, or as seconds.")
    if dtypes.nesting(dtype) > dtypes.MAX_NESTING:
        raise InputError(f"Column {name} is nested more than {dtypes.MAX_NESTING} deep. Keep its values as JSON.")
    for element in dtypes.element_types(dtype):
        if element.is_json or element.is_sketch:
            raise InputError(f"Column {name} has {element} within {dtype.name}, which is not supported. Use STRING.")
        _check_type(name, element)
    if dtype.is_map and dtypes.element_types(dtype)[0].is_nested:
        raise InputError(f"Column {name} has a MAP with nested keys, which is not supported. Use text or numbers.")


def _aggregated_type(spec: ColumnSpec) -> ColumnType:
    """Sums are stored as wide as there is room for, so that they do not overflow."""
    dtype, aggregate = spec.type, spec.aggregate
    if aggregate in (None, key_models.REPLACE, key_models.REPLACE_IF_NOT_NULL):
        return dtype
    if aggregate == key_models.SUM and not dtype.is_sketch:
        if not dtype.is_number or dtype == dtypes.BOOLEAN:
            raise InputError(f"Column {spec.name} is {dtype}, which SUM cannot add. Use MAX or REPLACE.")
        return dtype.stored_as(dtypes.widened(dtype).stored)
    if (dtype.is_sketch or str(aggregate).endswith("_UNION")) and aggregate != f"{dtype.name}_UNION":
        sketch = dtype.name if dtype.is_sketch else str(aggregate).removesuffix("_UNION")
        raise InputError(f"Column {spec.name} cannot be {dtype} {aggregate}. {sketch} goes with {sketch}_UNION.")
    if dtype.is_nested or dtype == dtypes.VARIANT or dtype.is_address:
        raise InputError(f"{aggregate} is not supported for column {spec.name}, which is {dtype}. Use REPLACE.")
    return dtype


def make_column(spec: ColumnSpec, column_id: int) -> Column:
    if fold_header(spec.name) in _RESERVED or not spec.name.strip():
        raise InputError(f"The column name {spec.name!r} is reserved. Choose another.")
    _check_type(spec.name, spec.type)
    dtype = _aggregated_type(spec)
    column = Column(
        column_id,
        spec.name,
        dtype,
        spec.is_nullable and spec.counts_from is None,
        spec.default,
        aggregate=spec.aggregate,
        generated=spec.generated,
        counts_from=spec.counts_from,
        comment=spec.comment,
        on_update=spec.on_update,
    )
    if spec.counts_from is not None and (dtype.stored not in (dtypes.INT, dtypes.BIGINT) or spec.default is not None):
        raise InputError(f"AUTO_INCREMENT column {spec.name} must be a BIGINT or an INT, without a default.")
    if spec.generated and (spec.default, spec.counts_from, spec.on_update) != (None, None, None):
        raise InputError(f"Column {spec.name} is generated, so it takes no DEFAULT, AUTO_INCREMENT or ON UPDATE.")
    if dtype.is_sketch:  # a row that has none has the empty one
        if spec.default not in (None, "", "0"):
            raise InputError(f"The default of column {spec.name} can only be {dtype}_EMPTY.")
        is_nullable = spec.aggregate == key_models.REPLACE_IF_NOT_NULL
        return column._replace(is_nullable=is_nullable, default=None if is_nullable else "")
    if spec.default is not None and not (dtype.is_time and spec.default in (NOW, TODAY)):
        return column._replace(
            default=default_as_text(column_values.convert_texts([spec.default], column, "The default"))
        )
    return column


def _can_be_key(dtype: ColumnType) -> bool:
    return dtype.has_order and not dtype.is_json


def make_index(spec: IndexSpec, schema: Schema) -> Index:
    index = Index(spec.name, spec.kind, ids_of(schema, spec.columns), tuple(spec.properties.items()), spec.comment)
    if len(index.column_ids) > 1 and index.properties:
        raise InputError(f"Index {spec.name} has properties, and so takes one column. Give each column its own.")
    if index.kind == ANN and not index.properties:
        raise InputError(f"The ANN index {spec.name} needs the properties index_type, metric_type and dim.")
    return index


def _key_prefix(columns: Sequence[Column]) -> tuple[int, ...]:
    """Chooses a sort key as Doris does: the first columns, up to a float or through the first text."""
    key, size_bytes = list[int](), 0
    for column in columns[:_PREFIX_COLUMNS]:
        if column.type.is_float or not _can_be_key(column.type):
            break
        size_bytes += 0 if column.type.is_text else max(arrow.data_type(column.type).bit_width // 8, 1)
        if key and size_bytes > _PREFIX_BYTES:
            break
        key.append(column.id)
        if column.type.is_text:
            break
    return tuple(key)


def _with_model(schema: Schema, statement: CreateTable) -> Schema:
    is_aggregated = any(column.aggregate for column in schema.columns)
    model = statement.model or (AGGREGATE if is_aggregated else DUPLICATE)
    key = ids_of(schema, statement.key)
    if not key and is_aggregated:
        key = tuple(column.id for column in schema.columns if not column.aggregate)
    elif not key and statement.properties.get(properties.UNSORTED, "").lower() != "true":
        key = ids_of(schema, [spec.name for spec in statement.columns if spec.is_key]) or _key_prefix(schema.columns)
    hidden, next_id = [], len(schema.columns) + 1
    if model == UNIQUE:
        hidden.append(Column(next_id, DELETE_SIGN, dtypes.TINYINT, is_nullable=False, default="0", is_hidden=True))
    if sequence := _sequence_column(schema, statement.properties, next_id + 1):
        if model != UNIQUE:
            raise InputError("A sequence column needs a UNIQUE KEY table. Remove the property.")
        hidden.append(sequence)
    return schema._replace(columns=(*schema.columns, *hidden), model=model, sort_by=key)


def _is_countable(dtype: ColumnType) -> bool:
    return dtype.is_integer or dtype.is_time or dtype == dtypes.LARGEINT


def _sequence_column(schema: Schema, given: dict[str, str], column_id: int) -> Column | None:
    name, type_name = given.get(properties.SEQUENCE_COLUMN), given.get(properties.SEQUENCE_TYPE)
    if name is not None and type_name is not None:
        raise InputError(f"Give {properties.SEQUENCE_COLUMN} or {properties.SEQUENCE_TYPE}, not both.")
    if name is not None:
        source = find(schema, name)
        column = Column(column_id, SEQUENCE, source.type, generated=identifier(source.name))
    elif type_name is not None:
        dtype = dtypes.from_sql(parse_type(type_name.upper().replace(" ", "")).name) or dtypes.STRING
        column = Column(column_id, SEQUENCE, dtypes.DATETIME if dtype.stored == dtypes.DATETIME else dtype)
    else:
        return None
    if not _is_countable(column.type):
        raise InputError("A sequence column holds integers, dates or times. Choose another.")
    return column._replace(is_hidden=True)


def _with_partitioning(schema: Schema, given: Partitioning, width: str | None) -> Schema:
    ids = ids_of(schema, given.columns)

    def is_allowed(dtype: ColumnType) -> bool:
        return _is_countable(dtype) or (
            given.is_list and ((dtype.is_text and not dtype.is_json) or dtype == dtypes.BOOLEAN)
        )

    if wrong := [column for column in map(schema.column, ids) if not is_allowed(column.type)]:
        kind = "LIST" if given.is_list else "RANGE"
        raise InputError(f"{kind} partitions on {wrong[0].name}, a {wrong[0].type}, are not supported.")
    if given.is_list:
        return schema._replace(listed_by=ids, is_list=True, partition_unit=EACH_VALUE if given.is_auto else None)
    if given.is_auto and (given.unit is None or len(ids) > 1):
        raise InputError("AUTO PARTITION BY RANGE takes one date_trunc(column, 'unit').")
    if len(ids) > 1:
        return schema._replace(listed_by=ids)
    column, unit = schema.column(ids[0]), given.unit or width
    if unit:
        unit = settle_unit(column.name, column.type, unit)
    return schema._replace(partition_by=column.id, partition_unit=unit)


def check_schema(schema: Schema, now_ms: int, *, is_new: bool = False) -> None:
    """Raises if a new or altered schema is not valid."""
    names = [fold_header(column.name) for column in schema.columns]
    if not 0 < len(schema.visible_columns) <= MAX_COLUMN_COUNT or len(set(names)) < len(names):
        raise InputError(f"A table has 1 to {MAX_COLUMN_COUNT:,} columns, whose names differ in more than letter case.")
    check_indexes(schema)
    if sum(column.counts_from is not None for column in schema.columns) > 1:
        raise InputError("A table has at most one AUTO_INCREMENT column.")
    if schema.model != DUPLICATE and not schema.sort_by:
        raise InputError(
            f"A table of the {schema.model} model needs a key. Name its columns in {schema.model} KEY (...)."
        )
    placing = {*schema.bucket_by, *(column.id for column in schema.partition_columns)}
    for at, column in enumerate(schema.columns):
        is_key = column.id in schema.sort_by
        if column.type.is_float and (is_key or column.id in placing):
            raise InputError(f"Column {column.name} is a float, so it cannot be a key or hashed. Use DECIMAL.")
        is_old_json = column.type == dtypes.JSON and not is_new  # Format 1 let JSON be a key.
        if (is_key or column.id in placing) and not _can_be_key(column.type) and not is_old_json:
            article = "an" if column.type.name in ("ARRAY", "HLL") else "a"
            raise InputError(f"Column {column.name} is {article} {column.type.name}, so it cannot be a key or hashed.")
        if column.on_update and is_key and schema.model == UNIQUE:
            raise InputError(f"Column {column.name} is in the key, which an UPDATE never changes. Leave out ON UPDATE.")
        if bool(column.aggregate) != (schema.model == AGGREGATE and not is_key):
            wanted = (
                "needs an aggregate, such as SUM or REPLACE" if not column.aggregate else "cannot have an aggregate"
            )
            raise InputError(
                f"Column {column.name} {wanted}: only and all the value columns of an AGGREGATE KEY table do."
            )
        if schema.model != DUPLICATE and column.id in placing and not is_key:
            raise InputError(
                f"Column {column.name} partitions or buckets the table, so it must be in its {schema.model} KEY."
            )
        if is_new and column.generated and not column.is_hidden:  # ALTER neither adds nor changes one
            known = [each for place, each in enumerate(schema.visible_columns) if place < at or not each.generated]
            column_values.compute(column, empty_rows(known), known, str)
        if column.default is not None:
            check_default(column, now_ms)
    for name in filter(None, map(str.strip, dict(schema.properties).get(bloom.PROPERTY, "").split(","))):
        find(schema, name)
    dynamic.read_rule(schema)


def make_schema(statement: CreateTable, now_ms: int) -> Schema:
    given = statement.properties
    properties.check_properties(given)
    schema = Schema(
        tuple(make_column(spec, at) for at, spec in enumerate(statement.columns, 1)), comment=statement.comment
    )
    schema = _with_model(schema, statement)
    if statement.partitioning:
        schema = _with_partitioning(schema, statement.partitioning, given.get(WIDTH_PROPERTY))
    hashed = ids_of(schema, statement.distribution.columns) if statement.distribution else ()
    schema = schema._replace(
        bucket_by=schema.sort_by if statement.distribution is None and schema.model != DUPLICATE else hashed,
        indexes=tuple(make_index(spec, schema) for spec in statement.indexes),
        properties=tuple(
            (key, value) for key, value in given.items() if key not in (properties.COLOCATE, WIDTH_PROPERTY)
        ),
    )
    check_schema(schema, now_ms, is_new=True)
    return schema
