"""Writes the two files of the made-up shop in docs/tutorial.md. `python shop.py next` writes one more day.

`python shop.py designs` writes the files of docs/designs.md.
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
        csv.writer(file).writerows([header, *rows])


def write_logs(*, is_next: bool) -> None:
    rows = [each for user in range(1, USER_COUNT + 1) for each in rows_of(user) if (each[1] >= LAST_DAY) == is_next]
    rows.sort(key=lambda each: str(each[2][1]))
    headers = {
        "exposures": ["user_id", "exposed_at", "experiment", "variant", "platform"],
        "events": ["user_id", "time", "event", "amount"],
    }
    for name, header in headers.items():
        path = Path(f"{name}-{LAST_DAY:%Y-%m-%d}.csv" if is_next else f"{name}.csv")
        write(path, header, [row for file, _, row in rows if file == name])


def write_designs() -> None:
    """Whole stores get a new shelf layout, and each city tries a new way to route couriers for an hour at a time."""
    rng = random.Random(0)
    shoppers, periods, deliveries = list[Row](), list[Row](), list[Row]()
    for store in range(60):
        group, wealth = ["control", "new_shelves"][store % 2], rng.lognormvariate(3, 0.25)
        for _ in range(rng.randrange(50, 150)):
            shoppers.append((len(shoppers), store, group, round(wealth * rng.lognormvariate(0, 0.4), 2)))
    for city in ("north", "south", "west"):
        for hour in (LAUNCH + timedelta(hours=count) for count in range(14 * 24)):
            group, traffic = rng.choice(["control", "batched"]), rng.lognormvariate(3.4, 0.2)
            periods.append((city, hour, group))
            for _ in range(rng.randrange(5, 20)):
                minutes = traffic * rng.lognormvariate(0, 0.3) * (0.95 if group == "batched" else 1)
                deliveries.append((city, hour + timedelta(seconds=rng.randrange(3600)), round(minutes, 1)))
    write(Path("shoppers.csv"), ["user_id", "store", "variant", "spent"], shoppers)
    write(Path("periods.csv"), ["city", "hour", "variant"], periods)
    write(Path("deliveries.csv"), ["city", "time", "minutes"], deliveries)


if __name__ == "__main__":
    if sys.argv[1:] == ["designs"]:
        write_designs()
    else:
        write_logs(is_next=sys.argv[1:] == ["next"])
