"""The console in Chromium, on a server of its own that is restarted."""

import json
import re
import time

import numpy as np
import pandas as pd
import playwright.sync_api
import pymysql
import pytest

import shoal
from shoal.drills.servers import Server
from shoal.recovery import size_history
from shoal.recovery.paths import HomePaths
from tests.browser import LONG, MARKUP, RIGHT_TO_LEFT

SLOW = "SELECT count(*) FROM numbers('number' = '{}') WHERE md5(cast(number AS string)) < '1'"


def rows_of(page):
    """The last list of a page, with each row's cells under their titles."""
    script = "rows => rows.map(row => Object.fromEntries([...row.cells].map(c => [c.dataset.label, c.innerText])))"
    return page.locator("table.rows").last.locator("tbody tr").evaluate_all(script)


def search(page, words):
    page.get_by_role("searchbox").fill(words)
    page.get_by_role("button", name="Search").click()
    page.wait_for_url(re.compile("q="))
    return rows_of(page)


def follow(page, text):
    page.get_by_role("link", name=text).first.click()
    page.wait_for_load_state()


def test_any_of_2000_tables_and_3000_partitions_can_be_found(browser, client_of, tmp_path):
    with shoal.open_catalog(tmp_path / "home") as catalog:
        for at in range(2000):
            catalog.create_table(f"db{at % 110}.t{at}", {"k": "INT"})
    with Server(tmp_path / "home") as server:
        client = client_of(server)
        client.sql(
            *(f"CREATE TABLE `{name}` (k INT)" for name in (LONG[:60], RIGHT_TO_LEFT, MARKUP)),
            "CREATE TABLE days (d DATE, k INT) PARTITION BY RANGE (d) "
            "(FROM ('2020-01-01') TO ('2028-03-19') INTERVAL 1 DAY) DISTRIBUTED BY HASH(k) BUCKETS 4",
            "INSERT INTO days SELECT '2020-01-02', 1 FROM numbers('number' = '1234')",
            "CREATE TABLE keyed (k INT, v INT) UNIQUE KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 1",
            *["INSERT INTO keyed SELECT number, 1 FROM numbers('number' = '60')"] * 4,
        )
        page = browser.open(client.url, client.login)
        assert "1 to 100 of 2,005" in page.inner_text("body")
        browser.inspect(page, "tables")
        follow(page, "Last")
        assert len(rows_of(page)) == 5
        assert [each["table"] for each in search(page, "DB19. t1999")] == ["db19.t1999"]
        assert len(search(page, client.database)) == 5
        browser.inspect(page, "tables-named")
        follow(page, "rows")
        assert [each["rows"] for each in rows_of(page)[:2]] == ["1,234", "up to 240"]
        follow(page, "keyed")
        assert page.locator(".facts tr", has=page.get_by_text("rows", exact=True)).inner_text().split() == [
            "rows",
            "60",
        ]

        page.goto(f"{client.url}/table?name={client.database}.days")
        assert "1 to 100 of 3,000" in page.inner_text("body")
        assert rows_of(page)[0]["range"] == "from 2028-03-18, before 2028-03-19"
        [found] = search(page, "20200102")
        assert (found["rows"], found["largest tablet over mean"]) == ("1,234", "4.0")
        browser.inspect(page, "table")
        follow(page, "20200102")
        assert sorted(each["rows"] for each in rows_of(page)) == ["0", "0", "0", "1,234"]
        browser.inspect(page, "tablets")


def test_loads_and_queries_tell_the_truth_and_survive_a_restart(browser, client_of, tmp_path, eventually):
    with Server(tmp_path / "home") as server:
        client = client_of(server)
        client.sql("CREATE TABLE t (k INT, g STRING)", "INSERT INTO t WITH LABEL inserted VALUES (1, 'a')")
        sender = client.as_new_user("LOAD", "READ")
        sender.load("t", f"1\ta\nsecret-{RIGHT_TO_LEFT}\t{MARKUP}", label="bad", strict_mode="true")
        for label in ("waits", "undone", "done"):
            sender.load("t", "1\ta\n2\tb", label=label, two_phase_commit="true")
        sender.second_phase("abort", label="undone")
        sender.second_phase("commit", label="done")
        for _ in range(2):
            server.connect().load(f"{client.database}.t", pd.DataFrame({"k": [5], "g": ["c"]}), label="twice")
        arriving = sender.begin_load("t", 1000, b"1\ta\n", label="arriving")
        page = browser.open(f"{client.url}/loads", client.login)
        eventually(lambda: page.reload() and "Under way" in page.inner_text("body"))
        assert "arriving" in page.locator("table.rows").first.inner_text()
        browser.inspect(page, "loads")
        arriving.close()
        row_count = 3_000_000
        while (started := time.monotonic()) and client.sql(SLOW.format(row_count)) and time.monotonic() - started < 0.7:
            row_count *= 2
        client.sql(*["SELECT 1"] * 250, f"SELECT '{MARKUP}', '{RIGHT_TO_LEFT}', k AS {LONG} FROM t")
        with pytest.raises(pymysql.MySQLError):
            client.sql("CRATE USER eve IDENTIFIED BY hunter2")
        metrics = client.get("/metrics").text
        assert ("shoal_load_rows_total 3.0" in metrics, "shoal_query_errors_total 1.0" in metrics) == (True, True)
    [logged] = [each for each in map(json.loads, server.log.read_text().splitlines()) if each.get("rejected_count")]
    assert "column k" in logged["cause"].lower()
    assert "secret-" not in server.log.read_text()

    with Server(tmp_path / "home") as server:
        url, login = server.endpoint.url, ("root", server.endpoint.password)
        page = browser.open(f"{url}/loads", login)
        assert [(each["label"], each["state"], each["rows"]) for each in rows_of(page)] == [
            ("arriving", "failed", "0"),
            ("twice", "duplicate", "0"),
            ("twice", "committed", "1"),
            ("done", "committed", "2"),
            ("undone", "aborted", "0"),
            ("waits", "prepared", "2"),
            ("bad", "failed", "0"),
            ("inserted", "committed", "1"),
        ]
        follow(page, "bad")
        assert ("at column k" in page.inner_text("body"), "secret-" in page.content()) == (True, False)
        own = browser.open(page.url, sender.login)
        assert f"secret-{RIGHT_TO_LEFT} {MARKUP}" in own.inner_text("pre")
        browser.inspect(own, "load")

        follow(page, "Queries")
        assert (rows_of(page)[0]["kind"], "hunter2" in page.content()) == ("SyntaxError", False)
        assert "1 could not be parsed" in page.inner_text("body")
        browser.inspect(page, "queries")
        follow(page, re.compile("^time$"))
        assert ("root", SLOW.format(row_count)) in [(each["user"], each["statement"]) for each in rows_of(page)[:6]]
        follow(page, SLOW.format(row_count))
        shares = {each["phase"]: int(each["share"][:-1]) for each in rows_of(page)}
        assert (shares["running"] > 80, abs(sum(shares.values()) - 100) <= 2) == (True, True)
        assert "started (UTC)" in browser.inspect(page, "query")
        sender.url = url
        sender.second_phase("abort", label="waits")
        server.connect().erase("g", "nobody-has-this")
        assert "secret-" not in "".join(each.read_text() for each in server.home.glob("*.jsonl"))


def test_no_value_of_a_failed_statement_or_load_reaches_others(client, server, write):
    client.sql("CREATE TABLE l (c VARCHAR(30) NOT NULL, k INT) PARTITION BY LIST(c) (PARTITION p VALUES IN ('a'))")
    sender = client.as_new_user("LOAD", "READ")
    theirs, table = shoal.connect(client.url, user=sender.login[0], password=sender.login[1]), f"{client.database}.l"
    attempts = [
        lambda: theirs.load(table, write("a.csv", "c,k\nprivate@example.org,1")),
        lambda: theirs.load(table, write("b.csv", "x1,private@example.org\nx2,private@example.com")),
        lambda: theirs.load(table, write("c.csv", "c,k\nz,1"), label="caf\udce9" + "x" * 100_000),
        lambda: theirs.sql(f"INSERT INTO {table} VALUES ('O'Brien', 'private'), ('Smith', 'private')"),
        lambda: theirs.sql(f"INSERT INTO {table} VALUES ('a', 'private')"),
        lambda: theirs.sql("CREATE USER eve IDENTIFED BY private"),
        lambda: theirs.sql("SELECT 'caf\udce9' FROM nowhere"),
    ]
    for attempt in attempts:
        with pytest.raises(shoal.ShoalError):
            attempt()
    loads, queries = (client.get(f"/{name}?q={sender.login[0]}") for name in ("loads", "queries"))
    assert (loads.status_code, queries.status_code) == (200, 200)
    assert "private" not in loads.text + queries.text + server.log.read_text()
    assert "A row has no partition" in loads.text
    assert "type, at row 1, column k" in loads.text
    assert len(loads.text) < 50_000
    assert "private" in sender.get("/loads").text


def test_over_a_server_a_missing_file_or_grant_fails_one_experiment(client, client_of, server, tmp_path):
    users = pd.DataFrame({"uid": range(40), "variant": ["control", "new"] * 20, "x": range(40)})
    user, closed = client.as_new_user("READ"), f"{client_of(server).database}.users"
    inputs = {"good": users, "gone": tmp_path / "gone.csv", "closed": closed}
    result = shoal.connect(client.url, user=user.login[0], password=user.login[1]).ab(
        unit="uid",
        metrics={"x": "sum(x)"},
        experiments={name: {"assignments": each} for name, each in inputs.items()},
        history=False,
    )
    assert [each["name"] for each in result.experiments] == ["good"]
    assert ["gone.csv" in result.absent[0]["reason"], "denied" in result.absent[1]["reason"]] == [True, True]


def test_experiments_and_their_history_are_shown_under_the_grants(browser, client, client_of, server):
    rng = np.random.default_rng(0)
    users = pd.DataFrame({"uid": range(2000), "variant": rng.choice(["control", RIGHT_TO_LEFT], 2000)})
    table = f"{client.database}.users"
    server.connect().load(table, users.assign(x=rng.normal(10, 1, 2000) + (users.variant != "control")))
    experiments = {f"{client.database} {name}": {"experiment_column": "none"} for name in (LONG, MARKUP)}
    for sql in ("sum(x)", "sum(20 - x)"):
        server.connect().ab(table, unit="uid", metrics={"x": sql}, primary="x", experiments=experiments)
    reader, stranger = client.as_new_user("READ"), client_of(server).as_new_user("ADMIN")
    page = browser.open(f"{client.url}/experiments", reader.login)
    assert [each["decision"] for each in rows_of(page)] == [f"Do not ship {RIGHT_TO_LEFT}"] * 2
    browser.inspect(page, "experiments")
    follow(page, MARKUP)
    follow(page, "See its history")
    browser.inspect(page, "history")
    follow(page, "Run 1")
    assert (page.inner_text(".decision b"), "newer readout" in page.inner_text("body")) == (
        f"Ship {RIGHT_TO_LEFT}",
        True,
    )
    browser.inspect(page, "experiment")
    assert client.database not in stranger.get("/experiments").text
    assert stranger.get(page.url.removeprefix(client.url)).status_code == 403
    theirs = shoal.connect(client.url, user=reader.login[0], password=reader.login[1])
    assert theirs.readout(f"{client.database} {LONG}", run=1).settings["metrics"]["x"]["sql"] == "sum(x)"
    result = theirs.ab(table, unit="uid", metrics={"x": "sum(x)"}, experiments=experiments)
    assert ("not kept" in result.warnings[-1], len(theirs.readouts(f"{client.database} {LONG}"))) == (True, 2)
    assert f"ab {table}" in reader.get("/queries").text


def test_the_box_runs_a_query_under_the_grants_and_only_from_our_own_page(browser, client, client_of, server):
    client.sql("CREATE TABLE t (k INT, g STRING)", f"INSERT INTO t VALUES (1, '{MARKUP}'), (NULL, '{RIGHT_TO_LEFT}')")
    user = client.as_new_user("READ", "LOAD")
    page = browser.open(f"{client.url}/sql", user.login)

    def run(sql):
        page.get_by_label("Query").fill(sql)
        with page.expect_navigation():
            page.get_by_role("button", name="Run").click()
        return page.inner_text("body")

    run(f"SELECT k, g, repeat('x', 5000) AS {LONG} FROM t ORDER BY g")
    assert page.locator(".scroll td").all_inner_texts()[:5] == ["1", MARKUP, "x" * 500 + "...", "NULL", RIGHT_TO_LEFT]
    browser.inspect(page, "box")
    assert "Only the first 1,000 rows" in run("SELECT * FROM numbers('number' = '100000000')")
    assert "only reads" in run("SELECT 1; INSERT INTO t VALUES (2, 'b')")
    assert "Access denied" in run(f"SELECT * FROM {client_of(server).database}.t")
    assert "It failed" in run("SELEC 1")
    forged = user.http.post(
        f"{client.url}/sql", {"sql": "SELECT 40 + 2", "token": "guess", "database": client.database}
    )
    assert ("Nothing was run" in forged.text, ">42<" in forged.text) == (True, False)
    assert client.sql("SELECT count(*) FROM t") == [(2,)]


def test_pages_say_what_to_do_and_a_user_can_sign_out(browser, tmp_path):
    with shoal.open(tmp_path / "home") as db:
        for name in ("a", "b"):
            db.sql(f"CREATE DATABASE {name}")
            newest = HomePaths(tmp_path / "home").images.name_of(db.checkpoint())
        for days_ago in range(1, 30):
            now_ms = time.time_ns() // 10**6 - days_ago * size_history.DAY_MS
            size_history.record_day(db.catalog.paths, db.catalog.snapshot(), now_ms)
    for file in (tmp_path / "home" / "meta" / "images" / newest).iterdir():
        file.write_bytes(b"damaged")
    with Server(tmp_path / "home") as server:
        url = server.endpoint.url
        page = browser.open(url, ("root", "wrong"))
        assert (page.inner_text("h1"), "root-password" in page.inner_text("body")) == ("Sign in", True)
        browser.inspect(page, "sign-in")
        page = browser.open(url.replace("//", f"//root:{server.endpoint.password}@"))
        page.goto(url)
        assert "There are no tables yet. Add one" in page.inner_text("body")
        follow(page, "See why")
        assert newest in page.inner_text(".warning")
        browser.inspect(page, "checkpoints")
        server.connect().sql("CREATE TABLE t (k INT)")
        follow(page, "Capacity")
        browser.inspect(page, "capacity")
        assert page.inner_text("nav .user bdi") == "root"
        follow(page, "Sign out")
        with pytest.raises(playwright.sync_api.Error, match="AUTH_CREDENTIALS"):  # A person would be asked to sign in.
            page.goto(url)
