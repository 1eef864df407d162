"""Writes the two small files that `make demo` analyses: python -m tools.example_data FOLDER."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

USER_COUNT = 20_000
FIRST_DAY = np.datetime64("2026-03-02")


def write_example(folder: Path) -> None:
    """A checkout experiment, in which the new page makes users 15% more likely to buy."""
    rng = np.random.default_rng(7)
    is_new = rng.random(USER_COUNT) < 0.5
    user_ids, joined = 100_000 + np.arange(USER_COUNT), FIRST_DAY + rng.integers(0, 7, USER_COUNT)
    buyers = np.arange(USER_COUNT).repeat(rng.poisson(np.where(is_new, 0.345, 0.3)))
    tables = {
        "assignments": {
            "user_id": user_ids,
            "variant": np.where(is_new, "new_page", "control"),
            "joined": joined,
            "platform": rng.choice(["android", "ios", "web"], USER_COUNT),
        },
        "purchases": {
            "user_id": user_ids[buyers],
            "day": joined[buyers] + rng.integers(-1, 10, len(buyers)),
            "amount": rng.lognormal(3, 0.6, len(buyers)).round(2),
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, columns in tables.items():
        pyarrow.csv.write_csv(pa.table(columns), folder / f"{name}.csv")


if __name__ == "__main__":
    write_example(Path(sys.argv[1]))
