"""Materialized views: after any history, routing on must equal routing off."""

import random
from collections import Counter
from contextlib import closing, suppress
from datetime import datetime, timedelta

import duckdb
import pyarrow as pa
import pytest

import shoal
from shoal import InputError
from shoal.drills.workload import open_home
from shoal.editlog import failpoints
from shoal.recovery.verify import verify_home
from shoal.storage.views import aggregate, build

TABLE = """CREATE TABLE t (at DATETIME, uid STRING, n BIGINT, ids STRING, g VARCHAR(4), h INT, x INT, p DECIMAL(9, 2))
    PARTITION BY RANGE(at) (FROM ('2024-01-29') TO ('2024-02-04') INTERVAL 2 DAY) DISTRIBUTED BY HASH(uid) BUCKETS 3"""
EXPLODED = "t LATERAL VIEW explode_split(ids, ',') e AS id"
VIEWS = {
    "plain": "SELECT g, h, sum(x), min(x), max(p), avg(p), count(DISTINCT uid) FROM t GROUP BY g, h",
    "hourly": "SELECT date_trunc(at, 'hour'), g, sum(x), count(x), count(DISTINCT n) FROM t GROUP BY 1, 2",
    "daily": "SELECT date(at), sum(x * 2), sum(x), bitmap_union(to_bitmap(abs(n))), count(DISTINCT uid) FROM t "
    "GROUP BY 1",
    "filtered": "SELECT h % 2, sum(p), max(uid) FROM t WHERE g = 'a' GROUP BY 1",
    "exploded": f"SELECT id, date(at), g, h, sum(x), max(p), count(DISTINCT uid) FROM {EXPLODED} GROUP BY 1, 2, 3, 4",
    "sorted": "SELECT h, g, x FROM t WHERE x > 3",
}
KEYS = [
    "g",
    "g",
    "h",
    "h",
    "h % 2",
    "upper(g)",
    "date(at)",
    "month(at)",
    "hour(at)",
    "date_trunc(at, 'week')",
    "minute(at)",
]
AGGREGATES = """sum(x); sum(x); count(*); count(*); count(x); min(x); avg(x); max(p); avg(p); sum(p);
count(DISTINCT uid);
    count(DISTINCT uid); count(DISTINCT n); count(DISTINCT abs(n)); count(DISTINCT h); sum(h); avg(h); count(h);
    max(uid);
    sum(DISTINCT x); sum(x * 2); sum(x) FILTER (WHERE h > 1); count(DISTINCT uid) FILTER (WHERE g = 'b'); median(h);
    sum(if(g = 'a', h, 0)); count(DISTINCT x); max(g); sum(x) / count(*); count(DISTINCT g, h); stddev(h)""".split(";")
CONDITIONS = """g = 'a'; g = 'a'; g IS NULL; h IN (0, 2); x > 3; at >= '2024-01-31'; at < '2024-02-01 05:00:00';
    at <= '2024-02-01'; at BETWEEN '2024-01-30' AND '2024-02-01 23:59:59'; date(at) = '2024-02-01'; at > '2024-01-31';
    find_in_set('1', ids) > 0; find_in_set('11', ids); find_in_set('2', ids) >= 1; find_in_set('', ids) > 0;
    ids LIKE '%1%'; find_in_set('1', ids) = 0; find_in_set('1', ids) > 1; find_in_set('1,2', ids) > 0;
    (find_in_set('1', ids) > 0 OR h = 1); array_contains(split_by_string(ids, ','), '2')""".split(";")


class Crash(BaseException):
    pass


def some_rows(rng, days=6):
    def column(values):
        return [None if rng.random() < 0.1 else rng.choice(values) for _ in range(count)]

    count = rng.choice([1, 20, 60])
    hours = [timedelta(days=rng.randrange(days), minutes=rng.choice([0, 0, 299, 300, 1439])) for _ in range(count)]
    return pa.table(
        {"at": [datetime(2024, 1, 29) + each for each in hours]}
        | {"uid": column([f"u{n}" for n in range(15)]), "n": column([-2, 2, 0, 7, 2**40])}
        | {
            "ids": column(["1", "1,2", "11,2", "1,1,11", "", "2,", "21", ",1"]),
            "g": column("abc"),
            "h": column(range(4)),
        }
        | {"x": column(range(-2, 9)), "p": column(["0.10", "2.55", "-7.00"])}
    )


def some_query(rng):
    is_exploded, conditions = rng.random() < 0.15, rng.sample(CONDITIONS, rng.choice([0, 1, 1, 2]))
    conditions += [rng.choice(["id = '1'", "id IN ('1', '2')", "id > ''"])] * (is_exploded and rng.random() < 0.5)
    rest = f"FROM {EXPLODED if is_exploded else 't'}" + f" WHERE {' AND '.join(conditions)}" * bool(conditions)
    keys = list(dict.fromkeys(rng.choices(KEYS + ["id"] * 8 * is_exploded, k=rng.choice([0, 1, 1, 2]))))
    if rng.random() < 0.12:
        return f"SELECT {rng.choice(['', 'DISTINCT'])} {', '.join(keys or ['h', 'x'])} {rest}"
    grouping = rng.choice(["GROUP BY {}"] * 3 + ["GROUP BY ROLLUP({})", "GROUP BY {} HAVING count(*) > 2"]) * bool(keys)
    return (
        f"SELECT {', '.join(keys + rng.sample(AGGREGATES, rng.choice([1, 1, 2])))} {rest} "
        f"{grouping.format(', '.join(keys))}"
    )


def some_change(rng, db):
    name, partition = rng.choice(list(VIEWS)), rng.choice(["p_20240129", "p_20240131", "p_20240202"])
    statements = [
        f"CREATE MATERIALIZED VIEW IF NOT EXISTS {name} AS {VIEWS[name]}",
        f"DROP MATERIALIZED VIEW IF EXISTS {name} ON t; CREATE MATERIALIZED VIEW {name} AS {VIEWS[name]}",
        "ADMIN COMPACT TABLE t",
        "INSERT OVERWRITE TABLE t SELECT * FROM t WHERE x > 0",
        "INSERT OVERWRITE TABLE t PARTITION (*) SELECT * FROM t WHERE h = 1 AND day(at) < 3",
        "DELETE FROM t WHERE h = 2",
        f"TRUNCATE TABLE t PARTITION ({partition})",
        f"ALTER TABLE t DROP PARTITION {partition}",
        f"RECOVER PARTITION {partition} FROM t",
        "ALTER TABLE t ADD TEMPORARY PARTITION aside VALUES [('2024-01-29'), ('2024-01-31')); INSERT INTO t TEMPORARY "
        "PARTITION (aside) SELECT * FROM t WHERE at < '2024-01-31' AND g = 'a'; ALTER TABLE t REPLACE PARTITION "
        "(p_20240129) WITH TEMPORARY PARTITION (aside)",
        "ALTER TABLE t RENAME COLUMN x y; ALTER TABLE t RENAME COLUMN y x",
    ]
    with suppress(InputError):  # such as a row for a dropped partition
        rng.choice(
            [lambda: db.load("t", some_rows(rng))] * 4 + [lambda: db.sql(rng.choice(statements))] * 5 + [db.maintain]
        )()


def bag(table):
    return Counter(
        tuple(round(v, 9) if isinstance(v, float) else v for v in row)
        for row in zip(*(c.to_pylist() for c in table.columns), strict=True)
    )


def chosen_view(db, sql):
    lines = [line for line in db.sql(f"EXPLAIN {sql}")[0].to_pylist() if ": chosen" in line]
    return lines[0].split("view ")[1].split(":")[0] if lines else None


def check(db, sql):
    routed, detail = db.sql(f"SET disable_rules = ''; {sql}"), db.sql(f"SET disable_rules = 'routing'; {sql}")
    db.sql("SET disable_rules = ''")
    assert (bag(routed), routed.schema) == (bag(detail), detail.schema), (sql, chosen_view(db, sql))
    return chosen_view(db, sql)


@pytest.mark.parametrize("seed", range(6))
def test_routing_changes_no_answer_after_any_history(tmp_path, monkeypatch, seed):
    rng, db, chosen = random.Random(seed), open_home(tmp_path), Counter()
    monkeypatch.setattr(aggregate, "_WINDOW_ROWS", 7 if seed % 2 else 1000)
    monkeypatch.setattr(aggregate, "_MIN_GROUP_ROWS", 2)
    monkeypatch.setattr(build, "_SLICE_ROWS", 5 if seed % 3 else 1000)
    db.sql(TABLE)
    for name in rng.sample(list(VIEWS), len(VIEWS)):
        db.load("t", some_rows(rng))
        db.sql(f"CREATE MATERIALIZED VIEW {name} AS {VIEWS[name]}")
    for _ in range(20):
        steps = iter(range(rng.choice([rng.randrange(12), 10**6])))

        def crash(name, path, steps=steps):
            if next(steps, None) is None:
                raise Crash

        try:
            with failpoints.intercept(crash):
                some_change(rng, db)
        except (Crash, shoal.OutcomeUnknownError):
            db.close()
            db = open_home(tmp_path)
        chosen.update(check(db, some_query(rng)) for _ in range(5))
    db.close()
    assert verify_home(db.catalog.paths).problems == [] and chosen.total() - chosen[None] > 12 and len(chosen) > 3


@pytest.fixture
def filled(db):
    db.sql(TABLE)
    for seed in range(5):
        db.load("t", some_rows(random.Random(seed)))
    for name, sql in VIEWS.items():
        db.sql(f"CREATE MATERIALIZED VIEW {name} AS {sql}")
    return db


def test_explain_names_the_choice_or_the_reason(filled, explain):
    for sql, wanted in {
        "SELECT g, sum(h), avg(p), count(DISTINCT uid) FROM t GROUP BY g": "view plain: chosen",
        "SELECT month(at), sum(x) FROM t WHERE at >= '2024-01-31' GROUP BY 1": "view daily: chosen",
        "SELECT sum(x) FROM t WHERE at >= '2024-01-31 05:00:00'": "view hourly: chosen",
        "SELECT sum(x) FROM t WHERE at >= '2024-01-31 05:00:01'": "view hourly: passed over, as it needs at",
        "SELECT g, count(DISTINCT uid) FROM t WHERE find_in_set('1', ids) > 0 GROUP BY g": "view exploded: chosen",
        "SELECT sum(x) FROM t WHERE ids LIKE '%1%'": "view exploded: passed over, as LIKE also matches longer ids",
        "SELECT sum(x) FROM t": "view exploded: passed over, as it does not pick one item",
        "SELECT count(DISTINCT x) FROM t": "view hourly: passed over, as it needs x",
        "SELECT sum(p) FROM t": "view filtered: passed over, as it does not repeat the view's WHERE",
    }.items():
        assert wanted in explain(sql)
        check(filled, sql)


def test_an_exploded_view_agrees_with_plain_duckdb(filled):
    sql = "SELECT g, count(*), sum(x), count(DISTINCT uid) FROM t WHERE {} GROUP BY g"
    expected = duckdb.from_arrow(filled.read("t")).query("t", sql.format("list_contains(string_split(ids, ','), '1')"))
    assert chosen_view(filled, own := sql.format("find_in_set('1', ids) > 0")) == "exploded"
    assert bag(filled.sql(own)) == Counter(expected.fetchall())


def test_a_view_that_reads_more_than_the_table_is_passed_over(db, explain):
    db.sql("""CREATE TABLE t DISTRIBUTED BY HASH(k) BUCKETS 1 AS SELECT number k, number v
    FROM numbers('number' = '30000');
        CREATE MATERIALIZED VIEW fine AS SELECT k, count(DISTINCT v) FROM t GROUP BY k""")
    assert "passed over, as the table has only 30,000" in explain("SELECT count(DISTINCT v) FROM t")


def test_a_load_and_its_views_are_one_commit(filled):
    filled.load("t", some_rows(random.Random(1)), again=True)  # so that no dictionary grows
    with closing(shoal.open(filled.catalog.paths.root, read_only=True)) as reader:
        seen = []
        with failpoints.intercept(
            lambda name, _: "disk" not in name and seen.append(check(reader, "SELECT g, sum(x) FROM t GROUP BY g"))
        ):
            filled.load("t", some_rows(random.Random(1)), again=True)
    assert len(seen) > 2 and None not in seen


def test_loads_go_on_while_a_view_is_built(tmp_path):
    with open_home(tmp_path) as db:
        db.sql(TABLE)
        db.load("t", some_rows(random.Random(5)))
        seeds, sql = [6, 7], "SELECT g, sum(x), count(DISTINCT uid) FROM t GROUP BY g"

        def meanwhile(name, path):
            if name == "view.staged" and seeds:
                db.load("t", some_rows(random.Random(seeds.pop())))
                assert chosen_view(db, sql) is None

        with failpoints.intercept(meanwhile):
            db.session().sql(f"CREATE MATERIALIZED VIEW plain AS {VIEWS['plain']}")
        assert not seeds and check(db, sql) == "plain"


def test_what_a_view_cannot_be(filled):
    filled.sql(
        "CREATE TABLE u (k INT, v INT) UNIQUE KEY(k); CREATE TABLE a (k INT, j INT, v INT SUM) AGGREGATE KEY(k, j)"
    )
    for sql, wanted in {
        "SELECT k, sum(v) FROM u GROUP BY k": "UNIQUE KEY table cannot aggregate",
        "SELECT k, max(v) FROM a GROUP BY k": "as the table does",
        "SELECT g, median(x) FROM t GROUP BY g": "median",
        "SELECT g, count(*) FROM t JOIN u ON h = k GROUP BY g": "one table",
        "SELECT g, count(*) FROM t WHERE at < now() GROUP BY g": "clock",
        f"SELECT g, count(*) FROM {EXPLODED} GROUP BY g": "group by the exploded item",
        "SELECT g, bitmap_union(to_bitmap(n)) FROM t GROUP BY g": "takes whole numbers",
    }.items():
        with pytest.raises(InputError, match=wanted):
            filled.sql(f"CREATE MATERIALIZED VIEW refused AS {sql}")
    with pytest.raises(InputError, match="view"):
        filled.sql("ALTER TABLE t DROP COLUMN h")
    assert sorted(filled.sql("SHOW MATERIALIZED VIEWS")["ViewName"].to_pylist()) == sorted(VIEWS)


def test_views_of_tables_that_merge(db):
    db.sql("""CREATE TABLE u (k INT, v INT) UNIQUE KEY(k); CREATE TABLE a (k INT, j INT, v INT SUM) AGGREGATE KEY(k, j);
        CREATE MATERIALIZED VIEW few AS SELECT v FROM u; CREATE MATERIALIZED VIEW by_j AS SELECT j, sum(v) FROM a
        GROUP BY j""")
    for step in range(1, 4):
        db.sql(
            f"INSERT INTO u VALUES (1, {step}), ({step + 1}, 1); INSERT INTO a VALUES (1, 1, {step}), ({step}, 2, 5)"
        )
        db.sql(f"DELETE FROM u WHERE k = {step}")
        assert (
            check(db, "SELECT v FROM u WHERE v = 1") == "few"
            and check(db, "SELECT j, sum(v) FROM a GROUP BY j") == "by_j"
        )
        assert check(db, "SELECT j, count(*) FROM a GROUP BY j") is None


def test_a_dropped_view_leaves_no_file(tmp_path):
    with open_home(tmp_path) as db:
        db.sql(TABLE)
        db.load("t", some_rows(random.Random(5)))
        before = set(db.catalog.paths.data.rglob("*.parquet"))
        db.sql(f"CREATE MATERIALIZED VIEW plain AS {VIEWS['plain']}; DROP MATERIALIZED VIEW plain ON t")
        for _ in range(3):
            db.maintain()
            db.checkpoint()
        assert set(db.catalog.paths.data.rglob("*.parquet")) == before


@pytest.mark.parametrize("victim", ["table", "view", "dictionary"])
def test_views_are_backed_up_and_after_a_salvage_agree_with_what_is_left(filled, cli, tmp_path, victim):
    sql, paths = "SELECT g, sum(x), count(DISTINCT uid) FROM t GROUP BY g", filled.catalog.paths
    table, expected = filled.catalog.snapshot().table("t"), bag(filled.sql(sql))
    filled.close()
    assert cli("meta", "backup", tmp_path / "backup", "--home", paths.root).returncode == 0
    owner = {"table": table.id, "view": table.schema.views[0].id, "dictionary": table.schema.dictionary_ids[0]}[victim]
    max((paths.data / str(owner)).iterdir(), key=lambda file: file.stat().st_size).unlink()
    assert cli("meta", "verify", "--home", paths.root).returncode == 1
    assert cli("meta", "salvage", "--yes", "--home", paths.root).returncode == 0
    with open_home(paths.root) as db, shoal.open(tmp_path / "backup") as backup:
        assert check(backup, sql) == "plain" and bag(backup.sql(sql)) == expected
        check(db, sql)
        assert (bag(db.sql(sql)) == expected) == (victim != "table")
        db.load("t", some_rows(random.Random(9)))
        db.maintain()
        assert check(db, sql) == "plain" and verify_home(paths).problems == []
