"""The head file: which home the log belongs to, and a position that it is known to have reached.

LMDB cannot tell that it has lost its last commit, or that its file was swapped, so those facts are kept outside it.
The file has two slots. The live one is overwritten after every append and is not synced: a lower bound needs no
second sync per commit. The settled one is written rarely and synced, and survives whatever tears the live one.
"""

import os
import struct
from pathlib import Path
from typing import NamedTuple

from shoal.editlog import disk, record
from shoal.editlog.errors import DamageError

_MAGIC = b"SHOALLOG"
_FIELDS = struct.Struct("<8sI16sQ")
_SLOT_BYTES = _FIELDS.size + 4
_SETTLED_OFFSET, _LIVE_OFFSET = 0, 4096  # in different disk blocks


class Head(NamedTuple):
    home_id: bytes
    position: int
    is_live: bool  # the live slot was readable, so no later commit has been acknowledged since this machine started


def _slot(home_id: bytes, position: int) -> bytes:
    return record.seal(_FIELDS.pack(_MAGIC, record.FORMAT_VERSION, home_id, position))


def create_head(path: Path, home_id: bytes, position: int) -> None:
    slot = _slot(home_id, position)
    disk.write_synced(path, slot.ljust(_LIVE_OFFSET, b"\0") + slot)


def read_head(path: Path) -> Head:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        content = b""
    heads = []
    for offset in (_SETTLED_OFFSET, _LIVE_OFFSET):
        fields = record.unseal(content[offset : offset + _SLOT_BYTES])
        if fields is not None and len(fields) == _FIELDS.size:
            _, version, home_id, position = _FIELDS.unpack(fields)
            record.require_version(version, record.FORMAT_VERSION, path)
            heads.append(Head(home_id, position, offset == _LIVE_OFFSET))
    if not heads:
        raise DamageError(f"{path} is missing or damaged, so the end of the log cannot be checked.")
    return max(heads)


class HeadWriter:
    def __init__(self, path: Path, home_id: bytes) -> None:
        self._path = path
        self._home_id = home_id
        self._descriptor = os.open(path, os.O_WRONLY)

    def advance(self, position: int) -> None:
        os.pwrite(self._descriptor, _slot(self._home_id, position), _LIVE_OFFSET)

    def settle(self, position: int) -> None:
        self.advance(position)
        disk.sync(self._path)  # one slot at a time, so that a power cut cannot tear both
        os.pwrite(self._descriptor, _slot(self._home_id, position), _SETTLED_OFFSET)
        disk.sync(self._path)

    def close(self) -> None:
        os.close(self._descriptor)
