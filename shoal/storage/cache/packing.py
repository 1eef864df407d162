"""Arrays of different lengths as one entry of the cache."""

from typing import Any

import pyarrow as pa

from shoal.types import arrow


def packed(**arrays: Any) -> pa.Table:
    """Each array becomes one list, so that they make one row. Those that are None are left out."""
    given = {name: pa.array(each) for name, each in arrays.items() if each is not None}
    return pa.table({name: pa.LargeListArray.from_arrays([0, len(each)], each) for name, each in given.items()})


def unpacked(row: pa.Table) -> dict[str, pa.Array]:
    return {name: arrow.one_array(column).values for name, column in zip(row.column_names, row.columns, strict=True)}
