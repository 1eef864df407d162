"""The one way to change a state. Live commits and replay both come through here; it reads no clock and does no I/O.

Each edit checks all that it assumed before it changes anything, so a refused edit leaves the state as it was.
"""

from collections.abc import Callable, Sequence
from typing import Any

from shoal.catalog import apply_changes, apply_loads, apply_objects, apply_rowsets, apply_upkeep, edits
from shoal.catalog.state import State
from shoal.catalog.values import Receipt

_HANDLERS: dict[type[edits.Edit], Callable[[State, Any], Receipt | None]] = {
    edits.StartIncarnation: apply_upkeep.start_incarnation,
    edits.ReserveIds: apply_upkeep.reserve_ids,
    edits.CreateDatabase: apply_objects.create_database,
    edits.RenameDatabase: apply_objects.rename_database,
    edits.DropDatabase: apply_objects.drop_database,
    edits.CreateGroup: apply_objects.create_group,
    edits.CreateTable: apply_objects.create_table,
    edits.RenameTable: apply_objects.rename_table,
    edits.DropTable: apply_objects.drop_table,
    edits.RecoverTable: apply_objects.recover_table,
    edits.AddPartitions: apply_objects.add_partitions,
    edits.DropPartition: apply_objects.drop_partition,
    edits.RecoverPartition: apply_objects.recover_partition,
    edits.Purge: apply_upkeep.purge,
    edits.Place: apply_objects.place,
    edits.AlterTable: apply_changes.alter_table,
    edits.RenameGroup: apply_changes.rename_group,
    edits.DescribePartition: apply_changes.describe_partition,
    edits.ClearPartition: apply_changes.clear_partition,
    edits.ExpectPartitions: apply_changes.expect_partitions,
    edits.SetCounter: apply_changes.set_counter,
    edits.ReplaceRegister: apply_changes.replace_register,
    edits.BuildView: apply_rowsets.build_view,
    edits.CommitLoad: apply_loads.commit_load,
    edits.PrepareLoad: apply_loads.prepare_load,
    edits.CommitPrepared: apply_loads.commit_prepared,
    edits.AbortPrepared: apply_loads.abort_prepared,
    edits.AppendDictionary: apply_rowsets.append_dictionary,
    edits.Compact: apply_rowsets.compact,
    edits.DiscardRowsets: apply_rowsets.discard_rowsets,
    edits.ForgetLabels: apply_upkeep.forget_labels,
    edits.ForgetTransactions: apply_upkeep.forget_transactions,
    edits.ForgetGarbage: apply_upkeep.forget_garbage,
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
