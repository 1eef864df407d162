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
_WIDEST_OFFSET_SECONDS = 15 * 3600


def is_hybrid_parquet(metadata: pq.FileMetaData) -> bool:
    given = metadata.metadata or {}
    if (version := given.get(b"org.apache.spark.version")) is not None:
        return version.startswith(b"2.") or any(key.startswith(b"org.apache.spark.legacy") for key in given)
    return given.get(b"writer.date.proleptic") != b"true" and " hive_schema {" in str(metadata.schema)[:200]


def is_hybrid_orc(file: Any) -> bool:
    """Of the writers in Java, Iceberg's is known by its ids."""
    return file.writer == "ORC_JAVA" and not any(map(id_of, file.schema))


def _times_in(values: pa.Array) -> Iterator[pa.Array]:
    if pa.types.is_temporal(values.type):
        yield values
    elif any(map(pa.types.is_temporal, leaves(values.type))):
        for each in values.flatten() if pa.types.is_struct(values.type) else [values.values]:
            yield from _times_in(each)


def _is_early(values: pa.Array) -> bool:
    if pa.types.is_timestamp(values.type):
        return bool(pc.less(pc.year(pc.min(values)), _FIRST_YEAR).as_py())
    return pa.types.is_date(values.type) and bool(pc.less(pc.min(values), _FIRST_DAY).as_py())


def _has_fraction_near_1970(values: pa.Array) -> bool:
    """Java's ORC moves such a time by a second if it is before 1970 in UTC, and Arrow moves it back by local time."""
    if not pa.types.is_timestamp(values.type):
        return False
    nanoseconds = values.cast(pa.int64())
    near = nanoseconds.filter(pc.less(pc.abs(nanoseconds), _WIDEST_OFFSET_SECONDS * 10**9)).to_numpy()
    return bool((near % 10**9 >= 10**6).any())


def without_ambiguous_times(batches: Iterable[pa.RecordBatch], location: str) -> Iterator[pa.RecordBatch]:
    """For ORC that Java has written."""
    for batch in without_early_values(batches, location):
        for name, values in zip(batch.schema.names, batch.columns, strict=True):
            if any(map(_has_fraction_near_1970, _times_in(values))):
                raise NotSupportedError(
                    "Fractions of a second within hours of the start of 1970 are not supported in ORC, and column "
                    f"{name} of {location} has them. Write it again as Parquet."
                )
        yield batch


def without_early_values(batches: Iterable[pa.RecordBatch], location: str) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        for name, values in zip(batch.schema.names, batch.columns, strict=True):
            if any(map(_is_early, _times_in(values))):
                raise NotSupportedError(
                    f"Dates before {_FIRST_DAY} and times before {_FIRST_YEAR} in Hive's calendar are not supported, "
                    f"and column {name} of {location} has them. Write it again as Parquet, with Spark 3 or later."
                )
        yield batch
