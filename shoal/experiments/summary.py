"""Step 4: arranges the merged cells into each experiment's blocks of results."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shoal.experiments import moments
from shoal.experiments.cells import BUCKET, SO_FAR, THAT_DAY, WHOLE, Partial
from shoal.experiments.figures import NO_FAMILY, Arms, Figures
from shoal.experiments.goals import Goal, decide
from shoal.experiments.groups import GroupFinder, Groups, natural_order
from shoal.experiments.health import check_health, is_mismatched
from shoal.experiments.moments import MEANS, USERS
from shoal.experiments.options import ABOptions
from shoal.experiments.plan import Plan
from shoal.experiments.quantiles import Distribution, Quantile, pooled
from shoal.experiments.roles import Roles
from shoal.experiments.statistics import Looks, sample_ratio_p
from shoal.expressions.checked import fold

View = tuple[int, str | int | None]  # as in a cell, with a split's value folded


class _Block(NamedTuple):
    first_arm: int  # its groups' arms follow, in their order
    cells: list[int]


class Summariser:
    """Builds the `experiments` part of a result, and adds to the run's guesses and warnings."""

    def __init__(self, merged: Partial, plan: Plan, goals: Sequence[Goal], roles: Roles, options: ABOptions) -> None:
        self._merged, self._plan, self._goals, self._roles, self._options = merged, plan, goals, roles, options
        views: dict[str | None, dict[View, list[int]]] = defaultdict(lambda: defaultdict(list))
        for at, (experiment, _, view, value) in enumerate(merged.cells):
            views[experiment][view, fold(value) if isinstance(value, str) else value].append(at)
            if view == 0:
                views[experiment][WHOLE, None].append(at)
        finder = GroupFinder(merged.spellings, roles, options)
        self._groups = {name: finder.find(name) for name in sorted(views, key=natural_order)}
        self._blocks: dict[str | None, dict[View, _Block]] = defaultdict(dict)
        arm_count = 0
        for name, groups in self._groups.items():
            for key in sorted(views[name], key=lambda key: (key[0], natural_order(key[1]))):
                self._blocks[name][key] = _Block(arm_count, views[name][key])
                arm_count += len(groups.names)
        self._moments = np.zeros((arm_count, *merged.moments.shape[1:]))
        self._figures = Figures(self._pool(), plan.metrics, goals, Looks(options.tuning_users))
        self._users = self._moments[:, 0, USERS].astype(np.int64).tolist()
        self._active = np.rint(self._moments[:, 0, USERS] * self._moments[:, 0, MEANS]).astype(np.int64).tolist()

    def _pool(self) -> Arms:
        """An experiment's overall comparisons are one family, and those of all its splits another."""
        merged, sources, targets = self._merged, list[int](), list[int]()
        controls, families = np.full(len(self._moments), -1), np.full(len(self._moments), NO_FAMILY)
        levels = {at: each.quantile for at, each in enumerate(self._plan.metrics) if each.quantile is not None}
        parts: dict[tuple[int, int], list[Distribution]] = {}
        for number, (name, groups) in enumerate(self._groups.items()):
            places = {group: at for at, group in enumerate(groups.names)}
            for (view, _), (first, cells) in self._blocks[name].items():
                sources += cells
                targets += [first + places[merged.cells[cell].group] for cell in cells]
                if groups.control is not None and view != BUCKET:
                    controls[first + 1 : first + len(places)] = first
                if view >= WHOLE:
                    families[first : first + len(places)] = 2 * number + (view != WHOLE)
                if view not in (SO_FAR, THAT_DAY):
                    parts |= {(first + at, metric): [] for at in places.values() for metric in levels}
        moments.pool(merged.moments, np.array(sources), np.array(targets), self._moments)
        for metric in levels:
            for cell, arm in zip(sources, targets, strict=True):
                parts.get((arm, metric), []).extend(merged.distributions.get((cell, metric + 1), ()))
        quantiles = {key: Quantile(pooled(own), levels[key[1]]) for key, own in parts.items()}
        return Arms(self._moments[:, 1:], quantiles, controls, families)

    def experiments(self) -> list[dict[str, Any]]:
        return [self._experiment(name, groups) for name, groups in self._groups.items()]

    def _experiment(self, name: str | None, groups: Groups) -> dict[str, Any]:
        plan, blocks = self._plan, self._blocks[name]
        result: dict[str, Any] = {"name": self._options.name if name is None else name, "control": groups.control}
        result |= self._block(blocks[WHOLE, None], groups)
        result |= {"planned_shares": groups.shares, "equal_shares_assumed": groups.are_shares_assumed}
        result["splits"] = [
            {"by": plan.splits[view].column.name, "value": self._spelling(block)} | self._block(block, groups)
            for (view, _), block in blocks.items()
            if view >= 0
        ]
        first = blocks[WHOLE, None].first_arm
        result["health"] = check_health(result, self._moments[first : first + len(groups.names), 1:], plan.metrics)
        self._roles.warnings += [finding for findings in result["health"].values() for finding in findings]
        result["verdicts"] = {
            group: decide(
                {metric: figures[group]["verdict"] for metric, figures in result["metrics"].items()},
                self._goals,
                is_mismatched=is_mismatched(result),
            )
            for group in list(groups.names.values())[1:]
            if groups.control is not None
        }
        if caps := {each.name: each.caps_in(name) for each in plan.metrics if each.caps}:
            result["caps"] = {metric: [cap if cap < math.inf else None for cap in own] for metric, own in caps.items()}
        if plan.timeline.days:
            result["days"] = [
                {"date": plan.timeline.name_day(day)}
                | {
                    key: self._block(blocks[view, day], groups)
                    for key, view in (("so_far", SO_FAR), ("that_day", THAT_DAY))
                }
                for day in plan.timeline.days
                if any(self._users[blocks[SO_FAR, day].first_arm :][: len(groups.names)])
            ]
        if plan.per_bucket:
            result["buckets"] = [
                {"bucket": bucket} | self._block(block, groups, has_totals=True)
                for (view, bucket), block in blocks.items()
                if view == BUCKET
            ]
        return result

    def _spelling(self, block: _Block) -> str | int | None:
        """How most users' rows spell a split's value."""
        users: Counter[str | int | None] = Counter()
        for cell in block.cells:
            users[self._merged.cells[cell].value] += int(self._merged.moments[cell, 0, USERS])
        values = sorted(users, key=lambda value: (-users[value], value or ""))
        if len(values) > 1:
            self._roles.guesses.append(f"one value: {', '.join(map(str, values))}")
        return values[0]

    def _block(self, block: _Block, groups: Groups, *, has_totals: bool = False) -> dict[str, Any]:
        arms = {group: arm for arm, group in enumerate(groups.names.values(), block.first_arm)}
        users, active = ({group: each[arm] for group, arm in arms.items()} for each in (self._users, self._active))
        by_metric = zip(*map(self._figures.totals_of if has_totals else self._figures.of, arms.values()), strict=True)
        return {
            "users": users,
            "users_with_events": active,
            "share_with_events": sum(active.values()) / sum(users.values()),
            "srm_p": sample_ratio_p(list(users.values()), [groups.shares[group] for group in users]),
            "metrics": {
                metric.name: dict(zip(arms, figures, strict=True))
                for metric, figures in zip(self._plan.metrics, by_metric, strict=True)
            },
        }
