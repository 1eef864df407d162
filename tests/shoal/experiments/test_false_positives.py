"""Seeded A/A experiments, each on users of its own: 2,000 in one run, and a sample of the grid of tools/bench_aa.py."""

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

import shoal
from tools import aa_designs, bench_aa
from tools.aa_designs import click_rate, conversion, lognormal

RUN_COUNT, USER_COUNT, DAY_COUNT = 2000, 300, 8
LOW, HIGH = stats.binom.interval(0.999, RUN_COUNT, 0.05)
METRICS = {"sum": "sum(x)", "any": "count(*) > 1", "ratio": "ratio(sum(x), count(*))"}
QUANTILES = {"smooth": "quantile(sum(x), 0.75)", "tied": "median(count(*))"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    rng, count = np.random.default_rng(5), RUN_COUNT * USER_COUNT
    habit, ids = rng.gamma(3, 1, count), np.arange(count)
    joined = rng.integers(0, DAY_COUNT // 2, count)
    who = np.repeat(ids, rng.poisson(habit * 1.5))
    users = {"uid": ids, "exp": ids // USER_COUNT, "grp": rng.integers(0, 2, count), "joined": joined.astype("M8[D]")}
    days = rng.integers(-4, DAY_COUNT, len(who)).astype("M8[D]")
    with shoal.open(tmp_path_factory.mktemp("home")) as db:
        db.load("users", pa.table(users), bucket_by="uid", colocate_with="users", buckets=1)
        db.load("events", pa.table({"uid": who, "day": days, "x": rng.gamma(habit[who])}), colocate_with="users")
        yield lambda **options: db.ab("users", "events", unit="uid", control=0, **options).experiments


def positives(experiments, metric):
    assert len(experiments) == RUN_COUNT
    return sum(each["metrics"][metric]["1"]["p"] < 0.05 for each in experiments)


@pytest.mark.parametrize("options", [{}, {"cuped": "4d"}, {"caps": "95%"}], ids=["plain", "cuped", "capped"])
def test_one_look_is_wrong_one_time_in_twenty(run, options):
    experiments = run(metrics=METRICS, **options)
    for metric in METRICS:
        assert LOW <= positives(experiments, metric) <= HIGH, metric
    assert sum(each["verdicts"]["1"]["verdict"] != "unclear" for each in experiments) <= HIGH


def test_quantiles_are_safe_even_with_ties(run):
    experiments = run(metrics=QUANTILES)
    assert LOW / 2 <= positives(experiments, "smooth") <= HIGH
    assert positives(experiments, "tied") <= HIGH


def test_daily_looks_need_and_are_safe_with_sequential_intervals(run):
    def ever_positive(metric, experiments):
        looks = ([day["so_far"]["metrics"][metric]["1"]["interval"] for day in each["days"]] for each in experiments)
        return sum(any(each and (each[0] > 0 or each[1] < 0) for each in intervals) for intervals in looks)

    assert ever_positive("sum", run(metrics={"sum": "sum(x)"}, by_day=True)) > HIGH
    experiments = run(metrics=METRICS, by_day=True, sequential=True, planned_users=USER_COUNT)
    for metric in METRICS:
        assert 0 < ever_positive(metric, experiments) <= 0.05 * RUN_COUNT, metric


@pytest.mark.parametrize(
    ("values", "sizes"),
    [
        (conversion(0.001), (9500, 500)),
        (conversion(0.01), (990_000, 10_000)),
        (conversion(0.1), (99_000, 1000)),
        (conversion(0.5), (2, 2)),
        (conversion(0.5), (50, 50)),
        (lognormal(0.5), (95, 5)),
        (lognormal(2), (900, 100)),
        (lognormal(1, 0.05), (9000, 1000)),
        (lognormal(2, 0.05), (9900, 100)),
        (click_rate(0.3), (4, 4)),
        (click_rate(1), (30, 30)),
        (click_rate(2), (30, 10)),
    ],
    ids=lambda each: getattr(each, "name", str(each)),
)
def test_a_sample_of_the_grid_keeps_its_error_rate(values, sizes):
    assert sizes in [own for _, own in bench_aa.cells()]
    rates = aa_designs.simulate(values, sizes, bench_aa.RUN_COUNT)
    assert rates.ours <= 0.06
    assert rates.at_odds == 0


@pytest.mark.parametrize(
    ("values", "sizes"),
    [(conversion(0.1), (90_000, 10_000)), (conversion(0.5), (900, 100)), (lognormal(0.5), (8000, 2000))],
)
def test_well_behaved_designs_keep_welchs_power(values, sizes):
    assert aa_designs.is_well_behaved(values, sizes)
    rates = aa_designs.simulate(values, sizes, 1000, -aa_designs.findable_lift(values, sizes))
    assert rates.ours >= 0.97 * rates.welch > 0.7


@pytest.mark.parametrize("name", ["ramp 10, 90%", "CUPED, 90% to 10%", "14 looks, 90% to 10%", "splits, 90% to 10%"])
def test_whole_runs_on_uneven_designs_keep_their_error_rate(name):
    [design] = [each for each in aa_designs.designs(1000) if each.name == name]
    rates = aa_designs.simulate_runs(design, 1000, 300)
    assert 0 < max(rates.values()) <= stats.binom.isf(0.001, 300, 0.05) / 300


@pytest.mark.parametrize("own_share", [pytest.param(0, marks=pytest.mark.long), 0.8])
def test_the_interval_of_a_quantile_over_events_holds_the_truth_and_is_not_idly_wide(own_share):
    coverage = aa_designs.event_quantile_coverage(aa_designs.Latencies(200, 0.8, own_share), 300)
    tested, covered = coverage[0.5]
    assert tested == 1
    assert stats.binom.ppf(0.001, 300, 0.95) / 300 <= covered <= 0.99
    assert coverage[0.95][1] >= 0.9
