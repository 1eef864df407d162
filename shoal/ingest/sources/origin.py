"""What the file system says of a file, by which a later load can know it without reading it."""

import hashlib
import os
import time
from pathlib import Path
from typing import NamedTuple

_TICK_NS, _COARSE_TICK_NS = 10_000_000, 2_000_000_000  # how finely file systems keep times


def short_hash(*parts: object) -> int:
    """Hashes numbers and text to 64 bits, in the same way on every machine."""
    text = "\0".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(os.fsencode(text), digest_size=8).digest())


def is_settled(changed_ns: int) -> bool:
    """A file that was written within this tick of the clock could be written again, and keep its stamp."""
    return abs(time.time_ns() - changed_ns) > (_TICK_NS if changed_ns % 10**9 else _COARSE_TICK_NS)


class Origin(NamedTuple):
    """The first four are hashes. A client sends these for each file, since a server cannot see its disk."""

    name: int = 0  # of its path, which gzip does not change
    stamp: int = 0  # changes with every write to it
    inode: int = 0
    archive: int = 0  # the name of the zip that it is in
    size_bytes: int = 0
    modified_ns: int = 0
    changed_ns: int = 0

    @classmethod
    def of(cls, path: Path, folders: tuple[str, ...]) -> "Origin":
        real, status = os.path.realpath(path), path.stat()
        facts = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        name = short_hash(real.removesuffix(".gz"), *folders)
        return cls(name, short_hash(real, *folders, *facts), short_hash(status.st_dev, status.st_ino), 0, *facts)

    def of_sheet(self, sheet: str) -> "Origin":
        name, stamp, inode = (short_hash(each, sheet) for each in self[:3])
        return self._replace(name=name, stamp=stamp, inode=inode)

    def of_member(self, member: str) -> "Origin":
        """All members of an archive have its stamp."""
        return self._replace(
            name=short_hash(self.name, member), inode=short_hash(self.inode, member), archive=self.name
        )

    @property
    def lasting_stamp(self) -> int:
        return self.stamp if is_settled(self.changed_ns) else 0
