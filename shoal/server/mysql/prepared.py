"""A prepared statement, and reading the values that it is executed with. They are bound as values, never as SQL."""

import io
import struct
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Any

from mysql_mimic.types import ColumnType, read_str_len

from shoal.editlog.errors import InputError

_FIXED = {
    ColumnType.TINY: "b",
    ColumnType.SHORT: "h",
    ColumnType.YEAR: "h",
    ColumnType.LONG: "i",
    ColumnType.INT24: "i",
    ColumnType.LONGLONG: "q",
    ColumnType.FLOAT: "f",
    ColumnType.DOUBLE: "d",
}
_UNSIGNED = 0x80


def _read_value(source: io.BytesIO, kind: int, flags: int) -> Any:
    if code := _FIXED.get(kind):
        form = struct.Struct("<" + (code.upper() if flags & _UNSIGNED and code not in "fd" else code))
        return form.unpack(source.read(form.size))[0]
    content: bytes = b"" if kind == ColumnType.NULL else read_str_len(source)
    if kind in (ColumnType.DATE, ColumnType.DATETIME, ColumnType.TIMESTAMP):
        moment = datetime(*struct.unpack("<H5BI", content.ljust(11, b"\0")))
        return moment.date() if kind == ColumnType.DATE else moment
    if kind == ColumnType.TIME:
        is_negative, days, hours, minutes, seconds, _ = struct.unpack("<BI3BI", content.ljust(12, b"\0"))
        sign = "-" if is_negative else ""
        return f"{sign}{24 * days + hours:02}:{minutes:02}:{seconds:02}"
    if kind in (ColumnType.DECIMAL, ColumnType.NEWDECIMAL):
        return Decimal(content.decode())
    return None if kind == ColumnType.NULL else content.decode()


@dataclass
class Prepared:
    sql: str
    count: int
    kinds: bytes = b""  # a client sends them again only if they change
    long_values: dict[int, bytearray] = field(default_factory=dict)

    @property
    def size_bytes(self) -> int:
        return len(self.sql) + sum(map(len, self.long_values.values()))

    def read_parameters(self, payload: bytes) -> list[Any]:
        """`payload` follows the statement's id, its flags and a count of iterations."""
        source = io.BytesIO(payload)
        values = list[Any]()
        long_values = self.long_values
        self.long_values = {}
        try:
            nulls = int.from_bytes(source.read((self.count + 7) // 8), "little")
            if source.read(1) == b"\1":
                self.kinds = source.read(2 * self.count)
            for at in range(self.count):
                if at in long_values or nulls >> at & 1:
                    values.append(long_values[at].decode() if at in long_values else None)
                else:
                    values.append(_read_value(source, *self.kinds[2 * at : 2 * at + 2]))
        except (ValueError, TypeError, ArithmeticError, struct.error):
            raise InputError(
                f"Parameter {len(values) + 1} cannot be read. Send text as UTF-8, and only real dates."
            ) from None
        return values
