"""What a drill's victim does, as numbered steps, and how to tell afterwards which of them a home holds.

A step's effect follows from its number alone, so the expected content needs no record: it is a range of steps.
"""

import hashlib
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from shoal.api.database import Database
from shoal.catalog.expiry import Retention
from shoal.catalog.service import Clock
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Transaction
from shoal.editlog.errors import AlreadyExistsError
from shoal.recovery.home import Home
from shoal.recovery.progress import silent
from shoal.storage.dictionary.slots import Dictionary
from shoal.storage.erasure.run import take_out
from shoal.storage.format.layout import SLOT
from shoal.storage.scan.rowsets import plan_scan, scan

DATABASE = "shoal_drill"
EVENTS, LEDGER = f"{DATABASE}.events", f"{DATABASE}.ledger"
USER = "drill_user"  # no table of a real home has this column, so erasing by it reaches none
# One round has two checkpoints, so that it trims, and enough loads to compact.
ROUND = (
    "load", "load", "two phases", "load", "checkpoint", "view", "insert", "delete", "churn", "load", "re-bucket",
    "load", "erase", "load", "checkpoint", "load", "maintain", "reopen",
)  # fmt: skip
_ADDING, _REMOVING = ("load", "insert", "two phases"), ("delete", "erase")
_NO_WAITING = Retention(dropped_seconds=-1, garbage_seconds=0)
_TOTALS = f"SELECT step, count(DISTINCT {USER}) FROM {EVENTS} GROUP BY step"


def kind_of(step: int) -> str:
    return ROUND[step % len(ROUND)]


def rows_for(step: int) -> pa.Table:
    """Makes the rows that a step loads.

    Some users are new and some known, and one is this step's alone. Now and then a partition is new, or the load is
    not a small one.
    """
    users = [f"u{n}" for n in range(step * 3, step * 3 + 8)] * (40 if step % 7 == 1 else 1) + [_visitor(step)]
    return pa.table({USER: users, "step": [step] * len(users), "part": [0] * (len(users) - 1) + [step // 5]})


def _visitor(step: int) -> str:
    """The next step may delete or erase this user."""
    return f"visitor{step}"


def open_home(path: Path, clock: Clock = time.time) -> Database:
    """Opens a home without background threads, so that a seed fixes the order of everything."""
    return Database(
        Home(path, retention=_NO_WAITING, clock=clock, background=False),
        threads=1,
        cache_bytes=1 << 30,
        background=False,
    )


class Workload:
    def __init__(self, path: Path, clock: Clock = time.time) -> None:
        self._path, self._clock = path, clock
        self.db = open_home(path, clock)

    def run(self, steps: range, acknowledge: Callable[[int], object] = lambda done: None) -> None:
        """Each step may be repeated, as a client in doubt would, without changing its effect."""
        for step in steps:
            self._take(step)
            acknowledge(step + 1)

    def close(self) -> None:
        self.db.close()

    def _take(self, step: int) -> None:
        catalog, label = self.db.catalog, f"step-{step}"
        match kind_of(step):
            case "load":
                buckets = None if catalog.snapshot().find_table(EVENTS) else 2
                layout: dict[str, Any] = {"bucket_by": USER, "colocate_with": "users", "partition_by": "part"}
                self.db.load(EVENTS, rows_for(step), label=label, buckets=buckets, **layout)
            case "insert":
                values = ", ".join(str(tuple(row.values())) for row in rows_for(step).to_pylist())
                self.db.sql(f"INSERT INTO {EVENTS} WITH LABEL `{label}` VALUES {values}")
            case "delete":
                self.db.sql(f"DELETE FROM {EVENTS} WHERE {USER} = ?", [_visitor(step - 1)])
            case "erase":  # The next opening sweeps, since a backup that is under way would make it wait here.
                take_out(self.db._engine.transactions, USER, [_visitor(step - 1)], silent)
            case "view":
                for view in catalog.snapshot().table(EVENTS).schema.views:
                    self.db.sql(f"DROP MATERIALIZED VIEW {view.name} ON {EVENTS}")
                self.db.sql(f"CREATE MATERIALIZED VIEW totals AS {_TOTALS}")
            case "re-bucket":
                self.db.sql(f'ALTER COLOCATE GROUP {DATABASE}.users SET ("buckets" = "{3 - step // len(ROUND) % 2}")')
            case "two phases":
                with suppress(AlreadyExistsError):
                    catalog.create_table(LEDGER, {"entry": "BIGINT"}, buckets=1)
                snapshot = catalog.snapshot()
                table = snapshot.table(LEDGER)
                partition = snapshot.partition_at(table)
                assert partition is not None
                prepared = snapshot.find_prepared(label, DATABASE) or catalog.prepare(
                    catalog.new_load(table, label, [catalog.new_rowset(partition, [0], step, 0)]), 86_400
                )
                if isinstance(prepared, Transaction):
                    catalog.commit(prepared)
            case "churn":
                self.db.load(f"{DATABASE}.churn", rows_for(step), label=label)
                catalog.drop_table(catalog.snapshot().table(f"{DATABASE}.churn"))
            case "checkpoint":
                self.db.checkpoint()
            case "maintain":
                self.db.maintain()
            case "reopen":
                self.db.close()
                self.db = open_home(self._path, self._clock)


def other_tables(snapshot: Snapshot) -> str:
    """A digest of the rowsets of every table that is not the drill's."""
    digest = hashlib.sha256()
    own_id = snapshot.find_database_id(DATABASE)
    for table in map(snapshot.table_by_id, snapshot.table_ids().tolist()):
        if table.database_id != own_id:
            digest.update(repr(table).encode())
            digest.update(snapshot.stored_rowsets(table.id).tobytes())
    return digest.hexdigest()


def _slots_agree(db: Database, snapshot: Snapshot) -> bool:
    table = snapshot.table(EVENTS)
    dictionary = Dictionary(db.catalog.paths, snapshot, snapshot.group_by_id(table.group_id))
    for bucket, pieces in plan_scan(db.catalog.paths, snapshot, snapshot.rowsets(table)).items():
        rows = pa.concat_tables(scan(pieces, [*table.schema.key_columns, SLOT]))
        pairs = rows.group_by(rows.column_names).aggregate([])
        slots, _ = dictionary.assign(bucket, pairs[0].combine_chunks())
        if slots.tolist() != pairs[1].to_pylist() or len(set(slots.tolist())) < len(slots):
            return False
    return True


def audit(db: Database, done: int, at_most: int) -> tuple[int, list[str]]:
    """How many of the acknowledged steps below `done` are lost, and what else is wrong.

    Steps from there to `at_most` were in flight: each may be there or not, but not in part.
    """
    snapshot, faults = db.catalog.snapshot(), []
    events, ledger = snapshot.find_table(EVENTS), snapshot.find_table(LEDGER)
    found = Counter(tuple(row.values()) for row in db.read(EVENTS).to_pylist()) if events else Counter()
    entries = snapshot.stored_rowsets(ledger.id)["rows"].tolist() if ledger else []
    steps = sorted([*{step for _, step, _ in found}, *entries])
    expected = Counter(tuple(row.values()) for step in {row[1] for row in found} for row in rows_for(step).to_pylist())
    kept = []  # steps whose removal of a visitor is acknowledged, and has not happened
    for row in [each for each in expected if each[0] == _visitor(each[1]) and kind_of(each[1] + 1) in _REMOVING]:
        if row not in found and row[1] + 1 < at_most:
            del expected[row]
        elif row[1] + 1 < done:
            kept.append(row[1] + 1)
    if events and events.schema.views:
        counts = Counter(step for _, step in {row[:2] for row in found})
        if dict(zip(*db.sql(_TOTALS).to_pydict().values(), strict=True)) != counts:
            faults.append("a view and its table disagree")
    if found != expected or len(set(steps)) < len(steps):
        faults.append("a commit is there in part, twice or changed")
    if any(step >= at_most for step in steps):
        faults.append("a commit is there that was never made")
    if events and not _slots_agree(db, snapshot):
        faults.append("the dictionary and the rows disagree about a slot")
    lost = [step for step in range(done) if kind_of(step) in _ADDING and step not in steps] + kept
    return len(lost), faults + ([f"acknowledged steps {lost} are lost"] if lost else [])
