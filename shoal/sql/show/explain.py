"""A plan in words, with Doris's for what Doris also has."""

from collections.abc import Iterator

from shoal.capacity.units import format_bytes
from shoal.search.indexes.definitions import ANN, INVERTED, NGRAM_BF, VectorIndex
from shoal.search.picking import DISTANCE, SCORE, Search
from shoal.sql.executor.run import QueryRun
from shoal.sql.planner.plan import LakeScan, Scan
from shoal.storage.partitions.details import described

_MAX_NAME_COUNT = 20
_WITHOUT_DUCKDB = "the picked rows are the answer, so DuckDB is not asked"
_MAX_SQL_CHARACTERS = 2000


def _measured(run: QueryRun, name: str) -> str:
    return f" [rows={run.steps[name].rows:,}, time={run.steps[name].seconds * 1000:.1f} ms]" if run.has_run else ""


def _sql(text: str) -> str:
    if len(text) > _MAX_SQL_CHARACTERS:
        return f"sql: {text[:_MAX_SQL_CHARACTERS]}..."
    return f"sql: {text}"


def _search_lines(search: Search) -> Iterator[str]:
    for index in search.indexes:
        if not index.name:
            yield f"  {index.column.name} is scanned, as it has no index for this"
            continue
        indexed_count = search.indexed_counts[index.name]
        rest = "" if indexed_count == search.searched_count else "; the others are scanned"
        kind = ANN if isinstance(index, VectorIndex) else NGRAM_BF if index.gram_size else INVERTED
        counts = f"{indexed_count:,} of {search.searched_count:,} rows"
        yield f"  index {index.name} ({kind} on {index.column.name}): {counts}{rest}"
    if search.scored:
        yield "  score: BM25, with the statistics of the whole table"
    if search.top:
        name = {SCORE: "score", DISTANCE: "distance"}.get(search.top.column, search.top.column.name)
        yield f"  keeps the first {search.top.row_count:,} by {name}"


def _scan_lines(scan: Scan, run: QueryRun) -> Iterator[str]:
    partitions = scan.partitions
    table = (scan.base or scan).table
    names = [name for name, *_ in described(scan.snapshot, table, partitions[:_MAX_NAME_COUNT])]
    if len(partitions) > _MAX_NAME_COUNT:
        names.append("...")
    listed = ",".join(names)
    counts = partitions["buckets"].tolist()
    chosen = sum(counts) if scan.buckets is None else sum(len(scan.buckets[count]) for count in counts)
    groups = scan.row_groups
    group_count, dead_count = len(groups), sum(each.row_count for each in groups) - scan.row_count()
    yield (
        f"SCAN {scan.name}: TABLE: "
        f"{table.name}({scan.view_name or table.name.partition('.')[2]}){_measured(run, scan.name)}"
    )
    yield f"  partitions={len(partitions)}/{len(scan.snapshot.partitions(table))} ({listed})"
    yield f"  tablets={chosen}/{sum(counts)}"
    if scan.search:
        yield from _search_lines(scan.search)
        yield f"  row groups={len(set(groups))}, with {scan.row_count():,} picked rows"
    else:
        yield f"  row groups={group_count}/{group_count + sum(scan.skipped_counts)}, with {scan.row_count():,} rows"
    if dead_count and not scan.search:
        yield f"  bitmaps leave out {dead_count:,} dead rows"
    if scan.merged_count:
        yield f"  rows with equal keys merge in {scan.merged_count} tablets"
    if scan in run.direct_scans:
        yield "  DuckDB reads the files itself"
    else:
        yield from (f"  {name} is searched for {wanted.decode()!r} first" for name, wanted in scan.substrings.items())
    if scan.has_slot_as_key:
        yield f"  {table.schema.key_columns[0].name} is read as its slot"


def _lake_lines(scan: LakeScan, run: QueryRun) -> Iterator[str]:
    table, files = scan.table, [scan.table.files[at] for at in scan.places]
    yield f"SCAN {scan.name}: LAKE TABLE: {table.name} ({table.kind}, {table.version}){_measured(run, scan.name)}"
    size = format_bytes(sum(each.size_bytes for each in files))
    yield f"  files={len(files)}/{len(table.files)} ({size} read, {len(table.files) - len(files)} skipped)"
    if deleted_count := sum(each.deletes is not None for each in files):
        yield f"  deletes apply to {deleted_count} files"
    if scan.search:
        yield from _search_lines(scan.search)
        yield f"  {scan.row_count():,} picked rows"
    yield from (f"  guessed: {each}" for each in table.notes)


def explain(run: QueryRun, heading: str = "") -> Iterator[str]:
    """The times of a run are summed over its threads, and include those of the steps within."""
    plan = run.plan
    yield f"RESULT: threads={run.threads}{heading}"
    yield from (f"  {line}" for line in (*plan.notes, _WITHOUT_DUCKDB if plan.direct_answer else _sql(plan.sql)))
    for exchange in plan.exchanges:
        yield f"  PER BUCKET {exchange.name}: buckets={len(exchange.buckets)}{_measured(run, exchange.name)}"
        for line in exchange.notes:
            yield f"    VHASH JOIN, {line}" if line.startswith("join") else f"    {line}"
        yield f"    {_sql(exchange.sql)}"
        yield from (f"    {line}" for scan in exchange.scans for line in _scan_lines(scan, run))
        yield from (f"    {line}" for line in (_lake_lines(exchange.lake, run) if exchange.lake else ()))
    for lake in plan.lakes.values():
        if not any(lake is exchange.lake for exchange in plan.exchanges):
            yield from (f"  {line}" for line in _lake_lines(lake, run))
    for scan in plan.scans.values():
        if not any(scan in exchange.scans for exchange in plan.exchanges):
            yield from (f"  {line}" for line in _scan_lines(scan, run))
