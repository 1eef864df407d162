"""How much memory each message of an Arrow stream will take. pyarrow inflates a whole batch before it can be measured.

A message is a length, a header and a body. The header is a FlatBuffers table, laid out as in Arrow's Message.fbs.
"""

import struct
from collections.abc import Iterator
from typing import IO

import pyarrow as pa

_CONTINUATION = b"\xff" * 4
_MAX_HEADER_BYTES = _PIECE_BYTES = 16 << 20
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3


def _number(content: bytes, form: str, at: int | None) -> int:
    """A field that is left out is 0."""
    return 0 if at is None else int(struct.unpack_from("<" + form, content, at)[0])


def _field(header: bytes, table: int, index: int) -> int | None:
    """Where a field of a table is."""
    offsets = table - _number(header, "i", table)
    has_room = 4 + 2 * index < _number(header, "H", offsets)
    offset = _number(header, "H", offsets + 4 + 2 * index) if has_room else 0
    return table + offset if offset else None


def _referred(header: bytes, table: int, index: int) -> int:
    """Where the table or the vector is that a field refers to."""
    at = _field(header, table, index)
    if at is None:
        raise pa.ArrowInvalid("A message's header lacks a field")
    return at + _number(header, "I", at)


def _compressed_offsets(header: bytes, message: int) -> list[int]:
    """Where in the body each compressed buffer is. It starts with its inflated length."""
    kind = _number(header, "B", _field(header, message, 1))
    if kind not in (_DICTIONARY_BATCH, _RECORD_BATCH):
        return []
    batch = _referred(header, message, 2)
    if kind == _DICTIONARY_BATCH:
        batch = _referred(header, batch, 1)
    if _field(header, batch, 3) is None:
        return []
    vector = _referred(header, batch, 2)
    buffers = struct.iter_unpack("<qq", header[vector + 4 : vector + 4 + 16 * _number(header, "I", vector)])
    return sorted(offset for offset, length in buffers if length)


def _skip(stream: IO[bytes], size_bytes: int) -> None:
    if size_bytes < 0:
        raise pa.ArrowInvalid("A message's buffers overlap")
    while size_bytes and (piece := stream.read(min(size_bytes, _PIECE_BYTES))):
        size_bytes -= len(piece)


def _read_body(stream: IO[bytes], header: bytes) -> tuple[int, int]:
    message = _number(header, "I", 0)
    body_bytes, inflated_bytes, done = _number(header, "q", _field(header, message, 3)), 0, 0
    for offset in _compressed_offsets(header, message):
        _skip(stream, offset - done)
        inflated_bytes += max(_number(stream.read(8), "q", 0), 0)
        done = offset + 8
    _skip(stream, body_bytes - done)
    return body_bytes, inflated_bytes


def message_sizes(stream: IO[bytes]) -> Iterator[tuple[int, int]]:
    """For each message of these streams, end to end: its body's bytes, and what its compressed buffers inflate to."""
    while start := stream.read(4):
        length = int.from_bytes(stream.read(4) if start == _CONTINUATION else start, "little")
        if length > _MAX_HEADER_BYTES:
            raise pa.ArrowInvalid("It is not an Arrow stream")
        try:
            if header := stream.read(length):
                yield _read_body(stream, header)
        except struct.error:
            raise pa.ArrowInvalid("A message is cut short") from None
