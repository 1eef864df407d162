"""Writes the two small files that `make demo` analyses: python -m tools.example_data FOLDER."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

USER_COUNT = 20_000
START = np.datetime64("2026-03-02T00:00:00")
DAY_SECONDS = 86_400
# Each kind of event: how many a typical user has in a day, and the new page's factor on that.
KINDS = {"view": (0.2, 1.0), "add_to_cart": (0.06, 1.1), "purchase": (0.025, 1.15), "error": (0.01, 1.0)}


def write_example(folder: Path) -> None:
    """A checkout experiment. Users are first exposed within one week, and the log runs a week before and after it."""
    rng = np.random.default_rng(7)
    user_ids, habits = 100_000 + np.arange(USER_COUNT), rng.gamma(2, 0.5, USER_COUNT)
    is_new, exposed = rng.random(USER_COUNT) < 0.5, rng.integers(0, 7 * DAY_SECONDS, USER_COUNT)
    exposures = {
        "user_id": user_ids,
        "variant": np.where(is_new, "new_page", "control"),
        "exposed_at": START + exposed,
        "platform": rng.choice(["android", "ios", "web"], USER_COUNT),
    }
    events = []
    for kind, (rate, factor) in KINDS.items():
        who = np.arange(USER_COUNT).repeat(rng.poisson(21 * rate * factor * habits))
        seconds = rng.integers(-7 * DAY_SECONDS, 14 * DAY_SECONDS, len(who))
        # Drawn at the new page's rate, and thinned for those who have not seen it.
        happens = (is_new[who] & (seconds >= exposed[who])) | (rng.random(len(who)) < 1 / factor)
        amounts = rng.lognormal(3, 0.6, len(who)).round(2) if kind == "purchase" else pa.nulls(len(who), pa.float64())
        rows = {"user_id": user_ids[who], "ts": START + seconds, "event": np.full(len(who), kind), "amount": amounts}
        events.append(pa.table(rows).filter(happens))
    folder.mkdir(parents=True, exist_ok=True)
    pyarrow.csv.write_csv(pa.table(exposures), folder / "assignments.csv")
    pyarrow.csv.write_csv(pa.concat_tables(events).sort_by("ts"), folder / "events.csv")


if __name__ == "__main__":
    write_example(Path(sys.argv[1]))
