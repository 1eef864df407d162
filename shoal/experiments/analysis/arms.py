"""An experiment's groups: how they are spelled, which is the control, and what shares were planned."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from shoal.editlog.errors import InputError
from shoal.experiments.assignment.experiment_file import Experiment
from shoal.experiments.inputs.sides import Roles
from shoal.experiments.spec.options import ABOptions
from shoal.experiments.spec.schedule import Phase
from shoal.types.identifiers import fold_header

_CONTROL_NAMES = ("control", "ctrl", "baseline", "control group", "control_group")


class Groups(NamedTuple):
    names: dict[str, str]  # by folded name, the control first
    control: str | None  # as spelled
    plans: list[dict[str, float]]  # the shares by group; one for each phase of a ramp
    are_shares_assumed: bool
    phases: Sequence[Phase]


def natural_order(name: str | int | None) -> tuple[bool, list[Any]]:
    """A sort key that puts 9 before 10, and NULL last."""
    if isinstance(name, int):
        return False, [name]
    parts = re.split(r"([0-9]{1,18})", name or "")
    return name is None, [int(part) if index % 2 else part for index, part in enumerate(parts)]


def of_experiment(name: str | None, word: str = "of") -> str:
    return "" if name is None else f" {word} experiment {name}"


def _listed(names: list[str]) -> str:
    return ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")


def _planned(names: dict[str, str], steps: list[dict[str, float]], of: str) -> list[dict[str, float]]:
    """Returns the planned shares of each step as fractions, under the groups' own spellings."""
    planned = {fold_header(name) for shares in steps for name in shares}
    if unplanned := [name for group, name in names.items() if group not in planned]:
        raise InputError(f"--split has no share for {_listed(unplanned)}{of}. List every group.")
    return [
        {names[fold_header(name)]: share / sum(shares.values()) for name, share in shares.items()} for shares in steps
    ]


def phases_of(experiment: str | None, roles: Roles, options: ABOptions) -> Sequence[Phase]:
    return next((each.phases for each in roles.design if each.name == experiment), None) or options.planned_phases


class GroupFinder:
    """Works out each experiment's groups and control, and adds to the run's guesses and warnings."""

    def __init__(self, spellings: Counter[tuple[str | None, str]], roles: Roles, options: ABOptions) -> None:
        self._roles, self._control, self._shares = roles, options.control, options.planned_shares
        self._options = options
        self._designs = {each.name: each for each in roles.design if each.name in roles.dates}
        self._spellings: dict[str | None, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        planned = [((each.name, group), 0) for each in self._designs.values() for group in each.groups]
        for (experiment, spelled), _ in sorted([*spellings.items(), *planned], key=lambda item: (-item[1], item[0][1])):
            self._spellings[experiment][fold_header(spelled)].append(spelled.strip())
        known = {group: spelled[0] for each in self._spellings.values() for group, spelled in each.items()}
        if self._control is not None and fold_header(str(self._control)) not in known:
            raise InputError(
                f"There is no group {str(self._control)!r} to be the control. "
                f"The groups are: {_listed(sorted(known.values()))}."
            )

    def find(self, experiment: str | None) -> Groups:
        spellings = self._spellings[experiment]
        of = of_experiment(experiment)
        design = self._designs.get(experiment or "")
        names = {group: spelled[0] for group, spelled in spellings.items()}
        self._roles.guesses += [
            f"one group{of}: {', '.join(dict.fromkeys(each))}" for each in spellings.values() if len(set(each)) > 1
        ]
        given = [design.shares] if design else self._shares
        for shares in given:  # a group that was planned but got nobody is a mismatch too
            names |= {fold_header(name): name for name in shares if fold_header(name) not in names}
        plans = _planned(names, given or [dict.fromkeys(sorted(names.values(), key=natural_order), 1)], of)
        control = self._find_control(names, design, of)
        if len(names) < 2:
            self._roles.warnings.append(f"There is only one group{of}, so there is nothing to compare.")
        phases = phases_of(experiment, self._roles, self._options)
        order = sorted(names, key=lambda group: (group != control, natural_order(names[group])))
        return Groups({group: names[group] for group in order}, names.get(control), plans, not given, phases)

    def _find_control(self, names: dict[str, str], design: Experiment | None, of: str) -> str:
        if self._control is not None:
            control = fold_header(str(self._control))
            if control not in names:
                self._roles.warnings.append(f"No group{of} is {self._control}, so there are no comparisons.")
            return control
        if design is not None:
            return fold_header(design.control)
        obvious = [group for group in names if group in _CONTROL_NAMES or len(names) == 1]
        if not obvious and any(group in _CONTROL_NAMES for each in self._spellings.values() for group in each):
            self._roles.warnings.append(
                f"No group{of} is called control, so there are no comparisons. Name it with --control."
            )
            return ""
        if len(obvious) != 1:
            groups = _listed(sorted(names.values(), key=natural_order))
            raise InputError(f"Say which group{of} is the control: --control VALUE. The groups are: {groups}.")
        if (guess := f"control: {names[obvious[0]]}") not in self._roles.guesses:
            self._roles.guesses.append(guess)
        return obvious[0]
