"""What an erasure will do, and what it cannot reach."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shoal.catalog.registers import Register, read_register
from shoal.catalog.schema import READOUTS_TABLE, REJECTED_TABLE
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.editlog.errors import InputError, NotFoundError
from shoal.recovery.copies.new_home import known_copies
from shoal.recovery.paths import HomePaths
from shoal.recovery.progress import Progress
from shoal.recovery.store.cold_stores import own_cold_stores, read_cold_stores
from shoal.recovery.store.location import is_url
from shoal.storage.erasure.rewrite import listing_partitions, users_of
from shoal.storage.erasure.search import Holding, dictionaries_with, find_holdings
from shoal.types import dtypes

MAX_VALUE_COUNT = 100_000


@dataclass(frozen=True)
class Erasure:
    """It never repeats the values, so it can be kept as a record."""

    column: str
    rows: dict[str, int]  # by table: stored rows, with the older versions, deleted rows and dropped partitions
    dictionaries: int  # that are written again
    not_reached: tuple[str, ...]  # a sentence for each place that may still have the values
    is_done: bool = False


class Plan(NamedTuple):
    holdings: list[Holding]
    group_ids: list[int]  # of the dictionaries
    table_ids: list[int]  # that have the column, or use one of those
    summary: Erasure


def _title(snapshot: Snapshot, table: Table) -> str:
    return table.name if snapshot.is_live(table.id) else f"{table.name} (dropped, id {table.id})"


def _tables_not_reached(snapshot: Snapshot, holdings: Sequence[Holding], texts: Sequence[str]) -> Iterator[str]:
    reached_ids = {each.table.id for each in holdings if each.column}
    for holding in holdings:
        table, column = holding.table, holding.column
        if column and column.type == dtypes.BITMAP:
            yield f"Column {column.name} of {table.name} holds bitmaps, which are not searched. Rebuild that table."
        elif column and not column.type.has_order:
            yield f"Column {column.name} of {table.name} is {column.type}, which is not searched. DELETE its rows."
        if len(listing_partitions(snapshot, holding, texts)[1]):
            yield f"A partition of {_title(snapshot, table)} lists one of the values. Replace or drop it."
        if column and table.group_id and table.schema.key_columns == (column,):
            for other in snapshot.members(table.group_id, with_dropped=True):
                if other.id not in reached_ids:
                    key = other.schema.key_columns[0].name
                    yield f"{other.name} has the same users under another name. Erase them there with --column {key}."
    for view in snapshot.tables_where(lambda each: each.source_ids, with_dropped=True):
        if not all(map(snapshot.find_table_by_id, view.schema.source_ids)):
            yield f"{_title(snapshot, view)} has rows from a table that is gone. Refresh it, or drop it with FORCE."
    for name in (f"{database}.{READOUTS_TABLE}" for database in snapshot.databases()):
        if snapshot.find_table_or_view(name):
            yield f"{name} keeps the conditions and split values of past runs. DELETE any rows that name these people."
    for name in (f"{database}.{REJECTED_TABLE}" for database in snapshot.databases()):
        if (kept := snapshot.find_table_or_view(name)) and len(snapshot.rowsets(kept)):
            yield f"{name} has rejected messages as they came. Replay them, or TRUNCATE it with FORCE, and erase again."
    if reached_ids.intersection(feed.table_id for feed in snapshot.feeds()):
        yield "Kafka's own messages, and a value that the reason of a paused routine load quotes until it is resumed."
    for name in read_register(snapshot, Register.LAKE_CATALOGS):
        yield f"The tables of catalog {name}. Delete from them with their own engine, and erase again for the cache."


def _copies_not_reached(paths: HomePaths) -> Iterator[str]:
    for place in known_copies(paths):
        if not paths.bucket or place != paths.bucket.url:
            remedy = "Delete it." if is_url(place) else "Erase them there too, or delete it."
            yield f"The backup or restored home in {place}, if it is still there. {remedy}"
    if paths.bucket:
        yield f"Folders that this home had before a restore, and copies that were restored from {paths.bucket.url}."
    for cold in sorted(set(read_cold_stores(paths.data)) - set(own_cold_stores(paths.data))):
        yield (
            f"The cold files in {cold.location.url}, of the folder that this one was copied or moved from. If that is "
            "gone, run `shoal meta cool`, which takes what is needed, and delete them."
        )
    for folder in sorted(paths.root.glob("before-salvage-*")):
        yield f"What a salvage set aside, in {folder}. Delete it once it is not needed."
    if any(paths.unclaimed.sizes()):
        yield f"The files that no commit names, in {paths.unclaimed.root}. Delete them once they are not needed."
    if paths.in_bucket or read_cold_stores(paths.data):
        yield "Earlier versions of objects, if the bucket keeps versions, and uploads that were never finished."
    yield "The files that were loaded, exports, and copies that were made without Shoal."


def make_plan(paths: HomePaths, snapshot: Snapshot, column: str, texts: Sequence[str], progress: Progress) -> Plan:
    if not 0 < len(texts) <= MAX_VALUE_COUNT or not all(texts):
        raise InputError(f"Give 1 to {MAX_VALUE_COUNT:,} values to erase, none of them empty.")
    holdings = list(find_holdings(paths, snapshot, column, texts, progress))
    group_ids = set(dictionaries_with(paths, snapshot, texts))
    # A dictionary may have outlived the tables that had the column.
    if not any(each.has_had_column for each in holdings) and all(users_of(snapshot, [each]) for each in group_ids):
        raise NotFoundError(f"No table has a column {column}. information_schema.columns lists them.")
    # Their rows' other values are in dictionaries too, and so are those of rows that were deleted earlier.
    group_ids |= {each for own in holdings for each in (own.table.group_id, *own.table.schema.dictionary_ids) if each}
    table_ids = {each.table.id for each in holdings} | {table.id for table in users_of(snapshot, group_ids)}
    rows = {_title(snapshot, each.table): int(each.row_counts.sum()) for each in holdings}
    not_reached = dict.fromkeys([*_tables_not_reached(snapshot, holdings, texts), *_copies_not_reached(paths)])
    return Plan(holdings, sorted(group_ids), sorted(table_ids), Erasure(column, rows, len(group_ids), (*not_reached,)))
