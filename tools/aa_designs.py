"""Seeded experiments in which the truth is known, for measuring how often Shoal's tests are wrong.

Plain designs reach a million users, so their values go straight into the moments that a run would compute. Ramps, daily
looks, CUPED and splits go through `shoal.ab`, with each run as one experiment of a large input.
"""

import tempfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa
from scipy import special, stats

import shoal
from shoal.experiments.result_types import (
    ExperimentResult,
    ResultBlock,
)
from shoal.experiments.stats import estimates, moments
from shoal.experiments.stats.contrasts import Contrast
from shoal.experiments.stats.inference import ALPHA, Criterion
from shoal.experiments.stats.significance import Comparisons
from shoal.native.working_arrays import Floats

Draw = Callable[[np.random.Generator, int, float], tuple[Floats, Floats]]
_FIRST_DAY = np.datetime64("2026-03-02")
_DAY_COUNT = 14
_BATCH_USERS = 1_000_000


class Values(NamedTuple):
    """`draw` takes a count of users and a factor on the mean. Users that it returns no value for have 0."""

    name: str
    draw: Draw
    variation: float = 0  # the standard deviation over the mean; 0 for a ratio
    skewness: float = 0

    @property
    def is_ratio(self) -> bool:
        return not self.variation


def _conversions(rate: float, rng: np.random.Generator, count: int, factor: float) -> tuple[Floats, Floats]:
    return np.ones(rng.binomial(count, min(rate * factor, 1))), moments.ABSENT


def _amounts(sigma: float, rate: float, rng: np.random.Generator, count: int, factor: float) -> tuple[Floats, Floats]:
    return factor * rng.lognormal(0, sigma, rng.binomial(count, rate)), moments.ABSENT


def _clicks(sigma: float, rng: np.random.Generator, count: int, factor: float) -> tuple[Floats, Floats]:
    views = np.ceil(rng.lognormal(4, sigma, count))
    return factor * rng.binomial(views.astype(np.int64), rng.beta(4, 16, count)).astype(np.float64), views


def conversion(rate: float) -> Values:
    spread = (rate * (1 - rate)) ** 0.5
    return Values(f"conversion {rate * 100:g}%", partial(_conversions, rate), spread / rate, (1 - 2 * rate) / spread)


def lognormal(sigma: float, rate: float = 1) -> Values:
    first, second, third = (rate * np.exp((power * sigma) ** 2 / 2) for power in (1, 2, 3))
    spread = (second - first**2) ** 0.5
    skewness = (third - 3 * first * second + 2 * first**3) / spread**3
    name = f"lognormal {sigma:g}" if rate == 1 else f"lognormal {sigma:g}, {rate:.0%} buy"
    return Values(name, partial(_amounts, sigma, rate), spread / first, skewness)


def click_rate(sigma: float) -> Values:
    return Values(f"ratio, sizes lognormal {sigma:g}", partial(_clicks, sigma))


def _generator(*cell: object) -> np.random.Generator:
    """Each cell has a seed of its own, so a sample of the grid gives the same figures as the whole."""
    return np.random.default_rng(zlib.crc32(repr(cell).encode()))


def _measure(values: Values, rng: np.random.Generator, count: int, factor: float, run_count: int) -> moments.Moments:
    idle = np.zeros((run_count, 1, moments.row_width(has_covariates=False)))
    measurer = moments.Measurer(*idle.shape)
    for run in range(run_count):
        x, y = values.draw(rng, count, factor)
        measurer.add(0, (x, y), np.array([0], np.uint32), np.array([len(x)], np.uint32), run)
        idle[run, 0, moments.USERS] = count - len(x)
    measured = measurer.finish()
    moments.pool(idle, np.arange(run_count), np.arange(run_count), measured)
    return measured


class Rates(NamedTuple):
    """Shares of the runs."""

    ours: float  # with p below 5%
    welch: float  # the same by SciPy's Welch's test, or for a ratio the z test
    missed: float  # whose interval of the lift leaves out the true one
    at_odds: float  # whose intervals disagree with p about zero


def simulate(values: Values, sizes: tuple[int, int], run_count: int, lift: float = 0) -> Rates:
    """`sizes` are those of the control and the treatment."""
    rng, is_ratio = _generator(values.name, sizes, lift), np.array([values.is_ratio])
    with np.errstate(all="ignore"):
        control, treatment = (
            estimates.estimate(_measure(values, rng, count, factor, run_count), is_ratio)
            for count, factor in zip(sizes, (1.0, 1.0 + lift), strict=True)
        )
        test = Comparisons(Contrast(treatment, control, np.arange(run_count)), is_ratio, Criterion())
        is_found, (differences, lifts) = test.p() < ALPHA, test.intervals(ALPHA)
        statistic, p = stats.ttest_ind_from_stats(
            control.mean,
            np.sqrt(control.variance),
            control.users.astype(int),
            treatment.mean,
            np.sqrt(treatment.variance),
            treatment.users.astype(int),
            equal_var=False,
        )
    is_at_odds = is_found != ((differences[..., 0] > 0) | (differences[..., 1] < 0))
    is_at_odds |= np.isfinite(lifts).all(axis=-1) & (is_found != ((lifts[..., 0] > 0) | (lifts[..., 1] < 0)))
    welch = 2 * special.ndtr(-abs(np.asarray(statistic, np.float64))) if values.is_ratio else p
    is_missed = (lifts[..., 0] > lift) | (lifts[..., 1] < lift)
    return Rates(*(float(np.mean(each)) for each in (is_found, welch < ALPHA, is_missed, is_at_odds)))


def is_well_behaved(values: Values, sizes: tuple[int, int]) -> bool:
    """By Kohavi's rule, under which the smaller group's mean is as good as normal."""
    return not values.is_ratio and min(sizes) >= max(355 * values.skewness**2, 100)


def findable_lift(values: Values, sizes: tuple[int, int]) -> float:
    """One that Welch's test finds about four times in five."""
    return float(2.8 * values.variation * (1 / sizes[0] + 1 / sizes[1]) ** 0.5)


METRICS = {
    "rare": "sum(rare)",
    "common": "sum(common)",
    "revenue": "sum(revenue)",
    "time": "sum(seconds)",
    "visits": "sum(visits)",
    "rate": "ratio(sum(clicks), sum(views))",
    "median": "quantile(sum(seconds), 0.5)",
}


class Options(TypedDict, total=False):
    """The keywords of `shoal.ab` that designs differ in."""

    split: str | list[dict[str, float]]
    covariates: str
    by: str
    by_day: bool
    sequential: bool
    planned_users: int


class Design(NamedTuple):
    name: str
    shares: tuple[float, ...]  # the treatment's, over equal stretches of the days
    options: Options
    trend: float = 1  # how many times the first day's activity that of the last is


def _users(design: Design, rng: np.random.Generator, user_count: int, run_count: int) -> pa.Table:
    count = user_count * run_count
    day, habit = rng.integers(0, _DAY_COUNT, count), rng.lognormal(0, 0.7, count)
    activity = habit * design.trend ** (day / (_DAY_COUNT - 1))
    share = np.array(design.shares)[day * len(design.shares) // _DAY_COUNT]
    views = 1 + rng.poisson(5 * habit)
    columns = {
        "user_id": np.arange(count),
        "experiment": np.arange(count) // user_count,
        "variant": np.where(rng.random(count) < share, "new", "control"),
        "assigned_on": _FIRST_DAY + day,
        "platform": rng.choice(3, count, p=[0.7, 0.25, 0.05]),
        "before": habit * rng.lognormal(0, 1, count),
        "rare": rng.random(count) < 0.002 * activity,
        "common": rng.random(count) < 0.1 * activity,
        "revenue": (rng.random(count) < 0.04 * activity) * rng.lognormal(3, 1.5, count),
        "seconds": activity * rng.lognormal(3, 1, count),
        "visits": rng.poisson(_DAY_COUNT - day),  # later users have had less time
        "views": views,
        "clicks": rng.binomial(views, np.minimum(0.05 * activity, 1)),
    }
    return pa.table(columns)


def _alarms(experiment: ExperimentResult, design: Design) -> Iterator[tuple[str, bool]]:
    def is_alarm(block: ResultBlock, metric: str) -> bool:
        groups = block["metrics"][metric]
        p = groups["new"].get("p") if "new" in groups else None
        return p is not None and p < ALPHA

    for metric in METRICS:
        if "days" in experiment:
            looks = [experiment, *(day["so_far"] for day in experiment["days"])]
            yield metric, any(is_alarm(look, metric) for look in looks)
        elif design.options.get("by"):
            yield from (
                (f"{metric}, split {split['value']}", is_alarm(split, metric)) for split in experiment["splits"]
            )
        else:
            yield metric, is_alarm(experiment, metric)
    moved = (groups["new"]["verdict"] != "unclear" for groups in experiment["metrics"].values() if "new" in groups)
    yield "any verdict", any(moved)
    yield "failed check", bool(experiment["failed_checks"])


def simulate_runs(design: Design, user_count: int, run_count: int) -> dict[str, float]:
    """The share of runs with a false alarm, by metric."""
    rng, step = _generator(design.name, user_count), max(_BATCH_USERS // user_count, 1)
    plans = [{"control": 1 - share, "new": share} for share in design.shares]
    options: Options = {"split": plans, **design.options}
    counts: dict[str, int] = {}
    for first in range(0, run_count, step):
        users = _users(design, rng, user_count, min(step, run_count - first))
        with tempfile.TemporaryDirectory() as folder, shoal.open(folder) as db:
            db.load("users", users, bucket_by="user_id", colocate_with="users", buckets=2)
            result = db.ab("users", unit="user_id", metrics=METRICS, **options)
        for experiment in result.experiments:
            for name, is_alarm in _alarms(experiment, design):
                counts[name] = counts.get(name, 0) + is_alarm
    return {name: count / run_count for name, count in counts.items()}


def _daily(user_count: int) -> Options:
    return {"by_day": True, "sequential": True, "planned_users": user_count}


def designs(user_count: int) -> list[Design]:
    without_ramp: dict[str, Options] = {
        "14 looks": _daily(user_count),
        "CUPED": {"covariates": "before"},
        "splits": {"by": "platform"},
    }
    return [
        Design("ramp 10, 90%", (0.1, 0.9), {}, trend=2),
        Design("ramp 1, 5, 20, 50%", (0.01, 0.05, 0.2, 0.5), {}, trend=2),
        Design("ramp by the day, 5 to 50%", tuple(np.linspace(0.05, 0.5, _DAY_COUNT).tolist()), {}, trend=0.3),
        Design("ramp 5, 10%", (0.05, 0.1), {}),
        Design("ramp 40, 50%", (0.4, 0.5), {}),
        Design("ramp 10, 50%, undeclared", (0.1, 0.5), {"split": "control=70,new=30"}, trend=2),
        Design("ramp 10, 50%, CUPED", (0.1, 0.5), {"covariates": "before"}, trend=2),
        Design("ramp 10, 50%, 14 looks", (0.1, 0.5), _daily(user_count), trend=2),
        *(
            Design(f"{name}, {1 - share:.0%} to {share:.0%}", (share,), options)
            for name, options in without_ramp.items()
            for share in (0.5, 0.1, 0.01)
        ),
    ]


class Latencies(NamedTuple):
    """Events with a lognormal value, of which a part is the user's own. Users have unequal numbers of them."""

    user_count: int  # in each group
    activity_sigma: float
    own_share: float  # of the variance of the logarithm, which is 1
    is_rounded: bool = False  # to whole numbers, around 20, so that many are equal


LEVELS = (0.5, 0.95, 0.99)
_SLOWDOWN = 1.25


def event_quantile_coverage(design: Latencies, run_count: int) -> dict[float, tuple[float, float]]:
    """By level: the share of runs with an interval for the difference, and of those, the share that hold the truth."""
    rng, step = _generator(str(design), design.user_count), max(_BATCH_USERS // (20 * design.user_count), 1)
    rounded = np.rint if design.is_rounded else np.asarray
    covered: dict[float, list[bool]] = {level: [] for level in LEVELS}
    for first in range(0, run_count, step):
        ids = np.arange(2 * design.user_count * min(step, run_count - first))
        users = {
            "id": ids,
            "experiment": ids // (2 * design.user_count),
            "variant": np.array(["control", "new"])[ids % 2],
        }
        who = ids.repeat(1 + rng.poisson(rng.lognormal(2, design.activity_sigma, len(ids))))
        logs = rng.normal(3, design.own_share**0.5, len(ids))[who] + rng.normal(
            0, (1 - design.own_share) ** 0.5, len(who)
        )
        events = pa.table({"id": who, "ms": rounded(np.exp(logs) * _SLOWDOWN ** (who % 2))})
        metrics = {str(level): f"event_quantile(ms, {level})" for level in LEVELS}
        for experiment in shoal.ab(pa.table(users), events, unit="id", metrics=metrics, repeats="keep").experiments:
            for level, own in covered.items():
                control = np.exp(3 + special.ndtri(level))
                truth = rounded(control * _SLOWDOWN) - rounded(control)
                if interval := experiment["metrics"][str(level)]["new"]["interval"]:
                    own.append(bool(interval[0] <= truth <= interval[1]))
    return {level: (len(own) / run_count, sum(own) / len(own) if own else np.nan) for level, own in covered.items()}
