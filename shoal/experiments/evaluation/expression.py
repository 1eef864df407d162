"""A compiled expression, and its values: by array operations where they will do, and otherwise by DuckDB."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.editlog.errors import InputError
from shoal.experiments.evaluation.native import ByValue, Compiler, Inputs, NotNativeError, Operation
from shoal.expressions import rows
from shoal.expressions.functions.conversions import CAST
from shoal.expressions.nodes import as_call
from shoal.native.working_arrays import Floats, Mask
from shoal.storage.order.values import Values, values_of
from shoal.types import arrow, dtypes
from shoal.types.dtypes import DAY_MICROSECONDS


def not_finite(what: str) -> InputError:
    return InputError(f"There is a NaN or an infinity in {what}. Correct the data, or make such values NULL.")


def as_floats(values: pa.Array, what: str) -> Floats:
    if not arrow.is_number(values.type) and values.null_count < len(values):
        raise InputError(f"The value of {what} is of type {values.type}, not a number. Compare it with something.")
    if values.null_count == len(values):
        return np.full(len(values), np.nan)
    floats: Floats = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if np.count_nonzero(~np.isfinite(floats)) > values.null_count:
        raise not_finite(what)
    return floats


class Expression:
    """A typed tree over columns of these types. Two are equal if they were compiled from the same text."""

    def __init__(
        self, text: str, node: exp.Expr, dtype: ColumnType, types: Mapping[str, ColumnType], what: str
    ) -> None:
        """`what` says whose it is, for messages."""
        self.text, self.node, self.dtype, self.types, self.what = text, node.unnest(), dtype, types, what
        self.column = self.node.name if isinstance(self.node, exp.Column) else None  # if it is only that

    def __reduce__(self) -> tuple[object, ...]:
        """Leaves the array operations out of a pickle. A backend makes its own."""
        return Expression, (self.text, self.node, self.dtype, self.types, self.what)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and (self.text, self.types) == (other.text, other.types)

    def __hash__(self) -> int:
        return hash(self.text)

    def _compiled(self, compile_with: Callable[[Compiler], Operation]) -> Operation | None:
        with suppress(NotNativeError):
            return compile_with(Compiler(self.types, self.what))
        return None

    @cached_property
    def _number(self) -> Operation | None:
        return self._compiled(lambda compiler: compiler.number(self.node, may_round=True))

    @cached_property
    def _truth(self) -> Operation | None:
        return self._compiled(lambda compiler: compiler.truth(self.node, True))

    @cached_property
    def _by_value(self) -> ByValue | None:
        return Compiler(self.types, self.what).by_value(self.node)

    @cached_property
    def dated_column(self) -> str | None:
        """The column of which it is the date, if it is that."""
        if self.dtype != dtypes.DATE or as_call(self.node, "date", CAST) is None:
            return None
        argument = self.node.expressions[0]
        is_of_times = isinstance(argument, exp.Column) and self.types[argument.name].stored == dtypes.DATETIME
        return argument.name if is_of_times else None

    @property
    def lists_texts(self) -> bool:
        """Whether it only compares a column with texts. That takes a moment for any number of rows, and cannot fail."""
        return self.column is None and self._by_value is not None and not self._by_value.needs_duckdb

    @property
    def needs_duckdb(self) -> bool:
        if self.column or self.dated_column:
            return False
        compiler = Compiler(self.types, self.what)
        with suppress(NotNativeError):
            compiler.number(self.node, may_round=True)
            return compiler.needs_duckdb
        return True

    def _natively(self, operation: Operation | None, inputs: Inputs) -> Any:
        """Returns None if DuckDB has to do it after all."""
        if operation is None:
            return None
        try:
            with np.errstate(over="raise", invalid="ignore", divide="ignore", under="ignore"):
                result = operation(inputs)
        except (NotNativeError, FloatingPointError):
            return None
        return result if result.ndim else np.full(inputs.row_count, result)

    def _by_duckdb(self, inputs: Inputs) -> pa.Array:
        columns = {name: inputs.arrow(name) for name in self.types} or {"row": pa.nulls(inputs.row_count)}
        return rows.compute(self.node, pa.table(columns), self.what)

    def holds(self, inputs: Inputs) -> Mask:
        found: Mask | None = self._natively(self._truth, inputs)
        return arrow.as_mask(self._by_duckdb(inputs).cast(pa.bool_())) if found is None else found

    def floats(self, inputs: Inputs) -> Floats:
        """Returns its values, with NaN for NULL."""
        found: Floats | None = self._natively(self._number, inputs)
        return as_floats(self._by_duckdb(inputs), self.what) if found is None else found

    def values(self, inputs: Inputs, *, must_be_exact: bool = False) -> Values:
        """Floats are not exact enough to tell large integers or products of decimals apart."""
        if self.column is not None:
            return inputs.values(self.column)
        if self.dated_column is not None:
            times = inputs.values(self.dated_column)
            return Values(times.numbers.astype(np.int64, copy=False) // DAY_MICROSECONDS, times.is_valid)
        if self._by_value is not None:
            by_code, codes = self._by_value.look_up(inputs)
            values = by_code.take(codes.astype(np.uint32))
            values = values._replace(is_finite=by_code.is_finite or bool(np.isfinite(values.numbers).all()))
        elif not must_be_exact and (floats := self._natively(self._number, inputs)) is not None:
            is_valid = ~np.isnan(floats)
            return Values(floats) if is_valid.all() else Values(np.where(is_valid, floats, 0), is_valid)
        else:
            values = values_of([self._by_duckdb(inputs)])
        if not values.is_finite:
            raise not_finite(f"{self.text} of the events")
        return values
