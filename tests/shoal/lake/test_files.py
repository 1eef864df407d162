"""Files in SQL, Hive-style folders and Delta tables."""

import gzip
from datetime import UTC, date, datetime

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

import shoal
from tests.shoal.lake.conftest import properties, settle

WRITERS = {
    "parquet": pq.write_table,
    "orc": pyarrow.orc.write_table,
    "csv": lambda rows, path: path.write_text(rows.to_pandas().to_csv(index=False)),
    "json": lambda rows, path: path.write_text(rows.to_pandas().to_json(orient="records", lines=True)),
}


def local(path, **more):
    return f"LOCAL{properties({'file_path': path} | more)}"


def put(path, kind="parquet", **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    WRITERS[kind](pa.table(columns), path)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_hive_style_folder_is_a_table(db, rows, files_read, tmp_path, kind):
    folder = tmp_path / "w" / "d.db" / "t"
    put(folder / "day=2026-01-01" / "city=a%2Fb" / "part-0", kind, k=[1, 2], s=["x", "y"])
    put(folder / "day=2026-01-02" / "city=__HIVE_DEFAULT_PARTITION__" / "part-0", kind, k=[3], s=["z"])
    put(folder / "_temporary" / "part-0", kind, k=[9], s=["no"])
    (folder / "_SUCCESS").touch()
    db.sql(f"CREATE CATALOG f PROPERTIES ('type' = 'filesystem', 'warehouse' = '{tmp_path}/w')")
    expected = [(1, "x", date(2026, 1, 1), "a/b"), (2, "y", date(2026, 1, 1), "a/b"), (3, "z", date(2026, 1, 2), None)]
    assert rows("SELECT * FROM f.d.t ORDER BY k") == expected
    assert rows(f"SELECT * FROM {local(folder)} ORDER BY k") == expected
    assert rows("SELECT count(*) FROM f.d.t") == [(3,)]
    assert files_read("SELECT * FROM f.d.t WHERE city IS NULL") == "1/2"
    db.load("own", folder)
    assert rows("SELECT * FROM own ORDER BY k") == expected


def test_later_columns_count_and_footers_prune(rows, files_read, tmp_path):
    put(tmp_path / "t" / "a.parquet", k=pa.array([1], pa.int32()))
    put(tmp_path / "t" / "b.parquet", K=[2**40], s=["new"])
    assert rows(f"SELECT * FROM {local(tmp_path / 't/*.parquet', format='parquet')}") == [(1, None), (2**40, "new")]
    assert files_read(f"SELECT * FROM {local(tmp_path / 't')} WHERE k < 5") == "1/2"


@pytest.mark.parametrize(("pattern", "total"), [("f{1..2}", 3), ("f{1,3}", 4), ("f[!1]", 5), ("f?", 6), ("**/f3", 3)])
def test_patterns(rows, tmp_path, pattern, total):
    for at in (1, 2, 3):
        put(tmp_path / "t" / f"f{at}.parquet", k=[at])
    assert rows(f"SELECT sum(k) FROM {local(f'{tmp_path}/t/{pattern}.parquet')}") == [(total,)]


def test_text_is_cut_by_doris_options(db, rows, tmp_path):
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(b'title\n1|"a|b"\n\\N|c\n'))
    options = {"format": "csv", "column_separator": "|", "enclose": '"', "skip_lines": 1}
    assert rows(f"SELECT c1, c2 FROM {local(path, **options)}") == [("1", "a|b"), (None, "c")]
    assert rows(f"SELECT sum(k) FROM {local(path, **options, csv_schema='k:int;s:string')}") == [(1,)]
    with pytest.raises(shoal.InputError, match=r"a\.csv\.gz, row 1, column s: 'a\|b'"):
        db.sql(f"SELECT * FROM {local(path, **options, csv_schema='k:int;s:date')}")
    with pytest.raises(shoal.InputError, match="no property jsonpaths"):
        db.sql(f"SELECT * FROM {local(path, format='json', jsonpaths='[]')}")


def test_a_file_that_is_written_again_is_read_again(rows, tmp_path):
    for value in (1, 2):
        put(tmp_path / "a.csv", "csv", k=[value])
        settle()
        for _ in range(3):
            assert rows(f"SELECT k FROM {local(tmp_path / 'a.csv')}") == [(value,)]


@pytest.mark.parametrize("mapping", ["none", "name"])
def test_delta_has_only_its_live_files_and_its_versions(db, rows, files_read, tmp_path, mapping):
    folder, at = tmp_path / "delta", datetime(2026, 1, 1, 0, 0, 0, 123_456)
    first = pa.table({"k": [1, 2, 3], "p": ["x y", "a/b", None], "ts": [at] * 3, "st": [{"n": 1}] * 3})
    write_deltalake(folder, first, partition_by=["p"], configuration={"delta.columnMapping.mode": mapping})
    then = datetime.now(UTC)
    assert rows(f"SELECT count(*) FROM {local(folder)}") == [(3,)]
    DeltaTable(folder).delete("k = 2")
    assert rows(f"SELECT k, p, st.n FROM {local(folder)} WHERE ts >= '{at}' ORDER BY k") == [
        (1, "x y", 1),
        (3, None, 1),
    ]
    assert files_read(f"SELECT * FROM {local(folder)} WHERE k = 3") == "1/2"
    for moment in ("VERSION AS OF 0", f"TIME AS OF '{then}'"):
        assert rows(f"SELECT p FROM {local(folder)} FOR {moment} WHERE k = 2") == [("a/b",)]
    with pytest.raises(shoal.InputError, match="no version from"):
        db.sql(f"SELECT * FROM {local(folder)} FOR TIME AS OF '2020-01-01'")
    assert db.load("own", folder).rows == 2


@pytest.mark.parametrize("inner", ["**/*.parquet", "p=a", "p=a/*"])
def test_the_files_of_a_delta_table_are_not_read_as_plain_ones(db, tmp_path, inner):
    write_deltalake(tmp_path / "delta", pa.table({"k": [1], "p": ["a"]}), partition_by=["p"])
    with pytest.raises(shoal.InputError, match="not all of its files count"):
        db.sql(f"SELECT * FROM {local(f'{tmp_path}/delta/{inner}')}")


def test_an_iceberg_folder_is_not_read_without_its_catalog(db, lake):
    lake.create("t", pa.table({"k": [1]}))
    with pytest.raises(shoal.InputError, match="only its catalog knows"):
        db.load("own", lake.folder / "d" / "t")


@pytest.mark.parametrize("values", [[1.5, float("nan"), None, 3.0], [True, False, None]])
def test_any_partition_value_is_found(rows, tmp_path, values):
    for at in range(len(values)):
        part = pa.table({"k": [at], "p": pa.array(values)[at : at + 1]})
        write_deltalake(tmp_path / "t", part, partition_by="p", mode="append")
    assert rows(f"SELECT k FROM {local(tmp_path / 't')} WHERE p = ?", values[0]) == [(0,)]


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("a.csv", {"format": "json"}),
        ("a.json", {"format": "csv_with_names"}),
        ("delta", {"format": "csv", "csv_schema": "z:int"}),
        ("delta", {"path_partition_keys": "k"}),
    ],
)
def test_a_property_that_does_not_fit_the_files_is_refused(db, rows, tmp_path, name, given):
    for kind in ("csv", "json"):
        put(tmp_path / f"a.{kind}", kind, k=[1])
    write_deltalake(tmp_path / "delta", pa.table({"k": [1]}))
    fitting = {"a.csv": "csv_with_names", "a.json": "json", "delta": "parquet"}[name]
    assert rows(f"SELECT k FROM {local(tmp_path / name, format=fitting)}") == [(1,)]
    with pytest.raises(shoal.InputError, match="format"):
        db.sql(f"SELECT * FROM {local(tmp_path / name, **given)}")
