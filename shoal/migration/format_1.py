"""Brings a home from format 1 to format 2.

Each step is one commit that leaves the home whole, and finds by itself whether it is still needed. The format is
recorded last. So after a kill at any point, the next writer simply starts over.
"""

from contextlib import suppress
from functools import partial

from shoal.catalog.draft import Draft
from shoal.catalog.registers import Register, change_register, read_register
from shoal.catalog.schema import UNIQUE, Schema, View
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.editlog import failpoints, record
from shoal.editlog.errors import DamageError, InputError
from shoal.editlog.logging import get_logger
from shoal.migration import loaded_files, misplaced_rows
from shoal.recovery.home import Home
from shoal.recovery.progress import Progress
from shoal.scheduling.threads import core_count
from shoal.storage.views.definition import ViewDefinition
from shoal.storage.write.manager import TransactionManager
from shoal.storage.write.transaction import WriteTransaction
from shoal.types import dtypes

FORMAT_VERSION = 2
_NOT_UPGRADED = "An earlier release computed its rows in a way that its query no longer means."
_NO_DEFINITION = ViewDefinition(sources=(), conditions=(), keys=(), measures=(), is_grouped=True)

_log = get_logger("migration")


def is_migrated(snapshot: Snapshot) -> bool:
    """Format 1 did not record itself here."""
    return "version" in read_register(snapshot, Register.FORMAT)


def has_migrated_files(snapshot: Snapshot) -> bool:
    return "has_migrated_files" in read_register(snapshot, Register.FORMAT)


def _is_old(view: View) -> bool:
    return bool(record.decode(view.definition)[0] == 1)


def _has_old_view(schema: Schema) -> bool:
    return any(map(_is_old, schema.views))


def _upgraded(table: Table, view: View, draft: Draft | None = None) -> View:
    """Only a writer has a draft, and so can make a view anew."""
    from shoal.migration.views import remake_view, upgrade_view  # it needs the SQL parser, which is slow to import

    if not _is_old(view):
        return view
    upgraded = upgrade_view(table, view)
    if upgraded is None and draft is not None and not view.failure:
        upgraded = remake_view(draft, table, view)
    return upgraded or view._replace(definition=_NO_DEFINITION.encode(), failure=_NOT_UPGRADED)


def _upgrade_views(table_id: int, transaction: WriteTransaction) -> None:
    table = transaction.base.table_by_id(table_id)
    views = tuple(_upgraded(table, view, transaction.draft) for view in table.schema.views)
    transaction.draft.replace_schema(table, table.schema._replace(views=views))
    transaction.commit()


def _json_keys(schema: Schema) -> set[int]:
    keys = {*schema.sort_by, *schema.bucket_by, *schema.listed_by}
    return {column.id for column in schema.columns if column.id in keys and column.type.is_json}


def _make_keys_text(table_id: int, transaction: WriteTransaction) -> None:
    """JSON was any text. It is now written in one spelling, in which a key would no longer find its older rows."""
    table = transaction.base.table_by_id(table_id)
    ids = _json_keys(table.schema)
    columns = tuple(each._replace(type=dtypes.STRING) if each.id in ids else each for each in table.schema.columns)
    transaction.draft.replace_schema(table, table.schema._replace(columns=columns))
    transaction.commit()


def migrate(home: Home, progress: Progress) -> None:
    """Nothing else writes to the home yet."""
    transactions, snapshot = TransactionManager(home, core_count()), home.snapshot()
    if loaded_files.keep_labels(home):  # this is first, since upkeep would soon forget the old ones
        change_register(home, Register.FORMAT, lambda entries: entries.update(has_migrated_files=True))
    for table in snapshot.tables_where(_json_keys, with_dropped=True):
        transactions.run(partial(_make_keys_text, table.id))
        failpoints.reach("migration.step_done")
    snapshot = home.snapshot()
    for table in snapshot.tables_where(_has_old_view, with_dropped=True):
        transactions.run(partial(_upgrade_views, table.id))
        failpoints.reach("migration.step_done")
    for misplaced in list(misplaced_rows.find(home.paths, snapshot, progress)):
        misplaced_rows.mend(transactions, misplaced, progress)
        _log.warning("mended rows that were in a wrong slot or bucket", table=misplaced.table.name)
        failpoints.reach("migration.step_done")
    for table in home.snapshot().tables_where(lambda schema: schema.model == UNIQUE):
        with suppress(DamageError):  # A damaged file stops only the queries that read it.
            transactions.shared.mark(table.id, home.snapshot().partitions(table)["id"].tolist(), progress)
        failpoints.reach("migration.step_done")
    # A prepared load may yet bring rows in the wrong buckets. Then the next writer has to look again.
    doubtful = {table.id for table in snapshot.tables_where(misplaced_rows.may_have_wrong_buckets)}
    if not any(each.table_id in doubtful for each in snapshot.prepared()):
        change_register(home, Register.FORMAT, lambda entries: entries.update(version=FORMAT_VERSION))


def read_in_place(home: Home, progress: Progress, *, is_checked: bool) -> None:
    """A reader may change nothing. Its views are upgraded in memory, and it refuses rows that need mending."""
    snapshot = home.snapshot()
    if is_checked and (misplaced := next(misplaced_rows.find(home.paths, snapshot, progress), None)):
        raise InputError(
            f"An earlier release put rows of {misplaced.table.name} in a wrong slot or bucket, so answers would be "
            f"wrong. No row is lost. `shoal meta migrate --home {home.paths.root}` mends it, as does any write."
        )
    tables = snapshot.tables_where(_has_old_view)
    home.show_views({view: _upgraded(table, view) for table in tables for view in table.schema.views})
