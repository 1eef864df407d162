"""Deleted means that no query returns it. Erased means that it is not on the disk."""

import io
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shoal
from shoal import engine
from shoal.editlog import failpoints

GONE, GONE_ID = "gone@example.org", "user-of-gone"
SETUP = f"""
    CREATE TABLE ev (day DATE NOT NULL, uid VARCHAR(20), email VARCHAR(50), n INT) DUPLICATE KEY(day)
    AUTO PARTITION BY RANGE (date_trunc(day, 'day')) () DISTRIBUTED BY HASH(uid) BUCKETS 2
    PROPERTIES ("colocate_with" = "users");
    CREATE DICTIONARY ON ev (email);
    CREATE MATERIALIZED VIEW by_email AS SELECT email, sum(n) FROM ev GROUP BY email;
    CREATE MATERIALIZED VIEW shouted AS SELECT day, count(DISTINCT concat(email, '!')) FROM ev GROUP BY day;
    INSERT INTO ev VALUES ('2026-01-01', '{GONE_ID}', '{GONE}', 1), ('2026-01-01', 'ann', 'ann@example.org', 2),
        ('2026-01-02', '{GONE_ID}', '{GONE}', 4), ('2026-01-02', 'bob', NULL, 8),
        ('2026-01-03', '{GONE_ID}', '{GONE}', 16);
    ALTER TABLE ev DROP PARTITION p20260102000000;

    CREATE TABLE people (k INT, EMail VARCHAR(50), at INT) UNIQUE KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 1
    PROPERTIES ("function_column.sequence_col" = "at");
    INSERT INTO people VALUES (1, 'older@example.org', 1), (2, '{GONE}', 1), (3, '{GONE}', 1);
    INSERT INTO people VALUES (1, '{GONE}', 2), (2, 'newer@example.org', 2);
    DELETE FROM people WHERE k = 3;

    CREATE TABLE listed (email VARCHAR(50) NOT NULL) AUTO PARTITION BY LIST (email) ();
    INSERT INTO listed VALUES ('{GONE}'), ('ann@example.org');
    CREATE TABLE narrowed (k INT, email STRING) DUPLICATE KEY(k);
    INSERT INTO narrowed VALUES (1, '{GONE}');
    ALTER TABLE narrowed DROP COLUMN email;
    CREATE TABLE dropped AS SELECT * FROM listed;
    DROP TABLE dropped;
    SELECT count(*) FROM ev WHERE email = '{GONE}'
"""


def places_of(home, text):
    """The files that have a text, as bytes or within Parquet."""
    found = []
    for path in filter(os.path.isfile, home.rglob("*")):
        content = path.read_bytes()
        if path.suffix == ".parquet":
            content += str(pq.read_table(io.BytesIO(content)).to_pydict()).encode()
        if text.encode() in content:
            found.append(str(path.relative_to(home)))
    return found


def column(db, query):
    return sorted(db.sql(query)[0].to_pylist())


def assert_erased(home, cli):
    with shoal.open(home) as db:
        assert places_of(home, GONE) + places_of(home, GONE_ID) == []
        db.sql("RECOVER TABLE dropped; RECOVER PARTITION p20260102000000 FROM ev")
        assert column(db, "SELECT n FROM ev") == [2, 8]
        assert column(db, "SELECT email FROM people") == ["newer@example.org"]
        assert column(db, "SELECT * FROM listed UNION ALL SELECT * FROM dropped") == ["ann@example.org"] * 2
        assert column(db, "SELECT k FROM narrowed") == [1]
        for user, email in ((GONE_ID, GONE), ("ann", "ann@example.org")):
            db.sql("INSERT INTO ev VALUES ('2026-01-01', ?, ?, 1)", (user, email))
        assert column(db, "SELECT count(DISTINCT concat(email, '!')) FROM ev GROUP BY day") == [0, 2]
        assert column(db, "SELECT count(DISTINCT uid) FROM ev") == [3]
    assert cli("meta", "verify", "--home", home).returncode == 0


@pytest.fixture
def home(tmp_path):
    with shoal.open(tmp_path / "home") as db:
        db.sql(SETUP)
        db.checkpoint()
    return tmp_path / "home"


def test_no_query_returns_a_deleted_value(home):
    with shoal.open(home) as db:
        ids = db.sql("SELECT id FROM dictionary('ev', 'email') WHERE value LIKE 'ann%'")
        db.sql(f"DELETE FROM ev WHERE email = '{GONE}'; DELETE FROM people WHERE email = '{GONE}'")
        assert db.sql("SELECT id FROM dictionary('ev', 'email')") == ids
        db.sql("SET show_hidden_columns = true")
        assert column(db, "SELECT k FROM people") == [2]
        assert GONE not in str(column(db, "SELECT stmt FROM information_schema.query_log WHERE kind != 'Query'"))


def test_the_command_says_what_it_will_do_asks_and_leaves_nothing(home, cli, monkeypatch, tmp_path):
    assert cli("meta", "backup", tmp_path / "backup", "--home", home).returncode == 0
    monkeypatch.setattr(sys, "stdin", io.StringIO("n\n"))
    declined = cli("erase", "--column", "email", GONE, "--home", home)
    assert declined.returncode == 2
    assert "to erase in main.ev: 3" in declined.stderr
    assert str(tmp_path / "backup") in declined.stderr
    assert len(places_of(home, GONE)) > 10
    assert cli("erase", "--column", "email", GONE, "--yes", "--home", home).returncode == 0
    assert_erased(home, cli)


KILLED = """
import os, shoal, sys
from shoal.editlog import failpoints
from shoal.editlog import failpoints
with failpoints.intercept(lambda name, file: name == sys.argv[2] and os.kill(os.getpid(), 9)):
    shoal.open(sys.argv[1]).erase("email", sys.argv[3])
"""


def test_after_a_kill_all_is_as_it_was_or_the_next_writer_finishes(home, cli):
    def kill_at(failpoint):
        assert subprocess.run([sys.executable, "-c", KILLED, home, failpoint, GONE]).returncode == -signal.SIGKILL

    kill_at("erasure.staged")
    with shoal.open(home) as db:
        assert column(db, "SELECT n FROM ev") == [1, 2, 16]
    kill_at("erasure.committed")
    assert_erased(home, cli)


def test_a_reader_holds_it_up_and_no_longer(home, cli, monkeypatch):
    monkeypatch.setattr(engine, "_READER_PATIENCE_SECONDS", 0)
    with shoal.open(home, read_only=True), shoal.open(home) as db, pytest.raises(shoal.LockedError, match="reader"):
        db.erase("email", GONE)
    assert_erased(home, cli)


def test_an_id_is_never_rounded_to_someone_elses_and_other_names_are_pointed_out(db):
    db.load("ev", pa.table({"uid": [1, 2, 3]}), bucket_by="uid", colocate_with="users")
    db.load("orders", pa.table({"customer": [2]}), bucket_by="customer", colocate_with="users")
    erasure = db.erase("uid", ["1.4", "one", 2])
    assert column(db, "SELECT uid FROM ev") == [1, 3]
    assert "--column customer" in erasure.not_reached[0]
    assert column(db, "SELECT count(*) FROM orders a JOIN orders b USING (customer)") == [1]
    with pytest.raises(shoal.NotFoundError, match="No table"):
        db.erase("user", "x")


def test_a_glob_does_not_bring_erased_people_back(db, write):
    folder = write("logs/a.csv", "uid\n1\n").parent
    db.load("ev", folder)
    db.erase("uid", 1)
    assert db.load("ev", folder).duplicate


def test_a_backfill_from_a_file_that_is_older_than_an_erasure_has_to_be_asked_for(db, write):
    path = write("logs/a.csv", "day,uid\n2026-01-01,7\n2026-01-01,8\n")
    db.load("t", path.parent)
    db.erase("uid", [7])
    db.sql("TRUNCATE TABLE t")
    with pytest.raises(shoal.InputError, match="erased since"):
        db.load("t", path.parent)
    assert "erase them again" in db.load("t", path).guesses[0]


def test_neither_a_mistyped_column_nor_another_spelling_erases_anyone(db):
    db.sql("CREATE TABLE t (uid INT, email STRING); CREATE DICTIONARY ON t (email); INSERT INTO t VALUES (7, 'a@b')")
    with pytest.raises(shoal.NotFoundError, match="emial"):
        db.erase("emial", ["a@b"])
    assert db.erase("uid", ["007", "0x7"]).rows == {"main.t": 0}


def test_a_column_that_was_renamed_and_dropped_is_erased(db):
    db.sql("""CREATE TABLE o (email STRING); CREATE TABLE t (k INT, mail STRING) DUPLICATE KEY(k);
        INSERT INTO t VALUES (1, 'gone@b'); ALTER TABLE t RENAME COLUMN mail email; ALTER TABLE t DROP COLUMN email""")
    db.erase("email", ["gone@b"])
    assert not places_of(db.catalog.paths.root, "gone@b")


def test_a_copy_that_is_under_way_starts_again(db):
    db.sql("CREATE TABLE t (k INT, email STRING); INSERT INTO t VALUES (1, 'gone@b'), (2, 'kept@b')")
    is_staged, is_erased = threading.Event(), threading.Event()

    def pause(name, file):
        if name == "load.staged":
            is_staged.set()
            is_erased.wait(60)
        if name == "erasure.committed":
            is_erased.set()

    with failpoints.intercept(pause), ThreadPoolExecutor() as pool:
        copying = pool.submit(db.sql, "CREATE TABLE c AS SELECT * FROM t")
        is_staged.wait(60)
        db.erase("email", ["gone@b"])
        copying.result()
    assert column(db, "SELECT email FROM c") == ["kept@b"]
