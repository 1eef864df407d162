"""The files under data/: which the catalog needs, whether they are whole, and deleting the rest."""

import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shoal.catalog.edits import RowsetRef
from shoal.catalog.queries import prepared_load
from shoal.catalog.rowsets import rowset_refs
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.state import ENTRIES, ROWSETS
from shoal.editlog import disk, failpoints
from shoal.editlog.errors import DamageError
from shoal.recovery.paths import FileId, HomePaths

_READ_BYTES = 4 << 20


class StoredFile(NamedTuple):
    """A data file with what the catalog knows of its bytes: consecutive spans, each with a size and a CRC-32."""

    id: FileId
    spans: list[tuple[int, int]]
    rows: int
    ref: RowsetRef | None  # None for a prepared load's
    transaction_id: int | None = None


def stored_files(snapshot: Snapshot) -> Iterator[StoredFile]:
    """Those of tables, dictionaries, dropped objects that can be recovered, and prepared loads."""
    for page in snapshot.state.rowsets.pages():
        rowsets = ROWSETS.join(*page)
        for row in rowsets[rowsets["file_bytes"] > 0]:
            file = FileId.of(row)
            spans = snapshot.entries(file.table_id, file.rowset_id)[["bytes", "checksum"]].tolist()
            tail = int(row["tail_bytes"]), int(row["tail_checksum"])
            yield StoredFile(file, [*spans, tail], int(row["rows"]), rowset_refs([row])[0])
    for transaction in snapshot.prepared():
        _, load, incarnation = prepared_load(snapshot.state, transaction.id)
        for owner_id, rowset in filter(lambda each: each[1].file_bytes, load.files):
            spans = np.frombuffer(rowset.entries, ENTRIES.value_dtype)[["bytes", "checksum"]].tolist()
            file, tail = FileId(owner_id, incarnation, rowset.id), (rowset.tail_bytes, rowset.tail_checksum)
            yield StoredFile(file, [*spans, tail], rowset.rows, None, transaction.id)


def check_file(path: Path, file: StoredFile) -> None:
    """Reads every byte."""
    try:
        with path.open("rb") as source:
            size_bytes = sum(size for size, _ in file.spans)
            if (found_bytes := os.fstat(source.fileno()).st_size) != size_bytes:
                raise DamageError(f"{path} has {found_bytes:,} bytes instead of {size_bytes:,}.")
            for size, expected in file.spans:
                start, checksum = source.tell(), 0
                for done in range(0, size, _READ_BYTES):
                    checksum = zlib.crc32(source.read(min(_READ_BYTES, size - done)), checksum)
                if checksum != expected:
                    raise DamageError(f"{path} is damaged between bytes {start:,} and {start + size:,}.")
    except FileNotFoundError:
        raise DamageError(f"{path} is missing.") from None


def needed_files(snapshot: Snapshot) -> set[FileId]:
    return {file.id for file in stored_files(snapshot)}


def garbage_files(snapshot: Snapshot) -> set[FileId]:
    return set(map(FileId._make, snapshot.state.garbage.scan()[["table_id", "incarnation", "id"]].tolist()))


def orphan_files(paths: HomePaths, snapshot: Snapshot) -> set[FileId]:
    """Files that no commit names. Beside a running writer, these include the loads that it is staging."""
    on_disk = set(paths.data_files())
    return on_disk and on_disk - needed_files(snapshot) - garbage_files(snapshot)


def delete_files(paths: HomePaths, files: Iterable[FileId]) -> None:
    folders = set()
    for path in map(paths.data_file, files):
        shutil.rmtree(paths.cache / path.relative_to(paths.data), ignore_errors=True)
        path.unlink(missing_ok=True)
        failpoints.reach("upkeep.file_deleted", path)
        folders.add(path.parent)
    for folder in folders:
        with suppress(FileNotFoundError):
            disk.sync(folder)
            if not any(folder.iterdir()):  # nothing that was computed from a dropped table outlives it
                shutil.rmtree(paths.cache / folder.name, ignore_errors=True)
