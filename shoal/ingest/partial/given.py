"""Rows that have only some of their table's columns, on their way through the pipeline."""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shoal.catalog.schema import UNIQUE, Column
from shoal.catalog.values import Table
from shoal.editlog.errors import InputError
from shoal.ingest.constraints import ConstraintChecker, Reject
from shoal.types import arrow, dtypes

_FLAG_IDS = 1 << 30  # above any column's


class PartialUpdate(NamedTuple):
    is_flexible: bool = False  # Each row has columns of its own, and not the same as all others.
    may_add_keys: bool = True


def absence_flag(column: Column) -> Column:
    """In a flexible update, the column that says which rows leave this one out. No user's column has such a name."""
    return Column(_FLAG_IDS + column.id, f"\0{column.id}", dtypes.BOOLEAN)


class PartialChecker:
    """Takes the place of a table's constraints, which whole rows meet later. It checks only what is given."""

    def __init__(
        self, table: Table, checker: ConstraintChecker, columns: Collection[Column], *, is_flexible: bool
    ) -> None:
        """`columns` are those that a row may give."""
        schema = table.schema
        if schema.model != UNIQUE:
            raise InputError(f"A partial update needs a UNIQUE KEY table, and {table.name} is {schema.model}.")
        self._keys = list(map(schema.column, schema.sort_by))
        if missing := [key for key in self._keys if key not in columns or key.generated]:
            remedy = "It is generated, so send whole rows" if missing[0].generated else "Add it to the columns"
            raise InputError(f"A partial update has to give the whole key, and lacks {missing[0].name}. {remedy}.")
        self._columns = [column for column in schema.columns if column in columns and not column.generated]
        self._checker, self._is_flexible = checker, is_flexible

    def complete(self, given: pa.RecordBatch, place: Callable[[int], str], reject: Reject) -> pa.RecordBatch:
        arrays, flags = dict(zip(given.schema.names, given.columns, strict=True)), {}
        is_excused = {}
        for column in self._columns:
            flag = absence_flag(column).name
            if self._is_flexible:
                unmentioned = pa.array(np.full(len(given), column.name not in arrays))
                flags[flag] = arrays.get(flag, unmentioned)
                is_excused[column] = arrow.as_mask(flags[flag])
        for key in self._keys if self._is_flexible else ():
            if is_excused[key].any():
                reject(
                    is_excused[key], partial("column {} is in the key, so every row has to give it".format, key.name)
                )
        values = self._checker.check_given(self._columns, arrays, len(given), is_excused, reject)
        return pa.record_batch(values | flags)
