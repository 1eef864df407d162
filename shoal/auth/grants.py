"""What may be done, and where."""

from typing import NamedTuple

from shoal.catalog.schema import INTERNAL_CATALOG, catalog_of

EVERY_DATABASE = "*"  # of every catalog
READ, LOAD, CREATE, ALTER, DROP, ADMIN = "read", "load", "create", "alter", "drop", "admin"  # admin includes the others
PAST = "past"  # with READ, to read a table as it was, which shows rows that have been deleted


class Grant(NamedTuple):
    """Grants go by name, so one outlasts its table and holds for the next of that name."""

    database: str  # A lake's is catalog.database, and catalog.* is all of one catalog's.
    privilege: str
    table: str = ""  # empty for all
    column: str = ""  # in lower case; empty for all

    def __str__(self) -> str:
        column = f"({self.column})" if self.column else ""
        return f"{self.privilege.upper()}{column} ON {self.database}.{self.table or '*'}"

    def covers(self, database: str) -> bool:
        if self.database in (database, EVERY_DATABASE):
            return True
        return database != EVERY_DATABASE and self.database == f"{catalog_of(database)}.*"

    def reaches(self, database: str, table: str) -> bool:
        return self.covers(database) and self.table in (table, "")

    def allows(self, privilege: str, database: str, table: str) -> bool:
        return self.reaches(database, table) and self.privilege in (privilege, ADMIN) and not self.column

    def is_revoked_by(self, other: "Grant") -> bool:
        """Revoking ADMIN takes every privilege, as ALL stands for it. Revoking on a table takes its columns' too."""
        is_within = (self.database, other.database) == (f"{INTERNAL_CATALOG}.*", EVERY_DATABASE)
        is_there = (is_within or self.database == other.database) and self.table == other.table
        is_there = is_there and other.column in (self.column, "")
        return is_there and other.privilege in (self.privilege, ADMIN)
