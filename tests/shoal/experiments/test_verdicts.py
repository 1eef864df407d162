"""Inputs on which a plain analysis gives a confident, wrong verdict."""

import csv
import io
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import stats
from statsmodels.stats.contingency_tables import StratifiedTable

import shoal
from shoal import InputError
from shoal.experiments.report.result import ROW_SCHEMA

CONVERTED = {"converted": "sum(converted)"}


def arms(control, new, **columns):
    """Each is (hits, users)."""
    groups = np.repeat(["control", "new"], [control[1], new[1]])
    converted = np.concatenate([np.arange(users) < hits for hits, users in (control, new)]).astype(int)
    return pd.DataFrame({"variant": groups, "converted": converted, **columns})


def compared(result, metric="converted"):
    return result.experiments[0]["metrics"][metric]["new"]


def verdict(result):
    return result.experiments[0]["verdicts"]["new"]


@pytest.mark.parametrize(
    ("control", "new"), [((19, 9500), (0, 500)), ((0, 2), (2, 2)), ((2, 9500), (3, 500)), ((5, 500), (0, 500))]
)
def test_rare_events_and_few_users_get_fishers_p(control, new):
    split = {"control": control[1], "new": new[1]}
    found = compared(shoal.ab(arms(control, new), metrics=CONVERTED, split=split))
    expected = stats.fisher_exact([[hits, users - hits] for hits, users in (control, new)]).pvalue
    assert (found["test"], found["p"]) == ("fisher", pytest.approx(expected))
    assert found["verdict"] == ("better" if expected < 0.05 else "unclear")
    assert (found["interval"][0] > 0) == (expected < 0.05)
    assert found["interval"][1] > 0
    sequential = compared(shoal.ab(arms(control, new), metrics=CONVERTED, split=split, sequential=True))
    assert sequential["p"] > found["p"]


def test_a_canary_that_has_seen_no_large_value_is_not_called_worse():
    revenue = np.zeros(10_000)
    revenue[:40] = np.random.default_rng(0).lognormal(3, 1, 40)
    rows = arms((0, 9800), (0, 200), revenue=revenue)
    found = compared(shoal.ab(rows, metrics={"revenue": "sum(revenue)"}, split="control=98,new=2"), "revenue")
    assert stats.ttest_ind(revenue[:9800], revenue[9800:], equal_var=False).pvalue < 0.001
    assert (found["test"], found["verdict"]) == ("pooled", "unclear")
    assert found["p"] == pytest.approx(stats.ttest_ind(revenue[:9800], revenue[9800:]).pvalue)


def test_too_few_users_get_no_p_and_are_told_how_many_more(cli, write):
    rows = write("rows.csv", "variant,x\ncontrol,1.0\ncontrol,1.1\nnew,9.0\nnew,9.1\n")
    found = compared(shoal.ab(rows, metrics={"m": "sum(x)"}), "m")
    assert (found["p"], found["interval"], found["more_users_needed"]) == (None, None, 2)
    assert "needs at least 2 more users" in cli("ab", rows, "--metric", "m=sum(x)").stdout


@pytest.mark.parametrize("sequential", [False, True])
def test_every_interval_agrees_with_p_about_zero(sequential):
    rng, count = np.random.default_rng(4), 60_000
    experiment = (300 * rng.random(count) ** 3).astype(int)
    is_new = rng.random(count) < np.where(experiment % 2, 0.5, 0.15)
    factor = 1 + is_new * rng.normal(0, 0.6, 300).clip(-0.9)[experiment]
    rows = pd.DataFrame(
        {"experiment": experiment, "variant": np.where(is_new, "new", "control"), "y": rng.poisson(3, count)}
    )
    rows = rows.assign(hit=rng.random(count) < 0.2 * factor, x=factor * rng.lognormal(0, 1, count))
    metrics = {
        "hit": "sum(hit)",
        "x": "sum(x)",
        "negative": "-sum(x)",
        "ratio": "ratio(sum(x), sum(y))",
        "q": "median(x)",
    }
    result = shoal.ab(rows, metrics=metrics, sequential=sequential, planned_users=200 if sequential else None)
    tests = [groups["new"] for each in result.experiments for groups in each["metrics"].values() if groups["new"]["p"]]
    assert {each["test"] for each in tests} == {"welch", "z", "pooled", "fisher", "order statistics"}
    for each in tests:
        for interval in (each["interval"], each["lift_interval"] or each["interval"]):
            assert (each["p"] < 0.05) == (interval[0] > 0 or interval[1] < 0), each


def test_the_interval_of_a_lift_is_fiellers():
    found = compared(shoal.ab(arms((264, 4071), (308, 4006)), metrics=CONVERTED))
    control, new = (np.arange(users) < hits for hits, users in ((264, 4071), (308, 4006)))
    reach = stats.t.isf(0.025, stats.ttest_ind(new, control, equal_var=False).df)
    assert found["lift_interval"][0] > 0
    for lift in found["lift_interval"]:
        assert abs(stats.ttest_ind(new, control * (1 + lift), equal_var=False).statistic) == pytest.approx(reach)


def ramp(new_rates=(0.05, 0.1), sizes=((9000, 1000), (1000, 9000))):
    weeks = []
    for week, (rate, new_rate, (control, new)) in enumerate(zip((0.05, 0.1), new_rates, sizes, strict=True)):
        rows = arms((round(control * rate), control), (round(new * new_rate), new))
        weeks.append(rows.assign(assigned=np.datetime64("2026-03-02") + 7 * week + np.arange(len(rows)) % 7))
    return pd.concat(weeks, ignore_index=True).rename_axis("user_id").reset_index()


def test_a_ramp_with_no_effect_shows_none_anywhere():
    rows = ramp().assign(
        os=lambda rows: rows.user_id // 7 % 2, spent=lambda rows: rows.assigned.dt.day // 9 + rows.user_id % 10
    )
    metrics = CONVERTED | {"spent": "sum(spent)", "median": "median(sum(spent))"}
    result = shoal.ab(rows, unit="user_id", metrics=metrics, by="os", by_day=True)
    [experiment] = result.experiments
    assert [(each["from"], each["users"]["new"]) for each in experiment["periods"]] == [
        ("2026-03-02", 1000),
        ("2026-03-09", 9000),
    ]
    assert "The split changed: 2026-03-02 to 2026-03-08, control 90% and new 10%" in result.warnings[0]
    assert compared(result)["unadjusted_difference"] == pytest.approx(0.04)
    for block in (experiment, experiment["days"][-1]["so_far"]):
        assert block["metrics"]["converted"]["new"]["lift"] == pytest.approx(0, abs=1e-4)
    for block in (experiment, *experiment["splits"]):
        assert block["srm_p"] > 0.5
        assert {groups["new"]["verdict"] for groups in block["metrics"].values()} == {"unclear"}


def test_a_ramp_with_an_effect_agrees_with_mantel_and_haenszel():
    rows = ramp((0.07, 0.125), ((9000, 1000), (5000, 5000)))
    tables = [
        pd.crosstab(day.variant == "control", day.converted == 0).to_numpy() for _, day in rows.groupby("assigned")
    ]
    result = shoal.ab(rows, metrics=CONVERTED, split=["control=90,new=10", "control=50,new=50"])
    assert compared(result)["lift"] == pytest.approx(StratifiedTable(tables).riskratio_pooled - 1)
    assert verdict(result)["verdict"] == "better"
    unplanned = shoal.ab(rows, metrics=CONVERTED)
    assert verdict(unplanned)["verdict"] == "unclear"
    assert "--split control=90,new=10 --split control=50,new=50" in unplanned.warnings[0]


def test_users_lost_from_one_day_on_are_a_mismatch_and_not_a_ramp():
    result = shoal.ab(ramp(sizes=((5000, 5000), (5000, 3500))), metrics=CONVERTED)
    assert result.experiments[0]["failed_checks"] == ["sample_ratio"]


@pytest.mark.parametrize(
    "options",
    [
        {"metrics": {"visits": "sum(x)"}, "guardrails": "visits"},
        {"metrics": {"errors": "sum(x)"}},
        {"metrics": {"m": "avg(latencyMs)"}},
        {"metrics": {"m": "count(*) filter (where kind = 'app_crash')"}},
        {"metrics": {"net_ms": "avg(latencyMs)"}},
        {"metrics": {"page_load_ms": "sum(x)"}},
        {"primary": "latencyMs"},
    ],
)
def test_a_guardrail_or_a_harm_needs_its_direction(options):
    rows = arms((0, 500), (0, 500), x=np.repeat([1, 3], 500), kind=np.repeat(["view", "app_crash"], 500)).eval(
        "latencyMs = x"
    )
    [name] = options.get("metrics", ["latencyMs"])
    with pytest.raises(InputError, match=f"--lower-is-better {name} or --higher-is-better {name}"):
        shoal.ab(rows, **options)
    if name != "m":
        assert verdict(shoal.ab(rows, lower_is_better=name, **options))["verdict"] == "worse"
        assert compared(shoal.ab(rows, higher_is_better=name, **options), name)["verdict"] == "better"


def test_an_id_is_no_metric_and_an_unnamed_metric_decides_nothing(write):
    lines = [f"{n},{'control' if n <= 50 else 'new'},{int(n > 45)}" for n in range(1, 101)]
    rows = write("rows.csv", "\n".join(["User_ID,Variant,Conversions", *lines]))
    result = shoal.ab(rows)
    assert list(result.experiments[0]["metrics"]) == ["Conversions"]
    assert (compared(result, "Conversions")["verdict"], verdict(result)["verdict"]) == ("higher", "unclear")
    assert verdict(shoal.ab(rows, primary="Conversions"))["verdict"] == "better"


def test_a_failed_check_reaches_every_output(db, cli, write):
    rows = arms((30, 300), (60, 100), os=np.arange(400) % 2).eval("errors = converted")
    options = {
        "metrics": CONVERTED | {"errors": "sum(errors)"},
        "guardrails": "errors",
        "lower_is_better": "errors",
        "by": "os",
    }
    result = db.ab(rows, into="results", **options)
    assert verdict(result) == {
        "verdict": "unclear",
        "reason": "the sample ratio is off, so no result can be trusted; guardrail errors is worse",
    }
    assert ">better<" not in result.to_html()
    arguments = [
        "--metric=converted=sum(converted)",
        "--metric=errors=sum(errors)",
        "--guardrail=errors",
        "--lower-is-better=errors",
    ]
    printed = cli("ab", write("rows.csv", rows.to_csv(index=False)), *arguments, "--format=csv").stdout
    for table in (
        result.to_arrow().to_pylist(),
        db.read("results").to_pylist(),
        list(csv.DictReader(io.StringIO(printed))),
    ):
        assert {(row["health"], row["failed_checks"]) for row in table} == {("failed", "sample_ratio")}
        verdicts = {(row["metric"], row["verdict"], row["overall_verdict"]) for row in table if row["group"] == "new"}
        assert verdicts == {("converted", "unclear", "unclear"), ("errors", "worse", "unclear")}


def test_runs_that_are_made_to_be_repeated_are_sequential(cli, write):
    rows = write("rows.csv", arms((264, 4071), (308, 4006)).to_csv(index=False))
    config = write("nightly.toml", 'assignments = "rows.csv"\n[metrics]\nconverted = "sum(converted)"')
    once = compared(shoal.ab(rows, metrics=CONVERTED))["p"]
    assert compared(shoal.ab(config=config))["p"] > 0.05 > once
    assert compared(shoal.ab(rows, metrics=CONVERTED, incremental=True))["p"] > 0.05
    assert (
        cli("ab", "--config", config, "--no-sequential", "--format=json").json["experiments"][0]["metrics"][
            "converted"
        ]["new"]["p"]
        == once
    )


def test_a_check_that_did_not_run_is_not_passed(trial):
    data = trial(600)
    later = data.events.merge(data.users[["uid", "joined"]]).query("day >= joined").drop(columns="joined")
    result = shoal.ab(data.users, later, unit="uid", control="A", metrics={"spent": "sum(spent)"}, cuped="14d")
    assert result.experiments[0]["not_checked"]["covariate_balance"] == "nothing was adjusted"
    assert "covariate_balance" not in result.experiments[0]["health"]
    assert "Nothing was adjusted in spent: no user has such events before assignment" in result.warnings[-1]
    assert "The groups were alike" not in result.to_html()
    untimed = shoal.ab(arms((1, 9), (2, 9)), metrics=CONVERTED).experiments[0]
    assert set(untimed["not_checked"]) == {"split_by_day", "early_events", "ids", "outliers"}
    without_events = shoal.ab(data.users, data.events[:0], unit="uid", control="A").experiments[0]
    assert without_events["not_checked"]["ids"] == "there are no events"


def test_a_run_replaces_only_the_metrics_that_it_computed(db):
    for name, hits in (("rev", 1), ("views", 2), ("rev", 3)):
        db.ab(arms((0, 10), (hits, 10)), metrics={name: "sum(converted)"}, into="results")
    rows = db.sql("SELECT metric, mean FROM results WHERE NOT is_control ORDER BY 1")
    assert rows.to_pydict() == {"metric": ["rev", "views"], "mean": pytest.approx([0.3, 0.2])}


def test_a_result_table_of_the_first_release_gains_the_newer_columns(db):
    earlier = shoal.ab(arms((0, 10), (1, 10)), metrics={"old": "sum(converted)"}).to_arrow()
    db.load("results", earlier.select(range(ROW_SCHEMA.names.index("denominator_total") + 1)))
    db.ab(arms((0, 10), (2, 10)), metrics={"new": "sum(converted)"}, into="results")
    rows = db.sql("SELECT metric, health FROM results WHERE NOT is_control ORDER BY 1")
    assert rows == pa.table({"metric": ["new", "old"], "health": ["ok", None]})


def arrivals(steps, user_count=60_000, day_count=3):
    """No effect, and `steps` has the new group's share from each of some days on. Later users have had less time."""
    rng = np.random.default_rng(1)
    days = rng.random(user_count) * day_count
    shares = np.array(list(steps.values()))[np.searchsorted(list(steps), days, side="right") - 1]
    return pd.DataFrame(
        {
            "variant": np.where(rng.random(user_count) < shares, "new", "control"),
            "assigned_at": np.datetime64("2026-03-02") + (days * 86_400).astype("m8[s]"),
            "visits": rng.poisson(3 * (day_count - days)),
        }
    )


VISITS = {"metrics": {"visits": "sum(visits)", "median": "median(sum(visits) + 0.5)"}}


@pytest.mark.parametrize("has_times", [True, False])
@pytest.mark.parametrize("step", [0.5, 1.5, 2.5])
def test_a_step_in_the_middle_of_a_day_gives_no_verdict_and_fails_no_check(step, has_times):
    rows = arrivals({0: 0.1, step: 0.5})
    if not has_times:
        rows["assigned_at"] = rows.assigned_at.dt.date
    result = shoal.ab(rows, split=["control=90,new=10", "control=50,new=50"], **VISITS)
    assert result.experiments[0]["failed_checks"] == []
    assert compared(result, "visits")["p"] > 0.01
    assert ("not compared" in result.warnings[0]) != has_times


def test_a_planned_step_that_the_counts_cannot_show_is_still_allowed_for():
    rows = arrivals({0: 0.47, 7: 0.5}, 1000, 14)
    result = shoal.ab(rows, split=["control=53,new=47", "control=50,new=50"], **VISITS)
    assert "was planned to change" in result.warnings[0]
    assert compared(result, "visits")["p"] > 0.05
    with pytest.raises(InputError, match="needs --assigned-at"):
        shoal.ab(rows.drop(columns="assigned_at"), split=["control=53,new=47", "control=50,new=50"], **VISITS)


def test_the_splits_that_a_mismatch_suggests_can_be_given():
    rows = arrivals({0: 0.5, 2: 1})
    suggested = re.findall(r"--split (\S+\d)", shoal.ab(rows, **VISITS).warnings[0])
    assert suggested == ["control=50,new=50", "control=0,new=100"]
    for split in (suggested, ["control=1,new=1", "new=100"]):
        assert shoal.ab(rows, split=split, **VISITS).experiments[0]["failed_checks"] == []


def test_shares_that_change_with_a_time_of_unclear_meaning_are_asked_about():
    with pytest.raises(InputError, match="shares change with signup_date"):
        shoal.ab(ramp().rename(columns={"assigned": "signup_date"}), metrics=CONVERTED)
    assert "periods" in shoal.ab(ramp().rename(columns={"assigned": "date"}), metrics=CONVERTED).experiments[0]
    # An offer brings first orders forward, though the split never changes.
    orders = arrivals({0: 0.6, 1: 0.45}).rename(columns={"assigned_at": "ts"}).rename_axis("user_id").reset_index()
    log = pd.concat([orders, orders.assign(ts=orders.ts + np.timedelta64(3, "D"))])
    for rows in (orders, log):
        with pytest.raises(InputError, match=r"shares change with ts.*--assigned-at none"):
            shoal.ab(rows, unit="user_id", **VISITS)
    assert "periods" not in shoal.ab(log, unit="user_id", assigned_at="none", **VISITS).experiments[0]


def test_a_quantile_whose_interval_has_no_end_gets_no_p():
    rows = arms((0, 30), (0, 30), x=np.arange(60.0))
    found = compared(shoal.ab(rows, metrics={"q": "quantile(x, 0.95)"}), "q")
    assert (found["p"], found["interval"]) == (None, None)
    enough = 30 + found["more_users_needed"]
    rows = arms((0, enough), (0, enough), x=np.arange(2.0 * enough))
    assert compared(shoal.ab(rows, metrics={"q": "quantile(x, 0.95)"}), "q")["p"] < 0.05


def test_a_page_for_a_metric_with_a_history_and_no_events_since(trial, tmp_path):
    data = trial(600)
    metrics = {"old": "sum(spent) filter (where day < '2024-03-10')"}
    result = shoal.ab(
        data.users, data.events, unit="uid", control="A", metrics=metrics, cuped=7, html=tmp_path / "a.html"
    )
    assert result.experiments[0]["metrics"]["old"]["B"]["lift_interval"] is None


@pytest.mark.parametrize("name", ["tickets_sold", "crash_free_sessions", "not_churned", "roas", "retention"])
def test_a_name_that_says_higher_is_better_needs_no_direction(name):
    result = shoal.ab(arms((0, 50), (0, 50), cost=np.repeat([1, 3], 50)), metrics={name: "sum(cost)"})
    assert verdict(result)["verdict"] == "better"


def test_days_on_which_two_arms_had_nobody_are_passed_over():
    users = pd.DataFrame({"uid": range(400), "variant": ["b"] * 100 + ["control", "b", "c"] * 100})
    users["assigned"] = np.datetime64("2026-03-02") + (users.uid >= 100).to_numpy().astype("m8[D]")
    events = pd.DataFrame({"uid": range(400), "day": np.datetime64("2026-03-01")})
    assert shoal.ab(users, events, unit="uid").experiments[0]["health"]["early_events"] == []
