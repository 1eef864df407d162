"""A view's definition as plain data. Its expressions are Doris's SQL over its table's columns."""

from typing import NamedTuple

from shoal.catalog.column_type import ColumnType, parse_type
from shoal.catalog.memory_cache import cached
from shoal.catalog.schema import DUPLICATE, Column, Schema, View
from shoal.catalog.values import Table
from shoal.editlog import record
from shoal.storage import key_models
from shoal.types import dtypes

FORMAT_VERSION = 2
COUNT, SUM, MIN, MAX = "count", "sum", "min", "max"
UNION, DISTINCT = "union", "distinct"  # Both are kept as bitmaps: the first of bitmaps, and the second of any values.
HLL_UNION = "hll_union"
TAG = Column(1, "tag", dtypes.STRING)  # one item of an exploded list
IS_REPEAT = Column(2, "is_repeat", dtypes.BOOLEAN)  # the row's list had that item before
_FIRST_ID = 3
_MERGED_BY = {
    COUNT: key_models.SUM,
    SUM: key_models.SUM,
    MIN: key_models.MIN,
    MAX: key_models.MAX,
    HLL_UNION: key_models.HLL_UNION,
}


class ViewKey(NamedTuple):
    sql: str
    type: ColumnType
    source_id: int = 0  # the table's column, if `sql` is no more than that


class Measure(NamedTuple):
    function: str
    sql: str  # empty for count(*)
    type: ColumnType
    source_id: int = 0  # This is the table's column, if `sql` is no more than that.
    dictionary_id: int = 0


class ViewDefinition(NamedTuple):
    sources: tuple[tuple[str, int], ...]  # the names that its SQL uses, with their columns' ids
    conditions: tuple[str, ...]
    keys: tuple[ViewKey, ...]  # For a view without groups, these are all its columns.
    measures: tuple[Measure, ...]
    is_grouped: bool
    exploded: str = ""
    separator: str = ""
    zone: str = "UTC"  # of the session that created it

    def encode(self) -> bytes:
        keys = [(sql, str(dtype), *rest) for sql, dtype, *rest in self.keys]
        measures = [(function, sql, str(dtype), *rest) for function, sql, dtype, *rest in self.measures]
        return record.encode((FORMAT_VERSION, self.sources, self.conditions, keys, measures, *self[4:]))

    @property
    def key_columns(self) -> list[Column]:
        return [Column(at, f"c{at}", key.type) for at, key in enumerate(self.keys, _FIRST_ID)]

    @property
    def measure_columns(self) -> list[Column]:
        return [
            Column(at, f"c{at}", each.type, aggregate=_MERGED_BY.get(each.function, key_models.BITMAP_UNION))
            for at, each in enumerate(self.measures, _FIRST_ID + len(self.keys))
        ]


@cached(16 << 20, lambda definition, view: 20 * len(view.definition))
def definition_of(view: View) -> ViewDefinition:
    version, sources, conditions, keys, measures, *rest = record.decode(view.definition)
    record.require_version(version, FORMAT_VERSION, f"The view {view.name}")
    keys = tuple(ViewKey(sql, parse_type(name), *more) for sql, name, *more in keys)
    measures = tuple(Measure(function, sql, parse_type(name), *more) for function, sql, name, *more in measures)
    return ViewDefinition(sources, conditions, keys, measures, *rest)


def view_table(table: Table, view: View) -> Table:
    """Describes a view's rows as a table.

    Groups are left for a query to merge; rows without groups merge as their table's do.
    """
    definition = definition_of(view)
    columns = [TAG, IS_REPEAT, *definition.key_columns] if definition.exploded else definition.key_columns
    schema = Schema((*columns, *definition.measure_columns), sort_by=tuple(each.id for each in columns))
    if not definition.is_grouped and table.schema.model != DUPLICATE:
        # A computed column goes with the row that wins, as the plain values of a UNIQUE table do.
        own = [table.schema.column(key.source_id) if key.source_id else None for key in definition.keys]
        columns = [
            new._replace(aggregate=old.aggregate, name=old.name if old.is_hidden else new.name) if old else new
            for new, old in zip(columns, own, strict=True)
        ]
        keys = tuple(new.id for new, old in zip(columns, own, strict=True) if old and old.id in table.schema.sort_by)
        schema = Schema(tuple(columns), model=table.schema.model, sort_by=keys, properties=(key_models.MERGE_ON_READ,))
    elif not definition.is_grouped:
        schema = schema._replace(sort_by=tuple(each.id for each in columns if each.type.has_order)[:3])
    return table._replace(id=view.id, schema=schema, group_id=0)
