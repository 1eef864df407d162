"""Reasons to distrust an experiment's results. Each finding is a sentence, under the name of its check."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shoal.experiments.groups import of_experiment
from shoal.experiments.metrics import Metric
from shoal.experiments.moments import LEAST, MEANS, MOST, USERS, VALUE, Moments, product
from shoal.experiments.statistics import SRM_THRESHOLD

_DOMINANT_SHARE = 0.2  # of a group's variance: five users like that one would be all of it
_MIN_USERS = 200  # among fewer, such a share is nothing unusual


def is_mismatched(block: dict[str, Any], check_count: int = 1) -> bool:
    return bool(block["srm_p"] is not None and block["srm_p"] < SRM_THRESHOLD / check_count)


def _sample_ratio(experiment: dict[str, Any], where: str) -> Iterator[str]:
    is_assumed = experiment["equal_shares_assumed"]
    plan = "an equal split, which was assumed; give another with --split" if is_assumed else "the planned split"
    splits = [split for split in experiment["splits"] if is_mismatched(split, len(experiment["splits"]))]
    for block in [experiment] if is_mismatched(experiment) else splits:
        among = f" where {block['by']} is {block['value'] or 'missing'}" if "by" in block else ""
        yield (
            f"Sample ratio mismatch{where}{among} (p = {block['srm_p']:.2g}): the groups' sizes do not fit {plan}. "
            f"Find the cause before trusting {'that split' if among else 'the results'}."
        )


def _outliers(groups: list[str], measured: Moments, metrics: Sequence[Metric], where: str) -> Iterator[str]:
    mean, least, most = measured[..., MEANS + VALUE], measured[..., LEAST], measured[..., MOST]
    extremes, squares = np.where(most - mean >= mean - least, most, least), product(measured, VALUE, VALUE)
    shares = (extremes - mean) ** 2 / np.where((measured[..., USERS] >= _MIN_USERS) & (squares > 0), squares, np.inf)
    for at in np.flatnonzero(shares.max(axis=0) >= _DOMINANT_SHARE).tolist():
        metric, group = metrics[at], int(shares[:, at].argmax())
        can_cap = metric.caps is None and extremes[group, at] > max(mean[group, at], 1)
        if metric.quantile is None:
            yield (
                f"A few users drive {metric.name}{where}: in group {groups[group]}, one with "
                f"{extremes[group, at]:,.6g} makes up {shares[group, at]:.0%} of the variance. "
                + (f"Consider --cap {metric.name}=99%." if can_cap else "Read its interval with care.")
            )


def _balance(experiment: dict[str, Any], where: str) -> Iterator[str]:
    tests = [
        (figures["covariate_p"], metric, group)
        for metric, groups in experiment["metrics"].items()
        for group, figures in groups.items()
        if figures.get("covariate_p") is not None
    ]
    for p, metric, group in tests:
        if p < SRM_THRESHOLD / len(tests):
            yield (
                f"The covariate of {metric}{where} differs between {group} and the control (p = {p:.2g}). If it was "
                "measured after assignment, adjusting by it hides the effect; otherwise the groups were not random."
            )


def check_health(experiment: dict[str, Any], measured: Moments, metrics: Sequence[Metric]) -> dict[str, list[str]]:
    """`measured` is by group and metric."""
    where = of_experiment(experiment["name"], "in")
    findings = {
        "sample_ratio": list(_sample_ratio(experiment, where)),
        "outliers": list(_outliers(list(experiment["users"]), measured, metrics, where)),
    }
    if any(metric.is_adjusted for metric in metrics):
        findings["covariate_balance"] = list(_balance(experiment, where))
    return findings
