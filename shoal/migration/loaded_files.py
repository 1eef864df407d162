"""Format 1 knew a file or a frame only by a label that was named after its bytes, and forgot it after a week.

Each such label becomes a source that lasts, under the label's hash. The next load of the file makes a whole one of it.
"""

import hashlib

from shoal.catalog import edits
from shoal.catalog.sources import FOR_GOOD, Source
from shoal.catalog.values import Table
from shoal.ingest.sources.base import Input
from shoal.recovery.home import Home


def keep_labels(home: Home) -> bool:
    """Returns whether there were any."""
    snapshot = home.snapshot()
    labels = snapshot.committed_labels()
    labels = labels[labels["content"] >= 2**48]  # less is a Stream Load's transaction id, or nothing
    sources: dict[int, list[Source]] = {}
    for name, table_id, transaction_id, _, rows, _ in labels.tolist():
        key = int.from_bytes(name[:8])
        table = snapshot.find_table_by_id(table_id)
        if table is not None and not snapshot.sources(table, key):
            source = Source(key, home.reserve_ids(), rows=rows, transaction_id=transaction_id, loaded_ms=FOR_GOOD)
            sources.setdefault(table_id, []).append(source)
    for table_id, own in sources.items():
        home.commit_edits(edits.NoteSources(table_id, tuple(own)))
    return len(labels) > 0


def keys_of(table: Table, source: Input) -> list[int]:
    """The hashes of the labels that format 1 would have given an input."""
    epoch = f"{table.schema.epoch}-" if table.schema.epoch else ""
    names = (f"auto-{table.id}-{epoch}{hashlib.sha256(each).hexdigest()[:32]}" for each in source.known_digests)
    hashes = (hashlib.blake2b(f"label {table.database_id} {name}".encode(), digest_size=16) for name in names)
    return [int.from_bytes(each.digest()[:8]) for each in hashes]
