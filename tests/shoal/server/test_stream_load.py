"""Stream Load, as Doris's clients send it."""

import bz2
import csv
import gzip
import io
import json
import random
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydoris.doris_client import DorisClient

from shoal.ingest.stream import decode
from shoal.server.http.stream_load_headers import read_headers

EVERY_ROW = "SELECT * FROM t ORDER BY k, s"
TWO = [(1, "a", date(2024, 1, 2)), (2, None, None)]
CSV = "1\ta\t2024-01-02\n2\t\\N\t\\N"
DOCUMENTS = [{"k": 1, "s": "a", "d": "2024-01-02"}, {"K": 2, "s": None}]
LINES = "\n".join(map(json.dumps, DOCUMENTS))
ARROW = pa.table({"d": [date(2024, 1, 2), None], "k": [1, 2], "s": ["a", None]})


@pytest.fixture
def client(client):
    client.sql("CREATE TABLE t (k INT NOT NULL, s VARCHAR(8), d DATE) DISTRIBUTED BY HASH(k) BUCKETS 2")
    return client


def written(write):
    write(sink := io.BytesIO())
    return sink.getvalue()


def as_arrow(sink):
    with pa.ipc.new_stream(sink, ARROW.schema) as writer:
        writer.write_table(ARROW)


BODIES = {
    "csv": (CSV, {}),
    "windows": ("\ufeff" + CSV.replace("\n", "\r\n\r\n") + "\r\n", {}),
    "separators": (
        CSV.replace("\t", "\1\2").replace("\n", "||"),
        {"column_separator": "\\x01\\x02", "line_delimiter": "||"},
    ),
    "names": ("d,K,s\n2024-01-02,1,a\n,2,\\N", {"format": "csv_with_names", "column_separator": ","}),
    "title": ("Report\nk\ts\td\n" + CSV, {"skip_lines": 2}),
    "quotes": ('"1"\t"a"\t"2024-01-02"\n2\t\\N\t\\N', {"trim_double_quotes": "true"}),
    "gzip": (gzip.compress(CSV.encode()), {"compress_type": "gz", "Content-Encoding": "gzip"}),
    "bz2": (bz2.compress(CSV.encode()), {"compress_type": "bz2"}),
    "lines": (LINES, {"format": "json", "read_json_by_line": "true", "column_separator": ","}),
    "array": (json.dumps(DOCUMENTS, indent=1), {"format": "json", "strip_outer_array": "true"}),
    "root": (json.dumps({"data": DOCUMENTS}), {"format": "json", "strip_outer_array": "true", "json_root": "$.data"}),
    "paths": (
        '{"a": {"id": 1}, "n": ["a"], "t": "2024-01-02"}\n{"a": {"id": 2}}',
        {"format": "json", "read_json_by_line": "true", "jsonpaths": '["$.t", "$.a.id", "$.n[0]"]', "columns": "d,k,s"},
    ),
    "derived": (
        "x\t0\tA\t1704153600\nx\t1\t\\N\t\\N\nx\t7\tB\t0",
        {"columns": "junk, n, `s`, t, k = n + 1, s = lower(s), d = from_unixtime(t)", "where": "k < 5"},
    ),
    "parquet": (written(lambda sink: pq.write_table(ARROW, sink)), {"format": "parquet"}),
    "arrow": (written(as_arrow), {"format": "arrow"}),
}


@pytest.mark.parametrize("name", BODIES)
def test_every_form_of_body_gives_the_same_rows(client, name):
    reply = client.load("t", BODIES[name][0], **BODIES[name][1])
    assert (reply["Status"], reply["Message"], reply["NumberLoadedRows"]) == ("Success", "OK", 2)
    assert reply["NumberUnselectedRows"] == (name == "derived") and client.sql(EVERY_ROW) == TWO


def test_the_cases_of_doris_pass_over_the_wire(client_of, server, public_data):
    cases = sorted((public_data.parent / "doris-cases").glob("*.json"))
    assert len(cases) >= 4
    for case in cases:
        connection = (client := client_of(server)).mysql(conv={})
        for step in json.loads(case.read_text())["steps"]:
            if load := step.get("stream_load"):
                reply = client.load(load["table"], load["body"], **load["headers"])
                assert reply | step["expect_reply"] == reply
                continue
            (cursor := connection.cursor()).execute(step["sql"])
            found, arrange = list(map(list, cursor.fetchall())), (lambda rows: sorted(rows, key=str))
            assert "expect" not in step or (
                found == step["expect"] if step.get("ordered") else arrange(found) == arrange(step["expect"])
            ), step["sql"]
        connection.close()


def test_curl_follows_a_redirect_that_has_no_password(client, program, write):
    command = [
        program("curl", "curl"),
        "-sS",
        "--noproxy",
        "*",
        "-u",
        ":".join(client.login),
        "-H",
        "Expect:100-continue",
    ]
    command += ["-T", write("rows.csv", CSV), f"{client.url}/api/{client.database}/t/_stream_load"]
    first = subprocess.run([*command, "-i"], capture_output=True, text=True).stdout
    assert first.startswith("HTTP/1.1 307") and client.login[1] not in first and client.sql(EVERY_ROW) == []
    for more in ([], ["-H", "Transfer-Encoding: chunked"]):
        reply = json.loads(subprocess.run([*command, "--location-trusted", *more], capture_output=True).stdout)
        assert reply["Status"] == "Success"
    assert list(reply)[:6] == ["TxnId", "Label", "Comment", "TwoPhaseCommit", "Status", "Message"]
    assert client.sql(EVERY_ROW) == sorted(TWO * 2, key=str)


def test_pydoris(client):
    doris = DorisClient("127.0.0.1", str(client.server.http_port), *client.login)
    doris._session.trust_env = False
    assert doris.write(client.database, "t", CSV.replace("\t", ","))
    doris.options.set_json_format().set_label("once")
    assert doris.write(client.database, "t", iter([LINES[:9].encode(), LINES[9:].encode()]))
    assert not doris.write(client.database, "t", LINES)
    assert client.sql(EVERY_ROW) == sorted(TWO * 2, key=str)


def test_bad_rows_fail_a_load_unless_they_are_allowed(client):
    body = b"1\tok\t\\N\n2\tshort\n\\N\tnull\t\\N\n4\tok\tnever\n5\tfar too long\t\\N\n6\t\xff\t\\N\n"
    reply = client.load("t", body, label="bad", max_filter_ratio=0.8)
    assert (reply["Status"], reply["NumberFilteredRows"], reply["NumberTotalRows"]) == ("Fail", 5, 6)
    assert "[DATA_QUALITY_ERROR]too many filtered rows" in reply["Message"] and client.sql(EVERY_ROW) == []
    log = client.get(reply["ErrorURL"].removeprefix(client.url)).text
    assert len(log.splitlines()) == 5 and all(each in log for each in ("2 fields, not 3", "never", "not UTF-8"))
    reply = client.load("t", body, label="bad", max_filter_ratio=0.5, strict_mode="false")
    assert (reply["Status"], reply["NumberFilteredRows"]) == ("Success", 3)
    assert client.sql(EVERY_ROW) == [(1, "ok", None), (4, "ok", None), (5, "far too ", None)]


@pytest.mark.parametrize(
    ("body", "headers", "wanted"),
    [
        (CSV, {"format": "orc"}, "orc is not supported"),
        (CSV, {"partial_columns": "true"}, "needs a UNIQUE KEY table"),
        (CSV, {"label": "a b"}, "label"),
        (CSV, {"merge_type": "DELETE"}, "UNIQUE KEY"),
        (CSV, {"columns": "k, s, d, ss = 1"}, "derives ss"),
        (CSV, {"columns": "k, s, d, s = (SELECT content FROM read_text('x'))"}, "SELECT|subquery"),
        (CSV, {"where": "getenv('HOME') = ''"}, "getenv"),
        (CSV, {"columns": "k, s, d,,"}, "Expected"),
        (CSV, {"compress_type": "gz"}, "cannot be read"),
        (gzip.compress(CSV.encode() * 99)[:-12], {"compress_type": "gz"}, "cannot be read"),
        ("k\ts\td\r" + CSV.replace("\n", "\r"), {"format": "csv_with_names"}, "line_delimiter"),
        ("1\ta\t01/02/24", {}, "does not fit DATE"),
        (CSV, {"format": "parquet"}, "cannot be read"),
        (CSV.replace("\t", ","), {}, "check column_separator"),
        (json.dumps(DOCUMENTS), {"format": "json"}, "strip_outer_array"),
        (json.dumps(DOCUMENTS)[:-1], {"format": "json", "strip_outer_array": "true"}, "not closed"),
        ('{"k": ' + "[" * 100_000, {"format": "json"}, "not valid JSON"),
        (gzip.compress(b"\n" * 70_000_000), {"compress_type": "gz"}, "larger than 60"),
        (gzip.compress(b"x" * 50_000_000), {"compress_type": "gz"}, "longer than 32 MB"),
    ],
    ids=range(19),
)
def test_a_refusal_names_its_cause_and_stores_nothing(client, body, headers, wanted):
    reply = client.load("t", body, **headers)
    assert reply["Status"] == "Fail" and re.search(wanted, reply["Message"]), reply
    assert {"Label", "TxnId"} <= reply.keys() and client.sql(EVERY_ROW) == []


def test_json_keeps_digits_and_takes_defaults(client):
    client.sql("CREATE TABLE j (id BIGINT, x DECIMAL(30, 10), n INT DEFAULT '5', doc STRING, at DATETIME, yes BOOLEAN)")
    body = '{"id": 9007199254740993, "x": 12345678901234567890.0123456789, "doc": {"a": [1]}, "yes": true}'
    assert (
        client.load("j", body + '{"id": 1, "n": null, "at": "2024-01-02T03:04:05Z"}', format="json", timezone="+01:00")[
            "Message"
        ]
        == "OK"
    )
    assert client.sql("SELECT * FROM j ORDER BY id") == [
        (1, None, None, None, datetime(2024, 1, 2, 4, 4, 5), None),
        (9007199254740993, Decimal("12345678901234567890.0123456789"), 5, '{"a":[1]}', None, 1),
    ]


def test_merge_types_and_sequences(client):
    client.sql("CREATE TABLE u (k INT, v INT) UNIQUE KEY(k) PROPERTIES ('function_column.sequence_type' = 'INT')")
    for body, headers in [
        ("1\t1\t5\n2\t2\t5\n3\t3\t5\n4\t4\t5\n5\t5\t5", {}),
        ("1\t9\t4\n2\t0\t6\n3\t7\t6", {"merge_type": "MERGE", "delete": "v = 0"}),
        ("4\t0\t6", {"merge_type": "DELETE"}),
    ]:
        assert (
            client.load("u", body, columns="k,v,n", **headers, **{"function_column.sequence_col": "n"})["Message"]
            == "OK"
        )
    reply = client.load("u", "5\t0\t1\t6", hidden_columns="__DORIS_DELETE_SIGN__,__DORIS_SEQUENCE_COL__")
    assert reply["Message"] == "OK" and client.sql("SELECT * FROM u ORDER BY k") == [(1, 1), (3, 7)]


def test_rows_outside_the_named_partitions_are_filtered(client):
    client.sql(
        "CREATE TABLE p (k INT) PARTITION BY RANGE(k) (PARTITION a VALUES LESS THAN (5), PARTITION b "
        "VALUES LESS THAN (9))"
    )
    assert client.load("p", "1\n6\n20", max_filter_ratio=1)["NumberFilteredRows"] == 1
    assert client.load("p", "2\n7", max_filter_ratio=1, partitions="b")["NumberFilteredRows"] == 1
    assert client.sql("SELECT k FROM p ORDER BY k") == [(1,), (6,), (7,)]


def test_two_phases_in_the_words_that_connectors_match(client):
    def state(label):
        return client.get(f"/api/{client.database}/get_load_state?label={label}").json()["data"]

    prefix, first = "errCode = 2, detailMessage = ", client.load("t", CSV, label="a", two_phase_commit="true")
    number, clash = first["TxnId"], client.load("t", b"", label="a", two_phase_commit="true")
    assert (first["TwoPhaseCommit"], state("a"), state("b"), client.sql(EVERY_ROW)) == (
        "true",
        "PRECOMMITTED",
        "UNKNOWN",
        [],
    )
    assert [clash[key] for key in ("Status", "ExistingJobStatus", "TxnId", "TwoPhaseCommit", "Message")] == [
        *("Label Already Exists", "PRECOMMITTED", -1, "true"),
        f"{prefix}Label [a] has already been used, relate to txn [{number}], status [PRECOMMITTED].",
    ]
    said = f"transaction [{number}]"
    assert client.second_phase("commit", txn_id=number) == {"status": "Success", "msg": f"{said} commit successfully."}
    assert client.second_phase("commit", label="a")["msg"] == f"{prefix}{said} is already visible, not pre-committed."
    assert client.second_phase("abort", txn_id=number)["msg"] == f"{prefix}{said} is already VISIBLE, could not abort."
    assert client.second_phase("abort", txn_id=10**15)["msg"] == f"{prefix}transaction [{10**15}] not found"
    assert (state("a"), client.load("t", CSV, label="a")["ExistingJobStatus"]) == ("VISIBLE", "FINISHED")

    empty = client.load("t", b"", label="b", two_phase_commit="true")["TxnId"]  # as Flink starts
    assert empty > 0 and client.second_phase("abort", txn_id=empty)["status"] == "Success" and state("b") == "ABORTED"
    assert client.second_phase("commit", txn_id=empty)["msg"].endswith("is already aborted. abort reason: User Abort")
    assert client.sql(EVERY_ROW) == TWO and client.load("t", CSV, label="b")["Status"] == "Success"


def test_a_load_under_way_holds_its_label_until_its_client_goes(client, eventually):
    request = client.begin_load("t", 999, CSV.encode(), label="slow")
    eventually(lambda: client.get(f"/api/{client.database}/get_load_state?label=slow").json()["data"] == "PREPARE")
    assert client.load("t", CSV, label="slow")["ExistingJobStatus"] == "RUNNING"
    assert client.second_phase("commit", label="slow")["msg"].endswith("is prepare, not pre-committed.")
    request.sock.shutdown(socket.SHUT_RDWR)
    eventually(lambda: client.load("t", CSV, label="slow")["Status"] == "Success")
    assert client.sql(EVERY_ROW) == TWO


def test_what_connectors_ask_first(client):
    schema = client.get(f"/api/{client.database}/t/_schema").json()["data"]
    assert (schema["status"], schema["keysType"]) == (200, "DUP_KEYS")
    assert [(each["name"], each["type"]) for each in schema["properties"]] == [
        ("k", "INT"),
        ("s", "VARCHAR"),
        ("d", "DATEV2"),
    ]
    backends = client.get("/api/backends?is_alive=true").json()["data"]["backends"]
    assert backends == [{"ip": "127.0.0.1", "http_port": client.server.http_port, "is_alive": True}]


def test_small_loads_share_commits_and_each_keeps_its_label(client):
    def load(number):
        body = f"{number % 100}\t{'far too long' if number % 100 == 7 else 'x'}\t\\N"
        return type(client)(client.server, client.database).load("t", body, label=f"l{number % 100}")

    with ThreadPoolExecutor(16) as pool:
        replies = [each for each in pool.map(load, range(150)) if each["Status"] == "Success"]
    assert len(replies) == len({each["Label"] for each in replies}) == 99
    assert client.sql("SELECT k FROM t ORDER BY k") == [(k,) for k in range(100) if k != 7]
    assert int(client.sql("SHOW PARTITIONS FROM t")[0][2]) < 99


@pytest.mark.parametrize("seed", range(6))
def test_fields_are_cut_as_pythons_modules_wrote_them_wherever_a_block_ends(monkeypatch, seed):
    rng = random.Random(seed)
    rows = [{name: "".join(rng.choices('ab,"\n\\{}[]é 1', k=rng.randrange(6))) for name in "xy"} for _ in range(12)]
    csv.DictWriter(text := io.StringIO(), "xy").writerows(rows)
    monkeypatch.setattr(decode, "_BLOCK_BYTES", 1 + 3 * seed)
    for body, given in [
        (text.getvalue(), {"column_separator": ",", "enclose": '"'}),
        (json.dumps(rows, indent=seed or None), {"format": "json", "strip_outer_array": "true"}),
        ("\n".join(map(json.dumps, rows)), {"format": "json", "read_json_by_line": "true"}),
    ]:
        limits = decode.BodyLimits(10**6, 10**6)
        arguments = decode.Body(io.BytesIO(body.encode()), None, limits), read_headers(given).spec, ["x", "y"]
        blocks = decode.read_json(*arguments, set()) if "format" in given else decode.read_csv(*arguments)
        assert [row for read in blocks for row in pa.table(read().fields).to_pylist()] == rows


def test_a_load_prepared_before_a_view_is_covered_before_the_view_answers(client, eventually):
    sql = "SELECT count(*), count(DISTINCT s) FROM t"
    client.load("t", CSV)
    prepared = client.load("t", "3\tb\t\\N", two_phase_commit="true")["TxnId"]
    client.sql("CREATE MATERIALIZED VIEW v AS SELECT d, count(DISTINCT s) FROM t GROUP BY d")
    assert client.second_phase("commit", txn_id=prepared)["status"] == "Success" and client.sql(sql) == [(3, 2)]
    eventually(lambda: "view v: chosen" in str(client.sql(f"EXPLAIN {sql}")))
    assert client.sql(sql) == [(3, 2)]


def test_a_bitmap_column_is_loaded_by_an_expression(client):
    client.sql("CREATE TABLE b (k INT, users BITMAP BITMAP_UNION) AGGREGATE KEY(k)")
    assert client.load("b", "1\t5\n1\t7\n1\t5", columns="k, id, users = to_bitmap(id)")["Message"] == "OK"
    assert "takes whole numbers" in client.load("b", "1\t-5", columns="k, id, users = to_bitmap(id)")["Message"]
    assert client.sql("SELECT k, users, bitmap_to_string(users) FROM b") == [(1, None, "5,7")]


def test_the_int96_times_of_spark_keep_their_far_dates(client, db, write):
    times = [datetime(1, 1, 1), datetime(2024, 1, 2, 3, 4, 5, 678901), datetime(9999, 12, 31)]
    body = written(lambda sink: pq.write_table(pa.table({"at": times}), sink, use_deprecated_int96_timestamps=True))
    client.sql("CREATE TABLE times (at DATETIME(6))")
    assert client.load("times", body, format="parquet")["Status"] == "Success"
    assert client.sql("SELECT * FROM times ORDER BY 1") == [(each,) for each in times]
    db.load("times", write("times.parquet", body))
    assert sorted(db.read("times")["at"].to_pylist()) == times


@pytest.mark.parametrize("codec", [None, "gz"])
def test_every_arrow_stream_of_a_body_is_loaded(client, codec):
    def write_streams(sink):
        for batch in pa.table({"k": range(2500)}).to_batches(1000):
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)

    def load(body):
        if codec:
            return client.load("t", gzip.compress(body), format="arrow", compress_type=codec)
        return client.load("t", body, format="arrow")

    assert load(written(write_streams) + b"not a stream")["Status"] == "Fail"
    assert load(written(write_streams))["NumberLoadedRows"] == 2500
    assert client.sql("SELECT count(*), count(DISTINCT k) FROM t") == [(2500, 2500)]


def test_auto_increment_values_follow_the_order_of_the_body(client):
    client.sql("CREATE TABLE counted (id BIGINT NOT NULL AUTO_INCREMENT, name STRING) DUPLICATE KEY(id)")
    for _ in range(40):  # a last row without a newline is a block of its own, which another thread may reach first
        client.load("counted", "a\nb\nc", columns="name")
    assert "".join(name for [name] in client.sql("SELECT name FROM counted ORDER BY id")) == "abc" * 40


def test_a_body_from_before_a_column_was_added_loads(client):
    client.sql("CREATE TABLE older (k INT, v INT)", "ALTER TABLE older ADD COLUMN (c INT, d INT DEFAULT '7')")
    assert client.load("older", "k,v\n1,2\n", format="csv_with_names", column_separator=",")["Status"] == "Success"
    assert client.sql("SELECT * FROM older") == [(1, 2, None, 7)]


def test_rows_without_their_key_do_not_merge_into_the_null_key(client):
    client.sql("CREATE TABLE u (id INT, part INT DEFAULT 0, v INT) UNIQUE KEY(id, part)")
    misnamed = '{"user_id": 1, "v": 1}\n{"user_id": 2, "v": 2}\n'
    as_json = {"format": "json", "read_json_by_line": "true"}
    assert "it lacks id" in client.load("u", misnamed, **as_json)["Message"]
    assert "lacks id" in client.load("u", "1\t1", columns="user_id, v")["Message"]
    answer = client.load("u", misnamed + '{"id": null, "v": 3}\n{"id": 4, "v": 4}', max_filter_ratio="0.5", **as_json)
    assert answer["NumberFilteredRows"] == 2
    assert client.sql("SELECT * FROM u ORDER BY v") == [(None, 0, 3), (4, 0, 4)]
