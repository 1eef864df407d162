"""Several sources, metrics' own periods, triggers and streaming, in cases that can be worked out by hand."""

from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import stats

import shoal
from shoal.experiments.colocation import colocate, id_kernels
from shoal.experiments.inputs import sides
from shoal.experiments.stats import quantiles
from shoal.experiments.stats.sample_ratio import waiting_p
from shoal.ingest.sources import arrow as arrow_sources
from shoal.ingest.sources import base
from shoal.storage.order import values
from shoal.storage.partitions.bucket_hash import buckets_of

GROUPS = """uid,grp,joined
1,control,2024-03-01 10:00
2,control,2024-03-01 10:00
3,B,2024-03-01 12:00
4,B,2024-03-02 09:00
"""
LOG = """uid,ts,event,amount
1,2024-03-01 09:00,cart,
1,2024-03-01 10:30,view,
2,2024-03-01 11:00,cart,
2,2024-03-08 10:00,view,
3,2024-03-01 12:00,cart,
3,2024-03-08 11:59,view,
4,2024-03-09 09:00,view,
9,2024-03-09 23:00,view,
"""
ORDERS = (
    "customer,paid_at,amount\n1,2024-03-01 11:00,5\n2,2024-03-01 11:45,7\n3,2024-03-01 12:00,2\n3,2024-03-09 08:00,4\n"
)


@pytest.fixture
def files(write):
    return write("groups.csv", GROUPS), {"log": write("log.csv", LOG), "orders": write("orders.csv", ORDERS)}


def run(files, metric, **options):
    return shoal.ab(*files, **{"unit": "uid", "event_unit": {"orders": "customer"}, "metrics": {"m": metric}} | options)


def means(experiment, metric="m"):
    return [(each["users"], each["mean"]) for each in experiment["metrics"][metric].values()]


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("ratio(sum(orders.amount), count(log.*))", [(2, 4), (2, 2)]),
        ("funnel(event = 'cart', orders.amount > 0)", [(2, 0.5), (2, 0.5)]),
        ("funnel(event = 'cart', orders.amount > 0, within = '45m')", [(2, 0.5), (2, 0)]),
        ("funnel(event = 'cart', orders.amount > 0, interval 44 minute)", [(2, 0), (2, 0)]),
        ("time_to_first(orders.*) / 60", [(2, 82.5), (1, 0)]),
        ("last(orders.amount) - first(orders.amount)", [(2, 0), (1, 2)]),
        # The log ends on the 9th, so the last user's day 7 has not.
        ({"sql": "count(log.*) > 0", "delay": "7d", "window": timedelta(days=1)}, [(2, 0.5), (1, 0)]),
    ],
)
def test_metrics_across_sources(files, metric, expected):
    assert means(run(files, metric).experiments[0]) == expected


def test_the_command_and_a_config_file_name_sources_as_python_does(files, cli, write):
    groups, sources = files
    asked = cli(
        "ab", groups, *(f"--events={name}={path}" for name, path in sources.items()), "--unit=uid=customer",
        "--event-time=orders=paid_at", "--metric=m=count(log.*) > 0", "--delay=m=7d", "--window=m=1d",
        "--trigger=orders.amount > 0", "--format=json", "--no-sequential",
    ).json  # fmt: skip
    config = """
        assignments = "groups.csv"
        events = { log = "log.csv", orders = "orders.csv" }
        unit = "uid"
        event_unit = { orders = "customer" }
        event_time = { orders = "paid_at" }
        trigger = "orders.amount > 0"
        sequential = false
        metrics.m = { sql = "count(log.*) > 0", delay = "7d", window = "1d" }
    """
    assert cli("ab", "--config", write("run.toml", config), "--format=json").json == asked
    assert asked["experiments"][0]["trigger"]["triggered"] == {"control": 2, "B": 1}
    assert asked["rows"]["assignments"]["dropped"] == {"not_triggered": 1}
    log = {"before_assignment": 1, "before_trigger": 2, "unassigned_user": 1, "user_left_out": 1}
    assert asked["rows"]["events"]["sources"]["log"] == {"read": 8, "used": 3, "dropped": log}
    page = groups.with_name("page.html")
    shown = cli("ab", "--config", groups.with_name("run.toml"), "--html", page).stdout
    for text in (shown, page.read_text()):
        assert "Met the trigger: control 2 of 2, B 1 of 2." in text
        assert "vents of orders" in text


@pytest.mark.parametrize(
    ("metric", "options", "words"),
    [
        ("sum(amount)", {}, "may be log.amount or orders.amount"),
        ("count(*)", {}, r"say whose events are meant, as in count\(log.\*\)"),
        ("count(visits.*)", {}, "no source 'visits'. The sources are: log, orders"),
        ("sum(price)", {}, "no source has a column 'price'"),
        ("sum(orders.amount) filter (where event = 'cart')", {}, "columns of both"),
        ("funnel(event = 'cart', within = 'soon')", {}, "limit is a length of time"),
        ("funnel(event = 'cart') filter (where ts is not null)", {}, "cannot have a FILTER"),
        ("event_quantile(log.amount, 95)", {}, "between 0 and 1"),
        ("event_quantile(log.amount, 0.5) / 2", {}, "must be the whole metric"),
        ("seconds_since_assignment()", {}, "many values"),
        ("first(orders.amount)", {"event_time": {"orders": "none"}}, "--event-time orders=COL"),
        ("time_to_first(log.*)", {"assigned_at": "none"}, "needs times on both sides"),
        ("count(log.*)", {"event_unit": {}}, "--event-unit orders=COL"),
        ("count(log.*)", {"event_time": {"order": "paid_at"}}, "'order', which is not a source"),
        ("count(log.*)", {"delays": {"other": "1d"}}, "'other', which is not a metric"),
        ("count(log.*)", {"trigger": "count(log.*) > 1"}, "cannot hold an aggregate"),
        (
            "count(log.*)",
            {"trigger": "event = 'nothing'"},
            "No user has an event after assignment that meets --trigger",
        ),
        ("count(log.*)", {"where": "funnel(uid > 0)"}, "is for metrics"),
        ({"sql": "count(log.*)", "delay": "-1d"}, {}, "The delay of m is a length of time"),
        ({"sql": "count(log.*)", "dealy": "1d"}, {}, "Did you mean delay"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_a_remedy(files, metric, options, words):
    with pytest.raises(shoal.InputError, match=words):
        run(files, metric, **options)


def test_a_funnel_of_times_and_dates_is_refused(files, write):
    files[1]["orders"] = write("daily.csv", "customer,day,amount\n1,2024-03-01,5\n")
    with pytest.raises(shoal.InputError, match="order of a day's events is not known"):
        run(files, "funnel(event = 'cart', orders.amount > 0)")


def test_an_empty_source_counts_nothing(files, write):
    files[1]["orders"] = write("empty.csv", "")
    result = run(files, "funnel(event = 'cart', orders.amount > 0) + count(log.*)", window="1d")
    assert means(result.experiments[0]) == [(2, 1), (2, 0.5)]
    assert "There are no events of orders, so every sum and count of them is 0." in result.warnings


def trial(rates, user_count=4000):
    rng = np.random.default_rng(0)
    groups = np.arange(user_count) % 2
    start = np.datetime64("2024-03-01T10:00", "s")
    users = pa.table(
        {"uid": range(user_count), "grp": np.array(["control", "B"])[groups], "joined": [start] * user_count}
    )
    [who] = np.nonzero(rng.random(user_count) < np.take(rates, groups))
    return users, pa.table({"uid": who, "ts": start + who.astype("m8[s]"), "x": rng.normal(5 + groups[who])})


@pytest.mark.parametrize(("rates", "failed"), [((0.9, 0.9), []), ((0.9, 0.95), ["trigger"])])
def test_a_trigger_that_the_treatment_moves_withholds_the_verdict(rates, failed):
    [experiment] = shoal.ab(*trial(rates), unit="uid", trigger="x is not null", metrics={"m": "sum(x)"}).experiments
    triggered = np.array(list(experiment["users"].values()))
    expected = stats.chi2_contingency([triggered, 2000 - triggered], correction=False).pvalue
    assert experiment["trigger"]["p"] == pytest.approx(expected)
    assert experiment["failed_checks"] == failed
    assert experiment["verdicts"]["B"]["verdict"] == ("unclear" if failed else "better")


def test_a_quantile_over_many_events_is_exact_though_most_values_are_thinned(monkeypatch):
    monkeypatch.setattr(quantiles, "SKETCH_POINTS", 1000)
    rng = np.random.default_rng(1)
    users = pa.table({"uid": range(2000), "grp": ["control", "B"] * 1000})
    events = pa.table({"uid": rng.integers(0, 2000, 200_000), "ms": 1e9 + rng.lognormal(0, 1, 200_000)})
    metrics = {str(level): f"event_quantile(ms, {level})" for level in (0.001, 0.5, 0.999)}
    [experiment] = shoal.ab(users, events, unit="uid", metrics=metrics).experiments
    for level in metrics:
        expected = [
            np.quantile(events["ms"].to_numpy()[events["uid"].to_numpy() % 2 == at], float(level)) for at in (0, 1)
        ]
        assert [mean for _, mean in means(experiment, level)] == pytest.approx(expected, abs=1e-6)


def test_files_and_row_groups_before_the_experiment_are_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(sides, "LARGE_BYTES", 0)
    monkeypatch.setattr(arrow_sources, "_LEAST_PART_ROWS", 1)
    users = pa.table({"uid": [1, 2], "grp": ["control", "B"], "joined": [datetime(2024, 3, 10, 8)] * 2})
    times = [datetime(2024, 3, day, 9) for day in range(1, 13) for _ in range(3)]
    # A NaN is an error wherever it is read.
    events = pa.table({"uid": [1, 2, 3] * 12, "ts": times, "x": [float("nan")] * 24 + [1.0] * 12})
    pq.write_table(events, tmp_path / "events.parquet", row_group_size=3)
    result = shoal.ab(users, tmp_path / "events.parquet", unit="uid", metrics={"m": "sum(x)"}, repeats="keep")
    assert means(result.experiments[0]) == [(1, 3), (1, 3)]
    assert result.rows["events"]["dropped"] == {"before_assignment": 2, "before_experiment": 24, "unassigned_user": 4}
    with pytest.raises(shoal.InputError, match="row 22, column x"):
        shoal.ab(users, tmp_path / "events.parquet", unit="uid", metrics={"m": "sum(x)"}, repeats="keep", cuped="1d")


@pytest.mark.parametrize(
    ("last_row", "expected"),
    [("2,2.5,7", 3002.5), ("2,1,007", 3001), ("two,1,7", 3000), ('2,"1,000.5",7', 4000.5)],
)
def test_a_late_value_that_a_glance_at_a_file_missed_is_still_read_rightly(write, monkeypatch, last_row, expected):
    monkeypatch.setattr(base, "LEAST_GLANCED_BYTES", 0)
    groups = write("g.csv", "uid,grp\n1,control\n2,B\n")
    events = write("e.csv", "uid,x,zip\n" + "1,1,7\n2,1,7\n" * 3000 + last_row)
    metrics = {"m": "sum(x)"} | ({"zips": "count(distinct zip)"} if "007" in last_row else {})
    [experiment] = shoal.ab(groups, events, unit="uid", metrics=metrics, repeats="keep").experiments
    assert means(experiment) == [(1, 3000), (1, expected)]
    assert "zips" not in metrics or means(experiment, "zips") == [(1, 1), (1, 2)]


@pytest.mark.parametrize("ids", [["a1", "b22"], ["a1", "b2"], ["user-00000001", "user-000000002"]])
def test_ids_with_equal_hashes_are_still_told_apart(monkeypatch, ids):
    monkeypatch.setattr(id_kernels, "hash_texts", lambda offsets, content, hashes: np.copyto(hashes, np.diff(offsets)))
    strangers = ["c3", "user-00000003"]
    events = pa.table({"uid": [*ids, *strangers], "x": [1, 2, 40, 80]})
    result = shoal.ab(pa.table({"uid": ids, "grp": ["control", "B"]}), events, unit="uid", metrics={"m": "sum(x)"})
    assert means(result.experiments[0]) == [(1, 1), (1, 2)]


def test_a_question_that_only_a_glance_raises_is_not_asked(write, monkeypatch):
    monkeypatch.setattr(base, "LEAST_GLANCED_BYTES", 0)
    rows = "".join(f"1,2024-03-05 10:00,{'2024-03-01' if at < 2500 else f'plan{at}'}\n" for at in range(6000))
    events = write("e.csv", "uid,ts,value\n" + rows)
    result = shoal.ab(write("g.csv", GROUPS), events, unit="uid", metrics={"m": "count(*)"}, repeats="keep")
    assert means(result.experiments[0]) == [(2, 3000), (2, 0)]


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("sum(p * p - (p - 1) * (p + 1))", [2, 1]),
        ("count(*) filter (where p * p > (p - 1) * (p + 1))", [2, 1]),
        ("sum(pow(10, x)) filter (where x < 10)", [100, 10]),
        ("max(p * x * x * x * x) filter (where x < 10)", [16 * 3_000_000_001, 3_000_000_001]),
    ],
)
def test_row_arithmetic_is_exact_and_is_guarded_by_its_filter(metric, expected):
    events = pa.table({"uid": [1, 1, 2], "p": [3_000_000_001] * 3, "x": [2, 1000, 1]})
    result = shoal.ab(pa.table({"uid": [1, 2], "grp": ["control", "B"]}), events, unit="uid", metrics={"m": metric})
    assert [mean for _, mean in means(result.experiments[0])] == expected


def test_a_bucket_of_streamed_events_has_only_its_own_texts(monkeypatch):
    sizes, merge = [], values.common_dictionary
    monkeypatch.setattr(values, "common_dictionary", lambda every: sizes.append(sum(map(len, every))) or merge(every))
    monkeypatch.setattr(colocate, "default_bucket_count", lambda inputs: 4)
    users = pa.table({"uid": np.arange(100), "grp": ["control", "B"] * 50})
    events = pa.table({"uid": np.arange(6000) % 200, "page": [f"p{at}" for at in range(6000)]})
    result = shoal.ab(users, events, unit="uid", metrics={"m": "count(distinct page)"})
    assert means(result.experiments[0]) == [(50, 30), (50, 30)]
    assert 0 < max(sizes) < 1500


def test_each_buckets_quantile_over_events_is_exact(monkeypatch):
    monkeypatch.setattr(quantiles, "SKETCH_POINTS", 16)
    monkeypatch.setattr(colocate, "default_bucket_count", lambda inputs: 3)
    ids, ms = np.arange(6000) % 60, np.random.default_rng(0).lognormal(size=6000)
    users, events = pa.table({"uid": np.arange(60), "grp": ["control", "B"] * 30}), pa.table({"uid": ids, "ms": ms})
    result = shoal.ab(users, events, unit="uid", metrics={"m": "event_quantile(ms, 0.9)"}, per_bucket=True)
    buckets = buckets_of([pa.array(ids)], 3)
    found = [each["metrics"]["m"]["B"]["mean"] for each in result.experiments[0]["buckets"]]
    assert found == pytest.approx([np.quantile(ms[(buckets == at) & (ids % 2 == 1)], 0.9) for at in range(3)])


START = np.datetime64("2024-03-01T10:00", "s")


def daily(user_count, day_count, **columns):
    """Every user has an event at eleven on every day."""
    times = START + np.timedelta64(1, "h") + np.arange(day_count).repeat(user_count).astype("m8[D]")
    return pa.table({"uid": np.tile(np.arange(user_count), day_count), "ts": times} | columns)


def staggered(user_count=200):
    """A tenth of the users are assigned on each of ten days."""
    joined = START + (np.arange(user_count) // 2 % 10).astype("m8[D]")
    return pa.table({"uid": range(user_count), "grp": ["control", "B"] * (user_count // 2), "joined": joined})


@pytest.mark.parametrize(
    ("other", "metric", "user_count", "is_warned"),
    [
        (daily(200, 5), "count(log.*)", 200, False),
        (daily(200, 5), "count(log.*) + count(other.*)", 60, True),
        (daily(200, 15)[:-197], "count(log.*) + count(other.*)", 200, False),
        (daily(1, 5), "count(log.*) + count(other.*)", 200, False),
    ],
)
def test_only_a_source_that_is_used_and_has_stopped_holds_windows_back(other, metric, user_count, is_warned):
    sources = {"log": daily(200, 14), "other": other}
    result = shoal.ab(staggered(), sources, unit="uid", metrics={"m": metric}, window="2d")
    assert sum(result.experiments[0]["users"].values()) == user_count
    assert any("but others go on to" in each for each in result.warnings) == is_warned


def test_a_last_day_that_is_cut_short_and_a_metric_that_says_nothing_are_pointed_out():
    metrics = {"d30": {"sql": "count(*) > 0", "delay": 30, "window": 1}, "typo": "count(*) filter (where uid < 0)"}
    warnings = " ".join(shoal.ab(staggered(), daily(200, 14)[:-150], unit="uid", metrics=metrics).warnings)
    assert all(each in warnings for each in ("say --to 2024-03-13", "No user counts in d30", "No user has any typo"))


@pytest.mark.parametrize(("hours", "failed"), [(0, []), (3, ["trigger_time"])])
def test_a_trigger_that_the_treatment_delays_withholds_the_verdict(hours, failed):
    users = staggered()
    waits = np.random.default_rng(0).integers(0, 6 * 3600, 200) + np.arange(200) % 2 * hours * 3600
    events = pa.table({"uid": range(200), "ts": users["joined"].to_numpy() + waits.astype("m8[s]")})
    [experiment] = shoal.ab(users, {"e": events}, unit="uid", trigger="e.*", metrics={"m": "count(*)"}).experiments
    assert experiment["failed_checks"] == failed


def test_the_test_of_waiting_times_is_kruskal_and_walliss():
    users = np.random.default_rng(0).integers(0, 30, (1, 3, 5))
    expected = stats.kruskal(*(np.arange(5).repeat(each) for each in users[0])).pvalue
    assert waiting_p(users * 1.0) == pytest.approx(expected)
    assert waiting_p(np.ones((2, 2, 1))) is None


def test_one_odd_time_does_not_change_how_the_others_are_read():
    users, options = staggered(), {"unit": "uid", "event_time": "ts", "metrics": {"m": "count(*)"}}
    seconds = daily(200, 14)["ts"].to_numpy().astype(np.int64)
    mixed = daily(200, 14, ts=np.concatenate([[0], seconds[1:-1], seconds[-1:] * 1000]))
    with pytest.raises(shoal.InputError, match="both seconds since 1970 and milliseconds"):
        shoal.ab(users, mixed, **options)
    wrong_clock = daily(200, 14, ts=np.append(259_200_000, seconds[1:] * 1000))
    assert shoal.ab(users, wrong_clock, **options).rows["events"]["used"] == 1899
    midnights = (seconds // 86400 * 86400).astype("M8[s]")
    midnights[-1] += np.timedelta64(1, "h")
    midnights[199] -= np.timedelta64(1, "h")  # These two are the first and the last of one user.
    assert means(shoal.ab(users, daily(200, 14, ts=midnights), **options).experiments[0]) == [(100, 9.5)] * 2


@pytest.mark.parametrize("metric", ["max_by(x, ts)", "mode(x)", "any_value(x)", "last(x order by ts)"])
def test_ties_do_not_go_by_the_order_of_rows(metric):
    events = pa.concat_tables([daily(200, 14, x=np.full(2800, each)) for each in (1, 2)])
    orders = events, events.take(np.random.default_rng(0).permutation(len(events)))
    found = [means(shoal.ab(staggered(), each, unit="uid", metrics={"m": metric}).experiments[0]) for each in orders]
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("metric", "words"),
    [
        ({"sql": "time_to_first(event = 'cart')", "role": "primary"}, "may be a waiting time"),
        ("funnel(event = 'cart', ms > 0, within = 3600)", "needs a unit"),
        ("median(ms)", r"event_quantile\(.?ms.?, 0.5\)"),
    ],
)
def test_a_metric_that_is_easily_misread_is_asked_about(metric, words):
    with pytest.raises(shoal.InputError, match=words):
        shoal.ab(staggered(), daily(200, 1, ms=range(200), event=["cart"] * 200), unit="uid", metrics={"m": metric})


def test_an_experiment_file_with_several_sources_needs_its_users(write):
    design, sources = (
        write("x.toml", '[experiments.e]\ngroups = ["control", "B"]\n'),
        {"a": daily(9, 1), "b": daily(99, 1)},
    )
    options = {"unit": "uid", "metrics": {"m": "funnel(a.*)"}}
    with pytest.raises(shoal.InputError, match="--users"):
        shoal.ab(design, sources, **options)
    [experiment] = shoal.ab(design, sources, users=sources["b"].select(["uid"]), **options).experiments
    assert sum(users * mean for users, mean in means(experiment)) == pytest.approx(9)


@pytest.mark.parametrize("metric", ["time_to_first()", "event_quantile(ms, 0.5)"])
def test_a_longer_wait_is_not_called_better(metric):
    users, waits = staggered(), np.arange(200) + np.arange(200) % 2 * 1000
    events = pa.table({"uid": range(200), "ts": users["joined"].to_numpy() + waits.astype("m8[s]"), "ms": waits})
    [experiment] = shoal.ab(users, events, unit="uid", metrics={"m": metric}).experiments
    assert (experiment["metrics"]["m"]["B"]["verdict"], experiment["verdicts"]["B"]["verdict"]) == ("higher", "unclear")
