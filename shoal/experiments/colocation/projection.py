"""The columns that a run needs of its inputs, converted to the types that all of a side's inputs can share."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from shoal.catalog.column_type import ColumnType
from shoal.experiments.inputs.sides import Roles, Side
from shoal.ingest.inference.text_formats import Want
from shoal.ingest.sources.base import Input, Target, settle_types
from shoal.types import arrow, dtypes

_MADE_KEY = "__unit"  # where no one column is the user id: the number of the row, or the parts of the unit joined


class Projection(Input):
    """The needed columns of one side, already converted, so that other columns can neither cost nor fail."""

    digest = b""

    def __init__(self, side: Side, targets: list[Target]) -> None:
        super().__init__(side.name, 0, side.inputs[0].options)
        self.side, self.targets = side, targets
        self.key = side.unit[0] if len(side.unit) == 1 else _MADE_KEY

    @cached_property
    def schema(self) -> pa.Schema:
        fields = [(target.name, arrow.data_type(target.type)) for target in self.targets]
        if len(self.side.unit) != 1:
            fields.append((_MADE_KEY, pa.string() if self.side.unit else pa.int64()))
        return pa.schema(fields)

    @property
    def counts_rows(self) -> bool:
        """Whether a row's number matters, so that its inputs must be read whole and in order."""
        return self.side.kept is not None or not self.side.unit

    def batches_of(self, inputs: Iterable[Input], encoded: Sequence[str] = ()) -> Iterator[pa.RecordBatch]:
        """Text columns in `encoded` may come as dictionary arrays."""
        side, end = self.side, 0
        targets = [each._replace(may_be_encoded=each.name in encoded) for each in self.targets]
        for batch in (batch for each in inputs for batch in each.read(targets)):
            start, end = end, end + len(batch)
            if len(side.unit) != 1:
                keys = (
                    arrow.joined_key(batch.select(side.unit).columns) if side.unit else pa.array(np.arange(start, end))
                )
                batch = batch.append_column(_MADE_KEY, keys)
            yield batch if side.kept is None else batch.filter(side.kept[start:end])

    def raw_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return (batch.select(columns) for batch in self.batches_of(self.side.inputs))


def projections(roles: Roles) -> list[Projection]:
    """Returns one for each of the sides.

    All sides get one key type: integers if every id is one, otherwise text, in which 7 is "7".
    """
    keys = [
        each.checked_type(side.unit[0], Want.KEY) for side in roles.sides if len(side.unit) == 1 for each in side.inputs
    ]
    key_type = dtypes.BIGINT if all(each is None or each.is_integer for each in keys) else dtypes.STRING
    by_side = []
    for side in roles.sides:
        settled = settle_types(side.inputs, list(side.wants), side.wants)
        settled |= {
            column: want
            for column, want in side.wants.items()
            if isinstance(want, ColumnType) and (side.inputs[0].is_text or side.inputs[0].is_untyped(column))
        }
        by_side.append(
            [
                Target(column, key_type, is_key=True, remedy="Export the ids as integers or as text.")
                if [column] == side.unit
                else Target(column, dtype, is_strict=True)
                for column, dtype in settled.items()
            ]
        )
    return list(map(Projection, roles.sides, by_side))
