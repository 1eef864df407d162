"""Puts a stream's decoder and its mapping before the pipeline."""

from collections.abc import Iterator
from typing import IO

import pyarrow as pa

from shoal.editlog.errors import InputError
from shoal.ingest.constraints import constraints_in
from shoal.ingest.pipeline import Pipeline
from shoal.ingest.stream import decode
from shoal.ingest.stream.column_mapping import ColumnMapping
from shoal.ingest.stream.spec import StreamSpec
from shoal.storage.partitions.router import Router
from shoal.storage.write.transaction import WriteTransaction


class StreamRows:
    """Reads the rows of a Stream Load's body. Each attempt at a load needs a new one."""

    def __init__(self, transaction: WriteTransaction, router: Router, spec: StreamSpec) -> None:
        self._spec = spec
        self._mapping = ColumnMapping(spec, router.table.schema, transaction.home.now_ms())
        self._pipeline = Pipeline(router, constraints_in(transaction, router.table), spec.policy, self._mapping)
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
            yield from self._pipeline.run(decodings, threads)
        except (OSError, pa.ArrowException) as error:
            raise InputError(
                f"The body cannot be read: {str(error).splitlines()[0][:200]}. Check format and compress_type."
            ) from error
