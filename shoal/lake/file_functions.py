"""Doris's table functions S3(), LOCAL() and HDFS(): from their properties to a table."""

import re
from collections.abc import Mapping
from urllib.parse import unquote

import pyarrow as pa

from shoal.editlog.errors import InputError
from shoal.ingest.sources.delimited import DelimitedInput
from shoal.ingest.sources.json_objects import JsonInput
from shoal.ingest.stream.options import Options, read_spec
from shoal.lake.catalogs.definition import checked_names
from shoal.lake.formats.folders import FileFormat
from shoal.lake.formats.hive_types import hive_field
from shoal.lake.places import files_at
from shoal.lake.storage import SETTINGS, Storage, s3_options, split_location
from shoal.lake.table import LakeTable, Moment

_SCHEMES = {"s3": ("s3", "s3a", "s3n", "gs", "abfs", "abfss"), "local": ("file",), "hdfs": ("hdfs",)}
_OF_CSV = ("line_delimiter", "enclose", "escape", "trim_double_quotes", "skip_lines", "csv_schema")
_OF_TEXT = ("column_separator", "compress_type", *_OF_CSV)
# A JSON file's layout is told by its content, and every backend reads the same path.
_INERT = ("read_json_by_line", "strip_outer_array", "fuzzy_parse", "backend_id", "shared_storage")
_FORMATS = ("", "parquet", "orc", "csv", "csv_with_names", "csv_with_names_and_types", "json")


def _csv_fields(written: str) -> tuple[pa.Field, ...]:
    pairs = (each.partition(":") for each in written.split(";") if each.strip())
    return tuple(hive_field(name.strip(), kind) for name, _, kind in pairs)


def _file_format(given: Mapping[str, str]) -> FileFormat:
    options = Options(given, "property")
    kind, partition_names = options.choice("format", _FORMATS), tuple(options.names("path_partition_keys"))
    if not kind.startswith("csv") and (idle := sorted(given.keys() & set(_OF_TEXT))):
        raise InputError(f'The property {idle[0]} goes with "format" = "csv" or "csv_with_names". Leave it out.')
    if not kind.startswith("csv"):
        if kind == "json":
            return FileFormat("text", partition_names=partition_names, reader=JsonInput)
        return FileFormat(kind or None, partition_names=partition_names)
    separator = options.content("column_separator").decode(errors="replace") if "column_separator" in given else None
    if kind == "csv_with_names" and "csv_schema" not in given:
        as_usual = {"line_delimiter": ("\n", "\\n"), "enclose": '"', "trim_double_quotes": ("true",)}
        is_usual = len(separator or ",") == 1 and given.get("compress_type", "gz").lower() in ("gz", "plain")
        if is_usual and all(given[name] in as_usual.get(name, ()) for name in given.keys() & set(_OF_CSV)):
            return FileFormat("text", separator=separator, partition_names=partition_names, reader=DelimitedInput)
    if kind != "csv" and "csv_schema" not in given:
        raise InputError('With those properties, say what the columns are: "csv_schema" = "id:bigint;name:string".')
    spec = read_spec(options, "UTC")
    return FileFormat("text", spec, _csv_fields(given.get("csv_schema", "")), partition_names=partition_names)


def _s3_place(uri: str, properties: dict[str, str]) -> str:
    """As in Doris, an address may be a URL of the store itself. That gives the endpoint too."""
    scheme, host, path = split_location(uri)
    if scheme not in ("http", "https"):
        return uri
    properties.setdefault("s3.endpoint", f"{scheme}://{host}")
    if not s3_options(properties)[2]:
        return f"s3:/{unquote(path)}"
    bucket, _, rest = host.partition(".")
    if split_location(properties["s3.endpoint"])[1] == host:
        properties["s3.endpoint"] = f"{scheme}://{rest}"
    return f"s3://{bucket}{unquote(path)}"


def call_function(storage: Storage, function: str, given: Mapping[str, str], moment: Moment | None) -> LakeTable:
    place = "file_path" if function == "local" else "uri"
    allowed = (place, "format", "path_partition_keys", *_OF_TEXT, *_INERT)
    properties = checked_names(given, allowed, f"{function.upper()}()")
    location = properties.get(place, "")
    if re.match(r"https?://[^/]*@|https?://.*[?&]X-Amz", location):
        raise InputError("An address has no password or signature. Give the keys as s3.access_key and s3.secret_key.")
    if function == "s3":
        location = _s3_place(location, properties)
    if function == "hdfs" and location.startswith("/"):
        location = f"hdfs://{location}"
    if not location or split_location(location)[0] not in _SCHEMES[function]:
        example = "/data/*.parquet" if function == "local" else f"{function}://place/folder"
        raise InputError(f'{function.upper()}() needs a property such as "{place}" = "{example}".')
    storage = storage.having({name: value for name, value in properties.items() if name in SETTINGS})
    return files_at(storage, location, moment, _file_format(properties))
