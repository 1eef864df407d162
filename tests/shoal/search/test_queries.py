"""Random searches of a table with a history, against plain Python."""

import operator
import random
from datetime import date, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

from tests import plain_search

WORDS = "red redder blue shoe shoes the a 42 sale Sale".split()
COMPARISONS = {"=": operator.eq, "<>": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt}
DAY = date(2026, 1, 1)
VALUES = {
    "n": range(-3, 40),
    "plain": range(5),
    "code": ["", "a", "ab", "b", "é", "red shoe", *(f"c{each}" for each in range(20))],
    "price": [Decimal(each) / 4 for each in range(-4, 30)],
    "day": [DAY + timedelta(each) for each in range(30)],
}
INDEXES = [
    "by_text (text) USING INVERTED PROPERTIES ('parser' = 'english')",
    "by_grams (text) USING NGRAM_BF PROPERTIES ('gram_size' = '3')",
    *(f"by_{name} ({name})" for name in ("n", "code", "price", "day", "tags")),
]


def draw_row(rng, key):
    row = {name: rng.choice(values) for name, values in VALUES.items()}
    row["text"] = rng.choice([" ", ", ", "-"]).join(rng.choices(WORDS, k=rng.randrange(7)))
    row["tags"] = rng.choices([*range(30), None], k=rng.randrange(4))
    return {"k": key, "g": key % 7, **{name: None if rng.random() < 0.08 else value for name, value in row.items()}}


def literal(value):
    return f"'{value}'" if isinstance(value, str | date) else str(value)


def draw_match(rng):
    kind = rng.choice(["ANY", "ALL", "PHRASE", "PHRASE", "PHRASE_PREFIX", "PHRASE_EDGE", "REGEXP"])
    query = " ".join(rng.choices([*WORDS, "sho", "ed", "absent"], k=rng.choice([1, 2, 2, 3])))
    if kind == "PHRASE":
        query += rng.choice(["", " ~1", " ~2+", " ~0", " ~3"])
    return kind, rng.choice(["^sho", "e.s?$", "[0-9]"]) if kind == "REGEXP" else query


def unless_null(name, test):
    return lambda row: None if row[name] is None else test(row[name])


def draw_condition(rng, depth=2):
    """Returns SQL, and the function that gives its truth for a row."""
    kind, name = rng.randrange(13 if depth else 9), rng.choice(list(VALUES))
    one, other = rng.choices(VALUES[name], k=2)
    if kind < 3:
        how, query = draw_match(rng)
        return f"text MATCH_{how} '{query}'", lambda row: plain_search.matches(how, query, row["text"])
    if kind == 3:
        sign = rng.choice(list(COMPARISONS))
        one = one + Decimal("0.125") if name in ("n", "price") and rng.random() < 0.3 else one
        return f"{name} {sign} {literal(one)}", unless_null(name, lambda value: COMPARISONS[sign](value, one))
    if kind == 4:
        word = rng.choice(["", "NOT"])
        test = unless_null(name, lambda value: (value in (one, other)) != bool(word))
        return f"{name} {word} IN ({literal(one)}, {literal(other)})", test
    if kind == 5:
        form = rng.choice(["{0} BETWEEN {1} AND {2}", "{0} >= {1} AND {2} >= {0}"])
        return form.format(name, literal(one), literal(other)), unless_null(name, lambda value: one <= value <= other)
    if kind == 6:
        word = rng.choice(["", "NOT"])
        return f"{name} IS {word} NULL", lambda row: (row[name] is None) != bool(word)
    if kind == 7:
        item = rng.randrange(30)
        return f"array_contains(tags, {item})", unless_null("tags", lambda tags: item in tags)
    if kind == 8:
        part = rng.choice(["edder, 4", "s-Sa", "ue", "none"])
        return f"text LIKE '%{part}%'", unless_null("text", lambda text: part in text)
    if kind == 9:
        return "k % 3 = 1", lambda row: row["k"] % 3 == 1
    (left, first), (right, second) = draw_condition(rng, depth - 1), draw_condition(rng, depth - 1)
    if kind == 10:
        return f"NOT ({left})", lambda row: None if first(row) is None else not first(row)
    decisive = kind == 11

    def joined(row):
        truths = first(row), second(row)
        return decisive if decisive in truths else None if None in truths else not decisive

    return f"({left}) {'OR' if decisive else 'AND'} ({right})", joined


@pytest.fixture(params=["UNIQUE", "DUPLICATE"])
def table(request, db, small_segments):
    """Its first load has no indexes. Later ones replace and delete rows."""
    rng, model = random.Random(request.param), {}
    db.sql(f"""CREATE TABLE t (g INT, k INT, n INT, plain INT, code STRING, price DECIMAL(9, 2), day DATE, text STRING,
        tags ARRAY<INT>) {request.param} KEY(g, k) PARTITION BY RANGE (k) (PARTITION low VALUES LESS THAN (100),
        PARTITION high VALUES LESS THAN (MAXVALUE)) DISTRIBUTED BY HASH(g) BUCKETS 2""")
    for load, count in enumerate((60, 330, 40, 1)):
        free = [key for key in range(500) if request.param == "UNIQUE" or key not in model]
        loaded = [draw_row(rng, key) for key in rng.sample(free, count)]
        db.load("t", pa.Table.from_pylist(loaded))
        model |= {row["k"]: row for row in loaded}
        if load == 0:
            db.sql(f"ALTER TABLE t {', '.join(f'ADD INDEX {each}' for each in INDEXES)}")
    db.sql("DELETE FROM t WHERE text MATCH_PHRASE 'red blue' OR n = 7")
    return [
        row for row in model.values() if not (plain_search.matches("PHRASE", "red blue", row["text"]) or row["n"] == 7)
    ]


def test_conditions_pick_the_rows_that_python_does(table, rows, monkeypatch):
    rng = random.Random(4)
    for number in range(60):
        monkeypatch.setattr("shoal.sql.optimizer.search.rule._MOST_SHARE", [0.2, 1][number % 2])
        monkeypatch.setattr("shoal.sql.optimizer.search.rule._MOST_TESTED_GROUPS", [0, 64, 64][number % 3])
        where, test = draw_condition(rng)
        expected = sorted(row["k"] for row in table if test(row))
        hint = "/*+ SET_VAR(disable_rules = 'indexes') */" if number % 5 == 4 else ""
        assert rows(f"SELECT {hint} k FROM t WHERE {where} ORDER BY k") == [(key,) for key in expected], where
        name, way, nulls = rng.choice(["n", "price", "day"]), rng.choice(["ASC", "DESC"]), rng.choice(["FIRST", "LAST"])
        values = [row[name] for row in table if test(row)]
        known, missing = (
            sorted((each for each in values if each is not None), reverse=way == "DESC"),
            [None] * values.count(None),
        )
        first = rows(f"SELECT {name} FROM t WHERE {where} ORDER BY 1 {way} NULLS {nulls} LIMIT 1, 6")
        assert [each for (each,) in first] == (missing + known if nulls == "FIRST" else known + missing)[1:7], where


def test_conditions_keep_their_meaning_in_joins_and_subqueries(db, table, rows):
    rng, keys = random.Random(5), set(range(0, 520, 4))
    db.load("other", pa.table({"id": sorted(keys)}))
    for _ in range(8):
        where, test = draw_condition(rng, 1)
        passing, every = {row["k"] for row in table if test(row)}, {row["k"] for row in table}
        unmatched = keys - every if "k %" not in where and test(dict.fromkeys(table[0])) else set()
        expected = {
            f"other JOIN t ON k = id AND ({where})": passing & keys,
            f"other JOIN (SELECT * FROM t) v ON k = id WHERE {where}": passing & keys,
            f"t LEFT JOIN other ON k = id WHERE ({where}) AND id IS NOT NULL": passing & keys,
            f"other LEFT JOIN t ON k = id AND ({where}) WHERE k IS NULL": keys - passing,
            f"other LEFT ANTI JOIN t ON k = id AND ({where})": keys - passing,
            f"(SELECT * FROM t WHERE {where}) v RIGHT JOIN other ON k = id": keys,
        }
        if "k %" not in where:
            expected[f"other LEFT JOIN t ON k = id WHERE {where}"] = passing & keys | unmatched
        for source, ids in expected.items():
            assert rows(f"SELECT id FROM {source} ORDER BY id") == [(each,) for each in sorted(ids)], source


def test_scores_are_bm25_over_the_live_rows_however_they_lie(db, table, rows):
    rng, texts = random.Random(6), [row["text"] for row in table]
    for number in range(24):
        if number == 16:
            db.sql("ADMIN COMPACT TABLE t")
        searches = [each for each in (draw_match(rng), ("ALL", "blue sale"))[: 1 + number % 2] if each[0] != "REGEXP"]
        searches = searches or [("ANY", "red 42")]
        scorers = [plain_search.scorer(*each, texts) for each in searches]
        also, test = draw_condition(rng, 0) if number % 3 else ("k % 9 = 1", lambda row: row["k"] % 9 == 1)
        also, test = ("g = 3", lambda row: row["g"] == 3) if "MATCH" in also else (also, test)
        found = [
            row for row in table if test(row) and any(plain_search.matches(*each, row["text"]) for each in searches)
        ]
        expected = sorted((-round(sum(score(row["text"]) for score in scorers), 9), row["k"]) for row in found)
        where = " OR ".join(f"text MATCH_{how} '{query}'" for how, query in searches)
        hint = "/*+ SET_VAR(disable_rules = 'all') */" if number % 4 == 3 else ""
        query = f"SELECT {hint} score() AS s, k FROM t WHERE ({where}) AND {also}"
        assert sorted((-round(score, 9), key) for score, key in rows(query)) == expected, query
        best = rows(f"{query} ORDER BY s DESC, k LIMIT 2, 5")
        assert [(-round(score, 9), key) for score, key in best] == expected[2:7], query
        best = rows(f"{query} ORDER BY score() DESC LIMIT 3")
        assert [-round(score, 9) for score, _ in best] == [score for score, _ in expected[:3]], query
