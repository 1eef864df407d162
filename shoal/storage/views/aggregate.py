"""Groups a slice of rows, in the order of their keys. A list is exploded only into row numbers, never into rows."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.catalog.schema import Column
from shoal.native.kernel import kernel
from shoal.storage.key_models import fold_values
from shoal.types import arrow
from shoal.types.bitmap import bitmaps

_WINDOW_ROWS = 1 << 19  # a group that straddles two windows is stored as two, which queries add up anyway
_MIN_GROUP_ROWS, _MAX_GROUP_ROWS = 1 << 11, 1 << 17  # of a row group


def _ranks(values: pa.DictionaryArray) -> NDArray[np.int32]:
    """Ranks the values from 1 in their order, with 0 for NULL."""
    ranks = np.append(pc.rank(values.dictionary).to_numpy(), np.uint64(0))
    return np.asarray(ranks.astype(np.int32).take(values.indices.fill_null(len(ranks) - 1).to_numpy()), np.int32)


def _key_numbers(keys: Sequence[pa.DictionaryArray], row_count: int) -> NDArray[np.int64]:
    """Gives each row a number that sorts as its keys do."""
    numbers, limit = np.zeros(row_count, np.int64), 1
    for key in keys:
        if limit * (count := len(key.dictionary) + 1) >= 2**62:
            distinct, numbers = np.unique(numbers, return_inverse=True)
            limit = len(distinct)
        numbers *= count
        numbers += _ranks(key)
        limit *= count
    return numbers


@kernel()
def _rows_by_item(
    codes: NDArray[np.int32], lengths: NDArray[np.int32], code_count: int
) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """A counting sort by twice the code, plus 1 where the list had that item before."""
    starts, last_rows, at = np.zeros(2 * code_count + 2, np.int64), np.full(code_count, -1, np.int32), 0
    for row in range(len(lengths)):
        for _ in range(lengths[row]):
            code = codes[at]
            codes[at], last_rows[code] = 2 * code + (last_rows[code] == row), row
            starts[codes[at] + 2] += 1
            at += 1
    starts, rows, at = starts.cumsum(), np.empty(len(codes), np.int32), 0
    for row in range(len(lengths)):
        for _ in range(lengths[row]):
            rows[starts[codes[at] + 1]] = row
            starts[codes[at] + 1] += 1
            at += 1
    return rows, starts[:-1]


def _explode(
    texts: pa.Array, separator: str, order: NDArray[np.intp]
) -> tuple[pa.Array, NDArray[np.int32], NDArray[np.int64]]:
    """The sorted items; the places in `order` that have each, firsts before repeats; and where those runs start."""
    parts, lengths = [], np.empty(len(order), np.int32)
    for start in range(0, len(order), _WINDOW_ROWS):
        lists = pc.split_pattern(texts.take(order[start : start + _WINDOW_ROWS]), separator)
        lengths[start : start + len(lists)] = pc.list_value_length(lists).fill_null(0).to_numpy()
        parts.append(lists.flatten().dictionary_encode())
    items = pc.unique(pa.concat_arrays([each.dictionary for each in parts])).sort()
    codes = np.concatenate([pc.index_in(each.dictionary, items).take(each.indices).to_numpy() for each in parts])
    del parts
    return items, *_rows_by_item(codes, lengths, len(items))


def _measure(
    values: pa.Array, rows: NDArray[np.intp], column: Column, starts: NDArray[np.int64], numbers: NDArray[np.int32]
) -> pa.Array:
    if column.aggregate == "SUM" and values.type == pa.bool_() and values.true_count == len(values):
        return pa.array(np.diff(starts))
    values = values.take(rows)
    if pa.types.is_uint64(values.type):
        kept = np.append(0, arrow.as_mask(values.is_valid()).cumsum())[starts] if values.null_count else starts
        return bitmaps.from_ids(values.drop_null().to_numpy(), kept)
    values = values.cast(arrow.data_type(column.type)) if column.aggregate == "SUM" else values
    if len(starts) > len(values):
        return values
    if column.aggregate == "SUM" and values.type == pa.int64() and not values.null_count:
        return pa.array(np.add.reduceat(values.to_numpy(), starts[:-1]))
    return fold_values(values, numbers, len(starts) - 1, str(column.aggregate))


def _row_groups(rows: pa.Table, leading: NDArray[np.integer]) -> Iterator[pa.Table]:
    """Cut where the first key changes, so that a query for one value reads little else."""
    changes = np.append(np.flatnonzero(np.diff(leading)) + 1, len(rows))
    start = 0
    while start < len(rows):
        stop = min(
            int(changes[min(int(changes.searchsorted(start + _MIN_GROUP_ROWS)), len(changes) - 1)]),
            start + _MAX_GROUP_ROWS,
        )
        yield rows.slice(start, stop - start)
        start = stop


def roll_up(
    keys: Sequence[pa.DictionaryArray],
    measures: Sequence[pa.Array],
    columns: Sequence[Column],
    exploded: tuple[pa.Array, str] | None = None,
) -> Iterator[pa.Table]:
    """`columns` are the result's: an exploded item's two, the keys' and the measures'. Ids become bitmaps."""
    numbers = _key_numbers(keys, len([*keys, *measures, *(exploded or ())][0]))
    order = numbers.argsort() if keys else np.arange(len(numbers))
    tags, places, tag_starts = _explode(*exploded, order) if exploded else (None, None, None)
    total = len(order) if places is None else len(places)
    for start, stop in pairwise([*range(0, total, _WINDOW_ROWS), total]):
        rows = order[start:stop] if places is None else order.take(places[start:stop])
        is_first = np.append(True, np.diff(numbers.take(rows)) != 0)
        if tag_starts is not None:
            is_first[tag_starts[(start <= tag_starts) & (tag_starts < stop)] - start] = True
        starts = np.flatnonzero(is_first)
        groups = is_first.cumsum(dtype=np.int32) - 1
        firsts = pa.array(rows.take(starts))
        arrays = [key.take(firsts) for key in keys]
        if tags is not None and tag_starts is not None:
            codes = tag_starts.searchsorted(start + starts, "right") - 1
            arrays[:0] = pa.DictionaryArray.from_arrays((codes // 2).astype(np.int32), tags), pa.array(codes % 2 == 1)
        leading = arrays[0].indices.fill_null(-1).to_numpy() if arrays else np.zeros(len(starts), np.int32)
        for values, column in zip(measures, columns[len(arrays) :], strict=True):
            arrays.append(_measure(values, rows, column, np.append(starts, len(rows)), groups))
        yield from _row_groups(pa.table(arrays, [column.name for column in columns]), leading)
