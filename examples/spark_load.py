"""Loads a Spark DataFrame exactly once, whatever Spark retries or runs speculatively."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark import TaskContext

import shoal


def load_partition(url: str, password: str, table: str, job: str, rows: Iterable[Any]) -> None:
    """Every attempt has a label of its own. The attempts at one partition share a task key."""
    task = TaskContext.get()
    if records := [row.asDict() for row in rows]:
        shoal.connect(url, password=password).load(
            table, pa.Table.from_pylist(records), task_key=f"{job}-{task.partitionId()}"
        )


def load(frame: Any, url: str, password: str, table: str, job: str) -> None:
    """`job` names this piece of work, such as events-2026-01-31. A rerun must partition its rows the same way."""
    frame.foreachPartition(partial(load_partition, url, password, table, job))
