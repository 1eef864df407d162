"""The `ab-large` and `ab-wide` workloads: their seeded generator, and how Shoal loads and queries them."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import shoal

DAY_COUNT = 14
ACTIVE_SHARE = 40 / 5 / DAY_COUNT  # gives 8 rows a user
FIRST_DAY = np.datetime64("2026-01-01")
LAYOUT: dict[str, Any] = {"bucket_by": "uid", "colocate_with": "users"}
_KINDS = ("views", "clicks", "watch", "revenue")

# By experiment, group and platform: the users, each total's mean and variance, and clicks per view.
Answer = dict[tuple[object, ...], list[Any]]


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


def generate(work: Workload) -> None:
    """Writes events/ with a file a day and assignments.parquet, unless they are there already."""
    if (work.folder / "complete").exists():
        return
    if work.tiny.user_count != work.user_count:
        generate(work.tiny)
    (work.folder / "events").mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(145)
    ids = pa.array(rng.choice(2**40, work.user_count, replace=False))
    ids = pc.binary_join_element_wise("user", ids.cast(pa.string()), "-") if work.has_text_ids else ids
    for day in range(DAY_COUNT):
        active = ids.take(rng.permutation(np.flatnonzero(rng.random(work.user_count) < ACTIVE_SHARE)))
        events = {"uid": active, "day": np.full(len(active), FIRST_DAY + day)}
        events |= {name: _values(rng, name, len(active)) for name in work.totals}
        pq.write_table(pa.table(events), work.folder / f"events/{day:02}.parquet", compression="zstd")
    parts = _assignments(work, rng, ids)
    first = next(parts)
    with pq.ParquetWriter(work.folder / "assignments.parquet", first.schema, compression="zstd") as writer:
        writer.write_table(first)
        for part in parts:
            writer.write_table(part)
    (work.folder / "complete").touch()


def load(db: shoal.Database, work: Workload) -> int:
    """Returns the rows loaded."""
    events = db.load("events", str(work.folder / "events/*.parquet"), partition_by="day", **LAYOUT)
    return events.rows + db.load("assignments", work.folder / "assignments.parquet", **LAYOUT).rows


def query(db: shoal.Database, work: Workload, **options: Any) -> Answer:
    metrics = {name: f"sum({name})" for name in work.totals} | {"ctr": "ratio(sum(clicks), sum(views))"}
    roles: dict[str, Any] = {"unit": "uid", "group": "grp", "control": "A", "experiment_column": "experiment"}
    result = db.ab(
        "assignments", "events", experiment=work.experiments, by="platform", metrics=metrics, **roles, **options
    )
    return {
        (experiment["name"], group, split["value"]): [
            users,
            *(split["metrics"][name][group][figure] for name in work.totals for figure in ("mean", "variance")),
            split["metrics"]["ctr"][group]["mean"],
        ]
        for experiment in result.experiments
        for split in experiment["splits"]
        for group, users in split["users"].items()
    }


def warm_up(work: Workload, **options: Any) -> None:
    """Imports and compiles, on other data. The third run reads the cache."""
    with tempfile.TemporaryDirectory(dir=work.folder) as home, shoal.open(home) as db:
        load(db, work.tiny)
        for _ in range(3):
            query(db, work, **options)


def clear_cache(home: Path) -> None:
    shutil.rmtree(home / "cache", ignore_errors=True)


def require_same(answer: Answer, expected: Answer, who: str) -> None:
    if answer.keys() != expected.keys() or not all(np.allclose(answer[k], expected[k], 1e-9, 0) for k in expected):
        raise SystemExit(f"{who} and Shoal disagree.")
