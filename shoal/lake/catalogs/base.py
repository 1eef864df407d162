"""What every kind of catalog answers, and the kind that is only folders."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from shoal.editlog.errors import NotFoundError, NotSupportedError, UnknownTableError
from shoal.ingest.sources.find import is_hidden
from shoal.lake.formats.by_location import table_at
from shoal.lake.storage import Storage
from shoal.lake.table import LakeTable, Moment

if TYPE_CHECKING:
    from pyiceberg.catalog import Catalog
    from pyiceberg.table.metadata import TableMetadata


class LakeCatalog(ABC):
    """Threads may share it. Each call asks the catalog's own server, so no answer is stale."""

    def __init__(self, name: str, properties: Mapping[str, str], storage: Storage) -> None:
        self.name, self.properties, self.storage = name, properties, storage

    @abstractmethod
    def databases(self) -> list[str]: ...

    @abstractmethod
    def tables(self, database: str) -> list[str]: ...

    @abstractmethod
    def iceberg_metadata(self, database: str, table: str) -> "tuple[TableMetadata, Storage]":
        """Also returns the storage that its files are read with."""

    def load(self, database: str, table: str, moment: Moment | None) -> LakeTable:
        from shoal.lake.formats import iceberg

        metadata, storage = self.iceberg_metadata(database, table)
        return iceberg.load_table(self.full_name(database, table), storage, metadata, moment)

    def committer(self) -> "Catalog":
        """What commits to its Iceberg tables."""
        raise NotSupportedError(
            f"Catalog {self.name} is only folders, where two commits could collide. It cannot be written."
        )

    def full_name(self, database: str, table: str) -> str:
        return f"{self.name}.{database}.{table}"

    def no_database(self, database: str) -> NotFoundError:
        return NotFoundError(
            f"There is no database {self.name}.{database}. SHOW DATABASES FROM {self.name} lists them."
        )

    def no_table(self, database: str, table: str) -> NotFoundError:
        name = self.full_name(database, table)
        return UnknownTableError(f"There is no table {name}. SHOW TABLES FROM {self.name}.{database} lists them.", name)


class FolderCatalog(LakeCatalog):
    """A database is a folder of the warehouse, which may end in .db. A table of any format is a folder in that."""

    def _folders(self, parent: str) -> list[str]:
        return [each for each in self.storage.listing(parent)[1] if not is_hidden(each)]

    def databases(self) -> list[str]:
        return sorted({each.removesuffix(".db") for each in self._folders(self.properties["warehouse"])})

    def _database_folder(self, database: str) -> str:
        warehouse = self.properties["warehouse"].rstrip("/")
        if not (found := {database, f"{database}.db"} & set(self._folders(warehouse))):
            raise self.no_database(database)
        return f"{warehouse}/{min(found)}"

    def tables(self, database: str) -> list[str]:
        return self._folders(self._database_folder(database))

    def _table_folder(self, database: str, table: str) -> str:
        with suppress(NotFoundError):
            if table in self._folders(parent := self._database_folder(database)):
                return f"{parent}/{table}"
        raise self.no_table(database, table)

    def iceberg_metadata(self, database: str, table: str) -> "tuple[TableMetadata, Storage]":
        from shoal.lake.formats import iceberg

        folder = self._table_folder(database, table)
        return iceberg.newest_metadata(self.full_name(database, table), self.storage, folder), self.storage

    def load(self, database: str, table: str, moment: Moment | None) -> LakeTable:
        return table_at(self.full_name(database, table), self.storage, self._table_folder(database, table), moment)
