"""What becomes of a table's routine loads when it is rolled back, or when it or a column gets another name."""

from shoal.catalog import edits
from shoal.catalog.schema import Column
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.ingest.kafka import rejected
from shoal.ingest.kafka.definition import PAUSED, STOPPED, RoutineLoad, all_loads
from shoal.ingest.kafka.topic import HaltError
from shoal.storage.key_models import DELETE_SIGN
from shoal.storage.write.transaction import WriteTransaction


def _loads_on(snapshot: Snapshot, table: Table) -> list[RoutineLoad]:
    return [each for each in all_loads(snapshot) if each.feed.table_id == table.id]


def _topic(load: RoutineLoad) -> tuple[str, str]:
    return load.definition.source.topic, load.definition.source.topic_id


def _reads(load: RoutineLoad, partition: int) -> bool:
    return not load.definition.source.partitions or partition in load.definition.source.partitions


def _offsets_then(load: RoutineLoad, loads: list[RoutineLoad], past: Snapshot) -> dict[int, int]:
    """A job that is newer than the moment may have taken over from one that has stopped. It then goes back as that."""
    earlier = {each.feed.id: each for each in all_loads(past)}
    offsets = dict(load.definition.first_offsets)
    stopped = [each for each in loads if each.definition.state == STOPPED and each.feed.id < load.feed.id]
    for each in [load] if load.feed.id in earlier else reversed(stopped):  # The oldest has the last word.
        then = earlier.get(each.feed.id)
        if _topic(then or each) != _topic(load) or (then and then.definition.state == STOPPED):
            continue
        reached = past.offsets(then.feed) if then else dict(each.definition.first_offsets)
        shared = (at for at in {*offsets, *reached} if _reads(then or each, at) and _reads(load, at))
        offsets |= {at: reached.get(at, 0) for at in shared}
    return offsets


def _rewind_rejected(transaction: WriteTransaction, past: Snapshot, loads: list[RoutineLoad]) -> None:
    """A message that will be read again leaves them, and one whose replay is undone comes back."""
    paths, job_ids = transaction.home.paths, [each.feed.id for each in loads]
    database, _ = loads[0].place(transaction.base)
    if rejected.find_table(transaction.base, database) is None:
        return
    now = rejected.read(paths, transaction.base, database, job_ids)
    try:
        then = rejected.read(paths, past, loads[0].place(past)[0], job_ids)
    except HaltError:  # Some other table had that name then.
        then = now.slice(0, 0)
    changes = [row | {DELETE_SIGN: 1} for row in rejected.without(now, then)] + rejected.without(then, now)
    if changes:
        rejected.write(transaction, database, changes)


def rewind(transaction: WriteTransaction, past: Snapshot, table: Table) -> None:
    """With a table's rows, its jobs' offsets go back. They pause, or they would load the same again at once."""
    if not (loads := _loads_on(transaction.base, table)):
        return
    reason = "Its table was rolled back, and its offsets with it. RESUME loads the later messages again."
    for load in (each for each in loads if each.definition.state != STOPPED):
        paused = load.definition.in_state(PAUSED, transaction.home.now_ms(), reason)
        transaction.draft.add(load.putting(paused, _offsets_then(load, loads, past)))
    _rewind_rejected(transaction, past, loads)


def pausing_for_swap(snapshot: Snapshot, table: Table, now_ms: int) -> list[edits.PutFeed]:
    reason = (
        f"Another table has taken the name {table.name}. To load that, STOP this job and CREATE it anew, with the "
        "offsets of SHOW CREATE ROUTINE LOAD. RESUME goes on with the old table."
    )
    loads = (each for each in _loads_on(snapshot, table) if each.definition.state != STOPPED)
    return [each.putting(each.definition.in_state(PAUSED, now_ms, reason)) for each in loads]


def noting_old_name(snapshot: Snapshot, table: Table, column: Column) -> list[edits.PutFeed]:
    """A job notices the renaming only of columns that it knows, and it does not know those added since it began."""
    loads = (each for each in _loads_on(snapshot, table) if column.id not in dict(each.definition.columns))
    known = (column.id, column.name)
    return [each.putting(each.definition._replace(columns=(*each.definition.columns, known))) for each in loads]
