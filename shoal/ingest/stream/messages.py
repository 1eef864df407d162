"""From messages of a queue to blocks. Each is decoded by itself, so a bad one cannot spoil its neighbours."""

import codecs
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.ingest.pipeline import Block, Decoding
from shoal.ingest.sources import split_kernels
from shoal.ingest.stream import debezium
from shoal.ingest.stream.blocks import JsonReader, binary_array, csv_block
from shoal.ingest.stream.column_mapping import ColumnMapping
from shoal.ingest.stream.spec import StreamSpec
from shoal.types import arrow

_BLOCK_BYTES = 4 << 20

Places = NDArray[np.intp]  # of messages


def _without_prefix(values: pa.Array, first: bytes, size_bytes: int) -> pa.Array:
    has_it = pc.starts_with(values, first)
    return pc.if_else(has_it, pc.binary_slice(values, size_bytes, 1 << 31), values) if has_it.true_count else values


def _parts(values: pa.Array) -> Iterator[tuple[pa.Array, Places]]:
    """Leaves out empty messages, such as the tombstones that follow Debezium's deletions."""
    sizes = arrow.integer_values(pc.binary_length(values).fill_null(0))
    origins = np.flatnonzero(sizes)
    if len(origins) < len(values):
        values = values.take(origins)
    edges = np.flatnonzero(np.diff(sizes[origins].cumsum() // _BLOCK_BYTES, prepend=-1)).tolist()
    for start, stop in zip(edges, [*edges[1:], len(origins)], strict=False):
        yield values[start:stop], origins[start:stop]


def _text(values: pa.Array) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    offsets, content = arrow.text_buffers(values)
    return np.frombuffer(content[offsets[0] : offsets[-1]].tobytes(), np.uint8), offsets - offsets[0]


def _csv(spec: StreamSpec, names: list[str], values: pa.Array, origins: Places) -> Block:
    text, bounds = _text(values)
    separator, delimiter = (np.frombuffer(each, np.uint8) for each in (spec.separator, spec.delimiter))
    content, ends, is_null, firsts, starts = split_kernels.cut_csv_messages(
        text, bounds, separator, delimiter, spec.enclose, spec.escape
    )
    places = bounds.searchsorted(np.where(starts < 0, -1 - starts, starts)[:-1], "right") - 1
    return csv_block(spec, names, text, binary_array(content, ends, is_null), firsts, starts, origins[places])


def _documents(
    spec: StreamSpec, values: pa.Array, origins: Places, outer: int, field_depth: int = 1
) -> tuple[pa.Array, Places]:
    content, ends, places = split_kernels.cut_json_messages(*_text(values), outer, spec.keeps_digits, field_depth)
    return binary_array(content, ends), origins[places]


def _json(spec: StreamSpec, reader: JsonReader, values: pa.Array, origins: Places) -> Block:
    outer = int(spec.strips_array and not spec.json_root)
    if not outer and (block := reader.flat_block(values, origins)) is not None:
        return block
    return reader.block(*_documents(spec, values, origins, outer))


def read_messages(values: pa.Array, spec: StreamSpec, mapping: ColumnMapping) -> Iterator[Decoding]:
    """A block's origins are places in `values`."""
    names = mapping.names
    reader = JsonReader(spec, names, mapping.defaulted)
    if spec.format == "json":  # Confluent's serializer begins with a zero and its schema's id.
        values = _without_prefix(values, b"\0", 5)
    for part in _parts(_without_prefix(values, codecs.BOM_UTF8, len(codecs.BOM_UTF8))):
        if spec.is_debezium:
            yield from debezium.read_events(*_documents(spec, *part, 0, debezium.field_depth(part[0])), reader, mapping)
        elif spec.format == "json":
            yield partial(_json, spec, reader, *part)
        else:
            yield partial(_csv, spec, names, *part)
