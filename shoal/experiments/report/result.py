"""What an A/B run returns."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

import pyarrow as pa

from shoal.experiments import phrases
from shoal.experiments.report import html
from shoal.experiments.result_types import (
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
    for bucket in experiment.get("buckets", ()):
        yield _Grain(bucket, {"grain": "bucket", "bucket": bucket["bucket"]}, failed)


def _flat_rows(
    experiment: ExperimentResult, grain: _Grain, dates: dict[str, date | None]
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
    }
    for metric, groups in grain.block["metrics"].items():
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

    def __repr__(self) -> str:
        lines = ["ABResult"]
        for experiment in self.experiments:
            prefix = "" if experiment["name"] is None else f"{experiment['name']}: "
            lines += [prefix + line for line in phrases.verdicts(experiment)]
        lines += [f"Warning: {each}" for each in self.warnings]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return html.render_fragment(self._fields())

    @property
    def dates(self) -> dict[str, date | None]:
        return {"date_from": _parse_date(self.settings["from"]), "date_to": _parse_date(self.settings["to"])}

    def to_dict(self) -> ResultDict:
        return copy.deepcopy(self._fields())

    def to_html(self) -> str:
        """Renders the result as one page, with no script and nothing to fetch."""
        return html.render_page(self._fields())

    def to_arrow(self) -> pa.Table:
        """A row for each block of results, metric and group: what `into` stores."""
        rows: list[dict[str, object]] = []
        for experiment in self.experiments:
            for grain in _grains(experiment, has_days=self.settings["by_day"]):
                rows += _flat_rows(experiment, grain, self.dates)
        return pa.Table.from_pylist(rows, ROW_SCHEMA)

    def to_pandas(self) -> Any:
        return self.to_arrow().to_pandas()

    def _fields(self) -> ResultDict:
        return {
            "experiments": self.experiments,
            "rows": self.rows,
            "guesses": self.guesses,
            "warnings": self.warnings,
            "settings": self.settings,
        }
