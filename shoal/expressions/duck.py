"""Pools of DuckDB instances that can see nothing but a home's table files, and the Arrow data that they are handed."""

import os
import re
import shutil
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from editlog.errors import InputError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_SPILL_PREFIX = "shoal-spill-"
_MEMORY_SHARE = 0.5  # of the machine's, for an instance with all its cores
# The checked tree is the boundary. These settings are a second fence.
_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
_LATER_SETTINGS = """
    SET TimeZone = 'UTC'; SET error_on_division_by_zero = false; SET enable_external_file_cache = false;
    SET enable_progress_bar = true; SET enable_progress_bar_print = false;
    SET enable_external_access = false; SET lock_configuration = true
"""


class Pool:
    """Starting an instance takes longer than a small query. What does not fit in memory spills under `folder`."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._idle: dict[int, list[DuckDBPyConnection]] = defaultdict(list)

    @contextmanager
    def connection(self, threads: int = 1) -> Iterator["DuckDBPyConnection"]:
        with self._lock:
            connection = self._idle[threads].pop() if self._idle[threads] else None
        connection = connection or self._connect(threads)
        try:
            yield connection
        finally:
            with self._lock:
                self._idle[threads].append(connection)

    def close(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, defaultdict(list)
        for connection in (each for connections in idle.values() for each in connections):
            connection.close()

    def _connect(self, threads: int) -> "DuckDBPyConnection":
        import duckdb

        spill = ""
        if self._folder is not None:
            for stale in self._folder.glob(f"{_SPILL_PREFIX}*"):  # left by a process that was killed
                if not Path("/proc", stale.name.split("-")[2]).exists() and Path("/proc/self").exists():
                    shutil.rmtree(stale, ignore_errors=True)
            spill = str(self._folder / f"{_SPILL_PREFIX}{os.getpid()}-{uuid.uuid4().hex[:8]}")
        machine_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        limit_bytes = max(machine_bytes * _MEMORY_SHARE * min(threads / (os.cpu_count() or 1), 1), 1e9)
        own = {"threads": threads, "memory_limit": f"{limit_bytes:.0f}B", "temp_directory": spill}
        connection = duckdb.connect(config=_SETTINGS | own)  # type: ignore[arg-type]
        if self._folder is not None:
            connection.execute(f"SET allowed_directories = [{literal(f'{self._folder}/data/')}]")
        connection.execute(_LATER_SETTINGS)
        return connection


_SHARED = Pool()


def reason(error: Exception) -> str:
    return re.sub(r"^([\w ]+ Error: )+", "", str(error).splitlines()[0])


def query(sql: str, rows: pa.Table | None, what: str) -> pa.Table:
    """Run a SELECT over one table, which it calls `input`. `what` names the user's part in it, for errors."""
    import duckdb

    with _SHARED.connection() as connection:
        if rows is not None:
            connection.register("input", rows)
        try:
            return connection.sql(sql).to_arrow_table()
        except duckdb.Error as error:
            raise InputError(f"Cannot evaluate {what}: {reason(error)}") from error
        finally:
            if rows is not None:
                connection.unregister("input")


@cache
def pure_functions() -> dict[str, bool]:
    """DuckDB's own that compute a value from their arguments alone, and whether each is an aggregate."""
    sql = """
        SELECT function_name, bool_or(function_type = 'aggregate') FROM duckdb_functions()
        WHERE function_type IN ('scalar', 'aggregate', 'macro', 'window') AND schema_name = 'main' GROUP BY 1
        HAVING bool_and(coalesce(stability, 'CONSISTENT') = 'CONSISTENT')
            AND NOT bool_or(regexp_matches(coalesce(macro_definition, ''), 'duckdb_|current_|pragma_|random'))
    """
    shunned = re.compile(r"current_|get_?(env|var|block)|duckdb|pg_|__|json_(de)?serialize|sleep|write_|stats|\W")
    names, flags = query(sql, None, "the list of functions").to_pydict().values()
    return {name: flag for name, flag in zip(names, flags, strict=True) if not shunned.match(name)}


def literal(text: str | None) -> str:
    return "NULL" if text is None else "'" + text.replace("'", "''") + "'"


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
