"""The label of a load from files or frames. One that the user gives stands for the whole load."""

import hashlib
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress

from shoal.catalog import edits
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Receipt, Table
from shoal.editlog.errors import LabelError
from shoal.ingest.options import LoadOptions
from shoal.ingest.sources.base import Input


def _content(digests: Iterable[bytes]) -> int:
    return int.from_bytes(hashlib.sha256(b"".join(sorted(digests))).digest()[-8:], "little")


def automatic_name(transaction_id: int) -> str:
    return f"auto-{transaction_id}"


def look_back(snapshot: Snapshot, table: Table, inputs: Sequence[Input], name: str) -> Receipt | None:
    """The receipt of this load, if it was committed. Raises if the label stands for another."""
    with suppress(LabelError):  # a digest may have been taken without the folders that its file is in
        return snapshot.receipt(table, name, _content(each.known_digests[0] for each in inputs))
    return snapshot.receipt(table, name, _content(each.digest for each in inputs))


def label_of(options: LoadOptions, inputs: Sequence[Input], transaction_id: int, row_count: int) -> edits.Label:
    if options.label is not None:
        return edits.Label(options.label, _content(each.digest for each in inputs), row_count)
    if options.task_key is not None:
        return edits.Label(f"attempt-{uuid.uuid4().hex}", 0, row_count)
    return edits.Label(automatic_name(transaction_id), 0, row_count)
