"""Passes over the files and the row groups of a lake table that its scan's domains rule out."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.lake.columns import LakeColumn, has_moments
from shoal.lake.reading.rows import FOOTER_THREADS, split_ranges, splits_of
from shoal.lake.table import Access, LakeFile, Partitioning, Ranges, Split
from shoal.scheduling.threads import run_fragments
from shoal.sql.planner.domains import Domain
from shoal.sql.planner.plan import LakeScan
from shoal.types import dtypes
from shoal.types.time_zones import find_zone

_MAX_HASHED_COUNT = 10_000


def _stored_domains(scan: LakeScan) -> dict[LakeColumn, Domain]:
    """Files have moments in UTC, which is within a day of any other zone."""
    domains = {}
    for column in scan.table.columns:
        if (domain := scan.domains.get(column.column)) is None or not column.column.type.has_order:
            continue
        if has_moments(column.kind) and find_zone(scan.zone) is not UTC and domain.intervals:
            low, high, day = domain.intervals[0][0], domain.intervals[-1][1], dtypes.DAY_MICROSECONDS
            domain = domain._replace(
                intervals=[(None if low is None else low - day, None if high is None else high + day)]
            )
        domains[column] = domain
    return domains


def _may_match(ranges: Ranges, domain: Domain) -> NDArray[np.bool_]:
    overlaps = np.full(len(ranges.is_bounded), bool(domain.intervals))
    if domain.intervals and len(ranges.lows):
        # An open end is as good as the furthest value that any file has.
        lows = np.array([ranges.lows.min() if low is None else low for low, _ in domain.intervals], object)
        highs = [max(ranges.highs.max(), lows[-1]) if high is None else high for _, high in domain.intervals]
        at = np.array(highs, object).searchsorted(ranges.lows)
        overlaps[ranges.is_bounded] = (at < len(lows)) & (lows[at.clip(max=len(lows) - 1)] <= ranges.highs)
    return np.asarray(overlaps & ranges.may_have_value | ranges.may_have_null & domain.has_null)


def _image(partitioning: Partitioning, end: Any) -> Any:
    with suppress(OverflowError, ValueError):  # The end of a domain may be far outside the calendar.
        return None if end is None else partitioning.transform(end)
    return None


def _transformed(partitioning: Partitioning, domain: Domain) -> Domain:
    """The values that a partition's function has within a domain."""
    if partitioning.keeps_order and domain.intervals:
        low, high = _image(partitioning, domain.intervals[0][0]), _image(partitioning, domain.intervals[-1][1])
        is_early = isinstance(high, int) and high < 0  # Old writers put times before 1970 one partition late.
        return domain._replace(intervals=[(low, high + 1 if is_early else high)])
    if (points := domain.points) is None or len(points) > _MAX_HASHED_COUNT:
        return domain._replace(intervals=[(None, None)])
    images = {partitioning.transform(each) for each in points if each is not None}
    return domain._replace(intervals=[(each, each) for each in sorted(images)])


def prune_files(scan: LakeScan) -> None:
    """By what the table's metadata says of them."""
    table, is_wanted = scan.table, np.ones(len(scan.table.files), np.bool_)
    for column, domain in _stored_domains(scan).items():
        is_wanted &= _may_match(table.ranges(column), domain)
        for each in table.partitionings:
            if each.column == column.name:
                is_wanted &= _may_match(each.ranges, _transformed(each, domain))
    scan.places = np.flatnonzero(is_wanted)


def wanted_splits(access: Access, domains: Mapping[LakeColumn, Domain], file: LakeFile) -> list[Split]:
    def may_match(split: Split) -> bool:
        tests = ((Ranges.of(split_ranges(access, split, column)), domain) for column, domain in domains.items())
        return all(_may_match(*each).any() for each in tests)

    return list(filter(may_match, splits_of(access, file)))


def prune_row_groups(scan: LakeScan) -> None:
    """Most are passed over as the scan runs. Where the metadata has no statistics, footers stand in for it now."""
    table, scan.row_group_domains = scan.table, _stored_domains(scan)
    if scan.row_group_domains and not table.has_statistics:
        files = (table.files[at] for at in scan.places.tolist())
        splits = run_fragments(
            partial(wanted_splits, table.access(None), scan.row_group_domains), files, FOOTER_THREADS
        )
        scan.places = scan.places[np.fromiter(map(bool, splits), np.bool_)]
