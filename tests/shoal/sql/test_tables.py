"""The three models, changes to rows and columns, and that each statement is one commit."""

import json
import threading
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shoal
from shoal import InputError
from shoal.recovery.verify import verify_home

UNIQUE = (
    "CREATE TABLE t (k INT, at INT, v STRING NOT NULL DEFAULT 'none') UNIQUE KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 2"
)


@pytest.fixture(autouse=True)
def stays_sound(db):
    """Whatever a test has done replays to the same catalog, which breaks no invariant and leaves no stray file."""
    yield
    digest = db.catalog.snapshot().digest()
    with shoal.open_catalog(db.catalog.paths.root, read_only=True) as replayed:
        assert replayed.snapshot().digest() == digest
    db.close()
    findings = verify_home(db.catalog.paths, read_data=True)
    assert (findings.problems, findings.orphans) == ([], [])


@pytest.mark.parametrize("name", ["aggregate_key", "colocate_join_list_partitions", "sync_mv_count_distinct"])
def test_cases_from_doris(db, texts, public_data, name):
    for step in json.loads((public_data.parent / f"doris-cases/{name}.json").read_text())["steps"]:
        found, arrange = texts(step["sql"]), list if step.get("ordered") else sorted
        if "expect" in step:
            assert arrange(found) == arrange(
                ",".join("NULL" if v is None else v for v in row) for row in step["expect"]
            )


def test_the_tables_of_kwai_and_xiaomi(db, texts):
    db.sql(
        """
        CREATE TABLE ad_core_winfo (account_id BIGINT NOT NULL, id BIGINT NOT NULL, word STRING,
            INDEX idx_word (`word`) USING INVERTED) UNIQUE KEY(account_id, id)
            DISTRIBUTED BY HASH(account_id) BUCKETS 1000;
        CREATE TABLE ad_dsp_report (__time DATETIME, account_id BIGINT, `ad_dsp_cost` BIGINT SUM) AGG KEY(__time,
        account_id)
            AUTO PARTITION BY RANGE(date_trunc(`__time`, 'hour'))() DISTRIBUTED BY HASH(account_id) BUCKETS 2;
        CREATE TABLE `dwd` (`olap_date` int(11) NULL COMMENT "分区日期", `user_id` varchar(256) NULL COMMENT "用户id",
            `exp_id` varchar(512) NULL COMMENT "", `index1` decimal(20, 3) NULL,
        ) ENGINE=OLAP DUPLICATE KEY(`olap_date`, `user_id`) COMMENT "OLAP" PARTITION BY RANGE(`olap_date`) (
            PARTITION p20221101 VALUES [("20221101"), ("20221102")), PARTITION p20221102 VALUES [("20221102"),
            ("20221103")))
        DISTRIBUTED BY HASH(`user_id`) BUCKETS 300;
        INSERT INTO ad_core_winfo VALUES (1, 1, 'a'), (1, 1, 'b');
        INSERT INTO ad_dsp_report VALUES ('2024-01-01 10:30:00', 1, 5), ('2024-01-01 10:30:00', 1, 6);
        INSERT INTO dwd VALUES (20221102, 'u', '1,2', 1.2345)"""
    )
    assert texts("SELECT word, ad_dsp_cost, index1 FROM ad_core_winfo JOIN ad_dsp_report USING (account_id), dwd") == [
        "b,11,1.235"
    ]
    assert db.sql("SHOW PARTITIONS FROM ad_dsp_report")["PartitionName"].to_pylist() == ["p20240101100000"]


def test_data_skew_shows_a_large_account_and_a_second_hash_column_spreads_it(db):
    db.sql(
        """
        CREATE TABLE skewed (account_id BIGINT, id BIGINT) UNIQUE KEY(account_id, id)
        DISTRIBUTED BY HASH(account_id) BUCKETS 16;
        CREATE TABLE spread (account_id BIGINT, id BIGINT, `mod` INT AS (id MOD 7)) UNIQUE KEY(account_id, id, `mod`)
            DISTRIBUTED BY HASH(account_id, `mod`) BUCKETS 16;
        INSERT INTO skewed SELECT if(number % 5, 1, number), number * number FROM numbers("number" = "50000");
        INSERT INTO spread SELECT account_id, id + account_id + length(md5(id)) + ascii(md5(id)) FROM skewed"""
    )
    skewed, spread = (db.sql(f"SHOW DATA SKEW FROM {name}").to_pydict() for name in ("skewed", "spread"))
    assert max(skewed["AvgRowCount"]) > 40_000 and max(spread["AvgRowCount"]) < 13_000
    assert max(float(each.rstrip("%")) for each in skewed["Percent"]) > 50 and max(map(len, skewed["Graph"])) > 50


def test_upserts_deletes_and_updates(db, texts):
    db.sql(f"{UNIQUE}; INSERT INTO t VALUES (1, 1, 'a'), (2, 1, 'b'), (3, 1, 'c'), (NULL, 1, 'd'), (1, 2, 'e')")
    db.sql("INSERT INTO t (k, __DORIS_DELETE_SIGN__) VALUES (2, 1); INSERT INTO t (k) VALUES (NULL)")
    assert texts("SELECT * FROM t ORDER BY k") == ["NULL,NULL,none", "1,2,e", "3,1,c"]
    assert db.sql("UPDATE t SET at = at + 10, v = upper(v) WHERE v <> 'none'")["rows"].to_pylist() == [2]
    db.sql("CREATE TABLE u AS SELECT 3 AS k, 'joined' AS v; UPDATE t SET t.v = u.v FROM u WHERE t.k = u.k")
    assert texts("SELECT * FROM t WHERE k > 0 ORDER BY k") == ["1,12,E", "3,11,joined"]
    db.sql("DELETE FROM t USING u WHERE t.k = u.k; DELETE FROM t WHERE k IS NULL; DELETE FROM t WHERE k = 99")
    assert texts("SELECT * FROM t") == ["1,12,E"] and texts("SELECT k FROM t WHERE v = 'a'") == []
    db.sql("SET show_hidden_columns = true")
    assert texts("SELECT * FROM t WHERE k = 2") == ["2,NULL,none,1,3"]
    db.sql("ADMIN COMPACT TABLE t")
    assert texts("SELECT k FROM t") == ["1"]
    db.sql("DELETE FROM t WHERE k = 1; ADMIN COMPACT TABLE t")
    assert len(db.catalog.snapshot().rowsets(db.catalog.snapshot().table("t"))) == 0


@pytest.mark.parametrize("is_typed", [False, True])
def test_the_larger_sequence_wins_even_over_a_compacted_deletion(db, texts, is_typed):
    db.sql(UNIQUE + ' PROPERTIES ("function_column.sequence_' + ('type" = "int")' if is_typed else 'col" = "at")'))
    insert = f"INSERT INTO t (k, {'__DORIS_SEQUENCE_COL__' if is_typed else 'at'}, v) VALUES"
    db.sql(f"{insert} (1, 5, 'new'), (1, 4, 'old'), (2, 5, 'first'); {insert} (1, 3, 'late'), (2, 5, 'tie')")
    assert texts("SELECT k, v FROM t ORDER BY k") == ["1,new", "2,tie"]
    db.sql(f"DELETE FROM t WHERE k = 1; UPDATE t SET v = 'set'; ADMIN COMPACT TABLE t; {insert} (1, 4, 'stale')")
    assert texts("SELECT k, v FROM t") == ["2,set"]


def test_sums_are_exact_and_do_not_wrap(db, texts):
    db.sql("CREATE TABLE t (k INT, n TINYINT SUM, m DECIMAL(4, 2) SUM, d DATE MAX) DISTRIBUTED BY RANDOM BUCKETS 5")
    for day in range(1, 13):
        db.sql(f"INSERT INTO t VALUES (1, 100, 99.99, '2024-01-{day}')")
    db.maintain()
    assert texts("SELECT * FROM t") == ["1,1200,1199.88,2024-01-12"]
    assert db.catalog.snapshot().rowsets(db.catalog.snapshot().table("t"))["rows"].sum() < 8


@pytest.mark.parametrize("model", ["UNIQUE", "AGGREGATE", "DUPLICATE"])
@pytest.mark.parametrize("group", ["users", ""])
def test_ab_sees_merged_rows(db, model, group):
    layout = f'DISTRIBUTED BY HASH(uid) BUCKETS 2 PROPERTIES ("colocate_with" = "{group}")'
    db.sql(
        f"""CREATE TABLE users (uid BIGINT, grp STRING, joined DATE) UNIQUE KEY(uid) {layout};
        CREATE TABLE events (day DATE, uid BIGINT, x INT {"SUM" * (model == "AGGREGATE")}) {model} KEY(day,
        uid) {layout}"""
    )
    for step in (3, 2, 1):
        db.sql(
            f"""INSERT INTO users SELECT number * {step}, if(number % 3, 'A', 'B'), date_add('2024-01-01', number % 2)
            FROM numbers("number" = "9000"); INSERT INTO events SELECT date_add('2024-01-01', number % 3),
            number * {step}
            % 11000, number FROM numbers("number" = "20000")"""
        )
    db.sql(
        "DELETE FROM users WHERE uid % 10 = 0; DELETE FROM events WHERE uid % 7 = 0; "
        "ALTER TABLE users ADD COLUMN os STRING DEFAULT 'web'"
    )
    options = {"unit": "uid", "control": "A", "by": "os", "window": 2}
    expected = shoal.ab(db.sql("SELECT * FROM users"), db.sql("SELECT * FROM events"), **options)
    for is_incremental in (False, False, True, True):
        found = db.ab("users", "events", incremental=is_incremental, **options)
        assert found.rows == expected.rows
        assert found.to_arrow()["variance"].to_pylist() == pytest.approx(expected.to_arrow()["variance"].to_pylist())


def test_types_defaults_and_generated_columns(db, texts, write):
    db.sql(
        """CREATE TABLE t (id BIGINT AUTO_INCREMENT(10), a LARGEINT, b BOOLEAN DEFAULT "true", c CHAR(3) DEFAULT '',
            d DATETIMEV2(3), e DECIMALV3(5, 1) DEFAULT "1", f FLOAT, made DATETIME DEFAULT CURRENT_TIMESTAMP,
            twice DOUBLE GENERATED ALWAYS AS (e * 2));
        INSERT INTO t (a, d, f) VALUES (-12345678901234567890123, '2024-01-02 03:04:05.6789', 1 / 4), (2.9,
        20240102, NULL);
        INSERT INTO t VALUES (NULL, '3', 0, 'é', NULL, -1.25, 1e3, now(), DEFAULT)"""
    )
    db.load("t", write("more.csv", "A;d;f\n4;2024-01-02;0,5\n"))
    assert texts("SELECT id, a, b, c, d, e, f, twice FROM t WHERE made > now() - INTERVAL 1 HOUR ORDER BY id") == [
        "10,-12345678901234567890123,1,,2024-01-02 03:04:05.679,1.0,0.25,2",
        "11,2,1,,2024-01-02 00:00:00,1.0,NULL,2",
        "12,3,0,é,NULL,-1.3,1000,-2.6",
        "13,4,1,,2024-01-02 00:00:00,1.0,0.5,2",
    ]
    assert texts("DESC t")[:2] == ["id,bigint,No,true,NULL,", "a,largeint,Yes,true,NULL,"]
    with pytest.raises(InputError, match=r"long.csv, line 3, column c: 'éé' has more bytes than CHAR\(3\)"):
        db.load("t", write("long.csv", "a,d,f,c\n1,,,x\n1,,,éé\n"))


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("INSERT INTO t VALUES (5, 1, 'a'), ('x', 1, 'b')", "Row 2, column k: 'x' does not fit INT"),
        ("INSERT INTO t SELECT 3000000000, 1, 'a'", "does not fit INT"),
        ("INSERT INTO t VALUES (5, 1, NULL)", "column v is NOT NULL"),
        ("INSERT INTO t VALUES (5, 1)", "2 values, for the 3 columns"),
        ("INSERT INTO t VALUES (5, 1, 'a'), (6)", "Row 2 of VALUES"),
        ("INSERT OVERWRITE TABLE t VALUES (5, 'x', 'a')", "does not fit"),
        ("UPDATE t SET k = 2", "in the key"),
        ("DELETE FROM t", "TRUNCATE"),
        ("CREATE TABLE t (k INT)", "already a table"),
        ("CREATE TABLE nowhere.u (k INT)", "no database nowhere"),
        ("CREATE TABLE u AS SELECT k, cast(error('x') AS INT) FROM t", "no function error"),
        ("CREATE TABLE u (k INT NOT NULL) AS SELECT NULL", "NOT NULL"),
        ("CREATE TABLE u (k INT, v INT) AGGREGATE KEY(k)", "v needs an aggregate"),
        ("CREATE TABLE u (k INT, v INT SUM) UNIQUE KEY(k)", "v cannot have an aggregate"),
        ("CREATE TABLE u (k INT, v INT) UNIQUE KEY(k) DISTRIBUTED BY HASH(v)", "must be in its UNIQUE KEY"),
        ("CREATE TABLE u (k DOUBLE) UNIQUE KEY(k)", "is a float"),
        ("CREATE TABLE u (k INT, K INT)", "letter case"),
        ("CREATE TABLE u (k INT DEFAULT 'x')", "does not fit"),
        ("CREATE TABLE u (k INT, v INT AS (rand()))", "its own row alone"),
        ("CREATE TABLE u (k INT, h HLL HLL_UNION)", "HLL is not supported"),
        ("CREATE TABLE u (k DECIMAL(50, 2))", r"DECIMAL\(50, 2\) is not supported"),
        ("CREATE TABLE u (k INT) ENGINE=hive", "ENGINE=hive is not supported"),
        ("CREATE TABLE u (k INT) PROPERTIES ('mutable' = 'false')", "property mutable is not supported"),
        ("CREATE TABLE u (k INT) DISTRIBUTED BY HASH(k) BUCKETS 99999", "1 to 4,096 buckets"),
        ("ALTER TABLE t ADD COLUMN w INT, DROP COLUMN k", "buckets the table"),
        ("ALTER TABLE t ADD COLUMN w INT NOT NULL", "needs a DEFAULT"),
        ("ALTER TABLE t MODIFY COLUMN at STRING", "not supported"),
        ("SET enable_unique_key_partial_update = true", "would change results"),
        ("INSERT INTO t VALUES (5, 1, 'a'); SELEKT 1", "SELEKT is not supported"),
    ],
)
def test_a_refused_statement_changes_nothing(db, texts, sql, message):
    db.sql(f"{UNIQUE}; INSERT INTO t VALUES (1, 1, 'a')")
    position = db.catalog.snapshot().position
    with pytest.raises(InputError, match=message):
        db.sql(sql)
    assert (db.catalog.snapshot().position, texts("SELECT * FROM t")) == (position, ["1,1,a"])


def test_a_label_makes_an_insert_safe_to_repeat(db, texts):
    db.sql("CREATE TABLE t (k INT)")
    for overwrite in ("INTO", "OVERWRITE TABLE"):
        statement = f"INSERT {overwrite} t WITH LABEL {overwrite[:4]} SELECT 1"
        first, _, again = (db.sql(each).to_pylist()[0] for each in (statement, "INSERT INTO t VALUES (2)", statement))
        assert again == first | {"duplicate": True} and texts("SELECT k FROM t ORDER BY k") == ["1", "2"]
    with pytest.raises(shoal.LabelError):
        db.sql("INSERT INTO t WITH LABEL OVER SELECT 3")
    for where in ("label = 'OVER'", f"id = {first['transaction_id']}"):
        [found] = db.sql(f"SHOW TRANSACTION WHERE {where}").to_pylist()
        assert (found["TransactionId"], found["TransactionStatus"]) == (first["transaction_id"], "VISIBLE")


def test_columns_come_and_go_without_a_rewrite(db, texts):
    db.sql(f"{UNIQUE}; INSERT INTO t VALUES (1, 1, 'a'), (2, 2, 'b')")
    files = set(db.catalog.paths.data_files())
    db.sql(
        "ALTER TABLE t ADD COLUMN (d DATE DEFAULT '2024-01-01', n INT), DROP COLUMN at, "
        "ADD COLUMN at INT DEFAULT '7' AFTER k"
    )
    db.sql(
        "ALTER TABLE t RENAME COLUMN v w, MODIFY COLUMN at INT DEFAULT '8', ADD COLUMN region CHAR(2) KEY DEFAULT 'eu'"
    )
    assert set(db.catalog.paths.data_files()) == files
    db.sql("INSERT INTO t (k, region, n) VALUES (1, 'us', 5), (2, 'eu', 6)")
    expected = ["1,eu,7,a,2024-01-01,NULL", "1,us,8,none,2024-01-01,5", "2,eu,8,none,2024-01-01,6"]
    for step in ("SYNC", "ADMIN COMPACT TABLE t"):
        assert texts(f"{step}; SELECT * FROM t WHERE d = '2024-01-01' AND region > 'a' ORDER BY k, region") == expected


def test_drop_recover_rename_and_truncate(db, texts):
    db.sql(
        "CREATE DATABASE shop; USE shop; CREATE TABLE t AS SELECT 1 AS k; DROP TABLE t; CREATE TABLE t AS SELECT 2 AS k"
    )
    db.sql("DROP TABLE t; DROP TABLE IF EXISTS t")
    older = db.sql("SHOW CATALOG RECYCLE BIN WHERE Name = 't'")["TableId"][0]
    db.sql(f"RECOVER TABLE t; RECOVER TABLE t {older} AS first; ALTER TABLE t RENAME second; DROP DATABASE shop")
    db.sql("RECOVER DATABASE shop AS store; USE store")
    assert texts("SELECT * FROM first, second") == ["1,2"] and texts("SHOW TABLES LIKE 'f%'") == ["first"]
    assert texts("SHOW DATABASES") == ["information_schema", "main", "store"]
    with pytest.raises(shoal.NotFoundError):
        db.sql("DROP TABLE first FORCE; RECOVER TABLE first")
    frame = pa.table({"k": [5]})
    db.load("store.second", frame)
    db.sql("TRUNCATE TABLE second")
    assert not db.load("store.second", frame).duplicate and texts("SELECT * FROM second") == ["5"]


def test_a_group_is_rebucketed_with_its_labels_and_slots(db, texts, explain):
    layout = 'DISTRIBUTED BY HASH(uid) BUCKETS 2 PROPERTIES ("colocate_with" = "g")'
    db.sql(
        f"""CREATE TABLE a (uid STRING, day DATE) UNIQUE KEY(uid, day) AUTO PARTITION BY RANGE (date_trunc(day,
        'day')) () {layout};
        CREATE TABLE b (uid STRING, grp STRING) AUTO PARTITION BY LIST (grp) () {layout}; CREATE TABLE gone LIKE b;
        DROP TABLE gone;
        INSERT INTO a SELECT number, date_add('2024-01-01', number % 3) FROM numbers("number" = "300"); DELETE
        FROM a WHERE uid = '7';
        CREATE TABLE c DISTRIBUTED BY HASH(uid) BUCKETS 5 AS SELECT * FROM a"""
    )
    labelled = 'INSERT INTO b WITH LABEL once SELECT 500 - number, number % 2 FROM numbers("number" = "500")'
    db.sql(labelled)
    query = "SELECT grp, count(DISTINCT a.uid) FROM a JOIN b USING (uid) JOIN c USING (uid) GROUP BY grp ORDER BY grp"
    expected, position = texts(query), db.catalog.snapshot().position
    db.sql('ALTER COLOCATE GROUP g SET ("buckets" = "5")')
    assert db.catalog.snapshot().position == position + 1
    db.sql(f'ALTER TABLE c SET ("colocate_with" = "g"); {labelled}; RECOVER TABLE gone')
    assert texts(query) == expected == ["0,149", "1,149"]
    assert "buckets=5" in explain(query) and explain(query).count("read as its slot") == 3
    assert db.sql("SHOW PROC '/colocation_group'")["BucketsNum"].to_pylist() == [2, 5]
    db.sql('ALTER TABLE c SET ("colocate_with" = "")')
    assert texts(query) == expected and "not in the same group" in explain(query)


def test_files_are_sorted_by_key_and_are_plain_parquet(db):
    db.sql(
        """CREATE TABLE t (a INT, b STRING, c INT) DUPLICATE KEY(a, b) DISTRIBUTED BY HASH(c) BUCKETS 1
        PROPERTIES ("bloom_filter_columns" = "b,c"); INSERT INTO t SELECT nullif(number % 9, 4), md5(number), number
        FROM numbers("number" = "70000")"""
    )
    [file] = db.catalog.paths.data.rglob("*.parquet")
    stored = pq.read_table(file, page_checksum_verification=True)
    assert stored == db.sql("SELECT * FROM t ORDER BY a, b").cast(stored.schema)


def test_readers_never_see_half_a_commit_and_no_update_is_lost(db):
    db.sql(
        """CREATE TABLE t (k INT, n INT) UNIQUE KEY(k) AUTO PARTITION BY LIST (k) () DISTRIBUTED BY HASH(k) BUCKETS 3;
        INSERT INTO t VALUES (1, 0), (2, 0), (3, 0); CREATE TABLE o LIKE t; INSERT INTO o SELECT * FROM t"""
    )
    seen, is_done = [], threading.Event()

    def write():
        for _ in range(8):
            db.sql("UPDATE t SET n = n + 1; INSERT OVERWRITE TABLE o SELECT * FROM t")

    def read():
        while not is_done.is_set():
            seen.extend(
                db.sql(
                    "SELECT count(*) c, count(DISTINCT n) d FROM t UNION SELECT count(*), count(DISTINCT n) FROM o"
                ).to_pylist()
            )

    threads = [threading.Thread(target=each) for each in (read, write, write)]
    for each in threads:
        each.start()
    for each in threads[1:]:
        each.join()
    is_done.set()
    threads[0].join()
    assert seen and all(each == {"c": 3, "d": 1} for each in seen)
    assert db.read("t")["n"].to_pylist() == [16] * 3


@pytest.mark.parametrize("change", ["UPDATE t SET v = 'changed'", "DELETE FROM t WHERE at = 1"])
@pytest.mark.parametrize("model", ["UNIQUE", "DUPLICATE"])
def test_a_load_during_a_change_is_not_undone(db, texts, change, model):
    db.sql(UNIQUE.replace("UNIQUE", model) + "; INSERT INTO t VALUES (1, 1, 'a')")
    rivals = ["INSERT INTO t VALUES (1, 2, 'rival')"]

    def interfere(step, *_):
        if step == "Writing rows" or (model == "DUPLICATE" and step == "Reading rows"):
            db.session().sql(rivals.pop()) if rivals else None

    db.sql(change if model == "UNIQUE" else "DELETE FROM t WHERE at = 1", progress=interfere)
    assert not rivals and texts("SELECT at FROM t") == ["2"]


def test_exports(db, tmp_path):
    db.sql("CREATE TABLE t (k INT, v STRING, d DATE)")
    db.sql("INSERT INTO t VALUES (-1, '=1+1', '2024-01-31'), (2, ?, NULL), (3, '', NULL), (4, NULL, NULL)", ['a,"b"\n'])
    for name, how in (("t.parquet", ""), ("people.csv", ""), ("doris.csv", "FORMAT AS csv_with_names")):
        assert db.sql(f"SELECT * FROM t ORDER BY k INTO OUTFILE '{tmp_path / name}' {how}")[
            "TotalRows"
        ].to_pylist() == [4]
    assert pq.read_table(tmp_path / "t.parquet").to_pylist()[0] == {"k": -1, "v": "=1+1", "d": date(2024, 1, 31)}
    assert (tmp_path / "people.csv").read_text() == 'k,v,d\n-1,\'=1+1,2024-01-31\n2,"a,""b""\n",\n3,"",\n4,,\n'
    assert (tmp_path / "doris.csv").read_text().startswith("k\tv\td\n-1\t=1+1\t2024-01-31\n")
    for path, message in (
        (tmp_path / "people.csv", "exists"),
        (db.catalog.paths.meta / "x", "inside the home"),
        ("s3://b/k", "this machine"),
    ):
        with pytest.raises(InputError, match=message):
            db.sql(f"EXPORT TABLE t TO '{path}'")
    db.sql(
        f"EXPORT TABLE t WHERE k = 4 TO '{tmp_path}/people.csv' PROPERTIES ('overwrite' = 'true', 'format' = 'csv', "
        f"'columns' = 'k, v')"
    )
    assert (tmp_path / "people.csv").read_text() == "4\t\\N\n"


@pytest.mark.parametrize("clause", ["DROP COLUMN v FROM r1", "DROP COLUMN v FROM absent", "DROP COLUMN v TO r1"])
def test_dropping_a_column_from_a_rollup_leaves_the_table_its_own(db, rows, clause):
    db.sql("CREATE TABLE r (k INT, v INT, w INT) DUPLICATE KEY(k); ALTER TABLE r ADD ROLLUP r1 (k, v)")
    db.sql("INSERT INTO r VALUES (1, 2, 3)")
    with pytest.raises(InputError, match="rollup" if "FROM" in clause else "TO"):
        db.sql(f"ALTER TABLE r {clause}")
    assert rows("SELECT * FROM r") == [(1, 2, 3)]
    db.sql("ALTER TABLE r DROP COLUMN v FROM r")
    assert rows("SELECT * FROM r") == [(1, 3)]
