"""Explains a run that has nothing to show, instead of letting it report zeros."""

from collections import Counter
from itertools import islice

import numpy as np
import pyarrow.compute as pc

from shoal.catalog.values import Table
from shoal.editlog.errors import InputError
from shoal.experiments.analysis.arms import natural_order
from shoal.experiments.bucket.segments import Partial
from shoal.experiments.inputs.colocate_inputs import Colocated
from shoal.experiments.inputs.sides import Roles
from shoal.experiments.planning.plan import ExperimentPlan
from shoal.storage.format.layout import NO_SLOT, SLOT
from shoal.storage.scan.tablets import scan_table
from shoal.types import arrow

_MATCHED_FATES = ("used", "user_left_out", "before_assignment", "after_window")


def _sample_ids(tables: Colocated, table: Table) -> str:
    batches = scan_table(tables.paths, tables.snapshot, table, table.schema.key_columns)
    ids = (each for rows in batches for each in pc.unique(rows[0]).drop_null()[:3].to_pylist())
    return ", ".join(repr(str(each)) for each in islice(ids, 3)) or "NULL"


def _share_a_user(tables: Colocated, first: Table, second: Table) -> bool:
    plans = [tables.chunks(table) for table in (first, second)]
    for bucket in plans[0].keys() & plans[1].keys():
        ours, theirs = (
            np.concatenate([np.unique(chunk.read([SLOT], (), None)[SLOT].numbers) for chunk in plan[bucket]])
            for plan in plans
        )
        if np.isin(ours[ours != NO_SLOT], theirs).any():
            return True
    return False


def _require_common_ids(tables: Colocated, roles: Roles, other: Table, name: str) -> None:
    if not _share_a_user(tables, tables.assignments, other):
        raise InputError(
            f"No id in {name} is that of an assigned user. It has ids such as {_sample_ids(tables, other)}, and "
            f"{roles.assignments.name} has {_sample_ids(tables, tables.assignments)}. "
            "Check --unit, and that both spell their ids in the same way."
        )


def _reasons(tally: Counter[str]) -> str:
    return ", ".join(f"{reason.replace('_', ' ')}: {count:,}" for reason, count in (+tally).most_common())


def check_outcome(merged: Partial, tables: Colocated, roles: Roles, plan: ExperimentPlan) -> None:
    events, assignments = merged.tallies["events"], merged.tallies["assignments"]
    if plan.experiment and (empty := set(plan.experiments) - {cell.experiment for cell in merged.cells}):
        batches = scan_table(tables.paths, tables.snapshot, tables.assignments, [plan.experiment])
        known = {name for rows in batches for name in arrow.as_text(pc.unique(rows[0]).drop_null()).to_pylist()}
        if unknown := sorted(empty - known):
            names = ", ".join(sorted(known, key=natural_order)[:20])
            raise InputError(f"There is no experiment {unknown[0]!r} in {roles.assignments.name}. It has: {names}.")
    if not merged.cells:
        if not assignments.total():
            raise InputError(f"{roles.assignments.name} has no rows, so nobody is assigned. Export it again.")
        if tables.users and roles.users:
            _require_common_ids(tables, roles, tables.users, roles.users.name)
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
    if not events.total():
        roles.warnings.append("There are no events, so every sum and count is 0.")
    elif not events["used"]:
        if not any(events[fate] for fate in _MATCHED_FATES):
            _require_common_ids(tables, roles, tables.events, roles.events.name)
        roles.warnings.append(f"No event counts ({_reasons(events)}), so every sum and count is 0.")
