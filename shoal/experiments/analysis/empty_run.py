"""Explains a run that has nothing to show, instead of letting it report zeros."""

from collections import Counter
from itertools import chain, islice

import numpy as np
import pyarrow.compute as pc

from shoal.catalog.schema import Column
from shoal.editlog.errors import InputError
from shoal.experiments.analysis.arms import natural_order
from shoal.experiments.colocation.relations import Colocated, Relation
from shoal.experiments.enrolment.segments import Partial
from shoal.experiments.inputs.sides import Roles
from shoal.experiments.planning.plan import ExperimentPlan
from shoal.storage.format.layout import NO_SLOT, SLOT
from shoal.types import arrow

_MATCHED_FATES = ("used", "user_left_out", "before_assignment", "before_trigger", "after_window")


def _sample_ids(relation: Relation) -> str:
    ids = (each for batch in relation.ids() for each in pc.unique(batch).drop_null()[:3].to_pylist())
    return ", ".join(repr(str(each)) for each in islice(ids, 3)) or "NULL"


def _share_a_user(first: Relation, second: Relation) -> bool:
    plans = first.chunks(), second.chunks()
    for bucket in plans[0].keys() & plans[1].keys():
        ours, theirs = (
            np.concatenate([pc.unique(chunk.read([SLOT], ())[SLOT]).to_numpy() for chunk in plan[bucket]])
            for plan in plans
        )
        if np.isin(ours[ours != NO_SLOT], theirs).any():
            return True
    return False


def _require_common_ids(tables: Colocated, roles: Roles, other: Relation, name: str) -> None:
    if not _share_a_user(tables.assignments, other):
        raise InputError(
            f"No id in {name} is that of an assigned user. It has ids such as {_sample_ids(other)}, and "
            f"{roles.assignments.name} has {_sample_ids(tables.assignments)}. "
            "Check --unit, and that both spell their ids in the same way."
        )


def _reasons(tally: Counter[str]) -> str:
    return ", ".join(f"{reason.replace('_', ' ')}: {count:,}" for reason, count in (+tally).most_common())


def known_experiments(tables: Colocated, column: Column) -> list[str]:
    chunks = chain.from_iterable(tables.assignments.chunks().values())
    batches = (chunk.read([column], ())[column] for chunk in chunks)
    known = {name for each in batches for name in arrow.as_text(pc.unique(each).drop_null()).to_pylist()}
    return sorted(known, key=natural_order)


def require_users_left(merged: Partial, tables: Colocated, roles: Roles, plan: ExperimentPlan) -> None:
    assignments = merged.tallies["assignments"]
    if plan.experiment and (empty := set(plan.experiments) - {cell.experiment for cell in merged.cells}):
        known = known_experiments(tables, plan.experiment)
        if unknown := sorted(empty.difference(known)):
            names = ", ".join(known[:20])
            raise InputError(f"There is no experiment {unknown[0]!r} in {roles.assignments.name}. It has: {names}.")
    if not merged.cells:
        if not assignments.total():
            raise InputError(f"{roles.assignments.name} has no rows, so nobody is assigned. Export it again.")
        if tables.users and roles.users:
            _require_common_ids(tables, roles, tables.users, roles.users.name)
        trigger = next((each.trigger for each in plan.eligibility.values()), None)
        if trigger and assignments["not_triggered"] and not assignments["window_incomplete"]:
            _require_common_ids(tables, roles, tables.sources[trigger.source], roles.sources[trigger.source].name)
            raise InputError("No user has an event after assignment that meets --trigger. Check its condition.")
        if roles.design and not assignments["window_incomplete"]:
            raise InputError(f"Nobody is in any experiment ({_reasons(assignments)}). Check their dates and traffic.")
        remedy = (
            "Shorten --window, or say --keep-incomplete." if assignments["window_incomplete"] else "Check the options."
        )
        raise InputError(f"Every assignment was dropped ({_reasons(assignments)}), so no user is left. {remedy}")
    seen = {*plan.experiments, *(experiment for experiment, _ in merged.spellings)}
    for name in sorted(seen - {cell.experiment for cell in merged.cells}, key=natural_order):
        reason = "nobody is in it" if roles.design else "all its users were left out"
        roles.warnings.append(f"Experiment {name} is not shown, since {reason}.")


def check_sources(merged: Partial, tables: Colocated, roles: Roles) -> None:
    for side, relation, events in zip(roles.sources, tables.sources, merged.source_tallies, strict=True):
        of = f" of {side.label}" if len(roles.sources) > 1 else ""
        if not events.total():
            roles.warnings.append(f"There are no events{of}, so every sum and count{of and ' of them'} is 0.")
        elif not events["used"]:
            if not any(events[fate] for fate in _MATCHED_FATES) and (relation.is_complete or events["unassigned_user"]):
                _require_common_ids(tables, roles, relation, side.name)
            roles.warnings.append(
                f"No event{of} counts ({_reasons(events)}), so every sum and count{of and ' of them'} is 0."
            )
