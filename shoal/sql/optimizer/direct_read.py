"""The rule for large scans that no other rule has helped: DuckDB reads their files itself, which it does fastest.

The cache is faster still, so a run gives it the scans whose columns are read again and again.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from sqlglot import exp

from shoal.catalog.schema import Column
from shoal.expressions import duckdb_pool
from shoal.recovery.cooling import are_remote
from shoal.sql.planner.plan import QueryPlan, Scan, grouping_sets, reference_to, sources_of
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.format.layout import ADDRESS
from shoal.storage.format.reader import DataFile, read_footer
from shoal.storage.key_models import VERSION
from shoal.storage.scan.cached_columns import decoded_bytes
from shoal.storage.scan.live_rows import live_counts
from shoal.storage.scan.tablets import RowGroup
from shoal.types.duckdb_types import duck_type

MIN_ROWS = 200_000
_CACHE_SHARE = 0.5  # One query may not push all others' columns out.


class DirectScan(NamedTuple):
    sql: str
    files: list[DataFile]
    columns: list[Column]
    row_count: int


def _may_stop_early(query: exp.Expr) -> bool:
    """Whether a query may need only its first rows.

    A file is checked whole before DuckDB sees it, which a look at its first rows should not wait for.
    """
    return any(
        each.args.get("limit")
        and not (each.args.get("order") or (isinstance(each, exp.Select) and grouping_sets(each)))
        for each in query.find_all(exp.Query)
    )


def _may_read_files(scan: Scan) -> bool:
    chunks = [chunk for own in scan.chunks.values() for chunk in own]
    rowsets = scan.snapshot.rowsets(scan.table, scan.partitions)
    return (
        all(isinstance(each, RowGroup) for each in chunks)
        and sum(scan.skipped_counts) <= len(chunks)
        and not re.search(r"[*?\[]", scan.paths.files.root)  # DuckDB would take such a path for a glob.
        and not scan.is_past  # Its files may be in packs.
        and not are_remote(scan.paths, scan.snapshot, rowsets).any()
        # DuckDB would also read the row groups that were left out for having only dead rows.
        and bool((live_counts(scan.paths, scan.snapshot, scan.table, rowsets) == rowsets["rows"]).all())
    )


def read_directly(plan: QueryPlan) -> None:
    in_buckets = {scan for exchange in plan.exchanges for scan in exchange.scans}
    whole = (
        each for each in plan.scans.values() if not (each.base or each.tablets or each.search) and each.buckets is None
    )
    large = [scan for scan in whole if scan not in in_buckets and scan.row_count() >= MIN_ROWS]
    if not large or _may_stop_early(plan.query):
        return
    mentioned = {column.name for column in plan.query.find_all(exp.Column)}
    for scan in large:
        columns = {name: column for name, column in scan.columns.items() if name in mentioned}
        is_plain = not any(column.type.is_nested or column in (VERSION, *ADDRESS) for column in columns.values())
        if columns and is_plain and not scan.merged_count:
            scan.used_columns, scan.is_direct = columns, _may_read_files(scan)
    for select in plan.query.find_all(exp.Select):
        _note_text_groups(plan, select)


def _note_text_groups(plan: QueryPlan, select: exp.Select) -> None:
    """DuckDB groups by a file's dictionary one value at a time, but by the cache's one row at a time."""
    sources = sources_of(select)
    scan = plan.scan_of(sources[0]) if len(sources) == 1 else None
    if scan is not None and scan.is_direct and not scan.substrings:  # with those, few rows are left to group
        keys = (reference_to(key) for keys in grouping_sets(select) or () for key in keys)
        columns = (scan.used_columns.get(key[1]) for key in keys if key)
        scan.is_grouped_by_text = any(column.type.is_text for column in columns if column)


def worth_caching(scans: Iterable[Scan], cache: Cache) -> list[Scan]:
    """Returns those of a run's direct scans whose columns have been read before, and fit in the cache."""
    by_table = defaultdict(list)
    for scan in scans:
        if not scan.is_grouped_by_text:
            by_table[scan.table.id].append(scan)
    chosen, room_bytes = [], cache.usable_bytes() * _CACHE_SHARE
    for table_id, own in by_table.items():
        columns = {column for scan in own for column in scan.used_columns.values()}
        files = {file for scan in own for file in scan.files}
        if cache.were_wanted(table_id, (column.cache_name for column in columns)):
            size_bytes = sum(decoded_bytes(file, column) for file in files for column in columns)
            if size_bytes <= room_bytes:
                chosen += own
                room_bytes -= size_bytes
    return chosen


def _select(columns: dict[str, Column], files: list[DataFile]) -> str:
    """Files know columns by id, and may lack those added later. But where they are all alike, DuckDB plans better
    if it is left to read them as they are."""
    source = f"[{', '.join(duckdb_pool.literal(file.path) for file in files)}], hive_partitioning = false"
    layouts = {(tuple(each.positions), tuple(each.names)) for each in map(read_footer, files)}
    stored = dict(zip(*layouts.pop(), strict=True)) if len(layouts) == 1 else {}
    if all(column.id in stored and not column.former_types for column in columns.values()):
        named = ", ".join(
            f"CAST({duckdb_pool.quote(stored[column.id])} AS {duck_type(column.type)}) AS {duckdb_pool.quote(name)}"
            for name, column in columns.items()
        )
        return f"SELECT {named} FROM read_parquet({source})"
    by_id = ", ".join(
        f"{column.id}: {{name: {duckdb_pool.literal(name)}, type: '{duck_type(column.type)}', "
        f"default_value: {duckdb_pool.literal(column.fill)}}}"
        for name, column in columns.items()
    )
    return f"SELECT * FROM read_parquet({source}, schema = MAP {{{by_id}}})"


def direct_scan(scan: Scan) -> DirectScan:
    """Makes the scan with which DuckDB reads the files itself. It has only the columns that have been checked."""
    files = sorted(scan.files)
    return DirectScan(_select(scan.used_columns, files), files, list(scan.used_columns.values()), scan.row_count())
