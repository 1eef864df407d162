"""What a name can stand for at one place in a query: a column of its own tables, or of an enclosing query's."""

import difflib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from sqlglot import exp

from shoal.catalog.schema import INTERNAL_CATALOG, catalog_of
from shoal.editlog.errors import AmbiguousColumnError, InputError, UnknownColumnError
from shoal.expressions.dialect import fold_identifier
from shoal.expressions.nodes import quoted_column

DATABASE = "database"  # in the meta of a table, or of the subquery that a view has become
ANY_DATABASE = ""
REPEAT_MARK = "#"  # A name that is taken gets this and a number, so that each in the tree means one thing.


class Field(NamedTuple):
    """A column of a table, or of a query's result."""

    name: str  # by which a query asks for it, folded
    title: str  # as a result shows it
    column: str  # its name in the tree
    table: str = ""
    value: exp.Expr | None = None  # what it is computed as, if it is not a plain column
    is_hidden: bool = False

    def node(self) -> exp.Expr:
        return quoted_column(self.column, self.table or None) if self.value is None else self.value.copy()


class Source:
    """One item of a FROM. `name` is what the query calls it, and `alias` what the tree does."""

    def __init__(self, name: str, alias: str, database: str | None, fields: Sequence[Field]) -> None:
        self.name, self.alias, self.database, self.fields = name, alias, database, fields

    @cached_property
    def by_name(self) -> dict[str, list[Field]]:
        found: dict[str, list[Field]] = {}
        for field in self.fields:
            found.setdefault(field.name, []).append(field)
        return found

    def is_called(self, qualifiers: Sequence[str]) -> bool:
        """The qualifiers are its name, after an optional catalog and database."""
        *places, name = qualifiers
        if name != self.name or not places or self.database == ANY_DATABASE:
            return name == self.name and places[:-1] in ([], [INTERNAL_CATALOG])
        own = [catalog_of(self.database), self.database.rpartition(".")[2]] if self.database else []
        return own[-len(places) :] == places


class Shared(NamedTuple):
    """A column of USING, which stands for those of its name in these sources."""

    field: Field
    aliases: frozenset[str]


def in_place_of(table: exp.Table, query: exp.Expr, alias: exp.TableAlias, database: str) -> exp.Subquery:
    """Puts a query where a table's name stood. The table's database may still be written in front of its columns."""
    subquery = exp.Subquery(this=query, alias=alias, joins=table.args.get("joins"))
    subquery.meta[DATABASE] = fold_identifier(database)
    table.set("alias", None)
    table.set("joins", None)
    table.replace(subquery)
    return subquery


def unique_name(name: str, taken: set[str]) -> str:
    """Returns a name that was not yet taken, and takes it."""
    own, number = name, len(taken)
    while own in taken:
        own, number = f"{name}{REPEAT_MARK}{number}", number + 1
    taken.add(own)
    return own


class Scope:
    def __init__(self, outer: "Scope | None", taken: set[str] | None = None) -> None:
        self.outer = outer
        self.taken: set[str] = set(outer.taken if outer else ()) if taken is None else taken  # aliases
        self.sources: list[Source] = []
        self.shared: list[Shared] = []  # those of the latest join first

    def levels(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.outer

    def add(self, other: "Scope") -> None:
        for source in other.sources:
            if any((each.name, each.database) == (source.name, source.database) for each in self.sources):
                raise InputError(f"Two tables are called {source.name} here. Give one of them another alias.")
            self.sources.append(source)
        self.shared += other.shared

    def _is_shared(self, field: Field) -> bool:
        return any(each.field.name == field.name and field.table in each.aliases for each in self.shared)

    def own(self, name: str) -> list[Field]:
        """The columns of this level that a name alone could mean."""
        found = [field for source in self.sources for field in source.by_name.get(name, ())]
        if not self.shared:
            return found
        shared = [each.field for each in self.shared if each.field.name == name]
        return shared + [field for field in found if not self._is_shared(field)]

    def star(self) -> list[Field]:
        fields = [field for source in self.sources for field in source.fields if not field.is_hidden]
        return [each.field for each in self.shared] + [field for field in fields if not self._is_shared(field)]

    def _matches(self, parts: Sequence[str]) -> tuple[list[Field], int]:
        """The columns that a dotted name could start with, and how many of its parts those take."""
        for count in range(min(len(parts) - 1, 3), 0, -1):
            sources = (each for each in self.sources if each.is_called(parts[:count]))
            if found := [field for source in sources for field in source.by_name.get(parts[count], ())]:
                return found, count + 1
        return self.own(parts[0]), 1

    def find(self, parts: Sequence[str]) -> tuple[Field, Sequence[str]] | None:
        """The column that a name means, and the fields of a struct that follow it."""
        for level in self.levels():
            found, count = level._matches(parts)
            if len(found) > 1:
                raise ambiguous(found)
            if found:
                return found[0], parts[count:]
        return None

    def unknown(self, written: Sequence[str], folded: Sequence[str]) -> InputError:
        sources = [source for level in self.levels() for source in level.sources]
        name, advice = ".".join(written), ""
        if len(folded) > 1 and not (sources := [each for each in sources if each.is_called(folded[:-1])]):
            advice = f" No table is called {'.'.join(written[:-1])} at this place of the query."
        titles = {field.name: field.title for source in sources for field in source.fields if not field.is_hidden}
        if close := difflib.get_close_matches(folded[-1], titles, 1):
            advice = f" Did you mean {titles[close[0]]}?"
        return UnknownColumnError(f"There is no column {name} here.{advice}", name)


def ambiguous(fields: Sequence[Field]) -> InputError:
    title = fields[0].title
    if len({field.table for field in fields}) == 1:
        return AmbiguousColumnError(f"Several columns are called {title}. Give them different aliases.", title)
    return AmbiguousColumnError(
        f"Column {title} is in several tables. Put its table's name, or also its database, in front.", title
    )
