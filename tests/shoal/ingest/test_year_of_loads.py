"""A year of one nightly glob, beside a plain model of what the table should hold.

`python -m tests.shoal.ingest.test_year_of_loads SEED...` runs whole years. The test runs a shorter one.
"""

import gzip
import random
import sys
import tempfile
from collections import Counter
from datetime import UTC, date, datetime, time, timedelta
from itertools import count
from pathlib import Path

import shoal
from shoal.api.database import Database
from shoal.recovery.home import Home

FIRST_DAY = date(2026, 1, 1)
KEPT_DAYS = 20
TABLE = f"""
    CREATE TABLE ev (day DATE NOT NULL, uid INT, n BIGINT) DUPLICATE KEY(day) PARTITION BY RANGE(day) ()
    DISTRIBUTED BY HASH(uid) BUCKETS 2
    PROPERTIES ("dynamic_partition.time_unit" = "DAY", "dynamic_partition.start" = "-{KEPT_DAYS}",
        "dynamic_partition.end" = "1", "dynamic_partition.prefix" = "p",
        "dynamic_partition.create_history_partition" = "true")"""


class Year:
    """The table should have every row of every file, except those that are too old or were deleted by their number."""

    def __init__(self, folder, seed):
        self.random, self.numbers = random.Random(seed), count()
        self.home, self.logs = folder / "home", folder / "logs"
        self.logs.mkdir()
        self.today = FIRST_DAY
        self.files = {}  # the rows, by path
        self.deleted = set()
        self.happened = Counter()

    def open(self):
        return Database(Home(self.home, clock=datetime.combine(self.today, time(3), UTC).timestamp))

    def recent_day(self):
        return self.today - timedelta(self.random.randrange(5))

    def rows(self, day):
        return [(day, self.random.randrange(9), next(self.numbers)) for _ in range(self.random.randrange(2, 30))]

    def save(self, path, rows):
        self.files[path] = rows
        text = "day,uid,n\n" + "".join(f"{day},{uid},{n}\n" for day, uid, n in rows)
        path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())

    def recent_file(self):
        return self.random.choice([path for path, rows in self.files.items() if (self.today - rows[0][0]).days < 9])

    def load(self, db):
        return db.load("ev", str(self.logs / "*"))

    def refilled(self, days):
        """A backfill brings back all that the files have for these days."""
        self.deleted = {row for row in self.deleted if row[0] not in days}

    def late(self, db):
        self.save(self.logs / f"late-{next(self.numbers)}.csv", self.rows(self.recent_day()))

    def grown(self, db):
        path = self.recent_file()
        self.save(path, self.files[path] + self.rows(self.recent_day()))

    def renamed(self, db):
        path = self.random.choice(list(self.files))
        self.files[path.rename(self.logs / f"moved-{next(self.numbers)}{path.suffix}")] = self.files.pop(path)

    def gzipped(self, db):
        path = self.random.choice(list(self.files))
        rows = self.files.pop(path)
        path.unlink()
        self.save(path if path.suffix == ".gz" else path.with_name(f"{path.name}.gz"), rows)

    def corrected(self, db):
        path = self.recent_file()
        (day, uid, _), *others = self.files[path]
        self.save(path, [(day, uid, next(self.numbers)), *others])
        try:
            self.load(db)
        except shoal.InputError as error:
            assert "--overwrite" in str(error)
            db.load("ev", path, overwrite=True)
        else:
            raise AssertionError(f"{path} was corrected, and loaded without a word.")
        self.refilled({day for day, *_ in self.files[path]})

    def deleted_row(self, db):
        """It is never the last of its day, which a backfill would then leave out for good."""
        rows = self.files[self.recent_file()]
        if rows[-1][0] == rows[-2][0] and not self.deleted & {rows[-2]}:
            db.sql(f"DELETE FROM ev WHERE n = {rows[-1][2]}")
            self.deleted.add(rows[-1])

    def backfill(self, db):
        day = self.today - timedelta(self.random.randrange(1, 5))
        name = f"p{day:%Y%m%d}"
        recreate = f"ALTER TABLE ev ADD PARTITION {name} VALUES [('{day}'), ('{day + timedelta(1)}'))"
        removals = [
            f"TRUNCATE TABLE ev PARTITION ({name})",
            f"DELETE FROM ev WHERE day = '{day}'",
            f"ALTER TABLE ev DROP PARTITION {name}; {recreate}",
        ]
        db.sql(self.random.choice(removals))
        self.refilled({day})

    def night(self, is_eventful):
        events = [self.late, self.grown, self.renamed, self.gzipped, self.corrected, self.deleted_row, self.backfill]
        with self.open() as db:
            if is_eventful:
                (event := self.random.choice(events))(db)
                self.happened[event.__name__] += 1
            self.save(self.logs / f"{self.today}.csv", self.rows(self.today))
            self.load(db)
            rows = {row for own in self.files.values() for row in own if (self.today - row[0]).days <= KEPT_DAYS}
            found = sorted(tuple(row.values()) for row in db.read("ev").to_pylist())
            assert found == sorted(rows - self.deleted), f"{self.today}, after {self.happened}"

    def run(self, night_count):
        with self.open() as db:
            db.sql(TABLE)
        for night in range(night_count):
            self.today = FIRST_DAY + timedelta(night)
            self.night(is_eventful=night > 5)
        return self.happened


def test_nightly_loads_end_with_exactly_the_right_rows(tmp_path):
    assert len(Year(tmp_path, 0).run(45)) == 7


if __name__ == "__main__":
    for seed in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            print(f"Seed {seed} passed: {dict(Year(Path(folder), int(seed)).run(365))}")
