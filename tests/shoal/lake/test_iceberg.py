"""Iceberg's rows: deletes, evolution, the past, pruning and the caches."""

import random
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg import transforms, types

import shoal
from tests.shoal.lake.conftest import paths_of


def numbers(start, stop):
    return pa.table({"k": range(start, stop), "s": [f"v{each % 3}" for each in range(start, stop)]})


def test_every_type_is_read(lake, rows):
    one = uuid.uuid4()
    values = {
        "b": (pa.bool_(), True, True),
        "f": (pa.float32(), 1.5, 1.5),
        "small": (pa.decimal128(9, 2), Decimal("-1.25"), Decimal("-1.25")),
        "wide": (pa.decimal128(38, 10), Decimal("1e20"), Decimal("1e20")),
        "day": (pa.date32(), date(1, 1, 1), date(1, 1, 1)),
        "ts": (pa.timestamp("us"), datetime(9999, 12, 31), datetime(9999, 12, 31)),
        "tz": (pa.timestamp("us", "UTC"), datetime(2026, 1, 1, tzinfo=UTC), datetime(2026, 1, 1)),
        "clock": (pa.time64("us"), time(1, 2, 3), "01:02:03"),
        "id": (pa.uuid(), one.bytes, str(one)),
        "bytes": (pa.binary(), b"\xff", "0xff"),
        "list": (pa.list_(pa.int32()), [1, None], [1, None]),
        "map": (pa.map_(pa.string(), pa.int64()), [("a", 1)], [("a", 1)]),
        "Struct": (pa.struct([("Aa", pa.int32())]), {"Aa": 1}, {"aa": 1}),
        "odd": (pa.struct([("a:b", pa.int32())]), {"a:b": 1}, '{"a:b":1}'),
    }
    lake.create("t", pa.table({name: pa.array([given, None], kind) for name, (kind, given, _) in values.items()}))
    assert rows("SELECT * FROM c.d.t") == [tuple(each for *_, each in values.values()), (None,) * len(values)]


def test_a_moment_is_shown_and_pruned_in_the_sessions_zone(lake, db, rows):
    moments = [pa.table({"ts": pa.array([datetime(2026, 1, day, 20)], pa.timestamp("us", "UTC"))}) for day in (1, 9)]
    lake.create("t", *moments)
    db.sql("SET time_zone = 'Asia/Shanghai'")
    assert rows("SELECT * FROM c.d.t WHERE ts BETWEEN '2026-01-02' AND '2026-01-03'") == [(datetime(2026, 1, 2, 4),)]


def test_columns_are_followed_by_their_ids(lake, rows):
    table = lake.create("t", pa.table({"a": pa.array([1], pa.int32()), "b": ["old"], "st": [{"x": 1, "y": 2}]}))
    with table.update_schema() as change:
        change.rename_column("a", "z").delete_column("b").rename_column("st.x", "w").delete_column("st.y")
    with table.update_schema() as change:
        change.add_column("b", types.StringType()).add_column(("st", "y"), types.LongType())
        change.update_column("z", types.LongType())
    table.append(pa.table({"z": [2**40], "st": [{"w": 3, "y": 4}], "b": ["new"]}))
    assert rows("SELECT z, b, st FROM c.d.t WHERE z > 0") == [
        (1, None, {"w": 1, "y": None}),
        (2**40, "new", {"w": 3, "y": 4}),
    ]


def test_files_without_ids_go_by_the_name_mapping(lake, rows):
    table = lake.create("t", numbers(0, 0).cast(numbers(0, 1).schema))
    pq.write_table(numbers(0, 1), lake.folder / "plain.parquet")
    table.add_files([f"{lake.location}/plain.parquet"])
    table.update_schema().rename_column("s", "t").commit()
    assert rows("SELECT k, t FROM c.d.t") == [(0, "v0")]


def test_an_equality_delete_takes_only_older_rows_and_null_equals_null(lake, rows):
    table = lake.create("t", pa.table({"k": [1, 1, 2, None], "s": ["a", "b", "a", "a"], "v": [1, 2, 3, 4]}))
    lake.delete_equal(table, pa.table({"k": [1, None], "s": ["a", "a"]}))
    table.append(pa.table({"k": [1], "s": ["a"], "v": [5]}))
    table.update_schema().delete_column("s").commit()
    assert rows("SELECT v FROM c.d.t") == [(2,), (3,), (5,)]
    assert rows("SELECT count(*) FROM c.d.t") == [(3,)]


def test_deletes_hold_across_pieces_and_in_the_cache(lake, rows):
    table, gone = lake.create("t", numbers(0, 600_000)), [0, 262_143, 262_144, 599_999]
    lake.delete_positions(table, paths_of(table)[0], gone)
    for _ in range(3):
        assert rows("SELECT count(*), sum(k) FROM c.d.t") == [(599_996, sum(range(600_000)) - sum(gone))]
    lake.delete_equal(table, pa.table({"s": ["v1", "v2"]}))
    assert rows("SELECT s, count(*) FROM c.d.t GROUP BY s") == [("v0", 199_998)]


def test_the_past_has_its_own_rows_and_columns(lake, db, rows):
    table = lake.create("t", numbers(0, 1))
    first = table.current_snapshot()
    table.manage_snapshots().create_tag(first.snapshot_id, "first").commit()
    table.update_schema().delete_column("s").commit()
    table.append(pa.table({"k": [1]}))
    then = datetime.fromtimestamp(first.timestamp_ms / 1000, UTC)
    for moment in (f"VERSION AS OF {first.snapshot_id}", "VERSION AS OF 'first'", f"TIME AS OF '{then}'"):
        assert rows(f"SELECT * FROM c.d.t FOR {moment}") == [(0, "v0")]
    assert rows("SELECT operation, parent_id FROM c.d.`t$snapshots`") == [
        ("append", None),
        ("append", first.snapshot_id),
    ]
    with pytest.raises(shoal.InputError, match="no snapshot from"):
        db.sql(f"SELECT * FROM c.d.t FOR TIME AS OF '{then - timedelta(seconds=1)}'")


def test_files_are_pruned_under_each_partitioning_that_the_table_has_had(lake, rows, files_read):
    def some(day):
        return pa.table({"k": range(8), "ts": [datetime(2026, 1, day + each % 2, 12) for each in range(8)]})

    table = lake.create("t", some(1)[:0])
    table.transaction().set_properties({"write.metadata.metrics.default": "none"}).commit_transaction()
    table.update_spec().add_field("ts", transforms.DayTransform(), "day").commit()
    table.append(some(1))
    table.update_spec().remove_field("day").add_field("k", transforms.BucketTransform(2), "half").commit()
    table.append(some(5))
    assert files_read("SELECT * FROM c.d.t WHERE ts >= '2026-01-02'") == "3/4"
    assert files_read("SELECT * FROM c.d.t WHERE k = 3") == "3/4"
    assert rows("SELECT day(ts) FROM c.d.t WHERE k = 3 AND ts >= '2026-01-02'") == [(2,), (6,)]


def test_pruning_never_changes_an_answer(lake, db, rows, files_read):
    chance = random.Random(1)

    def some(base):
        keys = [chance.choice([None, base + chance.randrange(12)]) for _ in range(6)]
        texts = [key and f"{'long beginning ' * 2}{key:03}" for key in keys]
        days = [key and date(1969, 12, 1) + timedelta(key) for key in keys]
        amounts = [key and Decimal(key) / 4 for key in keys]
        kinds = pa.schema({"k": pa.int32(), "s": pa.string(), "d": pa.date32(), "p": pa.decimal128(9, 2)})
        return pa.table([keys, texts, days, amounts], schema=kinds)

    table = lake.create("t", some(1), some(10))
    for at, (column, transform) in enumerate(
        [("d", "month"), ("k", "truncate[4]"), ("s", "bucket[3]"), ("p", "identity")]
    ):
        table.update_spec().add_field(column, transform, f"part{at}").commit()
        table.append(some(10 * at + 15))
    conditions = []
    for key in range(0, 60, 3):
        constants = {
            "k": key,
            "s": f"'{'long beginning ' * 2}{key:03}'",
            "d": f"'{date(1969, 12, 1) + timedelta(key)}'",
            "p": key / 4,
        }
        for column, value in constants.items():
            tail = chance.choice(["", f" OR {column} IS NULL", " AND k < 40"])
            conditions.append(f"{column} {chance.choice(['=', '<', '<=', '>', '>='])} {value}{tail}")
    pruned = [rows(f"SELECT k FROM c.d.t WHERE {each} ORDER BY 1") for each in conditions]
    assert files_read("SELECT * FROM c.d.t WHERE k > 100").startswith("0/")
    db.sql("SET disable_rules = 'partition_pruning,row_group_pruning'")
    assert pruned == [rows(f"SELECT k FROM c.d.t WHERE {each} ORDER BY 1") for each in conditions]


def test_a_repeated_query_opens_no_file_and_is_never_stale(lake, rows, opened):
    table, sql = lake.create("t", numbers(0, 500_000)), "SELECT sum(k), count(DISTINCT s) FROM c.d.t"
    for _ in range(2):
        rows(sql)
    opened.clear()
    assert rows(sql) == [(sum(range(500_000)), 3)]
    assert not opened
    table.append(numbers(500_000, 500_010))
    assert rows(sql) == [(sum(range(500_010)), 3)]
    assert opened == {paths_of(table)[1]}
    lake.catalog.drop_table("d.t")
    lake.create("t", numbers(5, 6))
    assert rows(sql) == [(5, 1)]


def test_a_query_keeps_its_snapshot_and_names_a_file_that_goes(lake, db):
    table = lake.create("t", *(numbers(at * 150_000, (at + 1) * 150_000) for at in range(12)))
    session, old = db.session(), paths_of(table)
    with session.run(session.parse("SELECT k FROM c.d.t")[0]) as reader:
        first = reader.read_next_batch()
        table.overwrite(numbers(0, 1))
        assert len(first) + len(reader.read_all()) == 1_800_000
    Path(old[-1].removeprefix("file://")).unlink()
    with pytest.raises(shoal.InputError, match=rf"{old[-1]}.*missing.*compacted or expired"):
        db.sql(f"SELECT max(s) FROM c.d.t FOR VERSION AS OF {table.snapshots()[11].snapshot_id}")


def test_an_equality_delete_is_global_once_the_only_partition_field_is_dropped(lake, rows):
    given = pa.table({"k": [1, 2]})
    table = lake.catalog.create_table("d.t", given.schema, properties={"format-version": "1"})
    table.update_spec().add_identity("k").commit()
    table.append(given)
    table.update_spec().remove_field("k").commit()
    table.transaction().upgrade_table_version(2).commit_transaction()
    lake.delete_equal(table, given[:1], [None])
    assert rows("SELECT k FROM c.d.t") == [(2,)]
