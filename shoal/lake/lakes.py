"""The lake as one statement or one run sees it. A table that is named twice is the same snapshot both times."""

import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING

from shoal.catalog.registers import Register, read_register
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.editlog.errors import InputError, NotFoundError, NotSupportedError
from shoal.ingest.sources.find import FoundFile
from shoal.lake.catalogs.definition import Definition, kind_of
from shoal.lake.storage import Fence, Storage, without_password
from shoal.lake.table import METADATA, LakeTable, Moment, cache_prefix
from shoal.recovery.paths import HomePaths
from shoal.storage.cache.disk_cache import MAPPED

if TYPE_CHECKING:
    import pyarrow as pa

    from shoal.lake.catalogs.base import LakeCatalog

FILE_FUNCTIONS = ("s3", "local", "hdfs")
_NAME = re.compile(r"[\w -]{1,256}")  # It goes into a path or a URL.


@lru_cache(maxsize=64)
def _connect(name: str, storage: Storage) -> "LakeCatalog":
    properties = dict(storage.settings)
    match kind_of(properties):
        case "sql":
            from shoal.lake.catalogs.sql import IcebergSqlCatalog

            return IcebergSqlCatalog(name, properties, storage)
        case "rest":
            from shoal.lake.catalogs.rest import IcebergRestCatalog

            return IcebergRestCatalog(name, properties, storage)
        case "hms":
            from shoal.lake.catalogs.metastore import MetastoreCatalog

            return MetastoreCatalog(name, properties, storage)
    from shoal.lake.catalogs.base import FolderCatalog

    return FolderCatalog(name, properties, storage)


def check_names(*names: str) -> None:
    if odd := [each for each in names if not _NAME.fullmatch(each)]:
        raise InputError(f"{odd[0][:80]!r} cannot name a lake's database or table. Use letters, digits, _ and -.")


def split_name(name: str) -> tuple[str, str, str]:
    catalog, database, table = name.split(".", 2)
    if database.lower() == "information_schema":
        raise NotSupportedError(f"Catalog {catalog} has no information_schema. Use SHOW TABLES and DESCRIBE.")
    check_names(database, table)
    return catalog, database, table


def forget_metadata(name: str) -> None:
    """Of a table, or of all those of a database or a catalog."""
    METADATA.forget(lambda key: f"{key[0]}.".startswith(f"{name}."))
    _connect.cache_clear()


def forget_rows(paths: HomePaths, catalog: str) -> None:
    for folder in paths.cache.glob(f"{cache_prefix(catalog)}*"):
        MAPPED.release(str(folder))
        shutil.rmtree(folder, ignore_errors=True)


class Lakes:
    def __init__(self, paths: HomePaths | None, snapshot: Snapshot | None, fence: Fence | None = None) -> None:
        """It keeps only the snapshot's catalogs, since a snapshot would keep its files from being deleted."""
        self.paths, self._storage = paths, Storage((), fence)
        self._entries = {} if snapshot is None else read_register(snapshot, Register.LAKE_CATALOGS)
        self._tables: dict[object, LakeTable] = {}

    def definition(self, name: str) -> Definition:
        if name not in self._entries:
            raise NotFoundError(f"There is no catalog {name}. SHOW CATALOGS lists them.")
        return Definition(*self._entries[name])

    def definitions(self) -> list[Definition]:
        return list(map(self.definition, sorted(self._entries)))

    def has(self, name: object) -> bool:
        """Whether it is catalog.database.table, of a catalog that is there."""
        is_in_parts = isinstance(name, str) and name.count(".") == 2 and "/" not in name
        return is_in_parts and str(name).partition(".")[0] in self._entries

    @contextmanager
    def catalog(self, name: str, subject: str = "", given: Mapping[str, str] | None = None) -> "Iterator[LakeCatalog]":
        """Errors within name the subject. `given` are the properties of a catalog that is yet to be stored."""
        if given is None:
            definition = self.definition(name)
            assert self.paths is not None
            given = definition.properties(self.paths)
        address = without_password(given.get("uri") or given["warehouse"])
        with (storage := self._storage.having(given)).explaining(f"{subject or f'catalog {name}'} (at {address})"):
            yield _connect(name, storage)

    def databases(self, catalog: str) -> list[str]:
        with self.catalog(catalog) as own:
            return [each for each in own.databases() if _NAME.fullmatch(each)]

    def tables(self, catalog: str, database: str) -> list[str]:
        check_names(database)
        with self.catalog(catalog) as own:
            return [each for each in own.tables(database) if _NAME.fullmatch(each)]

    def table(self, name: str, moment: Moment | None = None) -> LakeTable:
        """`name` is catalog.database.table."""
        if (name, moment) not in self._tables:
            catalog, database, table = split_name(name)
            if moment is not None:
                moment.require_past()
            with self.catalog(catalog, name) as own:
                self._tables[name, moment] = found = own.load(database, table, moment)
            found.catalog = catalog
        return self._tables[name, moment]

    def described(self, name: str, moment: Moment | None = None) -> Table:
        """With the indexes that this home has been given for it."""
        table = self.table(name, moment).described
        indexes = self.definition(split_name(name)[0]).indexes_on(table._replace(name=name))
        return table._replace(schema=table.schema._replace(indexes=indexes))

    def snapshots(self, name: str) -> "pa.Table":
        catalog, database, table = split_name(name)
        with self.catalog(catalog, name) as own:
            from shoal.lake.formats.iceberg import list_snapshots

            return list_snapshots(own.iceberg_metadata(database, table)[0])

    def call(self, function: str, properties: Mapping[str, str], moment: Moment | None = None) -> LakeTable:
        """One of FILE_FUNCTIONS."""
        from shoal.lake.file_functions import call_function

        if (key := (function, moment, frozenset(properties.items()))) not in self._tables:
            self._tables[key] = call_function(self._storage, function, properties, moment)
        return self._tables[key]

    def plain_files(self, location: str) -> list[FoundFile] | None:
        """Returns None for a table's folder."""
        from shoal.lake.places import files_to_load

        return files_to_load(self._storage, location)

    def at(self, location: str, moment: Moment | None = None) -> LakeTable:
        """A table by its folder. Any keys come from the environment."""
        from shoal.lake.formats.folders import FileFormat
        from shoal.lake.places import files_at

        if (location, moment) not in self._tables:
            self._tables[location, moment] = files_at(self._storage, location, moment, FileFormat())
        return self._tables[location, moment]
