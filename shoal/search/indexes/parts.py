"""An index is stored as parts, each with a checksum, so that a search reads and checks only those that it needs."""

import zlib
from collections.abc import Sequence
from typing import Any, Protocol

import pyarrow as pa

Part = tuple[int, int, int]  # an offset, a number of bytes, and their CRC-32

_COMPRESSED = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", 1), use_threads=False)
_SERIAL = pa.ipc.IpcReadOptions(use_threads=False)


class IndexBytes(Protocol):
    """Wherever some indexes are kept. It is also the key of what is remembered of them."""

    def __hash__(self) -> int: ...

    def read(self, parts: Sequence[Part], index_name: str) -> bytes:
        """Returns the parts side by side, once they are checked."""


def write_part(sink: pa.NativeFile, content: Any) -> Part:
    offset = sink.tell()
    return offset, sink.write(content), zlib.crc32(content)


def write_arrays(sink: pa.NativeFile, *arrays: Any) -> Part:
    rows = pa.record_batch(list(arrays), [""] * len(arrays))
    buffer = pa.BufferOutputStream()
    with pa.ipc.new_stream(buffer, rows.schema, options=_COMPRESSED) as writer:
        writer.write_batch(rows)
    return write_part(sink, buffer.getvalue())


def read_arrays(source: IndexBytes, part: Part, index_name: str) -> list[pa.Array]:
    arrays: list[pa.Array] = (
        pa.ipc.open_stream(source.read([part], index_name), options=_SERIAL).read_next_batch().columns
    )
    return arrays
