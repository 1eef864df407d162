"""Moves tables into a colocate group, or a group to another bucket count, by writing all their rows again."""

from collections.abc import Sequence

import numpy as np

from shoal.catalog import edits
from shoal.catalog.checks import check_fits_group
from shoal.catalog.draft import Draft
from shoal.catalog.schema import split_table_name
from shoal.catalog.values import Group, Table
from shoal.editlog.errors import InputError, NotFoundError
from shoal.sql.context import Context
from shoal.sql.parser.ast import Rebucket
from shoal.sql.writing import Writer, new_label, writing
from shoal.storage.scan.tablets import scan_table


def _new_group(draft: Draft, table: Table, name: str, buckets: int) -> Group:
    group_id = draft.catalog.reserve_ids()
    draft.add(edits.CreateGroup.of(group_id, table.database_id, name, table.schema.key_types, buckets))
    return draft.snapshot.group_by_id(group_id)


def _move(context: Context, draft: Draft, writer: Writer, old: Table, group: Group) -> None:
    """The table keeps its id, and so its labels. Its dropped partitions could not come back, and go for good."""
    before, home = draft.snapshot, context.engine.home
    if len(before.set_aside(old, are_temporary=True)):
        raise InputError(f"Table {old.name} has temporary partitions. Replace or drop them first.")
    partitions = before.partitions(old)
    draft.expect(old, partitions, no_others=True)
    draft.purge(old, before.set_aside(old, are_temporary=False))
    draft.drop_partitions(old, partitions, for_good=True)
    table = draft.alter(old, old.schema, buckets=group.buckets, group_id=group.id, stops_loads=True)
    # A list is shown in the order of its ids.
    for own in (
        np.sort(partitions, order="id").reshape(-1, 1) if table.schema.is_list else [partitions] * bool(len(partitions))
    ):
        _, addition = home.plan_partitions(table, own[["lower", "upper"]].tolist())
        draft.add(addition._replace(details=tuple(map(before.detail, own["id"].tolist()))))
    rows = scan_table(home.paths, before, old, old.schema.columns, keeps_deletions=True)
    writer.write(writer.read(table, (batch for each in rows for batch in each.to_batches())), new_label())


def join_group(context: Context, draft: Draft, writer: Writer, table: Table, name: str) -> None:
    """An empty name leaves the group, which moves nothing."""
    group = draft.snapshot.find_group(name, split_table_name(table.name)[0]) if name else None
    if not name:
        draft.alter(table, table.schema, group_id=0)
    elif group is None or group.id != table.group_id:
        group = group or _new_group(draft, table, name, table.buckets)
        check_fits_group(group, table.name, table.schema.key_types, table.buckets)
        _move(context, draft, writer, table, group)


def _members(draft: Draft, group: Group) -> Sequence[Table]:
    tables = draft.snapshot.state.tables.scan()
    return list(
        map(draft.snapshot.table_by_id, tables["id"][(tables["group_id"] == group.id) & (tables["live"] == 1)].tolist())
    )


def rebucket(context: Context, statement: Rebucket) -> None:
    given = {key: value for key, value in statement.properties.items() if not key.startswith("replication_")}
    if given and (list(given) != ["buckets"] or not given["buckets"].isdecimal()):
        raise InputError('A colocate group has one property to set, as in SET ("buckets" = "32").')

    def attempt(draft: Draft) -> None:
        old = draft.base.find_group(statement.group.table, statement.group.database or context.database)
        if old is None or not (members := _members(draft, old)):
            raise NotFoundError(
                f"There is no colocate group {statement.group.table}. See SHOW PROC '/colocation_group'."
            )
        if int(given.get("buckets", old.buckets)) != old.buckets:
            draft.add(edits.RenameGroup(old.id, f"{old.name[:200]}#{old.id}"))  # dropped tables may keep it alive
            group = _new_group(draft, members[0], old.name, int(given["buckets"]))
            with writing(context, draft) as writer:
                for table in members:
                    _move(context, draft, writer, table, group)
                writer.commit()

    context.retrying(attempt)
