"""Folders, workbooks, archives and columns as other programs write them."""

import gzip
import hashlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
import tracemalloc
import uuid
import zipfile
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

import shoal
from shoal import InputError
from shoal.drills.servers import Server
from shoal.ingest.sources import archives, delimited, json_objects
from shoal.ingest.sources.base import ReadOptions
from shoal.ingest.sources.open import open_inputs
from shoal.types.arrow_as_text import storable

DAY_1, DAY_2 = date(2024, 1, 1), date(2024, 1, 2)
EVENTS = [{"uid": 1, "x": 10, "day": DAY_1}, {"uid": 2, "x": 20, "day": DAY_2}]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def put(tmp_path):
    def put_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return put_file


def rows_of(db, table="t"):
    rows = db.read(table)
    return rows.sort_by([(name, "ascending") for name in rows.column_names[:1]]).to_pylist()


def column_of(db, name, table="t"):
    return [row[name] for row in rows_of(db, table)]


def csv_column(*values, separator=","):
    return f"k{separator}v\n" + "".join(f'{at}{separator}"{value}"\n' for at, value in enumerate(values))


def means(*sources, metric="sum(x)", control="A", **options):
    result = shoal.ab(*sources, unit="uid", group="grp", control=control, metrics={"m": metric}, **options)
    return {row["group"]: row["mean"] for row in result.to_arrow().to_pylist()}


# Folders


@pytest.fixture
def ev(put):
    pq.write_to_dataset(pa.Table.from_pylist(EVENTS), "ev", partition_cols=["day"])
    put("ev/_SUCCESS", "")
    put("ev/day=2024-01-01/.part-0.parquet.crc", b"crc\0")
    put("ev/day=2024-01-01/_committed_123", '{"added": []}')
    put("ev/_temporary/part-9.parquet", {"uid": [9], "x": [9]})


@pytest.mark.parametrize(
    "source", ["ev", "ev/", "ev/**", "ev/*", "ev/*/*", "ev/*/*.parquet", "ev/**/*.parquet", "ev/day=2024-*"]
)
def test_a_partitioned_folder_loads_with_its_columns_however_it_is_named(db, ev, source):
    db.load("t", source)
    assert rows_of(db) == EVENTS


@pytest.mark.parametrize("pattern", ["ev/*", "ev/day=*/*.parquet"])
def test_a_glob_that_the_shell_expanded_keeps_the_partition_columns(db, ev, tmp_path, pattern):
    db.load("t", sorted(map(str, tmp_path.glob(pattern))))
    assert rows_of(db) == EVENTS


@pytest.mark.parametrize("writer", ["polars", "parquet", "csv", "json"])
def test_partition_values_keep_their_type_and_their_characters(db, writer):
    rows = [
        {"uid": 1, "day": DAY_1, "hour": 7, "code": "007", "city": "São Paulo/SP 100%"},
        {"uid": 2, "day": DAY_2, "hour": None, "code": "12", "city": "a=b"},
    ]
    table = pa.Table.from_pylist(rows)
    if writer == "polars":  # which writes the columns in the files too
        pl.from_arrow(table).write_parquet("ev", partition_by=["day", "hour", "code", "city"])
    else:
        duckdb.from_arrow(table).query("t", f"COPY t TO 'ev' (FORMAT {writer}, PARTITION_BY (day, hour, code, city))")
    db.load("t", "ev")
    assert rows_of(db) == rows


@pytest.mark.parametrize("value", ["TRUE", "2024.1.2", "2024-01-02T05:00"])
def test_a_text_column_gets_a_partition_value_as_it_is_written(db, put, value):
    put(f"ev/release={value}/a.csv", "uid\n1\n")
    db.load("t", "ev", types={"release": "text"})
    assert column_of(db, "release") == [value]


def test_days_with_the_same_bytes_are_different_rows(db, put):
    put("ev/day=2024-01-01/a.csv", "uid\n1\n")
    db.load("t", "ev")
    put("ev/day=2024-01-02/a.csv", "uid\n1\n")
    assert db.load("t", "ev").skipped == ("ev/day=2024-01-01/a.csv",)
    assert sorted(column_of(db, "day")) == [DAY_1, DAY_2]


@pytest.mark.parametrize("again", ["ev/day=2024-01-02", "ev/day=2024-01-02/*.parquet", "./ev/**"])
def test_a_partition_is_loaded_once_under_any_name(db, ev, again):
    db.load("t", "ev")
    assert db.load("t", again).duplicate


@pytest.mark.parametrize("label", [None, "nightly"])
def test_files_that_were_loaded_by_their_bytes_alone_are_not_loaded_again(db, put, label):
    for day in ("1", "2"):
        put(f"flat/{day}.csv", f"uid\n{day}\n")
        put(f"ev/day={day}/a.csv", f"uid\n{day}\n")
    db.load("t", "flat", label=label)
    assert db.load("t", "ev/*/*.csv", label=label).duplicate


def test_a_folder_above_what_was_named_changes_neither_columns_nor_digest(put):
    [file] = open_inputs(put("run=3/out/a.csv", "uid\n1\n"), ReadOptions())
    assert file.columns == ["uid"]
    assert file.digest == hashlib.sha256(b"uid\n1\n").digest()


def test_one_file_of_a_partition_gets_the_column_that_its_table_has(db, ev, put):
    db.load("t", "ev")
    db.load("t", put("ev/day=2024-01-03/a.csv", "uid,x\n3,30\n"))
    assert column_of(db, "day") == [DAY_1, DAY_2, date(2024, 1, 3)]


def test_a_table_without_the_partition_column_still_takes_the_files(db, ev):
    db.load("t", pa.table({"uid": [0], "x": [0]}))
    receipt = db.load("t", "ev/*/*.parquet")
    assert column_of(db, "x") == [0, 10, 20]
    assert receipt.guesses == ("main.t has no column day, so the value in the folders' names is left out",)


@pytest.mark.parametrize("source", ["ev/*/*.parquet", "ev/day=2024-01-01", "."])
@pytest.mark.parametrize(
    ("marker", "name"),
    [("_delta_log/0.json", "Delta"), (".hoodie/x", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")],
)
def test_the_files_of_a_table_format_are_refused_by_name(db, ev, put, source, marker, name):
    put(f"ev/{marker}", "{}")
    with pytest.raises(InputError, match=f"ev is an? {name}"):
        db.load("t", source)


def test_a_plain_folder_loads_without_its_hidden_files_and_empty_parts(db, put):
    for name, text in {"a.csv": "k\n1\n", "more/b.csv": "k\n2\n", ".DS_Store": "\0", "part-00000.csv": ""}.items():
        put(f"logs/{name}", text)
    Path("logs/loop").symlink_to(".")
    db.load("t", "logs")
    assert column_of(db, "k") == [1, 2]


def test_a_glob_with_an_ending_takes_files_that_start_with_an_underscore(db, put):
    put("logs/_a.csv", "k\n1\n")
    assert db.load("t", "logs/*.csv").rows == 1


@pytest.mark.parametrize(
    ("source", "names"), [("logs", "logs/_b.csv, logs/_eu"), ("logs/*", "logs/_b.csv"), ("logs/**/a.csv", "logs/_eu")]
)
def test_hidden_names_that_may_hold_data_are_reported(db, put, source, names):
    for name in ("a.csv", "_b.csv", "_eu/a.csv", "_SUCCESS", "_temporary/a.csv", "README.md"):
        put(f"logs/{name}", "k\n1\n")
    receipt = db.load("t", source)
    assert receipt.rows == 1
    assert receipt.guesses == (f"names that start with _ are not read unless you give them: {names}",)


def test_a_folder_without_data_is_refused(db, put):
    put("ev/_SUCCESS", "")
    with pytest.raises(InputError, match="ev has no data files"):
        db.load("t", "ev")


def test_an_empty_name_is_not_the_current_folder(db):
    with pytest.raises(InputError, match="There is no file"):
        db.load("t", "")


def test_a_partition_column_can_be_the_group_of_an_experiment(put):
    put("ab/grp=A/a.csv", "uid,x\n1,1\n2,3\n")
    put("ab/grp=B/a.csv", "uid,x\n3,5\n4,7\n")
    assert means("ab") == {"A": 2, "B": 6}


# Types that Shoal has no column for

ID = uuid.UUID("9f568ce4-1eb3-42a2-a214-4d1275959a6e")
WIDE = "1" * 45 + ".5"
AS_TEXT = {
    "uuid": (pa.array([ID.bytes, None], pa.uuid()), str(ID)),
    "json": (pa.array(['{"a": 1}', None], pa.json_()), '{"a": 1}'),
    "time": (pa.array([time(7, 18), None]), "07:18:00"),
    "time with a fraction": (pa.array([time(7, 18, 0, 500_000), None], pa.time32("ms")), "07:18:00.5"),
    "duration": (pa.array([timedelta(seconds=100), None]), "100"),
    "negative duration": (pa.array([-5, None], pa.duration("ns")), "-0.000000005"),
    "text as binary": (pa.array(["café".encode(), None]), "café"),
    "binary": (pa.array([b"\xff\x00a", None], pa.large_binary()), "0xff0061"),
    "fixed binary": (pa.array([b"\x00\x01", None], pa.binary(2)), "0x0001"),
    "encoded binary": (pa.array([b"a", None]).dictionary_encode(), "a"),
    "wide decimal": (pa.array([Decimal(WIDE), None], pa.decimal256(50, 1)), WIDE),
    "large unsigned": (pa.array([2**64 - 1, None], pa.uint64()), str(2**64 - 1)),
    "small unsigned": (pa.array([7, None], pa.uint64()), 7),
    "half float": (pa.array([1.5, None], pa.float16()), 1.5),
    "null": (pa.nulls(2), None),
    "list": (pa.array([[2**63 - 1, None], None]), "[9223372036854775807,null]"),
    "fixed list": (pa.array([[0.5, np.nan], [1, 2]], pa.list_(pa.float32(), 2)).take([0, None]), "[0.5,null]"),
    "map": (pa.array([[(1, "a")], None], pa.map_(pa.int8(), pa.string())), '{"1":"a"}'),
    "struct": (
        pa.array([{"at": datetime(2024, 1, 2, 3, 4, tzinfo=UTC), "on": DAY_1, "in": [{"ok": True}]}, None]),
        '{"at":"2024-01-02T03:04:00Z","on":"2024-01-01","in":[{"ok":true}]}',
    ),
}


@pytest.mark.parametrize("is_file", [False, True])
@pytest.mark.parametrize("kind", AS_TEXT)
def test_every_type_loads_from_a_frame_and_from_parquet(db, put, kind, is_file):
    values, expected = AS_TEXT[kind]
    columns = {"k": [1, 2], "v": values}
    db.load("t", put("a.parquet", columns) if is_file else pa.table(columns))
    assert column_of(db, "v") == [expected, None]


def test_types_that_only_frames_have_load_too(db):
    members = [pa.array([1, 2]), pa.array(["a"])]
    union = pa.UnionArray.from_dense(pa.array([0, 1, 0], pa.int8()), pa.array([0, 0, 1], pa.int32()), members)
    columns = {
        "interval": pa.array([pa.MonthDayNano([1, 2, 3_500_000_000])]),
        "runs": pa.RunEndEncodedArray.from_arrays([1], [7]),
        "view": pa.array([[b"a"]], pa.list_view(pa.binary_view())),
        "flag": pa.array([1], pa.bool8()),
        "union": union[1:2],
    }
    db.load("t", pa.table(columns))
    assert rows_of(db) == [{"interval": "P1M2DT3.5S", "runs": 7, "view": '["a"]', "flag": True, "union": '"a"'}]


def test_duckdb_s_intervals_and_nested_json_load(db):
    values = f"INTERVAL '1 month 2 days 3 seconds' AS i, {{'u': '{ID}'::UUID, 'j': '[1]'::JSON}} AS s"
    duckdb.sql(f"COPY (SELECT {values}) TO 'a.parquet'")
    db.load("t", "a.parquet")
    assert rows_of(db) == [{"i": "P1M2DT3S", "s": f'{{"u":"{ID}","j":[1]}}'}]


@pytest.mark.parametrize("library", [pd, pl])
def test_nested_columns_of_pandas_and_polars_load(db, library):
    db.load("t", library.DataFrame({"k": [1], "tags": [["a", "b"]], "at": [{"x": 1}], "for": [timedelta(minutes=1)]}))
    assert rows_of(db) == [{"k": 1, "tags": '["a","b"]', "at": '{"x":1}', "for": "60"}]


def test_python_objects_of_several_types_become_text(db):
    db.load("t", pd.DataFrame({"k": [1, 2, 3], "v": [{"a": 1}, "b", None], "w": [DAY_1, 7, None]}))
    assert column_of(db, "v") == ['{"a": 1}', "b", None]
    assert column_of(db, "w") == ["2024-01-01", "7", None]


RECORDS = st.none() | st.fixed_dictionaries(
    {
        'a"': st.none() | st.lists(st.none() | st.lists(st.none() | st.text(), max_size=2), max_size=2),
        "b": st.none() | st.dictionaries(st.text(), st.none() | st.integers(-(2**63), 2**63 - 1), max_size=2),
        "c": st.none() | st.floats(allow_nan=False, allow_infinity=False),
    }
)


@given(st.lists(RECORDS, max_size=6), st.integers(0, 3))
def test_nested_values_read_back_as_json(records, start):
    fields = {'a"': pa.list_(pa.large_list(pa.string())), "b": pa.map_(pa.string(), pa.int64()), "c": pa.float64()}
    text = storable(pa.array(records, pa.struct(fields))[start:]).to_pylist()
    assert [each and json.loads(each) for each in text] == records[start:]


@given(st.lists(st.binary(max_size=5) | st.text(max_size=3).map(str.encode)))
def test_bytes_can_be_had_back_from_their_text(values):
    text = storable(pa.array(values, pa.binary())).to_pylist()
    assert all(each.encode() == value or each == f"0x{value.hex()}" for each, value in zip(text, values, strict=True))


def test_unsigned_integers_are_text_in_all_files_if_they_are_too_large_in_one(db):
    db.load("t", [pa.table({"v": pa.array([each], pa.uint64())}) for each in (1, 2**63)])
    assert column_of(db, "v") == ["1", str(2**63)]


def test_a_duration_can_be_loaded_as_seconds(db):
    db.load("t", pa.table({"v": [timedelta(milliseconds=1500)]}), types={"v": "double"})
    assert column_of(db, "v") == [1.5]


def test_frames_that_differ_only_in_a_nested_column_are_different_content(db):
    db.load("t", pa.table({"k": [1], "v": [[1]]}))
    assert not db.load("t", pa.table({"k": [1], "v": [[2]]})).duplicate


def test_an_excluded_column_is_not_read(cli, put, tmp_path):
    pq.write_table(pa.table({"k": [1], "bad": ["x" * 99], "more": [2]}), "a.parquet", write_page_checksum=True)
    start = pq.ParquetFile("a.parquet").metadata.row_group(0).column(1).dictionary_page_offset
    content = (tmp_path / "a.parquet").read_bytes()
    put("a.parquet", content[:start] + b"\xff" * 8 + content[start + 8 :])
    assert "Cannot read" in cli("load", "t", "a.parquet", "--home", "h").stderr
    cli("load", "t", "a.parquet", "--home", "h", "--exclude", "BAD", "--exclude", "more")
    assert cli("sql", "SELECT * FROM t", "--home", "h", "--format", "csv").stdout == "k\n1\n"


def test_excluding_lets_a_file_with_a_new_column_into_its_table(db, put):
    db.load("t", pd.DataFrame({"k": [1], "z": [object()]}), exclude="z")
    with pytest.raises(InputError, match="--exclude new"):
        db.load("t", put("a.csv", "k,new\n2,x\n"))
    db.load("t", "a.csv", exclude=["new"])
    assert rows_of(db) == [{"k": 1}, {"k": 2}]


@pytest.mark.parametrize(("exclude", "message"), [("nope", "no column 'nope'"), ("k", "Every column .* is excluded")])
def test_an_exclusion_that_cannot_be_meant_is_refused(db, put, exclude, message):
    with pytest.raises(InputError, match=message):
        db.load("t", put("a.csv", "k\n1\n"), exclude=exclude)


# Workbooks

HEADER = ["uid", "day", "spent", "paid"]
CELLS = [[1, DAY_1, 1234.5, True], [2, DAY_2, 0.25, False]]
SHEET_ROWS = [dict(zip(HEADER, row, strict=True)) for row in CELLS]


def save_book(name="book.xlsx", **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


SHEETS = {
    "plain": [HEADER, *CELLS],
    "titles and gaps": [["Purchases"], ["Exported", DAY_2], [], HEADER, CELLS[0], [], CELLS[1]],
    "away from the corner": [["Purchases"], [], *([None, None, *row] for row in [HEADER, *CELLS])],
    "far down": [*[[]] * 300, HEADER, *CELLS],
    "all text": [HEADER, ["1", "Jan 1, 2024", "$1,234.50", "TRUE"], ["2", "Jan 2, 2024", "$0.25", "FALSE"]],
    "cells beside text": [HEADER, CELLS[0], ["2", "2024-01-02", " 0.25", "false"]],
    "totals and a note": [HEADER, *CELLS, [], ["Total", None, 1234.75], ["Source: the shop"]],
}


@pytest.mark.parametrize("layout", SHEETS)
def test_a_sheet_gives_the_same_rows_however_it_is_laid_out(db, layout):
    db.load("t", save_book(Data=SHEETS[layout], Empty=[]), bucket_by="uid")
    assert rows_of(db) == SHEET_ROWS


def test_formats_do_not_change_a_cell_and_a_merged_label_reaches_all_its_rows(db):
    with xlsxwriter.Workbook("book.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.merge_range("A1:E1", "Report")
        sheet.write_row("A2", ["uid", "grp", "rate", "price", "at"])
        sheet.write_column("A3", [123456789012345, 2])
        sheet.merge_range("B3:B4", "control")
        sheet.write_column("C3", [0.045, 1], book.add_format({"num_format": "0.0%"}))
        sheet.write_column("D3", [-5, 0.1234567891234], book.add_format({"num_format": "$#,##0.00;($#,##0.00)"}))
        moments = [datetime(2024, 1, 1), datetime(2024, 1, 1, 7, 18, 5)]
        sheet.write_column("E3", moments, book.add_format({"num_format": "d/m/yy h:mm"}))
    db.load("t", "book.xlsx", bucket_by="uid")
    assert rows_of(db) == [
        {"uid": 2, "grp": "control", "rate": 1, "price": 0.1234567891234, "at": moments[1]},
        {"uid": 123456789012345, "grp": "control", "rate": 0.045, "price": -5, "at": moments[0]},
    ]


def test_an_open_document_spreadsheet_loads(db):
    pd.DataFrame(SHEET_ROWS).to_excel("book.ods", index=False)
    db.load("t", "book.ods")
    assert rows_of(db) == SHEET_ROWS


def test_a_number_in_a_cell_is_not_taken_for_thousands_beside_decimal_commas(db):
    db.load("t", save_book(Data=[["k", "cell", "text"], [1, 1.234, "12,5"]]))
    assert rows_of(db) == [{"k": 1, "cell": 1.234, "text": 12.5}]


def test_the_decimal_option_applies_to_text_and_leaves_cells_alone(db):
    db.load("t", save_book(Data=[["k", "v"], [1, 1.234], [2, "1.234"], [3, "0,5"]]), decimal=",")
    assert column_of(db, "v") == [1.234, 1234, 0.5]


def test_the_error_value_for_not_available_is_missing(db):
    db.load("t", save_book(Data=[["k", "v"], [1, 5], [2, "#N/A"]]))
    assert column_of(db, "v") == [5, None]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            [[], ["k", "v", "w"], [1, 1, "a\nb"], [], [2, 2], [3, "#DIV/0!"]],
            "book.xlsx#Data, row 6, column v: '#DIV/0!'",
        ),
        ([["k"], [1], [1234567890123456789]], "row 3, column k: .* may have lost digits"),
        ([["k", "v"], ["a", 1], ["A Total", 1], ["b", 2], ["Grand Total", 3]], "row 3: 'A Total' is a subtotal"),
        ([], "book.xlsx#Data is empty"),
    ],
)
def test_an_error_names_the_sheet_and_the_row(db, rows, message):
    with pytest.raises(InputError, match=message):
        db.load("t", save_book(Data=rows), bucket_by="k")


def test_several_sheets_with_data_are_asked_about(db):
    with pytest.raises(InputError, match=r"Name one, as in 'book\.xlsx#One'\. The sheets are: One, Two"):
        db.load("t", save_book(One=SHEETS["plain"], Two=SHEETS["plain"]))


def test_a_sheet_that_is_not_there_is_refused(db):
    with pytest.raises(InputError, match=r"has no sheet 'Two'.* The sheets are: One"):
        db.load("t", save_book(One=SHEETS["plain"]) + "#Two")


def test_an_experiment_takes_two_sheets_of_one_workbook():
    groups = [["uid", "grp"], [1, "A"], [2, "A"], [3, "B"], [4, "B"]]
    save_book(**{"Test #1": groups, "Orders": [["uid", "x"], [1, 2], [3, 8]]})
    assert means("book.xlsx#Test #1", "book.xlsx#orders") == {"A": 1, "B": 4}


def test_a_file_with_the_literal_name_wins_over_a_sheet(db, put):
    save_book(Data=SHEETS["plain"])
    assert db.load("t", put("book.xlsx#Data", "k\n1\n")).rows == 1


def test_a_sheet_is_loaded_once_though_another_sheet_has_changed(db):
    db.load("t", save_book(Data=SHEETS["plain"]))
    assert db.load("t", save_book(Data=SHEETS["plain"], Notes=[["a"], ["b"]]) + "#Data", decimal=",").duplicate


@pytest.mark.parametrize("cell", ["XFD1048576", "CA1048576"])
def test_a_distant_cell_does_not_take_the_machine_s_memory(db, cell):
    with xlsxwriter.Workbook("book.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "k")
        sheet.write(cell, 1)
    with pytest.raises(InputError, match="stray cells"):
        db.load("t", "book.xlsx")


@pytest.mark.parametrize("member", ["xl/workbook.xml", "a.csv"])
def test_a_zip_bomb_is_refused(db, member):
    with zipfile.ZipFile("bomb", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(member, bytes(70 << 20))
    with pytest.raises(InputError, match="zip bomb"):
        db.load("t", "bomb")


def test_small_zips_are_limited_together(db, monkeypatch):
    monkeypatch.setattr(archives, "_HARMLESS_BYTES", 1 << 20)
    for name in "ab":
        with zipfile.ZipFile(f"{name}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.csv", "k\n" + f"{name}\n" * 400_000)
    with pytest.raises(InputError, match=r"up to b\.zip inflate to"):
        db.load("t", "*.zip")


def test_a_label_that_is_merged_far_down_does_not_fill_the_disk(db, monkeypatch):
    monkeypatch.setattr(archives, "_HARMLESS_BYTES", 1 << 20)
    with xlsxwriter.Workbook("book.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row("A1", ["grp", "k"])
        sheet.merge_range("A2:A200", "x" * 30_000)
        sheet.write("B200", 1)
    with pytest.raises(InputError, match="as text, which is far more than the workbook"):
        db.load("t", "book.xlsx")


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_whose_inflation_cannot_be_bounded_is_refused(db, method):
    with zipfile.ZipFile("a.zip", "w", method) as archive:
        archive.writestr("a.csv", "k\n1\n")
    with pytest.raises(InputError, match="not compressed with Deflate"):
        db.load("t", "a.zip")


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.csv", "a.csv"], "two members named 'a.csv'"),
        (["a", "a/b.csv"], "two members named 'a'"),
        (["a" * 300], "too long"),
        (["a/" * 1100 + "b.csv"], "too long"),
    ],
)
def test_a_zip_whose_members_cannot_all_be_unpacked_is_refused(db, names, message):
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name in names:
            archive.writestr(name, "k\n1\n")
    with pytest.raises(InputError, match=message):
        db.load("t", "a.zip")


def save_export():
    with zipfile.ZipFile("export.zip", "w") as archive:
        for row in EVENTS:
            archive.writestr(f"123/{row['day']}#0.json.gz", gzip.compress(json.dumps(row, default=str).encode()))
        archive.writestr("__MACOSX/._x", "\0")
    return "export.zip"


def test_a_zip_loads_as_a_folder_does_and_leaves_no_files(db, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    db.load("t", save_export())
    assert rows_of(db) == EVENTS
    assert list(scratch.iterdir()) == []


def test_a_zip_beside_its_unpacked_files_adds_only_what_they_lack(db, put):
    put("downloads/unpacked/a.csv", "k\n1\n")
    with zipfile.ZipFile("downloads/a.zip", "w") as archive:
        archive.writestr("a.csv", "k\n1\n")
        archive.writestr("b.csv", "k\n2\n")
    receipt = db.load("t", "downloads")
    assert column_of(db, "k") == [1, 2]
    assert receipt.guesses == ("downloads/a.zip/a.csv is left out, as it is the same as downloads/unpacked/a.csv",)


def test_the_totals_of_a_csv_report_are_left_out_and_reported(db, put):
    receipt = db.load("t", put("a.csv", "city,sold\nOslo,$1\nRome,$2\nTotal,$3\n"))
    assert column_of(db, "sold") == [1, 2]
    assert "a.csv: the row 'Total' at the end is left out, as it holds totals" in receipt.guesses


@pytest.mark.parametrize("rows", ["Shell,3\nBP,4\nTotal,5\n", "u1,0\nu2,0\nsum,0\n", "u1,1\nsum,7\nu4,\n"])
def test_a_last_row_that_is_not_the_sum_of_the_others_is_data(db, put, rows):
    receipt = db.load("t", put("a.csv", f"name,x\n{rows}"))
    assert receipt.rows == 3
    assert "is read as data" in receipt.guesses[0]


@pytest.mark.parametrize(
    "rows",
    [
        "Colgate Total;1\nCrest;2\nTotal;3\n",
        "a;1\nb;2\nTotal;3\nAverage;1,5\n",
        "a;1.000,50 €\nb;(0,25 €)\nSumme;1.000,25 €\n",
        "a;33%\nb;66%\nTotal;99.5%\n",
    ],
)
def test_a_last_row_that_is_the_sum_of_the_others_is_left_out(db, put, rows):
    assert db.load("t", put("a.csv", f"name;x\n{rows}")).rows == 2


def test_totals_and_subtotals_are_checked_against_the_whole_file(db, put, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_LINE_BYTES", 256)
    rows = "b,1\n" * 500 + "Grand Total,501\n"
    assert db.load("t", put("a.csv", f"k,v\na,1\n{rows}")).rows == 501
    with pytest.raises(InputError, match="line 3: 'a Total' is a subtotal"):
        db.load("t", put("b.csv", f"k,v\na,100\na Total,100\n{rows}"))


def test_total_as_a_value_that_recurs_is_data(db, put):
    assert db.load("t", put("a.csv", "kind,n\nnet,1\ntotal,2\nnet,3\ntotal,4\n")).rows == 4


# Currency and percent


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (
            ["$1,694.87", "-$5.00", "$-5.00", "($5.00)", "$(5.00)", "0", "$ -", ""],
            [1694.87, -5, -5, -5, -5, 0, 0, None],
        ),
        (["12,50 €", "1.234,00\u00a0€", "-3€"], [12.5, 1234, -3]),
        (["USD 5", "7 USD", "2.5"], [5, 7, 2.5]),
        (["R$ 1.234,56"], [1234.56]),
        (["4.5%", "1.1 %", "-100%", "0", "NA"], [0.045, 0.011, -1, 0, None]),
        (["4,5 %"], [0.045]),
        (["3.5", "(1,017.75)", "2.25-"], [3.5, -1017.75, -2.25]),
    ],
)
def test_amounts_of_one_unit_are_numbers(db, put, values, expected):
    db.load("t", put("a.csv", csv_column(*values)))
    assert column_of(db, "v") == expected


def test_the_reading_of_percentages_is_reported(db, put):
    [guess] = db.load("t", put("a.csv", csv_column("4.5%"))).guesses
    assert "5% is 0.05" in guess


@pytest.mark.parametrize(
    "values", [["$5", "5 €"], ["$5", "R$5"], ["5%", "5"], ["SKU 5", "SKU 6"], ["$5", "a", "b"], ["(212)"]]
)
def test_values_without_one_unit_stay_text(db, put, values):
    db.load("t", put("a.csv", csv_column(*values)))
    assert column_of(db, "v") == values


@pytest.mark.parametrize(("first", "last"), [("$5", "5 €"), ("5", "5%"), ("5%", "5")])
def test_a_second_unit_is_noticed_in_the_last_row(db, put, monkeypatch, first, last):
    monkeypatch.setattr(delimited, "MAX_LINE_BYTES", 256)
    with pytest.raises(InputError, match=r"line 202, column v: .* differ in their unit"):
        db.load("t", put("a.csv", csv_column(*[first] * 200, last)), types={"v": "double"})


@pytest.fixture
def two_currencies(put):
    return [put("a.csv", "k,g,v\n1,A,$5\n2,B,$1\n"), put("b.csv", "k,g,v\n3,A,€7\n4,B,€1\n")]


def test_two_units_in_two_files_make_a_new_column_text(db, two_currencies):
    receipt = db.load("t", two_currencies)
    assert column_of(db, "v") == ["$5", "$1", "€7", "€1"]
    assert receipt.guesses == ("Column v has $ in a.csv and € in b.csv, so it is text",)


def test_two_units_in_two_files_are_refused_by_a_column_of_numbers(db, two_currencies):
    db.load("t", pa.table({"k": [0], "g": ["A"], "v": [0.0]}))
    with pytest.raises(InputError, match=r"\$ in a.csv and € in b.csv"):
        db.load("t", two_currencies)


def test_two_units_in_two_files_are_never_summed_by_a_metric(two_currencies):
    with pytest.raises(InputError, match=r"\$ in a.csv and € in b.csv"):
        shoal.ab(two_currencies, unit="k", group="g", metrics={"v": "sum(v)"})


def test_an_amount_with_an_unclear_mark_is_asked_about(db, put):
    with pytest.raises(InputError, match=r"'1\.234 €' could have a decimal mark"):
        db.load("t", put("a.csv", csv_column("1.234 €", separator=";")))


def test_money_is_not_presumed_to_have_three_decimals(db, put):
    with pytest.raises(InputError, match=r"'€1\.234' could have a decimal mark"):
        db.load("t", put("a.csv", csv_column("€1.234", "€950")))
    db.load("t", put("a.csv", csv_column("$1,234", "$950")))
    assert column_of(db, "v") == [1234, 950]


def test_amounts_beside_a_word_are_labels(db, put):
    receipt = db.load("t", put("a.csv", csv_column("10%", "20%", "control")))
    assert column_of(db, "v") == ["10%", "20%", "control"]
    assert receipt.guesses == ("a.csv: 'control' is not an amount, so v is text",)


def test_amounts_stay_text_in_a_text_column(db, put):
    db.load("t", pa.table({"k": [-1], "v": ["free"]}))
    db.load("t", put("a.csv", csv_column("$5.00")))
    assert column_of(db, "v") == ["free", "$5.00"]


# Missing values and ids


@pytest.mark.parametrize("types", [{}, {"clicked_at": "text"}])
@pytest.mark.parametrize("mark", ["nan", "NaN", "NA"])
def test_users_whose_click_time_is_missing_have_not_clicked(put, mark, types):
    put("a.csv", f"uid,grp,clicked_at\n1,A,7:18\n2,A,{mark}\n3,B,{mark}\n4,B,{mark}\n")
    assert means("a.csv", metric="count(clicked_at) > 0", types=types) == {"A": 0.5, "B": 0}


def test_nan_is_missing_among_numbers_and_leaves_integers_whole(db, put):
    db.load("t", put("a.csv", csv_column("1", "nan", "NaN")))
    assert db.read("t")["v"].type == pa.int64()
    assert column_of(db, "v") == [1, None, None]


def test_words_that_look_like_marks_stay_in_a_text_column(db, put):
    db.load("t", put("a.csv", csv_column("Nan", "NA", "None", "NAN", "nan", "<NA>")))
    assert column_of(db, "v") == ["Nan", "NA", "None", "NAN", None, None]


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}])
def test_ids_that_pandas_wrote_as_floats_are_integers(db, options):
    pd.DataFrame({"uid": [1000, None, 2**53 - 1], "x": [1, 2, 3]}).to_csv("a.csv", index=False, **options)
    db.load("t", "a.csv", bucket_by="uid")
    assert db.read("t")["uid"].type == pa.int64()
    assert column_of(db, "uid") == [1000, 2**53 - 1, None]


def test_ids_written_as_floats_meet_text_ids_and_group_labels_stay_as_written(put):
    put("a.csv", "uid,grp\n1000,0.0\nu7,0.0\n1001,1.0\nu8,1.0\n")
    put("e.csv", "uid,x\n1000.0,2\n1001.0,8\n")
    assert means("a.csv", "e.csv", control="0.0") == {"0.0": 1, "1.0": 4}


def test_ids_written_as_floats_go_into_a_text_key_as_integers(db, put):
    db.load("t", pa.table({"uid": ["u7"]}), bucket_by="uid")
    db.load("t", put("a.csv", "uid\n1000.0\n"))
    assert column_of(db, "uid") == ["1000", "u7"]


@pytest.mark.parametrize("uid", ["1.2E+15", f"{2**53}.0", "1.000"])
def test_an_id_that_may_have_lost_digits_is_refused(db, put, uid):
    with pytest.raises(InputError, match=r"line 3, column uid: .* may have lost digits"):
        db.load("t", put("a.csv", f"uid,x\n1.0,1\n{uid},2\n"), bucket_by="uid")


# JSON, long lines and output

OBJECTS = [{"id": 2**62 + n, "note": 'é "}], {' * (n % 3), "in": {"a": [n]}} for n in range(60)]
JSON_FORMS = {
    "compact array": json.dumps(OBJECTS),
    "pretty array": "\ufeff" + json.dumps(OBJECTS, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
    "pretty objects": "\n".join(json.dumps(each, indent=2) for each in OBJECTS),
    "objects back to back": "".join(map(json.dumps, OBJECTS)),
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("form", JSON_FORMS)
def test_json_loads_in_any_layout_though_the_file_is_longer_than_a_line_may_be(db, put, monkeypatch, form, pack):
    monkeypatch.setattr(json_objects, "MAX_LINE_BYTES", 500)
    db.load("t", put("data", pack(JSON_FORMS[form].encode())))
    assert [row | {"in": json.loads(row["in"])} for row in rows_of(db)] == OBJECTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"a": 1}, {"a": 2}', "cut short"),
        ('[{"a": 1}, {"a": 2', "object 2: this is not a JSON object"),
        ('[{"a": 1}, {"a": 2}, {"a": "x"}]', "object 3, column a"),
        ('{"a": 1\n{"a": 2}\n', "object 1: this is not a JSON object"),
        ("[]", "is empty"),
    ],
)
def test_a_bad_json_file_is_refused_by_its_object(db, put, text, message):
    with pytest.raises(InputError, match=message):
        db.load("t", put("a.json", text))


@pytest.mark.parametrize(
    "start", [b"", b"a,b\n" + (b"1," + b"y" * 999 + b"\n") * 1100, b'{"a": 1}\n{"a": "', b'[{"a": "'], ids=len
)
def test_a_huge_line_is_refused_without_being_held(db, put, start):
    db.load("warm", put("warm.json", '[{"a": 1}]'))  # compiling takes memory too
    put("a.gz", gzip.compress(start) + gzip.compress(b"x" * (10 << 20)) * 50)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="over 4 MB"):
            db.load("t", "a.gz")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 100 << 20


def test_csv_output_is_utf_8_in_an_ascii_locale():
    with shoal.open("h") as db:
        db.load("t", pa.table({"city": ["São Paulo"]}))
    environment = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = [sys.executable, "-m", "shoal", "sql", "SELECT city FROM t", "--home", "h", "--format", "csv"]
    assert subprocess.check_output(command, env=environment) == "city\nSão Paulo\n".encode()


# Elsewhere than in this process


def test_every_kind_of_file_can_be_read_after_pickling(ev, put):
    sources = ["ev", save_book(Data=SHEETS["plain"]), save_export(), put("a.json", '[{"uid": 1}]')]
    for each in (each for source in sources for each in open_inputs(source, ReadOptions())):
        copy = pickle.loads(pickle.dumps(each))
        assert list(copy.raw_batches(copy.columns)) == list(each.raw_batches(each.columns))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("served") / "home", "--max-body", "10MB") as server:
        yield server.connect()


def test_a_server_gets_a_folder_s_partition_columns(served, ev):
    served.load("folder", "ev", exclude="x")
    assert served.sql("SELECT * FROM folder ORDER BY uid").to_pydict() == {"uid": [1, 2], "day": [DAY_1, DAY_2]}


def test_a_server_reports_the_names_that_the_client_passed_over(served, put):
    put("logs/a.csv", "k\n1\n")
    put("logs/_b.csv", "k\n2\n")
    assert "logs/_b.csv" in served.load("hidden", "logs").guesses[0]


def test_a_server_gets_the_sheet_that_was_named(served):
    served.load("sheet", save_book(Other=[["a"], [1]], Data=SHEETS["plain"]) + "#Data")
    assert served.sql("SELECT * FROM sheet ORDER BY uid").to_pylist() == SHEET_ROWS


def test_a_server_names_a_zip_s_members_as_the_client_would(served):
    served.load("zipped", save_export())
    with zipfile.ZipFile("export.zip", "a") as archive:
        archive.writestr("new.csv", "uid,x,day\n3,30,2024-01-03\n")
    assert served.load("zipped", "export.zip").skipped[0] == "export.zip/123/2024-01-01#0.json.gz"


def test_a_server_counts_what_a_zip_s_members_inflate_to(served):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("a.csv.gz", gzip.compress(b"k\n" + b"1\n" * (6 << 20)))
    with pytest.raises(InputError, match="when inflated"):
        served.load("large", "a.zip")


def test_a_server_counts_the_zips_of_a_request_together(served):
    for name in "ab":
        with zipfile.ZipFile(f"{name}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.csv", "k\n" + f"{name * 99}\n" * 60_000)
    with pytest.raises(InputError, match="when inflated"):
        served.load("large", "*.zip")
