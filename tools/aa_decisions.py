"""Simulated experiments, for the error rates of margins, clusters, switchbacks and the like, and for `shoal power`.

Many experiments go through one run of `db.ab`, each with users of its own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from shoal import Database
from shoal.experiments.result_types import ExperimentResult

Frames = tuple[pd.DataFrame, pd.DataFrame]  # the assignments and the events
_START = pd.Timestamp("2024-03-01")
_MOST_ROWS = 1_500_000  # in one run


def _groups(is_new: Any) -> Any:
    return np.where(is_new, "new", "control")


def independent(rng: np.random.Generator, count: int, kind: str, lift: float, share: float = 0.5) -> Frames:
    """The splits hold 70%, 25% and 5% of the users, and their means differ threefold."""
    is_new, split = rng.random(count) < share, rng.choice(3, count, p=[0.7, 0.25, 0.05])
    scale = (1 + split) * (1 + lift * is_new)
    values = rng.random(count) < 0.1 * scale if kind == "conversion" else scale * rng.lognormal(0, 1, count)
    users = pd.DataFrame({"uid": range(count), "variant": _groups(is_new), "split": split})
    return users, pd.DataFrame({"uid": users.uid, "x": values * 1.0})


def clustered(rng: np.random.Generator, store_count: int, size_sigma: float) -> Frames:
    """A third of the variance is the store's."""
    store = np.arange(store_count).repeat(np.ceil(rng.lognormal(2.5, size_sigma, store_count)).astype(int))
    users = pd.DataFrame(
        {"uid": range(len(store)), "store": store, "variant": _groups(rng.permutation(store_count) % 2)[store]}
    )
    return users, pd.DataFrame(
        {"uid": users.uid, "x": 10 + rng.normal(0, 1, store_count)[store] + rng.normal(0, 1.4, len(store))}
    )


def switchback(rng: np.random.Generator, city_count: int, hour_count: int) -> Frames:
    """Demand follows the time of day, and fares drift from hour to hour."""
    city, hour = np.divmod(np.arange(city_count * hour_count), hour_count)
    began = _START + pd.to_timedelta(hour, "h")
    schedule = pd.DataFrame({"city": city, "hour": began, "variant": _groups(rng.random(len(hour)) < 0.5)})
    period = np.arange(len(hour)).repeat(rng.poisson(12 * (1.2 + np.sin(hour * np.pi / 12))))
    drift = np.convolve(rng.normal(0, 0.5, len(hour)), np.ones(6), "same")
    times = began[period] + pd.to_timedelta(rng.integers(0, 3600, len(period)), "s")
    return schedule, pd.DataFrame({"city": city[period], "ts": times, "fare": rng.normal(20 + drift[period], 3)})


def followed(rng: np.random.Generator, count: int, early_lift: float, late_lift: float) -> Frames:
    """Users join over 14 days of 21, have habits of their own, and all become less active."""
    is_new, joined = rng.random(count) < 0.5, rng.integers(0, 14, count)
    ages = np.arange(21) - joined[:, None]
    lifts = 1 + is_new[:, None] * np.where(ages < 7, early_lift, late_lift)
    counts = rng.poisson(rng.gamma(1, 0.4, count)[:, None] * 0.93**ages * lifts * (ages >= 0))
    uid, day = np.divmod(np.arange(counts.size).repeat(counts.ravel()), 21)
    users = pd.DataFrame(
        {"uid": range(count), "variant": _groups(is_new), "joined": _START + pd.to_timedelta(joined, "D")}
    )
    return users, pd.DataFrame({"uid": uid, "day": _START + pd.to_timedelta(day, "D"), "x": 1})


def crossed(rng: np.random.Generator, count: int, bonus: float) -> Frames:
    """Both experiments have an effect, and a fifth of the users are not in the second."""
    in_a, in_b, uid = rng.random(count) < 0.5, rng.random(count) < 0.5, np.arange(count)
    exposures = [
        pd.DataFrame({"uid": uid, "experiment": "a", "variant": _groups(in_a)}),
        pd.DataFrame({"uid": uid, "experiment": "b", "variant": _groups(in_b)})[uid % 5 > 0],
    ]
    values = rng.gamma(2, 1, count) * (1 + 0.1 * in_a) * (1 + 0.5 * in_b) * (1 + bonus * (in_a & in_b))
    return pd.concat(exposures), pd.DataFrame({"uid": uid, "x": values})


def _has_verdict(experiment: ExperimentResult) -> bool:
    return experiment["metrics"]["x"]["new"]["verdict"] != "unclear"


def _is_better(experiment: ExperimentResult) -> bool:
    return experiment["metrics"]["x"]["new"]["verdict"] == "better"


def _passes(experiment: ExperimentResult) -> bool:
    return experiment["metrics"]["x"]["new"]["guardrail"] == "passed"


def _differs(part: str, experiment: Any) -> bool:
    return any(each["differs"] for each in experiment.get(part, ()))


class Trial(NamedTuple):
    draw: Callable[[np.random.Generator], Frames]
    options: dict[str, Any]
    is_error: Callable[[ExperimentResult], bool]
    most: float = 0.05  # the rate that is promised
    least: float = 0.04  # A test with a lower rate has given away power.


def _at_margin(count: int, kind: str, share: float, **options: Any) -> Trial:
    """The harm is exactly the margin, so that passing is an error."""
    rate = 0.05 if options.get("one_sided") else 0.025
    options |= {
        "guardrails": "x",
        "lower_is_better": "x",
        "margins": "20%",
        "split": {"control": 1 - share, "new": share},
    }
    return Trial(
        partial(independent, count=count, kind=kind, lift=0.2, share=share), options, _passes, rate, rate - 0.01
    )


def _one_sided(count: int, kind: str, share: float) -> Trial:
    options = {"one_sided": True, "split": {"control": 1 - share, "new": share}}
    return Trial(partial(independent, count=count, kind=kind, lift=0, share=share), options, _is_better)


def _clusters(count: int, sigma: float, **options: Any) -> Trial:
    return Trial(partial(clustered, store_count=count, size_sigma=sigma), options or {"cluster": "store"}, _has_verdict)


def _switchback(city_count: int, hour_count: int) -> Trial:
    options = {
        "unit": "city",
        "assigned_at": "hour",
        "switchback": "1h",
        "metrics": {"x": "ratio(sum(fare), count(*))"},
    }
    return Trial(partial(switchback, city_count=city_count, hour_count=hour_count), options, _has_verdict)


def _splits(count: int, kind: str) -> Trial:
    return Trial(
        partial(independent, count=count, kind=kind, lift=0.2), {"by": "split"}, partial(_differs, "heterogeneity")
    )


def _fading(count: int) -> Trial:
    return Trial(
        partial(followed, count=count, early_lift=0.3, late_lift=0.3), {"fading": "7d"}, partial(_differs, "fading")
    )


_SHAPES = [
    (count, kind, share) for count in (1000, 10_000) for kind in ("conversion", "lognormal") for share in (0.5, 0.1)
]
TRIALS = {
    **{f"margin, {n:,} users, {kind}, {share:.0%} treated": _at_margin(n, kind, share) for n, kind, share in _SHAPES},
    **{f"one-sided margin, {n:,} users, {kind}": _at_margin(n, kind, s, one_sided=True) for n, kind, s in _SHAPES[::2]},
    **{
        f"one-sided, {n:,} users, {kind}, {share:.0%} treated": _one_sided(n, kind, share) for n, kind, share in _SHAPES
    },
    **{f"clusters, {n} of sizes with sigma {s}": _clusters(n, s) for n in (12, 40, 200) for s in (0.3, 1)},
    "200 clusters, not declared": _clusters(200, 0.3, cluster=()),
    **{f"switchback, {cities} x {hours} hours": _switchback(cities, hours) for cities, hours in ((1, 48), (3, 168))},
    **{f"splits, {n:,} users, {kind}": _splits(n, kind) for n, kind, _ in _SHAPES[::2]},
    **{f"fading, {n:,} users": _fading(n) for n in (300, 3000)},
}
QUICK = [
    "margin, 1,000 users, lognormal, 50% treated",
    "one-sided, 1,000 users, conversion, 50% treated",
    "clusters, 40 of sizes with sigma 0.3",
    "switchback, 1 x 48 hours",
    "splits, 1,000 users, conversion",
    "fading, 300 users",
]


def error_rate(db: Database, trial: Trial, run_count: int) -> float:
    rng, errors = np.random.default_rng(0), list[bool]()
    options: dict[str, Any] = {"unit": "uid", "metrics": {"x": "sum(x)"}, "repeats": "keep"} | trial.options
    while len(errors) < run_count:
        drawn = [trial.draw(rng)]
        while len(drawn) < min(run_count - len(errors), _MOST_ROWS // len(drawn[0][1])):
            drawn.append(trial.draw(rng))
        assignments, events = (
            pd.concat(each[side].assign(experiment=at) for at, each in enumerate(drawn)) for side in (0, 1)
        )
        for frame in (assignments, events):
            frame[options["unit"]] += frame.experiment * 10**6
        errors += map(trial.is_error, db.ab(assignments, events.drop(columns="experiment"), **options).experiments)
    return float(np.mean(errors))


def interaction_rate(db: Database, user_count: int, run_count: int) -> float:
    """How often two experiments whose lifts multiply are said to interact."""
    rng, options = np.random.default_rng(0), {"unit": "uid", "metrics": {"x": "sum(x)"}, "interacts_with": "b"}
    results = (db.ab(*crossed(rng, user_count, 0), experiment="a", **cast(Any, options)) for _ in range(run_count))
    return float(np.mean([_differs("interactions", each.experiments[0]) for each in results]))


class Plan(NamedTuple):
    """What `shoal power` is asked, and how the experiments of its answer are then analysed."""

    question: dict[str, Any]
    options: dict[str, Any]


_MEAN = {"mean": 10, "sd": 5, "lift": 0.15}
PLANS = {
    "a mean": Plan(_MEAN, {}),
    "a mean, 90% to 10%, one-sided": Plan(_MEAN, {"split": "control=90,new=10", "one_sided": True}),
    "a mean, with CUPED": Plan(_MEAN | {"correlation": 0.7}, {}),
    "a conversion of 10%": Plan({"rate": 0.1, "lift": 0.4}, {}),
    "a conversion of 10%, 80% to 20%": Plan({"rate": 0.1, "lift": 0.3}, {"split": "control=80,new=20"}),
    "a mean, 7 looks": Plan(_MEAN | {"looks": 7}, {"sequential": True}),
    "a conversion of 10%, 14 looks": Plan({"rate": 0.1, "lift": 0.4, "looks": 14}, {"sequential": True}),
}
QUICK_PLANS = ["a mean, with CUPED", "a mean, 7 looks"]


def _planned_users(rng: np.random.Generator, question: dict[str, Any], sizes: dict[str, int], run_count: int) -> Any:
    is_new = np.tile(np.repeat([False, True], list(sizes.values())), run_count)
    uid, correlation = np.arange(len(is_new)), question.get("correlation", 0)
    before, scale = rng.normal(0, 1, len(uid)), 1 + question["lift"] * is_new
    if "rate" in question:
        values = (rng.random(len(uid)) < question["rate"] * scale) * 1.0
    else:
        noise = correlation * before + rng.normal(0, np.sqrt(1 - correlation**2), len(uid))
        values = question["mean"] * scale + question["sd"] * noise
    day = _START + pd.to_timedelta(uid % question.get("looks", 1), "D")
    columns = {"uid": uid, "experiment": uid // sum(sizes.values()), "variant": _groups(is_new), "day": day}
    return pd.DataFrame(columns | {"before": before, "x": values})


def power_found(db: Database, plan: Plan, run_count: int) -> float:
    """The share of experiments of the planned size that find the lift, at any of their looks."""
    answer, rng, found = db.power(**plan.question, **plan.options), np.random.default_rng(0), list[bool]()
    options: dict[str, Any] = plan.options | {
        "unit": "uid",
        "assigned_at": "day",
        "event_time": "day",
        "metrics": {"x": "sum(x)"},
    }
    options |= {"planned_users": answer["planned_users"], "by_day": answer["sequential"]}
    options["covariates"] = "before" if "correlation" in plan.question else None
    while (count := min(run_count - len(found), _MOST_ROWS // answer["total_users"])) > 0:
        users = _planned_users(rng, plan.question, answer["users_by_group"], count)
        for experiment in db.ab(users, **options).experiments:
            looks = [experiment, *(day["so_far"] for day in experiment.get("days", ()))]
            intervals = (each["metrics"]["x"]["new"]["interval"] for each in looks)
            found.append(any(interval[0] > 0 for interval in intervals if interval))
    return float(np.mean(found))
