"""Files as people save them."""

import gzip
import json
from datetime import date, datetime
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal import InputError
from shoal.ingest.inference.dates import CLOCK, DAY_FIRST, NAME_THEN_DAY, parse_times
from shoal.ingest.sources import delimited

CLEAN = "uid,day,spent,paid,note\n1,2024-01-31,1234.5,true,a b\n2,2024-02-01,0.25,false,\n3,2024-02-02,,true,c\n"
ROWS = [
    {"uid": 1, "day": date(2024, 1, 31), "spent": 1234.5, "paid": True, "note": "a b"},
    {"uid": 2, "day": date(2024, 2, 1), "spent": 0.25, "paid": False, "note": None},
    {"uid": 3, "day": date(2024, 2, 2), "spent": None, "paid": True, "note": "c"},
]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
JSON_LINES = "\n".join(json.dumps({k: v for k, v in row.items() if v is not None}, default=str) for row in ROWS)


def dated(pattern):
    text = CLEAN
    for row in ROWS:
        text = text.replace(str(row["day"]), row["day"].strftime(pattern))
    return text


SAVED = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS,
    "thousands points": SEMICOLONS.replace("1234,5", "1.234,5"),
    "thousands spaces": SEMICOLONS.replace("1234,5", "1\u00a0234,5"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "exponents": CLEAN.replace("1234.5", "1.2345E+3"),
    "all quoted": "".join(",".join(f'"{f}"' for f in line.split(",")) + "\n" for line in CLEAN.splitlines()),
    "separator line": "sep=;\n" + SEMICOLONS,
    "title": "Purchases, by user\n\n" + CLEAN,
    "comments": "# a, b, c, d, e\n# more\n" + CLEAN,
    "padded title": "Purchases,,,,\nExported,2024-03-01,,,\n,,,,\n" + CLEAN,
    "title over semicolons": "Bericht für Januar\r\n" + SEMICOLONS,
    "blank rows": CLEAN.replace("\n2", "\n\n   \n,,,,\n2") + "\n,,,,\n\n",
    "separator at each end": CLEAN.replace("\n", ",\n"),
    "space after each comma": CLEAN.replace(",", ", "),
    "spaces around names": CLEAN.replace("uid,day", " uid , day"),
    "spaces around numbers": CLEAN.replace(",0.25,", ", 0.25 ,"),
    "capital booleans": CLEAN.replace("true", "True").replace("false", "FALSE"),
    "missing marks": CLEAN.replace(",,true", ",NA,true").replace("false,", "false,\\N"),
    "day first": dated("%d/%m/%Y"),
    "month first": dated("%m/%d/%y"),
    "points": dated("%d.%m.%Y"),
    "slashes": dated("%Y/%m/%d"),
    "month names": dated("%d-%b-%Y"),
    "american": dated('"%B %d, %Y"'),
    "json lines": JSON_LINES.replace('"paid": true, "note": "a b"', '"paid": true, "note": "a b"') + "\n\n",
    "json with ids as text": "\ufeff" + JSON_LINES.replace('"uid": 2', '"UID": "2"').replace("\n", "\r\n"),
}


def rows_of(db, table="t"):
    rows = db.read(table)
    return rows.sort_by(rows.column_names[0]).to_pylist()


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_clean_rows_in_a_new_table_and_in_an_old_one(db, write, form):
    db.load("t", write("data", SAVED[form]), bucket_by="uid")
    assert rows_of(db) == ROWS
    db.load("old", pa.Table.from_pylist(ROWS)[:0], bucket_by="uid")
    db.load("old", write("data.gz", gzip.compress(SAVED[form].encode())))
    assert rows_of(db, "old") == ROWS


def test_frames_streams_and_parquet(db, tmp_path):
    arrow = pa.Table.from_pylist(ROWS)
    pq.write_table(arrow, tmp_path / "rows.parquet")
    shuffled = arrow.select([4, 3, 2, 1, 0]).rename_columns(["NOTE", "Paid", "spent", "day", "uid"])
    sources = [arrow, arrow.to_pandas().set_index("uid"), pl.from_arrow(arrow), arrow.to_reader(1), shuffled]
    sources += [tmp_path / "rows.parquet", str(tmp_path / "*.parquet"), [arrow[:1], arrow[1:]]]
    for index, source in enumerate(sources):
        db.load(f"t{index}", arrow[:0])
        assert db.load(f"t{index}", source).rows == 3
        assert rows_of(db, f"t{index}") == ROWS


def test_typed_values_keep_their_meaning(db):
    moment = pd.Timestamp("2024-01-01 01:00:00.000001999", tz="Europe/Paris")
    frame = pd.DataFrame({"k": pd.array([200], "uint8"), "at": [moment], "kind": pd.Categorical(["x"]), "zip": ["123"]})
    db.load("t", frame.assign(price=[Decimal("1.10")]))
    expected = {"k": 200, "at": datetime(2024, 1, 1, 0, 0, 0, 1), "kind": "x", "zip": "123", "price": Decimal("1.10")}
    assert rows_of(db) == [expected]


def test_text_that_only_looks_like_numbers_stays_text(db, write):
    columns = {
        "zip": "01234",
        "big": "9223372036854775808",
        "hex": "96950958935E7514",
        "version": "1.2.10",
        "land": "NA",
    }
    db.load("t", write("a.csv", f"{','.join(columns)}\n{','.join(columns.values())}\n"))
    assert rows_of(db) == [columns]


@pytest.mark.parametrize("mark", [",", ".", "'", "\u00a0"])
def test_whole_numbers_with_thousands_marks_stay_whole(db, write, mark):
    rows = [{"n": -1_234_567, "long": 2**53}, {"n": 12, "long": 2**53 + 1}]
    lines = "".join(f"{row['n']:,};{row['long']:,};{2**64:,}\n" for row in rows).replace(",", mark)
    db.load("t", write("a.csv", "n;long;huge\n" + lines))
    assert db.read("t").schema.types == [pa.int64(), pa.int64(), pa.string()]
    assert rows_of(db) == [row | {"huge": f"{2**64:,}".replace(",", mark)} for row in rows]


@pytest.mark.parametrize("at", [0, 200])
def test_one_fraction_among_thousands_marks_makes_a_float(db, write, monkeypatch, at):
    monkeypatch.setattr(delimited, "MAX_LINE_BYTES", 256)
    lines = "".join(f"{n};{'0.5' if n == at else '1,000,000'}\n" for n in range(201))
    db.load("t", write("a.csv", "k;n\n" + lines))
    assert [row["n"] for row in rows_of(db)] == [0.5 if n == at else 1e6 for n in range(201)]


def test_the_deciding_row_may_be_the_last(db, write, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_LINE_BYTES", 256)
    text = "uid,n,day\n" + "".join(f"{n},1,01/02/2024\n" for n in range(200)) + "007,1.5,01/13/2024\n"
    db.load("t", write("a.csv", text), bucket_by="uid")
    assert rows_of(db)[:2] == [
        {"uid": "0", "n": 1.0, "day": date(2024, 1, 2)},
        {"uid": "007", "n": 1.5, "day": date(2024, 1, 13)},
    ]


def test_doubt_is_settled_by_an_option_or_by_another_column(db, write):
    db.load("t", write("a.csv", "a;b\n01/02/2024;1.234\n"), date_order="mdy", decimal=",", types={"b": "double"})
    db.load("t", write("b.csv", "a;b\n03/02/2024;1,500\n"), date_order="dmy", decimal=",")
    assert rows_of(db) == [{"a": date(2024, 1, 2), "b": 1234}, {"a": date(2024, 2, 3), "b": 1.5}]
    db.load("u", write("c.csv", "a;b;c;d\n01/02/2024;12/31/2024;1.234;0,5\n"))
    assert rows_of(db, "u") == [{"a": date(2024, 1, 2), "b": date(2024, 12, 31), "c": 1234, "d": 0.5}]


def test_details_above_a_table_of_two_columns(db, write):
    receipt = db.load("t", write("a.csv", "Exported by,Finance\nPeriod,January\n\nuid,x\n1,2\n3,4\n"))
    assert rows_of(db) == [{"uid": 1, "x": 2}, {"uid": 3, "x": 4}]
    assert "header is on line 4" in receipt.guesses[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n\n3,4\n5,about 6\n", r"bad\.csv, line 5, column b: 'about 6' is not a number.*--type b=text"),
        ('t\n\na,b\n"x\ny",2024-01-01\nz,2024-01-02\nw,2024-02-30\n', "line 7, column b: '2024-02-30' is not a date"),
        ("a,b\n1,01/02/2024\n", "line 2, column b: '01/02/2024' could have the day or the month first"),
        ("a,b\n1,13/02/2024\n2,14/02/2024\n3,02/15/2024\n", "line 4, column b"),
        ("a;b\n1;1.234\n", "line 2, column b: '1.234' could have a decimal mark"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3: there are 3 fields, but the header has 2"),
        ('a,b\n1,x\n2,"y\n3,z\n', "line 3: a quote is never closed"),
        ("1,2\n3,4\n", "no header row"),
        ("a,A\n1,2\n", "two columns named"),
        ("a,__slot\n1,2\n", "reserved"),
        ("", "is empty"),
        ("a,b\n1,é\n".encode("latin-1"), "not UTF-8"),
        ("a,b\n1,2\n".encode("utf-16"), "not UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-20], "Cannot read"),
        (b"PK\x03\x04....", "workbook"),
        (b"PAR1\0 cut short", "Cannot read"),
        ('{"a": 1}\n\n{"a": 2\n', "line 3: this is not a JSON object"),
        ('{"a": 1}\n{"a": 2}\n{"a": "x"}\n', "line 3, column a: 'x' is not a number"),
        ('[{"a": 1},\n2]', "object 2: this is not a JSON object"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause_and_leaves_nothing(db, write, content, message):
    with pytest.raises(InputError, match=message):
        db.load("t", write("bad.csv", content))
    assert db.tables() == []


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("k,n,day\n1,1.5,2024-01-01\n", "line 2, column n: '1.5' is not a value of type TINYINT"),
        ("k,n,day\n1,1,2024-01-01\n1,300,2024-01-01\n", "line 3, column n: '300'"),
        ("k,n,day\n1,1,2024-01-01 10:00\n", "line 2, column day"),
        ("k,n,day\n007,1,2024-01-01\n", "line 2, column k: '007'.*colocate group g is BIGINT"),
        ("k,m,day\n1,1,2024-01-01\n", "lacks n and adds m"),
        ({"k": [1, 2], "n": [1, 300], "day": [None, None]}, "row 2, column n: '300'"),
        ({"k": [2.0**60], "n": [1], "day": [None]}, "row 1, column k"),
        ({"k": [1], "n": [1], "day": [datetime(2024, 1, 1, 10)]}, "row 1, column day"),
        ({"k": [1], "n": [1], "day": [20240101]}, "is BIGINT, but the table's is DATE"),
        ({"k": [1], "n": [[1]], "day": [None]}, r"row 1, column n: '\[1\]' is not a number"),
    ],
)
def test_a_value_is_never_changed_to_fit_its_table(db, write, source, message):
    first = pa.table({"k": [1], "n": pa.array([1], pa.int8()), "day": [date(2024, 1, 1)]})
    db.load("t", first, bucket_by="k", colocate_with="g")
    with pytest.raises(InputError, match=message):
        db.load("t", [first, write("a.csv", source) if isinstance(source, str) else pa.table(source)], label="l")
    assert db.read("t").equals(first)


@settings(max_examples=50)
@given(st.lists(st.datetimes(datetime(1000, 1, 1), datetime(9999, 1, 1)), min_size=1, max_size=20))
def test_times_read_back_as_python_writes_them(moments):
    for spelling, pattern in (("%d.%m.%Y %H:%M:%S,%f", DAY_FIRST), ("%a, %b %d %Y, %I:%M:%S.%f %p", NAME_THEN_DAY)):
        text = pa.array([moment.strftime(spelling) for moment in moments])
        assert parse_times(text, pattern + CLOCK).to_pylist() == moments
