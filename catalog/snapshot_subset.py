"""The part of a snapshot that writing one table's files needs, small enough to send to another machine."""

from shoal.catalog.internals import state_of
from shoal.catalog.relation import Page, Relation, successor
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.state import LAYOUTS, State, id_key, rows_of
from shoal.catalog.values import Table


class SnapshotSubset:
    def __init__(self, snapshot: Snapshot, table: Table, rowset_ids: list[int]) -> None:
        """It has the table's partitions, its group's dictionary, and the entries of these rowsets."""
        state = state_of(snapshot)
        details = rows_of(state.partitions, table.id)["id"].tolist() if table.schema.listed_by else []
        owners = [table.group_id] if table.group_id else []
        prefixes = {
            "partitions": [id_key(table.id)],
            "blobs": list(map(id_key, details + owners)),
            "groups": list(map(id_key, owners)),
            "rowsets": list(map(id_key, owners)),
            "entries": [*map(id_key, owners), *(id_key(table.id) + id_key(each) for each in rowset_ids)],
        }
        self._scalars = state.scalars
        self._pages: dict[str, list[Page]] = {
            name: [page for prefix in sorted(own) for page in state.relations[name].pages(prefix, successor(prefix))]
            for name, own in prefixes.items()
        }

    def snapshot(self) -> Snapshot:
        relations = {name: Relation(layout, self._pages.get(name, ())) for name, layout in LAYOUTS.items()}
        return Snapshot(State(self._scalars, relations))
