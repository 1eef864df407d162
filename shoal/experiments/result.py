"""What an A/B run returns."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import Any

import pyarrow as pa

_TEXT, _FLOAT = pa.string(), pa.float64()
ROW_SCHEMA = pa.schema(
    [
        ("experiment", _TEXT),
        ("date_from", pa.date32()),
        ("date_to", pa.date32()),
        ("split_by", _TEXT),
        ("split_value", _TEXT),
        ("metric", _TEXT),
        ("group", _TEXT),
        ("is_control", pa.bool_()),
        ("users", pa.int64()),
        *((name, _FLOAT) for name in ("mean", "variance", "difference", "interval_low", "interval_high")),
        *((name, _FLOAT) for name in ("lift", "lift_low", "lift_high", "p", "srm_p")),
    ]
)


@dataclass(frozen=True)
class ABResult:
    """The fields are those of `to_dict`, which docs/ab.md describes."""

    experiments: list[dict[str, Any]]
    rows: dict[str, dict[str, Any]]
    guesses: list[str]
    warnings: list[str]
    date_from: date | None = None
    date_to: date | None = None

    def to_dict(self) -> dict[str, Any]:
        parts = {"experiments": self.experiments, "rows": self.rows, "guesses": self.guesses, "warnings": self.warnings}
        return copy.deepcopy(parts)

    def to_arrow(self) -> pa.Table:
        """A row for each experiment, split, metric and group: what `into` stores."""
        return pa.Table.from_pylist(list(self._flat_rows()), ROW_SCHEMA)

    def _flat_rows(self) -> Iterator[dict[str, Any]]:
        for experiment in self.experiments:
            for block in (experiment, *experiment["splits"]):
                shared = {"experiment": experiment["name"], "date_from": self.date_from, "date_to": self.date_to}
                shared |= {"split_by": block.get("by"), "split_value": block.get("value"), "srm_p": block["srm_p"]}
                for metric, groups in block["metrics"].items():
                    for group, figures in groups.items():
                        row = shared | figures | {"metric": metric, "group": group}
                        row["is_control"] = group == experiment["control"]
                        row["interval_low"], row["interval_high"] = figures.get("interval") or (None, None)
                        row["lift_low"], row["lift_high"] = figures.get("lift_interval") or (None, None)
                        yield row
