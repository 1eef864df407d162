"""Doris's table functions S3(), LOCAL() and HDFS(): from their properties to a table."""

import re
from collections.abc import Mapping
from urllib.parse import unquote

import pyarrow as pa

from shoal.editlog.errors import InputError, NotFoundError, NotSupportedError
from shoal.ingest.sources.find import PARTITION_FOLDER
from shoal.ingest.stream.options import Options, read_spec
from shoal.lake.catalogs.definition import checked_names
from shoal.lake.formats import folders
from shoal.lake.formats.by_location import format_at, require_present, table_at
from shoal.lake.formats.folders import FileFormat
from shoal.lake.formats.hive_types import hive_field
from shoal.lake.storage import SETTINGS, Entry, Storage, s3_options, split_location
from shoal.lake.table import LakeTable, Moment

_SCHEMES = {"s3": ("s3", "s3a", "s3n", "gs", "abfs", "abfss"), "local": ("file",), "hdfs": ("hdfs",)}
_OF_CSV = ("line_delimiter", "enclose", "escape", "trim_double_quotes", "skip_lines", "csv_schema")
_OF_TEXT = ("column_separator", "compress_type", *_OF_CSV)
# A JSON file's layout is told by its content, and every backend reads the same path.
_INERT = ("read_json_by_line", "strip_outer_array", "fuzzy_parse", "backend_id", "shared_storage")
_FORMATS = ("", "parquet", "orc", "csv", "csv_with_names", "csv_with_names_and_types", "json")
_MAGIC = re.compile(r"[*?\[{]")
_PATTERN_PART = re.compile(r"\*\*/?|\*|\?|\[[^\]]+\]|\{[^}]*\}|.", re.DOTALL)
_MOST_ALTERNATIVES, _MOST_WILDCARDS = 100_000, 12


def _part_expression(part: str) -> str:
    if part.startswith("[") and len(part) > 1:
        return (
            f"[{'^' if part[1] == '!' else ''}{re.escape(part[1:-1].removeprefix('!')).replace(re.escape('-'), '-')}]"
        )
    if part.startswith("{") and len(part) > 1:
        names = []
        for each in part[1:-1].split(","):
            ends = re.fullmatch(r"(\d{1,18})\.\.(\d{1,18})", each)
            low, high = sorted(map(int, ends.groups())) if ends else (0, 0)
            if high - low > _MOST_ALTERNATIVES:
                raise InputError(f"A range in a path has up to {_MOST_ALTERNATIVES:,} numbers. Use * instead.")
            width = min(map(len, ends.groups())) if ends else 0
            names += [str(at).zfill(width) for at in range(low, high + 1)] if ends else [re.escape(each)]
        return f"(?:{'|'.join(names)})"
    return {"*": "[^/]*", "?": "[^/]", "**/": "(?:.*/)?", "**": ".*"}.get(part) or re.escape(part)


def _matching(storage: Storage, pattern: str, start: int) -> tuple[str, list[Entry]]:
    """Returns the folder above the first wildcard, and the files. A folder that matches brings those within it."""
    if pattern.count("*") > _MOST_WILDCARDS:
        raise InputError(f"A path has up to {_MOST_WILDCARDS} stars. Name a folder instead.")
    root = pattern[:start].rpartition("/")[0] if "/" in pattern[:start] else "."
    rest = pattern.removeprefix(f"{root}/")
    wanted = re.compile("".join(map(_part_expression, _PATTERN_PART.findall(rest))) + "(/.*)?", re.DOTALL)
    entries = storage.listing(root, is_deep=True)[0]
    found = [each for each in entries if wanted.fullmatch(each.location, len(root) + 1)]
    holders = {each.location[:end] for each in found for end, mark in enumerate(each.location) if mark == "/"}
    # A table's own metadata is beside the files that match, and says that they are not plain ones.
    marks = (each for each in entries if (mark := folders.table_mark(each.location)) and mark[0] in holders)
    return root, folders.data_entries(root, [*marks, *found])


def _require_outside_tables(storage: Storage, folder: str) -> None:
    """The folder may be a table's partition, or the one in which Iceberg keeps its data."""
    while PARTITION_FOLDER.fullmatch(name := folder.rpartition("/")[2]) or name == "data":
        folder = folder.rpartition("/")[0]
        if not storage.may_read(folder):
            return
        if kind := format_at(storage, folder):
            raise NotSupportedError(
                f"{folder} is a table of {kind.title()}, so not all of its files count. Name it whole."
            )


def _csv_fields(written: str) -> tuple[pa.Field, ...]:
    pairs = (each.partition(":") for each in written.split(";") if each.strip())
    return tuple(hive_field(name.strip(), kind) for name, _, kind in pairs)


def _file_format(given: Mapping[str, str]) -> FileFormat:
    options = Options(given, "property")
    kind, partition_names = options.choice("format", _FORMATS), tuple(options.names("path_partition_keys"))
    if not kind.startswith("csv") and (idle := sorted(given.keys() & set(_OF_TEXT))):
        raise InputError(f'The property {idle[0]} goes with "format" = "csv" or "csv_with_names". Leave it out.')
    if not kind.startswith("csv"):
        return FileFormat("text" if kind == "json" else kind or None, partition_names=partition_names)
    separator = options.content("column_separator").decode(errors="replace") if "column_separator" in given else None
    if kind == "csv_with_names" and "csv_schema" not in given:
        as_usual = {"line_delimiter": ("\n", "\\n"), "enclose": '"', "trim_double_quotes": ("true",)}
        is_usual = len(separator or ",") == 1 and given.get("compress_type", "gz").lower() in ("gz", "plain")
        if is_usual and all(given[name] in as_usual.get(name, ()) for name in given.keys() & set(_OF_CSV)):
            return FileFormat("text", separator=separator, partition_names=partition_names)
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


def files_at(storage: Storage, location: str, moment: Moment | None, given: FileFormat) -> LakeTable:
    """A file, a pattern, a folder of files, or the folder of a table of any format."""
    location = location.rstrip("/")
    with storage.explaining(location):
        if entry := storage.entry(location):
            root, entries = location.rpartition("/")[0], [entry]
        elif magic := _MAGIC.search(location):
            root, entries = _matching(storage, location, magic.start())
        elif not storage.is_folder(location):
            raise NotFoundError(f"There is no file or folder {location}. Check the path.")
        elif kind := format_at(storage, location):
            return table_at(location, storage, location, moment, kind)
        else:
            root, entries = location, folders.data_entries(location, storage.listing(location, is_deep=True)[0])
        require_present(location, moment)
        if entry is None:
            _require_outside_tables(storage, root)
        return folders.load_table(location, storage, root, entries, given)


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
