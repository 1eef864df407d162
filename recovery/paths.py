"""Where things are in a home. A data file's name derives from ids, so the catalog stores no path."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

_DATA_FILE_NAME = re.compile(r"([0-9a-f]{16})-(\d+)\.parquet")


class FileId(NamedTuple):
    table_id: int  # or, for a dictionary segment, its group's id
    incarnation: int
    rowset_id: int

    @classmethod
    def of(cls, row: np.void) -> "FileId":
        """From a row of rowsets, or of garbage."""
        return cls(int(row["table_id"]), int(row["incarnation"]), int(row["id"]))


class HomePaths:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root).expanduser().resolve()
        self.meta = self.root / "meta"
        self.images = self.meta / "images"
        self.pins = self.meta / "pins"
        self.writer = self.meta / "writer"
        self.replicated = self.meta / "replicated"
        self.secret = self.root / "cluster-secret"
        self.history = self.meta / "history"
        self.checkpoint_error = self.meta / "checkpoint-error"
        self.salvaged_meta = self.root / "meta.salvaged"  # about to take the place of meta/
        self.data = self.root / "data"
        self.cache = self.root / "cache"  # laid out as data/ is, with a folder for each file

    def data_file(self, file: FileId) -> Path:
        return Path(self.data_file_name(file))

    def data_file_name(self, file: FileId) -> str:
        return f"{self.data}/{file.table_id}/{file.incarnation:016x}-{file.rowset_id}.parquet"

    def data_files(self) -> Iterator[FileId]:
        """Every file under data/ that is named as Shoal names them."""
        for path in self.data.glob("*/*.parquet"):
            if path.parent.name.isdecimal() and (name := _DATA_FILE_NAME.fullmatch(path.name)):
                yield FileId(int(path.parent.name), int(name[1], 16), int(name[2]))
