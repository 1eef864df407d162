"""`shoal capacity` on files, on homes, and on a stand-in for a frontend that is built from the documented formats."""

import asyncio
import base64
import csv
import json
import socket
import threading
import time
from datetime import UTC, datetime, timedelta
from html.parser import HTMLParser
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from mysql_mimic import IdentityProvider, MysqlServer, NativePasswordAuthPlugin, Session, User

import shoal
from shoal.capacity import shoal_model
from shoal.recovery import size_history
from tools.catalog_workloads import Shape, add_tables

TODAY = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
POINTS = [(TODAY - timedelta(days=59 - day), 1_000_000 + 10_000 * day) for day in range(60)]  # ends at 1,590,000
LIMIT = ["--profile", "doris", "--memory-limit", "22GB"]  # 2 million tablets
LIMIT_DATE = (TODAY + timedelta(days=41)).date().isoformat()


def table(header, row):
    return "\n".join([header, *(row(at, count) for at, count in POINTS)]) + "\n"


def prometheus(*series):
    result = [
        {"metric": labels, "values": [[at.timestamp(), str(count * share)] for at, count in POINTS]}
        for labels, share in series
    ]
    return json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}})


CLEAN = table("date,tablets", lambda at, count: f"{at:%Y-%m-%d},{count}")
BACKENDS = prometheus(
    *(({"__name__": "doris_fe_tablet_num", "backend": b, "instance": i}, 1.5) for b in "ab" for i in "xy")
)
EXPORTS = {
    "clean": CLEAN,
    "unsorted": "\n".join(["date,tablets", *sorted(CLEAN.split()[1:], key=lambda line: line[::-1])]),
    "spreadsheet": "\ufeffCluster 1\r\n\r\n"
    + table("Date;Tablets", lambda at, n: f"{at:%d.%m.%Y};{n:,}".replace(",", ".")),
    "american": table("Date,Tablets,Note", lambda at, n: f'{at:%m/%d/%Y},"{n:,}",x'),
    "grafana": "sep=,\n" + table('"Time","Tablet count"', lambda at, n: f"{at.timestamp() * 1000:.0f},{n}"),
    "grafana, formatted": table('"Time","tablets"', lambda at, n: f"{at:%Y-%m-%d %H:%M:%S},{n / 1e6:.2f} Mil"),
    "seconds": table("timestamp\ttablets", lambda at, n: f"{at.timestamp():.0f}\t{n:.3e}"),
    "prometheus": prometheus(({}, 1)),
    "prometheus, with repairs": prometheus(
        ({"__name__": "doris_fe_tablet_count"}, 1), ({"__name__": "doris_fe_scheduled_tablet_num"}, 0.1)
    ),
}


@pytest.mark.parametrize("form", EXPORTS)
def test_exports_read_like_the_clean_history(cli, write, form):
    summary = cli("capacity", "forecast", "--history", write("history", EXPORTS[form]), *LIMIT, "--format", "json").json
    assert (summary["tablets_now"], summary["bytes_per_tablet"], summary["limit_date"]) == (
        1_590_000,
        11_000,
        LIMIT_DATE,
    )
    assert "Kwai" in summary["source"]


def test_replicas_are_not_counted_as_tablets(cli, write):
    arguments = ["capacity", "forecast", "--history", write("h.json", BACKENDS), *LIMIT, "--format", "json"]
    assert "--replicas 3" in cli(*arguments).stderr
    assert cli(*arguments, "--replicas", "3").json["limit_date"] == LIMIT_DATE


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("".join(CLEAN.splitlines(keepends=True)[:5]), LIMIT, "too short for a forecast"),
        ("date,tablets\n", LIMIT, "too short for a forecast"),
        ("", LIMIT, "is empty"),
        ("date,size\n2024-01-01,5\n", LIMIT, "needs the columns date and tablets"),
        (CLEAN.replace("1020000", "lots"), LIMIT, "line 4, column tablets: 'lots' is not an amount"),
        (CLEAN + "someday,5\n", LIMIT, "line 62, column date"),
        ("date,tablets\n1,5\n2,6\n", LIMIT, "neither dates nor times"),
        ('{"status": "error"}', LIMIT, "not the answer to a Prometheus range query"),
        (prometheus(({"a": "1"}, 1), ({"a": "2"}, 1)), LIMIT, "several series"),
        (
            prometheus(*(({"__name__": "doris_fe_tablet_num", "backend": each, "job": each}, 1) for each in "ab")),
            [*LIMIT, "--replicas", "3"],
            "several clusters: job=a, and job=b",
        ),
        (CLEAN, [], "--memory-limit 400GB"),
        (CLEAN, ["--memory-limit", "plenty"], "--memory-limit takes"),
        (CLEAN, ["--profile", "oracle"], "The profiles are"),
        (CLEAN, [*LIMIT, "--keep", "9d"], "--add-tables"),
        (CLEAN, [*LIMIT, "--fail-within", "soon"], "--fail-within takes"),
    ],
)
def test_what_cannot_be_forecast_gets_a_message_and_no_date(cli, write, content, options, message):
    outcome = cli("capacity", "forecast", "--history", write("history", content), *options)
    assert (outcome.returncode, outcome.stdout) == (2, "")
    assert message in outcome.stderr


def test_the_alert_and_the_terminal_chart(cli, write):
    arguments = ["capacity", "forecast", "--history", write("h.csv", CLEAN), *LIMIT]
    near = cli(*arguments, "--fail-within", "90d")
    assert (near.returncode, near.stdout.startswith(f"22 GB in steady running: {LIMIT_DATE}")) == (1, True)
    [limit_row] = [line for line in near.stdout.splitlines() if line.lstrip().startswith("22 GB |")]
    assert "---" in limit_row and "*" in limit_row and "#" not in limit_row
    assert [cli(*arguments, "--fail-within", "30d", *more).returncode for more in ([], ["--peak"])] == [0, 1]
    assert cli(*arguments, "--fail-within", "30d", "--add-tables", "100", "--partitions", "100").returncode == 1


def test_fit_answers_both_ways(cli):
    assert cli("capacity", "fit", "--profile", "doris", "--tablets", "10M", "--format", "json").json["bytes"] == 110e9
    answer = cli("capacity", "fit", "--profile", "doris", "--memory-limit", "110GB", "--format", "json").json
    assert (answer["tablets"], answer["peak_tablets"]) == (10**7, 5 * 10**6)


HOSTILE_NAME = "<img src=x onerror=alert(1)>"


@pytest.fixture
def growing_home(tmp_path):
    """Opened once a day for 30 days, in which one table gains 160 tablets a day and another 16."""
    for day in range(30):
        with shoal.open_catalog(tmp_path / "home", clock=lambda day=day: time.time() - (29 - day) * 86_400) as catalog:
            for name, count in ((HOSTILE_NAME, 10), ("slow", 1)):
                found = catalog.snapshot().find_table(name) or catalog.create_table(
                    name, {"k": "INT"}, partition_by="k"
                )
                catalog.add_partitions(found, [(day * 10 + n, day * 10 + n + 1) for n in range(count)])
    return tmp_path / "home"


def test_a_home_forecasts_from_its_own_history_and_the_page_stands_alone(cli, growing_home, tmp_path):
    options = ["--home", growing_home, "--memory-limit", "2.1MB", "--html", tmp_path / "page.html", "--format", "json"]
    with shoal.open_catalog(growing_home):
        summary = cli("capacity", "forecast", *options).json
    assert (summary["tablets_now"], summary["tablets_per_day"]) == (30 * 176, pytest.approx(176))
    assert [(each["name"], round(each["tablets_per_day"])) for each in summary["top_growers"]] == [
        (f"main.{HOSTILE_NAME}", 160),
        ("main.slow", 16),
    ]
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed((tmp_path / "page.html").read_text())
    assert not [
        tag for tag, attributes in tags if tag in ("script", "img", "link") or {"src", "href"} & set(attributes)
    ]
    assert {"history", "band", "expected", "limit"} <= {attributes.get("class") for _, attributes in tags}
    assert {f"main.{HOSTILE_NAME}", summary["limit_date"]} <= set(texts)


def test_the_daily_history_is_bounded_backed_up_and_survives_damage(cli, growing_home, tmp_path, monkeypatch):
    cli("meta", "backup", tmp_path / "backup", "--home", growing_home)
    assert (tmp_path / "backup/meta/history").read_bytes() == (growing_home / "meta/history").read_bytes()
    monkeypatch.setattr(size_history, "MAX_DAY_COUNT", 20)
    with shoal.open_catalog(growing_home, clock=lambda: time.time() + 86_400) as catalog:
        catalog.maintain()
        assert len(size_history.read_days(catalog.paths)) == 20
    catalog.paths.history.write_bytes(b"damaged")
    assert "history is damaged" in cli("capacity", "forecast", "--home", growing_home).stderr
    shoal.open_catalog(growing_home).close()
    assert len(size_history.read_days(catalog.paths)) == 1


def test_the_report_adds_up_and_names_risks_beside_a_writer(cli, tmp_path):
    never = shoal.CheckpointPolicy(log_bytes=2**40)
    with shoal.open_catalog(tmp_path, checkpoints=never) as catalog:
        assert cli("capacity", "report", "--home", tmp_path).stdout.endswith("No risks found.\n")
        add_tables(catalog, Shape(tables=6, partitions=100, buckets=100, databases=2))
        deep = catalog.create_table("deep", {"k": "INT"}, partition_by="k", buckets=2)
        catalog.add_partitions(deep, [(n, n + 1) for n in range(9000)])
        thin = catalog.create_table("thin", {"k": "INT"}, buckets=512)
        catalog.commit(
            catalog.new_load(thin, "l", [catalog.new_rowset(catalog.snapshot().partition_at(thin), [3], 7, 99)])
        )
        catalog.drop_table(catalog.snapshot().table("db1.table_5"))
        found = cli("capacity", "report", "--home", tmp_path, "--format", "json").json
        assert "Risk: main.deep has 9,000 partitions" in cli("capacity", "report", "--home", tmp_path).stdout
    assert {(each["database"], each["tables"], each["tablets"]) for each in found["by_database"]} == {
        ("db0", 3, 30_000), ("db1", 2, 20_000), ("main", 2, 18_512),
    }  # fmt: skip
    assert sum(each["tablets"] for each in found["by_table"]) == found["tablets"] == 68_512
    assert sum(each["catalog_bytes"] for each in found["by_kind"]) == found["catalog_bytes"]
    assert [(each["rows"], each["data_bytes"]) for each in found["by_table"] if each["table"] == "main.thin"] == [
        (7, 99)
    ]
    assert [(risk["risk"], risk["table"]) for risk in found["risks"]] == [
        ("many_partitions", "main.deep"), ("tiny_tablets", "main.deep"), ("too_many_buckets", "main.thin"),
        ("checkpoints_behind", None),
    ]  # fmt: skip


def test_the_model_matches_the_real_arrays(tmp_path):
    with shoal.open_catalog(tmp_path) as catalog:
        add_tables(catalog, Shape(tables=300, partitions=3, buckets=7))
        modelled = shoal_model.Shape(300, 900, 6300, files=900, labels=300, placed_buckets=2100)
        assert modelled.array_bytes == pytest.approx(catalog.snapshot().counts().array_bytes, rel=0.005)


STATISTIC = [
    ("DbId", "DbName", "TableNum", "PartitionNum", "IndexNum", "TabletNum", "ReplicaNum"),
    ("10002", "ads", "40", "900", "900", "9000", "27000"),
    ("10417", "logs", "2", "100", "100", "1000", "3000"),
    ("Total", "2", "42", "1000", "1000", "10000", "30000"),
]
METRICS = """# HELP  jvm_heap_size_bytes jvm heap stat
jvm_heap_size_bytes{type="max"} 8589934592
jvm_heap_size_bytes{type="used"} 1.5E9
jvm_non_heap_size_bytes{type="used"} 77
doris_fe_scheduled_tablet_num 4
doris_fe_tablet_num{backend="be1:9050"} 14000
doris_fe_tablet_num{backend="be2:9050"} 16000
"""
PASSWORD = "s3cret päss"
SAVED = {
    "batch": "\n".join(map("\t".join, STATISTIC)),
    "boxed": "mysql> SHOW PROC '/statistic';\n+--+\n"
    + "\r\n+--+\r\n".join(f"| {' | '.join(row)} |" for row in STATISTIC)
    + "\n3 rows in set",
    "vertical": "".join(
        f"***** {number}. row *****\n"
        + "".join(f"{name:>14}: {value}\n" for name, value in zip(STATISTIC[0], row, strict=True))
        for number, row in enumerate(STATISTIC[1:], 1)
    ),
}


@pytest.fixture
def frontend():
    class Statistics(Session):
        async def handle_query(self, sql, attrs):
            return (
                (STATISTIC[1:], STATISTIC[0])
                if sql == "SHOW PROC '/statistic'"
                else await super().handle_query(sql, attrs)
            )

    class Users(IdentityProvider):
        async def get_user(self, username):
            return User(username, NativePasswordAuthPlugin.create_auth_string(PASSWORD), NativePasswordAuthPlugin.name)

    class Metrics(BaseHTTPRequestHandler):
        def do_GET(self):
            is_known = (
                self.headers["Authorization"] == "Basic " + base64.b64encode(f"root:{PASSWORD}".encode()).decode()
            )
            self.send_response(404 if self.path != "/metrics" else 200 if is_known else 401)
            self.end_headers()
            self.wfile.write(METRICS.encode() * is_known)

        def log_message(self, *arguments):
            pass

    loop, mysql = asyncio.new_event_loop(), MysqlServer(session_factory=Statistics, identity_provider=Users())
    loop.run_until_complete(mysql.start_server(host="127.0.0.1", port=0))
    with HTTPServer(("127.0.0.1", 0), Metrics) as http:
        threads = [threading.Thread(target=run) for run in (loop.run_forever, lambda: http.serve_forever(0.01))]
        for thread in threads:
            thread.start()
        yield [
            "--host",
            "127.0.0.1",
            "--mysql-port",
            mysql.sockets()[0].getsockname()[1],
            "--http-port",
            http.server_port,
        ]
        loop.call_soon_threadsafe(mysql.close)
        loop.call_soon_threadsafe(loop.stop)
        http.shutdown()
        for thread in threads:
            thread.join()


def samples_in(path):
    return [(row["tablets"], row["heap_bytes"]) for row in csv.DictReader(path.read_text().splitlines())]


def test_sampling_a_running_frontend_never_shows_the_password(cli, frontend, tmp_path, monkeypatch):
    arguments = ["capacity", "sample", "--history", tmp_path / "h.csv", *frontend]
    monkeypatch.setenv("SHOAL_FRONTEND_PASSWORD", "wrong " + PASSWORD)
    outcomes = [cli(*arguments)]
    assert (outcomes[0].returncode, "--ask-password" in outcomes[0].stderr, (tmp_path / "h.csv").exists()) == (
        2,
        True,
        False,
    )
    monkeypatch.setattr("getpass.getpass", lambda: PASSWORD)
    outcomes.append(cli(*arguments, "--ask-password"))
    monkeypatch.setenv("SHOAL_FRONTEND_PASSWORD", PASSWORD)
    outcomes.append(cli(*arguments, "--debug"))
    assert samples_in(tmp_path / "h.csv") == [("10000", "1500000000")] * 2
    assert "s3cret" not in "".join(each.stdout + each.stderr for each in outcomes) + (tmp_path / "h.csv").read_text()


def test_a_frontend_that_is_down_adds_no_row(cli, tmp_path):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        outcome = cli(
            "capacity",
            "sample",
            "--history",
            tmp_path / "h.csv",
            "--host",
            "127.0.0.1",
            "--mysql-port",
            not_listening.getsockname()[1],
        )
    assert (outcome.returncode, "--mysql-port" in outcome.stderr, (tmp_path / "h.csv").exists()) == (2, True, False)


@pytest.mark.parametrize("form", SAVED)
def test_sampling_saved_output_into_a_file_with_its_own_columns(cli, write, form):
    history = write("h.csv", "Tablets,date,heap_bytes".lower() + "\n5,2024-01-01,6")
    saved = ["--statistic", write("s.txt", SAVED[form]), "--metrics", write("m.txt", METRICS)]
    assert cli("capacity", "sample", "--history", history, *saved).returncode == 0
    assert samples_in(history) == [("5", "6"), ("10000", "1500000000")]
    cut = cli("capacity", "sample", "--history", history, "--statistic", write("s.txt", SAVED[form].split("Total")[0]))
    assert (cut.returncode, len(samples_in(history))) == (2, 2)


def test_metrics_alone_need_the_replica_count(cli, write, tmp_path):
    arguments = [
        "capacity",
        "sample",
        "--history",
        tmp_path / "h.csv",
        "--metrics",
        write("m.txt", METRICS.replace("doris", "starrocks")),
    ]
    assert "--replicas" in cli(*arguments).stderr
    assert cli(*arguments, "--replicas", "3", "--format", "json").json["tablets"] == 10_000


@pytest.mark.parametrize(
    "text", [METRICS.replace(" 14000", " 0").replace(" 16000", " 0"), METRICS + 'node_info{type="is_master"} 0\n']
)
def test_a_followers_metrics_are_refused(cli, write, tmp_path, text):
    history = tmp_path / "h.csv"
    outcome = cli("capacity", "sample", "--history", history, "--metrics", write("m.txt", text), "--replicas", "3")
    assert (outcome.returncode, history.exists()) == (2, False) and "only the leader's" in outcome.stderr


def test_samples_make_a_history_that_knows_its_limit_and_its_growers(cli, write, tmp_path):
    for day in range(20):
        text = (
            SAVED["batch"]
            .replace("\t9000\t", f"\t{9000 + 50 * day}\t")
            .replace("\t10000\t", f"\t{10_000 + 50 * day}\t")
        )
        saved = [
            "--statistic",
            write("s.txt", text),
            "--metrics",
            write("m.txt", METRICS),
            "--date",
            f"2024-01-{day + 1:02}",
        ]
        cli("capacity", "sample", "--history", tmp_path / "h.csv", *saved)
    summary = cli("capacity", "forecast", "--history", tmp_path / "h.csv", "--format", "json").json
    assert (summary["memory_limit"], summary["top_growers"]) == (
        2**33,
        [{"name": "ads", "tablets": 9950, "tablets_per_day": 50}],
    )
    assert "The history ends on 2024-01-20" in summary["warnings"][0]
