"""A table with six materialized views, and seeded rows, queries and changes for it."""

from contextlib import suppress
from datetime import datetime, timedelta

import pyarrow as pa

from shoal import InputError

TABLE = """CREATE TABLE t (at DATETIME, uid STRING, n BIGINT, ids STRING, g VARCHAR(4), h INT, x INT, p DECIMAL(9, 2))
    PARTITION BY RANGE(at) (FROM ('2024-01-29') TO ('2024-02-04') INTERVAL 2 DAY) DISTRIBUTED BY HASH(uid) BUCKETS 3"""
EXPLODED = "t LATERAL VIEW explode_split(ids, ',') e AS id"
VIEWS = {
    "plain": "SELECT g, h, sum(x), min(x), max(p), avg(p), count(DISTINCT uid) FROM t GROUP BY g, h",
    "hourly": "SELECT date_trunc(at, 'hour'), g, sum(x), count(x), count(DISTINCT n) FROM t GROUP BY 1, 2",
    "daily": """SELECT date(at), sum(x * 2), sum(x), bitmap_union(to_bitmap(abs(n))), count(DISTINCT uid)
        FROM t GROUP BY 1""",
    "filtered": "SELECT h % 2, sum(p), max(uid) FROM t WHERE g = 'a' GROUP BY 1",
    "exploded": f"SELECT id, date(at), g, h, sum(x), max(p), count(DISTINCT uid) FROM {EXPLODED} GROUP BY 1, 2, 3, 4",
    "sorted": "SELECT h, g, x FROM t WHERE x > 3",
}

# A choice that is listed twice is twice as likely.
KEYS = [
    *["g", "g", "h", "h", "h % 2", "upper(g)"],
    *["date(at)", "month(at)", "hour(at)", "date_trunc(at, 'week')", "minute(at)"],
]
AGGREGATES = [
    *["sum(x)", "sum(x)", "count(*)", "count(*)", "count(x)", "min(x)", "avg(x)", "max(p)", "avg(p)", "sum(p)"],
    *["count(DISTINCT uid)", "count(DISTINCT uid)", "count(DISTINCT n)", "count(DISTINCT abs(n))"],
    *["count(DISTINCT h)", "sum(h)", "avg(h)", "count(h)", "max(uid)", "sum(DISTINCT x)", "sum(x * 2)"],
    *["sum(x) FILTER (WHERE h > 1)", "count(DISTINCT uid) FILTER (WHERE g = 'b')", "median(h)"],
    *["sum(if(g = 'a', h, 0))", "count(DISTINCT x)", "max(g)", "sum(x) / count(*)", "count(DISTINCT g, h)"],
    "stddev(h)",
]
CONDITIONS = [
    "g = 'a'",
    "g = 'a'",
    "g IS NULL",
    "h IN (0, 2)",
    "x > 3",
    "at >= '2024-01-31'",
    "at < '2024-02-01 05:00:00'",
    "at <= '2024-02-01'",
    "at BETWEEN '2024-01-30' AND '2024-02-01 23:59:59'",
    "date(at) = '2024-02-01'",
    "at > '2024-01-31'",
    "find_in_set('1', ids) > 0",
    "find_in_set('11', ids)",
    "find_in_set('2', ids) >= 1",
    "find_in_set('', ids) > 0",
    "ids LIKE '%1%'",
    "find_in_set('1', ids) = 0",
    "find_in_set('1', ids) > 1",
    "find_in_set('1,2', ids) > 0",
    "(find_in_set('1', ids) > 0 OR h = 1)",
    "array_contains(split_by_string(ids, ','), '2')",
]
ITEM_CONDITIONS = ["id = '1'", "id IN ('1', '2')", "id > ''"]
GROUPINGS = ["GROUP BY {}", "GROUP BY {}", "GROUP BY {}", "GROUP BY ROLLUP({})", "GROUP BY {} HAVING count(*) > 2"]
CHANGES = [
    "CREATE MATERIALIZED VIEW IF NOT EXISTS {view} AS {definition}",
    """DROP MATERIALIZED VIEW IF EXISTS {view} ON t;
    CREATE MATERIALIZED VIEW {view} AS {definition}""",
    "ADMIN COMPACT TABLE t",
    "INSERT OVERWRITE TABLE t SELECT * FROM t WHERE x > 0",
    "INSERT OVERWRITE TABLE t PARTITION (*) SELECT * FROM t WHERE h = 1 AND day(at) < 3",
    "DELETE FROM t WHERE h = 2",
    "TRUNCATE TABLE t PARTITION ({partition})",
    "ALTER TABLE t DROP PARTITION {partition}",
    "RECOVER PARTITION {partition} FROM t",
    """ALTER TABLE t ADD TEMPORARY PARTITION aside VALUES [('2024-01-29'), ('2024-01-31'));
    INSERT INTO t TEMPORARY PARTITION (aside) SELECT * FROM t WHERE at < '2024-01-31' AND g = 'a';
    ALTER TABLE t REPLACE PARTITION (p_20240129) WITH TEMPORARY PARTITION (aside)""",
    """ALTER TABLE t RENAME COLUMN x y;
    ALTER TABLE t RENAME COLUMN y x""",
]


def create_view(db, name):
    db.sql(f"CREATE MATERIALIZED VIEW {name} AS {VIEWS[name]}")


def random_rows(rng):
    row_count = rng.choice([1, 20, 60])

    def time():
        """On or just before the edge of a day or an hour."""
        return datetime(2024, 1, 29) + timedelta(days=rng.randrange(6), minutes=rng.choice([0, 0, 299, 300, 1439]))

    def column(values):
        return [None if rng.random() < 0.1 else rng.choice(values) for _ in range(row_count)]

    return pa.table(
        {
            "at": [time() for _ in range(row_count)],
            "uid": column([f"u{n}" for n in range(15)]),
            "n": column([-2, 2, 0, 7, 2**40]),
            "ids": column(["1", "1,2", "11,2", "1,1,11", "", "2,", "21", ",1"]),
            "g": column("abc"),
            "h": column(range(4)),
            "x": column(range(-2, 9)),
            "p": column(["0.10", "2.55", "-7.00"]),
        }
    )


def random_query(rng):
    is_exploded = rng.random() < 0.15
    conditions = rng.sample(CONDITIONS, rng.choice([0, 1, 1, 2]))
    item_condition = rng.choice(ITEM_CONDITIONS)
    if is_exploded and rng.random() < 0.5:
        conditions.append(item_condition)
    clauses = f"FROM {EXPLODED if is_exploded else 't'}"
    if conditions:
        clauses += f" WHERE {' AND '.join(conditions)}"

    possible_keys = KEYS + ["id"] * 8 if is_exploded else KEYS
    keys = list(dict.fromkeys(rng.choices(possible_keys, k=rng.choice([0, 1, 1, 2]))))
    if rng.random() < 0.12:
        return f"SELECT {rng.choice(['', 'DISTINCT'])} {', '.join(keys or ['h', 'x'])} {clauses}"
    grouping = rng.choice(GROUPINGS)
    if keys:
        clauses += " " + grouping.format(", ".join(keys))
    aggregates = rng.sample(AGGREGATES, rng.choice([1, 1, 2]))
    return f"SELECT {', '.join(keys + aggregates)} {clauses}"


def make_random_change(rng, db):
    view = rng.choice(list(VIEWS))
    partition = rng.choice(["p_20240129", "p_20240131", "p_20240202"])
    with suppress(InputError):  # such as a row for a dropped partition
        match rng.choice(["load"] * 4 + ["statement"] * 5 + ["maintain"]):
            case "load":
                db.load("t", random_rows(rng))
            case "statement":
                db.sql(rng.choice(CHANGES).format(view=view, definition=VIEWS[view], partition=partition))
            case "maintain":
                db.maintain()
