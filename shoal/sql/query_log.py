"""A home's latest statements. Slow ones have a log of their own, so that many quick ones cannot push them out."""

from collections.abc import Mapping
from itertools import chain
from typing import NotRequired, TypedDict

import pyarrow as pa

from shoal.auth.users import OWNER, User
from shoal.editlog.errors import CancelledError, UnavailableError, public_kind
from shoal.recovery.paths import HomePaths
from shoal.storage import work_log

SLOW_MS = 500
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


class Insertion(TypedDict):
    table: str
    label: str | None
    rows: int
    is_duplicate: bool
    cause: NotRequired[str]  # why it failed, without any value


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
    # These are not columns either.
    phases_ms: NotRequired[dict[str, float]]  # where its time went
    profile: NotRequired[list[str]]  # of a query on a server: the lines of its plan, with what each step took
    load: NotRequired[Insertion]


def new_entry(work_id: str, time_us: int, user: User | None, database: str, kind: str, text: str) -> Entry:
    return {
        "time": time_us,
        "id": work_id,
        "user": user.name if user else None,
        "tenure": user.tenure if user else "",
        "db": database,
        "kind": kind,
        "stmt": text[:MAX_STATEMENT_CHARACTERS],
        "return_rows": 0,
        "scan_rows": 0,
        "query_time_ms": 0,
    }


def note_error(entry: Entry, error: BaseException) -> str:
    """Notes the kind of an error. Returns its message, which may quote a row and so is not for the log."""
    message = str(error).partition("\n")[0][:500]
    kind = public_kind(error) or type(error).__name__
    entry["error"] = (isinstance(error, CancelledError | UnavailableError) and message) or kind
    return message


def note_time(entry: Entry, seconds: float, phases: Mapping[str, float]) -> None:
    """All the time that is in none of these phases was spent running."""
    every = {**phases, "running": max(seconds - sum(phases.values()), 0)}
    entry["query_time_ms"] = round(seconds * 1000, 3)
    entry["phases_ms"] = {name: round(each * 1000, 3) for name, each in every.items()}


def append(paths: HomePaths, entry: Entry) -> None:
    work_log.append(paths, paths.slow_query_log if entry["query_time_ms"] >= SLOW_MS else paths.query_log, entry)


def entries(paths: HomePaths, user: User = OWNER, having: str = "") -> list[Entry]:
    """Those that this user may see, in the order in which they began. Lines that lack `having` are passed over."""
    texts = having, user.mark_of_work
    every = chain(work_log.read(paths.slow_query_log, *texts), work_log.read(paths.query_log, *texts))
    visible = (each for each in every if user.sees_work_of(each["user"], each.get("tenure", "")))
    return sorted(visible, key=lambda each: each["time"])


def read(paths: HomePaths, user: User = OWNER) -> pa.Table:
    return pa.Table.from_pylist(entries(paths, user), SCHEMA)


def queries(paths: HomePaths) -> list[tuple[str, str]]:
    """The default database and the text of each query that succeeded."""
    return [(each["db"], each["stmt"]) for each in entries(paths) if each["kind"] == "Query" and "error" not in each]
