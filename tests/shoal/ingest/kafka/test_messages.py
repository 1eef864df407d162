"""What messages become: formats, mappings, and Debezium's events."""

import base64
import json
import random
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

import shoal
from shoal.ingest.sources import split_kernels
from shoal.ingest.stream import messages
from shoal.ingest.stream.blocks import JsonReader, binary_array
from shoal.ingest.stream.spec import StreamSpec

_ALL = "SELECT * FROM t ORDER BY 1"
_KEPT = "SELECT kafka_offset, reason FROM shoal_rejected_messages ORDER BY 1"


@pytest.fixture(autouse=True)
def table(db):
    db.sql("CREATE TABLE t (k INT, s STRING, n INT DEFAULT '7') UNIQUE KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 2")


@pytest.mark.parametrize(
    ("clauses", "given", "sent", "expected"),
    [
        ("", {}, ['{\n "K": 1,\n "s": "a"\n}', '{"k": 2}{"k": 3}'], [(1, "a", 7), (2, None, 7), (3, None, 7)]),
        ("", {}, [{"k": 1, "s": {"a": [1]}, "n": None}], [(1, '{"a":[1]}', None)]),
        ("", {"strip_outer_array": "true"}, [[{"k": 1}, {"k": 2}], []], [(1, None, 7), (2, None, 7)]),
        ("", {"json_root": "$.row"}, [{"row": {"k": 1, "n": 2}}], [(1, None, 2)]),
        ("COLUMNS(k, s)", {"jsonpaths": '["$.id", "$.a.b"]'}, [{"id": 1, "a": {"b": "x"}}], [(1, "x", 7)]),
        ("", {"format": "csv"}, ["1\ta\t2\n2\t\\N\t3\n", "3\tc\t4"], [(1, "a", 2), (2, None, 3), (3, "c", 4)]),
        ("COLUMNS TERMINATED BY ','", {"format": "csv", "enclose": '"'}, ['1,"a,\nb",2'], [(1, "a,\nb", 2)]),
        ("COLUMNS(k, kind), PRECEDING FILTER kind = 'ad'", {}, [{"k": "x"}, {"k": 1, "kind": "ad"}], [(1, None, 7)]),
        ("WITH MERGE COLUMNS(k, op), DELETE ON op = 1", {}, [{"k": 1}, {"k": 2}, {"k": 1, "op": 1}], [(2, None, 7)]),
        ("COLUMNS(k, s)", {"partial_columns": "true"}, [{"k": 1, "s": "a", "n": 1}], [(1, "a", 7)]),
        (
            "",
            {"unique_key_update_mode": "UPDATE_FLEXIBLE_COLUMNS"},
            [{"k": 1, "s": "a"}, {"k": 1, "n": 2}, {"k": 2, "s": "b"}, {"k": 2, "__DORIS_DELETE_SIGN__": 1}, {"k": 2}],
            [(1, "a", 2), (2, None, 7)],
        ),
    ],
)
def test_formats_and_mappings(db, topic, rows, clauses, given, sent, expected):
    topic.send(*sent)
    topic.create(clauses, **given)
    db.consume()
    assert rows(_ALL) == expected


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ({"format": "csv", "enclose": '"'}, ["1\ta\t1", '2\t"open\t2', '3\t"c"\t3']),
        ({"format": "csv"}, ["1\ta\t1", "2\tb\t2\n4\tb\tx", "3\tc\t3"]),
        ({}, [{"k": 1}, '{"k": 2, "s": "open', {"k": 3}]),
        ({"strip_outer_array": "true"}, [[{"k": 1}], '[{"k": 2}, {"k": 4}', [{"k": 3}]]),
        ({"strip_outer_array": "true"}, [[{"k": 1}], [{"k": 2}, {"k": "x"}], [{"k": 3}]]),
    ],
)
def test_a_bad_message_loads_none_of_its_rows_and_spoils_no_other(db, topic, rows, given, sent):
    topic.send(*sent)
    topic.create(max_error_number=1, **given)
    db.consume()
    assert rows("SELECT k FROM t ORDER BY 1") == [(1,), (3,)]
    assert [offset for offset, _ in rows(_KEPT)] == [1]


def event(op, before=None, after=None, fields=None):
    payload = {"before": before, "after": after, "source": {"db": "shop"}, "op": op, "ts_ms": 1}
    if fields is None:
        return payload
    return {
        "schema": {"fields": [{"field": each, "fields": fields} for each in ("before", "after")]},
        "payload": payload,
    }


def test_debezium_inserts_updates_and_deletes(db, topic, rows):
    one, two, three = ({"k": key, "s": "a", "n": key} for key in (1, 2, 3))
    topic.send(event("r", None, one), event("c", None, two), event("c", None, three), event("u", None, one | {"n": 10}))
    topic.send(event("d", {"k": 2, "s": None, "n": None}), None, event("u", three, three | {"k": 4}))
    topic.send(event("t"), {"k": 5}, event("u", None, one | {"s": "__debezium_unavailable_value"}))
    topic.create(envelope="debezium", max_error_number=3)
    db.consume()
    assert rows(_ALL) == [(1, "a", 10), (4, "a", 3)]
    assert [(offset, reason.split()[1]) for offset, reason in rows(_KEPT)] == [(7, "says"), (8, "is"), (9, "value")]


def test_debezium_keeps_a_value_that_is_unavailable_in_a_flexible_update(db, topic, rows):
    row = {"k": 1, "s": "long", "n": 1}
    topic.send(event("c", None, row), event("u", None, row | {"s": "__debezium_unavailable_value", "n": 2}))
    topic.create(envelope="debezium", unique_key_update_mode="UPDATE_FLEXIBLE_COLUMNS")
    db.consume()
    assert rows(_ALL) == [(1, "long", 2)]


def test_debezium_times_and_decimals_are_read_by_their_schema_and_never_guessed(db, topic, rows):
    columns = "k BIGINT, d DATE, ms DATETIME(3), us DATETIME(6), price DECIMAL(10, 2)"
    db.sql(f"CREATE TABLE typed ({columns}) UNIQUE KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 1")
    fields = [
        {"field": "k"},
        {"field": "d", "name": "io.debezium.time.Date"},
        {"field": "ms", "name": "io.debezium.time.Timestamp"},
        {"field": "us", "name": "io.debezium.time.MicroTimestamp"},
        {"field": "price", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}},
    ]
    price = base64.b64encode((-1999).to_bytes(2, signed=True)).decode()
    row = {"k": 2**62 + 1, "d": 20_000, "ms": 1_700_000_000_123, "us": 1_700_000_000_123_456, "price": price}
    topic.send(
        event("c", None, row, fields), event("c", None, {"k": 1, "d": 20_000}), event("c", None, {"k": 2, "ms": 5})
    )
    topic.create(table="typed", envelope="debezium", max_error_number=1)
    db.consume()
    times = datetime(2023, 11, 14, 22, 13, 20, 123_000), datetime(2023, 11, 14, 22, 13, 20, 123_456)
    assert rows("SELECT * FROM typed ORDER BY 1") == [
        (1, date(2024, 10, 4), None, None, None),
        (2**62 + 1, date(2024, 10, 4), *times, Decimal("-19.99")),
    ]
    assert "no known unit" in rows(_KEPT)[0][1]


_VALUES = [
    *"0 -0 7 -12 01 1.0 1.50 -0.0 0.10 0.0001 0.00001 0.0000001 1e3 1E-2 1. .5 -".split(),
    *"123456789012345 1234567890123456".split(),
    *"12345678901.250 0.1234567890123456789 100000.000 true false null tru NaN nul [1] {} +1".split(),
    *(json.dumps(each) for each in ("", "a", "é😀", 'q"\\/\b\n', "\0", "\ud800", "\udc00x", "\u07ff\u0800\uffff")),
    *('"é😀"', '"\t"', '"\\x"', '"\\u12"', '"open'),
]


@pytest.mark.parametrize("keeps_digits", [False, True])
def test_flat_objects_are_read_as_duckdb_reads_them(keeps_digits):
    rng = random.Random(1)
    reader = JsonReader(StreamSpec(format="json", keeps_digits=keeps_digits), ["k", "s"], {"k", "s"})
    documents, blocks = [], []
    for _ in range(6000):
        keys = rng.choices(['"k"', '"K"', '"s"', '"other"', '"\\u006b"', '""'], k=rng.randint(0, 3))
        values = [*_VALUES, f"{rng.uniform(-10, 10) * 10 ** rng.randint(-5, 9):.{rng.randint(1, 9)}f}"]
        pairs = (f"{key}{rng.choice([':', ' : '])}{rng.choice([rng.choice(values), values[-1]])}" for key in keys)
        text = "{" + rng.choice([",", " ,\n"]).join(pairs) + rng.choice(["}"] * 9 + ["} ", ",}", "", "}x"])
        if (block := reader.flat_block(pa.array([text.encode()]))) is not None:
            documents.append(text.encode())
            blocks.append(block)
    content, ends, _ = split_kernels.cut_json_messages(*messages._text(pa.array(documents)), 0, keeps_digits, 1)
    expected = reader.any_block(binary_array(content, ends))
    assert expected.row_count == len(documents) > 800
    for name in ("k", "s"):
        found = [each.fields[name][0].as_py() if name in each.fields else None for each in blocks]
        assert list(zip(documents, found, strict=True)) == list(
            zip(documents, expected.fields[name].to_pylist(), strict=True)
        )
        assert [name not in each.fields for each in blocks] == expected.is_absent[name].to_pylist()


def test_debezium_follows_a_derived_key_and_leaves_nested_numbers_alone(db, topic, rows):
    db.sql("CREATE TABLE u (k INT, n BIGINT, j JSON, at DATETIME) UNIQUE KEY(k)")
    fields = [{"field": "n", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "0"}}]
    row = {"id": 1, "n": "1234", "j": {"x": [1.5]}, "at": 86_400_000}
    topic.send(event("c", None, row, fields), event("u", row, row | {"id": 2}, fields), "null")
    topic.send({"schema": None, "payload": None}, event("d", {"n": 1}))
    mapping = "COLUMNS (id, n, j, `at`, k = id, `at` = from_unixtime(`at` / 1000))"
    topic.create(mapping, table="u", envelope="debezium", max_error_number=1)
    db.consume()
    assert rows("SELECT * FROM u") == [(2, -2_658_824, '{"x":[1.5]}', datetime(1970, 1, 2))]
    assert [(offset, "without giving all" in reason) for offset, reason in rows(_KEPT)] == [(4, True)]


@pytest.mark.parametrize(
    ("clauses", "properties", "cause"),
    [("WHERE n > 0", "", "filter"), ("", "PROPERTIES ('function_column.sequence_col' = 'n')", "sequence")],
)
def test_debezium_is_refused_where_a_deletion_could_be_lost(db, topic, clauses, properties, cause):
    db.sql(f"CREATE TABLE u (k INT, n INT) UNIQUE KEY(k) {properties}")
    with pytest.raises(shoal.InputError, match=cause):
        topic.create(clauses, table="u", envelope="debezium")


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("csv", b"\xef\xbb\xbf1\ta\t2"),
        ("json", b'\0\0\0\0{{"k": 1, "s": "a", "n": 2}'),
        ("json", '\ufeff{"k": 1, "s": "a", "n": 2}'),
    ],
)
def test_what_a_serializer_puts_before_a_message_is_passed_over(db, topic, rows, kind, message):
    topic.send(message)
    topic.create(format=kind)
    db.consume()
    assert rows(_ALL) == [(1, "a", 2)]


def test_a_deletion_of_debeziums_needs_only_its_key_to_fit(db, topic, rows):
    topic.send(event("c", None, {"k": 1, "n": 1}), event("d", {"k": 1, "n": 10**30}))
    topic.create(envelope="debezium")
    assert (db.consume(), rows(_ALL)) == (2, [])


def test_debezium_follows_a_key_that_was_null_or_has_a_default(db, topic, rows):
    db.sql(
        "CREATE TABLE u (k INT, region VARCHAR(9), shard INT NOT NULL DEFAULT 7, j JSON) UNIQUE KEY(k, region, shard)"
    )
    one, two = {"k": 1, "region": None, "j": {"x": 1234567890123456789}}, {"k": 2, "region": "eu"}
    topic.send(event("c", None, one), event("u", one, one | {"region": "us"}), event("c", None, two), event("d", two))
    topic.create(table="u", envelope="debezium")
    db.consume()
    assert rows("SELECT * FROM u") == [(1, "us", 7, '{"x":1234567890123456789}')]


def test_debezium_deletes_by_a_field_that_also_names_a_derived_value(db, topic, rows):
    topic.send(event("c", None, {"n": 1, "other": 2}), event("d", {"n": 1, "other": 2}))
    topic.create("COLUMNS (n, other, n = other, k = n)", envelope="debezium")
    db.consume()
    assert (rows(_ALL), topic.shown()["State"] == "PAUSED") == ([], False)
