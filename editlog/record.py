"""A record is a msgpack value. Its checksum also covers its position and its home, so it cannot be misplaced."""

import zlib
from typing import Any, NamedTuple

import msgpack

from shoal.editlog.errors import FormatVersionError, InputError

FORMAT_VERSION = 2
MAX_RECORD_BYTES = 256 << 20
_CHECKSUM_BYTES = 4


class Record(NamedTuple):
    position: int  # counts from 1, without holes
    payload: bytes


def encode_any(value: object) -> bytes:
    payload: bytes = msgpack.packb(value)
    return payload


def encode(value: object) -> bytes:
    payload = encode_any(value)
    if len(payload) > MAX_RECORD_BYTES:
        raise InputError(f"One commit may hold {MAX_RECORD_BYTES >> 20} MB of metadata. Split it into smaller ones.")
    return payload


def decode(payload: bytes) -> Any:
    return msgpack.unpackb(payload, use_list=False)


def seal(payload: bytes, context: bytes = b"") -> bytes:
    """Put a checksum in front. `context` is checksummed but not stored."""
    return zlib.crc32(payload, zlib.crc32(context)).to_bytes(_CHECKSUM_BYTES, "little") + payload


def unseal(sealed: bytes, context: bytes = b"") -> bytes | None:
    """The payload, or None if the bytes or their context are not those that were sealed."""
    payload = sealed[_CHECKSUM_BYTES:]
    checksum = int.from_bytes(sealed[:_CHECKSUM_BYTES], "little")
    return payload if payload and zlib.crc32(payload, zlib.crc32(context)) == checksum else None


def require_version(found: int, newest: int, where: object) -> None:
    if found > newest:
        raise FormatVersionError(f"{where} has format {found}, and this Shoal reads up to {newest}. Upgrade Shoal.")
