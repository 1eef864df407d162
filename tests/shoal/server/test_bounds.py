"""No user can take a server's memory, its places or its connections. The server is killed if it passes its limit."""

import csv
import gc
import io
import socket
import sys
from contextlib import ExitStack, closing

import pyarrow as pa
import pyarrow.parquet as pq
import pymysql
import pytest

import shoal
from shoal.drills.servers import Server
from shoal.expressions.growth import may_outgrow
from shoal.expressions.rows import compile_expression
from shoal.types import dtypes
from tools import worst_queries
from tools.measure import MemoryCap

LIMITS = "--memory 1.2GB --query-memory 100MB --max-body 50MB --max-connections 24 --query-timeout 40".split()
IMPATIENT = "from shoal.server.http import connections; connections.FIRST_REQUEST_SECONDS = 1"


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("capped") / "home", *LIMITS, preamble=IMPATIENT) as server:
        server.connect().sql(f"CREATE DATABASE shop; USE shop; {worst_queries.TABLES}")
        with MemoryCap(server.process, 1_200_000_000):
            yield server


@pytest.fixture
def reader(capped, client_of):
    root = client_of(capped)
    root.database = "shop"
    yield root.as_new_user("READ")
    assert root.sql("SELECT count(*) FROM a") == [(200_000,)]


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("a skewed join with a limit", 10),
        ("a long list", "memory limit"),
        ("one huge value", "memory limit"),
        ("a huge constant to prune by", "memory limit"),
        ("one of DuckDB's functions", "memory limit"),
        ("text that doubles", "memory limit"),
        ("aliases that double", "spelled out"),
        ("stars that double", "spelled out"),
        ("4,000 ORs", 1),
        ("600 UNIONs", 600),
    ],
)
def test_a_large_query_has_an_answer_or_a_refusal(reader, name, outcome):
    if isinstance(outcome, int):
        assert len(reader.sql(worst_queries.LARGE[name])) == outcome
    else:
        with pytest.raises(pymysql.MySQLError, match=outcome):
            reader.sql(worst_queries.LARGE[name])


def test_a_group_that_becomes_one_value_has_the_memory_limit(reader):
    with pytest.raises(pymysql.MySQLError, match="memory limit"):
        reader.sql("SELECT length(group_concat(repeat(number, 100))) FROM numbers('number' = '100000000')")


def test_an_isolated_query_has_the_usual_answers_and_errors(reader):
    query = "SELECT a.uid, group_concat(b.n ORDER BY b.n), length(repeat('ab', a.n)) FROM a JOIN b USING (n) WHERE {}"
    assert reader.sql(query.format("n IN (3, 30000) GROUP BY 1, 3 ORDER BY 1")) == [
        (0, "3", 6),
        (30000, "30000", 60000),
    ]
    with pytest.raises(pymysql.MySQLError, match="up to 16 MB"):
        reader.sql("SELECT repeat('x', 100000000 + n) FROM a")


def test_a_metric_and_a_mapping_cannot_make_huge_values_either(reader, capped, client_of):
    huge = "length(replace(repeat('x', 100000), 'x', space(30000 + n)))"
    connection = shoal.connect(reader.url, user=reader.login[0], password=reader.login[1])
    with pytest.raises(shoal.InputError, match="memory limit"):
        connection.ab(pa.table({"uid": [0, 1], "grp": ["A", "B"]}), "shop.a", unit="uid", metrics={"m": f"sum({huge})"})
    (loader := client_of(capped)).sql("CREATE TABLE t (k BIGINT)")
    assert "memory limit" in loader.load("t", "1\n", columns=f"n, k = {huge}")["Message"]


@pytest.mark.parametrize("name", ["a query of no table", "SET", "SHOW"])
def test_every_statement_has_a_time_limit_and_a_queue(reader, capped, name):
    connection = shoal.connect(reader.url, user=reader.login[0], password=reader.login[1])
    with pytest.raises(shoal.CancelledError, match="time limit"):
        connection.sql(f"USE shop; {worst_queries.ENDLESS[name]}", timeout=0.3)
    capped.connect().sql(f"SET PROPERTY FOR {reader.login[0]} 'max_requests_per_second' = '0.001'")
    reader.sql("SELECT count(*) FROM a")
    with pytest.raises(shoal.BusyError):
        connection.sql(f"USE shop; {worst_queries.ENDLESS[name]}")


def test_planning_stops_at_the_time_limit(db):
    db.sql(worst_queries.TABLES.partition("INSERT")[0])
    with pytest.raises(shoal.CancelledError):
        db.sql(f"SELECT n AS a0, {', '.join(f'a{at} + a{at} AS a{at + 1}' for at in range(13))} FROM a", timeout=0.05)


def test_readers_that_have_stalled_hold_no_place(reader, capped):
    capped.connect().sql('CREATE COMPUTE GROUP IF NOT EXISTS narrow PROPERTIES ("max_concurrency" = "1")')
    with ExitStack() as stack:
        for name in ("a skewed join", "a skewed join", "many long values"):
            stalled = reader.mysql(cursorclass=pymysql.cursors.SSCursor)
            stack.callback(stalled._force_close)
            stalled.query("SET compute_group = 'narrow', priority = 'P1'")
            stalled.query(worst_queries.ENDLESS[name].replace("50000", "5000"), unbuffered=True)
            stack.callback(setattr, stalled._result, "unbuffered_active", False)
        assert len(capped.connect().sql("SELECT * FROM shop.a LIMIT 1", compute_group="narrow", priority="P4")) == 1


@pytest.mark.parametrize("form", ["parquet", "prefixes", "arrow"])
def test_a_body_is_measured_as_it_is_decoded(capped, client_of, form, write):
    (client := client_of(capped)).sql("CREATE TABLE t (k INT, s STRING) DUPLICATE KEY(k)")
    count, body = 300 if form == "prefixes" else 4000, io.BytesIO()
    rows = pa.table({"k": range(count), "s": pa.DictionaryArray.from_arrays([0] * count, ["x" * 500_000])})
    if form == "arrow":
        with pa.ipc.new_stream(body, rows.schema) as writer:
            writer.write(rows)
    elif form == "prefixes":
        plain = rows.cast(pa.schema({"k": pa.int64(), "s": pa.string()}))
        pq.write_table(plain, body, use_dictionary=False, column_encoding={"s": "DELTA_BYTE_ARRAY"})
    else:
        pq.write_table(rows, body, compression="zstd", store_schema=False)
    assert "decoded" in client.load("t", body.getvalue(), format="arrow" if form == "arrow" else "parquet")["Message"]
    with pytest.raises(shoal.InputError, match="decoded"):
        capped.connect().load(f"{client.database}.t", rows if form == "arrow" else write("t.parquet", body.getvalue()))


def test_silent_connections_keep_nobody_out_and_are_closed(capped):
    with ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection(("127.0.0.1", capped.http_port), 30)) for _ in range(30)]
        silent[-1].sendall(b"GET /api/health HTTP/1.1\r\n")
        assert capped.role(30) == "leader"
        for each in silent:
            try:
                assert each.recv(1) == b""
            except ConnectionResetError:
                continue


def test_clients_that_do_not_log_in_make_room(capped, client_of, eventually):
    client = client_of(capped)

    def logs_in():
        try:
            with closing(client.mysql()):
                return True
        except pymysql.MySQLError:
            return False

    with ExitStack() as stack:
        for _ in range(24):
            stack.enter_context(socket.create_connection(("127.0.0.1", capped.mysql_port), 30))
        eventually(logs_in)


def test_the_host_programs_settings_stay_its_own(db, write):
    def settings():
        return sys.getrecursionlimit(), gc.isenabled(), gc.get_threshold(), csv.field_size_limit(), sys.getprofile()

    before, seen = settings(), set()
    db.sql(worst_queries.TABLES.partition("INSERT")[0])
    assert db.sql(f"SELECT {worst_queries.nested('abs({})', '-1', 99)}")[0][0].as_py() == 1
    assert len(db.sql(worst_queries.nested("SELECT n FROM ({}) t", "SELECT 1 AS n", 99))) == 1
    with pytest.raises(shoal.InputError):
        db.load("t", write("bad.csv", "k,v\n1,2\n3\n"))
    db.ab(
        pa.table({"uid": [1, 2], "grp": ["A", "B"], "n": [1, 2]}), control="A", progress=lambda *_: seen.add(settings())
    )
    assert seen | {settings()} == {before}


@pytest.mark.parametrize(
    ("expression", "is_isolated"),
    [
        ("concat(year(d), '-', lpad(month(d), 2, '0'), repeat('-', 20), space(2))", False),
        ("replace(replace(replace(lower(s), 'ae', 'a'), '&', ' and '), ' ', '')", False),
        ("md5(concat_ws('|', s, s, s, n, n, n, d, d, d, n, n, n, d, d, d, n, n, n, date_format(d, '%Y')))", False),
        (f"replace(s, 'x', '{'y' * 200}')", True),
        ("repeat(s, 100)", True),
        ("lpad(s, n, 'x')", True),
    ],
)
def test_only_what_could_grow_much_is_isolated(expression, is_isolated):
    columns = {"s": dtypes.STRING, "n": dtypes.BIGINT, "d": dtypes.DATE}
    assert may_outgrow(compile_expression(expression, columns).node) == is_isolated


def test_an_unclosed_quote_of_any_length_is_refused(reader):
    with pytest.raises(pymysql.MySQLError, match="not closed"):
        reader.sql("SELECT '" + "\\'" * 510_000)


def test_a_stalled_reader_gives_up_its_child_process_to_one_who_waits(reader):
    with closing(reader.mysql(cursorclass=pymysql.cursors.SSCursor)) as stalled:
        stalled.query("SELECT repeat('x', n % 5000) FROM a", unbuffered=True)
        assert reader.sql("SELECT group_concat(n) FROM a WHERE n = 3") == [("3",)]
        stalled._result.unbuffered_active = False


def test_a_compressed_or_fixed_width_body_is_measured_before_it_is_held(capped, client_of):
    (client := client_of(capped)).sql("CREATE TABLE t (k BIGINT, s STRING) DUPLICATE KEY(k)")

    def compressed(count):
        rows = pa.table({"k": pa.repeat(7, count), "s": pa.repeat("a", count).dictionary_encode()})
        with pa.ipc.new_stream(
            body := io.BytesIO(), rows.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")
        ) as w:
            w.write(rows)
        return body.getvalue()

    assert client.load("t", compressed(1000) * 2, format="arrow")["NumberLoadedRows"] == 2000
    assert "An Arrow batch is larger" in client.load("t", compressed(10_000_000), format="arrow")["Message"]
    values = pa.chunked_array([pa.array([b"x" * 500_000] * 10, pa.binary(500_000))] * 300)
    pq.write_table(pa.table({"k": range(3000), "s": values}), body := io.BytesIO(), write_statistics=False)
    assert "decoded" in client.load("t", body.getvalue(), format="parquet")["Message"]
