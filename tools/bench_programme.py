"""100 experiments of 50 metrics over three sources: as a programme, and with one shared setting."""

import shutil
import statistics
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import shoal
from tools.measure import in_new_process, report, run_benchmarks, say, timed

EXPERIMENT_COUNT, DAY_COUNT, RUN_COUNT = 100, 28, 5
USER_COUNT = 1_000_000
ROWS_PER_USER = {"exposures": 10, "log": 20, "orders": 3, "timings": 5}
COLUMNS = {"log": ["kind"], "orders": ["shelf", "amount"], "timings": ["screen", "ms"]}
FIRST_DAY = date(2024, 3, 1)
METRICS = {
    **{f"kind_{at}": f"count(log.*) filter (where kind = {at})" for at in range(10)},
    **{f"has_{at}": f"count(log.*) filter (where kind = {at}) > 0" for at in range(10)},
    **{f"spent_{at}": f"sum(amount) filter (where shelf = {at})" for at in range(10)},
    **{f"basket_{at}": f"ratio(sum(amount), count(orders.*) filter (where shelf >= {at}))" for at in range(5)},
    **{f"screen_{at}": f"avg(ms) filter (where screen = {at})" for at in range(10)},
    **{f"days_{at}": f"active_days(kind >= {at})" for at in range(5)},
}


def generate(home: Path, user_count: int) -> None:
    rng = np.random.default_rng(0)
    with shoal.open(home) as db:
        for name, per_user in ROWS_PER_USER.items():
            count = user_count * per_user
            uid, seconds = rng.integers(0, user_count, count), rng.integers(0, DAY_COUNT * 86_400, count)
            small, amounts = rng.integers(0, 10, count), rng.exponential(20, count).round(2)
            columns: dict[str, Any] = dict(zip(COLUMNS.get(name, ()), (small, amounts), strict=False))
            if name == "exposures":  # Each user is in ten of the experiments.
                uid, which = np.divmod(np.arange(count), per_user)
                numbers = (rng.integers(0, EXPERIMENT_COUNT, user_count)[uid] + 7 * which) % EXPERIMENT_COUNT
                names = pa.array([f"e{at}" for at in range(EXPERIMENT_COUNT)]).take(numbers)
                columns = {"experiment": names, "variant": pa.array(["A", "B"]).take(small % 2)}
            times = np.datetime64(FIRST_DAY, "us") + seconds.astype("timedelta64[s]")
            db.load(name, pa.table({"uid": uid, "ts": times, **columns}), bucket_by="uid", colocate_with="users")


def _own_settings(at: int, *, is_staggered: bool) -> dict[str, Any]:
    """Unless they are staggered, the dates differ only outside the data, so that no experiment has less to do."""
    shift = timedelta(at % 10 if is_staggered else -(at % 10))
    return {
        "control": "AB"[at % 2],
        "split": {"A": 50 + at / 1000, "B": 50},
        "start": FIRST_DAY + shift,
        "end": FIRST_DAY + timedelta(DAY_COUNT) - shift,
        "trigger": f"kind <> {at % 10} and kind < {10 + at}",
        "primary": list(METRICS)[at % 40],
        "guardrails": f"screen_{at % 10}",
        "alpha": 0.01 + at / 2000,
        "hypothesis": f"Change {at} helps.",
    }


def time_runs(home: Path, way: str) -> float:
    options: dict[str, Any] = {"unit": "uid", "assigned_at": "ts", "event_time": "ts", "metrics": METRICS}
    options |= {"lower_is_better": [f"screen_{at}" for at in range(10)], "sequential": True, "incremental": True}
    if way == "one shared setting":
        options |= {"control": "A", "trigger": "kind <> 0 and kind < 10", "primary": "kind_0", "guardrails": "screen_0"}
    else:
        options["experiments"] = {
            f"e{at}": _own_settings(at, is_staggered="staggered" in way) for at in range(EXPERIMENT_COUNT)
        }
    sources = {name: name for name in list(ROWS_PER_USER)[1:]}
    with shoal.open(home) as db:
        times = []
        for _ in range(RUN_COUNT + 1):
            db.sql("DROP TABLE IF EXISTS shoal_readouts FORCE")  # Otherwise an unchanged readout would not be stored.
            seconds, result = timed(lambda: db.ab("exposures", sources, **options))
            if len(result.experiments) != EXPERIMENT_COUNT:
                raise RuntimeError(f"Some experiments have no results: {result.absent[:1]}")
            times.append(seconds)
    return statistics.median(times[1:])


def programme(folder: Path, scale: float) -> None:
    home = folder / f"programme-{scale:g}"
    shutil.rmtree(home, ignore_errors=True)
    in_new_process(generate, home, round(USER_COUNT * scale))
    rows, shared = [], 0.0
    for way in ("one shared setting", "a programme", "a programme with staggered dates"):
        seconds, peak_bytes = in_new_process(time_runs, home, way)
        shared = shared or seconds
        rows.append((way, f"{seconds:.2f} s", f"{seconds / shared:.2f}x", f"{peak_bytes / 1e6:,.0f} MB"))
        say(str(rows[-1]))
    report(f"{round(USER_COUNT * scale):,} users", ("run", "time", "of the shared setting's", "peak memory"), rows)


if __name__ == "__main__":
    run_benchmarks(__doc__, {"programme": programme})
