"""Random choices that operations share: tables, rows, conditions and queries. SQL comes with its meaning in Python."""

import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

from tests.model.model import (
    BITMAP_VIEW,
    CORE_COLUMNS,
    DUPLICATE,
    Model,
    Row,
    Table,
    aggregate,
    bounds_of,
    grouped,
    partition_of,
)

PARTITION_NAMES = [partition_of(part) for part in (0, 10, 20)]
_MAX_COPIED_ROWS = 60  # a table that is inserted into itself doubles


class NotNowError(Exception):
    """The operation has nothing to work on, so another is drawn."""


class Condition(NamedTuple):
    sql: str
    matches: Callable[[Row], bool]


class Source(NamedTuple):
    """What an INSERT writes."""

    columns: str
    sql: str
    rows: Callable[[Model], list[Row]]


def _literal(value: object) -> str:
    return "NULL" if value is None else repr(value)


def _part_values(partitions: list[str]) -> list[int]:
    return [part for lower, upper in map(bounds_of, partitions) for part in (lower, upper - 1)]


class Draw(random.Random):
    """Faults need several steps to meet, so it favours the table and the users that it drew last."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.model = Model()  # as it is before the step
        self.labelled: list = []  # statements that can be sent again
        self.focus = ""  # the table that was drawn last
        self.is_focus_fixed = False
        self.colocated_share = 0.0  # of the changes of focus, those that must go to a colocated table
        self._numbers, self._last_user = itertools.count(1), 3

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def one_of(self, choices: object) -> object:
        if not (choices := list(choices)):
            raise NotNowError
        return self.choice(choices)

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers):03}"

    def table(self, suits: Callable[[Table], object] = lambda table: True) -> Table:
        suitable = {name: table for name, table in self.model.tables.items() if suits(table)}
        if self.focus not in suitable or not (self.is_focus_fixed or self.chance(0.6)):
            colocated = [name for name, table in suitable.items() if table.group]
            self.focus = self.one_of(colocated if colocated and self.chance(self.colocated_share) else suitable)
        return suitable[self.focus]

    def group(self) -> str:
        return self.one_of(table.group for table in self.model.tables.values() if table.group)

    def partitions(self, table: Table) -> list[str]:
        first = self.one_of(table.partitions)
        return sorted({first, self.one_of(table.partitions)})

    def new_user(self) -> int:
        self._last_user += 1
        return self._last_user

    def known_user(self, table: Table) -> int:
        """Mostly one who has rows in the table's group. Now and then any recent one, whose load may have failed."""
        if self.chance(0.06):
            return self._last_user - self.randint(0, 2)
        tables = self.model.members(table.group) if table.group else self.model.tables.values()
        users = sorted({row["uid"] for each in tables for row in each.rows()} - {None}) or [1, 2, 3]
        return self.choice(users[-2:] if self.chance(0.5) else users)

    def _parts(self, table: Table, partitions: list[str] | None) -> list[int | None]:
        if not table.is_partitioned:
            return [0, 10, 29, None]
        usual = PARTITION_NAMES if table.is_automatic else sorted(table.partitions)
        return _part_values(partitions or usual or PARTITION_NAMES)

    def row(self, table: Table, user: int | None, partitions: list[str] | None = None) -> Row:
        row = {
            "uid": user,
            "part": self.choice(self._parts(table, partitions)),
            "grp": "AB"[user % 2] if user and self.chance(0.95) else self.choice(["A", "B", None]),
            "n": self.randint(0, 99) if self.chance(0.9) else None,
            "item": self.randint(0, 9) if self.chance(0.9) else None,
        }
        for name, column in table.columns.items():
            if name not in CORE_COLUMNS:
                row[name] = column.default if column.is_key and self.chance(0.8) else self.choice([1, 2, None])
        return row

    def rows(self, table: Table, partitions: list[str] | None = None) -> list[Row]:
        """A few: mostly with one new user, often with keys that the table has, and now and then with a bad last row."""
        users = [self.known_user(table) if self.chance(0.9) else None for _ in range(self.randint(1, 4))]
        if self.chance(0.9):
            users.append(self.new_user())
        rows = [self.row(table, user, partitions) for user in users]
        present = [row for row in table.rows() if row["part"] in self._parts(table, partitions)]
        if present and self.chance(0.7):
            old = self.choice(present)
            key = {name: old[name] for name, column in table.columns.items() if column.is_key}
            rows.insert(0, self.row(table, old["uid"]) | key)
        if self.chance(0.3 if BITMAP_VIEW in table.views else 0.04):
            rows[-1]["item"] = -1
        elif self.chance(0.06):
            rows[-1] |= self.choice([{"n": "many"}, {"part": 99}])
        return rows

    def condition(self, table: Table) -> Condition:
        user = self.choice([row["uid"] for row in table.rows() if row["uid"]] or [1])
        part, limit = self.choice(_part_values(PARTITION_NAMES)), self.randint(10, 60)
        return self.choice(
            [
                Condition(f"uid = {user}", lambda row: row["uid"] == user),
                Condition(f"uid = {user} OR uid IS NULL", lambda row: row["uid"] in (user, None)),
                Condition("grp MATCH 'b' USING ANALYZER english", lambda row: row["grp"] == "B"),
                Condition(f"part = {part}", lambda row: row["part"] == part),
                Condition(f"n < {limit}", lambda row: row["n"] is not None and row["n"] < limit),
            ]
        )

    def values(self, table: Table, partitions: list[str] | None = None) -> Source:
        return self.spelled(self.rows(table, partitions))

    def spelled(self, rows: list[Row]) -> Source:
        tuples = ", ".join(f"({', '.join(map(_literal, row.values()))})" for row in rows)
        return Source(", ".join(rows[0]), f"VALUES {tuples}", lambda model: rows)

    def select(self, target: Table, partitions: list[str] | None = None) -> Source:
        """Often from the target itself. A table that merges gets one row for a key, since a query has no order."""
        small = [name for name, table in self.model.tables.items() if len(table.rows()) <= _MAX_COPIED_ROWS]
        source = target.name if target.name in small and self.chance(0.7) else self.one_of(small)
        parts = self._parts(target, partitions) if target.is_partitioned else None
        where = f" WHERE part IN ({', '.join(map(str, parts))})" if parts else ""
        is_grouped = target.kind != DUPLICATE

        def rows(model: Model) -> list[Row]:
            found = [row for row in model.table(source).rows() if parts is None or row["part"] in parts]
            groups = grouped(found, "uid", "part").values() if is_grouped else [[row] for row in found]
            found = [{name: aggregate("MAX", (row[name] for row in own)) for name in CORE_COLUMNS} for own in groups]
            return [row | {"n": None if row["n"] is None else row["n"] % 100 + 1} for row in found]

        grp, n, item = ("max(grp)", "max(n)", "max(item)") if is_grouped else ("grp", "n", "item")
        sql = f"SELECT uid, part, {grp} AS grp, CAST({n} % 100 + 1 AS BIGINT) AS n, {item} AS item FROM {source}{where}"
        return Source(", ".join(CORE_COLUMNS), f"{sql} GROUP BY uid, part" if is_grouped else sql, rows)
