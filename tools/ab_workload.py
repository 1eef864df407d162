"""The `ab-large` workload: its seeded generator, and how Shoal loads and queries it."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shoal

USER_COUNT = 5_000_000
DAY_COUNT = 14
ACTIVE_SHARE = 40 / 5 / DAY_COUNT  # gives 40 million rows
EXPERIMENTS = tuple(f"exp{number}" for number in range(8))
FIRST_DAY = np.datetime64("2026-01-01")
TOTALS = ("views", "clicks", "watch", "revenue")

# By experiment, group and platform: the users, each total's mean and variance, and clicks per view.
Answer = dict[tuple[str, str, str], list[float]]


def generate(folder: Path, scale: float) -> None:
    """Writes events/ with a file a day and assignments.parquet, unless they are there already."""
    if (folder / "complete").exists():
        return
    (folder / "events").mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(145)
    user_count = round(USER_COUNT * scale)
    user_ids = rng.choice(2**40, user_count, replace=False)
    for day in range(DAY_COUNT):
        active = rng.permutation(user_ids[rng.random(user_count) < ACTIVE_SHARE])
        count = len(active)
        events = {
            "uid": active,
            "day": np.full(count, FIRST_DAY + day),
            "views": rng.poisson(8, count).astype(np.int32),
            "clicks": rng.poisson(0.7, count).astype(np.int32),
            "watch": rng.integers(0, 7201, count, np.int32),
            "revenue": np.where(rng.random(count) < 0.05, rng.lognormal(2, 1, count), 0.0),
        }
        pq.write_table(pa.table(events), folder / f"events/{day:02}.parquet", compression="zstd")
    platforms = rng.integers(0, 4, user_count)
    parts = []
    for name in EXPERIMENTS:
        members = np.flatnonzero(rng.random(user_count) < 0.5)
        count = len(members)
        assignments = {
            "uid": user_ids[members],
            "experiment": pa.repeat(name, count),
            "grp": pa.array(["A", "B", "C"]).take(rng.integers(0, 3, count)),
            "first_day": FIRST_DAY + np.minimum(rng.geometric(0.35, count) - 1, DAY_COUNT - 1),
            "platform": pa.array(["android", "ios", "tv", "web"]).take(platforms[members]),
        }
        parts.append(pa.table(assignments))
    pq.write_table(pa.concat_tables(parts), folder / "assignments.parquet", compression="zstd")
    (folder / "complete").touch()


def load(db: shoal.Database, folder: Path) -> int:
    """Returns the rows loaded."""
    layout: dict[str, Any] = {"bucket_by": "uid", "colocate_with": "users"}
    events = db.load("events", str(folder / "events/*.parquet"), partition_by="day", **layout)
    return events.rows + db.load("assignments", folder / "assignments.parquet", **layout).rows


def query(db: shoal.Database, experiments: tuple[str, ...]) -> Answer:
    metrics = {name: f"sum({name})" for name in TOTALS} | {"ctr": "ratio(sum(clicks), sum(views))"}
    result = db.ab(
        "assignments",
        "events",
        unit="uid",
        group="grp",
        control="A",
        experiment_column="experiment",
        experiment=experiments,
        by="platform",
        metrics=metrics,
    )
    return {
        (experiment["name"], group, split["value"]): [
            users,
            *(split["metrics"][name][group][figure] for name in TOTALS for figure in ("mean", "variance")),
            split["metrics"]["ctr"][group]["mean"],
        ]
        for experiment in result.experiments
        for split in experiment["splits"]
        for group, users in split["users"].items()
    }
