"""What a query as written would need of a view: its dimensions, its measures and the list that it picks from."""

from collections.abc import Iterator
from typing import NamedTuple

from sqlglot import exp

from shoal.catalog.schema import DUPLICATE
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.expressions.dialect import fold_identifier
from shoal.expressions.doris_sql import for_doris
from shoal.expressions.nodes import conjuncts
from shoal.sql.parser.ast import Name
from shoal.sql.parser.quoting import identifier
from shoal.sql.planner.plan import grouping_sets, is_aggregation, own_nodes
from shoal.types import dtypes

_KEPT = ("sum", "count", "min", "max", "avg", "bitmap_union", "bitmap_union_count")
_DISTINCT = ("ndv", "approx_count_distinct", "multi_distinct_count")
_DAILY = ("date", "to_date", "year", "quarter", "month", "day", "dayofweek", "weekday", "date_format", "date_trunc")
_RANGES = (exp.LT, exp.LTE, exp.GT, exp.GTE, exp.Between)


class Subject(NamedTuple):
    """A table, or an exploded list of one. Queries with the same subject can share views."""

    table_id: int
    listed: str = ""
    separator: str = ""


class Need(NamedTuple):
    dimensions: frozenset[str]  # as SQL
    measures: frozenset[str]
    is_servable: bool
    remarks: tuple[str, ...]


class _Reader:
    def __init__(self, table: Table) -> None:
        self._columns = {fold_identifier(column.name): column for column in table.schema.visible_columns}

    def is_column(self, node: exp.Expr) -> bool:
        return isinstance(node, exp.Column) and fold_identifier(node.name) in self._columns

    def sql(self, node: exp.Expr) -> str:
        def spelled(each: exp.Expr) -> exp.Expr:
            return (
                exp.column(self._columns[fold_identifier(each.name)].name, quoted=True)
                if self.is_column(each)
                else each
            )

        return for_doris(node.transform(spelled))

    def dimension(self, node: exp.Expr) -> str:
        """A time that is only compared or truncated is needed by the day, or by the hour."""
        column = self._columns[fold_identifier(node.name)]
        user = node.parent
        assert user is not None
        call = user.name if isinstance(user, exp.Anonymous) else ""
        if column.type.stored != dtypes.DATETIME or not (isinstance(user, _RANGES) or call in (*_DAILY, "hour")):
            return identifier(column.name)
        is_hourly = call == "hour" or any(each.name.lower() == "hour" or "%H" in each.name for each in user.expressions)
        return f"date_trunc({identifier(column.name)}, '{'hour' if is_hourly else 'day'}')"

    def measure(self, call: exp.Expr) -> str | None:
        if not all(map(self.is_column, call.find_all(exp.Column))) or len(call.expressions) > 1 or call.find(exp.Query):
            return None
        if call.name in _DISTINCT:
            return f"count(DISTINCT {self.sql(call.expressions[0])})"
        distinct = call.find(exp.Distinct)
        is_kept = call.name in _KEPT and (distinct is None or (call.name == "count" and len(distinct.expressions) == 1))
        return self.sql(call) if is_kept else None

    def picked_list(self, condition: exp.Expr) -> exp.Expr | None:
        call = condition.this if isinstance(condition, exp.GT | exp.GTE | exp.NEQ) else condition
        is_search = isinstance(call, exp.Anonymous) and call.name == "find_in_set" and len(call.expressions) == 2
        is_picked = is_search and isinstance(call.expressions[0], exp.Literal) and self.is_column(call.expressions[1])
        return call.expressions[1] if is_picked else None


def _need(select: exp.Select, table: Table) -> tuple[Subject, Need] | None:
    reader = _Reader(table)
    joins = select.args.get("joins") or []
    conditions = conjuncts(select.args.get("where"))
    listed = next(filter(None, map(reader.picked_list, conditions)), None)
    separator = ","
    if joins:
        call = joins[0].this.this
        if (
            len(joins) > 1
            or not joins[0].this.args.get("view")
            or call.name != "explode_split"
            or len(call.expressions) != 2
        ):
            return None
        listed = call.expressions[0]
        separator = call.expressions[1].name
    aggregates = [
        node.this if isinstance(node, exp.Filter) else node for node in own_nodes(select) if is_aggregation(node)
    ]
    measures = list(map(reader.measure, aggregates))
    apart = {id(column) for node in (*aggregates, *filter(None, [listed])) for column in node.find_all(exp.Column)}
    dimensions = {
        reader.dimension(each) for each in own_nodes(select) if reader.is_column(each) and id(each) not in apart
    }
    remarks = [
        f"search {like.this.name} with LIKE '%...%'. That also matches longer ids, so no view answers it. If it is a "
        f"list, write find_in_set('id', {like.this.name}) > 0"
        for like in conditions
        if isinstance(like, exp.Like)
        and like.expression.name.startswith("%")
        and like.expression.name.strip("%,").isalnum()
    ]
    subject = Subject(table.id, reader.sql(listed), separator) if listed else Subject(table.id)
    return subject, Need(
        frozenset(dimensions), frozenset(filter(None, measures)), all(measures) and not remarks, tuple(remarks)
    )


def needs_of(tree: exp.Expr, database: str, snapshot: Snapshot) -> Iterator[tuple[Subject, Need]]:
    """Yields what a view would need for each SELECT in the tree that aggregates one detail table."""
    for select in tree.find_all(exp.Select):
        source = first.this if (first := select.args.get("from_")) else None
        name = Name.of(source, database) if isinstance(source, exp.Table) else None
        table = snapshot.find_table_or_view(f"{name.database or database}.{name.table}") if name else None
        is_report = table and table.schema.model == DUPLICATE and grouping_sets(select) is not None
        if table and is_report and (found := _need(select, table)):
            yield found
