"""From a parsed query to a plan. Here its tables are found in the catalog; DuckDB is given no other way to data."""

import difflib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from sqlglot import exp
from sqlglot.errors import SqlglotError
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers
from sqlglot.optimizer.qualify import qualify
from sqlglot.schema import MappingSchema

from shoal.auth.users import READ
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.editlog.errors import InputError, NotFoundError
from shoal.expressions import casts, duckdb_pool
from shoal.expressions.dialect import DIALECT, TITLE, blaming, folded
from shoal.sql.parser.ast import INFORMATION_SCHEMA, PARTITIONS, Name, Query
from shoal.sql.planner.bind_clauses import Clauses, Columns
from shoal.sql.planner.plan import Plan, Scan, Virtual, grouping_sets
from shoal.sql.show import information_schema
from shoal.storage.dictionary import column_ids
from shoal.storage.key_models import DELETE_SIGN, UNIQUE, VERSION
from shoal.storage.partitions.details import find_partitions
from shoal.storage.views.definition import recipe_of
from shoal.types import arrow, dtypes

if TYPE_CHECKING:
    from shoal.sql.context import Context

MAX_TABLE_COUNT = 1000
_MAX_INLINED_NODES = 20_000
_NUMBERS_BATCH_ROWS = 1 << 20
_UNRESOLVED = re.compile(r"Column '(?:.*\.)?\W?(.*?)\W?' could not be resolved|Unknown column: (.*)")


def _mentions(scope: exp.Expr, name: str) -> list[exp.Table]:
    return [each for each in scope.find_all(exp.Table) if not each.db and folded(each.name) == folded(name)]


def _is_cheap_to_repeat(query: exp.Expr) -> bool:
    is_random = any(each.name in ("rand", "random", "uuid") for each in query.find_all(exp.Anonymous))
    is_plain = isinstance(query, exp.Select) and grouping_sets(query) is None and not query.args.get("distinct")
    return is_plain and not is_random and not query.find(exp.Join, exp.Limit, exp.Window, exp.Subquery)


def _inline_ctes(tree: exp.Expr) -> None:
    """As subqueries, the rules can see through them. Those with work in them that is used twice stay as they are."""
    budget = _MAX_INLINED_NODES
    names = [folded(cte.alias) for cte in tree.find_all(exp.CTE)]
    for ctes in list(tree.find_all(exp.With))[::-1] if len(set(names)) == len(names) else ():
        query = ctes.parent
        assert query is not None
        for cte in [] if ctes.args.get("recursive") else list(ctes.expressions):
            uses = _mentions(query, cte.alias)
            # Within its own text, or an earlier one, its name is a table's.
            is_shadowing = any(_mentions(each, cte.alias) for each in ctes.expressions[: cte.index + 1])
            budget -= len(uses) * sum(1 for _ in cte.walk())
            if not is_shadowing and budget > 0 and (len(uses) <= 1 or _is_cheap_to_repeat(cte.this)):
                cte.pop()
                for use in uses:
                    alias = use.args.get("alias") or exp.TableAlias(this=use.this)
                    alias.set("columns", alias.columns or [each.copy() for each in cte.args["alias"].columns])
                    use.replace(exp.Subquery(this=cte.this.copy(), alias=alias, joins=use.args.get("joins")))
        if not ctes.expressions:
            ctes.pop()


def _may_recur(ctes: exp.With, cte: exp.Expr, table: exp.Table) -> bool:
    """A recursive expression can name itself only in the last branch of its UNION."""
    body = cte.this.unnest()
    if not ctes.args.get("recursive") or not isinstance(body, exp.Union):
        return False
    return any(each is table for each in body.expression.find_all(exp.Table))


def _find_cte(table: exp.Table) -> exp.Expr | None:
    """The common table expression that a name stands for: the nearest that is defined before it."""
    node: exp.Expr = table
    while not table.db and (parent := node.parent):
        visible: list[exp.Expr] = []
        if isinstance(parent, exp.With):
            visible = parent.expressions[: node.index]
            if _may_recur(parent, node, table):
                visible.append(node)
        elif (ctes := parent.args.get("with_")) and ctes is not node:
            visible = ctes.expressions
        for cte in reversed(visible):
            if folded(cte.alias) == folded(table.name):
                return cte
        node = parent
    return None


def _rename_ctes(tree: exp.Expr, tables: list[exp.Table]) -> list[exp.Table]:
    """Returns the tables that are not common table expressions.

    DuckDB takes a name that it cannot place for a file or a table of its own, so it is given none that a user chose.
    """
    found = [(table, _find_cte(table)) for table in tables]
    for number, cte in enumerate(tree.find_all(exp.CTE)):
        cte.args["alias"].set("this", exp.to_identifier(f"__cte{number}", quoted=True))
    for table, own in found:
        if own is not None:
            table.set("alias", table.args.get("alias") or exp.TableAlias(this=table.this))
            table.set("this", exp.to_identifier(own.alias, quoted=True))
    return [table for table, own in found if own is None]


def _turn_right_semi_joins(tree: exp.Expr) -> None:
    for join in list(tree.find_all(exp.Join)):
        if join.side == "RIGHT" and join.kind in ("SEMI", "ANTI"):
            if join.index or not isinstance(join.parent, exp.Select):
                raise InputError(
                    f"A RIGHT {join.kind} JOIN must be its query's first join. Put the others in a subquery."
                )
            first, second = join.parent.args["from_"].this, join.this
            join.parent.args["from_"].set("this", second)
            join.set("this", first)
            join.set("side", "LEFT")


def _drop_dual(tree: exp.Expr) -> None:
    for first in list(tree.find_all(exp.From)):
        if isinstance(first.this, exp.Table) and first.this.name.lower() == "dual" and not first.this.this.quoted:
            first.pop()


def _filter_early(tree: exp.Expr) -> None:
    """Without aggregates, MySQL's HAVING is one more WHERE. By now, the aliases in it have been spelled out."""
    for select in tree.find_all(exp.Select):
        if (having := select.args.get("having")) and grouping_sets(select) is None:
            select.where(having.pop().this, copy=False)


def _simplify_using(tree: exp.Expr) -> None:
    """A column of USING has become a COALESCE of both sides. Unless the left can be padded, it is the left's."""
    for node in list(tree.find_all(exp.Coalesce)):
        select, sides = node.parent_select, [node.this, *node.expressions]
        is_padded = select is None or any(join.side in ("RIGHT", "FULL") for join in select.args.get("joins") or ())
        node.replace(exp.Anonymous(this="coalesce", expressions=sides) if is_padded else node.this)


def _numbers(call: exp.Expr) -> Virtual:
    given = {each.this.name: each.expression.name for each in call.expressions if isinstance(each, exp.EQ)}
    if list(given) != ["number"] or not given["number"].isdecimal():
        raise InputError('numbers() takes one property, as in numbers("number" = "10").')
    count = int(given["number"])

    def produce() -> Iterator[pa.Table]:
        for first in range(0, count, _NUMBERS_BATCH_ROWS):
            yield pa.table({"number": np.arange(first, min(first + _NUMBERS_BATCH_ROWS, count))})

    return Virtual(pa.schema({"number": pa.int64()}), count, produce)


class _Binder:
    def __init__(self, context: "Context", snapshot: Snapshot, sql: str, given: dict[str, Virtual]) -> None:
        self._context, self._snapshot, self._sql, self._given = context, snapshot, sql, given
        self.scans: dict[str, Scan] = {}
        self.virtuals: dict[str, Virtual] = {}
        self.columns: dict[str, Columns] = {}
        self.visible: dict[str, set[str]] = {}
        self.spellings: dict[str, str] = {}

    def add(self, node: exp.Table, name: str) -> None:
        written = Name(node.db or None, node.name)
        if isinstance(node.this, exp.Anonymous):
            self._add_virtual(name, _numbers(node.this) if node.this.name == "numbers" else self._dictionary(node.this))
        elif node.catalog not in ("", "internal"):
            raise InputError(f"There is no catalog {node.catalog}. Load its rows into a table.")
        elif written.table in self._given or (written.database or self._context.database).lower() == INFORMATION_SCHEMA:
            self._add_virtual(
                name,
                self._given.get(written.table) or information_schema.find(self._context, self._snapshot, written.table),
            )
        else:
            self._add_stored(node, name, written)
        node.set(
            "alias", node.args.get("alias") or exp.TableAlias(this=exp.to_identifier(node.name or node.this.name, True))
        )
        for key in ("db", "catalog", "hints"):
            node.set(key, None)
        node.set("this", exp.to_identifier(name, quoted=True))

    def _readable(self, name: Name) -> Table:
        self._context.user.require(READ, name.database or self._context.database)
        return self._context.table(self._snapshot, name)

    def _dictionary(self, call: exp.Expr) -> Virtual:
        if len(call.expressions) != 2 or not all(each.is_string for each in call.expressions):
            raise InputError("dictionary() takes a table's name and a column's, as in dictionary('events', 'user_id').")
        (database, _, name), column = call.expressions[0].name.rpartition("."), call.expressions[1].name
        table, paths, snapshot = (
            self._readable(Name(database or None, name)),
            self._context.engine.home.paths,
            self._snapshot,
        )
        for each in (measure for view in table.schema.views for measure in recipe_of(view).measures):
            if each.dictionary_id and each.of == duckdb_pool.quote(folded(column)):
                count = snapshot.group_by_id(each.dictionary_id).dictionary_length
                return Virtual(column_ids.SCHEMA, count, column_ids.Entries(paths, snapshot, each.dictionary_id))
        raise NotFoundError(f"Column {column} has no dictionary. Make one with CREATE DICTIONARY ON {name} ({column}).")

    def _add_virtual(self, name: str, virtual: Virtual) -> None:
        self.virtuals[name] = virtual
        self.columns[name] = [(folded(field.name), arrow.expression_type(field.type)) for field in virtual.schema]
        self.visible[name] = {own for own, _ in self.columns[name]}
        self.spellings = {folded(each): each for each in virtual.schema.names} | self.spellings

    def _add_stored(self, node: exp.Table, name: str, written: Name) -> None:
        table = self._readable(written)
        shows_all = self._context.variables.is_on("show_hidden_columns")
        listed = list(table.schema.columns)
        if table.schema.model == UNIQUE:
            listed.insert([each.name for each in listed].index(DELETE_SIGN) + 1, VERSION)
        columns, chosen = {folded(column.name): column for column in listed}, None
        if (named := node.meta.get(PARTITIONS)) and named.names:
            chosen = find_partitions(self._snapshot, table, named.names, are_temporary=named.are_temporary)
        paths = self._context.engine.home.paths
        self.scans[name] = Scan(name, paths, self._snapshot, table, columns, shows_all, chosen)
        self.columns[name] = [(own, dtypes.widened(column.type)) for own, column in columns.items()]
        self.visible[name] = {own for own, column in columns.items() if shows_all or not column.is_hidden}
        self.spellings = {own: column.name for own, column in columns.items()} | self.spellings

    def explain(self, error: SqlglotError, tree: exp.Expr) -> InputError | None:
        if not (match := _UNRESOLVED.search(str(error))):
            return None
        name, known = match[1] or match[2], [own for columns in self.columns.values() for own, _ in columns]
        close = difflib.get_close_matches(name, known, 1)
        message = f"There is no column {name} here." + (f" Did you mean {self.spellings[close[0]]}?" if close else "")
        if known.count(name) > 1:
            message = f"Column {name} is in several tables, or not in this one. Put its table's name in front."
        return blaming(
            next((each for each in tree.find_all(exp.Column) if folded(each.name) == name), None), self._sql, message
        )


def _titles(tree: exp.Expr, spellings: dict[str, str]) -> list[str] | None:
    assert isinstance(tree, exp.Query)
    if any(each.is_star for each in tree.selects):
        return None
    return [
        e.meta.get(TITLE) or e.unalias().meta.get(TITLE) or spellings.get(e.alias_or_name, e.alias_or_name)
        for e in tree.selects
    ]


def bind(query: Query, context: "Context", snapshot: Snapshot, given: dict[str, Virtual] | None = None) -> Plan:
    tree, binder = query.tree.copy(), _Binder(context, snapshot, query.sql, given or {})
    _inline_ctes(tree)
    _turn_right_semi_joins(tree)
    _drop_dual(tree)
    tables = [
        each
        for each in tree.find_all(exp.Table)
        if isinstance(each.this, exp.Identifier) or each.this.name in ("numbers", "dictionary")
    ]
    if len(tables) > MAX_TABLE_COUNT:
        raise InputError(f"A query may name tables up to {MAX_TABLE_COUNT:,} times. Split this one up.")
    for at, table in enumerate(_rename_ctes(tree, tables)):
        try:
            binder.add(table, f"__table{at}")
        except InputError as error:
            placed = blaming(table, query.sql, str(error))
            raise type(error)(str(placed)) from None
    for column in tree.find_all(exp.Column):
        if column.db and (
            column.catalog or snapshot.find_database_id(column.db) or column.db.lower() == INFORMATION_SCHEMA
        ):
            column.set("db", None)
            column.set("catalog", None)
    spellings = {folded(title): title for each in tree.walk() if (title := each.meta.get(TITLE))} | binder.spellings
    shapes = {name: dict.fromkeys(dict(columns), "UNKNOWN") for name, columns in binder.columns.items()}
    schema = MappingSchema(dict(shapes), dict(binder.visible), DIALECT, normalize=False)
    try:
        resolved, doubt = qualify(tree.copy(), dialect=DIALECT, schema=schema), None
    except SqlglotError as error:  # DuckDB may know better
        resolved, doubt = normalize_identifiers(tree.copy(), DIALECT), binder.explain(error, tree)
        is_resolved = False
    else:
        is_resolved = not any(each.is_star for select in resolved.find_all(exp.Select) for each in select.expressions)
    titles = _titles(resolved, spellings)
    _simplify_using(resolved)
    _filter_early(resolved)
    Clauses(context.calls, query.sql, context.variables.all()).rewrite(resolved, binder.columns)
    casts.localise(resolved, context.variables.zone)
    return Plan(resolved, titles, binder.scans, binder.virtuals, is_resolved, doubt)
