"""Gives pyiceberg Shoal's file systems, so that a path in a table's metadata is fenced like any other."""

from pyiceberg.catalog import Catalog
from pyiceberg.io import FileIO, InputFile, OutputFile
from pyiceberg.io.pyarrow import PyArrowFile
from pyiceberg.typedef import EMPTY_DICT, Properties

from shoal.lake.storage import Storage


class StorageIO(FileIO):
    def __init__(self, storage: Storage) -> None:
        super().__init__({})
        self.storage = storage
        self.written: list[str] = []

    def new_input(self, location: str) -> PyArrowFile:
        system, path = self.storage.locate(location)
        return PyArrowFile(location, path, system)

    def new_output(self, location: str) -> PyArrowFile:
        system, path = self.storage.locate(location)
        if system.type_name == "local":
            system.create_dir(path.rpartition("/")[0])
        self.written.append(location)
        return PyArrowFile(location, path, system)

    def delete(self, location: str | InputFile | OutputFile) -> None:
        system, path = self.storage.locate(location if isinstance(location, str) else location.location)
        system.delete_file(path)


class UsesStorage(Catalog):
    """For a catalog of pyiceberg's. Left to itself, that would also let a table's properties name a class to import."""

    def __init__(self, name: str, storage: Storage, **properties: str) -> None:
        self._storage = storage
        super().__init__(name, **properties)

    def _load_file_io(self, properties: Properties = EMPTY_DICT, location: str | None = None) -> FileIO:
        return StorageIO(self._storage)
