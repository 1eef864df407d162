"""From a load's body to blocks of named fields, in bounded memory. A bad row is reported, not raised."""

import io
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from datetime import UTC
from functools import partial
from itertools import count
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.capacity.units import format_bytes
from shoal.editlog.errors import InputError
from shoal.expressions import duckdb_pool
from shoal.ingest.pipeline import Block, Decoding
from shoal.ingest.sources import split_kernels
from shoal.ingest.sources.arrow_framing import message_sizes
from shoal.ingest.sources.decoded_size import arrow_batches, open_parquet, parquet_batches
from shoal.ingest.stream.blocks import JsonReader, binary_array, csv_block
from shoal.ingest.stream.spec import StreamSpec
from shoal.types import arrow, dtypes, time_zones
from shoal.types.identifiers import find_column

MAX_ROW_BYTES = 32 << 20
_BLOCK_BYTES = 4 << 20


def too_large(most_bytes: int) -> InputError:
    return InputError(
        f"The body is larger than {format_bytes(most_bytes)} when inflated or decoded. Send it as several loads."
    )


class BodyLimits(NamedTuple):
    whole_bytes: int  # when inflated and decoded
    batch_bytes: int  # of one Arrow batch, which has to be held whole


class Body:
    """A request's body, which is decompressed as it is read."""

    def __init__(self, file: IO[bytes], codec: str | None, limits: BodyLimits) -> None:
        self.is_empty = not file.seek(0, 2)
        self.file, self.limits, self._size_bytes = file, limits, 0
        self._codec = None if self.is_empty else codec

    def open(self) -> pa.NativeFile:
        self.file.seek(0)
        return pa.input_stream(_KeptOpen(self.file), compression=self._codec)

    def count(self, size_bytes: int) -> None:
        self._size_bytes += size_bytes
        if self._size_bytes > self.limits.whole_bytes:
            raise too_large(self.limits.whole_bytes)

    def blocks(self, cut: Callable[[NDArray[np.uint8], bool], tuple[Decoding, int]]) -> Iterator[Decoding]:
        """Yields the body a block at a time. `cut` parses one, and says how many bytes it has used."""
        stream, rest = self.open(), b""
        for number in count():
            more = stream.read(max(_BLOCK_BYTES, len(rest)))
            self.count(len(more))
            text = rest + (more if number else more.removeprefix(BOM_UTF8))
            reading, used = cut(np.frombuffer(text, np.uint8), not more) if text else (None, 0)
            yield from [reading] if reading and used else []
            if len(rest := text[used:]) > MAX_ROW_BYTES:
                raise InputError(
                    f"A row is longer than {MAX_ROW_BYTES >> 20} MB. Check line_delimiter, "
                    f"enclose and strip_outer_array."
                )
            if not more:
                return


class _KeptOpen:
    """A file that ignores being closed, since a load that meets a conflict reads its body again."""

    closed, mode = False, "rb"

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.seek, self.tell = file.read, file.seek, file.tell

    def close(self) -> None:
        pass


def first_field_count(body: Body, spec: StreamSpec) -> int:
    """Of the first row of CSV. It is 0 if there is none."""
    marks = [np.frombuffer(each, np.uint8) for each in (spec.separator, spec.delimiter)]
    text = np.frombuffer(body.open().read(_BLOCK_BYTES), np.uint8)
    firsts = split_kernels.cut_csv(text, marks[0], marks[1], spec.enclose, spec.escape, True)[3]
    return int(np.diff(firsts)[spec.skip_lines :][:1].sum())


def read_csv(body: Body, spec: StreamSpec, names: list[str]) -> Iterator[Decoding]:
    marks = [np.frombuffer(each, np.uint8) for each in (spec.separator, spec.delimiter)]
    skipped_count = 0

    def cut(text: NDArray[np.uint8], is_last: bool) -> tuple[Decoding, int]:
        nonlocal skipped_count, names
        content, ends, is_null, firsts, starts = split_kernels.cut_csv(
            text, marks[0], marks[1], spec.enclose, spec.escape, is_last
        )
        values, skipped = binary_array(content, ends, is_null), min(spec.skip_lines - skipped_count, len(firsts) - 1)
        if skipped and not skipped_count and spec.has_names and not spec.columns:
            titles = [
                find_column((each or b"").decode(errors="replace").strip('"'), names)
                for each in values[: firsts[1]].to_pylist()
            ]
            if None not in titles and len(set(titles)) == len(titles):  # some of the columns, in any order
                names = list(map(str, titles))
        if (
            skipped and b"\r" not in spec.delimiter and re.search(rb"\r[^\n]", text[: abs(starts[skipped])].tobytes())
        ):  # it would all pass as a header
            raise InputError("The body's lines end in \\r. Say so with the option line_delimiter: \\r.")
        skipped_count += skipped
        return partial(csv_block, spec, names, text, values, firsts[skipped:].copy(), starts[skipped:].copy()), int(
            starts[-1]
        )

    return body.blocks(cut)


def _with_newlines(text: NDArray[np.uint8], delimiter: bytes, is_last: bool) -> tuple[NDArray[np.uint8], int]:
    """Returns the whole lines of a block, ended by newlines instead, and how many bytes they had."""
    content = text.tobytes()
    if not is_last:
        content = b"".join(content.rpartition(delimiter)[:2])
    # Newlines that were there become carriage returns, which are as blank to JSON. Valid JSON has no NUL.
    lines = content.replace(delimiter, b"\0").translate(bytes.maketrans(b"\n\0", b"\r\n"))
    return np.frombuffer(lines, np.uint8), len(content)


def read_json(body: Body, spec: StreamSpec, names: list[str], defaulted: set[str]) -> Iterator[Decoding]:
    depth, outer = 0, int(spec.strips_array and not spec.json_root)
    reader = JsonReader(spec, names, defaulted)

    def cut(text: NDArray[np.uint8], is_last: bool) -> tuple[Decoding, int]:
        nonlocal depth
        used = None
        if spec.is_by_line and spec.delimiter not in (b"\n", b"\r\n"):
            text, used = _with_newlines(text, spec.delimiter, is_last)
        content, ends, own_used, depth = split_kernels.cut_json(
            text, depth, outer, spec.is_by_line, is_last, spec.keeps_digits
        )
        return partial(reader.block, binary_array(content, ends)), own_used if used is None else used

    yield from body.blocks(cut)
    if depth == outer == 1:
        raise InputError("The JSON array is not closed, so the body may have been cut short. Send it again.")


def _arrow_batches(body: Body) -> Iterator[pa.RecordBatch]:
    """Spark's and Flink's connectors send one stream for each batch of rows, end to end in one body."""
    if max(map(sum, message_sizes(body.open())), default=0) > body.limits.batch_bytes:
        raise InputError(
            f"An Arrow batch is larger than {format_bytes(body.limits.batch_bytes)} when decoded. Write smaller ones."
        )
    stream = io.BufferedReader(body.open())
    while stream.peek(1):
        for batch in pa.ipc.open_stream(_KeptOpen(stream)):
            batch.validate(full=True)
            yield from arrow_batches(batch)


def in_zone(values: pa.Array, zone: str, *, is_utc: bool = False) -> pa.Array:
    """Turns moments into what the zone's clocks showed. A time without a zone stays as it is, unless `is_utc`."""
    kind = values.type
    if pa.types.is_dictionary(kind) and pa.types.is_timestamp(kind.value_type):
        return in_zone(values.dictionary_decode(), zone, is_utc=is_utc)
    if pa.types.is_timestamp(kind) and (kind.tz or is_utc):
        times = pa.table({"utc": values.cast(pa.timestamp("us"), safe=kind.unit != "ns")})
        if time_zones.find_zone(zone) is not UTC:
            local = time_zones.conversions(zone)[0].format("utc")
            times = duckdb_pool.query(f"SELECT {local} FROM input", times, "the times")
        return arrow.one_array(times[0])
    if time_zones.find_zone(zone) is UTC or "timestamp" not in str(kind):
        return values
    if pa.types.is_struct(kind):
        fields = [in_zone(each, zone, is_utc=is_utc) for each in values.flatten()]
        return pa.StructArray.from_arrays(fields, kind.names, mask=values.is_null())
    if pa.types.is_nested(kind) and hasattr(values, "offsets"):
        whole = pa.concat_arrays([values])  # A slice cannot be given a mask.
        if pa.types.is_map(kind):
            keys, items = (in_zone(each, zone, is_utc=is_utc) for each in (whole.keys, whole.items))
            return pa.MapArray.from_arrays(whole.offsets, keys, items, mask=whole.is_null())
        return type(whole).from_arrays(whole.offsets, in_zone(whole.values, zone, is_utc=is_utc), mask=whole.is_null())
    if pa.types.is_fixed_size_list(kind):
        return in_zone(values.cast(pa.list_(kind.value_type)), zone, is_utc=is_utc)
    return values


def read_typed(body: Body, spec: StreamSpec, names: list[str]) -> Iterator[Decoding]:
    if body.is_empty:
        return
    instants: set[str] = set()
    if spec.format == "arrow":
        batches = _arrow_batches(body)
    else:
        metadata = open_parquet(_KeptOpen(body.file)).metadata
        if (
            sum(metadata.row_group(at).total_byte_size for at in range(metadata.num_row_groups))
            > body.limits.whole_bytes
        ):
            raise too_large(body.limits.whole_bytes)
        # Spark and Hive write moments as INT96, in UTC, and Arrow reads those without a zone.
        leaves = map(metadata.schema.column, range(metadata.num_columns))
        instants = {each.path.partition(".")[0] for each in leaves if each.physical_type == "INT96"}
        batches = parquet_batches(pa.PythonFile(_KeptOpen(body.file)))
    for batch in batches:
        if spec.format != "arrow":
            batch.validate(full=True)
        own = {name: found for name in names if (found := find_column(name, batch.schema.names))}
        if missing := [name for name in names if name not in own] if spec.columns or not own else []:
            raise InputError(
                f"The body has no column {missing[0]}. Its columns are: {', '.join(batch.schema.names[:40])}."
            )
        arrays = {
            name: in_zone(batch.column(each), spec.policy.zone, is_utc=each in instants) for name, each in own.items()
        }
        plain = {
            n: each.cast(pa.string()) if arrow.column_type(each.type) == dtypes.STRING else each
            for n, each in arrays.items()
        }
        body.count(sum(each.nbytes for each in plain.values()))
        yield partial(Block, plain, len(batch))
