"""Turns a column of group, experiment or split values into small integers."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from editlog.errors import InputError
from shoal.storage import types

MAX_LABEL_COUNT = 10_000
_FEW_LABELS = 256  # up to here, carrying unused ones along is cheaper than finding them


class Coded(NamedTuple):
    codes: NDArray[np.int32]  # ascending with the value; NULL has the last
    names: list[str | None]  # by code, ending with None


def check_label_count(count: int, column: str) -> None:
    if count > MAX_LABEL_COUNT:
        raise InputError(f"Column {column} has over {MAX_LABEL_COUNT:,} different values. Is it the right column?")


def dictionary_form(column: pa.ChunkedArray) -> tuple[NDArray[np.int32], pa.Array]:
    """Indexes into distinct values, of which some may be unused. A NULL's index is one past them."""
    encoded = types.one_array(column if pa.types.is_dictionary(column.type) else pc.dictionary_encode(column))
    indexes = encoded.indices.fill_null(len(encoded.dictionary)) if encoded.null_count else encoded.indices
    return types.raw_values(indexes, np.int32), encoded.dictionary


def as_text(values: pa.Array) -> pa.Array:
    text = values.cast(pa.string())
    return (
        pc.replace_substring_regex(text, r"( 00:00:00)?\.000000$", "") if pa.types.is_timestamp(values.type) else text
    )


def encode(column: pa.ChunkedArray, name: str) -> Coded:
    indexes, values = dictionary_form(column)
    used = np.arange(len(values))
    if len(values) > _FEW_LABELS:
        [used] = np.nonzero(np.bincount(indexes, minlength=len(values) + 1)[:-1])
    check_label_count(len(used), name)
    used = used[types.raw_values(pc.sort_indices(values.take(used)), np.int64)]
    ranks = np.full(len(values) + 1, len(used), np.int32)
    ranks[used] = np.arange(len(used))
    return Coded(ranks.take(indexes), [*as_text(values.take(used)).to_pylist(), None])


def densify(codes: NDArray[np.int64], code_count: int) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Renumber codes so that none is unused. Also returns the old code of each new one."""
    if code_count > max(len(codes), 1 << 16):
        used, dense = np.unique(codes, return_inverse=True)
        return dense.astype(np.int32), used
    is_used = np.bincount(codes, minlength=code_count) > 0
    return (is_used.cumsum(dtype=np.int32) - 1).take(codes), np.flatnonzero(is_used)
