"""Metrics, logs, the console, and `shoal.connect`."""

import json
import os
import re
import subprocess
import time
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest
from prometheus_client.parser import text_string_to_metric_families

import shoal
from shoal.recovery import size_history
from shoal.recovery.paths import HomePaths
from tools import example_data

MARKUP = "<img src=x onerror=document.write(1)>"


def test_metrics_follow_what_happens(client):
    def read():
        families = text_string_to_metric_families(client.get("/metrics").text)
        return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}

    client.sql("SELECT 1")
    before = read()
    client.sql("CREATE TABLE t (k INT) DISTRIBUTED BY HASH(k) BUCKETS 7")
    client.load("t", "1\n2", two_phase_commit="true")
    lagging = read()
    client.server.connect().checkpoint()
    grown = {key: value - before.get(key, 0) for key, value in read().items()}
    assert (grown["shoal_tablets",], grown["shoal_prepared_transactions",], grown["shoal_load_rows_total",]) == (
        7,
        1,
        2,
    )
    assert grown["shoal_checkpoints_total", "written"] == grown["shoal_query_latency_seconds_count", "CreateTable"] == 1
    assert read()["shoal_log_lag_records",] < lagging["shoal_log_lag_records",]
    assert before["process_resident_memory_bytes",] > before["shoal_catalog_memory_bytes",] > 0


def test_one_id_follows_a_load_or_a_query(client):
    client.sql("CREATE TABLE t (k INT)")
    load_id = client.put("t/_stream_load", "1").headers["X-Request-Id"]
    client.sql(marked := f"SELECT k, '{client.database}' FROM t")
    [(query_id,)] = client.sql(f'SELECT id FROM information_schema.query_log WHERE stmt = "{marked}"')
    lines = list(map(json.loads, client.server.log.read_text().splitlines()))
    assert [each["event"] for each in lines if each.get("id") == load_id] == ["load started", "load finished"]
    assert [each["scan_rows"] for each in lines if each.get("id") == query_id] == [1]
    assert "SCAN" in client.get(f"/queries?id={query_id}").text and load_id in client.get("/loads").text


def test_the_console_in_a_browser(client, program, tmp_path):
    def visit(path):
        flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
        flags += " disable-sync no-proxy-server dump-dom" + " no-sandbox" * (os.geteuid() == 0)
        command = [
            program("chromium", "chromium"),
            *(f"--{each}" for each in flags.split()),
            f"--user-data-dir={tmp_path}",
        ]
        command += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        url = client.url.replace("//", "//{}:{}@".format(*client.login)) + path
        page = subprocess.run([*command, url], capture_output=True, text=True, timeout=120).stdout
        assert "<nav>" in page and not re.search(r"<script|<img|<link|(src|href)=\"http", page)
        return page

    def link(page, text):
        return re.search(f'href="([^"]*)">[^<]*{text}', page)[1].replace("&amp;", "&")

    client.sql(
        "CREATE TABLE t (k INT, g INT) AUTO PARTITION BY LIST (g) () DISTRIBUTED BY HASH(k) BUCKETS 4",
        "INSERT INTO t SELECT 1, 5 FROM numbers('number' = '1234')",
        f"SELECT '{MARKUP}' FROM t",
    )
    client.load("t", "1\t5", label="waiting", two_phase_commit="true")
    table = visit(link(visit("/"), f"{client.database}.t"))
    assert "Largest tablet over mean" in table and ">4.0<" in table
    tablets = visit(link(table, "p51"))
    assert tablets.count('class="bar"') == 4 and "1,234" in tablets
    assert "SCAN" in visit(link(visit("/queries"), "&lt;img")) and "waiting" in visit("/loads")
    paths, now_ms = HomePaths(client.server.home), time.time_ns() // 10**6
    with shoal.open_catalog(paths.root, read_only=True) as catalog:
        for days_ago in range(1, 30):
            size_history.record_day(paths, catalog.snapshot(), now_ms - days_ago * size_history.DAY_MS)
    assert "records since the newest image" in visit("/checkpoints") and "<svg" in visit("/capacity")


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
