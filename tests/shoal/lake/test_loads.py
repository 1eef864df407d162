"""A load makes a true copy of a lake table, or refuses."""

import pyarrow as pa
import pytest
from pyiceberg.types import StringType

import shoal
from tests.shoal.lake.conftest import paths_of
from tests.shoal.lake.test_files import put


def some(*keys):
    return pa.table({"k": keys, "s": [f"v{each}" for each in keys]})


@pytest.fixture(
    params=[
        "DUPLICATE KEY(k)",
        "UNIQUE KEY(k)",
        "PARTITION BY RANGE(k) (PARTITION a VALUES LESS THAN (2), PARTITION b VALUES LESS THAN (9))",
    ]
)
def table(db, lake, request):
    db.sql(f"CREATE TABLE own (k BIGINT, s STRING) {request.param} DISTRIBUTED BY HASH(k)")
    table = lake.create("t", some(1, 2))
    assert db.load("own", "c.d.t").rows == 2
    return table


def test_only_the_files_that_were_appended_are_read(db, table, rows, opened):
    assert db.load("own", "c.d.t").duplicate
    for key in (3, 4):
        table.append(some(key))
        opened.clear()
        assert db.load("own", "c.d.t").rows == 1
        assert opened & set(paths_of(table)) == {paths_of(table)[-1]}
    assert rows("SELECT k FROM own ORDER BY k") == [(1,), (2,), (3,), (4,)]


def test_a_load_with_a_label_counts_as_the_latest(db, table):
    table.append(some(3))
    db.load("own", "c.d.t", label="all")
    assert db.load("own", "c.d.t").duplicate


def renew_column(table):
    table.update_schema().delete_column("s").commit()
    table.update_schema().add_column("s", StringType()).commit()


@pytest.mark.parametrize("change", [lambda table: table.delete("k = 1"), lambda table: table.delete(), renew_column])
def test_any_other_change_needs_an_overwrite(db, table, rows, change):
    change(table)
    with pytest.raises(shoal.InputError, match="--overwrite"):
        db.load("own", "c.d.t")
    db.load("own", "c.d.t", overwrite=True)
    for key in (5, 6):
        db.load("own", "c.d.t")
        assert rows("SELECT * FROM own ORDER BY k") == rows("SELECT * FROM c.d.t ORDER BY k")
        table.append(some(key))


def test_an_overwrite_spares_the_partitions_of_another_table(db, lake, rows):
    ranges = ", ".join(f"PARTITION p{end} VALUES LESS THAN ({end})" for end in (10, 20, 30))
    db.sql(f"CREATE TABLE own (k BIGINT, s STRING) PARTITION BY RANGE(k) ({ranges}) DISTRIBUTED BY HASH(k)")
    lake.create("a", some(1, 25))
    lake.create("b", some(15))
    db.load("own", ["c.d.a", "c.d.b", "c.d.a"])
    db.load("own", "c.d.a", overwrite=True)
    assert rows("SELECT k FROM own ORDER BY k") == [(1,), (15,), (25,)]


def test_a_local_url_is_its_path(db, tmp_path):
    put(tmp_path / "a.csv", "csv", k=range(100))
    db.load("own", tmp_path / "a.csv")
    put(tmp_path / "a.csv", "csv", k=range(101))
    assert db.load("own", f"file://{tmp_path}/a.csv").rows == 1
