"""Partitions in all their forms."""

from datetime import UTC, datetime

import pyarrow as pa
import pytest

import shoal
from shoal import InputError
from shoal.api.database import Database
from shoal.recovery.home import Home

RANGES = """CREATE TABLE t (k INT, v INT) PARTITION BY RANGE(k) (PARTITION low VALUES LESS THAN (10),
    PARTITION mid VALUES LESS THAN ("20"), PARTITION high VALUES [("30"), (40))) DISTRIBUTED BY HASH(v) BUCKETS 2"""
LISTS = """CREATE TABLE t (k INT, v INT) PARTITION BY LIST(k) (PARTITION low VALUES IN (1, NULL),
    PARTITION mid VALUES IN ("10", "15"), PARTITION high VALUES IN (30)) DISTRIBUTED BY HASH(v) BUCKETS 2"""


def names(db, what="PARTITIONS"):
    return db.sql(f"SHOW {what} FROM t")["PartitionName"].to_pylist()


@pytest.mark.parametrize(
    ("kind", "partitioning", "values", "expected"),
    [
        (
            "DATE",
            "PARTITION BY RANGE(k) (FROM ('2023-11-15') TO ('2024-02-10') INTERVAL 2 MONTH)",
            "'2024-02-09'",
            "p_202311 p_202401",
        ),
        (
            "DATE",
            "PARTITION BY RANGE(k) (FROM ('2024-01-01') TO ('2024-01-15') INTERVAL 1 WEEK)",
            "20240114",
            "p_2024_01 p_2024_02",
        ),
        (
            "DATETIME",
            "PARTITION BY RANGE(k) (FROM ('2024-01-01') TO ('2024-01-01 02:00:00') INTERVAL 1 HOUR)",
            "'2024-01-01'",
            "p_2024010100 p_2024010101",
        ),
        (
            "INT",
            "PARTITION BY RANGE(k) (FROM (1) TO (25) INTERVAL 20, PARTITION rest VALUES LESS THAN (MAXVALUE))",
            "99",
            "p_1_21 p_21_25 rest",
        ),
        (
            "DATETIME",
            "AUTO PARTITION BY RANGE (date_trunc(k, 'quarter')) ()",
            "'2022-12-14 10:00:00', NULL",
            "pX p20221001000000",
        ),
        (
            "DATE",
            "AUTO PARTITION BY RANGE (date_trunc(k, 'week')) ()",
            "'2024-01-07', '1969-12-31'",
            "p19691229000000 p20240101000000",
        ),
        (
            "VARCHAR",
            "AUTO PARTITION BY LIST (k) ()",
            "'Beijing', 'beijing', '-1', NULL, 'é'",
            "pBeijing7 pbeijing7 p_2d12 pX pe91",
        ),
        (
            "BOOLEAN",
            "PARTITION BY LIST (k) (PARTITION yes VALUES IN ('true'), PARTITION other)",
            "true, false",
            "yes other",
        ),
        ("INT", "", "1", "t"),
        (
            "LARGEINT",
            "PARTITION BY RANGE(k) (PARTITION a VALUES LESS THAN ('10'), PARTITION b VALUES LESS THAN MAXVALUE)",
            f"{-(2**127) + 1}, NULL, 10, {2**127 - 1}",
            "a b",
        ),
        ("LARGEINT", "PARTITION BY LIST(k) (PARTITION a VALUES IN (1, 2))", "2", "a"),
    ],
    ids=range(11),
)
def test_forms_are_named_as_in_doris_and_shown_so_that_they_can_be_made_again(
    db, texts, kind, partitioning, values, expected
):
    db.sql(
        f"CREATE TABLE t (k {kind} COMMENT 'a \"b\\\\', `v``` DECIMAL(3) DEFAULT '1') {partitioning} "
        f"DISTRIBUTED BY HASH(k) BUCKETS AUTO"
    )
    for value in values.split(", "):
        db.sql(f"INSERT INTO t (k) VALUES ({value})")
    assert names(db) == expected.split()
    [created], ranges = db.sql("SHOW CREATE TABLE t")[1].to_pylist(), db.sql("SHOW PARTITIONS FROM t")["Range"]
    db.sql(f"ALTER TABLE t RENAME old; {created} INSERT INTO t SELECT * FROM old")
    assert (
        db.sql("SHOW CREATE TABLE t")[1].to_pylist() == [created]
        and db.sql("SHOW PARTITIONS FROM t")["Range"] == ranges
    )
    assert sum(len(texts(f"SELECT * FROM t PARTITION (`{name}`)")) for name in expected.split()) == len(
        values.split(", ")
    )


@pytest.mark.parametrize("create", [RANGES, LISTS], ids=["range", "list"])
def test_adding_dropping_recovering_and_overwriting(db, texts, create):
    def keys():
        return " ".join(texts("SELECT k FROM t ORDER BY k"))

    db.sql(f"{create}; INSERT INTO t VALUES (NULL, 1), (1, 2), (10, 3), (30, 4)")
    with pytest.raises(InputError, match="no partition for k = 25"):
        db.sql("INSERT INTO t VALUES (1, 0), (25, 0)")
    with pytest.raises(InputError, match="k = 1 among those named"):
        db.sql("INSERT OVERWRITE TABLE t PARTITION (mid) VALUES (15, 0), (1, 0)")
    gap, clash = ("LESS THAN (30)", "[(35), (50))") if create is RANGES else ("IN (25)", "IN (26, 30)")
    with pytest.raises(InputError, match="high and clash overlap"):
        db.sql(f"ALTER TABLE t ADD PARTITION gap VALUES {gap}, ADD PARTITION clash VALUES {clash}")
    db.sql(f"ALTER TABLE t ADD PARTITION gap VALUES {gap} ('replication_num' = '1') DISTRIBUTED BY HASH(v) BUCKETS 7")
    db.sql(f"ALTER TABLE t ADD PARTITION IF NOT EXISTS gap VALUES {gap}; INSERT INTO t VALUES (25, 5), (1, 5)")
    assert texts("SELECT k FROM t WHERE v = 5 ORDER BY k") == ["1", "25"] and len(db.sql("SHOW TABLETS FROM t")) == 13
    assert texts("SELECT count(DISTINCT v) FROM t") == ["5"]
    db.sql("ALTER TABLE t DROP PARTITION low, DROP PARTITION gap FORCE, DROP PARTITION IF EXISTS nothing")
    assert keys() == "10 30"
    db.sql("RECOVER PARTITION low AS back FROM t; INSERT OVERWRITE TABLE t PARTITION (*) VALUES (15, 0)")
    assert keys() == "NULL 1 1 15 30"
    db.sql("TRUNCATE TABLE t PARTITION (high); DELETE FROM t PARTITION back WHERE v <> 2 OR k > 1")
    assert keys() == "1 15"
    db.sql("INSERT OVERWRITE TABLE t SELECT 30, sum(k) FROM t")
    assert texts("SELECT * FROM t") == ["30,16"]
    with pytest.raises(shoal.NotFoundError):
        db.sql("RECOVER PARTITION gap FROM t")


@pytest.mark.parametrize("create", [RANGES, LISTS], ids=["range", "list"])
def test_temporary_partitions_take_the_place_of_others(db, texts, create):
    parts = ("[(10), (15))", "[(15), (20))") if create is RANGES else ("IN (10)", "IN (15)")
    db.sql(f"{create}; INSERT INTO t VALUES (1, 0), (10, 0)")
    db.sql(f"ALTER TABLE t ADD TEMPORARY PARTITION a VALUES {parts[0]}, ADD TEMPORARY PARTITION b VALUES {parts[1]}")
    db.sql("INSERT INTO t TEMPORARY PARTITION (a, b) VALUES (10, 1), (15, 1)")
    db.checkpoint()
    assert (texts("SELECT sum(v) FROM t"), texts("SELECT k FROM t TEMPORARY PARTITION (b) WHERE k > 3")) == (
        ["0"],
        ["15"],
    )
    assert names(db, "TEMPORARY PARTITIONS") == ["a", "b"] and not db.catalog.snapshot().dropped()
    with pytest.raises(InputError, match="cover different values"):
        db.sql("ALTER TABLE t REPLACE PARTITION (mid) WITH TEMPORARY PARTITION (a)")
    db.sql("ALTER TABLE t REPLACE PARTITION (mid) WITH TEMPORARY PARTITION (a, b)")
    assert texts("SELECT * FROM t ORDER BY k") == ["1,0", "10,1", "15,1"] and set(names(db)) == {
        "low",
        "a",
        "b",
        "high",
    }
    db.sql(
        f"ALTER TABLE t ADD TEMPORARY PARTITION c VALUES {parts[0]}, REPLACE PARTITION (a) WITH TEMPORARY PARTITION (c)"
    )
    assert (
        texts("SELECT k FROM t ORDER BY k") == ["1", "15"]
        and "a" in names(db)
        and not names(db, "TEMPORARY PARTITIONS")
    )


def test_dynamic_partitions_follow_the_clock_and_keep_what_is_reserved(tmp_path):
    now = [datetime(2020, 1, 7, 20, tzinfo=UTC).timestamp()]
    rule = {"time_unit": "DAY", "start": -2, "end": 2, "prefix": "p", "buckets": 3, "time_zone": "Asia/Shanghai"}

    def create(**more):
        properties = ", ".join(f"'dynamic_partition.{key}' = '{value}'" for key, value in (rule | more).items())
        db.sql(f"DROP TABLE IF EXISTS t; CREATE TABLE t (d DATE) PARTITION BY RANGE(d) () PROPERTIES ({properties})")

    with Database(Home(tmp_path, clock=lambda: now[0], background=False), background=False) as db:
        create()
        assert names(db) == ["p20200108", "p20200109", "p20200110"]
        create(time_unit="MONTH", start_day_of_month=10, end=1)
        assert (
            db.sql("SHOW PARTITIONS FROM t")["Range"][0].as_py()
            == "[types: [DATE]; keys: [2019-12-10]; ..types: [DATE]; keys: [2020-01-10]; )"
        )
        create(create_history_partition="true", reserved_history_periods="[2020-01-07,2020-01-07]")
        db.sql("INSERT INTO t VALUES ('2020-01-06'), ('2020-01-07'), ('2020-01-10')")
        now[0] += 3 * 86_400
        db.load("t", pa.table({"d": ["2020-01-13"]}))
        assert names(db) == [f"p202001{day:02}" for day in (7, 9, 10, 11, 12, 13)] and len(db.read("t")) == 3
        now[0] += 86_400
        db.maintain()
        assert names(db)[1::4] == ["p20200110", "p20200114"]
        db.sql("ALTER TABLE t SET ('dynamic_partition.enable' = 'false')")
        now[0] += 9 * 86_400
        db.maintain()
        assert len(names(db)) == 6
        for wrong in (
            {"end": 9999},
            {"time_unit": "HOUR"},
            {"strat": 1},
            {"create_history_partition": "true", "start": -900},
        ):
            with pytest.raises(InputError, match=r"dynamic.partition"):
                create(**wrong)


def test_buckets_auto_goes_by_the_estimate(db):
    for size, count in (("400M", 1), ("5G", 2), ("100G", 20), ("10T", 128)):
        db.sql(
            f"CREATE TABLE t{count} (k INT) DISTRIBUTED BY HASH(k) BUCKETS AUTO "
            f"PROPERTIES ('estimate_partition_size' = '{size}')"
        )
        assert db.catalog.snapshot().table(f"t{count}").buckets == count
    assert db.sql("SHOW PROC '/statistic'").to_pylist()[-1]["TabletNum"] == 151


def test_many_small_inserts_leave_few_files(db, texts):
    db.sql("CREATE TABLE t (k INT, n INT SUM) DISTRIBUTED BY HASH(k) BUCKETS 2")
    for step in range(300):
        db.sql("INSERT INTO t VALUES (?, 1)", [step % 40])
    db.maintain()
    assert db.catalog.snapshot().counts().rowsets < 16 and texts("SELECT count(*), sum(n) FROM t") == ["40,300"]
