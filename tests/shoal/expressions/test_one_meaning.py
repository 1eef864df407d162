"""An expression has one value, wherever it is written."""

import random
from datetime import datetime, timedelta
from decimal import Decimal
from importlib import import_module

import pyarrow as pa
import pytest

import shoal
from shoal import InputError
from shoal.expressions.functions import registry
from shoal.ingest.pipeline import Block
from shoal.ingest.stream.column_mapping import ColumnMapping
from shoal.ingest.stream.spec import StreamSpec

COLOCATED = {"bucket_by": "uid", "colocate_with": "users", "buckets": 2}
USERS = pa.table({"uid": [1, 2], "grp": ["A", "B"]})
EVENTS = pa.table(
    {
        "uid": [1, 1],
        "x": [1.7, 2.7],
        "name": ["né", None],
        "at": [datetime(2024, 1, 7), datetime(2024, 1, 9)],
        "props": ['{"price": 1.5}', "oops"],
    }
)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with shoal.open(tmp_path_factory.mktemp("shop")) as db:
        db.load("users", USERS, **COLOCATED)
        db.load("events", EVENTS, **COLOCATED)
        yield db


def metric(db, text, **options):
    result = db.ab("users", "events", unit="uid", control="A", event_time="none", metrics={"m": text}, **options)
    return result.experiments[0]["metrics"]["m"]["A"]["mean"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sum(cast(x as int))", 3),
        ("sum(x div 1)", 3),
        ("sum(length(name))", 3),
        ("sum(find_in_set(name, 'a,né'))", 2),
        ("sum(weekday(at))", 7),
        ("sum(get_json_double(props, '$.price'))", 1.5),
        ("count(*) filter (where props ->> '$.price' = '1.5')", 1),
        ("count(*) filter (where ab_group(uid, 'salt', 'A,B') in ('A', 'B'))", 2),
        ("datediff(max(at), min(at))", 2),
        ("stddev(x)", 0.5),
        ("ndv(name)", 1),
        ("sum(x) div 2 - -1", 3),
        ("sum(x" + " + 1" * 190 + ")", 384.4),
    ],
    ids=lambda each: str(each)[:40],
)
def test_a_metric_means_what_sql_does(shop, text, expected):
    assert float(shop.sql(f"SELECT {text} FROM events")[0][0].as_py()) == pytest.approx(expected)
    assert metric(shop, text) == pytest.approx(expected)


def test_a_users_own_quantile_may_be_written_as_in_standard_sql(shop):
    assert metric(shop, "avg(percentile_cont(0.25) within group (order by x))") == pytest.approx(1.95)


@pytest.mark.parametrize("text", ["sum(x) as total", "sum(x), 1", "sum(x"])
def test_what_is_no_expression_is_refused(shop, text):
    with pytest.raises(InputError, match="not valid SQL"):
        metric(shop, text)


@pytest.mark.parametrize("call", ["rand()", "year(now())", "unix_timestamp()", "length(user())", "@@query_timeout"])
def test_nothing_volatile_is_kept_or_compared(shop, call):
    for use in (
        lambda: metric(shop, f"sum({call})"),
        lambda: metric(shop, "count(*)", where=f"uid > {call}"),
        lambda: shop.sql(f"CREATE MATERIALIZED VIEW v AS SELECT name, sum(x + {call}) FROM events GROUP BY name"),
        lambda: shop.sql(f"CREATE TABLE made (k INT, v DOUBLE AS (k + {call}))"),
    ):
        with pytest.raises(InputError, match="the clock, chance or the session"):
            use()


def test_the_registrys_own_names_cannot_be_called(shop):
    with pytest.raises(InputError, match="no function"):
        shop.sql("SELECT `$cast`(1)")


def test_no_call_fits_two_entries():
    for name in {name for function in registry.FUNCTIONS for name in function.names.split()}:
        entries = [function for function in registry.FUNCTIONS if name in function.names.split()]
        assert all(sum(each.takes(count) for each in entries) <= 1 for count in range(6)), name
        assert len({each.role for each in entries}) == 1, name


def test_every_python_function_exists():
    for udf in (udf for function in registry.FUNCTIONS for udf in function.udfs):
        assert callable(getattr(import_module(udf.module), udf.attribute))


# Each kind of value has its columns and constants, and then the ways to make it from others.
GRAMMAR = {
    "N": (
        ["i", "f", "p", "3", "0.5", "-2", "'4'"],
        "{N} + {N}; {N} - {N}; {N} * {N}; {N} / cast({N} as double); {N} div {N}; {N} % {N}; -{N}; cast({N} as int);"
        "cast({S} as double); {N} & {N}; pow({N}, 2);"
        "round({N}); floor({N}); sqrt({N}); greatest({N}, {N}); coalesce({N}, {N}); if({B}, {N}, {N}); {B} + {B};"
        "length({S}); char_length({S}); find_in_set({S}, 'ab,né,7'); locate('b', {S}); weekday({T}); dayofweek({T});"
        "week({T}); extract(hour from {T}); datediff({T}, {T}); case {S} when 'ab' then {N} else 0 end",
    ),
    "S": (
        ["s", "'7'", "'né'"],
        "concat({S}, {N}); upper({S}); substring({S}, -2); trim(leading 'a' from {S}); cast({N} as char(2));"
        "date_format({T}, '%d')",
    ),
    "T": (["t", "'2024-01-07'"], "{T} + interval i day; date_trunc({T}, 'week'); date({T})"),
    "B": (
        ["i > 0", "s is null"],
        "{N} < {N}; {S} = {N}; {N} <=> {N}; {N} not in (1, '2'); not {N}; {B} and {B}; {B} or {N}; {B} xor {B};"
        "{S} like '%b'; {T} between '2024-01-03' and {T}",
    ),
}
ROW_COUNT = 12


def some_expression(rng, kind="N", depth=3):
    leaves, forms = GRAMMAR[kind]
    if depth == 0:
        return f"({rng.choice(leaves)})"
    text = rng.choice(forms.split(";")).strip()
    while "{" in text:
        at = text.index("{")
        text = text[:at] + some_expression(rng, text[at + 1], rng.randrange(depth)) + text[at + 3 :]
    return f"({text})"


def some_rows(rng):
    def column(values):
        return [None, *rng.choices(values, k=ROW_COUNT - 1)]

    columns = {
        "i": column(range(-3, 6)),
        "f": column([1.7, 2.5, -0.5, 0.0]),
        "p": column([Decimal("7.25"), Decimal("-1.50"), Decimal("2.00")]),
        "s": column(["né", "ab", "7", "1.5", ""]),
        "t": column([datetime(2024, 1, 1) + timedelta(hours=31 * at) for at in range(9)]),
    }
    for values in columns.values():
        rng.shuffle(values)
    return pa.table({"uid": range(ROW_COUNT), "grp": [f"g{at:02}" for at in range(ROW_COUNT)], **columns})


def as_floats(column):
    return [None if each is None else pytest.approx(float(each)) for each in column.to_pylist()]


@pytest.mark.parametrize("seed", range(3))
def test_random_expressions_have_one_value_everywhere(db, seed):
    rng = random.Random(seed)
    rows, texts = some_rows(rng), [some_expression(rng) for _ in range(12)]
    db.load("t", rows, **COLOCATED)
    listed = ", ".join(texts)
    expected = dict(zip(texts, map(as_floats, db.sql(f"SELECT {listed} FROM t ORDER BY uid").columns), strict=True))

    def check(columns):
        for text, values in zip(texts, columns, strict=True):
            assert [None if each is None else float(each) for each in values] == expected[text], text

    # Each user is a group, so that a group's mean is one row's value.
    options = {"unit": "uid", "group": "grp", "control": "g00", "assigned_at": "none", "event_time": "none"}
    found = db.ab("t", "t", metrics={str(at): f"max({text})" for at, text in enumerate(texts)}, **options)
    by_metric = found.experiments[0]["metrics"].values()
    check([groups[name]["mean"] for name in rows["grp"].to_pylist()] for groups in by_metric)

    for text in texts[:3]:
        condition = f"{text} or uid < 2"
        kept = db.sql(f"SELECT count(*) FROM t WHERE {condition}")[0][0].as_py()
        found = db.ab("t", "t", metrics={"m": "count(*)"}, where=condition, **options)
        assert found.rows["assignments"]["used"] == kept, text

    report = f"SELECT {', '.join(f'max({text})' for text in texts)}, uid FROM t GROUP BY uid"
    db.sql(f"CREATE MATERIALIZED VIEW v AS {report}")
    assert "view v: chosen" in str(db.sql(f"EXPLAIN {report}")[0].to_pylist())
    check(each.to_pylist() for each in db.sql(f"{report} ORDER BY uid").columns[:-1])

    inputs = "uid BIGINT, i BIGINT, f DOUBLE, p DECIMAL(3, 2), s STRING, t DATETIME"
    db.sql(f"CREATE TABLE made ({inputs}, {', '.join(f'v{at} DOUBLE AS ({text})' for at, text in enumerate(texts))})")
    db.load("made", rows.drop_columns("grp"))
    check(each.to_pylist() for each in db.sql("SELECT * FROM made ORDER BY uid").columns[6:])

    db.sql(f"CREATE TABLE mapped (uid BIGINT, {', '.join(f'v{at} DOUBLE' for at in range(len(texts)))})")
    derived = ", ".join(f"v{at} = {text}" for at, text in enumerate(texts))
    spec = StreamSpec(columns=f"{', '.join(rows.column_names)}, {derived}")
    mapping = ColumnMapping(spec, db.catalog.snapshot().table("mapped").schema, 0)
    mapped = mapping(Block({name: rows[name].combine_chunks() for name in rows.column_names}, ROW_COUNT)).values
    check(values.to_pylist() for column, values in mapped.items() if column.name != "uid")
