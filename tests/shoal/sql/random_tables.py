"""A table with a seeded definition and history, beside a model of its rows in plain Python."""

from datetime import date, timedelta
from typing import NamedTuple

import pyarrow as pa


class Row(NamedTuple):
    k1: int | str | None
    k2: int | None
    d: date | None
    g: str | None
    v: int | None
    s: str | None

    @property
    def key(self):
        return self.k1, self.k2, self.d, self.g


COLUMNS = Row._fields
# These avoid 4 to 9 January, which the first of the range partitionings leaves out.
DAYS = [date(2024, 1, 1) + timedelta(days=n) for n in (-40, 0, 1, 2, 9, 10, 11, 29, 30, 60)]
PARTITIONINGS = (
    "",
    """PARTITION BY RANGE(d) (
        PARTITION a VALUES LESS THAN ('2024-01-02'),
        PARTITION b VALUES LESS THAN ('2024-01-04'),
        PARTITION c VALUES [('2024-01-10'), ('2024-01-12')),
        PARTITION e VALUES LESS THAN MAXVALUE)""",
    "AUTO PARTITION BY RANGE (date_trunc(d, 'week')) ()",
    "AUTO PARTITION BY LIST (g) ()",
    """PARTITION BY LIST (g, k2) (
        PARTITION a VALUES IN (('a', 0), ('b', 1), (NULL, 2)),
        PARTITION b VALUES IN (('a', 1)),
        PARTITION rest)""",
    """PARTITION BY RANGE(k2, d) (
        PARTITION a VALUES LESS THAN (1, '2024-01-10'),
        PARTITION b VALUES LESS THAN (2),
        PARTITION c VALUES LESS THAN (2, '2024-01-02'),
        PARTITION e VALUES LESS THAN (MAXVALUE))""",
)


class RandomTable:
    """Creates and changes the table in `db`. `rows` is what it must then hold."""

    def __init__(self, rng, db, name, bucket_columns, has_text_ids):
        self.rng = rng
        self.db = db
        self.name = name
        self.has_text_ids = has_text_ids
        self.model = rng.choice(["DUPLICATE", "DUPLICATE", "UNIQUE", "AGGREGATE"])
        self.has_sequence = self.model == "UNIQUE" and rng.random() < 0.5
        self.rows = []

        self._create(bucket_columns)
        for _ in range(rng.randint(1, 4)):
            changes = [self._load] * 4 + [self._delete, self._compact] if self.rows else [self._load]
            rng.choice(changes)()

    def to_arrow(self, rows):
        id_type = pa.string() if self.has_text_ids else pa.int32()
        types = (id_type, pa.int32(), pa.date32(), pa.string(), pa.int32(), pa.string())
        return pa.Table.from_pylist([row._asdict() for row in rows], pa.schema(zip(COLUMNS, types, strict=True)))

    def _create(self, bucket_columns):
        id_type = "VARCHAR(9)" if self.has_text_ids else "INT"
        values = "v INT SUM, s STRING REPLACE_IF_NOT_NULL" if self.model == "AGGREGATE" else "v INT, s STRING"
        is_colocated = self.rng.random() >= 0.1
        properties = ["'bloom_filter_columns' = 'k1, s'"]
        if self.has_sequence:
            properties.append("'function_column.sequence_col' = 'v'")
        if is_colocated:
            properties.append("'colocate_with' = 'users'")
        self.db.sql(
            f"""CREATE TABLE {self.name} (k1 {id_type}, k2 INT, d DATE, g VARCHAR(5), {values})
            {self.model} KEY(k1, k2, d, g) {self.rng.choice(PARTITIONINGS)}
            DISTRIBUTED BY HASH({bucket_columns}) BUCKETS {3 if is_colocated else 4}
            PROPERTIES ({", ".join(properties)})"""
        )

    def _value_or_null(self, values):
        return None if self.rng.random() < 0.1 else self.rng.choice(values)

    def _load(self):
        """Forty rows, and fifteen more that repeat a key of this load or an earlier one."""
        ids = [str(n) if self.has_text_ids else n for n in range(8)]
        domains = (ids, range(4), DAYS, "abc", range(-5, 20), "xyz")
        rows = [Row(*map(self._value_or_null, domains)) for _ in range(40)]
        for row in self.rng.choices(rows + self.rows, k=15):
            rows.append(row._replace(v=self._value_or_null(range(20)), s=self._value_or_null("xyz")))
        self.db.load(self.name, self.to_arrow(rows))

        if self.model == "DUPLICATE":
            self.rows += rows
            return
        by_key = {row.key: row for row in self.rows}
        for row in rows:
            by_key[row.key] = self._merged(by_key[row.key], row) if row.key in by_key else row
        self.rows = list(by_key.values())

    def _merged(self, old, new):
        if self.model == "AGGREGATE":
            total = new.v if old.v is None else old.v + (new.v or 0)
            return new._replace(v=total, s=new.s or old.s)
        is_stale = self.has_sequence and old.v is not None and (new.v is None or new.v < old.v)
        return old if is_stale else new

    def _delete(self):
        if self.has_sequence:  # a deleted key would keep its sequence, which this model does not follow
            return
        self.db.sql(f"DELETE FROM {self.name} WHERE k2 = 1 OR v > 15")
        self.rows = [row for row in self.rows if not (row.k2 == 1 or (row.v or 0) > 15)]

    def _compact(self):
        self.db.sql(f"ADMIN COMPACT TABLE {self.name}")
