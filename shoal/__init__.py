"""Shoal: a crash-safe catalog, and A/B metrics on tables colocated by user."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from shoal.catalog.column_type import ColumnType
from shoal.catalog.edits import CommitLoad as Load
from shoal.catalog.edits import Rowset
from shoal.catalog.expiry import Retention
from shoal.catalog.schema import Column, Schema
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Counts, Dropped, Group, Partition, Receipt, Status, Table, Transaction
from shoal.editlog.errors import (
    AccessError,
    AlreadyExistsError,
    BusyError,
    CancelledError,
    ConflictError,
    DamageError,
    DiskError,
    FormatVersionError,
    InputError,
    LabelError,
    LockedError,
    NotFoundError,
    OutcomeUnknownError,
    ShoalError,
    TransactionAbortedError,
    TransactionExpiredError,
    UnavailableError,
)
from shoal.recovery.checkpointer import CheckpointPolicy
from shoal.recovery.home import Home as Catalog

if TYPE_CHECKING:
    from shoal.api.ab import ab, check, power
    from shoal.api.client import Connection, connect
    from shoal.api.database import Database
    from shoal.experiments.assignment.assign import assign
    from shoal.experiments.report.result import ABResult
    from shoal.ingest.options import LoadReceipt
    from shoal.storage.erasure.plan import Erasure

__all__ = [
    "ABResult",
    "AccessError",
    "AlreadyExistsError",
    "BusyError",
    "CancelledError",
    "Catalog",
    "CheckpointPolicy",
    "Column",
    "ColumnType",
    "ConflictError",
    "Connection",
    "Counts",
    "DamageError",
    "Database",
    "DiskError",
    "Dropped",
    "Erasure",
    "FormatVersionError",
    "Group",
    "InputError",
    "LabelError",
    "Load",
    "LoadReceipt",
    "LockedError",
    "NotFoundError",
    "OutcomeUnknownError",
    "Partition",
    "Receipt",
    "Retention",
    "Rowset",
    "Schema",
    "ShoalError",
    "Snapshot",
    "Status",
    "Table",
    "Transaction",
    "TransactionAbortedError",
    "TransactionExpiredError",
    "UnavailableError",
    "ab",
    "assign",
    "check",
    "connect",
    "open",
    "open_catalog",
    "power",
]

# The engine is imported on first use, so that the catalog alone needs no pyarrow, numba or DuckDB.
_ENGINE_MODULES = {
    "ABResult": "shoal.experiments.report.result",
    "Connection": "shoal.api.client",
    "connect": "shoal.api.client",
    "Database": "shoal.api.database",
    "Erasure": "shoal.storage.erasure.plan",
    "LoadReceipt": "shoal.ingest.options",
    "ab": "shoal.api.ab",
    "check": "shoal.api.ab",
    "power": "shoal.api.ab",
    "assign": "shoal.experiments.assignment.assign",
}


def __getattr__(name: str) -> Any:
    if name not in _ENGINE_MODULES:
        raise AttributeError(f"module 'shoal' has no attribute {name!r}")
    return getattr(import_module(_ENGINE_MODULES[name]), name)


open_catalog = Catalog


def open(
    home: str | os.PathLike[str],
    *,
    read_only: bool = False,
    threads: int | None = None,
    cache_bytes: int | None = None,
    retention: Retention | None = None,
    checkpoints: CheckpointPolicy | None = None,
    scheduler: str | os.PathLike[str] | None = None,
    zookeeper: str | None = None,
) -> "Database":
    """Open a home, and create it if there is none. One process may write; any number may read beside it.

    With `scheduler`, work runs on that Dask cluster. With `zookeeper`, tasks take their locks there.
    """
    from shoal.api.database import Database

    catalog = Catalog(home, read_only=read_only, retention=retention, checkpoints=checkpoints)
    if zookeeper is not None:
        catalog.lock_in(zookeeper)
    return Database(catalog, threads=threads, cache_bytes=cache_bytes, scheduler=scheduler)
