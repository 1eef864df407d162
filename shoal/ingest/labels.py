"""The labels of a load from files or frames, by which it is known when it is run again."""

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


def _label(table: Table, digests: Iterable[bytes], name: str | None = None, rows: int = 0) -> edits.Label:
    """The default name has the table's id in it, so the same rows can go to another table, or to its successor."""
    content = hashlib.sha256(b"".join(sorted(digests))).digest()
    # The same rows may also be loaded again after a TRUNCATE.
    epoch = f"{table.schema.epoch}-" if table.schema.epoch else ""
    name = name or f"auto-{table.id}-{epoch}{content[:16].hex()}"
    return edits.Label(name, int.from_bytes(content[-8:], "little"), rows)


def label_name(options: LoadOptions) -> str | None:
    """Returns the load's label, or None if it is to follow from the content."""
    if options.label is not None:
        return options.label
    if options.task_key is not None:  # two tasks may have the same rows
        return f"attempt-{uuid.uuid4().hex}"
    return f"again-{uuid.uuid4().hex}" if options.again else None


def look_back(
    snapshot: Snapshot, table: Table, inputs: Sequence[Input], name: str | None
) -> tuple[Receipt | None, list[Input]]:
    """The receipt if all of this was loaded before, and the inputs that were not."""

    def receipt_of(digests: Iterable[bytes]) -> Receipt | None:
        return snapshot.receipt(table, *_label(table, digests, name)[:2])

    if name is not None:
        with suppress(LabelError):  # a digest may have been taken without the folders that its file is in
            return receipt_of(each.known_digests[0] for each in inputs), list(inputs)
    receipt = receipt_of(each.digest for each in inputs)
    is_only_label = len(inputs) == 1 and inputs[0].known_digests == [inputs[0].digest]
    if receipt is not None or name is not None or is_only_label:
        return receipt, list(inputs)
    receipts = [next(filter(None, (receipt_of([one]) for one in each.known_digests)), None) for each in inputs]
    fresh = [each for each, earlier in zip(inputs, receipts, strict=True) if earlier is None]
    if fresh:
        return None, fresh
    earlier = [each for each in receipts if each is not None]
    return earlier[-1]._replace(rows=sum(each.rows for each in earlier)), []


def labels_of(table: Table, inputs: Sequence[Input], fresh: Sequence[Input], name: str | None) -> list[edits.Label]:
    """Returns the labels to commit, with the load's own first. The `fresh` inputs must have been read."""
    own = _label(table, [each.digest for each in inputs], name, sum(each.rows_read for each in fresh))
    if name is not None or len(inputs) == 1:
        return [own]
    # With labels of their own, files are recognised when a later glob takes them in again.
    return [own, *sorted({_label(table, [each.digest], rows=each.rows_read) for each in fresh})]
