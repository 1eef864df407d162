"""A commit that is built up edit by edit, each planned on the outcome of those before it."""

from shoal.catalog import edits
from shoal.catalog.apply import apply_commit
from shoal.catalog.schema import Schema, encode_schema
from shoal.catalog.service import Catalog
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import MAX_BOUND, Partition, Receipt, Rows, Table


class Draft:
    """Nobody else sees it until `commit`, which checks every edit again. After an error, start a new one."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.base = self.snapshot = catalog.snapshot()  # `base` keeps the files that the draft reads
        self._state = self.base.state.draft()
        self._state.next_id = MAX_BOUND  # ids reserved from now on are good too
        self._edits: list[edits.Edit] = []

    def add(self, *more: edits.Edit) -> None:
        """Raises as the commit would, if it came now."""
        if more:
            apply_commit(self._state, self.catalog.now_ms(), more)
            self._edits += more
            self.snapshot = Snapshot(self._state.freeze())

    def commit(self, *last: edits.Edit) -> Receipt | None:
        return self.catalog.commit_edits(*self._edits, *last) if self._edits or last else None

    def alter(
        self,
        table: Table,
        schema: Schema,
        *,
        buckets: int | None = None,
        group_id: int | None = None,
        stops_loads: bool = False,
    ) -> Table:
        row = self._state.table_row(table.id)
        assert row is not None
        layout = (buckets or table.buckets, table.group_id if group_id is None else group_id)
        self.add(edits.AlterTable(table.id, row.schema_id, encode_schema(schema), *layout, stops_loads))
        return self.snapshot.table_by_id(table.id)

    def expect(self, table: Table, unchanged: Rows | None = None, *, no_others: bool = False) -> None:
        """Make the commit depend on these partitions' rows, and perhaps on which partitions there are."""
        versions = () if unchanged is None else tuple(unchanged[["upper", "id", "version"]].tolist())
        id_sum = int(self.snapshot.partitions(table)["id"].sum()) if no_others else None
        self.add(edits.ExpectPartitions(table.id, versions, id_sum))

    def clear(self, table: Table, partitions: Rows) -> None:
        self.add(*(edits.ClearPartition(table.id, *each) for each in partitions[["id", "upper"]].tolist()))

    def drop_partitions(self, table: Table, partitions: Rows, *, for_good: bool = False) -> None:
        dropped = list(map(Partition._make, partitions.tolist()))
        self.add(*(edits.DropPartition(table.id, each.id, each.upper) for each in dropped))
        if for_good:
            self.purge(table, partitions)

    def purge(self, table: Table, set_aside: Rows) -> None:
        self.add(*(edits.Purge(table.id, partition_id) for partition_id in set_aside["id"].tolist()))
