"""Three rules that pass over what a scan's domains rule out: partitions, buckets and row groups."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, product
from typing import Any

import numpy as np
import pyarrow as pa

from shoal.catalog.memory_cache import cached
from shoal.catalog.schema import Column
from shoal.catalog.values import MAX_BOUND, MIN_BOUND, Rows
from shoal.sql.planner.domains import Domain
from shoal.sql.planner.plan import Scan
from shoal.storage.format import bloom
from shoal.storage.format.reader import DataFile, column_ranges, ranges_bytes, read_filter
from shoal.storage.key_models import merges_on_read
from shoal.storage.partitions.bucket_hash import hashes_of
from shoal.storage.partitions.details import LARGEINT_RANGE, listing_of
from shoal.storage.scan.tablets import RowGroup
from shoal.types import arrow, dtypes

_MAX_SEARCH_COUNT = 64  # more intervals are cheaper to look for all at once
_MAX_KEY_COUNT = 10_000
_MAX_TESTED_COUNT = 2  # Among more row groups than this, a binary search comes before the tests.


def _ranges(domain: Domain) -> list[tuple[int, int]]:
    """Returns a domain as ranges of partition bounds. Both ends are included."""
    ranges = [
        (MIN_BOUND if low is None else low, MAX_BOUND if high is None else high) for low, high in domain.intervals
    ]
    return [(MIN_BOUND, MIN_BOUND), *ranges] if domain.has_null else ranges


def _by_range(scan: Scan, domain: Domain) -> Rows:
    ranges = _ranges(domain)
    if scan.chosen is None and len(ranges) <= _MAX_SEARCH_COUNT:
        found = [
            scan.snapshot.partitions(scan.table, low, min(high + 1, MAX_BOUND)) for low, high in ranges or [(0, -1)]
        ]
        partitions = found[0] if len(found) == 1 else np.concatenate(found)
        return partitions.compress(np.append(True, partitions["id"][1:] != partitions["id"][:-1])[: len(partitions)])
    partitions = scan.snapshot.partitions(scan.table) if scan.chosen is None else scan.chosen
    lows, highs = np.array([*ranges, (MAX_BOUND, MAX_BOUND)], np.int64).T
    return partitions.compress(lows[highs.searchsorted(partitions["lower"])] < partitions["upper"])


def _by_listing(scan: Scan, domains: list[Domain | None]) -> Rows:
    partitions = scan.snapshot.partitions(scan.table) if scan.chosen is None else scan.chosen
    listing = listing_of(scan.snapshot, partitions)
    first = domains[0] or Domain([(None, None)], True)
    if not scan.table.schema.is_list:
        return partitions[sorted({at for low, high in _ranges(first) for at in listing.ranges_between(low, high)})]
    candidates = [each for low, high in first.intervals for each in listing.values_between(low, high)]
    places = {
        listing.places[values]
        for values in candidates + listing.with_null
        if all(domain is None or domain.holds(value) for domain, value in zip(domains, values, strict=True))
    }
    return partitions[sorted(places if listing.default is None else places | {listing.default})]


def _placing_domain(domain: Domain | None, column: Column) -> Domain | None:
    def placed(end: Any) -> int | None:
        return None if end is None else min(max(int(end), LARGEINT_RANGE[0]), LARGEINT_RANGE[1])

    if domain is None or column.type != dtypes.LARGEINT:
        return domain
    return domain._replace(intervals=[(placed(low), placed(high)) for low, high in domain.intervals])


def prune_partitions(scan: Scan) -> None:
    domains = [_placing_domain(scan.domains.get(column), column) for column in scan.table.schema.partition_columns]
    if scan.table.schema.listed_by and any(domains):
        scan.chosen = _by_listing(scan, domains)
    elif domains and domains[0] is not None:
        scan.chosen = _by_range(scan, domains[0])


def _as_array(values: list[Any], column: Column) -> pa.Array | None:
    try:
        return arrow.from_stored(values, column.type)
    except (pa.ArrowException, OverflowError, UnicodeError):  # such as a decimal with too many digits
        return None


def prune_buckets(scan: Scan) -> None:
    columns = scan.table.schema.key_columns
    lists = [points for c in columns if c in scan.domains and (points := scan.domains[c].points) is not None]
    if columns and len(lists) == len(columns) and 0 < math.prod(map(len, lists)) <= _MAX_KEY_COUNT:
        keys = [_as_array(list(each), c) for each, c in zip(zip(*product(*lists), strict=True), columns, strict=True)]
        if all(each is not None for each in keys):
            hashes = hashes_of(keys)
            counts = set(scan.partitions["buckets"].tolist())
            scan.buckets = {count: set((hashes % count).tolist()) for count in counts}


@cached(64 << 20, lambda envelope, file, column: ranges_bytes(column_ranges(file, column)))
def _envelope(file: DataFile, column: Column) -> tuple[list[Any], list[Any]] | None:
    """Returns, for each row group, the least value from there on and the greatest up to there. Both lists ascend."""
    lows, highs, *_ = zip(*column_ranges(file, column), strict=True)
    return None if None in lows else (list(accumulate(lows[::-1], min))[::-1], list(accumulate(highs, max)))


def _within_envelope(groups: Sequence[int], file: DataFile, column: Column, domain: Domain) -> Sequence[int]:
    """Narrows the row groups by two binary searches.

    If the file is sorted by the column, only those that match are left.
    """
    if domain.has_null or not domain.intervals or (envelope := _envelope(file, column)) is None:
        return groups
    low = domain.intervals[0][0]
    high = domain.intervals[-1][1]
    start = 0 if low is None else bisect_left(groups, bisect_left(envelope[1], low))
    return groups[start : None if high is None else bisect_left(groups, bisect_right(envelope[0], high))]


@cached(16 << 20)
def _key_hash(file: DataFile, row_group: int, column: Column) -> int | None:
    """That of one of the row group's keys, which tells its bucket."""
    low = column_ranges(file, column)[row_group].low
    return None if low is None else int(hashes_of([arrow.from_stored([low], column.type)])[0])


def _domains_by_bucket(scan: Scan, column: Column, count: int) -> dict[int, Domain]:
    """A tablet's row groups span nearly all keys, so those that hash to other buckets would rule none of them out."""
    points = [low for low, _ in scan.domains[column].intervals]
    by_bucket: dict[int, Domain] = {}
    for point, bucket in zip(
        points, (hashes_of([arrow.from_stored(points, column.type)]) % count).tolist(), strict=True
    ):
        by_bucket.setdefault(bucket, Domain([], scan.domains[column].has_null)).intervals.append((point, point))
    return by_bucket


def prune_row_groups(scan: Scan) -> None:
    schema = scan.table.schema
    known = {column: each for column, each in scan.domains.items() if column.type.has_order}
    # Where rows have yet to merge, one that fails on another column may hide an older row that would pass.
    domains = {c: each for c, each in known.items() if not merges_on_read(schema) or c.id in schema.sort_by}
    probes = {
        column: values
        for column in bloom.filtered_columns(schema)
        if column in domains and (points := domains[column].points) and (values := _as_array(points, column))
    }

    keys, counts = schema.key_columns, list(scan.buckets or ())
    has_many_keys = len(keys) == len(counts) == 1 and keys[0] in domains and len(domains[keys[0]].points or ()) > 1
    by_bucket = _domains_by_bucket(scan, keys[0], counts[0]) if has_many_keys and keys[0].type.is_integer else {}

    def may_hold(group: RowGroup, column: Column, domain: Domain) -> bool:
        low, high, null_count, row_count = group.range(column)
        if null_count and domain.has_null:
            return True
        if null_count == row_count or not (bool(domain.intervals) if low is None else domain.overlaps(low, high)):
            return False
        content = read_filter(group.file, group.number, column) if column in probes else None
        return content is None or bloom.may_hold(content, probes[column])

    # The scan holds `matching`. If that held the scan, the cycle would keep the snapshot and its files.
    skipped_counts = scan.skipped_counts = list[int]()

    def matching(groups: Sequence[int], file: DataFile) -> list[int]:
        near, own = groups, domains
        if len(groups) > _MAX_TESTED_COUNT:
            if by_bucket and (key_hash := _key_hash(file, groups[-1], keys[0])) is not None:
                own = domains | {keys[0]: by_bucket.get(key_hash % counts[0], domains[keys[0]])}
            for column, domain in own.items():
                near = _within_envelope(near, file, column, domain)
        found = [at for at in near if all(may_hold(RowGroup(file, at), *each) for each in own.items())]
        skipped_counts.append(len(groups) - len(found))
        return found

    scan.matching = matching if domains else None
