"""INTO OUTFILE and EXPORT."""

from datetime import date

import pyarrow.parquet as pq
import pytest

from shoal import InputError


@pytest.fixture(autouse=True)
def table(db, stays_sound):
    db.sql("CREATE TABLE t (k INT, v STRING, d DATE)")
    db.sql("INSERT INTO t VALUES (-1, '=1+1', '2024-01-31'), (2, ?, NULL), (3, '', NULL), (4, NULL, NULL)", ['a,"b"\n'])


def export(db, path, options=""):
    receipt = db.sql(f"SELECT * FROM t ORDER BY k INTO OUTFILE '{path}' {options}")
    assert receipt["TotalRows"].to_pylist() == [4]
    return path


def test_parquet_keeps_the_types(db, tmp_path):
    file = export(db, tmp_path / "t.parquet")
    assert pq.read_table(file).to_pylist()[0] == {"k": -1, "v": "=1+1", "d": date(2024, 1, 31)}


def test_the_default_csv_is_safe_to_open_in_a_spreadsheet(db, tmp_path):
    file = export(db, tmp_path / "t.csv")
    assert file.read_text() == 'k,v,d\n-1,\'=1+1,2024-01-31\n2,"a,""b""\n",\n3,"",\n4,,\n'


def test_a_named_csv_format_is_that_of_doris(db, tmp_path):
    file = export(db, tmp_path / "t.csv", "FORMAT AS csv_with_names")
    assert file.read_text().startswith("k\tv\td\n-1\t=1+1\t2024-01-31\n")


def test_a_file_is_replaced_only_when_that_is_asked_for(db, write):
    file = write("t.csv", "old")
    with pytest.raises(InputError, match="exists"):
        db.sql(f"EXPORT TABLE t TO '{file}'")
    properties = "'overwrite' = 'true', 'format' = 'csv', 'columns' = 'k, v'"
    db.sql(f"EXPORT TABLE t WHERE k = 4 TO '{file}' PROPERTIES ({properties})")
    assert file.read_text() == "4\t\\N\n"


@pytest.mark.parametrize(("path", "message"), [("{home}/meta/x", "inside the home"), ("s3://b/k", "this machine")])
def test_an_export_goes_neither_into_the_home_nor_over_the_network(db, tmp_path, path, message):
    with pytest.raises(InputError, match=message):
        db.sql(f"EXPORT TABLE t TO '{path.format(home=tmp_path / 'home')}'")
