"""Power loss. A kill leaves the page cache, so it tests no sync; this keeps only what a sync has made durable.

The simulation sees every sync that Shoal itself makes. It does not see inside LMDB: it takes a commit that has
returned as durable, and tears the data pages of one that has not while leaving its meta pages old. So it tests
Shoal's ordering and LMDB's copy on write, and takes on trust that LMDB syncs its pages before it switches to them.
"""

import mmap
import os
import random
import shutil
import stat
from collections.abc import Iterator
from contextlib import closing
from itertools import count
from pathlib import Path

from shoal.drills.harness import DrillStage, Start, Trial, is_immutable
from shoal.drills.workload import Workload
from shoal.editlog import failpoints, segment

_SECTOR_BYTES = 512
_CUT_COUNTS = (40, 10)  # The power is cut this often while at work, and in the first start.

Inode = int


class SimulatedDisk:
    """Follows a real folder, and knows for each file and folder in it what its last sync covered."""

    def __init__(self, home: Path, original: Path | None) -> None:
        """`home` is a fresh copy of `original`, all of which counts as durable."""
        self._unchanging: dict[Inode, Path] = {}
        if original:
            for path in original.rglob("*"):
                if path.is_file() and is_immutable(path.relative_to(original)):
                    self._unchanging[path.stat().st_ino] = path
        # Holding an inode open keeps its content readable after a delete, and its number from being used again.
        self._handles: dict[Inode, int] = {}
        self._folders: dict[Inode, dict[str, Inode]] = {}
        self._contents: dict[Inode, bytes] = {}
        self._root = self._hold(home.parent)
        for path in (home.parent, *home.parent.rglob("*")):
            if not _is_lock_file(path.name):
                self.note_synced(path)

    def close(self) -> None:
        for handle in self._handles.values():
            os.close(handle)

    def note_synced(self, path: Path) -> None:
        inode = self._hold(path)
        if inode in self._folders:
            self._folders[inode] = self._entries(inode)
        elif inode not in self._unchanging:
            self._contents[inode] = self._read(inode)

    def write_survivor(self, target: Path, rng: random.Random | None, inode: Inode | None = None) -> None:
        """What a restart would find. Without `rng` all unsynced writes are gone; with it some stay, whole or torn."""
        inode = self._root if inode is None else inode
        if inode in self._unchanging:
            os.link(self._unchanging[inode], target)
        elif inode in self._folders:
            target.mkdir(exist_ok=True)
            synced = self._folders[inode]
            current = self._entries(inode)
            for name in sorted(synced.keys() | current.keys()):
                if child := (current if rng and rng.random() < 0.5 else synced).get(name):
                    self.write_survivor(target / name, rng, child)
        else:
            synced_bytes = self._contents.get(inode, b"")
            is_lmdb = segment.SUFFIX in target.suffixes
            target.write_bytes(_torn(synced_bytes, self._read(inode), rng, is_lmdb=is_lmdb) if rng else synced_bytes)

    def _hold(self, path: Path | str, folder: int | None = None) -> Inode:
        status = os.stat(path, dir_fd=folder)
        if status.st_ino not in self._handles and status.st_ino not in self._unchanging:
            self._handles[status.st_ino] = os.open(path, os.O_RDONLY, dir_fd=folder)
            if stat.S_ISDIR(status.st_mode):
                self._folders[status.st_ino] = {}
        return status.st_ino

    def _entries(self, inode: Inode) -> dict[str, Inode]:
        folder = self._handles[inode]
        return {name: self._hold(name, folder) for name in os.listdir(folder) if not _is_lock_file(name)}  # noqa: PTH208

    def _read(self, inode: Inode) -> bytes:
        return os.pread(self._handles[inode], os.fstat(self._handles[inode]).st_size, 0)


def _is_lock_file(name: str) -> bool:
    """Whether a file is a lock file. Closing any handle on one of LMDB's would drop this process's locks on it."""
    return name.endswith("-lock")


def _torn(old: bytes, new: bytes, rng: random.Random, *, is_lmdb: bool) -> bytes:
    if old == new:
        return old
    kept_bytes = 2 * mmap.PAGESIZE if is_lmdb and old else 0
    size = rng.choice([len(old), len(new), rng.randint(*sorted((len(old), len(new))))])
    old, new = old.ljust(size, b"\0"), new.ljust(size, b"\0")
    sectors = [
        (old if at < kept_bytes else rng.choice([old, new]))[at : at + _SECTOR_BYTES]
        for at in range(0, size, _SECTOR_BYTES)
    ]
    return b"".join(sectors)[:size]


def _cut_power(stage: DrillStage, start: Start, cut_count: int, rng: random.Random) -> Iterator[Trial]:
    """Runs the steps once. At each chosen moment the disk's surviving content is written aside, to be checked."""
    moment_count = len(stage.trace(start))
    chosen = set(rng.sample(range(moment_count), min(cut_count, moment_count)))
    moments = count()
    survivors: list[tuple[str, Path, int]] = []
    acknowledged = [start.steps.start]
    with stage.copy_of(start) as path, closing(SimulatedDisk(path, start.path)) as simulated:

        def handler(name: str, file: Path | None) -> None:
            if (moment := next(moments)) in chosen:
                survivor, is_torn = stage.copy(None), rng.random() < 0.5
                simulated.write_survivor(survivor.parent, rng if is_torn else None)
                fault = f"power cut at {name}, moment {moment}, unsynced writes {'torn' if is_torn else 'dropped'}"
                survivors.append((fault, survivor, acknowledged[-1]))
            if name == "disk.synced" and file is not None:
                simulated.note_synced(file)

        with failpoints.intercept(handler), closing(Workload(path)) as victim:
            victim.run(start.steps, acknowledged.append)
    for fault, survivor, done in survivors:
        yield stage.check(fault, survivor, start, done)
        shutil.rmtree(survivor.parent)


def lose_power(stage: DrillStage, rng: random.Random) -> Iterator[Trial]:
    for start, cut_count in zip((stage.running, stage.first), _CUT_COUNTS, strict=True):
        yield from _cut_power(stage, start, cut_count, rng)
