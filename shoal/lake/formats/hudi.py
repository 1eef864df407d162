"""Hudi. Its library finds the file slices, and merges those that have log files."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from hudi import HudiFileGroupReader, HudiReadOptions, HudiTable

from shoal.editlog.errors import InputError, NotFoundError, NotSupportedError
from shoal.lake.columns import LakeColumn, has_moments, lake_column
from shoal.lake.reading.columnar import PARQUET
from shoal.lake.storage import Entry, Storage
from shoal.lake.table import (
    UNKNOWN_RANGE,
    Access,
    Decoder,
    LakeFile,
    LakeTable,
    Moment,
    Split,
    constant_range,
    digest,
    remembered,
)
from shoal.storage.format.reader import ValueRange
from shoal.types import arrow

_INSTANT = re.compile(r"(\d{14,17})(?:_\d+)?\.(\w+)(\.\w+)?")  # its time, its action, and its state until it is done
_BASE_FILE = re.compile(r"([^._][^_]*)_[\d-]+_(\d{14,})\.parquet")  # its file group, and its instant
_LOG_FILE = re.compile(r"\.([^._][^_]*)_(\d{14,})\.log\.\d+(?:_[\d-]+)?")
_COMMITS = ("commit", "deltacommit", "replacecommit")
_PAYLOADS = ("", "OverwriteWithLatestAvroPayload", "DefaultHoodieRecordPayload", "EventTimeAvroPayload")
_PLAIN_KEYS = re.compile(r"(.*\.)?(Simple|Complex)(Avro)?(KeyGenerator)?|(SIMPLE|COMPLEX)(_AVRO)?")
_NULL_PARTITIONS = ("default", "__HIVE_DEFAULT_PARTITION__")


@dataclass(frozen=True)
class _SliceDecoder(Decoder):
    """A base file, if there is one, with its log files."""

    table: str
    base: str
    logs: tuple[str, ...]
    instant: str  # Blocks of later commits are left out.
    is_slow = True

    def batches(
        self, access: Access, split: Split, columns: Sequence[LakeColumn], encoded: Collection[LakeColumn]
    ) -> Iterator[pa.RecordBatch]:
        storage = access.storage
        for path in self.logs:  # The library opens them itself, and must not do without one.
            if storage.entry(f"{self.table}/{path}") is None:
                raise FileNotFoundError(f"{self.table}/{path}")
        options = HudiReadOptions().with_as_of_timestamp(self.instant)
        table = HudiTable(storage.native_location(self.table), storage.native_options())
        reader: HudiFileGroupReader = table.create_file_group_reader_with_options(options)
        yield from reader.read_file_slice_from_paths_stream(self.base, list(self.logs), options)


def _require_supported(name: str, storage: Storage, location: str, options: Mapping[str, str]) -> None:
    written = options.get("hoodie.compaction.payload.class") or options.get("hoodie.table.legacy.payload.class", "")
    payload = written.rpartition(".")[2]
    is_merged = options.get("hoodie.table.type") == "MERGE_ON_READ"
    has_renames = False
    with suppress(FileNotFoundError):
        has_renames = bool(storage.listing(f"{location}/.hoodie/.schema")[0])
    refusals = {
        "Schema evolution on read": has_renames,
        "Dropping partition columns": options.get("hoodie.datasource.write.drop.partition.columns") == "true",
        "Bootstrapping": "hoodie.bootstrap.base.path" in options,
        "A base format other than Parquet": options.get("hoodie.table.base.file.format", "PARQUET") != "PARQUET",
        f"The payload {payload}": is_merged and payload not in _PAYLOADS,
        "A partial update mode": is_merged and options.get("hoodie.table.partial.update.mode", "NONE") != "NONE",
        "A custom merge mode": is_merged and options.get("hoodie.record.merge.mode") == "CUSTOM",
    }
    if refused := [what for what, is_used in refusals.items() if is_used]:
        raise NotSupportedError(f"{refused[0]} is not supported for Hudi, and {name} has it. Read it with Spark.")


def _require_mergeable(name: str, columns: Sequence[LakeColumn]) -> None:
    """The library fails on these, since a log file and a base file spell UTC differently."""
    if refused := [
        each.name for each in columns if pa.types.is_nested(each.field.type) and has_moments(each.field.type)
    ]:
        raise NotSupportedError(
            f"A timestamp within a nested column is not supported in Hudi's log files, and {name} has one in "
            f"{refused[0]}. Compact the table."
        )


def _require_base_files(
    name: str, storage: Storage, location: str, timeline: Sequence[Entry], instant: str, slices: Sequence[Any]
) -> None:
    """The library passes over a file group that has only log files, without a sign."""
    instants = [own for each in timeline if (own := _INSTANT.fullmatch(each.location.rpartition("/")[2]))]
    pending = {each[1] for each in instants} - {each[1] for each in instants if not each[3]}
    paths = (each.location[len(location) + 1 :] for each in storage.listing(location, is_deep=True)[0])
    places = [each.rpartition("/")[::2] for each in paths if not each.startswith(".hoodie/")]

    def groups(pattern: re.Pattern[str]) -> set[tuple[str, str]]:
        found = ((folder, pattern.fullmatch(file)) for folder, file in places)
        return {(folder, own[1]) for folder, own in found if own and own[2] <= instant and own[2] not in pending}

    if missed := groups(_LOG_FILE) - groups(_BASE_FILE) - {(each.partition_path, each.file_id) for each in slices}:
        raise NotSupportedError(
            f"A file group with only log files is not supported for Hudi, and {name} has one: "
            f"{'/'.join(min(missed))}. Compact the table."
        )


def _timeline(storage: Storage, location: str) -> list[Entry]:
    entries, folders = storage.listing(f"{location}/.hoodie")
    return [*entries, *(storage.listing(f"{location}/.hoodie/timeline")[0] if "timeline" in folders else ())]


def _instant_at(name: str, table: HudiTable, timeline: Sequence[Entry], moment: Moment) -> str:
    """A clean may have taken an old version's files, and its slices would then be missing without a sign."""
    wanted = str(moment.version)
    if moment.time_ms is not None:  # Instants are in the writer's zone, unless the table says UTC.
        time = datetime.fromtimestamp(moment.time_ms / 1000, UTC if table.timezone.lower() == "utc" else None)
        wanted = time.strftime("%Y%m%d%H%M%S%f")[:17]
    elif not re.fullmatch(r"\d{14,17}", wanted):
        raise InputError(f"A version of {name} is the time of a commit, as in 20260131143000123.")
    instants = [own for each in timeline if (own := _INSTANT.fullmatch(each.location.rpartition("/")[2]))]
    commits = sorted(each[1] for each in instants if each[2] in _COMMITS and not each[3])
    if (found := max((each for each in commits if each <= wanted), default=None)) is None:
        raise NotFoundError(f"{name} has no commit from {wanted} or before. It may have been archived.")
    if found != commits[-1] and any(each[2] == "clean" and each[1] > found for each in instants):
        raise NotFoundError(f"{name} has been cleaned since {found}, so files of that version may be gone.")
    return found


def _partition_ranges(options: Mapping[str, str], columns: Sequence[LakeColumn], path: str) -> dict[str, ValueRange]:
    """Other key generators name a folder after a function of the value."""
    generator = options.get("hoodie.table.keygenerator.type") or options.get("hoodie.table.keygenerator.class", "")
    names, folders = options.get("hoodie.table.partition.fields", "").split(","), path.split("/")
    if not _PLAIN_KEYS.fullmatch(generator) or len(names) != len(folders):
        return {}
    ranges, types = {}, {each.name: each.column.type for each in columns}
    for name, text in zip(names, folders, strict=True):
        if options.get("hoodie.datasource.write.hive_style_partitioning") == "true":
            text = text.removeprefix(f"{name}=")
        if options.get("hoodie.datasource.write.partitionpath.urlencode") == "true":
            text = unquote(text)
        dtype = types.get(name)
        if dtype and text not in _NULL_PARTITIONS and (dtype.is_integer or dtype.name in ("STRING", "DATE")):
            with suppress(pa.ArrowInvalid):
                ranges[name] = constant_range(arrow.stored_values(arrow.from_text([text], dtype))[0], 1)
    return ranges


def _file(location: str, piece: Any, instant: str) -> LakeFile:
    base = piece.base_file_relative_path() if piece.base_file_name else ""
    if not piece.has_log_files():
        return LakeFile(
            f"{location}/{base}", piece.base_file_size, digest(location, base, piece.base_file_size), PARQUET
        )
    logs = tuple(piece.log_files_relative_paths())
    decoder, identity = _SliceDecoder(location, base, logs, instant), digest(location, base, *logs, instant)
    return LakeFile(f"{location}/{base or logs[0]}", piece.total_size_bytes(), identity, decoder)


def _make_table(name: str, storage: Storage, location: str, timeline: list[Entry], moment: Moment | None) -> LakeTable:
    table = HudiTable(storage.native_location(location), storage.native_options())
    _require_supported(name, storage, location, options := table.hudi_options())
    columns = list(map(lake_column, table.get_schema_with_meta_fields()))
    instants = (_INSTANT.fullmatch(each.location.rpartition("/")[2]) for each in timeline)
    instant = max((each[1] for each in instants if each and each[2] in _COMMITS and not each[3]), default="")
    if moment is not None:
        instant = _instant_at(name, table, timeline, moment)
    slices = table.get_file_slices(HudiReadOptions().with_as_of_timestamp(instant)) if instant else []
    if table.is_mor:
        _require_base_files(name, storage, location, timeline, instant, slices)
    if any(each.has_log_files() for each in slices):
        _require_mergeable(name, columns)
    slices.sort(key=lambda each: (each.creation_instant_time, each.partition_path, each.file_id))
    ranges = {path: _partition_ranges(options, columns, path) for path in {each.partition_path for each in slices}}
    by_file = [ranges[each.partition_path] for each in slices]
    files = [_file(location, each, instant) for each in slices]

    def statistics(at: int, column: LakeColumn) -> ValueRange:
        return by_file[at].get(column.name, UNKNOWN_RANGE)

    return LakeTable(name, "Hudi", f"commit {instant or 'none'}", location, storage, columns, files, statistics)


def load_table(name: str, storage: Storage, location: str, moment: Moment | None) -> LakeTable:
    timeline = _timeline(storage, location)
    key = name, storage, location, digest(*timeline), moment
    return remembered(key, lambda: _make_table(name, storage, location, timeline, moment))
