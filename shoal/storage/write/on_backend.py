"""Staging files on a backend, which has no catalog: it is given an excerpt of one, and a block of ids."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeVar

from shoal.catalog.edits import Rowset
from shoal.editlog import disk
from shoal.editlog.errors import InputError
from shoal.recovery.home import Home
from shoal.recovery.paths import FileId, HomePaths
from shoal.scheduling.job import Job

_ID_COUNT = 1 << 15  # more than the files of any one load

Outcome = TypeVar("Outcome")
Files = list[tuple[int, Rowset]]  # each with its owner's id


class Workshop(Protocol):
    """As much of a home as writing new files needs."""

    paths: HomePaths

    def reserve_ids(self) -> int: ...

    def new_file_path(self, table_id: int, rowset_id: int) -> Path: ...


class Allotment:
    def __init__(self, home: Home) -> None:
        self.paths, self._incarnation = home.paths, home.snapshot().state.incarnation
        first = home.reserve_ids(_ID_COUNT)
        self.ids = range(first, first + _ID_COUNT)
        self._unused = iter(self.ids)

    def reserve_ids(self) -> int:
        return next(self._unused)

    def new_file_path(self, table_id: int, rowset_id: int) -> Path:
        path = self.paths.data_file(FileId(table_id, self._incarnation, rowset_id))
        disk.make_folder(path.parent)
        return path


def stage_remotely(
    home: Home,
    job: Job,
    stage: Callable[[Allotment, Job], tuple[Files, Outcome]],
    owner_ids: Sequence[int],
    staged: list[Path],
) -> Outcome:
    """Each attempt has ids of its own, so that one which is only thought lost can overwrite nothing."""
    assert job.dispatcher is not None
    allotments: list[Allotment] = []
    kept: list[Path] = []

    def allot() -> Allotment:
        allotments.append(Allotment(home))
        return allotments[-1]

    try:
        files, outcome = job.dispatcher.anywhere(job, stage, allot)
        for owner_id, rowset in files:
            path = home.paths.data_file(FileId(owner_id, home.snapshot().state.incarnation, rowset.id))
            if not path.is_file() or path.stat().st_size != rowset.file_bytes:
                raise InputError(f"A backend wrote {path}, which is not here. All must share {home.paths.data}.")
            kept.append(path)
        staged += kept
        return outcome
    finally:
        if len(allotments) > 1 or not kept:
            for path in (path for each in owner_ids for path in home.paths.data.glob(f"{each}/*.parquet")):
                with suppress(ValueError):
                    if path not in kept and any(int(path.stem[17:]) in each.ids for each in allotments):
                        path.unlink(missing_ok=True)
