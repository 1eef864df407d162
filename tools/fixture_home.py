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


_SQL = """
    CREATE DATABASE {0}; USE {0};
    CREATE TABLE latest (k LARGEINT, city VARCHAR(9), at INT, note STRING DEFAULT 'none',
    n BIGINT NOT NULL AUTO_INCREMENT)
        UNIQUE KEY(k, city) AUTO PARTITION BY LIST (city) () DISTRIBUTED BY HASH(k) BUCKETS 2
        PROPERTIES ('function_column.sequence_col' = 'at', 'bloom_filter_columns' = 'note', 'colocate_with' = 'g');
    INSERT INTO latest (k, city, at) VALUES (1, 'a', 5), (2, 'b', 5), (3, NULL, 5), (4, 'c', 5);
    INSERT INTO latest (k, city, at, note) VALUES (1, 'a', 6, 'new'), (2, 'b', 4, 'late');
    DELETE FROM latest WHERE k = 3; TRUNCATE TABLE latest PARTITION (pc1);
    ALTER TABLE latest ADD COLUMN added INT DEFAULT '7'; ALTER TABLE latest RENAME PARTITION pa1 first;
    ALTER COLOCATE GROUP g SET ('buckets' = '3');
    ALTER TABLE latest ADD TEMPORARY PARTITION aside VALUES IN ('a');
    CREATE TABLE sets (k INT, ids BITMAP BITMAP_UNION, total INT SUM) AGGREGATE KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 1;
    INSERT INTO sets SELECT k, to_bitmap(number + k % 2 * 4294967296), 1
        FROM numbers('number' = '2000'), (SELECT number k FROM numbers('number' = '4')) t WHERE k > 1 OR number < 3;
    CREATE TABLE detail (who STRING, ids STRING) DISTRIBUTED BY HASH(who) BUCKETS 2;
    INSERT INTO detail VALUES ('x', '1,2'), ('y', '2');
    CREATE MATERIALIZED VIEW v AS SELECT id, count(DISTINCT who) FROM detail LATERAL VIEW explode_split(ids,
    ',') e AS id
        GROUP BY id;
    CREATE USER {0} IDENTIFIED BY 'fixture'; GRANT READ ON {0}.* TO {0};
    CREATE COMPUTE GROUP {0} PROPERTIES ('backends' = '{0}')
"""


def _cover_sql(db: shoal.Database, suffix: str) -> None:
    db.session().sql(_SQL.format(f"sql_{suffix}"))
    db.load(f"sql_{suffix}.detail", pa.table({"who": ["x", "z"], "ids": ["2", "2"]}), task_key="task")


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
                _cover_sql(db, "in_image")
            if number in (3, 5):
                db.checkpoint()
        db.load("groups", groups, colocate_with="users")
        _cover_remaining_edits(db.catalog, "in_log")
        _cover_sql(db, "in_log")


def _anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return None if member.name.endswith("-lock") else member


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, tarfile.open(sys.argv[1], "w:gz") as archive:
        write_home(Path(folder))
        archive.add(folder, "home", filter=_anonymous)
