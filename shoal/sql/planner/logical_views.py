"""Puts each logical view's query in the place of its name, so that all that follows sees only tables."""

from functools import lru_cache

from sqlglot import exp

from shoal.auth.users import User, find_again
from shoal.catalog.schema import INTERNAL_CATALOG, Derivation, catalog_of, split_table_name
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.editlog.errors import AccessError, InputError, NotFoundError
from shoal.expressions.deep_stack import recursive
from shoal.expressions.dialect import TITLE, fold_identifier
from shoal.expressions.nodes import quoted_column
from shoal.lake.lakes import Lakes
from shoal.sql.parser.ast import INDEX, INFORMATION_SCHEMA, TABLE_PARTS, Name, Query
from shoal.sql.parser.statements import parse
from shoal.sql.planner.access import Mention, find_readable
from shoal.sql.planner.ctes import find_cte
from shoal.sql.planner.lake_tables import find_in_catalog, require_lakes
from shoal.sql.planner.scopes import in_place_of
from shoal.sql.planner.size import MAX_NODE_COUNT

MAX_DEPTH = 32
_STAR_PARTS = ("except_", "replace")
_DEFINER = "definer"  # in the meta of a table within a view: that user's name and id


@lru_cache(maxsize=256)
def parsed_query(text: str) -> Query:
    """The tree is shared, and must not be changed."""
    [(query, *_)] = parse(text)
    assert isinstance(query, Query)
    return query


def named_tables(tree: exp.Expr) -> list[exp.Table]:
    """Those that the catalog is asked for, and not common table expressions, table functions or DUAL."""
    found = (each for each in tree.find_all(exp.Table) if isinstance(each.this, exp.Identifier))
    return [each for each in found if find_cte(each) is None and (each.name.lower() != "dual" or each.this.quoted)]


def definer_of(snapshot: Snapshot, view: Table) -> User:
    assert view.schema.derivation is not None
    name, user_id = view.schema.derivation.definer
    if (user := find_again(snapshot, name, user_id)) is None:
        raise AccessError(
            f"Access denied: the view {view.name} reads with the grants of user {name}, who has been dropped. "
            "Define it again as another user."
        )
    return user


def reader_of(node: exp.Table, snapshot: Snapshot, user: User) -> User:
    """Whose grants count for a table of a query whose views have been expanded."""
    return (find_again(snapshot, *node.meta[_DEFINER]) or user) if _DEFINER in node.meta else user


def is_within_view(node: exp.Table) -> bool:
    return _DEFINER in node.meta


def mention_at(node: exp.Table, reader: User, table: Table) -> Mention:
    is_nameless = bool(node.args.get("alias")) and not node.alias
    return Mention(reader, table, node.alias_or_name, is_nameless or bool(node.alias_column_names))


def _alias(node: exp.Table) -> exp.TableAlias:
    alias: exp.TableAlias = node.args.get("alias") or exp.TableAlias(this=node.this.copy())
    return alias


def _would_notice(body: exp.Expr, table: Table, known: tuple[str, ...]) -> bool:
    """Whether a view's query might mean something else with the columns that a table has now."""
    present = tuple(column.name for column in table.schema.visible_columns)
    if present == known:
        return False
    added = set(map(fold_identifier, {*present} - {*known}))
    return any(
        (isinstance(each, exp.Star) and not isinstance(each.parent, exp.AnonymousAggFunc))
        or (isinstance(each, exp.Join) and each.method == "NATURAL")
        or (isinstance(each, exp.Table) and each.alias_column_names)
        or (isinstance(each, exp.Identifier) and fold_identifier(each.name) in added)
        for each in body.walk()
    )


def _left_out_of_stars(body: exp.Expr) -> set[str]:
    parts = (each for star in body.find_all(exp.Star) for key in _STAR_PARTS for each in star.args.get(key) or ())
    return {fold_identifier(each.alias_or_name) for each in parts}


def _keep_to_columns(node: exp.Table, known: tuple[str, ...], used: tuple[str, ...]) -> None:
    """The table has gained or lost columns since the view was made. A star in the view still means the old ones.

    One that only EXCEPT or REPLACE names keeps its place, and is not read.
    """
    left_out = _left_out_of_stars(node.root())
    items = [
        quoted_column(name) if name in used else exp.alias_(exp.Null(), name, quoted=True)
        for name in dict.fromkeys((*known, *used))
        if name in used or fold_identifier(name) in left_out
    ]
    select = exp.Select(expressions=items or [exp.Literal.number(1)])
    in_place_of(node, select, _alias(node), Name.of(node, "").database or "")
    select.set("from_", exp.From(this=node))


def body_of(snapshot: Snapshot, lakes: Lakes | None, view: Table, derivation: Derivation) -> exp.Expr:
    """A view's query, in which each table has its database, and the columns that it had when the view was made."""
    definer = definer_of(snapshot, view)
    written = parsed_query(derivation.text).tree
    body = written.copy()
    own_database = derivation.database or split_table_name(view.name)[0]
    sources = {(database, table): columns for database, table, *columns in derivation.sources}
    for node in named_tables(body):
        name = Name.of(node, own_database)
        columns, database = sources.get((name.database or "", name.table)), name.database or own_database
        # The reader's session may be in another catalog.
        node.set("catalog", exp.to_identifier(catalog_of(database), quoted=True))
        node.set("db", exp.to_identifier(database.rpartition(".")[2], quoted=True))
        if columns is None:  # It is of information_schema, which shows what the asker may see.
            continue
        node.meta[_DEFINER] = derivation.definer
        known, used = columns
        table = snapshot.find_table_or_view(f"{database}.{node.name}")
        if in_lake := name.in_lake(own_database):
            table = find_in_catalog(require_lakes(lakes), definer, in_lake, None).described
        if table is None:
            raise NotFoundError(f"The view {view.name} reads {database}.{node.name}, which is gone. Define it again.")
        present = {fold_identifier(column.name) for column in table.schema.columns}
        if lost := [name for name in used if fold_identifier(name) not in present]:
            raise InputError(f"The view {view.name} reads {table.name}.{lost[0]}, which is gone. Define it again.")
        if INDEX not in node.meta and _would_notice(written, table, known):  # A query left plain can still be routed.
            _keep_to_columns(node, known, used)
    return body


class Expansion:
    """`mentions` gathers the views that it has expanded."""

    def __init__(self, snapshot: Snapshot, lakes: Lakes | None, user: User, database: str) -> None:
        self._snapshot, self._lakes, self._user, self._database = snapshot, lakes, user, database
        self._node_count = 0
        self.mentions: list[Mention] = []

    def views_in(self, tree: exp.Expr) -> list[tuple[exp.Table, Table]]:
        found = []
        for node in named_tables(tree):
            database = Name.of(node, self._database).database or self._database
            if catalog_of(database) == INTERNAL_CATALOG and database.lower() != INFORMATION_SCHEMA:
                table = self._snapshot.find_table_or_view(Name(database, node.name).within(database))
                if table is not None and table.schema.is_logical_view:
                    found.append((node, table))
        return found

    @recursive
    def expand(self, tree: exp.Expr, within: tuple[str, ...] = ()) -> None:
        for node, view in self.views_in(tree):
            reader = reader_of(node, self._snapshot, self._user)
            find_readable(self._snapshot, reader, view.name)
            if view.name in within:
                raise InputError(f"The view {view.name} is defined by way of itself. Define it again.")
            if len(within) >= MAX_DEPTH:
                raise InputError(f"Views may be nested {MAX_DEPTH} deep. Make a table of one of them.")
            if any(key in node.meta for key in TABLE_PARTS):
                raise InputError(f"{view.name} is a view, so only an alias may follow its name.")
            self.mentions.append(mention_at(node, reader, view))
            body = self._placed_body(node, view)
            self.expand(exp.Subquery(this=body), (*within, view.name))
            in_place_of(node, body, self._titled_alias(node, view), split_table_name(view.name)[0])

    def _placed_body(self, node: exp.Table, view: Table) -> exp.Expr:
        """An error within the view points at its name, since its own text is not at hand."""
        assert view.schema.derivation is not None
        body = body_of(self._snapshot, self._lakes, view, view.schema.derivation)
        for each in body.walk():
            self._node_count += 1
            if "start" in each.meta:
                each.meta.update(start=node.this.meta.get("start"), end=node.this.meta.get("end"))
            each.meta.pop(TITLE, None)
        if self._node_count > MAX_NODE_COUNT:
            raise InputError(f"The query has over {MAX_NODE_COUNT:,} parts with its views. Make a table of one.")
        return body

    @staticmethod
    def _titled_alias(node: exp.Table, view: Table) -> exp.TableAlias:
        alias = _alias(node)
        own = [exp.to_identifier(column.name, quoted=True) for column in view.schema.columns]
        for each in own:
            each.meta[TITLE] = each.name
        alias.set("columns", [*alias.columns, *own[len(alias.columns) :]])
        return alias
