"""Types as text, and as the bytes of a stored schema."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shoal
from shoal.catalog.column_type import ColumnType, parse_type
from shoal.catalog.schema import decode_schema, encode_schema
from shoal.editlog import record
from shoal.types import dtypes


@given(st.text("AB(),<>:019 ", max_size=12) | st.text())
def test_any_text_comes_back_as_it_was_given(text):
    assert str(parse_type(text)) == text


def test_a_nested_type_has_its_elements():
    pair = ColumnType("STRUCT", elements=(("price", dtypes.decimal(2, 10)), ("note", ColumnType("VARCHAR", 5))))
    tags = ColumnType("ARRAY", elements=(("", pair),))
    expected = ColumnType("MAP", elements=(("", dtypes.INT), ("", tags)))
    assert parse_type("MAP<INT,ARRAY<STRUCT<price:DECIMAL(10,2),note:VARCHAR(5)>>>") == expected


@pytest.mark.parametrize(
    ("written", "stored", "declared"),
    [
        ("varchar(10) max", "STRING", "VARCHAR(10)"),
        ("char max", "STRING", "CHAR(1)"),
        ("text max", "STRING", None),
        ("jsonb replace", "STRING", "JSON"),
        ("datetimev2 max", "DATETIME", "DATETIME(0)"),
        ("datetime(6) max", "DATETIME", "DATETIME(6)"),
        ("largeint sum", "DECIMAL(38,0)", "LARGEINT"),
        ("decimal max", "DECIMAL(38,9)", None),
        ("decimal(10, 2) sum", "DECIMAL(38,2)", "DECIMAL(10,2)"),
        ("decimal(38, 2) sum", "DECIMAL(38,2)", None),
        ("int sum", "BIGINT", "INT"),
        ("bigint sum", "BIGINT", None),
        ("float sum", "DOUBLE", "FLOAT"),
    ],
)
def test_a_schema_holds_the_stored_type_and_then_the_declared_one(tmp_path, written, stored, declared):
    with shoal.open(tmp_path) as db:
        db.sql(f"create table t (k int, v {written}) aggregate key (k)")
        schema = db.catalog.snapshot().table("t").schema
    encoded = encode_schema(schema)
    key, value = record.decode(encoded)[0]
    assert key == (1, "k", "INT")
    assert value[:5] == (2, "v", stored, declared, True)
    assert decode_schema(encoded) == schema


def test_the_catalog_alone_gives_no_meaning_to_a_name(tmp_path):
    names = ["LARGEINT", "VARCHAR(10)", "DECIMAL(10, 2)", "GEO POINT"]
    with shoal.open_catalog(tmp_path) as catalog:
        table = catalog.create_table("t", {f"c{at}": name for at, name in enumerate(names)})
    assert [str(column.type) for column in table.schema.columns] == names
    assert [fields[2:] for fields in record.decode(encode_schema(table.schema))[0]] == [(name,) for name in names]


def test_keys_that_are_stored_alike_are_colocated(tmp_path):
    create = 'create table {} (k {}) distributed by hash (k) buckets 2 properties ("colocate_with" = "g")'
    with shoal.open(tmp_path) as db:
        db.sql(create.format("a", "varchar(10)"))
        db.sql(create.format("b", "string"))
        with pytest.raises(shoal.InputError, match="its key is INT and the group's is STRING"):
            db.sql(create.format("c", "int"))
