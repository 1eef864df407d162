"""Writes a small home that uses every part of the current format: python -m tools.fixture_home ARCHIVE.tar.gz.

Run it once for each new format version. Later versions must open the archives that are kept in tests/fixtures.
"""

import sys
import tarfile
import tempfile
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa

import shoal

WRITTEN_SECONDS = 1_767_225_600.0


def event_rows(number: int) -> pa.Table:
    return pa.table(
        {
            "uid": [f"u{number}", f"u{number + 1}", None],
            "day": [date(2026, 1, 1), date(2026, 1, 2 + number % 2), None],
            "at": [datetime(2026, 1, 1, number), None, None],
            "amount": [number + 0.5, None, 1.0],
            "price": pa.array([Decimal("1.25"), None, None], pa.decimal128(9, 2)),
            "paid": [True, False, None],
        }
    )


def _cover_remaining_edits(catalog: shoal.Catalog, suffix: str) -> None:
    catalog.create_database(f"draft_{suffix}")
    catalog.rename_database(f"draft_{suffix}", f"own_{suffix}")
    table = catalog.create_table(f"own_{suffix}.draft", {"k": "INT"}, bucket_by="k", buckets=2, partition_by="k")
    table = catalog.rename_table(table, "ledger")
    kept, dropped = catalog.add_partitions(table, [(0, 10), (10, 20)])
    catalog.place(table, [7, 8])
    committed, aborted, _ = (
        catalog.prepare(catalog.new_load(table, label, [catalog.new_rowset(kept, [1], 5, 50)]), 10**10)
        for label in ("committed", "aborted", "waiting")
    )
    assert isinstance(committed, shoal.Transaction) and isinstance(aborted, shoal.Transaction)
    catalog.commit(committed)
    catalog.abort(aborted)
    catalog.drop_partition(table, dropped)
    catalog.recover_partition(table, dropped.id)
    catalog.drop_partition(table, dropped)
    catalog.drop_table(table)
    catalog.recover_table(table.id)
    catalog.create_table(f"gone_{suffix}.t", {"k": "INT"})
    catalog.drop_database(f"gone_{suffix}")


def write_home(path: Path) -> None:
    with shoal.Database(shoal.open_catalog(path, clock=lambda: WRITTEN_SECONDS), background=False) as db:
        groups = pa.table(
            {"uid": [f"u{n}" for n in range(12)], "grp": ["A", "B"] * 6, "joined": [date(2026, 1, 1)] * 12}
        )
        for number in range(10):
            rows = event_rows(number)
            db.load(
                "events",
                rows,
                label=f"l{number}",
                bucket_by="uid",
                buckets=2,
                colocate_with="users",
                partition_by="day",
            )
            if number == 3:
                _cover_remaining_edits(db.catalog, "in_image")
            if number in (3, 5):
                db.checkpoint()
        db.load("groups", groups, colocate_with="users")
        _cover_remaining_edits(db.catalog, "in_log")


def _anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return None if member.name.endswith("-lock") else member


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, tarfile.open(sys.argv[1], "w:gz") as archive:
        write_home(Path(folder))
        archive.add(folder, "home", filter=_anonymous)
