"""Keeps queries as they were parsed and planned, since that can take longer than a report does to run.

A plan belongs to the very snapshot that it was made on, and goes when that does. So it cannot outlive a table's rows,
a view's freshness or a grant, and nothing has to tell the cache that one has changed. Lake tables are outside the
snapshot, so whoever finds a plan checks that they are still the same.
"""

import threading
import weakref
from collections.abc import Sequence
from datetime import date, datetime, timezone
from decimal import Decimal
from typing import Any, NamedTuple, cast

from shoal.auth.users import User
from shoal.catalog.memory_cache import MemoryCache
from shoal.catalog.snapshot import Snapshot
from shoal.sql.parser.ast import Query
from shoal.sql.parser.statements import Parsed, parse
from shoal.sql.planner.plan import QueryPlan
from shoal.sql.planner.size import balance_chains

_MOST_BYTES = 64 << 20  # of one snapshot's plans
_NODE_BYTES, _CHUNK_BYTES, _CHARACTER_BYTES = 1000, 200, 300  # in memory, roughly
_PLAIN_TYPES = {type(None), bool, float, Decimal, str, date}

_queries = MemoryCache[Parsed](32 << 20)
_lock = threading.Lock()
_plans: weakref.WeakKeyDictionary[Snapshot, MemoryCache[QueryPlan]] = weakref.WeakKeyDictionary()


class PlanKey(NamedTuple):
    """All that a plan follows from, besides its snapshot."""

    text: str
    parameters: str  # as they are `spelled`
    database: str
    user: User  # with its grants
    variables: frozenset[tuple[str, str]]


def _is_plain(value: object) -> bool:
    """Whether its `repr` says all about it. A time zone's may not, and a huge integer has none."""
    if type(value) is datetime:
        return value.tzinfo is None or type(value.tzinfo) is timezone
    if type(value) is int:
        return value.bit_length() <= 128
    return type(value) in _PLAIN_TYPES


def spelled(parameters: Sequence[Any]) -> str | None:
    """Tells any parameters from any others, even 1 from 1.0 and True. It is None if it cannot."""
    return repr(list(parameters)) if all(map(_is_plain, parameters)) else None


def parse_once(sql: str, parameters: Sequence[Any]) -> list[Parsed]:
    """Threads share the result, so nothing may change it. Only queries are kept, and never a write's values."""
    if (values := spelled(parameters)) is None:
        return parse(sql, parameters)
    if known := _queries.get((sql, values)):
        return [known]
    statements = parse(sql, parameters)
    if len(statements) == 1 and isinstance(query := statements[0].statement, Query):
        balance_chains(query.tree)  # Binding would do this, in place.
        _queries.put((sql, values), statements[0], _CHARACTER_BYTES * (len(sql) + len(values)))
    return statements


def find(snapshot: Snapshot, key: PlanKey) -> QueryPlan | None:
    """Other threads may be running the plan, so nothing may change it. Keep the snapshot while it runs."""
    with _lock:
        plans = _plans.get(snapshot)
    return None if plans is None else plans.get(key)


def _size_bytes(plan: QueryPlan, key: PlanKey) -> int:
    queries = [plan.query, *(each.query for each in plan.exchanges)]
    node_count = sum(1 for query in queries for _ in query.walk())
    chunk_count = sum(len(own) for scan in plan.scans.values() for own in scan.chunks.values())
    partition_bytes = sum(scan.partitions.nbytes for scan in plan.scans.values())
    partition_bytes += sum(scan.table.memory_bytes // 8 for scan in plan.lakes.values())  # Plans share a table.
    text_bytes = 4 * (len(key.text) + len(key.parameters))  # A constant is also in the tree, a domain and the SQL.
    text_bytes += sum(len(value) for _, value in key.variables)
    return node_count * _NODE_BYTES + chunk_count * _CHUNK_BYTES + partition_bytes + text_bytes


def keep(snapshot: Snapshot, key: PlanKey, plan: QueryPlan) -> None:
    size_bytes = _size_bytes(plan, key)
    for scan in plan.scans.values():
        for each in filter(None, (scan, scan.base)):
            each.snapshot = cast(Snapshot, weakref.proxy(snapshot))  # or the plan would keep it, and its files
    with _lock:
        plans = _plans.setdefault(snapshot, MemoryCache(_MOST_BYTES))
    plans.put(key, plan, size_bytes)
