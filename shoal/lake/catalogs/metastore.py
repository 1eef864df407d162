"""Hive's metastore, which may have tables of every format."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import urlsplit

from hive_metastore.ThriftHiveMetastore import Client
from hive_metastore.ttypes import GetTableRequest, NoSuchObjectException
from pyiceberg.catalog import Catalog
from pyiceberg.catalog.hive import HIVE2_COMPATIBLE, HiveCatalog
from pyiceberg.table.metadata import TableMetadata
from thrift.protocol.TBinaryProtocol import TBinaryProtocolAccelerated
from thrift.transport.TSocket import TSocket
from thrift.transport.TTransport import TBufferedTransport, TTransportException

from shoal.editlog.errors import InputError, NotSupportedError
from shoal.lake.catalogs.base import LakeCatalog
from shoal.lake.formats import hive, iceberg
from shoal.lake.formats.by_location import require_present, table_at
from shoal.lake.formats.iceberg_io import UsesStorage
from shoal.lake.storage import TIMEOUT_SECONDS, Storage
from shoal.lake.table import LakeTable, Moment


class _Committer(UsesStorage, HiveCatalog):
    def _get_hive_table(self, open_client: Any, database_name: str, table_name: str) -> Any:
        """A commit spells the columns anew. Hive 2 has no type for moments, so only a table that has it keeps it."""
        record = super()._get_hive_table(open_client, database_name, table_name)
        if any("with local time zone" in each.type for each in record.sd.cols):
            self.properties[HIVE2_COMPATIBLE] = "false"
        return record


def _format_of(table: Any) -> str:
    if table.parameters.get("table_type", "").lower() == "iceberg":
        return "iceberg"
    provider = table.parameters.get("spark.sql.sources.provider", "").lower()
    if provider == "delta":
        return "delta"
    return "hudi" if provider == "hudi" or "hudi" in (table.sd.inputFormat or "") else "hive"


class MetastoreCatalog(LakeCatalog):
    def _connected(self) -> Any:
        """The first of its addresses that answers."""
        addresses, errors = [urlsplit(each.strip()) for each in self.properties["uri"].split(",")], []
        if any(each.scheme != "thrift" or not each.hostname for each in addresses):
            raise InputError("hive.metastore.uris is a list of addresses such as thrift://host:9083.")
        for address in addresses:
            (socket := TSocket(address.hostname, address.port or 9083)).setTimeout(TIMEOUT_SECONDS * 1000)
            try:
                (transport := TBufferedTransport(socket)).open()
                return transport
            except TTransportException as error:
                errors.append(error)
        raise errors[0]

    @contextmanager
    def _client(self) -> Iterator[Any]:
        with closing(self._connected()) as transport:
            yield Client(TBinaryProtocolAccelerated(transport))

    def databases(self) -> list[str]:
        with self._client() as client:
            return sorted(client.get_all_databases())

    def tables(self, database: str) -> list[str]:
        if database.lower() not in self.databases():
            raise self.no_database(database)
        with self._client() as client:
            return sorted(client.get_all_tables(database))

    def _record(self, client: Any, database: str, table: str) -> Any:
        try:
            record = client.get_table_req(GetTableRequest(database, table)).table
        except NoSuchObjectException:
            raise self.no_table(database, table) from None
        if "VIEW" in record.tableType:
            raise NotSupportedError(f"{self.full_name(database, table)} is a view in Hive's SQL. Define it here.")
        return record

    def _metadata(self, name: str, record: Any) -> TableMetadata:
        if _format_of(record) != "iceberg":
            raise NotSupportedError(f"{name} is not an Iceberg table.")
        return iceberg.read_metadata(name, self.storage, record.parameters["metadata_location"])

    def iceberg_metadata(self, database: str, table: str) -> tuple[TableMetadata, Storage]:
        with self._client() as client:
            return self._metadata(self.full_name(database, table), self._record(client, database, table)), self.storage

    def load(self, database: str, table: str, moment: Moment | None) -> LakeTable:
        name = self.full_name(database, table)
        with self._client() as client:
            kind = _format_of(record := self._record(client, database, table))
            partitions = client.get_partitions(database, table, -1) if kind == "hive" and record.partitionKeys else []
        options = record.sd.serdeInfo.parameters or {}
        if kind == "iceberg":
            return iceberg.load_table(name, self.storage, self._metadata(name, record), moment)
        if kind == "hive":
            require_present(name, moment)
            return hive.load_table(name, self.storage, record, partitions)
        if options.get("hoodie.query.as.ro.table") == "true":
            raise NotSupportedError(f"{name} is Hudi's read-optimised view, without the log files. Name the table.")
        return table_at(name, self.storage, options.get("path", record.sd.location), moment, kind)

    def committer(self) -> Catalog:
        """It has one connection, so each write gets its own."""
        given = {name: value for name, value in self.properties.items() if name in ("uri", "warehouse")}
        return _Committer(self.name, self.storage, **given, **{HIVE2_COMPATIBLE: "true"})
