"""What was stored in a released format opens, whole. These archives are never rewritten."""

import tarfile
from pathlib import Path

import pyarrow as pa
import pytest

import shoal
from shoal.auth import passwords, users
from shoal.recovery.verify import verify_home
from tools.fixture_home import WRITTEN_SECONDS, event_rows


def check_sql(db, database):
    def rows(sql):
        return [tuple(each.values()) for each in db.sql(f"USE {database}; {sql}").to_pylist()]

    assert rows("SELECT k, note, added FROM latest ORDER BY k") == [(1, "new", 7), (2, "none", 7)]
    assert rows("SELECT k FROM latest PARTITION (first) WHERE note = 'new'") == [(1,)]
    assert "aside" in rows("SHOW TEMPORARY PARTITIONS FROM latest")[0]
    assert rows("SELECT bitmap_union_count(ids), sum(total), max(bitmap_max(ids)) FROM sets") == [
        (4000, 4006, 2**32 + 1999)
    ]
    assert db.load(f"{database}.detail", pa.table({"who": ["w"], "ids": ["2"]}), task_key="task").duplicate
    report = "SELECT count(DISTINCT who) FROM detail WHERE find_in_set('2', ids) > 0"
    assert rows(f"INSERT INTO detail VALUES ('y', '2'), ('new', '2'); {report}") == [(4,)]
    assert "view v: chosen" in str(rows(f"EXPLAIN {report}"))
    assert passwords.is_right(b"fixture", users.find_user(db.catalog.snapshot(), database).password_hash)
    assert (database, database) in [each[:2] for each in rows("SHOW COMPUTE GROUPS")]


@pytest.mark.parametrize("version", [1])
def test_a_kept_home_opens_whole_and_takes_more(tmp_path, version):
    with tarfile.open(Path(__file__).parent / f"fixtures/home-format-{version}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    with shoal.Database(shoal.open_catalog(tmp_path / "home", clock=lambda: WRITTEN_SECONDS + 60)) as db:
        catalog, snapshot = db.catalog, db.catalog.snapshot()
        assert verify_home(catalog.paths).problems == []
        expected = pa.concat_tables(map(event_rows, range(10))).to_pylist()
        assert sorted(db.read("events").to_pylist(), key=str) == sorted(expected, key=str)
        assert db.load("events", event_rows(3), label="l3").duplicate
        assert len(snapshot.dropped()) >= 4 and len(db.sql("SELECT * FROM information_schema.query_log")) > 30
        for database in ("sql_in_image", "sql_in_log"):
            check_sql(db, database)
        for database in ("own_in_image", "own_in_log"):
            catalog.commit(snapshot.find_prepared("waiting", database))
            tablets = catalog.snapshot().tablets(snapshot.table(f"{database}.ledger"))
            assert tablets[["backend", "rows"]].tolist() == [(7, 0), (8, 10)]
        db.load("main.events", event_rows(11))
        result = db.ab("groups", "events", unit="uid", control="A", event_time="day", metrics={"m": "sum(amount)"})
        means = [result.experiments[0]["metrics"]["m"][group]["mean"] for group in "AB"]
        assert means == pytest.approx([22.5 / 6, 39 / 6])
