"""Puts a stream's decoder and its mapping before the pipeline."""

from collections.abc import Iterator
from functools import partial
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.schema import Schema
from shoal.editlog.errors import InputError
from shoal.ingest.constraints import ConstraintChecker, Constraints
from shoal.ingest.partial.given import PartialChecker
from shoal.ingest.pipeline import Block, Decoding, Pipeline
from shoal.ingest.stream import decode
from shoal.ingest.stream.blocks import JsonReader
from shoal.ingest.stream.column_mapping import ColumnMapping
from shoal.ingest.stream.messages import read_messages
from shoal.ingest.stream.spec import StreamSpec
from shoal.storage.partitions.router import Router


def _sums_of(schema: Schema) -> set[str]:
    if {column.aggregate for column in schema.columns} - {None} != {"SUM"}:
        raise InputError("The option negative needs an AGGREGATE KEY table whose values are all SUM. Leave it out.")
    return {column.name for column in schema.columns if column.aggregate}


def _with_negated(batch: pa.RecordBatch, names: set[str]) -> pa.RecordBatch:
    try:
        columns = [pc.negate_checked(batch[name]) if name in names else batch[name] for name in batch.schema.names]
    except pa.ArrowInvalid:
        raise InputError("A value has no negative in its column's type. Leave that row out.") from None
    return pa.record_batch(columns, batch.schema.names)


class StreamRows:
    """Reads the rows of a Stream Load's body, or of some messages. Each attempt at a load needs a new one."""

    def __init__(self, router: Router, spec: StreamSpec, whole: ConstraintChecker) -> None:
        self._spec = spec
        self._mapping = ColumnMapping(spec, router.table.schema, whole.now_ms)
        constraints: Constraints = whole
        if spec.partial is not None:
            constraints = PartialChecker(
                router.table, whole, self._mapping.columns, is_flexible=spec.partial.is_flexible
            )
        self._pipeline = Pipeline(router, constraints, spec.policy, self._mapping)
        self._negated = _sums_of(router.table.schema) if spec.is_negative else set()
        self.tally = self._pipeline.tally

    def read(self, file: IO[bytes], limits: decode.BodyLimits, threads: int) -> Iterator[pa.RecordBatch]:
        """Yields the rows from the file's start."""
        spec, names = self._spec, self._mapping.names
        try:
            body = decode.Body(file, spec.codec, limits)
            if spec.format == "json":
                decodings = decode.read_json(body, spec, names, self._mapping.defaulted)
            elif spec.format == "csv":
                decodings = decode.read_csv(body, spec, names)
            else:
                decodings = decode.read_typed(body, spec, names)
            for batch in self._pipeline.run(decodings, threads):
                yield _with_negated(batch, self._negated) if self._negated else batch
        except (OSError, pa.ArrowException) as error:
            raise InputError(
                f"The body cannot be read: {str(error).splitlines()[0][:200]}. Check format and compress_type."
            ) from error

    def read_messages(self, values: pa.Array, threads: int) -> Iterator[pa.RecordBatch]:
        """The tally then says which messages have a bad row. Their other rows are among those that were yielded."""
        decodings = read_messages(values, self._spec, self._mapping)
        return self._pipeline.run((partial(self._filtered, each) for each in decodings), threads)

    def _filtered(self, decoding: Decoding) -> Block:
        return self._mapping.filtered(decoding())

    def check(self) -> None:
        """Raises for a mistake in the options that no input could get past."""
        self._mapping.check()
        JsonReader(self._spec, self._mapping.names, set()).any_block(pa.array([b"{}"]))
