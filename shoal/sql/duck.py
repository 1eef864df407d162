"""A pool of DuckDB instances that can see nothing but the Arrow tables that they are handed."""

import queue
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import pyarrow as pa

from editlog.errors import InputError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# The checked expression tree is the boundary. These settings are a second fence.
_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "threads": 1,  # fragments already run one to a core
    "memory_limit": "2GB",
    "temp_directory": "",
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
_LATER_SETTINGS = """
    SET TimeZone = 'UTC'; SET error_on_division_by_zero = false;
    SET enable_external_access = false; SET lock_configuration = true
"""
_idle: "queue.SimpleQueue[DuckDBPyConnection]" = queue.SimpleQueue()


@contextmanager
def _connection() -> Iterator["DuckDBPyConnection"]:
    import duckdb

    try:
        connection = _idle.get_nowait()
    except queue.Empty:
        connection = duckdb.connect(config=_SETTINGS)
        connection.execute(_LATER_SETTINGS)
    try:
        yield connection
    finally:
        _idle.put(connection)


def query(sql: str, rows: pa.Table, what: str) -> pa.Table:
    """Run a SELECT over one table, which it calls `input`. `what` names the user's part in it, for errors."""
    import duckdb

    with _connection() as connection:
        connection.register("input", rows)
        try:
            return connection.sql(sql).to_arrow_table()
        except duckdb.Error as error:
            reason = re.sub(r"^[\w ]+ Error: ", "", str(error).splitlines()[0])
            raise InputError(f"Cannot evaluate {what}: {reason}") from error
        finally:
            connection.unregister("input")


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
