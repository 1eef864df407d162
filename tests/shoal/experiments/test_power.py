"""`shoal power`, against statsmodels and against experiments that are really run."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.power import TTestIndPower
from statsmodels.stats.proportion import samplesize_proportions_2indep_onetail

import shoal
from shoal import InputError
from tools import aa_decisions

START = pd.Timestamp("2024-03-01")


@pytest.mark.parametrize("lift", [0.02, -0.3, 0.9])
@pytest.mark.parametrize(("alpha", "power", "is_one_sided", "ratio"), [(0.05, 0.8, False, 1), (0.01, 0.9, True, 4)])
def test_sizes_agree_with_statsmodels(lift, alpha, power, is_one_sided, ratio):
    options = {"mean": 10, "sd": 12, "alpha": alpha, "power": power, "one_sided": is_one_sided}
    options["split"] = {"control": ratio, "new": 1}
    theirs = {"alpha": alpha, "ratio": ratio, "alternative": "larger" if is_one_sided else "two-sided"}
    expected = TTestIndPower().solve_power(abs(lift) / 1.2, power=power, **theirs)
    assert shoal.power(lift=lift, **options)["users_per_group"] == np.ceil(expected)
    answer = shoal.power(lift=lift, total_users=50 * (1 + ratio), **options)
    assert answer["power_for_lift"] == pytest.approx(TTestIndPower().power(abs(lift) / 1.2, 50, **theirs), abs=1e-6)
    assert answer["detectable_lift"] == pytest.approx(
        1.2 * TTestIndPower().solve_power(None, 50, power=power, **theirs), rel=1e-4
    )


def test_the_command_gives_users_and_days_for_a_mean_and_a_rate(cli):
    assert cli("power", "--mean=10", "--sd=30", "--lift=2%", "--format=json").json["users_per_group"] == 353_200
    answer = cli("power", "--rate=4%", "--lift=5%", "--users-per-day=20000", "--traffic=50%", "--format=json").json
    assert answer["users_per_group"] == pytest.approx(
        samplesize_proportions_2indep_onetail(0.002, 0.04, 0.8), rel=0.001
    )
    assert answer["days"] == 31
    assert "needs 706,400 users" in cli("power", "--mean=10", "--sd=30", "--lift=2%").stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": 1, "sd": 1}, "Say what to find"),
        ({"mean": 1, "lift": "2%"}, "Give --mean and --sd"),
        ({"mean": 1, "sd": 1, "lift": 2}, "with its sign"),
        ({"mean": 0, "sd": 1, "lift": "2%"}, "no lift"),
        ({"mean": 1, "sd": -1, "lift": "2%"}, "above 0"),
        ({"rate": "90%", "lift": "20%"}, "past 0 or 100%"),
        ({"mean": 1, "sd": 1, "lift": "2%", "cuped": "7d"}, "give --correlation"),
        ({"mean": 1, "sd": 1, "days": 7}, "needs --users-per-day"),
    ],
)
def test_a_question_that_has_no_answer_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        shoal.power(**options)


@pytest.mark.parametrize("name", aa_decisions.QUICK_PLANS)
def test_experiments_of_that_size_have_that_power(db, name):
    assert aa_decisions.power_found(db, aa_decisions.PLANS[name], 1500) == pytest.approx(0.8, abs=0.03)


@pytest.fixture
def past():
    rng = np.random.default_rng(0)
    uid = np.arange(8000).repeat(rng.poisson(rng.gamma(1, 8, 8000)))
    return pd.DataFrame(
        {
            "uid": uid,
            "day": START + pd.to_timedelta(rng.integers(0, 42, len(uid)), "D"),
            "x": rng.exponential(5, len(uid)),
        }
    )


def test_the_past_gives_each_duration_its_own_users_and_spread(past):
    answer = shoal.power(past, unit="uid", metrics={"x": "sum(x)"}, lift="8%")
    assert (answer["from"], answer["to"]) == ("2024-03-15", "2024-04-11")

    def power_after(day_count):
        totals = past[past.day.between("2024-03-15", START + pd.Timedelta(days=13 + day_count))].groupby("uid").x.sum()
        return len(totals), TTestIndPower().power(0.08 * totals.mean() / totals.std(), len(totals) / 2, 0.05)

    for each in answer["by_duration"]:
        assert (each["available_users"], each["power_for_lift"]) == pytest.approx(power_after(each["days"]), abs=0.002)
    assert answer["days"] == next(count for count in range(1, 29) if power_after(count)[1] >= 0.8)


def test_cuped_and_a_window_are_measured_in_the_past(past, write):
    options = {"unit": "uid", "metrics": {"x": "sum(x)"}, "lift": "1%", "window": "7d"}
    plain, adjusted = shoal.power(past, **options), shoal.power(past, **options, cuped="14d")
    rows = past.join(past[past.day >= "2024-03-15"].groupby("uid").day.min().rename("first"), "uid", "inner")
    rows = rows[rows["first"] <= "2024-04-05"].assign(age=lambda rows: (rows.day - rows["first"]).dt.days)
    after, before = ((rows.x * rows.age.between(*ages)).groupby(rows.uid).sum() for ages in ((0, 6), (-14, -1)))
    assert (plain["mean"], plain["sd"]) == pytest.approx((after.mean(), after.std()), rel=0.001)
    assert adjusted["total_users"] / plain["total_users"] == pytest.approx(1 - after.corr(before) ** 2, abs=0.005)
    assert plain["is_extrapolated"]
    write("events.csv", past.to_csv(index=False))
    text = 'events = "events.csv"\nunit = "uid"\nmetrics = { x = "sum(x)", n = "count(*)" }\n[experiments.next]\n'
    text += 'groups = ["a", "b"]\nprimary = "x"\nwindow = "7d"\nexpected_lift = "1%"\nsequential = false'
    assert shoal.power(config=write("p.toml", text), experiment="next")["total_users"] == plain["total_users"]


def test_a_running_experiment_says_when_it_can_decide():
    rng = np.random.default_rng(0)
    users = pd.DataFrame(
        {"uid": range(40_000), "variant": np.tile(["control", "new"], 20_000), "x": rng.normal(10, 10, 40_000)}
    )
    users["joined"] = START + pd.to_timedelta(users.uid // 500, "D")
    options = {
        "unit": "uid",
        "assigned_at": "joined",
        "event_time": "joined",
        "metrics": {"x": "sum(x)"},
        "expected_lift": "4%",
    }
    outlook = shoal.ab(users, to="2024-03-10", **options).experiments[0]["outlook"]["new"]
    assert 5000 + outlook["more_users"] == pytest.approx(
        2 * TTestIndPower().solve_power(0.04, None, 0.05, 0.8), rel=0.06
    )
    assert outlook["days"] == np.ceil(outlook["more_users"] / 500)
    [later] = shoal.ab(users, to=outlook["date"], **options).experiments
    assert later["metrics"]["x"]["new"]["detectable_lift"] == pytest.approx(0.04, rel=0.04)
    assert "No effect of the expected size" in shoal.ab(users, **options).to_html()
    assert shoal.ab(users, end="2024-03-10", **options).experiments[0]["outlook"] == {}
