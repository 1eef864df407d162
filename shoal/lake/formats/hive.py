"""Hive tables. The metastore has their columns and partitions, and their files are listed for each statement."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import pyarrow as pa

from shoal.editlog.errors import NotSupportedError
from shoal.expressions import column_values
from shoal.ingest.stream.spec import StreamSpec
from shoal.lake.columns import Aliases, LakeColumn, lake_column
from shoal.lake.formats.folders import data_entries, listed_file
from shoal.lake.formats.hive_types import hive_field
from shoal.lake.reading.columnar import ORC, PARQUET
from shoal.lake.reading.text import DelimitedDecoder
from shoal.lake.storage import Entry, Storage
from shoal.lake.table import Decoder, LakeTable, digest, remembered
from shoal.types import arrow

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# What files are read with. A table that says otherwise is refused.
_SETTINGS = {"parquet.column.index.access": "false", "orc.force.positional.evolution": "false", "pathglobfilter": ""}
_TEXT_SETTINGS = {
    "textinputformat.record.delimiter": "\n",
    "serialization.escape.crlf": "false",
    "hive.lazysimple.extended_boolean_literal": "false",
    "serialization.null.format": "\\N",
    "serialization.encoding": "UTF-8",
    "serialization.last.column.takes.rest": "false",
    "skip.footer.line.count": "0",
    "line.delim": "\n",
    "escape.delim": "",
    "timestamp.formats": "",
}


def _refusal(name: str, what: str) -> NotSupportedError:
    return NotSupportedError(f"{what} is not supported, and {name} has it. Copy it to a table of Parquet files.")


def _require_settings(name: str, given: Mapping[str, str], usual: Mapping[str, str]) -> None:
    if others := [key for key, value in given.items() if usual.get(key.lower(), value) != value]:
        raise _refusal(name, f"The setting {others[0]}")


def _text_decoder(name: str, table: Any, descriptor: Any) -> Decoder:
    given = descriptor.serdeInfo.parameters | table.parameters
    _require_settings(name, given, _TEXT_SETTINGS)
    if any("<" in each.type or each.type == "binary" for each in table.sd.cols):
        raise _refusal(name, "A nested or binary type in text files")
    written = given.get("field.delim") or given.get("serialization.format", "1")
    separator = bytes([int(written) % 256]) if written.lstrip("-").isdecimal() else written.encode()[:1]
    spec = StreamSpec(separator=separator, skip_lines=int(given.get("skip.header.line.count", 0)))
    return DelimitedDecoder(spec, tuple(each.name for each in table.sd.cols), may_be_short=True)


def _decoder(name: str, table: Any, descriptor: Any) -> Decoder:
    """Each partition may have a format of its own."""
    reader, serde = (
        each.rpartition(".")[2] for each in (descriptor.inputFormat, descriptor.serdeInfo.serializationLib)
    )
    _require_settings(name, descriptor.serdeInfo.parameters | table.parameters, _SETTINGS)
    if (reader, serde) == ("TextInputFormat", "LazySimpleSerDe"):
        return _text_decoder(name, table, descriptor)
    if reader not in ("MapredParquetInputFormat", "OrcInputFormat"):
        provider = table.parameters.get("spark.sql.sources.provider")
        raise _refusal(name, f"Spark's source {provider}" if provider else f"The format {reader} with {serde}")
    return ORC if reader == "OrcInputFormat" else PARQUET


def _aliases(place: int, own: pa.Field, field: pa.Field) -> Aliases:
    """Old ORC files know columns only by their places."""
    return Aliases(None, [field.name, f"_col{place}"] if field is own else [field.name])


def _columns(table: Any) -> tuple[list[LakeColumn], list[LakeColumn]]:
    """Those of the files, and those of the partitions."""
    zone = "UTC" if table.sd.inputFormat.endswith("ParquetInputFormat") else None
    fields = [hive_field(each.name, each.type, zone) for each in table.sd.cols]
    stored = [lake_column(each, partial(_aliases, at, each)) for at, each in enumerate(fields)]
    return stored, [lake_column(hive_field(each.name, each.type)) for each in table.partitionKeys]


def _listings(storage: Storage, root: str, folders: Sequence[str]) -> Iterator[list[Entry]]:
    """One listing serves for all the folders below the root. As in Hive, a folder that is not there is empty."""
    by_folder, wanted = defaultdict(list), set(folders)
    for top in [root, *(each for each in wanted if not f"{each}/".startswith(f"{root}/"))]:
        with suppress(FileNotFoundError):
            for entry in storage.listing(top, is_deep=True)[0]:
                folder = entry.location
                while len(folder) > len(top) and folder not in wanted:
                    folder = folder.rpartition("/")[0]
                by_folder[folder].append(entry)
    return (data_entries(each, list(dict.fromkeys(by_folder[each]))) for each in folders)


def _make_table(
    name: str, storage: Storage, table: Any, parts: Sequence[Any], listings: list[list[Entry]]
) -> LakeTable:
    stored, keys = _columns(table)
    values = {}
    for at, key in enumerate(keys):
        texts = [None if each.values[at] == _NULL_PARTITION else each.values[at] for each in parts]
        values[key.name] = arrow.stored_values(column_values.convert_texts(texts, key.column, f"A partition of {name}"))
    files = []
    for at, (part, entries) in enumerate(zip(parts, listings, strict=True)):
        decoder, constants = _decoder(name, table, part.sd), {key: own[at] for key, own in values.items()}
        files += [listed_file(each, decoder, storage.endpoint)._replace(constants=constants) for each in entries]
    return LakeTable(name, "Hive", "as listed", table.sd.location, storage, [*stored, *keys], files)


def load_table(name: str, storage: Storage, table: Any, partitions: Sequence[Any]) -> LakeTable:
    """`table` and `partitions` are the metastore's records."""
    if table.parameters.get("transactional", "").lower() == "true":
        raise _refusal(name, "The property transactional")
    is_from_spark = "spark.sql.sources.provider" in table.parameters
    if is_from_spark and table.partitionKeys and table.parameters.get("spark.sql.partitionProvider") != "catalog":
        raise NotSupportedError(f"The metastore lacks the partitions of {name}. In Spark, run MSCK REPAIR TABLE.")
    _decoder(name, table, table.sd)
    parts = sorted(partitions, key=lambda each: each.values) if table.partitionKeys else [table]
    listings = list(_listings(storage, table.sd.location.rstrip("/"), [each.sd.location.rstrip("/") for each in parts]))
    key = name, storage, digest(table, *parts, *listings)
    return remembered(key, lambda: _make_table(name, storage, table, parts, listings))
