"""Writes the two files of the made-up shop in docs/tutorial.md. `python shop.py next` writes one more day.

It needs nothing but Python, and always writes the same rows.
"""

import csv
import random
import sys
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path

FIRST_DAY = datetime(2026, 2, 2)
LAUNCH = datetime(2026, 3, 2)
LAST_DAY = datetime(2026, 3, 23)  # Only `next` writes this one.
USER_COUNT = 30_000

Row = tuple[object, ...]


def visits_of(rng: random.Random) -> Iterator[datetime]:
    days_apart, time = rng.uniform(2, 20), FIRST_DAY
    while (time := time + timedelta(seconds=round(rng.expovariate(1 / days_apart) * 86_400))) < LAST_DAY + timedelta(1):
        yield time


def rows_of(user: int) -> Iterator[tuple[str, datetime, Row]]:
    """Yields the file, the time and the row of all that one user does."""
    rng = random.Random(user)
    platform = rng.choice(["android", "ios", "web"])
    keenness, basket = rng.betavariate(1, 3), rng.lognormvariate(3.2, 0.5)
    groups: dict[str, str] = {}
    for time in visits_of(rng):
        if time.hour == 23 and time.minute >= 58:  # A visit ends on the day that it began.
            continue
        if time >= LAUNCH and not groups:
            new_share = 0.1 if time < LAUNCH + timedelta(4) else 0.5
            groups["checkout"] = rng.choice(["control", "one_page"])
            groups["search"] = "semantic" if rng.random() < new_share else "keywords"
            groups["banner"] = rng.choice(["control", "animated"])
            for experiment, group in groups.items():
                yield "exposures", time, (user, time, experiment, group, platform)
        yield "events", time, (user, time, "visit", "")
        if rng.random() < (0.085 if groups.get("banner") == "animated" else 0.06):
            yield "events", time, (user, time + timedelta(seconds=5), "error", "")
        if rng.random() < 0.5:
            yield "events", time, (user, time + timedelta(seconds=20), "search", "")
        if rng.random() < keenness * 1.5:
            yield "events", time, (user, time + timedelta(seconds=60), "cart", "")
            if rng.random() < (0.56 if groups.get("checkout") == "one_page" else 0.5):
                amount = round(basket * rng.lognormvariate(0, 0.3), 2)
                yield "events", time, (user, time + timedelta(seconds=90), "purchase", amount)


def write(path: Path, header: Sequence[str], rows: Sequence[Row]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *sorted(rows, key=lambda row: str(row[1]))])


def main(*, is_next: bool) -> None:
    rows = [each for user in range(1, USER_COUNT + 1) for each in rows_of(user) if (each[1] >= LAST_DAY) == is_next]
    headers = {
        "exposures": ["user_id", "exposed_at", "experiment", "variant", "platform"],
        "events": ["user_id", "time", "event", "amount"],
    }
    for name, header in headers.items():
        path = Path(f"{name}-{LAST_DAY:%Y-%m-%d}.csv" if is_next else f"{name}.csv")
        write(path, header, [row for file, _, row in rows if file == name])


if __name__ == "__main__":
    main(is_next=sys.argv[1:] == ["next"])
