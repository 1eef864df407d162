"""Seeded, messy inputs: the kernels against the counting rules written as one plain DuckDB query."""

import random
from datetime import date, datetime, timedelta

import duckdb
import pyarrow as pa
import pytest
from scipy import stats

from shoal.experiments.walk import bucket_events, measure
from shoal.storage.order import run_store
from tests.seeds import seeds

START = datetime(2024, 3, 1)
# Shoal's expression, then DuckDB's over a left join, in which `hit` is NULL for a user without events.
METRICS = {
    "total": ("sum(x)", "coalesce(sum(x), 0)"),
    "events": ("count(*)", "count(hit)"),
    "known": ("count(x)", "count(x)"),
    "converted": ("count(*) > 0", "(count(hit) > 0)::int"),
    "mean": ("avg(n)", "avg(n)"),
    "least": ("min(x)", "min(x)"),
    "spread": ("max(n) - min(n)", "max(n) - min(n)"),
    "high": ("max(x) > 3", "coalesce(max(x) > 3, false)::int"),
    "not_low": ("min(n) <> 0", "coalesce(min(n) <> 0, false)::int"),
    "in_order": (
        "min(n) filter (where kind = 'view') < max(n) filter (where kind = 'buy')",
        "coalesce(min(n) filter (where kind = 'view') < max(n) filter (where kind = 'buy'), false)::int",
    ),
    "clicks": ("count(*) filter (where kind = 'click')", "count(hit) filter (where kind = 'click')"),
    "weighted": ("sum(x * n) filter (where flag)", "coalesce(sum(x * n) filter (where flag), 0)"),
    "flags": ("sum(flag)", "coalesce(sum(flag::int), 0)"),
    "rate": ("sum(x) / sum(n)", "coalesce(sum(x), 0) / nullif(coalesce(sum(n), 0), 0)"),
    "masked": ("sum(x * flag + (n > 1))", "coalesce(sum(x * flag::int + (n > 1)::int), 0)"),
    "percent": ("100 * (count(*) > 2)", "100 * (count(hit) > 2)::int"),
    "ever": ("bool_or(kind = 'buy')", "coalesce(bool_or(kind = 'buy'), false)::int"),
    "kinds": ("count(distinct kind)", "count(distinct kind)"),
    "middle": ("avg(median(x))", "median(x)"),
    "capped": ("least(sum(n), 4)", "least(coalesce(sum(n), 0), 4)"),
    "last_kind": ("max(kind) = 'view'", "coalesce(max(kind) = 'view', false)::int"),
    "both": ("count(*) > 1 and sum(n) > 2", "(count(hit) > 1 and coalesce(sum(n), 0) > 2)::int"),
}
REFERENCE = """
WITH valid AS (
    SELECT * FROM assignments WHERE uid IS NOT NULL AND exp IS NOT NULL AND grp IS NOT NULL AND joined IS NOT NULL
), enrolled AS (
    SELECT exp, uid, min(grp) AS grp, min({start}) AS joined FROM valid WHERE {where} GROUP BY ALL
    HAVING count(DISTINCT grp) = 1
), placed AS (
    SELECT exp, uid, grp, joined, (
        SELECT min(os) FROM (SELECT exp, uid, os, {start} AS joined FROM valid WHERE {where}) v
        WHERE (v.exp, v.uid, v.joined) = (e.exp, e.uid, e.joined)) AS os
    FROM enrolled e WHERE joined::date <= DATE '{last}' AND {complete}
), timed AS (
    SELECT *, {time} AS moment, rowid AS hit FROM events WHERE ts::date BETWEEN DATE '{first}' AND DATE '{last}'
)
SELECT exp, grp, os, list(hit) AS hits, {metrics}
FROM placed p LEFT JOIN timed t ON p.uid = t.uid AND moment >= joined AND moment < joined + INTERVAL {days} DAY
GROUP BY exp, grp, os, p.uid
"""


def generate(rng):
    is_text = rng.random() < 0.5
    ids = [f"{n:03}" if is_text else n * 7919 - 10**12 for n in range(rng.choice([40, 150]))]

    def maybe(value, chance=0.05):
        return None if rng.random() < chance else value

    def times(as_dates, count, hours):
        moments = [maybe(START + timedelta(hours=rng.randrange(0, hours, 6), minutes=30)) for _ in range(count)]
        return pa.array([each and each.date() for each in moments], pa.date32()) if as_dates else pa.array(moments)

    rows = [(uid, exp, rng.choice("ABC")) for uid in ids[5:] for exp in ("e1", "e2", "e3") if rng.random() < 0.7]
    rows += [
        (uid, exp, group if rng.random() < 0.7 else "B") for uid, exp, group in rng.choices(rows, k=len(rows) // 3)
    ]
    rng.shuffle(rows)
    assignments = pa.table(
        {
            "uid": [maybe(row[0]) for row in rows],
            "exp": [maybe(row[1]) for row in rows],
            "grp": [maybe(row[2]) for row in rows],
            "joined": times(rng.random() < 0.3, len(rows), 120),
            "os": [maybe(rng.choice(["ios", "web"]), 0.15) for _ in rows],
            "tier": [rng.randrange(8) for _ in rows],
        }
    )
    count = len(ids) * 6
    events = pa.table(
        {
            "uid": [maybe(rng.choice(ids[:-5])) for _ in range(count)],
            "ts": times(rng.random() < 0.3, count, 160),
            "x": [maybe(round(rng.gauss(2, 3), 2), 0.2) for _ in range(count)],
            "n": pa.array([maybe(rng.randrange(4), 0.2) for _ in range(count)], rng.choice([pa.int8(), pa.int64()])),
            "kind": [maybe(rng.choice(["click", "view", "buy"]), 0.2) for _ in range(count)],
            "flag": [maybe(rng.random() < 0.5, 0.2) for _ in range(count)],
        }
    )
    return assignments, events


def reference(assignments, events, options):
    connection = duckdb.connect()
    for name, rows in (("assignments", assignments), ("events", events)):
        connection.from_arrow(rows).create(name)
    if options.get("repeats") == "drop":
        connection.sql("CREATE OR REPLACE TABLE events AS SELECT DISTINCT * FROM events")
    for name, rows, column in (("assignments", assignments, "joined"), ("events", events, "ts")):
        if "timezone" in options and rows[column].type != pa.date32():
            local = f"timezone('{options['timezone']}', timezone('UTC', {column}))"
            connection.sql(f"UPDATE {name} SET {column} = {local}")
    by_date = pa.date32() in (assignments["joined"].type, events["ts"].type)
    last, days = options.get("to", date(2030, 1, 1)), options.get("window", 9999)
    data_end = f"least((SELECT max(ts)::date FROM events), DATE '{last}') + INTERVAL 1 DAY"
    must_end = "window" in options and not options.get("keep_incomplete")
    sql = REFERENCE.format(
        start="joined::date" if by_date else "joined",
        time="ts::date" if by_date else "ts",
        where=options.get("where", "true") + (" AND exp = 'e2'" if "experiment" in options else ""),
        first=options.get("from_", date(2020, 1, 1)),
        last=last,
        days=days,
        complete=f"joined + INTERVAL {days} DAY <= {data_end}" if must_end else "true",
        metrics=", ".join(f'({text})::double AS "{name}"' for name, (_, text) in METRICS.items()),
    )
    return connection.sql(sql).to_arrow_table().to_pylist()


def assert_tested(got, ours, control):
    values, fewest = set(ours + control), min(len(ours), len(control))
    if got["test"] is None:
        assert fewest < 4 or len(values) == 1
        assert (got["p"], got["interval"]) == (None, None)
        return
    assert (got["p"] < 0.05) == (got["interval"][0] > 0 or got["interval"][1] < 0)
    if got["test"] == "fisher":
        table = [[each.count(value) for value in values] for each in (ours, control)]
        assert got["p"] == pytest.approx(stats.fisher_exact(table).pvalue)
        return
    welch = stats.ttest_ind(ours, control, equal_var=False)
    if got["test"] == "welch":
        assert [got["p"], *got["interval"]] == pytest.approx([welch.pvalue, *welch.confidence_interval()])
    else:
        stricter = max(welch.pvalue, stats.ttest_ind(ours, control).pvalue)
        assert got["p"] == pytest.approx(welch.pvalue if welch.pvalue > 0.2 else stricter)


def assert_block(block, users):
    assert {group: n for group, n in block["users"].items() if n} == {
        group: sum(user["grp"] == group for user in users) for group in {user["grp"] for user in users}
    }
    assert block["srm_p"] == pytest.approx(stats.chisquare(list(block["users"].values())).pvalue)
    for name in METRICS:
        values = {g: [u[name] for u in users if u["grp"] == g and u[name] is not None] for g in block["users"]}
        for group, got in block["metrics"][name].items():
            ours, control = values[group], values.get("A")
            assert got["users"] == len(ours), name
            assert got["mean"] == (pytest.approx(stats.tmean(ours), rel=1e-9, abs=1e-12) if ours else None), name
            assert got["variance"] == (
                pytest.approx(stats.tvar(ours), rel=1e-9, abs=1e-12) if len(ours) > 1 else None
            ), name
            if group != "A" and control is not None:
                assert_tested(got, ours, control)


@pytest.mark.filterwarnings("ignore:Precision loss")
@pytest.mark.parametrize("seed", seeds(18, 30))
def test_kernels_match_plain_duckdb(db, monkeypatch, seed):
    rng = random.Random(seed)
    assignments, events = generate(rng)
    choices = {
        "from_": date(2024, 3, 2),
        "to": date(2024, 3, 5),
        "window": rng.choice([1, 2]),
        "keep_incomplete": True,
        "where": "tier > 0 AND tier % 7 <> 0",
        "experiment": "e2",
        "by": "os",
    }
    choices |= {"timezone": rng.choice(["America/Los_Angeles", "Asia/Kolkata"]), "repeats": "drop"}
    options = {name: value for name, value in choices.items() if rng.random() < 0.4}
    if "repeats" in options:
        events = pa.concat_tables([events, events[:50]])
    if seed % 3 == 0:  # as on a table too large for one batch of rows or of metrics
        monkeypatch.setattr(measure, "AGGREGATES_AT_ONCE", 3)
        monkeypatch.setattr(bucket_events, "BLOCK_ROWS", 150)
        monkeypatch.setattr(run_store, "MOST_RUN_ROWS", 100)
    sources = [assignments, events]
    if seed % 5:
        layout = {"bucket_by": "uid", "buckets": rng.choice([1, 2, 3, 7]), "colocate_with": "users"}
        partitioning = {"partition_by": "ts"} if rng.random() < 0.5 else {}
        for start in range(0, len(events), 300):  # interleaved, so that both tables add users to the dictionary
            db.load("events", events.slice(start, 300), **layout, **partitioning)
            db.load("assignments", assignments.slice(start, 300), **layout)
        sources = ["assignments", "events"]
    metrics = {name: text for name, (text, _) in METRICS.items()}
    result = db.ab(*sources, unit="uid", group="grp", control="A", experiment_column="exp", metrics=metrics, **options)

    users = reference(assignments, events, options)
    assert [each["name"] for each in result.experiments] == sorted({user["exp"] for user in users})
    for experiment in result.experiments:
        own = [user for user in users if user["exp"] == experiment["name"]]
        assert_block(experiment, own)
        assert {split["value"] for split in experiment["splits"]} == {user["os"] for user in own if "by" in options}
        for split in experiment["splits"]:
            assert_block(split, [user for user in own if user["os"] == split["value"]])
    used = {"assignments": len(users), "events": len({hit for user in users for hit in user["hits"]} - {None})}
    for name, rows in (("assignments", assignments), ("events", events)):
        account = result.rows[name]
        assert (account["read"], account["used"]) == (len(rows), used[name])
        assert account["used"] + sum(account["dropped"].values()) == len(rows)
    assert not any("much faster" in warning for warning in result.warnings)
