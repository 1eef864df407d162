"""Results as the text that a MySQL client gets, which is also how Doris's own cases record them."""

import json

import pytest

from shoal.types.mysql_text import mysql_text


def as_text(result):
    columns = [mysql_text(column.combine_chunks()).to_pylist() for column in result.columns]
    return list(zip(*columns, strict=True))


def test_values_are_spelled_as_in_mysql(db):
    spellings = {
        "NULL": None,
        "1 = 1": "1",
        "1 = 2": "0",
        "7 / 2": "3.5",
        "18 / 2": "9",
        "1e10": "10000000000",
        "12345678901.5e0": "12345678901.5",
        "1e16": "1e+16",
        "1.10 * 1.5": "1.650",
        "cast(1 as decimal(38, 9)) / 1000000000": "0.0000000010000",
        "cast('-12345678901234567890123' as largeint)": "-12345678901234567890123",
        "date '2024-01-31'": "2024-01-31",
        "cast('2024-01-02' as datetime)": "2024-01-02 00:00:00",
        "cast('2024-01-02 03:04:05.679' as datetime(3))": "2024-01-02 03:04:05.679",
        "[1, NULL]": "[1, null]",
        "array('é')": '["é"]',
    }
    [row] = as_text(db.sql(f"SELECT {', '.join(spellings)}"))
    assert dict(zip(spellings, row, strict=True)) == spellings


@pytest.mark.parametrize("name", ["aggregate_key", "colocate_join_list_partitions", "sync_mv_count_distinct"])
def test_cases_from_doris(db, stays_sound, public_data, name):
    case = json.loads((public_data.parent / "doris-cases" / f"{name}.json").read_text())
    for step in case["steps"]:
        found = as_text(db.sql(step["sql"]))
        if "expect" not in step:
            continue
        expected = list(map(tuple, step["expect"]))
        if not step.get("ordered"):
            found.sort(key=repr)
            expected.sort(key=repr)
        assert found == expected, step["sql"]
