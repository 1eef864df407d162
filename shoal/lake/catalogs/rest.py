"""Iceberg's REST catalog."""

from collections.abc import Mapping
from functools import partial

from pyiceberg.catalog import Catalog
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.exceptions import NoSuchNamespaceError, NoSuchTableError
from pyiceberg.io import FileIO
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.typedef import EMPTY_DICT, Properties
from requests import Session

from shoal.lake.catalogs.base import LakeCatalog
from shoal.lake.catalogs.definition import REST_NAMES
from shoal.lake.formats.iceberg_io import StorageIO, UsesStorage
from shoal.lake.storage import TIMEOUT_SECONDS, Storage

# What a catalog may hand out with a table, and Shoal's names for it.
_VENDED = {
    "s3.access-key-id": "s3.access_key",
    "s3.secret-access-key": "s3.secret_key",
    "s3.session-token": "s3.session_token",
    "s3.endpoint": "s3.endpoint",
    "s3.region": "s3.region",
    "client.region": "s3.region",
    "s3.path-style-access": "use_path_style",
}


class _Client(UsesStorage, RestCatalog):
    takes_credentials = False

    def _create_session(self) -> Session:
        """pyiceberg would wait for ever."""
        session = super()._create_session()
        session.request = partial(session.request, timeout=TIMEOUT_SECONDS)
        return session

    def _load_file_io(self, properties: Properties = EMPTY_DICT, location: str | None = None) -> FileIO:
        """An endpoint counts only with its keys. A table's properties are here too, and must not get ours sent away."""
        if not (self.takes_credentials and "s3.secret-access-key" in properties):
            return StorageIO(self._storage)
        vended = {own: properties[name] for name, own in _VENDED.items() if name in properties}
        return StorageIO(self._storage.having({"s3.session_token": ""} | vended))


class IcebergRestCatalog(LakeCatalog):
    def __init__(self, name: str, properties: Mapping[str, str], storage: Storage) -> None:
        super().__init__(name, properties, storage)
        given = {own: properties[each] for each, own in REST_NAMES.items() if each in properties}
        self._client = _Client(name, storage, **given)
        self._client.takes_credentials = properties.get("iceberg.rest.vended-credentials-enabled", "").lower() == "true"

    def databases(self) -> list[str]:
        return sorted(each[0] for each in self._client.list_namespaces())

    def tables(self, database: str) -> list[str]:
        try:
            return sorted(each[-1] for each in self._client.list_tables((database,)))
        except NoSuchNamespaceError:
            raise self.no_database(database) from None

    def iceberg_metadata(self, database: str, table: str) -> tuple[TableMetadata, Storage]:
        try:
            found = self._client.load_table((database, table))
        except (NoSuchTableError, NoSuchNamespaceError):
            raise self.no_table(database, table) from None
        assert isinstance(found.io, StorageIO)
        return found.metadata, found.io.storage

    def committer(self) -> Catalog:
        return self._client
