"""Merge-on-write at sizes that the model test does not reach, against DuckDB and against plain dicts."""

import shutil

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import shoal
from shoal.catalog.values import DEAD_BIT
from shoal.recovery.paths import HomePaths
from shoal.recovery.salvage import salvage
from shoal.recovery.verify import verify_home

UNCOMPACTED = "PROPERTIES ('disable_auto_compaction' = 'true')"
SIGN = "__DORIS_DELETE_SIGN__"


def rows(db, sql):
    return list(zip(*(column.to_pylist() for column in db.sql(sql).columns), strict=True))


def stored_counts(db):
    snapshot = db.catalog.snapshot()
    return snapshot.rowsets(snapshot.table("main.t"))["rows"].tolist()


def test_a_large_table_under_upserts_and_deletes_answers_as_duckdb_does(db, monkeypatch):
    monkeypatch.setattr("shoal.sql.executor.run.MIN_CACHED_ROWS", 1)
    db.sql(f"CREATE TABLE t (k BIGINT, s STRING, n INT) UNIQUE KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 2 {UNCOMPACTED}")
    peer, rng = duckdb.connect(), np.random.default_rng(1)
    peer.execute("CREATE TABLE t (k BIGINT, s TEXT, n INT)")
    queries = ["SELECT s, count(*), sum(n) FROM t GROUP BY s ORDER BY s", "SELECT count(*), min(k) FROM t WHERE n = 7"]
    for at, size in enumerate([300_000, 40_000, *[3000] * 9, 20, 3000]):
        keys, is_deleted = rng.choice(330_000, size, replace=False), rng.random(size) < 0.1 * bool(at)
        given = pa.table({"k": keys, "s": (keys % 5 + at).astype(str), "n": rng.integers(0, 1000, size)})
        db.load("t", given := given.append_column(SIGN, pa.array(is_deleted.astype(np.int8))))
        peer.execute(
            f"DELETE FROM t WHERE k IN (SELECT k FROM given); INSERT INTO t SELECT k, s, n FROM given WHERE {SIGN} = 0"
        )
        # After a few times, a query is answered from the cache's live rows, which the next load outdates.
        for sql in queries * (7 if at in (1, 11, 12) else 0):
            assert rows(db, sql) == peer.execute(sql).fetchall()
    assert list(db.catalog.paths.cache.rglob("*-live"))
    db.sql("ADMIN COMPACT TABLE t")
    assert [rows(db, sql) for sql in queries] == [peer.execute(sql).fetchall() for sql in queries]
    assert stored_counts(db) == [peer.execute("SELECT count(*) FROM t").fetchone()[0]]


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        ("VARCHAR(40)", "concat(repeat('é', n % 3), n)"),
        ("DECIMAL(20, 2)", "n / 4"),
        ("LARGEINT", "n"),
        ("DATETIME(3)", "seconds_add('2026-01-01', n)"),
        ("INT", "nullif(n, 5)"),
    ],
)
def test_keys_of_each_type_are_found_again_without_the_cache(tmp_path, kind, key):
    def upsert(db, count, value):
        db.sql(f"INSERT INTO t SELECT {key}, {value} FROM (SELECT number AS n FROM numbers('number' = '{count}')) s")

    with shoal.open(tmp_path) as db:
        db.sql(f"CREATE TABLE t (k {kind}, v INT) UNIQUE KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 1 {UNCOMPACTED}")
        upsert(db, 20_000, 1)
        upsert(db, 1000, 2)
    shutil.rmtree(tmp_path / "cache")
    with shoal.open(tmp_path) as db:
        upsert(db, 10, 3)
        assert rows(db, "SELECT v, count(*) FROM t GROUP BY v ORDER BY v") == [(1, 19_000), (2, 990), (3, 10)]


def test_a_file_that_is_mostly_dead_is_compacted_by_itself(db):
    db.sql("CREATE TABLE t (k INT, v INT) UNIQUE KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 2")
    for count, value in ((30_000, 1), (20_000, 2)):
        db.sql(f"INSERT INTO t SELECT number, {value} FROM numbers('number' = '{count}')")
    db.maintain()
    assert (sum(stored_counts(db)), rows(db, "SELECT sum(v) FROM t")) == (30_000, [(50_000,)])


def test_delete_from_a_duplicate_table_rewrites_no_file(db):
    db.sql(f"CREATE TABLE t (k INT, v INT) DISTRIBUTED BY HASH(k) BUCKETS 2 {UNCOMPACTED}")
    db.sql("INSERT INTO t SELECT number % 1000, number FROM numbers('number' = '250000')")
    db.sql("DELETE FROM t WHERE v % 10 = 0; DELETE FROM t WHERE k = 1; DELETE FROM t WHERE k < 2")
    kept = [v for v in range(250_000) if v % 10 and v % 1000 >= 2]
    assert stored_counts(db) == [250_000]
    assert rows(db, "SELECT count(*) FROM t") == [(len(kept),)]
    assert rows(db, "SELECT sum(v), min(k) FROM t") == [(sum(kept), 2)]
    db.sql("ADMIN COMPACT TABLE t")
    assert (stored_counts(db), rows(db, "SELECT sum(v) FROM t")) == ([len(kept)], [(sum(kept),)])


@pytest.mark.parametrize(("model", "total"), [("UNIQUE", 1500), ("DUPLICATE", 2000)])
def test_damaged_bitmaps_are_refused_and_a_salvage_does_without_them(tmp_path, model, total):
    with shoal.open(tmp_path) as db:
        db.sql(f"CREATE TABLE t (k INT, v INT) {model} KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 1 {UNCOMPACTED}")
        for count, value in ((1000, 1), (500, 2)):
            db.sql(f"INSERT INTO t SELECT number, {value} FROM numbers('number' = '{count}')")
        if model == "DUPLICATE":
            db.sql("DELETE FROM t WHERE v = 1 AND k < 500")
        table_id = db.catalog.snapshot().table("main.t").id
    [bitmaps] = (tmp_path / "data" / str(table_id | DEAD_BIT)).iterdir()
    bitmaps.write_bytes(bytes(bitmaps.stat().st_size))
    assert bitmaps.name in str(verify_home(HomePaths(tmp_path)).problems)
    salvage(HomePaths(tmp_path), lambda plan: True, 0)
    with shoal.open(tmp_path) as db:
        assert rows(db, "SELECT sum(v) FROM t") == [(total,)]


@pytest.fixture
def ads(db):
    db.sql(
        "CREATE TABLE t (k INT, title STRING NOT NULL, bid INT DEFAULT 1, twice BIGINT AS (bid * 2), seq INT) "
        "UNIQUE KEY(k) PROPERTIES ('function_column.sequence_col' = 'seq');"
        "INSERT INTO t (k, title, bid, seq) VALUES (1, 'a', 10, 5), (2, 'b', 20, 5);"
        "SET enable_unique_key_partial_update = true"
    )
    return db


def test_a_partial_update_keeps_the_other_columns_and_honours_the_sequence(ads):
    ads.sql(
        "INSERT INTO t (k, bid, seq) VALUES (1, 11, 4), (2, 21, 7), (2, 22, 6);"
        "INSERT INTO t (k, title) VALUES (1, 'c'), (3, 'd')"
    )
    assert rows(ads, "SELECT * FROM t ORDER BY k") == [(1, "c", 10, 20, 5), (2, "b", 21, 42, 7), (3, "d", 1, 2, None)]


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("INSERT INTO t (k, bid) VALUES (1, 0), (9, 0)", "k = 9.*title"),
        ("SET partial_update_new_key_behavior = 'ERROR'; INSERT INTO t (k, title) VALUES (1, ''), (9, '')", "k = 9"),
        ("INSERT INTO t (bid) VALUES (0)", "whole key"),
        ("INSERT INTO t (k, title) VALUES (1, NULL)", "title"),
    ],
)
def test_a_partial_update_that_cannot_be_whole_changes_nothing(ads, sql, cause):
    with pytest.raises(shoal.InputError, match=cause):
        ads.sql(sql)
    assert rows(ads, "SELECT k, title, bid FROM t ORDER BY k") == [(1, "a", 10), (2, "b", 20)]


@pytest.mark.parametrize("late_count", [1, 2])
def test_a_transaction_that_goes_before_compacted_loads_conflicts_and_loses_no_row(db, late_count):
    db.sql("CREATE TABLE t (k INT, q INT) UNIQUE KEY(k) PROPERTIES ('function_column.sequence_col' = 'q')")
    db.sql("INSERT INTO t VALUES (1, 9)")
    (other := db.session()).sql("BEGIN; SELECT count(*) FROM t")
    for key in range(late_count):
        db.sql(f"INSERT INTO t VALUES (1, 3), ({10 + key}, 1)")
    [(lower, upper)] = db.catalog.snapshot().partitions(table := db.catalog.snapshot().table("t"))[["lower", "upper"]]
    target, job = (table.id, int(lower), int(upper)), db._engine._upkeep_job()
    db._engine.compactor.compact_now(target, lambda snapshot, rowsets: rowsets[1:], job, lambda *_: None)
    with pytest.raises(shoal.ConflictError):
        other.sql("INSERT OVERWRITE TABLE t VALUES (500, 1); COMMIT")
    assert rows(db, "SELECT q FROM t WHERE k = 1") == [(9,)]


def test_marks_that_a_writer_did_not_get_to_are_made_by_the_next(tmp_path, monkeypatch):
    def mark_count(db):
        return len(db.catalog.snapshot().stored_rowsets(db.catalog.snapshot().table("t").id | DEAD_BIT))

    with monkeypatch.context() as patch, shoal.open(tmp_path) as db:
        patch.setattr("shoal.storage.write.shared.Shared.mark", lambda *_: None)
        db.sql("CREATE TABLE t (k INT) UNIQUE KEY(k); INSERT INTO t VALUES (1), (2); INSERT INTO t VALUES (1)")
        db._engine.compactor.run()
    with shoal.open(tmp_path) as db:
        assert mark_count(db) == 0
        db._engine.compactor.run()
        assert (mark_count(db), rows(db, "SELECT count(*) FROM t")) == (1, [(2,)])


def test_files_that_a_writer_left_unmerged_are_merged_once_the_next_queries_them(tmp_path, monkeypatch):
    def file_counts(db):
        return [len(db.catalog.snapshot().rowsets(db.catalog.snapshot().table(name))) for name in "ab"]

    with monkeypatch.context() as patch, shoal.open(tmp_path) as db:
        patch.setattr("shoal.storage.upkeep.compaction.Compactor._merge", lambda *_: 0)
        for name in "ab":
            db.sql(f"CREATE TABLE {name} (k INT)" + "".join(f"; INSERT INTO {name} VALUES ({k})" for k in range(9)))
    with shoal.open(tmp_path) as db:
        assert (rows(db, "SELECT sum(k) FROM a"), file_counts(db)) == ([(36,)], [9, 9])
        db.maintain()
        assert (rows(db, "SELECT sum(k) FROM a"), file_counts(db)) == ([(36,)], [1, 9])
