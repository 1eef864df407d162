"""Logins, grants, TLS, limits and shutting down."""

import json
import re
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import duckdb
import pyarrow as pa
import pymysql
import pytest
import requests
import trustme

import shoal
from shoal.drills.servers import Server
from shoal.expressions import duckdb_pool


@pytest.fixture
def client(client):
    client.sql("CREATE TABLE t (k INT, g STRING)", "INSERT INTO t VALUES (1, 'A'), (2, 'B')")
    return client


def test_a_new_home_has_a_private_random_password_and_listens_on_loopback(tmp_path, cli):
    command = [sys.executable, "-m", "shoal", "serve", "--home", tmp_path, "--mysql-port", "0", "--http-port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            log = [json.loads(process.stderr.readline())]
            while log[-1]["event"] != "ready":
                log.append(json.loads(process.stderr.readline()))
            password, url = (file := tmp_path / "root-password").read_text().strip(), log[-1]["url"]
            assert stat.S_IMODE(file.stat().st_mode) == 0o600 and len(password) >= 20 and "//127.0.0.1:" in url
            made = cli("sql", "CREATE USER ann IDENTIFIED BY 'hunter22'", "--server", url, "--home", tmp_path)
            assert made.returncode == 0 and cli("sql", "CREATE DATABASE d", "--home", tmp_path).returncode == 3
            assert cli(
                "sql", "CREATE USER bo IDENTIFIED BY 'hunter22' oops", "--server", url, "--home", tmp_path
            ).returncode
            assert shoal.connect(url, user="ann", password="hunter22").sql("SELECT 1")[0].to_pylist() == [1]
        finally:
            process.terminate()
        log += map(json.loads, process.stderr)
    stored = b"".join(each.read_bytes() for each in tmp_path.rglob("*") if each.is_file() and each != file)
    assert process.returncode == 0 and log[-1]["event"] == "stopped"
    assert not any(each.encode() in stored + str(log).encode() for each in (password, "hunter22"))


def test_a_wrong_login_gets_nothing(client):
    for user, password in (("root", "wrong"), ("root", ""), ("nobody", "x"), ("", "")):
        with pytest.raises(pymysql.OperationalError, match=r"1045.*Access denied"):
            client.mysql(user=user or "''", password=password)
        client.http.auth = (user, password) if user else None
        load = client.put("t/_stream_load", "3\tC")  # Kafka's connector would take a 401 for success.
        assert (load.status_code, load.json()["Status"]) == (200 if user else 401, "Fail")
        assert client.put("_stream_load_2pc").status_code == 401
        for path in ("/", "/queries", "/api/backends", f"/api/{client.database}/t/_schema"):
            assert client.get(path).status_code == 401
        with pytest.raises(shoal.AccessError):
            shoal.connect(client.url, user=user, password=password).sql("SELECT 1")
    assert client.sql("SELECT count(*) FROM t") == [(2,)]


NEEDS = {
    "SELECT * FROM t": "READ",
    "WITH t AS (SELECT * FROM {db}.t) SELECT (SELECT max(k) FROM t)": "READ",
    "EXPLAIN SELECT * FROM t": "READ",
    "SHOW PARTITIONS FROM t": "READ",
    "INSERT INTO t VALUES (3, 'A')": "LOAD",
    "CREATE TABLE u (k INT)": "ADMIN",
    "CREATE MATERIALIZED VIEW v AS SELECT g, count(*) FROM t GROUP BY g": "ADMIN",
    "TRUNCATE TABLE t": "ADMIN",
    "CREATE USER x IDENTIFIED BY 'y'": None,
    "GRANT ADMIN ON *.* TO root": None,
    "SET PASSWORD FOR root = 'y'": None,
    "SHOW PROC '/statistic'": None,
    "CREATE COMPUTE GROUP g": None,
}


@pytest.mark.parametrize("privilege", ["READ", "LOAD", "ADMIN"])
def test_each_statement_needs_its_grant(client, privilege):
    user = client.as_new_user(privilege)
    for sql, needed in NEEDS.items():
        if needed and privilege in (needed, "ADMIN"):
            user.sql(sql.format(db=client.database))
        else:
            with pytest.raises(pymysql.OperationalError, match="Access denied"):
                user.sql(sql.format(db=client.database))
    assert (user.load("t", "3\tC")["Status"] == "Success") == (privilege != "READ")
    with closing(user.mysql()) as connection, pytest.raises(pymysql.OperationalError, match="Access denied"):
        client.sql(f"REVOKE {privilege} ON {client.database}.* FROM {user.login[0]}")
        connection.query("DESC t")


def test_another_database_is_out_of_sight_by_every_way(client, client_of, server):
    (mine := client_of(server)).sql("CREATE TABLE t (k INT, g STRING) UNIQUE KEY(k)")
    user, theirs = mine.as_new_user("ADMIN"), f"{client.database}.t"
    lists = [
        "SHOW DATABASES",
        *(f"SELECT * FROM information_schema.{each}" for each in ("tables", "columns", "query_log")),
    ]
    seen = [*map(user.sql, lists), *(user.get(path).text for path in ("/", "/loads", "/queries", "/metrics"))]
    assert client.database not in str(seen) and mine.database in str(seen)
    for sql in (
        "SELECT * FROM {}", "INSERT INTO t SELECT * FROM {}", "CREATE TABLE u AS SELECT * FROM {}", "DESC {}",
        "CREATE TABLE u LIKE {}", "DELETE FROM t WHERE k IN (SELECT k FROM {})", "SELECT * FROM {}_absent",
        "INSERT INTO t VALUES ((SELECT max(k) FROM {}), 'x')", "SELECT * FROM dictionary('{}', 'g')",
    ):  # fmt: skip
        with pytest.raises(pymysql.OperationalError, match="Access denied"):
            user.sql(sql.format(theirs))
    assert user.get(f"/table?name={theirs}").status_code == user.get("/checkpoints").status_code == 403
    prepared = client.load("t", "3\tC", two_phase_commit="true")["TxnId"]
    assert "not found" in user.second_phase("commit", txn_id=prepared)["msg"]
    remote = shoal.connect(client.url, user=user.login[0], password=user.login[1])
    for call in (
        lambda: remote.ab(theirs, group="g"),
        lambda: remote.ab(pa.table({"k": [1], "g": ["A"]}), {"a": pa.table({"k": [1]}), "b": [theirs]}, unit="k"),
        lambda: remote.load(theirs, pa.table({"k": [1]})),
        remote.checkpoint,
    ):
        with pytest.raises(shoal.AccessError):
            call()


def test_no_statement_reaches_a_file_or_an_extension(client, write):
    secret, target = write("secret.csv", "k,g\n7700770077,A\n78,B\n"), write("kept", "").with_name("out.csv")
    for sql in (
        f"SELECT * FROM read_csv('{secret}')", f"SELECT * FROM '{secret}'", f"SELECT * FROM `{secret}`",
        f"SELECT load_file('{secret}')", f"SELECT * FROM t INTO OUTFILE 'file://{target}'", f"COPY t TO '{target}'",
        f"EXPORT TABLE t TO 'file://{target}'", f"LOAD DATA INFILE '{secret}' INTO TABLE t", "LOAD json",
        f"ATTACH '{target}'", "SELECT current_setting('temp_directory')", "SELECT * FROM duckdb_settings()",
        f"SELECT ab_group('{secret}', 'e', 1)", f"SELECT * FROM query('SELECT * FROM ''{secret}''')",
    ):  # fmt: skip
        with pytest.raises(pymysql.MySQLError) as refusal:
            client.sql(sql)
        assert "unexpectedly" not in str(refusal.value) and "7700770077" not in str(refusal.value)
    for asked in (
        {"sources": {"assignments": [str(secret)]}, "options": {"group": "g", "control": "A"}},
        {"keywords": {"assignments": [str(secret)], "group": "g", "control": "A"}},
        {"keywords": {"assignments": [f"{client.database}.t"], "group": "g", "config": str(secret)}},
        {"keywords": {"metrics": {"n": "count(*)"}, "experiments": {"a": {"Assignments": str(secret), "group": "g"}}}},
    ):
        reply = client.http.put(f"{client.url}/shoal/ab", json.dumps(asked | {"files": []}))
        assert reply.status_code in (400, 404) or "no table" in reply.json()["absent"][0]["reason"].lower()
    assert not target.exists()


def test_statements_past_the_limits_are_refused(client):
    assert client.sql("SELECT max(k) FROM " + "(SELECT k FROM " * 100 + "t" + ") t" * 100) == [(2,)]
    assert client.sql("SELECT " + "abs(" * 100 + "1" + ")" * 100) == [(1,)]
    for sql, wanted in (
        ("SELECT " + "(" * 5000 + "1" + ")" * 5000, "100 deep"),
        ("SELECT " + "NOT " * 50_000 + "1", "too deeply"),
        ("SELECT '" + "x" * 17_000_000 + "'", "up to"),
        ("SELECT repeat('x', 2000000000)", "16"),
    ):
        with pytest.raises(pymysql.OperationalError, match=wanted):
            client.sql(sql)
    assert "larger than" in json.load(client.begin_load("t", 10**12).getresponse())["Message"]


def test_limits_on_connections_and_time_and_then_a_clean_stop(tmp_path, client_of, eventually):
    with Server(tmp_path / "home", "--max-connections", 3, "--query-timeout", 4) as server:
        client = client_of(server)
        with ExitStack() as stack:
            [first, second, third] = (stack.enter_context(client.mysql()) for _ in range(3))
            with pytest.raises(pymysql.OperationalError, match=r"1040.*the limit is 3"):
                client.mysql()
            first.query("CREATE TABLE t (k INT)")
            load = client.begin_load("t", 3, b"1\n")
            endless = "SELECT sum(number) FROM numbers('number' = '1000000000000')"
            second.query("SET query_timeout = 1000")
            running = stack.enter_context(ThreadPoolExecutor()).submit(second.query, endless)
            eventually(lambda: third.query("SHOW PROCESSLIST") and endless in str(third._result.rows))
            server.process.terminate()
            eventually(lambda: "draining" in server.log.read_text())
            load.send(b"2")
            assert json.load(load.getresponse())["NumberLoadedRows"] == 2
            assert "time limit of 4 s" in str(running.exception()) and server.process.wait() == 0
    with shoal.open(server.home) as db:
        assert len(db.read(f"{client.database}.t")) == 2


def test_another_address_is_refused_without_tls(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it tried to listen"))
    outcome = cli("serve", "--home", tmp_path / "home", "--host", "0.0.0.0")
    assert outcome.returncode == 2 and "--allow-plaintext" in outcome.stderr and not (tmp_path / "home").exists()


def test_both_ports_do_tls_and_then_nothing_else(tmp_path):
    (authority := trustme.CA()).cert_pem.write_to_path(trusted := str(tmp_path / "ca.pem"))
    (issued := authority.issue_cert("127.0.0.1")).cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    with Server(tmp_path / "home", "--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem") as server:
        url, password = server.endpoint.url.replace("http", "https"), server.endpoint.password
        shoal.connect(url, password=password, ca_file=trusted).load("t", pa.table({"k": [1]}))
        address = {"host": "127.0.0.1", "port": server.mysql_port, "user": "root", "password": password}
        with pymysql.connect(**address, ssl_ca=trusted, ssl_verify_cert=True, ssl_verify_identity=True) as connection:
            assert connection.query("SELECT * FROM t") == 1
        with pytest.raises(pymysql.OperationalError, match="only TLS"):
            pymysql.connect(**address, ssl_disabled=True)
        with pytest.raises(shoal.InputError, match="TLS with"):
            shoal.connect(url, password=password).sql("SELECT 1")
        assert server.role() is None
        (session := requests.Session()).trust_env = False
        reply = session.put(
            f"{url}/api/main/t/_stream_load",
            "2",
            headers={"Expect": "100-continue"},
            auth=("root", password),
            verify=trusted,
        )
        assert reply.json()["Status"] == "Success" and re.match(
            "https://127.0.0.1", reply.history[0].headers["Location"]
        )


@pytest.mark.parametrize(
    "shape",
    [
        "WITH RECURSIVE `{0}` AS (SELECT * FROM `{0}`) SELECT * FROM `{0}`",
        "WITH RECURSIVE a AS (SELECT * FROM `{0}`), `{0}` AS (SELECT 1) SELECT * FROM a",
        "WITH RECURSIVE `{0}` AS (SELECT * FROM `{0}` UNION ALL SELECT * FROM `{0}` WHERE false) SELECT * FROM `{0}`",
        "WITH RECURSIVE `{0}` AS (SELECT * FROM `{0}` EXCEPT SELECT * FROM `{0}` WHERE false) SELECT * FROM `{0}`",
    ],
)
def test_the_name_of_a_common_table_expression_never_stands_for_a_file_or_a_setting(db, shape):
    db.sql("CREATE DATABASE other; CREATE TABLE other.t (s STRING); INSERT INTO other.t VALUES ('secret')")
    for name in ("pg_settings", f"{db.catalog.paths.data}/*/*.parquet"):
        with pytest.raises(shoal.InputError, match=r"no table|cannot name a table"):
            db.sql(shape.format(name))


def test_an_instance_of_duckdb_opens_only_the_files_of_its_query(db):
    db.sql("CREATE TABLE a (k INT); CREATE TABLE b (k INT); INSERT INTO a VALUES (1); INSERT INTO b VALUES (2)")
    own, other = map(str, db.catalog.paths.data.glob("*/*.parquet"))
    with closing(duckdb_pool.Pool()) as pool:
        with pool.connection(files=frozenset([own])) as connection:
            assert len(connection.read_parquet(own).fetchall()) == 1
            with pytest.raises(duckdb.PermissionException):
                connection.read_parquet(other)
        with pool.connection() as connection, pytest.raises(duckdb.PermissionException):
            connection.read_parquet(own)
