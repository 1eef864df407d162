"""What an A/B run returns."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import Any

import pyarrow as pa

from shoal.experiments import phrases
from shoal.experiments.report import html

_TEXT, _FLOAT = pa.string(), pa.float64()
_INTERVALS = {"interval": "interval", "lift_interval": "lift", "possible_lift": "possible_lift"}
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


@dataclass(frozen=True, repr=False)
class ABResult:
    """The fields are those of `to_dict`, which docs/ab.md describes."""

    experiments: list[dict[str, Any]]
    rows: dict[str, dict[str, Any]]
    guesses: list[str]
    warnings: list[str]
    settings: dict[str, Any]

    def __repr__(self) -> str:
        verdicts = [
            f"{each['name']}: " * (each["name"] is not None) + line
            for each in self.experiments
            for line in phrases.verdicts(each)
        ]
        return "\n".join(["ABResult", *verdicts, *(f"Warning: {each}" for each in self.warnings)])

    def _repr_html_(self) -> str:
        return html.render_fragment(vars(self))

    @property
    def dates(self) -> dict[str, date | None]:
        texts = {f"date_{end}": self.settings[end] for end in ("from", "to")}
        return {name: text and date.fromisoformat(text) for name, text in texts.items()}

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self))

    def to_html(self) -> str:
        """One page, with no script and nothing to fetch."""
        return html.render_page(vars(self))

    def to_arrow(self) -> pa.Table:
        """A row for each block of results, metric and group: what `into` stores."""
        return pa.Table.from_pylist(list(self._flat_rows()), ROW_SCHEMA)

    def to_pandas(self) -> Any:
        return self.to_arrow().to_pandas()

    def _blocks(self, experiment: dict[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        yield {"grain": "total"}, experiment
        for split in experiment["splits"]:
            yield {"grain": "split", "split_by": split["by"], "split_value": split["value"]}, split
        for day in experiment.get("days", ()) if self.settings["by_day"] else ():
            yield from (({"grain": grain, "day": day["date"]}, day[grain]) for grain in ("so_far", "that_day"))
        for bucket in experiment.get("buckets", ()):
            yield {"grain": "bucket", "bucket": bucket["bucket"]}, bucket

    def _flat_rows(self) -> Iterator[dict[str, Any]]:
        for experiment in self.experiments:
            for shared, block in self._blocks(experiment):
                shared |= {"experiment": experiment["name"], "srm_p": block["srm_p"]} | self.dates
                shared["health"] = phrases.health_status(block, experiment)
                shared["failed_checks"] = ", ".join(block.get("failed_checks", experiment["failed_checks"])) or None
                shared["not_checked"] = ", ".join(experiment["not_checked"]) or None
                for metric, groups in block["metrics"].items():
                    for group, figures in groups.items():
                        row = shared | figures | {"metric": metric, "group": group}
                        row["is_control"] = group == experiment["control"]
                        if overall := experiment["verdicts"].get(group):
                            row["overall_verdict"], row["overall_reason"] = overall["verdict"], overall["reason"]
                        for name, prefix in _INTERVALS.items():
                            row[f"{prefix}_low"], row[f"{prefix}_high"] = figures.get(name) or (None, None)
                        yield row
