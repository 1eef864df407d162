"""The one way to change a state. Live commits and replay both come through here; it reads no clock and does no I/O.

Each edit checks all that it assumed before it changes anything, so a refused edit leaves the state as it was.
"""

from collections.abc import Callable, Sequence
from typing import Any

from shoal.catalog import edits
from shoal.catalog.apply import alter, dead_rows, feeds, loads, objects, rowsets, sources, upkeep
from shoal.catalog.state import State
from shoal.catalog.values import Receipt

_HANDLERS: dict[type[edits.Edit], Callable[[State, Any], Receipt | None]] = {
    edits.StartIncarnation: upkeep.start_incarnation,
    edits.ReserveIds: upkeep.reserve_ids,
    edits.CreateDatabase: objects.create_database,
    edits.RenameDatabase: objects.rename_database,
    edits.DropDatabase: objects.drop_database,
    edits.CreateGroup: objects.create_group,
    edits.CreateTable: objects.create_table,
    edits.RenameTable: objects.rename_table,
    edits.DropTable: objects.drop_table,
    edits.RecoverTable: objects.recover_table,
    edits.AddPartitions: objects.add_partitions,
    edits.DropPartition: objects.drop_partition,
    edits.RecoverPartition: objects.recover_partition,
    edits.Purge: upkeep.purge,
    edits.Place: objects.place,
    edits.AlterTable: alter.alter_table,
    edits.RenameGroup: alter.rename_group,
    edits.DescribePartition: alter.describe_partition,
    edits.ClearPartition: alter.clear_partition,
    edits.RecyclePartition: alter.recycle_partition,
    edits.DropTemporary: alter.drop_temporary,
    edits.ReplaceSchema: alter.replace_schema,
    edits.ExpectPartitions: alter.expect_partitions,
    edits.SetCounter: alter.set_counter,
    edits.ReplaceRegister: alter.replace_register,
    edits.BuildView: rowsets.build_view,
    edits.CommitLoad: loads.commit_load,
    edits.PrepareLoad: loads.prepare_load,
    edits.CommitPrepared: loads.commit_prepared,
    edits.AbortPrepared: loads.abort_prepared,
    edits.AppendDictionary: rowsets.append_dictionary,
    edits.Compact: rowsets.compact,
    edits.ReplaceRowset: rowsets.replace_rowset,
    edits.DiscardRowsets: rowsets.discard_rowsets,
    edits.NoteSources: sources.note_sources,
    edits.VacateSpans: sources.vacate_spans,
    edits.MoveSpans: sources.move_spans,
    edits.RewindLoads: sources.rewind_loads,
    edits.ForgetFrames: sources.forget_frames,
    edits.ForgetLabels: upkeep.forget_labels,
    edits.ForgetTransactions: upkeep.forget_transactions,
    edits.ForgetGarbage: upkeep.forget_garbage,
    edits.ForgetFiles: upkeep.forget_files,
    edits.CoolRowsets: rowsets.cool_rowsets,
    edits.ExpectRowsets: dead_rows.expect_rowsets,
    edits.MarkDead: dead_rows.mark_dead,
    edits.DeleteRows: dead_rows.delete_rows,
    edits.PutFeed: feeds.put_feed,
    edits.AdvanceFeed: feeds.advance_feed,
}


def apply_commit(state: State, time_ms: int, commit: Sequence[edits.Edit]) -> Receipt | None:
    """Apply the next record, and return its last edit's result.

    If an edit after the first is refused, the earlier ones have changed the state, and the caller must discard it.
    """
    previous_ms = state.time_ms
    state.position += 1
    state.time_ms = time_ms
    result = None
    try:
        for edit in commit:
            result = _HANDLERS[type(edit)](state, edit)
    except BaseException:
        state.position -= 1
        state.time_ms = previous_ms
        raise
    return result
