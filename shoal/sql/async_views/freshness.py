"""Whether an asynchronous view has the rows that its query would give now.

Each of its partitions has a stamp: a hash of the bound query, and of the versions of the partitions that it was filled
from. The stamps are committed with the rows. So nothing has to tell a view that a table has changed.
"""

import hashlib
from datetime import datetime
from functools import cached_property

from sqlglot import exp

from shoal.catalog.schema import split_table_name
from shoal.catalog.values import EMPTY_VERSION, Rows, Table
from shoal.expressions.duckdb_sql import for_duckdb
from shoal.expressions.functions.definition import Environment
from shoal.sql.async_views import following
from shoal.sql.async_views.following import Share
from shoal.sql.async_views.state import derivation_of, state_of
from shoal.sql.parser.ast import Query
from shoal.sql.planner import bind, logical_views
from shoal.sql.planner.size import expanded_size
from shoal.storage.partitions.details import WHOLE_TABLE


def _versions(partitions: Rows) -> bytes:
    loaded = partitions[partitions["version"] > EMPTY_VERSION]
    return loaded["id"].tobytes() + loaded["version"].tobytes()


class BoundView:
    """A view's query as it stands in one snapshot. Raises if that cannot be bound any more."""

    def __init__(self, namespace: bind.Namespace, view: Table, now: datetime | None) -> None:
        self.view, self.state, derivation = view, state_of(view), derivation_of(view)
        self._snapshot = namespace.snapshot
        database = derivation.database or split_table_name(view.name)[0]
        query = Query(logical_views.body_of(namespace.snapshot, None, view, derivation), derivation.text)
        expanded = bind.expand(query, namespace._replace(lakes=None), database)
        expanded_size(expanded.query.tree)
        environment = Environment(None if self.state.is_steady else now, self.state.zone, database)
        self.plan = bind.bind(expanded._replace(name=view.name), namespace, environment)
        self.followed = None
        for column in view.schema.partition_columns:
            self.followed = following.trace(self.plan, view.schema.columns.index(column))

    @cached_property
    def shares(self) -> list[Share]:
        if self.followed is None:
            return [Share(*WHOLE_TABLE, b"", self._snapshot.partitions(self.view)[:0])]
        return following.shares(self.followed, self.state.unit, self.view.schema.partition_columns[0].type)

    @cached_property
    def stamps(self) -> dict[int, int]:
        """What its partitions' stamps would be after a refresh."""
        plan = self.plan
        text = for_duckdb(plan.query) if self.state.is_steady else derivation_of(self.view).text
        common = hashlib.blake2b(
            f"{self._snapshot.incarnation} {self.view.schema_version} {text}".encode(), digest_size=8
        )
        named = {each.name for each in plan.query.find_all(exp.Column)}
        for scan in plan.scans.values():
            columns = [(name, each.id, each.type) for name, each in scan.columns.items() if name in named]
            common.update(repr((scan.table.id, scan.table.schema_version, columns)).encode())
            if self.followed is None or scan is not self.followed.scan:
                common.update(_versions(scan.partitions))
        stamps = {}
        for share in self.shares:
            own = common.copy()
            own.update(str(share.lower).encode() + share.detail + _versions(share.sources))
            stamps[share.upper] = int.from_bytes(own.digest())
        return stamps

    @property
    def stale_shares(self) -> list[Share]:
        stored = dict(self.state.stamps)
        return [share for share in self.shares if stored.get(share.upper) != self.stamps[share.upper]]

    @property
    def is_fresh(self) -> bool:
        return self.state.refreshed_ms is not None and dict(self.state.stamps) == self.stamps
