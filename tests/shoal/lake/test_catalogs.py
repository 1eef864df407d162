"""Statements on catalogs, and lake tables beside the home's own."""

from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from pyiceberg import transforms

import shoal

SECRETS = {"s3.access_key": "AKIAHUSH", "s3.secret_key": "hush-hush"}


@pytest.fixture
def table(lake):
    return lake.create("t", pa.table({"k": [1, 2], "s": ["a", "b"]}))


def test_switch_changes_what_names_mean(db, table, rows):
    db.sql(
        "CREATE DATABASE d; CREATE TABLE d.t (k INT); INSERT INTO d.t VALUES (7); CREATE VIEW v AS SELECT k FROM d.t"
    )
    assert rows("SWITCH c; SELECT sum(k), current_catalog() FROM d.t") == [(3, "c")]
    assert [(name, is_current) for _, name, _, is_current, *_ in rows("SHOW CATALOGS")] == [
        ("internal", "No"),
        ("c", "Yes"),
    ]
    assert rows("SHOW DATABASES") == [("d",)]
    assert rows("USE d; SHOW TABLES") == [("t",)]
    assert [each[:2] for each in rows("DESC t")] == [("k", "bigint"), ("s", "text")]
    assert rows(
        "SELECT max(c.d.t.k), max(internal.d.t.k), max(v.k), database() FROM t, internal.d.t, internal.main.v"
    ) == [(2, 7, 7, "d")]
    db.sql("INSERT INTO internal.d.t SELECT k FROM d.t; REFRESH TABLE t; REFRESH DATABASE d; REFRESH CATALOG c")
    assert rows("SWITCH internal; SELECT sum(k) FROM d.t") == [(10,)]


@pytest.mark.parametrize(
    "sql",
    [
        "DROP TABLE c.d.t",
        "DROP DATABASE c.d",
        "DELETE FROM c.d.t WHERE k > 0",
        "DELETE FROM a USING c.d.t a WHERE k > 0",
        "CREATE JOB j ON SCHEDULE EVERY 1 DAY DO INSERT INTO c.d.t VALUES (3, 'c')",
        "CREATE TABLE c.d.u (k INT)",
        "CREATE MATERIALIZED VIEW m AS SELECT k FROM c.d.t",
        "CREATE MATERIALIZED VIEW m REFRESH COMPLETE AS SELECT k FROM c.d.t",
        "INSERT OVERWRITE TABLE c.d.t VALUES (1, 'a')",
        "SELECT * FROM c.d.t PARTITION (p)",
        "SWITCH c; DROP TABLE d.t",
        "SWITCH c; DROP DATABASE d",
        "SWITCH c; TRUNCATE TABLE d.t",
        "USE c.d; UPDATE t SET k = 0 WHERE k > 0",
        "USE c.d; SHOW TABLE STATUS",
        "BEGIN; INSERT INTO c.d.t VALUES (3, 'c')",
    ],
)
def test_what_a_lake_cannot_do_is_refused_and_not_done_to_a_namesake(db, table, rows, sql):
    db.sql("CREATE DATABASE d; CREATE TABLE d.t (k INT); INSERT INTO d.t VALUES (7)")
    with pytest.raises(shoal.InputError, match=r"not supported|only|Only|cannot"):
        db.session().sql(sql)
    assert rows("SELECT sum(a.k), max(b.k) FROM c.d.t a, d.t b") == [(3, 7)]


def test_a_view_follows_its_lake_table_and_keeps_its_columns(db, table, rows):
    db.sql(
        "CREATE VIEW v AS SELECT * FROM c.d.t; USE c.d; CREATE VIEW internal.main.w AS SELECT k FROM t; SWITCH internal"
    )
    table.update_schema().union_by_name(pa.schema({"n": pa.int64()})).move_first("n").commit()
    table.append(pa.table({"n": [0], "k": [3], "s": ["c"]}))
    assert rows("SELECT v.* FROM v JOIN w USING (k) ORDER BY k") == [(1, "a"), (2, "b"), (3, "c")]
    table.update_schema().delete_column("s").commit()
    with pytest.raises(shoal.InputError, match=r"c\.d\.t\.s, which is gone"):
        db.sql("SELECT * FROM v")


def test_secrets_are_neither_shown_nor_stored_nor_sent_elsewhere(db, lake, rows, tmp_path):
    db.sql(lake.definition("keyed", **SECRETS, **{"s3.endpoint": "http://127.0.0.1:1", "s3.region": "here"}))
    shown = str([rows("SHOW CREATE CATALOG keyed"), rows("SHOW CATALOG keyed")])
    with pytest.raises(shoal.InputError, match=r"give s3\.access_key, s3\.secret_key again"):
        db.sql("ALTER CATALOG keyed SET PROPERTIES ('s3.endpoint' = 'http://127.0.0.1:2')")
    for wrong in (
        "SELECT nothing FROM LOCAL('s3.secret_key' = 'hush-hush')",
        "CREATE CATALOG x PROPERTIES ('s3.secret_key' 'hush-hush')",
    ):
        with pytest.raises(shoal.InputError) as error:
            db.sql(wrong)
        shown += str(error.value)
    db.checkpoint()
    stored = b"".join(each.read_bytes() for each in (tmp_path / "home").rglob("*") if each.is_file())
    assert "******" in shown
    assert "hush" not in shown.lower()
    assert b"hush" not in stored.lower()


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ("'type' = 'hms', 'hive.metastore.uris' = 'thrift://127.0.0.1:1'", "thrift://127.0.0.1:1"),
        ("'type' = 'iceberg', 'iceberg.catalog.type' = 'rest', 'uri' = 'http://127.0.0.1:1'", "http://127.0.0.1:1"),
        ("'type' = 'iceberg', 'iceberg.catalog.type' = 'sql', 'uri' = 'sqlite:////no/such.db'", "/no/such.db"),
        ("'type' = 'filesystem', 'warehouse' = '/no/such'", "/no/such"),
        ("'type' = 'filesystem', 'warehouse' = '/', 'include_database_list' = 'a'", "include_database_list"),
        ("'type' = 'paimon'", "not supported"),
    ],
)
def test_a_wrong_address_or_property_is_named_and_nothing_is_kept(db, rows, given, named):
    with pytest.raises(shoal.InputError, match=named):
        db.sql(f"CREATE CATALOG x PROPERTIES ({given})")
    assert len(rows("SHOW CATALOGS")) == 1


def test_an_insert_is_one_commit_that_pyiceberg_reads(db, lake, rows):
    kinds = {
        "k": pa.int32(),
        "ts": pa.timestamp("us", "UTC"),
        "p": pa.decimal128(9, 2),
        "m": pa.map_(pa.string(), pa.int64()),
        "st": pa.struct([("Aa", pa.list_(pa.int32()))]),
    }
    table = lake.create("w", pa.schema(kinds).empty_table())
    table.update_spec().add_field("ts", transforms.DayTransform(), "day").commit()
    db.sql("SET time_zone = '+08:00'")
    receipt = db.sql(
        "INSERT INTO c.d.w VALUES (1, '2026-01-02 04:00:00', 1.5, {'a': 1}, struct([2])), (2, NULL, 0, NULL, NULL)"
    )
    db.sql("INSERT INTO c.d.w (k) SELECT number + 3 FROM numbers('number' = '2')")
    table.refresh()
    assert [each.snapshot_id for each in table.snapshots()][:-1] == receipt["transaction_id"].to_pylist()
    first, *others = table.scan().to_arrow().sort_by("k").to_pylist()
    assert list(first.values()) == [1, datetime(2026, 1, 1, 20, tzinfo=UTC), Decimal("1.5"), [("a", 1)], {"Aa": [2]}]
    assert [each["k"] for each in others] == [2, 3, 4]


def test_a_failed_insert_leaves_nothing(db, lake, table, monkeypatch):
    from shoal.lake import writing

    monkeypatch.setattr(writing, "_HELD_BYTES", 1)
    before = set(lake.folder.rglob("*.*"))
    with pytest.raises(shoal.InputError, match="does not fit"):
        db.sql("INSERT INTO c.d.t SELECT if(number < 1100000, '1', 'x'), 'a' FROM numbers('number' = '1100001')")
    assert set(lake.folder.rglob("*.*")) == before


def test_an_export_after_switch_reads_the_table_that_it_names(db, table, tmp_path):
    db.sql("CREATE DATABASE d; CREATE TABLE d.t (k INT); INSERT INTO d.t VALUES (7)")
    db.session().sql(f"SWITCH c; EXPORT TABLE internal.d.t TO '{tmp_path}/out.csv'")
    assert [each.read_text() for each in tmp_path.glob("out*")] == ["k\n7\n"]
    with pytest.raises(shoal.InputError, match="lacks its database"):
        db.sql("SELECT * FROM c..t")


def test_the_database_reads_a_lake_table_and_does_not_load_one(db, table):
    assert db.read("c.d.t", ["s"]).to_pydict() == {"s": ["a", "b"]}
    with pytest.raises(shoal.InputError, match="INSERT INTO"):
        db.load("c.d.t", pa.table({"k": [1]}))
    with pytest.raises(shoal.InputError, match="future"):
        db.sql("SELECT * FROM c.d.t FOR TIME AS OF '2999-01-01'")


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM S3(uri, 'azure.account_key' = 'hush')",
        "CREATE CATALOG r PROPERTIES ('type' = 'iceberg', 'iceberg.catalog.type' = 'rest', "
        "'uri' = 'http://127.0.0.1:1', 'iceberg.rest.oauth2.token' = 'hush\\n')",
    ],
)
def test_a_mistake_does_not_show_a_key(db, sql):
    with pytest.raises(shoal.InputError) as caught:
        db.sql(sql)
    assert "hush" not in str(caught.value)
