"""A home's latest statements, in two files of bounded size. Any process may add to it, and none depends on it."""

import json
import os
from contextlib import suppress
from typing import NotRequired, TypedDict

import pyarrow as pa
import pyarrow.compute as pc

from shoal.auth.users import OWNER, User
from shoal.recovery.paths import HomePaths

FORMAT_VERSION = 1
MAX_FILE_BYTES = 8 << 20
MAX_STATEMENT_CHARACTERS = 10_000
SCHEMA = pa.schema(
    {
        "time": pa.timestamp("us"),
        "id": pa.string(),
        "user": pa.string(),
        "db": pa.string(),
        "kind": pa.string(),
        "stmt": pa.string(),
        "query_time_ms": pa.float64(),
        "scan_rows": pa.int64(),
        "return_rows": pa.int64(),
        "error": pa.string(),
    }
)


class Entry(TypedDict):
    """One statement. Its fields are the columns of SCHEMA."""

    time: int  # when it began, in microseconds since 1970
    id: str
    user: str | None  # None in a process that opened the home itself, and so had no login
    tenure: str  # the user's. This one is not a column.
    db: str
    kind: str
    stmt: str
    query_time_ms: float
    scan_rows: int
    return_rows: int
    error: NotRequired[str]


def append(paths: HomePaths, entry: Entry) -> None:
    """The line goes out in one write, in append mode, so that lines of different processes do not mix."""
    older, newer = paths.query_logs
    line = json.dumps({"format": FORMAT_VERSION, **entry, "stmt": entry["stmt"][:MAX_STATEMENT_CHARACTERS]})
    with suppress(OSError):  # it is as private as the catalog is
        descriptor = os.open(newer, os.O_WRONLY | os.O_APPEND | os.O_CREAT, paths.meta.stat().st_mode & 0o666)
        try:
            os.write(descriptor, f"\n{line}".encode())  # the break comes first, to end a line that was torn
            if newer.stat().st_size > MAX_FILE_BYTES:
                newer.replace(older)
        finally:
            os.close(descriptor)


def read(paths: HomePaths, user: User = OWNER) -> pa.Table:
    """The entries that this user may see."""
    entries = []
    for path in paths.query_logs:
        with suppress(OSError):
            for line in path.read_bytes().splitlines():
                with suppress(ValueError):
                    entries.append(json.loads(line))
    entries = [each for each in entries if each.get("format") == FORMAT_VERSION]
    return pa.Table.from_pylist([e for e in entries if user.sees_work_of(e["user"], e.get("tenure", ""))], SCHEMA)


def queries(paths: HomePaths) -> list[tuple[str, str]]:
    """The default database and the text of each query that succeeded."""
    entries = read(paths).filter((pc.field("kind") == "Query") & pc.field("error").is_null())
    return list(zip(entries["db"].to_pylist(), entries["stmt"].to_pylist(), strict=True))
