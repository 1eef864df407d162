"""Which files under data/ the catalog needs, and the deletion of those that it does not."""

from collections.abc import Iterable
from contextlib import suppress

from catalog.apply_loads import prepared_load
from catalog.snapshot import Snapshot
from editlog import disk, failpoints
from recovery.paths import FileId, HomePaths


def needed_files(snapshot: Snapshot) -> set[FileId]:
    """Of tables, dictionaries, dropped objects that can be recovered, and prepared loads."""
    rowsets = snapshot.state.rowsets.scan()
    files = set(map(FileId._make, rowsets[rowsets["file_bytes"] > 0][["table_id", "incarnation", "id"]].tolist()))
    for transaction in snapshot.prepared():
        _, load, incarnation = prepared_load(snapshot.state, transaction.id)
        files.update(FileId(load.table_id, incarnation, rowset.id) for rowset in load.rowsets if rowset.file_bytes)
    return files


def garbage_files(snapshot: Snapshot) -> set[FileId]:
    return set(map(FileId._make, snapshot.state.garbage.scan()[["table_id", "incarnation", "id"]].tolist()))


def orphan_files(paths: HomePaths, snapshot: Snapshot) -> set[FileId]:
    """Files that no commit names. Beside a running writer, these include the loads that it is staging."""
    on_disk = set(paths.data_files())
    return on_disk and on_disk - needed_files(snapshot) - garbage_files(snapshot)


def delete_files(paths: HomePaths, files: Iterable[FileId]) -> None:
    folders = set()
    for path in map(paths.data_file, files):
        path.unlink(missing_ok=True)
        failpoints.reach("upkeep.file_deleted", path)
        folders.add(path.parent)
    for folder in folders:
        with suppress(FileNotFoundError):
            disk.sync(folder)
