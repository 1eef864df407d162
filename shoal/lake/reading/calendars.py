"""Hive and old Spark count early days by the Julian calendar, and early times by other offsets. These are refused."""

from collections.abc import Iterable, Iterator
from datetime import date
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shoal.editlog.errors import NotSupportedError
from shoal.lake.columns import id_of, leaves

_FIRST_DAY, _FIRST_YEAR = date(1582, 10, 15), 1900  # from which the calendars agree: on dates, and on times


def is_hybrid_parquet(metadata: pq.FileMetaData) -> bool:
    given = metadata.metadata or {}
    if (version := given.get(b"org.apache.spark.version")) is not None:
        return version.startswith(b"2.") or any(key.startswith(b"org.apache.spark.legacy") for key in given)
    return given.get(b"writer.date.proleptic") != b"true" and " hive_schema {" in str(metadata.schema)[:200]


def is_hybrid_orc(file: Any) -> bool:
    """Of the writers in Java, Iceberg's is known by its ids."""
    return file.writer == "ORC_JAVA" and not any(map(id_of, file.schema))


def _has_early_values(values: pa.Array) -> bool:
    kind = values.type
    if not any(map(pa.types.is_temporal, leaves(kind))):
        return False
    if pa.types.is_nested(kind):
        return any(map(_has_early_values, values.flatten() if pa.types.is_struct(kind) else [values.values]))
    if pa.types.is_timestamp(kind):
        return bool(pc.less(pc.year(pc.min(values)), _FIRST_YEAR).as_py())
    return pa.types.is_date(kind) and bool(pc.less(pc.min(values), _FIRST_DAY).as_py())


def without_early_values(batches: Iterable[pa.RecordBatch], location: str) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        for name, values in zip(batch.schema.names, batch.columns, strict=True):
            if _has_early_values(values):
                raise NotSupportedError(
                    f"Dates before {_FIRST_DAY} and times before {_FIRST_YEAR} in Hive's calendar are not supported, "
                    f"and column {name} of {location} has them. Write it again as Parquet, with Spark 3 or later."
                )
        yield batch
