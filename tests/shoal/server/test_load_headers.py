"""Every header that Doris or StarRocks gives Stream Load is honoured, harmless, or refused by name."""

import gzip
import io
import json
import zlib
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shoal import InputError
from shoal.ingest.stream import decode
from shoal.server.http.stream_load_headers import HARMLESS, REFUSED, read_headers

# Each with a value that asks for something, and the headers that it needs beside it.
HONOURED = {
    **{name: {name: "x"} for name in "label comment columns where json_root hidden_columns task_key".split()},
    **{name: {name: "x"} for name in "partitions temporary_partitions function_column.sequence_col".split()},
    **{name: {name: "x"} for name in "column_separator line_delimiter row_delimiter enclose escape".split()},
    **{name: {name: "x"} for name in "compute_group cloud_cluster warehouse priority".split()},
    **{name: {name: "true"} for name in "negative strip_outer_array num_as_string read_json_by_line".split()},
    **{name: {name: "true"} for name in "trim_double_quotes trim_space empty_field_as_null two_phase_commit".split()},
    **{name: {name: "1"} for name in "max_filter_ratio timeout skip_lines skip_header".split()},
    **{name: {name: "+03:00"} for name in ("timezone", "time_zone")},
    **{name: {name: "gzip"} for name in ("compress_type", "compression", "content-encoding")},
    **{name: {name: "true"} for name in ("partial_columns", "partial_update")},
    "unique_key_update_mode": {"unique_key_update_mode": "UPDATE_FIXED_COLUMNS"},
    "partial_update_new_key_behavior": {"partial_columns": "true", "partial_update_new_key_behavior": "ERROR"},
    "format": {"format": "json"},
    "strict_mode": {"strict_mode": "false"},
    "jsonpaths": {"jsonpaths": '["$.a"]'},
    "merge_type": {"merge_type": "delete"},
    "delete": {"merge_type": "merge", "delete": "k = 1"},
}
OF_DORIS = """
    label format columns where column_separator line_delimiter enclose escape max_filter_ratio timeout partitions
    temporary_partitions negative strict_mode timezone time_zone exec_mem_limit jsonpaths json_root strip_outer_array
    num_as_string fuzzy_parse read_json_by_line merge_type delete function_column.sequence_col compress_type
    send_batch_parallelism load_to_single_tablet hidden_columns trim_double_quotes skip_lines enable_text_validate_utf8
    comment enable_profile partial_columns unique_key_update_mode partial_update_new_key_behavior sql two_phase_commit
    txn_id txn_operation memtable_on_sink_node load_stream_per_node wal_id auth_code group_commit cloud_cluster
    empty_field_as_null compute_group skip_record_to_audit_log_table
""".split()
OF_STARROCKS = """
    txn_op row_delimiter skip_header trim_space idle_transaction_timeout load_mem_limit ignore_json_size partial_update
    transmission_compression_type load_dop enable_replicated_storage merge_condition log_rejected_record_num
    partial_update_mode channel_id compression enable_merge_commit merge_commit_async merge_commit_interval_ms
    merge_commit_parallel warehouse
""".split()
PLAIN = {"label": "plain"}


@pytest.fixture
def client(client):
    client.sql("CREATE TABLE t (k INT, s STRING, n INT) UNIQUE KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 1")
    return client


def loaded(client, body, table="t", **headers):
    assert client.load(table, body, **headers)["Message"] == "OK"
    return client.sql(f"SELECT * FROM {table} ORDER BY 1")


def test_each_header_is_of_exactly_one_kind():
    for name in OF_DORIS + OF_STARROCKS:
        assert [name in HONOURED, name in HARMLESS, name in REFUSED].count(True) == 1, name
    for name, headers in HONOURED.items():
        assert read_headers(PLAIN | headers) != read_headers(PLAIN), name
    for name, (neutral, _) in REFUSED.items():
        assert read_headers(PLAIN | {name: neutral.upper()}) == read_headers(PLAIN)
        with pytest.raises(InputError, match=f"header {name}.* is not supported"):
            read_headers({name: "false" if neutral == "true" else "true"})


def test_harmless_headers_change_nothing(client):
    assert loaded(client, "1\ta\t2", **dict.fromkeys(HARMLESS, "true")) == [(1, "a", 2)]


@pytest.mark.parametrize(
    ("body", "headers", "row"),
    [
        ("k\n\n\n1\ta\t2", {"skip_header": 1, "row_delimiter": "\\n\\n\\n"}, (1, "a", 2)),
        (" 1 , a b , \\N ", {"trim_space": "true", "column_separator": ","}, (1, "a b", None)),
        ("1\t\t2", {"empty_field_as_null": "true"}, (1, None, 2)),
        ("1~|~|2", {"column_separator": "~|", "enclose": "~"}, (1, "", 2)),
        (zlib.compress(b"1\ta\t2"), {"compress_type": "deflate"}, (1, "a", 2)),
        (gzip.compress(b'{"k": 1}'), {"compression": "GZIP", "format": "json"}, (1, None, None)),
        ('{"k": 1, "s": 1.50, "n": 2}', {"format": "json", "num_as_string": "true"}, (1, "1.50", 2)),
        (
            '{"in": {"k": 1, "s": 0.10000000000000000001}}',
            {"format": "json", "num_as_string": "true", "json_root": "$.in"},
            (1, "0.10000000000000000001", None),
        ),
        ('{"a": 1, "b": "x"}', {"format": "json", "jsonpaths": '["$.a", "$.b"]'}, (1, "x", None)),
        ("1\ta", {"columns": "k,\\n  x,\\n  s = concat(x, '\\n')"}, (1, "a\n", None)),
    ],
    ids=range(10),
)
def test_a_header_is_honoured(client, body, headers, row):
    assert loaded(client, body, **headers) == [row]


@pytest.mark.parametrize("block_bytes", [1, 5, 1000])
def test_json_lines_may_end_in_any_delimiter(monkeypatch, block_bytes):
    rows = [{"x": str(at), "y": "a|\nb"} for at in range(7)]
    body = "||".join(json.dumps(row, indent=1) for row in rows).encode()
    monkeypatch.setattr(decode, "_BLOCK_BYTES", block_bytes)
    spec = read_headers({"format": "json", "read_json_by_line": "true", "line_delimiter": "||"}).spec
    blocks = decode.read_json(decode.Body(io.BytesIO(body), None, decode.BodyLimits(9999, 0)), spec, ["x", "y"], set())
    assert [row for read in blocks for row in pa.table(read().fields).to_pylist()] == rows


def test_the_operations_of_starrocks_delete(client):
    loaded(client, "".join(f"{k}\ta\t0\n" for k in range(1, 7)))
    loaded(client, "1\t\\N\t\\N\t1\n2\tb\t0\t0", columns="k, s, n, __op")
    loaded(client, "3", columns="k, __op = 'delete'")
    loaded(client, '{"k": 4, "__op": 1}{"k": 5, "s": "b", "__op": "u"}', format="json")
    rows = loaded(client, "6\td\n7\tc", columns="k, __op", merge_type="MERGE", delete="__op = 'd'")
    assert rows == [(2, "b", 0), (5, "b", None), (7, None, None)]
    assert "0, 1, upsert or delete" in client.load("t", "2\td", columns="k, __op")["Message"]
    client.sql("CREATE TABLE log (k INT) DUPLICATE KEY(k)")
    assert "needs a UNIQUE KEY table" in client.load("log", "2\t1", columns="k, __op")["Message"]
    assert loaded(client, "2", "log", hidden_columns="__DORIS_DELETE_SIGN__") == [(2,)]


def test_a_negative_load_takes_its_rows_away(client):
    client.sql("CREATE TABLE sums (k INT, n TINYINT SUM, x DECIMAL(9, 2) SUM) AGGREGATE KEY(k)")
    loaded(client, "1\t5\t1.25\n1\t-128\t2.50", "sums")
    assert loaded(client, "1\t-128\t2.50", "sums", negative="true") == [(1, 5, Decimal("1.25"))]
    assert "all SUM" in client.load("t", "1\ta\t2", negative="true")["Message"]


@pytest.mark.parametrize("is_int96", [False, True])
def test_moments_are_brought_to_the_time_zone(client, is_int96):
    zone, moments = "America/New_York", [datetime(year, 7, 1, 12, tzinfo=UTC) for year in (1969, 2024, 2100)]
    naive = [each.replace(tzinfo=None) for each in moments]
    local = [each.astimezone(ZoneInfo(zone)).replace(tzinfo=None) for each in moments]
    rows = pa.table({"zoned": moments, "plain": naive, "listed": [[each] for each in moments]})
    pq.write_table(rows, body := io.BytesIO(), use_deprecated_int96_timestamps=is_int96)
    client.sql("CREATE TABLE times (zoned DATETIME, plain DATETIME, listed ARRAY<DATETIME>)")
    loaded(client, body.getvalue(), "times", format="parquet", timezone=zone)
    found = client.sql("SELECT zoned, plain, listed[1] FROM times ORDER BY 1")
    assert found == list(zip(local, local if is_int96 else naive, local, strict=True))


def test_a_default_of_now_is_in_the_time_zone(client):
    client.sql("CREATE TABLE stamped (k INT, at DATETIME DEFAULT CURRENT_TIMESTAMP)")
    loaded(client, "1", "stamped", columns="k", timezone="-09:00")
    rows = loaded(client, '{"k": 2}{"k": 3, "at": null}', "stamped", format="json", time_zone="+09:00")
    assert round((rows[1][1] - rows[0][1]) / timedelta(hours=1)) == 18


NESTED = {"a": [1, None], "m": {"x": 2}, "r": {"p": 3, "q": "é"}, "j": {"z": [1.5]}}


@pytest.mark.parametrize("kind", ["csv", "json", "digits", "parquet"])
def test_nested_values_load_in_every_format(client, kind):
    client.sql("CREATE TABLE deep (a ARRAY<INT>, m MAP<STRING, INT>, r STRUCT<p: INT, q: STRING>, j JSON)")
    typed = {name: [value] for name, value in NESTED.items()}
    typed |= {"m": pa.array([NESTED["m"]], pa.map_(pa.string(), pa.int32())), "j": [json.dumps(NESTED["j"])]}
    pq.write_table(pa.table(typed), parquet := io.BytesIO())
    body, headers = {
        "csv": ("\t".join(json.dumps(each, ensure_ascii=False) for each in NESTED.values()), {}),
        "json": (json.dumps(NESTED), {"format": "json"}),
        "digits": (json.dumps(NESTED | {"j": json.dumps(NESTED["j"])}), {"format": "json", "num_as_string": "true"}),
        "parquet": (parquet.getvalue(), {"format": "parquet"}),
    }[kind]
    [row] = loaded(client, body, "deep", **headers)
    assert list(map(json.loads, row)) == list(NESTED.values())
    assert "does not fit JSON" in client.load("deep", "{bad", columns="j")["Message"]


def described(client, table):
    reply = client.get(f"/api/{client.database}/{table}/_schema").json()
    return [each["type"] for each in reply["data"]["properties"]]


def test_the_schema_has_the_names_of_types_that_connectors_know(client):
    types = {
        "DECIMAL(9, 2)": "DECIMAL32",
        "DECIMAL(10, 2)": "DECIMAL64",
        "LARGEINT": "DECIMAL128I",
        "DATETIME(3)": "DATETIMEV2",
        "JSON": "JSONB",
        "IPV6": "STRING",
        "ARRAY<INT>": "ARRAY",
        "MAP<INT, INT>": "MAP",
        "STRUCT<a: INT>": "STRUCT",
    }
    client.sql(f"CREATE TABLE kinds ({', '.join(f'c{at} {each}' for at, each in enumerate(types))})")
    assert described(client, "kinds") == list(types.values())


def test_a_sketch_is_loaded_by_an_expression(client):
    client.sql("CREATE TABLE seen (k INT, h HLL HLL_UNION) AGGREGATE KEY(k)")
    assert described(client, "seen") == ["INT", "HLL"]
    loaded(client, "1\ta\n1\tb\n1\ta", "seen", columns="k, id, h = hll_hash(id)")
    assert client.sql("SELECT hll_union_agg(h) FROM seen") == [(2,)]
