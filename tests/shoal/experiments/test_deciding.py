"""Margins, alpha, one-sided tests, the Bayesian figures, clusters, switchbacks, and how effects vary."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import integrate, stats

import shoal
from shoal import InputError
from shoal.experiments import decisions
from tools import aa_decisions

START = pd.Timestamp("2024-03-01")


def two_groups(count=4000, seed=0, **columns):
    """Each column is drawn by a function of the generator and of who is treated."""
    rng, is_new = np.random.default_rng(seed), np.arange(count) % 2 == 1
    return pd.DataFrame(
        {"variant": np.where(is_new, "new", "control")} | {k: f(rng, is_new) for k, f in columns.items()}
    )


def run(frame, **options):
    metrics = {name: f"sum({name})" for name in frame if name not in ("variant", "os")}
    return shoal.ab(frame, **{"metrics": metrics} | options).experiments[0]


def gain(rng, is_new):
    return rng.normal(10 + is_new, 2)


@pytest.mark.parametrize(
    ("harm", "margin", "state", "verdict"),
    [
        (lambda rng, is_new: np.arange(len(is_new)) < np.where(is_new, 38, 20), None, "undecided", "unclear"),
        (lambda rng, is_new: rng.normal(10, 1, len(is_new)), None, "passed", "better"),
        (lambda rng, is_new: rng.normal(10 + 0.2 * is_new, 1), None, "harmed", "worse"),
        (lambda rng, is_new: rng.normal(10 + 0.2 * is_new, 1), "5%", "passed", "better"),
        (lambda rng, is_new: rng.normal(10 + 0.2 * is_new, 1), "0.5abs", "passed", "better"),
        (lambda rng, is_new: rng.normal(10 + 0.2 * is_new, 1), "2.2%", "undecided", "unclear"),
        (lambda rng, is_new: rng.normal(10 + 0.2 * is_new, 1), "1%", "harmed", "worse"),
        (lambda rng, is_new: np.zeros(len(is_new)), None, "undecided", "unclear"),
        (lambda rng, is_new: np.zeros(len(is_new)), "1pp", "passed", "better"),
    ],
)
def test_a_guardrail_passes_only_when_harm_beyond_its_margin_is_ruled_out(harm, margin, state, verdict):
    frame = two_groups(gain=gain, errors=lambda *given: harm(*given) * 1.0)
    experiment = run(frame, primary="gain", guardrails="errors", lower_is_better="errors", margins=margin)
    assert (experiment["metrics"]["errors"]["new"]["guardrail"], experiment["verdicts"]["new"]["verdict"]) == (
        state,
        verdict,
    )
    assert ("its margin" in experiment["verdicts"]["new"]["reason"]) == (state == "undecided")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"margins": 0.02}, "such as 2%"),
        ({"margins": {"gain": "2%"}}, "not a guardrail"),
        ({"alpha": 5}, "with its sign"),
        ({"alpha": "50%"}, "up to 20%"),
        ({"prior_mean": "1%"}, "needs --prior-sd"),
        ({"fail_on": "harm"}, "health, guardrail or any"),
        ({"cluster": "gain", "by_day": True}, "cannot be combined"),
        ({"washout": "1m"}, "--switchback 1h"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        run(two_groups(20, gain=gain), **options)


@pytest.mark.parametrize("alpha", [0.01, 0.1])
@pytest.mark.parametrize("better", [None, "greater", "less"])
def test_alpha_and_one_sided_tests_agree_with_scipy(alpha, better):
    frame = two_groups(x=lambda rng, is_new: rng.normal(10 + 0.05 * is_new, 1))
    options = {"alpha": alpha, "one_sided": bool(better), "lower_is_better": "x" if better == "less" else None}
    figures = run(frame, **options)["metrics"]["x"]["new"]
    samples = frame.x[1::2], frame.x[::2]
    assert figures["p"] == pytest.approx(
        stats.ttest_ind(*samples, equal_var=False, alternative=better or "two-sided").pvalue
    )
    interval = stats.ttest_ind(*samples, equal_var=False).confidence_interval(1 - alpha * (2 if better else 1))
    assert figures["interval"] == pytest.approx(list(interval))
    assert (figures["verdict"] == "better") == (figures["p"] < alpha)


def test_a_one_sided_test_of_rare_events_is_fishers_and_still_names_clear_harm():
    frame = pd.DataFrame({"variant": ["control"] * 300 + ["new"] * 30, "x": [1] * 3 + [0] * 297 + [1] * 2 + [0] * 28})
    figures = run(frame, one_sided=True, split="control=10,new=1")["metrics"]["x"]["new"]
    assert figures["p"] == pytest.approx(stats.fisher_exact([[2, 28], [3, 297]], alternative="greater").pvalue)
    assert run(two_groups(gain=gain), one_sided=True, lower_is_better="gain")["verdicts"]["new"]["verdict"] == "worse"


@pytest.mark.parametrize("prior", [None, (0.0, 0.01), (-0.02, 0.05)])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_chance_to_beat_and_the_expected_loss_agree_with_integration(prior, sign):
    frame = two_groups(x=lambda rng, is_new: rng.gamma(4, 2.5 + 0.04 * is_new))
    options = {"prior_mean": prior[0], "prior_sd": prior[1]} if prior else {}
    figures = run(frame, lower_is_better="x" if sign < 0 else None, **options)["metrics"]["x"]["new"]
    ours, theirs = frame.x[1::2], frame.x[::2]
    ratio = ours.mean() / theirs.mean()
    error = ratio * np.hypot(ours.sem() / ours.mean(), theirs.sem() / theirs.mean())

    def total(weight):
        def density(lift):
            return stats.norm.pdf(ratio - 1, lift, error) * (stats.norm.pdf(lift, *prior) if prior else 1)

        return integrate.quad(lambda lift: weight(lift) * density(lift), -0.3, 0.3, points=[0])[0]

    whole = total(lambda lift: 1)
    assert figures["chance_to_beat"] == pytest.approx(total(lambda lift: sign * lift > 0) / whole, rel=1e-6)
    assert figures["expected_loss"] == pytest.approx(total(lambda lift: max(-sign * lift, 0)) / whole, rel=1e-6)


def test_a_median_that_ties_make_unclear_is_not_sure_to_lose():
    frame = pd.DataFrame({"variant": ["control"] * 2000 + ["new"] * 2000})
    frame["x"] = [4] * 990 + [5] * 1010 + [4] * 1100 + [5] * 900
    figures = run(frame, metrics={"x": "quantile(sum(x), 0.5)"})["metrics"]["x"]["new"]
    assert figures["difference"] == -1
    assert figures["p"] > 0.5
    assert figures["chance_to_beat"] > 0.1


def test_a_canary_that_has_seen_no_large_value_is_not_sure_to_lose():
    frame = pd.DataFrame({"variant": ["control"] * 4000 + ["new"] * 40, "x": [500] * 40 + [1] * 3999 + [1.01]})
    assert run(frame, split="control=100,new=1")["metrics"]["x"]["new"]["chance_to_beat"] > 0.01


@pytest.mark.parametrize(("alarms", "codes"), [("health", [1, 0]), ("guardrail", [0, 1]), ("health,guardrail", [1, 1])])
def test_fail_on_exits_with_1_after_the_output(cli, write, alarms, codes):
    sound = two_groups(errors=lambda rng, is_new: rng.normal(10, 1, len(is_new)))
    files = sound, sound.drop(sound.index[1:1200:2]), two_groups(errors=gain)
    options = "--metric=e=sum(errors)", "--guardrail=e", "--lower-is-better=e", f"--fail-on={alarms}"
    outcomes = [cli("ab", write("x.csv", each.to_csv(index=False)), *options) for each in files]
    assert [each.returncode for each in outcomes] == [0, *codes]
    assert all("Decision: " in each.stdout and ("Alarm: " in each.stderr) == each.returncode for each in outcomes)


@pytest.mark.parametrize("way", ["frames", "tables", "users"])
def test_clusters_agree_with_a_regression_with_clustered_errors(db, way):
    users, events = aa_decisions.clustered(np.random.default_rng(3), 400, 0.5)
    users["os"] = np.where(users.uid % 2, "ios", "web")
    users["town"], users["street"] = divmod(users.store, 20)
    options = {"unit": "uid", "metrics": {"x": "sum(x)"}, "cluster": ["town", "street"], "by": "os"}
    inputs = users, events
    if way == "tables":
        for name, frame in (inputs := {"users": users, "events": events}).items():
            db.load(name, frame, bucket_by="uid", colocate_with="u")
    elif way == "users":
        inputs, options["users"] = (users[["uid", "variant"]], events), users.drop(columns="variant")
    [experiment] = db.ab(*inputs, **options).experiments
    both = users.merge(events)
    for block, rows in ((experiment, both), (experiment["splits"][0], both[both.os == "ios"])):
        fit = smf.ols("x ~ variant", rows).fit(cov_type="cluster", cov_kwds={"groups": rows.store})
        control, new = block["metrics"]["x"].values()
        assert new["difference"] == pytest.approx(fit.params.iloc[1])
        assert np.sqrt(sum(each["variance"] / each["users"] for each in (control, new))) == pytest.approx(
            fit.bse.iloc[1], rel=0.005
        )
        assert block["clusters"] == rows.groupby("variant").store.nunique().to_dict()
        assert block["users"] == rows.variant.value_counts().to_dict()
    assert experiment["srm_p"] == pytest.approx(stats.chisquare(list(experiment["clusters"].values())).pvalue)


def test_clusters_that_were_not_assigned_whole_fail_a_check():
    users, events = aa_decisions.clustered(np.random.default_rng(3), 50, 0)
    result = shoal.ab(users.assign(store=users.uid % 50), events, unit="uid", cluster="store")
    assert result.experiments[0]["failed_checks"] == ["clusters"]
    with pytest.raises(InputError, match="quantile"):
        shoal.ab(users, events, unit="uid", cluster="store", metrics={"m": "median(sum(x))"})


def test_a_switchback_agrees_with_pandas_and_with_a_unit_of_two_columns():
    schedule, rides = aa_decisions.switchback(np.random.default_rng(0), 3, 96)
    metrics = {"fare": "ratio(sum(fare), count(*))", "rides": "count(*)"}
    options = {"unit": "city", "assigned_at": "hour", "metrics": metrics, "switchback": "1h"}
    [washed] = shoal.ab(schedule, rides, **options, washout="10m", by_day=True).experiments
    rows = rides.assign(hour=rides.ts.dt.floor("h")).merge(schedule)
    for group, own in rows[rows.ts.dt.minute >= 10].groupby("variant"):
        assert washed["metrics"]["fare"][group]["mean"] == pytest.approx(own.fare.mean())
        assert washed["metrics"]["rides"][group]["mean"] == pytest.approx(len(own) / (schedule.variant == group).sum())
    assert (washed["failed_checks"], len(washed["days"])) == ([], 4)
    untimed = {"assigned_at": "none", "event_time": "none", "metrics": metrics}
    [by_columns] = shoal.ab(schedule, rows.drop(columns="variant"), unit=["city", "hour"], **untimed).experiments
    [by_periods] = shoal.ab(schedule, rides, **options).experiments
    assert by_periods["metrics"]["fare"]["new"]["p"] == pytest.approx(by_columns["metrics"]["fare"]["new"]["p"])
    with pytest.raises(InputError, match="closer together"):
        shoal.ab(schedule, rides, **options | {"switchback": "2h"})


def test_units_that_switch_together_have_to_be_clustered():
    schedule, rides = aa_decisions.switchback(np.random.default_rng(0), 4, 96)
    schedule["variant"] = schedule.groupby("hour").variant.transform("first")
    options = {"unit": "city", "assigned_at": "hour", "metrics": {"rides": "count(*)"}, "switchback": "1h"}
    assert shoal.ab(schedule, rides, **options).experiments[0]["failed_checks"] == ["switching"]
    [experiment] = shoal.ab(schedule, rides, **options, cluster="hour").experiments
    assert (experiment["failed_checks"], sum(experiment["clusters"].values())) == ([], 96)


def test_a_lift_differs_between_splits_only_if_the_share_does():
    def by_os(lifts):
        frame = two_groups(
            12_000,
            os=lambda rng, is_new: rng.choice(3, len(is_new)),
            x=lambda rng, is_new: rng.gamma(9, 1, len(is_new)),
        )
        frame["x"] *= 5.0**frame.os * (1 + np.array(lifts)[frame.os] * (frame.variant == "new"))
        return frame, run(frame, by="os")["heterogeneity"][0]

    assert not by_os([0.1, 0.1, 0.1])[1]["differs"]
    frame, found = by_os([0.1, 0.1, 0.04])
    logs = frame.groupby(["os", "variant"]).x.agg(
        log=lambda x: np.log(x.mean()), noise=lambda x: (x.sem() / x.mean()) ** 2
    )
    effects, weights = logs.log.unstack().diff(axis=1).new, 1 / logs.noise.groupby("os").sum()
    statistic = (weights * (effects - np.average(effects, weights=weights)) ** 2).sum()
    assert found["differs"]
    assert stats.chi2.isf(found["p"], 2) == pytest.approx(statistic, rel=0.01)


@pytest.mark.parametrize(("late_lift", "fades"), [(0.3, False), (0.0, True)])
def test_fading_compares_the_same_users_early_and_late(late_lift, fades):
    users, events = aa_decisions.followed(np.random.default_rng(0), 4000, 0.3, late_lift)
    result = shoal.ab(users, events, unit="uid", metrics={"n": "count(*)"}, fading="7d")
    [found] = result.experiments[0]["fading"]
    whole = users[users.joined <= events.day.max() - pd.Timedelta(days=13)]
    rows = events.merge(whole)
    counts = (
        rows.groupby([(rows.day - rows.joined).dt.days // 7, "variant"]).size().unstack() / whole.variant.value_counts()
    )
    assert [found["early_lift"], found["late_lift"]] == pytest.approx(list(counts.new / counts.control - 1)[:2])
    assert (found["users"], found["differs"]) == (len(whole), fades)
    assert ("in n fades" in result.to_html()) == fades


@pytest.mark.parametrize("bonus", [0, 0.3])
@pytest.mark.parametrize("asked", [None, "a"])
def test_two_experiments_interact_if_one_lift_depends_on_the_other(bonus, asked):
    exposures, events = aa_decisions.crossed(np.random.default_rng(0), 6000, bonus)
    result = shoal.ab(exposures, events, unit="uid", metrics={"x": "sum(x)"}, interacts_with="b", experiment=asked)
    [found] = result.experiments[0]["interactions"]
    both = exposures.pivot(index="uid", columns="experiment", values="variant").dropna().join(events.set_index("uid"))
    means = both.groupby(["b", "a"]).x.mean().unstack()
    assert found["lifts"] == pytest.approx((means.new / means.control - 1).to_dict())
    assert (found["users"], found["differs"]) == (len(both), bool(bonus))
    with pytest.raises(InputError, match="has no users"):
        shoal.ab(exposures, events, unit="uid", interacts_with="c")


@pytest.mark.parametrize("name", aa_decisions.QUICK)
def test_error_rates_hold_in_simulation(db, name):
    trial = aa_decisions.TRIALS[name]
    assert trial.least - 0.03 <= aa_decisions.error_rate(db, trial, 400) <= trial.most + 0.03


def decision_of(result):
    return decisions.decision(result.experiments[0], result.settings)


@pytest.mark.parametrize(("lift", "headline"), [(0.025, "No clear result"), (0, "No effect of the expected size")])
def test_the_expected_effect_is_ruled_out_only_by_the_interval(lift, headline):
    values = np.tile([1.0, 1.0, 9.0, 9.0], 2500)
    frame = two_groups(10_000, x=lambda rng, is_new: values * (1 + lift * is_new))
    result = shoal.ab(frame, metrics={"x": "sum(x)"}, expected_lift="5%")
    assert result.experiments[0]["outlook"]["new"]["more_users"] == 0
    assert decision_of(result).headline == headline


def test_the_decision_names_a_harmed_arm_the_best_one_and_what_else_got_worse():
    rng, arm = np.random.default_rng(0), np.arange(4000) % 4
    frame = pd.DataFrame({"variant": np.array(["control", "a", "b", "c"])[arm], "x": rng.normal(10 + arm, 1)})
    frame = frame.assign(errors=rng.normal(10 + 5 * (arm == 3), 1), visits=rng.normal(10 - (arm == 2), 1))
    metrics = {name: f"sum({name})" for name in ("x", "errors", "visits")}
    found = decision_of(shoal.ab(frame, metrics=metrics, primary="x", guardrails="errors", lower_is_better="errors"))
    assert (found.tone, found.headline) == ("worse", "Stop c. Ship b or a")
    assert "guardrail errors is harmed" in found.reason
    assert "visits is down" in found.reason


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"margins": {"x": "2pp"}}, "no percentage points"),
        ({"margins": {"y": "2abs"}}, "write 2pp"),
        ({"caps": 0.99}, "99%"),
    ],
)
def test_a_figure_in_the_wrong_unit_is_refused(options, words):
    frame = two_groups(x=gain, y=lambda rng, is_new: rng.integers(0, 2, len(is_new)))
    with pytest.raises(InputError, match=words):
        run(frame, guardrails=["x", "y"], higher_is_better=["x", "y"], **options)


def arriving(day_count, event_day_count):
    rng = np.random.default_rng(0)
    users = two_groups(day_count * 400).assign(
        uid=lambda f: f.index, joined=lambda f: START + pd.to_timedelta(f.index // 400, "D")
    )
    days = pd.date_range(START, periods=event_day_count)
    events = users[["uid"]].merge(pd.DataFrame({"day": days}), "cross")
    return users, events.assign(x=rng.exponential(1, len(users))[events.uid])


def test_the_outlook_is_the_same_for_a_window_of_the_run_or_of_the_metric():
    options = {"unit": "uid", "assigned_at": "joined", "metrics": {"x": "sum(x)"}, "expected_lift": "3%"}
    ours, theirs = (
        shoal.ab(*arriving(14, 14), **options, **window).experiments[0]["outlook"]["new"]
        for window in ({"window": "7d"}, {"windows": {"x": "7d"}})
    )
    assert ours == theirs
    assert ours["users_per_day"] == 400
    stopped = shoal.ab(*arriving(4, 14), **options).experiments[0]["outlook"]["new"]
    assert (stopped["users_per_day"], stopped["date"]) == (0, None)


def test_a_switchback_whose_groups_last_longer_than_its_periods_is_not_trusted():
    schedule, events = aa_decisions.switchback(np.random.default_rng(0), 2, 24 * 14)
    options = {
        "unit": "city",
        "assigned_at": "hour",
        "switchback": "1h",
        "metrics": {"x": "ratio(sum(fare), count(*))"},
    }
    result = shoal.ab(schedule, events, **options, washout="10m")
    assert result.experiments[0]["failed_checks"] == []
    assert result.rows["events"]["dropped"] == {"outside_periods": (events.ts.dt.minute < 10).sum()}
    daily = schedule.assign(variant=np.where((schedule.hour.dt.day + schedule.city) % 2, "new", "control"))
    assert "after only 4% of their periods" in str(
        shoal.ab(daily, events, **options).experiments[0]["health"]["switching"]
    )


def test_a_ratio_under_a_ramp_is_no_less_sure_than_its_last_step_alone():
    rng = np.random.default_rng(7)
    joined = rng.uniform(0, 28, 20_000)
    is_new = rng.random(len(joined)) < np.where(joined < 7, 0.1, 0.5)
    uid = np.arange(len(joined)).repeat(rng.poisson((28 - joined) * 0.1))
    users = pd.DataFrame({"uid": range(len(joined)), "joined": START + pd.to_timedelta(joined, "D")})
    users["variant"] = np.where(is_new, "new", "control")
    events = pd.DataFrame({"uid": uid, "ts": START + pd.to_timedelta(rng.uniform(joined[uid], 28), "D")})
    events["x"] = rng.lognormal(3, 0.7, len(uid))
    options = {"unit": "uid", "assigned_at": "joined", "metrics": {"x": "ratio(sum(x), count(*))"}}
    whole, last = (
        np.ptp(shoal.ab(users, events, **options, **own).experiments[0]["metrics"]["x"]["new"]["lift_interval"])
        for own in ({"split": ["control=90,new=10", "control=50,new=50"]}, {"start": "2024-03-08"})
    )
    assert whole < last
