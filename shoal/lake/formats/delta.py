"""Delta Lake. deltalake replays the log and reads deletion vectors."""

import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable
from numpy.typing import NDArray

from shoal.editlog.errors import NotFoundError, NotSupportedError
from shoal.lake.columns import Aliases, LakeColumn, lake_column
from shoal.lake.reading.columnar import PARQUET
from shoal.lake.storage import Storage, is_local, split_location
from shoal.lake.table import METADATA, UNKNOWN_RANGE, Access, Deletes, LakeFile, LakeTable, Moment, digest, remembered
from shoal.recovery.past.history import format_time
from shoal.storage.format.reader import NOT_COUNTED, ValueRange
from shoal.types import arrow

_FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "v2Checkpoint", "vacuumProtocolCheck"}
_PHYSICAL_NAME, _ID = b"delta.columnMapping.physicalName", b"delta.columnMapping.id"


@dataclass(eq=False)
class _Vector(Deletes):
    identity: str
    live: pa.BooleanArray  # Rows past its end are live.

    def are_dead(
        self, access: Access, file: LakeFile, rows: range, arrays: Mapping[LakeColumn, pa.Array]
    ) -> NDArray[np.bool_]:
        is_dead = ~arrow.as_mask(self.live[rows.start : rows.stop])
        return np.pad(is_dead, (0, len(rows) - len(is_dead)))


def _aliases(mode: str, field: pa.Field) -> Aliases:
    metadata = field.metadata or {}
    if mode == "none" or _PHYSICAL_NAME not in metadata:
        return Aliases(None, [field.name])
    return Aliases(int(metadata[_ID]) if mode == "id" else None, [metadata[_PHYSICAL_NAME].decode()])


def _members(actions: pa.Table, name: str) -> dict[str, pa.Array]:
    if name not in actions.column_names:
        return {}
    struct = arrow.one_array(actions[name])
    return dict(zip(struct.type.names, struct.flatten(), strict=True))


def _column_ranges(actions: pa.Table, physical_name: str, kind: pa.DataType) -> list[ValueRange]:
    """The log has times to the millisecond, and text that may be cut short. Its decimals may have been floats."""
    lows, highs, null_counts = (_members(actions, each).get(physical_name) for each in ("min", "max", "null_count"))
    is_exact = pa.types.is_integer(kind) or pa.types.is_temporal(kind) or kind == pa.string()
    if lows is None or highs is None or null_counts is None or not is_exact:
        return [UNKNOWN_RANGE] * len(actions)
    slack = "\U0010ffff" if kind == pa.string() else 999 if pa.types.is_timestamp(kind) else 0
    counts = null_counts.fill_null(NOT_COUNTED).to_pylist(), actions["num_records"].fill_null(0).to_pylist()
    ranges = map(ValueRange, arrow.stored_values(lows), arrow.stored_values(highs), *counts)
    return [each if each.high is None else each._replace(high=each.high + slack) for each in ranges]


def _vector_key(location: str) -> str:
    """The library spells a file's place in its own way. The folders of two partitions may have files of one name."""
    path = split_location(location)[2]
    return os.path.realpath(path) if is_local(location) else posixpath.normpath(path)


def _files(location: str, table: DeltaTable, actions: pa.Table) -> list[LakeFile]:
    vectors: dict[str, pa.BooleanArray] = {}
    if "deletion_vector" in actions.column_names and actions["deletion_vector"].null_count < len(actions):
        for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
            names = (_vector_key(unquote(each)) for each in batch[0].to_pylist())
            vectors |= {name: pa.concat_arrays([live.values]) for name, live in zip(names, batch[1], strict=True)}
    partitions = {name: arrow.stored_values(each) for name, each in _members(actions, "partition").items()}
    files, table_id = [], table.metadata().id
    wanted = ("path", "size_bytes", "modification_time", "num_records", "deletion_vector")
    for at, action in enumerate(actions.select([each for each in wanted if each in actions.column_names]).to_pylist()):
        path = unquote(action["path"])
        is_absolute = path.startswith(("/", "file:")) or not is_local(path)
        place, deletes = path if is_absolute else f"{location}/{path}", None
        if vector := action.get("deletion_vector"):
            deletes = _Vector(digest(*vector.values()), vectors.pop(_vector_key(place)))
        identity = digest(table_id, place, action["size_bytes"], action["modification_time"])
        constants = {name: values[at] for name, values in partitions.items()}
        files.append(
            LakeFile(place, action["size_bytes"], identity, PARQUET, action.get("num_records"), constants, deletes)
        )
    return files


def _make_table(name: str, storage: Storage, location: str, table: DeltaTable) -> LakeTable:
    if unknown := set(table.protocol().reader_features or ()) - _FEATURES:
        raise NotSupportedError(f"Delta's feature {min(unknown)} is not supported, and {name} has it.")
    aliasing = partial(_aliases, table.metadata().configuration.get("delta.columnMapping.mode", "none"))
    fields = {each.name: each for each in pa.schema(table.schema().to_arrow())}
    actions = pa.table(table.get_add_actions()).sort_by([("modification_time", "ascending"), ("path", "ascending")])

    @cache
    def ranges(column: LakeColumn) -> list[ValueRange]:
        [physical_name] = aliasing(fields[column.name]).names or ()
        return _column_ranges(actions, physical_name, column.field.type)

    columns, files = [lake_column(each, aliasing) for each in fields.values()], _files(location, table, actions)
    version = f"version {table.version()}"
    return LakeTable(name, "Delta", version, location, storage, columns, files, lambda at, column: ranges(column)[at])


def _commit_stamp(storage: Storage, location: str, version: int) -> Any:
    return storage.entry(f"{location}/_delta_log/{version:020}.json")


def _version_at(name: str, table: DeltaTable, moment: Moment) -> int:
    """The library would take the first version for any time before it."""
    if (time_ms := moment.time_ms) is not None:
        commits = (each for each in table.history() if each.get("inCommitTimestamp", each["timestamp"]) <= time_ms)
        if (commit := next(commits, None)) is None:
            raise NotFoundError(f"{name} has no version from {format_time(time_ms)} or before. It may have expired.")
        return int(commit["version"])
    if not isinstance(moment.version, int) or moment.version > table.version():
        raise NotFoundError(f"{name} has no version {moment.version}. Its newest is {table.version()}.")
    return moment.version


def load_table(name: str, storage: Storage, location: str, moment: Moment | None) -> LakeTable:
    """A table has not changed if its last commit is as it was, and there is none after it."""
    known = METADATA.get(newest := (name, storage, location))
    if known and moment is None and not _commit_stamp(storage, location, known[0] + 1):
        same: LakeTable | None = METADATA.get((*newest, known[0], _commit_stamp(storage, location, known[0])))
        if same is not None:
            return same
    table = DeltaTable(storage.native_location(location), storage_options=storage.native_options())
    if moment is None:
        METADATA.put(newest, (table.version(),), 0)
    else:
        table.load_as_version(_version_at(name, table, moment))
    key = (*newest, table.version(), _commit_stamp(storage, location, table.version()) or table.metadata().id)
    return remembered(key, lambda: _make_table(name, storage, location, table))
