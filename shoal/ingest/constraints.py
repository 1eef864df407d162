"""Makes rows what a table's definition demands: defaults, generated and counted columns, NOT NULL and lengths."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.catalog.column_type import ColumnType
from shoal.catalog.schema import Column, Schema
from shoal.catalog.values import Table
from shoal.editlog.errors import InputError
from shoal.expressions import column_values
from shoal.expressions.functions.definition import Environment
from shoal.native.working_arrays import Mask
from shoal.search.indexes.definitions import VectorIndex, declared_indexes
from shoal.search.indexes.vectors import are_malformed
from shoal.storage.key_models import DELETE_SIGN
from shoal.storage.write.transaction import WriteTransaction
from shoal.types import arrow, dtypes
from shoal.types.defaults import default_values
from shoal.types.identifiers import find_column
from shoal.types.nested import lists
from shoal.types.time_zones import find_zone

NOW, TODAY = "CURRENT_TIMESTAMP", "CURRENT_DATE"


def is_optional(column: Column) -> bool:
    """Whether a file may leave the column out.

    A merely nullable column may not, since that is how a misspelled header would look.
    """
    return column.is_hidden or (column.default, column.generated, column.counts_from) != (None, None, None)


def needs_completing(schema: Schema) -> bool:
    is_plain = not any(is_optional(each) or each.type.storage or not each.is_nullable for each in schema.columns)
    return not is_plain or bool(_dimension_counts(schema))


def _dimension_counts(schema: Schema) -> dict[int, int]:
    """By the id of each column that has an ANN index."""
    return {each.column.id: each.dimension_count for each in declared_indexes(schema) if isinstance(each, VectorIndex)}


def _require_vectors(column: Column, vectors: pa.Array, count: int, reject: "Reject") -> None:
    has_other_length, has_bad_item = are_malformed(vectors, count)
    if has_other_length.any():
        reject(
            has_other_length,
            lambda row: (
                f"column {column.name}: the vector's length is {len(vectors[row])}, and its index takes {count}"
            ),
        )
    if (has_bad_item := has_bad_item & ~has_other_length).any():
        reject(has_bad_item, lambda row: f"column {column.name}: the vector has a NULL, a NaN or a number past 1e15")


def default_text(column: Column, now_ms: int, zone: str = "UTC") -> str | None:
    if not column.type.is_time or column.default not in (NOW, TODAY):
        return column.default
    now = datetime.fromtimestamp(now_ms / 1000, find_zone(zone)).replace(tzinfo=None)
    if column.default == TODAY or column.type == dtypes.DATE:
        return now.date().isoformat()
    return now.isoformat(" ", "seconds" if column.type.precision == 0 else "milliseconds")


def _is_checked(dtype: ColumnType) -> bool:
    """Whether converting a value does more than give it the type that it is stored as."""
    return dtype.is_json or dtype.is_address or dtype.is_nested


Reject = Callable[[NDArray[np.bool_], Callable[[int], str]], None]  # is told which rows are bad, and how to say why


class Constraints(Protocol):
    def complete(self, given: pa.RecordBatch, place: Callable[[int], str], reject: Reject) -> pa.RecordBatch: ...


class ConstraintChecker:
    def __init__(self, schema: Schema, now_ms: int, count_off: Callable[[int], int], zone: str = "UTC") -> None:
        """`count_off` reserves that many AUTO_INCREMENT values, and returns the first. `zone` is that of the clock."""
        self._schema, self.now_ms, self._count_off, self._zone = schema, now_ms, count_off, zone
        self._dimension_counts = _dimension_counts(schema)

    def complete(self, given: pa.RecordBatch, place: Callable[[int], str], reject: Reject) -> pa.RecordBatch:
        """`given` has some of the columns, under their names and with their types. `place` locates one of its rows."""
        columns = self._schema.columns
        arrays = dict(zip(given.schema.names, given.columns, strict=True))
        for column in columns:
            if column.generated is None:
                values = arrays[column.name] if column.name in arrays else self.default(column, len(given))
                if column.id in self._dimension_counts and DELETE_SIGN in arrays:  # A deletion needs no vector.
                    values = lists.nulled(values, arrow.as_mask(pc.not_equal(arrays[DELETE_SIGN], 0)))
                arrays[column.name] = self._fitted(column, self._counted(column, values), reject)
        for column in columns:
            if column.generated is not None:
                arrays[column.name] = self._fitted(column, self._generate(column, arrays, place), reject)
        self._require_values(columns, arrays, {}, reject)
        return pa.record_batch([arrays[column.name] for column in columns], [column.name for column in columns])

    def check_given(
        self,
        columns: Sequence[Column],
        given: Mapping[str, pa.Array],
        row_count: int,
        is_absent: Mapping[Column, Mask],
        reject: Reject,
    ) -> dict[str, pa.Array]:
        """For a partial update of these columns. Where a row has left one out, it may be NULL."""
        arrays = {}
        for column in columns:
            values = given[column.name] if column.name in given else self.default(column, row_count)
            arrays[column.name] = self._fitted(column, values, reject)
        to_be_counted = [
            each for each in columns if each.counts_from is not None and each.id not in self._schema.sort_by
        ]
        self._require_values([each for each in columns if each not in to_be_counted], arrays, is_absent, reject)
        return arrays

    def default(self, column: Column, row_count: int) -> pa.Array:
        return default_values(default_text(column, self.now_ms, self._zone), column.type, row_count)

    def _require_values(
        self,
        columns: Sequence[Column],
        arrays: Mapping[str, pa.Array],
        is_absent: Mapping[Column, Mask],
        reject: Reject,
    ) -> None:
        is_deleted = arrow.as_mask(pc.not_equal(arrays[DELETE_SIGN], 0)) if DELETE_SIGN in arrays else False
        for column in columns:
            if not column.is_nullable and arrays[column.name].null_count:
                is_excused = (is_deleted & (column.id not in self._schema.sort_by)) | is_absent.get(column, False)
                if (is_bad := arrow.as_mask(arrays[column.name].is_null()) & np.logical_not(is_excused)).any():
                    reject(is_bad, partial("column {} is NOT NULL. Give it a value".format, column.name))

    def _counted(self, column: Column, values: pa.Array) -> pa.Array:
        if column.counts_from is None or not values.null_count:
            return values
        fresh = np.arange(values.null_count) + self._count_off(values.null_count)
        if fresh[-1] >= 2 ** (values.type.bit_width - 1):
            raise InputError(f"Column {column.name} has counted past what {column.type} holds. Make it a BIGINT.")
        return pc.replace_with_mask(values, values.is_null(), pa.array(fresh, values.type))

    def _generate(self, column: Column, arrays: dict[str, pa.Array], place: Callable[[int], str]) -> pa.Array:
        assert column.generated is not None
        source = find_column(column.generated.strip("`").replace("``", "`"), list(arrays))
        if source and arrays[source].type == arrow.data_type(column.type) and not _is_checked(column.type):
            return arrays[source]
        # CREATE TABLE refuses one that reads the clock, but a table that has one must still take rows.
        environment = Environment(datetime.fromtimestamp(self.now_ms / 1000, UTC))
        return column_values.compute(column, pa.table(arrays), self._schema.columns, place, environment)

    def _fitted(self, column: Column, values: pa.Array, reject: Reject) -> pa.Array:
        def require(is_wrong: pa.Array, problem: str) -> None:
            if is_wrong.true_count:
                texts = values.cast(pa.string())
                reject(
                    arrow.as_mask(is_wrong),
                    lambda row: f"column {column.name}: {str(texts[row])[:80]!r} {problem}",
                )

        dtype = column.type
        if dtype.length is not None:
            too_long = pc.greater(pc.binary_length(values), dtype.length)
            require(too_long, f"has more bytes than {dtype} holds. Shorten it, or widen the column")
        elif dtype.is_time:
            values = column_values.rounded_times(values, dtype)
            require(
                pa.array(column_values.are_outside_calendar(values)), "is not within the years 0 to 9999. Correct it"
            )
        elif dtype.is_array and (count := self._dimension_counts.get(column.id)):
            _require_vectors(column, values, count, reject)
        if dtype.is_integer and dtype.storage:  # a sum, which is stored wider
            bound = 2 ** (arrow.data_type(dtype._replace(storage=None)).bit_width - 1)
            require(pc.or_(pc.less(values, -bound), pc.greater_equal(values, bound)), f"does not fit {dtype}")
        return values


def constraints_in(transaction: WriteTransaction, table: Table, zone: str = "UTC") -> ConstraintChecker:
    return ConstraintChecker(table.schema, transaction.home.now_ms(), partial(transaction.count_off, table), zone)


def check_default(column: Column, now_ms: int) -> None:
    def refuse(is_bad: NDArray[np.bool_], why: Callable[[int], str]) -> None:
        raise InputError(f"The default, {why(0)}.")

    checker = ConstraintChecker(Schema((column._replace(counts_from=None),)), now_ms, int)
    checker.complete(pa.record_batch([pa.nulls(1)], [""]), lambda row: "The default", refuse)
