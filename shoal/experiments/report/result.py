"""What an A/B run returns."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date
from typing import Any, NamedTuple

import pyarrow as pa

from shoal.editlog.errors import NotFoundError
from shoal.experiments import decisions, phrases
from shoal.experiments.report import html
from shoal.experiments.result_types import (
    Absence,
    ExperimentResult,
    ResultBlock,
    ResultDict,
    RowAccount,
    RunSettings,
)

_TEXT, _FLOAT = pa.string(), pa.float64()
ROW_SCHEMA = pa.schema(
    [
        ("experiment", _TEXT),
        ("date_from", pa.date32()),
        ("date_to", pa.date32()),
        ("grain", _TEXT),
        ("split_by", _TEXT),
        ("split_value", _TEXT),
        ("day", _TEXT),
        ("bucket", pa.int64()),
        ("metric", _TEXT),
        ("group", _TEXT),
        ("is_control", pa.bool_()),
        ("users", pa.int64()),
        *((name, _FLOAT) for name in ("mean", "variance", "difference", "interval_low", "interval_high")),
        *((name, _FLOAT) for name in ("lift", "lift_low", "lift_high", "p", "p_holm", "srm_p")),
        ("verdict", _TEXT),
        *((name, _FLOAT) for name in ("possible_lift_low", "possible_lift_high", "detectable_lift", "variance_saved")),
        *((name, _FLOAT) for name in ("total", "denominator_total", "adjusted_mean", "adjusted_control_mean")),
        *(
            (name, _TEXT)
            for name in ("test", "overall_verdict", "overall_reason", "health", "failed_checks", "not_checked")
        ),
        *((name, _FLOAT) for name in ("chance_to_beat", "expected_loss", "alpha")),
        *((name, _TEXT) for name in ("role", "guardrail", "margin", "sql", "trigger", "delay", "window")),
    ]
)


class _Grain(NamedTuple):
    """One block of an experiment, with the columns that tell its rows from those of the other blocks."""

    block: ResultBlock
    columns: dict[str, object]
    failed_checks: list[str]


def _grains(experiment: ExperimentResult, *, has_days: bool) -> Iterator[_Grain]:
    failed = experiment["failed_checks"]
    yield _Grain(experiment, {"grain": "total"}, failed)
    for split in experiment["splits"]:
        columns: dict[str, object] = {"grain": "split", "split_by": split["by"], "split_value": split["value"]}
        yield _Grain(split, columns, split["failed_checks"])
    if has_days:
        for day in experiment.get("days", ()):
            yield _Grain(day["so_far"], {"grain": "so_far", "day": day["date"]}, failed)
            yield _Grain(day["that_day"], {"grain": "that_day", "day": day["date"]}, failed)
    for phase in experiment.get("phases", ()):
        yield _Grain(phase, {"grain": "phase", "split_by": "phase", "split_value": phase["name"]}, failed)
    for bucket in experiment.get("buckets", ()):
        yield _Grain(bucket, {"grain": "bucket", "bucket": bucket["bucket"]}, failed)


def _flat_rows(
    experiment: ExperimentResult, grain: _Grain, dates: dict[str, date | None], settings: RunSettings
) -> Iterator[dict[str, object]]:
    """The keys are the columns of ROW_SCHEMA. Arrow ignores any others, and takes a missing one as NULL."""
    shared = {
        **grain.columns,
        **dates,
        "experiment": experiment["name"],
        "srm_p": grain.block["srm_p"],
        "health": phrases.health_status(grain.failed_checks, experiment),
        "failed_checks": ", ".join(grain.failed_checks) or None,
        "not_checked": ", ".join(experiment["not_checked"]) or None,
        "alpha": settings["alpha"],
        "trigger": settings["trigger"],
    }
    for metric, groups in grain.block["metrics"].items():
        definition = settings["metrics"][metric]
        shared |= {**definition, "window": definition["window"] or settings["window"]}
        for group, figures in groups.items():
            row = {**shared, **figures, "metric": metric, "group": group, "is_control": group == experiment["control"]}
            if overall := experiment["verdicts"].get(group):
                row["overall_verdict"], row["overall_reason"] = overall["verdict"], overall["reason"]
            if interval := figures.get("interval"):
                row["interval_low"], row["interval_high"] = interval
            if interval := figures.get("lift_interval"):
                row["lift_low"], row["lift_high"] = interval
            if interval := figures.get("possible_lift"):
                row["possible_lift_low"], row["possible_lift_high"] = interval
            yield row


def _parse_date(text: str | None) -> date | None:
    return date.fromisoformat(text) if text else None


@dataclass(frozen=True, repr=False)
class ABResult:
    """The fields are those of `to_dict`, which docs/ab.md describes."""

    experiments: list[ExperimentResult]
    rows: dict[str, RowAccount]
    guesses: list[str]
    warnings: list[str]
    settings: RunSettings
    absent: list[Absence] = field(default_factory=list)

    def __repr__(self) -> str:
        lines = ["ABResult"]
        for experiment in self.experiments:
            prefix = "" if experiment["name"] is None else f"{experiment['name']}: "
            lines += [prefix + line for line in phrases.verdicts(experiment)]
        lines += [f"{each['name']}: {each['status']}. {each['reason']}" for each in self.absent]
        lines += [f"Warning: {each}" for each in self.warnings]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return html.render_fragment(self.parts())

    @property
    def dates(self) -> dict[str, date | None]:
        return {"date_from": _parse_date(self.settings["from"]), "date_to": _parse_date(self.settings["to"])}

    @property
    def alarms(self) -> list[str]:
        """The failed checks and harmed guardrails that `fail_on` asks about."""
        return [line for each in self.experiments for line in decisions.alarms(each, self.settings_of(each))]

    def settings_of(self, experiment: ExperimentResult) -> RunSettings:
        return experiment.get("settings", self.settings)

    def only(self, name: str | None) -> "ABResult":
        """The result of one experiment, with its own settings and warnings."""
        found = [each for each in self.experiments if each["name"] == name]
        if not found:
            absence = next((each for each in self.absent if each["name"] == name), None)
            known = f"It has: {', '.join(str(each['name']) for each in self.experiments[:20])}."
            raise NotFoundError(f"The result has nothing for {name!r}. {absence['reason'] if absence else known}")
        [own] = found
        others = {warning for each in self.experiments for warning in each["warnings"]} - set(own["warnings"])
        warnings = [each for each in self.warnings if each not in others]
        return ABResult([own], own.get("rows", self.rows), self.guesses, warnings, self.settings_of(own))

    def to_dict(self) -> ResultDict:
        return copy.deepcopy(self.parts())

    def to_html(self) -> str:
        """Renders the result as one page, with no script and nothing to fetch."""
        return html.render_page(self.parts())

    def to_arrow(self) -> pa.Table:
        """A row for each block of results, metric and group: what `into` stores."""
        rows: list[dict[str, object]] = []
        for experiment in self.experiments:
            settings = self.settings_of(experiment)
            for grain in _grains(experiment, has_days=settings["by_day"]):
                rows += _flat_rows(experiment, grain, self.dates, settings)
        return pa.Table.from_pylist(rows, ROW_SCHEMA)

    def to_pandas(self) -> Any:
        return self.to_arrow().to_pandas()

    def parts(self) -> ResultDict:
        """As `to_dict`, but not a copy."""
        return {
            "experiments": self.experiments,
            "rows": self.rows,
            "guesses": self.guesses,
            "warnings": self.warnings,
            "settings": self.settings,
            "absent": self.absent,
            "alarms": self.alarms,
        }
