"""Edits to the jobs that load tables from queues, and to how far each has read."""

from shoal.catalog import edits
from shoal.catalog.apply.objects import live_table
from shoal.catalog.state import OFFSETS, State, id_key, pair_key, rows_of
from shoal.catalog.values import FeedTotals
from shoal.editlog.errors import ConflictError

_NEW_FEED = (0, 0, *FeedTotals())


def put_feed(state: State, edit: edits.PutFeed) -> None:
    key = pair_key(edit.table_id, edit.id)
    epoch, *rest = state.feeds.get(key) or _NEW_FEED
    if epoch != edit.old_epoch or state.table_row(edit.table_id) is None:
        raise ConflictError("The routine load or its table has been changed meanwhile. Try it again.")
    if edit.offsets is not None or not edit.definition:
        state.offsets.delete(key)
    if not edit.definition:
        state.feeds.delete(key)
        state.blobs.delete(id_key(edit.id))
        return
    state.feeds.put(key, epoch + 1, *rest)
    state.replace_blob(edit.id, edit.definition)
    for partition, offset in edit.offsets or ():
        state.offsets.put(OFFSETS.key.pack(edit.table_id, edit.id, partition), offset)


def advance_feed(state: State, edit: edits.AdvanceFeed) -> None:
    """A partition that has no offset yet is read from 0."""
    live_table(state, edit.table_id)
    key = pair_key(edit.table_id, edit.id)
    epoch, _, *totals = state.feeds.get(key) or _NEW_FEED
    if epoch != edit.epoch:
        raise ConflictError("The routine load has been paused or changed meanwhile.")
    moves = [(OFFSETS.key.pack(edit.table_id, edit.id, each), start, stop) for each, start, stop in edit.offsets]
    if any((state.offsets.get(offset_key) or (0,)) != (start,) for offset_key, start, _ in moves):
        raise ConflictError("Another task has loaded these messages meanwhile.")
    for offset_key, _, stop in moves:
        state.offsets.put(offset_key, stop)
    state.feeds.put(key, epoch, state.time_ms, *map(sum, zip(totals, edit.totals, strict=True)))


def forget_feeds(state: State, table_id: int) -> None:
    for feed_id in rows_of(state.feeds, table_id)["id"].tolist():
        state.blobs.delete(id_key(feed_id))
    state.feeds.delete(id_key(table_id))
    state.offsets.delete(id_key(table_id))
