"""Moves tables into a colocate group, or a group to another bucket count, by writing all their rows again."""

from collections.abc import Sequence

import numpy as np

from shoal.catalog import edits
from shoal.catalog.checks import check_fits_group
from shoal.catalog.draft import Draft
from shoal.catalog.schema import split_table_name
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Group, Rows, Table
from shoal.editlog.errors import InputError, NotFoundError
from shoal.sql.context import Context
from shoal.sql.parser.ast import Rebucket
from shoal.storage.partitions.router import Router
from shoal.storage.write import prepared_loads
from shoal.storage.write.late_rows import read_rowsets
from shoal.storage.write.transaction import WriteTransaction


def _new_group(draft: Draft, table: Table, name: str, buckets: int) -> Group:
    group_id = draft.catalog.reserve_ids()
    draft.add(edits.CreateGroup.of(group_id, table.database_id, name, table.schema.key_types, buckets))
    return draft.snapshot.group_by_id(group_id)


def _add_like(draft: Draft, table: Table, old: Rows, before: Snapshot, *, are_temporary: bool = False) -> None:
    """Adds partitions with the ranges and the names of these."""
    _, addition = draft.catalog.plan_partitions(table, old[["lower", "upper"]].tolist())
    details = tuple(map(before.detail, old["id"].tolist()))
    draft.add(addition._replace(details=details, is_temporary=are_temporary))


def _move(transaction: WriteTransaction, old: Table, group: Group) -> None:
    """Moves a table's rows into new buckets.

    The table keeps its id, and so its labels. Its dropped partitions are moved too, and can still be recovered.
    """
    draft, paths = transaction.draft, transaction.home.paths
    before = draft.snapshot
    if len(before.set_aside(old, are_temporary=True)):
        raise InputError(f"Table {old.name} has temporary partitions. Replace or drop them first.")
    transaction.will_move(old)
    partitions = before.partitions(old)
    dropped = before.set_aside(old, are_temporary=False)
    draft.purge(old, dropped)
    draft.drop_partitions(old, partitions, None, for_good=True)
    table = draft.alter(old, old.schema, buckets=group.buckets, group_id=group.id, stops_loads=True)
    if table.schema.is_list:  # a list is shown in the order of its ids, and one edit's ids follow the ranges
        for partition in np.sort(partitions, order="id").reshape(-1, 1):
            _add_like(draft, table, partition, before)
    elif len(partitions):
        _add_like(draft, table, partitions, before)
    rows = read_rowsets(paths, before, old, before.rowsets(old, partitions))
    transaction.write(Router(table, draft.snapshot), rows, are_new=False)
    for partition in dropped.reshape(-1, 1):  # they may overlap each other, so each is filled by itself
        _add_like(draft, table, partition, before, are_temporary=True)
        successor = draft.snapshot.set_aside(table, are_temporary=True)[-1:]
        rows = read_rowsets(paths, before, old, before.rowsets(old, partition))
        transaction.write(Router(table, draft.snapshot, successor, is_known=True), rows, are_new=False)
        old_id, new_id = int(partition["id"][0]), int(successor["id"][0])
        dropping = edits.DropTemporary(table.id, new_id, before.dropped_ms(old, old_id))
        transaction.add_after_rows(dropping, edits.MoveSpans(table.id, old_id, new_id))


def _require_none_prepared(transaction: WriteTransaction, tables: Sequence[Table]) -> None:
    """The commit would find them too, but only after all the work. A task's attempt is about to end by itself."""
    for prepared in prepared_loads.waiting(transaction.home, {table.id for table in tables}):
        if not prepared.task_key:
            raise prepared_loads.refusal(transaction.base, prepared)


def join_group(transaction: WriteTransaction, table: Table, name: str) -> None:
    """Moves a table into a colocate group. An empty name leaves the group, which moves nothing."""
    draft = transaction.draft
    group = draft.snapshot.find_group(name, split_table_name(table.name)[0]) if name else None
    if not name:
        draft.alter(table, table.schema, group_id=0)
    elif group is None or group.id != table.group_id:
        group = group or _new_group(draft, table, name, table.buckets)
        check_fits_group(group, table.name, table.schema.key_types, table.buckets)
        _require_none_prepared(transaction, [table])
        _move(transaction, table, group)


def rebucket(context: Context, transaction: WriteTransaction, statement: Rebucket) -> None:
    given = {key: value for key, value in statement.properties.items() if not key.startswith("replication_")}
    if given and (list(given) != ["buckets"] or not given["buckets"].isdecimal()):
        raise InputError('A colocate group has one property to set, as in SET ("buckets" = "32").')
    draft = transaction.draft
    old = draft.base.find_group(statement.group.table, statement.group.database or context.database)
    if old is None or not (members := draft.base.members(old.id)):
        raise NotFoundError(f"There is no colocate group {statement.group.table}. See SHOW PROC '/colocation_group'.")
    if int(given.get("buckets", old.buckets)) == old.buckets:
        return
    _require_none_prepared(transaction, members)
    draft.add(edits.RenameGroup(old.id, f"{old.name[:200]}#{old.id}"))  # dropped tables may keep it alive
    group = _new_group(draft, members[0], old.name, int(given["buckets"]))
    for table in members:
        transaction.will_rewrite(table)
    for table in members:
        _move(transaction, table, group)
