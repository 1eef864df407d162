"""Each statistic against SciPy, statsmodels or tea-tasting, on three arms."""

import numpy as np
import pandas as pd
import pytest
import tea_tasting as tt
from scipy import integrate, stats
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.power import tt_ind_solve_power

import shoal
from shoal import InputError
from shoal.experiments.stats import inference

METRICS = {"spent": "sum(spent)", "views": "sum(views)", "ctr": "ratio(sum(clicks), sum(views))"}


def run(data, **options):
    return shoal.ab(data.users, data.events, **{"unit": "uid", "control": "A", "metrics": METRICS} | options)


def arm(data, group, column="spent"):
    return data.totals[column][data.totals.grp == group].to_numpy(float)


def assert_as_tea_tasting(found, totals, metric):
    expected = tt.Experiment({"m": metric}, variant="grp").analyze(totals, control="A", all_variants=True)
    for group in "BC":
        ours, theirs = found[group], expected["A", group]["m"]
        assert [ours["adjusted_control_mean"], ours["adjusted_mean"], ours["difference"], *ours["interval"]] == (
            pytest.approx([theirs.control, theirs.treatment, theirs.effect_size, *theirs[3:5]], rel=1e-8)
        )
        assert (ours["lift"], ours["p"]) == pytest.approx((theirs.rel_effect_size, theirs.pvalue), rel=1e-6)


def test_cuped_from_events_before_assignment(trial):
    data = trial()
    found, plain = (run(data, **options).experiments[0]["metrics"] for options in ({"cuped": "7d"}, {}))
    assert_as_tea_tasting(found["spent"], data.totals, tt.Mean("spent", "spent_before"))
    ratio = tt.RatioOfMeans("clicks", "views", "clicks_before", "views_before", use_t=False)
    assert_as_tea_tasting(found["ctr"], data.totals, ratio)
    for name in METRICS:
        adjusted, raw = found[name]["C"], plain[name]["C"]
        widths = [np.diff(each["interval"])[0] for each in (adjusted, raw)]
        assert 0.1 < adjusted["variance_saved"] == pytest.approx(1 - (widths[0] / widths[1]) ** 2, rel=1e-3)
        assert (adjusted["mean"], adjusted["unadjusted_difference"]) == pytest.approx((raw["mean"], raw["difference"]))


def test_cuped_looks_back_past_from_and_past_pruned_partitions(db, trial):
    data = trial()
    db.load("events", data.events, bucket_by="uid", colocate_with="users", partition_by="day", buckets=2)
    db.load("users", data.users, colocate_with="users")
    result = db.ab("users", "events", unit="uid", control="A", metrics=METRICS, cuped=7, from_="2024-03-10")
    assert_as_tea_tasting(result.experiments[0]["metrics"]["spent"], data.totals, tt.Mean("spent", "spent_before"))
    assert result.rows["events"]["read"] == len(data.events)


@pytest.mark.parametrize("is_listed", [False, True])
def test_cuped_from_columns_with_missing_values_at_the_mean(trial, is_listed):
    data = trial()
    known = data.totals[["uid", "score", "clicks_before", "views_before"]].copy()
    known.loc[::7, "score"] = None
    data.users = data.users.drop(columns="score") if is_listed else data.users.drop(columns="score").merge(known)
    covariates = {"spent": "score", "ctr": "ratio(clicks_before, views_before)"}
    found = run(data, covariates=covariates, users=known if is_listed else None).experiments[0]["metrics"]
    totals = data.totals.assign(score=known.score.fillna(0), has_score=known.score.notna().astype(float), one=1.0)
    assert_as_tea_tasting(found["spent"], totals, tt.RatioOfMeans("spent", "one", "score", "has_score"))
    ratio = tt.RatioOfMeans("clicks", "views", "clicks_before", "views_before", use_t=False)
    assert_as_tea_tasting(found["ctr"], totals, ratio)
    assert "variance_saved" not in found["views"]["B"]


def test_a_useless_covariate_changes_nothing_and_a_tainted_one_is_pointed_out(trial):
    data = trial()
    data.users = data.users.assign(flat=0.1, after=(data.users.grp == "C") + data.users.score / 10)
    plain, flat = (run(data, covariates=each).experiments[0]["metrics"]["ctr"]["C"] for each in (None, "flat"))
    assert (flat["interval"], flat["variance_saved"]) == (plain["interval"], 0)
    assert any("covariate of spent differs between C" in each for each in run(data, covariates="after").warnings)


def test_holm_within_each_role_and_across_all_splits(trial):
    metrics = METRICS | {"clicks": "sum(clicks)", "any": "count(*) > 0"}
    [experiment] = run(
        trial(), metrics=metrics, primary="spent", guardrails=["ctr"], higher_is_better="ctr", by="os"
    ).experiments
    for blocks in ([experiment], experiment["splits"]):
        for family in (["spent"], ["ctr"], ["views", "clicks", "any"]):
            tests = [block["metrics"][name][group] for block in blocks for name in family for group in "BC"]
            is_rejected, adjusted, *_ = multipletests([each["p"] for each in tests], method="holm")
            assert [each["p_holm"] for each in tests] == pytest.approx(adjusted)
            assert [each["verdict"] != "unclear" for each in tests] == is_rejected.tolist()
            for each in tests:
                possible = each["possible_difference"]
                assert possible[0] <= min(0, each["interval"][0]) < possible[1] if possible else each["p_holm"] < 0.05


@pytest.mark.parametrize(
    ("options", "verdict", "reason"),
    [
        ({}, "better", "spent is better"),
        ({"lower_is_better": "spent"}, "worse", "spent is worse"),
        ({"primary": "views"}, "unclear", "no primary metric has clearly moved"),
        (
            {"primary": "views", "guardrails": "spent", "higher_is_better": "spent"},
            "unclear",
            "no primary metric has clearly moved",
        ),
        ({"guardrails": "spent", "lower_is_better": "spent"}, "worse", "guardrail spent is worse"),
        ({"metrics": {"up": "sum(spent)", "down": "-sum(spent)"}}, "unclear", "up is better; down is worse"),
        ({"split": "A=1,B=1,C=2"}, "unclear", "the sample ratio is off, so no result can be trusted"),
    ],
)
def test_verdicts(trial, options, verdict, reason):
    verdicts = run(trial(9000), cuped=True, **options).experiments[0]["verdicts"]
    assert verdicts["C"] == {"verdict": verdict, "reason": reason}
    assert verdicts["B"]["verdict"] == "unclear"


def test_the_smallest_detectable_effect_has_the_stated_power(trial):
    data = trial()
    for group in "BC":
        ours, control = arm(data, group), arm(data, "A")
        size = tt_ind_solve_power(nobs1=len(ours), ratio=len(control) / len(ours), alpha=0.05, power=0.8)
        error = np.sqrt(ours.var(ddof=1) / len(ours) + control.var(ddof=1) / len(control))
        expected = size * error / np.sqrt(1 / len(ours) + 1 / len(control))
        found = run(data).experiments[0]["metrics"]["spent"][group]
        assert found["detectable_difference"] == pytest.approx(expected, rel=1e-3)
        assert found["detectable_lift"] == pytest.approx(expected / control.mean(), rel=1e-3)


@pytest.mark.parametrize("tail", [0.2, 0.025, 1e-4, 1e-9])
def test_t_quantiles_match_scipy_at_any_size(tail):
    freedom = np.append(np.geomspace(1, 1e8, 300), np.inf)
    assert inference.t_quantile(freedom, tail) == pytest.approx(stats.t.isf(tail, freedom), rel=1e-9)


def test_sequential_intervals_end_where_the_mixture_likelihood_ratio_is_20(trial):
    data = trial()
    for group in "BC":
        found = run(data, sequential=True, planned_users=5000).experiments[0]["metrics"]["spent"][group]
        welch = stats.ttest_ind(arm(data, group), arm(data, "A"), equal_var=False)
        information = (len(arm(data, group)) + len(arm(data, "A"))) / 5000 * (np.log(400) + np.log(1 + np.log(400)))

        def likelihood_ratio(t, df=welch.df, spread=information**0.5):
            z = stats.norm.isf(stats.t.sf(abs(t), df))
            mixed, _ = integrate.quad(lambda mean: stats.norm.pdf(z - mean) * stats.norm.pdf(mean, 0, spread), -30, 30)
            return mixed / stats.norm.pdf(z)

        error = found["difference"] / welch.statistic
        assert found["p"] == pytest.approx(min(1, 1 / likelihood_ratio(welch.statistic)))
        assert likelihood_ratio((found["interval"][1] - found["difference"]) / error) == pytest.approx(20)


def test_one_cap_for_all_groups(trial):
    data = trial()
    totals = data.totals
    [experiment] = run(data, caps={"spent": "95%", "views": 20, "ctr": "p90"}).experiments
    caps = {
        name: np.percentile(totals[name][totals[name] != 0], 95 if name == "spent" else 90)
        for name in ("spent", "clicks", "views")
    }
    assert experiment["caps"] == {
        "spent": pytest.approx([caps["spent"]]), "views": [20], "ctr": pytest.approx([caps["clicks"], caps["views"]]),
    }  # fmt: skip
    for group in "BC":
        for name, cap in (("spent", caps["spent"]), ("views", 20)):
            welch = stats.ttest_ind(*(np.minimum(arm(data, g, name), cap) for g in (group, "A")), equal_var=False)
            assert experiment["metrics"][name][group]["p"] == pytest.approx(welch.pvalue)
        clicks, views = (np.minimum(arm(data, group, name), caps[name]).sum() for name in ("clicks", "views"))
        assert experiment["metrics"]["ctr"][group]["mean"] == pytest.approx(clicks / views)


def test_a_percentile_cap_on_sparse_revenue_is_not_zero(public_data):
    path = public_data / "hillstrom/hillstrom.csv"
    result = shoal.ab(path, group="segment", control="No E-Mail", metrics={"spend": "sum(spend)"}, caps="99%")
    spend = pd.read_csv(path).spend
    assert result.experiments[0]["caps"]["spend"] == pytest.approx([spend[spend > 0].quantile(0.99)])


def test_a_few_extreme_users_are_pointed_out_until_capped(trial):
    data = trial()
    assert not run(data).warnings
    whale = data.events[data.events.uid.isin(data.users.uid[data.users.grp == "B"])].day.idxmax()
    data.events.loc[whale, "spent"] = 5000
    [warning] = run(data).warnings
    assert warning.startswith("A few users drive spent: in group B") and "--cap spent=" in warning
    assert not run(data, caps={"spent": "99%"}).warnings


def test_quantiles_over_users_are_exact_with_order_statistic_intervals(trial):
    data = trial()
    metrics = {"p90": "quantile(sum(spent), 0.9)", "p50": "median(sum(spent))", "p25": "percentile(avg(spent), 0.25)"}
    [experiment] = run(data, metrics=metrics, by=["os", "joined"]).experiments
    for name, level in (("p90", 0.9), ("p50", 0.5)):
        control = np.quantile(arm(data, "A"), level)
        control_low, control_high = stats.quantile_test(arm(data, "A"), p=level).confidence_interval()
        for group in "BC":
            found, value = experiment["metrics"][name][group], np.quantile(arm(data, group), level)
            low, high = stats.quantile_test(arm(data, group), p=level).confidence_interval()
            below, above = np.hypot(value - low, control_high - control), np.hypot(high - value, control - control_low)
            assert (found["mean"], found["difference"]) == pytest.approx((value, value - control))
            assert np.subtract(found["interval"], value - control) == pytest.approx([-below, above], rel=0.15)
            assert (found["p"] < 0.05) == (found["interval"][0] > 0 or found["interval"][1] < 0)
    assert experiment["metrics"]["p25"]["B"]["users"] == np.count_nonzero(arm(data, "B"))
    for split in experiment["splits"]:
        own = data.totals[(data.totals[split["by"]].astype(str) == split["value"]) & (data.totals.grp == "C")]
        assert split["metrics"]["p90"]["C"]["mean"] == pytest.approx(own.spent.quantile(0.9))


@pytest.mark.parametrize("is_timed", [False, True])
def test_each_day_is_what_a_run_on_those_dates_gives(trial, assert_same, is_timed):
    data = trial(400)
    if is_timed:
        for frame, column in ((data.users, "joined"), (data.events, "day")):
            frame[column] = pd.to_datetime(frame[column]) + pd.to_timedelta(np.arange(len(frame)) * 7 % 24, "h")
    options = {"metrics": METRICS | {"top": "max(spent)", "kinds": "count(distinct views)"}, "cuped": 7, "by": "os"}
    days = run(data, by_day=True, **options).experiments[0]["days"]
    assert [day["date"] for day in days] == [f"2024-03-{day}" for day in range(10, 16)]
    for day in (days[0], days[1], days[-1]):
        for view, first in (("so_far", None), ("that_day", day["date"])):
            [expected] = run(data, from_=first, to=day["date"], **options).experiments
            assert day[view]["users"] == expected["users"]
            for name, groups in day[view]["metrics"].items():
                for group, figures in groups.items():
                    assert_same(figures, {key: expected["metrics"][name][group][key] for key in figures})


def test_a_mismatch_within_one_split_is_a_warning(trial):
    data = trial()
    data.users.loc[(data.users.grp == "B") & (data.users.index % 2 == 0), "os"] = "web"
    result = run(data, by="os")
    assert result.experiments[0]["srm_p"] > 0.01
    for split in result.experiments[0]["splits"]:
        counts = data.users[data.users.os == split["value"]].grp.value_counts()
        assert split["srm_p"] == pytest.approx(stats.chisquare(counts).pvalue)
        assert any(f"mismatch where os is {split['value']}" in each for each in result.warnings)


def test_buckets_roll_up_to_the_total(db, trial):
    data = trial()
    db.ab(data.users, data.events, unit="uid", control="A", metrics=METRICS, per_bucket=True, by="os", into="results")
    rows = db.read("results").to_pandas()
    buckets = rows[rows.grain == "bucket"]
    assert buckets.bucket.nunique() == 16 and len(buckets) == 16 * 3 * 3
    sums = buckets.groupby(["metric", "group"])[["users", "total", "denominator_total"]].sum()
    for row in rows[rows.grain == "total"].itertuples():
        users, total, denominator = sums.loc[row.metric, row.group]
        assert (users, total / (denominator or users)) == pytest.approx((row.users, row.mean))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"primary": "spend"}, "not a metric"),
        ({"primary": "spent", "guardrails": "spent"}, "Choose one"),
        ({"caps": {"ctr": 5}}, "Give a percentile"),
        ({"caps": "0.99%"}, "--cap takes"),
        ({"caps": {"nothing": 5}}, "not a metric"),
        ({"cuped": "36h"}, "whole number of days"),
        ({"cuped": 7, "assigned_at": "none"}, "--cuped needs times"),
        ({"by_day": True, "event_time": "none"}, "--by-day needs"),
        ({"covariates": "os"}, "os"),
        ({"covariates": "nothing"}, "no column 'nothing'"),
        ({"metrics": {"q": "quantile(sum(spent), 90)"}}, "between 0 and 1"),
        ({"metrics": {"q": "median(sum(spent))"}, "covariates": {"q": "score"}}, "no covariate can adjust"),
        ({"planned_users": 100}, "--sequential"),
        ({"sequencial": True}, "no option sequencial"),
    ],
)
def test_bad_options_are_explained(trial, options, message):
    with pytest.raises(InputError, match=message):
        run(trial(100), **options)
