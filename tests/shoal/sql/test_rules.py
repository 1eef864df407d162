"""Seeded tables, loads and queries: every rule on, every rule off and plain DuckDB on the same rows must agree."""

import random
from collections import Counter
from datetime import date, timedelta

import duckdb
import pyarrow as pa
import pytest

from shoal import DamageError, InputError
from shoal.sql.executor import run
from shoal.sql.optimizer import direct_read
from shoal.storage.format import writer

COLUMNS = ("k1", "k2", "d", "g", "v", "s")
DAYS = [
    date(2024, 1, 1) + timedelta(days=n) for n in (-40, 0, 1, 2, 9, 10, 11, 29, 30, 60)
]  # 3 to 8 are in no partition
PARTITIONINGS = (
    "",
    """PARTITION BY RANGE(d) (PARTITION a VALUES LESS THAN ('2024-01-02'), PARTITION b VALUES LESS THAN ('2024-01-04'),
       PARTITION c VALUES [('2024-01-10'), ('2024-01-12')), PARTITION e VALUES LESS THAN MAXVALUE)""",
    "AUTO PARTITION BY RANGE (date_trunc(d, 'week')) ()",
    "AUTO PARTITION BY LIST (g) ()",
    "PARTITION BY LIST (g, k2) (PARTITION a VALUES IN (('a', 0), ('b', 1), (NULL, 2)), PARTITION b VALUES IN (('a', "
    "1)), PARTITION rest)",
    """PARTITION BY RANGE(k2, d) (PARTITION a VALUES LESS THAN (1, '2024-01-10'), PARTITION b VALUES LESS THAN (2),
       PARTITION c VALUES LESS THAN (2, '2024-01-02'), PARTITION e VALUES LESS THAN (MAXVALUE))""",
)


class Model:
    """A table as plain Python has it."""

    def __init__(self, rng, db, name, hashed, key_type):
        self.rng, self.db, self.name, self.is_text = rng, db, name, key_type != "INT"
        self.model, self.rows = rng.choice(["DUPLICATE", "DUPLICATE", "UNIQUE", "AGGREGATE"]), []
        self.has_sequence = self.model == "UNIQUE" and rng.random() < 0.5
        aggregates = ("SUM", "REPLACE_IF_NOT_NULL") if self.model == "AGGREGATE" else ("", "")
        properties = ['"bloom_filter_columns" = "k1, s"'] + ['"function_column.sequence_col" = "v"'] * self.has_sequence
        is_stranger = rng.random() < 0.1
        db.sql(
            f"""CREATE TABLE {name} (k1 {key_type}, k2 INT, d DATE, g VARCHAR(5), v INT {aggregates[0]},
            s STRING {aggregates[1]})
            {self.model} KEY(k1, k2, d, g) {rng.choice(PARTITIONINGS)} DISTRIBUTED BY HASH({hashed}) BUCKETS
            {3 + is_stranger}
            PROPERTIES ({", ".join(properties + ['"colocate_with" = "users"'] * (not is_stranger))})"""
        )
        for _ in range(rng.randint(1, 4)):
            rng.choice([self.load] * 4 + [self.delete, self.compact] if self.rows else [self.load])()

    def load(self):
        def maybe(values):
            return None if self.rng.random() < 0.1 else self.rng.choice(values)

        ids = [str(n) if self.is_text else n for n in range(8)]
        rows = [tuple(map(maybe, (ids, range(4), DAYS, "abc", range(-5, 20), ["x", "y", "z"]))) for _ in range(40)]
        rows += [(*row[:4], maybe(range(20)), maybe("xyz")) for row in self.rng.choices(rows + self.rows, k=15)]
        self.db.load(self.name, self.arrow(rows))
        if self.model == "DUPLICATE":
            self.rows += rows
            return
        merged = {row[:4]: row for row in self.rows}
        for row in rows:
            old = merged.get(row[:4], (None,) * 6)
            if self.model == "AGGREGATE":
                row = (*row[:4], row[4] if old[4] is None else old[4] + (row[4] or 0), row[5] or old[5])
            elif self.has_sequence and old[4] is not None and (row[4] is None or row[4] < old[4]):
                continue
            merged[row[:4]] = row
        self.rows = list(merged.values())

    def delete(self):
        if not self.has_sequence:  # there, a deleted key keeps its sequence
            self.db.sql(f"DELETE FROM {self.name} WHERE k2 = 1 OR v > 15")
            self.rows = [row for row in self.rows if not (row[1] == 1 or (row[4] or 0) > 15)]

    def compact(self):
        self.db.sql(f"ADMIN COMPACT TABLE {self.name}")

    def arrow(self, rows):
        kinds = (
            pa.string() if self.is_text else pa.int32(),
            pa.int32(),
            pa.date32(),
            pa.string(),
            pa.int32(),
            pa.string(),
        )
        return pa.Table.from_pylist(
            [dict(zip(COLUMNS, row, strict=True)) for row in rows], pa.schema(zip(COLUMNS, kinds, strict=True))
        )


class Queries:
    """In what Doris and DuckDB have in common."""

    def __init__(self, rng, is_text):
        self.rng, self.is_text, self.pick = rng, is_text, rng.choice

    def constant(self, column):
        day = self.pick(DAYS) + timedelta(days=self.pick([-1, 0, 0, 1]))
        number = self.rng.randint(-1, 8)
        return {
            "k1": f"'{number}'" if self.is_text else str(number),
            "d": self.pick(
                [f"'{day}'", f"DATE '{day}'", f"TIMESTAMP '{day} 12:00:00'", f"DATE '{day}' + INTERVAL 1 DAY"]
            ),
            "g": f"'{self.pick('abcd')}'",
            "s": f"'{self.pick('wxyz')}'",
        }.get(column, self.pick([str(number % 5 - 1), f"{number % 4}.5", "1 + 1", "NULL", "99999999999"]))

    def predicate(self, aliases, depth=2):
        if depth and self.rng.random() < 0.45:
            parts = self.predicate(aliases, depth - 1), self.predicate(aliases, depth - 1)
            return self.pick(["({} AND {})", "({} AND {})", "({} OR {})", "NOT ({} AND {})"]).format(*parts)
        column = self.pick([*COLUMNS, "k1", "d", "k2"])
        forms = [
            "{0} = {1}",
            "{0} = {1}",
            "{0} < {1}",
            "{1} <= {0}",
            "{0} > {1}",
            "{1} >= {0}",
            "{0} <> {1}",
            "{0} IS NULL",
        ]
        forms += ["{0} IS NOT NULL", "{0} IN ({1}, {2})", "{0} NOT IN ({1}, {2})", "{0} BETWEEN {1} AND {2}"]
        return self.pick([*forms, "{0} IS NOT DISTINCT FROM {1}"]).format(
            f"{self.pick(aliases)}.{column}", self.constant(column), self.constant(column)
        )

    def source(self, depth=1):
        table = self.pick("abc")
        if not depth or self.rng.random() < 0.6:
            return table
        inner, every = f"{self.source(depth - 1)} t", ", ".join(COLUMNS)
        forms = [
            f"SELECT * FROM {inner} WHERE {self.predicate('t')}",
            f"SELECT k1, k2, max(d) AS d, min(g) AS g, count(*) AS v, max(s) AS s FROM {inner} GROUP BY k1, k2",
            f"SELECT k1, k2, max(d) AS d, min(g) AS g, count(*) AS v, max(s) AS s FROM {inner} GROUP BY ROLLUP(k1, k2)",
            f"SELECT min(k1) AS k1, k2, d, g, count(DISTINCT k1) AS v, max(s) AS s FROM {inner} GROUP BY k2, d, g",
            f"SELECT DISTINCT {every} FROM {inner}",
            f"SELECT k1, k2, d, g, count(*) OVER (PARTITION BY {self.pick(['k1, k2', 'g'])}) AS v, s FROM {inner}",
            f"SELECT k1, v AS k2, d, g, k2 AS v, s FROM {inner}",
            f"SELECT {every} FROM {inner} {self.pick(['UNION ALL', 'UNION', 'EXCEPT'])} SELECT {every} FROM {table}",
            f"SELECT * FROM {inner} ORDER BY {', '.join(f'{c} NULLS FIRST' for c in COLUMNS)} LIMIT 20",
            f"SELECT u.k1, u.k2, t.d, t.g, t.v, u.s FROM {inner} LEFT JOIN {table} u ON t.k1 = u.k1 AND t.k2 = u.k2 "
            f"AND u.v > 9",
        ]
        return f"({self.pick(forms)})"

    def join_condition(self, left, right):
        forms = (
            ["{0}.k1 = {1}.k1 AND {1}.k2 = {0}.k2"] * 6
            + ["{0}.k1 = {1}.k1"] * 2
            + ["{0}.k2 = {1}.k2 AND {0}.d = {1}.d"]
        )
        forms += ["{0}.k1 IS NOT DISTINCT FROM {1}.k1 AND {0}.k2 IS NOT DISTINCT FROM {1}.k2"] * 2
        forms += [
            "CAST({0}.k1 AS BIGINT) = CAST({1}.k1 AS BIGINT) + 1 AND {0}.k2 = {1}.k2",
            "({0}.k1 = {1}.k1 OR {0}.v = {1}.v) AND {0}.k2 = {1}.k2",
        ]
        forms += [] if self.is_text else ["{0}.k1 = {1}.k2 AND {0}.k2 = {1}.k1"]
        return self.pick(forms).format(left, right) + f" AND {self.predicate([left, right], 0)}" * (
            self.rng.random() < 0.3
        )

    def query(self):
        aliases, tables, conditions = ["x"], f"{self.source()} x", []
        for alias in "yz"[: self.pick([0, 0, 1, 1, 1, 2])]:
            kind = self.pick(
                [
                    "JOIN",
                    "JOIN",
                    "LEFT JOIN",
                    "LEFT JOIN",
                    "RIGHT JOIN",
                    "FULL JOIN",
                    "SEMI JOIN",
                    "ANTI JOIN",
                    "CROSS JOIN",
                ]
            )
            condition = self.join_condition(self.pick(aliases), alias)
            tables += f" {kind} {self.source()} {alias}" + f" ON {condition}" * (kind != "CROSS JOIN")
            conditions += [condition] * (kind == "CROSS JOIN")
            aliases += [alias] * (kind[:4] not in ("SEMI", "ANTI"))
        conditions += [self.predicate(aliases)] * (self.rng.random() < 0.7)
        if self.rng.random() < 0.15:
            conditions.append(
                f"x.k1 {self.pick(['IN', 'IN', 'NOT IN'])} (SELECT k1 FROM {self.source()} w "
                f"WHERE {self.predicate('w', 0)})"
            )
        rest = f"FROM {tables}" + f" WHERE {' AND '.join(conditions)}" * bool(conditions)
        k1, k2, d, g, v, s = (f"{self.pick(aliases)}.{column}" for column in COLUMNS)
        if self.rng.random() < 0.25:
            return f"SELECT {self.pick(['', 'DISTINCT'])} {k1}, {d}, {v} + 1, {s} {rest}"
        side = self.pick(aliases)
        aggregates = [f"count(DISTINCT {side}.k1)"] * 3 + [
            "count(*)",
            f"sum({v})",
            f"avg({v})",
            f"min({s})",
            f"max({d})",
        ]
        aggregates += [
            f"var_samp({v})",
            f"stddev_pop({v})",
            f"count({k1})",
            f"count(DISTINCT {k1}) FILTER (WHERE {v} > 3)",
        ]
        aggregates += [
            f"sum({v}) + count(*)",
            f"count(DISTINCT {g})",
            f"median({v})",
            f"max({k1})",
            f"sum(DISTINCT {k2})",
        ]
        groupings = {
            "": [],
            f"GROUP BY {g}": [g],
            f"GROUP BY {k1}, {k2}": self.pick([[k1, k2], [k2]]),
            f"GROUP BY {v} % 3 HAVING count(*) > 2": [f"{v} % 3", "sum(count(*)) OVER ()"],
            f"GROUP BY {k1}, {k2} HAVING sum({v}) > 4": [k1],
            f"GROUP BY GROUPING SETS (({k1}, {k2}), ({k2}), ())": [k1, k2],
            f"GROUP BY GROUPING SETS (({g}), ({g}), ())": [g],
            f"GROUP BY {k1}, {k2}, ROLLUP({g})": [k1, g],
            f"GROUP BY CUBE({g}, {s})": [g, s, f"grouping({g}, {s})"],
        }
        grouping = self.pick(list(groupings))
        return f"SELECT {', '.join(groupings[grouping] + self.rng.sample(aggregates, 2))} {rest} {grouping}"


def bag(rows):
    return Counter(
        tuple(round(float(each), 7) if isinstance(each, int | float) else each for each in row) for row in rows
    )


@pytest.mark.parametrize("seed", range(12))
def test_rules_change_no_answer(db, rows, explain, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(writer, "_KEYED_GROUP_ROWS", 3)
    monkeypatch.setattr(run, "_ROWS_PER_THREAD", 50 if seed % 2 else 10**6)
    monkeypatch.setattr(direct_read, "MIN_ROWS", 1 if seed % 3 else 10**6)
    hashed, key_type = rng.choice(["k1", "k1", "k1, k2"]), rng.choice(["INT", "VARCHAR(9)"])
    plain = duckdb.connect()
    for name in "abc":
        model = Model(rng, db, name, hashed, key_type)
        plain.from_arrow(model.arrow(model.rows)).create(name)
        assert bag(rows(f"SELECT * FROM {name}")) == bag(model.rows) == bag(map(dict.values, db.read(name).to_pylist()))
    queries, per_bucket_count = Queries(rng, key_type != "INT"), 0
    for _ in range(50):
        sql = queries.query()
        expected = bag(plain.sql(sql).fetchall())
        for disabled in ("all", ""):
            db.sql(f"SET disable_rules = '{disabled}'")
            assert bag(rows(sql)) == expected, (disabled, sql, explain(sql))
        per_bucket_count += "PER BUCKET" in explain(sql)
    assert per_bucket_count >= 2


@pytest.fixture
def pair(db):
    for name, extra in (("a", ', "bloom_filter_columns" = "note"'), ("b", "")):
        db.sql(
            f"""CREATE TABLE {name} (uid BIGINT, day DATE, g INT, note STRING) DUPLICATE KEY(uid)
            PARTITION BY RANGE(day) (FROM ('2024-01-01') TO ('2024-01-09') INTERVAL 1 DAY)
            DISTRIBUTED BY HASH(uid) BUCKETS 4 PROPERTIES ("colocate_with" = "users"{extra});
            INSERT INTO {name} SELECT number % 500, date_add('2024-01-01', number % 7), number % 3, md5(number)
            FROM numbers("number" = "3500")"""
        )
    db.sql("CREATE TABLE other DISTRIBUTED BY HASH(uid) BUCKETS 4 AS SELECT * FROM a")


@pytest.mark.parametrize(
    ("sql", "wanted"),
    [
        (
            "SELECT * FROM a WHERE day BETWEEN '2024-01-02' AND 20240103",
            "partitions=2/8 (p_20240102,p_20240103)\n    tablets=8/8",
        ),
        (
            "SELECT * FROM (SELECT * FROM a) t WHERE day > date_sub('2024-01-08', 1) AND uid = '7'",
            "1/8 (p_20240108)\n    tablets=1/4",
        ),
        ("SELECT * FROM a WHERE uid > 600", "row groups=0/28"),
        ("SELECT * FROM a WHERE note = md5(5)", "row groups=1/28"),
        ("SELECT * FROM a JOIN b USING (uid)", "join op: INNER JOIN(COLOCATE[])[]"),
        ("SELECT * FROM a, b WHERE a.uid = b.uid AND a.uid = 3", "nothing fans out"),
        (
            "WITH t AS (SELECT uid, count(*) n FROM a GROUP BY 1) SELECT g, sum(n) FROM b LEFT JOIN t USING (uid) "
            "GROUP BY g",
            "read as its slot",
        ),
        ("SELECT g FROM a WHERE uid IN (SELECT uid FROM b)", "LEFT SEMI JOIN(COLOCATE"),
        ("SELECT * FROM a JOIN b ON a.uid = b.g", "colocate: false, reason: the join does not equate"),
        ("SELECT * FROM a JOIN other USING (uid)", "colocate: false, reason: Tables are not in the same group"),
        ("SELECT g, count(DISTINCT uid) FROM other GROUP BY ROLLUP(g)", "with LOCAL DISTINCT"),
        ("SELECT /*+ NO_LOCAL_DISTINCT */ count(DISTINCT uid) FROM a", "as local distinct is off"),
        ("SELECT count(DISTINCT g) FROM a", "does not count the bucket columns"),
        ("ANALYZE SELECT uid, count(*) FROM a GROUP BY uid", "buckets=4 [rows=500, time="),
    ],
    ids=range(14),
)
def test_explain_says_what_was_chosen(pair, explain, sql, wanted):
    assert wanted in (plan := explain(sql))
    assert ("COLOCATE" in plan) == ("reason" not in plan and plan.count("SCAN") > 1) and "threads=1" in plan


@pytest.mark.parametrize(
    ("condition", "is_dropped"),
    [
        ("day BETWEEN '2024-01-02' AND '2024-01-03'", True),
        ("day < '2024-01-03'", True),
        ("n >= 0", True),
        ("n > 0", False),
        ("n <> 3", False),
        ("n < 8.5", False),
        ("gappy >= 0", False),
        ("word = 'a'", True),
        ("word < 'b'", False),
        ("n >= 0 OR n = 1", False),
    ],
)
def test_a_condition_is_dropped_only_if_every_row_read_meets_it(db, rows, explain, condition, is_dropped):
    given = pa.Table.from_pylist(
        [
            {"day": date(2024, 1, day), "n": n, "gappy": n or None, "word": "b" if day == 4 else "a"}
            for day in range(1, 5)
            for n in range(10)
        ]
    )
    db.load("t", given, partition_by="day", buckets=1, bucket_by="n")
    sql, plain = f"SELECT day, n FROM t WHERE {condition}", duckdb.connect()
    plain.register("t", given)
    assert bag(rows(sql)) == bag(plain.sql(sql).fetchall())
    assert ("WHERE" not in explain(sql)) == is_dropped


def test_files_read_directly_keep_their_columns_through_renames_and_additions(db, rows, explain, monkeypatch):
    monkeypatch.setattr(direct_read, "MIN_ROWS", 1)
    db.sql("CREATE TABLE t (k INT, a INT, b INT) DUPLICATE KEY(k); INSERT INTO t VALUES (0, 1, 2)")
    for change, expected in (
        ("ALTER TABLE t RENAME COLUMN a x; ALTER TABLE t RENAME COLUMN b a; ALTER TABLE t RENAME COLUMN x b", [(2, 1)]),
        ("ALTER TABLE t DROP COLUMN b; ALTER TABLE t ADD COLUMN b INT DEFAULT '7'", [(2, 7)]),
        ("INSERT INTO t (k, a, b) VALUES (0, 3, 4)", [(2, 7), (3, 4)]),
        ("TRUNCATE TABLE t; INSERT INTO t VALUES (0, 5, 6); ALTER TABLE t RENAME COLUMN a x", None),
        (
            "ALTER TABLE t RENAME COLUMN b a; ALTER TABLE t RENAME COLUMN x b; INSERT INTO t VALUES (0, 8, 9)",
            [(6, 5), (9, 8)],
        ),
    ):
        db.sql(change)
        if expected:
            assert rows("SELECT a, b FROM t ORDER BY a") == expected
            assert "DuckDB reads the files itself" in explain("SELECT a, b FROM t ORDER BY a")


def test_local_distinct_can_be_forced_only_where_it_is_right(db, pair, rows, explain):
    db.sql("SET disable_rules = 'local_distinct'")
    forced = "SELECT /*+ LOCAL_DISTINCT */ count(DISTINCT {}) FROM a"
    assert "LOCAL DISTINCT" in explain(forced.format("uid")) and rows(forced.format("uid")) == [(500,)]
    with pytest.raises(InputError, match="cannot give the right answer here"):
        rows(forced.format("g"))


def test_variance_from_buckets_survives_large_offsets(pair, rows, explain):
    sql = "SELECT var_samp(1e9 + a.g) FROM a JOIN b USING (uid)"
    assert "aggregate: partial" in explain(sql)
    assert rows(sql)[0][0] == pytest.approx(rows("SELECT var_samp(a.g) FROM a JOIN b USING (uid)")[0][0], rel=1e-7)


@pytest.mark.parametrize("where", ["true", "g > 5", "(g = 1 OR uid IS NULL)"])
@pytest.mark.parametrize("grouping", ["", "GROUP BY g", "GROUP BY ROLLUP(g, day)", "GROUP BY CUBE(g + 1, note > '8')"])
def test_bitmaps_of_slots_count_as_duckdb_does(db, pair, rows, explain, where, grouping):
    db.sql(
        "INSERT INTO a SELECT nullif(number DIV 2, 7), '2024-01-08', number % 3, md5(number) "
        "FROM numbers('number' = '20000')"
    )
    sql = f"""SELECT count(DISTINCT uid), count(DISTINCT uid) FILTER (WHERE g = 1), count(*), max(note), avg(g)
        FROM a WHERE {where} AND note < 'e' {grouping}"""
    db.sql("SET disable_rules = 'row_group_pruning'")
    assert "by bitmaps of slots" in explain(sql)
    assert bag(rows(sql)) == bag(duckdb.from_arrow(db.read("a")).query("a", sql).fetchall())


def test_files_are_checked_before_duckdb_reads_them(db, pair, rows, explain, monkeypatch):
    monkeypatch.setattr(direct_read, "MIN_ROWS", 1)
    db.sql("ALTER TABLE other ADD COLUMN `it's` DATE DEFAULT '2024-01-31', RENAME COLUMN note text")
    sql = "SELECT max(`it's`), count(DISTINCT text) FROM other"
    assert "reads the files itself" in explain(sql) and rows(sql) == [(date(2024, 1, 31), 3500)]
    [file] = (db.catalog.paths.data / str(db.catalog.snapshot().table("other").id)).iterdir()
    content = bytearray(file.read_bytes())
    content[8000] ^= 1
    file.write_bytes(content)
    with pytest.raises(DamageError, match="damaged in column text"):
        rows(sql)
