"""Decides which of a table's rowsets are sorted together. New loads form a small run, and small runs are merged.

Each run has a folder in the cache, with a list of its members. The lists only save work: an entry is named for the
very chunks that it holds, so a wrong or missing list cannot change an answer.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shoal.catalog.schema import Column
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Rows, Table
from shoal.recovery.paths import HomePaths
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.key_models import merges_on_read
from shoal.storage.order import run_store
from shoal.storage.order.run_store import RunPlan
from shoal.storage.scan.cached_columns import MIN_CACHED_ROWS
from shoal.storage.scan.live_rows import live_counts
from shoal.storage.scan.tablets import plan_chunks

_MOST_SMALL_RUNS = 4  # Each costs a query a step for every user.
_MEMBERS = "members"

Members = frozenset[str]


class TablePlan(NamedTuple):
    runs: dict[int, list[RunPlan]]  # by bucket
    unread: Rows  # the rowsets that no run has, with their live rows


def folders_by_time(table: Table, cache: Cache) -> dict[int, list[str]]:
    """Lists the folders of a table's runs, by the id of their time column, or 0 for none."""
    folders = defaultdict(list)
    for folder in cache.folders(f"{table.id}/order-"):
        folders[int(folder.split("-")[1])].append(folder)
    return folders


def _members(table: Table, rowsets: Rows) -> dict[str, list[int]]:
    """Gives each member its places in `rowsets`. It is a rowset's live rows, or where rows merge, a partition's."""
    places = defaultdict(list)
    for at, owner in enumerate(rowsets["partition_id" if merges_on_read(table.schema) else "id"].tolist()):
        places[owner].append(at)
    names = [".".join(map(str, each)) for each in rowsets[["incarnation", "id", "rows"]].tolist()]
    return {"+".join(names[at] for at in own): own for own in places.values()}


def _read_members(row: pa.Table) -> Members:
    return frozenset(row[0].to_pylist())


def _merged(runs: list[Members], row_counts: Mapping[str, int], full_rows: int) -> list[Members]:
    """Merges the smallest runs if there are too many. A run joins only half its rows or more, so few move often."""

    def rows(run: Members) -> int:
        return sum(map(row_counts.__getitem__, run))

    runs = sorted(runs, key=rows, reverse=True)
    if sum(rows(run) < full_rows for run in runs) <= _MOST_SMALL_RUNS:
        return runs
    joined = runs.pop() | runs.pop()
    while runs and rows(runs[-1]) < min(2 * rows(joined), full_rows):
        joined |= runs.pop()
    return [*runs, joined]


class RunChooser:
    """Groups members into runs, keeping the runs that the cache has. `prefix` is what their folders begin with."""

    def __init__(self, cache: Cache | None, prefix: str, row_counts: Mapping[str, int], wanted: Members) -> None:
        """`row_counts` has every member. Runs from the cache may have others than those that are `wanted`."""
        self._cache, self._prefix, self._row_counts = cache, prefix, row_counts
        self.known = (
            {each: cache.read(f"{each}/{_MEMBERS}", _read_members) for each in cache.folders(prefix)} if cache else {}
        )
        self.runs: list[Members] = []
        for run in sorted(filter(None, self.known.values()), key=len, reverse=True):
            if run <= row_counts.keys() and run & wanted and all(map(run.isdisjoint, self.runs)):
                self.runs.append(run)
        self.fresh = wanted.difference(*self.runs)

    def _is_worth_keeping(self, run: Members) -> bool:
        return sum(map(self._row_counts.__getitem__, run)) >= MIN_CACHED_ROWS

    def add_fresh(self, bucket_count: int) -> None:
        """Makes a run of the members that have none, and removes the runs that it replaces or that are spoilt."""
        if self.fresh:
            self.runs.append(self.fresh)
        if self._is_worth_keeping(self.fresh):
            self.runs = _merged(self.runs, self._row_counts, bucket_count * run_store.MOST_RUN_ROWS // 2)
        for folder, listed in self.known.items():
            is_spoilt = listed is not None and not listed <= self._row_counts.keys()
            if self._cache and (is_spoilt or (listed is not None and any(listed < run for run in self.runs))):
                self._cache.remove(folder)

    def folder_of(self, run: Members) -> str | None:
        if self._cache is None or not self._is_worth_keeping(run):
            return None
        folder = self._prefix + hashlib.sha256(" ".join(sorted(run)).encode()).hexdigest()[:16]
        self._cache.use([folder])
        if self.known.get(folder) is None and self._cache.admits(folder):
            self._cache.write(f"{folder}/{_MEMBERS}", pa.table({_MEMBERS: sorted(run)}))
        return folder


def plan_runs(
    paths: HomePaths,
    snapshot: Snapshot,
    table: Table,
    time: Column | None,
    needed: Rows | None,
    cache: Cache | None,
    *,
    only_extends: bool = False,
) -> TablePlan:
    """`needed` are the partitions that must be read, or None for all. Runs from the cache may have others too.

    With `only_extends`, it plans only the new runs that the rowsets since the newest sorted one call for.
    """
    rowsets = snapshot.rowsets(table)
    rowsets["rows"] = live_counts(paths, snapshot, table, rowsets)
    members = _members(table, rowsets)
    counts = rowsets["rows"].tolist()
    row_counts = {name: sum(counts[at] for at in places) for name, places in members.items()}
    is_needed = np.isin(rowsets["partition_id"], (rowsets["partition_id"] if needed is None else needed["id"])).tolist()
    wanted = frozenset(name for name, places in members.items() if is_needed[places[0]])

    chooser = RunChooser(cache, f"{table.id}/order-{time.id if time else 0}-", row_counts, wanted)
    if only_extends:
        # A run that a change has spoilt is left to a query, since sorting it again could take longer than the load.
        ids = {name: int(rowsets["id"][places].min()) for name, places in members.items()}
        newest = max((ids[name] for run in chooser.runs for name in run), default=math.inf)
        chooser.fresh = frozenset(name for name in chooser.fresh if ids[name] > newest)
    chooser.add_fresh(table.buckets)

    plans: dict[int, list[RunPlan]] = defaultdict(list)
    is_unread = np.ones(len(rowsets), np.bool_)
    for run in chooser.runs:
        if only_extends and run in chooser.known.values():
            continue
        folder, places = chooser.folder_of(run), sorted(at for name in run for at in members[name])
        is_unread[places] = False
        for bucket, chunks in plan_chunks(paths, snapshot, table, rowsets[places]).items():
            plans[bucket].append(RunPlan(folder, chunks))
    return TablePlan(dict(sorted(plans.items())), rowsets[is_unread])
