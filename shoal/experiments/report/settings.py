"""What a result says of its own run: the settings, the metrics' definitions, and what became of each row."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import cast

from sqlglot import exp

from shoal.experiments.analysis.verdicts import Goal, are_yes_or_no
from shoal.experiments.enrolment.segments import Partial
from shoal.experiments.evaluation.native import is_never_null
from shoal.experiments.inputs.sides import Roles, Side
from shoal.experiments.planning.plan import ExperimentPlan
from shoal.experiments.result_types import (
    MetricDefinition,
    ResultBlock,
    RowAccount,
    RunSettings,
)
from shoal.experiments.spec.days import day_start, local_day
from shoal.experiments.spec.metrics import Kind, Metric
from shoal.experiments.spec.options import DEFAULT_LOOKBACK, EVERY_METRIC, ABOptions, as_mapping
from shoal.experiments.spec.schedule import Dates
from shoal.storage.order.user_rows import EARLIEST, LATEST


def _row_account(tally: Counter[str]) -> RowAccount:
    dropped = {reason: count for reason, count in sorted(tally.items()) if count and reason != "used"}
    return {"read": tally.total(), "used": tally["used"], "dropped": dropped}


def row_accounts(merged: Partial, roles: Roles, options: ABOptions) -> dict[str, RowAccount]:
    sources = [tally + side.screened_out for side, tally in zip(roles.sources, merged.source_tallies, strict=True)]
    for tally in sources if options.switchback is not None else ():
        tally["outside_periods"] = tally.pop("before_assignment", 0) + tally.pop("after_window", 0)
    rows = {"events": _row_account(sum(sources, Counter()))}
    if roles.events.label is not None:
        rows["events"]["sources"] = {str(s.label): _row_account(t) for s, t in zip(roles.sources, sources, strict=True)}
    for name, side in (("assignments", roles.assignments), ("users", roles.users)):
        if side is not None:
            rows[name] = _row_account(merged.tallies[name] + side.screened_out)
    return rows


def summed_rows(passes: Sequence[Mapping[str, RowAccount]]) -> dict[str, RowAccount]:
    """Adds up the accounts of several passes. A row counts once for each that read it."""
    rows: dict[str, RowAccount] = {}
    for name in dict.fromkeys(name for each in passes for name in each):
        accounts = [each[name] for each in passes if name in each]
        rows[name] = _row_account(
            sum((Counter(each["dropped"] | {"used": each["used"]}) for each in accounts), Counter())
        )
        if sources := summed_rows([each["sources"] for each in accounts if "sources" in each]):
            rows[name]["sources"] = sources
    return rows


def _of_sources(roles: Roles, describe: Callable[[Side], str | None]) -> str | None:
    if len(roles.sources) == 1:
        return describe(roles.events)
    return "; ".join(f"{side.label}: {describe(side)}" for side in roles.sources if describe(side)) or None


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def _iso_date(day: int | None) -> str | None:
    return None if day is None else (date(1970, 1, 1) + timedelta(days=day)).isoformat()


def _iso_moment(moment: int, zone: str | None, *, is_end: bool) -> str | None:
    """A date where the moment is the edge of a day. An end is then the last day that is included."""
    if moment in (EARLIEST, LATEST):
        return None
    if moment == day_start(day := local_day(moment, zone), zone):
        return _iso_date(day - is_end)
    return (datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=moment)).isoformat()


def _describe(side: Side) -> str:
    name = Path(side.name).name  # The folder is left out, since the result may be passed around as a page.
    return f"{name} and {len(side.inputs) - 1:,} more" if len(side.inputs) > 1 else name


def _is_yes_or_no(metric: Metric) -> bool:
    formula = metric.formulas[0].node
    is_funnel = isinstance(formula, exp.Column) and metric.aggregates[0].kind is Kind.FUNNEL
    return is_funnel or is_never_null(formula)


def _definition(metric: Metric, goal: Goal, roles: Roles, options: ABOptions) -> MetricDefinition:
    if metric.is_over_events:
        kind = "event quantile"
    elif metric.quantile:
        kind = "quantile"
    elif metric.is_ratio:
        kind = "ratio"
    else:
        kind = "mean"
    if metric.looks_back:
        lookback = DEFAULT_LOOKBACK if options.cuped is True else options.cuped
        covariate = f"itself, in the {lookback} before assignment"
    else:
        covariate = " / ".join(each.column.name for each in metric.covariate)
    caps = as_mapping(options.caps)
    return {
        "sql": roles.metric_texts[metric.name],
        "kind": kind,
        "role": goal.role,
        "better": goal.better,
        "covariate": covariate or None,
        "delay": _text(options.delays.get(metric.name)),
        "window": _text(options.windows.get(metric.name)),
        "cap": _text(caps.get(metric.name, caps.get(EVERY_METRIC))) if metric.caps else None,
        "margin": _text(goal.margin),
        "is_proportion": kind == "mean" and _is_yes_or_no(metric),
        "description": options.descriptions.get(metric.name),
    }


def describe_settings(
    plan: ExperimentPlan, goals: Sequence[Goal], roles: Roles, options: ABOptions, dates: Dates, position: int | None
) -> RunSettings:
    metrics = {
        metric.name: _definition(metric, goal, roles, options) for metric, goal in zip(plan.metrics, goals, strict=True)
    }
    return {
        "programme": None,
        "assignments": "an experiment file" if roles.design else _describe(roles.assignments),
        "events": _of_sources(roles, _describe) or "",
        "unit": ", ".join(roles.assignments.unit) or None,
        "assigned_at": roles.assigned_at,
        "event_time": _of_sources(roles, lambda side: side.time),
        "from": _iso_date(options.first_day),
        "to": _iso_date(options.last_day),
        "start": _iso_moment(dates.start, options.timezone, is_end=False),
        "end": _iso_moment(dates.end, options.timezone, is_end=True),
        "window": _text(options.window),
        "users": _describe(roles.users) if roles.users else None,
        "cluster": ", ".join(column for _, column in roles.cluster) or None,
        "switchback": _text(options.switchback),
        "washout": _text(options.washout),
        "fading": _text(options.fading),
        "hypothesis": options.hypothesis,
        "expected_lift": options.planned_lift,
        "alpha": options.criterion.alpha,
        "one_sided": options.one_sided,
        "prior": None if options.prior is None else list(options.prior),
        "accept_checks": list(options.accepted_checks),
        "position": position if options.history else None,
        "where": options.where,
        "trigger": options.trigger,
        "fail_on": list(options.alarms),
        "by_day": bool(options.by_day),
        "timezone": options.timezone,
        "sequential": options.is_sequential,
        "planned_users": options.tuning_users,
        "metrics": metrics,
    }


def mark_proportions(settings: RunSettings, experiments: Sequence[ResultBlock]) -> None:
    """A column of 0 and 1 is a conversion too, though only its values show that."""
    for name, definition in settings["metrics"].items():
        if definition["kind"] == "mean" and not definition["is_proportion"] and not settings["cluster"]:
            definition["is_proportion"] = all(are_yes_or_no(each["metrics"][name].values()) for each in experiments)


def common_settings(every: Sequence[RunSettings]) -> RunSettings:
    """What all of a programme's experiments agree in, with None for the rest. It has the metrics of all."""
    tables = [dict(each) for each in every]
    common = {
        key: tables[0][key] if tables and all(each[key] == tables[0][key] for each in tables) else None
        for key in RunSettings.__annotations__
    }
    common["metrics"] = {name: metric for each in reversed(every) for name, metric in each["metrics"].items()}
    return cast(RunSettings, common)
