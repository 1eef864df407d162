"""Forecasts against dates that can be worked out by hand, and against seeded histories."""

import math
from datetime import date

import numpy as np
import pytest

from shoal.capacity.forecast import make_forecast
from shoal.capacity.history import SampleHistory, to_date
from shoal.capacity.profiles import PROFILES, Profile
from shoal.capacity.regression import WALK_RATIOS, Regression
from shoal.capacity.units import parse_quantities
from shoal.capacity.what_if import NewTables, RetentionChange
from shoal.editlog.errors import InputError
from tools.bench_capacity import judge
from tools.histories import make_case

DAYS = np.arange(200.0)
LINE = 1_000_000 + 5000 * DAYS  # ends at 1,995,000
LAST = to_date(20_199)
KILOBYTE_EACH = Profile("test", 1000, 0, 2, "")


def forecast(counts, limit_tablets, days=DAYS, heap=None, profile=KILOBYTE_EACH, **changes):
    history = SampleHistory("h", 20_000 + days, np.round(counts), heap)
    return make_forecast(history, profile, limit_tablets * 1000, LAST, **changes).summary


def days_left(summary, key="limit_date"):
    return summary[key] and (date.fromisoformat(summary[key]) - LAST).days


def test_a_line_reaches_the_limit_when_arithmetic_says_and_sooner_in_a_checkpoint():
    summary = forecast(LINE, 5_000_000)
    assert (summary["model"], summary["tablets_now"], summary["tablets_per_day"]) == (
        "linear",
        1_995_000,
        pytest.approx(5000),
    )
    assert (days_left(summary), days_left(summary, "peak_limit_date")) == (601, 101)
    assert all(abs((date.fromisoformat(day) - LAST).days - 601) <= 1 for day in summary["limit_date_interval"])


def test_compound_growth_is_chosen_by_backtest():
    summary = forecast(1e6 * 1.004**DAYS, 6e6)
    assert (summary["model"], days_left(summary)) == ("compound", math.ceil(math.log(6, 1.004) - 199))
    assert summary["backtest_error"]["compound"] < summary["backtest_error"]["linear"]


def test_a_clean_up_lowers_the_level_and_not_the_pace():
    summary = forecast(LINE - 500_000 * (DAYS >= 150), 3_000_000)
    assert days_left(summary) == 301
    assert "one-off change of -495,000 tablets" in summary["notes"][0]


def test_stray_samples_gaps_and_order_change_nothing():
    counts = LINE.copy()
    counts[[40, 120, 170]] = 0, 300_000, np.nan
    kept = np.random.default_rng(0).permutation(np.r_[0:60, 90:200])
    assert days_left(forecast(counts[kept], 3_000_000, DAYS[kept])) == 201


def test_growth_on_weekdays_only():
    counts = 1e6 + 7000 * (np.arange(600) % 7 < 5).cumsum()
    assert days_left(forecast(counts[:200], counts[450])) == np.argmax(counts >= counts[450]) - 199


def test_monthly_steps_are_growth_and_not_one_offs():
    summary = forecast(1e6 + 150_000 * (DAYS // 30), 3e6)
    earliest, _ = summary["limit_date_interval"]
    assert (summary["model"], days_left(summary)) == ("linear", pytest.approx(221, rel=0.25))
    assert earliest <= to_date(20_420).isoformat()


@pytest.mark.parametrize(
    "counts", [np.minimum(LINE, 1_600_000), LINE[::-1], np.full(200, 1e6)], ids=["plateau", "falling", "constant"]
)
def test_no_date_without_growth(counts):
    summary = forecast(counts, 3_000_000)
    assert (summary["limit_date"], summary["limit_date_interval"][1]) == (None, None)


def test_a_new_pace_replaces_the_old():
    assert days_left(forecast(LINE + 15_000 * np.maximum(DAYS - 140, 0), 4_880_000)) == 100


def test_a_limit_already_passed_is_today():
    assert days_left(forecast(LINE, 1_500_000)) == 0


@pytest.mark.parametrize("days", [np.arange(3.0), np.arange(300) / 24, np.array([0.0, 50, 100]), np.zeros(0)])
def test_too_little_history_gets_no_date(days):
    with pytest.raises(InputError, match="at least 7 days over two weeks"):
        forecast(1e6 + days, 2e6, days)


def test_the_heap_is_fitted_under_its_sawtooth():
    days = np.arange(200 * 24) / 24
    counts = 1e6 + 5000 * days
    heap = 4e9 + 7000 * counts + 9e9 * (days * 3.7 % 1)
    summary = forecast(counts, 32e6, days, heap, PROFILES["doris"])
    assert (summary["bytes_per_tablet"], summary["base_bytes"]) == (
        pytest.approx(7000, rel=0.02),
        pytest.approx(4e9, rel=0.06),
    )
    assert days_left(summary) == pytest.approx(400, rel=0.03)
    assert "fitted" in summary["source"]


def test_a_heap_that_cannot_give_a_slope_still_sets_the_level():
    summary = forecast(1e6 + DAYS, 1e8, heap=2e10 + 5e9 * (DAYS * 0.37 % 1), profile=PROFILES["doris"])
    assert (summary["bytes_per_tablet"], summary["bytes_now"]) == (11_000, pytest.approx(2e10, rel=0.01))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"new_tables": NewTables(100, 50, partitions=100)}, 101),
        ({"new_tables": NewTables(100, 50, partition_unit="day")}, 100),
        ({"new_tables": NewTables(100, 50, partition_unit="day", retention_days=30)}, 171),
        ({"retention": RetentionChange(30)}, None),
        ({"retention": RetentionChange(500)}, 201),
        ({"retention": RetentionChange(45, previous_days=90)}, 801),
    ],
)
def test_what_if(changes, expected):
    assert days_left(forecast(LINE, 3_000_000, **changes)) == expected


def test_a_longer_retention_fills_up_day_by_day():
    assert days_left(forecast(np.full(200, 9e5), 1.2e6, retention=RetentionChange(180, previous_days=90))) == 30


def test_the_regression_is_generalised_least_squares():
    rng = np.random.default_rng(0)
    days = np.sort(rng.choice(100, 40, replace=False)) + 0.0
    design, values = np.stack([np.ones(40), days], axis=1), rng.normal(size=40).cumsum()
    for ratio, fit in zip(WALK_RATIOS, Regression(days, 0).fits(design, values), strict=True):
        precision = np.linalg.inv(np.eye(40) + ratio * (np.minimum.outer(days, days) - days[0] + 1))
        assert fit.coefficients == pytest.approx(
            np.linalg.solve(design.T @ precision @ design, design.T @ precision @ values)
        )


def test_intervals_hold_the_truth_on_a_seeded_sample():
    holds, errors, line_holds, _ = np.array([judge(make_case(seed)) for seed in range(1000, 1048)]).T
    assert holds.mean() >= 0.8 > line_holds.mean()
    assert np.median(errors) < 0.1


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["1.234", "950", "1.234.567"], [1234, 950, 1234567]),
        (["1.234", "12.5"], [1.234, 12.5]),
        (["1,234.5", "1.234,5", "1\u00a0234", "1.2e6"], [1234.5, 1234.5, 1234, 1.2e6]),
        (["400GB", "1.5 GiB", "1.234 Mil", "1,200 MB", "2,5 k"], [4e11, 1.5 * 2**30, 1_234_000, 1.2e9, 2500]),
        (["", "many", "-4", "4 horses"], [None] * 4),
    ],
)
def test_quantities(texts, values):
    assert parse_quantities(texts) == values
