"""Loads a job's rejected messages again, by its present options. Each leaves its table in the commit that loads it."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.snapshot import Snapshot
from shoal.editlog.errors import InputError
from shoal.ingest.kafka import rejected
from shoal.ingest.kafka.definition import RoutineLoad, loads_of
from shoal.ingest.kafka.loader import Host, Loader
from shoal.ingest.kafka.reader import Batch
from shoal.ingest.pipeline import Tally
from shoal.recovery.progress import Progress
from shoal.scheduling.job import Job
from shoal.storage.key_models import DELETE_SIGN
from shoal.storage.write.transaction import WriteTransaction

_BATCH_ROWS = 10_000


def _without_those_read_again(kept: pa.Table, load: RoutineLoad, snapshot: Snapshot) -> pa.Table:
    """A job that has read past an earlier job's message has loaded it, or has rejected it itself."""
    source, firsts = load.definition.source, dict(load.definition.first_offsets)
    is_earlier = (pc.field("job_id") < load.feed.id) & (pc.field("topic_id") == (source.topic_id or source.topic))
    for partition, end in snapshot.offsets(load.feed).items():
        is_within = (pc.field("kafka_offset") >= firsts.get(partition, 0)) & (pc.field("kafka_offset") < end)
        kept = kept.filter(~(is_earlier & is_within & (pc.field("kafka_partition") == partition)))
    return kept


class Replay(Loader):
    def __init__(self, host: Host, load: RoutineLoad) -> None:
        super().__init__(host, load)
        self.loaded_count = self.rejected_count = 0
        self._rows: list[rejected.Row] = []  # of the batch, whose "offsets" are places among these

    def run(self, job: Job, progress: Progress) -> None:
        table_id = self.load.feed.table_id
        with self.host.transactions.shared.names.holding("replay", table_id):
            snapshot = self.home.snapshot()
            if change := self.load.definition.misfit(snapshot.table_by_id(table_id)):
                raise InputError(f"{change} PAUSE the job and ALTER its COLUMNS to suit the messages. Then replay.")
            database, _ = self.load.place(snapshot)
            namesakes = loads_of(snapshot, database, self.load.definition.name)  # also those that it has followed
            loads = [each for each in namesakes if each.feed.table_id == table_id]
            kept = rejected.read(self.home.paths, snapshot, database, [each.feed.id for each in loads])
            for load in loads:
                kept = _without_those_read_again(kept, load, snapshot)
            for start in range(0, len(kept), _BATCH_ROWS):
                self._rows = kept.slice(start, _BATCH_ROWS).to_pylist()
                values, places = pa.array(map(rejected.content_of, self._rows), pa.binary()), np.arange(len(self._rows))
                self.load_batch(job, Batch(values, np.zeros_like(places), places, {}, {}), {})
                progress("Replaying messages", start + len(places), len(kept))

    def commit(self, transaction: WriteTransaction, batch: Batch, bad: Mapping[int, str], tally: Tally) -> None:
        changes = [{"reason": bad[at]} if at in bad else {DELETE_SIGN: 1} for at in range(len(batch.offsets))]
        rows = [self._rows[place] | change for place, change in zip(batch.offsets.tolist(), changes, strict=True)]
        rejected.write(transaction, self.load.place(transaction.base)[0], rows)
        transaction.commit()
        self.loaded_count += len(rows) - len(bad)
        self.rejected_count += len(bad)
