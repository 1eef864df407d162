"""Iceberg's catalog in a SQL database, as pyiceberg's SQL catalog and Java's JDBC catalog keep it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import sqlalchemy
from pyiceberg.catalog import Catalog
from pyiceberg.catalog.sql import IcebergTables, SqlCatalog
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import Table
from pyiceberg.table.metadata import TableMetadata

from shoal.editlog.errors import InputError, NotFoundError
from shoal.lake.catalogs.base import LakeCatalog
from shoal.lake.catalogs.definition import SQL_NAME
from shoal.lake.formats.iceberg import read_metadata
from shoal.lake.formats.iceberg_io import UsesStorage
from shoal.lake.storage import Storage

_NAMES = "SELECT catalog_name FROM iceberg_tables UNION SELECT catalog_name FROM iceberg_namespace_properties"
_DATABASES = """
    SELECT table_namespace FROM iceberg_tables WHERE catalog_name = :catalog
    UNION SELECT namespace FROM iceberg_namespace_properties WHERE catalog_name = :catalog
"""
_TABLES = "SELECT * FROM iceberg_tables WHERE catalog_name = :catalog AND table_namespace = :database"


class _Committer(UsesStorage, SqlCatalog):
    def _convert_orm_to_iceberg(self, orm_table: IcebergTables) -> Table:
        """pyiceberg's own goes around `_load_file_io`."""
        location, identifier = str(orm_table.metadata_location), (orm_table.table_namespace, orm_table.table_name)
        metadata = FromInputFile.table_metadata((io := self._load_file_io()).new_input(location))
        return Table(identifier, metadata, location, io, self)


class IcebergSqlCatalog(LakeCatalog):
    """It reads the two tables itself, since pyiceberg would also parse a table's metadata for each statement."""

    def __init__(self, name: str, properties: Mapping[str, str], storage: Storage) -> None:
        super().__init__(name, properties, storage)
        url = sqlalchemy.make_url(properties["uri"])
        if url.get_backend_name() == "sqlite" and storage.entry(url.database or "") is None:
            raise NotFoundError(f"There is no file {url.database}, which catalog {name} is in. Check its uri.")
        self._engine = sqlalchemy.create_engine(url, pool_pre_ping=True)

    def _rows(self, sql: str, **values: str) -> list[Any]:
        with self._engine.connect() as connection:
            return list(connection.execute(sqlalchemy.text(sql), values))

    @property
    def own_name(self) -> str:
        """One database may hold several catalogs, and each has the name that its writers gave it."""
        if SQL_NAME in self.properties:
            return self.properties[SQL_NAME]
        names: list[str] = [name for (name,) in self._rows(_NAMES)] or [self.name]
        if self.name not in names and len(names) > 1:
            raise InputError(f'That database has the catalogs {", ".join(sorted(names))}. Say which in "{SQL_NAME}".')
        return self.name if self.name in names else names[0]

    def databases(self) -> list[str]:
        return sorted(name for (name,) in self._rows(_DATABASES, catalog=self.own_name))

    def _locations(self, sql: str, **values: str) -> dict[str, str]:
        rows = (each._asdict() for each in self._rows(sql, catalog=self.own_name, **values))
        return {each["table_name"]: each["metadata_location"] for each in rows if each.get("iceberg_type") != "VIEW"}

    def tables(self, database: str) -> list[str]:
        if database not in self.databases():
            raise self.no_database(database)
        return sorted(self._locations(_TABLES, database=database))

    def iceberg_metadata(self, database: str, table: str) -> tuple[TableMetadata, Storage]:
        if not (
            found := self._locations(f"{_TABLES} AND table_name = :table", database=database, table=table).get(table)
        ):
            raise self.no_table(database, table)
        return read_metadata(self.full_name(database, table), self.storage, found), self.storage

    @cached_property
    def _committer(self) -> Catalog:
        given = {name: value for name, value in self.properties.items() if name in ("uri", "warehouse")}
        return _Committer(self.own_name, self.storage, **given)

    def committer(self) -> Catalog:
        return self._committer
