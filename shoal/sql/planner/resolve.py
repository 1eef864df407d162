"""Traces each column of a query to its table, and then translates the query's expressions."""

import difflib
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
from sqlglot import exp
from sqlglot.errors import SqlglotError
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers
from sqlglot.optimizer.qualify import qualify
from sqlglot.optimizer.resolver import Resolver
from sqlglot.optimizer.scope import traverse_scope
from sqlglot.schema import MappingSchema

from shoal.catalog.schema import Column
from shoal.editlog.errors import InputError
from shoal.expressions.dialect import DIALECT, TITLE, blaming, fold_identifier
from shoal.expressions.functions import registry
from shoal.expressions.functions.definition import Environment
from shoal.expressions.translate import Translator
from shoal.sql.planner.bind_clauses import Clauses, Columns
from shoal.sql.planner.plan import grouping_sets
from shoal.types import arrow, dtypes


class Tables:
    """The columns of a query's tables, by the names that those have been given in its tree."""

    def __init__(self) -> None:
        self.columns: dict[str, Columns] = {}
        self.visible: dict[str, set[str]] = {}
        self.spellings: dict[str, str] = {}

    def add_virtual(self, name: str, schema: pa.Schema) -> None:
        self.columns[name] = [(fold_identifier(field.name), arrow.expression_type(field.type)) for field in schema]
        self.visible[name] = {own for own, _ in self.columns[name]}
        self.spellings = {fold_identifier(each): each for each in schema.names} | self.spellings

    def add_stored(self, name: str, columns: Mapping[str, Column], *, shows_hidden: bool) -> None:
        self.columns[name] = [(own, dtypes.widened(column.type)) for own, column in columns.items()]
        self.visible[name] = {own for own, column in columns.items() if shows_hidden or not column.is_hidden}
        self.spellings = {own: column.name for own, column in columns.items()} | self.spellings


class Resolved(NamedTuple):
    """A query whose names have been resolved. The fields are those of a `QueryPlan`."""

    query: exp.Expr
    titles: list[str] | None
    is_resolved: bool
    doubt: InputError | None


def point_at(node: exp.Table, name: str) -> None:
    """Makes a table's node name one of `Tables`. What the query called it stays as its alias."""
    written = exp.to_identifier(node.name or node.this.name, quoted=True)
    node.set("alias", node.args.get("alias") or exp.TableAlias(this=written))
    for key in ("db", "catalog", "hints"):
        node.set(key, None)
    node.set("this", exp.to_identifier(name, quoted=True))


def _filter_early(tree: exp.Expr) -> None:
    """Without aggregates, MySQL's HAVING is one more WHERE. By now, the aliases in it have been spelled out."""
    for select in tree.find_all(exp.Select):
        if (having := select.args.get("having")) and grouping_sets(select) is None:
            select.where(having.pop().this, copy=False)


def _simplify_using(tree: exp.Expr) -> None:
    """A column of USING has become a COALESCE of both sides. Unless the left can be padded, it is the left's."""
    for node in list(tree.find_all(exp.Coalesce)):
        select = node.parent_select
        sides = [node.this, *node.expressions]
        is_padded = select is None or any(join.side in ("RIGHT", "FULL") for join in select.args.get("joins") or ())
        node.replace(exp.Anonymous(this="coalesce", expressions=sides) if is_padded else node.this)


def _stray_name(tree: exp.Expr, schema: MappingSchema) -> str | None:
    """The name of a column that cannot be traced, once all those that can be have been."""
    with suppress(SqlglotError):
        partly = qualify(
            tree.copy(),
            dialect=DIALECT,
            schema=schema,
            allow_partial_qualification=True,
            validate_qualify_columns=False,
        )
        for scope in traverse_scope(partly):
            if not isinstance(scope.expression, exp.Select):
                continue
            resolver = Resolver(scope, schema)
            for column in scope.columns:
                if column.table in scope.sources:
                    names = resolver.get_source_columns(column.table)
                    if names and column.name not in names and "*" not in names:
                        return column.name
                elif not scope.can_be_correlated:
                    return column.name
    return None


def _doubt(tree: exp.Expr, schema: MappingSchema, tables: Tables, sql: str) -> InputError | None:
    if (name := _stray_name(tree, schema)) is None:
        return None
    known = [own for columns in tables.columns.values() for own, _ in columns]
    message = f"There is no column {name} here."
    if known.count(name) > 1:
        message = f"Column {name} is in several tables, or not in this one. Put its table's name in front."
    elif close := difflib.get_close_matches(name, known, 1):
        message += f" Did you mean {tables.spellings[close[0]]}?"
    return blaming(
        next((each for each in tree.find_all(exp.Column) if fold_identifier(each.name) == name), None), sql, message
    )


def _titles(tree: exp.Expr, spellings: dict[str, str]) -> list[str] | None:
    assert isinstance(tree, exp.Query)
    if any(each.is_star for each in tree.selects):
        return None
    return [
        e.meta.get(TITLE) or e.unalias().meta.get(TITLE) or spellings.get(e.alias_or_name, e.alias_or_name)
        for e in tree.selects
    ]


def resolve(
    tree: exp.Expr, sql: str, tables: Tables, environment: Environment, translator: type[Translator] = Translator
) -> Resolved:
    """Traces each column to its table.

    Where a column cannot be traced the query is translated all the same, since DuckDB may know better.
    """
    spellings = {
        fold_identifier(title): title for each in tree.walk() if (title := each.meta.get(TITLE))
    } | tables.spellings
    shapes = {name: dict.fromkeys(dict(columns), "UNKNOWN") for name, columns in tables.columns.items()}
    schema = MappingSchema(dict(shapes), dict(tables.visible), DIALECT, normalize=False)
    try:
        query = qualify(tree.copy(), dialect=DIALECT, schema=schema)
        doubt = None
    except SqlglotError:
        query, doubt = normalize_identifiers(tree.copy(), DIALECT), _doubt(tree, schema, tables, sql)
        is_resolved = False
    else:
        is_resolved = not any(each.is_star for select in query.find_all(exp.Select) for each in select.expressions)
    titles = _titles(query, spellings)
    _simplify_using(query)
    _filter_early(query)
    Clauses(environment, sql, translator).rewrite(query, tables.columns)
    registry.localise(query, environment.zone)
    return Resolved(query, titles, is_resolved, doubt)
