"""What a home's catalog holds now, by kind, database and table, and what in it will become a problem."""

from collections.abc import Iterator
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from shoal.capacity import shoal_model
from shoal.capacity.units import format_bytes
from shoal.catalog.internals import state_of
from shoal.catalog.service import DEFAULT_BUCKET_COUNT
from shoal.catalog.snapshot import Snapshot
from shoal.recovery.checkpointer import CheckpointPolicy
from shoal.recovery.cooling import are_remote
from shoal.recovery.home import Home
from shoal.recovery.status import read_status

FiguresByName = dict[str, NDArray[np.int64]]  # each with an entry for every table, or for every database

MANY_PARTITIONS = 8000
TINY_TABLET_BYTES = 1 << 20
MANY_TABLETS = 1000
_RISKS_OF_A_KIND = 10
_KINDS = {
    "databases": ("databases",),
    "tables": ("tables",),
    "names and schemas": ("names", "blobs", "schemas"),
    "partitions": ("partitions", "tablet_ranges"),
    "files": ("rowsets",),
    "tablet entries": ("entries", "deleted"),
    "colocate groups": ("groups",),
    "placements": ("placements",),
    "labels": ("labels",),
    "two-phase loads": ("transactions",),
    "dropped objects": ("dropped",),
    "files to delete": ("garbage",),
    "cooled files": ("cooled",),
    "routine loads": ("feeds", "offsets"),
}


class KindRow(TypedDict):
    kind: str
    count: int
    catalog_bytes: int


class Sizes(TypedDict):
    partitions: int
    tablets: int
    files: int
    rows: int
    data_bytes: int
    catalog_bytes: int


class DatabaseRow(Sizes):
    database: str
    tables: int


class TableUsage(Sizes):
    table: str


class Risk(TypedDict):
    risk: str
    table: str | None
    problem: str
    remedy: str


class Report(TypedDict):
    """What `shoal capacity report` prints as JSON."""

    home: str
    databases: int
    tables: int
    partitions: int
    tablets: int
    files: int
    data_bytes: int
    local_file_bytes: int
    remote_file_bytes: int
    past_bytes: int
    catalog_bytes: int
    expected_resident_bytes: int
    image_bytes: int
    log_bytes: int
    expected_restart_seconds: float
    by_kind: list[KindRow]
    by_database: list[DatabaseRow]
    by_table: list[TableUsage]
    risks: list[Risk]


def _table_figures(snapshot: Snapshot) -> tuple[NDArray[np.int64], FiguresByName]:
    state = state_of(snapshot)
    (table_ids, tablets) = snapshot.tablets_by_table()

    def totals(name: str, *fields: str) -> list[NDArray[np.int64]]:
        """For each table, how many rows of a relation it has, and then the sum of each field over them.

        The relation is read a page at a time, since it may have tens of millions of rows.
        """
        relation = state.relations[name]
        sums = np.zeros((1 + len(fields), len(table_ids)), np.int64)
        if not len(table_ids):
            return list(sums)
        for page in relation.pages():
            rows = relation.layout.join(*page)
            at = np.minimum(table_ids.searchsorted(rows["table_id"].astype(np.int64)), len(table_ids) - 1)
            is_live = table_ids[at] == rows["table_id"].astype(np.int64)
            for total, amounts in zip(
                sums, [1, *(rows[field][is_live].astype(np.int64) for field in fields)], strict=True
            ):
                np.add.at(total, at[is_live], amounts)
        return list(sums)

    [partitions] = totals("partitions")
    [files] = totals("rowsets")
    (entries, rows, data_bytes) = totals("entries", "rows", "bytes")
    own_bytes = (
        partitions * shoal_model.PARTITION_BYTES + files * shoal_model.FILE_BYTES + entries * shoal_model.TABLET_BYTES
    )
    figures = {"partitions": partitions, "tablets": tablets, "files": files, "rows": rows, "data_bytes": data_bytes}
    return table_ids, figures | {"catalog_bytes": own_bytes + shoal_model.TABLE_BYTES}


def _largest(figures: FiguresByName, count: int) -> list[int]:
    """The indexes of the entries that take the most of the catalog."""
    return [int(at) for at in np.argsort(-figures["catalog_bytes"], kind="stable")[:count]]


def _sizes(figures: FiguresByName, at: int) -> Sizes:
    return {
        "partitions": int(figures["partitions"][at]),
        "tablets": int(figures["tablets"][at]),
        "files": int(figures["files"][at]),
        "rows": int(figures["rows"][at]),
        "data_bytes": int(figures["data_bytes"][at]),
        "catalog_bytes": int(figures["catalog_bytes"][at]),
    }


def _table_risks(snapshot: Snapshot, table_ids: NDArray[np.int64], figures: FiguresByName) -> Iterator[Risk]:
    tablets = figures["tablets"]
    partitions = figures["partitions"]
    data_bytes = figures["data_bytes"]
    buckets = tablets // np.maximum(partitions, 1)
    is_tiny = data_bytes < tablets * TINY_TABLET_BYTES
    is_overbucketed = is_tiny & (buckets > DEFAULT_BUCKET_COUNT) & (figures["rows"] > 0)
    kinds = {
        "many_partitions": (
            partitions >= MANY_PARTITIONS,
            "has {partitions:,} partitions. Each is a file to open, and a Doris frontend has failed past 10,000.",
            "Drop old partitions, or load into a table with a wider --partition-unit.",
        ),
        "tiny_tablets": (
            is_tiny & (tablets >= MANY_TABLETS) & (partitions > 1),
            "has {tablets:,} tablets of {size} on average, so scans spend their time opening them.",
            "Load into a table with a wider --partition-unit, or with fewer --buckets.",
        ),
        "too_many_buckets": (
            is_overbucketed,
            "has {buckets:,} buckets, which leaves {size} for each tablet.",
            f"Unless it will grow a great deal, load it into a new table with --buckets {DEFAULT_BUCKET_COUNT}.",
        ),
    }
    for kind, (is_at_risk, problem, remedy) in kinds.items():
        [at_risk] = np.nonzero(is_at_risk)
        for at in at_risk[np.argsort(-tablets[at_risk], kind="stable")][:_RISKS_OF_A_KIND].tolist():
            name = snapshot.table_by_id(table_ids[at]).name
            size = format_bytes(data_bytes[at] / tablets[at])
            words = problem.format(partitions=partitions[at], tablets=tablets[at], buckets=buckets[at], size=size)
            yield {"risk": kind, "table": name, "problem": f"{name} {words}", "remedy": remedy}
        if len(at_risk) > _RISKS_OF_A_KIND:
            more = f"{len(at_risk) - _RISKS_OF_A_KIND:,} smaller tables have the same problem."
            yield {"risk": kind, "table": None, "problem": more, "remedy": remedy}


def make_report(home: Home, top_count: int = 20) -> Report:
    """`home` was opened just now. Only the largest `top_count` databases and tables are listed."""
    snapshot = home.snapshot()
    status = read_status(home)
    recovered = home.recovered
    relations = state_of(snapshot).relations
    tables = state_of(snapshot).tables.scan()
    table_ids, figures = _table_figures(snapshot)
    database_ids = state_of(snapshot).databases.scan()["id"]
    owners = database_ids.searchsorted(tables["database_id"][tables["live"] == 1])
    by_database = {
        name: np.bincount(owners, values, len(database_ids)).astype(np.int64)
        for name, values in ({"tables": np.ones(len(owners))} | figures).items()
    }
    risks = list(_table_risks(snapshot, table_ids, figures))
    largest = int(figures["tablets"].max(initial=0))
    image_bytes = recovered.image.size_bytes if recovered.image else 0
    if status["checkpoint_error"] or recovered.tail.size_bytes > 4 * CheckpointPolicy().due_bytes(image_bytes):
        problem = f"Checkpoints are behind by {recovered.tail.record_count:,} commits, which a restart has to replay."
        remedy = "Run `shoal meta checkpoint`, or call checkpoint() in the process that is writing."
        problem = f"{problem} {status['checkpoint_error'] or ''}".strip()
        risks.append({"risk": "checkpoints_behind", "table": None, "problem": problem, "remedy": remedy})
    rowsets = state_of(snapshot).rowsets.scan()
    is_remote = are_remote(home.paths, snapshot, rowsets)
    return {
        "home": status["home"],
        "databases": status["databases"],
        "tables": status["tables"],
        "partitions": status["partitions"],
        "tablets": status["tablets"],
        "files": status["rowsets"],
        "data_bytes": int(figures["data_bytes"].sum()),
        "local_file_bytes": int(rowsets["file_bytes"][~is_remote].sum()),
        "remote_file_bytes": int(rowsets["file_bytes"][is_remote].sum()),
        "past_bytes": status["past_bytes"],
        "catalog_bytes": status["array_bytes"],
        "expected_resident_bytes": round(shoal_model.resident_bytes(status["array_bytes"], largest)),
        "image_bytes": image_bytes,
        "log_bytes": status["log_bytes"],
        "expected_restart_seconds": round(
            shoal_model.restart_seconds(image_bytes, recovered.tail.size_bytes, largest), 3
        ),
        "by_kind": [
            {
                "kind": kind,
                "count": relations[names[0]].count,
                "catalog_bytes": sum(relations[name].count * relations[name].layout.dtype.itemsize for name in names),
            }
            for kind, names in _KINDS.items()
        ],
        "by_database": [
            {
                "database": state_of(snapshot).blob(int(database_ids[at])).decode(),
                "tables": int(by_database["tables"][at]),
                **_sizes(by_database, at),
            }
            for at in _largest(by_database, top_count)
        ],
        "by_table": [
            {"table": snapshot.table_by_id(table_ids[at]).name, **_sizes(figures, at)}
            for at in _largest(figures, top_count)
        ],
        "risks": risks,
    }
