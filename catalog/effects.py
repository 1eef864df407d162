"""What an edit touches, for an engine that orders its transactions and looks after their files."""

from shoal.catalog import edits


def new_rowsets(edit: edits.Edit) -> list[edits.Rowset]:
    """Returns the rowsets whose files the catalog answers for once the edit is committed."""
    match edit:
        case edits.CommitLoad():
            return [rowset for _, rowset in edit.files]
        case edits.PrepareLoad():
            return new_rowsets(edit.load)
        case edits.AppendDictionary():
            return [edit.segment]
        case edits.Compact() | edits.BuildView() | edits.ReplaceRowset() | edits.MarkDead() | edits.DeleteRows():
            return [edit.output]
    return []


def changed_id(edit: edits.Edit) -> int | None:
    """The table or group that it changes in another way than by adding rows."""
    match edit:
        case edits.RenameTable() | edits.DropTable() | edits.RecoverTable() | edits.AlterTable():
            return edit.id
        case edits.ReplaceSchema() | edits.RenameGroup():
            return edit.id
        case edits.AddPartitions() | edits.DropPartition() | edits.RecoverPartition() | edits.Purge():
            return edit.table_id
        case edits.ClearPartition() | edits.RecyclePartition() | edits.DeleteRows():
            return edit.table_id
    return None
