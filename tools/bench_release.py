"""Times this checkout beside an earlier commit, on the work of the other benchmarks.

Each side is one process that imports its own checkout. They take turns, so a slow spell of the machine hits both.
The parts use only the public API and the workloads' generators, which both sides have.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

import shoal
from tools import ab_workload, report_workload, zookeeper
from tools.bench_cluster import trial_cluster
from tools.bench_commits import load_maker
from tools.measure import report, say

Work = Callable[[], object]
_JOIN = """
    SELECT experiment, grp, count(*), sum(views) FROM assignments
    JOIN (SELECT uid, sum(views) AS views FROM events GROUP BY uid) e USING (uid) GROUP BY 1, 2"""
_SETS = """
    SELECT experiment, grp, count(DISTINCT uid) FROM assignments
    GROUP BY GROUPING SETS ((experiment, grp), (grp), ())"""
_SMALL_DIMENSIONS = ", ".join(report_workload.TIERS[0])
_VIEW = f"""
    CREATE MATERIALIZED VIEW v AS SELECT id, day, {_SMALL_DIMENSIONS}, sum(views), sum(clicks), sum(seconds),
    count(DISTINCT user_id) FROM detail LATERAL VIEW explode_split(exp_id, ',') e AS id
    GROUP BY id, day, {_SMALL_DIMENSIONS}"""


def _step(work: ab_workload.Workload, name: str) -> Callable[..., object]:
    """Finds a workload's method. Release 0.1.0 has it as a function of the module."""
    return getattr(work, name, None) or partial(getattr(ab_workload, name), work=work)


class Side:
    """Each method prepares one part, and returns the work to time."""

    def __init__(self, data: Path, own: Path, scale: float, stack: ExitStack) -> None:
        self._data, self._own, self._scale, self._stack = data, own, scale, stack
        self._large, self._wide = ab_workload.large(data, scale), ab_workload.wide(data, scale)
        self._home_of = cache(self._loaded)

    def parts(self) -> dict[str, Callable[[], Work]]:
        one = self._large._replace(experiments=self._large.experiments[:1])
        return {
            "load ab-large": self.load,
            "one experiment, cold": partial(self.ab, self._large, one, 0),
            "one experiment, warm": partial(self.ab, self._large, one, None),
            "all 8, warm": partial(self.ab, self._large, self._large, None),
            "ab-wide, cold": partial(self.ab, self._wide, self._wide, 0),
            "ab-wide, warm": partial(self.ab, self._wide, self._wide, None),
            "the ab command": self.command,
            "SQL: the A/B join": partial(self.sql, _JOIN, 1),
            "SQL: grouping sets": partial(self.sql, _SETS, 1),
            "SQL: no rule": partial(self.sql, "SELECT day, count(*), sum(views) FROM events GROUP BY day", 3),
            "SQL: 100 point queries": partial(
                self.sql, "SELECT * FROM events WHERE day = '2026-01-02' AND uid = 7", 100
            ),
            "load with a view": self.load_with_view,
            "routed reports": self.reports,
            "300 small loads, bucketed": partial(self.small_loads, None),
            "300 small loads, colocated": partial(self.small_loads, "users"),
            "2,000 catalog commits": self.commits,
            "checkpoint and restart": self.restart,
            "db.load of a CSV": self.csv_load,
            "Stream Load of a CSV": self.stream_load,
            "on 2 workers: one experiment": partial(self.on_workers, one),
            "on 2 workers: all 8": partial(self.on_workers, self._large),
            "500 commits in ZooKeeper": self.replicated_commits,
        }

    def load(self) -> Work:
        _step(self._large, "generate")()

        def work() -> None:
            with self._new_home() as db:
                _step(self._large, "load")(db)

        return work

    def ab(self, stored: ab_workload.Workload, asked: ab_workload.Workload, cache_bytes: int | None) -> Work:
        db = self._stack.enter_context(shoal.open(self._home_of(stored), read_only=True, cache_bytes=cache_bytes))
        for _ in range(2):  # the second fills the cache
            _step(asked, "query")(db)
        return partial(_step(asked, "query"), db)

    def on_workers(self, asked: ab_workload.Workload) -> Work:
        scheduler = self._stack.enter_context(trial_cluster(2))
        db = self._stack.enter_context(shoal.open(self._home_of(self._large), read_only=True, scheduler=scheduler))
        for _ in range(2):
            _step(asked, "query")(db)
        return partial(_step(asked, "query"), db)

    def command(self) -> Work:
        rng, count = np.random.default_rng(0), 50_000
        users = pa.table({"uid": np.arange(count), "variant": rng.choice(["control", "new"], count)})
        events = pa.table({"uid": rng.integers(0, count, 5000), "spent": rng.lognormal(3, 1, 5000)})
        pyarrow.csv.write_csv(users, self._own / "users.csv")
        pyarrow.csv.write_csv(events, self._own / "events.csv")
        command = [sys.executable, "-P", "-m", "shoal", "ab", "users.csv", "events.csv", "--unit", "uid"]
        return partial(subprocess.run, command, check=True, capture_output=True)

    def sql(self, text: str, count: int) -> Work:
        db = self._stack.enter_context(shoal.open(self._home_of(self._large), read_only=True))
        db.sql(text)
        return lambda: [db.sql(text) for _ in range(count)]

    def load_with_view(self) -> Work:
        def work() -> None:
            with self._new_home() as db:
                self._load_detail(db)

        return work

    def reports(self) -> Work:
        self._load_detail(db := self._stack.enter_context(self._new_home()))
        drawn = [each.sql for each in report_workload.draw_reports(1, 100)]
        routed = [text for text in drawn if "medium" not in text and "large" not in text]
        return lambda: [db.sql(text) for text in routed]

    def small_loads(self, group: str | None) -> Work:
        def work() -> None:
            rng = np.random.default_rng(0)
            with self._new_home() as db:
                for _ in range(300):
                    rows = pa.table({"uid": rng.integers(0, 2**40, 3), "amount": rng.random(3)})
                    db.load("t", rows, bucket_by="uid", colocate_with=group)

        return work

    def commits(self) -> Work:
        def work() -> None:
            with self._new_home() as db:
                catalog = db.catalog
                table = catalog.create_table("t", {"k": "INT"}, partition_by="k")
                [partition] = catalog.add_partitions(table, [(0, 1)])
                for number in range(2000):
                    catalog.commit(catalog.new_load(table, f"l{number}", [catalog.new_rowset(partition, [0], 1, 1)]))

        return work

    def replicated_commits(self) -> Work:
        home, ensemble = self._own / "replicated", self._stack.enter_context(zookeeper.running())
        command = ["meta", "replicate", "--home", str(home), "--zookeeper", ensemble.hosts]
        subprocess.run([sys.executable, "-m", "shoal", *command], check=True, capture_output=True)
        catalog = self._stack.enter_context(shoal.open_catalog(home))
        make = load_maker(catalog)
        return lambda: [catalog.commit(make()) for _ in range(500)]

    def restart(self) -> Work:
        home = self._own / "catalog"
        with shoal.open_catalog(home) as catalog:
            for number in range(round(100 * self._scale)):
                table = catalog.create_table(f"t{number}", {"k": "INT"}, buckets=100, partition_by="k")
                partitions = catalog.add_partitions(table, [(at, at + 1) for at in range(100)])
                rowsets = [catalog.new_rowset(each, range(100), 1, 1) for each in partitions]
                catalog.commit(catalog.new_load(table, f"l{number}", rowsets))

        def work() -> None:
            with shoal.open_catalog(home) as catalog:
                catalog.snapshot().tablets(catalog.snapshot().table("t0"))
                catalog.reserve_ids()
                catalog.checkpoint()

        return work

    def csv_load(self) -> Work:
        file = self._csv()

        def work() -> None:
            with self._new_home() as db:
                db.load("t", file, bucket_by="uid")

        return work

    def stream_load(self) -> Work:
        import httpx

        from shoal.drills.servers import Server

        body, server = self._csv().read_bytes(), self._stack.enter_context(Server(self._own / "served"))
        server.connect().sql("CREATE TABLE t (uid BIGINT, day DATE, amount DOUBLE) DISTRIBUTED BY HASH(uid) BUCKETS 16")
        url, login = f"{server.endpoint.url}/api/main/t/_stream_load", ("root", server.endpoint.password)
        headers = {"format": "csv_with_names", "column_separator": ","}

        def work() -> None:
            reply = httpx.put(url, content=body, headers=headers, auth=login, timeout=600, trust_env=False).json()
            if reply["Status"] != "Success":
                raise SystemExit(reply["Message"])

        return work

    @contextmanager
    def _new_home(self) -> Iterator[shoal.Database]:
        with tempfile.TemporaryDirectory(dir=self._own) as home, shoal.open(home) as db:
            yield db

    def _loaded(self, work: ab_workload.Workload) -> Path:
        _step(work, "generate")()
        with shoal.open(home := self._own / work.folder.name) as db:
            _step(work, "load")(db)
        return home

    def _load_detail(self, db: shoal.Database) -> None:
        db.sql(f"{report_workload.TABLE}; {_VIEW}")
        db.load("detail", report_workload.write_detail(self._data / f"report-{self._scale:g}", self._scale / 10))

    def _csv(self) -> Path:
        rng, count = np.random.default_rng(0), round(5_000_000 * self._scale)
        days = np.datetime64("2026-01-01") + rng.integers(0, 14, count)
        rows = pa.table({"uid": rng.integers(0, 2**40, count), "day": days, "amount": rng.random(count).round(2)})
        pyarrow.csv.write_csv(rows, file := self._own / "rows.csv")
        return file


def _serve(data: Path, own: Path, scale: float) -> None:
    """Reads a part's name, and prints its seconds. The first time, it is prepared and run once before."""
    with ExitStack() as stack:
        parts, prepared = Side(data, own, scale, stack).parts(), dict[str, Work]()
        for name in map(str.strip, sys.stdin):
            if name not in prepared:
                stack.close()
                prepared[name] = parts[name]()
                prepared[name]()
            started = time.perf_counter()
            prepared[name]()
            print(time.perf_counter() - started, flush=True)


@contextmanager
def _side(checkout: Path, data: Path, scale: float) -> Iterator[Callable[[str], float]]:
    scratch = tempfile.TemporaryDirectory(dir=data)
    own = scratch.name
    command = [sys.executable, "-P", __file__, "--serve", own, "--folder", str(data), "--scale", str(scale)]
    # An installed package has its bytecode, so both sides may write theirs.
    environment = os.environ | {"PYTHONPATH": str(checkout), "PYTHONDONTWRITEBYTECODE": ""}
    with (
        scratch,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment, cwd=own
        ) as process,
    ):

        def seconds(name: str) -> float:
            assert process.stdin and process.stdout
            print(name, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield seconds


def _export(commit: str, target: Path) -> None:
    """It is kept between runs, with the kernels that it has compiled."""
    if not target.exists():
        target.mkdir()
        archive = subprocess.run(["git", "archive", commit], check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", target], input=archive, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="e920f70", help="a commit; default: that of release 0.1.0")
    parser.add_argument("--only", nargs="+", default=[""], help="words from the names of the parts to run")
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="where the data is kept between runs")
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    data = options.folder.resolve()
    if options.serve:
        _serve(data, options.serve, options.scale)
        return
    data.mkdir(parents=True, exist_ok=True)
    _export(options.against, earlier := data / options.against)
    names = [name for name in Side(data, data, 1, ExitStack()).parts() if any(each in name for each in options.only)]
    rows = []
    with _side(earlier, data, options.scale) as old, _side(Path(__file__).parents[1], data, options.scale) as new:
        for name in names:
            turns = []
            for turn in range(options.turns):  # whoever goes second finds the machine in another state
                turns.append((old(name), new(name)) if turn % 2 else (new(name), old(name))[::-1])
            change = statistics.median(ours / theirs for theirs, ours in turns) - 1
            medians = (f"{statistics.median(each):.3f}" for each in zip(*turns, strict=True))
            rows.append((name, *medians, f"{change:+.1%}"))
            say(" ".join(rows[-1]))
    report("Seconds, and the median change in a turn", ("work", options.against, "this checkout", "change"), rows)


if __name__ == "__main__":
    main()
