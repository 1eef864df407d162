"""Finds out which format a folder has."""

from shoal.editlog.errors import NotSupportedError
from shoal.lake.formats import folders
from shoal.lake.storage import Storage
from shoal.lake.table import LakeTable, Moment

_MARKS = {"_delta_log": "delta", ".hoodie": "hudi", "metadata": "iceberg"}


def format_at(storage: Storage, location: str) -> str | None:
    """Returns None for a folder of plain files."""
    for name in _MARKS.keys() & storage.listing(location)[1]:
        if name != "metadata" or any(
            ".metadata.json" in each.location for each in storage.listing(f"{location}/{name}")[0]
        ):
            return _MARKS[name]
    return None


def require_present(name: str, moment: Moment | None) -> None:
    if moment is not None:
        raise NotSupportedError(f"{name} is only files, which have no past. Leave out AS OF.")


def table_at(name: str, storage: Storage, location: str, moment: Moment | None, kind: str | None = None) -> LakeTable:
    """A format's library is imported only once it is needed, since each takes a while."""
    location = location.rstrip("/")
    match kind or format_at(storage, location):
        case "delta":
            from shoal.lake.formats import delta

            return delta.load_table(name, storage, location, moment)
        case "hudi":
            from shoal.lake.formats import hudi

            return hudi.load_table(name, storage, location, moment)
        case "iceberg":
            from shoal.lake.formats import iceberg

            return iceberg.load_table(name, storage, iceberg.newest_metadata(name, storage, location), moment)
    require_present(name, moment)
    entries = folders.data_entries(location, storage.listing(location, is_deep=True)[0])
    return folders.load_table(name, storage, location, entries, folders.FileFormat())
