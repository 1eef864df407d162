"""What must hold between the relations. Checksums show that bytes are as written; these, that they made sense."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from shoal.catalog.relation import Relation
from shoal.catalog.schema import decode_schema
from shoal.catalog.state import NOT_COMMITTED, State
from shoal.catalog.values import DEAD_BIT, NO_GROUP, Rows, Status


def _is_ascending(relation: Relation) -> bool:
    previous = b""
    for keys, _ in relation.pages():
        ordered = np.frombuffer(keys, relation.layout.text_dtype)
        if keys[: ordered.itemsize] <= previous or not (ordered[1:] > ordered[:-1]).all():
            return False
        previous = keys[-ordered.itemsize :]
    return True


def _sums_match(owners: Rows, total_field: str, keys: NDArray[np.integer], amounts: NDArray[np.integer] | int) -> bool:
    """Whether every key is an owner's id, and each owner's field is the sum of the amounts under its id."""
    if not np.isin(keys, owners["id"]).all():
        return False
    owners = owners[owners["id"].argsort()]
    sums = np.zeros(len(owners), np.uint64)
    np.add.at(sums, owners["id"].searchsorted(keys), np.asarray(amounts, np.uint64))
    return bool((sums == owners[total_field]).all())


def _rows_by_rowset(entries: Relation) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
    """A page at a time, since the entries are most of the catalog."""
    ids, sums = [np.zeros(0, np.uint64)], [np.zeros(0, np.uint64)]
    for page in entries.pages():
        rows = entries.layout.join(*page)
        starts = np.flatnonzero(np.append(True, rows["rowset_id"][1:] != rows["rowset_id"][:-1]))
        ids.append(rows["rowset_id"][starts])
        sums.append(np.add.reduceat(rows["rows"], starts))
    return np.concatenate(ids), np.concatenate(sums)


def broken_invariants(state: State) -> Iterator[str]:
    databases, groups, tables = state.databases.scan(), state.groups.scan(), state.tables.scan()
    partitions = state.partitions.scan()
    rowsets = state.rowsets.scan()
    dropped = state.dropped.scan()
    ranges = state.tablet_ranges.scan()
    transactions = state.transactions.scan()
    labels = state.labels.scan()
    sources = state.sources.scan()
    live = tables[tables["live"] == 1]
    grouped = tables[tables["group_id"] != NO_GROUP]
    schemas = {each: decode_schema(state.blob(each)) for each in state.schemas.scan()["id"].tolist()}
    views = np.array([view.id for each in schemas.values() for view in each.views], np.uint64)
    held = np.array([each for schema in schemas.values() for each in schema.dictionary_ids], np.uint64)
    owner_ids = np.concatenate([tables["id"], tables["id"] | DEAD_BIT, views])
    is_segment = np.isin(rowsets["table_id"], groups["id"])
    segments = rowsets[is_segment]
    loaded = rowsets[~is_segment]
    last_tablets = np.sort(partitions["id"] + partitions["buckets"])
    follows = partitions["table_id"][1:] == partitions["table_id"][:-1]
    is_same_partition = rowsets["partition_id"][1:] == rowsets["partition_id"][:-1]
    is_same_partition &= rowsets["table_id"][1:] == rowsets["table_id"][:-1]
    ids = np.concatenate([each["id"] for each in (databases, groups, tables, partitions, rowsets, transactions)])
    rules = {
        "every relation is sorted by key": all(map(_is_ascending, state.relations.values())),
        "ids are unique and were reserved": len(np.unique(ids)) == len(ids) and (ids < state.next_id).all(),
        "each database, group and table has one name": state.names.count == len(databases) + len(groups) + len(live),
        "databases count their tables": _sums_match(databases, "table_count", live["database_id"], 1),
        "groups count their tables": _sums_match(groups, "table_count", np.append(grouped["group_id"], held), 1),
        "schemas count their tables": _sums_match(state.schemas.scan(), "table_count", tables["schema_id"], 1),
        "dropped tables are listed": np.isin(tables["id"][tables["live"] == 0], dropped["id"]).all(),
        "partitions belong to tables": np.isin(partitions["table_id"], tables["id"]).all(),
        "partitions do not overlap": (partitions["upper"][:-1] <= partitions["lower"][1:])[follows].all(),
        "each partition has its tablets": np.array_equal(last_tablets, ranges["last_tablet_id"]),
        "tablet ids do not overlap": (ranges["last_tablet_id"][:-1] < ranges["partition_id"][1:]).all(),
        "rowsets belong to tables or views": np.isin(loaded["table_id"], owner_ids).all(),
        "deleted rows belong to rowsets": np.isin(state.deleted.scan()["rowset_id"], rowsets["id"]).all(),
        "rowsets belong to partitions": np.isin(
            loaded["partition_id"], np.append(partitions["id"], dropped["id"])
        ).all(),
        "versions do not overlap": (rowsets["last_version"][:-1] < rowsets["first_version"][1:])[
            is_same_partition
        ].all(),
        "a rowset has the rows of its entries": _sums_match(rowsets, "rows", *_rows_by_rowset(state.entries)),
        "a dictionary has the keys of its segments": _sums_match(
            groups, "dictionary_length", segments["table_id"], segments["rows"]
        ),
        "open labels belong to prepared loads": np.isin(
            labels["transaction_id"][labels["committed_ms"] == NOT_COMMITTED],
            transactions["id"][transactions["status"] == Status.PREPARED],
        ).all(),
        "sources belong to tables": np.isin(sources["table_id"], tables["id"]).all(),
        "feeds belong to tables": np.isin(state.feeds.scan()["table_id"], tables["id"]).all(),
        "offsets belong to feeds": np.isin(state.offsets.scan()["feed_id"], state.feeds.scan()["id"]).all(),
        "spans belong to sources": np.isin(state.spans.scan()["source_id"], sources["id"]).all(),
        "no file in use is garbage": not np.isin(state.garbage.scan()["id"], rowsets["id"]).any(),
    }
    return (rule for rule, holds in rules.items() if not holds)
