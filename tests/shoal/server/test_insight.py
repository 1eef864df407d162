"""Metrics, logs, the console, and `shoal.connect`."""

import json
import subprocess
from contextlib import suppress
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

import shoal
from shoal.drills.zookeeper import free_ports
from tools import example_data

MARKUP = "<img src=x onerror=document.write(1)>"


def test_metrics_follow_what_happens(client):
    def read():
        families = text_string_to_metric_families(client.get("/metrics").text)
        return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}

    client.sql("SELECT 1")
    before = read()
    client.sql("CREATE TABLE t (k INT) DISTRIBUTED BY HASH(k) BUCKETS 7")
    client.load("t", "1\n2", two_phase_commit="true", label="both")
    lagging = read()
    client.server.connect().checkpoint()
    grown = {key: value - before.get(key, 0) for key, value in read().items()}
    assert (grown["shoal_tablets",], grown["shoal_prepared_transactions",]) == (7, 1)
    assert grown["shoal_load_rows_total",] == 0
    client.second_phase("commit", label="both")
    assert read()["shoal_load_rows_total",] == before["shoal_load_rows_total",] + 2
    assert grown["shoal_checkpoints_total", "written"] == grown["shoal_query_latency_seconds_count", "CreateTable"] == 1
    assert read()["shoal_log_lag_records",] < lagging["shoal_log_lag_records",]
    assert before["process_resident_memory_bytes",] > before["shoal_catalog_memory_bytes",] > 0


def test_a_real_prometheus_scrapes_the_metrics(client, program, tmp_path, eventually):
    client.sql("CREATE TABLE t (k INT)", "SELECT 1")
    target, address = f"127.0.0.1:{client.server.http_port}", f"127.0.0.1:{free_ports(1)[0]}"
    scraping = {"job_name": "shoal", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]}
    (config := tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scraping]}))
    options = f"--config.file={config}", f"--storage.tsdb.path={tmp_path / 'data'}", f"--web.listen-address={address}"

    def value_of(query):
        with suppress(requests.ConnectionError, ValueError):
            found = client.http.get(f"http://{address}/api/v1/query", params={"query": query}, auth=()).json()
            return [float(each["value"][1]) for each in found["data"]["result"]]

    with subprocess.Popen([program("prometheus", "prometheus"), *options], stderr=subprocess.DEVNULL) as prometheus:
        try:
            assert eventually(lambda: value_of("up")) == [1]
            assert value_of("shoal_is_leader") == [1]
            assert value_of("shoal_tables")[0] >= 1
            assert value_of("histogram_quantile(0.5, shoal_query_latency_seconds_bucket{kind='Query'})")[0] > 0
        finally:
            prometheus.kill()
    linted = subprocess.run(
        [program("promtool", "prometheus"), "check", "metrics"],
        input=client.get("/metrics").content,
        capture_output=True,
    )
    assert (linted.returncode, linted.stderr) == (0, b"")


def test_one_id_follows_a_load_or_a_query(client):
    client.sql("CREATE TABLE t (k INT)")
    load_id = client.put("t/_stream_load", "1").headers["X-Request-Id"]
    client.sql(marked := f"SELECT k, '{client.database}' FROM t")
    [(query_id,)] = client.sql(f'SELECT id FROM information_schema.query_log WHERE stmt = "{marked}"')
    lines = list(map(json.loads, client.server.log.read_text().splitlines()))
    assert [each["event"] for each in lines if each.get("id") == load_id] == ["load started", "load finished"]
    assert [each["scan_rows"] for each in lines if each.get("id") == query_id] == [1]
    assert (
        "SCAN" in client.get(f"/queries?id={query_id}").text
        and load_id in client.get(f"/loads?q={load_id}").text.partition("<tbody>")[2]
    )


def test_the_console_shows_names_as_text_and_forbids_scripts_and_frames(client):
    client.sql(f"CREATE TABLE `{MARKUP.replace('.', '')}` (k INT)")
    listing, missing = client.get("/"), client.get(f"/table?name={client.database}.<img src=y>")
    assert missing.status_code == 404
    for page in (listing, missing, client.get(f"/queries?id={MARKUP}")):
        assert "&lt;img src=" in page.text
        assert "<img" not in page.text
        assert page.headers["Content-Security-Policy"] == (
            "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"
        )


def test_connect_gives_what_a_home_gives(client, db, tmp_path, cli, monkeypatch):
    example_data.write_example(tmp_path)
    files, remote = (tmp_path / "assignments.csv", tmp_path / "events.csv"), client.server.connect()
    options = {"unit": "user_id", "group": "variant", "metrics": {"m": "sum(amount)"}}
    tables = [f"{client.database}.{each.stem}" for each in files]
    for table, file in zip(tables, files, strict=True):
        own, theirs = (each.load(table, file, bucket_by="user_id", colocate_with="u") for each in (db, remote))
        assert (own.rows, own.duplicate, own.guesses) == (theirs.rows, False, theirs.guesses)
    expected = db.ab(*tables, **options).to_dict()
    assert remote.ab(*tables, **options).to_dict() == expected
    assert (
        remote.ab(*files, **options, html=tmp_path / "r.html").experiments[0]["users"]
        == expected["experiments"][0]["users"]
    )
    across = {"unit": "user_id", "trigger": "a.amount > 0", "metrics": {"m": {"sql": "sum(b.amount)", "delay": "1d"}}}
    sources = {"a": tables[1], "b": files[1]}
    assert remote.ab(tables[0], sources, **across).experiments == db.ab(tables[0], sources, **across).experiments
    assert "Effects over time" in (tmp_path / "r.html").read_text()
    remote.ab(pa.table({"variant": ["control", "new"], "x": [1, 2]}), html=tmp_path / "untimed.html")
    assert "Scorecard" in (tmp_path / "untimed.html").read_text()
    remote.sql(f"USE {client.database}; SET time_zone = '+08:00'")
    values = ["it's", Decimal("1.10"), None, date(2024, 1, 2)]
    assert (
        remote.sql("SELECT ?, ?, ?, date(?) FROM events LIMIT 1", values).columns
        == db.sql("SELECT ?, ?, ?, date(?)", values).columns
    )
    assert remote.sql("SELECT from_unixtime(0)")[0].to_pylist() == ["1970-01-01 08:00:00"]
    with pytest.raises(shoal.NotFoundError):
        remote.sql("SELECT * FROM absent")
    (bad := tmp_path / "bad.csv").write_text(files[1].read_text() + "1,never,1\n")
    with pytest.raises(shoal.InputError, match=r"^bad\.csv, line"):
        remote.load(tables[1], bad)
    monkeypatch.setenv("SHOAL_PASSWORD", client.login[1])
    assert cli("load", tables[0], files[0], "--server", client.url, "--format", "json").json["duplicate"]
    assert remote.load(f"{client.database}.frame", pa.table({"k": [1, 2]})).rows == 2
    assert not list(client.server.home.glob("scratch/*/*/0"))  # where an upload's first file would be
