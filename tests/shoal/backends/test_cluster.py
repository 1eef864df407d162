"""Real worker processes, started by `shoal cluster up`. Their answers must be the embedded ones."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress

import cloudpickle
import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import Client, Security

import shoal
from shoal.backends import dask_cluster, worker
from shoal.drills.kafka_mock import MockKafka
from shoal.drills.servers import Server
from shoal.editlog import failpoints
from shoal.recovery.verify import verify_home
from tests.shoal.ingest.kafka.conftest import Topic
from tests.shoal.lake.conftest import Warehouse, paths_of
from tools import example_data

OPTIONS = {"unit": "user_id", "group": "variant", "metrics": {"m": "sum(amount)", "n": "count(distinct amount)"}}
QUERIES = [
    "SELECT variant, count(DISTINCT user_id), count(*) FROM assignments JOIN events USING (user_id) GROUP BY 1",
    "SELECT user_id, rank() OVER (ORDER BY amount, user_id) FROM events",
    "SELECT a.user_id, md5(number) FROM assignments a, numbers('number' = '3')",
    "SELECT count(*) FROM events WHERE user_id = -1",
]


@contextmanager
def cluster_up(folder, worker_count):
    command = [sys.executable, "-m", "shoal", "cluster", "up", "--workers", str(worker_count), "--folder", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    example_data.write_example(folder)
    with cluster_up(folder, 2) as address, Client(address, security=dask_cluster.security_in(folder)) as dask:
        yield folder, dask


@pytest.fixture
def dask(trial):
    trial[1].wait_for_workers(2)
    return trial[1]


@pytest.fixture
def both(trial, dask, db, tmp_path):
    with shoal.open(tmp_path / "shared", scheduler=trial[0]) as remote:
        for each in (db, remote):
            for name in ("assignments", "events"):
                each.load(name, trial[0] / f"{name}.csv", bucket_by="user_id", colocate_with="users", buckets=8)
        yield db, remote


def rows(db, sql, **options):
    return Counter(map(str, db.sql(sql, **options).to_pylist()))


def test_a_search_and_its_join_give_the_same_on_backends(trial, dask, db, tmp_path):
    layout = "DISTRIBUTED BY HASH(k) BUCKETS 4 PROPERTIES ('colocate_with' = 'g')"
    setup = f"""CREATE TABLE ads (k BIGINT, s STRING, INDEX w (s) USING INVERTED PROPERTIES ('parser' = 'english'))
        UNIQUE KEY(k) {layout}; CREATE TABLE costs (k BIGINT, spent BIGINT) {layout};
        INSERT INTO ads SELECT number, concat('w', number % 7, ' w', number % 5) FROM numbers('number' = '3000');
        INSERT INTO costs SELECT number, number FROM numbers('number' = '3000');
        DELETE FROM ads WHERE k < 100; ADMIN COMPACT TABLE ads"""
    joined = "SELECT sum(spent) AS spent FROM ads JOIN costs USING (k) WHERE s MATCH 'w6'"
    scored = "SELECT k + 1, round(score(), 6) FROM ads WHERE s MATCH 'w6 w1'"
    with shoal.open(tmp_path / "shared", scheduler=trial[0]) as remote:
        for each in (db, remote):
            each.sql(setup)
        assert remote.sql(joined).to_pylist() == [{"spent": sum(k for k in range(100, 3000) if k % 7 == 6)}]
        assert rows(remote, scored) == rows(db, scored)
        assert "2900 of 2900 rows" in str(remote.sql(f"EXPLAIN {joined}").to_pylist()).replace(",", "")


def figures(db):
    metrics = {
        "again": {"sql": "count(b.*) > 0", "delay": "1d", "window": "1d"},
        "twice": "funnel(a.event = 'purchase', b.event = 'purchase')",
        "p90": "event_quantile(a.amount, 0.9)",
    }
    across = db.ab(
        "assignments", {"a": "events", "b": "events"}, unit="user_id", metrics=metrics, trigger="a.amount > 0"
    )
    return [
        group[key]
        for experiment in db.ab("assignments", "events", **OPTIONS).experiments + across.experiments
        for metric in experiment["metrics"].values()
        for group in metric.values()
        for key in ("users", "mean", "variance")
    ]


def on_one(dask, name, work):
    [address] = [address for address, each in dask.scheduler_info()["workers"].items() if each["name"] == name]
    return dask.run(work, workers=[address])[address]


@contextmanager
def dying(dask, module, name, call):
    """The first backend to make that call so many times is killed. Its nanny starts another."""

    def arm(marker):
        import functools
        import importlib

        *path, last = name.split(".")
        owner, calls = functools.reduce(getattr, path, importlib.import_module(module)), []
        real = getattr(owner, last)

        def fatal(*arguments, **keywords):
            calls.append(None)
            with suppress(OSError):
                if len(calls) == call and os.open(marker, os.O_CREAT | os.O_EXCL):
                    os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **keywords)

        setattr(owner, last, fatal)
        return os.getpid()

    with tempfile.TemporaryDirectory() as folder:
        before = set(dask.run(arm, f"{folder}/killed").values())
        yield
    assert len(before - set(dask.run(os.getpid, on_error="ignore").values())) == 1


def test_a_stranger_cannot_reach_the_trial_cluster(trial, dask):
    assert dask.scheduler.address.startswith("tls://127.0.0.1:")
    (stranger := Security.temporary()).tls_ca_file = str(trial[0] / "certificate.pem")
    with pytest.raises(OSError):
        Client(dask.scheduler.address, security=stranger, timeout=1)


def test_the_same_answers_with_nothing_read_here(both, monkeypatch, trial):
    expected = figures(both[0]), [rows(both[0], sql) for sql in QUERIES]
    monkeypatch.setattr(pq, "ParquetFile", None)
    assert figures(both[1]) == pytest.approx(expected[0]) and [rows(both[1], sql) for sql in QUERIES] == expected[1]
    monkeypatch.undo()
    assert not list(both[1].catalog.paths.shared_scratch.iterdir())
    files = trial[0] / "assignments.csv", trial[0] / "events.csv"
    assert shoal.ab(*files, scheduler=trial[0], **OPTIONS).rows == shoal.ab(*files, **OPTIONS).rows
    with pytest.raises(shoal.InputError, match="to_bitmap"):
        both[1].sql("SELECT bitmap_count(to_bitmap(-user_id)) FROM events")


def test_one_task_goes_to_each_backend_and_the_catalog_knows_where(both, dask, monkeypatch):
    sent, send = [], dask_cluster.Cluster.send
    monkeypatch.setattr(
        dask_cluster.Cluster,
        "send",
        lambda *given: sent.append((given[1].name, len(given[2].fragments))) or send(*given),
    )
    both[1].ab("assignments", "events", **OPTIONS)
    assert sorted(sent) == [("backend-1", 4), ("backend-2", 4)]
    backends = both[1].sql("SHOW BACKENDS").to_pylist()
    placed = Counter(both[1].sql("SHOW TABLETS FROM assignments")["BackendId"].to_pylist())
    assert placed == {each["BackendId"]: 4 for each in backends} and {each["Alive"] for each in backends} == {"true"}
    sent.clear()
    both[1].sql("CREATE COMPUTE GROUP own PROPERTIES ('backends' = 'backend-2')")
    assert rows(both[1], QUERIES[0], compute_group="own") == rows(both[1], QUERIES[0])
    assert sent == [("backend-2", 8), ("backend-1", 8)]
    with pytest.raises(shoal.InputError, match="is in compute group own"):
        both[1].sql("CREATE COMPUTE GROUP other PROPERTIES ('backends' = 'backend-2')")


def test_loads_and_compaction_run_on_backends(both, write, monkeypatch):
    for each in both:
        each.sql("CREATE TABLE u (k INT, v INT) UNIQUE KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 2")
    files = [write(f"{n}.csv", f"k,v\n1,{n}\n{n + 2},{n}\n") for n in range(3)]
    for each in both:
        [each.load("u", file) for file in files]
        each.sql("ADMIN COMPACT TABLE u")
        monkeypatch.setattr(pq, "ParquetWriter", None)
    assert rows(both[1], "SELECT * FROM u") == rows(both[0], "SELECT * FROM u")
    assert len((snapshot := both[1].catalog.snapshot()).rowsets(snapshot.table("u"))) == 1
    with pytest.raises(shoal.InputError, match="line 3"):
        both[1].load("u", write("bad.csv", "k,v\n1,1\n2,x\n"))


def test_compaction_goes_on_without_a_backend(both):
    both[1].sql("""INSERT INTO events SELECT * FROM events LIMIT 1;
        CREATE COMPUTE GROUP own PROPERTIES ('backends' = 'backend-1,backend-2'); ADMIN COMPACT TABLE events""")
    assert len((snapshot := both[1].catalog.snapshot()).rowsets(snapshot.table("events"))) == 1
    with pytest.raises(shoal.UnavailableError, match="no working backend"):
        both[1].sql(QUERIES[0])


def test_a_worker_killed_in_a_query(both, dask):
    with dying(dask, "shoal.scheduling.cpu_gate", "Gate.turn", 3):
        assert figures(both[1]) == pytest.approx(figures(both[0]))
    dask.wait_for_workers(2)
    with dying(dask, "shoal.scheduling.cpu_gate", "Gate.turn", 2):
        assert rows(both[1], QUERIES[0]) == rows(both[0], QUERIES[0])


def test_a_worker_killed_in_a_load(both, dask, tmp_path):
    more = both[0].read("events")
    pq.write_table(
        more.set_column(0, "user_id", pa.array(more["user_id"].to_numpy() + 7)), file := tmp_path / "more.parquet"
    )
    with dying(dask, "shoal.editlog.disk", "sync", 2):
        assert both[1].load("events", file).rows == both[0].load("events", file).rows
    assert rows(both[1], QUERIES[0]) == rows(both[0], QUERIES[0])
    findings = verify_home(both[1].catalog.paths)
    assert (findings.problems, findings.orphans) == ([], [])


def test_a_time_limit_reaches_the_workers(both, dask):
    with pytest.raises(shoal.CancelledError):
        both[1].sql("SELECT sum(number * amount) FROM events, numbers('number' = '100000000000')", timeout=1)
    deadline = time.monotonic() + 30
    while any(dask.run(lambda: len(worker._jobs)).values()):
        assert time.monotonic() < deadline


@pytest.mark.parametrize(
    ("module", "name", "answer", "wanted"),
    [("importlib.metadata", "version", "0.0.1", "runs Shoal 0.0.1"), ("os.path", "isdir", False, "cannot see")],
)
def test_an_unfit_worker_is_named(trial, dask, tmp_path, module, name, answer, wanted):
    def swap():
        own = sys.modules[module]
        real = own.__dict__.pop("kept", None) or (lambda *_: answer)
        own.__dict__.update({name: real} | ({"kept": getattr(own, name)} if real.__name__ == "<lambda>" else {}))

    on_one(dask, "backend-2", swap)
    try:
        with (
            shoal.open(tmp_path, scheduler=trial[0]) as db,
            pytest.raises(shoal.InputError, match=f"backend-2 .* {wanted}"),
        ):
            db.load("t", trial[0] / "events.csv")
    finally:
        on_one(dask, "backend-2", swap)


def test_a_failing_backend_is_rested_and_tried_again(both, dask, monkeypatch):
    sent, send = Counter(), dask_cluster.Cluster.send

    def faulty(self, backend, task, on_done):
        sent[backend.name] += 1
        return send(self, backend, task._replace(run=divmod) if backend.name == "backend-2" else task, on_done)

    with monkeypatch.context() as patch:
        patch.setattr(dask_cluster.Cluster, "send", faulty)
        assert all(rows(both[1], QUERIES[0]) == rows(both[0], QUERIES[0]) for _ in range(5)) and sent["backend-2"] == 3
    assert "TypeError" in both[1].sql("SHOW BACKENDS")["ErrMsg"].to_pylist()[1]
    both[1]._engine.roster.cluster.breakers["backend-2"]._rests_until = 0
    rows(both[1], QUERIES[0])
    assert both[1].sql("SHOW BACKENDS")["ErrMsg"].to_pylist() == ["", ""]


def test_a_server_says_that_its_scheduler_is_away_and_finds_it_again(tmp_path):
    def wait_for_health(status):
        deadline = time.monotonic() + 60
        while httpx.get(f"{server.endpoint.url}/api/health", timeout=60, trust_env=False).status_code != status:
            assert time.monotonic() < deadline
            time.sleep(0.1)

    with ExitStack() as stack:
        with cluster_up(tmp_path, 1):
            server = stack.enter_context(Server(tmp_path / "home", "--scheduler", tmp_path))
            server.connect().sql("CREATE TABLE t (k INT); INSERT INTO t VALUES (1), (2)")
            wait_for_health(200)
        wait_for_health(503)
        with cluster_up(tmp_path, 1):
            wait_for_health(200)
            assert server.connect().sql("SELECT sum(k) n FROM t")["n"].to_pylist() == [3]


def test_backends_need_no_folder_of_a_home_in_a_bucket(trial, dask, db, s3, cli, tmp_path):
    def watch(variables, home):
        import os
        import sys

        os.environ.update(variables)
        sys.touched = []
        sys.addaudithook(
            lambda event, given: (
                event.startswith(("open", "os.")) and home in str(given[0]) and sys.touched.append(given[0])
            )
        )

    def touched():
        import sys

        return sys.touched

    cli("init", "--home", (home := tmp_path / "in-bucket"), "--store", "s3://bucket/home")
    dask.run(watch, s3.environment, str(home))
    sent, send = [], dask_cluster.Cluster.send
    with shoal.open(home, scheduler=trial[0]) as remote, pytest.MonkeyPatch.context() as patch:
        patch.setattr(dask_cluster.Cluster, "send", lambda *given: sent.append(given[2]) or send(*given))
        for each in (db, remote):
            for name in ("assignments", "events"):
                each.load(name, trial[0] / f"{name}.csv", bucket_by="user_id", colocate_with="users", buckets=8)
            each.sql("INSERT INTO events SELECT * FROM events; ADMIN COMPACT TABLE events")
        assert figures(remote) == pytest.approx(figures(db))
        assert [rows(remote, each) for each in QUERIES] == [rows(db, each) for each in QUERIES]
    assert any(each.method == "PUT" and "/scratch/" in each.key for each in s3.requests)
    assert not [key for key in s3.objects if "/scratch/" in key]
    assert list(dask.run(touched).values()) == [[], []]
    assert not [each for each in sent if b"of-the-drill" in cloudpickle.dumps(each)]
    assert verify_home(remote.catalog.paths).orphans == []


def test_backends_read_a_topic_and_leave_a_bad_message_to_the_frontend(trial, dask, tmp_path):
    fetched = []
    with shoal.open(tmp_path / "shared", scheduler=trial[0]) as db, MockKafka() as kafka:
        db.sql("CREATE TABLE t (k INT, n INT) UNIQUE KEY(k) DISTRIBUTED BY HASH(k) PROPERTIES ('colocate_with' = 'g')")
        (topic := Topic(kafka, db.sql)).create(max_error_number=1, max_batch_rows=400)
        for partition in (0, 1):
            topic.send(*({"k": at % 300 * 2 + partition, "n": at} for at in range(600)), partition=partition)
        with failpoints.intercept(lambda name, file: fetched.append(name == "routine_load.fetched")):
            assert (db.consume(), any(fetched)) == (1200, False)
            topic.send({"k": 0, "n": "bad"}, {"k": 0, "n": 0})
            assert (db.consume(), any(fetched)) == (1, True)
        expected = {"rows": 600, "total": 2 * sum(range(300, 600)) - 300}
        assert db.sql("SELECT count(*) AS `rows`, sum(n) AS total FROM t").to_pylist() == [expected]


def test_a_lakes_files_are_shared_out_and_stay_with_their_backends(trial, dask, db, tmp_path):
    lake = Warehouse(tmp_path / "warehouse")
    table = lake.create("t", *(pa.table({"k": range(at, at + 70_000)}) for at in range(8)))
    lake.delete_positions(table, paths_of(table)[0], [1, 2])

    def record():
        from shoal.lake.reading.rows import SplitReader

        real, SplitReader.seen = SplitReader.__init__, set()
        SplitReader.__init__ = lambda self, access, split, *rest: (
            SplitReader.seen.add(split.file.location) or real(self, access, split, *rest)
        )

    def taken():
        from shoal.lake.reading.rows import SplitReader

        seen, SplitReader.seen = SplitReader.seen, set()
        return {each for each in seen if "/data/" in each}

    dask.run(record)
    with shoal.open(tmp_path / "shared", scheduler=trial[0]) as remote:
        for each in (db, remote):
            each.sql(lake.definition())
        shares = []
        for sql in ("SELECT k % 3, sum(k) FROM c.d.t GROUP BY 1", "SELECT count(*) FROM c.d.t WHERE k % 2 = 0"):
            assert rows(remote, sql) == rows(db, sql)
            shares.append(dask.run(taken))
        assert shares[0] == shares[1]
        assert sorted(path for own in shares[0].values() for path in own) == sorted(paths_of(table))
        joined = "SELECT count(*) FROM c.d.t a JOIN c.d.t b USING (k) WHERE k < 100"
        assert rows(remote, joined) == rows(db, joined)
