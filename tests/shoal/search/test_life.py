"""An index through builds, changes of its table, erasure, backups and a missing extra."""

import re
import runpy
from pathlib import Path

import pyarrow as pa
import pytest

import shoal
from shoal import InputError

ROOT = Path(__file__).parents[3]
WORDS = "INDEX words (text) USING INVERTED PROPERTIES ('parser' = 'english')"


def ads(first, count):
    ids = range(first, first + count)
    return pa.table(
        {"id": ids, "owner": [f"person{each % 5}" for each in ids], "text": [f"ad w{each % 10}" for each in ids]}
    )


def test_a_build_reports_progress_while_loads_and_deletes_go_on(db, rows, plan, small_segments):
    db.sql("CREATE TABLE t (id BIGINT, owner STRING, text STRING) UNIQUE KEY(id) DISTRIBUTED BY HASH(id) BUCKETS 2")
    db.load("t", ads(0, 300))
    db.load("t", ads(300, 100))
    db.sql(f"ALTER TABLE t ADD {WORDS}")
    search, other, seen = "SELECT count(*) FROM t WHERE text MATCH 'w3'", db.session(), []
    assert "0 of 400 rows; the others are scanned" in plan(search)

    def progress(step, done, total):
        if step == "Indexing rows":
            if len(seen) == 1:
                other.sql("INSERT INTO t VALUES (3, 'x', 'changed'), (1000, 'x', 'w3'); DELETE FROM t WHERE id = 13")
                assert other.sql("SHOW BUILD INDEX")["State"].to_pylist() == ["RUNNING"]
            seen.append((done, total))

    db.sql("BUILD INDEX words ON t", progress=progress)
    assert seen == sorted(seen)
    assert len(seen) > 4
    assert seen[-1] == (400, 400)
    assert rows(search) == [(39,)]
    assert "scanned" not in plan(search)
    position = db.catalog.snapshot().position
    db.sql("BUILD INDEX words ON t")
    assert db.catalog.snapshot().position == position


def test_an_index_is_never_taken_for_another_of_its_name(db, rows):
    db.sql(f"CREATE TABLE t (id INT, n INT, text STRING, {WORDS}, INDEX numbers (n))")
    db.sql("INSERT INTO t SELECT number, number, 'qq.com' FROM numbers('number' = '50')")
    db.sql("DROP INDEX words ON t; CREATE INDEX words ON t (text) USING INVERTED PROPERTIES ('parser' = 'unicode')")
    assert rows("SELECT count(*) FROM t WHERE text MATCH 'qq'") == [(0,)]
    db.sql("ALTER TABLE t MODIFY COLUMN n DECIMAL(12, 2)")
    assert rows("SELECT id FROM t WHERE n = 7") == [(7,)]
    db.sql("ALTER TABLE t DROP COLUMN text; ALTER TABLE t ADD COLUMN text STRING DEFAULT 'new'")
    db.sql(f"ALTER TABLE t ADD {WORDS}")
    assert rows("SELECT count(*) FROM t WHERE text MATCH_ALL 'new' AND NOT text MATCH 'qq'") == [(50,)]


def test_an_erased_person_is_in_no_index_and_a_backup_keeps_the_rest(db, tmp_path, cli):
    db.sql(f"CREATE TABLE t (id BIGINT, owner STRING, text STRING, {WORDS}, INDEX owners (owner))")
    db.load("t", ads(0, 100))
    assert any(b"person0" in each.read_bytes() for each in db.catalog.paths.root.rglob("*.parquet"))
    db.erase("owner", ["person0"])
    assert not any(b"person0" in each.read_bytes() for each in db.catalog.paths.root.rglob("*") if each.is_file())
    assert cli("meta", "backup", "--home", db.catalog.paths.root, tmp_path / "backup").returncode == 0
    with shoal.open(tmp_path / "backup") as copy:
        search = "SELECT count(*) AS n FROM t WHERE text MATCH 'w0 w1'"
        assert copy.sql(search).to_pylist() == [{"n": 10}]
        assert "80 of 80 rows" in str(copy.sql(f"EXPLAIN {search}")[0].to_pylist())


def test_without_the_extra_a_table_still_loads_and_answers(db, rows, plan, monkeypatch):
    monkeypatch.setattr("shoal.search.extra.is_installed", lambda library: False)
    db.sql("""CREATE TABLE t (id INT, text STRING, v ARRAY<FLOAT>,
        INDEX words (text) USING INVERTED PROPERTIES ('parser' = 'chinese'),
        INDEX near (v) USING ANN PROPERTIES ('index_type' = 'hnsw', 'metric_type' = 'l2_distance', 'dim' = '1'))""")
    db.sql("INSERT INTO t VALUES (1, '长江大桥', [1]), (2, '武汉', [5])")
    assert rows("SELECT id FROM t WHERE text = '武汉' ORDER BY l2_distance_approximate(v, [4]) LIMIT 1") == [(2,)]
    for sql in ("SELECT id FROM t WHERE text MATCH '武汉'", "BUILD INDEX near ON t"):
        with pytest.raises(InputError, match=r"shoal\[search\]"):
            db.sql(sql)
    monkeypatch.undo()
    assert rows("SELECT id FROM t WHERE text MATCH '武汉'") == [(2,)]
    assert "0 of 2 rows" in plan("SELECT id FROM t WHERE text MATCH '武汉'")


def test_a_large_tablet_merges_in_ranges_of_its_key(db, rows, monkeypatch):
    monkeypatch.setattr("shoal.storage.format.key_ranges.RANGE_BYTES", 1000)
    keys = [None if each % 50 == 0 else each * 37 % 101 for each in range(600)]
    db.sql("CREATE TABLE t (k INT, last INT REPLACE, total INT SUM) AGGREGATE KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 1")
    db.load("t", pa.table({"k": keys, "last": range(600), "total": [1] * 600}))
    last = {key: at for at, key in enumerate(keys)}
    assert rows("SELECT * FROM t") == [
        (key, last[key], keys.count(key)) for key in [None, *sorted(last.keys() - {None})]
    ]


def test_the_queries_of_the_guide_run_and_fusion_prefers_what_both_rank_high(db, rows):
    blocks = re.findall(r"(?s)```sql\n(.*?)```", (ROOT / "docs/search.md").read_text())
    for each in blocks:
        db.sql(each)
    db.sql("""INSERT INTO items VALUES (1, 'red shoes', [9, 9, 9]), (2, 'hat', [0.1, 0.5, 0.2]),
        (3, 'red hat', [0.1, 0.5, 0.3])""")
    fused = rows(next(each for each in blocks if "fused" in each))
    assert fused == [(1, pytest.approx(1 / 61 + 1 / 63)), (3, pytest.approx(2 / 62)), (2, pytest.approx(1 / 61))]


def test_the_example_finds_the_same_ads_in_both_languages(capsys):
    runpy.run_path(str(ROOT / "examples/search_ads.py"), run_name="__main__")
    english, chinese, *best = capsys.readouterr().out.splitlines()
    assert english.partition(":")[2] == chinese.partition(":")[2]
    assert 1000 < int(english.split()[2]) < 1500  # a sixteenth of them
    assert best[0].startswith("保暖冬季袜子")
    assert [sum(word in each for word in ("保暖", "冬季", "袜子")) >= 2 for each in best] == [True] * 3


def test_listed_keys_prune_the_row_groups_of_their_own_buckets_only(db, rows, plan, small_segments):
    db.sql("CREATE TABLE t (k BIGINT) DISTRIBUTED BY HASH(k) BUCKETS 4")
    db.load("t", pa.table({"k": [None, *range(2000)]}))
    keys = range(3, 2000, 251)
    sql = f"SELECT k FROM t WHERE k IN {tuple(keys)} OR k IS NULL ORDER BY k"
    assert rows(sql) == [(each,) for each in (None, *keys)]
    assert int(re.search(r"row groups=(\d+)", plan(sql))[1]) <= len(keys) + 1


def test_ranges_of_a_key_are_not_taken_for_listed_keys_once_a_search_has_used_the_list(db, rows, small_segments):
    db.sql("""CREATE TABLE ads (k BIGINT, title STRING, INDEX w (title) USING INVERTED);
        CREATE TABLE tags (g INT, title STRING, INDEX w (title) USING INVERTED);
        CREATE TABLE facts (k BIGINT, g INT) UNIQUE KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 2;
        INSERT INTO ads SELECT if(number % 2 = 0, 2000, 5000), 'red' FROM numbers('number' = '300');
        INSERT INTO tags VALUES (1, 'sale'); INSERT INTO facts SELECT number, 1 FROM numbers('number' = '6000')""")
    sql = """SELECT count(*) FROM ads a JOIN facts f ON a.k = f.k JOIN tags t ON t.g = f.g
        WHERE a.title MATCH 'red' AND a.k IN (2000, 5000) AND t.title MATCH 'sale' AND (f.k < 2500 OR f.k > ?)"""
    assert [rows(sql, low) for low in range(3000, 3006)] == [[(300,)]] * 6


@pytest.mark.parametrize("more", ["", ", k + 1", ", score()"])
def test_unordered_pages_of_a_search_have_each_row_once(db, rows, more):
    db.sql(
        "CREATE TABLE t (k INT, s STRING, INDEX w (s) USING INVERTED PROPERTIES ('parser' = 'english'))"
        " DISTRIBUTED BY HASH(k) BUCKETS 4"
    )
    for start in (0, 8, 16):
        db.load("t", pa.table({"k": range(start, start + 8), "s": [f"red {'x ' * k}" for k in range(8)]}))
    sql = f"SELECT k{more} FROM t WHERE s MATCH 'red'"
    pages = [rows(f"{sql} LIMIT 5 OFFSET {offset}") for offset in range(0, 30, 5)]
    assert list(map(len, pages)) == [5, 5, 5, 5, 4, 0]
    assert sorted(row for page in pages for row in page) == sorted(rows(sql))
    assert rows(f"{sql} LIMIT 0 OFFSET 3") == []
