"""Hive-style folders, and files by a pattern. They have no metadata, so their columns come from the files."""

import re
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shoal.editlog.errors import InputError, NotSupportedError
from shoal.ingest.inference.text_formats import Want
from shoal.ingest.sources.base import all_columns, settle_types
from shoal.ingest.sources.file import FileInput
from shoal.ingest.sources.find import PARTITION_FOLDER, FoundFile, has_asked_ending, is_hidden
from shoal.ingest.sources.hive import find_partitions
from shoal.ingest.sources.open import columnar_format
from shoal.ingest.stream.spec import StreamSpec
from shoal.lake.columns import LakeColumn, lake_column
from shoal.lake.reading.columnar import ORC, PARQUET, read_footer
from shoal.lake.reading.rows import FOOTER_THREADS
from shoal.lake.reading.text import DelimitedDecoder, InferringDecoder, field_count
from shoal.lake.storage import Entry, Storage
from shoal.lake.table import Access, Decoder, LakeFile, LakeTable, digest, remembered
from shoal.scheduling.threads import run_fragments
from shoal.types import arrow
from shoal.types.identifiers import find_column, fold_header

# Folders with these hold files that no longer count, or that do not count yet.
_NOT_PLAIN = {
    "a Delta table": r"_delta_log/",
    "a Hudi table": r"\.hoodie/",
    "an Iceberg table": r"metadata/[^/]*\.metadata\.json",
    "a transactional Hive table": r"((delete_)?delta_\d+_\d+(_\w+)?|base_\d+(_v\d+)?)/",
    "the output of a Spark stream": r"_spark_metadata/",
}
_ANY_NOT_PLAIN = re.compile(
    "/(?:" + "|".join(f"(?P<_{at}>{each})" for at, each in enumerate(_NOT_PLAIN.values())) + ")"
)
_OFFSET = re.compile(r":\d\d[\d.,]* ?(z|utc|gmt|[-+]\d\d(:?\d\d)?)\s*$", re.IGNORECASE)


class FileFormat(NamedTuple):
    """What a user has said of some files. The rest is told by their content."""

    kind: str | None = None  # parquet, orc or text
    spec: StreamSpec | None = None  # for text that is cut by options
    fields: tuple[pa.Field, ...] = ()  # of that text
    separator: str | None = None  # of other text
    partition_names: tuple[str, ...] = ()
    reader: type[FileInput] | None = None  # that the content of other text has to call for


def table_mark(path: str) -> tuple[str, str] | None:
    """If a file shows that a folder on its path is not one of plain files: that folder, and what it is."""
    found = _ANY_NOT_PLAIN.search(path)
    return (path[: found.start()], list(_NOT_PLAIN)[int(str(found.lastgroup)[1:])]) if found else None


def data_entries(root: str, entries: Sequence[Entry], pattern: str = "") -> list[Entry]:
    """Leaves out what Spark and Hive pass over: hidden names below the root, and empty files."""
    kept = []
    for entry in entries:
        inner = entry.location[len(root) :]
        if mark := table_mark(inner):
            raise NotSupportedError(
                f"{root}{mark[0]} is {mark[1]}, so not all of its files count. "
                "Name an Iceberg, Delta or Hudi table itself, and export any other."
            )
        *above, name = inner.split("/")
        is_data = not is_hidden(name) or has_asked_ending(pattern, name)
        if entry.size_bytes and is_data and not any(map(is_hidden, filter(None, above))):
            kept.append(entry)
    return kept


def listed_file(entry: Entry, decoder: Decoder, endpoint: str = "") -> LakeFile:
    reading = decoder if decoder.is_slow else type(decoder).__name__
    return LakeFile(entry.location, entry.size_bytes, digest(endpoint, *entry, reading), decoder, stamp=entry.stamp)


def _kind_of(storage: Storage, entry: Entry) -> str:
    with storage.open(entry.location) as file:
        return columnar_format(file.read(4096)) or "text"


def _stored_fields(access: Access, files: Sequence[LakeFile]) -> list[pa.Field]:
    """Every file's columns count, so that one which came later is not missed."""

    def fields_of(file: LakeFile) -> tuple[pa.Field, ...]:
        if file.decoder is PARQUET:
            return tuple(read_footer(access, file).fields)
        from pyarrow.orc import ORCFile

        with access.storage.explaining(file.location), access.storage.open(file.location) as source:
            return tuple(ORCFile(source).schema)

    merged: dict[str, pa.Field] = {}
    layouts = dict(zip(run_fragments(fields_of, files, FOOTER_THREADS), files, strict=True))
    for fields, file in layouts.items():
        for field in (each for each in fields if not each.name.startswith("__index_level_")):
            first = merged.setdefault(fold_header(field.name), field)
            try:
                both = [pa.schema([each.with_name(first.name)]) for each in (first, field)]
                merged[fold_header(field.name)] = pa.unify_schemas(both, promote_options="permissive").field(0)
            except pa.ArrowException:
                raise InputError(
                    f"Column {field.name} is {field.type} in {file.location}, and {first.type} in other files. "
                    "Write them again with one type."
                ) from None
    return [each.with_nullable(True) for each in merged.values()]


def _has_offsets(inputs: Sequence[FileInput], name: str) -> bool:
    """Times with an offset are moments, which a session shows in its zone. The first of them stands for the rest."""
    for source in (each for each in inputs if each.holds_text(name)):
        with closing(source.raw_batches([str(source.own_name(name))])) as batches:  # type: ignore[type-var]
            texts = (text for batch in batches for text in pc.unique(batch[0]).to_pylist() if text and ":" in text)
            if first := next(texts, None):
                return bool(_OFFSET.search(first))
    return False


def _inferred_fields(
    storage: Storage, entries: Sequence[Entry], decoder: InferringDecoder
) -> tuple[list[pa.Field], list[str]]:
    """Also returns the guesses that were made."""
    inputs = [decoder.open(storage, each.location) for each in entries]
    wants = dict.fromkeys(names := all_columns(inputs), Want.ANY)
    for each in inputs:
        if not each.is_sparse and each.columns and (lacking := [name for name in names if not each.own_name(name)]):
            raise InputError(
                f"{each.name} lacks the column {lacking[0]}, which other files have. Add it, or name fewer."
            )
        each.survey(wants)
    try:
        types = settle_types(inputs, names, wants)
    except InputError as error:
        raise InputError(f'{error} In SQL, a property gives types: "csv_schema" = "id:bigint;name:string".') from None
    guesses = list(dict.fromkeys(guess for each in inputs for guess in each.guesses))
    kinds = {name: arrow.data_type(dtype) for name, dtype in types.items()}
    moments = [name for name, kind in kinds.items() if pa.types.is_timestamp(kind) and _has_offsets(inputs, name)]
    return list(pa.schema(kinds | dict.fromkeys(moments, pa.timestamp("us", "UTC")))), guesses


def partition_folders(location: str) -> tuple[str, ...]:
    return tuple(filter(PARTITION_FOLDER.fullmatch, location.split("/")[:-1]))


def _with_partitions(
    root: str, files: Sequence[LakeFile], stored: Sequence[LakeColumn], wanted: Sequence[str]
) -> tuple[list[LakeFile], list[LakeColumn]]:
    """A column that is in the files too is read from them."""
    above_count, stored_names = len(partition_folders(f"{root}/")), [each.name for each in stored]
    found = [FoundFile(Path(), "", folders=partition_folders(each.location), above_count=above_count) for each in files]
    partitions = find_partitions(found, wanted)
    if missing := [name for name in wanted if not find_column(name, list(partitions[0].values))]:
        raise InputError(f"No folder on the path of {files[0].location} is named {missing[0]}=VALUE. Check the name.")
    kinds = {name: each.type for name, each in partitions[0].values.items() if not find_column(name, stored_names)}
    columns = [lake_column(pa.field(name, kind)) for name, kind in kinds.items()]
    values = {
        each.name: arrow.stored_values(
            pa.array([own.values[each.name] for own in partitions], kinds[each.name]).cast(each.kind)
        )
        for each in columns
    }
    return [
        file._replace(constants={n: own[at] for n, own in values.items()}) for at, file in enumerate(files)
    ], columns


def _make_table(name: str, storage: Storage, root: str, entries: Sequence[Entry], given: FileFormat) -> LakeTable:
    if not entries:
        raise InputError(f"There are no data files at {name}. Check the path.")
    kind, fields, guesses = given.kind or _kind_of(storage, entries[0]), list(given.fields), list[str]()
    decoder: Decoder = PARQUET if kind == "parquet" else ORC
    if kind == "text" and given.spec is not None:
        count = len(fields) or field_count(storage, entries[0].location, given.spec)
        fields = fields or [pa.field(f"c{at + 1}", pa.string()) for at in range(count)]
        decoder = DelimitedDecoder(given.spec, tuple(each.name for each in fields))
    elif kind == "text":
        decoder = InferringDecoder(given.separator, given.reader)
        fields, guesses = _inferred_fields(storage, entries, decoder)
    files = [listed_file(each, decoder, storage.endpoint) for each in entries]
    stored = list(map(lake_column, fields or _stored_fields(Access(name, storage, 0), files)))
    files, added = _with_partitions(root, files, stored, given.partition_names)
    return LakeTable(name, "files", "as listed", root, storage, [*stored, *added], files, notes=guesses)


def load_table(name: str, storage: Storage, root: str, entries: Sequence[Entry], given: FileFormat) -> LakeTable:
    key = name, storage, root, digest(*entries), given
    return remembered(key, lambda: _make_table(name, storage, root, entries, given))
