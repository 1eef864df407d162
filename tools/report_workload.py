"""The workload `report`: a detail table like Xiaomi's, and the queries of an experiment report."""

import random
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

DAYS = [date(2026, 1, 1) + timedelta(days=n) for n in range(4)]
IDS = [str(154_000 + 7 * n) for n in range(200)]
TIERS = (
    {f"small_{n}": n for n in range(2, 9)},
    {f"medium_{n}": n for n in (10, 15, 20, 30, 50, 70, 100)},
    {f"large_{n}": n for n in (1000, 2500, 6000, 15_000, 40_000, 100_000)},
)
METRICS = ("views", "clicks", "seconds")
TABLE = f"""CREATE TABLE detail (day DATE NOT NULL, user_id VARCHAR(64), exp_id VARCHAR(64),
    {", ".join(f"{name} VARCHAR(16)" for tier in TIERS for name in tier)}, {", ".join(f"{m} INT" for m in METRICS)})
    DUPLICATE KEY(day) AUTO PARTITION BY RANGE (date_trunc(day, 'day')) () DISTRIBUTED BY HASH(user_id) BUCKETS 16"""


class Report(NamedTuple):
    kind: str  # sum or distinct
    id: str
    template: str  # {} is the test for the id

    @property
    def sql(self) -> str:
        return self.template.format(f"find_in_set('{self.id}', exp_id) > 0")


def write_detail(folder: Path, scale: float) -> list[Path]:
    """A user keeps their experiments. Every row draws its dimensions afresh, which is the worst case for a rollup."""
    rng, user_count, row_count = np.random.default_rng(3), int(1e6 * scale), int(5e6 * scale)
    folder.mkdir(parents=True, exist_ok=True)
    users = pa.array([f"{each:016x}" for each in rng.integers(2**63, size=user_count).tolist()])
    layers = [pa.array(IDS).take(40 * layer + rng.integers(40, size=user_count)) for layer in range(5)]
    lists, files = pc.binary_join_element_wise(*layers, ","), [folder / f"{day}.parquet" for day in DAYS]
    for day, file in zip(DAYS, files, strict=True) if not files[-1].exists() else ():
        who = rng.integers(user_count, size=row_count)
        columns = {"day": pa.repeat(day, row_count), "user_id": users.take(who), "exp_id": lists.take(who)}
        for name, count in (each for tier in TIERS for each in tier.items()):
            weights = 1 / np.arange(1, count + 1) ** (2 if name in TIERS[0] else 1)
            drawn = rng.choice(count, row_count, p=weights / weights.sum())
            columns[name] = pa.array([f"v{n}" for n in range(count)]).take(drawn)
        columns |= {
            m: rng.poisson(mean, row_count).astype(np.int32) for m, mean in zip(METRICS, (8, 0.7, 300), strict=True)
        }
        pq.write_table(pa.table(columns), file, compression="zstd")
    return files


def draw_reports(seed: int, count: int = 200) -> list[Report]:
    """Each dimension by itself comes from the three tiers with 80%, 15% and 5%."""
    rng, reports = random.Random(seed), []
    for number in range(count):
        tiers = rng.choices(TIERS, (80, 15, 5), k=rng.randint(1, 3))
        keys = ", ".join(name for tier in TIERS for name in rng.sample(list(tier), tiers.count(tier)))
        length = rng.randint(1, len(DAYS))
        first, kind = rng.randint(0, len(DAYS) - length), ("sum", "distinct")[number % 2]
        figure = f"sum({rng.choice(METRICS)})" if kind == "sum" else "count(DISTINCT user_id)"
        days = f"day BETWEEN '{DAYS[first]}' AND '{DAYS[first + length - 1]}'"
        template = f"SELECT {keys}, {figure} FROM detail WHERE {days} AND {{}} GROUP BY {keys}"
        reports.append(Report(kind, rng.choice(IDS), template))
    return reports
