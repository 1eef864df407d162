"""Finds records in segments that LMDB can no longer open. Only a salvage does this.

It looks for anything shaped like one of LMDB's leaf nodes, and believes what passes the record's own checksum.
"""

import mmap
import re
import struct
from collections.abc import Iterator
from pathlib import Path

from shoal.editlog import record
from shoal.editlog.segment import list_segments

# In LMDB 0.9 a node is its value's size, its flags, its key's size, the key, and then the value or its page number.
_NODE = struct.Struct("<IHH8s")
_FLAGS_AND_KEY_SIZE = re.compile(rb"(?=[\x00\x01]\x00\x08\x00\x00\x00)")
_ON_OWN_PAGES = 1
_PAGE_HEADER_BYTES = 16


def _nodes(path: Path) -> Iterator[tuple[bytes, bytes]]:
    content = path.read_bytes()
    for match in _FLAGS_AND_KEY_SIZE.finditer(content, 4):
        start = match.start() - 4 + _NODE.size
        if start <= len(content):
            size_bytes, flags, _, key = _NODE.unpack_from(content, match.start() - 4)
            if flags == _ON_OWN_PAGES:
                start = int.from_bytes(content[start : start + 8], "little") * mmap.PAGESIZE + _PAGE_HEADER_BYTES
            if start + size_bytes <= len(content):
                yield key, content[start : start + size_bytes]


def scavenge_home_id(folder: Path) -> bytes | None:
    for segment in list_segments(folder):
        for key, sealed in _nodes(segment.path):
            if not any(key) and (header := record.unseal(sealed)):
                return bytes(record.decode(header)["home"])
    return None


def scavenge_records(folder: Path, home_id: bytes) -> dict[int, bytes]:
    """Payloads by position. A position with two, as a write that failed can leave, is left out."""
    found: dict[int, set[bytes]] = {}
    for segment in list_segments(folder):
        for key, sealed in _nodes(segment.path):
            if payload := record.unseal(sealed, home_id + key):
                found.setdefault(int.from_bytes(key, "big"), set()).add(payload)
    return {position: payloads.pop() for position, payloads in found.items() if len(payloads) == 1}
