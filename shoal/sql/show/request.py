"""What the function that answers a SHOW is given."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from shoal.catalog.schema import DEFAULT_DATABASE, INTERNAL_CATALOG, catalog_of
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.editlog.errors import NotSupportedError
from shoal.sql.context import Context
from shoal.sql.host import Host
from shoal.sql.parser.ast import INFORMATION_SCHEMA, Show
from shoal.sql.planner.information_schema.narrowing import Wanted, visible_tables, wanted_by
from shoal.types.time_zones import find_zone


class Request(NamedTuple):
    context: Context
    host: Host
    snapshot: Snapshot
    statement: Show

    @property
    def database(self) -> str:
        return self.statement.database or self.context.database

    @property
    def is_of_lake(self) -> bool:
        return catalog_of(self.database) != INTERNAL_CATALOG

    def require_database(self) -> None:
        """Raises unless it is there. The default one and information_schema are, before anything is in them."""
        if self.is_of_lake:
            raise NotSupportedError(f"SHOW {self.statement.what} is not supported for a lake. Use SHOW TABLES.")
        if self.database not in (DEFAULT_DATABASE, INFORMATION_SCHEMA):
            self.snapshot.database_id(self.database)

    def table_or_view(self) -> Table:
        assert self.statement.table is not None
        return self.context.table_or_view(self.snapshot, self.statement.table)

    def tables(self, column: str) -> Iterator[Table]:
        """Those of the database that the user sees, but for any that LIKE, or a WHERE on this column, rules out."""
        self.require_database()
        names = Wanted.like(self.statement.text)
        if self.statement.narrowing and self.statement.text is None:
            names = wanted_by(self.statement.narrowing.tree, column, self.context.database)
        return visible_tables(self.context.user, self.snapshot, Wanted.named(self.database), names)

    def time_text(self, ms: int) -> str:
        return datetime.fromtimestamp(ms / 1000, find_zone(self.context.variables.zone)).strftime("%Y-%m-%d %H:%M:%S")
