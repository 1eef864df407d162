"""Bloom filters for a row group's column. A value sets five bits of one 64-bit word, so a probe reads one word."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.catalog.schema import Column, Schema
from shoal.storage.partitions.bucket_hash import hashes_of

PROPERTY = "bloom_filter_columns"
_VALUES_PER_WORD = 4  # about 1 probe in 200 is then a false positive


def filtered_columns(schema: Schema) -> list[Column]:
    """Returns the columns that may have a Bloom filter: those that the property or an index names.

    Floats are left out, since 0.0 and -0.0 are equal.
    """
    names = {name.strip().casefold() for name in dict(schema.properties).get(PROPERTY, "").split(",")}
    indexed = {each for index in schema.indexes for each in index.column_ids}
    return [
        c
        for c in schema.columns
        if (c.id in indexed or c.name.casefold() in names) and not c.type.is_float and c.type.has_order
    ]


def _places(hashes: NDArray[np.uint32], word_count: int) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    mixed = hashes.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)  # a bucket's keys share their hash's low bits
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = [np.uint64(1) << (mixed >> np.uint64(shift) & np.uint64(63)) for shift in range(10, 40, 6)]
    return (mixed >> np.uint64(40)) * np.uint64(word_count) >> np.uint64(24), np.bitwise_or.reduce(bits)


def build(values: pa.Array) -> bytes:
    distinct = values.unique()
    words = np.zeros(len(distinct) // _VALUES_PER_WORD + 1, "<u8")
    np.bitwise_or.at(words, *_places(hashes_of([distinct]), len(words)))
    return words.tobytes()


def may_hold(content: bytes, values: pa.Array) -> bool:
    words = np.frombuffer(content, "<u8")
    at, bits = _places(hashes_of([values]), len(words))
    return bool((words[at] & bits == bits).any())
