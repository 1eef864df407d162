"""Bitmaps as Doris serialises them, for bitmap_to_base64 and bitmap_from_base64."""

import array
from typing import Any

import numpy as np
from pyroaring import BitMap, BitMap64

_EMPTY, _ONE_32, _ROARING, _ONE_64, _ROARING_64, _FEW, _MANY = 0, 1, 2, 3, 4, 5, 10


def _varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([each | 0x80 for each in groups[:-1]] + groups[-1:])


def to_doris(bitmap: Any) -> bytes:
    if not bitmap:
        return bytes([_EMPTY])
    is_narrow = bitmap.max() < 2**32
    if len(bitmap) == 1:
        return bytes([_ONE_32 if is_narrow else _ONE_64]) + int(bitmap.max()).to_bytes(4 if is_narrow else 8, "little")
    portable: bytes = bitmap.serialize()  # a 64-bit count, then each high half with a 32-bit bitmap
    if is_narrow:
        return bytes([_ROARING]) + portable[12:]
    return bytes([_ROARING_64]) + _varint(int.from_bytes(portable[:8], "little")) + portable[8:]


def from_doris(content: bytes) -> Any:
    """Reads a bitmap in Doris's format, and raises ValueError for anything else."""
    kind, rest = content[0] if content else None, content[1:]
    if kind == _ROARING_64:
        length = next((at for at, byte in enumerate(rest[:5], 1) if byte < 0x80), 0)
        count = sum((byte & 0x7F) << 7 * at for at, byte in enumerate(rest[:length]))
        return BitMap64.deserialize(count.to_bytes(8, "little") + rest[length:])
    if kind == _ROARING:
        ids = np.array(BitMap.deserialize(rest).to_array())
    elif kind in (_EMPTY, _ONE_32, _ONE_64, _FEW, _MANY):
        ids = np.frombuffer(rest[{_FEW: 1, _MANY: 4}.get(kind, 0) :], "<u4" if kind == _ONE_32 else "<u8")
    else:
        raise ValueError(kind)
    return BitMap64(array.array("Q", ids.astype(np.uint64).tobytes()))
