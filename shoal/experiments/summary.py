"""Step 4: merges the buckets' partial results, and compares each group with the control."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from editlog.errors import InputError
from shoal.experiments import moments, statistics
from shoal.experiments.formula import not_finite
from shoal.experiments.fragment import Cell, Partial
from shoal.experiments.kernels import COUNT, MEAN_X
from shoal.experiments.labels import check_label_count
from shoal.experiments.moments import Moments
from shoal.experiments.options import ABOptions
from shoal.experiments.plan import Plan
from shoal.sql.expressions import fold

_CONTROL_NAMES = ("control", "ctrl", "baseline", "control group", "control_group")


def natural_order(name: str | None) -> tuple[bool, list[Any]]:
    """9 before 10, and NULL last."""
    parts = re.split(r"([0-9]{1,18})", name or "")
    return name is None, [int(part) if index % 2 else part for index, part in enumerate(parts)]


def merge_partials(partials: Iterable[Partial], plan: Plan) -> Partial:
    merged = Partial(tallies=defaultdict(Counter))
    parts = defaultdict(list)
    for partial in partials:
        for cell, measured in partial.cells.items():
            parts[cell].append(measured)
        for name, tally in partial.tallies.items():
            merged.tallies[name].update(tally)
        merged.spellings.update(partial.spellings)
        check_label_count(len({cell.group for cell in parts}), plan.group.name)
        for index, split in enumerate(plan.splits):
            check_label_count(len({cell.value for cell in parts if cell.split == index}), split.column.name)
    with np.errstate(all="ignore"):
        merged.cells = {cell: moments.merge(np.stack(each)) for cell, each in parts.items()}
    for measured in merged.cells.values():
        for metric, row in zip(plan.metrics, measured[1:], strict=True):
            if not np.isfinite(row).all():
                raise not_finite(f"the variance of metric {metric.name}")
    return merged


class Summariser:
    """Builds the `experiments` part of a result, and adds to its guesses and warnings."""

    def __init__(
        self, merged: Partial, plan: Plan, options: ABOptions, guesses: list[str], warnings: list[str]
    ) -> None:
        self._plan, self._options, self._guesses, self._warnings = plan, options, guesses, warnings
        self._shares = options.planned_shares
        self._cells: dict[str | None, dict[Cell, Moments]] = defaultdict(dict)
        for cell, measured in merged.cells.items():
            self._cells[cell.experiment][cell] = measured
        self._spellings: dict[str | None, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for (experiment, spelled), _ in sorted(merged.spellings.items(), key=lambda item: (-item[1], item[0][1])):
            self._spellings[experiment][fold(spelled)].append(spelled.strip())

    def experiments(self) -> list[dict[str, Any]]:
        control = self._options.control
        known = {group for each in self._spellings.values() for group in each}
        if control is not None and fold(str(control)) not in known:
            names = sorted({spelled[0] for each in self._spellings.values() for spelled in each.values()})
            raise InputError(f"There is no group {str(control)!r} to be the control. The groups are: {_listed(names)}.")
        return [self._experiment(name) for name in sorted(self._cells, key=natural_order)]

    def _experiment(self, name: str | None) -> dict[str, Any]:
        cells, of = self._cells[name], f" of experiment {name}" if name is not None else ""
        names = {group: spelled[0] for group, spelled in self._spellings[name].items()}
        self._guesses += [
            f"one group{of}: {', '.join(dict.fromkeys(each))}"
            for each in self._spellings[name].values()
            if len(set(each)) > 1
        ]
        shares = self._planned(names, of)
        control = self._control(names, of)
        groups = sorted(names, key=lambda group: (group != control, natural_order(names[group])))
        overall = {cell: each for cell, each in cells.items() if not cell.split}  # any one split has every user once
        by_value: dict[tuple[int, str | None], dict[Cell, Moments]] = defaultdict(dict)
        for cell, measured in cells.items():
            if cell.split is not None:
                by_value[cell.split, cell.value and fold(cell.value)][cell] = measured

        def block(chosen: dict[Cell, Moments]) -> dict[str, Any]:
            nobody = np.zeros_like(next(iter(chosen.values())))
            parts = {group: [nobody] for group in groups}
            for cell, measured in chosen.items():
                parts[cell.group].append(measured)
            pooled = {names[group]: moments.merge(np.stack(each)) for group, each in parts.items()}
            return self._block(pooled, shares, names.get(control))

        result: dict[str, Any] = {
            "name": name if name is not None else self._options.name,
            "control": names.get(control),
        } | block(overall)
        result["planned_shares"] = {group: share / sum(shares.values()) for group, share in shares.items()}
        result["equal_shares_assumed"] = self._shares is None
        result["splits"] = [
            {"by": self._plan.splits[split].column.name, "value": self._spelling(by_value[split, value])}
            | block(by_value[split, value])
            for split, value in sorted(by_value, key=lambda key: (key[0], natural_order(key[1])))
        ]
        if len(groups) < 2:
            self._warnings.append(f"There is only one group{of}, so there is nothing to compare.")
        if result["srm_p"] is not None and result["srm_p"] < statistics.SRM_THRESHOLD:
            plan = (
                "the planned split" if self._shares else "an equal split, which was assumed; give another with --split"
            )
            self._warnings.append(
                f"Sample ratio mismatch{of.replace(' of ', ' in ', 1)} (p = {result['srm_p']:.2g}): the groups' sizes "
                f"do not fit {plan}. Find the cause before trusting the results."
            )
        return result

    def _spelling(self, cells: dict[Cell, Moments]) -> str | None:
        """How most users' rows spell a split's value."""
        users: Counter[str | None] = Counter()
        for cell, measured in cells.items():
            users[cell.value] += int(measured[0, COUNT])
        values = sorted(users, key=lambda value: (-users[value], value or ""))
        if len(values) > 1:
            self._guesses.append(f"one value: {', '.join(map(str, values))}")
        return values[0]

    def _planned(self, names: dict[str, str], of: str) -> dict[str, float]:
        """A group that was planned but got nobody is added to `names`: that is a mismatch too."""
        if self._shares is None:
            return dict.fromkeys(sorted(names.values(), key=natural_order), 1.0)
        planned = {fold(name): name for name in self._shares}
        if unplanned := [name for group, name in names.items() if group not in planned]:
            raise InputError(f"--split has no share for {_listed(unplanned)}{of}. List every group.")
        return {names.setdefault(group, name): self._shares[name] for group, name in planned.items()}

    def _control(self, names: dict[str, str], of: str) -> str:
        if self._options.control is not None:
            control = fold(str(self._options.control))
            if control not in names:
                self._warnings.append(f"No group{of} is {self._options.control}, so there are no comparisons.")
            return control
        obvious = [group for group in names if group in _CONTROL_NAMES or len(names) == 1]
        if len(obvious) != 1:
            groups = _listed(sorted(names.values(), key=natural_order))
            raise InputError(f"Say which group{of} is the control: --control VALUE. The groups are: {groups}.")
        if (guess := f"control: {names[obvious[0]]}") not in self._guesses:
            self._guesses.append(guess)
        return obvious[0]

    def _block(self, measured: dict[str, Moments], shares: dict[str, float], control: str | None) -> dict[str, Any]:
        users = {group: int(each[0, COUNT]) for group, each in measured.items()}
        metrics: dict[str, dict[str, Any]] = {}
        for row, metric in enumerate(self._plan.metrics, 1):
            is_ratio = metric.denominator is not None
            estimates = {group: statistics.estimate(each[row], is_ratio=is_ratio) for group, each in measured.items()}
            metrics[metric.name] = {group: each._asdict() for group, each in estimates.items()}
            for group in estimates.keys() - {control} if control is not None else ():
                comparison = statistics.compare(estimates[group], estimates[control or ""], is_ratio=is_ratio)
                metrics[metric.name][group] |= {
                    key: list(value) if isinstance(value, tuple) else value
                    for key, value in comparison._asdict().items()
                }
        with_events = {group: round(each[0, COUNT] * each[0, MEAN_X]) for group, each in measured.items()}
        return {
            "users": users,
            "users_with_events": with_events,
            "share_with_events": sum(with_events.values()) / sum(users.values()),
            "srm_p": statistics.sample_ratio_p(list(users.values()), [shares[group] for group in users]),
            "metrics": metrics,
        }


def _listed(names: list[str]) -> str:
    return ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
