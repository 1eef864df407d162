"""The `ab-large` and `ab-wide` workloads: their seeded generator, and how Shoal loads and queries them."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import shoal
from shoal.expressions.duckdb_pool import literal

DAY_COUNT = 14
ACTIVE_SHARE = 40 / 5 / DAY_COUNT  # gives 8 rows a user
FIRST_DAY = np.datetime64("2026-01-01")
LAYOUT: dict[str, Any] = {"bucket_by": "uid", "colocate_with": "users"}
_KINDS = ("views", "clicks", "watch", "revenue")

# By experiment, group and platform: the users, each total's mean and variance, and clicks per view.
Answer = dict[tuple[object, ...], list[Any]]


class AnyWorkload(Protocol):
    """What a benchmark needs of a workload, for Shoal and for its peers."""

    @property
    def folder(self) -> Path: ...
    @property
    def home(self) -> Path: ...
    @property
    def title(self) -> str: ...
    @property
    def patterns(self) -> dict[str, str]: ...
    @property
    def tiny(self) -> "AnyWorkload": ...
    @property
    def day_count(self) -> int: ...
    def generate(self) -> None: ...
    def load(self, db: shoal.Database, days: range | None = None) -> int: ...
    def query(self, db: shoal.Database, **options: Any) -> Answer: ...
    def queries(self, hint: str = "") -> dict[str, str]: ...
    def polars_query(self, frames: Mapping[str, Any]) -> Any: ...
    def answer(self, rows: Iterable[Sequence[Any]]) -> Answer: ...


class Workload(NamedTuple):
    folder: Path
    user_count: int
    has_text_ids: bool
    totals: tuple[str, ...]  # columns of the events, whose kinds repeat
    experiments: tuple[str, ...]
    share: float  # of the users, in each experiment

    @property
    def home(self) -> Path:
        return self.folder / "home"

    @property
    def tiny(self) -> "Workload":
        """For imports and compilation."""
        return self._replace(folder=self.folder / "tiny", user_count=60_000)

    @property
    def title(self) -> str:
        return f"{self.folder.name}, {len(self.experiments)} of its experiments"

    @property
    def patterns(self) -> dict[str, str]:
        """Each table's files."""
        return {"events": f"{self.folder}/events/*.parquet", "assignments": f"{self.folder}/assignments.parquet"}

    def generate(self) -> None:
        """Writes events/ with a file a day and assignments.parquet, unless they are there already."""
        if (self.folder / "complete").exists():
            return
        if self.tiny.user_count != self.user_count:
            self.tiny.generate()
        (self.folder / "events").mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(145)
        ids = pa.array(rng.choice(2**40, self.user_count, replace=False))
        ids = pc.binary_join_element_wise("user", ids.cast(pa.string()), "-") if self.has_text_ids else ids
        for day in range(DAY_COUNT):
            active = ids.take(rng.permutation(np.flatnonzero(rng.random(self.user_count) < ACTIVE_SHARE)))
            events = {"uid": active, "day": np.full(len(active), FIRST_DAY + day)}
            events |= {name: _values(rng, name, len(active)) for name in self.totals}
            pq.write_table(pa.table(events), self.folder / f"events/{day:02}.parquet", compression="zstd")
        parts = _assignments(self, rng, ids)
        first = next(parts)
        with pq.ParquetWriter(self.folder / "assignments.parquet", first.schema, compression="zstd") as writer:
            writer.write_table(first)
            for part in parts:
                writer.write_table(part)
        (self.folder / "complete").touch()

    @property
    def day_count(self) -> int:
        return DAY_COUNT

    def load(self, db: shoal.Database, days: range | None = None) -> int:
        """Returns the rows loaded. The assignments come with the first day."""
        paths = [self.folder / f"events/{day:02}.parquet" for day in days or range(DAY_COUNT)]
        events = db.load("events", paths, partition_by="day", **LAYOUT)
        if days and days[0] > 0:
            return events.rows
        return events.rows + db.load("assignments", self.folder / "assignments.parquet", **LAYOUT).rows

    def query(self, db: shoal.Database, **options: Any) -> Answer:
        metrics = {name: f"sum({name})" for name in self.totals} | {"ctr": "ratio(sum(clicks), sum(views))"}
        roles: dict[str, Any] = {"unit": "uid", "group": "grp", "control": "A", "experiment_column": "experiment"}
        result = db.ab(
            "assignments", "events", experiment=self.experiments, by="platform", metrics=metrics, **roles, **options
        )
        return {
            (experiment["name"], group, split["value"]): [
                users,
                *(split["metrics"][name][group][figure] for name in self.totals for figure in ("mean", "variance")),
                split["metrics"]["ctr"][group]["mean"],
            ]
            for experiment in result.experiments
            for split in experiment["splits"]
            for group, users in split["users"].items()
        }

    def queries(self, hint: str = "") -> dict[str, str]:
        chosen = f"(SELECT * FROM assignments WHERE experiment IN ({', '.join(map(literal, self.experiments))}))"
        figures = ", ".join(f"avg({name}), var_samp({name})" for name in self.totals)
        rollup = f"""SELECT experiment, grp, platform, count(*), {figures}, sum(clicks) / sum(views)
            FROM users GROUP BY 1, 2, 3"""
        filled = ", ".join(f"coalesce({name}, 0) AS {name}" for name in self.totals)
        sums = ", ".join(f"coalesce(sum({name}), 0) AS {name}" for name in self.totals)
        on = "a.uid = e.uid AND e.day >= a.first_day"
        plans = {
            "outer join, then totals": f"""
                WITH users AS (
                    SELECT experiment, grp, platform, {sums} FROM {chosen} a LEFT JOIN events e ON {on}
                    GROUP BY a.uid, experiment, grp, platform)
                {rollup}""",
            "totals, then outer join": f"""
                WITH totals AS (
                    SELECT {hint} a.uid AS uid, experiment AS own, {sums} FROM events e JOIN {chosen} a ON {on}
                    GROUP BY 1, 2
                ), users AS (
                    SELECT experiment, grp, platform, {filled}
                    FROM {chosen} a LEFT JOIN totals t ON a.uid = t.uid AND a.experiment = t.own)
                {rollup}""",
        }
        return dict(reversed(plans.items()))  # the one that is usually faster first, so that the other runs only once

    def polars_query(self, frames: Mapping[str, Any]) -> Any:
        import polars as pl

        events, assignments = frames["events"], frames["assignments"]
        chosen = assignments.filter(pl.col("experiment").is_in(list(self.experiments)))
        keys = ["uid"] if len(self.experiments) == 1 else ["uid", "experiment"]
        counted = events.join(chosen.select(*keys, "first_day"), on="uid").filter(pl.col("day") >= pl.col("first_day"))
        users = chosen.join(counted.group_by(keys).agg(pl.col(self.totals).sum()), on=keys, how="left").fill_null(0)
        figures = [each for n in self.totals for each in (pl.mean(n).alias(f"m{n}"), pl.var(n).alias(f"v{n}"))]
        ratio = (pl.sum("clicks") / pl.sum("views")).alias("ratio")
        return users.group_by("experiment", "grp", "platform").agg(pl.len(), *figures, ratio)

    def answer(self, rows: Iterable[Sequence[Any]]) -> Answer:
        """Puts a peer's rows in the form that `query` returns."""
        return {(row[0], row[1], row[2]): [float(value) for value in row[3:]] for row in rows}


def large(parent: Path, scale: float) -> Workload:
    experiments = tuple(f"exp{number}" for number in range(8))
    return Workload(parent / f"ab-large-{scale:g}", round(5_000_000 * scale), False, _KINDS, experiments, 0.5)


def wide(parent: Path, scale: float) -> Workload:
    totals = tuple(f"{_KINDS[at % 4]}{at // 4 or ''}" for at in range(50))
    experiments = tuple(f"exp{number:02}" for number in range(100))
    return Workload(parent / f"ab-wide-{scale:g}", round(500_000 * scale), True, totals, experiments, 0.05)


def _values(rng: np.random.Generator, name: str, count: int) -> Any:
    if name.startswith("revenue"):
        return np.where(rng.random(count) < 0.05, rng.lognormal(2, 1, count), 0.0)
    if name.startswith("watch"):
        return rng.integers(0, 7201, count, np.int32)
    return rng.poisson(8 if name.startswith("views") else 0.7, count).astype(np.int32)


def _assignments(work: Workload, rng: np.random.Generator, ids: pa.Array) -> Iterator[pa.Table]:
    platforms = rng.integers(0, 4, work.user_count)
    for name in work.experiments:
        members = np.flatnonzero(rng.random(work.user_count) < work.share)
        count = len(members)
        yield pa.table(
            {
                "uid": ids.take(members),
                "experiment": pa.repeat(name, count),
                "grp": pa.array(["A", "B", "C"]).take(rng.integers(0, 3, count)),
                "first_day": FIRST_DAY + np.minimum(rng.geometric(0.35, count) - 1, DAY_COUNT - 1),
                "platform": pa.array(["android", "ios", "tv", "web"]).take(platforms[members]),
            }
        )


def warm_up(work: AnyWorkload, **options: Any) -> None:
    """Imports and compiles, on other data. The third run reads the cache."""
    with tempfile.TemporaryDirectory(dir=work.folder) as home, shoal.open(home) as db:
        work.tiny.load(db)
        for _ in range(3):
            work.tiny.query(db, **options)


def clear_cache(home: Path) -> None:
    shutil.rmtree(home / "cache", ignore_errors=True)


def require_same(answer: Answer, expected: Answer, who: str) -> None:
    def is_same(key: tuple[object, ...]) -> bool:
        return np.allclose(np.array(answer[key], float), np.array(expected[key], float), 1e-9, 1e-10, equal_nan=True)

    if answer.keys() != expected.keys() or not all(map(is_same, expected)):
        raise SystemExit(f"{who} and Shoal disagree.")
